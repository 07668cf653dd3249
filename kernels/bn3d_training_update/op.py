"""BN3DTrainingUpdate: normalises x, and moves the running statistics."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from bn3dlab.api.functions import EPSILON
from bn3dlab.core.case import Array, Arrays, Case
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import Expected, Option, Spec

from ..bn3d_training_reduce_grad import family, reference

LIMIT = 8  # in units: 4 roundings; the coefficients come from float64


def _recounted(case: Case, x: Array, first: Array, second: Array) -> Array:
    """The cpu kernel's mean and variance: those of x itself, in each channel whose sums are x's but have lost them."""
    num = case.elements // case.channels
    by_sums = np.array(reference.batch_statistics(first, second, num))
    lost = (257 * first * first > 256 * second * num) | (second == np.inf)
    if not lost.any():
        return by_sums
    own = reference.statistics(case, x, "sums")
    given, sizes = np.array([first, second]), np.array([np.sqrt(own[1] * num), own[1]])
    with np.errstate(over="ignore"):
        agree = (given == own.astype(np.float32)) | (abs(given - own) <= 2.0**-17 * sizes)
    return np.where(lost & agree.all(0), reference.statistics(case, x, "moments"), by_sums)


class TrainingUpdate(family.BatchNormOperator):
    name = "bn3d_training_update"
    input_names = ("x", "sum", "square_sum", "scale", "offset", "mean", "variance")
    output_names = ("y", "new_mean", "new_variance", "batch_mean", "batch_variance")  # a dump holds old and new
    options: Mapping[str, Option] = {
        "factor": Option(0.1, "The batch's share in the new running statistics.", bounds=(0, 1)),
        "epsilon": EPSILON,
        "statistics": family.STATISTICS,
    }

    def inputs(self, case: Case) -> list[Spec]:
        return [family.data(case), *family.vectors(case, 6)]

    def outputs(self, case: Case) -> list[Spec]:
        return [family.data(case), *family.vectors(case, 4)]

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        made = family.draw(case, seed)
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
            if backend == "cpu":  # a dump's kernel has only the vendor's formula
                batch = tuple(_recounted(case, x, first, second))
                sizes = abs(batch[0]), np.where(np.isfinite(second), sizes[1], batch[1])
        for start, (_, *piece) in reference.pieces(case, x, x, *batch, scale, offset):
            y, unit = reference.normalise(*piece, epsilon=case.options["epsilon"])
            yield Expected("y", start, y.ravel(), unit.ravel(), LIMIT)
        values = (*reference.running(batch, old, factor, num), *batch)
        units = (*reference.running(sizes, np.abs(old), factor, num), *sizes)
        for name, value, size in zip(self.output_names[1:], values, units, strict=True):
            yield Expected(name, 0, value, size * 2.0**-24, LIMIT)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        num, (factor, epsilon, statistics) = case.elements // case.channels, case.options.values()

        def formula(
            x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, offset: Tensor, *old: Tensor
        ) -> list[Tensor]:
            if statistics == "sums":
                mean, variance = mean / num, (variance / num - (mean / num) ** 2).clamp(min=0)
            y = (x - mean) * (scale * (variance + epsilon).rsqrt()) + offset
            return [y, *reference.running((mean, variance), old, factor, num), mean, variance]

        return family.torch_peers(case, inputs, outputs, formula)


OPERATOR = TrainingUpdate()
