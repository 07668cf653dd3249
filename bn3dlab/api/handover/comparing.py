"""Compares two results folders, for a CI job: is any case slower beyond the noise, or less correct?"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bn3dlab.core import workspace
from bn3dlab.core.errors import InputError
from bn3dlab.core.text import number, table
from bn3dlab.core.timing import median_interval
from bn3dlab.operators import Option
from bn3dlab.tuning.studies import load_sweeps
from bn3dlab.tuning.sweep import Sweep

# A sweep's interval holds the noise within its own rounds. Another day's clock and memory placement come on top.
# A model has no noise, but two searches may stop at different points of a plateau.
TOLERANCES = {"measured": 0.10, "modelled": 0.01}
_TOLERANCE = Option(None, "", bounds=(0, 100))
_CORRECT = ("ok", "pruned")
_FAULTS = ("wrong", "hazard", "crash", "build")
_FAILING = ("slower", "worse", "missing")


@dataclass(frozen=True)
class Row:
    case: str
    backend: str
    time_source: str
    status: str  # "same", "faster" or "new"; or, failing, "slower", "worse" or "missing"
    old_us: float | None
    new_us: float | None
    reason: str
    old_study: str | None
    new_study: str | None

    @property
    def ratio(self) -> float | None:
        return self.new_us / self.old_us if self.old_us and self.new_us else None


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    rows: list[Row]

    @property
    def passed(self) -> bool:
        return not any(row.status in _FAILING for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        rows = [{**asdict(row), "ratio": row.ratio} for row in self.rows]
        return {"passed": self.passed, "old": self.old, "new": self.new, "cases": rows}

    def __repr__(self) -> str:
        cells = [["case", "times", "old µs", "new µs", "new/old", "result"]]
        for row in self.rows:
            times = [number(row.old_us), number(row.new_us), number(row.ratio, 3)]
            status = row.status.upper() if row.status in _FAILING else row.status
            cells.append([row.case, f"{row.backend}, {row.time_source}", *times, status])
        failed = [f"{row.case}: {row.reason}" for row in self.rows if row.status in _FAILING]
        total = f"FAILED: {len(failed)} of {len(self.rows)} cases." if failed else "PASSED: nothing is slower or worse."
        return "\n".join([*table(cells, numeric=range(2, 5)), *failed, total])


def _latest(results: Path) -> dict[str, Sweep]:
    """One study for each case on each machine. The sources and the compiler may differ: they are what is compared."""
    if not results.is_dir():
        raise InputError(f"The results folder {results} does not exist.")
    latest: dict[str, Sweep] = {}
    for sweep in load_sweeps(results):
        key = json.dumps([sweep.case, *map(sweep.identity.get, ("backend", "machine", "timer"))], sort_keys=True)
        latest[key] = sweep
    if not latest:
        raise InputError(f"{results} has no studies to compare. Sweeps tuned with --storage are not in it.")
    return latest


def _worse(old: Sweep, new: Sweep) -> str:
    """Why the new verdict is worse, if it is."""
    before = {json.dumps(trial.config, sort_keys=True): trial.status for trial in old.trials}
    for trial in new.trials:
        was = before.get(json.dumps(trial.config, sort_keys=True))
        unseen = was is None and trial.status in _FAULTS and trial.status not in before.values()
        if unseen or (was in _CORRECT and trial.status in (*_FAULTS, "timeout")):
            earlier = "which no old trial has" if unseen else "and was correct"
            return f"{trial.config} has status {trial.status}, {earlier}. {trial.reason.partition(chr(10))[0]}"
    return "The new sweep has no winner: it failed, or did not finish." if old.best and not new.best else ""


def _judge(old: Sweep | None, new: Sweep | None, tolerance: float | None) -> tuple[str, str]:
    if new is None:
        return "missing", "The new folder has no sweep of it on the same back end and machine."
    if old is None:
        faults = [trial.status for trial in new.trials if trial.status in _FAULTS]
        return ("worse", f"A new case, with a trial of status {faults[0]}.") if faults else ("new", "")
    if reason := _worse(old, new):
        return "worse", reason
    if not (old.best and new.best):
        return "new" if new.best else "same", "The old sweep has no winner."
    margin = TOLERANCES[new.time_source] if tolerance is None else tolerance
    (old_low, old_high), (new_low, new_high) = (median_interval(best.samples_us) for best in (old.best, new.best))
    if new_low > old_high * (1 + margin):
        return "slower", f"It is at least {new_low / old_high - 1:.1%} slower, and the tolerance is {margin:.1%}."
    return "faster" if old_low > new_high * (1 + margin) else "same", ""


def compare(old: workspace.PathLike, new: workspace.PathLike, *, tolerance: float | None = None) -> Comparison:
    """Set the winners and verdicts of two results folders side by side. `passed` is false if `new` has regressed.

    A case is slower if the gap between the two winners' 95% intervals is more than `tolerance`, a fraction: by
    default 0.1 for measured times, and 0.01 for modelled ones.
    """
    tolerance = None if tolerance is None else _TOLERANCE.parse("tolerance", tolerance)
    if not (old and new):
        raise InputError("Name both results folders; one is blank.")
    folders = [workspace.results_folder(folder) for folder in (old, new)]
    before, after = map(_latest, folders)
    if not before.keys() & after.keys():
        firsts = (next(iter(sweeps.values())) for sweeps in (before, after))
        examples = (f"{f} has {s.title} on {s.identity['machine']}" for f, s in zip(folders, firsts, strict=True))
        raise InputError(f"No case was tuned in both folders on the same back end and machine: {'; '.join(examples)}.")
    rows = []
    for key, sweep in (before | after).items():
        pair = before.get(key), after.get(key)
        status, reason = _judge(*pair, tolerance)
        old_us, new_us = (side.best.time_us if side and side.best else None for side in pair)
        old_study, new_study = (side.study if side else None for side in pair)
        rows.append(
            Row(sweep.title, sweep.backend, sweep.time_source, status, old_us, new_us, reason, old_study, new_study)
        )
    return Comparison(str(folders[0]), str(folders[1]), rows)
