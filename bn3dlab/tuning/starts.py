"""The configurations that a sweep tries first, after the default and the baseline."""

import time
from collections.abc import Sequence
from pathlib import Path

from optuna.trial import FrozenTrial

from bn3dlab.core.case import Config
from bn3dlab.tuning import table
from bn3dlab.tuning.sampler import SpaceSampler
from bn3dlab.tuning.trials import TrialRunner

_EACH = 3
_MODELLED_TRIALS, _MODELLED_SECONDS = 30, 120


def warm_starts(runner: TrialRunner, space: Sequence[Config], results: Path, seed: int) -> list[Config]:
    """The winners of similar tuned cases and, on a card, the emulator's fastest."""
    starts = table.nearest(results, runner.kernel)[:_EACH]
    return starts + (_emulators_fastest(runner, space, starts, seed) if runner.kernel.backend.name == "npu" else [])


def _emulators_fastest(runner: TrialRunner, space: Sequence[Config], starts: list[Config], seed: int) -> list[Config]:
    kernel = runner.kernel
    unseen = [name for name, knob in kernel.knobs.items() if not knob.modelled]
    points = [config for config in space if all(config[name] == space[0][name] for name in unseen)]
    sampler = SpaceSampler(points, [space[0], *starts], seed)
    trials: list[FrozenTrial] = []
    deadline = time.monotonic() + _MODELLED_SECONDS
    while len(trials) < min(_MODELLED_TRIALS, len(points)) and time.monotonic() < deadline:
        config = sampler.propose(trials)
        trials.append(sampler.outcome(config, runner.model(config)))
    ranked = sorted((trial for trial in trials[1:] if trial.value), key=lambda trial: trial.value or 0)
    return [trial.params for trial in ranked[:_EACH]]
