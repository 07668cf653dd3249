"""Decides how far a result may be from a user's golden: by probing it, by given bounds, or by a project's rules."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Array, Arrays, is_float, is_narrow, numpy_dtype, ulp_of
from bn3dlab.core.errors import DefinitionError, InputError
from bn3dlab.core.narrow import narrowed, steps_between
from bn3dlab.operators.numerics import SMALLEST_NORMAL
from bn3dlab.operators.specs import Expected
from bn3dlab.operators.testcases import Slot

LIMIT = 32  # units. One intermediate that is rounded to fp16 costs up to 8,192.
_ROUNDING = 2.0**-24
_PROBES = 4
_STRIDE = 16  # roundings that a probe moves an input by, so that it also finds a jump that lies nearby
_FLOAT32_SHARE = 0.25  # of the float32 golden's own error, in a unit
_NEIGHBOURS = 32
_MOST_MISJUDGED = 8  # times; four probes fall further short for one element in 2,000
_JUMP = 2.0**-8  # of the output's size: a larger move is no rounding
_MOST_JUMPS = 0.01  # of the elements. If more jump, the golden reads its inputs' bits, and is exact.
_LONG_SUM = 512  # terms. The limit covers a shorter one as it is.
# Adding n terms in turn errs by about 0.25·√n roundings of the sum, or 0.3·√n slopes if their signs differ.
_IN_TURN, _IN_TURN_MIXED = 1 / 22, 1 / 10  # of √n, in a unit. Four probes find a slope only roughly.
_PIECE = 1 << 16
_LARGEST_ATOL = 2.0**-4  # of the output's mean size
_LARGEST_RTOL = 2.0**-3  # rows give 1 for an int8 output, and the floats beside it get that too
_SURE_CHANGE = 32  # ULP. A right kernel does not land on the old value from that far off.
_GOLDENS_OWN_ERROR = 2.0**-6  # of the output's size. If float64 moves the golden further, it is another function then.
# ops-test-kit's defaults, by the output's dtype: docs/Precision_Comparison.md and comparison/resolve.py.
_CLOSE = {"fp16": 1e-3, "bf16": 1e-3, "fp32": 1e-4}
_THRESHOLD = {"fp16": 2**-10, "bf16": 2**-7, "fp32": 2**-13}
_MIXED = {"fp16": (2**-9, 2**-9), "bf16": (2**-6, 2**-6), "fp32": (2**-10, 2**-16)}
Bound = float | Mapping[str, float] | None  # for every float output, or by the output's name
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


@dataclass
class Reference:
    """A golden's answers on one set of inputs, with the tolerance that judges them."""

    answers: Arrays  # flat; an output that is empty or is not judged has none
    limits: Callable[[], dict[str, Limit]]  # takes a dozen runs of the golden the first time
    tolerance: "Tolerance | Closeness"

    def expect(self) -> Iterator[Expected]:
        for name in self.answers:
            yield from self.tolerance.expect(name, self)


def as_floats(inputs: Arrays, dtype: Any, order: Any = "C") -> Arrays:
    """Returns copies with the floats in `dtype`, since a golden may write to what it gets."""
    return {
        name: array.astype(dtype if is_float(array.dtype) else array.dtype, order) for name, array in inputs.items()
    }


def _sizes(values: Array) -> Array:
    """Returns the magnitudes in float64, with 0 for those that are not finite."""
    return np.asarray(np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0))


def _runs(values: Array) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, values.size, _PIECE))


def _moved(inputs: Arrays, probe: int, sign: int) -> Arrays:
    rng = np.random.default_rng(probe)
    moved = as_floats(inputs, np.float64)
    for array in moved.values():
        if is_float(array.dtype):
            array += array * (sign * _STRIDE * _ROUNDING * rng.standard_normal(array.shape, np.float32))
    return moved


def _moved_keeping_ties(inputs: Arrays, probe: int, sign: int) -> Arrays:
    """Moves equal values alike, and leaves short ones such as 0.5: a tie in the data has one right answer."""
    moves = sign * _STRIDE * _ROUNDING * np.random.default_rng(probe).standard_normal(65521)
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


class _Prober:
    def __init__(self, golden: Golden, inputs: Arrays, values: Arrays) -> None:
        self._golden = golden
        self._inputs = inputs
        self.values = values
        self.sizes = {name: _sizes(value) for name, value in values.items()}
        self.jump_from = {
            name: _JUMP * np.maximum(size, size.mean()) if is_float(values[name].dtype) else 0.0
            for name, size in self.sizes.items()
        }
        self.saw_a_jump = False
        self.flips: Arrays = {}  # where the golden rounds to 16 bits itself: the neighbour that a probe gave
        self.ties = {name: np.zeros(value.size, bool) for name, value in values.items() if is_narrow(value.dtype)}

    def answers(self, inputs: Arrays) -> Arrays | None:
        try:
            answers = self._golden(inputs)
        except DefinitionError:  # a golden may insist on float64, or on exact inputs
            return None
        alike = all(name in answers and answers[name].size == value.size for name, value in self.values.items())
        if not alike:
            return None
        flat = {name: answers[name].ravel() for name in self.values}
        return flat | {
            name: narrowed(flat[name], own.dtype) for name, own in self.values.items() if is_narrow(own.dtype)
        }

    def moves(self, answers: Arrays | None) -> Arrays:
        """Returns how far each answer is from the float64 one; 0 where either is not finite."""
        moves = {}
        for name, value in self.values.items():
            answer = value if answers is None else answers[name]
            move = steps_between(answer, value) if is_narrow(value.dtype) else np.abs(answer.astype(np.float64) - value)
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
                total = totals.setdefault(name, np.maximum.reduce([size, slope / _ROUNDING, 2 * terms * moves[name]]))
                root = math.sqrt(min(2 * terms, longest))
                unit = root * np.maximum(_IN_TURN * size * _ROUNDING, _IN_TURN_MIXED * slope)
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
            unit = np.maximum(_steadied(spread, size), np.maximum(size * _ROUNDING, SMALLEST_NORMAL))
            condition = np.fmax(slope / _ROUNDING / size, 1).astype(np.float32)
            peer = narrow[0][name] if narrow[0] else None
            limit = found[name] = Limit(value, unit, np.zeros(value.size), condition, peer)
            if name in prober.flips:  # before the golden rounded it, such an element was at a tie
                limit.slack = _sizes(prober.flips[name] - value)
                limit.peer = np.where(limit.slack, (prober.flips[name] + value) / 2, value)

        # Beside a jump, as of floor() or argmax(), a right kernel may land on either side.
        for up, down in prober.pairs(_moved_keeping_ties) if prober.saw_a_jump else ():
            farthest = {name: np.maximum(farthest[name], np.maximum(up[name], down[name])) for name in values}
        for name, limit in found.items():
            jumps = farthest[name] > prober.jump_from[name]
            if np.count_nonzero(jumps) <= _MOST_JUMPS * jumps.size:
                limit.slack[jumps] = farthest[name][jumps]
            if name in prober.ties:
                limit.slack = np.maximum(limit.slack, prober.ties[name])
        for name, unit in prober.in_turn(slopes).items():
            found[name].unit = np.maximum(found[name].unit, unit)
    return found


@dataclass(frozen=True)
class Tolerance:
    """The bounds that a definition gives. With none, the limit is found from the golden.

    Study keys hold this class's module, name and fields.
    """

    rtol: Bound = None
    atol: Bound = None
    standard: str | None = None

    def __post_init__(self) -> None:
        for name, bound in {"rtol": self.rtol, "atol": self.atol}.items():
            for number in bound.values() if isinstance(bound, Mapping) else [0 if bound is None else bound]:
                if not (isinstance(number, Real) and 0 <= float(number) < math.inf):
                    raise InputError(f"{name} must be a number from 0, or a dict of them by output, not {bound!r}.")

    @property
    def outputs(self) -> list[str]:
        return [name for bound in (self.rtol, self.atol) if isinstance(bound, Mapping) for name in bound]

    def bounds(self, name: str, floats: bool) -> tuple[float | None, float | None]:
        """Returns an output's rtol and atol. A plain number is for the floats: it must not let a wrong index by."""
        rtol, atol = (b.get(name) if isinstance(b, Mapping) else b if floats else None for b in (self.rtol, self.atol))
        return rtol, atol

    def tightest(self, name: str) -> tuple[float, float] | None:
        """Returns the rtol and atol of a float output, if they may reject what is only rounding."""
        rtol, atol = self.bounds(name, True)
        return None if rtol is None and atol is None else (rtol or 0, atol or 0)

    def expect(self, name: str, reference: Reference) -> Iterator[Expected]:
        limit = reference.limits()[name]
        floats = is_float(limit.value.dtype)
        rtol, atol = self.bounds(name, floats)
        for run in _runs(limit.value):
            rounding = limit.expected(name, run)
            if rtol is None and atol is None:
                yield replace(rounding, standard=self.standard if floats else None)
            else:
                allowed = (atol or 0) + (rtol or 0) * _sizes(rounding.value)
                yield Expected(name, run.start, rounding.value, allowed, 1, rounding=rounding)


@dataclass(frozen=True)
class _Rule:
    rtol: float = 0
    atol: float = 0
    share: float = 0  # of the elements, that may be further off
    far: float = 1  # how many times rtol those may be off


def _rule(slot: Slot, specs: Mapping[str, Mapping[str, Any]], from_floats: bool) -> _Rule:
    """Returns the rule of the spec's standard for the dtype, else of the row's numbers, else the mixed tolerance."""
    spec = specs.get(numpy_dtype(slot.dtype).name, specs.get(slot.dtype, {}))
    standard = str(spec.get("standard", "")).lower()
    if is_narrow(numpy_dtype(slot.dtype)):  # one step is so coarse that a wrong rounding mode stays within it
        share = (
            _MOST_JUMPS if "quant" in standard else sum(slot.tolerance[1:2]) * (from_floats and "bin" not in standard)
        )
        return _Rule(share=min(share, _MOST_JUMPS))
    if not is_float(numpy_dtype(slot.dtype)):
        if "quant" in standard:
            return _Rule(atol=1)
        # Only a quantised value can be nearly right. An index cannot.
        quantised = from_floats and slot.dtype in ("int8", "uint8") and "bin" not in standard
        return _Rule(share=slot.tolerance[1] if quantised and len(slot.tolerance) > 1 else 0)
    dtype = slot.dtype if slot.dtype in DTYPES else "fp32"
    if standard.startswith("bin"):
        return _Rule()
    if standard == "stat_rel_err":  # the mean error is within the threshold, and the largest within ten
        return _Rule(spec.get("threshold", _THRESHOLD[dtype]), 0, 0.5, 10)
    if standard.startswith("mix") or not (standard or slot.tolerance or slot.atol is not None):
        rtol, atol = _MIXED[dtype]
        return _Rule(spec.get("rtol", rtol), spec.get("atol", atol), 1 - spec.get("required_matched_ratio", 0.99))
    # A cross check needs a second device, so it comes to this too.
    rtol, share = (*slot.tolerance, _CLOSE[dtype], _CLOSE[dtype])[:2]
    atol = 1e-8 if slot.atol is None else slot.atol
    return _Rule(spec.get("rtol", rtol), spec.get("atol", atol), spec.get("ptol", share))


@dataclass(frozen=True)
class Closeness:
    """An operator project's own tolerance, as a limit on every element.

    ops-test-kit lets a share of the elements be wrong by any amount, and takes an atol that is larger than all the
    values. A kernel that loses its tail, or writes zeros, would pass. Here those few must still be near.
    """

    slots: Mapping[str, Slot]  # of the outputs
    specs: Mapping[str, Mapping[str, Any]]  # by dtype
    inputs: Arrays

    def tightest(self, name: str) -> tuple[float, float] | None:
        """Returns bounds of 0 for a float output that must be exact. Any other rule here allows for rounding."""
        return (0, 0) if _rule(self.slots[name], self.specs, True) == _Rule() else None

    def expect(self, name: str, reference: Reference) -> Iterator[Expected]:
        stored = numpy_dtype(self.slots[name].dtype)
        floats = [array for array in self.inputs.values() if is_float(array.dtype)]
        rule = _rule(self.slots[name], self.specs, bool(floats))
        answer, limit = reference.answers[name], reference.limits().get(name)
        if is_float(stored):
            return _floats(name, answer, stored, rule, limit, self.inputs.get(name))
        # From finite inputs a NaN is 0/0, as when a row of zeros is divided by its scale.
        zero_for_nan = bool(is_narrow(stored) and floats) and all(np.isfinite(array).all() for array in floats)
        return _in_steps(name, answer.astype(stored), rule, limit, zero_for_nan)


def _rounding(name: str, run: slice, answer: Array, limit: Limit | None, typical: float) -> Expected:
    """Returns what rounding allows around the golden in float64, or around `answer` where that is another value."""
    own = answer.astype(np.float64)
    unit = np.maximum(_sizes(own) * _ROUNDING, SMALLEST_NORMAL)
    slack = ulp_of(own, answer.dtype) / 2
    if limit is None:
        return Expected(name, run.start, own, unit, LIMIT, slack=slack)
    wide = limit.expected(name, run)
    same = np.abs(own - wide.value) <= _GOLDENS_OWN_ERROR * np.maximum(_sizes(own), typical)
    value, unit, slack = np.where(same, [wide.value, wide.unit, wide.slack], [own, unit, slack])
    return replace(wide, value=value, unit=unit, slack=slack)


def _floats(
    name: str, answer: Array, stored: np.dtype[Any], rule: _Rule, probed: Limit | None, before: Array | None
) -> Iterator[Expected]:
    """Yields a float output's limits. One that is updated in place must not stay at `before`, even within rtol."""
    with np.errstate(over="ignore"):
        values = answer.astype(stored).astype(np.float64)
    finite = np.isfinite(values)
    sizes = _sizes(values)
    typical = float((sizes / max(np.count_nonzero(finite), 1)).sum())
    atol, rtol = min(rule.atol, _LARGEST_ATOL * typical), min(rule.rtol, _LARGEST_RTOL)
    for run in _runs(values):
        near = atol + rtol * sizes[run]
        with np.errstate(all="ignore"):
            rounding = _rounding(name, run, values[run].astype(stored), probed, typical)
            noise = _sizes(np.abs(values[run] - rounding.value) + LIMIT * rounding.unit + rounding.slack)
        if not (rule.rtol or rule.atol or rule.share):
            yield Expected(name, run.start, values[run], near, 1, rounding=rounding)
            continue
        near = np.maximum(near, np.where(sizes[run] < SMALLEST_NORMAL, sizes[run], 0))  # a card takes those for zero
        scale = np.maximum(sizes[run], typical)
        limit = np.maximum(near, rule.far * rtol * scale) if rule.share else near
        # The golden is rounded too, so a right result can be its neighbour.
        limit = np.maximum(limit + ulp_of(sizes[run], stored) / 2, noise)
        stale = None
        if before is not None:  # an optimiser's step is often smaller than rtol
            old = before.reshape(-1)[run].astype(np.float64)
            surely = _SURE_CHANGE * ulp_of(scale, np.dtype(np.float32) if stored == np.float64 else stored)
            changes = np.abs(values[run] - old) > np.maximum(surely + SMALLEST_NORMAL, noise)
            stale = np.where(finite[run] & changes, old, np.nan)
        expected = Expected(name, run.start, values[run], limit, 1, stale=stale, rounding=rounding)
        yield replace(expected, near=np.maximum(near, noise), share=rule.share)


def _in_steps(name: str, values: Array, rule: _Rule, probed: Limit | None, zero_for_nan: bool) -> Iterator[Expected]:
    for run in _runs(values):
        value = values[run]
        jumps = probed.slack[run] if probed else np.zeros(value.size)
        exact = Expected(name, run.start, value, np.ones(value.size), 0, slack=jumps, zero_for_nan=zero_for_nan)
        if rule.atol or rule.share:
            yield replace(exact, limit=1, near=np.maximum(rule.atol, jumps), share=rule.share, rounding=exact)
        else:
            yield exact
