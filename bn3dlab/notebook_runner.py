"""Runs notebooks headless with papermill and typed parameters, and keeps the executed copy and its HTML."""

import ast
import json
import logging
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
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
    summary: str  # what the cells tagged `summary` printed, or else the last result
    error: str  # empty if every cell ran, and none found a fault that was not planned
    date: str
    parameters: dict[str, Any]
    versions: dict[str, str]
    results: list[dict[str, Any]]  # of each check, sweep, trace and benchmark, in turn
    failed: bool = True  # if not, an `error` only says what could not be judged

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "notebook": str(self.notebook), "html": str(self.html), "passed": not self.error}


@dataclass(frozen=True)
class _Notebook:
    name: str
    content: nbformat.NotebookNode
    defaults: dict[str, Any]  # for the report. One that is no literal comes as its source text.
    examples: dict[str, Any]  # a value of the right type for each parameter, or None where any will do


def _this_python(environment: dict[str, str]) -> type[AsyncKernelManager]:
    """Returns a manager that starts this Python. An installed kernel named python3 may be one without bn3dlab."""

    class Manager(AsyncKernelManager):
        @property
        def kernel_spec(self) -> KernelSpec:
            argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=CRITICAL"]
            # Jupyter expands $NAME in these values.
            escaped = {name: value.replace("$", "$$") for name, value in environment.items()}
            return KernelSpec(argv=argv, env=escaped, language="python")

    return Manager


def _read(name: str) -> _Notebook:
    # A workspace's copy takes the place of the packaged one.
    known = {file.stem: file for root in workspace.roots("notebooks")[::-1] for file in sorted(root.glob("*.ipynb"))}
    path = Path(name) if os.path.isfile(name) else known.get(name.removeprefix("notebooks/").removesuffix(".ipynb"))
    if path is None:
        raise InputError(f"{unknown('notebook', name, known)} There is no file {os.path.abspath(name)} either.")
    try:
        notebook = nbformat.reads(decode(path.read_bytes(), path), as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{path} is not a notebook: {str(error).splitlines()[0]}") from None
    return _Notebook(path.stem, notebook, *_parameters(path, notebook))


def _parameters(path: Path, notebook: nbformat.NotebookNode) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the defaults and the examples of the cell tagged `parameters`."""
    cells = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    try:
        statements = ast.parse(re.sub(r"(?m)^[%!].*", "", cells[0].source) if cells else "").body
    except SyntaxError as error:
        raise InputError(f"The parameters cell of {path} is not valid Python: {error}.") from None
    defaults, examples = {}, {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            text, annotation = ast.unparse(statement.value), getattr(statement, "annotation", None)
            value = _literal(text, None)
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    defaults[target.id] = _literal(text, text)
                    examples[target.id] = _example(annotation) if value in (None, []) and annotation else value
    return defaults, examples


def _example(annotation: ast.expr) -> Any:
    match annotation:
        case ast.BinOp(left=kind):  # kind | None
            return _example(kind)
        case ast.Subscript(value=ast.Name("list"), slice=item):
            return [_example(item)]
        case ast.Name(name):
            return {"int": 8, "float": 0.5, "str": "text", "bool": True, "dict": {}}.get(name)
    return None


def _literal(text: str, otherwise: Any) -> Any:
    try:
        return _plain(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return otherwise


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def convert(name: str, text: str, default: Any) -> Any:
    """Returns a parameter's value in its default's type. papermill would pass a tuple or `1e-5` on as text."""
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
    if isinstance(default[0], list):  # several shapes, one after another with spaces or semicolons between
        is_literal = isinstance(value, list) and all(isinstance(item, list) for item in value)
        items = re.split(r"\s*;\s*|(?<=[0-9)\]])\s+(?=[0-9(\[])", text.strip())
    else:
        is_literal = isinstance(value, list)
        items = re.split(r"[,;\sxX×]+" if isinstance(default[0], int) else r"[,;\s]+", text.strip("()[], "))
    return [_like(default[0], str(item)) for item in (value if is_literal else items)]


def run(
    names: Sequence[str], given: Sequence[tuple[str, str]] = (), results: workspace.PathLike | None = None
) -> Iterator[Report]:
    """Checks every name and parameter first, then runs the notebooks in turn. Each takes the parameters it has."""
    notebooks = [_read(name) for name in names]
    known = [name for notebook in notebooks for name in notebook.examples]
    if strange := [name for name, _ in given if name not in known]:  # papermill would only warn
        raise unknown("parameter", strange[0], known)
    values = [
        {name: convert(name, text, notebook.examples[name]) for name, text in given if name in notebook.examples}
        for notebook in notebooks
    ]
    folder = workspace.require_utf8(workspace.results_folder(results))
    for notebook, chosen in zip(notebooks, values, strict=True):
        yield _execute(notebook, chosen, folder)


def _run_cells(copy: Path, values: dict[str, Any], environment: dict[str, str]) -> str:
    """Runs the notebook in place, and returns why it stopped early, if it did."""
    template = str(copy).replace("{", "{{").replace("}", "}}")  # papermill formats its paths
    try:
        executed = papermill.execute_notebook(
            template,
            template,
            values,
            kernel_name="python3",
            language="python",
            kernel_manager_class=_this_python(environment),
            progress_bar={"desc": copy.stem, "disable": None, "leave": False},
        )
    except papermill.PapermillExecutionError as failure:
        cause = f": {failure.evalue}" if failure.evalue else f", in: {failure.source.strip().splitlines()[0][:200]}"
        is_ours = len(failure.traceback) == 1 and failure.traceback[0].startswith(f"{failure.ename}: ")
        return f"cell [{failure.exec_count}] raised {failure.traceback[0] if is_ours else failure.ename + cause}"
    except DeadKernelError:
        return "its Python process died, as it does when a kernel crashes or memory runs out"
    # papermill takes an interrupt for the notebook's end.
    is_whole = all(cell.metadata.papermill.status == "completed" for cell in executed.cells)
    return "" if is_whole else "it was stopped before its last cell"


def _printed(cell: nbformat.NotebookNode, stream: str) -> str:
    return "".join(output.text for output in cell.get("outputs", []) if output.get("name") == stream)


def _usage_error(executed: nbformat.NotebookNode) -> str:
    """Returns the error of a bad magic. IPython only prints that, so papermill has no message for it."""
    for cell in executed.cells:
        if cell.metadata.get("papermill", {}).get("status") == "failed" and "UsageError" in _printed(cell, "stderr"):
            return f"cell [{cell.execution_count}] stopped with {_printed(cell, 'stderr').strip().splitlines()[-1]}"
    return ""


def _inert(text: str) -> str:
    """Returns text as one line of HTML, in which Markdown and its formulas find nothing to act on."""
    return re.sub(r"[$\\`]", lambda sign: f"&#{ord(sign[0])};", "<br>".join(escape(text).splitlines()))


def _heading(report: Report) -> Any:
    verdict = "FAILED" if report.failed else "NOT JUDGED" if report.error else "Passed"
    colour = {"FAILED": "#D55E00", "Passed": "#009E73"}.get(verdict, "#888888")
    lines = [
        f"Date: {report.date}",
        f"Parameters: {', '.join(f'{name} = {value!r}' for name, value in report.parameters.items()) or 'none'}",
        f"Versions: {', '.join(f'{name} {number}' for name, number in report.versions.items())}",
    ]
    result = _inert(f"{report.error}\n\n{report.summary}".strip())
    style = f"border-left: 8px solid {colour}; padding: 0.2em 1em; overflow-wrap: anywhere"
    return nbformat.v4.new_markdown_cell(
        f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
        f"<h2>{verdict}: {_inert(report.name)}</h2>"
        f'<p style="font-family: monospace; font-size: 13px; white-space: pre-wrap">{result}</p>'
        f'<p style="font-size: smaller; opacity: 0.7">{"<br>".join(map(_inert, lines))}</p></div>'
    )


def _execute(notebook: _Notebook, given: dict[str, Any], results: Path) -> Report:
    name = notebook.name
    (results / "reports").mkdir(parents=True, exist_ok=True)
    # A folder of its own for each run, so that none replaces an earlier report.
    started = datetime.now().astimezone()
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{started:%Y%m%d-%H%M%S}-", dir=results / "reports"))
    folder.chmod(results.stat().st_mode)
    copy = folder / f"{name}.ipynb"
    html = copy.with_suffix(".html")
    for cell in notebook.content.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    nbformat.write(notebook.content, copy)
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as journal:
        raised = _run_cells(copy, given, {"BN3DLAB_RESULTS": str(results), HEADLESS: "1", JOURNAL: journal.name})
        records = [json.loads(line) for line in journal if line.endswith("\n")]

    executed = nbformat.read(copy, as_version=4)
    stop = _usage_error(executed) or raised
    faults = [f"{r['kind']}: {r['fault']}" for r in records if not (r["passed"] or r["planned"] or r["fault"] in stop)]
    summary = "".join(_printed(cell, "stdout") for cell in executed.cells if "summary" in cell.metadata.get("tags", []))
    summary = summary or next((r["text"] for r in reversed(records) if not r["planned"]), "")
    versions = {"bn3dlab": VERSION, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("numpy", "optuna", "papermill")}
    error = "\n".join(filter(None, [stop, *list(dict.fromkeys(faults))[:_SHOWN_FAULTS]]))
    date = started.isoformat(timespec="seconds")
    failed = bool(stop) or any(r["judged"] and not (r["passed"] or r["planned"]) for r in records)
    parameters = notebook.defaults | given
    report = Report(name, copy, html, summary.strip(), error, date, parameters, versions, records, failed)

    executed.cells.insert(0, _heading(report))
    executed.nbformat_minor = max(executed.nbformat_minor, 5)  # the new cell has an id
    nbformat.write(nbformat.validator.normalize(executed)[1], copy)
    # The page loads nothing from the network, so that it opens on a closed one.
    exporter = HTMLExporter(require_js_url="", mathjax_url="", mermaid_js_url="", exclude_input_prompt=True)
    exporter.exclude_input = exporter.exclude_output_prompt = bool(executed.metadata.get("hide_code"))
    page = exporter.from_filename(str(copy))[0]
    # Jupyter's style wraps a long line of output anywhere, even within a number.
    wrapping = "<style>.jp-OutputArea-output pre { word-break: normal }</style>"
    html.write_text(page.replace("</head>", f"{wrapping}</head>", 1), encoding="utf-8")
    return report
