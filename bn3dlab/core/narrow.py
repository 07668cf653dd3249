"""Rounds to, measures in and packs the dtypes of 8 and 4 bits that hold quantised values.

An array has one element in each byte. A kernel gets two 4-bit elements to a byte, the first in its low half.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from bn3dlab.core.case import NIBBLES, Array, is_narrow, type_name

_NAN_STEP = 1024  # far from every number


def narrowed(values: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds to the nearest value of a narrow dtype. ml_dtypes and en_dtypes cannot cast to each other's."""
    if type_name(values.dtype) == type_name(dtype):
        return values.view(dtype)
    wide = values.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(np.rint(wide) if type_name(dtype) == "int4" else wide).astype(dtype)


def as_vendors(array: Array) -> Array:
    """Returns the array in en_dtypes' type of its dtype if there is one: the vendor's goldens test for its name."""
    if not is_narrow(array.dtype) or not find_spec("en_dtypes"):
        return array
    return array.view(getattr(import_module("en_dtypes"), type_name(array.dtype), array.dtype))


@cache
def _values(dtype: np.dtype[Any]) -> Array:
    """Returns the value of each byte."""
    codes = np.arange(256, dtype=np.uint8) & (15 if type_name(dtype) in NIBBLES else 255)
    return codes.view(dtype).astype(np.float64)


def finite_values(dtype: np.dtype[Any]) -> Array:
    values = _values(dtype)
    return np.asarray(np.unique(values[np.isfinite(values)]))


def steps_between(a: Array, b: Array) -> Array:
    """Counts the steps of their dtype between two arrays. All NaNs are one value, and so are both zeros."""
    values = _values(a.dtype)
    places = np.where(np.isnan(values), _NAN_STEP, np.searchsorted(np.unique(values), values)).astype(np.float64)
    return np.asarray(np.abs(places[a.view(np.uint8)] - places[b.view(np.uint8)]))


def packed(array: Array) -> Array:
    codes = array.reshape(-1).view(np.uint8)
    pairs = codes[::2] & 15
    pairs[: codes.size // 2] |= codes[1::2] << 4
    return pairs


def unpacked(pairs: Array, count: int) -> Array:
    """Returns the codes of the first `count` elements, one in each byte."""
    pairs = pairs.reshape(-1).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)[:count]
