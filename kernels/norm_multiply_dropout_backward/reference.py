"""dropout(u · LayerNorm(x)) and its gradients in float64, written from their formulas, for [rows, C] arrays.

Each result comes with its unit of error: 2^-24 times its formula with every term replaced by its absolute value.
"""

from collections.abc import Iterator

import numpy as np

from bn3dlab.api import dropout
from bn3dlab.core.case import Array, Arrays, Case

_PIECE = 1 << 15
_UNIT = 2.0**-24
Results = dict[str, tuple[Array, Array]]


def row_runs(case: Case) -> Iterator[slice]:
    rows, step = case.elements // case.channels, max(_PIECE // case.channels, 1)
    return (slice(row, min(row + step, rows)) for row in range(0, rows, step))


def pieces(case: Case, inputs: Arrays) -> Iterator[tuple[int, Arrays]]:
    """Runs of rows that fit the cache, as the reference's arguments, and the first row of each."""
    columns = case.channels
    data: Arrays = {name: inputs[name].reshape(-1, columns) for name in ("d_out", "x", "u") if name in inputs}
    data |= {name: inputs[name].reshape(-1) for name in ("mean", "var") if name in inputs}
    for rows in row_runs(case):
        count = (rows.stop - rows.start) * columns
        kept = dropout.kept(inputs["mask"], case.options["dropout_ratio"], rows.start * columns, count)
        whole = {"weight": inputs["weight"], "bias": inputs["bias"], "kept": kept.reshape(-1, columns)}
        yield rows.start, {**whole, **{name: array[rows] for name, array in data.items()}}


def _wide(*arrays: Array) -> list[Array]:
    return [np.asarray(array, np.float64) for array in arrays]


def _row_mean(terms: Array) -> Array:
    return np.asarray(terms.mean(axis=1, keepdims=True))


def _inverse_deviation(var: Array, eps: float) -> Array:
    # The kernels take eps as fp32, so that rounding is part of the input and not of the error.
    return np.asarray(1 / np.sqrt(var + float(np.float32(eps))))


def statistics(x: Array) -> tuple[Array, Array]:
    """Each row's mean and biased variance, as columns."""
    (x,) = _wide(x)
    mean = _row_mean(x)
    return mean, _row_mean((x - mean) ** 2)


def forward(
    x: Array, u: Array, weight: Array, bias: Array, kept: Array, *, eps: float, dropout_ratio: float
) -> Results:
    x, u, weight, bias = _wide(x, u, weight, bias)
    mean, var = statistics(x)
    scaled, gain = (x - mean) * _inverse_deviation(var, eps) * weight, u * dropout.scale(dropout_ratio)
    output, size = (np.where(kept, v, 0) for v in (gain * (scaled + bias), abs(gain) * (abs(scaled) + abs(bias))))
    return {"output": (output, size * _UNIT), "mean": (mean, _row_mean(abs(x)) * _UNIT), "var": (var, var * _UNIT)}


def backward(
    d_out: Array,
    x: Array,
    u: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    var: Array,
    kept: Array,
    *,
    eps: float,
    dropout_ratio: float,
) -> Results:
    """d_weight and d_bias, and their units, add up over pieces of rows."""
    d_out, x, u, weight, bias, mean, var = _wide(d_out, x, u, weight, bias, mean.reshape(-1, 1), var.reshape(-1, 1))
    g, q = np.where(kept, d_out * dropout.scale(dropout_ratio), 0), _inverse_deviation(var, eps)
    h, e = (x - mean) * q, g * u
    w = e * weight
    hw, wh, eh = h * weight, w * h, e * h
    return {
        "d_u": (g * (hw + bias), abs(g) * (abs(hw) + abs(bias)) * _UNIT),
        "d_x": (
            (w - _row_mean(w) - h * _row_mean(wh)) * q,
            (abs(w) + _row_mean(abs(w)) + abs(h) * _row_mean(abs(wh))) * (q * _UNIT),
        ),
        "d_weight": (eh.sum(axis=0), abs(eh).sum(axis=0) * _UNIT),
        "d_bias": (e.sum(axis=0), abs(e).sum(axis=0) * _UNIT),
    }
