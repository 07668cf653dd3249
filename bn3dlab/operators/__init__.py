"""The table of operators."""

from importlib import import_module
from typing import Any

from bn3dlab.core.case import Arrays
from bn3dlab.core.errors import unknown
from bn3dlab.operators.base import Operator

_MODULES = (
    "bn3d_training_reduce_grad",
    "norm_multiply_dropout_backward",
    "norm_multiply_dropout",
    "bn3d_training_reduce",
    "bn3d_training_update",
    "bn3d_training_update_grad",
)
OPERATORS: dict[str, Operator] = {name: import_module(f".{name}", __name__).OPERATOR for name in _MODULES}


def find(operator: Any) -> Operator:
    """By name, or by the public function."""
    name = getattr(operator, "__name__", operator)
    if not isinstance(name, str) or name not in OPERATORS:
        raise unknown("operator", name, OPERATORS)
    return OPERATORS[name]


def make_inputs(
    operator: Any,
    *,
    shape: Any,
    dtype: Any = "fp32",
    layout: str | None = None,
    seed: int = 0,
    distribution: str = "ordinary",
    **options: Any,
) -> Arrays:
    """Seeded inputs, by argument name. In the ordinary ones every term of the operator's formula matters.

    The other distributions are large_mean, tiny_variance, cancellation, extremes, ties and, for the norm operators,
    one_sign.
    """
    found = find(operator)
    return found.draw_inputs(found.case(shape, dtype, layout, **options), seed, distribution)
