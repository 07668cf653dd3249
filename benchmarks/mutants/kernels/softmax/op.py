"""Softmax along the last axis."""

from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(case.numpy_dtype)}


def golden(x: Array) -> Arrays:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return {"y": terms / terms.sum(-1, keepdims=True)}


def launch(case: Case, config: Config) -> dict[str, Any]:
    if case.elements == 0:
        raise ValueError("x is empty")
    rows = case.elements // case.shape[-1]
    return {"blocks": min(rows, 40), "arguments": ["x", "y", rows, case.shape[-1]]}


OPERATOR = bn3dlab.Kernel(
    "softmax", "softmax.asc", "softmax",
    inputs=inputs, golden=golden, launch=launch, shapes=[(128, 512)], dtypes=["fp32", "fp16"],
)  # fmt: skip
