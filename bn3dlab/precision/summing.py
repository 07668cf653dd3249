"""Adds up the rows of an fp32 array in several ways."""

from collections.abc import Callable

import numpy as np

from bn3dlab.core.case import Array

_CORES, _BLOCK_ROWS = 64, 64


def _in_turn(terms: Array) -> Array:
    return np.asarray(np.cumsum(terms, axis=0)[-1])  # np.sum is free to choose its own order


def _runs(terms: Array, rows: int) -> Array:
    """Returns the sum of each run of this many rows."""
    padded = np.pad(terms, [(0, -len(terms) % rows), (0, 0)])
    return _in_turn(padded.reshape(-1, rows, terms.shape[1]).swapaxes(0, 1))


def _pairwise(terms: Array) -> Array:
    return np.asarray(terms[0]) if len(terms) == 1 else _pairwise(_runs(terms, 2))


def _compensated(terms: Array) -> Array:
    total = lost = np.zeros(terms.shape[1], np.float32)
    for term in terms:
        corrected = term - lost
        before, total = total, total + corrected
        lost = (total - before) - corrected
    return total


WAYS: dict[str, Callable[[Array], Array]] = {
    "one running sum": _in_turn,
    f"a running sum on each of {_CORES} cores": lambda terms: _in_turn(_runs(terms, -(-len(terms) // _CORES))),
    f"blocks of {_BLOCK_ROWS}, compensated": lambda terms: _compensated(_runs(terms, _BLOCK_ROWS)),
    f"blocks of {_BLOCK_ROWS}, then float64": lambda terms: _runs(terms, _BLOCK_ROWS).sum(axis=0, dtype=np.float64),
    "pairwise": _pairwise,
}
