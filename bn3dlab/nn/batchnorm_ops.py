"""BatchNorm3d in training as two torch operators. On the cpu back end each is two of our kernels.

On Ascend, BN3DTrainingReduceGrad is ours and torch's operators do the rest.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, empty_like

from bn3dlab import workspace
from bn3dlab.api.functions import bn3d_training_reduce_grad
from bn3dlab.backends.cpu import CpuLaunch, Step
from bn3dlab.calls.plans import call_steps, host_step
from bn3dlab.core import tensors
from bn3dlab.core.errors import InputError
from bn3dlab.nn.library import KERNEL_DTYPES, TEAM, is_bare, on_cpu_kernels, on_torch_threads, register
from bn3dlab.operators.tiler import pack
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

Triple = tuple[Tensor, Tensor, Tensor]
_FORMATS = {"NCDHW": torch.contiguous_format, "NDHWC": torch.channels_last_3d}
# torch_npu allocates no tensor by that second format, and raises in the operators that ask it to. So torch's operators
# get views with the axes in the order of memory. These are the other axes than C, and the shape of a vector along C.
_OTHER_AXES = {"NCDHW": (0, 2, 3, 4), "NDHWC": (0, 1, 2, 3)}
_ALONG_CHANNELS = {"NCDHW": (-1, 1, 1, 1), "NDHWC": (-1,)}


def layout_of(x: Tensor) -> str:
    """Returns the layout of x's memory, or the nearer one for a view with gaps. torch always indexes it as NCDHW."""
    if x.is_contiguous():
        return "NCDHW"
    return "NDHWC" if x.is_contiguous(memory_format=torch.channels_last_3d) or x.stride(1) == 1 else "NCDHW"


def in_layout(tensor: Tensor, layout: str) -> Tensor:
    """Returns a view with the axes in the layout's order."""
    return tensor.permute(0, 2, 3, 4, 1) if layout == "NDHWC" else tensor


def _packed(tensor: Tensor, layout: str) -> Tensor:
    if tensor.is_cpu or layout == "NCDHW":
        return tensor.contiguous(memory_format=_FORMATS[layout])
    return _from_layout(in_layout(tensor, layout).contiguous(), layout)


def _from_layout(tensor: Tensor, layout: str) -> Tensor:
    return tensor.permute(0, 4, 1, 2, 3) if layout == "NDHWC" else tensor


def _dense(x: Tensor) -> tuple[Tensor, str, tuple[int, ...]]:
    """Returns x without gaps, its layout, and its shape in that layout."""
    if x.dim() != 5:
        raise InputError(f"The input has {x.dim()} axes, {tuple(x.shape)}; expected 5.")
    layout = layout_of(x)
    n, c, d, h, w = x.shape
    return _packed(x, layout), layout, (n, d, h, w, c) if layout == "NDHWC" else x.shape


def _vector(name: str, given: Tensor | None, x: Tensor, missing: float = 0.0) -> Tensor:
    """Returns a checked, contiguous fp32 vector along C, since the kernels get bare addresses."""
    if given is None:
        return x.new_full((x.shape[1],), missing, dtype=torch.float32)
    if given.shape != (x.shape[1],) or given.device != x.device:
        raise InputError(
            f"{name} has shape {tuple(given.shape)} on {given.device}; expected ({x.shape[1]},) on {x.device}, "
            f"since the input is {tuple(x.shape)}."
        )
    plain = given.dtype is torch.float32 and given.is_contiguous() and not given.is_neg()
    return given if plain else given.float().contiguous().resolve_neg()


def _results(x: Tensor, wanted: bool = True) -> Triple:
    vector = x.new_empty(x.size(1), dtype=torch.float32)
    return empty_like(x) if wanted else x.new_empty(0), vector, empty_like(vector)


def _moments(x: Tensor, layout: str) -> Triple:
    """Returns the mean, the biased variance, and x less its mean with the axes in the layout's order."""
    wide = in_layout(x, layout).float()
    mean = wide.mean(_OTHER_AXES[layout])
    centred = wide - mean.view(_ALONG_CHANNELS[layout])
    return mean, centred.square().mean(_OTHER_AXES[layout]), centred


def _forward_steps(shape: Sequence[int], dtype: Any, layout: str, eps: float) -> list[Step]:
    """Returns the forward pass's cpu kernels, each with the places of its tensors among the pass's."""
    x, scale, offset, y, mean, variance, unused = range(7)
    # Its running statistics go unused, since torch differentiates no operator that writes to its inputs.
    updated = (x, mean, variance, scale, offset, mean, variance, y, unused, unused, unused, unused)
    return [
        host_step("bn3d_training_reduce", shape, dtype, (layout, "moments"), (x, mean, variance)),
        host_step("bn3d_training_update", shape, dtype, (layout, 0.1, eps, "moments"), updated),
    ]


@cache
def _tracker() -> Any:
    return build.load(host_compiler(), workspace.NATIVE / "runtime/running_statistics.cpp", {}).bn3dlab_entry


def _tracking_step(channels: int, num: int, momentum: float | None) -> Step:
    """Returns the update of the layer's three buffers, which follow the forward pass's tensors."""
    mean, variance, _, *buffers = range(4, 10)
    scalars = struct.pack("2d", math.nan if momentum is None else momentum, num / (num - 1))
    return CpuLaunch(_tracker(), pack([channels]), scalars, "BatchNorm3d"), (mean, variance, *buffers)


def _backward_steps(
    shape: Sequence[int], dtype: Any, layout: str, eps: float, arithmetic: str, input_grad: bool
) -> list[Step]:
    grads, x, scale, mean, variance, d_x, d_weight, d_bias = range(8)
    summed = (grads, x, mean, variance, d_weight, d_bias)
    steps = [host_step("bn3d_training_update_grad", shape, dtype, (layout, eps), summed)]
    if input_grad:
        last = (grads, x, d_weight, d_bias, scale, mean, variance, d_x)
        steps.append(host_step("bn3d_training_reduce_grad", shape, dtype, (layout, eps, arithmetic, "full"), last))
    return steps


def _run(steps: Sequence[Step], *given: Any) -> None:
    """Runs the steps one by one, for a caller that has checked the tensors' shapes, dtypes and strides."""
    for tensor in given:
        tensors.require_memory("A tensor of BatchNorm3d's", tensor)
    for launch, places in steps:
        launch([given[place].data_ptr() for place in places])


def _shape_and_layout(data: Sequence[Tensor], vectors: Sequence[Tensor]) -> tuple[tuple[int, ...], str] | None:
    """Returns the data's shape and layout, or None unless the kernels can take all these tensors as they are."""
    x = data[0]
    if x.dim() != 5 or x.dtype not in KERNEL_DTYPES or any((t.shape, t.dtype) != (x.shape, x.dtype) for t in data):
        return None
    if any((vector.shape, vector.dtype) != ((x.size(1),), torch.float32) for vector in vectors):
        return None
    layout = layout_of(x)
    ordered = [in_layout(tensor, layout) for tensor in data]
    return (ordered[0].shape, layout) if all(t.is_contiguous() for t in [*ordered, *vectors]) else None


def _plan_forward(options: tuple[Any, ...], x: Tensor, *rest: Tensor) -> list[Step] | None:
    eps, momentum = options
    (weight, bias, y, *vectors), buffers = rest[:6], rest[6:]
    found = _shape_and_layout([x, y], [weight, bias, *vectors, *buffers[:2]])
    if not found or not (momentum is None or (isinstance(momentum, float | int) and 0 <= momentum <= 1)):
        return None
    steps = _forward_steps(found[0], x.dtype, found[1], eps)
    if not buffers:
        return steps
    if (buffers[2].shape, buffers[2].dtype) != ((), torch.int64):
        return None
    return [*steps, _tracking_step(x.size(1), x.numel() // x.size(1), momentum)]


def _plan_backward(options: tuple[Any, ...], grads: Tensor, x: Tensor, *rest: Tensor) -> list[Step] | None:
    eps, arithmetic, input_grad = options
    weight, mean, variance, d_x, *sums = rest
    found = _shape_and_layout([x, grads, d_x] if input_grad else [x, grads], [weight, mean, variance, *sums])
    return _backward_steps(found[0], x.dtype, found[1], eps, arithmetic, input_grad) if found else None


def _native_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    backend: str,
    momentum: float | None = None,
    buffers: tuple[Tensor, ...] = (),
) -> Triple | None:
    """Runs the pass as one native call that also updates a layer's three `buffers`. Returns None if nothing ran.

    That call checks the tensors, which in Python would take longer than the kernels of a small layer.
    """
    if weight is None or backend not in ("auto", "cpu") or not x.is_cpu:
        return None
    results = empty_like(x), empty_like(weight), empty_like(weight)
    outputs = (*results, empty_like(weight), *buffers)
    return results if call_steps(_plan_forward, (eps, momentum), (x, weight, bias), outputs, TEAM) else None


@on_torch_threads
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, backend: str, arithmetic: str
) -> Triple:
    """Returns y, and the batch's mean and biased variance."""
    if results := _native_forward(x, weight, bias, eps, backend):
        return results
    x, layout, shape = _dense(x)
    scale, offset = _vector("weight", weight, x, 1), _vector("bias", bias, x)
    y, mean, variance = _results(x)
    if on_cpu_kernels(x, backend):
        steps = _forward_steps(shape, x.dtype, layout, eps)
        _run(steps, x, scale, offset, y, mean, variance, empty_like(mean))
    else:
        mean, variance, centred = _moments(x, layout)
        gain = scale * (variance + eps).rsqrt()
        along = _ALONG_CHANNELS[layout]
        in_layout(y, layout).copy_(centred * gain.view(along) + offset.view(along))
    return y, mean, variance


@on_torch_threads
def batch_norm_backward(
    grads: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    backend: str,
    arithmetic: str,
    input_grad: bool,
) -> Triple:
    """Returns the gradients of x (empty without `input_grad`), weight and bias."""
    if weight is not None and backend in ("auto", "cpu") and x.is_cpu:  # as in _native_forward
        results = empty_like(x) if input_grad else x.new_empty(0), empty_like(weight), empty_like(weight)
        if call_steps(_plan_backward, (eps, arithmetic, input_grad), (grads, x, weight, mean, variance), results, TEAM):
            return results
    x, layout, shape = _dense(x)
    if (grads.shape, grads.dtype, grads.device) != (x.shape, x.dtype, x.device):
        raise InputError(f"grads must be like the input: {x.dtype} {tuple(x.shape)} on {x.device}.")
    grads = _packed(grads, layout)
    scale, mean, variance = _vector("weight", weight, x, 1), _vector("mean", mean, x), _vector("variance", variance, x)
    d_x, d_weight, d_bias = _results(x, input_grad)
    if on_cpu_kernels(x, backend):
        steps = _backward_steps(shape, x.dtype, layout, eps, arithmetic, input_grad)
        _run(steps, grads, x, scale, mean, variance, d_x, d_weight, d_bias)
        return d_x, d_weight, d_bias
    wide, centred = in_layout(grads, layout).float(), in_layout(x, layout).float() - mean.view(_ALONG_CHANNELS[layout])
    d_weight = (wide * centred).sum(_OTHER_AXES[layout]) * (variance + eps).rsqrt()
    d_bias = wide.sum(_OTHER_AXES[layout])
    if input_grad:
        operands = (in_layout(grads, layout), in_layout(x, layout), d_weight, d_bias, scale, mean, variance)
        bn3d_training_reduce_grad(
            *operands, epsilon=eps, layout=layout, arithmetic=arithmetic, backend=backend, out=in_layout(d_x, layout)
        )
    return d_x, d_weight, d_bias


FORWARD = register(batch_norm, lambda x, *_: _results(_dense(x)[0]))
BACKWARD = register(batch_norm_backward, lambda _, x, *rest: _results(_dense(x)[0], rest[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Triple) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[3:]


def _differentiable_backward(grads: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> Triple:
    """Returns the three gradients by torch's plain operators, which have derivatives of their own."""
    # On a 910B, native_batch_norm_backward reads save_invstd as the variance, and its derivative reads it as 1/s.
    layout = layout_of(x)
    axes, along = _OTHER_AXES[layout], _ALONG_CHANNELS[layout]
    num = x.numel() // x.size(1)
    _, variance, centred = _moments(_packed(x, layout), layout)
    inverse = (variance + eps).rsqrt()
    wide, normal = in_layout(_packed(grads, layout), layout).float(), centred * inverse.view(along)
    d_weight, d_bias = (wide * normal).sum(axes), wide.sum(axes)
    gain = inverse if weight is None else inverse * weight.float()
    d_x = (wide - (d_bias.view(along) + normal * d_weight.view(along)) / num) * gain.view(along)
    return _from_layout(d_x.to(x.dtype), layout), d_weight, d_bias


def _gradients(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, the weight and the bias."""
    if grads is None:
        return None, None, None
    x, weight, mean, variance = ctx.saved_tensors
    needed = ctx.needs_input_grad
    if torch.is_grad_enabled():  # create_graph: the kernels have no derivative of their own
        d_x, d_weight, d_bias = _differentiable_backward(grads, x, weight, ctx.settings[0])
    else:
        backward = batch_norm_backward if is_bare(grads) and is_bare(x) else BACKWARD
        d_x, d_weight, d_bias = backward(grads, x, weight, mean, variance, *ctx.settings, needed[0])
    return d_x if needed[0] else None, d_weight if needed[1] else None, d_bias if needed[2] else None


def _differentiate(ctx: Any, grads: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grads), None, None, None


torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save)


class _Direct(torch.autograd.Function):
    """Runs a layer that nothing traces without the dispatcher, which takes as long as a small kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Any) -> Tensor:
        eps, backend, _ = ctx.settings = layer.eps, layer.backend, layer.arithmetic
        tracks = layer.training and layer.track_running_stats
        buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked) if tracks else ()
        results = _native_forward(x, weight, bias, eps, backend, layer.momentum, buffers)
        y, mean, variance = results or batch_norm(x, weight, bias, *ctx.settings)
        if tracks and not results:
            layer._track(mean, variance, x)
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grads), None


# Function.apply only prepares for torch.func, which never gets here.
apply_directly: Callable[..., Tensor] = super(torch.autograd.Function, _Direct).apply
