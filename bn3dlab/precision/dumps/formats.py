"""The files that a dump comes in. Large tensors are mapped, not read, and no pickle is ever run."""

import json
import math
import pickle
import re
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import DTYPES, Array, Shape
from bn3dlab.core.errors import InputError
from bn3dlab.precision.dumps.mapped import CHUNK_BYTES, Mapped, flat_run

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)},
    "BF16": DTYPES["bf16"],
    "BOOL": bool,
}
_DAMAGE = (ValueError, TypeError, KeyError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError)


@dataclass(frozen=True)
class Entry:
    name: str
    where: str  # for messages: the file, and the name in it
    load: Callable[[], Array]
    raw: bool = False  # only bytes, with no shape or dtype


@contextmanager
def _reading(where: object, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, struct.error) as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise InputError(f"{where} is truncated or damaged, or is not {kind}: {cause}") from None


def _require_size(where: object, found: int, shape: Shape, dtype: np.dtype[Any]) -> None:
    if found != (needed := math.prod(shape) * dtype.itemsize) or min(shape, default=0) < 0:
        cause = "is truncated" if found < needed else "is mis-sized"
        raise InputError(f"{where} {cause}: it has {max(found, 0):,} bytes of data; {dtype} {shape} takes {needed:,}.")


def _npy_header(where: object, file: IO[bytes], size: int) -> tuple[Shape, bool, np.dtype[Any]]:
    """The shape as it lies in the file, whether its axes are reversed, and the dtype."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise InputError(f"{where} holds pickled Python objects, which are never loaded. Save plain arrays.")
    _require_size(where, size - file.tell(), shape, dtype)
    return shape[::-1] if fortran else shape, fortran, dtype


def _load_npy(path: Path, mapped: Mapped) -> Array:
    with _reading(path, "a .npy file"), path.open("rb") as file:
        shape, fortran, dtype = _npy_header(path, file, path.stat().st_size)
        array = mapped.view(path, file.tell(), shape, dtype)
    return array.T if fortran else array


def _load_member(path: Path, member: zipfile.ZipInfo, where: str, mapped: Mapped) -> Array:
    with _reading(where, "a .npy array"), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, fortran, dtype = _npy_header(where, file, member.file_size)
        if member.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as whole:  # the member's own header ends in a name and an extra field
                whole.seek(member.header_offset + 26)
                start = member.header_offset + 30 + sum(struct.unpack("<HH", whole.read(4))) + file.tell()
            while file.read(CHUNK_BYTES):  # for its checksum
                pass
            array = mapped.view(path, start, shape, dtype)
        else:
            size = dtype.itemsize
            array = mapped.gather(
                shape, dtype, lambda run: np.frombuffer(file.read((run.stop - run.start) * size), dtype)
            )
    return array.T if fortran else array


def _npz(path: Path, mapped: Mapped) -> Iterator[Entry]:
    with _reading(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.lower().endswith(".npy")]
    for member in members:
        where = f"{Path(member.filename).stem} in {path}"
        yield Entry(Path(member.filename).stem, where, partial(_load_member, path, member, where, mapped))


def _safetensors(path: Path, mapped: Mapped) -> Iterator[Entry]:
    # The library would read each tensor into memory. The format is a length, that much JSON, and the data.
    size = path.stat().st_size
    with _reading(path, "a .safetensors file"), path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError(f"its header would take {length:,} of its {size:,} bytes")
        header = dict(json.loads(file.read(length)))
        header.pop("__metadata__", None)
        if (needed := 8 + length + max((item["data_offsets"][1] for item in header.values()), default=0)) > size:
            raise InputError(f"{path} is truncated: it has {size:,} bytes, and its header lists {needed:,}.")

    def load(where: str, item: Any) -> Array:
        with _reading(where, "a tensor of a known dtype"):
            (start, stop), dtype = item["data_offsets"], np.dtype(_SAFETENSORS_TYPES[item["dtype"]])
            if start < 0:
                raise ValueError(f"it starts at {start}")
            _require_size(where, stop - start, tuple(item["shape"]), dtype)
            return mapped.view(path, 8 + length + start, tuple(item["shape"]), dtype)

    for name, item in header.items():
        yield Entry(name, f"{name} in {path}", partial(load, f"{name} in {path}", item))


def _torch_load(path: Path) -> Mapping[Any, Any]:
    torch = tensors.load_torch()
    if torch is None or torch.__version__ < "2.6":  # before that, weights-only loading could be made to run code
        raise InputError(f"Reading {path} needs torch 2.6 or newer: pip install 'bn3dlab[torch]'. Or save a .npz.")
    try:
        with _reading(path, "a file from torch.save"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds pickled objects other than tensors, which are never loaded. "
            "Save a plain dict of torch tensors that are on the CPU."
        ) from None
    except (OSError, IndexError) as error:  # how torch's readers meet the end of a short file
        raise InputError(f"{path} cannot be read, or is truncated or damaged: {error}") from None
    if tensors.is_torch(content):
        return {path.stem: content}
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}; expected a dict of tensors by name.")
    return content


def as_array(where: str, value: Any) -> Array:
    if isinstance(value, str | int | float | np.generic):
        return np.array(value)
    value = value.cpu() if tensors.is_torch(value) and not value.is_meta else value
    tensors.require_tensor(where, value)
    try:
        return tensors.to_numpy(value)
    except TypeError:
        raise InputError(f"{where} has dtype {value.dtype}; expected one of {', '.join(DTYPES)}.") from None


def _pt(path: Path, mapped: Mapped) -> Iterator[Entry]:
    def load(name: Any, where: str, value: Any) -> Array:
        array = as_array(where, value)
        if array.nbytes <= CHUNK_BYTES or not zipfile.is_zipfile(path):
            return array
        # torch keeps every page of its mapping that was touched, so each chunk is copied out of a new one.
        return mapped.gather(
            array.shape, array.dtype, lambda run: flat_run(as_array(where, _torch_load(path)[name]), run)
        )

    for name, value in _torch_load(path).items():
        yield Entry(str(name), f"{name} in {path}", partial(load, name, f"{name} in {path}", value))


def _npy(path: Path, mapped: Mapped) -> Iterator[Entry]:
    yield Entry(path.stem, str(path), partial(_load_npy, path, mapped))


def _bin(path: Path, mapped: Mapped) -> Iterator[Entry]:
    yield Entry(path.stem, str(path), lambda: mapped.view(path, 0, (path.stat().st_size,), np.uint8), raw=True)


_READERS = {".npz": _npz, ".npy": _npy, ".safetensors": _safetensors, ".pt": _pt, ".pth": _pt, ".bin": _bin}


def entries(path: Path, mapped: Mapped) -> list[Entry]:
    """The tensors of one file, or of all the files in a folder and in its folders `input(s)` and `output(s)`.

    A file of another kind comes as raw bytes under its whole name, which is no tensor's.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files, strays = [path], []
    if path.is_dir():
        inner = [sub for sub in path.iterdir() if re.fullmatch("(in|out)puts?", sub.name.lower()) and sub.is_dir()]
        # macOS leaves a hidden ._NAME beside each file that it copies.
        listed = sorted(file for folder in (path, *inner) for file in folder.iterdir() if not file.name.startswith("."))
        files = [file for file in listed if file.suffix.lower() in _READERS]
        strays = [file for file in listed if file.suffix.lower() not in _READERS and file.is_file()]
    elif path.suffix.lower() in (".npy", ".bin"):
        raise InputError(f"{path} is one tensor. Give the folder that holds a file for each, such as x{path.suffix}.")
    if not files or files[0].suffix.lower() not in _READERS or not all(file.is_file() for file in files):
        raise InputError(f"{path} is not a dump. Expected .npz, .safetensors, .pt, or a folder of .npy or .bin files.")
    found = [entry for file in files for entry in _READERS[file.suffix.lower()](file, mapped)]
    return found + [replace(entry, name=file.name) for file in strays for entry in _bin(file, mapped)]
