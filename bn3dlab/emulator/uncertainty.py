"""Runs the cost model with other constants than those of chips.toml, and says how far a modelled time may be off."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

from bn3dlab.core.errors import InputError, StoreError, unknown
from bn3dlab.emulator import calibrated
from bn3dlab.emulator.chips import INTERVAL, find_chip

# In the environment, so that the processes which this one starts model alike.
_VARIABLE = "BN3DLAB_MODEL_CONSTANTS"
_LEEWAY = 100  # times beyond its bounds. Further out, a constant is a slip, and scheduling with it may take very long.
_FASTER_IF_MORE = ("l2_share", "rename_registers")
_SETS = 8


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


def overrides() -> dict[str, dict[str, float]]:
    """For each chip, the constants of its stored calibration, and on top those that `constants` has replaced."""
    try:
        stored = {chip: _checked(chip, each.constants) for chip, each in calibrated.in_use().items()}
    except InputError as error:
        raise StoreError(f"{calibrated.path()} cannot be used. {error} Correct it, or move it away.") from None
    replaced = _replaced()
    return {chip: stored.get(chip, {}) | replaced.get(chip, {}) for chip in sorted({*stored, *replaced})}


def in_force(chip: str = "ascend950", values: Mapping[str, float] | None = None) -> dict[str, float]:
    """Every constant of the chip as a run would take it now, with `values` on top."""
    found = find_chip(chip)
    return {**found.constants, **overrides().get(found.name, {}), **_checked(chip, values or {})}


@contextmanager
def constants(values: Mapping[str, float], chip: str = "ascend950") -> Iterator[None]:
    """Replaces uncertain constants for the block, in all threads and in the processes started meanwhile.

    Nothing is rebuilt. To give threads different constants, pass `constants=` to `run` or `emulate`.
    """
    name, table, before = find_chip(chip).name, _replaced(), os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = json.dumps({**table, name: table.get(name, {}) | _checked(name, values)}, sort_keys=True)
    try:
        yield
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before


def plausible(chip: str = "ascend950") -> list[dict[str, float]]:
    """Eight sets of constants that span the plausible range, about those in force.

    In each, a mechanism is at its slowest or its fastest. They are the rows of a Hadamard matrix, so any two
    mechanisms meet in all four combinations.
    """
    uncertain, now = find_chip(chip).uncertain, in_force(chip)
    columns = [*dict.fromkeys(entry.mechanism for entry in uncertain.values())]
    sets: list[dict[str, float]] = [{} for _ in range(_SETS)]
    for row, chosen in enumerate(sets):
        for name, entry in uncertain.items():
            slow = (row & (columns.index(entry.mechanism) + 1)).bit_count() % 2 == 0
            is_rate = "bytes_per_" in name or name in _FASTER_IF_MORE
            chosen[name] = now[name] * ((entry.low if slow == is_rate else entry.high) / entry.value)
    return sets


def interval(time_us: float) -> tuple[float, float]:
    """Where a card's time is expected, nine times in ten."""
    return time_us * INTERVAL[0], time_us * INTERVAL[1]


def interval_text(time_us: float) -> str:
    digits = max(0, 2 - math.floor(math.log10(time_us))) if time_us > 0 else 0
    low, high = interval(time_us)
    return f"{low:.{digits}f} to {high:.{digits}f}"
