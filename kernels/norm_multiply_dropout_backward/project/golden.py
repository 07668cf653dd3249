"""The golden and the inputs of norm_multiply_dropout_backward, in float64."""

from typing import Any

import numpy as np

__golden__ = {"kernel": {"norm_multiply_dropout_backward": "golden"}}
__input__ = {"kernel": {"norm_multiply_dropout_backward": "inputs"}}


def inputs(d_out: Any, x: Any, u: Any, weight: Any, bias: Any, mean: Any, var: Any, mask: Any = None, **_: Any) -> Any:
    """The two row means in d_x are as large as its other term only if d_out·u·weight has a mean and follows x."""
    wide = x.astype(np.float64)
    signs = np.sign(u.astype(np.float64) * weight.astype(np.float64))
    d_out = ((d_out.astype(np.float64) + wide / 2 + 0.5) * signs).astype(d_out.dtype)
    mean, var = (each.reshape(mean.shape).astype(np.float32) for each in (wide.mean(-1), wide.var(-1)))
    return [d_out, x, u, weight, bias, mean, var, mask]


def golden(*tensors: Any, eps: float = 1e-5, dropout_ratio: float = 0.0, **_: Any) -> list[Any]:
    dtype, columns = tensors[0].dtype, tensors[0].shape[-1]
    d_out, x, u, weight, bias = (each.astype(np.float64).reshape(-1, columns) for each in tensors[:5])
    mean, var = (each.astype(np.float64).reshape(-1, 1) for each in tensors[5:7])
    if dropout_ratio == 1:
        d_out = np.zeros_like(d_out)
    elif dropout_ratio > 0:
        kept = np.unpackbits(tensors[7], count=x.size, bitorder="little").reshape(x.shape)
        d_out = np.where(kept, d_out / (1 - dropout_ratio), 0)
    q = 1 / np.sqrt(var + eps)
    h, e = (x - mean) * q, d_out * u
    w = e * weight
    d_x = (w - w.mean(1, keepdims=True) - h * (w * h).mean(1, keepdims=True)) * q
    by_row = (each.reshape(tensors[0].shape).astype(dtype) for each in (d_out * (h * weight + bias), d_x))
    return [*by_row, *(each.sum(0).astype(tensors[5].dtype) for each in (e * h, e))]
