"""Each pass of BatchNorm3d as one native call, which also checks its tensors. None means that nothing ran.

Checks in Python would take longer than the kernels of a small layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, empty_like

from bn3dlab.backends.cpu import Step
from bn3dlab.calls.plans import call_steps
from bn3dlab.nn import batchnorm_steps
from bn3dlab.nn.library import KERNEL_DTYPES, TEAM

Triple = tuple[Tensor, Tensor, Tensor]


def _shape_and_layout(data: Sequence[Tensor], vectors: Sequence[Tensor]) -> tuple[tuple[int, ...], str] | None:
    """None unless the kernels can take all these as they are."""
    x = data[0]
    if x.dim() != 5 or x.dtype not in KERNEL_DTYPES or any((t.shape, t.dtype) != (x.shape, x.dtype) for t in data):
        return None
    if any((vector.shape, vector.dtype) != ((x.size(1),), torch.float32) for vector in vectors):
        return None
    layout = batchnorm_steps.layout_of(x)
    ordered = [batchnorm_steps.in_layout(tensor, layout) for tensor in data]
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


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    backend: str,
    momentum: float | None = None,
    buffers: tuple[Tensor, ...] = (),
) -> Triple | None:
    """y, the mean and the variance. It also updates a layer's three `buffers`."""
    if weight is None or backend not in ("auto", "cpu") or not x.is_cpu:
        return None
    results = empty_like(x), empty_like(weight), empty_like(weight)
    outputs = (*results, empty_like(weight), *buffers)
    return results if call_steps(_plan_forward, (eps, momentum), (x, weight, bias), outputs, TEAM) else None


def backward(
    grads: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    backend: str,
    arithmetic: str,
    input_grad: bool,
) -> Triple | None:
    if weight is None or backend not in ("auto", "cpu") or not x.is_cpu:
        return None
    results = empty_like(x) if input_grad else x.new_empty(0), empty_like(weight), empty_like(weight)
    options, inputs = (eps, arithmetic, input_grad), (grads, x, weight, mean, variance)
    return results if call_steps(_plan_backward, options, inputs, results, TEAM) else None
