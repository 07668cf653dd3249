"""Names what is wrong with a failed output: a known mistake that it resembles, or the kind of its wrong values."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Array, Arrays, Case, is_float, ulp_of
from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.base import Expected, Operator
from bn3dlab.operators.numerics import DUMP, Mistake
from bn3dlab.precision.bias import TIES_AWAY, TRUNCATION, describe
from bn3dlab.precision.comparison import cast_nearest, cast_ties_away, cast_truncated, classes, compare, piece_of
from bn3dlab.precision.measures import Measures
from bn3dlab.precision.places import Places, sized

UNWRITTEN, ZEROS, NAN, ONE_VALUE, FACTOR = "never written", "zeros", "NaN", "one value", "a constant factor"
_SAMPLE = 2048
_NEARLY_ALL = 0.98  # of a sample, that a kind of wrong values must fit
_DISTINCT = 5  # fewer values than this can agree by chance
_ANCHORS, _STRETCH = 8, 8  # places whose values are sought in the reference, and how many in a row must be found
_CANDIDATES = 512  # in one piece. A value that is more common than this says little of where it came from.
_PAIRS = 12  # each costs a user's golden about 11 runs
# Launches the kernel again with these values at these offsets of an output, and returns what is there afterwards.
Relaunch = Callable[[str, Array, Array], Array]
HALF, TAIL, NO_REPAIR = "16-bit arithmetic", "lost tail", "no repair"
_TAIL_ELEMENTS = 7  # fewer than any vector holds
_NOISE_ELEMENTS = 1 << 16  # wrong ones, that are enough to tell the size of a noise


def _allowed_error(expected: Expected, dtype: Any, at: Any = slice(None)) -> Array:
    value, slack = expected.value[at], np.broadcast_to(expected.slack, expected.value.shape)[at]
    rounding = ulp_of(value, dtype) / 2 if is_float(dtype) else 0
    return np.asarray(np.nan_to_num(expected.limit * expected.unit[at] + slack + rounding, posinf=0))


def _fits(matches: Array, actual: Array) -> bool:
    telling = np.unique(actual[matches & np.isfinite(actual)])
    return bool(matches.mean() >= _NEARLY_ALL and telling.size >= _DISTINCT)


def _near(actual: Array, value: Array, allowed: Any) -> Array:
    return np.asarray((abs(actual - value) <= allowed) | (actual == value) | np.isnan(actual) & np.isnan(value))


@dataclass(frozen=True)
class _Sample:
    offsets: Array
    actual: Array
    right: Array
    allowed: Array
    inputs: Arrays  # those of the output's size, rounded as it is

    def where(self, mask: Array) -> "_Sample":
        inputs = {name: values[mask] for name, values in self.inputs.items()}
        return _Sample(self.offsets[mask], self.actual[mask], self.right[mask], self.allowed[mask], inputs)


@dataclass(frozen=True)
class _FailedOutput:
    """Examines the wrong values of one output, given all that it was made from."""

    operator: Operator
    case: Case
    inputs: Arrays
    name: str
    output: Array

    def _reference(self, offsets: Array, inputs: Arrays) -> Iterator[tuple[slice, Array, Array]]:
        """Yields the right values and the errors allowed, for each run of the sorted offsets that a piece holds."""
        for expected in self.operator.expect(self.case, inputs, DUMP):
            low, high = np.searchsorted(offsets, [expected.start, expected.start + expected.value.size])
            if expected.output == self.name and low < high:
                at = offsets[low:high] - expected.start
                right = expected.value[at].astype(np.float64)
                yield slice(low, high), right, _allowed_error(expected, self.output.dtype, at)

    def _sample(self, offsets: Array) -> _Sample:
        """Reads these elements in step with the reference, so that a mapped dump is never all in memory."""
        actual, right, allowed = np.zeros((3, offsets.size))
        alike = {name: array.reshape(-1) for name, array in self.inputs.items() if array.size == self.output.size}
        inputs = {name: np.zeros(offsets.size) for name in alike}
        for run, *reference in self._reference(offsets, self.inputs):
            right[run], allowed[run] = reference
            actual[run] = self.output.reshape(-1)[offsets[run]]
            for name, flat in alike.items():
                inputs[name][run] = flat[offsets[run]].astype(self.output.dtype)
        return _Sample(offsets, actual, right, allowed, inputs)

    def _explained_by(self, actual: Array, sources: Array, inputs: Arrays) -> bool:
        """Returns whether these values are the reference on `inputs` at `sources`. Gives up early."""
        order = np.argsort(sources)
        actual, matches = actual[order], np.ones(actual.size, bool)
        for run, value, allowed in self._reference(sources[order], inputs):
            matches[run] = _near(actual[run], value, allowed)
            if matches.mean() < _NEARLY_ALL:
                return False
        return _fits(matches, actual)

    def kinds(self, places: Places, relaunch: Relaunch | None) -> dict[str, str]:
        """Returns a description of each kind that fits nearly all of a sample, where chance would not, by name."""
        found = {}
        sample = self._sample(places.sample(_SAMPLE))
        offsets, actual, right = sample.offsets, sample.actual, sample.right

        def record(kind: str, count: int, description: str) -> None:
            which = f"{count:,} of {actual.size:,}"
            sampled = " sampled" if actual.size < places.count else ""
            found[kind] = f"{which}{sampled} wrong values of {self.name} {description}"

        left = ~_near(actual, right, sample.allowed)  # the others differ only in their last bits
        blank = np.isnan(actual) | np.isnan(right) | (not is_float(self.output.dtype))
        if relaunch and self.name not in self.inputs and blank.any():
            # A kernel can compute a NaN too. Only what keeps a second, different filling was never written.
            filling = right.astype(self.output.dtype)
            kept = _near(relaunch(self.name, offsets, filling).astype(np.float64), filling.astype(np.float64), 0)
            if (unwritten := left & blank & kept).any():
                record(UNWRITTEN, int(unwritten.sum()), "keep whatever the output held before the launch")
                left &= ~unwritten
        if not left.any():
            return found
        rest = sample.where(left)
        for kind, matches, description in self._plain_kinds(rest):
            record(kind, int(matches.sum()), description)
            if kind != FACTOR:  # which swapped arguments can also give, as in a − b
                return found
        widespread = np.ptp(offsets) >= self.output.size // 2
        if FACTOR not in found:
            if widespread and self._is_transposed(rest):
                return found | {"transposed": f"{self.name} is the golden's with its last two axes exchanged"}
            if moved := self._moved(offsets[left & np.isfinite(actual) & (actual != 0)]):
                # These were not sought. Moved values bring only as many of them as the right ones have.
                for kind, is_kind in {ZEROS: np.logical_not, NAN: np.isnan, "Inf": np.isinf}.items():
                    if (matches := is_kind(rest.actual)).mean() > 2 * is_kind(rest.right).mean() + 1 - _NEARLY_ALL:
                        record(kind, int(matches.sum()), f"are {kind}")
                return found | {"another place's values": moved}
        return found | (self._swapped(rest) if widespread else {})

    def _plain_kinds(self, sample: _Sample) -> Iterator[tuple[str, Array, str]]:
        actual, right, allowed = sample.actual, sample.right, sample.allowed
        for kind, matches in {ZEROS: actual == 0, NAN: np.isnan(actual)}.items():
            if matches.mean() >= _NEARLY_ALL:
                yield kind, matches, f"are {kind}"
        for name, values in sample.inputs.items():
            if _fits(matches := values == actual, actual):
                yield "never updated" if name == self.name else "an input", matches, f"are those of the input {name}"
        if _fits(matches := actual == np.median(actual), right):
            yield ONE_VALUE, matches, f"are {np.median(actual):.8g}"
        usable = np.isfinite(actual) & np.isfinite(right) & (right != 0)
        if not usable.any():
            return
        factor, term = np.median((actual / right)[usable]), np.median((actual - right)[usable])
        rounding = ulp_of(actual, self.output.dtype) if is_float(self.output.dtype) else abs(actual) * 1e-12
        for kind, model, room, description in [
            (FACTOR, right * factor, 2 * abs(factor) * allowed + rounding, f"times {factor:.6g}"),
            ("a constant term", right + term, 2 * allowed + rounding, f"plus {term:.6g}"),
        ]:
            # An error that is hardly more than the room would fit any such model.
            if _fits(matches := _near(actual, model, room), actual) and np.median(abs(actual - right) > 4 * room):
                yield kind, matches, f"are the right ones {description}"
                return

    def _is_transposed(self, sample: _Sample) -> bool:
        if self.output.ndim < 2:
            return False
        rows, columns = self.output.shape[-2:]
        within = sample.offsets % (rows * columns)
        sources = sample.offsets - within + within % rows * columns + within // rows
        return self._explained_by(sample.actual, sources, self.inputs)

    def _moved(self, offsets: Array) -> str:
        """Seeks the values around a few wrong elements in the reference of every output."""
        if not offsets.size:
            return ""
        anchors = np.unique(offsets[np.linspace(0, offsets.size - 1, _ANCHORS).astype(int)])
        sought, reach = {}, np.arange(1 - _STRETCH, _STRETCH)
        for anchor in anchors:
            inside = (anchor + reach >= 0) & (anchor + reach < self.output.size)
            around = self.output.reshape(-1)[(anchor + reach) % self.output.size].astype(np.float64)
            sought[int(anchor)] = np.where(inside, around, np.nan)
        sources: dict[int, tuple[str, int]] = {}  # the nearest, since data may repeat itself
        for expected in self.operator.expect(self.case, self.inputs, DUMP):
            value, allowed = expected.value.astype(np.float64), _allowed_error(expected, self.output.dtype)
            low, high = value - allowed, value + allowed
            for anchor, around in sought.items():
                for distance in (_find_stretch(around, low, high) + expected.start - anchor).tolist():
                    if anchor not in sources or abs(distance) < abs(sources[anchor][1]):
                        sources[anchor] = expected.output, distance
        if len(sources) < 0.8 * len(anchors):
            return ""
        (source, distance), *others = dict.fromkeys(sources.values())
        where = f"{sized(abs(distance), self.output.itemsize)} {'later' if distance > 0 else 'earlier'}"
        return (
            f"at {len(sources)} of {len(anchors)} wrong places examined, {self.name} holds the right values of {source}"
            f"{' from ' + where if distance else ''}{', or from other distances' if others else ''}, as after a stale "
            "tile or a wrong address"
        )

    def _swapped(self, sample: _Sample) -> dict[str, str]:
        specs = self.operator.input_specs(self.case)
        # Integers may be indices, and some of torch's operators write through those unchecked.
        floats = [name for name in specs if is_float(self.inputs[name].dtype)]
        alike = [(a, b) for a, b in itertools.combinations(floats, 2) if specs[a] == specs[b] and specs[a].nbytes]
        for a, b in alike[:_PAIRS]:
            with suppress(DefinitionError):  # a golden may refuse such inputs
                swapped = self.inputs | {a: self.inputs[b], b: self.inputs[a]}
                if self._explained_by(sample.actual, sample.offsets, swapped):
                    return {"swapped arguments": f"{self.name} is what {a} and {b} give in each other's place"}
        return {}


def _find_stretch(around: Array, low: Array, high: Array) -> Array:
    """Returns the places whose bounds hold the middle value, and a stretch of its neighbours too."""
    middle = around[_STRETCH - 1]
    candidates = np.flatnonzero((low <= middle) & (middle <= high))[:_CANDIDATES]
    at = candidates[:, None] + np.arange(1 - _STRETCH, _STRETCH)
    clipped = at.clip(0, low.size - 1)
    matches = (at == clipped) & (low[clipped] <= around) & (around <= high[clipped])
    found = np.zeros(candidates.size, bool)
    if (matches.sum(axis=1) >= _STRETCH).any():
        widths = high[clipped] - low[clipped]
        for stretch in (slice(first, first + _STRETCH) for first in range(_STRETCH)):
            # Values that lie within one another's bounds would fit anywhere.
            apart = np.diff(np.sort(around[stretch])) > widths[:, stretch].max(axis=1, keepdims=True)
            found |= matches[:, stretch].all(axis=1) & (apart.sum(axis=1) + 1 >= _DISTINCT)
    return np.asarray(candidates[found])


@dataclass(frozen=True)
class Mutant:
    """Models a kernel with one mistake. The verdict must reject it, and a failed output may resemble it."""

    name: str
    description: str
    distribution: str  # inputs that expose it
    values: Callable[[Arrays], Iterator[Expected]]  # what the wrong kernel works out, before its cast
    cast: Callable[[Array, Any], Array] = cast_nearest  # for 16-bit outputs

    def narrow(self, wide: Array, dtype: np.dtype[Any]) -> Array:
        return (self.cast if dtype.itemsize == 2 else cast_nearest)(wide, dtype)


def _stepwise(
    operator: Operator, case: Case, dtype: Any, replaced: Mapping[str, Any], inputs: Arrays
) -> Iterator[Expected]:
    results = operator.numerics.results(case, inputs, dtype, replaced)
    for expected, value in zip(operator.expect(case, inputs, DUMP), results, strict=True):
        yield replace(expected, value=value.astype(np.float64))


def _with_mistake(operator: Operator, case: Case, mistake: Mistake, inputs: Arrays) -> Iterator[Expected]:
    case, inputs = mistake.case or case, inputs | mistake.alter(inputs)
    if mistake.steps:
        return _stepwise(operator, case, np.float64, mistake.steps, inputs)
    return operator.expect(case, inputs, DUMP)


def _without_tail(operator: Operator, case: Case, inputs: Arrays) -> Iterator[Expected]:
    for expected in operator.expect(case, inputs, DUMP):
        written = expected.start + np.arange(expected.value.size) < case.elements - _TAIL_ELEMENTS
        yield replace(expected, value=np.where(written, expected.value, 0))


def catalogue(operator: Operator, case: Case) -> list[Mutant]:
    """Returns a mutant for each of the operator's own mistakes, and for those that any kernel can make."""
    found = [
        Mutant(mistake.name, mistake.description, mistake.distribution, partial(_with_mistake, operator, case, mistake))
        for mistake in operator.numerics.mistakes(case)
    ]
    if not operator.numerics.steps(case):
        return found
    half = "fp16" if case.dtype == "fp32" else case.dtype
    plain = partial(_stepwise, operator, case, np.float32, {})
    in_half = partial(_stepwise, operator, case, DTYPES[half], {})
    found.append(Mutant(HALF, f"the steps are done in {half}, not in fp32", "ordinary", in_half))
    if case.item_bytes == 2:
        found += [
            Mutant(TRUNCATION, describe(TRUNCATION), "ordinary", plain, cast_truncated),
            Mutant(TIES_AWAY, describe(TIES_AWAY), "ties", plain, cast_ties_away),
        ]
    tail = partial(_without_tail, operator, case)
    return [*found, Mutant(TAIL, f"the last {_TAIL_ELEMENTS} elements are never written", "ordinary", tail)]


def mutant_outputs(operator: Operator, case: Case, mutant: Mutant, inputs: Arrays) -> Arrays:
    outputs = operator.make_outputs(case)
    with np.errstate(all="ignore"):
        for expected in mutant.values(inputs):
            output = outputs[expected.output]
            piece_of(output, expected)[...] = mutant.narrow(expected.value, output.dtype)
    return outputs


def _matches(mutant: Mutant, inputs: Arrays, outputs: Arrays, misses: int) -> bool:
    """Returns whether the outputs are the mutant's, within the limit: its roundings need not be ours."""
    for expected in mutant.values(inputs):
        if expected.output in outputs:
            stored, slack = piece_of(outputs[expected.output], expected), expected.limit * expected.unit
            low, high = (mutant.narrow(expected.value + s, stored.dtype).astype(np.float32) for s in (-slack, slack))
            actual = stored.astype(np.float32)
            if not (near := (low <= actual) & (actual <= high)).all():
                same_class = ~np.isfinite(expected.value) & (classes(actual) == classes(expected.value))
                if (misses := misses - int(np.count_nonzero(~near & ~same_class))) < 0:
                    return False
    return True


def _is_half_noise(operator: Operator, case: Case, mutant: Mutant, inputs: Arrays, outputs: Arrays) -> bool:
    """Returns whether the errors are noise of the size that 16-bit steps give, in whatever order they are done.

    Noise has either sign, beside its value and beside its neighbour; a wrong term or factor has not.
    """
    sizes, signs, count = np.zeros(2), np.zeros(2), 0
    for expected, model in zip(operator.expect(case, inputs, DUMP), mutant.values(inputs), strict=True):
        if expected.output in outputs and count < _NOISE_ELEMENTS:
            piece = compare(outputs[expected.output], expected)
            modelled = compare(mutant.narrow(model.value, piece.stored.dtype), replace(expected, start=0))
            sizes += piece.units.sum(), modelled.units.sum()
            if piece.wrong_class.any() or piece.units.max() > 2**20:  # 16 units of bf16
                return False
            error = np.sign(piece.actual - expected.value)[over := piece.units > expected.limit]
            for n, side in enumerate([error, error * np.sign(expected.value[over])]):
                signs[n] += np.count_nonzero(side[1:] != side[:-1])
            count += error.size
        elif count:
            break
    return count >= 64 and 1 / 3 < sizes[0] / sizes[1] < 3 and bool(signs.min() > 0.2 * count)


def _lost_tail(name: str, output: Array, measures: Measures) -> str | None:
    """Describes faults that fill the end of the tensor, or of every run, and are nowhere else."""
    tail = output.reshape(-1)[measures.first_faulty :]
    tails = output.reshape(-1, measures.run)[:, measures.first_faulty_in_run :]
    for lost, which in [(tail, f"{tail.size:,}"), (tails, f"{tails.shape[1]} of every {measures.run}")]:
        # In a tail left at zero, the elements that dropout zeroes are right.
        if lost.size < output.size / 2 and (measures.faulty >= 0.9 * lost.size or not lost.any()):
            return f"only the last {which} elements of {name} are wrong, as when a tail is never written"
    return None


def _describe_overflow(failed: Iterable[Measures]) -> str:
    steps = dict.fromkeys(step for measures in failed for step, count in measures.first_overflows.items() if count)
    first = f", first at {' or '.join(map(repr, steps))}" if steps else ""
    return (
        f"every wrong element is one where plain fp32 gives Inf or NaN, and is left so. These inputs overflow the "
        f"formula's own steps{first}, so a kernel that does them in fp32 fails here, unless it redoes such elements"
    )


def diagnose(
    operator: Operator,
    case: Case,
    inputs: Arrays,
    outputs: Arrays,
    measured: Mapping[str, Measures],
    relaunch: Relaunch | None,
) -> dict[str, str]:
    """Returns the mistakes that would explain the faults, by name, with descriptions. Fills in `wrong_values`."""
    known = {mutant.name: mutant for mutant in catalogue(operator, case)}
    found = {mode: describe(mode) for measures in measured.values() if (mode := measures.bias.mode)}
    failed = {name: measures for name, measures in measured.items() if measures.faulty and measures.faults()}
    if not failed:
        return found
    if all(measures.only_fp32_overflows for measures in failed.values()):
        return found | {NO_REPAIR: _describe_overflow(failed.values())}
    # A few elements may miss, such as those that underflow, but nearly every fault must be explained.
    misses = sum(measures.faulty for measures in failed.values()) // 100
    for name, mutant in known.items():
        if name not in (TIES_AWAY, TAIL) and _matches(mutant, inputs, outputs, misses):
            found[name] = mutant.description
    if found:
        return found
    for name, measures in failed.items():
        output = _FailedOutput(operator, case, inputs, name, outputs[name])
        measures.wrong_values = output.kinds(measures.places, relaunch)
        for kind, description in measures.wrong_values.items():
            found[kind] = f"{found[kind]}; {description}" if kind in found else description
    # Nobody knows what a dump's output held before its launch.
    like_unwritten = {UNWRITTEN} if relaunch else {ZEROS, NAN, ONE_VALUE}
    unwritten = found.keys() <= like_unwritten and all(measures.wrong_values for measures in failed.values())
    if unwritten and all(tails := [_lost_tail(name, outputs[name], measures) for name, measures in failed.items()]):
        return {TAIL: "; ".join([*filter(None, tails), *([] if relaunch else found.values())])}
    if found:
        return found
    if HALF in known and _is_half_noise(operator, case, known[HALF], inputs, outputs):
        return {HALF: f"the errors are noise of the size seen when {known[HALF].description}"}
    return {}
