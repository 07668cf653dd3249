"""Calls a definition's functions, and checks what they return."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import DTYPES, OTHER_DTYPES, Array, Arrays, Case, is_float, numpy_dtype, type_name
from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.base import Spec
from bn3dlab.operators.knobs import IDENTIFIER

_TENSOR_DTYPES = (*DTYPES, *OTHER_DTYPES, "float64")


def call_by_name(function: Callable[..., Any], case: Case, arrays: Mapping[str, Any]) -> Any:
    """With those of the tensors, the options and `case` that it has parameters for."""
    offered = {"case": case, **case.options, **arrays}
    parameters = inspect.signature(function).parameters.values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            names |= {*case.options, *arrays}
        elif p.name in names and p.name not in offered and p.default is p.empty:
            raise TypeError(f"it takes {p.name}, which is none of the inputs and options ({', '.join(offered)})")
    return function(**{name: value for name, value in offered.items() if name in names})


def as_arrays(who: str, given: Any) -> Arrays:
    if not isinstance(given, Mapping):
        raise DefinitionError(
            f'{who} must return a dict of arrays by name, as in {{"x": x}}, not {type(given).__name__}.'
        )
    arrays = {}
    for name, value in given.items():
        if not (isinstance(name, str) and IDENTIFIER.fullmatch(name)):
            raise DefinitionError(f"{who} returns a tensor named {name!r}; expected letters, digits and underscores.")
        try:
            arrays[name] = np.asarray(tensors.to_numpy(value) if tensors.is_torch(value) else value)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"{who} returns a {name} that is no array: {error}") from None
        if type_name(arrays[name].dtype) not in _TENSOR_DTYPES:
            raise DefinitionError(f"{who} returns {name} as {arrays[name].dtype}; expected floats, integers or bools.")
    return arrays


def as_stored(name: str, answer: Array, spec: Spec) -> Array:
    dtype = numpy_dtype(spec.dtype)
    if is_float(dtype):
        return answer.astype(np.float64)
    with np.errstate(invalid="ignore"):
        stored = answer.astype(dtype)
    if (lost := np.flatnonzero(stored != answer)).size:
        raise DefinitionError(f"{name} is {spec.dtype}, which cannot hold the golden's {answer[lost[0]]}.")
    return stored
