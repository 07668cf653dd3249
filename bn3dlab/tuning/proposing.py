"""Chooses the sampler for a kernel's space, and searches one that is too large to list."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from bn3dlab.core.case import Config
from bn3dlab.operators.tiler import Space, Tiler
from bn3dlab.tuning.joint_tiler import JointTiler
from bn3dlab.tuning.sampler import DEFAULT_SAMPLER, MAX_MODELLED, SpaceSampler, thinned

_RANDOM_POINTS, _LEADERS, _NEIGHBOURS = 200, 3, 60
_MOST_CATEGORIES = 256  # every trial stores its distributions


class UnlistedSampler:
    """For each proposal, lists a few hundred points: random ones, and the neighbours of the fastest trials."""

    def __init__(self, tiler: Tiler | JointTiler, first: Sequence[Config], seed: int, method: Any) -> None:
        self._tiler, self._seed, self._method = tiler, seed, method
        self._values = tiler.values
        self._key = itemgetter(*self._values)
        self._first = [config for config in first if all(config[name] in own for name, own in self._values.items())]
        self.distributions = {name: _distribution(values) for name, values in self._values.items()}

    def propose(self, trials: Sequence[FrozenTrial]) -> Config:
        tried = set(map(self._key, (trial.params for trial in trials)))
        if waiting := [config for config in self._first if self._key(config) not in tried]:
            return waiting[0]
        rng, names = np.random.default_rng([self._seed, len(trials)]), list(self._values)
        ranked = np.argsort([trial.value or math.inf for trial in trials], kind="stable")
        pool = [self._changed(self._tiler.default, names, rng) for _ in range(_RANDOM_POINTS)]
        if self._method != "random":
            for leader in (trials[n] for n in ranked[:_LEADERS] if trials[n].value):
                start = {name: leader.params[name] for name in names}
                pool += [self._changed(start, rng.choice(names, rng.integers(1, 3)), rng) for _ in range(_NEIGHBOURS)]
        fresh = [config for key, config in {self._key(c): c for c in pool}.items() if key not in tried]
        legal = [config for config in fresh if self._tiler.allows(config)]
        told = [trials[n] for n in sorted(thinned(ranked, MAX_MODELLED * 2 // 3, rng))]
        points = [{name: trial.params[name] for name in names} for trial in told] + (legal or fresh)
        return SpaceSampler(points, (), self._seed, self._method).propose(told)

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
