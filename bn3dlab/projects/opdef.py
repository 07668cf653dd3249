"""A project's OpDef, and a row of its cases that is matched with it."""

import itertools
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Literal

import ml_dtypes
import numpy as np

from bn3dlab.core.case import TENSOR_DTYPES, Array, Arrays, is_float, is_narrow, numpy_dtype
from bn3dlab.core.errors import DefinitionError, Infeasible, InputError
from bn3dlab.core.narrow import as_vendors, finite_values, narrowed
from bn3dlab.operators.testcases import Side, Slot, Testcase

DETERMINISTIC = "deterministic_mode"  # the runtime's setting, which a case holds among its attributes
SHAPES = "output_shapes"  # a further output: a rank and eight axes for each output whose shape the kernel decides
TILED_FORMAT = re.compile("C0|FRACTAL")  # ND stands for any other, whose memory is in the order of the axes
_GE_NAMES = {ours: dtype.ge_name for ours, dtype in TENSOR_DTYPES.items()}
_OUR_NAMES = {theirs: ours for ours, theirs in _GE_NAMES.items()}
_OPTIONAL, _REQUIRED = 1, 2  # of ops::Option
_KINDS: dict[int, Literal["optional", "dynamic"]] = {_OPTIONAL: "optional", 3: "dynamic"}
_SOC_NAMES = {"ascend910_95": "ascend950"}  # its name before release
_MOST_COLUMNS = 100_000
_Record = dict[str, Any]  # the settings that an OpDef has made, whichever they are
_AT_THE_ENDS = 0.25  # of an input's elements, shared by its range's ends and the values that it must hold
_PIECE = 1 << 18  # elements that are drawn at a time, in float64
_MOST_MIXED = 10_000_000  # elements, of which that share is taken
Named = list[dict[str, Slot]]  # for each parameter, its tensors by name


@dataclass(frozen=True)
class Parameter:
    """An input or an output. The dtypes and formats of all parameters are read column by column."""

    name: str
    kind: Literal["required", "optional", "dynamic"]
    dtypes: tuple[str, ...]
    formats: tuple[str, ...]
    by_value: bool = False  # the host code reads its values
    initial: float | None = None  # the runtime fills this output before the launch
    shape_by_kernel: bool = False  # OutputShapeDependOnCompute: the entry takes one more address, for the shapes

    def dtype(self, column: int) -> str:
        return self.dtypes[min(column, len(self.dtypes) - 1)] if self.dtypes else "fp32"


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str  # int, float, bool, str, list_int, list_float, list_bool or list_list_int
    required: bool
    default: Any = None


@dataclass(frozen=True)
class OpDef:
    """An operator's definition for one chip."""

    op_type: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: tuple[Attribute, ...]
    socs: tuple[str, ...]
    op_file: str | None = None
    op_interface: str | None = None

    @property
    def defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in self.attributes if each.default is not None}

    def first_tensors(self, row: Testcase) -> list[tuple[Parameter, Slot]]:
        """Lists the inputs and then the outputs that a row has, each with its first tensor."""
        pairs = [*zip(self.inputs, row.inputs, strict=False), *zip(self.outputs, row.outputs or [], strict=False)]
        return [(parameter, slots[0]) for parameter, slots in pairs if slots]


def our_dtype(name: str) -> str:
    return _OUR_NAMES.get(name, name.removeprefix("DT_").lower())


def ge_dtype(name: str) -> str:
    return _GE_NAMES.get(name, f"DT_{name.upper()}")


def _value(kind: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_value(kind, item) for item in value]
    if value is not None and kind.endswith("float"):
        return float(str(np.float32(value)))  # 1e-6, as it was written
    return bool(value) if value is not None and kind.endswith("bool") else value


def _overlaid(common: _Record, chips: _Record) -> _Record:
    """Returns a parameter's settings on one chip, whose list replaces the common one of either sort."""
    replaced = [what for what in ("dtypes", "formats") if any(what in key for key in chips)]
    return {key: value for key, value in common.items() if not any(what in key for what in replaced)} | chips


def _columns(op_type: str, records: list[tuple[str, _Record]]) -> dict[tuple[int, str], tuple[str, ...]]:
    """Returns each parameter's dtypes and formats, column by column.

    DataType and Format lists go side by side; DataTypeList and FormatList multiply them; Follow copies.
    """
    cells = [(index, what) for index in range(len(records)) for what in ("dtypes", "formats")]
    own = [(index, what) for index, what in cells if f"{what}_of" not in records[index][1]]
    fixed = {(index, what): records[index][1][what] for index, what in own if records[index][1].get(what)}
    free = {(index, what): records[index][1].get(f"any_{what}") for index, what in own if (index, what) not in fixed}
    choices = {cell: values or ["ND" if cell[1] == "formats" else "DT_UNDEFINED"] for cell, values in free.items()}
    width = max(map(len, fixed.values()), default=1)
    for (index, what), values in fixed.items():
        if len(values) not in (1, width):
            name = records[index][0]
            raise DefinitionError(
                f"The OpDef of {op_type} lists {len(values)} {what} for {name}, and {width} elsewhere."
            )
    if width * math.prod(map(len, choices.values())) > _MOST_COLUMNS:
        raise DefinitionError(f"The OpDef of {op_type} has over {_MOST_COLUMNS:,} combinations of dtypes and formats.")
    rows = list(itertools.product(range(width), *choices.values()))
    columns = {cell: tuple(values[row[0] % len(values)] for row in rows) for cell, values in fixed.items()}
    columns |= {cell: tuple(row[place] for row in rows) for place, cell in enumerate(choices, 1)}
    names = [name for name, _ in records]
    for index, what in [cell for cell in cells if cell not in own] * 2:  # twice, for one that follows a later follower
        leader = records[index][1][f"{what}_of"]
        if leader not in names:
            raise DefinitionError(f"In the OpDef of {op_type}, {names[index]} follows {leader}, which is not there.")
        columns[index, what] = columns.get((names.index(leader), what), ())
    return columns


def op_def(op_type: str, chip: str, record: _Record, by_value: Sequence[int]) -> OpDef:
    """Returns the OpDef for a chip, from the settings that it made. `by_value` numbers further inputs that are read."""
    socs = {_SOC_NAMES.get(soc.lower(), soc.lower()): config for soc, config in record["socs"].items()}
    config = socs.get(chip, {})
    records = [
        (name, _overlaid(common, config.get(side, {}).get(name, {})))
        for side in ("inputs", "outputs")
        for name, common in record[side].items()
    ]
    columns = _columns(op_type, records)
    count = len(record["inputs"])
    parameters = [
        Parameter(
            name,
            _KINDS.get(settings.get("kind", _REQUIRED), "required"),
            tuple(map(our_dtype, columns[index, "dtypes"])),
            columns[index, "formats"],
            bool(settings.get("by_value")) or (index in by_value and index < count),
            float(settings["initial"]) if "initial" in settings else None,
            "shape_by_kernel" in settings,
        )
        for index, (name, settings) in enumerate(records)
    ]
    attributes = [
        Attribute(name, kind, settings.get("kind") != _OPTIONAL, _value(kind, settings.get("default")))
        for name, settings in record["attributes"].items()
        for kind in [settings.get("type", "int")]
    ]
    sides = tuple(parameters[:count]), tuple(parameters[count:])
    entry = config.get("opFile.value"), config.get("opInterface.value")
    return OpDef(op_type, *sides, tuple(attributes), tuple(socs), *entry)


@dataclass(frozen=True)
class Binding:
    """A row matched with the OpDef: which tensor has which name, and what the host code and the golden get."""

    definition: OpDef
    testcase: Testcase
    inputs: Named
    outputs: Named  # one that is updated in place has its input's name
    chip: str = "ascend950"  # that the golden and the input function are told

    @property
    def input_slots(self) -> dict[str, Slot]:
        return {name: slot.stored for slots in self.inputs for name, slot in slots.items()}

    @property
    def output_slots(self) -> dict[str, Slot]:
        own = {name: slot.stored for slots in self.outputs for name, slot in slots.items()}
        return own | {SHAPES: Slot((count, 9), "uint64")} if (count := len(self.shaped_by_kernel)) else own

    @property
    def shaped_by_kernel(self) -> list[str]:
        pairs = zip(self.definition.outputs, self.outputs, strict=False)
        return [name for parameter, slots in pairs for name in slots if parameter.shape_by_kernel]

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

    def warn_of_misspelt_attributes(self) -> None:
        """Warns of likely misspellings. They are no error, since rows also carry attributes for their golden."""
        declared = [each.name for each in self.definition.attributes]
        given = self.testcase.attributes
        for name in given.keys() - {*declared, *self.input_slots, DETERMINISTIC}:
            for meant in get_close_matches(name, set(declared) - given.keys(), 1, 0.8):
                said = f"{self.definition.op_type} has no attribute {name!r}, so its kernel does not get that."
                warnings.warn(f"{said} Did you mean {meant!r}?", stacklevel=1)

    def arguments(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Returns the inputs as a project's functions take them: None if absent, and a list for a dynamic one.

        As in ops-test-kit, complex32 stays pairs of floats, since numpy lacks it.
        """
        pairs = [name for slots in self.inputs for name in slots if slots[name].dtype == "complex64" and name in arrays]
        arrays = {**arrays, **{name: _as_complex(arrays[name]) for name in pairs}}
        arrays = {name: as_vendors(array) for name, array in arrays.items()}
        return {
            each.name: [arrays[name] for name in slots] if each.kind == "dynamic" else arrays.get(each.name)
            for each, slots in zip(self.definition.inputs, self.inputs, strict=True)
        }

    def attributes(self) -> dict[str, Any]:
        tensors = {parameter.name for parameter in self.definition.inputs}
        given = self.definition.defaults | self.testcase.attributes
        return {name: given[name] for name in given if name not in tensors and not name.startswith(("!", "#", "@"))}

    def keywords(self, floats: str | None = None) -> dict[str, Any]:
        """Returns the attributes, and what ops-test-kit says of the call. `floats` stands for every float dtype."""

        def dtype(slot: Slot) -> str:
            own = numpy_dtype(slot.dtype)
            return floats or own.name if is_float(own) else slot.dtype

        facts = {
            "dtypes": dtype,
            "shapes": lambda slot: slot.shape,
            "formats": lambda slot: slot.format,
            "ori_shapes": lambda slot: slot.shape if slot.origin_shape is None else slot.origin_shape,
            "ori_formats": lambda slot: slot.origin_format or slot.format,
            "ranges": lambda slot: slot.span,
        }
        soc = self.chip.upper().replace("ASCEND", "Ascend")
        keywords: dict[str, Any] = {"short_soc_version": soc, "full_soc_version": soc}
        for side, named in {"input": self.inputs, "output": self.outputs}.items():
            for word, fact in facts.items():
                entries = [tuple(map(fact, slots.values())) for slots in named]
                keywords[f"{side}_{word}"] = tuple(each[0] if len(each) == 1 else each or None for each in entries)
        return {"testcase_name": self.testcase.name, **keywords, **self.attributes()}

    def draw(self, seed: int, names: Sequence[str], largest: float = math.inf) -> Arrays:
        """Draws the named inputs, with no finite float above `largest`. An attribute of an input's name gives it."""
        given = dict(self.testcase.attributes)
        for each, slots in zip(self.definition.inputs, self.inputs, strict=True):
            if each.kind == "dynamic" and (own := given.get(each.name)) is not None:
                is_one_each = isinstance(own, list | tuple) and len(own) == len(slots)
                given |= zip(slots, own if is_one_each else [own] * len(slots), strict=True)
        arrays = {}
        for number, (name, slot) in enumerate(self.input_slots.items()):
            if name in names and name in given:
                try:
                    values = np.asarray(given[name]).astype(numpy_dtype(slot.dtype))
                    values = values.reshape(slot.shape) if values.size == slot.elements else values
                    arrays[name] = np.array(np.broadcast_to(values, slot.shape), order="C")
                except (TypeError, ValueError):
                    raise InputError(f"The attribute {name} does not fill that input, {slot.shape}.") from None
            elif name in names:
                with np.errstate(over="ignore"):
                    arrays[name] = _draw(slot, np.random.default_rng([seed, number]), largest).reshape(slot.shape)
        return arrays


def _as_complex(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0]


def _draw(slot: Slot, rng: np.random.Generator, largest: float) -> Array:
    """Draws as ops-test-kit does: evenly, or a float's full range over its exponents, and then the ends among those."""
    dtype, size = numpy_dtype(slot.dtype), slot.elements
    if dtype.kind == "b":
        has_zero = 0 in slot.span or min(slot.span) < 0 < max(slot.span)
        return np.asarray(rng.integers(not has_zero, any(slot.span), size, endpoint=True), bool)
    if is_narrow(dtype):
        return _draw_narrow(slot, dtype, rng)
    info: Any = ml_dtypes.finfo(np.float32 if dtype == np.float64 else dtype) if is_float(dtype) else np.iinfo(dtype)
    kind = float if is_float(dtype) else int
    # Python compares whole numbers exactly, where numpy would round them to float64.
    ends = [kind(min(max(end if end == end else 0, kind(info.min)), kind(info.max))) for end in slot.span]
    low, high = sorted(ends[:2])
    if not is_float(dtype):
        return _mixed(rng.integers(int(low), int(high), size, dtype, endpoint=True), np.array(ends, dtype), rng)
    is_full = low < 0 < high and max(-low, high) >= 0.99 * float(info.max)
    low, high = np.clip([low, high], -largest, largest)
    musts = np.array([np.clip(end, -largest, largest) if math.isfinite(end) else end for end in map(float, slot.span)])
    if np.array_equal(musts[0], musts[1], equal_nan=True):
        flat = np.full(size, musts[0])
    elif is_full:
        exponents = rng.integers(int(math.log10(info.tiny)) + 1, int(math.log10(max(-low, high))), size, endpoint=True)
        flat = np.clip(rng.uniform(-1, 1, size) * 10.0**exponents, low, high)
    else:
        flat = np.empty(size, dtype)
        for start in range(0, size, _PIECE):
            flat[start : start + _PIECE] = rng.uniform(low, high, min(_PIECE, size - start))
    return _mixed(flat.astype(dtype, copy=False), musts.astype(dtype), rng)


def _draw_narrow(slot: Slot, dtype: np.dtype[Any], rng: np.random.Generator) -> Array:
    least, largest = finite_values(dtype)[[0, -1]]
    ends = np.clip(np.nan_to_num(slot.span), min(least, -largest), largest)
    flat = rng.uniform(min(ends[:2]), max(ends[:2]), slot.elements)
    if least > 0:  # e8m0 has no sign and no zero, though rows give it ranges that do
        flat, ends = np.maximum(np.abs(flat), least), np.abs(ends[ends != 0]) if ends.any() else np.array([least])
    return _mixed(narrowed(flat, dtype), narrowed(ends, dtype), rng)


def _mixed(flat: Array, musts: Array, rng: np.random.Generator) -> Array:
    musts = np.unique(musts.view(f"u{musts.itemsize}")).view(musts.dtype)  # by their bits, so that -0 stays
    if flat.size <= musts.size:
        return rng.permutation(np.concatenate([flat, musts]))[: flat.size]
    each = max(int(_AT_THE_ENDS * min(flat.size, _MOST_MIXED) / musts.size), 1)
    if flat.size <= _PIECE:
        flat[rng.choice(flat.size, each * musts.size, replace=False)] = np.repeat(musts, each)
    else:  # one in each of as many equal stretches, since `choice` would list all the places
        edges = np.arange(each * musts.size + 1) * flat.size // (each * musts.size)
        flat[rng.integers(edges[:-1], edges[1:])] = rng.permutation(np.repeat(musts, each))
    return flat


def name_tensors(side: str, parameters: Sequence[Parameter], given: Side) -> Named:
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
    inputs = name_tensors("input", definition.inputs, testcase.inputs)
    given = testcase.outputs or []
    # A row may list more outputs than the OpDef has: inputs that the kernel updates.
    extra = [Parameter(f"updated_{n}", "dynamic", (), ()) for n in range(len(given) - len(definition.outputs))]
    outputs = name_tensors("output", [*definition.outputs, *extra], given)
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
