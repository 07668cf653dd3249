"""The index of the largest value along the last axis."""

from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(np.float16)}


def golden(x: Array) -> Arrays:
    return {"y": x.argmax(-1, keepdims=True).astype(np.int32)}


def launch(case: Case, config: Config) -> dict[str, Any]:
    columns = case.shape[-1]
    if case.elements == 0 or columns > 2**30:
        raise ValueError("x must have elements, and at most 2^30 in a row")
    rows = case.elements // columns
    share = -(-rows // 32)
    share += -share % 16  # two cores may not write one line of the scalar unit's cache
    return {"blocks": -(-rows // share), "arguments": ["x", "y", rows, columns, share]}


OPERATOR = bn3dlab.Kernel(
    "argmax", "argmax.asc", "argmax",
    inputs=inputs, golden=golden, launch=launch, shapes=[(512, 256)], dtypes=["fp16"],
)  # fmt: skip
