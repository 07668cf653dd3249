"""The cases of an adopted project: rows of its case files, matched with its OpDef, and others modelled on them."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bn3dlab.cases.case_file import read_testcases
from bn3dlab.core.case import TENSOR_DTYPES, Array, Arrays, Case, Shape, is_float, numpy_dtype, parse_shape, shape_text
from bn3dlab.core.errors import BuildError, Infeasible, InputError, unknown
from bn3dlab.operators import testcases
from bn3dlab.operators.specs import require_known
from bn3dlab.operators.testcases import Side, Slot, Testcase
from bn3dlab.projects.host import Host
from bn3dlab.projects.host.records import Call, OpDef, Parameter, TensorDesc

OPTION = "testcase"
_DEFAULT_ELEMENTS = 1 << 20  # the default case is the largest that still takes a moment on the emulator
_MOST_ELEMENTS = 2**28  # of a parameter. The golden holds several copies of each in float64.
Named = list[dict[str, Slot]]  # for each parameter, its tensors by name
Relation = Callable[[Shape], Shape]


@dataclass(frozen=True)
class Binding:
    """A row matched with the OpDef: which tensor has which name, and what the host code and the golden get."""

    definition: OpDef
    testcase: Testcase
    inputs: Named
    outputs: Named  # one that is updated in place has its input's name

    @property
    def input_slots(self) -> dict[str, Slot]:
        return {name: slot for slots in self.inputs for name, slot in slots.items()}

    @property
    def output_slots(self) -> dict[str, Slot]:
        return {name: slot for slots in self.outputs for name, slot in slots.items()}

    @property
    def parameters(self) -> list[tuple[Parameter, dict[str, Slot]]]:
        """Lists the OpDef's inputs and then its outputs, each with its tensors."""
        return list(zip([*self.definition.inputs, *self.definition.outputs], self.inputs + self.outputs, strict=False))

    @property
    def by_value(self) -> list[str]:
        pairs = zip(self.definition.inputs, self.inputs, strict=True)
        return [name for parameter, slots in pairs for name in slots if parameter.by_value]

    @property
    def initial(self) -> dict[str, float]:
        """Returns what the runtime fills an output with before the launch."""
        pairs = zip(self.definition.outputs, self.outputs, strict=False)
        return {name: each.initial for each, slots in pairs for name in slots if each.initial is not None}

    def require_runnable(self) -> None:
        for name, slot in (self.input_slots | self.output_slots).items():
            if slot.dtype not in TENSOR_DTYPES:
                raise Infeasible(f"{name} is {slot.dtype}. bn3dlab runs {', '.join(TENSOR_DTYPES)}.")
        if self.testcase.elements > _MOST_ELEMENTS:
            raise Infeasible(f"A tensor has {self.testcase.elements:,} elements, over the limit of 2^28.")

    def warn_of_misspelt_attributes(self) -> None:
        """Warns of likely misspellings. They are no error, since rows also carry attributes for their golden."""
        declared = [each.name for each in self.definition.attributes]
        given = self.testcase.attributes
        for name in given.keys() - {*declared, *self.input_slots}:
            for meant in get_close_matches(name, set(declared) - given.keys(), 1, 0.8):
                said = f"{self.definition.op_type} has no attribute {name!r}, so its kernel does not get that."
                warnings.warn(f"{said} Did you mean {meant!r}?", stacklevel=1)

    def call(self, values: Mapping[str, Array]) -> Call:
        def side(named: Named, values: Mapping[str, Array]) -> list[list[TensorDesc]]:
            return [[_described(slot, values.get(name)) for name, slot in slots.items()] for slots in named]

        declared = {attribute.name for attribute in self.definition.attributes}
        attributes = {name: value for name, value in self.testcase.attributes.items() if name in declared}
        return Call(side(self.inputs, values), side(self.outputs[: len(self.definition.outputs)], {}), attributes)

    def arguments(self, arrays: Mapping[str, Array]) -> list[Any]:
        """Returns the inputs as a project's functions take them: None if absent, and a list for a dynamic one."""
        return [
            [arrays[name] for name in slots] if parameter.kind == "dynamic" else arrays.get(next(iter(slots), ""))
            for parameter, slots in zip(self.definition.inputs, self.inputs, strict=True)
        ]

    def attributes(self) -> dict[str, Any]:
        defaults = {each.name: each.default for each in self.definition.attributes if each.default is not None}
        tensors = {parameter.name for parameter in self.definition.inputs}
        return defaults | {name: value for name, value in self.testcase.attributes.items() if name not in tensors}

    def keywords(self, floats: str | None = None) -> dict[str, Any]:
        """Returns the attributes, and what ops-test-kit says of the call. `floats` stands for every float dtype."""

        def dtype(slot: Slot) -> str:
            return floats if floats and is_float(numpy_dtype(slot.dtype)) else numpy_dtype(slot.dtype).name

        facts = {
            "dtypes": dtype,
            "shapes": lambda slot: slot.shape,
            "formats": lambda slot: slot.format,
            "ori_shapes": lambda slot: slot.shape if slot.origin_shape is None else slot.origin_shape,
            "ori_formats": lambda slot: slot.origin_format or slot.format,
            "ranges": lambda slot: slot.span,
        }
        soc = "Ascend950" if not self.definition.socs or "ascend950" in self.definition.socs else "Ascend910B"
        keywords: dict[str, Any] = {"short_soc_version": soc, "full_soc_version": soc}
        for side, named in {"input": self.inputs, "output": self.outputs}.items():
            for word, fact in facts.items():
                entries = [tuple(map(fact, slots.values())) for slots in named]
                keywords[f"{side}_{word}"] = tuple(each[0] if len(each) == 1 else each or None for each in entries)
        return {"testcase_name": self.testcase.name, **keywords, **self.attributes()}

    def draw(self, seed: int, names: Sequence[str]) -> Arrays:
        """Draws the named inputs. An attribute with an input's name gives its values."""
        arrays = {}
        for number, (name, slot) in enumerate(self.input_slots.items()):
            if name in names and name in self.testcase.attributes:
                try:
                    given = np.asarray(self.testcase.attributes[name]).astype(numpy_dtype(slot.dtype))
                    arrays[name] = np.array(np.broadcast_to(given.ravel(), slot.elements).reshape(slot.shape))
                except (TypeError, ValueError):
                    raise InputError(f"The attribute {name} does not fill that input, {slot.shape}.") from None
            elif name in names:
                arrays[name] = _draw(slot, np.random.default_rng([seed, number]))
        return arrays


def _described(slot: Slot, value: Array | None = None) -> TensorDesc:
    return TensorDesc(slot.shape, slot.dtype, slot.format, slot.origin_shape, slot.origin_format, value)


def _draw(slot: Slot, rng: np.random.Generator) -> Array:
    dtype = numpy_dtype(slot.dtype)
    if dtype.kind == "b":
        first, last = sorted(int(bound > 0) for bound in slot.span[:2])
        return np.asarray(rng.integers(first, last, slot.shape, endpoint=True), bool)
    info: Any = ml_dtypes.finfo(np.float32 if dtype == np.float64 else dtype) if is_float(dtype) else np.iinfo(dtype)
    kind = float if is_float(dtype) else int
    least, most = kind(info.min), kind(info.max)
    # Python compares whole numbers exactly, where numpy would round them to float64.
    low, high = sorted(kind(min(max(bound if bound == bound else 0, least), most)) for bound in slot.span[:2])
    if not is_float(dtype):
        flat = rng.integers(int(low), int(high), slot.elements, dtype, endpoint=True)
        musts = [min(max(each, least), most) for each in slot.span[2:] if each == each]
    elif len({repr(bound) for bound in slot.span[:2]}) == 1:
        with np.errstate(over="ignore"):
            flat = np.full(slot.elements, float(slot.span[0])).astype(dtype)
        musts = list(slot.span[2:])
    else:
        flat = rng.uniform(low, high, slot.elements).astype(dtype)
        musts = [*(bound for bound in slot.span[:2] if not np.isfinite(float(bound))), *slot.span[2:]]
    places = rng.choice(slot.elements, min(len(musts), slot.elements), replace=False)
    with np.errstate(over="ignore"):
        flat[places] = np.array(musts[: len(places)], kind).astype(dtype)
    return np.asarray(flat).reshape(slot.shape)


def _named(side: str, parameters: Sequence[Parameter], given: Side) -> Named:
    named = []
    for number, parameter in enumerate(parameters):
        slots = given[number] if number < len(given) else []
        if len(slots) > 1 and parameter.kind != "dynamic":
            raise InputError(f"{side}_shapes gives {parameter.name} a list of tensors, and it takes one.")
        if not slots and parameter.kind == "required" and side == "input":
            raise InputError(f"input_shapes gives no shape for {parameter.name}, which is required.")
        suffixes = [f"_{index}" for index in range(len(slots))] if parameter.kind == "dynamic" else [""]
        named.append({parameter.name + suffix: slot for suffix, slot in zip(suffixes, slots, strict=False)})
    return named


def bind(definition: OpDef, testcase: Testcase) -> Binding:
    if any(testcase.inputs[len(definition.inputs) :]):
        names = ", ".join(parameter.name for parameter in definition.inputs)
        raise InputError(f"input_shapes has {len(testcase.inputs)} entries, and {definition.op_type} takes {names}.")
    inputs = _named("input", definition.inputs, testcase.inputs)
    given = testcase.outputs or []
    # A row may list more outputs than the OpDef has: inputs that the kernel updates.
    extra = [Parameter(f"updated_{n}", "dynamic", (), ()) for n in range(len(given) - len(definition.outputs))]
    outputs = _named("output", [*definition.outputs, *extra], given)
    flat = [each for slots in inputs for each in slots.items() or [("", None)]]
    overwritten = iter(testcase.in_place)
    for number, slots in enumerate(outputs):
        renamed = {}
        for name, slot in slots.items():
            index = next(overwritten, None)
            target, source = (name, dict(flat).get(name)) if index is None or index >= len(flat) else flat[index]
            if source is None and number >= len(definition.outputs):
                raise InputError(f"output_shapes has {len(given)} entries, and {definition.op_type} has fewer outputs.")
            if source is None:
                renamed[name] = slot
            elif (source.elements, source.dtype) == (slot.elements, slot.dtype):
                renamed[target] = replace(slot, shape=source.shape)
            else:
                raise InputError(f"{name} overwrites {target}, so it must have its dtype and size, {source.shape}.")
        outputs[number] = renamed
    return Binding(definition, testcase, inputs, outputs)


@dataclass(frozen=True)
class ProjectCase(Case):
    """A case whose one option holds the cells of its row, as JSON, so it needs no file."""

    @property
    def testcase(self) -> Testcase:
        return _parsed(self.options[OPTION])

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
    return ProjectCase(operator, shape, lead.dtype, lead.format, options, len(shape) - 1, {}, ())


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


def named(given: Any, known: Callable[[], Sequence[Testcase]]) -> Testcase:
    """Returns a row by its name, or from its cells."""
    if isinstance(given, Mapping):
        return testcases.parse(
            {column: cell if isinstance(cell, str) else repr(cell) for column, cell in given.items()}
        )
    if isinstance(given, str) and given.startswith('{"'):
        with suppress(json.JSONDecodeError):
            return _parsed(given)
    by_name = {row.name: row for row in reversed(known())}
    if str(given).strip() not in by_name:
        message = str(unknown(OPTION, given, reversed(by_name)))
        raise InputError(message if len(message) < 500 else f"{message[:500]}...")
    return by_name[str(given).strip()]


def default(known: Sequence[Testcase]) -> Testcase:
    quick = [row for row in known if row.lead.elements > 0 and row.elements <= _DEFAULT_ELEMENTS]
    return max(quick, key=lambda row: row.elements) if quick else min(known, key=lambda row: row.elements)


def with_outputs(host: Host, testcase: Testcase, required: bool) -> Testcase:
    """Takes the outputs' shapes from the project's infershape. Unless that is `required`, guesses may stay."""
    definition = host.definition()
    guessed = testcase.outputs or _bare(definition, testcase.lead.shape, testcase.lead.dtype).outputs or []
    binding = bind(definition, replace(testcase, outputs=[], in_place=()))
    values = binding.draw(0, binding.by_value)
    call = replace(binding.call(values), outputs=[[_described(slot) for slot in slots] for slots in guessed])
    try:
        inferred = host.infer(call)
    except (BuildError, InputError) as error:
        if required:
            raise InputError(
                f"The outputs' shapes are not given, and the project's infershape fails: {error}"
            ) from None
        return testcase
    outputs: list[list[Slot]] = [
        [
            slot if min(found.shape, default=0) < 0 else replace(slot, shape=found.shape)
            for slot, found in zip(*pair, strict=False)
        ]
        for pair in zip(guessed, inferred, strict=False)
    ]
    return replace(testcase, outputs=outputs + guessed[len(outputs) :])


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
    shape = None if given is None else parse_shape(given)

    def unlike(row: Testcase) -> list[bool]:
        lead = row.lead
        other_rank = shape is not None and len(lead.shape) != len(shape)
        other_shape = shape not in (None, lead.shape)
        return [layout not in (None, lead.format), other_shape, other_rank, dtype not in (None, lead.dtype)]

    if known:
        ranked = sorted(known, key=lambda row: (unlike(row), len(set(row.lead.shape)) < len(row.lead.shape)))
        model = ranked[0] if shape else default([row for row in ranked if unlike(row) == unlike(ranked[0])])
    elif shape:
        model = _bare(definition, shape, dtype or dtype_in(definition.inputs[0], 0))
        ranked = [model]
    else:
        raise InputError(f"Give a shape (--shape): {definition.op_type} has no case file to take one from.")
    testcase = replace(model, attributes={**model.attributes, **attributes})
    fresh = shape and (not known or shape != model.lead.shape)
    if shape and fresh:
        names = [each.name for each in (*definition.inputs, *definition.outputs)]
        settled = shapes(shape)
        require_known("tensor in tensor_shapes:", settled, names)
        own = {name: parse_shape(axes) for name, axes in settled.items()}
        testcase = _reshaped([testcase, *ranked[1:]], shape, names, own)
    if dtype not in (None, testcase.lead.dtype):
        testcase = _retyped(definition, testcase, str(dtype))
    if layout not in (None, testcase.lead.format):
        testcase = _relaid(testcase, str(layout))
    changed = fresh or testcase.attributes != model.attributes
    if changed:
        testcase = replace(testcase, name="")
    return with_outputs(host, testcase, testcase.outputs is None) if changed or testcase.outputs is None else testcase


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


def _bare(definition: OpDef, shape: Shape, dtype: str) -> Testcase:
    """Makes a row for a project with no cases, in which every required input has the shape."""
    inputs = [[] if each.kind == "optional" else [Slot(shape, dtype)] for each in definition.inputs]
    formats = [each.formats[0] if each.formats and "ND" not in each.formats else "ND" for each in definition.inputs]
    inputs = [[replace(slot, format=own) for slot in slots] for slots, own in zip(inputs, formats, strict=True)]
    outputs = [[Slot(shape, dtype)] for _ in definition.outputs]
    return _retyped(definition, Testcase("", inputs, outputs, {}, ()), dtype)


def _retyped(definition: OpDef, testcase: Testcase, dtype: str) -> Testcase:
    """Returns the row in another dtype. Its tolerances are for its own dtypes, so they go where that changes."""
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


def _relaid(testcase: Testcase, layout: str) -> Testcase:
    """Returns the row with a new format for the tensors that have the first one's format and rank."""
    lead = testcase.lead

    def side(given: Side) -> Side:
        def alike(slot: Slot) -> bool:
            return (slot.format, len(slot.shape)) == (lead.format, len(lead.shape))

        return [[replace(s, format=layout, origin_format=None) if alike(s) else s for s in slots] for slots in given]

    return replace(testcase, name="", inputs=side(testcase.inputs), outputs=testcase.outputs and side(testcase.outputs))


def _reshaped(rows: Sequence[Testcase], shape: Shape, names: Sequence[str], given: dict[str, Shape]) -> Testcase:
    """Returns the first row for another shape. `names` are the parameters', and `given` has the user's shapes.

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
