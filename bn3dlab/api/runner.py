"""Runs notebooks headless with papermill, and keeps the executed copy and its HTML."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter

from bn3dlab.api import parameters
from bn3dlab.core import workspace
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.core.progress import HEADLESS

# papermill overlooks a parameter that is annotated with `|`. We have checked the names before it sees them.
logging.getLogger("papermill").addFilter(lambda record: not record.getMessage().startswith("Passed unknown parameter"))


@dataclass(frozen=True)
class Report:
    name: str
    notebook: Path  # the executed copy
    html: Path
    summary: str  # what the cells tagged `summary` printed
    error: str  # empty if every cell ran


def _this_python(environment: dict[str, str]) -> type[AsyncKernelManager]:
    """Ignores installed kernel specs: one named python3 may belong to an environment without bn3dlab."""

    class Manager(AsyncKernelManager):
        @property
        def kernel_spec(self) -> KernelSpec:
            argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
            # Jupyter expands $NAME in these values.
            escaped = {name: value.replace("$", "$$") for name, value in environment.items()}
            return KernelSpec(argv=argv, env=escaped, language="python")

    return Manager


def available() -> dict[str, Path]:
    """Notebooks by name. A workspace's copy takes the place of the packaged one."""
    return {path.stem: path for root in reversed(workspace.roots("notebooks")) for path in sorted(root.glob("*.ipynb"))}


def _read(name: str) -> tuple[Path, nbformat.NotebookNode]:
    known = available()
    path = Path(name) if os.path.isfile(name) else known.get(name.removeprefix("notebooks/").removesuffix(".ipynb"))
    if path is None:
        raise unknown("notebook (neither a file nor a name):", name, known)
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{path} is not a notebook in UTF-8 JSON: {str(error).splitlines()[0]}") from None
    return path, notebook


def run(
    names: Sequence[str], given: Sequence[tuple[str, str]] = (), results: workspace.PathLike | None = None
) -> Iterator[Report]:
    """Checks every name and parameter first, then runs the notebooks in turn. Each takes the parameters it has."""
    notebooks = [_read(name) for name in names]
    values = parameters.assign([parameters.declared(*pair) for pair in notebooks], given)
    folder = workspace.results_folder(results)
    for (path, notebook), chosen in zip(notebooks, values, strict=True):
        yield _execute(path.stem, notebook, chosen, folder)


def _execute(name: str, notebook: nbformat.NotebookNode, values: dict[str, Any], results: Path) -> Report:
    (results / "reports").mkdir(parents=True, exist_ok=True)
    # A folder of its own for each run, so that none replaces an earlier report.
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-", dir=results / "reports"))
    folder.chmod(results.stat().st_mode)
    copy, html = folder / f"{name}.ipynb", folder / f"{name}.html"
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    nbformat.write(notebook, copy)

    template = str(copy).replace("{", "{{").replace("}", "}}")  # papermill formats its paths
    error = ""
    try:
        papermill.execute_notebook(
            template,
            template,
            values,
            kernel_name="python3",
            language="python",
            kernel_manager_class=_this_python({"BN3DLAB_RESULTS": str(results), HEADLESS: "1"}),
            progress_bar={"desc": name},
        )
    except papermill.PapermillExecutionError as failure:
        error = f"cell [{failure.exec_count}] raised {failure.ename}: {failure.evalue}"
    except DeadKernelError:
        error = "its Python process died, as it does when a kernel crashes or memory runs out"

    executed = nbformat.read(copy, as_version=4)
    # papermill takes an interrupt for the notebook's end.
    if not error and any(cell.metadata.papermill.status != "completed" for cell in executed.cells):
        error = "it was stopped before its last cell"
    # The page loads nothing from the network, so that it opens on a closed one.
    exporter = HTMLExporter(require_js_url="", mathjax_url="", mermaid_js_url="", exclude_input_prompt=True)
    page, _ = exporter.from_notebook_node(executed, {"metadata": {"name": name}})
    html.write_text(page, encoding="utf-8")
    summary_cells = [cell for cell in executed.cells if "summary" in cell.metadata.get("tags", [])]
    printed = [out.text for cell in summary_cells for out in cell.get("outputs", []) if out.get("name") == "stdout"]
    return Report(name, copy, html, "".join(printed).strip(), error)
