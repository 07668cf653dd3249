"""Packs the arguments of a plain kernel to the types that its library reports. See native/runtime/launcher.h."""

import ctypes
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, is_float, numpy_dtype, type_name
from bn3dlab.core.errors import DefinitionError, unknown
from bn3dlab.core.text import counted
from bn3dlab.operators.tiler import Variant, pack
from bn3dlab.own_kernel.declarations import declared_name

WORKSPACE = "workspace"
_ALIGNMENT = 512  # of each constant in GM, as of an allocation
# A kernel reads its default struct before it looks at the key, though the data may be of a smaller one.
_SLACK = 1 << 14
_TELL = ctypes.CFUNCTYPE(
    None, ctypes.c_char, ctypes.c_int64, ctypes.c_bool, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)


@dataclass(frozen=True)
class Struct:
    type: str | None  # None if the parameter's own type says it
    fields: dict[str, Any]  # by path, such as inner.rows
    content: bytes | None = None  # that they are written over; then a field that is None stays as it is


@dataclass(frozen=True)
class Bytes:
    """Bytes that are passed through GM."""

    content: bytes


@dataclass(frozen=True)
class TensorList:
    """Tensors as ListTensorDesc reads them in GM: where the addresses start, each rank and shape, the addresses."""

    shapes: Mapping[str, Sequence[int]]

    @property
    def header(self) -> bytes:
        words = []
        for index, shape in enumerate(self.shapes.values()):
            words += [len(shape) | index << 32, *(shape or [0xFFFFFFFF])]  # a scalar takes a word too
        return pack([8 * (1 + len(words)), *words])


@dataclass(frozen=True)
class Call:
    """One launch of one __global__ function."""

    entry: str  # as C++ names it, with any template arguments
    blocks: int
    arguments: Sequence[Any]
    structs: Mapping[int, Struct]  # by the position of each argument that is a dict
    parameters: Sequence[str]  # as the source declares them, if it could be read


@dataclass(frozen=True)
class _Type:
    """The type of a parameter, or of a struct's field."""

    where: str  # names that in messages
    kind: str
    nbytes: int
    is_pointer: bool
    count: int  # of an array, else 0
    offset: int
    content: bytes

    @property
    def dtype(self) -> np.dtype[Any] | None:
        if self.kind == "B":
            return DTYPES["bf16"]
        return np.dtype(f"{self.kind}{self.nbytes}") if self.kind in "fiub" else None

    @property
    def is_raw(self) -> bool:
        """Tells whether it is GM_ADDR or void*."""
        return self.is_pointer and self.nbytes == 1 and self.kind in "uv"

    def refusal(self, reason: str) -> DefinitionError:
        name = "a struct" if self.dtype is None else type_name(self.dtype)
        kind = "an address" if self.is_raw else f"a pointer to {name}" if self.is_pointer else name
        return DefinitionError(f"{self.where} is {kind}, {reason}.")


def _ask(function: Any, *which: int) -> list[_Type]:
    types = []

    def tell(kind: bytes, nbytes: int, is_pointer: bool, count: int, offset: int, content: int | None) -> None:
        given = ctypes.string_at(content, nbytes) if content else b""
        types.append(_Type("", kind.decode(), nbytes, is_pointer, count, offset, given))

    function(*which, _TELL(tell))
    return types


def _number(value: Any, wanted: _Type) -> bytes:
    dtype = wanted.dtype
    is_number = isinstance(value, Real | np.bool_ | DTYPES["bf16"].type)
    if dtype is None or wanted.is_pointer or not is_number:
        raise wanted.refusal(f"and launch gives it {value!r:.60}")
    if is_float(dtype):
        with np.errstate(over="ignore"):
            stored = np.array(float(value), dtype)
        fits = np.isfinite(stored) or not np.isfinite(float(value))
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = float(value).is_integer() and low <= int(value) <= high
        stored = np.array(int(value) if fits else 0, dtype)
    if not fits:
        raise wanted.refusal(f"which cannot hold the {value!r} that launch gives it")
    return stored.tobytes()


def _struct(where: str, given: Struct, types: Sequence[_Type]) -> bytes:
    content = bytearray(types[0].content if given.content is None else given.content)
    if given.content is not None and not 0 <= len(content) - types[0].nbytes < 32:
        raise DefinitionError(f"{given.type} has {types[0].nbytes} bytes, and the tiling data {len(content)}.")
    for (path, value), wanted in zip(given.fields.items(), types[1:], strict=True):
        if wanted.kind == "?":
            raise DefinitionError(f"{where} has no field {path!r}, which launch gives it.")
        if value is None and given.content is not None:
            continue
        values = list(np.ravel(value).tolist()) if wanted.count and np.ndim(value) else [value]
        if wanted.count and not (np.ndim(value) and len(values) <= wanted.count):
            raise DefinitionError(f"{where}: {path} is an array of {wanted.count}, and launch gives it {value!r:.60}.")
        packed = b"".join(_number(each, replace(wanted, where=f"{where}: {path}")) for each in values)
        content[wanted.offset : wanted.offset + len(packed)] = packed
    return bytes(content)


def _require_pointer(wanted: _Type, what: str, dtype: np.dtype[Any] | None) -> None:
    if not wanted.is_pointer:
        raise wanted.refusal(f"and launch gives it {what}")
    if wanted.is_raw or dtype is None or wanted.dtype is None or wanted.dtype == dtype:
        return
    # A kernel that only moves data may see them as unsigned integers of their size.
    as_bits = wanted.kind == "u" or (wanted.kind == "i" and not is_float(dtype))
    if not (as_bits and wanted.nbytes == dtype.itemsize):
        raise wanted.refusal(f"and {what} is {type_name(dtype)}")


def contents(library: ctypes.CDLL, number: int, call: Call) -> Iterator[tuple[Any, _Type, bytes]]:
    """Yields each argument of a call, with its parameter's type and its bytes. A tensor or a null pointer has none."""
    types = _ask(library.bn3dlab_tell_parameters, number)
    names = [declared_name(text) for text in call.parameters] if len(call.parameters) == len(types) else []
    if len(types) != len(call.arguments):
        takes = counted(len(types), "argument") + (f" ({', '.join(names)})" if names else "")
        raise DefinitionError(f"{call.entry} takes {takes}, and launch gives {len(call.arguments)}.")
    for index, value in enumerate(call.arguments):
        name = f" ({names[index]})" if names else ""
        wanted = replace(types[index], where=f"Argument {index + 1}{name} of {call.entry}")
        if isinstance(value, Mapping):
            fields = _ask(library.bn3dlab_tell_struct, number, index)
            if fields[0].kind != "s":
                raise wanted.refusal("and launch gives it a dict")
            yield value, wanted, _struct(wanted.where, call.structs[index], fields)
        elif isinstance(value, np.ndarray):
            _require_pointer(wanted, "an array", value.dtype)
            yield value, wanted, value.tobytes()
        elif isinstance(value, Bytes):
            yield value, wanted, value.content + bytes(_SLACK)
        elif isinstance(value, str | TensorList) or (value is None and wanted.is_pointer):
            yield value, wanted, b""
        else:
            yield value, wanted, _number(value, wanted)


def packed(calls: Sequence[Call], variant: Variant, library: ctypes.CDLL, all_outputs: bool = True) -> Variant:
    """Returns the variant with the bytes of all its launches, and with what they pass through GM."""
    # An output comes after the input of its name, and so takes its place.
    places = {buffer.name: n for n, buffer in enumerate(variant.buffers)}
    places.setdefault(WORKSPACE, len(variant.buffers))
    pieces = []
    constants = bytearray()
    pointers = []

    def in_gm(content: bytes) -> bytes:
        constants.extend(bytes(-len(constants) % _ALIGNMENT))
        pointer = pack([len(variant.buffers) + 1, len(constants)])
        constants.extend(content + bytes(-len(content) % 32))  # a kernel may copy it in whole blocks
        return pointer

    for number, call in enumerate(calls):
        pieces.append(struct.pack("I", call.blocks))
        for value, wanted, content in contents(library, number, call):
            if isinstance(value, str):
                if value not in places:
                    raise DefinitionError(f"{wanted.where}: {unknown('tensor', value, places)}")
                own = variant.buffers[places[value] : places[value] + 1]
                _require_pointer(wanted, f"the tensor {value}", numpy_dtype(own[0].dtype) if own else None)
                pieces.append(pack([places[value], 0]))
            elif isinstance(value, TensorList):
                start = len(constants) + -len(constants) % _ALIGNMENT + len(value.header)
                pointers += [(start + 8 * n, places[name]) for n, name in enumerate(value.shapes)]
                pieces.append(in_gm(value.header + bytes(8 * len(value.shapes))))
            elif value is None:
                pieces.append(pack([-1, 0]))
            else:
                pieces.append(in_gm(content) if wanted.is_pointer else content)
    passed = {value for call in calls for value in call.arguments if isinstance(value, str)}
    for buffer in variant.buffers:
        if all_outputs and buffer.is_output and buffer.nbytes and buffer.name not in passed:
            raise DefinitionError(f"launch never gives the kernel the output {buffer.name}, which the golden returns.")
    return replace(variant, tiling=b"".join(pieces), constants=bytes(constants), pointers=pointers)
