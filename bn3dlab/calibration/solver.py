"""Gauss-Newton on the logarithms of times and constants, drawn towards a prior and kept within bounds."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bn3dlab.calibration.programs import Program
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.emulator.chips import find_chip
from bn3dlab.emulator.results import Launch
from bn3dlab.emulator.uncertainty import in_force

Floats = NDArray[np.float64]
_STEP = 0.08  # for a derivative: wide enough to see over whole cycles and registers
_SPREADS = 4  # standard deviations of the prior, between a constant's bounds
_COPYING = ("pipe", "latency", "memory")


@dataclass(frozen=True)
class Measurement:
    program: Program
    time_us: float
    pipe: str | None = None  # whose busy time this is; None for the task's duration
    scale: float = 1  # what was timed does so many times the program's work
    noise: float = 0.03  # as a share: how closely the model can be expected to meet it

    def read(self, launch: Launch) -> float:
        if self.pipe:
            return launch.pipes[self.pipe].busy_us * self.scale
        return launch.fixed_us + (launch.time_us - launch.fixed_us) * self.scale


@dataclass(frozen=True)
class Fit:
    constants: dict[str, float]
    ranges: dict[str, tuple[float, float]]  # two standard deviations each way, within the bounds
    before: list[float]  # for each measurement, modelled / measured - 1
    after: list[float]


def modelled(
    chip: str, measurements: Sequence[Measurement], constants: Mapping[str, float] | None = None
) -> list[float]:
    launches = {program: program.model(chip, constants) for program in {each.program for each in measurements}}
    return [each.read(launches[each.program]) for each in measurements]


class Problem:
    """A point is the logarithms of the constants, and an error the logarithm of modelled over measured."""

    def __init__(
        self, chip: str, measurements: Sequence[Measurement], centre: Mapping[str, float], leeway: float = 1
    ) -> None:
        self.chip, self.measurements, self.names = chip, measurements, list(centre)
        entries = [find_chip(chip).uncertain[name] for name in centre]
        self.centre = np.log(list(centre.values()))
        low, high = np.log([entry.bounds for entry in entries]).T
        self.low, self.high = low - math.log(leeway), high + math.log(leeway)
        self.firmness = (_SPREADS / (self.high - self.low)) ** 2
        self.noise = np.array([each.noise for each in measurements])
        self.touched = np.array(
            [[_touches(entry.mechanism, each.program) for entry in entries] for each in measurements]
        )

    def constants(self, point: Floats) -> dict[str, float]:
        return dict(zip(self.names, map(float, np.exp(point)), strict=True))

    def errors(self, point: Floats, rows: Sequence[int] | None = None) -> Floats:
        chosen = self.measurements if rows is None else [self.measurements[row] for row in rows]
        times = modelled(self.chip, chosen, self.constants(point))
        return np.array([math.log(time / each.time_us) for time, each in zip(times, chosen, strict=True)])

    def derivatives(self, point: Floats, errors: Floats) -> Floats:
        """Runs no program for a constant that cannot touch it, or has been seen not to."""
        slopes = np.zeros((len(errors), len(point)))
        for column in range(len(point)):
            rows = np.flatnonzero(self.touched[:, column]).tolist()
            step = _STEP if point[column] + _STEP <= self.high[column] else -_STEP
            moved = point + step * np.eye(len(point))[column]
            slopes[rows, column] = (self.errors(moved, rows) - errors[rows]) / step
        self.touched &= slopes != 0
        return slopes

    def loss(self, point: Floats, errors: Floats) -> float:
        """An error counts by its square up to the noise, and then by its size: no one figure can drag the fit."""
        return float(2 * np.sqrt(1 + (errors / self.noise) ** 2).sum() + self.firmness @ (point - self.centre) ** 2)

    def solve(self, point: Floats, errors: Floats, slopes: Floats, used: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """The best point if the errors were linear, by the `used` rows alone; and its standard deviations."""
        best = point.copy()
        for _ in range(30):
            now = errors + slopes @ (best - point)
            weights = used / self.noise**2 / np.sqrt(1 + (now / self.noise) ** 2)
            curvature = slopes.T @ (weights[:, None] * slopes) + np.diag(self.firmness)
            downhill = -slopes.T @ (weights * now) - self.firmness * (best - self.centre)
            free = ~(((best <= self.low) & (downhill < 0)) | ((best >= self.high) & (downhill > 0)))
            best[free] += np.linalg.solve(curvature[np.ix_(free, free)], downhill[free])
            best = np.clip(best, self.low, self.high)
        return best, np.sqrt(np.diag(np.linalg.inv(curvature)))

    def descend(self, point: Floats, rounds: int, progress: Callable[[str], None]) -> Fit:
        everything = np.ones(len(self.measurements), bool)
        errors = before = self.errors(point)
        for number in range(rounds):
            progress(f"round {number + 1} of {rounds}: median error {np.median(np.abs(np.expm1(errors))):.1%}")
            slopes, start = self.derivatives(point, errors), point
            for _ in range(3):  # the derivatives cost the most, so they serve for several steps
                target, deviations = self.solve(point, errors, slopes, everything)
                for share in (1, 0.4):
                    trial = point + share * (target - point)
                    if self.loss(trial, found := self.errors(trial)) < self.loss(point, errors):
                        point, errors = trial, found
                        break
                else:
                    break
            if np.abs(point - start).max() < 0.01:
                break
        low, high = (np.exp(np.clip(point + way * deviations, self.low, self.high)).tolist() for way in (-2, 2))
        ranges = dict(zip(self.names, zip(low, high, strict=True), strict=True))
        return Fit(self.constants(point), ranges, np.expm1(before).tolist(), np.expm1(errors).tolist())


def _touches(mechanism: str, program: Program) -> bool:
    if mechanism == "vector":
        return program.work != "nothing"
    return program.kernel != "resident" or mechanism not in _COPYING


def fit(
    chip: str,
    measurements: Sequence[Measurement],
    names: Collection[str] | None = None,
    *,
    rounds: int = 3,
    progress: Callable[[str], None] = lambda text: None,
) -> Fit:
    """Fits the named constants, by default all the uncertain ones, to a card's times.

    It starts from those in force, and keeps one that the times do not tell. Another card than the published ones may
    lie outside the bounds, so these are three times as wide each way.
    """
    found, now = find_chip(chip), in_force(chip)
    for name in set(names or ()) - found.uncertain.keys():
        raise unknown("constant of the cost model", name, found.uncertain)
    if not measurements or rounds < 1 or not all(0 < each.time_us < math.inf for each in measurements):
        raise InputError("A fit needs at least one round and one measurement, and times that are above 0 and finite.")
    problem = Problem(found.name, measurements, {name: now[name] for name in names or found.uncertain}, leeway=3)
    return problem.descend(problem.centre, rounds, progress)
