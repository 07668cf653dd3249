"""norm_multiply_dropout and its backward pass as torch operators. On Ascend, torch's operators do the forward pass."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bn3dlab.api import dropout, functions
from bn3dlab.nn.library import on_cpu_kernels, on_torch_threads, register

Four = tuple[Tensor, Tensor, Tensor, Tensor]


def formula(
    x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, kept: Tensor | None, eps: float, ratio: float
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    output = torch.nn.functional.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), bias.to(wide), eps) * u
    if ratio:
        output = torch.where(
            x.new_zeros((), dtype=torch.bool) if kept is None else kept, output * dropout.scale(ratio), 0
        )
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
    return formula(x, u, weight, bias, kept, eps, ratio).contiguous(), mean.contiguous(), var.contiguous(), mask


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
    d_u, d_x, d_weight, d_bias = functions.norm_multiply_dropout_backward(
        d_out,
        x,
        u,
        weight.to(x.dtype),
        bias.to(x.dtype),
        mean,
        var,
        mask,
        eps=eps,
        dropout_ratio=ratio,
        backend=backend,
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


def _save(ctx: Any, inputs: tuple[Any, ...], output: Four) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 8
    saved, (eps, ratio, backend) = ctx.saved_tensors, ctx.settings
    if torch.is_grad_enabled():  # create_graph: the kernel has no derivative of its own
        x, u, weight, bias, *_rest, mask = saved
        kept = _unpack(mask, x) if mask.numel() else None
        gradients = torch.func.vjp(partial(formula, kept=kept, eps=eps, ratio=ratio), x, u, weight, bias)[1](d_out)
    else:
        gradients = BACKWARD(d_out, *saved, eps, ratio, backend)
    return *gradients, None, None, None, None


torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save)
