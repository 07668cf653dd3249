"""Running sums along the first axis."""

import math
from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(np.float32)}


def golden(x: Array, exclusive: bool, reverse: bool) -> Arrays:
    order = slice(None, None, -1 if reverse else 1)
    sums = x[order].cumsum(0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return {"y": sums[order]}


def launch(case: Case, config: Config) -> dict[str, Any]:
    rows, columns = case.shape[0], math.prod(case.shape[1:])
    if columns >= 2**30:
        raise ValueError("a copy's stride has 32 bits")
    return {
        "blocks": max(1, min(-(-columns // 256), 48)),
        "arguments": ["x", "y", rows, columns, case.options["exclusive"], case.options["reverse"]],
    }


OPERATOR = bn3dlab.Kernel(
    "cumsum", "cumsum.asc", "cumsum",
    inputs=inputs, golden=golden, launch=launch, options={"exclusive": False, "reverse": False},
    shapes=[(48, 1024)], dtypes=["fp32"], chips=["ascend910b"],
)  # fmt: skip
