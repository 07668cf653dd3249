"""Lists the tensors in a dump's files, at any depth. Large ones are mapped, not read, and no pickle is ever run."""

import math
import os
import pickle
import re
import shutil
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import DTYPES, NIBBLES, TENSOR_DTYPES, Array, Shape, numpy_dtype
from bn3dlab.core.errors import InputError

MAX_FILES = 10_000
_SMALL_BYTES = 1 << 20  # up to here an array is kept in memory, since each mapping holds a file open
_DAMAGE = (ValueError, TypeError, KeyError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError, zlib.error)
_ATB_HEADER = re.compile(rb"([$\w.]+=.*\n)*?\$End=.*\n")  # lines of name=value, and then the data
_ACL_TYPES = {kind.number: name for name, kind in TENSOR_DTYPES.items() if name not in (*NIBBLES, "complex32", "uint1")}
_SAFETENSORS_TYPES = {
    "BF16": "bf16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0",
}
_ATB_NAME = re.compile(r"(?P<side>in|out)tensor(?P<slot>\d+)\.bin", re.IGNORECASE)
# TYPE.NAME.TASK.STREAM.TIME.input.SLOT.FORMAT[.DTYPE].npy. The type Parameter is a graph's constant, not an operator.
_MINDSPORE_NAME = re.compile(
    r"(?!Parameter\.)(?P<operator>.+)(\.\d+){3}\.(?P<side>in|out)put\.(?P<slot>\d+)\.\w+(\.\w+)?\.npy"
)
# These are for names in lower case.
REFERENCE = re.compile(r"golden|(?<!un)expect|truth|(?<![a-z])(gold|gt|ref(erence)?s?)(?![a-z])")
_KERNELS = re.compile(r"(?<![a-z])(npu|card|device|kernel|actual|vs|and)(?![a-z])")
_USUAL_FOLDER = re.compile(r"\.|(in|out)puts?|before")
# What other programs leave in a folder. macOS puts a ._NAME beside each file that it copies.
_LITTER = re.compile(r"\._.*|\.ds_store|thumbs\.db|__macosx|__pycache__|\.git.*|\.ipynb_checkpoints")
_NO_DATA = re.compile(
    r"readme.*|makefile|(nohup|slurm.*)\.out|.*\.log(\.\d+)?|"
    r".*\.(md|rst|err|png|jpe?g|svg|pdf|docx|so|ya?ml|toml|ini|py|sh|cpp|h|asc)"
)
_TEXT = (".txt", ".csv", ".json")


@dataclass(frozen=True)
class Entry:
    """A tensor or a setting in a dump, or a file there that may be one."""

    name: str
    where: str  # for messages: the file, and the name in it
    load: Callable[[], Array]
    raw: bool = False  # only bytes, with no shape or dtype
    text: bool = False  # a text file, which only its name can show to be a tensor
    position: int | None = None  # among the inputs or the outputs, from a tool that knows no names
    side: str | None = None  # "input" or "output", if its folder or its tool says so
    aside: bool = False  # in a folder other than the usual ones
    within: str = ""  # its folder in an archive
    nbytes: int | None = None  # of a file that we cannot read
    harmless: bool = False  # its place shows that it is not what the kernel wrote


def is_reference(name: str) -> bool:
    """Tells whether a name marks a reference. npu_vs_ref may be either side's."""
    return bool(REFERENCE.search(name.lower()) and not _KERNELS.search(name.lower()))


def empty(shape: Shape, dtype: Any) -> Array:
    """Returns a new array, which lives in a nameless temporary file if it is large."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= _SMALL_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file, _needing_room(size):
        if hasattr(os, "posix_fallocate"):  # on a full disk, a store to a page that is not reserved kills the process
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def plain(array: Array) -> Array:
    """Returns the array itself, or a contiguous copy in the machine's byte order."""
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    copy = empty(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def as_array(where: str, value: Any) -> Array:
    """Returns a number, a word, or a numpy or torch tensor as an array."""
    if isinstance(value, str | int | float | np.generic):
        return np.array(value)
    value = value.cpu() if tensors.is_torch(value) and not value.is_meta else value
    tensors.require_tensor(where, value)
    try:
        return tensors.to_numpy(value)
    except TypeError:
        raise InputError(f"{where} has dtype {value.dtype}; expected one of {', '.join(DTYPES)}.") from None


@contextmanager
def _needing_room(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"No room for {size:,} bytes in {tempfile.gettempdir()}; set TMPDIR. {error}") from None


@contextmanager
def _reading(where: object, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns what a library raises on a damaged file into an InputError."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, zipfile.BadZipFile, *errors)
    try:
        yield
    except InputError:
        raise
    except damage as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{where} is truncated or damaged, or is not {kind}: {cause}") from None


def require_size(where: object, found: int, shape: Shape, dtype: np.dtype[Any]) -> None:
    if found != (needed := math.prod(shape) * dtype.itemsize) or min(shape, default=0) < 0:
        cause = "is truncated" if found < needed else "is mis-sized"
        raise InputError(f"{where} {cause}: it has {max(found, 0):,} bytes of data; {dtype} {shape} takes {needed:,}.")


def _map(path: Path, offset: int, shape: Shape, dtype: Any) -> Array:
    return np.empty(shape, dtype) if 0 in shape else np.asarray(np.memmap(path, dtype, "r", offset, shape))


def _map_npy(path: Path, where: str) -> Array:
    with _reading(where, "a .npy file of plain numbers", OverflowError):
        array = np.lib.format.open_memmap(path, "r")
    require_size(where, path.stat().st_size - array.offset, array.shape, array.dtype)
    return np.array(array) if array.nbytes <= _SMALL_BYTES else np.asarray(array)


def _npy(path: Path) -> Iterator[Entry]:
    yield Entry(path.stem, str(path), partial(_map_npy, path, str(path)))


def _npz(path: Path) -> Iterator[Entry]:
    def load(member: zipfile.ZipInfo, where: str) -> Array:
        # numpy maps no member of an archive, so each is unpacked. The mapping outlives the file's name.
        with _reading(where, "a .npy array"), zipfile.ZipFile(path) as archive, tempfile.NamedTemporaryFile() as file:
            with archive.open(member) as packed, _needing_room(member.file_size):
                shutil.copyfileobj(packed, file)
                file.flush()
            return _map_npy(Path(file.name), where)

    with _reading(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    for member in members:
        whole = re.sub(r"(?i)\.npy$", "", member.filename)
        within, _, name = whole.rpartition("/")
        where = f"{whole} in {path}"
        yield Entry(name, where, cache(partial(load, member, where)), within=within)


def _safetensors(path: Path) -> Iterator[Entry]:
    from safetensors import SafetensorError, safe_open

    def load(where: str, offset: int, shape: Shape, code: str, bits: int) -> Array:
        if code not in _SAFETENSORS_TYPES and not re.fullmatch(r"[IU]\d+|F(16|32|64)", code):
            raise InputError(f"{where} has dtype {code}; expected one of {', '.join(DTYPES)}.")
        dtype = numpy_dtype(_SAFETENSORS_TYPES.get(code, f"<{code[0].lower()}{bits // 8}"))
        return _map(path, offset, shape, dtype)

    with _reading(path, "a .safetensors file", SafetensorError), safe_open(path, "numpy") as file:
        parts = {name: file.get_slice(name) for name in file.offset_keys()}
    # get_tensor would copy each into memory. safe_open has checked that they lie end to end, up to the file's end.
    offset = path.stat().st_size
    for name, part in reversed(parts.items()):
        shape, code, where = tuple(part.get_shape()), part.get_dtype(), f"{name} in {path}"
        bits = int([*re.findall(r"\d+", code), 8][0])
        offset -= math.prod(shape) * bits // 8
        yield Entry(name, where, partial(load, where, offset, shape, code, bits))


def _pt(path: Path) -> Iterator[Entry]:
    torch = tensors.load_torch()
    if torch is None or torch.__version__ < "2.6":  # before that, weights-only loading could be made to run code
        raise InputError(f"Reading {path} needs torch 2.6 or newer: pip install torch. Or save a .npz.")
    try:
        with _reading(path, "a file from torch.save", OSError, IndexError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds pickled objects other than tensors, which are never loaded. "
            "Save a plain dict of torch tensors that are on the CPU."
        ) from None
    if tensors.is_torch(content):
        content = {path.stem: content}
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}; expected a dict of tensors by name.")
    for name, value in content.items():
        yield Entry(str(name), f"{name} in {path}", partial(as_array, f"{name} in {path}", value))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _bin(path: Path) -> Iterator[Entry]:
    def load_atb(header: bytes) -> Array:
        with _reading(path, "an ATB tensor of a known dtype"):
            fields = dict(line.split("=", 1) for line in header.decode().splitlines())
            dtype = numpy_dtype(_ACL_TYPES[int(fields["dtype"])])
            shape = tuple(int(axis) for axis in fields["dims"].split(",") if axis)
        require_size(path, path.stat().st_size - len(header), shape, dtype)
        return _map(path, len(header), shape, dtype)

    if header := _ATB_HEADER.match(_head(path)):
        yield Entry(path.stem, str(path), partial(load_atb, header[0]))
    else:
        yield Entry(path.stem, str(path), partial(_map, path, 0, (path.stat().st_size,), np.uint8), raw=True)


_READERS = {".npz": _npz, ".npy": _npy, ".safetensors": _safetensors, ".pt": _pt, ".pth": _pt, ".bin": _bin}


def _unreadable(file: Path, cause: str, **fields: Any) -> Entry:
    """Returns an entry under the file's whole name, which is no tensor's. It is listed since it may be an output."""

    def load() -> Array:
        raise InputError(cause)

    return Entry(file.name, str(file), load, **fields)


def _narrowed(entry: Entry) -> Array:
    """Returns a MindSpore tensor in bf16. MindSpore widens that to fp32, and keeps the dtype in the file's name."""
    array = plain(entry.load())
    if array.dtype != np.float32:
        return array
    if np.bitwise_or.reduce(array.view(np.uint32), axis=None) & 0xFFFF:  # bf16 is the upper half of fp32
        raise InputError(f"{entry.where} is named bfloat16, and holds values that bf16 cannot.")
    narrow = empty(array.shape, DTYPES["bf16"])
    narrow[...] = array
    return narrow


def _read(file: Path, folder: str, alone: bool) -> Iterator[Entry]:
    """Yields a file's entries. `folder` leads from the dump to it, in lower case. One that is `alone` is the dump."""
    if not file.is_file():
        yield _unreadable(file, "it is a broken link, or no plain file")
        return
    suffix = file.suffix.lower()
    if suffix not in _READERS:
        if not (_NO_DATA.fullmatch(file.name.lower()) or _head(file).startswith(b"\x7fELF")):
            cause = "it is in no form that bn3dlab reads"
            harmless = is_reference(folder)
            yield _unreadable(file, cause, text=suffix in _TEXT, nbytes=file.stat().st_size, harmless=harmless)
        return
    aside = not _USUAL_FOLDER.fullmatch(folder)
    slot = _slot(file)
    side = "output" if re.search(r"(^|/)(out(puts?)?|after)$", folder) else None
    try:
        held = list(_READERS[suffix](file))
    except InputError as error:
        if not aside:
            raise
        held = [_unreadable(file, str(error))]
    for entry in held:
        archive = "" if alone or entry.name == file.stem else file.name
        place = Path(folder, archive, entry.within.lstrip("/")).as_posix()
        # Neither a reference nor the output's memory before the launch says anything about the kernel.
        is_before = bool(slot and slot["side"].lower() == "out" and file.parent.name == "before")
        if is_before or REFERENCE.search(place.lower()):
            yield replace(entry, name=f"{place}/{entry.name}", harmless=is_before)
        elif slot:
            load = partial(_narrowed, entry) if entry.name.lower().endswith(".bfloat16") else entry.load
            yield replace(entry, load=load, position=int(slot["slot"]), side=f"{slot['side'].lower()}put", aside=aside)
        else:
            yield replace(entry, side=side, aside=aside)


def _slot(file: Path) -> re.Match[str] | None:
    return _ATB_NAME.fullmatch(file.name) or _MINDSPORE_NAME.fullmatch(file.name)


def _require_one_launch(path: Path, files: list[Path]) -> None:
    """Refuses several launches, since one operator's inputs could be matched with another's outputs."""
    launches = set()
    for file in files:
        if (slot := _slot(file)) and not REFERENCE.search(str(file.parent.relative_to(path)).lower()):
            is_half = re.fullmatch("before|after|(in|out)puts?", file.parent.name)
            launches.add((file.parent.parent if is_half else file.parent) / slot.groupdict().get("operator", ""))
    if len(launches) > 1:
        first, second, *_ = sorted(launches)
        raise InputError(
            f"{path} holds the tensors of {len(launches)} launches, such as {first} and {second}. "
            "Give a folder with those of one."
        )


def _walk(top: Path) -> list[Path]:
    """Returns the files under a folder."""
    files: list[Path] = []
    folders = [top]
    seen = {top.resolve()}
    for folder in folders:
        for path in folder.iterdir():
            if _LITTER.fullmatch(path.name.lower()):
                continue
            if not os.path.isdir(path):
                files.append(path)
            elif path.resolve() not in seen:  # links may go in a circle
                seen.add(path.resolve())
                folders.append(path)
            if len(files) + len(folders) - 1 > MAX_FILES:
                raise InputError(f"{top} holds more than the limit of {MAX_FILES:,} files and folders for a dump.")
    return sorted(files)


def entries(path: Path) -> list[Entry]:
    """Returns what one file holds, or all the files under a folder, so that no output can lie there unseen."""
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. Sought: {path.absolute()}.")
        if path.is_file() and path.suffix.lower() in (".npy", ".bin"):
            raise InputError(f"{path} is one tensor. Give the folder that holds a file for each.")
        files = _walk(path) if path.is_dir() else [path]
        if not any(file.suffix.lower() in _READERS and file.is_file() for file in files):
            raise InputError(f"{path} is not a dump. Expected .npz, .safetensors, .pt, or a folder of .npy or .bin.")
        top = path if path.is_dir() else path.parent
        _require_one_launch(top, files)
        folders = {file: file.parent.relative_to(top).as_posix().lower() for file in files}
        return [entry for file, folder in folders.items() for entry in _read(file, folder, file == path)]
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
