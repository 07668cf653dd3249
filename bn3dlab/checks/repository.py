"""Knows an operator by its place in a repository, and tells which operators a change touches."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.checks.marks import relative
from bn3dlab.core.errors import Bn3dlabError, InputError
from bn3dlab.own_kernel import Kernel
from bn3dlab.projects import discovery
from bn3dlab.projects.host import op_types
from bn3dlab.projects.project import Project
from bn3dlab.toolchain import build

_IN_EVERY_OPERATOR = ("op", "__init__", "golden", "input", "assets", "tests")
_INCLUDED = re.compile(rb'#\s*include\s*["<](?:[^">\n]*/)?([^">/\n]+)')


def root_of(folders: Sequence[Path]) -> Path:
    """Returns the git repository that holds all the folders; else the workspace or the current folder, if that does."""
    common = Path(os.path.commonpath([folder.resolve() for folder in folders]))
    repositories = [folder for folder in (common, *common.parents) if (folder / ".git").exists()]
    here = [folder for folder in (workspace.find(), Path.cwd()) if folder and common.is_relative_to(folder)]
    return [*repositories, *here, common][0]


@dataclass(frozen=True)
class Member:
    """An operator of a check, which need not load."""

    given: Any  # as `check` takes it
    folder: Path | None  # of a project
    suffix: str  # what follows the folder's path in its name, or else its whole name

    @classmethod
    def of(cls, given: Any) -> "Member":
        if split := discovery.split_path(given):
            folder, op_type = split[0].resolve(), split[1]
            return cls(given, folder, f":{op_type}" if op_type and len(op_types(folder)) > 1 else "")
        try:
            operator = operators.find(given)
        except Bn3dlabError:
            if given not in operators.names():
                raise
            return cls(given, None, given)
        if isinstance(operator, Project):
            is_alone = len(op_types(operator.folder)) == 1
            return cls(operator, operator.folder, "" if is_alone else f":{operator.definition.op_type}")
        return cls(operator, None, operator.name)

    @property
    def home(self) -> Path:
        return self.folder or workspace.find() or Path.cwd()

    def name(self, root: Path) -> str:
        return (relative(self.folder, root) if self.folder else "") + self.suffix

    def _paths(self) -> set[Path]:
        """Returns the files and folders that it is made of."""
        paths: set[Path] = set()
        if self.folder:
            paths |= {self.folder, *discovery.project_files(self.folder)}
            paths |= {file.parent for file in discovery.adoptions(self.folder)}
        if isinstance(self.given, str) and self.folder:
            return paths
        operator = operators.find(self.given)
        own = workspace.kernel_file(operator.name)
        paths |= {own, *(operator.home.files if operator.home else ())}
        if isinstance(operator, Kernel):
            return paths | {*build.read_sources([operator.file.source], *operator.file.folders).paths}
        sources = [file for file in own.rglob("*") if file.suffix in (".asc", ".cpp", ".h")]
        return paths | {*build.read_sources(sources).paths}

    def is_touched(self, changed: Collection[Path]) -> bool:
        try:
            paths = {path.resolve() for path in self._paths()}
        except (Bn3dlabError, OSError):  # its check will say what is wrong
            return True
        # git names a submodule that has changed, and not its files.
        within = {folder for path in paths for folder in path.parents}
        if any(file in within or paths.intersection((file, *file.parents)) for file in changed):
            return True
        if modules := {_module_name(file) for file in changed if file.suffix == ".py"}:
            scripts = [file for path in paths for file in (path, *path.glob("*.py")) if file.suffix == ".py"]
            words = {word for file in scripts if file.is_file() for word in re.findall(rb"\w+", file.read_bytes())}
            if modules & {*words, os.fsencode(self.home.name)}:
                return True
        gone = {os.fsencode(file.name) for file in changed if not file.exists()}
        files = [path for path in paths if gone and path.is_file()]
        return any(gone.intersection(_INCLUDED.findall(file.read_bytes())) for file in files)


def _module_name(file: Path) -> bytes:
    """Returns the word by which other Python names a file. An op.py or a golden.py goes by its operator's."""
    parts = [*file.parent.parts, file.stem]
    return os.fsencode(next(part for part in reversed(parts) if part not in _IN_EVERY_OPERATOR))


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(["git", "-C", root, *arguments], capture_output=True, check=False)
    if done.returncode:
        raise InputError(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout)


def changed_since(root: Path, reference: str) -> set[Path]:
    """Returns the files that differ from where the history left `reference`, committed or not."""
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}").strip()
    except (InputError, OSError) as error:
        advice = "A shallow clone must fetch it first."
        raise InputError(f"--changed-since finds no commit {reference!r} in {root}. {advice} git: {error}") from None
    with suppress(InputError):  # a shallow clone may hold no common ancestor, and then every difference counts
        commit = _git(root, "merge-base", commit, "HEAD").strip()
    listed = _git(root, "diff", "--name-only", "--no-renames", "--no-relative", "-z", commit, "--")
    listed += _git(root, "ls-files", "--others", "--exclude-standard", "-z")
    return {(root / name).resolve() for name in listed.split("\0") if name}
