"""The sum over all axes but the last, as for the gradient of a bias."""

import math
from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config

CORES = 16


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(np.float32)}


def golden(x: Array) -> Arrays:
    return {"y": x.sum(tuple(range(x.ndim - 1)))}


def launch(case: Case, config: Config) -> dict[str, Any]:
    rows, columns = math.prod(case.shape[:-1]), case.shape[-1]
    if not 0 < columns <= 2**24:
        raise ValueError("the last axis must be from 1 to 2^24")
    return {
        "blocks": CORES,
        "workspace": CORES * columns * 4,
        "arguments": ["x", "y", "workspace", rows, columns, case.options["atomic"]],
    }


OPERATOR = bn3dlab.Kernel(
    "column_sum", "column_sum.asc", "column_sum",
    inputs=inputs, golden=golden, launch=launch, options={"atomic": False}, zeroed=["y"],
    shapes=[(512, 256)], dtypes=["fp32"], chips=["ascend910b"],
)  # fmt: skip
