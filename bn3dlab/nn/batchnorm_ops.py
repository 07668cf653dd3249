"""BatchNorm3d in training as two torch operators. On the cpu back end each is two of our kernels.

On Ascend, BN3DTrainingReduceGrad is ours and torch's operators do the rest.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, empty_like

from bn3dlab import workspace
from bn3dlab.api import functions
from bn3dlab.backends.cpu import CpuLaunch, Step
from bn3dlab.calls.plans import call_steps, host_step
from bn3dlab.core.errors import InputError
from bn3dlab.nn.library import KERNEL_DTYPES, TEAM, is_bare, on_cpu_kernels, on_torch_threads, register, save
from bn3dlab.operators.tiler import pack
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

Triple = tuple[Tensor, Tensor, Tensor]
# torch_npu allocates no tensor as channels_last_3d, and raises in the operators that ask it to. So those get views
# with the axes in the order of memory. These are the other axes than C, and the shape of a vector along C.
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


def _from_layout(tensor: Tensor, layout: str) -> Tensor:
    return tensor.permute(0, 4, 1, 2, 3) if layout == "NDHWC" else tensor


def _dense(x: Tensor) -> tuple[Tensor, str]:
    """Returns x without gaps and with the axes in the order of its layout, and that layout."""
    if x.dim() != 5:
        raise InputError(f"The input has {x.dim()} axes, {tuple(x.shape)}; expected 5.")
    layout = layout_of(x)
    return in_layout(x, layout).contiguous(), layout


def _vector(name: str, given: Tensor | None, x: Tensor, missing: float = 0.0) -> Tensor:
    """Returns an fp32 vector along C. Its shape is checked, since torch's operators would broadcast it."""
    if given is None:
        return x.new_full((x.shape[1],), missing, dtype=torch.float32)
    if given.shape != (x.shape[1],) or given.device != x.device:
        raise InputError(
            f"{name} has shape {tuple(given.shape)} on {given.device}; expected ({x.shape[1]},) on {x.device}, "
            f"since the input is {tuple(x.shape)}."
        )
    return given if given.dtype is torch.float32 else given.float()


def _fake(x: Tensor, wanted: bool = True) -> Triple:
    data, layout = _dense(x)
    vector = x.new_empty(x.size(1), dtype=torch.float32)
    return _from_layout(empty_like(data), layout) if wanted else x.new_empty(0), vector, empty_like(vector)


def _moments(data: Tensor, layout: str) -> Triple:
    """Returns the mean, the biased variance, and the data less their mean."""
    wide = data.float()
    mean = wide.mean(_OTHER_AXES[layout])
    centred = wide - mean.view(_ALONG_CHANNELS[layout])
    return mean, centred.square().mean(_OTHER_AXES[layout]), centred


@cache
def _tracker() -> Any:
    return build.load(host_compiler(), workspace.NATIVE / "runtime/running_statistics.cpp", {}).bn3dlab_entry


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


def _plan_forward(options: tuple[Any, ...], *given: Tensor) -> list[Step] | None:
    """Returns the forward pass's cpu kernels, each with the places of its tensors among those given."""
    eps, momentum = options
    x, scale, offset, y, mean, variance, unused, *buffers = range(len(given))
    vectors = [given[place] for place in (scale, offset, mean, variance, unused, *buffers[:2])]
    found = _shape_and_layout([given[x], given[y]], vectors)
    if not found or not (momentum is None or (isinstance(momentum, float | int) and 0 <= momentum <= 1)):
        return None
    shape, layout = found
    # Its running statistics go unused, since torch differentiates no operator that writes to its inputs.
    updated = (x, mean, variance, scale, offset, mean, variance, y, unused, unused, unused, unused)
    steps = [
        host_step("bn3d_training_reduce", shape, given[x].dtype, (layout, "moments"), (x, mean, variance)),
        host_step("bn3d_training_update", shape, given[x].dtype, (layout, 0.1, eps, "moments"), updated),
    ]
    if not buffers:
        return steps
    if (given[-1].shape, given[-1].dtype) != ((), torch.int64):  # the count of batches
        return None
    channels = given[x].size(1)
    num = math.prod(shape) // channels
    scalars = struct.pack("2d", math.nan if momentum is None else momentum, num / (num - 1))
    return [*steps, (CpuLaunch(_tracker(), pack([channels]), scalars, "BatchNorm3d"), (mean, variance, *buffers))]


def _plan_backward(options: tuple[Any, ...], *given: Tensor) -> list[Step] | None:
    eps, arithmetic, input_grad = options
    grads, x, scale, mean, variance, d_x, d_weight, d_bias = range(8)
    data = [given[place] for place in ((x, grads, d_x) if input_grad else (x, grads))]
    if not (found := _shape_and_layout(data, [given[place] for place in (scale, mean, variance, d_weight, d_bias)])):
        return None
    (shape, layout), dtype = found, given[x].dtype
    summed = (grads, x, mean, variance, d_weight, d_bias)
    steps = [host_step("bn3d_training_update_grad", shape, dtype, (layout, eps), summed)]
    if input_grad:
        last = (grads, x, d_weight, d_bias, scale, mean, variance, d_x)
        steps.append(host_step("bn3d_training_reduce_grad", shape, dtype, (layout, eps, arithmetic, "full"), last))
    return steps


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
    data, layout = _dense(x)
    scale, offset = _vector("weight", weight, x, 1), _vector("bias", bias, x)
    if on_cpu_kernels(x, backend):
        mean, variance = functions.bn3d_training_reduce(data, layout=layout, statistics="moments")
        operands = (data, mean, variance, scale, offset, mean, variance)
        y = functions.bn3d_training_update(*operands, epsilon=eps, layout=layout, statistics="moments").y
    else:
        mean, variance, centred = _moments(data, layout)
        gain, along = scale * (variance + eps).rsqrt(), _ALONG_CHANNELS[layout]
        y = (centred * gain.view(along) + offset.view(along)).to(x.dtype)
    return _from_layout(y, layout).detach(), mean, variance  # autograd would refuse to change a view in place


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
    data, layout = _dense(x)
    if (grads.shape, grads.dtype, grads.device) != (x.shape, x.dtype, x.device):
        raise InputError(f"grads must be like the input: {x.dtype} {tuple(x.shape)} on {x.device}.")
    grads = in_layout(grads, layout).contiguous()
    scale, mean, variance = _vector("weight", weight, x, 1), _vector("mean", mean, x), _vector("variance", variance, x)
    if on_cpu_kernels(x, backend):
        d_weight, d_bias = functions.bn3d_training_update_grad(grads, data, mean, variance, epsilon=eps, layout=layout)
    else:
        wide, centred = grads.float(), data.float() - mean.view(_ALONG_CHANNELS[layout])
        d_weight = (wide * centred).sum(_OTHER_AXES[layout]) * (variance + eps).rsqrt()
        d_bias = wide.sum(_OTHER_AXES[layout])
    if not input_grad:
        return x.new_empty(0), d_weight, d_bias
    operands = (grads, data, d_weight, d_bias, scale, mean, variance)
    d_x = functions.bn3d_training_reduce_grad(
        *operands, epsilon=eps, layout=layout, arithmetic=arithmetic, backend=backend
    )
    return _from_layout(d_x, layout), d_weight, d_bias


FORWARD = register(batch_norm, lambda x, *_: _fake(x))
BACKWARD = register(batch_norm_backward, lambda _, x, *rest: _fake(x, rest[-1]))


def _differentiable_backward(grads: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> Triple:
    """Returns the three gradients by torch's plain operators, which have derivatives of their own."""
    # On a 910B, native_batch_norm_backward reads save_invstd as the variance, and its derivative reads it as 1/s.
    data, layout = _dense(x)
    axes, along = _OTHER_AXES[layout], _ALONG_CHANNELS[layout]
    num = x.numel() // x.size(1)
    _, variance, centred = _moments(data, layout)
    inverse = (variance + eps).rsqrt()
    wide, normal = in_layout(grads, layout).contiguous().float(), centred * inverse.view(along)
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


torch.library.register_autograd(
    FORWARD, lambda ctx, grads, *_: (*_gradients(ctx, grads), None, None, None), setup_context=partial(save, 2)
)


class _Direct(torch.autograd.Function):
    """Runs a layer that nothing traces without the dispatcher, which takes as long as a small kernel.

    Gives None, with nothing changed, for a layer that is left to torch.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Any) -> Tensor | None:
        eps, backend, _ = ctx.settings = layer.eps, layer.backend, layer.arithmetic
        tracks = layer.training and layer.track_running_stats
        buffers: Any = (layer.running_mean, layer.running_var, layer.num_batches_tracked) if tracks else ()
        if tracks and buffers[2] is not None and buffers[2].is_inference() and not torch.is_inference_mode_enabled():
            return None
        results = _native_forward(x, weight, bias, eps, backend, layer.momentum, buffers)
        if not (results or layer._is_ordinary(x)):  # the native call takes only ordinary vectors
            return None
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
apply_directly: Callable[..., Tensor | None] = super(torch.autograd.Function, _Direct).apply
