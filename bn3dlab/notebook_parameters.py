"""Turns `-p NAME VALUE` into typed notebook parameters.

papermill only warns of an unknown name, and passes a tuple or `1e-5` on as text. Here a value must have the type
of its default in the parameters cell, or of its annotation where the default is None.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from bn3dlab.core.case import parse_shape
from bn3dlab.core.errors import InputError, unknown

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _assignments(path: Path, notebook: NotebookNode) -> Iterator[tuple[str, ast.expr, ast.expr | None]]:
    """The name, value and annotation of each, in the cell tagged `parameters`."""
    cells = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    try:
        statements = ast.parse(re.sub(r"(?m)^[%!].*", "", cells[0].source) if cells else "").body
    except SyntaxError as error:
        raise InputError(f"The parameters cell of {path} is not valid Python: {error}.") from None
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    yield target.id, statement.value, getattr(statement, "annotation", None)


def defaults(path: Path, notebook: NotebookNode) -> dict[str, Any]:
    """For a report. One that is no literal comes as its source text."""
    texts = {name: ast.unparse(value) for name, value, _ in _assignments(path, notebook)}
    return {name: _literal(text, text) for name, text in texts.items()}


def declared(path: Path, notebook: NotebookNode) -> dict[str, Any]:
    """A value of the right type for each parameter; None where any will do."""
    examples = {}
    for name, value, annotation in _assignments(path, notebook):
        default = _literal(ast.unparse(value), None)
        examples[name] = _example(annotation) if default in (None, []) and annotation else default
    return examples


def _example(annotation: ast.expr) -> Any:
    match annotation:
        case ast.BinOp(left=kind):  # kind | None
            return _example(kind)
        case ast.Subscript(value=ast.Name("list"), slice=item):
            return [_example(item)]
        case ast.Name(name):
            return {"int": 8, "float": 0.5, "str": "text", "bool": True}.get(name)
    return None


def assign(notebooks: Sequence[Mapping[str, Any]], given: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    """For each notebook's defaults, the given values that it takes."""
    known = [name for each in notebooks for name in each]
    for name, _ in given:
        if name not in known:
            raise unknown("parameter", name, known)
    return [{name: _convert(name, text, each[name]) for name, text in given if name in each} for each in notebooks]


def _literal(text: str, otherwise: Any) -> Any:
    try:
        return _plain(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return otherwise


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _convert(name: str, text: str, default: Any) -> Any:
    try:
        return _like(default, text)
    except (ValueError, KeyError):
        raise InputError(f"The parameter {name} must be a value like {default!r}; {text!r} is not.") from None


def _like(default: Any, text: str) -> Any:
    if isinstance(default, bool):
        return _BOOLEANS[text.strip().lower()]
    if isinstance(default, str | int | float):
        return type(default)(text)
    value = _literal(text, text)
    if isinstance(default, dict) and not isinstance(value, dict):
        pairs = (pair.split("=") for pair in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text.strip())))
        return {name: _literal(item, item) for name, item in pairs}
    if not (isinstance(default, list) and default):
        return value
    if isinstance(default[0], list):
        # Several shapes: a nested list, or one shape after another with spaces or semicolons between.
        nested = isinstance(value, list) and all(isinstance(item, list) for item in value)
        items = map(str, value) if nested else re.split(r"\s*;\s*|(?<=[0-9)\]])\s+(?=[0-9(\[])", text.strip())
        return [_like(default[0], item) for item in items]
    if isinstance(default[0], int) and re.fullmatch(r"[0-9]+(\s*[xX×]\s*[0-9]+)+", text.strip()):
        return list(parse_shape(text))
    items = map(str, value) if isinstance(value, list) else re.split(r"[,;\s]+", text.strip("()[], "))
    return [_like(default[0], item) for item in items]
