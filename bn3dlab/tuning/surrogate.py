"""A Gaussian process over the points of a finite space, which says where an improvement is most likely."""

import math
from collections.abc import Sequence
from contextlib import ContextDecorator
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from bn3dlab.core.case import Array

_FIT_STEPS, _MOST_FITTED = 12, 120
_PRIOR_SPREAD = 1.0  # of each log weight
_NOISE = 0.01
# More would spin on the cores that time the next trial.
_one_thread: ContextDecorator = ThreadpoolController().wrap(limits=1, user_api="blas")


def distances(values: Sequence[Any]) -> Array:
    """Returns the ways in which two values of a knob can differ, as tables of [way, value, value] from 0 to 1.

    Any two differ in kind. Numbers also differ in order, and sizes in their alignment: 64 may be more like 128
    than like 48. The fit finds which of these matter.
    """
    if len(values) > 1 and values[-1] is None:  # left to the default rule, whose choice may lie anywhere
        tables = np.pad(distances(values[:-1]), [(0, 0), (0, 1), (0, 1)], constant_values=0.5)
        tables[:, -1, -1] = 0
        return tables
    ways = [1 - np.eye(len(values))]
    if len(values) > 2 and all(isinstance(value, int | float) for value in values):
        scales = [np.arange(len(values))]
        if all(isinstance(value, int) and value > 0 for value in values):
            twos = np.array([(value & -value).bit_length() for value in values])
            if (np.diff(twos) < 0).any():
                scales += [twos, np.array([value & (value - 1) == 0 for value in values], int)]
        ways += [np.abs(scale[:, None] - scale) / np.ptp(scale) for scale in scales if np.ptp(scale)]
    return np.array(ways)


@_one_thread
def expected_improvement(tables: Sequence[Array], seen: Array, scores: Array, candidates: Array) -> Array:
    """Returns each candidate's expected gain in score. A point holds an index into each knob's values."""
    y = (scores - scores.mean()) / (scores.std() or 1)
    apart = np.concatenate([table[:, column[:, None], column] for table, column in zip(tables, seen.T, strict=True)])
    prior = np.concatenate([np.full(len(table), 2.5 / len(tables) / len(table)) for table in tables])
    # The fit's cost goes with the cube of the points, and half of so many tell the weights as well.
    step = 2 if len(y) > _MOST_FITTED else 1
    weights, noise = _fit(apart[:, ::step, ::step], y[::step], prior)
    inverse = np.linalg.inv(np.exp(-np.tensordot(weights, apart, 1)) + noise * np.eye(len(y)))
    exponent, start = np.zeros((len(candidates), len(y))), 0
    for table, column, own in zip(tables, seen.T, candidates.T, strict=True):
        exponent -= np.tensordot(weights[start : start + len(table)], table[:, :, column], 1)[own]
        start += len(table)
    between = np.exp(exponent, out=exponent)
    level = inverse.sum(0) @ y / inverse.sum()  # the plain mean would count a cluster of good points many times
    alpha = inverse @ (y - level)
    variance = (y - level) @ alpha / len(y) or 1
    spread = np.sqrt(variance * np.maximum(1 - ((between @ inverse) * between).sum(1), 1e-9))
    z = (level + between @ alpha - y.max()) / spread
    below = np.array([math.erfc(value) for value in (-z / math.sqrt(2)).tolist()]) / 2
    gain: Array = spread * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return gain


def _fit(apart: Array, y: Array, prior: Array) -> tuple[Array, float]:
    """Returns the most probable weights and noise, by steps along the gradient's sign, whose size needs no tuning."""
    flat, n = apart.reshape(len(apart), -1), len(y)
    centre = np.log([*prior, _NOISE])
    theta, step, last = centre.copy(), np.full(len(centre), 0.4), np.zeros(len(centre))
    for _ in range(_FIT_STEPS):
        scale = np.exp(theta)
        similar = np.exp(-scale[:-1] @ flat).reshape(n, n)
        inverse = np.linalg.inv(similar + scale[-1] * np.eye(n))
        residual = y - inverse.sum(0) @ y / inverse.sum()
        alpha = inverse @ residual
        slope = (np.outer(alpha, alpha) * n / (residual @ alpha or 1) - inverse) / 2
        gradient = np.append(-flat @ (slope * similar).ravel(), np.trace(slope)) * scale
        sign = np.sign(gradient - (theta - centre) / _PRIOR_SPREAD**2)
        step *= np.where(sign * last < 0, 0.5, 1.1)
        theta, last = theta + step * sign, sign
    return np.exp(theta[:-1]), float(np.exp(theta[-1]))
