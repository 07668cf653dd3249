"""Picks the winner: the fastest trials are timed again, in turn with the default."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from bn3dlab.core.case import Config
from bn3dlab.core.errors import CheckFailed
from bn3dlab.tuning.sweep import Retimed, Trial, beats
from bn3dlab.tuning.trials import Failure, TrialRunner

_FINALISTS = 5
_HEAT_ROUNDS, _FINAL_ROUNDS = 15, 31
_ATTEMPTS = 3


def _rank(default: Config, trial: Trial) -> tuple[float, int]:
    """Orders trials by their time, and equally fast ones by their number of changes."""
    return trial.time_us or 0, sum(trial.config[name] != value for name, value in default.items())


def run_finals(runner: TrialRunner, trials: Sequence[Trial]) -> tuple[dict[str, list[Retimed]], list[Trial]]:
    """Returns the times by role, none if no trial is left; and the trials that were ok at first but failed here."""
    default, baseline = runner.goal.default, runner.goal.baseline
    unexplained = 0
    demoted: list[Trial] = []
    extra = [runner.run(baseline)] if baseline and all(trial.config != baseline for trial in trials) else []
    ranked = sorted((t for t in [*trials, *extra] if t.status == "ok"), key=partial(_rank, default))
    while ranked:
        named = [trial for trial in ranked if trial.config in (default, baseline)]
        challengers = [trial for trial in ranked if trial.config != default][:_FINALISTS]
        try:
            return _contest(runner, challengers, named), demoted
        except Failure as failure:
            # The rounds are interleaved, so each must run alone to show whose fault it was.
            suspects = [trial for trial in ranked if trial in challengers + named]
            failed = [t for t in (runner.run(s.config, rounds=_FINAL_ROUNDS) for s in suspects) if t.status != "ok"]
            unexplained += not failed
            if unexplained == _ATTEMPTS:
                raise CheckFailed(f"The finalists fail when timed in turn, though none does alone. {failure}") from None
            demoted += failed
            ranked = [trial for trial in ranked if all(trial.config != other.config for other in failed)]
    return {}, demoted


def _contest(runner: TrialRunner, challengers: list[Trial], named: list[Trial]) -> dict[str, list[Retimed]]:
    goal, exact = runner.goal, runner.goal.backend.is_exact
    if len(challengers) > 1 and not exact:
        heat = sorted(
            zip(runner.retime(challengers, _HEAT_ROUNDS), challengers, strict=True),
            key=lambda pair: median(pair[0].samples_us),
        )
        challengers = [trial for timed, trial in heat if not beats(heat[0][0], timed)]
    # Fresh rounds: the samples that chose the first challenger are biased in its favour.
    timed = runner.retime(challengers + [trial for trial in named if trial not in challengers], _FINAL_ROUNDS)
    if exact:
        timed = _test_modelled_gains(runner, timed)
    roles = {"default": goal.default, "baseline": goal.baseline}
    found = {
        role: [next((t for t in timed if t.config == c), Retimed(c, []))] for role, c in roles.items() if c is not None
    }
    (default,) = found["default"]
    best = timed[0] if not default.samples_us or beats(timed[0], default) else default
    # The heat can be wrong. A finalist that clearly beats both its choice and the default takes over.
    for other in timed:
        if beats(other, best) and (not default.samples_us or beats(other, default)):
            best = other
    return {**found, "best": [_simplest(runner, best)], "finalists": timed}


def _test_modelled_gains(runner: TrialRunner, timed: list[Retimed]) -> list[Retimed]:
    """Tries the modelled gains, largest first, under every plausible set of constants, until one holds."""
    default = next((n for n, each in enumerate(timed) if each.config == runner.goal.default), None)
    if default is None:
        return timed
    timed = list(timed)
    for n in [n for n, each in enumerate(timed) if beats(each, timed[default])]:
        timed[default] = runner.time_under_uncertainty(timed[default])
        timed[n] = runner.time_under_uncertainty(timed[n])
        if beats(timed[n], timed[default]):
            break
    return timed


def _simplest(runner: TrialRunner, best: Retimed) -> Retimed:
    """Returns the winner with each knob that has no effect back at its default, so that none gets the credit."""
    goal = runner.goal
    for name, value in goal.default.items():
        config = best.config | {name: value}
        if config == best.config or not goal.allows(config):
            continue
        parts = [replace(part, config=own) for part, (_, own) in zip(best.parts, goal.split(config), strict=False)]
        plainer = replace(best, config=config, tried_as=best.tried_as or best.config, parts=parts)
        if goal.signatures(config) == goal.signatures(best.config) or _is_modelled_alike(runner, plainer):
            best = plainer
    return best


def _is_modelled_alike(runner: TrialRunner, timed: Retimed) -> bool:
    """Tells whether the model gives this configuration the very times that it has taken over from another."""
    if not runner.goal.backend.is_exact or runner.run(timed.config).time_us != timed.time_us:
        return False
    return not timed.plausible_us or runner.time_under_uncertainty(timed).plausible_us == timed.plausible_us
