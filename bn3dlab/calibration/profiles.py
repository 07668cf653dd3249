"""Sets times that a card has already given against the model's. It fits and stores nothing."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from bn3dlab import operators
from bn3dlab.backends.sim import DEFAULT_CHIP
from bn3dlab.bottleneck.tracer import explain
from bn3dlab.calibration import msprof
from bn3dlab.calibration.msprof import Row, squeezed
from bn3dlab.core.case import Case, parse_shape
from bn3dlab.core.errors import InputError, InputTypeError, NoKernel
from bn3dlab.core.text import table
from bn3dlab.emulator import calibrated
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators import Operator
from bn3dlab.workspace import PathLike

_SHOWN_NAMES = 12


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
                lines.append([f"- {pipe} busy", "", f"{own['measured_us']:.2f}", f"{own['modelled_us']:.2f}", ""])
        summary = f"The median error of the model of {self.chip} is {self.median_error:.0%}. Nothing was stored."
        return "\n".join([*table(lines, range(1, 5)), summary, *self.notes])


def _names(rows: Sequence[Row]) -> str:
    names = [*dict.fromkeys(row.kernel for row in rows)]
    return ", ".join(f"{name!r:.60}" for name in names[:_SHOWN_NAMES]) + (", ..." if names[_SHOWN_NAMES:] else "")


def _own_rows(operator: Operator, rows: Sequence[Row], kernels: Sequence[str]) -> list[Row]:
    """A row that has a type must have the operator's: RmsNormGrad is not a run of rms_norm."""
    if kernels:
        return [row for row in rows if any(part in row.name or part in row.type for part in kernels)]
    name = squeezed(operator.name)
    # A kernel that is launched directly has its function's name for its type too.
    return [
        row for row in rows if squeezed(row.type) == name or (row.type in ("", row.name) and name in squeezed(row.name))
    ]


def _case(operator: Operator, row: Row, given: Mapping[str, Any]) -> Case:
    """What the row records goes before what was given, which fills the gaps."""
    if not row.shape and "shape" not in given:
        raise InputError("The profile does not record its shape. Name the operator, and give --shape.")
    recorded = {"shape": row.shape, "dtype": row.dtype, "layout": row.format if row.format in operator.layouts else ""}
    case = operator.case(**{**given, **{key: value for key, value in recorded.items() if value}})
    if row.shape and parse_shape(row.shape) != operator.inputs(case)[0].shape:
        raise InputError(f"The first input of {operator.name} does not have the shape of its case.")
    return case


def _compared(
    operator: Operator, rows: Sequence[Row], given: Mapping[str, Any], run: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    """`rows` are of one case."""
    case = _case(operator, rows[0], given)
    sizes: dict[str, Any] = {"shape": case.shape, "dtype": case.dtype, "layout": case.layout}
    modelled = explain(operator, **sizes, **case.options, **run, try_knobs=False, timeline=False)
    if modelled.findings:
        raise InputError(f"The emulator has a finding, so its time means nothing: {modelled.findings[0]}")
    launches, kernels = modelled.run.launches, defaultdict[tuple[str, int], list[Row]](list)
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
            "measured_us": sum(median(row.pipes_us[pipe] for row in runs) for runs in kernels.values()),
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
    rows = msprof.read([files] if isinstance(files, str | os.PathLike) else files)
    chosen = [operators.find(operator)] if operator is not None else list(operators.loadable().values())
    run: dict[str, Any] = {"chip": find_chip(chip or DEFAULT_CHIP).name, "config": config}
    compared, notes, left = [], list[str](), list(rows)
    for each in sorted(chosen, key=lambda each: -len(each.name)):  # one's name may be the start of another's
        own = _own_rows(each, left, [kernels] if isinstance(kernels, str) else kernels)
        if not own and operator is not None and not kernels and len({row.kernel for row in rows}) == 1:
            own = rows
            notes.append(f"The profile's only kernel, {_names(rows)}, was taken for {each.name}.")
        taken, cases = {*map(id, own)}, defaultdict[tuple[str, ...], list[Row]](list)
        left = [row for row in left if id(row) not in taken]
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
