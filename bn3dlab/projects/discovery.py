"""Finds the operator projects in a folder and their files, and makes an operator of one that no op.py defines."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.core.errors import BuildError, InputError, unknown
from bn3dlab.operators import Operator, loader
from bn3dlab.projects import ARCH_FOLDERS, kernel_build
from bn3dlab.projects.host.sources import Layout, op_types
from bn3dlab.projects.kernel_build import plain
from bn3dlab.projects.project import Project
from bn3dlab.toolchain import build


def split_path(given: Any) -> tuple[Path, str | None] | None:
    """Returns the folder and the operator type in FOLDER or FOLDER:TYPE. An operator's name goes before a folder's."""
    if not isinstance(given, str | os.PathLike) or given in (*operators.names(), *loader.defined, ""):
        return None
    folder, _, op_type = os.fspath(given).rpartition(":")
    if os.path.isdir(whole := os.path.expanduser(given)):
        return Path(whole), None
    return (Path(folder).expanduser(), op_type) if os.path.isdir(os.path.expanduser(folder)) else None


def _op_types(folder: Path) -> list[str]:
    with suppress(InputError, OSError):  # its check will say so
        return op_types(folder)
    return []


def is_project(folder: Path) -> bool:
    """Tells whether the folder defines an operator, or means to. One that only holds shared code does not."""
    return (folder / "op_host").is_dir() and bool(_op_types(folder) or any(folder.glob("op_host/*_def.cpp")))


def _projects(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, _ in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ("op_host", "op_kernel"))
        if is_project(Path(parent)):
            yield Path(parent)


def projects_in(folder: workspace.PathLike) -> list[str]:
    """Lists the operator projects in a folder, at any depth, as `check` takes them. It builds nothing.

    A project that defines several operators is listed for each, as FOLDER:TYPE.
    """
    found = []
    for project in _projects(Path(folder).expanduser()):
        path = f"./{project}" if split_path(str(project)) is None else str(project)
        types = _op_types(project)
        found += [f"{path}:{op_type}" for op_type in types] if len(types) > 1 else [path]
    return found


def op_type_of(folder: Path, given: str | None, name: str | None = None) -> str:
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


def project_files(folder: Path, opbase: Path | None = None) -> set[Path]:
    """Returns the project's own files, and all others that its builds may read for any chip, as real paths.

    It needs no compiler, so it lists every source that the linker might call for.
    """
    folder = folder.resolve()
    own = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    found = {*own, *kernel_build.configuration(folder)}
    kernels = [path for path in own if path.is_relative_to(kernel_build.home(folder))]
    searches = {tuple(kernel_build.header_folders(folder, opbase)): set(filter(build.is_source, kernels))}
    with suppress(BuildError, InputError):  # a broken project is still chosen by its own files
        for layout in [Layout(folder, chip, name, opbase) for name in op_types(folder) for chip in ARCH_FOLDERS]:
            units = [*layout.seeds("tiling"), *layout.seeds("infer"), *layout.graph_inference()]
            units += layout.near(build.read_sources(units, *layout.includes).paths)
            searches.setdefault(tuple(layout.includes), set()).update(units)
            found.update(layout.cmake_lists())
    for folders, sources in searches.items():
        with suppress(BuildError, InputError):
            found.update(build.read_sources(sources, *folders).paths)
    return {path.resolve() for path in found if path.is_file()}


def adoptions(folder: Path) -> list[Path]:
    """Returns the op.py files that may define the project: the workspace's, then those of the one in which it lies.

    Within each, the one of the folder's name is first. They are chosen by their text, since loading one builds code.
    """
    own = [above for above in (folder, *folder.parents) if os.path.isfile(above / workspace.MARKER)]
    spellings = b"|".join(re.escape(os.fsencode(name)) for name in (folder.name, ascii(folder.name)[1:-1]))
    named = re.compile(rb"""(?<![\w-])(?:%b)[/.]*["']""" % spellings)
    found = []
    for root in dict.fromkeys([workspace.find() or workspace.SHIPPED, *own[:1]]):
        for file in sorted(root.glob("kernels/*/op.py"), key=lambda file: (file.parent.name != folder.name, file)):
            text = file.read_bytes()
            if b"Project(" in text and (root.is_relative_to(folder) or named.search(text)):
                found.append(file)
    return found


def find(given: Any) -> Operator:
    """Returns an operator by its name or by its project's folder. If a workspace has adopted that, op.py holds."""
    if not (split := split_path(given)):
        return operators.find(given)
    folder = split[0].resolve()
    op_type = op_type_of(folder, split[1])
    path = os.fspath(given) if split_path(os.fspath(given)) else f"./{given}"
    for file in adoptions(folder):
        with workspace.using(file.parents[2]):
            adopted = operators.find(file.parent.name)
        if isinstance(adopted, Project) and (adopted.folder, adopted.definition.op_type) == (folder, op_type):
            if file.parents[2] != workspace.find():  # its name means nothing here
                adopted = copy(adopted)
                adopted.path = path
            return adopted
    name = kernel_build.snake_case(op_type)
    others = dict(loader.defined)
    project = Project(name, folder, op_type)
    loader.defined.clear()
    loader.defined.update(others)
    project.path = path
    return project
