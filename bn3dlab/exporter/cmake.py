"""Renders winners as CMake projects with a self-check, from the templates in templates/export/."""

from collections.abc import Sequence
from typing import Any

from bn3dlab import emulator
from bn3dlab.core import VERSION
from bn3dlab.exporter import plain, self_check, tiled
from bn3dlab.exporter.bundle import Files, Winner, emulate_flags
from bn3dlab.exporter.tiled import RuleGuard
from bn3dlab.own_kernel import Kernel
from bn3dlab.toolchain.templates import render

_KIND_FILES = {"plain": ["tuned_tiling.h", "launch.asc"], "tiled": ["tuned_tiling.h", "launch.asc", "variant.inc"]}


def _build(winner: Winner) -> dict[str, Any]:
    """Returns what the winners of one project must agree on."""
    case = winner.case
    if isinstance(winner.kernel.operator, Kernel):
        return {"operator": case.operator, "defines": plain.plan_of(winner).defines, "options": dict(case.options)}
    return {"operator": case.operator, "defines": dict(case.defines)}


def group_by_folder(winners: Sequence[Winner]) -> dict[str, list[Winner]]:
    """Returns the winners of each project, by CHIP/NAME.

    NAME, also a C++ namespace, is the operator and its macros that are not at their default. A second build of one
    name gets a number.
    """
    projects: dict[str, list[Winner]] = {}
    for winner in sorted(winners, key=lambda winner: str(winner.case)):
        default = winner.kernel.operator.case(winner.case.shape, winner.case.dtype).defines
        changed = [macro.lower() for macro, value in winner.case.defines.items() if default.get(macro) != value]
        folder = name = "_".join([f"{winner.chip}/{winner.case.operator}", *changed])
        number = 1
        while folder in projects and _build(projects[folder][0]) != _build(winner):
            number += 1
            folder = f"{name}_{number}"
        projects.setdefault(folder, []).append(winner)
    return projects


def project_files(
    folder: str, winners: Sequence[Winner], failures: Sequence[str], full: bool, guard: RuleGuard
) -> Files:
    """Returns the files of one of `group_by_folder`'s projects, by their paths in the export."""
    winners = sorted(winners, key=lambda winner: (winner.case.shape, str(winner.case)))
    first = winners[0]
    operator = first.kernel.operator
    bundle = plain.for_cmake(operator, winners) if isinstance(operator, Kernel) else tiled.for_cmake(winners, guard)
    zeroed = list(first.kernel.tiler.initial)
    checks = [self_check.listing_and_data(operator, run, zeroed, full) for run in bundle.runs]
    fields = {
        **vars(bundle),
        **bundle.fields,
        "name": folder.partition("/")[2],
        "version": VERSION,
        "chip": emulator.CHIPS[first.chip],
        "winners": winners,
        "failures": failures,
        "searched": guard.searched,
        "zeroed": zeroed,
        "emulate_flags": emulate_flags(winners),
        "defines": _build(first)["defines"],
        "tensors": [buffer.name for buffer in operator.buffers(first.case)],
        "checked_tensors": [listing for listing, _ in checks],
    }
    own = [f"{bundle.kind}/{file}" for file in _KIND_FILES[bundle.kind]]
    templates = ["CMakeLists.txt", "README.md", "main.asc", *own]
    files: Files = {template.rpartition("/")[2]: render(f"export/{template}", **fields) for template in templates}
    files |= {f"data/{number}.bin": data for number, (_, data) in enumerate(checks)}
    return {f"{folder}/{name}": content for name, content in (files | bundle.files).items()}
