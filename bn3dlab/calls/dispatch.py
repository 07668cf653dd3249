"""An operator call: check the arguments, choose a variant, launch it.

A small kernel takes a microsecond, so all that depends only on shapes, dtypes and options is decided once, here, and
kept as a plan. A native function then makes each cpu call whose tensors a kernel can use as they are.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bn3dlab import backends, operators
from bn3dlab.backends.base import Launch
from bn3dlab.backends.cpu import CpuLaunch, current_team
from bn3dlab.backends.npu import CardLaunch
from bn3dlab.calls import native, overlap
from bn3dlab.calls.plans import kept, launcher, named, require_count
from bn3dlab.core import tensors
from bn3dlab.core.case import Case
from bn3dlab.core.errors import InputError, InputTypeError
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import Operator, Spec


@dataclass
class _Plan:
    launch: Launch
    names: Sequence[str]  # of the inputs and then the outputs, for messages
    outputs: Sequence[Spec]
    initial: Sequence[tuple[int, float]]  # the outputs that the runtime would fill first, by position

    def allocate(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple([tensors.empty_like_kind(inputs[0], spec.shape, spec.dtype) for spec in self.outputs])


def out_tuple(out: Any, names: Sequence[str]) -> tuple[Tensor, ...] | None:
    """The `out` argument of an operator with several outputs."""
    if out is None or (isinstance(out, tuple) and len(out) == len(names)):
        return out
    if isinstance(out, list) and len(out) == len(names):
        return tuple(out)
    given = f"{len(out)} items" if isinstance(out, tuple | list) else type(out).__name__
    raise InputTypeError(f"out must be a tuple ({', '.join(names)}), not {given}.")


def call(
    operator: Operator | str,
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...] | None,
    options: tuple[Any, ...] | Case,
    backend: str,
    config: Mapping[str, Any] | str | None,
    chip: str | None = None,
    fit: Callable[[Any, Any], tuple[Tensor, ...]] | None = None,
) -> tuple[Tensor, ...]:
    """`options` holds the layout, then the operator's options in their declared order; or it is the whole case.

    `fit(inputs, options)` brings the inputs into the form that plans are made for. Those that have a plan skip it.
    """
    if time.monotonic() > kept.recheck_at:
        kept.recheck()
    knobs = config if config is None or isinstance(config, str) else _knob_facts(config)
    chosen = options if isinstance(options, tuple) else _facts(operators.find(operator), options)
    request = (chosen, operator, backend, chip, knobs)
    if results := kept.native_call(kept.native, request, inputs, outputs, current_team.get()):
        return results
    if fit:
        return call(operator, fit(inputs, options), outputs, options, backend, config, chip)

    # Another thread may drop the plans meanwhile, and these must then go with them.
    known, native_plans, given = kept.by_signature, kept.native, inputs + (outputs or ())
    try:
        signature: object = (request, *map(type, chosen), tensors.facts(given))
        plan = known.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # planning names the faulty argument
        signature = plan = None
    if plan is None:
        plan = _make_plan(operators.find(operator), inputs, outputs, options, backend, chip, config)
        if signature is not None:
            known[signature] = plan
    if isinstance(launch := plan.launch, CpuLaunch) and not plan.initial:
        ready = native.plan([(launch, range(len(plan.names)))], plan.allocate)
        kept.native_call = native.call_for(given)
        if results := kept.native_call(native_plans, request, inputs, outputs, current_team.get(), ready):
            return results
    return _launch_with_care(plan, inputs, outputs or plan.allocate(inputs))


def _knob_facts(config: Any) -> object:
    """With the types, since 1.0 and True equal 1 but are refused."""
    return (*config.items(), *map(type, config.values())) if isinstance(config, Mapping) else object()


def _facts(operator: Operator, case: Case) -> tuple[Any, ...]:
    return operator.revision, case.shape, case.dtype, *case.options.values(), case.layout


def _make_plan(
    operator: Operator,
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...] | None,
    options: tuple[Any, ...] | Case,
    backend: str,
    chip: str | None,
    config: Mapping[str, Any] | str | None,
) -> _Plan:
    case = (
        options if isinstance(options, Case) else operator.case_of(dict(enumerate(inputs)), **named(operator, options))
    )
    input_specs, output_specs = operator.input_specs(case), operator.output_specs(case)
    require_count(operator, "inputs", len(inputs), input_specs)
    if outputs is not None:
        require_count(operator, "outputs", len(outputs), output_specs)
    names = [*input_specs, *(["out"] if len(output_specs) == 1 else (f"out's {name}" for name in output_specs))]
    given, specs = inputs + (outputs or ()), [*input_specs.values(), *output_specs.values()]
    for name, tensor, spec in zip(names, given, specs, strict=False):
        operator.require_fit(case, name, tensor, spec)
    _require_one_device(names, given)
    on_card = tensors.on_card(given[0])
    if on_card and backend in ("cpu", "sim"):
        raise InputError(f"The tensors are on {given[0].device}, and the {backend} back end needs them on the host.")
    follows = "npu" if on_card else "cpu"
    kernel = backends.kernel_for(operator, case, follows if backend == "auto" else backend, chip)
    initial = [(list(output_specs).index(name), value) for name, value in kernel.tiler.initial.items()]
    return _Plan(launcher(kernel, config), names, specs[len(inputs) :], initial)


def _require_one_device(names: Sequence[str], given: tuple[Tensor, ...]) -> None:
    for name, tensor in zip(names, given, strict=False):
        tensors.require_tensor(name, tensor)
        if str(tensor.device) != str(given[0].device):
            raise InputError(f"{name} is on {tensor.device}; expected {given[0].device}, like {names[0]}.")


def _plain(tensor: Tensor) -> Tensor:
    return tensor if tensors.is_plain(tensor) else tensors.to_numpy(tensor).copy()


def _launch_with_care(plan: _Plan, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """For any back end, and tensors that are strided, unaligned or overlapping. A refusal leaves all unwritten."""
    _require_one_device(plan.names, inputs + outputs)
    for name, tensor in zip(plan.names, inputs + outputs, strict=True):
        tensors.require_memory(name, tensor)
    overlap.require_apart(plan.names, inputs + outputs, len(inputs))
    for position, value in plan.initial:
        outputs[position][...] = value
    # An output's stand-in gets its content too, in case the kernel updates it in place.
    if tensors.on_card(outputs[0]):
        assert isinstance(plan.launch, CardLaunch)
        targets = list(outputs)
        buffers = [*map(plan.launch.card.plain, targets)]
        plan.launch.enqueue([*map(plan.launch.card.plain, inputs), *buffers])
    else:
        sources, buffers = [*map(_plain, inputs)], [*map(_plain, outputs)]
        targets = [output if tensors.is_plain(output) else tensors.to_numpy(output) for output in outputs]
        plan.launch(tensors.addresses_of(sources + buffers))
    for target, buffer in zip(targets, buffers, strict=True):
        if buffer is not target:
            target[...] = buffer
    if watched := [*filter(tensors.is_torch, outputs)]:
        # As torch's own in-place operators do, so that autograd notices a saved tensor being overwritten.
        sys.modules["torch"].autograd.graph.increment_version(watched)
    return outputs
