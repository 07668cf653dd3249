"""The sum or the mean along the last axis. An empty row has the sum 0."""

import math
from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(np.float32)}


def golden(x: Array, reduction: str) -> Arrays:
    return {"y": x.sum(-1, keepdims=True) / (x.shape[-1] if reduction == "mean" else 1)}


def launch(case: Case, config: Config) -> dict[str, Any]:
    rows, columns = math.prod(case.shape[:-1]), case.shape[-1]
    is_mean = case.options["reduction"] == "mean"
    if is_mean and columns == 0:
        raise ValueError("an empty row has no mean")
    return {
        "blocks": max(1, min(rows, 24)),
        "tiling_key": 1 if 0 < columns <= 64 else 2,
        "arguments": ["x", "y", rows, columns, 1 / columns if is_mean else 1.0],
    }


OPERATOR = bn3dlab.Kernel(
    "row_sum", "row_sum.asc", "row_sum",
    inputs=inputs, golden=golden, launch=launch, options={"reduction": ["sum", "mean"]},
    shapes=[(96, 1024)], dtypes=["fp32"],
)  # fmt: skip
