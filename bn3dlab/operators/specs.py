"""What an operator says of a tensor: its shape and dtype, and the values that it should hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bn3dlab.core.case import Array, Shape, numpy_dtype


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: str  # one of DTYPES, or numpy's name for another
    other_shapes: tuple[Shape, ...] = ()  # also accepted: the same elements in the same order
    trim: Callable[[str, Array], Array] | None = None  # takes a dump's place and array, and drops what is spare
    remark: str = ""  # follows the dtype in messages

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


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
    wider: Callable[[], "Expected"] | None = None  # allows for more, and is too slow to find unless this is missed
