"""The fused LayerNorm, gate and dropout: a module and two torch operators. On Ascend, torch does the forward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bn3dlab.api import dropout, functions
from bn3dlab.core.errors import InputError, whole_number
from bn3dlab.nn.library import backend_name, has_kernel, on_cpu_kernels, on_torch_threads, register, save

Four = tuple[Tensor, Tensor, Tensor, Tensor]
# Older compilers may fail on a checkpointed draw that the backward pass turns out not to need.
_CHECKPOINTS_A_LONE_DRAW = torch.__version__ >= "2.13"


def _draw(x: Tensor, u: Tensor, ratio: float) -> Tensor:
    """Draws the mask as torch's dropout does on a CPU: in the memory order of u times a contiguous tensor."""
    like = u if u.is_contiguous() else u.detach() * x.detach().contiguous()
    return torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - ratio).contiguous()


def _replayable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Calls a function under a checkpoint, since torch.compile restores the generator only when it repeats those."""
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
        self.eps = functions.EPSILON.parse("eps", eps)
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
            return _formula(x, u, self.weight, self.bias, kept, self.eps, ratio)
        output: Tensor = FORWARD(x, u, self.weight, self.bias, kept, self.eps, ratio, self.backend)[0]
        return output

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, dropout_ratio={self.dropout_ratio}, backend={self.backend!r}"


def _formula(
    x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, kept: Tensor | None, eps: float, ratio: float
) -> Tensor:
    """Returns the output by torch's own operators."""
    wide = torch.promote_types(x.dtype, torch.float32)
    output = torch.nn.functional.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), bias.to(wide), eps) * u
    if ratio:
        keep = x.new_zeros((), dtype=torch.bool) if kept is None else kept
        output = torch.where(keep, output * dropout.scale(ratio), 0)
    return output.to(x.dtype)


def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8).to(device)


def _pack(kept: Tensor) -> Tensor:
    if kept.is_cpu:
        return torch.from_numpy(np.packbits(kept.numpy(), axis=None, bitorder="little"))
    padded = torch.nn.functional.pad(kept.flatten().to(torch.uint8), (0, -kept.numel() % 8))
    return (padded.view(-1, 8) * _bit_values(kept.device)).sum(1).to(torch.uint8)


def _unpack(mask: Tensor, x: Tensor) -> Tensor:
    return (mask[:, None] & _bit_values(mask.device) != 0).flatten()[: x.numel()].view(x.shape)


@on_torch_threads
def norm_multiply_dropout(
    x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, kept: Tensor | None, eps: float, ratio: float, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, each row's mean and variance, and `kept` packed: the backward pass keeps a bit an element."""
    mask = x.new_empty(0, dtype=torch.uint8) if kept is None else _pack(kept)
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    if on_cpu_kernels(x, backend):
        return *functions.norm_multiply_dropout(x, u, weight, bias, mask, eps=eps, dropout_ratio=ratio), mask
    var, mean = torch.var_mean(x.float(), -1, correction=0)
    return _formula(x, u, weight, bias, kept, eps, ratio).contiguous(), mean.contiguous(), var.contiguous(), mask


@on_torch_threads
def norm_multiply_dropout_backward(
    d_out: Tensor,
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    mask: Tensor,
    eps: float,
    ratio: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, u, weight and bias; the last two in fp32."""
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    d_u, d_x, d_weight, d_bias = functions.norm_multiply_dropout_backward(
        d_out, x, u, weight, bias, mean, var, mask, eps=eps, dropout_ratio=ratio, backend=backend
    )
    return d_x, d_u, d_weight, d_bias


def _fake_forward(x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, kept: Tensor | None, *_: Any) -> Four:
    mean, var = (x.new_empty(x.shape[:-1], dtype=torch.float32) for _ in range(2))
    return x.new_empty(x.shape), mean, var, x.new_empty(0 if kept is None else (x.numel() + 7) // 8, dtype=torch.uint8)


def _fake_backward(d_out: Tensor, x: Tensor, *_: Any) -> Four:
    d_weight, d_bias = (x.new_empty(x.shape[-1], dtype=torch.float32) for _ in range(2))
    return x.new_empty(x.shape), x.new_empty(x.shape), d_weight, d_bias


FORWARD = register(norm_multiply_dropout, _fake_forward)
BACKWARD = register(norm_multiply_dropout_backward, _fake_backward)


def _differentiate(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 8
    saved = ctx.saved_tensors
    eps, ratio, backend = ctx.settings
    if torch.is_grad_enabled():  # create_graph: the kernel has no derivative of its own
        x, u, weight, bias, *_rest, mask = saved
        kept = _unpack(mask, x) if mask.numel() else None
        gradients = torch.func.vjp(partial(_formula, kept=kept, eps=eps, ratio=ratio), x, u, weight, bias)[1](d_out)
    else:
        gradients = BACKWARD(d_out, *saved, eps, ratio, backend)
    return *gradients, None, None, None, None


torch.library.register_autograd(FORWARD, _differentiate, setup_context=partial(save, 4))
