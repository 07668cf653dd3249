"""Chooses the sampler for a kernel's space, and searches one that is too large to list."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from bn3dlab.core.case import Config
from bn3dlab.operators.tiler import Space, Tiler
from bn3dlab.tuning.joint_tiler import JointTiler
from bn3dlab.tuning.sampler import DEFAULT_SAMPLER, SpaceSampler

_RANDOM_POINTS, _LEADERS, _NEIGHBOURS = 200, 3, 60
_MOST_CATEGORIES = 256  # every trial stores its distributions


class UnlistedSampler:
    """For each proposal, lists a few hundred points: random ones, and the neighbours of the fastest trials."""

    def __init__(self, tiler: Tiler | JointTiler, first: Sequence[Config], seed: int, method: Any) -> None:
        self._tiler, self._seed, self._method = tiler, seed, method
        self._values = tiler.values
        self._first = [config for config in first if all(config[name] in own for name, own in self._values.items())]
        self.distributions = {name: _distribution(values) for name, values in self._values.items()}

    def propose(self, trials: Sequence[FrozenTrial]) -> Config:
        tried = [{name: trial.params[name] for name in self._values} for trial in trials]
        if waiting := [config for config in self._first if config not in tried]:
            return waiting[0]
        rng, names = np.random.default_rng([self._seed, len(trials)]), list(self._values)
        pool = [self._changed(self._tiler.default, names, rng) for _ in range(_RANDOM_POINTS)]
        if self._method != "random":
            timed = sorted((trial.value, n) for n, trial in enumerate(trials) if trial.value)
            for _, n in timed[:_LEADERS]:
                pool += [
                    self._changed(tried[n], rng.choice(names, rng.integers(1, 3)), rng) for _ in range(_NEIGHBOURS)
                ]
        fresh = [config for config in {tuple(c.values()): c for c in pool}.values() if config not in tried]
        legal = [config for config in fresh if self._tiler.allows(config)]
        return SpaceSampler([*tried, *(legal or fresh)], (), self._seed, self._method).propose(trials)

    def _changed(self, config: Config, names: Any, rng: np.random.Generator) -> Config:
        return config | {str(name): self._values[name][rng.integers(len(self._values[name]))] for name in names}


def _distribution(values: list[Any]) -> BaseDistribution:
    if len(values) > _MOST_CATEGORIES and all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values))
    return CategoricalDistribution(values)


Proposer = SpaceSampler | UnlistedSampler


def proposer_for(
    tiler: Tiler | JointTiler, space: Space, first: Sequence[Config], seed: int, method: Any = DEFAULT_SAMPLER
) -> Proposer:
    if not (space.legal or space.refused):
        return UnlistedSampler(tiler, first, seed, method)
    return SpaceSampler([*space.legal, *space.refused], first, seed, method, preferred=len(space.legal))
