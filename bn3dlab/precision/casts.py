"""Right and wrong ways to narrow a result to 16 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.precision import limits


def nearest(values: Array, dtype: Any) -> Array:
    return values.astype(np.float32).astype(dtype)


def truncated(values: Array, dtype: Any) -> Array:
    values = values.astype(np.float32)
    near = values.astype(dtype)
    bits = np.asarray(near.view(np.uint16) - (abs(near.astype(np.float32)) > abs(values)), np.uint16)
    return np.asarray(bits.view(dtype))


def _ties(values: Array, dtype: Any) -> tuple[Array, Array]:
    """Which fp32 values lie halfway between two of `dtype`, and the bits of the neighbour away from zero."""
    inner = truncated(values, dtype)
    outer = inner.view(np.uint16) + np.uint16(1)
    return values - inner.astype(np.float32) == outer.view(dtype).astype(np.float32) - values, outer


def ties_away(values: Array, dtype: Any) -> Array:
    tie, outer = _ties(values.astype(np.float32), dtype)
    return np.asarray(np.where(tie, outer.view(dtype), nearest(values, dtype)))


@dataclass
class Ties:
    """Either neighbour of a tie is half an ULP off, so no limit on the error can tell the two roundings apart."""

    count: int = 0
    inward: int = 0  # the even neighbour is towards zero
    away: int = 0

    def add(self, plain: Array, stored: Array) -> None:
        if stored.itemsize == 2:
            near = np.flatnonzero(plain.view(np.uint32) & 0xFFF == 0)  # a tie has no bit set that low
            tie, outer = _ties(plain[near], stored.dtype)
            self.count += int(np.count_nonzero(tie))
            self.inward += int(np.count_nonzero(outer[tie] & 1))
            self.away += int(np.count_nonzero(stored[near][tie].view(np.uint16) == outer[tie]))

    @property
    def all_away(self) -> bool:
        return self.inward >= limits.TIES and self.away == self.count
