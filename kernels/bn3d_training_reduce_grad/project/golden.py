"""The golden and the inputs of bn3d_training_reduce_grad, in float64."""

from typing import Any

import numpy as np

__golden__ = {"kernel": {"bn3d_training_reduce_grad": "golden"}}
__input__ = {"kernel": {"bn3d_training_reduce_grad": "inputs"}}


def _other_axes(keywords: dict[str, Any]) -> tuple[int, ...]:
    channels_last = (keywords.get("input_formats") or ["NCDHW"])[0] == "NDHWC"
    return (0, 1, 2, 3) if channels_last else (0, 2, 3, 4)


def inputs(grads: Any, x: Any, *parameters: Any, epsilon: float = 1e-4, **keywords: Any) -> list[Any]:
    """The correction terms are divided by num. They stay as large as grads only if they come from the data."""
    axes, wide = _other_axes(keywords), x.astype(np.float64)
    grads = (grads.astype(np.float64) / 2 + wide / 4 + 0.25).astype(grads.dtype)
    mean, variance = wide.mean(axes, keepdims=True), wide.var(axes, keepdims=True)
    diff_scale = (grads.astype(np.float64) * (wide - mean) / np.sqrt(variance + epsilon)).sum(axes)
    made = [diff_scale, grads.astype(np.float64).sum(axes), parameters[2], mean, variance]
    return [
        grads,
        x,
        *(each.reshape(given.shape).astype(np.float32) for each, given in zip(made, parameters, strict=True)),
    ]


def golden(grads: Any, x: Any, *parameters: Any, epsilon: float = 1e-4, **keywords: Any) -> list[Any]:
    axes = _other_axes(keywords)
    along_channels = [1 if axis in axes else -1 for axis in range(5)]
    diff_scale, diff_offset, scale, mean, variance = (p.astype(np.float64).reshape(along_channels) for p in parameters)
    num, s = x.size // scale.size, np.sqrt(variance + epsilon)
    y = grads.astype(np.float64) - (x.astype(np.float64) - mean) * diff_scale / (num * s) - diff_offset / num
    return [(y * scale / s).astype(x.dtype)]
