"""Writes the folder of an operator into the workspace, for `bn3dlab new` and `bn3dlab adopt`."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.core.errors import DefinitionError, InputError, Unsupported
from bn3dlab.operators.tiler import IDENTIFIER
from bn3dlab.own_kernel.golden import identifier
from bn3dlab.projects import discovery, kernel_build, support
from bn3dlab.projects.kernel_build import plain
from bn3dlab.projects.project import Project
from bn3dlab.toolchain.templates import TEMPLATES, render


def _free_folder(name: str, advice: str = "") -> Path:
    identifier("The name", name)
    folder = (workspace.find() or Path.cwd()) / "kernels" / name
    if name in operators.names() or workspace.kernel_file(name).exists() or folder.exists():
        raise InputError(f"The name {name} is taken, by {folder if folder.exists() else 'a part of bn3dlab'}.{advice}")
    return folder


def _write(folder: Path, texts: dict[str, str]) -> list[Path]:
    folder.mkdir(parents=True)
    for file, text in texts.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, encoding="utf-8")
    return [folder / file for file in texts]


def _write_operator(folder: Path, texts: dict[str, str]) -> list[Path]:
    written = _write(folder, texts)
    workspace.mark(folder.parents[1])
    return written


def _project_texts(name: str) -> dict[str, str]:
    """Returns the files of y = alpha·x + z in ops-nn's form. Its definition and CMake files are an export's."""
    op_type = "".join(word.capitalize() for word in name.split("_"))
    if kernel_build.snake_case(op_type) != name:
        raise InputError(f"The vendor's build needs a name in lower case with single underscores, not {name!r}.")
    columns = {"optional": False, "dtypes": ["DT_FLOAT", "DT_FLOAT16", "DT_BF16"], "formats": ["ND"] * 3}
    fields = {
        "name": name,
        "op_type": op_type,
        "inputs": [{"name": tensor, **columns} for tensor in ("x", "z")],
        "outputs": [{"name": "y", **columns}],
        "attributes": [{"name": "alpha", "type": "Float", "default": "1.5f"}],
        "units": ["ascend950", "ascend910b", "ascend910_93"],
        "auto_sync": True,
        "zeroed": (),
    }
    shared = ["CMakeLists.txt.jinja", "op_*/CMakeLists.txt.jinja", "op_graph/*.h.jinja", "op_host/*_def.cpp.jinja"]
    texts = {"tests/CMakeLists.txt": ""}
    for home, patterns in {"ops-nn": shared, "new/project": ["**/*.jinja"]}.items():
        for template in (file for pattern in patterns for file in sorted((TEMPLATES / home).glob(pattern))):
            path = template.relative_to(TEMPLATES / home).with_suffix("").as_posix()
            texts[path.replace("NAME", name)] = render(f"{home}/{path}", **fields)
    return texts


def new(name: str, project: bool = False) -> list[Path]:
    """Writes kernels/NAME/ and returns its files. Outside a workspace, the current folder becomes one.

    With `project`, it writes an operator project in ops-nn's form into ./NAME, and adopts that.
    """
    folder = _free_folder(name)
    if not project:
        texts = {"op.py": render("new/op.py", name=name), f"{name}.asc": render("new/kernel.asc", name=name)}
        return _write_operator(folder, texts)
    home = Path.cwd() / name
    if home.exists() or home in (folder, folder.parent):
        raise InputError(f"The name {name} is taken, by {home}.")
    written = _write(home, _project_texts(name))
    try:
        return [*written, Path(adopt(home, name).file)]
    except BaseException:
        shutil.rmtree(home)  # so that the same command works once the cause is mended
        raise


@dataclass(frozen=True)
class Adoption:
    name: str
    op_type: str
    file: str  # the op.py
    kernels: dict[str, dict[str, Any]]  # by chip: source, entry and auto_sync
    golden: bool
    cases: dict[str, str]  # the case files, by the name that --cases takes
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"operator": self.name, **vars(self), "written": [self.file]}

    def __repr__(self) -> str:
        lines = [f"Adopted {self.op_type} as {self.name}. Wrote {self.file}"]
        for chip, kernel in self.kernels.items():
            lines.append(f"  {chip}: {kernel['source']}, auto-sync {'on' if kernel['auto_sync'] else 'off'}")
        steps = [f"{command} {self.name}" for command in ("check", "trace", "tune")]
        return "\n".join([*lines, *self.notes, "Next:", *(f"  bn3dlab {step}" for step in steps)])


def adopt(path: workspace.PathLike, name: str | None = None, op_type: str | None = None) -> Adoption:
    """Makes a vendor-form operator project an operator of the workspace, by writing kernels/NAME/op.py.

    The project is neither copied nor changed. Adopting builds and runs its code.
    """
    project = Path(path).expanduser().resolve()
    if not project.is_dir():
        raise InputError(f"{project} is not a folder. Give the one that holds op_host and op_kernel.")
    op_type = discovery.op_type_of(project, op_type, name)
    if name is None:
        own = plain(project.name) == plain(op_type) and IDENTIFIER.fullmatch(project.name)
        name = project.name if own else kernel_build.snake_case(op_type)
    folder = _free_folder(name, " Choose another with --name.")

    operator = Project(name, project, op_type)
    del operators.loader.defined[name]
    kernels = {}
    notes = []
    refusal = DefinitionError
    for chip in operator.chips:
        try:
            built = kernel_build.find(project, operator.hosts[chip].definition(), chip)
            support.require_kernel(project, built, chip)
            source = os.path.relpath(built.source, project)
            kernels[chip] = {"source": source, "entry": built.entry.name, "auto_sync": built.auto_sync}
            notes += built.notes
        except DefinitionError as error:
            notes.append(f"Not on {chip}: {error}")
            refusal = Unsupported if isinstance(error, Unsupported) else refusal
    if not kernels:
        raise refusal(" ".join([f"{project} cannot be adopted.", *notes]))
    has_golden = operator.own_assets.golden is not None
    notes += operator.notes

    # A project inside the workspace, or one that was named from here, moves with it.
    moves = project.is_relative_to(folder.parents[1]) or not Path(path).expanduser().is_absolute()
    place = os.path.relpath(project, folder.resolve()) if moves else str(project)
    fields = {"name": name, "op_type": op_type, "folder": ascii(place), "has_cases": bool(operator.case_lists)}
    inputs = [each.name for each in operator.definition.inputs if IDENTIFIER.fullmatch(each.name)]
    outputs = [name for name in operator.output_names if IDENTIFIER.fullmatch(name)]
    text = render("new/adopted.py", **fields, has_golden=has_golden, inputs=inputs, outputs=outputs)
    (file,) = _write_operator(folder, {"op.py": text})
    lists = {listed: str(file) for listed, file in operator.case_lists.items()}
    return Adoption(name, op_type, str(file), kernels, has_golden, lists, notes)
