"""The four BatchNorm3d training operators in float64, written from their formulas."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Case

CHANNEL_AXIS = {"NCDHW": 1, "NDHWC": 4}
_PIECE = 1 << 16


def pieces(case: Case, grads: Array, x: Array, *parameters: Array) -> Iterator[tuple[int, list[Array]]]:
    """Consecutive runs of the data, as NCDHW views with their channels' parameters, and where each starts."""
    channels, plane = case.channels, math.prod(case.shape[case.channel_axis + 1 :])
    grads, x = (data.reshape(-1, channels, plane, 1, 1) for data in (grads, x))
    rows, planes = max(_PIECE // (channels * plane), 1), max(_PIECE // plane, 1)
    for n in range(0, len(x), rows):
        for c in range(0, channels, planes):
            for i in range(0, plane, _PIECE):
                piece = np.s_[n : n + rows, c : c + planes, i : i + _PIECE]
                yield (n * channels + c) * plane + i, [grads[piece], x[piece], *(p[piece[1]] for p in parameters)]


def totals(case: Case, sums_of: Callable[..., Sequence[Array]], grads: Array, x: Array, *parameters: Array) -> Array:
    """Adds up the per-channel sums that `sums_of` takes of each piece. One row for each."""
    rows = np.zeros((0, 0))
    for _, (*piece, channels) in pieces(case, grads, x, *parameters, np.arange(case.channels)):
        sums = sums_of(*piece)
        rows = rows if rows.size else np.zeros((len(sums), case.channels))
        rows[:, channels] += sums
    return rows


def statistics(case: Case, x: Array, kind: str) -> Array:
    """Two rows: sum and square_sum, or for "moments" the mean and the biased variance, in two passes."""
    sums, num = totals(case, lambda _, piece: bn3d_training_reduce(piece), x, x), case.elements // case.channels
    if kind == "sums":
        return sums

    def about_the_mean(_: Array, piece: Array, mean: Array) -> tuple[Array, Array]:
        return bn3d_training_reduce(_wide(piece) - _per_channel(mean, "NCDHW"))

    return np.stack([sums[0] / num, totals(case, about_the_mean, x, x, sums[0] / num)[1] / num])


def _wide(data: Any) -> Array:
    return np.asarray(data, np.float64)


def _per_channel(vector: Any, layout: str) -> Array:
    return _wide(vector).reshape((-1,) + (1,) * (4 - CHANNEL_AXIS[layout]))


def _channel_sum(data: Array, layout: str) -> Array:
    return _wide(data.sum(axis=tuple(axis for axis in range(5) if axis != CHANNEL_AXIS[layout])))


def _deviation(variance: Any, epsilon: float, layout: str) -> Array:
    # The kernels take epsilon as fp32, so that rounding is part of the input and not of the error.
    return _wide(np.sqrt(_per_channel(variance, layout) + float(np.float32(epsilon))))


def _num(data: Array, layout: str) -> int:
    return int(data.size // data.shape[CHANNEL_AXIS[layout]])


def bn3d_training_reduce(x: Array, *, layout: str = "NCDHW") -> tuple[Array, Array]:
    """Returns sum and square_sum."""
    x = _wide(x)
    return _channel_sum(x, layout), _channel_sum(x * x, layout)


def batch_statistics(total: Array, square_sum: Array, num: int) -> tuple[Array, Array]:
    """The mean and the biased variance."""
    mean = _wide(total) / num
    return mean, np.maximum(_wide(square_sum) / num - mean * mean, 0)


def normalise(
    x: Array, mean: Array, variance: Array, scale: Array, offset: Array, *, epsilon: float, layout: str = "NCDHW"
) -> tuple[Array, Array]:
    """Returns y and its unit of error."""
    gain, shift = _per_channel(scale, layout) / _deviation(variance, epsilon, layout), _per_channel(offset, layout)
    scaled = (_wide(x) - _per_channel(mean, layout)) * gain
    return scaled + shift, (abs(scaled) + abs(shift)) * 2.0**-24


def running(batch: Any, old: Any, factor: float, num: int) -> tuple[Any, Any]:
    """The new running mean and variance, from the batch's pair and the old one."""
    unbiased = batch[1] * (num / (num - 1) if num > 1 else 0)
    return factor * batch[0] + (1 - factor) * old[0], factor * unbiased + (1 - factor) * old[1]


def bn3d_training_update(
    x: Array,
    sum: Array,
    square_sum: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    factor: float,
    epsilon: float,
    layout: str = "NCDHW",
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns y, the new running mean and (unbiased) variance, batch_mean and batch_variance."""
    num = _num(x, layout)
    batch = batch_statistics(sum, square_sum, num)
    y, _ = normalise(x, *batch, scale, offset, epsilon=epsilon, layout=layout)
    return y, *running(batch, _wide([mean, variance]), factor, num), *batch


def bn3d_training_update_grad(
    grads: Array, x: Array, batch_mean: Array, batch_variance: Array, *, epsilon: float = 1e-4, layout: str = "NCDHW"
) -> tuple[Array, Array]:
    """Returns diff_scale and diff_offset."""
    grads = _wide(grads)
    normalised = (_wide(x) - _per_channel(batch_mean, layout)) / _deviation(batch_variance, epsilon, layout)
    return _channel_sum(grads * normalised, layout), _channel_sum(grads, layout)


def bn3d_training_reduce_grad(
    grads: Array,
    x: Array,
    diff_scale: Array,
    diff_offset: Array,
    scale: Array,
    batch_mean: Array,
    batch_variance: Array,
    *,
    epsilon: float = 1e-4,
    layout: str = "NCDHW",
    num: int | None = None,
) -> tuple[Array, Array]:
    """Returns y and its unit of error. `num` is the whole tensor's N·D·H·W, when this is a piece of it."""
    num = num or _num(x, layout)
    grads, s = _wide(grads), _deviation(batch_variance, epsilon, layout)
    slope = _per_channel(diff_scale, layout) * (_wide(x) - _per_channel(batch_mean, layout)) / (num * s)
    shift = _per_channel(diff_offset, layout) / num
    gain = _per_channel(scale, layout) / s
    return (grads - slope - shift) * gain, (np.abs(grads) + np.abs(slope) + np.abs(shift)) * np.abs(gain) * 2.0**-24
