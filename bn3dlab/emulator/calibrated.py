"""The cost model's constants in force: those of chips.toml, under a card's calibration.json and a caller's own."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Annotated

import msgspec

from bn3dlab import workspace
from bn3dlab.core.errors import InputError, StoreError, unknown
from bn3dlab.core.files import parse_stored, write_atomically
from bn3dlab.emulator.chips import FITTED, FOLDER, find_chip
from bn3dlab.toolchain.build import digest

FORMAT_VERSION = 1
CHECKS = "4"  # the version of the emulator's rules
# In the environment, so that the processes which this one starts model alike.
_VARIABLE = "BN3DLAB_MODEL_CONSTANTS"
_LEEWAY = 100  # times beyond its bounds. Further out, a constant is a slip, and scheduling with it may take very long.
_FASTER_IF_MORE = ("l2_share", "rename_registers")
_SETS = 8
_FORMER = workspace.read_toml(FOLDER / "former.toml", 1)


class Stored(msgspec.Struct, frozen=True):
    """One chip's constants, as `calibrate` fitted them to a card."""

    card: str
    date: str
    model: str  # the model that the constants belong to
    constants: dict[str, Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]]


class _File(msgspec.Struct):
    version: int
    chips: dict[str, Stored]


def model_of(chip: str) -> str:
    """Returns a digest of the chip's own constants, since those that were not fitted shape those that were."""
    return digest(dict(find_chip(chip).constants))


def path(results: workspace.PathLike | None = None) -> Path:
    return workspace.results_folder(results) / "calibration.json"


def read(file: Path) -> dict[str, Stored]:
    return parse_stored(file.read_bytes(), file, _File, FORMAT_VERSION).chips if file.exists() else {}


def store(file: Path, chip: str, calibration: Stored | None) -> None:
    """Stores a chip's calibration, or removes it if that is None. The other chips keep theirs."""
    from filelock import FileLock

    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        chips = {name: each for name, each in {**read(file), chip: calibration}.items() if each}
        write_atomically(file, msgspec.json.format(msgspec.json.encode(_File(FORMAT_VERSION, chips))) + b"\n")


def _former(chip: str, calibration: Stored) -> dict[str, float]:
    """Returns the constants on which an earlier release's calibration was fitted; none for any other."""
    return dict(_FORMER.get(chip, {}).get(calibration.model, {}))


def in_use() -> dict[str, Stored]:
    usable = {}
    for chip, calibration in read(file := path()).items():
        if calibration.model == model_of(chip) or _former(chip, calibration):
            usable[chip] = calibration
        else:
            message = f"{file} fits {chip} with another release's cost model, and is not used. Run `bn3dlab calibrate`."
            warnings.warn(message, stacklevel=1)
    return usable


def notes(chip: str) -> list[str]:
    """Returns the notes for any output that shows a modelled time."""
    if not (calibration := in_use().get(find_chip(chip).name)):
        return []
    note = f"The cost model is calibrated to {calibration.card}, on {calibration.date[:10]} ({path()})."
    if _former(find_chip(chip).name, calibration):
        note += " That release left out cold code and scalar arithmetic, so this time does. `calibrate` adds them."
    return [note]


def _checked(chip: str, values: Mapping[str, float]) -> dict[str, float]:
    known = find_chip(chip).uncertain
    for name, value in values.items():
        if name not in known:
            raise unknown("constant of the cost model", name, known)
        low, high = known[name].bounds[0] / _LEEWAY, known[name].bounds[1] * _LEEWAY
        if not isinstance(value, Real) or not low <= float(value) <= high:
            raise InputError(f"The constant {name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return {name: float(value) for name, value in values.items()}


def _replaced() -> dict[str, dict[str, float]]:
    try:
        return {chip: _checked(chip, row) for chip, row in json.loads(os.environ.get(_VARIABLE) or "{}").items()}
    except (json.JSONDecodeError, AttributeError):
        raise InputError(f"{_VARIABLE} must be a JSON object of chips, each an object of constants.") from None


def _overrides() -> dict[str, dict[str, float]]:
    """Returns for each chip the constants of its calibration, and on top those that `constants` has replaced."""
    try:
        stored = {chip: _former(chip, each) | _checked(chip, each.constants) for chip, each in in_use().items()}
    except InputError as error:
        raise StoreError(f"{path()} cannot be used. {error} Correct it, or move it away.") from None
    replaced = _replaced()
    return {chip: stored.get(chip, {}) | replaced.get(chip, {}) for chip in sorted({*stored, *replaced})}


def in_force(chip: str = "ascend950", values: Mapping[str, float] | None = None) -> dict[str, float]:
    """Returns every constant of the chip as a run would take it now, with `values` on top."""
    found = find_chip(chip)
    return {**found.constants, **_overrides().get(found.name, {}), **_checked(chip, values or {})}


@contextmanager
def constants(values: Mapping[str, float], chip: str = "ascend950") -> Iterator[None]:
    """Replaces uncertain constants for the block, in all threads and in the processes started meanwhile.

    Nothing is rebuilt. To give threads different constants, pass `constants=` to `run` or `emulate`.
    """
    name = find_chip(chip).name
    table = _replaced()
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = json.dumps({**table, name: table.get(name, {}) | _checked(name, values)}, sort_keys=True)
    try:
        yield
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before


def plausible(chip: str = "ascend950") -> list[dict[str, float]]:
    """Returns eight sets of constants that span the plausible range, about those in force.

    In each, a mechanism is at its slowest or its fastest. They are the rows of a Hadamard matrix, so any two
    mechanisms meet in all four combinations.
    """
    uncertain = find_chip(chip).uncertain
    now = in_force(chip)
    columns = [*dict.fromkeys(entry.mechanism for entry in uncertain.values())]
    sets: list[dict[str, float]] = [{} for _ in range(_SETS)]
    for row, chosen in enumerate(sets):
        for name, entry in uncertain.items():
            slow = (row & (columns.index(entry.mechanism) + 1)).bit_count() % 2 == 0
            is_rate = "bytes_per_" in name or name in _FASTER_IF_MORE
            if now[name]:  # else an earlier release's calibration has turned it off
                chosen[name] = now[name] * ((entry.low if slow == is_rate else entry.high) / entry.value)
    return sets


def identity(chip: str | None = None) -> dict[str, str]:
    """Returns what a study on sim depends on. Raise a version when a change moves a time, a value or a finding."""
    chips = digest((FOLDER / "chips.toml").read_bytes() + FITTED.read_bytes())
    found = {name: row for name, row in _overrides().items() if chip in (None, name)}
    replaced = {"emulator/constants": digest(found)} if found else {}
    return {"emulator/cost model": "3", "emulator/checks": CHECKS, "emulator/chips.toml": chips, **replaced}
