"""Defines a case, which is one problem to solve on any back end, and its shapes and dtypes."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bn3dlab.core.errors import InputError, InputTypeError, Unsupported, unknown, whole_number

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
    "float8_e4m3fn": CannType(36, "DT_FLOAT8_E4M3FN", "fp8_e4m3fn_t"),
    "float8_e5m2": CannType(35, "DT_FLOAT8_E5M2", "fp8_e5m2_t"),
    "float8_e8m0": CannType(37, "DT_FLOAT8_E8M0", "fp8_e8m0_t"),
    "hifloat8": CannType(34, "DT_HIFLOAT8", "hifloat8_t"),
    "float4_e2m1": CannType(40, "DT_FLOAT4_E2M1", "fp4x2_e2m1_t"),
    "float4_e1m2": CannType(41, "DT_FLOAT4_E1M2", "fp4x2_e1m2_t"),
    "int4": CannType(29, "DT_INT4", "int4b_t"),
    "complex32": CannType(33, "DT_COMPLEX32", "complex32"),
    "complex64": CannType(16, "DT_COMPLEX64", "complex64"),
    "uint1": CannType(30, "DT_UINT1", "uint1_t"),
}
# The dtypes of quantised values, with the modules and names of their numpy types.
NARROW_DTYPES = {
    "float8_e4m3fn": ("ml_dtypes", "float8_e4m3fn"),
    "float8_e5m2": ("ml_dtypes", "float8_e5m2"),
    "float8_e8m0": ("ml_dtypes", "float8_e8m0fnu"),
    "hifloat8": ("en_dtypes", "hifloat8"),
    "float4_e2m1": ("ml_dtypes", "float4_e2m1fn"),
    "float4_e1m2": ("en_dtypes", "float4_e1m2"),
    "int4": ("ml_dtypes", "int4"),
}
NIBBLES = ("float4_e2m1", "float4_e1m2", "int4")
# Only a project has these dtypes. Its arrays hold a complex number as a pair of floats, and eight bits in a byte.
HELD_AS = {"complex32": "fp16", "complex64": "fp32", "uint1": "uint8"}
# The floats that kernels compute in.
DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
OTHER_DTYPES = tuple(name for name in TENSOR_DTYPES if name not in (*DTYPES, "float64", *NARROW_DTYPES, *HELD_AS))
_SPELLINGS = {
    **dict.fromkeys(["fp32", "float32", "f32", "float", "single"], "fp32"),
    **dict.fromkeys(["fp16", "float16", "f16", "half"], "fp16"),
    **dict.fromkeys(["bf16", "bfloat16"], "bf16"),
    **{theirs: ours for ours, (_, theirs) in NARROW_DTYPES.items()},
    **{TENSOR_DTYPES[ours].c_type.removesuffix("_t"): ours for ours in NARROW_DTYPES},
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
    """Returns the name of a spelt, numpy or torch dtype: ours for the floats, and numpy's for the rest."""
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
    if name not in NARROW_DTYPES:
        return np.dtype("f2,f2" if name == "complex32" else DTYPES.get(name, name))
    module, own = NARROW_DTYPES[name]
    try:
        scalar: type[np.generic] = getattr(import_module(module), own)
    except ImportError:
        raise Unsupported(f"numpy has no {name} without {module}. Install it: pip install {module}") from None
    return np.dtype(scalar)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Tells whether kernels compute in it. A narrow float only holds results, and is judged in steps."""
    return (dtype.kind == "f" and dtype.itemsize > 1) or dtype == DTYPES["bf16"]


@cache
def is_narrow(dtype: np.dtype[Any]) -> bool:
    return type_name(dtype) in NARROW_DTYPES


def ulp_of(values: Array, dtype: Any) -> Array:
    """Returns the spacing of `dtype` at each value, in float64. That of Inf and NaN is the spacing just below 1."""
    info = ml_dtypes.finfo(dtype)
    powers = (np.asarray(values, np.float64).view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)  # no fraction
    return np.asarray(np.where(powers < np.inf, np.maximum(powers, float(info.tiny)), 0.5) * 2.0**-info.nmant)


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
