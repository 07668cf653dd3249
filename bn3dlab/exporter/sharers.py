"""Finds the other operators that are built from some files."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from bn3dlab import operators
from bn3dlab.checks.repository import Member
from bn3dlab.operators import Operator
from bn3dlab.projects import discovery
from bn3dlab.projects.kernel_build import plain
from bn3dlab.toolchain.build import is_source

_INCLUDED = re.compile(rb'#\s*include\s*["<](?:[^">\n]*/)?([^">/\n]+)')


def _suspects(folders: Sequence[Path], changed: Collection[Path], owner: str) -> list[str]:
    """Returns the projects whose text leads to a changed file. To ask each exactly would take minutes."""
    projects = {name: Member.of(name).home for folder in folders for name in discovery.projects_in(folder)}
    named: dict[Path, set[str]] = {}  # what each file includes, or depends on
    for parent, inner, names in (step for folder in folders if projects for step in os.walk(folder)):
        inner[:] = [name for name in inner if name[0] != "." and name not in ("tests", "docs")]
        for file in (Path(parent, name) for name in names):
            if is_source(file) or (file.name == "CMakeLists.txt" and file.is_file()):
                named[file] = {
                    *map(os.fsdecode, re.findall(_INCLUDED if is_source(file) else rb"\w+", file.read_bytes()))
                }
    reached, more = set[Path](), set(changed)
    while more:
        reached |= more
        units = [file for file in reached if file.suffix in (".c", ".cc", ".cpp")]
        # Whoever includes a header beside a source may link that source.
        sought = {name for file in units for name in named.get(file, ()) if (file.parent / name).is_file()}
        sought |= {owner, *(file.name for file in reached if is_source(file))}
        more = {file for file, own in named.items() if own & sought} - reached
    if any({*projects.values()}.isdisjoint(file.parents) and "common" in file.parts for file in units):
        return list(projects)
    holders = {folder for file in reached for folder in file.parents}
    text = plain(" ".join(file.read_text("latin-1") for file in changed))  # it may register a neighbour's tiling
    return [name for name, folder in projects.items() if folder in holders or plain(folder.name) in text]


def sharers(operator: Operator, root: Path, changed: Collection[Path]) -> list[Member]:
    """Looks in the repository and the workspace. A project that stands alone may share with those beside it."""
    own = Member.of(operator)
    folders = [root] if root != own.folder else [each.parent for each in root.parent.glob("*/op_host")]
    members = map(Member.of, [*_suspects(folders, changed, own.home.name), *operators.loadable().values()])
    others = {(each.folder, each.suffix): each for each in members}  # an adopted one replaces its bare folder
    others.pop((own.folder, own.suffix), None)
    return [each for each in others.values() if each.is_touched(changed)]
