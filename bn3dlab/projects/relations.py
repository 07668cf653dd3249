"""Carries a valid call over to another first shape, by the relations between sizes that the known calls show."""

import math
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bn3dlab.core.case import Shape
from bn3dlab.core.errors import InputError
from bn3dlab.operators.testcases import Slot, Testcase
from bn3dlab.projects.opdef import TILED_FORMAT, OpDef

Shapes = Mapping[str, Shape]  # of each parameter's first tensor, and of the attributes that hold sizes
Rule = Callable[[Shapes], float]
AXIS = re.compile(r"axis|axes|(^|_)dims?$|perm", re.I)
INDEX = re.compile(r"^(?!group).*(ind(ex|ices)|idx|ids)$|target|label", re.I)
_SIZE = re.compile(r"shape|size|num|len|count|depth", re.I)
_MOST_PEERS = 60
_MOST_INDICES = 1 << 13
_MOST_PICKED = 1 << 19  # elements, if each index stands for a row


def is_wide_integer(slot: Slot) -> bool:
    return slot.dtype in ("int32", "int64", "uint32", "uint64")


def has_whole_groups(attributes: Mapping[str, Any], shape: Shape) -> bool:
    """Tells whether `num_groups` divides the channels, which a tiling often takes for granted."""
    return len(shape) < 2 or shape[1] % (attributes.get("num_groups") or 1) == 0


def highest_index(high: float, old: Shape, new: Shape) -> float:
    """Returns what an index up to `high` becomes when the first input changes shape: below each axis it may index."""
    sizes = new if len(new) == len(old) else (min(new, default=1),) * len(old)
    pairs = [(before, after) for before, after in zip(old, sizes, strict=True) if before >= high]
    tight: list[float] = [after - 1 for before, after in pairs if before - 1 == high > 1]
    return min(tight or [high, *(after - 1 for before, after in pairs if before != after)])


def _rules(own: Shape, axis: int, earlier: Shapes) -> Iterator[Rule]:
    """Yields the ways in which an axis may follow those of the `earlier` tensors, likeliest first."""
    if set(own) == {1}:
        yield lambda shapes: 1
    for name, other in earlier.items():
        end = len(other) - len(own)
        starts = [start for start in (end, 0) if start >= 0 and other[start : start + len(own)] == own]
        for place in [*(start + axis for start in starts), *[axis] * (end == 0)]:
            yield lambda shapes, name=name, place=place: shapes[name][place]  # type: ignore[misc]
    yield lambda shapes: 1
    for factor in (1, 2, 0.5):
        for name, other in earlier.items():
            for length in range(1, len(other) + 1) if factor == 1 else (1,):
                for start in range(len(other) - length, -1, -1):
                    run = slice(start, start + length)
                    yield lambda shapes, n=name, run=run, f=factor: math.prod(shapes[n][run]) * f  # type: ignore[misc]


class Relations:
    """How the tensors and attributes of one call follow its first input.

    A rule counts if it holds in this call and in most of the known ones. Where none explains a size, that size stays,
    and so do the first input's axes on which it may depend.
    """

    def __init__(self, definition: OpDef, row: Testcase, known: Sequence[Testcase], settled: Sequence[str]) -> None:
        self._definition, self._row = definition, row
        self._names = [each.name for each in definition.inputs]
        self._names += [f"output {number}" for number in range(len(row.outputs or []))]
        own = self._own = self._shapes(row)
        self._lead = next(iter(own))
        axes = {name: value for name, value in (definition.defaults | row.attributes).items() if AXIS.search(name)}
        peers = [each for each in known if axes.items() <= (definition.defaults | each.attributes).items()]
        self._peers = [self._shapes(each) for each in peers if len(each.lead.shape) == len(row.lead.shape)]
        self._peers = self._peers[:_MOST_PEERS]
        slots = dict(zip(self._names, row.inputs, strict=False))
        integers = [name for name in own if name != self._lead and any(map(is_wide_integer, slots.get(name, [])))]
        self._indices = [name for name in integers if INDEX.search(name) and name not in row.attributes]
        data = [name for name in integers if slots[name][0].dtype == row.lead.dtype and not INDEX.search(name)]
        self._counts = [name for name in integers if name not in data and not AXIS.search(name)]
        self._rules: dict[str, list[Rule | None]] = {}
        earlier = {self._lead: own[self._lead]}
        for name in sorted(
            list(own)[1:], key=lambda name: (name not in self._indices, not name.startswith("attribute"))
        ):
            if name not in settled:
                self._rules[name] = [self._rule(name, axis, earlier) for axis in range(len(own[name]))]
                earlier[name] = own[name]
        self.held = {name: set(self._held_by(name)) for name in self._rules}

    def _shapes(self, row: Testcase) -> dict[str, Shape]:
        inputs = row.inputs + [[]] * (len(self._definition.inputs) - len(row.inputs))
        pairs = zip(self._names, [*inputs, *(row.outputs or [])], strict=False)
        shapes = {name: slots[0].shape for name, slots in pairs if slots}
        for name, value in row.attributes.items():
            sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
            if _SIZE.search(name) and all(type(size) is int and size >= 0 for size in sizes):
                shapes[f"attribute {name}"] = sizes
        return shapes

    def _rule(self, name: str, axis: int, earlier: Shapes) -> Rule | None:
        size, rank = self._own[name][axis], len(self._own[name])
        peers = [each for each in self._peers if name in each and len(each[name]) == rank]

        def votes(rule: Rule) -> int:
            count = 0
            for each in peers:
                with suppress(LookupError):
                    count += rule(each) == each[name][axis]
            return count

        fitting = [rule for rule in _rules(self._own[name], axis, earlier) if rule(self._own) == size]
        best = max(fitting, key=votes, default=None)
        if name.startswith("attribute"):  # a window of 2 on an axis of 2 is chance
            is_sure = "shape" in name or len({each[name][axis] for each in peers}) > 2
            return best if best and is_sure and votes(best) == len(peers) else None
        broadcast = sum(each[name][axis] == 1 for each in peers)
        return best if best and (size == 1 or 2 * votes(best) >= len(peers) - broadcast) else None

    def _is_free(self, name: str, axis: int) -> bool:
        """Tells whether an axis counts indices. A short last one may hold the coordinates of each."""
        own = self._own[name]
        return name in self._indices and (axis < len(own) - 1 or own[axis] > len(self._own[self._lead]))

    def _held_by(self, name: str) -> Iterator[int]:
        """Yields the first input's axes that must stay, since a size of this tensor may follow them in some way."""
        lead, own = self._own[self._lead], self._own[name]
        moved = [{**self._own, self._lead: (*lead[:n], lead[n] + 1, *lead[n + 1 :])} for n in range(len(lead))]
        rules = self._rules[name]
        unused = [n for n in range(len(lead)) if all(rule(moved[n]) == rule(self._own) for rule in rules if rule)]
        for axis, rule in enumerate(rules):
            if rule is None and not name.startswith("attribute") and name not in self._indices:
                alike = [each[self._lead] for each in self._peers if each.get(name, ())[axis:][:1] == (own[axis],)]
                suspects = [axis] if len(own) == len(lead) else unused
                yield from (n for n in suspects if len({shape[n] for shape in alike}) < 3)
        if name in self._counts and name in self._row.attributes:  # such as the sizes or the ends of groups
            values = np.ravel(self._row.attributes[name])
            is_size = f"attribute {name}" in self._own
            yield from (n for n in range(len(lead)) if not is_size and lead[n] in (values.sum(), *values[-1:]))

    def _free_size(self, name: str, axis: int, lead: Shape) -> int:
        """Draws a count of indices. An axis of the first input that bounds it in every known call still does."""
        peers = [each for each in (self._own, *self._peers) if len(each.get(name, ())) == len(self._own[name])]
        places = [axis] if len(self._own[name]) == len(lead) else [0]
        bounds = [lead[n] for n in places if lead and all(each[name][axis] <= each[self._lead][n] for each in peers)]
        room = max(min(_MOST_INDICES, _MOST_PICKED // max(math.prod(lead[1:]), 1)), 2)
        most = min([*bounds, int(room ** (1 / len(self._own[name])))])
        return min(round(most ** min(1.2 * random.Random(f"{lead}{axis}").random(), 1)), most)

    def _in_range(self, name: str, slot: Slot, shapes: Shapes) -> Slot:
        """Keeps integers below each axis that they may index."""
        low, high = sorted(slot.span[:2])
        shape = shapes[self._lead]
        top = highest_index(high, self._row.lead.shape, shape)
        for other in [other for other in self._rules if other.startswith("output")]:  # a scatter indexes its output
            sizes = zip(self._own[other], shapes[other], strict=True)
            top = min([top, *(new - 1 for old, new in sizes if old == new > high)])
        if name in self._row.attributes:
            most = np.max(self._row.attributes[name], initial=0)
            if any(new != old >= most >= new for old, new in zip(self._row.lead.shape, shape, strict=True)):
                raise InputError(f"The values of {name} may not fit {shape}.")
        elif top < max(low, 0) and slot.elements:
            raise InputError(f"No valid {name} is known for {shape}.")
        return slot if top == high or not slot.elements else replace(slot, span=(max(low, -top - 1), top))

    def at(self, shape: Shape, given: Shapes, infers: bool) -> Testcase:
        """Returns the call at a shape. `given` has the user's shapes, and `infers` leaves outputs to the infershape."""
        row, old = self._row, self._row.lead.shape
        held = {n for name, axes in self.held.items() for n in axes if not (infers and name.startswith("output"))}
        held |= {len(old) - 2, len(old) - 1} if TILED_FORMAT.search(row.lead.format) else set()
        if len(shape) != len(old) or any(shape[n] != old[n] for n in held):
            raise InputError(f"The project's cases do not show a valid call whose first input is {shape}.")
        if not has_whole_groups(row.attributes, shape):
            raise InputError(f"{shape} does not divide into the case's groups.")
        shapes = {self._lead: shape, **given}
        for name, rules in self._rules.items():
            kept = [
                self._free_size(name, axis, shape) if rule is None and self._is_free(name, axis) else size
                for axis, (rule, size) in enumerate(zip(rules, self._own[name], strict=True))
            ]
            sizes = [rule(shapes) if rule else size for rule, size in zip(rules, kept, strict=True)]
            if any(size % 1 for size in sizes):
                raise InputError(f"{name} has half of an axis, which is odd in {shape}.")
            shapes[name] = tuple(map(int, sizes))

        def moved(name: str, slot: Slot) -> Slot:
            """Gives a list's further tensors the new sizes where they had those of its first."""
            axes = zip(slot.shape, self._own[name], shapes[name], strict=False)
            own = tuple(new if size == first else size for size, first, new in axes)
            own = shapes[name] if slot.shape == self._own[name] else own + slot.shape[len(own) :]
            slot = replace(slot, shape=own, origin_shape=slot.origin_shape if own == slot.shape else None)
            is_sized = f"attribute {name}" in shapes
            return self._in_range(name, slot, shapes) if name in self._counts and not is_sized else slot

        count = len(self._definition.inputs)
        inputs, outputs = (
            [[moved(name, slot) for slot in slots] for name, slots in zip(names, side, strict=False)]
            for names, side in ((self._names, row.inputs), (self._names[count:], row.outputs or []))
        )
        attributes: dict[str, Any] = dict(row.attributes)
        for name, value in row.attributes.items():
            if new := shapes.get(f"attribute {name}"):
                attributes[name] = list(new) if isinstance(value, list | tuple) else new[0]
        return Testcase("", inputs, outputs, attributes, row.in_place)
