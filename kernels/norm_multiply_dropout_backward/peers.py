"""dropout(u · LayerNorm(x)) and its gradients as torch does them, for the benchmark. Importing this loads torch."""

from collections.abc import Callable, Sequence

import torch

from bn3dlab.api import dropout
from bn3dlab.core.case import Arrays, Case
from bn3dlab.core.tensors import Tensor, to_torch

Peers = dict[str, Callable[[], object]]


def _operands(case: Case, inputs: Arrays) -> list[Tensor]:
    """The mask is unpacked to bool beforehand, which is torch's best case."""
    kept = dropout.kept(inputs["mask"], case.options["dropout_ratio"], 0, case.elements).reshape(case.shape)
    return [to_torch(kept if name == "mask" else array) for name, array in inputs.items()]


def _eager(case: Case, kept: Tensor, dtype: torch.dtype) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    # On the CPU, torch's own dropout multiplies by a scaled mask in the data's dtype.
    ratio = case.options["dropout_ratio"]
    noise = (kept * dropout.scale(ratio)).to(dtype)

    def run(x: Tensor, u: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normalised, mean, q = torch.native_layer_norm(x, [case.channels], weight, bias, case.options["eps"])
        return u * normalised * noise if ratio else u * normalised, mean, q

    return run


def _compiled(closed_form: Callable[..., tuple[Tensor, ...]], operands: list[Tensor], outputs: Arrays) -> Peers:
    def into(targets: list[Tensor], *arguments: Tensor) -> None:
        results = closed_form(*(a if a.dtype == torch.bool else a.float() for a in arguments))
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)

    compiled, reused = torch.compile(into, fullgraph=True, dynamic=False), [*map(to_torch, outputs.values())]
    return {"torch.compile": lambda: compiled(reused, *operands)}


def forward(case: Case, inputs: Arrays, outputs: Arrays) -> Peers:
    eps, ratio = case.options["eps"], case.options["dropout_ratio"]
    scale = dropout.scale(ratio)

    def closed_form(x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        output = u * ((x - mean) * torch.rsqrt(var + eps) * weight + bias)
        return torch.where(kept, output * scale, 0) if ratio else output, mean[..., 0], var[..., 0]

    def eager() -> dict[str, Tensor]:
        output, mean, q = run(*operands[:4])
        return {"output": output, "mean": mean[..., 0], "var": q[..., 0].float() ** -2 - eps}

    operands = _operands(case, inputs)
    run = _eager(case, operands[-1], operands[0].dtype)
    return {**_compiled(closed_form, operands, outputs), "torch eager": eager}


def _closed_backward(case: Case) -> Callable[..., tuple[Tensor, ...]]:
    eps, ratio, columns = case.options["eps"], case.options["dropout_ratio"], case.channels
    scale = dropout.scale(ratio)

    def closed_form(*arguments: Tensor) -> tuple[Tensor, ...]:
        d_out, x, u, weight, bias, mean, var, kept = arguments
        g, q = torch.where(kept, d_out * scale, 0) if ratio else d_out, torch.rsqrt(var[..., None] + eps)
        h, e = (x - mean[..., None]) * q, g * u
        w = e * weight
        d_x = (w - w.mean(-1, keepdim=True) - h * (w * h).mean(-1, keepdim=True)) * q
        return g * (h * weight + bias), d_x, (e * h).reshape(-1, columns).sum(0), e.reshape(-1, columns).sum(0)

    return closed_form


def _autograd(case: Case, operands: list[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Only the backward pass is timed: the graph is built once and kept."""
    x, u, weight, bias = (operand.detach().requires_grad_() for operand in operands[1:5])
    output = _eager(case, operands[-1], x.dtype)(x, u, weight, bias)[0]
    return lambda: torch.autograd.grad(output, [u, x, weight, bias], operands[0], retain_graph=True)


def backward(case: Case, inputs: Arrays, outputs: Arrays) -> Peers:
    def autograd() -> dict[str, Tensor]:
        # torch sums d_weight and d_bias in the data's dtype: 15% off at 16384 rows of bf16, too far to compare.
        return dict(zip(outputs, gradients()[: 4 if case.dtype == "fp32" else 2], strict=False))

    operands = _operands(case, inputs)
    gradients = _autograd(case, operands)
    return {**_compiled(_closed_backward(case), operands, outputs), "torch autograd": autograd}


def backward_on_card(case: Case, inputs: Sequence[Tensor]) -> Peers:
    """The vendor's fused operator is no part of torch_npu, so these are unfused."""
    (kept,) = _operands(case, {"mask": inputs[-1].cpu().numpy()})
    operands, closed_form = [*inputs[:-1], kept.to(inputs[0].device)], _closed_backward(case)

    def eager() -> list[Tensor]:
        d_u, d_x, *sums = closed_form(*(operand.float() for operand in operands[:-1]), operands[-1])
        return [d_u.to(inputs[0].dtype), d_x.to(inputs[0].dtype), *sums]

    return {"torch_npu eager": eager, "torch_npu autograd": _autograd(case, operands)}
