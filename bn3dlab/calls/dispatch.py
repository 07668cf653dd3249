"""Calls an operator: checks the arguments, chooses a variant and launches it.

A small kernel takes a microsecond, so all that depends only on shapes, dtypes and options is decided once, here, and
kept as a plan. A native function then makes each cpu call whose tensors a kernel can use as they are.
"""

import sys
import time
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bn3dlab import backends, operators
from bn3dlab.backends.base import Launch
from bn3dlab.backends.cpu import CpuLaunch, current_team
from bn3dlab.backends.npu import CardLaunch
from bn3dlab.calls.plans import launcher, named_options, native_function, native_plan, plan_cache, require_count
from bn3dlab.core import tensors
from bn3dlab.core.case import Case
from bn3dlab.core.errors import InputError, InputTypeError, unknown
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
    """Returns the `out` argument of an operator with several outputs as a tuple."""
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
    """Runs an operator on these tensors, and returns its outputs.

    `options` holds the layout, then the operator's options in their declared order; or it is the whole case.
    `fit(inputs, options)` brings the inputs into the form that plans are made for. Those that have a plan skip it.
    """
    if time.monotonic() > plan_cache.recheck_at:
        plan_cache.recheck()
    knobs = config if config is None or isinstance(config, str) else _config_key(config)
    chosen = options if isinstance(options, tuple) else _case_key(operators.find(operator), options)
    request = (chosen, operator, backend, chip, knobs)
    if results := plan_cache.native_call(plan_cache.native, request, inputs, outputs, current_team.get()):
        return results
    if fit:
        return call(operator, fit(inputs, options), outputs, options, backend, config, chip)

    # Another thread may drop the plans meanwhile, and these must then go with them.
    known, native_plans = plan_cache.by_signature, plan_cache.native
    given = inputs + (outputs or ())
    try:
        forms = tuple((type(tensor), tensor.shape, tensor.dtype, tensor.device) for tensor in given)
        signature: object = (request, *map(type, chosen), forms)
        plan = known.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # planning names the faulty argument
        signature = plan = None
    if plan is None:
        plan = _make_plan(operators.find(operator), inputs, outputs, options, backend, chip, config)
        if signature is not None:
            known[signature] = plan
    if isinstance(launch := plan.launch, CpuLaunch) and not plan.initial:
        ready = native_plan([(launch, range(len(plan.names)))], plan.allocate)
        plan_cache.native_call = native_function(given)
        if results := plan_cache.native_call(native_plans, request, inputs, outputs, current_team.get(), ready):
            return results
    return _launch_from_python(plan, inputs, outputs or plan.allocate(inputs))


def _config_key(config: Any) -> object:
    """Returns a configuration as a key, with its types, since 1.0 and True equal 1 but are refused."""
    return (*config.items(), *map(type, config.values())) if isinstance(config, Mapping) else object()


def _case_key(operator: Operator, case: Case) -> tuple[Any, ...]:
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
    if isinstance(options, Case):
        case = options
    else:
        case = operator.case_of(dict(enumerate(inputs)), **named_options(operator, options))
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


def _launch_from_python(plan: _Plan, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Launches on any back end, also on strided, unaligned or overlapping tensors. A refusal writes nothing."""
    _require_one_device(plan.names, inputs + outputs)
    for name, tensor in zip(plan.names, inputs + outputs, strict=True):
        tensors.require_memory(name, tensor)
    _require_apart(plan.names, inputs + outputs, len(inputs))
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


class _Footprint(NamedTuple):
    address: int
    item_bytes: int
    steps: list[tuple[int, int]]  # the stride in bytes and the length of each axis longer than 1

    @classmethod
    def of(cls, tensor: Tensor) -> "_Footprint":
        address, is_array = tensors.address_of(tensor), isinstance(tensor, np.ndarray)
        if tensor.flags.c_contiguous if is_array else tensor.is_contiguous():
            return cls(address, tensor.nbytes, [])  # the same bytes under any shape
        strides = tensor.strides if is_array else [stride * tensor.itemsize for stride in tensor.stride()]
        return cls(address, tensor.itemsize, [step for step in zip(strides, tensor.shape, strict=True) if step[1] > 1])

    def extent(self) -> tuple[int, int]:
        """Returns the address of its first byte, and of the one past its last."""
        begin, end = self.address, self.address + self.item_bytes
        for stride, length in self.steps:
            begin, end = begin + min(stride, 0) * (length - 1), end + max(stride, 0) * (length - 1)
        return begin, end

    def overlaps_itself(self) -> bool:
        span = self.item_bytes
        for stride, length in sorted((abs(stride), length) for stride, length in self.steps):
            if stride < span:
                return True
            span += stride * (length - 1)
        return False


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Returns whether two tensors whose extents meet share a byte. On a card, only the extents can be compared."""
    return tensors.on_card(a) or bool(np.shares_memory(tensors.to_numpy(a), tensors.to_numpy(b)))


def _require_apart(names: Sequence[str], given: Sequence[Tensor], first_output: int) -> None:
    """Refuses an output that cannot be written without harm to itself or another. It may be exactly an input."""
    footprints = [*map(_Footprint.of, given)]
    extents = [footprint.extent() for footprint in footprints]
    for n in range(first_output, len(given)):
        name, output, footprint, (begin, end) = names[n], given[n], footprints[n], extents[n]
        if not output.flags.writeable if isinstance(output, np.ndarray) else output.requires_grad:
            why = "is read-only" if isinstance(output, np.ndarray) else "requires grad"
            raise InputError(f"{name} {why}; expected a tensor that can be overwritten.")
        if footprint.overlaps_itself() or (tensors.is_torch(output) and output.is_neg()):
            raise InputError(f"{name} is a broadcast, overlapping or negated view; each element needs its own place.")
        for other, (other_begin, other_end) in enumerate(extents[:n]):
            in_place = other < first_output and footprints[other] == footprint
            if not in_place and other_begin < end and begin < other_end and _share_memory(given[other], output):
                raise InputError(
                    f"{name} partly overlaps {names[other]}; expected separate memory, or the same tensor."
                )


def call_untyped(
    operator: Any,
    /,
    *positional: Tensor,
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    out: Any = None,
    **keywords: Any,
) -> Any:
    """Calls any operator, with no function written for it. An output with an input's name goes into that input."""
    operator = operators.find(operator)
    named = {name: each for name, each in keywords.items() if isinstance(each, np.ndarray) or tensors.is_torch(each)}
    settings = {name: value for name, value in keywords.items() if name not in named}
    if strange := settings.keys() - {"shape", "dtype", "layout", *operator.options}:
        name = min(strange)
        raise InputError(f"{name} is neither an array nor an option of {operator.name}: {settings[name]!r:.40}.")
    by_position: dict[Any, Tensor] = dict(enumerate(positional))
    case = operator.case_of(by_position | named, **settings)

    names, output_specs = list(operator.input_specs(case)), operator.output_specs(case)
    if strange := named.keys() - set(names[len(positional) :]):
        raise unknown("input", min(strange), names[len(positional) :])
    inputs = dict(zip(names, positional, strict=False)) | named
    if len(positional) > len(names) or len(inputs) < len(names):
        raise InputError(f"{operator.name} takes {', '.join(names)}; it got {len(positional) + len(named)} of them.")

    given = (out,) if len(output_specs) == 1 and out is not None else out_tuple(out, list(output_specs))
    model = next(iter(inputs.values()), None)
    outputs = given or tuple(
        inputs[name] if name in inputs else tensors.empty_like_kind(model, spec.shape, spec.dtype)
        for name, spec in output_specs.items()
    )
    for name, output in zip(output_specs, outputs, strict=True):
        if inputs.get(name, output) is not output:
            raise InputError(f"{name} is updated in place, so out must hold the input {name} itself.")
    results = call(operator, tuple(inputs[name] for name in names), outputs, case, backend, config, chip)
    if len(results) == 1:
        return results[0]
    return namedtuple("Outputs", output_specs, rename=True)(*results)
