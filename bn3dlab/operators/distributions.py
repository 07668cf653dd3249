"""Turns any operator's ordinary inputs into harder ones. Integers and masks stay, and positive data stay positive."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, is_float
from bn3dlab.operators.numerics import Distribution

# Changes a tensor, which it gets as rows in float64. It is told the largest value that the tensor may hold.
Change = Callable[[Array, float, np.random.Generator], None]


def _is_signed(rows: Array) -> bool:
    return bool(rows.min() < 0)


def _scaled(factor: float) -> Change:
    def scale(rows: Array, largest: float, rng: np.random.Generator) -> None:
        np.clip(rows * factor, -largest, largest, out=rows)

    return scale


def _tiny(rows: Array, largest: float, rng: np.random.Generator) -> None:
    """Scales to the size of a late gradient, at which an epsilon counts. fp16 has no normal number so small."""
    rows *= 1e-6 if largest > 2**16 else 1e-3


def _shifted(shift: float) -> Change:
    def move(rows: Array, largest: float, rng: np.random.Generator) -> None:
        if shift > 0 or _is_signed(rows):
            np.clip(rows + shift, -largest, largest, out=rows)

    return move


def _zero_row(rows: Array, largest: float, rng: np.random.Generator) -> None:
    if rows.min() <= 0:
        rows[len(rows) // 2] = rows[:, rows.shape[1] // 2] = 0


def _constant_row(rows: Array, largest: float, rng: np.random.Generator) -> None:
    rows[len(rows) // 2] = rows[:, rows.shape[1] // 2] = rows.max()


def _ties(rows: Array, largest: float, rng: np.random.Generator) -> None:
    np.clip(np.ceil(rows * 2) / 2, -largest, largest, out=rows)


def _plant(rows: Array, values: list[float], rng: np.random.Generator) -> None:
    rows.reshape(-1)[rng.integers(rows.size, size=len(values))] = values


def _extremes(rows: Array, largest: float, rng: np.random.Generator) -> None:
    # fp32 has no wider type to work in, so a right kernel needs room to apply its factors in another order.
    end = largest / 16 if largest > 2**16 else largest
    if is_signed := _is_signed(rows):
        rows[0] = -end / rows.shape[1] if largest > 2**16 else -end  # so that its sum fits too
    _plant(rows, [end, 1 / end, *([-end, -1 / end] if is_signed else [])], rng)


def _nan(rows: Array, largest: float, rng: np.random.Generator) -> None:
    _plant(rows, [np.nan] * 3, rng)


def _infinity(rows: Array, largest: float, rng: np.random.Generator) -> None:
    _plant(rows, [np.inf, -np.inf] if _is_signed(rows) else [np.inf], rng)


def _masked(rows: Array, largest: float, rng: np.random.Generator) -> None:
    """Pads with -Inf as attention does, so that whole tiles hold nothing else: a row's end, a row's start, a row."""
    if _is_signed(rows):
        kept = rows.shape[1] // 8 + 1
        rows[:1, kept:] = rows[1:2, :-kept] = rows[3:4] = -np.inf


def _of_the_data(change: Change) -> Distribution:
    """Applies a change to the largest float inputs. The smaller ones are parameters, such as weights or statistics."""

    def apply(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
        floats = [array for array in inputs.values() if is_float(array.dtype) and array.size]
        for array in floats:
            rows = array.astype(np.float64).reshape(-1, array.shape[-1] if array.ndim else 1)
            if array.size == max(each.size for each in floats) and not np.isin(rows, (0, 1)).all():
                change(rows, float(ml_dtypes.finfo(array.dtype).max), rng)
                array[...] = rows.reshape(array.shape)

    return apply


_CHANGES: dict[str, Change] = {
    "small": _scaled(1e-2),
    "large": _scaled(50),
    "tiny": _tiny,
    "negative": _shifted(-200),
    "large_mean": _shifted(1000),
    "zero_row": _zero_row,
    "constant_row": _constant_row,
    "ties": _ties,
    "extremes": _extremes,
    "nan": _nan,
    "infinity": _infinity,
    "masked": _masked,
}
DISTRIBUTIONS = {name: _of_the_data(change) for name, change in _CHANGES.items()}
# On these, nothing overflows in a right kernel, so they need no account of where fp32 does.
MILD = ("small", "large", "negative", "large_mean", "zero_row", "constant_row", "ties")
