"""Compares two results folders, for a CI job: is any case slower beyond the noise, or less correct?"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.core.case import config_text
from bn3dlab.core.errors import InputError
from bn3dlab.core.journal import recorded
from bn3dlab.core.text import number, table
from bn3dlab.core.timing import median_interval
from bn3dlab.operators import Option
from bn3dlab.tuning.storage import locate, public_name
from bn3dlab.tuning.studies import load_sweeps, shared_studies
from bn3dlab.tuning.sweep import FAULTS, Retimed, Sweep, Trial

_TOLERANCE = Option(0.0, "", bounds=(0, 100))
_FAILING = ("slower", "worse", "missing")
# A sweep's interval holds the noise within its own rounds. Another day's clock and memory placement come on top.
# A model has no noise, but two searches may stop at different points of a plateau.
_TOLERANCES = {"measured": 0.10, "modelled": 0.01}
# An error has grown if it passes this multiple of the old one by this share of its limit. Another seed does less.
_ERROR_FACTOR, _ERROR_SHARE = 1.5, 1 / 32
_CORRECT = ("ok", "pruned")
_FAULTS = (*FAULTS, "build")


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
    chip: str | None = None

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
            cells.append([row.case, ", ".join(filter(None, [row.backend, row.chip, row.time_source])), *times, status])
        failed = [f"{row.case}: {row.reason}" for row in self.rows if row.status in _FAILING]
        remarks = [f"{row.case}: {row.reason}" for row in self.rows if row.reason and row.status not in _FAILING]
        total = f"FAILED: {len(failed)} of {len(self.rows)} cases." if failed else "PASSED: nothing is slower or worse."
        return "\n".join([*table(cells, numeric=range(2, 5)), *remarks, *failed, total])


def _key(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _fault(trial: Trial, remark: str) -> str:
    return f"{config_text(trial.config)} has status {trial.status}, {remark}. {trial.reason.partition(chr(10))[0]}"


def _new_faults(old: Sweep, new: Sweep) -> tuple[str, str]:
    """Returns a fault that the change caused, and one that the old sweep may have had too, had it gone as far."""
    before = {_key(trial.config): trial.status for trial in old.trials}
    remark = ""
    for position, trial in enumerate(new.trials):
        was = before.get(_key(trial.config))
        if was in _CORRECT and trial.status in (*_FAULTS, "timeout"):
            return _fault(trial, "and was correct"), ""
        if was is None and trial.status in _FAULTS and trial.status not in before.values():
            if position < len(old.trials) and old.identity != new.identity:
                return _fault(trial, "which no old trial has"), ""
            remark = remark or _fault(trial, "at a point that the old sweep never tried, so it may be no new fault")
    return "", remark


def _grown_error(old: Sweep, new: Sweep) -> str:
    before, after = ({_key(trial.config): trial for trial in sweep.trials} for sweep in (old, new))
    pairs = [(before[key], trial) for key, trial in after.items() if key in before]
    # The default rule may itself have changed. Other knobs may sum in another order, so only like meets like.
    pairs += zip(old.trials[:1], new.trials[:1], strict=False)
    for then, now in pairs:
        for name in then.max_units.keys() & now.max_units.keys():
            if then.limit_units[name] == 1 != now.limit_units[name]:  # an earlier release's share of rtol and atol
                continue
            if now.max_units[name] > _ERROR_FACTOR * then.max_units[name] + _ERROR_SHARE * now.limit_units[name]:
                grew = f"from {then.max_units[name]:.3g} to {now.max_units[name]:.3g} units"
                return f"The largest error of {name} grew {grew}, with {config_text(now.config)}."
    return ""


def _best_within(sweep: Sweep, budget: int) -> Retimed:
    """Returns the winner, had the sweep stopped after so many trials."""
    assert sweep.best
    early = [trial for trial in sweep.trials[:budget] if trial.status == "ok"]
    if not early or len(sweep.trials) <= budget or any(trial.config == sweep.winning_trial for trial in early):
        return sweep.best
    fastest = min(early, key=lambda trial: trial.time_us or 0)
    retimed = (each for each in sweep.finalists if each.config == fastest.config)
    return next(retimed, Retimed(fastest.config, [fastest.time_us or 0]))


def _slower_by(new: Retimed, old: Retimed) -> float:
    """Returns the least loss that both intervals allow."""
    return median_interval(new.samples_us)[0] / median_interval(old.samples_us)[1] - 1


def _old_winner_again(old: Sweep, new: Sweep, margin: float) -> list[tuple[str, Retimed, Retimed]]:
    """Returns the old winner's modelled times on both sides, unless the change trades it for a gain elsewhere."""
    before, after = ({_key(t.config): t.time_us or 0 for t in each.trials if t.status == "ok"} for each in (old, new))
    traded = any(before[key] > after[key] * (1 + margin) for key in before.keys() & after.keys())
    if not old.best or new.time_source != "modelled" or traded or (key := _key(old.winning_trial)) not in after:
        return []
    return [(f"The old winner, {config_text(old.best.config)},", old.best, Retimed(old.best.config, [after[key]]))]


def _speed(old: Sweep, new: Sweep, margin: float) -> tuple[str, str]:
    assert new.best
    # More trials find faster winners, which is neither the change's merit nor its fault.
    budget = min(len(old.trials), len(new.trials))
    remarks = []
    first, second = _best_within(old, budget), _best_within(new, budget)
    if len(old.trials) != len(new.trials):
        remarks.append(f"Of {len(old.trials)} and {len(new.trials)} trials, the first {budget} choose the winners.")
    seeds = [str(sweep.provenance["seed"]) if sweep.runs else "" for sweep in (old, new)]
    if seeds[0] != seeds[1]:
        remarks.append(f"The searches have seeds {' and '.join(seeds)}; use one seed to take luck out of it.")
    if luck := old.identity == new.identity and first.config != second.config:
        remarks.append("The kernel is unchanged, so another winner is the search's luck.")
    pairs = [] if luck else [("The winner", first, new.best), ("The winner", first, second)]
    if old.default and new.default and old.default.samples_us:
        pairs.append(("The default rule, which serves the shapes that are not tuned,", old.default, new.default))
    for what, then, now in pairs + _old_winner_again(old, new, margin):
        if (loss := _slower_by(now, then)) > margin:
            times = f"{now.time_us:.1f} µs against {then.time_us:.1f}"
            reason = f"{what} takes {times}: at least {loss:.1%} more, and the tolerance is {margin:.1%}."
            return "slower", " ".join([reason, *(remarks if what == "The winner" else [])])
    return "faster" if not luck and _slower_by(first, second) > margin else "same", " ".join(remarks)


def _judge(old: Sweep | None, new: Sweep | None, tolerance: float | None) -> tuple[str, str]:
    """Returns a case's status, and the reason."""
    if new is None:
        return "missing", "The new folder has no sweep of it on the same back end and machine."
    if new.default_fault:
        return "worse", new.default_fault
    blamed, remark = _new_faults(old, new) if old else ("", "")
    if blamed or not new.best:
        return "worse", blamed or "The new sweep has no winner: it failed, or did not finish."
    if old is None:
        faults = [trial.status for trial in new.trials if trial.status in _FAULTS]
        return ("worse", f"A new case, with a trial of status {faults[0]}.") if faults else ("new", "")
    if reason := _grown_error(old, new):
        return "worse", reason
    if old.default and new.default and old.default.samples_us and not new.default.samples_us:
        return "worse", "The default rule no longer runs."
    if not old.best:
        return "new", "The old sweep has no winner."
    status, reason = _speed(old, new, _TOLERANCES[new.time_source] if tolerance is None else tolerance)
    return status, f"{reason} {remark}".strip()


def _latest(place: workspace.PathLike, storage: str | None, shared: bool) -> tuple[str, dict[str, Sweep]]:
    """Returns a name for messages, and the last study of each case on each machine, whatever its sources."""
    if "://" in str(place):
        name, sweeps = public_name(locate(Path(), str(place))), load_sweeps(storage=str(place))
    else:
        folder = workspace.results_folder(place)
        if not folder.is_dir():
            raise InputError(f"The results folder {folder} does not exist.")
        name, sweeps = str(folder), load_sweeps(folder, storage=storage)
        if shared:
            by_name = {sweep.study: sweep for sweep in sweeps}
            sweeps = [by_name[study] for study in shared_studies(folder) if study in by_name]
    if not sweeps:
        is_url = storage or "://" in str(place)
        hint = "in that storage" if is_url else "of its own. If they are on a server, pass --storage"
        raise InputError(f"{name} has no studies to compare {hint}.")
    keys = ([sweep.case, *map(sweep.identity.get, ("backend", "machine", "timer"))] for sweep in sweeps)
    return name, {_key(key): sweep for key, sweep in zip(keys, sweeps, strict=True)}


def _title(sweep: Sweep, sweeps: Iterable[Sweep]) -> str:
    """Returns a sweep's title, with what sets it apart from the others of that title."""
    alike = [other for other in sweeps if (other.title, other.backend) == (sweep.title, sweep.backend)]
    own, *others = ({**s.case, "machine": s.identity["machine"], "timer": s.identity["timer"]} for s in (sweep, *alike))
    apart = [f"{name}={value}" for name, value in own.items() if any(other.get(name) != value for other in others)]
    return f"{sweep.title} ({', '.join(apart)})" if apart else sweep.title


@recorded(lambda comparison: "" if comparison.passed else str(comparison))
def compare(
    old: workspace.PathLike,
    new: workspace.PathLike,
    *,
    tolerance: float | None = None,
    storage: str | Sequence[str] | None = None,
) -> Comparison:
    """Compare the times, verdicts and errors of two results folders. `passed` is false if `new` has regressed.

    A case is slower if the gap between the 95% intervals of the two winners, of the two defaults, or of the old winner
    on both sides, is more than `tolerance`, a fraction: by default 0.1 for measured times, and 0.01 for modelled ones.
    `storage` is the URL that both were tuned with, or one for each. A URL may also stand in a folder's place.
    """
    tolerance = None if tolerance is None else _TOLERANCE.parse("tolerance", tolerance)
    if not (old and new):
        raise InputError("Name both results folders; one is blank.")
    urls = [storage] if isinstance(storage, str) else list(storage or ())
    if len(urls) > 2:
        raise InputError("Give one storage for both folders, or one for each.")
    old_url, new_url = (urls[0], urls[-1]) if urls else (None, None)
    shared = bool(urls) and old_url == new_url
    old_name, before = _latest(old, old_url, shared)
    new_name, after = _latest(new, new_url, shared)
    if not before.keys() & after.keys():
        firsts = [(old_name, next(iter(before.values()))), (new_name, next(iter(after.values())))]
        examples = (f"{name} has {sweep.title} on {sweep.identity['machine']}" for name, sweep in firsts)
        raise InputError(f"No case was tuned in both folders on the same back end and machine: {'; '.join(examples)}.")
    rows = []
    for key, sweep in (before | after).items():
        pair = before.get(key), after.get(key)
        status, reason = _judge(*pair, tolerance)
        old_us, new_us = (side.best.time_us if side and side.best else None for side in pair)
        old_study, new_study = (side.study if side else None for side in pair)
        title = _title(sweep, (before | after).values())
        outcome = status, old_us, new_us, f"{reason} {sweep.not_judged}".strip()
        rows.append(Row(title, sweep.backend, sweep.time_source, *outcome, old_study, new_study, sweep.chip))
    return Comparison(old_name, new_name, rows)
