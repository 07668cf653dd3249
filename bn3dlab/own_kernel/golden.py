"""Finds how far a right fp32 kernel may be from a golden that brings no limit, by asking the golden itself.

It runs again in float32, and on inputs that are moved a little. Where its answer moves far, the output is hard.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, is_float
from bn3dlab.core.errors import DefinitionError

LIMIT = 32  # units. One intermediate that is rounded to fp16 costs up to 8,192.
_ROUNDING = 2.0**-24
_PROBES = 4
_STRIDE = 16  # roundings that a probe moves an input by, so that it also finds a jump that lies nearby
_FLOAT32_SHARE = 0.25  # of the float32 golden's own error, in a unit
_NEIGHBOURS = 32
_MOST_MISJUDGED = 8  # times; four probes fall further short for one element in 2,000
_JUMP = 2.0**-8  # of the output's size: a larger move is no rounding
_MOST_JUMPS = 0.01  # of the elements. If more jump, the golden reads its inputs' bits, and is exact.
Golden = Callable[[Arrays], Arrays]


@dataclass
class Reference:
    """Flat arrays."""

    value: Array
    unit: Array
    slack: Array
    peer: Array | None = None  # the golden in float32


def as_floats(inputs: Arrays, dtype: Any, order: Any = "C") -> Arrays:
    """Copies, since a golden may write to what it gets."""
    return {
        name: array.astype(dtype if is_float(array.dtype) else array.dtype, order) for name, array in inputs.items()
    }


def _moved(inputs: Arrays, probe: int, sign: int) -> Arrays:
    rng, moved = np.random.default_rng(probe), as_floats(inputs, np.float64)
    for array in moved.values():
        if is_float(array.dtype):
            array += array * (sign * _STRIDE * _ROUNDING * rng.standard_normal(array.shape, np.float32))
    return moved


def _moved_keeping_ties(inputs: Arrays, probe: int, sign: int) -> Arrays:
    """Equal values move alike, and short ones such as 0.5 stay: a tie that is in the data has one right answer."""
    moves = sign * _STRIDE * _ROUNDING * np.random.default_rng(probe).standard_normal(65521)
    moved = as_floats(inputs, np.float64)
    for array in moved.values():
        if is_float(array.dtype):
            bits = array.astype(np.float32).view(np.uint32)
            array += array * np.where(bits & 0x1FFF, moves[bits % len(moves)], 0)
    return moved


def _steadied(spread: Array, size: Array) -> Array:
    """A few probes misjudge one element in thousands, so each may take the mean spread of its neighbours.

    But beside a mask's -1e9 that would let any small value through. So it takes no more than one of its size has.
    """
    runs = np.arange(spread.size) // _NEIGHBOURS
    nearby = (np.bincount(runs, spread) / np.bincount(runs))[runs]
    exponents, largest = size.view(np.int64) >> 52, np.zeros(2048)  # float64 has 52 bits of fraction, 11 of exponent
    np.maximum.at(largest, exponents, spread)
    return np.asarray(np.maximum(spread, np.minimum(nearby, np.maximum(largest[exponents], _MOST_MISJUDGED * spread))))


class _Prober:
    def __init__(self, golden: Golden, inputs: Arrays, values: Arrays) -> None:
        self._golden, self._inputs, self.values = golden, inputs, values
        self.sizes, self.jump_from = {}, {}
        for name, value in values.items():
            size = self.sizes[name] = np.nan_to_num(np.abs(value.astype(np.float64)), posinf=0)
            self.jump_from[name] = _JUMP * np.maximum(size, size.mean()) if is_float(value.dtype) else 0.0
        self.saw_a_jump = False

    def answers(self, inputs: Arrays) -> Arrays | None:
        try:
            answers = self._golden(inputs)
        except DefinitionError:  # a golden may insist on float64, or on exact inputs
            return None
        alike = all(name in answers and answers[name].size == value.size for name, value in self.values.items())
        return {name: answers[name].ravel() for name in self.values} if alike else None

    def moves(self, answers: Arrays | None) -> Arrays:
        """How far each answer is from the float64 one; 0 where either is not finite."""
        moves = {}
        for name, value in self.values.items():
            move = np.abs((value if answers is None else answers[name]).astype(np.float64) - value)
            move[~np.isfinite(move)] = 0
            moves[name] = move
            self.saw_a_jump |= bool((move > self.jump_from[name]).any())
        return moves

    def pairs(self, move: Callable[[Arrays, int, int], Arrays]) -> Iterator[list[Arrays]]:
        for probe in range(_PROBES):
            yield [self.moves(self.answers(move(self._inputs, probe, sign))) for sign in (1, -1)]


def references(golden: Golden, inputs: Arrays, values: Arrays) -> dict[str, Reference]:
    """`values` are the golden's flat answers on `inputs` in float64."""
    with np.errstate(all="ignore"):
        prober = _Prober(golden, inputs, values)
        # numpy sums pairwise along an array's inner axis and in turn along the others, so this tries both ways.
        narrow = [prober.answers(as_floats(inputs, np.float32, order)) for order in "CF"]
        narrow_moves = [prober.moves(answers) for answers in narrow]
        squares = {name: np.zeros(value.size) for name, value in values.items()}
        for up, down in prober.pairs(_moved):
            for name in values:  # a slope shows on both sides, and a jump on one
                squares[name] += np.minimum(np.minimum(up[name], down[name]), prober.jump_from[name]) ** 2

        farthest = {name: np.maximum(*(moves[name] for moves in narrow_moves)) for name in values}
        found = {}
        for name, value in values.items():
            spread = np.maximum(
                np.sqrt(squares[name] / _PROBES) / _STRIDE,
                _FLOAT32_SHARE * np.minimum(farthest[name], prober.jump_from[name] / _STRIDE),
            )
            size = prober.sizes[name]
            # A card takes a subnormal for zero.
            unit = np.maximum(_steadied(spread, size), np.maximum(size * _ROUNDING, 2.0**-126))
            found[name] = Reference(value, unit, np.zeros(value.size), narrow[0][name] if narrow[0] else None)

        # Beside a jump, as of floor() or argmax(), a right kernel may land on either side.
        for up, down in prober.pairs(_moved_keeping_ties) if prober.saw_a_jump else ():
            farthest = {name: np.maximum(farthest[name], np.maximum(up[name], down[name])) for name in values}
        for name, reference in found.items():
            jumps = farthest[name] > prober.jump_from[name]
            if np.count_nonzero(jumps) <= _MOST_JUMPS * jumps.size:
                reference.slack[jumps] = farthest[name][jumps]
    return found
