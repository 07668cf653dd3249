"""Six small kernels of different kinds, defined as a user would. The knob FAULT selects a wrong twin."""

import numpy as np
from support import ROOT

import bn3dlab

FOLDER = ROOT / "tests/operators/kernels"
SHAPE = (37, 200)
CORES = {"cores": [8, 1, 24]}


def normal(case, rng):
    return {"x": rng.normal(size=case.shape).astype(case.numpy_dtype)}


def plain(*names):
    return lambda case, config: {"blocks": config["cores"], "arguments": [*names, *case.shape, *case.options.values()]}


def softmax(x, temperature):
    weights = np.exp((x - x.max(-1, keepdims=True)) / temperature)
    return {"y": weights / weights.sum(-1, keepdims=True)}


def column_launches(case, config):
    (rows, columns), parts = case.shape, config["cores"]
    if parts == 1:
        raise ValueError("one part needs no merge")
    tiling = {"rows": rows, "columns": columns, "parts": parts}
    return [
        {
            "entry": "partial_sums",
            "blocks": parts,
            "arguments": ["x", "workspace", tiling],
            "workspace": parts * columns * 4,
        },
        {"entry": "merge", "blocks": 1, "arguments": ["workspace", "y", tiling]},
    ]


def decay_launch(case, config):
    tiling = {"rows": case.shape[0], "columns": case.shape[1], "keep": case.options["keep"]}
    return {"blocks": config["cores"], "arguments": ["state", "x", "change", tiling], "tiling_key": 7}


DEFINITIONS = {
    "row_scale": {
        "inputs": lambda case, rng: normal(case, rng) | {"k": rng.lognormal(0, 3, case.shape[0]).astype("f4")},
        "golden": lambda x, k: {"y": x * k[:, None]},
        "launch": plain("x", "k", "y"),
    },
    "row_sum": {
        "golden": lambda x: {"y": x.sum(1)},
        "launch": lambda case, config: {"blocks": config["cores"], "arguments": ["x", "y", {"shape": case.shape}]},
    },
    "column_sum": {"entry": None, "golden": lambda x: {"y": x.sum(0)}, "launch": column_launches},
    "softmax": {
        "golden": softmax,
        "launch": plain("x", "y"),
        "options": {"temperature": 0.7},
        "knobs": CORES | {"RECIPROCAL": [False, True]},
    },
    "quantise": {
        "inputs": lambda case, rng: normal(case, rng) | {"offset": rng.integers(-9, 9, case.shape[1], np.int32)},
        "golden": lambda x, offset, step: {"q": np.rint(x / step).astype(np.int32) + offset},
        "launch": plain("x", "offset", "q"),
        "options": {"step": 0.003},
    },
    "decay": {
        "inputs": lambda case, rng: {"state": rng.normal(size=case.shape).astype("f4")} | normal(case, rng),
        "golden": lambda state, x, keep: {"state": keep * state + (1 - keep) * x, "change": (1 - keep) * (x - state)},
        "launch": decay_launch,
        "options": {"keep": 0.75},
    },
}


def kernel(name, fault=None, **changes):
    given = {"source": FOLDER / f"{name}.asc", "entry": name, "inputs": normal, "knobs": CORES}
    given |= DEFINITIONS[name] | changes
    if fault:
        given["knobs"] = given["knobs"] | {"FAULT": [fault]}
    return bn3dlab.Kernel(name, **given)
