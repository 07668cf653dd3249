"""Renders winners as CMake projects with a self-check, from the templates in templates/export/."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bn3dlab import emulator
from bn3dlab.core import VERSION
from bn3dlab.core.case import Array, Case, dtype_name, is_float
from bn3dlab.exporter import plain, tiled
from bn3dlab.exporter.bundle import Files, Winner
from bn3dlab.operators import Expected, Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.own_kernel import Kernel
from bn3dlab.precision import limits
from bn3dlab.precision.comparison import piece_of
from bn3dlab.toolchain.templates import render

_KIND_FILES = {"plain": ["tuned_tiling.h", "launch.asc"], "tiled": ["tuned_tiling.h", "launch.asc", "variant.inc"]}


def _build(winner: Winner) -> dict[str, Any]:
    """Returns what the winners of one project must agree on."""
    if isinstance(winner.kernel.operator, Kernel):
        return {"defines": plain.plan_of(winner).defines, "options": dict(winner.case.options)}
    return {"defines": dict(winner.case.defines)}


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


def project_files(folder: str, winners: Sequence[Winner], full: bool) -> Files:
    """Returns the files of one of `group_by_folder`'s projects, by their paths in the export."""
    winners = sorted(winners, key=lambda winner: (winner.case.shape, str(winner.case)))
    first = winners[0]
    operator = first.kernel.operator
    bundle = plain.for_cmake(operator, winners) if isinstance(operator, Kernel) else tiled.for_cmake(winners, full)
    checks = [_self_check(operator, run.smaller or run.case) for run in bundle.runs]
    fields = {
        **vars(bundle),
        **bundle.fields,
        "name": folder.partition("/")[2],
        "version": VERSION,
        "chip": emulator.CHIPS[first.chip],
        "winners": winners,
        "defines": _build(first)["defines"],
        "tensors": [buffer.name for buffer in operator.buffers(first.case)],
        "checked_tensors": [listing for listing, _ in checks],
    }
    own = [f"{bundle.kind}/{file}" for file in _KIND_FILES[bundle.kind]]
    templates = ["CMakeLists.txt", "README.md", "main.asc", *own]
    files: Files = {template.rpartition("/")[2]: render(f"export/{template}", **fields) for template in templates}
    files |= {f"data/{number}.bin": data for number, (_, data) in enumerate(checks)}
    return {f"{folder}/{name}": content for name, content in (files | bundle.files).items()}


def _allowed_range(expected: Expected, dtype: np.dtype[Any]) -> list[Array]:
    """Returns the lowest and the highest right value of each element."""
    value = expected.value
    allowed = expected.limit * expected.unit + expected.slack
    if not is_float(dtype):
        info = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        moved = (np.clip(value + sign * np.floor(allowed), info.min, info.max) for sign in (-1, 1))
        return [np.where(allowed < 1, value, end.astype(value.dtype)) for end in moved]
    if expected.standard:  # it judges the whole output, so an element gets the loosest that any standard allows
        marks = limits.VENDOR[dtype_name(dtype) or "fp32"]
        allowed = np.maximum(marks.cap, limits.MARE_FACTOR * marks.threshold * np.abs(value))
    return [np.where(np.isfinite(value), value + sign * allowed, value) for sign in (-1, 1)]


def _self_check(operator: Operator, case: Case) -> tuple[str, bytes]:
    """Returns a case's tensors as main.asc lists them, and its data file: the inputs, then each output's range."""
    inputs = operator.make_inputs(case, 0)
    ends = operator.make_outputs(case), operator.make_outputs(case)
    with np.errstate(all="ignore"):
        for expected in operator.expect(case, inputs, DUMP):
            for end, values in zip(ends, _allowed_range(expected, ends[0][expected.output].dtype), strict=True):
                piece_of(end[expected.output], expected)[...] = values
    tensors = [f'{{"{name}", {array.nbytes}}}' for name, array in inputs.items()]
    for name, output in ends[0].items():
        kind = "f" if is_float(output.dtype) else "i" if output.dtype.kind == "i" else "u"
        infinity = int(np.array(np.inf, output.dtype).view(f"u{output.itemsize}")) if kind == "f" else 0
        in_place = list(inputs).index(name) if name in inputs else -1
        tensors.append(f"""{{"{name}", {output.nbytes}, '{kind}', {output.itemsize}, {infinity:#x}, {in_place}}}""")
    arrays = [*inputs.values(), *(end[name] for name in ends[0] for end in ends)]
    return f"{{{', '.join(tensors)}}}", b"".join(array.tobytes() for array in arrays)
