"""The golden of RmsNorm, in ops-test-kit's form."""

from typing import Any

import numpy as np

__golden__ = {"kernel": {"rms_norm": "rms_norm_golden"}}


def rms_norm_golden(x: Any, gamma: Any, epsilon: float = 1e-6, **others: Any) -> list[Any]:
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    rstd = 1 / np.sqrt(np.mean(wide * wide, -1, keepdims=True) + epsilon)
    return [(wide * rstd * gamma).astype(x.dtype), rstd]
