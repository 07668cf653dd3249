import numpy as np

__golden__ = {"kernel": {"row_gain": "row_gain_golden"}}


def row_gain_golden(x, gain, bias, alpha=1.0, **kwargs):
    y = x.astype(np.float32) * gain * alpha
    return (y if bias is None else y + bias).astype(x.dtype)
