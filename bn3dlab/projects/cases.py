"""The cases of an adopted project: the rows of its case files, and others modelled on them."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from bn3dlab.cases.case_file import read_testcases
from bn3dlab.core.case import Case, Shape, parse_shape, shape_text
from bn3dlab.core.errors import BuildError, HostFault, InputError, unknown
from bn3dlab.operators import testcases
from bn3dlab.operators.specs import require_known
from bn3dlab.operators.testcases import Side, Slot, Testcase
from bn3dlab.projects.host import Host
from bn3dlab.projects.opdef import TILED_FORMAT, OpDef, Parameter, bind, name_tensors
from bn3dlab.projects.relations import INDEX, highest_index, is_wide_integer

OPTION = "testcase"
PLAIN_FORMATS = ("NCHW", "NHWC", "NCDHW", "NDHWC", "NCL")  # which a tensor may have where the OpDef lists ND
_DEFAULT_ELEMENTS = 1 << 20  # the default case is the largest that still takes a moment on the emulator
Relation = Callable[[Shape], Shape]


@dataclass(frozen=True)
class ProjectCase(Case):
    """A case whose one option holds the cells of its row, as JSON, so it needs no file."""

    chips: tuple[str, ...] = field(default=(), compare=False)  # those of its row

    @property
    def testcase(self) -> Testcase:
        return _parsed(self.options[OPTION])

    @property
    def setting(self) -> set[tuple[str, Any]]:
        row = self.testcase
        plain = {(name, value) for name, value in row.attributes.items() if isinstance(value, int | float | str)}
        return plain | {(f"input {number}", bool(slots)) for number, slots in enumerate(row.inputs)}

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), OPTION: json.loads(self.options[OPTION])}

    def __str__(self) -> str:
        return f"{self.operator} {shape_text(self.shape)} {self.dtype} {self.layout} {self.testcase.name}".strip()


@lru_cache(256)
def _parsed(text: str) -> Testcase:
    return testcases.parse(json.loads(text))


def case_for(operator: str, testcase: Testcase) -> ProjectCase:
    lead = testcase.lead
    options = {OPTION: json.dumps(testcases.cells_of(testcase))}
    shape = lead.shape or (1,)
    return ProjectCase(operator, shape, lead.dtype, lead.format, options, len(shape) - 1, {}, (), testcase.chips)


def files(folder: Path) -> list[Path]:
    """Lists the kernel's case files. The others there are for the aclnn, graph and framework paths."""
    found = sorted(folder.glob("tests/st/**/*.csv"))
    return [file for file in found if not any(word in file.name.lower() for word in ("aclnn", "geir", "e2e"))]


@lru_cache(16)
def _rows_of(file: Path, _changed: int) -> list[Testcase]:
    """Reads a file's rows as examples, so a faulty one is passed over. `--cases` names it."""
    try:
        return read_testcases(file)
    except InputError:
        return []


def rows(folder: Path) -> list[Testcase]:
    return [row for file in files(folder) for row in _rows_of(file, file.stat().st_mtime_ns)]


def named(given: Any, listed: Sequence[Testcase]) -> Testcase:
    """Returns a row by its name, or from its cells."""
    if isinstance(given, Mapping):
        return testcases.parse({name: cell if isinstance(cell, str) else repr(cell) for name, cell in given.items()})
    if isinstance(given, str) and given.startswith('{"'):
        with suppress(json.JSONDecodeError):
            return _parsed(given)
    by_name = {row.name: row for row in reversed(listed)}
    if str(given).strip() not in by_name:
        message = str(unknown(OPTION, given, reversed(by_name)))
        raise InputError(message if len(message) < 500 else f"{message[:500]}...")
    return by_name[str(given).strip()]


def default(known: Sequence[Testcase]) -> Testcase:
    quick = [row for row in known if row.lead.elements > 0 and row.elements <= _DEFAULT_ELEMENTS]
    return max(quick, key=lambda row: row.elements) if quick else min(known, key=lambda row: row.elements)


def guessed_outputs(definition: OpDef, testcase: Testcase) -> Side:
    """Returns outputs of the first input's shape. A list has as many tensors as the longest among the inputs."""
    outputs = bare(definition, testcase.lead.shape, testcase.lead.dtype).outputs or []
    count = max(map(len, testcase.inputs))
    pairs = zip(definition.outputs, outputs, strict=True)
    return [slots * count if each.kind == "dynamic" else slots for each, slots in pairs]


def with_outputs(host: Host, testcase: Testcase, required: bool) -> Testcase:
    """Takes the outputs' shapes from the project's infershape. Unless that is `required`, guesses may stay."""
    definition = host.definition()
    guessed = testcase.outputs or guessed_outputs(definition, testcase)
    binding = bind(definition, replace(testcase, outputs=[], in_place=()))
    values = binding.draw(0, binding.by_value)
    named = name_tensors("output", definition.outputs, guessed)
    try:
        inferred = host.infer(replace(binding, outputs=named), values)
    except HostFault:
        raise
    except (BuildError, InputError) as error:
        if required:
            raise InputError(
                f"The outputs' shapes are not given, and the project's infershape fails: {error}"
            ) from None
        return testcase

    def shaped(slot: Slot, shape: Shape) -> Slot:
        return slot if min(shape, default=0) < 0 else replace(slot, shape=shape)

    if any(shape == () for shapes in inferred for shape in shapes):  # a scalar, or an output that it leaves out
        inferred = host.infer(replace(binding, outputs=named), values, blank=False)
    outputs = [list(map(shaped, slots, shapes)) for slots, shapes in zip(guessed, inferred, strict=False)]
    return replace(testcase, outputs=outputs + guessed[len(outputs) :])


def has_axes_for(row: Testcase, layout: str | None, known: Sequence[Testcase]) -> bool:
    """Tells whether the first input has an axis for each letter of a layout, or as many as a known row of it has."""
    ranks = {len(layout or ""), *(len(each.lead.shape) for each in known if each.lead.format == layout)}
    return layout not in PLAIN_FORMATS or len(row.lead.shape) in ranks


def like(
    host: Host,
    known: Sequence[Testcase],
    wanted: tuple[Any, str | None, str | None],
    attributes: Mapping[str, Any],
    shapes: Callable[[Shape], Mapping[str, Any]],
) -> Testcase:
    """Returns a row with the `wanted` shape, dtype and format, of which any may be None: a known one if it can."""
    definition = host.definition()
    given, dtype, layout = wanted
    shape = None if given is None else parse_shape(given, 0)

    def unlike(row: Testcase) -> list[bool]:
        lead = row.lead
        other_rank = len(lead.shape) != len(shape) if shape is not None else not has_axes_for(row, layout, known)
        other_shape = shape not in (None, lead.shape)
        return [layout not in (None, lead.format), other_shape, other_rank, dtype not in (None, lead.dtype)]

    ranked = sorted(known, key=lambda row: (unlike(row), len(set(row.lead.shape)) < len(row.lead.shape)))
    model = ranked[0] if shape else default([row for row in ranked if unlike(row) == unlike(ranked[0])])
    testcase = replace(model, attributes={**model.attributes, **attributes}, chips=() if shape else model.chips)
    fresh = shape and shape != model.lead.shape
    if shape and fresh:
        names = [each.name for each in (*definition.inputs, *definition.outputs)]
        testcase = _reshaped([testcase, *ranked[1:]], shape, names, _settled(names, shapes(shape)))
    if dtype not in (None, testcase.lead.dtype):
        testcase = in_column(definition, testcase, column_of(definition, testcase, dtype))
    if layout not in (None, testcase.lead.format):
        testcase = relaid(definition, testcase, str(layout))
    changed = fresh or testcase.attributes != model.attributes
    if changed:
        testcase = replace(testcase, name="")
    return with_outputs(host, testcase, testcase.outputs is None) if changed or testcase.outputs is None else testcase


def _settled(names: Sequence[str], shapes: Mapping[str, Any]) -> dict[str, Shape]:
    require_known("tensor in tensor_shapes:", shapes, names)
    return {name: parse_shape(axes, 0) for name, axes in shapes.items()}


def with_shapes(definition: OpDef, row: Testcase, shapes: Mapping[str, Any]) -> Testcase:
    """Returns a guessed row with the shapes that op.py gives."""
    names = [each.name for each in (*definition.inputs, *definition.outputs)]
    own = {each.name: slot.shape for each, slot in definition.first_tensors(row)}
    return _reshaped([row], row.lead.shape, names, own | _settled(names, shapes))


def _relations(own: Shape, lead: Shape) -> Iterator[Relation]:
    """Yields the ways in which a tensor's shape commonly follows the first one's, likeliest first."""
    fewer = len(lead) - len(own)
    yield lambda shape: shape
    if all(axis == 1 for axis in own):
        yield lambda shape: own
    yield lambda shape: shape[len(shape) - len(own) :]
    yield lambda shape: shape[: len(shape) - fewer]
    for kept in range(1, len(lead)):
        yield lambda shape, kept=kept: shape[:-kept] + (1,) * kept  # type: ignore[misc]
    for axis in range(len(lead)):
        yield lambda shape, axis=axis: shape[axis : axis + 1]  # type: ignore[misc]
    yield lambda shape: (*shape[:-1], *(axis // 2 for axis in shape[-1:]))
    yield lambda shape: (*shape[:-1], *(axis * 2 for axis in shape[-1:]))
    yield lambda shape: (math.prod(shape[:-1]),)
    yield lambda shape: (-(-math.prod(shape) // 8),)  # a bit for each element


def _follow(examples: Sequence[tuple[Shape, Shape]], shape: Shape) -> Shape | None:
    """Returns a tensor's shape, from examples of it beside the first tensor's. The first example must hold."""
    own, lead = examples[0]
    fitting = [relation for relation in _relations(own, lead) if relation(lead) == own]
    if len(examples) > 1 and all(other == own for other, _ in examples):
        fitting.append(lambda shape: own)
    best = max(fitting, key=lambda relation: sum(relation(each[1]) == each[0] for each in examples), default=None)
    return best(shape) if best else None


def column_of(definition: OpDef, testcase: Testcase, dtype: str | None = None) -> int:
    """Returns the OpDef's column that is most like the call; with `dtype`, one whose first tensor has that."""
    given = [(parameter, slot) for parameter, slot in definition.first_tensors(testcase) if parameter.dtypes]

    def likeness(column: int) -> tuple[bool, int, int]:
        dtypes = [parameter.dtype(column) for parameter, _ in given]
        wanted = [dtype if dtype and slot.dtype == testcase.lead.dtype else slot.dtype for _, slot in given]
        formats = sum(parameter.formats[column : column + 1] == (slot.format,) for parameter, slot in given)
        return dtypes[:1] == wanted[:1], sum(map(str.__eq__, dtypes, wanted)), formats

    return max(range(max(len(parameter.dtypes) for parameter in definition.inputs) or 1), key=likeness)


def bare(definition: OpDef, shape: Shape, dtype: str) -> Testcase:
    """Makes a row for a project with no cases, in which every required input has the shape."""
    inputs: Side = []
    for each in definition.inputs:
        layout = each.formats[0] if each.formats and "ND" not in each.formats else "ND"
        inputs.append([] if each.kind == "optional" and inputs else [Slot(shape, dtype, layout)])
    outputs = [[Slot(shape, dtype)] for _ in definition.outputs]
    row = Testcase("", inputs, outputs, {}, ())
    return in_column(definition, row, column_of(definition, row, dtype))


def in_column(definition: OpDef, testcase: Testcase, column: int) -> Testcase:
    """Returns the row in a column's dtypes. Its tolerances are for its own dtypes, so they go where that changes."""

    def side(parameters: Sequence[Parameter], given: Side) -> Side:
        dtypes = [parameter.dtype(column) for parameter in parameters]
        dtypes += [definition.inputs[0].dtype(column)] * (len(given) - len(dtypes))
        return [
            [slot if slot.dtype == own else replace(slot, dtype=own, tolerance=(), atol=None) for slot in slots]
            for slots, own in zip(given, dtypes, strict=False)
        ]

    outputs = testcase.outputs and side(definition.outputs, testcase.outputs)
    return replace(testcase, name="", inputs=side(definition.inputs, testcase.inputs), outputs=outputs)


def relaid(definition: OpDef, testcase: Testcase, layout: str) -> Testcase:
    """Returns the row with a new format for the first input, and the others in the formats that go with it."""
    lead, first = testcase.lead, definition.inputs[0]
    columns = [n for n, own in enumerate(first.formats) if (own, first.dtype(n)) == (layout, lead.dtype)]

    def moved(parameter: Parameter, slot: Slot) -> Slot:
        listed = parameter.formats[columns[0]] if columns and parameter.formats else "ND"
        alike = (slot.format, len(slot.shape)) == (lead.format, len(lead.shape))
        own = listed if listed != "ND" else layout if alike and not TILED_FORMAT.search(layout) else slot.format
        return slot if own == slot.format else replace(slot, format=own, origin_format=None)

    def side(parameters: Sequence[Parameter], given: Side) -> Side:
        pairs = zip([*parameters, *[first] * len(given)], given, strict=False)
        return [[moved(parameter, slot) for slot in slots] for parameter, slots in pairs]

    outputs = testcase.outputs and side(definition.outputs, testcase.outputs)
    return replace(testcase, name="", inputs=side(definition.inputs, testcase.inputs), outputs=outputs)


def _reshaped(rows: Sequence[Testcase], shape: Shape, names: Sequence[str], given: dict[str, Shape]) -> Testcase:
    """Returns the first row for another shape. `names` are the parameters', and `given` has the user's shapes.

    An output that follows no known relation keeps its shape, for the project's infershape to correct.
    """
    model = rows[0]
    tables = [row.parameters for row in rows]
    parameters: Side = []
    for number, slots in enumerate(tables[0]):
        name = names[number] if number < len(names) else ""
        examples = [
            (table[number][0].shape, row.lead.shape)
            for row, table in zip(rows, tables, strict=True)
            if table[number : number + 1] not in ([], [[]]) and len(row.lead.shape) == len(model.lead.shape)
        ]
        own = given.get(name, _follow(examples, shape) if slots else None)
        if slots and own is None and number < len(model.inputs):
            raise InputError(
                f"The project's cases do not show what shape {name} has when the first input is {shape}. "
                "Name a case with --testcase, list one with --cases, or give `tensor_shapes` in op.py."
            )
        if not slots and own is not None:  # an optional input, which the user wants
            slots = [model.lead]
        if slots and number and is_wide_integer(slots[0]) and INDEX.search(name):
            low, high = sorted(slots[0].span[:2])
            if 0 <= (top := highest_index(high, model.lead.shape, shape)) < high:
                slots = [replace(slots[0], span=(min(max(low, -top - 1), top), top))]
        parameters.append([replace(s, shape=s.shape if own is None else own, origin_shape=None) for s in slots[:1]])
    count = len(model.inputs)
    in_place = model.in_place if all(len(slots) <= 1 for slots in tables[0]) else model.in_place[:1]
    outputs = None if model.outputs is None else parameters[count:]
    return Testcase("", parameters[:count], outputs, model.attributes, in_place)
