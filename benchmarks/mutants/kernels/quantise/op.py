"""Quantises to int8 with one scale. The symmetric range leaves out -128."""

from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    return {"x": rng.normal(size=case.shape).astype(np.float32)}


def golden(x: Array, scale: float, symmetric: bool) -> Arrays:
    return {"y": np.clip(np.rint(np.nan_to_num(x * scale)), -127 if symmetric else -128, 127).astype(np.int8)}


def launch(case: Case, config: Config) -> dict[str, Any]:
    if case.options["scale"] <= 0:
        raise ValueError("scale must be positive")
    return {"blocks": 8, "arguments": ["x", "y", case.elements, case.options["scale"], case.options["symmetric"]]}


OPERATOR = bn3dlab.Kernel(
    "quantise", "quantise.asc", "quantise",
    inputs=inputs, golden=golden, launch=launch, options={"scale": 25.0, "symmetric": True},
    shapes=[(64, 512)], dtypes=["fp32"], chips=["ascend950"],
)  # fmt: skip
