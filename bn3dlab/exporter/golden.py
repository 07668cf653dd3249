"""Writes a `Kernel`'s golden and inputs, with all that they use, as an operator project's golden.py."""

import ast
import inspect
import linecache
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bn3dlab.core.case import Case
from bn3dlab.core.errors import InputError
from bn3dlab.exporter.bundle import Run
from bn3dlab.operators.fingerprint import instructions
from bn3dlab.operators.loader import describe
from bn3dlab.operators.probing import as_floats
from bn3dlab.own_kernel import Kernel
from bn3dlab.own_kernel.golden import as_arrays, call_by_name
from bn3dlab.toolchain.templates import render

_MOST_ELEMENTS = 4096  # of an array that is written out
# The template's own names. A user's value may have one only if it is the module of that name.
_TAKEN = ("inspect", "types", "ml_dtypes", "numpy", "_INPUTS", "_OUTPUTS", "_DTYPES", "_CASES", "_case")


def golden_file(operator: Kernel, runs: Sequence[Run], tensors: Mapping[str, Any]) -> str:
    """Returns the text of golden.py, once it has given the original's answers on every run."""
    module = _Module()
    names = {}
    for role, function in {"inputs": operator.draw, "golden": operator.golden}.items():
        own = getattr(function, "__name__", "")
        names[f"{role}_function"] = own if own.isidentifier() else f"_{role}"
        try:
            module.add(names[f"{role}_function"], function)
        except InputError as error:
            raise InputError(f"The {role} function of {operator.name} cannot be exported. {error}") from None
    cases = {run.name(number): run.case for number, run in enumerate(runs)}
    listed = {name: ascii((case.shape, case.dtype, dict(case.options))) for name, case in cases.items()}
    defaults = ascii({name: option.default for name, option in operator.options.items()})
    fields = {"name": operator.name, "definitions": module, "cases": listed, "defaults": defaults}
    fields["unjudged"] = operator.unjudged(runs[0].case, operator.make_inputs(runs[0].case, 0))
    text = render("ops-nn/plain/golden.py", **fields, **names, **tensors)
    random_state = np.random.get_state()  # the written inputs function draws its seed from it
    try:
        with np.errstate(all="ignore"):
            fault = _difference(operator, text, cases)
    except MemoryError:
        raise
    except Exception as error:
        fault = f"it raises {describe(error)}"
    finally:
        np.random.set_state(random_state)
    if fault:
        raise InputError(f"The golden of {operator.name} cannot be exported. Written out to stand alone, {fault}")
    return text


def _difference(operator: Kernel, text: str, cases: Mapping[str, Case]) -> str:
    """Says how golden.py differs from the original, whose file may have changed, or which may use more of `case`."""
    module: dict[str, Any] = {}
    exec(compile(text, "golden.py", "exec", dont_inherit=True), module)
    for testcase, case in cases.items():
        inputs = operator.make_inputs(case, 0)
        keywords = {"testcase_name": testcase, **case.options}
        drawn = module[f"{operator.name}_kernel_inputs"](*inputs.values(), **keywords)
        if [each.shape for each in drawn] != [each.shape for each in inputs.values()]:
            return f"it gives other inputs for {case}."
        written = module[f"{operator.name}_kernel_golden"](*inputs.values(), **keywords)
        own = as_arrays("The golden", call_by_name(operator.golden, case, as_floats(inputs, np.float64)))
        for name, answer in zip(operator.output_specs(case), written, strict=True):
            if answer is None:
                continue
            pair = answer.astype(np.float64), own[name].astype(np.float64)
            if answer.shape != own[name].shape or not np.allclose(*pair, rtol=1e-6, atol=0, equal_nan=True):
                return f"it gives another {name} for {case}. Has its file changed since it was loaded?"
    return ""


def _node(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    """Finds a function's definition in its source file."""
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError as error:
        raise InputError(f"{code.co_filename} has changed since it was loaded, and is no Python now: {error}") from None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    found = [n for n in nodes if (getattr(n, "name", "<lambda>"), n.lineno) == (code.co_name, code.co_firstlineno)]
    if len(found) > 1 and sys.version_info >= (3, 11):  # several lambdas on one line: its steps lie in its own body
        places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]

        def holds(node: ast.expr) -> bool:
            start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            return all(start <= place < end for place in places)

        lambdas = [node for node in found if isinstance(node, ast.Lambda) and holds(node.body)]
        found = [*lambdas[-1:]]
    if len({ast.unparse(node) for node in found}) != 1:
        raise InputError(f"The source of {function.__qualname__} is not to be found. Define it with def, in a file.")
    return found[0]


def _is_installed(module: str) -> bool:
    top = module.partition(".")[0]
    return top in sys.stdlib_module_names or "-packages" in str(getattr(sys.modules.get(top), "__file__", ""))


class _Module:
    """Collects values, with all that they use, as Python source."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._imports: list[str] = []
        self._statements: list[str] = []

    def __str__(self) -> str:
        return "\n\n\n".join(filter(None, ["\n".join(sorted(self._imports)), *self._statements]))

    def add(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise InputError(f"{name} means two things in the golden and the inputs. Rename one of them.")
            return
        if name in _TAKEN and not (isinstance(value, types.ModuleType) and value.__name__ == name):
            raise InputError(f"It uses the name {name}, which the project's golden.py needs itself. Rename it.")
        self._values[name] = value
        module = value if isinstance(value, types.ModuleType) else inspect.getmodule(value)
        home, own = getattr(module, "__name__", ""), getattr(value, "__name__", "")
        installed = _is_installed(home)
        if home.partition(".")[0] == "bn3dlab" or (module is value and not installed):
            raise InputError(f"It uses {name}, from {home}, which the project would not have.")
        if module is value:
            self._imports.append(f"import {home}" + f" as {name}" * (name != home))
        elif isinstance(value, np.ufunc) and getattr(np, own, None) is value:
            self._imports.append(f"from numpy import {own} as {name}")
        elif installed and getattr(module, own, None) is value:
            self._imports.append(f"from {home} import {own} as {name}")
        elif isinstance(value, types.FunctionType):
            self._function(name, value)
        else:
            self._statements.append(f"{name} = {_literal(name, value)}")

    def _function(self, name: str, function: types.FunctionType) -> None:
        node, code = _node(function), function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        used = {own: cell.cell_contents for own, cell in cells}
        steps = instructions(code)
        for imported in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
            if imported.startswith("bn3dlab") or (imported in sys.modules and not _is_installed(imported)):
                raise InputError(f"It imports {imported}, which the project would not have.")
        loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        used |= {own: function.__globals__[own] for own in loaded if own in function.__globals__}
        for own, value in used.items():
            self.add(own, value)
        # Defaults and annotations were worked out in another scope.
        node.args.defaults = [_expression(name, value) for value in function.__defaults__ or ()]
        given = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            _expression(name, given[a.arg]) if a.arg in given else None for a in node.args.kwonlyargs
        ]
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        if isinstance(node, ast.Lambda):
            node = ast.FunctionDef(name, node.args, [ast.Return(node.body)], [], lineno=0)
        assert isinstance(node, ast.FunctionDef)
        node.name, node.returns = name, None
        self._statements.append(ast.unparse(node))


def _expression(name: str, value: Any) -> ast.expr:
    return ast.parse(_literal(name, value), mode="eval").body


def _literal(name: str, value: Any) -> str:
    """Returns a plain value as source. `name` is for the error."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_ELEMENTS:
        return f"numpy.array({_literal(name, value.tolist())}, {value.dtype.name!r})[()]"
    if isinstance(value, float):
        return repr(value) if np.isfinite(value) else f"float('{value}')"
    if type(value) in (list, tuple):
        items = "".join(f"{_literal(name, each)}, " for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if type(value) is dict:
        return "{" + ", ".join(f"{_literal(name, key)}: {_literal(name, each)}" for key, each in value.items()) + "}"
    if value is None or type(value) in (bool, int, str, bytes):
        return repr(value)
    raise InputError(f"It uses {name}, a {type(value).__name__}, which cannot be written out as source.")
