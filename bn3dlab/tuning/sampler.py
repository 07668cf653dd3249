"""An Optuna sampler for a finite, constrained space."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseGASampler, BaseSampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from bn3dlab.core.case import Array
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.tuning import surrogate
from bn3dlab.tuning.store.storage import quiet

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
_MAX_CANDIDATES, MAX_MODELLED = 5000, 150
_LATE_CANDIDATES = 2000  # once the trials outnumber those that are modelled


def check_sampler(sampler: Any) -> str | BaseSampler:
    if isinstance(sampler, BaseSampler):
        return sampler
    if (name := str(sampler).strip().lower()) not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    # Optuna would import these only after its random start.
    if name == "gp" and (missing := [package for package in ("scipy", "torch") if not find_spec(package)]):
        raise InputError(f"The sampler gp needs packages that are not installed: pip install {' '.join(missing)}")
    return name


class SpaceSampler(BaseSampler):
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
        self._points, self._seed, self._method = points, seed, check_sampler(method)
        values = {name: _ordered({point[name] for point in points}) for name in points[0]}
        self.distributions: dict[str, BaseDistribution] = {n: CategoricalDistribution(v) for n, v in values.items()}
        self._codes = {name: {value: n for n, value in enumerate(v)} for name, v in values.items() if len(v) > 1}
        self._grid = np.array([self._encode(point) for point in points], int)
        self._key = itemgetter(*values) if values else lambda point: ()
        self._index = {self._key(point): n for n, point in enumerate(points)}
        self._tables = [surrogate.distances(values[name]) for name in self._codes]
        self._first = [self._nearest(self._round(point), np.arange(len(points))) for point in first]

    def _encode(self, point: Point) -> tuple[int, ...]:
        return tuple(codes.get(point.get(name), -1) for name, codes in self._codes.items())

    def _round(self, point: Point) -> tuple[int, ...]:
        return tuple(
            codes[point[name] if point[name] in codes else _closest(codes, point[name])]
            for name, codes in self._codes.items()
        )

    def _nearest(self, wish: Sequence[int], among: Array) -> int:
        distance = np.zeros(len(among))
        for table, column, code in zip(self._tables, self._grid[among].T, wish, strict=True):
            distance += table.mean(axis=0)[code, column]
        return int(among[distance.argmin()])

    def propose(self, trials: Sequence[FrozenTrial]) -> dict[str, Any]:
        """A trial that is running or has failed takes its point too."""
        taken = {n: trial for trial in trials if (n := self._find(trial)) is not None}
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

    def _find(self, trial: FrozenTrial) -> int | None:
        try:
            return self._index.get(self._key(trial.params))
        except KeyError:  # it has no point yet
            return None

    def _most_promising(self, taken: Mapping[int, FrozenTrial], free: Array, rng: np.random.Generator) -> int:
        times = np.array([_time(trial) for trial in taken.values()])
        timed = np.isfinite(times)
        if len(taken) < _RANDOM_STARTS or timed.sum() < 2:
            return int(rng.choice(free))
        # Speed, not time: the slowest points would take up the whole fit, and how slow they are does not matter.
        scores = np.where(timed, times[timed].min() / np.where(timed, times, 1), 0)
        # A point that is running, or has failed, counts as middling: that keeps the search off it and no more.
        scores[~timed] = np.percentile(scores[timed], 25)
        order = thinned(np.argsort(-scores, kind="stable"), MAX_MODELLED * 2 // 3, rng)
        seen = self._grid[np.array(list(taken))[order]]
        free = rng.permutation(free)  # so that a tie falls by the seed
        most = _MAX_CANDIDATES if len(taken) <= MAX_MODELLED else _LATE_CANDIDATES
        if len(free) > most:
            changes = (self._grid != seen[0]).sum(axis=1, dtype=np.uint16)[free]
            free = np.append(free[np.argsort(changes, kind="stable")[: most // 2]], free[: most // 2])
        return int(free[surrogate.expected_improvement(self._tables, seen, scores[order], self._grid[free]).argmax()])

    def _nearest_to_wish(self, taken: Mapping[int, FrozenTrial], free: Array, rng: np.random.Generator) -> int:
        # Seeded anew each time: with one seed, Optuna's samplers repeat their points when a study is reopened.
        method = self._method
        sampler = _OPTUNA[method](seed=int(rng.integers(2**31))) if isinstance(method, str) else method
        with quiet():
            study = optuna.create_study(sampler=sampler)
            timed = {n: _time(trial) for n, trial in taken.items() if trial.value is not None}
            if isinstance(method, str):  # one of the caller's own sees them all
                kept = set(thinned(np.array(sorted(timed, key=timed.__getitem__)), _OPTUNA_LEADERS, rng).tolist())
                timed = {n: time for n, time in timed.items() if n in kept}
            for n, time in timed.items():
                if isinstance(sampler, BaseGASampler):  # without generations, it would never leave its random start
                    study.enqueue_trial(dict(self._points[n]))
                    asked = study.ask(self.distributions)
                    sampler.get_trial_generation(study, study.get_trials(deepcopy=False)[-1])
                    study.tell(asked, time)
                else:
                    study.add_trial(outcome(self._points[n], time, self.distributions))
            try:
                wish = self._encode(study.ask(self.distributions).params)
            except ImportError as error:
                raise InputError(f"The sampler {method} needs a package that is not installed: {error}") from None
        return self._nearest(wish, rng.permutation(free))

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self.propose(study.get_trials(deepcopy=False))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise InputError(f"{param_name} is not a knob of this space.")

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        trials = study.get_trials(deepcopy=False)
        if len(trials) >= len(self._points) and len({*map(self._find, trials)} - {None}) == len(self._points):
            with suppress(RuntimeError):  # outside Study.optimize there is no loop to stop
                study.stop()


def thinned(ranked: Array, leaders: int, rng: np.random.Generator) -> Array:
    """The leaders, and a sample of the rest, so that a proposal costs no more as a study grows."""
    if len(ranked) <= MAX_MODELLED:
        return ranked
    return np.append(ranked[:leaders], rng.choice(ranked[leaders:], MAX_MODELLED - leaders, replace=False))


def outcome(point: Point, time_us: float | None, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """A finished trial for `propose`, outside any study."""
    state = TrialState.COMPLETE if time_us else TrialState.FAIL
    return create_trial(state=state, value=time_us, params=dict(point), distributions=distributions)


def _closest(values: Iterable[Any], wish: Any) -> Any:
    return min(values, key=lambda value: math.inf if None in (value, wish) else abs(value - wish))


def _ordered(values: set[Any]) -> list[Any]:
    return sorted(values, key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))


def _time(trial: FrozenTrial) -> float:
    return math.inf if (value := trial.value) is None else max(value, 1e-12)
