"""What the wrong values are. A kind is named only if it fits nearly all of a sample, and chance would not."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, is_float
from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.base import Expected, Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision.comparison import ulp_of
from bn3dlab.precision.places import Places

UNWRITTEN, ZEROS, NAN, ONE_VALUE, FACTOR = "never written", "zeros", "NaN", "one value", "a constant factor"
_SAMPLE = 2048
_NEARLY_ALL = 0.98
_DISTINCT = 5  # fewer values than this can agree by chance
_ANCHORS, _STRETCH = 8, 8  # places whose values are sought in the reference, and how many in a row must be found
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

    def _actual(self, offsets: Any) -> Array:
        return np.asarray(self.output.reshape(-1)[offsets], np.float64)

    def _explained_by(self, offsets: Array, sources: Array, inputs: Arrays) -> bool:
        """Whether the values at `offsets` are the reference on `inputs` at `sources`. Gives up early."""
        order = np.argsort(sources)
        actual, matches = self._actual(offsets[order]), np.ones(offsets.size, bool)
        for run, value, allowed in self._reference(sources[order], inputs):
            matches[run] = _near(actual[run], value, allowed)
            if matches.mean() < _NEARLY_ALL:
                return False
        return _fits(matches, actual)

    def kinds(self, places: Places, relaunch: Relaunch | None) -> dict[str, str]:
        """By name, each with a description."""
        offsets, found = places.sample(_SAMPLE), {}
        actual, (right, allowed) = self._actual(offsets), np.zeros((2, offsets.size))
        for run, *reference in self._reference(offsets, self.inputs):
            right[run], allowed[run] = reference

        def tell(kind: str, count: int, description: str) -> None:
            which = f"{'all' if count == actual.size else f'{count:,} of'} {actual.size:,}"
            sampled = " sampled" if actual.size < places.count else ""
            found[kind] = f"{which}{sampled} wrong values of {self.name} {description}"

        left = ~_near(actual, right, allowed)  # the others differ only in their last bits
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
        suspect = offsets[left], actual[left], right[left], allowed[left]
        for kind, matches, description in self._plain_kinds(*suspect):
            tell(kind, int(matches.sum()), description)
            if kind != FACTOR:  # which swapped arguments can also give, as in a − b
                return found
        widespread = np.ptp(offsets) >= self.output.size // 2
        if FACTOR not in found:
            if widespread and self._is_transposed(offsets[left]):
                return found | {"transposed": f"{self.name} is the golden's with its last two axes exchanged"}
            if moved := self._moved(offsets[left & np.isfinite(actual) & (actual != 0)]):
                return found | {"another place's values": moved}
        return found | (self._swapped(offsets[left]) if widespread else {})

    def _plain_kinds(
        self, offsets: Array, actual: Array, right: Array, allowed: Array
    ) -> Iterator[tuple[str, Array, str]]:
        for kind, matches in {ZEROS: actual == 0, NAN: np.isnan(actual)}.items():
            if matches.mean() >= _NEARLY_ALL:
                yield kind, matches, f"are {kind}"
        for name, array in self.inputs.items():
            if array.size == self.output.size:
                matches = array.reshape(-1)[offsets].astype(self.output.dtype).astype(np.float64) == actual
                if _fits(matches, actual):
                    kind = "never updated" if name == self.name else "an input"
                    yield kind, matches, f"are those of the input {name}"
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

    def _is_transposed(self, offsets: Array) -> bool:
        if self.output.ndim < 2:
            return False
        rows, columns = self.output.shape[-2:]
        within = offsets % (rows * columns)
        return self._explained_by(offsets, offsets - within + within % rows * columns + within // rows, self.inputs)

    def _moved(self, offsets: Array) -> str:
        """Seeks the values around a few wrong elements in the reference of every output."""
        if not offsets.size:
            return ""
        anchors = np.unique(offsets[np.linspace(0, offsets.size - 1, _ANCHORS).astype(int)])
        sought, reach = {}, np.arange(1 - _STRETCH, _STRETCH)
        for anchor in anchors:
            inside = (anchor + reach >= 0) & (anchor + reach < self.output.size)
            sought[int(anchor)] = np.where(inside, self._actual((anchor + reach) % self.output.size), np.nan)
        sources = []
        for expected in self.operator.expect(self.case, self.inputs, DUMP):
            if not sought:
                break
            value, allowed = expected.value.astype(np.float64), _allowed(expected, self.output.dtype)
            low, high = value - allowed, value + allowed
            for anchor, around in list(sought.items()):
                if (place := _find(around, low, high)) is not None:
                    sources.append((expected.output, expected.start + place - anchor))
                    del sought[anchor]
        if len(sources) < 0.8 * len(anchors):
            return ""
        (source, distance), *others = dict.fromkeys(sources)
        side = "later" if distance > 0 else "earlier"
        where = f"{abs(distance):,} elements ({abs(distance) * self.output.itemsize:,} bytes) {side}"
        return (
            f"at {len(sources)} of {len(anchors)} wrong places examined, {self.name} holds the right values of {source}"
            f"{' from ' + where if distance else ''}{', or from other distances' if others else ''}, as after a stale "
            "tile or a wrong address"
        )

    def _swapped(self, offsets: Array) -> dict[str, str]:
        specs = self.operator.input_specs(self.case)
        alike = [(a, b) for a, b in itertools.combinations(specs, 2) if specs[a] == specs[b] and specs[a].nbytes]
        for a, b in alike[:_PAIRS]:
            with suppress(DefinitionError):  # a golden may refuse such inputs
                if self._explained_by(offsets, offsets, self.inputs | {a: self.inputs[b], b: self.inputs[a]}):
                    return {"swapped arguments": f"{self.name} is what {a} and {b} give in each other's place"}
        return {}


def _find(around: Array, low: Array, high: Array) -> int | None:
    """A place within the bounds of the middle value, where a stretch of its neighbours fits too."""
    middle = around[_STRETCH - 1]
    candidates = np.flatnonzero((low <= middle) & (middle <= high))[:4096]
    if not candidates.size:
        return None
    at = candidates[:, None] + np.arange(1 - _STRETCH, _STRETCH)
    clipped = at.clip(0, low.size - 1)
    matches = (at == clipped) & (low[clipped] <= around) & (around <= high[clipped])
    if matches.sum(axis=1).max() < _STRETCH:
        return None
    for first in range(_STRETCH):
        stretch = slice(first, first + _STRETCH)
        # Values that lie within one another's bounds would fit anywhere.
        apart = np.diff(np.sort(around[stretch])) > (high - low)[clipped[:, stretch]].max(axis=1, keepdims=True)
        if (whole := matches[:, stretch].all(axis=1) & (apart.sum(axis=1) + 1 >= _DISTINCT)).any():
            return int(candidates[whole][0])
    return None
