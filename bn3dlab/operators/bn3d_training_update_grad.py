"""BN3DTrainingUpdateGrad: the gradients of BatchNorm3d's scale and offset."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bn3dlab.api import dispatch
from bn3dlab.core.case import Array, Arrays, Case
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import batchnorm_base as base
from bn3dlab.operators import batchnorm_reference as reference
from bn3dlab.operators.base import Expected, Option, Spec
from bn3dlab.precision import limits


class ParameterGradients(NamedTuple):
    diff_scale: Tensor
    diff_offset: Tensor


def bn3d_training_update_grad(
    grads: Tensor,
    x: Tensor,
    batch_mean: Tensor,
    batch_variance: Tensor,
    *,
    epsilon: float = 1e-4,
    layout: str = "NCDHW",
    backend: str = "auto",
    config: Mapping[str, int] | str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> ParameterGradients:
    """Each channel's fp32 totals of grads·(x − batch_mean)/sqrt(batch_variance + epsilon), and of grads."""
    inputs = (grads, x, batch_mean, batch_variance)
    results = dispatch.call(OPERATOR, inputs, OPERATOR.out_tuple(out), (layout, epsilon), backend, config)
    return ParameterGradients(*results)


class UpdateGrad(base.BatchNormOperator):
    name = "bn3d_training_update_grad"
    function = staticmethod(bn3d_training_update_grad)
    input_names = ("grads", "x", "batch_mean", "batch_variance")
    output_names = ParameterGradients._fields
    options: Mapping[str, Option] = {"epsilon": base.EPSILON}

    def inputs(self, case: Case) -> list[Spec]:
        return [base.data(case)] * 2 + base.vectors(case, 2)

    def outputs(self, case: Case) -> list[Spec]:
        return base.vectors(case, 2)

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        made = base.draw(case, seed)
        made["batch_mean"], made["batch_variance"] = reference.statistics(case, made["x"], "moments").astype("f4")
        return {name: made[name] for name in self.input_names}

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        epsilon = case.options["epsilon"]

        def sums_and_sizes(grads: Array, x: Array, mean: Array, variance: Array) -> list[Array]:
            distance = abs(x.astype(np.float64) - mean.reshape(-1, 1, 1, 1))
            return [
                *reference.bn3d_training_update_grad(grads, x, mean, variance, epsilon=epsilon),
                *reference.bn3d_training_update_grad(abs(grads), distance, np.zeros(1), variance, epsilon=epsilon),
            ]

        totals = reference.totals(case, sums_and_sizes, *inputs.values())
        for name, value, size in zip(self.output_names, totals[:2], totals[2:], strict=True):
            yield Expected(name, 0, value, size * 2.0**-24, limits.CHANNEL_SUMS)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        axes, epsilon = base.other_axes(case), case.options["epsilon"]

        def formula(grads: Tensor, x: Tensor, mean: Tensor, variance: Tensor) -> list[Tensor]:
            return [(grads * (x - mean)).sum(axes, keepdim=True) * (variance + epsilon).rsqrt(), grads.sum(axes)]

        return base.torch_peers(case, inputs, outputs, formula)


OPERATOR = UpdateGrad()
