"""Times small programs on the card, fits the cost model's constants to them, and stores those."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bn3dlab import emulator, workspace
from bn3dlab.backends.npu import Npu
from bn3dlab.calibration.programs import SOURCE, Probe, probes, timings
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BackendError, InputError, whole_number
from bn3dlab.core.progress import counter
from bn3dlab.core.text import table
from bn3dlab.emulator import calibrated
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators.specs import require_known
from bn3dlab.operators.tiler import Variant

Floats = NDArray[np.float64]
_STEP = 0.08  # for a derivative: wide enough to see over whole cycles and registers
_SPREADS = 4  # standard deviations of the prior, between a constant's bounds
_ROUNDS = 3  # of derivatives
_COPYING = ("pipe", "latency", "memory")
_NO_CASE = Case("calibration", (1,), "fp32", "ND", {}, 0, {}, ())
_FEW_TILES = 6
_MOVED = 0.02  # a constant that changes by less is not listed


@dataclass(frozen=True)
class Measurement:
    program: Probe
    time_us: float
    pipe: str | None = None  # whose busy time this is; None for the task's duration
    scale: float = 1  # what was timed does so many times the program's work
    noise: float = 0.03  # as a share: how closely the model can be expected to meet it

    def read(self, launch: emulator.Launch) -> float:
        if self.pipe:
            return launch.pipes[self.pipe].busy_us * self.scale
        once = launch.fixed_us + launch.fetch_us
        return once + (launch.time_us - once) * self.scale


@dataclass(frozen=True)
class Fit:
    constants: dict[str, float]
    ranges: dict[str, tuple[float, float]]  # two standard deviations each way, within the bounds
    slopes: Floats  # of the errors, in the last round


def modelled(
    chip: str, measurements: Sequence[Measurement], constants: Mapping[str, float] | None = None
) -> list[float]:
    launches = {program: program.model(chip, constants) for program in {each.program for each in measurements}}
    return [each.read(launches[each.program]) for each in measurements]


class Problem:
    """A fit by Gauss-Newton, drawn towards a prior and kept within bounds.

    A point is the logarithms of the constants, and an error the logarithm of modelled over measured.
    """

    def __init__(
        self, chip: str, measurements: Sequence[Measurement], centre: Mapping[str, float], leeway: float = 1
    ) -> None:
        self.chip = chip
        self.measurements = measurements
        self.names = list(centre)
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
        """Returns the errors' slopes. It runs no program for a constant that cannot touch it, or was seen not to."""
        slopes = np.zeros((len(errors), len(point)))
        for column in range(len(point)):
            rows = np.flatnonzero(self.touched[:, column]).tolist()
            step = _STEP if point[column] + _STEP <= self.high[column] else -_STEP
            moved = point + step * np.eye(len(point))[column]
            slopes[rows, column] = (self.errors(moved, rows) - errors[rows]) / step
        self.touched &= slopes != 0
        return slopes

    def loss(self, point: Floats, errors: Floats) -> float:
        """Returns the loss. An error counts by its square only up to the noise, so no one figure drags the fit."""
        return float(2 * np.sqrt(1 + (errors / self.noise) ** 2).sum() + self.firmness @ (point - self.centre) ** 2)

    def solve(self, point: Floats, errors: Floats, slopes: Floats, used: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """Returns the best point if the errors were linear, by the `used` rows alone, and its standard deviations."""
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
        errors = self.errors(point)
        for number in range(rounds):
            progress(f"round {number + 1} of {rounds}: median error {np.median(np.abs(np.expm1(errors))):.1%}")
            slopes = self.derivatives(point, errors)
            start = point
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
        return Fit(self.constants(point), ranges, slopes)


def _touches(mechanism: str, program: Probe) -> bool:
    if mechanism == "vector":
        return program.work != "nothing"
    return program.kernel != "resident" or mechanism not in _COPYING


def fit(
    chip: str,
    measurements: Sequence[Measurement],
    names: Collection[str] = (),
    progress: Callable[[str], None] = lambda text: None,
) -> Fit:
    """Fits the named constants, by default all the uncertain ones, to a card's times.

    It starts from those in force, and keeps one that the times do not tell. Another card than the published ones may
    lie outside the bounds, so these are three times as wide each way.
    """
    now = emulator.in_force(chip)
    if not all(0 < each.time_us < math.inf for each in measurements):
        raise InputError("A fit needs times that are above 0 and finite.")
    # An earlier release's calibration turns some mechanisms off.
    start = {name: now[name] or find_chip(chip).constants[name] for name in names or find_chip(chip).uncertain}
    problem = Problem(chip, measurements, start, leeway=3)
    return problem.descend(problem.centre, _ROUNDS, progress)


def _spread(errors: Sequence[float]) -> dict[str, float]:
    return {"median": median(map(abs, errors)), "worst": max(map(abs, errors))}


@dataclass(frozen=True)
class Calibration:
    chip: str
    card: str
    programs: list[dict[str, Any]]  # each with its measured time, and the model's error before and after
    constants: dict[str, dict[str, float]]  # before and after
    file: Path | None = None  # None if nothing was stored
    notes: Sequence[str] = ()

    def errors(self, fitted: bool) -> dict[str, dict[str, float]]:
        """Returns the median and worst errors of the programs that the fit saw, or of those kept from it."""
        own = [program for program in self.programs if program["fitted"] == fitted]
        return {when: _spread([program[f"error_{when}"] for program in own]) for when in ("before", "after") if own}

    def to_dict(self) -> dict[str, Any]:
        errors = {"fitted": self.errors(True), "held_out": self.errors(False)}
        found = {"errors": errors, "constants": self.constants, "programs": self.programs}
        stored = {"stored": self.file is not None, "file": self.file and str(self.file), "notes": list(self.notes)}
        return {"version": calibrated.FORMAT_VERSION, "chip": self.chip, "card": self.card, **found, **stored}

    def __repr__(self) -> str:
        errors = [["The model's error", "median before", "after", "worst before", "after"]]
        for fitted, label in ((True, "fitted"), (False, "kept from the fit")):
            if own := self.errors(fitted):
                count = sum(program["fitted"] == fitted for program in self.programs)
                shares = (f"{own[when][kind]:.1%}" for kind in ("median", "worst") for when in ("before", "after"))
                errors.append([f"{count} programs {label}", *shares])
        moved = [
            [name, f"{own['before']:.4g}", f"{own['after']:.4g}"]
            for name, own in self.constants.items()
            if abs(own["after"] - own["before"]) > _MOVED * own["before"]
        ]
        constants = ["", *table([["Constant", "before", "after"], *moved], range(1, 3))] if moved else []
        return "\n".join([f"Measured on {self.card}.", *table(errors, range(1, 5)), *constants, "", *self.notes])


def _shortened(program: Probe) -> Probe:
    """Cuts a program to a few tiles, since the fit models it hundreds of times. Plain copies and sums must fill L2."""
    computes = program.kernel in ("flagged", "queued") and program.work not in ("add", "adds")
    return replace(program, count=min(program.count, _FEW_TILES)) if computes else program


def _measure(card: Npu, programs: Mapping[str, Probe], rounds: int) -> list[float]:
    elements = max(program.tensor_bytes for program in programs.values()) // 4 + 1
    with card.card.faults():
        tensors = [card.card.torch.ones(elements, device=card.card.device) for _ in range(3)]
    launch = card.launcher(Variant(_NO_CASE, SOURCE, {}, b"", []))
    calls = [partial(launch.with_tiling(program.tiling).enqueue, tensors) for program in programs.values()]
    return [median(times) for times in card.card.sample(calls, rounds)]


def _fitted(card: Npu, names: Collection[str], rounds: int, progress: bool) -> Calibration:
    chip = str(card.chip)
    available = probes(chip, min(card.cores, find_chip(chip).cores))
    programs = {name: _shortened(program) for name, program in available.items()}
    held_out = {row["name"] for row, _ in timings(chip) if row["use"] != "fit"}
    with counter(2, 0, "step", progress) as bar:
        bar.set_description(f"timing {len(programs)} programs")
        times = _measure(card, programs, rounds)
        measured = {name: Measurement(programs[name], time) for name, time in zip(programs, times, strict=True)}
        bar.update()
        seen = [each for name, each in measured.items() if name not in held_out]
        found = fit(chip, seen, names, progress=bar.set_description).constants
        bar.update()
    before, after = (modelled(chip, [*measured.values()], constants) for constants in (None, found))
    rows = [
        {"name": name, "fitted": name not in held_out, "measured_us": each.time_us}
        | {"error_before": old / each.time_us - 1, "error_after": new / each.time_us - 1}
        for (name, each), old, new in zip(measured.items(), before, after, strict=True)
    ]
    now = emulator.in_force(chip)
    changes = {name: {"before": now[name], "after": value} for name, value in found.items()}
    return Calibration(chip, card.card.name, rows, changes)


def calibrate(
    *,
    chip: str | None = None,
    constants: Sequence[str] = (),
    rounds: int = 5,
    store: bool = True,
    results: workspace.PathLike | None = None,
    progress: bool = True,
) -> Calibration:
    """Fits the named `constants`, by default all the uncertain ones, to the current card.

    Once stored, they shape every modelled time of that chip, and studies on sim start afresh. Each program is timed
    `rounds` times.
    """
    rounds = whole_number("rounds", rounds, 1, 1000)
    file = calibrated.path(results)
    calibrated.read(file)  # a damaged file must not show only after the work
    try:
        card = Npu(chip)
    except BackendError as error:
        raise BackendError(
            f"calibrate needs a card. {error} Without one, --msprof takes times that you have."
        ) from None
    require_known("constant of the cost model", constants, find_chip(str(card.chip)).uncertain)
    result = _fitted(card, constants, rounds, progress)
    before, after = (sum(abs(program[key]) for program in result.programs) for key in ("error_before", "error_after"))
    if not store or after > before:
        return replace(result, notes=["Nothing was stored" + (", since the fit is no better." if store else ".")])
    earlier = calibrated.in_use().get(result.chip)
    values = (earlier.constants if earlier else {}) | {name: own["after"] for name, own in result.constants.items()}
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    model = earlier.model if earlier and constants else calibrated.model_of(result.chip)  # gave the other constants
    calibrated.store(file, result.chip, calibrated.Stored(result.card, date, model, values))
    when = "from now on" if file == calibrated.path() else f"when BN3DLAB_RESULTS is {file.parent}"
    note = f"Stored in {file}. Modelled times of {result.chip} use it {when}; `bn3dlab calibrate --reset` ends that."
    return replace(result, file=file, notes=[note])
