"""What norm_multiply_dropout and its backward pass share: options, shapes and test inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bn3dlab.api import dropout
from bn3dlab.api.functions import EPSILON
from bn3dlab.core.case import DTYPES, Array, Arrays, Case
from bn3dlab.operators import Operator, Option, Spec

from . import reference
from .numerics import NormNumerics
from .reference import pieces as pieces


def per_row(case: Case) -> Spec:
    leading = case.shape[:-1]
    return Spec(leading, "fp32", other_shapes=((*leading, 1), (case.elements // case.channels,)))


class NormOperator(Operator):
    ranks = range(1, 9)
    options: Mapping[str, Option] = {
        "eps": Option(1e-5, "Added to each row's variance.", bounds=EPSILON.bounds),
        "dropout_ratio": dropout.RATIO,
    }
    bench_shapes = ((16384, 512), (16384, 1024), (256, 1024))
    bench_options: Mapping[str, Any] = {"dropout_ratio": 0.1}
    numerics_type = NormNumerics

    def defines(self, options: Mapping[str, Any]) -> dict[str, str]:
        return super().defines(options) | dropout.defines(options)

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        # The two row means in d_x shrink as 1/sqrt(C) for independent data. They stay as large as w only if
        # d_out·u·weight has a mean and a correlation with x, so d_out takes the signs of u and weight.
        rng = np.random.default_rng([seed, 1])  # not the mask's numbers
        dtype, columns = DTYPES[case.dtype], case.channels

        def either_sign(shape: tuple[int, ...], low: float, high: float) -> Array:
            draw = rng.random(shape, np.float32) * 2 - 1
            return np.asarray(np.copysign(low + (high - low) * abs(draw), draw))

        weight, bias = either_sign((2, columns), 0.5, 2)
        d_out, x, u = (np.empty((case.elements // columns, columns), dtype) for _ in range(3))
        mean, var = (np.empty((len(x), 1), np.float32) for _ in range(2))
        for rows in reference.row_runs(case):
            z, noise = rng.standard_normal((2, *x[rows].shape), np.float32)
            spread, centre, slope, drift = either_sign((4, len(z), 1), 0.5, 2)
            gate = either_sign(z.shape, 0.5, 1.5)
            x[rows], u[rows] = z * spread + centre, gate
            d_out[rows] = (noise + z * slope + drift) * np.sign(gate * weight)
            mean[rows], var[rows] = reference.statistics(x[rows])
        made = {"d_out": d_out, "x": x, "u": u, "weight": weight.astype(dtype), "bias": bias.astype(dtype)}
        made |= {"mean": mean, "var": var, "mask": dropout.make_mask(case, seed)}
        specs = zip(self.input_names, self.inputs(case), strict=True)
        return {name: made[name].reshape(spec.shape) for name, spec in specs}
