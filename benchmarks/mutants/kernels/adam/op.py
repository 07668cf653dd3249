"""One step of AdamW, which updates the weights and both moments in place."""

import math
from typing import Any

import numpy as np

import bn3dlab
from bn3dlab.core.case import Array, Arrays, Case, Config

RATE, EPSILON = 0.01, 1e-8


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    signed = {name: rng.normal(size=case.shape).astype(np.float32) for name in ("weight", "grad", "m")}
    return {**signed, "v": rng.uniform(0.1, 2, size=case.shape).astype(np.float32)}


def golden(weight: Array, grad: Array, m: Array, v: Array, step: int, decay: float, maximize: bool) -> Arrays:
    m = 0.9 * m + 0.1 * (-grad if maximize else grad)
    v = 0.999 * v + 0.001 * grad**2
    change = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + EPSILON)
    return {"weight": weight * (1 - RATE * decay) - RATE * change, "m": m, "v": v}


def launch(case: Case, config: Config) -> dict[str, Any]:
    step = case.options["step"]
    if step < 1:
        raise ValueError("the first step is 1")
    root = math.sqrt(1 - 0.999**step)
    fields = {
        "total": case.elements,
        "rate": RATE * root / (1 - 0.9**step),
        "epsilon": EPSILON * root,
        "kept": 1 - RATE * case.options["decay"],
        "sign": -1.0 if case.options["maximize"] else 1.0,
    }
    return {"blocks": 20, "arguments": ["weight", "grad", "m", "v", fields]}


OPERATOR = bn3dlab.Kernel(
    "adam", "adam.asc", "adam",
    inputs=inputs, golden=golden, launch=launch, options={"step": 10, "decay": 0.0, "maximize": False},
    shapes=[(65536,)], dtypes=["fp32"], chips=["ascend950"],
)  # fmt: skip
