"""BatchNorm3d on the host when nothing traces it. Each pass is one native call, which also checks its tensors.

torch's dispatcher, and checks in Python, would take longer than the kernels of a small layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like

from bn3dlab.api.plans import call_steps
from bn3dlab.backends.cpu import Step
from bn3dlab.nn import batchnorm_ops, batchnorm_steps
from bn3dlab.nn.library import KERNEL_DTYPES, TEAM, is_bare


def _shape_and_layout(data: Sequence[Tensor], vectors: Sequence[Tensor]) -> tuple[tuple[int, ...], str] | None:
    """None unless the kernels can take all these as they are."""
    x = data[0]
    if x.dim() != 5 or x.dtype not in KERNEL_DTYPES or any((t.shape, t.dtype) != (x.shape, x.dtype) for t in data):
        return None
    if any((vector.shape, vector.dtype) != ((x.size(1),), torch.float32) for vector in vectors):
        return None
    layout = batchnorm_ops.layout_of(x)
    ordered = [batchnorm_ops.in_layout(tensor, layout) for tensor in data]
    return (ordered[0].shape, layout) if all(t.is_contiguous() for t in [*ordered, *vectors]) else None


def _plan_forward(options: tuple[Any, ...], x: Tensor, *rest: Tensor) -> list[Step] | None:
    (eps, momentum), (weight, bias, y, *vectors), buffers = options, rest[:6], rest[6:]
    found = _shape_and_layout([x, y], [weight, bias, *vectors, *buffers[:2]])
    if not found or not (momentum is None or (isinstance(momentum, float | int) and 0 <= momentum <= 1)):
        return None
    steps = batchnorm_steps.forward(found[0], x.dtype, found[1], eps)
    if not buffers:
        return steps
    if (buffers[2].shape, buffers[2].dtype) != ((), torch.int64):
        return None
    return [*steps, batchnorm_steps.tracking(x.size(1), x.numel() // x.size(1), momentum)]


def _plan_backward(options: tuple[Any, ...], grads: Tensor, x: Tensor, *rest: Tensor) -> list[Step] | None:
    (eps, arithmetic, input_grad), (weight, mean, variance, d_x, *sums) = options, rest
    found = _shape_and_layout([x, grads, d_x] if input_grad else [x, grads], [weight, mean, variance, *sums])
    return batchnorm_steps.backward(found[0], x.dtype, found[1], eps, arithmetic, input_grad) if found else None


class _Direct(torch.autograd.Function):
    """Whatever the native call does not take goes the way of the registered operators."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Any) -> Tensor:
        eps, backend, _ = ctx.settings = layer.eps, layer.backend, layer.arithmetic
        tracks, done = layer.training and layer.track_running_stats, False
        if weight is not None and backend in ("auto", "cpu"):
            y, mean, variance = empty_like(x), empty_like(weight), empty_like(weight)
            buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked) if tracks else ()
            outputs = (y, mean, variance, empty_like(weight), *buffers)
            done = call_steps(_plan_forward, (eps, layer.momentum), (x, weight, bias), outputs, TEAM)
        if not done:
            y, mean, variance = batchnorm_ops.batch_norm(x, weight, bias, *ctx.settings)
            if tracks:
                layer._track(mean, variance, x)
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.set_materialize_grads(False)
        ctx.is_native = done
        return y

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad  # a checkpoint unpacks them only once
        if ctx.is_native and grads is not None and not torch.is_grad_enabled() and is_bare(grads):
            (x, weight, _, _), (eps, _, arithmetic) = saved, ctx.settings
            d_x, d_weight, d_bias = empty_like(x if needed[0] else weight), empty_like(weight), empty_like(weight)
            if call_steps(_plan_backward, (eps, arithmetic, needed[0]), (grads, *saved), (d_x, d_weight, d_bias), TEAM):
                return d_x if needed[0] else None, d_weight, d_bias, None
        return *batchnorm_ops.gradients(grads, saved, needed, ctx.settings), None


# Function.apply only prepares for torch.func, which never gets here.
apply: Callable[..., Tensor] = super(torch.autograd.Function, _Direct).apply
