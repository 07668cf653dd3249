"""Runs notebooks headless with papermill and typed parameters, and keeps the executed copy and its HTML."""

import ast
import json
import logging
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter

from bn3dlab import workspace
from bn3dlab.core import VERSION
from bn3dlab.core.case import parse_shape
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.core.journal import JOURNAL
from bn3dlab.core.progress import HEADLESS
from bn3dlab.core.text import decode

_SHOWN_FAULTS = 5
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# papermill overlooks a parameter that is annotated with `|`. We have checked the names before it sees them.
logging.getLogger("papermill").addFilter(lambda record: not record.getMessage().startswith("Passed unknown parameter"))


@dataclass(frozen=True)
class Report:
    name: str
    notebook: Path  # the executed copy
    html: Path
    summary: str  # what the cells tagged `summary` printed
    error: str  # empty if every cell ran, and none found a fault that was not planned
    date: str
    parameters: dict[str, Any]
    versions: dict[str, str]
    results: list[dict[str, Any]]  # of each check, sweep, trace and benchmark, in turn

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "notebook": str(self.notebook), "html": str(self.html), "passed": not self.error}


def _this_python(environment: dict[str, str]) -> type[AsyncKernelManager]:
    """Returns a manager that starts this Python. An installed kernel named python3 may be one without bn3dlab."""

    class Manager(AsyncKernelManager):
        @property
        def kernel_spec(self) -> KernelSpec:
            argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
            # Jupyter expands $NAME in these values.
            escaped = {name: value.replace("$", "$$") for name, value in environment.items()}
            return KernelSpec(argv=argv, env=escaped, language="python")

    return Manager


def available() -> dict[str, Path]:
    """Returns the notebooks by name. A workspace's copy takes the place of the packaged one."""
    return {path.stem: path for root in reversed(workspace.roots("notebooks")) for path in sorted(root.glob("*.ipynb"))}


def _read(name: str) -> tuple[Path, nbformat.NotebookNode]:
    known = available()
    path = Path(name) if os.path.isfile(name) else known.get(name.removeprefix("notebooks/").removesuffix(".ipynb"))
    if path is None:
        raise InputError(f"{unknown('notebook', name, known)} There is no file {os.path.abspath(name)} either.")
    try:
        notebook = nbformat.reads(decode(path.read_bytes(), path), as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{path} is not a notebook: {str(error).splitlines()[0]}") from None
    return path, notebook


def _assignments(path: Path, notebook: nbformat.NotebookNode) -> Iterator[tuple[str, ast.expr, ast.expr | None]]:
    """Yields the name, value and annotation of each parameter, from the cell tagged `parameters`."""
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


def _defaults(path: Path, notebook: nbformat.NotebookNode) -> dict[str, Any]:
    """Returns the parameters' defaults, for a report. One that is no literal comes as its source text."""
    texts = {name: ast.unparse(value) for name, value, _ in _assignments(path, notebook)}
    return {name: _literal(text, text) for name, text in texts.items()}


def _declared(path: Path, notebook: nbformat.NotebookNode) -> dict[str, Any]:
    """Returns a value of the right type for each parameter, or None where any will do."""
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
    """Returns, for each notebook's defaults, the given values that it takes, in those defaults' types.

    papermill would only warn of an unknown name, and pass a tuple or `1e-5` on as text.
    """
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


def run(
    names: Sequence[str], given: Sequence[tuple[str, str]] = (), results: workspace.PathLike | None = None
) -> Iterator[Report]:
    """Checks every name and parameter first, then runs the notebooks in turn. Each takes the parameters it has."""
    notebooks = [_read(name) for name in names]
    values = assign([_declared(*pair) for pair in notebooks], given)
    folder = workspace.require_utf8(workspace.results_folder(results))
    for (path, notebook), chosen in zip(notebooks, values, strict=True):
        yield _execute(path.stem, notebook, chosen, folder)


def _run_cells(copy: Path, values: dict[str, Any], environment: dict[str, str]) -> str:
    """Runs the notebook in place, and returns why it stopped early, if it did."""
    template = str(copy).replace("{", "{{").replace("}", "}}")  # papermill formats its paths
    try:
        papermill.execute_notebook(
            template,
            template,
            values,
            kernel_name="python3",
            language="python",
            kernel_manager_class=_this_python(environment),
            progress_bar={"desc": copy.stem},
        )
    except papermill.PapermillExecutionError as failure:
        if failure.evalue:
            return f"cell [{failure.exec_count}] raised {failure.ename}: {failure.evalue}"
        return f"cell [{failure.exec_count}] raised {failure.ename}, in: {_first_line(failure.source)}"
    except DeadKernelError:
        return "its Python process died, as it does when a kernel crashes or memory runs out"
    return ""


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]


def _printed(cell: nbformat.NotebookNode, stream: str) -> str:
    return "".join(output.text for output in cell.get("outputs", []) if output.get("name") == stream)


def _stop(executed: nbformat.NotebookNode, raised: str) -> str:
    # IPython only prints the error of a bad magic, so papermill has no message for it.
    for cell in executed.cells:
        if cell.metadata.get("papermill", {}).get("status") == "failed" and "UsageError" in _printed(cell, "stderr"):
            message = _printed(cell, "stderr").strip().splitlines()[-1]
            return f"cell [{cell.execution_count}] ({_first_line(cell.source)}) stopped with {message}"
    # papermill takes an interrupt for the notebook's end.
    if not raised and any(cell.metadata.papermill.status != "completed" for cell in executed.cells):
        return "it was stopped before its last cell"
    return raised


def _heading(report: Report) -> Any:
    verdict, colour = ("FAILED", "#D55E00") if report.error else ("Passed", "#009E73")
    lines = [
        f"Date: {report.date}",
        f"Parameters: {', '.join(f'{name} = {value!r}' for name, value in report.parameters.items()) or 'none'}",
        f"Versions: {', '.join(f'{name} {number}' for name, number in report.versions.items())}",
    ]
    # One line of HTML, in which Markdown finds nothing of its own to act on.
    body = escape("\n".join([report.error, *lines]).strip()).replace("\n", "<br>").replace("$", "&#36;")
    style = f"border-left: 8px solid {colour}; padding: 0.2em 1em; overflow-wrap: anywhere"
    return nbformat.v4.new_markdown_cell(
        f'<div style="{style}"><h2>{verdict}: {escape(report.name)}</h2><p>{body}</p></div>'
    )


def _execute(name: str, notebook: nbformat.NotebookNode, given: dict[str, Any], results: Path) -> Report:
    (results / "reports").mkdir(parents=True, exist_ok=True)
    # A folder of its own for each run, so that none replaces an earlier report.
    started = datetime.now().astimezone()
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{started:%Y%m%d-%H%M%S}-", dir=results / "reports"))
    folder.chmod(results.stat().st_mode)
    copy = folder / f"{name}.ipynb"
    html = copy.with_suffix(".html")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    nbformat.write(notebook, copy)
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as journal:
        raised = _run_cells(copy, given, {"BN3DLAB_RESULTS": str(results), HEADLESS: "1", JOURNAL: journal.name})
        records = [json.loads(line) for line in journal if line.endswith("\n")]

    executed = nbformat.read(copy, as_version=4)
    stop = _stop(executed, raised)
    faults = [f"{r['kind']}: {r['fault']}" for r in records if not (r["passed"] or r["planned"] or r["fault"] in stop)]
    summary = "".join(_printed(cell, "stdout") for cell in executed.cells if "summary" in cell.metadata.get("tags", []))
    versions = {"bn3dlab": VERSION, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("numpy", "optuna", "papermill")}
    error = "\n".join(filter(None, [stop, *list(dict.fromkeys(faults))[:_SHOWN_FAULTS]]))
    values = _defaults(copy, notebook) | given
    report = Report(
        name, copy, html, summary.strip(), error, started.isoformat(timespec="seconds"), values, versions, records
    )

    executed.cells.insert(0, _heading(report))
    executed.nbformat_minor = max(executed.nbformat_minor, 5)  # the new cell has an id
    nbformat.write(nbformat.validator.normalize(executed)[1], copy)
    # The page loads nothing from the network, so that it opens on a closed one.
    exporter = HTMLExporter(require_js_url="", mathjax_url="", mermaid_js_url="", exclude_input_prompt=True)
    page = exporter.from_filename(str(copy))[0]
    # Jupyter's style wraps a long line of output anywhere, even within a number.
    wrapping = "<style>.jp-OutputArea-output pre { word-break: normal }</style>"
    html.write_text(page.replace("</head>", f"{wrapping}</head>", 1), encoding="utf-8")
    return report
