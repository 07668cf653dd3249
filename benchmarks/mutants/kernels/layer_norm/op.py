"""Layer norm along the last axis, with an optional bias."""

from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config

CORES = 32
UB_BYTES = 192 * 1024  # of the smaller chip


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    names = ["gamma", "beta"] if case.options["bias"] else ["gamma"]
    parameters = {name: rng.normal(size=case.shape[-1]).astype(np.float32) for name in names}
    return {"x": rng.normal(size=case.shape).astype(case.numpy_dtype), **parameters}


def golden(x: Array, gamma: Array, epsilon: float, beta: Array | float = 0.0) -> Arrays:
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return {"y": (x - x.mean(-1, keepdims=True)) * rstd * gamma + beta, "rstd": rstd}


def launch(case: Case, config: Config) -> dict[str, Any]:
    if case.elements == 0 or case.options["epsilon"] <= 0:
        raise ValueError("x must have elements, and epsilon be positive")
    columns = case.shape[-1]
    rows = case.elements // columns
    block = 32 // case.item_bytes
    pitch = -(-columns // block) * block
    free = UB_BYTES - 2048 - 4 * pitch * 4
    core_rows = -(-rows // CORES)
    tile_rows = min(core_rows, free // (2 * pitch * case.item_bytes + 4))
    if tile_rows < 1:
        raise ValueError("a row does not fit UB")
    tiling = {
        "rows": rows,
        "coreRows": core_rows,
        "columns": columns,
        "pitch": pitch,
        "tileRows": tile_rows,
        "epsilon": case.options["epsilon"],
    }
    beta = "beta" if case.options["bias"] else None
    return {"blocks": -(-rows // core_rows), "arguments": ["x", "gamma", beta, "y", "rstd", tiling]}


OPERATOR = bn3dlab.Kernel(
    "layer_norm", "layer_norm.asc", "layer_norm",
    inputs=inputs, golden=golden, launch=launch, options={"epsilon": 1e-6, "bias": True}, outputs={"rstd": "fp32"},
    shapes=[(128, 768)], dtypes=["fp32", "bf16"],
)  # fmt: skip
