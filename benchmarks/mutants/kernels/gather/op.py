"""Looks up rows of a table, which has the case's shape. There are half as many indices as rows."""

import math
from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def lookups(case: Case) -> int:
    return (case.shape[0] + 1) // 2


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    rows = case.shape[0]
    return {
        "table": rng.normal(size=case.shape).astype(case.numpy_dtype),
        "indices": rng.integers(-rows, rows, size=lookups(case), dtype=np.int32),
    }


def golden(table: Array, indices: Array) -> Arrays:
    return {"y": table[indices]}


def launch(case: Case, config: Config) -> dict[str, Any]:
    rows = case.shape[0]
    if rows >= 2**31:
        raise ValueError("an int32 cannot index the table")
    return {"blocks": 16, "arguments": ["table", "indices", "y", rows, math.prod(case.shape[1:]), lookups(case)]}


OPERATOR = bn3dlab.Kernel(
    "gather", "gather.asc", "gather",
    inputs=inputs, golden=golden, launch=launch, shapes=[(512, 128)], dtypes=["fp32", "bf16"], chips=["ascend950"],
)  # fmt: skip
