"""Proposes the next point of a finite, constrained space, from the trials so far."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseGASampler, BaseSampler

from bn3dlab.core.case import Array, Config
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning import surrogate
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.storage import quiet
from bn3dlab.tuning.sweep import Trial

Point = Mapping[str, Any]
DEFAULT_SAMPLER = "bayes"
_OPTUNA: dict[str, Callable[..., BaseSampler]] = {
    "tpe": optuna.samplers.TPESampler,
    "nsga2": lambda seed: optuna.samplers.NSGAIISampler(population_size=10, seed=seed),
    "gp": optuna.samplers.GPSampler,
}
SAMPLERS = (DEFAULT_SAMPLER, "random", *_OPTUNA)
_RANDOM_STARTS = 8
_OPTUNA_LEADERS = 25  # TPE sets at most so many against the rest
# These bound the cost of a proposal, whatever the sizes of the space and the study.
_MAX_CANDIDATES, _MAX_MODELLED = 5000, 150
_LATE_CANDIDATES = 2000  # once the trials outnumber those that are modelled
_RANDOM_POINTS, _LEADERS, _NEIGHBOURS = 200, 3, 60
_MOST_CATEGORIES = 256  # every trial stores its distributions


def check_sampler(sampler: Any) -> str | BaseSampler:
    """Returns a known sampler's name, or the given one of Optuna's."""
    if isinstance(sampler, BaseSampler):
        return sampler
    if (name := str(sampler).strip().lower()) not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    # Optuna would import these only after its random start.
    if name == "gp" and (missing := [package for package in ("scipy", "torch") if not find_spec(package)]):
        raise InputError(f"The sampler gp needs packages that are not installed: pip install {' '.join(missing)}")
    return name


def sampler_name(sampler: Any) -> str:
    return type(sampler).__name__ if isinstance(sampler, BaseSampler) else str(check_sampler(sampler))


class SpaceSampler:
    """Proposes only the listed points, each once, starting with the nearest to each of `first`.

    A proposal depends on the seed and the trials so far alone, so a reopened study goes on as if it had never
    stopped. One of Optuna's samplers, as `method`, has its wish moved to the nearest point that is still untried.
    """

    def __init__(
        self,
        points: Sequence[Point],
        first: Sequence[Point] = (),
        seed: int = 0,
        method: Any = DEFAULT_SAMPLER,
        preferred: int | None = None,
    ) -> None:
        self._preferred = preferred  # the points from this one on come last
        self._points = points
        self._seed = seed
        self._method = check_sampler(method)
        values = {name: _ordered({point[name] for point in points}) for name in points[0]}
        self.distributions: dict[str, BaseDistribution] = {n: CategoricalDistribution(v) for n, v in values.items()}
        self._codes = {name: {value: n for n, value in enumerate(v)} for name, v in values.items() if len(v) > 1}
        self._grid = np.array([self._encode(point) for point in points], int)
        self._key = itemgetter(*values) if values else lambda point: ()
        self._index = {self._key(point): n for n, point in enumerate(points)}
        self._tables = [surrogate.distances(values[name]) for name in self._codes]
        self._first = [self._nearest(self._encode(point), np.arange(len(points))) for point in first]

    def _encode(self, point: Point) -> tuple[int, ...]:
        """Returns the index of each knob's value, or of the closest that the space has."""
        return tuple(
            codes[point[name] if point[name] in codes else _closest(codes, point[name])]
            for name, codes in self._codes.items()
        )

    def _nearest(self, wish: Sequence[int], among: Array) -> int:
        distance = np.zeros(len(among))
        for table, column, code in zip(self._tables, self._grid[among].T, wish, strict=True):
            distance += table.mean(axis=0)[code, column]
        return int(among[distance.argmin()])

    def propose(self, trials: Sequence[Trial]) -> dict[str, Any]:
        """Returns an untried point. A trial that is running or has failed takes its point too."""
        taken = {n: trial for trial in trials if (n := self._index.get(self._key(trial.config))) is not None}
        free = np.ones(len(self._points), bool)
        free[list(taken)] = False
        if not free.any():
            raise InputError(f"All {len(free)} points of the space have been tried.")
        rng = np.random.default_rng([self._seed, len(taken)])
        chosen = next((n for n in self._first if free[n]), None)
        if chosen is None:
            if self._preferred is not None and free[: self._preferred].any():
                free[self._preferred :] = False
            if self._method == DEFAULT_SAMPLER:
                chosen = self._most_promising(taken, np.flatnonzero(free), rng)
            elif self._method == "random":
                chosen = rng.choice(np.flatnonzero(free))
            else:
                chosen = self._nearest_to_wish(taken, np.flatnonzero(free), rng)
        return dict(self._points[chosen])

    def _most_promising(self, taken: Mapping[int, Trial], free: Array, rng: np.random.Generator) -> int:
        times = np.array([_time(trial) for trial in taken.values()])
        timed = np.isfinite(times)
        if len(taken) < _RANDOM_STARTS or timed.sum() < 2:
            return int(rng.choice(free))
        # Speed, not time: the slowest points would take up the whole fit, and how slow they are does not matter.
        scores = np.where(timed, times[timed].min() / np.where(timed, times, 1), 0)
        # A point that is running, or has failed, counts as middling: that keeps the search off it and no more.
        scores[~timed] = np.percentile(scores[timed], 25)
        order = _thinned(np.argsort(-scores, kind="stable"), _MAX_MODELLED * 2 // 3, rng)
        seen = self._grid[np.array(list(taken))[order]]
        free = rng.permutation(free)  # so that a tie falls by the seed
        most = _MAX_CANDIDATES if len(taken) <= _MAX_MODELLED else _LATE_CANDIDATES
        if len(free) > most:
            changes = (self._grid != seen[0]).sum(axis=1, dtype=np.uint16)[free]
            free = np.append(free[np.argsort(changes, kind="stable")[: most // 2]], free[: most // 2])
        return int(free[surrogate.expected_improvement(self._tables, seen, scores[order], self._grid[free]).argmax()])

    def _nearest_to_wish(self, taken: Mapping[int, Trial], free: Array, rng: np.random.Generator) -> int:
        # Seeded anew each time: with one seed, Optuna's samplers repeat their points when a study is reopened.
        method = self._method
        sampler = _OPTUNA[method](seed=int(rng.integers(2**31))) if isinstance(method, str) else method
        with quiet():
            study = optuna.create_study(sampler=sampler)
            timed = {n: _time(trial) for n, trial in taken.items() if trial.time_us is not None}
            if isinstance(method, str):  # one of the caller's own sees them all
                kept = set(_thinned(np.array(sorted(timed, key=timed.__getitem__)), _OPTUNA_LEADERS, rng).tolist())
                timed = {n: time for n, time in timed.items() if n in kept}
            for n, time in timed.items():
                if isinstance(sampler, BaseGASampler):  # without generations, it would never leave its random start
                    study.enqueue_trial(dict(self._points[n]))
                    asked = study.ask(self.distributions)
                    sampler.get_trial_generation(study, study.get_trials(deepcopy=False)[-1])
                    study.tell(asked, time)
                else:
                    params = dict(self._points[n])
                    study.add_trial(optuna.create_trial(value=time, params=params, distributions=self.distributions))
            try:
                wish = self._encode(study.ask(self.distributions).params)
            except ImportError as error:
                raise InputError(f"The sampler {method} needs a package that is not installed: {error}") from None
        return self._nearest(wish, rng.permutation(free))


class UnlistedSampler:
    """Searches a space too large to list, by a few hundred random points and neighbours of the fastest trials."""

    def __init__(self, goal: Goal, first: Sequence[Config], seed: int, method: Any) -> None:
        self._goal = goal
        self._seed = seed
        self._method = check_sampler(method)
        self._values = goal.values
        self._key = itemgetter(*self._values)
        self._first = [config for config in first if all(config[name] in own for name, own in self._values.items())]
        self.distributions = {name: _distribution(values) for name, values in self._values.items()}

    def propose(self, trials: Sequence[Trial]) -> Config:
        tried = set(map(self._key, (trial.config for trial in trials)))
        if waiting := [config for config in self._first if self._key(config) not in tried]:
            return waiting[0]
        rng, names = np.random.default_rng([self._seed, len(trials)]), list(self._values)
        ranked = np.argsort([trial.time_us or math.inf for trial in trials], kind="stable")
        pool = [self._changed(self._goal.default, names, rng) for _ in range(_RANDOM_POINTS)]
        if self._method != "random":
            for leader in (trials[n] for n in ranked[:_LEADERS] if trials[n].time_us):
                start = {name: leader.config[name] for name in names}
                pool += [self._changed(start, rng.choice(names, rng.integers(1, 3)), rng) for _ in range(_NEIGHBOURS)]
        fresh = [config for key, config in {self._key(c): c for c in pool}.items() if key not in tried]
        legal = [config for config in fresh if self._goal.has_constants or self._goal.allows(config)]
        told = [trials[n] for n in sorted(_thinned(ranked, _MAX_MODELLED * 2 // 3, rng))]
        points = [{name: trial.config[name] for name in names} for trial in told] + (legal or fresh)
        return SpaceSampler(points, (), self._seed, self._method).propose(told)

    def _changed(self, config: Config, names: Any, rng: np.random.Generator) -> Config:
        return config | {str(name): self._values[name][rng.integers(len(self._values[name]))] for name in names}


Sampler = SpaceSampler | UnlistedSampler


def sampler_for(goal: Goal, space: Space, first: Sequence[Config], seed: int, method: Any = DEFAULT_SAMPLER) -> Sampler:
    """Returns the sampler that suits a goal's space, listed or not."""
    if not (space.legal or space.refused):
        return UnlistedSampler(goal, first, seed, method)
    return SpaceSampler([*space.legal, *space.refused], first, seed, method, preferred=len(space.legal))


def _distribution(values: list[Any]) -> BaseDistribution:
    if len(values) > _MOST_CATEGORIES and all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values))
    return CategoricalDistribution(values)


def _thinned(ranked: Array, leaders: int, rng: np.random.Generator) -> Array:
    """Returns the leaders and a sample of the rest, so that a proposal costs no more as a study grows."""
    if len(ranked) <= _MAX_MODELLED:
        return ranked
    return np.append(ranked[:leaders], rng.choice(ranked[leaders:], _MAX_MODELLED - leaders, replace=False))


def _closest(values: Iterable[Any], wish: Any) -> Any:
    return min(values, key=lambda value: math.inf if None in (value, wish) else abs(value - wish))


def _ordered(values: set[Any]) -> list[Any]:
    return sorted(values, key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))


def _time(trial: Trial) -> float:
    return math.inf if (value := trial.time_us) is None else max(value, 1e-12)
