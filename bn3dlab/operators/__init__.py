"""Defines `Operator`, and finds one by its name. An op.py imports from here."""

from typing import Any

from bn3dlab.core.case import Arrays
from bn3dlab.operators.base import PLAIN_LAYOUT, Expected, Operator, Spec
from bn3dlab.operators.loader import find, loadable, names
from bn3dlab.operators.specs import Option, choose

__all__ = [
    "PLAIN_LAYOUT",
    "Expected",
    "Operator",
    "Option",
    "Spec",
    "choose",
    "find",
    "loadable",
    "make_inputs",
    "names",
]


def make_inputs(
    operator: Any,
    *,
    shape: Any,
    dtype: Any = None,
    layout: str | None = None,
    seed: int = 0,
    distribution: str = "ordinary",
    **options: Any,
) -> Arrays:
    """Returns seeded inputs by name. `distribution` names one of the operator's harder kinds, such as large_mean."""
    definition = find(operator)
    return definition.draw_inputs(definition.case(shape, dtype, layout, **options), seed, distribution)
