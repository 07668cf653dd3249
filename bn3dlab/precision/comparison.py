"""Compares one piece of an output with its reference, and narrows results to 16 bits in right and wrong ways."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, is_float, is_narrow, ulp_of
from bn3dlab.core.narrow import steps_between
from bn3dlab.operators.base import Expected

CLASSES = ("finite", "+Inf", "-Inf", "NaN")


def classes(values: Array) -> Array:
    """Returns each value's position in CLASSES."""
    return np.asarray(np.isposinf(values) + 2 * np.isneginf(values) + 3 * np.isnan(values))


@dataclass(frozen=True)
class Compared:
    """Holds one piece of an output beside its reference. Errors are 0 where either is not finite."""

    expected: Expected
    stored: Array  # in the output's dtype
    actual: Array
    golden: Array  # the float64 result, infinite where it would be so in the output's dtype
    finite: Array
    wrong_class: Array
    error: Array
    ulps: Array
    units: Array  # what is left after half an ULP


def overflow_edge(dtype: Any) -> float:
    """Returns the least size that rounds to Inf."""
    info = ml_dtypes.finfo(dtype)
    return float(float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant))


def piece_of(output: Array, expected: Expected) -> Array:
    return output.reshape(-1)[expected.start : expected.start + expected.value.size]


def compare(output: Array, expected: Expected) -> Compared:
    return compare_piece(piece_of(output, expected), expected)


def compare_piece(stored: Array, expected: Expected) -> Compared:
    value = expected.value
    if not is_float(stored.dtype):
        return _compare_steps(stored, expected)
    actual, golden = stored.astype(np.float64), value
    fits = np.abs(value) < overflow_edge(stored.dtype)
    finite = np.isfinite(actual) & fits
    error = np.abs(actual - value)
    wrong_class = ~finite
    if wrong_class.any():
        golden = np.where(fits, value, value * np.inf)
        wrong_class = classes(actual) != classes(golden)
        error[~finite], value = 0, np.where(finite, value, 0)
    ulp = ulp_of(value, stored.dtype)
    beyond = error - ulp / 2 - expected.slack
    units = np.where(beyond > 0, beyond / expected.unit, 0)
    if expected.stale is not None:
        units[actual == expected.stale] = np.inf
    return Compared(expected, stored, actual, golden, finite, wrong_class, error, error / ulp, units)


def _compare_steps(stored: Array, expected: Expected) -> Compared:
    actual, golden = stored.astype(np.float64), expected.value.astype(np.float64)
    if is_narrow(stored.dtype):
        error, steps = np.nan_to_num(np.abs(actual - golden), posinf=0), steps_between(stored, expected.value)
        steps[np.isnan(golden) & (actual == 0) & expected.zero_for_nan] = 0
    else:  # float64 cannot tell two large integers apart
        error = steps = np.where(stored != expected.value, np.maximum(np.abs(actual - golden), 1), 0)
    units = np.where(steps > expected.slack, steps / expected.unit, 0)
    finite = np.ones(stored.size, bool)
    return Compared(replace(expected, value=golden), stored, actual, golden, finite, ~finite, error, steps, units)


def wrong_bits(piece: Compared) -> Array:
    exact, bits = piece.expected.exact, f"u{piece.stored.itemsize}"
    if exact is None:
        return np.zeros(piece.stored.size, bool)
    return np.asarray((piece.stored.view(bits) != exact.view(bits)) & np.isfinite(exact))


def cast_nearest(values: Array, dtype: Any) -> Array:
    return values.astype(np.float32).astype(dtype)


def cast_truncated(values: Array, dtype: Any) -> Array:
    values = values.astype(np.float32)
    near = values.astype(dtype)
    bits = np.asarray(near.view(np.uint16) - (abs(near.astype(np.float32)) > abs(values)), np.uint16)
    return np.asarray(bits.view(dtype))


def find_ties(values: Array, dtype: Any) -> tuple[Array, Array]:
    """Returns which fp32 values lie halfway between two of `dtype`, and the bits of the outer neighbour."""
    inner = cast_truncated(values, dtype)
    outer = inner.view(np.uint16) + np.uint16(1)
    return values - inner.astype(np.float32) == outer.view(dtype).astype(np.float32) - values, outer


def cast_ties_away(values: Array, dtype: Any) -> Array:
    tie, outer = find_ties(values.astype(np.float32), dtype)
    return np.asarray(np.where(tie, outer.view(dtype), cast_nearest(values, dtype)))
