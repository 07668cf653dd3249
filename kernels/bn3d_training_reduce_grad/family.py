"""What the four BatchNorm3d operators share: layouts, options, shapes and test inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Array, Arrays, Case
from bn3dlab.core.tensors import Tensor, load_torch, to_torch
from bn3dlab.operators import Operator, Option, Spec

from . import reference

CHANNEL_SUMS = 64  # the limit in units: 32 additions in an fp32 lane, 5 across lanes, 2 in the term; then float64
STATISTICS = Option(
    "sums", "Raw totals, or mean and variance, which survive a large mean.", choices=("sums", "moments")
)


def data(case: Case) -> Spec:
    return Spec(case.shape, case.dtype)


def vectors(case: Case, count: int) -> list[Spec]:
    return [Spec((case.channels,), "fp32")] * count


def draw(case: Case, seed: int) -> Arrays:
    """`grads`, `x` and `scale`, and vectors for the running statistics and the offset."""
    # The backward's correction terms are divided by num. They stay as large as grads only if the statistics come from
    # the data, and the gradients have a mean and a correlation with x.
    rng = np.random.default_rng(seed)
    along_channels = (case.channels, 1, 1, 1)

    def per_channel(low: float, high: float) -> Array:
        return np.array(rng.uniform(low, high, along_channels) * rng.choice([-1, 1], along_channels), np.float32)

    grads, x = (np.empty(case.shape, DTYPES[case.dtype]) for _ in range(2))
    moments = (per_channel(0.5, 2), per_channel(0.5, 2), per_channel(0.5, 1), per_channel(0.5, 1))
    for _, (g, xs, spread, centre, slope, drift) in reference.pieces(case, grads, x, *moments):
        z, noise = rng.standard_normal((2, *xs.shape), np.float32)
        xs[...], g[...] = z * spread + centre, noise + z * slope + drift
    scale, offset, mean, variance = (per_channel(0.5, 2).ravel() for _ in range(4))
    return {"grads": grads, "x": x, "scale": scale, "offset": offset, "mean": mean, "variance": abs(variance)}


def torch_operands(case: Case, inputs: Sequence[Tensor]) -> list[Tensor]:
    """With the vectors shaped to broadcast against the data."""
    return [t.view((-1,) + (1,) * (4 - case.channel_axis)) if t.ndim == 1 else t for t in inputs]


def torch_peers(
    case: Case, inputs: Arrays, outputs: Arrays, formula: Callable[..., list[Tensor]]
) -> dict[str, Callable[[], object]]:
    """`formula` takes the inputs in fp32, and gives the outputs in order."""
    if (torch := load_torch()) is None:
        return {}
    operands, targets = torch_operands(case, [*map(to_torch, inputs.values())]), [*map(to_torch, outputs.values())]

    def write(targets: list[Tensor], operands: list[Tensor]) -> None:
        for target, result in zip(targets, formula(*(operand.float() for operand in operands)), strict=True):
            target.copy_(result.view_as(target))

    compiled: Any = torch.compile(write, fullgraph=True, dynamic=False)
    return {"torch.compile": lambda: compiled(targets, operands), "torch eager": lambda: write(targets, operands)}


def other_axes(case: Case) -> list[int]:
    return [axis for axis in range(5) if axis != case.channel_axis]


class BatchNormOperator(Operator):
    layouts = reference.CHANNEL_AXIS
    ranks = range(5, 6)
    bench_shapes = ((8, 64, 16, 56, 56), (2, 256, 4, 14, 14), (4, 3, 16, 112, 112), (16, 512, 2, 7, 7))
