"""Runs the search against recorded times, which grades a sampler without building anything."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

import pandas as pd
from optuna.trial import FrozenTrial

from bn3dlab import workspace
from bn3dlab.core.case import config_text
from bn3dlab.core.errors import whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.progress import progress_bar
from bn3dlab.tuning import t4
from bn3dlab.tuning.sampler import DEFAULT_SAMPLER, SpaceSampler, check_sampler, outcome
from bn3dlab.tuning.sweep import Trial


@dataclass(frozen=True)
class Replay:
    space: t4.Space
    sampler: str
    seed: int
    trials: list[Trial]
    proposal_ms: float  # the mean, on this machine

    @property
    def optimum(self) -> Trial:
        return min(self.space.trials, key=lambda trial: trial.time_us or float("inf"))

    @property
    def best(self) -> Trial | None:
        return min((trial for trial in self.trials if trial.time_us), key=lambda t: t.time_us or 0, default=None)

    def progress(self) -> list[float]:
        """After each trial, the optimum's time over the best so far."""
        optimum = self.optimum.time_us or 0
        return list(accumulate((optimum / trial.time_us if trial.time_us else 0 for trial in self.trials), max))

    def to_dict(self) -> dict[str, Any]:
        return {
            "file": str(self.space.file),
            "time_source": "replayed",
            "recorded_as": self.space.recorded_as,
            "sampler": self.sampler,
            "seed": self.seed,
            "points": len(self.space.trials),
            "best": self.best and asdict(self.best),
            "optimum": asdict(self.optimum),
            "fraction_of_optimum": self.progress()[-1],
            "proposal_ms": self.proposal_ms,
            "trials": [asdict(trial) for trial in self.trials],
        }

    def __repr__(self) -> str:
        def line(trial: Trial | None) -> str:
            if trial is None:
                return "no trial was correct"
            return f"{trial.time_us:.1f} µs  {config_text(trial.config)}"

        source = f", recorded as {self.space.recorded_as}" if self.space.recorded_as else ""
        return (
            f"{self.space.file.name}: {len(self.trials)} of {len(self.space.trials):,} points with {self.sampler}, "
            f"seed {self.seed}; times are replayed{source}\nBest:     {line(self.best)}\n"
            f"Optimum:  {line(self.optimum)}\nThat is {self.progress()[-1]:.3f} of the optimum's speed."
        )


def _search(space: t4.Space, trials: int, seed: int, method: Any) -> Replay:
    budget, seed, method = whole_number("trials", trials, 1), whole_number("seed", seed, 0), check_sampler(method)
    sampler = SpaceSampler([trial.config for trial in space.trials], space.first, seed, method)
    recorded = {frozenset(trial.config.items()): trial for trial in space.trials}
    visited, told, seconds = list[Trial](), list[FrozenTrial](), list[float]()
    for _ in range(min(budget, len(recorded))):
        start = time.perf_counter()
        config = sampler.propose(told)
        seconds.append(time.perf_counter() - start)
        visited.append(recorded[frozenset(config.items())])
        told.append(outcome(config, visited[-1].time_us, sampler.distributions))
    return Replay(
        space, method if isinstance(method, str) else type(method).__name__, seed, visited, fmean(seconds) * 1e3
    )


@recorded(lambda replayed: "")
def replay(t4_file: workspace.PathLike, *, trials: int = 100, seed: int = 0, sampler: Any = DEFAULT_SAMPLER) -> Replay:
    """The search of `tune`, with each time looked up in a T4 file. A point recorded as failed uses up a trial."""
    return _search(t4.read(t4_file), trials, seed, sampler)


def convergence(
    t4_file: workspace.PathLike, samplers: Sequence[Any], *, trials: int, seeds: int, progress: bool = True
) -> pd.DataFrame:
    """One row for each sampler, seed and trial, with the fraction of the optimum's speed reached by then."""
    space, rows = t4.read(t4_file), []
    runs = [(check_sampler(method), seed) for method in samplers for seed in range(whole_number("seeds", seeds, 1))]
    for method, seed in progress_bar(runs, "search", progress):
        run = _search(space, trials, seed, method)
        for number, fraction in enumerate(run.progress(), 1):
            rows.append({"sampler": run.sampler, "seed": seed, "trial": number, "fraction_of_optimum": fraction})
    return pd.DataFrame(rows)
