"""Finds how far rounding can move a golden's answers, by running it on inputs that are moved a little."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, is_float, is_narrow, ulp_of
from bn3dlab.core.errors import DefinitionError
from bn3dlab.core.narrow import narrowed, steps_between
from bn3dlab.operators.numerics import SMALLEST_NORMAL
from bn3dlab.operators.specs import Expected

LIMIT = 32  # units. One intermediate that is rounded to fp16 costs up to 8,192.
ROUNDING = 2.0**-24
_PROBES = 4
_STRIDE = 16  # roundings that a probe moves an input by, so that it also finds a jump that lies nearby
_FLOAT32_SHARE = 0.25  # of the float32 golden's own error, in a unit
_NEIGHBOURS = 32
_MOST_MISJUDGED = 8  # times; four probes fall further short for one element in 2,000
_JUMP = 2.0**-8  # of the output's size: a larger move is no rounding
MOST_JUMPS = 0.01  # of the elements. If more jump, the golden reads its inputs' bits, and is exact.
_LONG_SUM = 512  # terms. The limit covers a shorter one as it is.
# Adding n terms in turn errs by about 0.25·√n roundings of the sum, or 0.3·√n slopes if their signs differ.
_IN_TURN, _IN_TURN_MIXED = 1 / 22, 1 / 10  # of √n, in a unit. Four probes find a slope only roughly.
_MOST_KEPT_NOISE = 1 << 20  # elements
Golden = Callable[[Arrays], Arrays]


@dataclass
class Limit:
    """One output's float64 value, and how far rounding can move each element. The arrays are flat."""

    value: Array
    unit: Array
    slack: Array
    condition: Array
    peer: Array | None = None  # the golden in float32

    def expected(self, name: str, run: slice) -> Expected:
        value, slack = self.value[run], self.slack[run]
        if not is_float(value.dtype):
            return Expected(name, run.start, value, np.ones(value.size), 0, slack=slack)
        peer = None if self.peer is None else self.peer[run]
        return Expected(
            name, run.start, value, self.unit[run], LIMIT, slack=slack, peer=peer, condition=self.condition[run]
        )


def as_floats(inputs: Arrays, dtype: Any, order: Any = "C") -> Arrays:
    """Returns copies with the floats in `dtype`, since a golden may write to what it gets."""
    return {
        name: array.astype(dtype if is_float(array.dtype) else array.dtype, order) for name, array in inputs.items()
    }


def sizes_of(values: Array) -> Array:
    """Returns the magnitudes in float64, with 0 for those that are not finite."""
    sizes = np.abs(values.astype(np.float64, copy=False))
    sizes[~np.isfinite(sizes)] = 0
    return np.asarray(sizes)


def _noise(probe: int, sizes: tuple[int, ...]) -> Iterator[Array]:
    rng = np.random.default_rng(probe)
    return (_STRIDE * ROUNDING * rng.standard_normal(size, np.float32) for size in sizes)


@lru_cache(2 * _PROBES)
def _kept_noise(probe: int, sizes: tuple[int, ...]) -> list[Array]:
    return list(_noise(probe, sizes))


def _moved(inputs: Arrays, probe: int, sign: int) -> Arrays:
    moved = as_floats(inputs, np.float64)
    floats = [array.reshape(-1) for array in moved.values() if is_float(array.dtype)]
    sizes = tuple(array.size for array in floats)
    draw = _kept_noise if sum(sizes) <= _MOST_KEPT_NOISE else _noise  # drawing takes longer than most goldens
    for array, noise in zip(floats, draw(probe, sizes), strict=True):
        (np.add if sign > 0 else np.subtract)(array, array * noise, out=array)
    return moved


def _moved_keeping_ties(inputs: Arrays, probe: int, sign: int) -> Arrays:
    """Moves equal values alike, and leaves short ones such as 0.5: a tie in the data has one right answer."""
    moves = sign * _STRIDE * ROUNDING * np.random.default_rng(probe).standard_normal(65521)
    moved = as_floats(inputs, np.float64)
    for array in moved.values():
        if is_float(array.dtype):
            bits = array.astype(np.float32).view(np.uint32)
            array += array * np.where(bits & 0x1FFF, moves[bits % len(moves)], 0)
    return moved


def _thinned(inputs: Arrays, stride: int) -> Arrays:
    """Halves one random element in each `stride`."""
    rng = np.random.default_rng(stride)
    thinned = as_floats(inputs, np.float64)
    for array in thinned.values():
        if is_float(array.dtype):
            starts = np.arange(array.size // stride) * stride
            array.reshape(-1)[starts + rng.integers(stride, size=starts.size)] /= 2
    return thinned


def _steadied(spread: Array, size: Array) -> Array:
    """Lets each element take its neighbours' mean spread, since a few probes misjudge one in thousands.

    But beside a mask's -1e9 that would let any small value through. So it takes no more than one of its size has.
    """
    runs = np.arange(spread.size) // _NEIGHBOURS
    nearby = (np.bincount(runs, spread) / np.bincount(runs))[runs]
    exponents = size.view(np.int64) >> 52  # float64 has 52 bits of fraction, and 11 of exponent
    largest = np.zeros(2048)
    np.maximum.at(largest, exponents, spread)
    return np.asarray(np.maximum(spread, np.minimum(nearby, np.maximum(largest[exponents], _MOST_MISJUDGED * spread))))


def answers_like(golden: Golden, inputs: Arrays, values: Arrays) -> Arrays | None:
    """Returns the golden's flat answers, if it takes the inputs and gives as many as `values` has."""
    try:
        answers = golden(inputs)
    except DefinitionError:  # a golden may insist on float64, or on exact inputs
        return None
    if not all(name in answers and answers[name].size == value.size for name, value in values.items()):
        return None
    flat = {name: answers[name].ravel() for name in values}
    return flat | {name: narrowed(flat[name], own.dtype) for name, own in values.items() if is_narrow(own.dtype)}


class _Prober:
    def __init__(self, golden: Golden, inputs: Arrays, values: Arrays) -> None:
        self._golden = golden
        self._inputs = inputs
        self.values = values
        self.sizes = {name: sizes_of(value) for name, value in values.items()}
        self.jump_from = {
            name: _JUMP * np.maximum(size, size.mean()) if is_float(values[name].dtype) else 0.0
            for name, size in self.sizes.items()
        }
        self.saw_a_jump = False
        self.flips: Arrays = {}  # where the golden rounds to 16 bits itself: the neighbour that a probe gave
        self.ties = {name: np.zeros(value.size, bool) for name, value in values.items() if is_narrow(value.dtype)}

    def answers(self, inputs: Arrays) -> Arrays | None:
        return answers_like(self._golden, inputs, self.values)

    def moves(self, answers: Arrays | None) -> Arrays:
        """Returns how far each answer is from the float64 one; 0 where either is not finite."""
        moves = {}
        for name, value in self.values.items():
            answer = value if answers is None else answers[name]
            exact = answer.astype(np.float64, copy=False)
            move = steps_between(answer, value) if is_narrow(value.dtype) else np.abs(exact - value)
            move[~np.isfinite(move)] = 0
            moves[name] = move
            self.saw_a_jump |= bool((move > self.jump_from[name]).any())
            if name in self.ties:
                self._note_ties(name, answer, np.flatnonzero(move == 1))
            if answers and answers[name].itemsize == 2 and is_float(answers[name].dtype):
                flipped = (move > 0) & (move <= 2 * ulp_of(value, answers[name].dtype))
                self.flips.setdefault(name, value.copy())[flipped] = answers[name][flipped]
        return moves

    def _note_ties(self, name: str, answer: Array, flipped: Array) -> None:
        """Marks where a probe gave a narrow output's neighbour, so that a right kernel may too.

        If an input already is that boundary, times a power of two, nothing rounds before the cast. Then the cast's
        rounding mode alone decides, and there is one right answer.
        """
        own, other = (each[flipped].astype(np.float64) for each in (self.values[name], answer))
        boundaries = np.abs(np.frexp([own, (own + other) / 2])[0])
        is_open = np.ones(flipped.size, bool)
        for array in self._inputs.values():
            if array.size == answer.size:
                is_open &= (np.abs(np.frexp(array.reshape(-1)[flipped].astype(np.float64))[0]) != boundaries).all(
                    axis=0
                )
        self.ties[name][flipped[is_open]] = True

    def pairs(self, move: Callable[[Arrays, int, int], Arrays]) -> Iterator[list[Arrays]]:
        for probe in range(_PROBES):
            yield [self.moves(self.answers(move(self._inputs, probe, sign))) for sign in (1, -1)]

    def in_turn(self, slopes: Arrays) -> Arrays:
        """Returns the units of long sums that are added in turn along an axis, as neither `sum` nor `@` adds them.

        The fewer inputs must change for most elements to move, the more terms they have.
        """
        longest = max((length for array in self._inputs.values() for length in array.shape), default=1)
        largest = max((array.size for array in self._inputs.values()), default=1)
        # For many rows of the input's size, as of a softmax, the golden in column order already adds in turn.
        sums = [name for name, value in self.values.items() if longest == largest or value.size != largest]
        units: Arrays = {}
        totals: Arrays = {}  # of the terms' sizes, at least
        terms = _LONG_SUM
        while sums and longest >= _LONG_SUM and terms <= largest:
            moves = self.moves(self.answers(_thinned(self._inputs, terms)))
            sums = [name for name in sums if np.count_nonzero(moves[name]) > np.count_nonzero(self.sizes[name]) / 2]
            for name in sums:
                size, slope = self.sizes[name], _steadied(slopes[name], self.sizes[name])
                total = totals.setdefault(name, np.maximum.reduce([size, slope / ROUNDING, 2 * terms * moves[name]]))
                root = math.sqrt(min(2 * terms, longest))
                unit = root * np.maximum(_IN_TURN * size * ROUNDING, _IN_TURN_MIXED * slope)
                units[name] = np.minimum(unit, total / terms / (3 * LIMIT))  # so that one lost term still shows
            terms *= 2
        return units


def find_limits(golden: Golden, inputs: Arrays, values: Arrays) -> dict[str, Limit]:
    """Finds how far a right fp32 kernel may be from `values`, the golden's flat answers on `inputs` in float64.

    The golden runs again in float32, and on inputs that are moved a little. Where it moves far, the output is hard.
    """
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
        slopes = {name: np.sqrt(square / _PROBES) / _STRIDE for name, square in squares.items()}
        found = {}
        for name, value in values.items():
            size, slope = prober.sizes[name], slopes[name]
            spread = np.maximum(slope, _FLOAT32_SHARE * np.minimum(farthest[name], prober.jump_from[name] / _STRIDE))
            # A card takes a subnormal for zero.
            unit = np.maximum(_steadied(spread, size), np.maximum(size * ROUNDING, SMALLEST_NORMAL))
            condition = np.fmax(slope / ROUNDING / size, 1).astype(np.float32)
            peer = narrow[0][name] if narrow[0] else None
            limit = found[name] = Limit(value, unit, np.zeros(value.size), condition, peer)
            if name in prober.flips:  # before the golden rounded it, such an element was at a tie
                limit.slack = sizes_of(prober.flips[name] - value)
                limit.peer = np.where(limit.slack, (prober.flips[name] + value) / 2, value)

        # Beside a jump, as of floor() or argmax(), a right kernel may land on either side.
        for up, down in prober.pairs(_moved_keeping_ties) if prober.saw_a_jump else ():
            farthest = {name: np.maximum(farthest[name], np.maximum(up[name], down[name])) for name in values}
        for name, limit in found.items():
            jumps = farthest[name] > prober.jump_from[name]
            if np.count_nonzero(jumps) <= MOST_JUMPS * jumps.size:
                limit.slack[jumps] = farthest[name][jumps]
            if name in prober.ties:
                limit.slack = np.maximum(limit.slack, prober.ties[name])
        for name, unit in prober.in_turn(slopes).items():
            found[name].unit = np.maximum(found[name].unit, unit)
    return found
