"""The configurations that a sweep tries first, after the default and the baseline."""

import time
from pathlib import Path

from optuna.trial import FrozenTrial

from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Config
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning.proposing import proposer_for
from bn3dlab.tuning.sampler import outcome
from bn3dlab.tuning.trials import TrialRunner

_EACH = 3
_MODELLED_TRIALS, _MODELLED_SECONDS = 30, 120


def warm_starts(runner: TrialRunner, space: Space, results: Path, seed: int) -> list[Config]:
    """The winners of similar tuned cases and, where a model foretells the back end, the model's fastest."""
    starts = tuned_table.nearest(results, runner.kernel)[:_EACH]
    return starts + (_models_fastest(runner, space, starts, seed) if runner.kernel.backend.model() else [])


def _models_fastest(runner: TrialRunner, space: Space, starts: list[Config], seed: int) -> list[Config]:
    tiler = runner.kernel.tiler
    if space.legal:
        unseen = [name for name, knob in tiler.knobs.items() if not knob.modelled]
        points = [config for config in space.legal if all(config[name] == space.legal[0][name] for name in unseen)]
        space = Space(len(points), points)
    proposer = proposer_for(tiler, space, [tiler.default, *starts], seed)
    trials: list[FrozenTrial] = []
    deadline = time.monotonic() + _MODELLED_SECONDS
    while len(trials) < min(_MODELLED_TRIALS, space.size) and time.monotonic() < deadline:
        config = proposer.propose(trials)
        trials.append(outcome(config, runner.model(config), proposer.distributions))
    ranked = sorted((trial for trial in trials[1:] if trial.value), key=lambda trial: trial.value or 0)
    return [trial.params for trial in ranked[:_EACH]]
