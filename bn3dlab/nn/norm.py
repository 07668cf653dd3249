"""The fused LayerNorm, gate and dropout as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn3dlab.api import dropout
from bn3dlab.api.functions import EPSILON
from bn3dlab.core.errors import InputError, whole_number
from bn3dlab.nn import norm_ops
from bn3dlab.nn.library import backend_name, has_kernel


class NormMultiplyDropout(torch.nn.Module):
    """forward(x, u) is dropout(u · LayerNorm(x)) over the last axis, with the state dict of torch.nn.LayerNorm.

    The mask comes from torch's generator, and eval mode drops nothing. `backend` is as for BatchNorm3d.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        dropout_ratio: float = 0.0,
        device: Any = None,
        dtype: Any = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        axes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if len(axes) != 1:
            raise InputError(f"normalized_shape must be the length of the last axis alone, not {normalized_shape!r}.")
        self.normalized_shape = (whole_number("normalized_shape", axes[0], 1),)
        self.eps = EPSILON.parse("eps", eps)
        self.dropout_ratio = dropout.RATIO.parse("dropout_ratio", dropout_ratio)
        self.backend = backend_name(backend)
        self.weight = torch.nn.Parameter(torch.empty(self.normalized_shape, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty(self.normalized_shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        if x.shape != u.shape or x.shape[-1:] != self.normalized_shape:
            raise InputError(
                f"x is {tuple(x.shape)} and u is {tuple(u.shape)}; expected one shape "
                f"that ends in {self.normalized_shape[0]}."
            )
        dtype = torch.promote_types(x.dtype, u.dtype)  # under autocast, often only one of them is narrow
        if not dtype.is_floating_point:
            raise InputError(f"x is {x.dtype} and u is {u.dtype}; expected floating point.")
        x, u, ratio, kept = x.to(dtype), u.to(dtype), self.dropout_ratio if self.training else 0.0, None
        if 0 < ratio < 1:  # the draw of torch's own dropout on a CPU
            kept = torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - ratio)
        if not (x.numel() and has_kernel(x, self.backend)):
            return norm_ops.formula(x, u, self.weight, self.bias, kept, self.eps, ratio)
        output: Tensor = norm_ops.FORWARD(x, u, self.weight, self.bias, kept, self.eps, ratio, self.backend)[0]
        return output

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, dropout_ratio={self.dropout_ratio}, backend={self.backend!r}"
