"""BN3DTrainingReduceGrad: the last step of BatchNorm3d's backward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.api.functions import EPSILON
from bn3dlab.core.case import DTYPES, Array, Arrays, Case
from bn3dlab.core.errors import InputError
from bn3dlab.core.tensors import Tensor, load_torch
from bn3dlab.operators import Expected, Option, Spec

from . import family, reference
from .numerics import ReduceGradNumerics, derive_parameters

# The limits, in units.
CHAIN = 16  # 12 roundings, and 4 for a card's 1-ULP Div and Sqrt; also holds for `folded` on Ascend and for any dump
FOLDED_ON_CPU = 4  # the coefficients are rounded once from float64, and two multiply-adds are fused


def five_steps(grads: Any, x: Any, diff_scale: Any, diff_offset: Any, scale: Any, mean: Any, s: Any, r: float) -> Any:
    """The chain after its first step, for fp32 arrays or tensors."""
    t_a = ((x - mean) * diff_scale) * r
    t1 = grads - t_a / s
    t2 = t1 - diff_offset * r
    return (t2 * scale) / s


def _torch_steps(epsilon: float, r: float, grads: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
    diff_scale, diff_offset, scale, mean, variance = parameters
    return five_steps(grads.float(), x.float(), diff_scale, diff_offset, scale, mean, (variance + epsilon).sqrt(), r)


def _numpy_chain(case: Case, piece: list[Array]) -> Array:
    grads, x = (data.astype(np.float32, copy=False) for data in piece[:2])
    diff_scale, diff_offset, scale, mean, variance = (p.reshape(-1, 1, 1, 1) for p in piece[2:])
    s = np.sqrt(variance + np.float32(case.options["epsilon"]))
    y: Array = five_steps(grads, x, diff_scale, diff_offset, scale, mean, s, case.channels / case.elements)
    return y.astype(DTYPES[case.dtype], copy=False).ravel()


class ReduceGrad(family.BatchNormOperator):
    name = "bn3d_training_reduce_grad"
    input_names = ("grads", "x", "diff_scale", "diff_offset", "scale", "batch_mean", "batch_variance")
    output_names = ("y",)
    options: Mapping[str, Option] = {
        "epsilon": EPSILON,
        "arithmetic": Option("chain", "Five rounded steps, or coefficients per channel.", choices=("chain", "folded")),
        "repair": Option("full", "How overflow, Inf and NaN are treated.", choices=("off", "inf", "full")),
    }
    # Ragged planes, few and many channels, and a single value per channel.
    awkward_shapes = ((3, 5, 7, 9, 11), (1, 70, 1, 2, 130), (1, 1, 1, 1, 1))
    numerics_type = ReduceGradNumerics

    def defines(self, options: Mapping[str, Any]) -> dict[str, str]:
        if (options["arithmetic"], options["repair"]) == ("folded", "inf"):
            raise InputError(
                "repair 'inf' is made of rules on the chain's steps. With arithmetic 'folded', use 'full'."
            )
        return super().defines(options)

    def inputs(self, case: Case) -> list[Spec]:
        return [family.data(case)] * 2 + family.vectors(case, 5)

    def outputs(self, case: Case) -> list[Spec]:
        return [family.data(case)]

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        made = family.draw(case, seed)
        derive_parameters(case, made)
        return {name: made[name] for name in self.input_names}

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        chain = case.options["arithmetic"] == "chain"
        limit = FOLDED_ON_CPU if backend == "cpu" and not chain else CHAIN
        exact = chain and backend in ("cpu", "sim")  # a card's Div and Sqrt are only within 1 ULP
        for start, piece in reference.pieces(case, *inputs.values()):
            y, unit = reference.bn3d_training_reduce_grad(
                *piece, epsilon=case.options["epsilon"], num=case.elements // case.channels
            )
            yield Expected("y", start, y.ravel(), unit.ravel(), limit, _numpy_chain(case, piece) if exact else None)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        # numpy gets its best case: pieces that stay in cache, on as many threads as the others have.
        pool, pieces, flat = (
            ThreadPoolExecutor(threads),
            list(reference.pieces(case, *inputs.values())),
            outputs["y"].reshape(-1),
        )

        def numpy_share(thread: int) -> None:
            for start, piece in pieces[thread::threads]:
                flat[start : start + piece[0].size] = _numpy_chain(case, piece)

        peers: dict[str, Callable[[], object]] = {"numpy": lambda: list(pool.map(numpy_share, range(threads)))}
        steps = partial(_torch_steps, case.options["epsilon"], case.channels / case.elements)
        return {**family.torch_peers(case, inputs, outputs, lambda *operands: [steps(*operands)]), **peers}

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> dict[str, Callable[[], object]]:
        epsilon, r, operands = (
            case.options["epsilon"],
            case.channels / case.elements,
            family.torch_operands(case, inputs),
        )
        grads, x = (data.movedim(case.channel_axis, 1) for data in inputs[:2])
        scale, mean, variance = inputs[4:]
        backward = load_torch().ops.aten.native_batch_norm_backward
        return {
            "torch_npu eager": lambda: _torch_steps(epsilon, r, *operands).to(x.dtype),
            # The vendor's own operator has no binding. This call also sums diff_scale and diff_offset, which is
            # more work, and on a card it takes the variance where torch elsewhere takes 1/s.
            "torch_npu whole backward": lambda: backward(
                grads, x, scale, mean, variance, mean, variance, True, epsilon, [True] * 3
            ),
        }


OPERATOR = ReduceGrad()
