"""Times small programs on the card, fits the cost model's constants to them, and stores those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bn3dlab import emulator, workspace
from bn3dlab.backends.npu import Npu
from bn3dlab.calibration.programs import SOURCE, Program
from bn3dlab.calibration.published import probes, published
from bn3dlab.calibration.solver import Measurement, fit, modelled
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BackendError, unknown, whole_number
from bn3dlab.core.progress import counter
from bn3dlab.core.text import table
from bn3dlab.emulator import calibrated
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators.tiler import Variant

_NO_CASE = Case("calibration", (1,), "fp32", "ND", {}, 0, {}, ())
_FEW_TILES = 6
_MOVED = 0.02  # a constant that changes by less is not listed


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
        """Over the programs that the fit saw, or over those that were kept from it."""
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
            if abs(own["after"] / own["before"] - 1) > _MOVED
        ]
        constants = ["", *table([["Constant", "before", "after"], *moved], range(1, 3))] if moved else []
        return "\n".join([f"Measured on {self.card}.", *table(errors, range(1, 5)), *constants, "", *self.notes])


def _shortened(program: Program) -> Program:
    """The fit models each program hundreds of times. Only the plain copies and sums must be long enough to fill L2."""
    computes = program.kernel in ("flagged", "queued") and program.work not in ("add", "adds")
    return replace(program, count=min(program.count, _FEW_TILES)) if computes else program


def _measure(card: Npu, programs: Mapping[str, Program], rounds: int) -> list[float]:
    elements = max(program.tensor_bytes for program in programs.values()) // 4 + 1
    with card.card.faults():
        tensors = [card.card.torch.ones(elements, device=card.card.device) for _ in range(3)]
    launch = card.launcher(Variant(_NO_CASE, SOURCE, {}, b"", []))
    calls = [partial(launch.with_tiling(program.tiling).enqueue, tensors) for program in programs.values()]
    return [median(times) for times in card.card.sample(calls, rounds)]


def _fitted(card: Npu, names: Sequence[str], rounds: int, progress: bool) -> Calibration:
    chip = str(card.chip)
    available = probes(chip, min(card.cores, find_chip(chip).cores))
    programs = {name: _shortened(program) for name, program in available.items()}
    held_out = {row.name for row in published(chip) if not row.fitted}
    with counter(2, 0, "step", progress) as bar:
        bar.set_description(f"timing {len(programs)} programs")
        measured = dict(
            zip(programs, map(Measurement, programs.values(), _measure(card, programs, rounds)), strict=True)
        )
        bar.update()
        seen = [each for name, each in measured.items() if name not in held_out]
        found = fit(chip, seen, names or None, progress=bar.set_description).constants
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
    rounds, file = whole_number("rounds", rounds, 1, 1000), calibrated.path(results)
    calibrated.read(file)  # a damaged file must not show only after the work
    try:
        card = Npu(chip)
    except BackendError as error:
        raise BackendError(
            f"calibrate needs a card. {error} Without one, --msprof takes times that you have."
        ) from None
    known = find_chip(str(card.chip)).uncertain
    for name in set(constants) - known.keys():
        raise unknown("constant of the cost model", name, known)
    result = _fitted(card, constants, rounds, progress)
    before, after = (sum(abs(program[key]) for program in result.programs) for key in ("error_before", "error_after"))
    if not store or after > before:
        return replace(result, notes=["Nothing was stored" + (", since the fit is no better." if store else ".")])
    earlier = calibrated.in_use().get(result.chip)
    values = (earlier.constants if earlier else {}) | {name: own["after"] for name, own in result.constants.items()}
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    calibrated.store(file, result.chip, calibrated.Stored(result.card, date, calibrated.model_of(result.chip), values))
    when = "from now on" if file == calibrated.path() else f"when BN3DLAB_RESULTS is {file.parent}"
    note = f"Stored in {file}. Modelled times of {result.chip} use it {when}; `bn3dlab calibrate --reset` ends that."
    return replace(result, file=file, notes=[note])
