"""The forward pass: dropout(u · (LayerNorm(x)·weight + bias))."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bn3dlab.api import dispatch, dropout
from bn3dlab.core.case import Arrays, Case
from bn3dlab.core.tensors import Tensor, load_torch
from bn3dlab.operators import norm_reference
from bn3dlab.operators.base import PLAIN_LAYOUT, Expected, Spec
from bn3dlab.operators.norm_base import NormOperator, per_row, pieces
from bn3dlab.precision import limits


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
    """output = dropout(u · (LayerNorm(x)·weight + bias)) over the last axis, and each row's fp32 mean and variance.

    `x`, `u`, `weight` and `bias` are all fp32, fp16 or bf16. `mask` is packed uint8, as from `dropout_mask`, and is
    needed when 0 < dropout_ratio < 1. Takes numpy arrays or torch tensors and returns the kind of `x`.
    `out` receives the three results; its output may be `x` or `u` itself.
    """
    inputs = (x, u, weight, bias, dropout.fit_mask(mask, "x", x, dropout_ratio))
    options = (PLAIN_LAYOUT, eps, dropout_ratio)
    return NormOutputs(*dispatch.call(OPERATOR, inputs, OPERATOR.out_tuple(out), options, backend, config))


class NormForward(NormOperator):
    name = "norm_multiply_dropout"
    function = staticmethod(norm_multiply_dropout)
    input_names = ("x", "u", "weight", "bias", "mask")
    output_names = NormOutputs._fields

    def inputs(self, case: Case) -> list[Spec]:
        data, parameter = Spec(case.shape, case.dtype), Spec((case.channels,), case.dtype)
        return [data, data, parameter, parameter, dropout.mask_spec(case)]

    def outputs(self, case: Case) -> list[Spec]:
        return [Spec(case.shape, case.dtype), per_row(case), per_row(case)]

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        for row, piece in pieces(case, inputs):
            arguments: dict[str, Any] = {**piece, **case.options}
            for name, (value, unit) in norm_reference.forward(**arguments).items():
                yield Expected(name, row * value.shape[1], value.ravel(), unit.ravel(), limits.NORM_FORWARD)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        if load_torch() is None:
            return {}
        from bn3dlab.operators import norm_peers

        return norm_peers.forward(case, inputs, outputs)


OPERATOR = NormForward()
