"""The forward pass: dropout(u · (LayerNorm(x)·weight + bias))."""

from collections.abc import Callable, Iterator
from typing import Any

from bn3dlab.api import dropout
from bn3dlab.core.case import Arrays, Case
from bn3dlab.core.tensors import load_torch
from bn3dlab.operators import Expected, Spec

from ..norm_multiply_dropout_backward import reference
from ..norm_multiply_dropout_backward.family import NormOperator, per_row, pieces

LIMIT = 16  # in units: 10 roundings


class NormForward(NormOperator):
    name = "norm_multiply_dropout"
    input_names = ("x", "u", "weight", "bias", "mask")
    output_names = ("output", "mean", "var")

    def inputs(self, case: Case) -> list[Spec]:
        data, parameter = Spec(case.shape, case.dtype), Spec((case.channels,), case.dtype)
        return [data, data, parameter, parameter, dropout.mask_spec(case)]

    def outputs(self, case: Case) -> list[Spec]:
        return [Spec(case.shape, case.dtype), per_row(case), per_row(case)]

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        for row, piece in pieces(case, inputs):
            arguments: dict[str, Any] = {**piece, **case.options}
            for name, (value, unit) in reference.forward(**arguments).items():
                yield Expected(name, row * value.shape[1], value.ravel(), unit.ravel(), LIMIT)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        if load_torch() is None:
            return {}
        from ..norm_multiply_dropout_backward import peers

        return peers.forward(case, inputs, outputs)


OPERATOR = NormForward()
