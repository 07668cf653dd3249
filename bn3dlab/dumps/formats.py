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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import DTYPES, Array, Shape, numpy_dtype
from bn3dlab.core.errors import InputError
from bn3dlab.dumps.mapped import CHUNK_BYTES, Mapped, flat_run

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)},
    "BF16": DTYPES["bf16"],
    "BOOL": bool,
}
_ATB_HEADER = re.compile(rb"([$\w.]+=.*\n)*?\$End=.*\n")  # lines of name=value, and then the data
_ACL_TYPES = {0: "fp32", 1: "fp16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"}
_ACL_TYPES |= {9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: "bf16"}
_DAMAGE = (ValueError, TypeError, KeyError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError)


@dataclass(frozen=True)
class Entry:
    name: str
    where: str  # for messages: the file, and the name in it
    load: Callable[[], Array]
    raw: bool = False  # only bytes, with no shape or dtype
    text: bool = False  # a file of words, so no tensor
    position: int | None = None  # among the inputs or the outputs, from a tool that knows no names
    side: str | None = None  # "input" or "output", if its folder or its tool says so
    aside: bool = False  # in a folder other than the usual ones
    within: str = ""  # its folder in an archive
    nbytes: int | None = None  # of a file that we cannot read
    harmless: bool = False  # its place shows that it is not what the kernel wrote


def unread(name: str, where: str, cause: str, text: bool = False, nbytes: int | None = None) -> Entry:
    """Something in a dump that we cannot read. It is listed, since it may be an output."""

    def load() -> Array:
        raise InputError(cause)

    return Entry(name, where, load, text=text, nbytes=nbytes)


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
        members = [member for member in archive.infolist() if not member.is_dir()]
    for member in members:
        whole = re.sub(r"(?i)\.npy$", "", member.filename)
        (within, _, name), where = whole.rpartition("/"), f"{whole} in {path}"
        yield Entry(name, where, partial(_load_member, path, member, where, mapped), within=within)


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


def _load_atb(path: Path, header: bytes, mapped: Mapped) -> Array:
    with _reading(path, "an ATB tensor of a known dtype"):
        fields = dict(line.split("=", 1) for line in header.decode().splitlines())
        dtype = numpy_dtype(_ACL_TYPES[int(fields["dtype"])])
        shape = tuple(int(axis) for axis in fields["dims"].split(",") if axis)
        _require_size(path, path.stat().st_size - len(header), shape, dtype)
        return mapped.view(path, len(header), shape, dtype)


def head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _bin(path: Path, mapped: Mapped) -> Iterator[Entry]:
    if header := _ATB_HEADER.match(head(path)):
        yield Entry(path.stem, str(path), partial(_load_atb, path, header[0], mapped))
    else:
        yield Entry(path.stem, str(path), lambda: mapped.view(path, 0, (path.stat().st_size,), np.uint8), raw=True)


READERS = {".npz": _npz, ".npy": _npy, ".safetensors": _safetensors, ".pt": _pt, ".pth": _pt, ".bin": _bin}
