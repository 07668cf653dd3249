"""The valid calls of a project that a search starts from, and those that lie near them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from bn3dlab.core.case import DTYPES, TENSOR_DTYPES, Shape, parse_shape
from bn3dlab.core.errors import BuildError, HostFault, InputError
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators.testcases import Side, Slot, Testcase
from bn3dlab.projects import cases, guesses, own_tests
from bn3dlab.projects.executors import AtkTest
from bn3dlab.projects.host import Host
from bn3dlab.projects.host.sources import code
from bn3dlab.projects.opdef import DETERMINISTIC, bind
from bn3dlab.projects.relations import AXIS, INDEX, Relations, has_whole_groups, is_wide_integer

_SMALL = 1 << 16  # elements
_MOST_READ = 1 << 18
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 4, 40
_FREE = re.compile(rf"{INDEX.pattern}|zero_?point|bias|offset$|seed", re.I)  # integers for which we can draw values
_WORD = re.compile(r'"([a-z]{2,12})"')
_READS_MODE = re.compile(r"GetDeterministic|DETERMINISTIC_MODE")


def _setting(row: Testcase) -> set[tuple[Any, ...]]:
    """Describes what a call has beside its sizes."""
    facts: set[tuple[Any, ...]] = {("first", len(row.lead.shape), row.lead.format)}
    facts |= {("dtypes", *(slots[0].dtype for slots in row.parameters if slots))}
    facts |= {("ranks", *(len(slots[0].shape) - len(row.lead.shape) if slots else None for slots in row.inputs))}
    facts |= {("list", n, len(slots) > 1) for n, slots in enumerate(row.inputs)}
    facts |= {("one", n, slots[0].elements == 1) for n, slots in enumerate(row.inputs[1:]) if slots}
    for name, value in row.attributes.items():
        if isinstance(value, str) or (isinstance(value, int) and abs(value) < 8) or AXIS.search(name):
            facts.add((name, repr(value)))
    return facts


def _most_different(rows: Sequence[Testcase], beside: Sequence[Testcase] = ()) -> Iterator[Testcase]:
    seen = {fact for row in beside for fact in _setting(row)}
    for row in rows:
        if _setting(row) - seen:
            seen |= _setting(row)
            yield row


def _in_leads_format(row: Testcase) -> Testcase:
    """Gives each output of the first input's rank its format, which a test of the tiling often leaves at ND."""
    lead = row.lead
    outputs = [
        [replace(slot, format=lead.format) if len(slot.shape) == len(lead.shape) else slot for slot in slots]
        for slots in row.outputs or []
    ]
    return replace(row, outputs=outputs)


def _with_varied_data(rows: Sequence[Testcase]) -> list[Testcase]:
    """Gives an input that a row fills with one value, such as 0 or NaN, the most ordinary range that others give it.

    Other cases are modelled on these rows, and a wrong kernel passes on such data. Each row still runs by its name.
    """

    def kind(number: int, slot: Slot) -> tuple[int, str]:
        return number, "float" if slot.dtype in DTYPES else slot.dtype

    ranges: dict[tuple[int, str], list[tuple[float, ...]]] = defaultdict(list)
    for row in rows:
        for number, slots in enumerate(row.inputs):
            for slot in slots:
                if 0 < abs(slot.span[1] - slot.span[0]) < math.inf:
                    ranges[kind(number, slot)].append(slot.span[:2])
    usual = {key: min(own, key=lambda span: abs(math.log(abs(span[1] - span[0]) / 4))) for key, own in ranges.items()}

    def varied(row: Testcase, number: int, slot: Slot) -> Slot:
        low, high = slot.span[:2]
        # One element may be a setting, and another input's integers indices.
        is_data = number == 0 or (slot.dtype in DTYPES and (slot.elements > 1 or slot.shape == row.lead.shape))
        is_constant = not (low < high or high < low)
        return replace(slot, span=usual.get(kind(number, slot), slot.span)) if is_data and is_constant else slot

    changed = []
    for row in rows:
        inputs = [[varied(row, number, slot) for slot in slots] for number, slots in enumerate(row.inputs)]
        changed.append(row if inputs == row.inputs else replace(row, name="", inputs=inputs))
    return changed


class KnownCalls:
    def __init__(
        self,
        hosts: Mapping[str, Host],
        listed: list[Testcase],
        attributes: Mapping[str, Any],
        tensor_shapes: Callable[[Shape], Mapping[str, Any]],
    ) -> None:
        self._hosts = hosts
        self._host = next(iter(hosts.values()))
        self._definition = self._host.definition()
        self._attributes = attributes
        self._tensor_shapes = tensor_shapes
        self._listed = _with_varied_data(listed)
        self._atk = AtkTest.find(self._host.folder, self._definition)
        self._spans = self._atk.spans() if self._atk else {}
        self._relations: dict[str, tuple[Relations, bool]] = {}

    def _is_accepted(self, row: Testcase) -> bool:
        """Tells whether the tiling takes a call on some chip. A crash is no refusal: the search is to show it."""
        for name, host in self._hosts.items():
            try:
                binding = bind(host.definition(), row)
                host.tile(binding, binding.draw(0, binding.by_value), find_chip(name).cores, find_chip(name).ub_bytes)
            except HostFault:
                return True
            except InputError:
                continue
            return True
        return False

    def _completed(self, row: Testcase) -> Testcase:
        """Gives a test's call what it lacks: its outputs, and the data ranges of a listed row or those of indices."""
        model = cases.default(self._listed) if self._listed else None
        attributes = {**self._attributes, **row.attributes}
        inputs = []
        for number, (parameter, slots) in enumerate(zip(self._definition.inputs, row.inputs, strict=True)):
            if parameter.name == "normalized_shape" and slots:
                attributes.setdefault(parameter.name, list(row.lead.shape[-slots[0].elements :]))
            if parameter.by_value and slots and parameter.name not in attributes:
                raise InputError(f"The values of {parameter.name} are not known.")
            if slots and is_wide_integer(slots[0]) and INDEX.search(parameter.name):
                sizes = [size for side in row.outputs or [] for slot in side for size in slot.shape if size > 1]
                slots = [
                    replace(slot, span=(0, max(min([*row.lead.shape, *sizes], default=1) - 1, 0))) for slot in slots
                ]
            elif model and any(model.inputs[number : number + 1]):
                slots = [replace(slot, span=model.inputs[number][0].span) for slot in slots]
            else:
                spans = [self._spans.get(parameter.name) or guesses.usual_span(parameter.name, slot) for slot in slots]
                slots = [replace(slot, span=span) for slot, span in zip(slots, spans, strict=True)]
            inputs.append(slots)
        row = replace(row, inputs=inputs, attributes=attributes, in_place=model.in_place if model else ())
        if any(each.kind == "dynamic" for each in self._definition.outputs) or not row.outputs:
            row = replace(row, outputs=cases.guessed_outputs(self._definition, row))
        row = _in_leads_format(row)
        # A test may give any dtype that its tiling does not look at.
        row = cases.in_column(self._definition, row, cases.column_of(self._definition, replace(row, outputs=None)))
        numbers = [TENSOR_DTYPES[slot.dtype].number for slot in row.slots if slot.dtype in TENSOR_DTYPES]
        if attributes.get("dst_type", -1) not in (-1, *numbers):
            raise InputError("dst_type names a dtype that no tensor has.")
        row = _in_leads_format(cases.with_outputs(self._host, row, required=False))
        return row if model else guesses.in_place(self._definition, row)

    def _taken(self, rows: Iterable[Testcase]) -> list[Testcase]:
        taken = []
        valid = [row for row in rows if any(row.inputs) and has_whole_groups(row.attributes, row.lead.shape)]
        for row in valid[: 2 * _MOST_EXAMPLES]:
            with suppress(ValueError, BuildError, HostFault):
                if self._is_accepted(row := self._completed(row)) and row not in taken:
                    taken.append(row)
        return taken

    def has_unknown_values(self, row: Testcase) -> bool:
        """Tells whether a call that is in no case file has counts or offsets, of which not every value is valid."""
        pairs = zip(self._definition.inputs[1:], row.inputs[1:], strict=False)
        others = [
            slots[0]
            for each, slots in pairs
            if slots and each.name not in row.attributes and not _FREE.search(each.name)
        ]
        return any(is_wide_integer(slot) and slot.dtype != row.lead.dtype for slot in others)

    @cached_property
    def _tested(self) -> list[Testcase]:
        project = self._host.folder, self._definition
        tested = self._taken(own_tests.unit_tests(*project))
        others = self._atk.rows() if self._atk else (), own_tests.graph_calls(*project), own_tests.aclnn_calls(*project)
        for rows in () if self._listed else others:
            tested = tested or self._taken(rows)
        return tested

    def guessed(self, shape: Shape | None = None, dtype: str | None = None) -> list[Testcase]:
        """Returns calls for a project that shows none: for each shape, the likeliest that its tiling takes."""
        found: list[Testcase] = []
        for each in [shape] if shape else guesses.SHAPES:
            rows = [self._with_given_shapes(row) for row in guesses.calls(self._definition, each, dtype)]
            found += next(filter(None, (self._taken([row]) for row in rows)), []) if len(found) < 2 else []
        if not found:  # the run will say why it is refused
            row = self._with_given_shapes(next(guesses.calls(self._definition, shape or guesses.SHAPES[0], dtype)))
            found = [
                cases.with_outputs(self._host, replace(row, attributes={**row.attributes, **self._attributes}), False)
            ]
        return [row if self._tensor_shapes(row.lead.shape) else guesses.named(self._definition, row) for row in found]

    def _with_given_shapes(self, row: Testcase) -> Testcase:
        return cases.with_shapes(self._definition, row, self._tensor_shapes(row.lead.shape))

    @property
    def rows(self) -> list[Testcase]:
        """Lists the rows of the case files, or with none the calls of the project's tests."""
        return self._listed or [row for row in self._tested if not self.has_unknown_values(row)] or self._tested

    @property
    def are_guessed(self) -> bool:
        """Tells whether no call is known to be valid."""
        return not self._listed and all(map(self.has_unknown_values, self._tested))

    def _small(self, row: Testcase) -> Testcase:
        """Shortens one axis after another. The last two go together if they are equal, as a square matrix's must be."""
        groups = [[axis] for axis in range(len(row.lead.shape))]
        if len(groups) > 1 and row.lead.shape[-2] == row.lead.shape[-1]:
            groups[-2:] = [groups[-2] + groups[-1]]
        for axes in groups:
            shape, old = row.lead.shape, row.lead.shape[axes[0]]
            size = max(math.gcd(old, 2), old >> (row.elements // _SMALL).bit_length() // len(axes))
            with suppress(InputError, HostFault):
                if 0 < size < old:
                    smaller = self.reshaped(row, tuple(size if n in axes else own for n, own in enumerate(shape)))
                    row = smaller if self._is_accepted(smaller) else row
        return row

    @cached_property
    def examples(self) -> list[Testcase]:
        """Lists the default call, and a small one for each other setting that the project's files show."""
        rows = [row for row in self.rows if all(slot.dtype in TENSOR_DTYPES for slot in row.slots)] or self.rows
        if not rows:
            return self.guessed()
        ranked = sorted(rows, key=lambda row: (min(row.lead.shape, default=0) < 2, abs(row.elements - _SMALL // 4)))
        chosen = list(_most_different([cases.default(rows), *(row for row in ranked if row.lead.elements)]))
        chosen += [row for row in ranked if row not in chosen][: max(_FEWEST_EXAMPLES - len(chosen), 0)]
        # Unit tests never run the kernel, so they count only where nothing else shows a setting.
        chosen += _most_different([row for row in self._tested if not self.has_unknown_values(row)], chosen)
        chosen = [row if row.outputs else cases.with_outputs(self._host, row, True) for row in chosen[:_MOST_EXAMPLES]]
        return [row if row.elements <= 4 * _SMALL else self._small(row) for row in chosen]

    @property
    def small(self) -> list[Testcase]:
        """Lists calls on which a golden is quick to try. Listed ones need no host code."""
        listed = [row for row in self._listed if row.outputs and row.lead.elements > 1 and row.elements <= _SMALL]
        rows = [row for row in listed or self.examples if row.elements <= _MOST_READ]
        return [*_most_different([row for row in rows if all(slot.dtype in TENSOR_DTYPES for slot in row.slots)])]

    def _relations_of(self, row: Testcase) -> tuple[Relations, bool]:
        """Also tells whether the infershape gives this call's outputs, and so can be trusted with others."""
        if (key := repr(row)) not in self._relations:
            infers = False
            with suppress(InputError, HostFault):
                # An output that it leaves out would keep this shape.
                others = [[replace(slot, shape=(slot.elements + 1,)) for slot in slots] for slots in row.outputs or []]
                inferred = cases.with_outputs(self._host, replace(row, outputs=others), required=True)
                infers = [slot.elements for slot in inferred.slots] == [slot.elements for slot in row.slots]
            settled = list(self._tensor_shapes(row.lead.shape))
            self._relations[key] = Relations(self._definition, row, self.rows, settled), infers
        return self._relations[key]

    def reshaped(self, row: Testcase, shape: Shape) -> Testcase:
        if shape == (row.lead.shape or (1,)):
            return row
        relations, infers = self._relations_of(row)
        given = {name: parse_shape(axes, 0) for name, axes in self._tensor_shapes(shape).items()}
        moved = relations.at(shape, given, infers)
        binding = bind(self._definition, moved)
        if any(binding.input_slots[name].elements > _MOST_READ for name in binding.by_value):
            raise InputError(f"At {shape}, an input whose values the host code reads would be too large.")
        moved = cases.with_outputs(self._host, moved, required=True) if infers else moved
        if moved.elements > max(16 * moved.lead.elements, 64 * _SMALL, row.elements):  # a search budgets by the first
            raise InputError(f"At {shape}, another tensor would be far larger than the first.")
        return moved

    def _retyped(self, row: Testcase) -> Iterator[Testcase]:
        """Yields the call in each column of dtypes in which the tensors keep their roles."""
        names_a_type = any("type" in each.name for each in self._definition.attributes)
        first_output = sum(map(len, row.inputs))
        for definition in (host.definition() for host in self._hosts.values()):
            columns = zip(*(each.dtypes for each in (*definition.inputs, *definition.outputs)), strict=False)
            for column in {dtypes: column for column, dtypes in enumerate(columns)}.values():
                other = cases.in_column(definition, row, column)
                for number, (old, new) in enumerate(zip(row.slots, other.slots, strict=False)):
                    follows = (old.dtype, new.dtype) == (row.lead.dtype, other.lead.dtype)
                    alike = {old.dtype, new.dtype} <= DTYPES.keys() or (is_wide_integer(old) and is_wide_integer(new))
                    may_change = follows or (alike and not (names_a_type and number >= first_output))
                    if new.dtype not in TENSOR_DTYPES or not (old.dtype == new.dtype or may_change):
                        break
                else:
                    yield other

    def _relaid(self, row: Testcase) -> Iterator[Testcase]:
        """Yields the call with its axes in other orders, unless an attribute may refer to them."""
        old = row.lead.format
        attributes = self._definition.defaults | row.attributes
        if any(AXIS.search(name) or isinstance(value, str | list | tuple) for name, value in attributes.items()):
            return

        def side(given: Side, new: str) -> Side:
            def relaid(slot: Slot) -> Slot:
                if (slot.format, len(slot.shape)) != (old, len(old)):
                    return slot
                shape = tuple(slot.shape[old.index(letter)] for letter in new)
                return replace(slot, shape=shape, format=new, origin_shape=None, origin_format=None)

            return [list(map(relaid, slots)) for slots in given]

        for new in dict.fromkeys(self._definition.inputs[0].formats):
            if sorted(new) == sorted(old):
                yield replace(row, inputs=side(row.inputs, new), outputs=side(row.outputs or [], new))

    @cached_property
    def _code(self) -> str:
        files = sorted(self._host.folder.glob("op_[hk]*/**/*"), key=lambda path: ("tiling" not in path.name, path))
        return "\n".join(code(path) for path in files if path.suffix in (".h", ".cpp", ".asc"))

    def _other_attributes(self, row: Testcase) -> Iterator[dict[str, Any]]:
        values = self._definition.defaults | row.attributes
        floats = {each.name: values.get(each.name, 0.0) for each in self._definition.attributes if each.type == "float"}
        shown = [self._definition.defaults | each.attributes for each in self.examples]
        for name, value in floats.items():
            if all(each.get(name, 0.0) != value for each in shown):  # it is a variation already
                continue
            # Halving keeps a sign and a probability valid. A pair of limits must also keep its order.
            for new in (value / 2, value / 64) if abs(value) > 1e-3 else (0.25,):
                if all((value < floats[other]) == (new < floats[other]) for other in floats.keys() - {name}):
                    yield {name: new}
        if not any(axes for name, axes in self._relations_of(row)[0].held.items() if not name.startswith("output")):
            yield from ({a.name: not values.get(a.name)} for a in self._definition.attributes if a.type == "bool")
        # A word is valid if the tiling takes it and refuses another. But it may call for tensors of other shapes.
        alike = all(slot.shape == row.lead.shape for slots in row.inputs for slot in slots)
        for name in [each.name for each in self._definition.attributes if each.type == "str" and alike]:
            if not self._is_accepted(replace(row, attributes=row.attributes | {name: "?"})):
                for word in list(dict.fromkeys(_WORD.findall(self._code)))[:_MOST_EXAMPLES]:
                    if self._is_accepted(replace(row, attributes=row.attributes | {name: word})):
                        yield {name: word}
        if _READS_MODE.search(self._code):
            yield {DETERMINISTIC: not values.get(DETERMINISTIC)}

    def _other_inputs(self, row: Testcase) -> Iterator[Testcase]:
        """Drops each optional input. One that no known call has gets a shape only if the tiling insists on that."""
        inputs = row.inputs + [[]] * (len(self._definition.inputs) - len(row.inputs))
        lead, column = row.lead.shape, cases.column_of(self._definition, row)

        def having(number: int, *slots: Slot) -> Testcase:
            return replace(row, inputs=[*inputs[:number], list(slots), *inputs[number + 1 :]])

        for number, parameter in enumerate(self._definition.inputs):
            dtype = parameter.dtype(column)
            if parameter.kind != "optional" or not number or row.in_place:
                continue
            if inputs[number]:
                yield having(number)
            elif dtype in DTYPES and not any(any(each.inputs[number : number + 1]) for each in self.examples):
                for shape in dict.fromkeys([lead[-1:], *(slots[0].shape for slots in inputs if slots), (1,)]):
                    right, wrong = (Slot(each, dtype, span=(0.5, 2)) for each in (shape, tuple(n + 1 for n in shape)))
                    if self._is_accepted(having(number, right)) and not self._is_accepted(having(number, wrong)):
                        yield having(number, right)

    def _lacks_an_input(self, row: Testcase) -> bool:
        """Tells whether a mode is on without an optional input that comes with it, as AMSGrad's maximum does."""

        def has(call: Testcase, number: int) -> bool:
            return any(call.inputs[number : number + 1])

        defaults = self._definition.defaults
        numbers = range(len(self._definition.inputs))
        absent = [n for n in numbers if not has(row, n) and not all(has(call, n) for call in self.rows)]
        for name, value in row.attributes.items():
            if isinstance(value, bool | str) and value != defaults.get(name):
                alike = [call for call in self.rows if (defaults | call.attributes).get(name) == value]
                if alike and any(all(has(call, number) for call in alike) for number in absent):
                    return True
        return False

    def variations(self, row: Testcase) -> list[Testcase]:
        found = [*_most_different(list(self._retyped(row)), [row]), *self._relaid(row), *self._other_inputs(row)]
        for changed in self._other_attributes(row):
            with suppress(InputError, HostFault):
                other = replace(row, attributes=row.attributes | changed)
                found.append(cases.with_outputs(self._host, other, True) if self._relations_of(row)[1] else other)
        # A mode may bring other tensors with it, so it is taken together with the call that shows it.
        for other in self.examples:
            if any(fact[0] not in ("dtypes", "first") for fact in _setting(other) - _setting(row)):
                with suppress(InputError, HostFault):
                    found.append(self.reshaped(other, row.lead.shape))
        return [
            replace(other, name="", chips=()) for other in found if other != row and not self._lacks_an_input(other)
        ]
