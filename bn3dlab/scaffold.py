"""Writes the folder of an operator into the workspace, for `bn3dlab new` and `bn3dlab adopt`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.core.errors import DefinitionError, InputError, Unsupported, unknown
from bn3dlab.operators.tiler import IDENTIFIER
from bn3dlab.own_kernel.golden import identifier
from bn3dlab.projects import kernel_build, support
from bn3dlab.projects.host import op_types
from bn3dlab.projects.kernel_build import plain
from bn3dlab.projects.project import Project
from bn3dlab.toolchain.templates import render


def _free_folder(name: str, advice: str = "") -> Path:
    identifier("The name", name)
    folder = (workspace.find() or Path.cwd()) / "kernels" / name
    if name in operators.names() or workspace.kernel_file(name).exists() or folder.exists():
        raise InputError(f"The name {name} is taken, by {folder if folder.exists() else 'a part of bn3dlab'}.{advice}")
    return folder


def _write(folder: Path, texts: dict[str, str]) -> list[Path]:
    folder.mkdir(parents=True)
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    workspace.mark(folder.parents[1])
    return [folder / file for file in texts]


def new(name: str) -> list[Path]:
    """Writes kernels/NAME/ and returns its files. Outside a workspace, the current folder becomes one."""
    folder = _free_folder(name)
    return _write(folder, {"op.py": render("new/op.py", name=name), f"{name}.asc": render("new/kernel.asc", name=name)})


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


def _op_type(folder: Path, given: str | None, name: str | None) -> str:
    types = op_types(folder)
    if not types:
        raise InputError(f"{folder} is no operator project: no source in its op_host has an OpDef with OP_ADD.")
    for wanted in [given] if given else [name or "", folder.name]:
        if fitting := [each for each in types if plain(each) == plain(wanted)]:
            return fitting[0]
    if given:
        raise unknown("operator type", given, types)
    if len(types) > 1:
        raise InputError(f"{folder} defines {', '.join(types)}. Choose one with --op-type.")
    return types[0]


def adopt(path: workspace.PathLike, name: str | None = None, op_type: str | None = None) -> Adoption:
    """Makes a vendor-form operator project an operator of the workspace, by writing kernels/NAME/op.py.

    The project is neither copied nor changed. Adopting builds and runs its code.
    """
    project = Path(path).expanduser().resolve()
    if not project.is_dir():
        raise InputError(f"{project} is not a folder. Give the one that holds op_host and op_kernel.")
    op_type = _op_type(project, op_type, name)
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

    # A project inside the workspace moves with it.
    place = os.path.relpath(project, folder) if project.is_relative_to(folder.parents[1]) else str(project)
    fields = {"name": name, "op_type": op_type, "folder": ascii(place), "has_cases": bool(operator.case_lists)}
    inputs = [each.name for each in operator.definition.inputs if IDENTIFIER.fullmatch(each.name)]
    outputs = [name for name in operator.output_names if IDENTIFIER.fullmatch(name)]
    text = render("new/adopted.py", **fields, has_golden=has_golden, inputs=inputs, outputs=outputs)
    (file,) = _write(folder, {"op.py": text})
    lists = {listed: str(file) for listed, file in operator.case_lists.items()}
    return Adoption(name, op_type, str(file), kernels, has_golden, lists, notes)
