"""The cpu kernels of BatchNorm3d's two passes, each with the places of its tensors among the pass's."""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bn3dlab import workspace
from bn3dlab.backends.cpu import CpuLaunch, Step
from bn3dlab.calls.plans import host_step
from bn3dlab.core import tensors
from bn3dlab.operators.tiler import pack
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler


def layout_of(x: Tensor) -> str:
    """Of its memory, or the nearer one for a view with gaps. torch always indexes it as NCDHW."""
    if x.is_contiguous():
        return "NCDHW"
    return "NDHWC" if x.is_contiguous(memory_format=torch.channels_last_3d) or x.stride(1) == 1 else "NCDHW"


def in_layout(tensor: Tensor, layout: str) -> Tensor:
    """A view with the axes in the layout's order."""
    return tensor.permute(0, 2, 3, 4, 1) if layout == "NDHWC" else tensor


def forward(shape: Sequence[int], dtype: Any, layout: str, eps: float) -> list[Step]:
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


def tracking(channels: int, num: int, momentum: float | None) -> Step:
    """After `forward`, whose tensors are followed by the layer's three buffers."""
    mean, variance, _, *buffers = range(4, 10)
    scalars = struct.pack("2d", math.nan if momentum is None else momentum, num / (num - 1))
    return CpuLaunch(_tracker(), pack([channels]), scalars, "BatchNorm3d"), (mean, variance, *buffers)


def backward(
    shape: Sequence[int], dtype: Any, layout: str, eps: float, arithmetic: str, input_grad: bool
) -> list[Step]:
    grads, x, scale, mean, variance, d_x, d_weight, d_bias = range(8)
    summed = (grads, x, mean, variance, d_weight, d_bias)
    steps = [host_step("bn3d_training_update_grad", shape, dtype, (layout, eps), summed)]
    if input_grad:
        last = (grads, x, d_weight, d_bias, scale, mean, variance, d_x)
        steps.append(host_step("bn3d_training_reduce_grad", shape, dtype, (layout, eps, arithmetic, "full"), last))
    return steps


def run(steps: Sequence[Step], *given: Any) -> None:
    """For a caller that has checked the tensors' shapes, dtypes and strides."""
    for tensor in given:
        tensors.require_memory("A tensor of BatchNorm3d's", tensor)
    for launch, places in steps:
        launch([given[place].data_ptr() for place in places])
