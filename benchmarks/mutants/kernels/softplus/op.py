"""Softplus. Its error near 0 is absolute, since the chip has no log1p."""

from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(np.float32)}


def golden(x: Array, beta: float) -> Arrays:
    return {"y": np.maximum(x, 0) + np.log1p(np.exp(-beta * np.abs(x))) / beta}


def launch(case: Case, config: Config) -> dict[str, Any]:
    if not 0.25 <= case.options["beta"] <= 1000:
        raise ValueError("beta must be from 0.25 to 1000")
    share = max(1, -(-case.elements // 40))
    share += -share % 128
    blocks = max(1, -(-case.elements // share))
    return {"blocks": blocks, "arguments": ["x", "y", case.elements, share, case.options["beta"]]}


OPERATOR = bn3dlab.Kernel(
    "softplus", "softplus.asc", "softplus",
    inputs=inputs, golden=golden, launch=launch, options={"beta": 1.0}, rtol=1e-6, atol=1e-6, auto_sync=False,
    shapes=[(128, 1024)], dtypes=["fp32"], chips=["ascend910b"],
)  # fmt: skip
