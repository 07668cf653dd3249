"""BN3DTrainingUpdate: normalises x, and moves the running statistics."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bn3dlab.api import dispatch
from bn3dlab.core.case import Arrays, Case
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import batchnorm_base as base
from bn3dlab.operators import batchnorm_reference as reference
from bn3dlab.operators.base import Expected, Option, Spec
from bn3dlab.precision import limits


class Update(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor
    batch_mean: Tensor
    batch_variance: Tensor


def bn3d_training_update(
    x: Tensor,
    sum: Tensor,
    square_sum: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    factor: float = 0.1,
    epsilon: float = 1e-4,
    layout: str = "NCDHW",
    statistics: str = "sums",
    backend: str = "auto",
    config: Mapping[str, int] | str | None = None,
    out: tuple[Tensor, Tensor, Tensor, Tensor, Tensor] | None = None,
) -> Update:
    """y = (x − batch_mean)/sqrt(batch_variance + epsilon)·scale + offset, from `bn3d_training_reduce`'s results.

    The running `mean` and `variance` come back as factor·new + (1 − factor)·old, the new variance being unbiased.
    The inputs are left alone; to update them in place, give them in `out` too. `statistics` says what `sum` and
    `square_sum` hold, as in `bn3d_training_reduce`.
    """
    inputs, options = (x, sum, square_sum, scale, offset, mean, variance), (layout, factor, epsilon, statistics)
    return Update(*dispatch.call(OPERATOR, inputs, OPERATOR.out_tuple(out), options, backend, config))


class TrainingUpdate(base.BatchNormOperator):
    name = "bn3d_training_update"
    function = staticmethod(bn3d_training_update)
    input_names = ("x", "sum", "square_sum", "scale", "offset", "mean", "variance")
    output_names = ("y", "new_mean", "new_variance", "batch_mean", "batch_variance")  # a dump holds old and new
    options: Mapping[str, Option] = {
        "factor": Option(0.1, "The batch's share in the new running statistics.", bounds=(0, 1)),
        "epsilon": base.EPSILON,
        "statistics": base.STATISTICS,
    }

    def inputs(self, case: Case) -> list[Spec]:
        return [base.data(case), *base.vectors(case, 6)]

    def outputs(self, case: Case) -> list[Spec]:
        return [base.data(case), *base.vectors(case, 4)]

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        made = base.draw(case, seed)
        made["sum"], made["square_sum"] = reference.statistics(case, made["x"], case.options["statistics"]).astype("f4")
        return {name: made[name] for name in self.input_names}

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        x, (first, second, scale, offset, *old) = inputs["x"], np.array([*inputs.values()][1:], np.float64)
        num, factor = case.elements // case.channels, case.options["factor"]
        if case.options["statistics"] == "moments":
            batch, sizes = (first, second), (abs(first), abs(second))
        else:
            batch = reference.batch_statistics(first, second, num)
            sizes = abs(batch[0]), abs(second) / num + batch[0] ** 2
        for start, (_, *piece) in reference.pieces(case, x, x, *batch, scale, offset):
            y, unit = reference.normalise(*piece, epsilon=case.options["epsilon"])
            yield Expected("y", start, y.ravel(), unit.ravel(), limits.UPDATE)
        values = (*reference.running(batch, old, factor, num), *batch)
        units = (*reference.running(sizes, np.abs(old), factor, num), *sizes)
        for name, value, size in zip(self.output_names[1:], values, units, strict=True):
            yield Expected(name, 0, value, size * 2.0**-24, limits.UPDATE)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        num, (factor, epsilon, statistics) = case.elements // case.channels, case.options.values()

        def formula(
            x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, offset: Tensor, *old: Tensor
        ) -> list[Tensor]:
            if statistics == "sums":
                mean, variance = mean / num, (variance / num - (mean / num) ** 2).clamp(min=0)
            y = (x - mean) * (scale * (variance + epsilon).rsqrt()) + offset
            return [y, *reference.running((mean, variance), old, factor, num), mean, variance]

        return base.torch_peers(case, inputs, outputs, formula)


OPERATOR = TrainingUpdate()
