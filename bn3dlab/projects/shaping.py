"""Makes a whole call from the shape and dtype of its first tensor, after the rows of the project's case files."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bn3dlab.core.case import Shape
from bn3dlab.core.errors import InputError
from bn3dlab.operators.testcases import Side, Slot, Testcase
from bn3dlab.projects.host.records import OpDef, Parameter

Relation = Callable[[Shape], Shape]


def _relations(own: Shape, lead: Shape) -> Iterator[Relation]:
    """The ways in which a tensor's shape commonly follows the first one's, likeliest first."""
    rank, fewer = len(own), len(lead) - len(own)
    yield lambda shape: shape
    if all(axis == 1 for axis in own):
        yield lambda shape: own
    yield lambda shape: shape[len(shape) - rank :]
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
    """Each example is a tensor's shape and its first tensor's. The relation must hold for the first of them."""
    own, lead = examples[0]
    fitting = [relation for relation in _relations(own, lead) if relation(lead) == own]
    if len(examples) > 1 and all(other == own for other, _ in examples):
        fitting.append(lambda shape: own)
    best = max(fitting, key=lambda relation: sum(relation(each[1]) == each[0] for each in examples), default=None)
    return best(shape) if best else None


def column_of(definition: OpDef, testcase: Testcase, dtype: str | None = None) -> int:
    """Of the OpDef's lists, the one that is most like the call. With `dtype`, among those whose first tensor has it."""
    pairs = [
        *zip(definition.inputs, testcase.inputs, strict=False),
        *zip(definition.outputs, testcase.outputs or [], strict=False),
    ]
    given = [(parameter, slots[0]) for parameter, slots in pairs if slots and parameter.dtypes]

    def likeness(column: int) -> tuple[bool, int, int]:
        dtypes = [dtype_in(parameter, column) for parameter, _ in given]
        wanted = [dtype if dtype and slot.dtype == testcase.lead.dtype else slot.dtype for _, slot in given]
        formats = sum(parameter.formats[column : column + 1] == (slot.format,) for parameter, slot in given)
        return dtypes[:1] == wanted[:1], sum(map(str.__eq__, dtypes, wanted)), formats

    return max(range(max(len(parameter.dtypes) for parameter in definition.inputs) or 1), key=likeness)


def dtype_in(parameter: Parameter, column: int) -> str:
    return parameter.dtypes[min(column, len(parameter.dtypes) - 1)] if parameter.dtypes else "fp32"


def bare(definition: OpDef, shape: Shape, dtype: str) -> Testcase:
    """For a project with no cases: every required input has the shape."""
    inputs = [[] if each.kind == "optional" else [Slot(shape, dtype)] for each in definition.inputs]
    formats = [each.formats[0] if each.formats and "ND" not in each.formats else "ND" for each in definition.inputs]
    inputs = [[replace(slot, format=own) for slot in slots] for slots, own in zip(inputs, formats, strict=True)]
    outputs = [[Slot(shape, dtype)] for _ in definition.outputs]
    return retyped(definition, Testcase("", inputs, outputs, {}, ()), dtype)


def retyped(definition: OpDef, testcase: Testcase, dtype: str) -> Testcase:
    """A row's tolerances are for its own dtypes, so they go where that changes."""
    column = column_of(definition, testcase, dtype)

    def side(parameters: Sequence[Parameter], given: Side) -> Side:
        dtypes = [dtype_in(parameter, column) for parameter in parameters]
        dtypes += [dtype] * (len(given) - len(dtypes))
        return [
            [slot if slot.dtype == own else replace(slot, dtype=own, tolerance=(), atol=None) for slot in slots]
            for slots, own in zip(given, dtypes, strict=False)
        ]

    outputs = testcase.outputs and side(definition.outputs, testcase.outputs)
    return replace(testcase, name="", inputs=side(definition.inputs, testcase.inputs), outputs=outputs)


def relaid(testcase: Testcase, layout: str) -> Testcase:
    """The tensors that have the first one's format and rank get the new format."""
    lead = testcase.lead

    def side(given: Side) -> Side:
        def alike(slot: Slot) -> bool:
            return (slot.format, len(slot.shape)) == (lead.format, len(lead.shape))

        return [[replace(s, format=layout, origin_format=None) if alike(s) else s for s in slots] for slots in given]

    return replace(testcase, name="", inputs=side(testcase.inputs), outputs=testcase.outputs and side(testcase.outputs))


def reshaped(rows: Sequence[Testcase], shape: Shape, names: Sequence[str], given: dict[str, Shape]) -> Testcase:
    """The first row, for another shape. `names` are the parameters', and `given` has those that the user settles.

    An output that follows no known relation keeps its shape, for the project's infershape to correct.
    """
    model = rows[0]
    tables = [[*row.inputs, *(row.outputs or [])] for row in rows]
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
        parameters.append([replace(s, shape=s.shape if own is None else own, origin_shape=None) for s in slots[:1]])
    count = len(model.inputs)
    in_place = model.in_place if all(len(slots) <= 1 for slots in tables[0]) else model.in_place[:1]
    outputs = None if model.outputs is None else parameters[count:]
    return Testcase("", parameters[:count], outputs, model.attributes, in_place)
