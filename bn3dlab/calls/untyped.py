"""Calls any operator on arrays or tensors, with no function written for it."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np

from bn3dlab import operators
from bn3dlab.calls import dispatch
from bn3dlab.core import tensors
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.core.tensors import Tensor


def call(
    operator: Any,
    /,
    *positional: Tensor,
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    out: Any = None,
    **keywords: Any,
) -> Any:
    """An output with an input's name is written into that input."""
    operator = operators.find(operator)
    named = {
        name: value for name, value in keywords.items() if isinstance(value, np.ndarray) or tensors.is_torch(value)
    }
    settings = {name: value for name, value in keywords.items() if name not in named}
    for name in settings.keys() - {"shape", "dtype", "layout", *operator.options}:
        raise InputError(f"{name} is neither an array nor an option of {operator.name}: {settings[name]!r:.40}.")
    by_position: dict[Any, Tensor] = dict(enumerate(positional))
    case = operator.case_of(by_position | named, **settings)

    names, output_specs = list(operator.input_specs(case)), operator.output_specs(case)
    for name in named.keys() - set(names[len(positional) :]):
        raise unknown("input", name, names[len(positional) :])
    inputs = dict(zip(names, positional, strict=False)) | named
    if len(positional) > len(names) or len(inputs) < len(names):
        raise InputError(f"{operator.name} takes {', '.join(names)}; it got {len(positional) + len(named)} of them.")

    given = (out,) if len(output_specs) == 1 and out is not None else dispatch.out_tuple(out, list(output_specs))
    model = next(iter(inputs.values()), None)
    outputs = given or tuple(
        inputs[name] if name in inputs else tensors.empty_like_kind(model, spec.shape, spec.dtype)
        for name, spec in output_specs.items()
    )
    for name, output in zip(output_specs, outputs, strict=True):
        if inputs.get(name, output) is not output:
            raise InputError(f"{name} is updated in place, so out must hold the input {name} itself.")
    results = dispatch.call(operator, tuple(inputs[name] for name in names), outputs, case, backend, config, chip)
    if len(results) == 1:
        return results[0]
    return namedtuple("Outputs", output_specs, rename=True)(*results)
