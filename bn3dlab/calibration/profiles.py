"""Compares the cost model with the kernel times in the vendor's profiles. It fits and stores nothing."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from bn3dlab import operators
from bn3dlab.backends.sim import DEFAULT_CHIP
from bn3dlab.bottleneck.tracer import explain
from bn3dlab.cases.table import read_table, require_no
from bn3dlab.core.case import Case, parse_shape
from bn3dlab.core.errors import InputError, InputTypeError, NoKernel
from bn3dlab.core.text import table
from bn3dlab.emulator import calibrated
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators import Operator
from bn3dlab.workspace import PathLike

_SHOWN_NAMES = 12
MAX_BYTES = 256 << 20
# In a folder, the first kind that it has: torch_npu's profiler writes the same rows in two of them.
_FILES = ("op_summary*.csv", "OpBasicInfo*.csv", "kernel_details*.csv")
# Each field's headings in those files, without case, spaces and punctuation.
_COLUMNS = {
    "name": ("opname", "name"),
    "type": ("optype", "type"),
    "time": ("taskdurationus", "durationus"),
    "blocks": ("blockdim", "blocknum"),
    "shapes": ("inputshapes",),
    "dtypes": ("inputdatatypes",),
    "formats": ("inputformats",),
    "V": ("aivvectimeus",),
    "S": ("aivscalartimeus",),
    "MTE2": ("aivmte2timeus",),
    "MTE3": ("aivmte3timeus",),
}
_PIPES = ("MTE2", "V", "MTE3", "S")
_NO_VALUE = ("", "N/A", "NA")
_CORE_KINDS = ("vector", "cube", "mix")  # what OpBasicInfo.csv has for a type


@dataclass(frozen=True)
class KernelRun:
    """One run of a kernel. The shape, dtype and format are those of its first input, and empty if not recorded."""

    name: str
    type: str
    time_us: float
    blocks: int
    shape: str
    dtype: str
    format: str
    pipes_us: Mapping[str, float]

    @property
    def kernel(self) -> str:
        """Returns the type if there is one, since in a graph each layer's node has a name of its own."""
        return self.type or self.name


def _squeezed(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _number(cell: str, heading: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"{heading} is {cell!r:.40}; expected a number such as 12.5, as the profiler writes it.")
    return value


def _row(cells: Mapping[str, str]) -> KernelRun:
    shape, dtype, layout = (
        cells.get(key, "").strip('"').split(";")[0].strip() for key in ("shapes", "dtypes", "formats")
    )
    pipes = {pipe: _number(cells[pipe], f"The time of {pipe}") for pipe in _PIPES if pipe in cells}
    kind = "" if cells.get("type", "") in _CORE_KINDS else cells.get("type", "")
    time_us = _number(cells["time"], "The duration")
    blocks = int(_number(cells.get("blocks", "0"), "The block count"))
    return KernelRun(cells.get("name", ""), kind, time_us, blocks, shape, dtype.removeprefix("DT_"), layout, pipes)


def _rows(file: Path) -> list[KernelRun]:
    known = [name for names in _COLUMNS.values() for name in names]
    found = read_table(file, _COLUMNS["time"], known, _squeezed, MAX_BYTES)
    if not found or not {*found.columns} & {*_COLUMNS["name"]}:
        raise InputError(
            f"{file} has no header with Op Name and Task Duration(us). Expected msprof's op_summary_*.csv or "
            "OpBasicInfo.csv, or torch_npu's kernel_details.csv."
        )
    headings = found.columns
    columns = {key: headings.index(name) for key, names in _COLUMNS.items() for name in names[::-1] if name in headings}

    def parse(_line: int, cells: list[str]) -> KernelRun | None:
        if cells[0].startswith("#"):
            return None
        if len(cells) <= max(columns.values()) or any(cells[len(headings) :]):
            raise InputError(f"It has {len(cells)} cells, and the header {len(headings)}.")
        given = {key: cells[index] for key, index in columns.items() if cells[index] not in _NO_VALUE}
        return _row(given) if "time" in given else None

    rows, faults = found.parse(parse)
    require_no(faults)
    return [row for row in rows if row.time_us and row.kernel]


def _read(paths: Sequence[PathLike]) -> list[KernelRun]:
    """Returns the kernels' runs in these files, or in these folders that a profiler wrote."""
    files: list[Path] = []
    for path in (Path(each).expanduser() for each in paths):
        found = next(filter(None, (sorted(path.rglob(kind)) for kind in _FILES)), []) if path.is_dir() else [path]
        if not (found and found[0].is_file()):
            raise InputError(f"{path} is neither a file nor a folder with {', '.join(_FILES)} in it.")
        files += found
    if not (rows := [row for file in dict.fromkeys(files) for row in _rows(file)]):
        raise InputError(f"There is no kernel's time in {', '.join(map(str, files))}.")
    return rows


@dataclass(frozen=True)
class ProfileComparison:
    chip: str
    rows: list[dict[str, Any]]
    notes: list[str]

    @property
    def median_error(self) -> float:
        return float(median(abs(row["error"]) for row in self.rows))

    def to_dict(self) -> dict[str, Any]:
        return {"chip": self.chip, "rows": self.rows, "median_error": self.median_error, "notes": self.notes}

    def __repr__(self) -> str:
        lines = [["", "runs", "measured µs", "modelled µs", "error"]]
        for row in self.rows:
            times = (f"{row[key]:.2f}" for key in ("measured_us", "modelled_us"))
            lines.append([row["label"], str(row["runs"]), *times, f"{row['error']:+.0%}"])
            for pipe, own in row["pipes"].items():
                measured = "not recorded" if own["measured_us"] is None else f"{own['measured_us']:.2f}"
                lines.append([f"- {pipe} busy", "", measured, f"{own['modelled_us']:.2f}", ""])
        summary = f"The median error of the model of {self.chip} is {self.median_error:.0%}. Nothing was stored."
        return "\n".join([*table(lines, range(1, 5)), summary, *self.notes])


def _names(rows: Sequence[KernelRun]) -> str:
    names = [*dict.fromkeys(row.kernel for row in rows)]
    return ", ".join(f"{name!r:.60}" for name in names[:_SHOWN_NAMES]) + (", ..." if names[_SHOWN_NAMES:] else "")


def _is_run_of(operator: Operator, row: KernelRun, kernels: Sequence[str]) -> bool:
    """Tells whether a row is the operator's. Its type must be the whole name: RmsNormGrad is not a run of rms_norm."""
    if kernels:
        return any(part in row.name or part in row.type for part in kernels)
    name = _squeezed(operator.name)
    # A kernel that is launched directly has its function's name for its type too.
    return _squeezed(row.type) == name or (row.type in ("", row.name) and name in _squeezed(row.name))


def _case(operator: Operator, row: KernelRun, given: Mapping[str, Any]) -> Case:
    """Returns the row's case. What was given fills in what the row does not record."""
    if not row.shape and "shape" not in given:
        raise InputError("The profile does not record its shape. Name the operator, and give --shape.")
    recorded = {"shape": row.shape, "dtype": row.dtype, "layout": row.format if row.format in operator.layouts else ""}
    case = operator.case(**{**given, **{key: value for key, value in recorded.items() if value}})
    if row.shape and parse_shape(row.shape) != operator.inputs(case)[0].shape:
        raise InputError(f"The first input of {operator.name} does not have the shape of its case.")
    return case


def _busy_us(pipe: str, kernels: Sequence[Sequence[KernelRun]]) -> float | None:
    """Returns a pipe's time over all the kernels, or None. The profiler writes 0.0 for what it did not count."""
    recorded = [[row.pipes_us[pipe] for row in runs if any(row.pipes_us.values())] for runs in kernels]
    return (sum(map(median, recorded)) or None) if all(recorded) else None


def _compared(
    operator: Operator, rows: Sequence[KernelRun], given: Mapping[str, Any], run: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    """Returns the measured and modelled times of one case, which all the `rows` have."""
    case = _case(operator, rows[0], given)
    sizes: dict[str, Any] = {"shape": case.shape, "dtype": case.dtype, "layout": case.layout}
    modelled = explain(operator, **sizes, **case.options, **run, try_knobs=False, timeline=False)
    if modelled.findings:
        raise InputError(f"The emulator has a finding, so its time means nothing: {modelled.findings[0]}")
    launches = modelled.run.launches
    kernels = defaultdict[tuple[str, int], list[KernelRun]](list)
    for row in rows:
        kernels[row.kernel, row.blocks].append(row)
    if len(kernels) != len(launches):
        raise InputError(
            f"The model has {len(launches)} launches, and the profile {len(kernels)} kernels or block counts: "
            f"{_names(rows)}. Choose with --kernel."
        )
    blocks = sorted(count for _, count in kernels)
    if all(blocks) and blocks != (ours := sorted(launch.blocks for launch in launches)):
        notes.append(f"{case} ran on {blocks} blocks and is modelled on {ours}: another tiling. Give its --config.")
    pipes = {
        pipe: {
            "measured_us": _busy_us(pipe, list(kernels.values())),
            "modelled_us": sum(launch.pipes[pipe].busy_us for launch in launches),
        }
        for pipe in rows[0].pipes_us
        if all(pipe in row.pipes_us for row in rows)
    }
    measured = sum(median(row.time_us for row in runs) for runs in kernels.values())
    times = {"measured_us": measured, "modelled_us": modelled.time_us, "error": modelled.time_us / measured - 1}
    about = {"label": str(case), "case": case.to_dict(), "config": modelled.config}
    return {**about, "runs": min(map(len, kernels.values())), **times, "pipes": pipes}


def compare_profile(
    files: PathLike | Sequence[PathLike],
    operator: Any = None,
    *,
    kernels: Sequence[str] = (),
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    **given: Any,
) -> ProfileComparison:
    """Models each case in msprof's CSV files, and gives the model's error against the median of its runs.

    With no `operator`, it takes the rows of every operator that the workspace has. `kernels` are parts of the names
    of the operator's rows, if they are not named after it. `shape`, `dtype`, `layout` and the options fill in what the
    profile does not record.
    """
    if operator is None and (kernels or given or config is not None):
        raise InputTypeError("Name the operator that these settings belong to.")
    rows = _read([files] if isinstance(files, str | os.PathLike) else files)
    chosen = [operators.find(operator)] if operator is not None else list(operators.loadable().values())
    run: dict[str, Any] = {"chip": find_chip(chip or DEFAULT_CHIP).name, "config": config}
    kernels = [kernels] if isinstance(kernels, str) else kernels
    compared = []
    notes: list[str] = []
    left = list(rows)
    for each in sorted(chosen, key=lambda each: -len(each.name)):  # one's name may be the start of another's
        own = [row for row in left if _is_run_of(each, row, kernels)]
        left = [row for row in left if not _is_run_of(each, row, kernels)]
        if not own and operator is not None and not kernels and len({row.kernel for row in rows}) == 1:
            own = rows
            notes.append(f"The profile's only kernel, {_names(rows)}, was taken for {each.name}.")
        cases = defaultdict[tuple[str, ...], list[KernelRun]](list)
        for row in own:
            cases[row.shape, row.dtype, row.format].append(row)
        for key, runs in cases.items():
            try:
                compared.append(_compared(each, runs, given, run, notes))
            except (InputError, NoKernel) as error:
                notes.append(f"Left out {' '.join(filter(None, [each.name, *key]))}: {error}")
    if not compared:
        unknown = f"No row is of {'a known operator' if operator is None else chosen[0].name}. The profile has"
        raise InputError(
            "\n".join(notes) or f"{unknown} {_names(rows)}. Name the operator, and its rows with --kernel."
        )
    assumed = [] if chip else [f"A profile does not name its card. If it was no {DEFAULT_CHIP}, give --chip."]
    cold = "The model starts with a cold L2, which a run inside a network or a loop may not have had."
    return ProfileComparison(run["chip"], compared, [*notes, *assumed, cold, *calibrated.notes(run["chip"])])
