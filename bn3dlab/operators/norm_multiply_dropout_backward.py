"""The fused backward pass of dropout(u · (LayerNorm(x)·weight + bias))."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bn3dlab.api import dispatch, dropout
from bn3dlab.core.case import Arrays, Case
from bn3dlab.core.tensors import Tensor, load_torch
from bn3dlab.operators import norm_reference
from bn3dlab.operators.base import PLAIN_LAYOUT, Expected, Option, Spec
from bn3dlab.operators.norm_base import NormOperator, per_row, pieces
from bn3dlab.precision import limits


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
    config: Mapping[str, int] | str | None = None,
    out: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
) -> NormGradients:
    """The gradients of dropout(u · (LayerNorm(x)·weight + bias)), normalised over the last axis.

    `d_out`, `x`, `u`, `weight` and `bias` are all fp32, fp16 or bf16. `mean` and `var` (biased) are fp32, one for each
    row; d_weight and d_bias are fp32. `mask` is packed uint8, as from `dropout_mask`, and is needed when
    0 < dropout_ratio < 1. Takes numpy arrays or torch tensors and returns the kind of `d_out`.

    `merge` is how the cores' sums of d_weight and d_bias are joined: "ordered", so that a configuration always gives
    the same bits, or "atomic", which on cpu is ordered too. `config` maps knobs to values; None takes the tuned entry
    for the case, else a default rule. `out` receives the four results, needs no zeroing, and may hold inputs.
    `backend` "auto" follows the tensors' device; "sim" runs the AscendC kernel on an emulated `chip`, and raises
    HazardError on a finding. That kernel takes C in multiples of 8 up to 4096.
    """
    inputs = (d_out, x, u, weight, bias, mean, var, dropout.fit_mask(mask, "d_out", d_out, dropout_ratio))
    options = (PLAIN_LAYOUT, eps, dropout_ratio, merge)
    return NormGradients(*dispatch.call(OPERATOR, inputs, OPERATOR.out_tuple(out), options, backend, config, chip))


class NormBackward(NormOperator):
    name = "norm_multiply_dropout_backward"
    function = staticmethod(norm_multiply_dropout_backward)
    input_names = ("d_out", "x", "u", "weight", "bias", "mean", "var", "mask")
    output_names = NormGradients._fields
    options: Mapping[str, Option] = {
        **NormOperator.options,
        "merge": Option("ordered", "How the cores' d_weight and d_bias are joined.", choices=("ordered", "atomic")),
    }

    def inputs(self, case: Case) -> list[Spec]:
        data, parameter = Spec(case.shape, case.dtype), Spec((case.channels,), case.dtype)
        return [data, data, data, parameter, parameter, per_row(case), per_row(case), dropout.mask_spec(case)]

    def outputs(self, case: Case) -> list[Spec]:
        return [Spec(case.shape, case.dtype)] * 2 + [Spec((case.channels,), "fp32")] * 2

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        eps, ratio = case.options["eps"], case.options["dropout_ratio"]
        sums = {name: np.zeros((2, case.channels)) for name in ("d_weight", "d_bias")}
        for row, piece in pieces(case, inputs):
            for name, (value, unit) in norm_reference.backward(**piece, eps=eps, dropout_ratio=ratio).items():
                if name in sums:
                    sums[name] += value, unit
                else:
                    yield Expected(name, row * case.channels, value.ravel(), unit.ravel(), limits.NORM_ROWS)
        for name, (value, unit) in sums.items():
            yield Expected(name, 0, value, unit, limits.NORM_COLUMNS)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        if load_torch() is None:
            return {}
        from bn3dlab.operators import norm_peers

        return norm_peers.backward(case, inputs, outputs)

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> dict[str, Callable[[], object]]:
        from bn3dlab.operators import norm_peers

        return norm_peers.backward_on_card(case, inputs)


OPERATOR = NormBackward()
