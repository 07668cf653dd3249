"""Guesses calls of a project whose files show none, from the names in its OpDef. The tiling then picks among them."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Arrays, Shape, is_float, shape_text
from bn3dlab.core.errors import Infeasible
from bn3dlab.operators.testcases import Slot, Testcase
from bn3dlab.projects import cases
from bn3dlab.projects.opdef import Attribute, Binding, OpDef
from bn3dlab.projects.relations import AXIS, INDEX

SHAPES = ((48, 256), (4096,), (4, 16, 64), (2, 16, 8, 32), (2, 16, 4, 8, 16))
_SCALAR = re.compile(
    r"^(lr|learning_rate|l[12]\w*|rho|alpha|beta_?\d\w*|eps\w*|momentum|scalar|threshold|value|m(in|ax)|seed|logbase"
    r"|\w*(step|decay|_power|_value|_rate))$"
)
_PER_CHANNEL = re.compile(r"gamma|beta|bias|weight|scale|offset|mean|var(iance)$|_var$|std|zero_point|m(in|ax)$")
_POSITIVE = re.compile(r"accum|variance|_var$|std$|^(v|ms|vhat)$|scale")
_UPDATES = re.compile("Apply(?!Rotary|TopK)|Inplace|SGD|Sgd|Adam")
_OVERWRITES_ROWS = re.compile("SparseApply|ScatterUpdate|InplaceUpdate")
_STATE = re.compile(r"var|accum\w*|\w+_accumulator|[mvs]|m[gs]|mom|linear|stat|vhat|max_grad_norm")
_SWITCH = re.compile(r"^(output|return|is_need|is(?=_\w+_out$))_|_(is_require|out|out_flag)$")
_LAYOUTS = {4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}
_DOMAINS = ((-1, 1), (0, math.inf), (1, math.inf))  # of an arcsine, a root and an arcosh
_STEP = 2.0**-7  # which bf16 can take from 1


def usual_span(name: str, slot: Slot) -> tuple[float, ...]:
    """Returns a range within the domain that an input's name suggests, for a call that gives none."""
    if "int" in slot.dtype or slot.dtype == "bool":
        return (1, 3) if name.endswith("step") else slot.span
    if name.endswith("step") or name == "lr_power":
        return (2, 2) if name.endswith("step") else (-0.5, -0.5)
    if slot.elements == 1 and _SCALAR.search(name) and "min" not in name:
        return 0.1, 0.9
    return (0.1, 2) if _POSITIVE.search(name) else (-2, -0.1) if "min" in name and slot.elements == 1 else slot.span


def with_positives(row: Testcase) -> Testcase:
    """Moves the float inputs that have the default range to where a root, a logarithm and an arcsine are defined."""

    def moved(slot: Slot) -> Slot:
        is_free = slot.dtype in DTYPES and slot.span == Slot((), "").span
        return replace(slot, span=(0.1, 0.9)) if is_free else slot

    return replace(row, inputs=[list(map(moved, slots)) for slots in row.inputs])


def beyond_domain(golden: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
    """Marks the answers that a golden has only because it clamps an input to a function's domain, as before arcsin.

    Such an answer is that of the domain's edge, where the function rises as a root does: four steps move it twice as
    far as one. A function that is merely flat, as ReLU, tanh and a step are, does not.
    """

    def answers_on(changed: Arrays) -> Arrays:
        return {name: answer.astype(np.float64) for name, answer in golden(inputs | changed).items()}

    answers = answers_on({})
    marked = {name: np.zeros(answer.size, bool) for name, answer in answers.items()}
    for (name, array), (low, high) in itertools.product(inputs.items(), _DOMAINS):
        if is_float(array.dtype) and (outside := (array < low) | (array > high)).any():
            edge, near, far = (
                answers_on(
                    {name: np.where(outside, np.clip(array, low + step, high - step), array).astype(array.dtype)}
                )
                for step in (0, _STEP, 4 * _STEP)
            )
            for output, answer in answers.items():
                growth = (far[output] - edge[output]) / (near[output] - edge[output])
                marked[output] |= (answer == edge[output]) & (growth > 1.7) & (growth < 2.4)
    return marked


def _value(attribute: Attribute, rank: int) -> Any:
    if attribute.type.startswith("list"):
        return [rank - 1] if AXIS.search(attribute.name) else [int("pad" not in attribute.name)] * rank
    if attribute.type == "str":
        return {"padding": "SAME", "reduction": "mean", "data_format": "NCHW"}.get(attribute.name, "")
    return rank - 1 if AXIS.search(attribute.name) else attribute.type != "bool" and 1


def _read_values(name: str, shape: Shape) -> list[Any]:
    """Returns values for an input that the host code reads."""
    by_word: dict[str, list[Any]] = {
        "perm": list(reversed(range(len(shape)))),
        "stride|multiples": [1] * len(shape),
        "shape|size|^dims$": list(shape),
        "pad|crop": [[0, 0]] * (len(shape) - 1) + [[1, 1]],
        AXIS.pattern: [len(shape) - 1],
        "num|depth|^[kn]$|bins|limit|end": [min(shape)],
        "offset|begin|start": [0],
    }
    return next((values for words, values in by_word.items() if re.search(words, name)), [1])


def _shapes(name: str, shape: Shape) -> Sequence[Shape]:
    """Lists the shapes that an input may have beside the first one's, likeliest first."""
    if _SCALAR.search(name):
        return [(1,), (1,), shape[-1:], shape]
    if INDEX.search(name):
        return [shape[:1], shape, shape[:1], shape]
    return [shape, shape[-1:], shape[1:2], (1,)] if _PER_CHANNEL.search(name) else [shape] * 4


def calls(definition: OpDef, shape: Shape, dtype: str | None = None) -> Iterator[Testcase]:
    """Yields calls whose first input has the shape, likeliest first."""
    bare = cases.bare(definition, shape, dtype or definition.inputs[0].dtype(0))
    attributes = {each.name: _value(each, len(shape)) for each in definition.attributes if each.default is None}
    layouts = [bare.lead.format, *_LAYOUTS.get(len(shape), ())]
    read = {each.name: _read_values(each.name, shape) for each in definition.inputs if each.by_value}
    seen = []
    for layout, choice in itertools.product(layouts, range(5)):
        inputs = [
            [replace(slot, shape=[*_shapes(each.name, shape), shape][choice]) for slot in slots] if number else slots
            for number, (each, slots) in enumerate(zip(definition.inputs, bare.inputs, strict=True))
        ]
        given = dict(attributes)
        for number, each in enumerate(definition.inputs):
            if each.by_value and inputs[number]:
                inputs[number] = [replace(inputs[number][0], shape=np.shape(read[each.name]))]
                given[each.name] = read[each.name]
        row = cases.relaid(definition, replace(bare, inputs=inputs, attributes=given), layout)
        if row not in seen:
            seen.append(row)
            yield row


def in_place(definition: OpDef, row: Testcase) -> Testcase:
    """Marks the inputs that an optimiser or an in-place operator updates, which only a case file would state."""
    if not _UPDATES.search(definition.op_type):
        return row
    places = dict(zip((each.name for each in definition.inputs), row.inputs, strict=True))
    starts = dict(zip(places, itertools.accumulate((len(slots) or 1 for slots in row.inputs), initial=0), strict=False))
    stems = {_stem(name): name for name in places}
    outputs = list(row.outputs or [])
    targets = [stems.get(_stem(each.name)) for each in definition.outputs][: len(outputs)]
    if any(targets) or not targets:
        state = [name for name in places if _STATE.fullmatch(_stem(name)) and places[name]]
        further = [name for name in state or list(places)[: not targets] if name not in targets]
        targets, outputs = targets + further, outputs + [places[name] for name in further]
    indexes: list[int | None] = []
    for number, name in enumerate(targets):
        fits = name and [slot.dtype for slot in places[name]] == [slot.dtype for slot in outputs[number]]
        if name and fits:
            outputs[number] = places[name]
        indexes += [starts[name] + n if name and fits else None for n in range(len(outputs[number]))]
    return replace(row, outputs=outputs, in_place=tuple(indexes)) if any(targets) else row


def distinct_indices(binding: Binding, seed: int) -> Arrays:
    """Draws the indices of an operator that overwrites rows, for which a repeated one has no one right result."""
    slot = binding.input_slots.get("indices")
    if not (slot and _OVERWRITES_ROWS.match(binding.definition.op_type)) or "indices" in binding.testcase.attributes:
        return {}
    if slot.elements > (rows := math.prod(binding.testcase.lead.shape[:1])):
        raise Infeasible(f"{slot.elements} indices into {rows} rows would repeat one.")
    return {"indices": np.random.default_rng(seed).choice(rows, slot.shape, replace=False)}


def switched_off(binding: Binding) -> list[str]:
    """Names the outputs that a call does not ask for, as by `dgamma_is_require=False`."""
    off = [name for name, value in binding.attributes().items() if value is False]
    stems = {_SWITCH.sub("", name) for name in off if _SWITCH.search(name)}
    return [each.name for each in binding.definition.outputs if _stem(each.name) in stems]


def _stem(name: str) -> str:
    return re.sub(r"^(in|out)put_|_?(out|Out|ref|Ref)$", "", name)


def named(definition: OpDef, row: Testcase) -> Testcase:
    """Names a guessed call by its shapes, so that every verdict shows them."""
    others = definition.first_tensors(row)[1:]
    shapes = [f"{each.name} {shape_text(slot.shape) or 'scalar'}" for each, slot in others]
    return replace(row, name=f"(guessed: {', '.join(shapes)})" if shapes else "")
