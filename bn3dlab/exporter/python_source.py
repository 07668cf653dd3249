"""The source of a user's functions, with all that they need, as one module that stands alone."""

import ast
import dis
import inspect
import linecache
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from bn3dlab.core.errors import InputError

_MOST_ELEMENTS = 4096  # of an array that is written out


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _node(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError as error:
        raise InputError(f"{code.co_filename} has changed since it was loaded, and is no Python now: {error}") from None
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(tree):
        if (isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (code.co_name, code.co_firstlineno)) or (
            isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno)
        ):
            found.append(node)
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


class Module:
    def __init__(self, taken: Collection[str]) -> None:
        """`taken` are the names of the file that will hold it. One of them may only be the module of that name."""
        self._taken = taken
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
        if name in self._taken and not (isinstance(value, types.ModuleType) and value.__name__ == name):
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
        steps = [step for each in _codes(code) for step in dis.get_instructions(each)]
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
