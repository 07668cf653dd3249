"""Describes an operator's tensors, the values that they should hold, and its options."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.core.case import NIBBLES, Array, Shape, numpy_dtype
from bn3dlab.core.errors import InputError, InputTypeError, unknown, whole_number


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: str  # one of DTYPES, or numpy's name for another
    other_shapes: tuple[Shape, ...] = ()  # also accepted: the same elements in the same order
    trim: Callable[[str, Array], Array] | None = None  # takes a dump's place and array, and drops what is spare
    remark: str = ""  # follows the dtype in messages

    @property
    def nibbles(self) -> int:
        """Counts the elements if they have 4 bits."""
        return math.prod(self.shape) if self.dtype in NIBBLES else 0

    @property
    def nbytes(self) -> int:
        """Returns the size that a kernel sees."""
        return (self.nibbles + 1) // 2 or math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Expected:
    """The float64 reference for a run of one output's elements, in memory order."""

    output: str
    start: int
    value: Array
    unit: Array  # 2^-24 times the formula with every term replaced by its absolute value
    limit: float  # in units
    exact: Array | None = None  # where the back end promises particular bits
    slack: Any = 0  # an error that is allowed besides, where the formula jumps
    peer: Array | None = None  # an independent fp32 result, for the vendor's cross check
    standard: str | None = None  # the vendor's standard that decides in the place of the limit
    near: Array | None = None  # a closer limit, that all but `share` of the elements must keep
    share: float = 0
    stale: Array | None = None  # what an output that is updated in place must not still hold, however near that is
    condition: Array | None = None  # where the unit also holds what a long sum loses, so that it does not tell
    rounding: "Expected | None" = None  # what fp32 rounding allows, where `unit` is a tolerance instead
    zero_for_nan: bool = False  # of a narrow output: a saturating cast makes 0 of NaN, and that is right too


@dataclass(frozen=True)
class Option:
    """A setting that the user chooses and the tuner never does: one of `choices`, or a value of the default's type."""

    default: Any
    help: str = ""
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of a number

    @property
    def kind(self) -> type:
        return type(self.default)

    @property
    def others(self) -> Sequence[Any]:
        """Lists values that are sure to be valid. A whole number may be a mode or an axis, so it needs bounds."""
        low, high = self.bounds
        if self.kind is bool:
            return [False, True]
        if self.kind is float:
            return [value for value in [self.default / 2 or 0.25] if low <= value <= high]
        if self.kind is int and high - low < math.inf:
            return [int(low), int(low + high) // 2, int(high)]
        return self.choices

    def parse(self, name: str, value: Any) -> Any:
        if self.choices:
            return choose(name, value, self.choices)
        if self.kind in (bool, str):
            if not isinstance(value, (bool, np.bool_) if self.kind is bool else str):
                raise InputTypeError(f"{name} must be a value like {self.default!r}, not {value!r}.")
            return self.kind(value)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputTypeError(f"{name} must be a number, not {value!r}.")
        low, high = self.bounds
        if not low <= (value if isinstance(value, int) else float(value)) <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}.")
        return whole_number(name, value, -(2**63)) if self.kind is int else float(value)

    def from_text(self, name: str, text: str) -> Any:
        """Parses a value as a spreadsheet writes it."""
        if self.kind is str:
            return text
        number = text.removesuffix(".0")  # pandas writes 1.0 for 1 in a column that has a blank
        try:
            if self.kind is bool:
                return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}[number.lower()]
            return int(number) if self.kind is int else self.kind(text.replace(",", "."))
        except (ValueError, KeyError):
            expected = {bool: "true or false", int: "a whole number"}.get(self.kind, "a number")
            raise InputError(f"{name} must be {expected}, not {text!r}.") from None


def choose(name: str, value: Any, choices: Sequence[str]) -> str:
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise unknown(name, value, choices)


def require_known(what: str, given: Iterable[str], known: Collection[str]) -> None:
    if strangers := [name for name in given if name not in known]:
        raise unknown(what, strangers[0], known)
