"""What the wrong values are. A kind is named only if it fits nearly all of a sample, and chance would not."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, is_float, ulp_of
from bn3dlab.core.errors import DefinitionError
from bn3dlab.core.text import counted
from bn3dlab.operators.base import Expected, Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision.places import Places

UNWRITTEN, ZEROS, NAN, ONE_VALUE, FACTOR = "never written", "zeros", "NaN", "one value", "a constant factor"
_SAMPLE = 2048
_NEARLY_ALL = 0.98
_DISTINCT = 5  # fewer values than this can agree by chance
_ANCHORS, _STRETCH = 8, 8  # places whose values are sought in the reference, and how many in a row must be found
_CANDIDATES = 512  # in one piece. A value that is more common than this says little of where it came from.
_PAIRS = 12  # each costs a user's golden about 11 runs
# Launches the kernel again with these values at these offsets of an output, and returns what is there afterwards.
Relaunch = Callable[[str, Array, Array], Array]


def _allowed(expected: Expected, dtype: Any, at: Any = slice(None)) -> Array:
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
class Suspect:
    """One wrong output, with all that it was made from."""

    operator: Operator
    case: Case
    inputs: Arrays
    name: str
    output: Array

    def _reference(self, offsets: Array, inputs: Arrays) -> Iterator[tuple[slice, Array, Array]]:
        """For each run of the sorted offsets that a piece holds: the right values, and the errors allowed."""
        for expected in self.operator.expect(self.case, inputs, DUMP):
            low, high = np.searchsorted(offsets, [expected.start, expected.start + expected.value.size])
            if expected.output == self.name and low < high:
                at = offsets[low:high] - expected.start
                yield slice(low, high), expected.value[at].astype(np.float64), _allowed(expected, self.output.dtype, at)

    def _sample(self, offsets: Array) -> _Sample:
        """Read in step with the reference: all at once, it would bring the whole of a mapped dump into memory."""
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
        """Whether these values are the reference on `inputs` at `sources`. Gives up early."""
        order = np.argsort(sources)
        actual, matches = actual[order], np.ones(actual.size, bool)
        for run, value, allowed in self._reference(sources[order], inputs):
            matches[run] = _near(actual[run], value, allowed)
            if matches.mean() < _NEARLY_ALL:
                return False
        return _fits(matches, actual)

    def kinds(self, places: Places, relaunch: Relaunch | None) -> dict[str, str]:
        """By name, each with a description."""
        sample, found = self._sample(places.sample(_SAMPLE)), {}
        offsets, actual, right = sample.offsets, sample.actual, sample.right

        def tell(kind: str, count: int, description: str) -> None:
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
                tell(UNWRITTEN, int(unwritten.sum()), "keep whatever the output held before the launch")
                left &= ~unwritten
        if not left.any():
            return found
        rest = sample.where(left)
        for kind, matches, description in self._plain_kinds(rest):
            tell(kind, int(matches.sum()), description)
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
                        tell(kind, int(matches.sum()), f"are {kind}")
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
            value, allowed = expected.value.astype(np.float64), _allowed(expected, self.output.dtype)
            low, high = value - allowed, value + allowed
            for anchor, around in sought.items():
                for distance in (_find(around, low, high) + expected.start - anchor).tolist():
                    if anchor not in sources or abs(distance) < abs(sources[anchor][1]):
                        sources[anchor] = expected.output, distance
        if len(sources) < 0.8 * len(anchors):
            return ""
        (source, distance), *others = dict.fromkeys(sources.values())
        side = "later" if distance > 0 else "earlier"
        where = f"{counted(abs(distance), 'element')} ({counted(abs(distance) * self.output.itemsize, 'byte')}) {side}"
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


def _find(around: Array, low: Array, high: Array) -> Array:
    """The places within the bounds of the middle value, where a stretch of its neighbours fits too."""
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
