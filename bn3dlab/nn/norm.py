"""The fused LayerNorm, gate and dropout as a module."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bn3dlab.api import dropout
from bn3dlab.api.functions import EPSILON
from bn3dlab.core.errors import InputError, whole_number
from bn3dlab.nn import norm_ops
from bn3dlab.nn.library import backend_name, has_kernel

# Older compilers may fail on a checkpointed draw that the backward pass turns out not to need.
_CHECKPOINTS_A_LONE_DRAW = torch.__version__ >= "2.13"


def _draw(x: Tensor, u: Tensor, ratio: float) -> Tensor:
    """As torch's dropout draws on a CPU: in the memory order of its input, the product of u and a contiguous tensor."""
    like = u if u.is_contiguous() else u.detach() * x.detach().contiguous()
    return torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - ratio).contiguous()


def _replayable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """To save memory, torch.compile may repeat any step. It restores the generator only for checkpointed ones."""
    if torch.compiler.is_dynamo_compiling():
        return cast(Tensor, checkpoint(function, *arguments, use_reentrant=False))
    return function(*arguments)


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
        if not (x.is_floating_point() or u.is_floating_point()):
            raise InputError(f"x is {x.dtype} and u is {u.dtype}; expected floating point.")
        ratio = self.dropout_ratio if self.training else 0.0
        if not 0 < ratio < 1:
            return self._masked(x, u, None, ratio)
        if _CHECKPOINTS_A_LONE_DRAW:
            return self._masked(x, u, _replayable(_draw, x, u, ratio), ratio)
        return _replayable(lambda x, u: self._masked(x, u, _draw(x, u, ratio), ratio), x, u)

    def _masked(self, x: Tensor, u: Tensor, kept: Tensor | None, ratio: float) -> Tensor:
        dtype = torch.promote_types(x.dtype, u.dtype)  # under autocast, often only one of them is narrow
        x, u = x.to(dtype), u.to(dtype)
        if not (x.numel() and has_kernel(x, self.backend)):
            return norm_ops.formula(x, u, self.weight, self.bias, kept, self.eps, ratio)
        output: Tensor = norm_ops.FORWARD(x, u, self.weight, self.bias, kept, self.eps, ratio, self.backend)[0]
        return output

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, dropout_ratio={self.dropout_ratio}, backend={self.backend!r}"
