"""Gives each operator that comes with bn3dlab a typed function. The operator itself is a folder under kernels/."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from bn3dlab.api import dropout
from bn3dlab.calls import dispatch
from bn3dlab.calls.dispatch import out_tuple
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import PLAIN_LAYOUT, Operator, Option

EPSILON = Option(1e-4, "Added to the variance.", bounds=(1e-30, 1e30))
_FIT_FORWARD, _FIT_BACKWARD = partial(dropout.fit_mask, "x"), partial(dropout.fit_mask, "d_out")


def bn3d_training_reduce_grad(
    grads: Tensor,
    x: Tensor,
    diff_scale: Tensor,
    diff_offset: Tensor,
    scale: Tensor,
    batch_mean: Tensor,
    batch_variance: Tensor,
    *,
    epsilon: float = 1e-4,
    layout: str = "NCDHW",
    arithmetic: str = "chain",
    repair: str = "full",
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns y = (grads − diff_scale·(x − batch_mean)/(num·s) − diff_offset/num) · scale/s.

    Here s = sqrt(batch_variance + epsilon) and num = N·D·H·W. `grads` and `x` are 5-D and fp32, fp16 or bf16; the
    five parameters are fp32 vectors of length C. Takes numpy arrays or torch tensors and returns the kind of `grads`.

    `arithmetic` is "chain" (five steps, each rounded to fp32) or "folded" (no division per element: faster, and more
    accurate). `repair` treats special values: "full" gives float64's class where fp32 overflows on the way, "inf" is
    upstream's three rules for infinite inputs (chain only), "off" the plain arithmetic.

    `config` maps knobs to values and never changes the result; None takes the tuned entry for the case,
    else a default rule. `backend` "auto" follows the tensors' device; "sim" runs the AscendC kernel on an emulated
    `chip`, and raises HazardError on a finding. `out` receives the result, and may be `grads` or `x` itself.
    """
    inputs = (grads, x, diff_scale, diff_offset, scale, batch_mean, batch_variance)
    outputs = None if out is None else (out,)
    options = (layout, epsilon, arithmetic, repair)
    return dispatch.call("bn3d_training_reduce_grad", inputs, outputs, options, backend, config, chip)[0]


class Sums(NamedTuple):
    sum: Tensor
    square_sum: Tensor


def bn3d_training_reduce(
    x: Tensor,
    *,
    layout: str = "NCDHW",
    statistics: str = "sums",
    backend: str = "auto",
    config: Mapping[str, Any] | str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> Sums:
    """Returns each channel's totals of x and x², in fp32, for a 5-D `x` in fp32, fp16 or bf16.

    Beside a large mean those two lose the variance, and `bn3d_training_update` then reads x once more. With
    `statistics="moments"` the results are the mean and the biased variance instead; pass the same option there.
    """
    outputs = out_tuple(out, Sums._fields)
    return Sums(*dispatch.call("bn3d_training_reduce", (x,), outputs, (layout, statistics), backend, config))


class Update(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor
    batch_mean: Tensor
    batch_variance: Tensor


def bn3d_training_update(
    x: Tensor,
    sum: Tensor,
    square_sum: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    factor: float = 0.1,
    epsilon: float = 1e-4,
    layout: str = "NCDHW",
    statistics: str = "sums",
    backend: str = "auto",
    config: Mapping[str, Any] | str | None = None,
    out: tuple[Tensor, Tensor, Tensor, Tensor, Tensor] | None = None,
) -> Update:
    """Returns y = (x − batch_mean)/sqrt(batch_variance + epsilon)·scale + offset, from `bn3d_training_reduce`'s sums.

    The running `mean` and `variance` come back as factor·new + (1 − factor)·old, the new variance being unbiased.
    The inputs are left alone; to update them in place, give them in `out` too. `statistics` says what `sum` and
    `square_sum` hold, as in `bn3d_training_reduce`.
    """
    inputs = (x, sum, square_sum, scale, offset, mean, variance)
    outputs = out_tuple(out, Update._fields)
    options = (layout, factor, epsilon, statistics)
    return Update(*dispatch.call("bn3d_training_update", inputs, outputs, options, backend, config))


class ParameterGradients(NamedTuple):
    diff_scale: Tensor
    diff_offset: Tensor


def bn3d_training_update_grad(
    grads: Tensor,
    x: Tensor,
    batch_mean: Tensor,
    batch_variance: Tensor,
    *,
    epsilon: float = 1e-4,
    layout: str = "NCDHW",
    backend: str = "auto",
    config: Mapping[str, Any] | str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> ParameterGradients:
    """Returns each channel's fp32 totals of grads·(x − batch_mean)/sqrt(batch_variance + epsilon), and of grads."""
    inputs = (grads, x, batch_mean, batch_variance)
    outputs = out_tuple(out, ParameterGradients._fields)
    results = dispatch.call("bn3d_training_update_grad", inputs, outputs, (layout, epsilon), backend, config)
    return ParameterGradients(*results)


class NormOutputs(NamedTuple):
    output: Tensor
    mean: Tensor
    var: Tensor


def norm_multiply_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_ratio: float = 0.0,
    backend: str = "auto",
    config: Mapping[str, int] | None = None,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> NormOutputs:
    """Returns dropout(u · (LayerNorm(x)·weight + bias)) over the last axis, and each row's fp32 mean and variance.

    `x`, `u`, `weight` and `bias` are all fp32, fp16 or bf16. `mask` is packed uint8, as from `dropout_mask`, and is
    needed when 0 < dropout_ratio < 1. Takes numpy arrays or torch tensors and returns the kind of `x`.
    `out` receives the three results; its output may be `x` or `u` itself.
    """
    inputs = (x, u, weight, bias, dropout.NO_MASK if mask is None else mask)
    outputs = out_tuple(out, NormOutputs._fields)
    options = (PLAIN_LAYOUT, eps, dropout_ratio)
    results = dispatch.call("norm_multiply_dropout", inputs, outputs, options, backend, config, None, _FIT_FORWARD)
    return NormOutputs(*results)


class NormGradients(NamedTuple):
    d_u: Tensor
    d_x: Tensor
    d_weight: Tensor
    d_bias: Tensor


def norm_multiply_dropout_backward(
    d_out: Tensor,
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    mask: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_ratio: float = 0.0,
    merge: str = "ordered",
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    out: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
) -> NormGradients:
    """Returns the gradients of dropout(u · (LayerNorm(x)·weight + bias)), normalised over the last axis.

    `d_out`, `x`, `u`, `weight` and `bias` are all fp32, fp16 or bf16. `mean` and `var` (biased) are fp32, one for each
    row; d_weight and d_bias are fp32. `mask` is packed uint8, as from `dropout_mask`, and is needed when
    0 < dropout_ratio < 1. Takes numpy arrays or torch tensors and returns the kind of `d_out`.

    `merge` is how the cores' sums of d_weight and d_bias are joined: "ordered", so that a configuration always gives
    the same bits, or "atomic", which on cpu is ordered too. `config` maps knobs to values; None takes the tuned entry
    for the case, else a default rule. `out` receives the four results, needs no zeroing, and may hold inputs.
    `backend` "auto" follows the tensors' device; "sim" runs the AscendC kernel on an emulated `chip`, and raises
    HazardError on a finding. That kernel takes C in multiples of 8 up to 4096.
    """
    inputs = (d_out, x, u, weight, bias, mean, var, dropout.NO_MASK if mask is None else mask)
    outputs = out_tuple(out, NormGradients._fields)
    options = (PLAIN_LAYOUT, eps, dropout_ratio, merge)
    name = "norm_multiply_dropout_backward"
    results = dispatch.call(name, inputs, outputs, options, backend, config, chip, _FIT_BACKWARD)
    return tuple.__new__(NormGradients, results)  # the class's own constructor would add a twentieth to a small call


def function_of(operator: Operator) -> Callable[..., Any]:
    """Returns what a user would call to run the operator: its typed function, if it has one."""
    typed = globals().get(operator.name) if operator.home else None
    return (
        typed if typed and getattr(typed, "__module__", None) == __name__ else partial(dispatch.call_untyped, operator)
    )
