"""BN3DTrainingUpdateGrad: the gradients of BatchNorm3d's scale and offset."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from bn3dlab.api.functions import EPSILON
from bn3dlab.core.case import Array, Arrays, Case
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import Expected, Option, Spec

from ..bn3d_training_reduce_grad import family, reference


class UpdateGrad(family.BatchNormOperator):
    name = "bn3d_training_update_grad"
    input_names = ("grads", "x", "batch_mean", "batch_variance")
    output_names = ("diff_scale", "diff_offset")
    options: Mapping[str, Option] = {"epsilon": EPSILON}

    def inputs(self, case: Case) -> list[Spec]:
        return [family.data(case)] * 2 + family.vectors(case, 2)

    def outputs(self, case: Case) -> list[Spec]:
        return family.vectors(case, 2)

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        made = family.draw(case, seed)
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
            yield Expected(name, 0, value, size * 2.0**-24, family.CHANNEL_SUMS)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        axes, epsilon = family.other_axes(case), case.options["epsilon"]

        def formula(grads: Tensor, x: Tensor, mean: Tensor, variance: Tensor) -> list[Tensor]:
            return [(grads * (x - mean)).sum(axes, keepdim=True) * (variance + epsilon).rsqrt(), grads.sum(axes)]

        return family.torch_peers(case, inputs, outputs, formula)


OPERATOR = UpdateGrad()
