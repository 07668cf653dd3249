"""A case: one problem to solve, whatever the back end."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bn3dlab.core.errors import InputError, InputTypeError, unknown, whole_number

Array = NDArray[Any]
Arrays = dict[str, Array]
Shape = tuple[int, ...]
Config = dict[str, Any]  # a knob's value is a number or a word

DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
OTHER_DTYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_SPELLINGS = {
    **dict.fromkeys(["fp32", "float32", "f32", "float", "single"], "fp32"),
    **dict.fromkeys(["fp16", "float16", "f16", "half"], "fp16"),
    **dict.fromkeys(["bf16", "bfloat16"], "bf16"),
}
MAX_ELEMENTS = 2**48


@dataclass(frozen=True)
class Case:
    """Made by `Operator.case`, which checks every field."""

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

    def to_dict(self) -> dict[str, Any]:
        fields = {"operator": self.operator, "shape": list(self.shape), "dtype": self.dtype, "layout": self.layout}
        return {**fields, **self.options}

    def __str__(self) -> str:
        choices = [value for value in self.options.values() if isinstance(value, str)]
        return " ".join([self.operator, shape_text(self.shape), self.dtype, self.layout, *choices])


def config_text(config: Config) -> str:
    return " ".join(f"{name}={'(rule)' if value is None else value}" for name, value in config.items())


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def type_name(dtype: Any) -> str:
    """For a spelling, a numpy dtype or a torch dtype: our name for the three floats, and numpy's for the rest."""
    text = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = text.strip().lower().rpartition(".")[2]
    return _SPELLINGS.get(name, name)


def dtype_name(dtype: Any) -> str | None:
    """None if it is not one of our three floats."""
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


def parse_shape(shape: Any) -> Shape:
    """From a sequence of integers, or from text such as `8,64,16`, `(8, 64, 16)` or `8x64x16`."""
    if isinstance(shape, str):
        parts = re.split(r"\s*[,xX×*]\s*|\s+", shape.strip().strip("()[]").strip().removesuffix(","))
        if not all(re.fullmatch(r"-?[0-9]{1,20}", part) for part in parts):
            raise InputError(f"shape must be whole numbers, such as 8,64,16,56,56, not {shape!r}.")
        shape = [int(part) for part in parts]
    if not np.iterable(shape):
        raise InputTypeError(f"shape must be a sequence of whole numbers, not {shape!r}.")
    axes = tuple(whole_number(f"Each axis of shape {shape}", axis, 1) for axis in shape)
    if math.prod(axes) > MAX_ELEMENTS:
        raise InputError(f"shape {axes} has more than the limit of 2^48 elements.")
    return axes
