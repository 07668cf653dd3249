"""BN3DTrainingReduce: the first step of BatchNorm3d's forward pass."""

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


class Sums(NamedTuple):
    sum: Tensor
    square_sum: Tensor


def bn3d_training_reduce(
    x: Tensor,
    *,
    layout: str = "NCDHW",
    statistics: str = "sums",
    backend: str = "auto",
    config: Mapping[str, int] | str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> Sums:
    """Each channel's totals of x and x², in fp32, for a 5-D `x` in fp32, fp16 or bf16.

    A variance taken from those two is lost beside a large mean. With `statistics="moments"` the results are the mean
    and the biased variance instead; pass the same option to `bn3d_training_update`.
    """
    return Sums(*dispatch.call(OPERATOR, (x,), OPERATOR.out_tuple(out), (layout, statistics), backend, config))


class Reduce(base.BatchNormOperator):
    name = "bn3d_training_reduce"
    function = staticmethod(bn3d_training_reduce)
    input_names = ("x",)
    output_names = Sums._fields
    options: Mapping[str, Option] = {"statistics": base.STATISTICS}

    def inputs(self, case: Case) -> list[Spec]:
        return [base.data(case)]

    def outputs(self, case: Case) -> list[Spec]:
        return base.vectors(case, 2)

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        return {"x": base.draw(case, seed)["x"]}

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        x = inputs["x"]
        first, second = reference.statistics(case, x, case.options["statistics"])
        if case.options["statistics"] == "moments":
            size = abs(first) + np.sqrt(second)
        else:
            size, _ = reference.totals(case, lambda _, piece: reference.bn3d_training_reduce(abs(piece)), x, x)
        yield Expected("sum", 0, first, size * 2.0**-24, limits.CHANNEL_SUMS)
        yield Expected("square_sum", 0, second, second * 2.0**-24, limits.CHANNEL_SUMS)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        axes = base.other_axes(case)
        if case.options["statistics"] == "moments":
            return base.torch_peers(case, inputs, outputs, lambda x: [x.mean(axes), x.var(axes, correction=0)])
        return base.torch_peers(case, inputs, outputs, lambda x: [x.sum(axes), (x * x).sum(axes)])


OPERATOR = Reduce()
