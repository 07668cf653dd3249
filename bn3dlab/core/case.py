"""Defines a case, which is one problem to solve on any back end, and its shapes and dtypes."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bn3dlab.core.errors import InputError, InputTypeError, unknown, whole_number

Array = NDArray[Any]
Arrays = dict[str, Array]
Shape = tuple[int, ...]
Config = dict[str, Any]  # a knob's value is a number or a word


class CannType(NamedTuple):
    """Names a dtype as the vendor's tools do."""

    number: int  # in ge::DataType and in aclDataType
    ge_name: str
    c_type: str  # in AscendC


# Every dtype that a tensor may have, by our name.
TENSOR_DTYPES = {
    "fp32": CannType(0, "DT_FLOAT", "float"),
    "fp16": CannType(1, "DT_FLOAT16", "half"),
    "bf16": CannType(27, "DT_BF16", "bfloat16_t"),
    "bool": CannType(12, "DT_BOOL", "bool"),
    "int8": CannType(2, "DT_INT8", "int8_t"),
    "int16": CannType(6, "DT_INT16", "int16_t"),
    "int32": CannType(3, "DT_INT32", "int32_t"),
    "int64": CannType(9, "DT_INT64", "int64_t"),
    "uint8": CannType(4, "DT_UINT8", "uint8_t"),
    "uint16": CannType(7, "DT_UINT16", "uint16_t"),
    "uint32": CannType(8, "DT_UINT32", "uint32_t"),
    "uint64": CannType(10, "DT_UINT64", "uint64_t"),
    "float64": CannType(11, "DT_DOUBLE", "double"),
}
# The floats that kernels compute in.
DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
OTHER_DTYPES = tuple(name for name in TENSOR_DTYPES if name not in (*DTYPES, "float64"))
_SPELLINGS = {
    **dict.fromkeys(["fp32", "float32", "f32", "float", "single"], "fp32"),
    **dict.fromkeys(["fp16", "float16", "f16", "half"], "fp16"),
    **dict.fromkeys(["bf16", "bfloat16"], "bf16"),
}
MAX_ELEMENTS = 2**48


@dataclass(frozen=True)
class Case:
    """Holds an operator's shape, dtype, layout and options. `Operator.case` makes it, and checks every field."""

    operator: str
    shape: Shape
    dtype: str
    layout: str
    options: Mapping[str, Any]
    channel_axis: int
    defines: Mapping[str, str]  # the options that select a variant
    scalars: tuple[float, ...]  # the options that are passed at launch

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def item_bytes(self) -> int:
        return self.numpy_dtype.itemsize

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @property
    def setting(self) -> set[tuple[str, Any]]:
        """Returns the choices that a search is to cover, beside the shape, dtype and layout."""
        return set(self.options.items())

    def to_dict(self) -> dict[str, Any]:
        fields = {"operator": self.operator, "shape": list(self.shape), "dtype": self.dtype, "layout": self.layout}
        return {**fields, **self.options}

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments from which `Operator.case` makes it."""
        return {name: value for name, value in self.to_dict().items() if name != "operator"}

    def __str__(self) -> str:
        choices = [value for value in self.options.values() if isinstance(value, str)]
        return " ".join([self.operator, shape_text(self.shape), self.dtype, self.layout, *choices])


def config_text(config: Config) -> str:
    return " ".join(f"{name}={'(rule)' if value is None else value}" for name, value in config.items())


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def type_name(dtype: Any) -> str:
    """Returns the name of a spelt, numpy or torch dtype: ours for the three floats, and numpy's for the rest."""
    text = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = text.strip().lower().rpartition(".")[2]
    return _SPELLINGS.get(name, name)


def dtype_name(dtype: Any) -> str | None:
    """Returns the name of one of our three floats, and None for any other dtype."""
    name = type_name(dtype)
    return name if name in DTYPES else None


def parse_dtype(dtype: Any, known: Collection[str] = DTYPES) -> str:
    name = type_name(dtype)
    if name not in known:
        raise unknown("dtype", dtype, known)
    return name


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(DTYPES.get(name, name))


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == DTYPES["bf16"]


def ulp_of(values: Array, dtype: Any) -> Array:
    info = ml_dtypes.finfo(dtype)
    return np.asarray(np.ldexp(1.0, np.frexp(np.maximum(np.abs(values), float(info.tiny)))[1] - 1 - info.nmant))


def parse_shape(shape: Any, least: int = 1) -> Shape:
    """Returns a shape from a sequence of integers, or from text such as `8,64,16`, `(8, 64, 16)` or `8x64x16`."""
    if isinstance(shape, str):
        parts = re.split(r"\s*[,xX×*]\s*|\s+", shape.strip().strip("()[]").strip().removesuffix(","))
        if not all(re.fullmatch(r"-?[0-9]{1,20}", part) for part in parts):
            raise InputError(f"shape must be whole numbers, such as 8,64,16,56,56, not {shape!r}.")
        shape = [int(part) for part in parts]
    if not np.iterable(shape):
        raise InputTypeError(f"shape must be a sequence of whole numbers, not {shape!r}.")
    axes = tuple(whole_number(f"Each axis of shape {shape}", axis, least) for axis in shape)
    if math.prod(axes) > MAX_ELEMENTS:
        raise InputError(f"shape {axes} has more than the limit of 2^48 elements.")
    return axes
