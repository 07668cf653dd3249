"""The fused backward pass of dropout(u · (LayerNorm(x)·weight + bias))."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from bn3dlab.api import dropout
from bn3dlab.core.case import Arrays, Case
from bn3dlab.core.tensors import Tensor, load_torch
from bn3dlab.operators import Expected, Option, Spec

from . import reference
from .family import NormOperator, per_row, pieces

# In units, if the kernel sums in blocks.
ROW_LIMIT = 32  # d_u and d_x, at any C
COLUMN_LIMIT = 64  # d_weight and d_bias, up to 1,000,000 rows


class NormBackward(NormOperator):
    name = "norm_multiply_dropout_backward"
    input_names = ("d_out", "x", "u", "weight", "bias", "mean", "var", "mask")
    output_names = ("d_u", "d_x", "d_weight", "d_bias")
    # A ragged last repeat, more rows than cores, and one core with no merge.
    awkward_shapes = ((3, 7, 200), (131, 128), (8,))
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
            for name, (value, unit) in reference.backward(**piece, eps=eps, dropout_ratio=ratio).items():
                if name in sums:
                    sums[name] += value, unit
                else:
                    yield Expected(name, row * case.channels, value.ravel(), unit.ravel(), ROW_LIMIT)
        for name, (value, unit) in sums.items():
            yield Expected(name, 0, value, unit, COLUMN_LIMIT)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        if load_torch() is None:
            return {}
        from . import peers

        return peers.backward(case, inputs, outputs)

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> dict[str, Callable[[], object]]:
        from . import peers

        return peers.backward_on_card(case, inputs)


OPERATOR = NormBackward()
