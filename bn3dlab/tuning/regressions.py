"""Decides whether a case's new sweep is slower or less correct than its old one."""

import json

from bn3dlab.core.case import config_text
from bn3dlab.core.timing import median_interval
from bn3dlab.tuning.retimed import Retimed
from bn3dlab.tuning.sweep import FAULTS, Sweep, Trial

# A sweep's interval holds the noise within its own rounds. Another day's clock and memory placement come on top.
# A model has no noise, but two searches may stop at different points of a plateau.
TOLERANCES = {"measured": 0.10, "modelled": 0.01}
# An error has grown if it passes this multiple of the old one by this share of its limit. Another seed does less.
_ERROR_FACTOR, _ERROR_SHARE = 1.5, 1 / 32
_CORRECT = ("ok", "pruned")
_FAULTS = (*FAULTS, "build")


def _key(config: object) -> str:
    return json.dumps(config, sort_keys=True)


def _fault(trial: Trial, remark: str) -> str:
    return f"{config_text(trial.config)} has status {trial.status}, {remark}. {trial.reason.partition(chr(10))[0]}"


def _new_faults(old: Sweep, new: Sweep) -> tuple[str, str]:
    """One that the change is to blame for; and one that the old sweep may have had too, had it gone as far."""
    before, remark = {_key(trial.config): trial.status for trial in old.trials}, ""
    for number, trial in enumerate(new.trials):
        was = before.get(_key(trial.config))
        if was in _CORRECT and trial.status in (*_FAULTS, "timeout"):
            return _fault(trial, "and was correct"), ""
        if was is None and trial.status in _FAULTS and trial.status not in before.values():
            if number < len(old.trials) and old.identity != new.identity:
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
            if now.max_units[name] > _ERROR_FACTOR * then.max_units[name] + _ERROR_SHARE * now.limit_units[name]:
                grew = f"from {then.max_units[name]:.3g} to {now.max_units[name]:.3g} units"
                return f"The largest error of {name} grew {grew}, with {config_text(now.config)}."
    return ""


def _best_within(sweep: Sweep, budget: int) -> Retimed:
    """The winner, had the sweep stopped after so many trials."""
    assert sweep.best
    early = [trial for trial in sweep.trials[:budget] if trial.status == "ok"]
    if not early or len(sweep.trials) <= budget or any(trial.config == sweep.winning_trial for trial in early):
        return sweep.best
    fastest = min(early, key=lambda trial: trial.time_us or 0)
    retimed = (each for each in sweep.finalists if each.config == fastest.config)
    return next(retimed, Retimed(fastest.config, [fastest.time_us or 0]))


def _slower_by(new: Retimed, old: Retimed) -> float:
    """At the least, given both intervals."""
    return median_interval(new.samples_us)[0] / median_interval(old.samples_us)[1] - 1


def _old_winner_again(old: Sweep, new: Sweep, margin: float) -> list[tuple[str, Retimed, Retimed]]:
    """With exact times on both sides. Not if the change trades it for a gain elsewhere: then the winners decide."""
    before, after = ({_key(t.config): t.time_us or 0 for t in each.trials if t.status == "ok"} for each in (old, new))
    traded = any(before[key] > after[key] * (1 + margin) for key in before.keys() & after.keys())
    if not old.best or new.time_source != "modelled" or traded or (key := _key(old.winning_trial)) not in after:
        return []
    return [(f"The old winner, {config_text(old.best.config)},", old.best, Retimed(old.best.config, [after[key]]))]


def _speed(old: Sweep, new: Sweep, margin: float) -> tuple[str, str]:
    assert new.best
    # More trials find faster winners, which is neither the change's merit nor its fault.
    budget, remarks = min(len(old.trials), len(new.trials)), []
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


def judge(old: Sweep | None, new: Sweep | None, tolerance: float | None) -> tuple[str, str]:
    """A status, and the reason."""
    if new is None:
        return "missing", "The new folder has no sweep of it on the same back end and machine."
    blamed, remark = _new_faults(old, new) if old else ("", "")
    if blamed or not new.best:
        return "worse", blamed or "The new sweep has no winner: it failed, or did not finish."
    if old is None:
        faults = [trial.status for trial in new.trials if trial.status in _FAULTS]
        return ("worse", f"A new case, with a trial of status {faults[0]}.") if faults else ("new", "")
    if reason := _grown_error(old, new):
        return "worse", reason
    if new.default_fault or (old.default and new.default and old.default.samples_us and not new.default.samples_us):
        return "worse", new.default_fault or "The default rule no longer runs."
    if not old.best:
        return "new", "The old sweep has no winner."
    status, reason = _speed(old, new, TOLERANCES[new.time_source] if tolerance is None else tolerance)
    return status, f"{reason} {remark}".strip()
