"""BN3DTrainingReduce: the first step of BatchNorm3d's forward pass."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from bn3dlab.core.case import Arrays, Case
from bn3dlab.operators import Expected, Option, Spec

from ..bn3d_training_reduce_grad import family, reference


class Reduce(family.BatchNormOperator):
    name = "bn3d_training_reduce"
    input_names = ("x",)
    output_names = ("sum", "square_sum")
    options: Mapping[str, Option] = {"statistics": family.STATISTICS}

    def inputs(self, case: Case) -> list[Spec]:
        return [family.data(case)]

    def outputs(self, case: Case) -> list[Spec]:
        return family.vectors(case, 2)

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        return {"x": family.draw(case, seed)["x"]}

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        x = inputs["x"]
        first, second = reference.statistics(case, x, case.options["statistics"])
        if case.options["statistics"] == "moments":
            size = abs(first) + np.sqrt(second)
        else:
            size, _ = reference.totals(case, lambda _, piece: reference.bn3d_training_reduce(abs(piece)), x, x)
        yield Expected("sum", 0, first, size * 2.0**-24, family.CHANNEL_SUMS)
        yield Expected("square_sum", 0, second, second * 2.0**-24, family.CHANNEL_SUMS)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        axes = family.other_axes(case)
        if case.options["statistics"] == "moments":
            return family.torch_peers(case, inputs, outputs, lambda x: [x.mean(axes), x.var(axes, correction=0)])
        return family.torch_peers(case, inputs, outputs, lambda x: [x.sum(axes), (x * x).sum(axes)])


OPERATOR = Reduce()
