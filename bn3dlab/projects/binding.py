"""Sets a test case beside the OpDef: which tensor has which name, and what the host code and the golden are given."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import ml_dtypes
import numpy as np

from bn3dlab.core.case import DTYPES, OTHER_DTYPES, Array, Arrays, is_float, numpy_dtype
from bn3dlab.core.errors import Infeasible, InputError
from bn3dlab.operators.testcases import Side, Slot, Testcase
from bn3dlab.projects.host.records import Call, OpDef, Parameter, TensorDesc

MOST_ELEMENTS = 2**28  # of a parameter. The golden holds several copies of each in float64.
_DTYPES = (*DTYPES, *OTHER_DTYPES, "float64")
Named = list[dict[str, Slot]]  # for each parameter, its tensors by name


@dataclass(frozen=True)
class Binding:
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
    def by_value(self) -> list[str]:
        pairs = zip(self.definition.inputs, self.inputs, strict=True)
        return [name for parameter, slots in pairs for name in slots if parameter.by_value]

    @property
    def initial(self) -> dict[str, float]:
        """What the runtime fills an output with before the launch."""
        pairs = zip(self.definition.outputs, self.outputs, strict=False)
        return {name: each.initial for each, slots in pairs for name in slots if each.initial is not None}

    def require_runnable(self) -> None:
        for name, slot in (self.input_slots | self.output_slots).items():
            if slot.dtype not in _DTYPES:
                raise Infeasible(f"{name} is {slot.dtype}. bn3dlab runs {', '.join(_DTYPES)}.")
        if self.testcase.elements > MOST_ELEMENTS:
            raise Infeasible(f"A tensor has {self.testcase.elements:,} elements, over the limit of 2^28.")

    def warn_of_misspelt_attributes(self) -> None:
        """No error, since rows also carry attributes that only their golden reads."""
        declared, given = [each.name for each in self.definition.attributes], self.testcase.attributes
        for name in given.keys() - {*declared, *self.input_slots}:
            for meant in get_close_matches(name, set(declared) - given.keys(), 1, 0.8):
                said = f"{self.definition.op_type} has no attribute {name!r}, so its kernel does not get that."
                warnings.warn(f"{said} Did you mean {meant!r}?", stacklevel=1)

    def call(self, values: Mapping[str, Array]) -> Call:
        def side(named: Named, values: Mapping[str, Array]) -> list[list[TensorDesc]]:
            return [[described(slot, values.get(name)) for name, slot in slots.items()] for slots in named]

        declared = {attribute.name for attribute in self.definition.attributes}
        attributes = {name: value for name, value in self.testcase.attributes.items() if name in declared}
        return Call(side(self.inputs, values), side(self.outputs[: len(self.definition.outputs)], {}), attributes)

    def arguments(self, arrays: Mapping[str, Array]) -> list[Any]:
        """As a project's functions take them: None for an absent input, and a list for a dynamic one."""
        return [
            [arrays[name] for name in slots] if parameter.kind == "dynamic" else arrays.get(next(iter(slots), ""))
            for parameter, slots in zip(self.definition.inputs, self.inputs, strict=True)
        ]

    def attributes(self) -> dict[str, Any]:
        defaults = {each.name: each.default for each in self.definition.attributes if each.default is not None}
        tensors = {parameter.name for parameter in self.definition.inputs}
        return defaults | {name: value for name, value in self.testcase.attributes.items() if name not in tensors}

    def keywords(self, floats: str | None = None) -> dict[str, Any]:
        """The attributes, and what ops-test-kit says of the call. With `floats`, all floats are said to be that."""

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
        keywords: dict[str, Any] = {
            "testcase_name": self.testcase.name,
            "short_soc_version": soc,
            "full_soc_version": soc,
        }
        for side, named in {"input": self.inputs, "output": self.outputs}.items():
            for word, fact in facts.items():
                entries = [tuple(map(fact, slots.values())) for slots in named]
                keywords[f"{side}_{word}"] = tuple(each[0] if len(each) == 1 else each or None for each in entries)
        return keywords | self.attributes()

    def draw(self, seed: int, names: Sequence[str]) -> Arrays:
        """An attribute with an input's name gives its values."""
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


def described(slot: Slot, value: Array | None = None) -> TensorDesc:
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
            flat, musts = np.full(slot.elements, float(slot.span[0])).astype(dtype), list(slot.span[2:])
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
    inputs, given = _named("input", definition.inputs, testcase.inputs), testcase.outputs or []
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
