"""Runs the search against times recorded in the T4 format, which grades a sampler without building anything."""

import gzip
import json
import re
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from bn3dlab import workspace
from bn3dlab.core.case import config_text
from bn3dlab.core.errors import InputError, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.progress import progress_bar
from bn3dlab.core.text import decode
from bn3dlab.tuning.sampler import DEFAULT_SAMPLER, SpaceSampler, check_sampler, sampler_name
from bn3dlab.tuning.sweep import T4_WORDS, Trial

MAX_BYTES = 2**29  # unpacked
SHIPPED = workspace.SHIPPED / "tuning_results/spaces"
_STATUSES = {word: status for status, word in reversed(T4_WORDS.items())}  # each word's first
# Kernel Tuner writes these where a time would be.
_WORDS = {"InvalidConfig": "infeasible", "CompilationFailedConfig": "build", "RuntimeFailedConfig": "crash"}
_MICROSECONDS = {
    "s|sec|seconds?": 1e6,
    "ms|mill?isec(ond)?s?": 1e3,
    "[uµμ]s|microsec(ond)?s?": 1,
    "ns|nanosec(ond)?s?": 1e-3,
}


@dataclass(frozen=True)
class RecordedSpace:
    """The points of a T4 file, with their times."""

    file: Path
    trials: list[Trial]  # the legal points, each once
    first: list[dict[str, Any]]  # the default and the baseline, in a file of ours
    recorded_as: str | None  # "measured" or "modelled", if the file says


def _load(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            data = (gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB, unpacked, for a T4 file.")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    text = decode(data, file)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None


def _scale(unit: Any) -> float:
    for pattern, microseconds in _MICROSECONDS.items():
        if re.fullmatch(pattern, str(unit).strip().lower()):
            return microseconds
    raise InputError(f"its time has the unknown unit {unit!r}")


def _trial(result: dict[str, Any], file_unit: Any) -> Trial:
    # Optuna's categories must be plain values, so a list becomes its JSON text.
    config: dict[str, Any] = {
        name: json.dumps(value) if isinstance(value, list | dict) else value
        for name, value in result["configuration"].items()
    }
    invalidity = str(result.get("invalidity") or "correct").strip().lower()
    if invalidity not in _STATUSES:
        raise InputError(f"its invalidity is {invalidity!r}; T4 has {', '.join(_STATUSES)}")
    if invalidity != "correct":
        return Trial(config, _STATUSES[invalidity], reason=f"recorded as {invalidity}")
    measured = {str(each["name"]).lower(): each for each in result.get("measurements") or []}
    if "time" in measured:
        value, unit = measured["time"]["value"], measured["time"].get("unit")
    elif "time" not in (objectives := result.get("objectives") or ["time"]):
        raise InputError(f"its objective is {', '.join(map(str, objectives))}, and only times can be replayed")
    else:
        value, unit = (result.get("times") or {}).get("runtimes"), None
    if isinstance(value, list) and value:
        value = fmean(value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    # Kernel Tuner also marks a failure with 1e20 or the largest float.
    if type(value) not in (int, float) or not 0 < value < 1e20:
        return Trial(config, _WORDS.get(str(value), "crash"), reason=f"recorded with the time {value!r}")
    if result.get("correctness") == 0:
        return Trial(config, "wrong", reason="recorded with correctness 0")
    return Trial(config, "ok", value * _scale(unit or file_unit))


def read_t4(name: workspace.PathLike) -> RecordedSpace:
    """Reads a T4 file, plain or gzipped, or the named one of the spaces that come with bn3dlab."""
    file = Path(name).expanduser()
    shipped = {path.name.removesuffix("_T4.json.gz"): path for path in SHIPPED.glob("*.gz")}
    if not file.exists():
        if str(name) not in shipped:
            names = ", ".join(sorted(shipped))
            raise InputError(f"{file.absolute()} does not exist. The spaces that come with bn3dlab: {names}.")
        file = shipped[str(name)]
    document = _load(file)
    if not isinstance(document, dict) or not isinstance(document.get("results"), list):
        raise InputError(f"{file} is not a T4 file: it has no list of `results`.")
    metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    points: dict[frozenset[Any], Trial] = {}
    knobs = None
    for number, result in enumerate(document["results"], 1):
        try:
            trial = _trial(result, metadata.get("timeunit") or "ms")
            if (knobs := knobs or trial.config.keys()) != trial.config.keys() or not knobs:
                raise InputError(f"its knobs are {[*trial.config]}, and the first result's are {[*knobs]}")
        except InputError as error:
            raise InputError(f"{file}, result {number}: {error}.") from None
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise InputError(f"{file}, result {number}: {cause}.") from None
        key = frozenset(trial.config.items())
        if trial.status != "infeasible" and (key not in points or points[key].status != "ok"):
            points[key] = trial
    if not any(trial.status == "ok" for trial in points.values()):
        raise InputError(f"{file} has no correct result with a time.")
    trials = list(points.values())
    first = []
    with suppress(KeyError, TypeError):
        for role in ("default", "baseline"):
            first += [trial.config for trial in trials if trial.config == metadata["bn3dlab"][role]["config"]]
    source = metadata.get("time_source")
    return RecordedSpace(file, trials, first, source if source in ("measured", "modelled") else None)


@dataclass(frozen=True)
class Replay:
    """The course of one search through a recorded space."""

    space: RecordedSpace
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
        """Returns, after each trial, the optimum's time over the best so far."""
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
            "best": self.best and self.best.to_dict(),
            "optimum": self.optimum.to_dict(),
            "fraction_of_optimum": self.progress()[-1],
            "proposal_ms": self.proposal_ms,
            "trials": [trial.to_dict() for trial in self.trials],
        }

    def __repr__(self) -> str:
        def line(trial: Trial | None) -> str:
            return f"{trial.time_us:.1f} µs  {config_text(trial.config)}" if trial else "no trial was correct"

        source = f", recorded as {self.space.recorded_as}" if self.space.recorded_as else ""
        return (
            f"{self.space.file.name}: {len(self.trials)} of {len(self.space.trials):,} points with {self.sampler}, "
            f"seed {self.seed}; times are replayed{source}\nBest:     {line(self.best)}\n"
            f"Optimum:  {line(self.optimum)}\nThat is {self.progress()[-1]:.3f} of the optimum's speed."
        )


def _search(space: RecordedSpace, trials: int, seed: int, method: Any) -> Replay:
    budget = whole_number("trials", trials, 1)
    seed = whole_number("seed", seed, 0)
    sampler = SpaceSampler([trial.config for trial in space.trials], space.first, seed, method)
    recorded = {frozenset(trial.config.items()): trial for trial in space.trials}
    visited: list[Trial] = []
    start = time.perf_counter()
    for _ in range(min(budget, len(recorded))):
        visited.append(recorded[frozenset(sampler.propose(visited).items())])
    return Replay(space, sampler_name(method), seed, visited, (time.perf_counter() - start) / len(visited) * 1e3)


@recorded(lambda replayed: "")
def replay(t4_file: workspace.PathLike, *, trials: int = 100, seed: int = 0, sampler: Any = DEFAULT_SAMPLER) -> Replay:
    """Run the search of `tune` on the times in a T4 file. A point recorded as failed uses up a trial."""
    return _search(read_t4(t4_file), trials, seed, sampler)


def convergence(
    t4_file: workspace.PathLike, samplers: Sequence[Any], *, trials: int, seeds: int, progress: bool = True
) -> pd.DataFrame:
    """Return a row for each sampler, seed and trial, with the fraction of the optimum's speed reached by then."""
    space = read_t4(t4_file)
    rows = []
    runs = [(check_sampler(method), seed) for method in samplers for seed in range(whole_number("seeds", seeds, 1))]
    for method, seed in progress_bar(runs, "search", progress):
        run = _search(space, trials, seed, method)
        for number, fraction in enumerate(run.progress(), 1):
            rows.append({"sampler": run.sampler, "seed": seed, "trial": number, "fraction_of_optimum": fraction})
    return pd.DataFrame(rows)
