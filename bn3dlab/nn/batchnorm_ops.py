"""BatchNorm3d in training as two torch operators. On the cpu back end each is two of our kernels.

On Ascend, BN3DTrainingReduceGrad is ours and torch's operators do the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bn3dlab.api.functions import bn3d_training_reduce_grad
from bn3dlab.core.errors import InputError
from bn3dlab.nn import batchnorm_native, batchnorm_steps
from bn3dlab.nn.batchnorm_native import Triple
from bn3dlab.nn.batchnorm_steps import in_layout, layout_of
from bn3dlab.nn.library import is_bare, on_cpu_kernels, on_torch_threads, register

_FORMATS = {"NCDHW": torch.contiguous_format, "NDHWC": torch.channels_last_3d}
# torch_npu allocates no tensor by that second format, and raises in the operators that ask it to. So torch's operators
# get views with the axes in the order of memory. These are the other axes than C, and the shape of a vector along C.
_OTHER_AXES = {"NCDHW": (0, 2, 3, 4), "NDHWC": (0, 1, 2, 3)}
_ALONG_CHANNELS = {"NCDHW": (-1, 1, 1, 1), "NDHWC": (-1,)}


def _packed(tensor: Tensor, layout: str) -> Tensor:
    if tensor.is_cpu or layout == "NCDHW":
        return tensor.contiguous(memory_format=_FORMATS[layout])
    return _from_layout(in_layout(tensor, layout).contiguous(), layout)


def _from_layout(tensor: Tensor, layout: str) -> Tensor:
    return tensor.permute(0, 4, 1, 2, 3) if layout == "NDHWC" else tensor


def _dense(x: Tensor) -> tuple[Tensor, str, tuple[int, ...]]:
    if x.dim() != 5:
        raise InputError(f"The input has {x.dim()} axes, {tuple(x.shape)}; expected 5.")
    layout, (n, c, d, h, w) = layout_of(x), x.shape
    return _packed(x, layout), layout, (n, d, h, w, c) if layout == "NDHWC" else x.shape


def _vector(name: str, given: Tensor | None, x: Tensor, missing: float = 0.0) -> Tensor:
    """The kernels get bare addresses, so all that they rely on is checked here."""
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
    return torch.empty_like(x) if wanted else x.new_empty(0), vector, torch.empty_like(vector)


def _moments(x: Tensor, layout: str) -> Triple:
    """The mean, the biased variance, and x less its mean with the axes in the layout's order."""
    wide = in_layout(x, layout).float()
    mean = wide.mean(_OTHER_AXES[layout])
    centred = wide - mean.view(_ALONG_CHANNELS[layout])
    return mean, centred.square().mean(_OTHER_AXES[layout]), centred


@on_torch_threads
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, backend: str, arithmetic: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, and the batch's mean and biased variance."""
    if results := batchnorm_native.forward(x, weight, bias, eps, backend):
        return results
    x, layout, shape = _dense(x)
    scale, offset = _vector("weight", weight, x, 1), _vector("bias", bias, x)
    y, mean, variance = _results(x)
    if on_cpu_kernels(x, backend):
        steps = batchnorm_steps.forward(shape, x.dtype, layout, eps)
        batchnorm_steps.run(steps, x, scale, offset, y, mean, variance, torch.empty_like(mean))
    else:
        mean, variance, centred = _moments(x, layout)
        gain, along = scale * (variance + eps).rsqrt(), _ALONG_CHANNELS[layout]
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
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of x (empty without `input_grad`), weight and bias."""
    if results := batchnorm_native.backward(grads, x, weight, mean, variance, eps, backend, arithmetic, input_grad):
        return results
    x, layout, shape = _dense(x)
    if (grads.shape, grads.dtype, grads.device) != (x.shape, x.dtype, x.device):
        raise InputError(f"grads must be like the input: {x.dtype} {tuple(x.shape)} on {x.device}.")
    grads = _packed(grads, layout)
    scale, mean, variance = _vector("weight", weight, x, 1), _vector("mean", mean, x), _vector("variance", variance, x)
    d_x, d_weight, d_bias = _results(x, input_grad)
    if on_cpu_kernels(x, backend):
        steps = batchnorm_steps.backward(shape, x.dtype, layout, eps, arithmetic, input_grad)
        batchnorm_steps.run(steps, grads, x, scale, mean, variance, d_x, d_weight, d_bias)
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
    """In plain operators. On a 910B, native_batch_norm_backward reads save_invstd as the variance while its
    derivative reads it as 1/s, so no value of it is right for both."""
    layout = layout_of(x)
    axes, along, num = _OTHER_AXES[layout], _ALONG_CHANNELS[layout], x.numel() // x.size(1)
    _, variance, centred = _moments(_packed(x, layout), layout)
    inverse = (variance + eps).rsqrt()
    wide, normal = in_layout(_packed(grads, layout), layout).float(), centred * inverse.view(along)
    d_weight, d_bias = (wide * normal).sum(axes), wide.sum(axes)
    gain = inverse if weight is None else inverse * weight.float()
    d_x = (wide - (d_bias.view(along) + normal * d_weight.view(along)) / num) * gain.view(along)
    return _from_layout(d_x.to(x.dtype), layout), d_weight, d_bias


def _gradients(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """Of x, the weight and the bias."""
    if grads is None:
        return None, None, None
    (x, weight, mean, variance), needed, settings = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
    if torch.is_grad_enabled():  # create_graph: the kernels have no derivative of their own
        d_x, d_weight, d_bias = _differentiable_backward(grads, x, weight, settings[0])
    else:
        backward = batch_norm_backward if is_bare(grads) and is_bare(x) else BACKWARD
        d_x, d_weight, d_bias = backward(grads, x, weight, mean, variance, *settings, needed[0])
    return d_x if needed[0] else None, d_weight if needed[1] else None, d_bias if needed[2] else None


def _differentiate(ctx: Any, grads: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grads), None, None, None


torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save)


class _Direct(torch.autograd.Function):
    """For a layer that nothing traces. It skips the dispatcher, which takes as long as a small kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Any) -> Tensor:
        eps, backend, _ = ctx.settings = layer.eps, layer.backend, layer.arithmetic
        tracks = layer.training and layer.track_running_stats
        buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked) if tracks else ()
        results = batchnorm_native.forward(x, weight, bias, eps, backend, layer.momentum, buffers)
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
