"""A `Kernel`'s golden and inputs as the golden.py of an operator project, which is tried before it is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bn3dlab.core.errors import InputError
from bn3dlab.exporter import python_source
from bn3dlab.exporter.ops_nn_parts import Run
from bn3dlab.operators.loader import describe
from bn3dlab.own_kernel.definition import Definition
from bn3dlab.own_kernel.golden import as_floats
from bn3dlab.own_kernel.user_functions import as_arrays, call_by_name
from bn3dlab.toolchain.templates import render

_TEMPLATES_NAMES = ("inspect", "types", "ml_dtypes", "numpy", "_INPUTS", "_OUTPUTS", "_DTYPES", "_CASES", "_case")


def _differs(operator: Definition, text: str, runs: Sequence[Run]) -> str:
    """Source that is read back may not be what runs: its file may have changed, or it may use more of `case`."""
    module: dict[str, Any] = {}
    exec(compile(text, "golden.py", "exec", dont_inherit=True), module)
    for run in runs:
        inputs, keywords = operator.make_inputs(run.case, 0), {"testcase_name": run.name, **run.case.options}
        drawn = module[f"{operator.name}_kernel_inputs"](*inputs.values(), **keywords)
        if [each.shape for each in drawn] != [each.shape for each in inputs.values()]:
            return f"it gives other inputs for {run.case}."
        written = module[f"{operator.name}_kernel_golden"](*inputs.values(), **keywords)
        own = as_arrays("The golden", call_by_name(operator.golden, run.case, as_floats(inputs, np.float64)))
        for name, answer in zip(operator.output_specs(run.case), written, strict=True):
            pair = answer.astype(np.float64), own[name].astype(np.float64)
            if answer.shape != own[name].shape or not np.allclose(*pair, rtol=1e-6, atol=0, equal_nan=True):
                return f"it gives another {name} for {run.case}. Has its file changed since it was loaded?"
    return ""


def golden_file(operator: Definition, runs: Sequence[Run], described: Mapping[str, Any]) -> str:
    module, names = python_source.Module(taken=_TEMPLATES_NAMES), {}
    for role, function in {"inputs": operator.draw, "golden": operator.golden}.items():
        own = getattr(function, "__name__", "")
        names[f"{role}_function"] = own if own.isidentifier() else f"_{role}"
        try:
            module.add(names[f"{role}_function"], function)
        except InputError as error:
            raise InputError(f"The {role} function of {operator.name} cannot be exported. {error}") from None
    cases = {run.name: ascii((run.case.shape, run.case.dtype, dict(run.case.options))) for run in runs}
    defaults = ascii({name: option.default for name, option in operator.options.items()})
    fields = {"name": operator.name, "definitions": module, "cases": cases, "defaults": defaults}
    text = render("ops-nn/plain/golden.py", **fields, **names, **described)
    random_state = np.random.get_state()  # the written inputs function draws its seed from it
    try:
        with np.errstate(all="ignore"):
            fault = _differs(operator, text, runs)
    except MemoryError:
        raise
    except Exception as error:
        fault = f"it raises {describe(error)}"
    finally:
        np.random.set_state(random_state)
    if fault:
        raise InputError(f"The golden of {operator.name} cannot be exported. Written out to stand alone, {fault}")
    return text
