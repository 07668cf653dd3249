"""Picks the winner: the fastest trials are timed again, in turn with the default."""

from collections.abc import Sequence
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
    """Of two that are equally fast, the one with fewer changes comes first."""
    return trial.time_us or 0, sum(trial.config[name] != value for name, value in default.items())


def final(runner: TrialRunner, trials: Sequence[Trial]) -> tuple[dict[str, list[Retimed]], list[Trial]]:
    """The times by role, none if no trial is left; and the trials that were ok at first but failed here."""
    baseline, unexplained = runner.kernel.tiler.baseline, 0
    demoted: list[Trial] = []
    extra = [runner.run(baseline)] if baseline and all(trial.config != baseline for trial in trials) else []
    ranked = sorted((t for t in [*trials, *extra] if t.status == "ok"), key=partial(_rank, runner.kernel.tiler.default))
    while ranked:
        named = [trial for trial in ranked if trial.config in (runner.kernel.tiler.default, baseline)]
        challengers = [trial for trial in ranked if trial.config != runner.kernel.tiler.default][:_FINALISTS]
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
    def retime(trials: list[Trial], rounds: int) -> list[Retimed]:
        exact = runner.kernel.backend.is_exact
        samples = [[trial.time_us or 0] for trial in trials] if exact else runner.retime(trials, rounds)
        return [Retimed(trial.config, times) for trial, times in zip(trials, samples, strict=True)]

    if len(challengers) > 1:
        heat = sorted(
            zip(retime(challengers, _HEAT_ROUNDS), challengers, strict=True),
            key=lambda pair: median(pair[0].samples_us),
        )
        challengers = [trial for timed, trial in heat if not beats(heat[0][0], timed)]
    # Fresh rounds: the samples that chose the first challenger are biased in its favour.
    timed = retime(challengers + [trial for trial in named if trial not in challengers], _FINAL_ROUNDS)
    roles = {"default": runner.kernel.tiler.default, "baseline": runner.kernel.tiler.baseline}
    found = {role: [next((t for t in timed if t.config == c), Retimed(c, []))] for role, c in roles.items() if c}
    (default,) = found["default"]
    best = timed[0] if not default.samples_us or beats(timed[0], default) else default
    # The heat can be wrong. A finalist that clearly beats both its choice and the default takes over.
    for other in timed:
        if beats(other, best) and (not default.samples_us or beats(other, default)):
            best = other
    return {**found, "best": [_simplest(runner, best)], "finalists": timed}


def _simplest(runner: TrialRunner, best: Retimed) -> Retimed:
    """With each knob that has no effect back at its default, so that none gets credit for the gain."""
    tiler, config = runner.kernel.tiler, best.config
    for name, value in tiler.default.items():
        plainer = config | {name: value}
        if plainer == config or not tiler.allows(plainer):
            continue
        same_variant = tiler.signature(plainer) == tiler.signature(config)
        if same_variant or (runner.kernel.backend.is_exact and runner.run(plainer).time_us == best.time_us):
            config = plainer
    return best if config == best.config else Retimed(config, best.samples_us, best.config)
