"""Picks the winner: the fastest trials are timed again, in turn with the default."""

from collections.abc import Sequence
from functools import partial
from statistics import median

from bn3dlab.core.case import Config
from bn3dlab.core.errors import CheckFailed
from bn3dlab.operators.tiler import Tiler
from bn3dlab.tuning.joint_tiler import JointTiler
from bn3dlab.tuning.retimed import Retimed, beats
from bn3dlab.tuning.sweep import Trial
from bn3dlab.tuning.trials import Failure, TrialRunner

_FINALISTS = 5
_HEAT_ROUNDS, _FINAL_ROUNDS = 15, 31
_ATTEMPTS = 3


def _rank(default: Config, trial: Trial) -> tuple[float, int]:
    """Of two that are equally fast, the one with fewer changes comes first."""
    return trial.time_us or 0, sum(trial.config[name] != value for name, value in default.items())


def final(
    runner: TrialRunner, tiler: Tiler | JointTiler, trials: Sequence[Trial]
) -> tuple[dict[str, list[Retimed]], list[Trial]]:
    """The times by role, none if no trial is left; and the trials that were ok at first but failed here."""
    baseline, unexplained = tiler.baseline, 0
    demoted: list[Trial] = []
    extra = [runner.run(baseline)] if baseline and all(trial.config != baseline for trial in trials) else []
    ranked = sorted((t for t in [*trials, *extra] if t.status == "ok"), key=partial(_rank, tiler.default))
    while ranked:
        named = [trial for trial in ranked if trial.config in (tiler.default, baseline)]
        challengers = [trial for trial in ranked if trial.config != tiler.default][:_FINALISTS]
        try:
            return _contest(runner, tiler, challengers, named), demoted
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


def _contest(
    runner: TrialRunner, tiler: Tiler | JointTiler, challengers: list[Trial], named: list[Trial]
) -> dict[str, list[Retimed]]:
    exact = runner.kernel.backend.is_exact
    if len(challengers) > 1 and not exact:
        heat = sorted(
            zip(runner.retime(challengers, _HEAT_ROUNDS), challengers, strict=True),
            key=lambda pair: median(pair[0].samples_us),
        )
        challengers = [trial for timed, trial in heat if not beats(heat[0][0], timed)]
    # Fresh rounds: the samples that chose the first challenger are biased in its favour.
    timed = runner.retime(challengers + [trial for trial in named if trial not in challengers], _FINAL_ROUNDS)
    if exact:
        timed = _doubted(runner, timed, tiler.default)
    roles = {"default": tiler.default, "baseline": tiler.baseline}
    found = {
        role: [next((t for t in timed if t.config == c), Retimed(c, []))] for role, c in roles.items() if c is not None
    }
    (default,) = found["default"]
    best = timed[0] if not default.samples_us or beats(timed[0], default) else default
    # The heat can be wrong. A finalist that clearly beats both its choice and the default takes over.
    for other in timed:
        if beats(other, best) and (not default.samples_us or beats(other, default)):
            best = other
    return {**found, "best": [_simplest(runner, tiler, best)], "finalists": timed}


def _doubted(runner: TrialRunner, timed: list[Retimed], default_config: Config) -> list[Retimed]:
    """Tries the modelled gains, largest first, under every plausible set of constants, until one holds."""
    timed = list(timed)
    for at in [n for n, each in enumerate(timed) if each.config == default_config]:
        for n in [n for n, each in enumerate(timed) if beats(each, timed[at])]:
            timed[at] = timed[at] if timed[at].plausible_us else runner.doubt(timed[at])
            timed[n] = runner.doubt(timed[n])
            if beats(timed[n], timed[at]):
                break
    return timed


def _simplest(runner: TrialRunner, tiler: Tiler | JointTiler, best: Retimed) -> Retimed:
    """With each knob that has no effect back at its default, so that none gets credit for the gain."""
    for name, value in tiler.default.items():
        plainer = best.config | {name: value}
        if plainer != best.config and tiler.allows(plainer):
            same_variant = tiler.signature(plainer) == tiler.signature(best.config)
            if same_variant or (runner.kernel.backend.is_exact and _is_modelled_alike(runner, best, plainer)):
                best = runner.relabel(best, plainer)
    return best


def _is_modelled_alike(runner: TrialRunner, best: Retimed, config: Config) -> bool:
    if runner.run(config).time_us != best.time_us:
        return False
    return not best.plausible_us or runner.doubt(runner.relabel(best, config)).plausible_us == best.plausible_us
