"""The table of chips, native/emulator/chips.toml, with what the fit has written beside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from bn3dlab import workspace
from bn3dlab.core.errors import unknown
from bn3dlab.toolchain.cann import chip_of

# Always the package's own: the runtime's entry points must match this release.
FOLDER = workspace.NATIVE / "emulator"
FITTED = FOLDER / "fitted.toml"
# Not in chips.toml, since any change there sets aside users' calibrations and studies.
_GM_BYTES = {"ascend950": 128 << 30, "ascend910b": 64 << 30}


@dataclass(frozen=True)
class Uncertain:
    """A constant of the cost model, with the range in which a real card's may lie."""

    value: float
    low: float
    high: float
    origin: str  # "physical", "cited" or "fitted"
    mechanism: str
    bounds: tuple[float, float]  # which no fit leaves


def words(constants: Mapping[str, float]) -> str:
    """Returns the constants as text for the runtime, with no decimal point, which strtod would read by the locale."""
    return "".join(f" {name}={round(value * 1e6)}e-6" for name, value in constants.items())


@dataclass(frozen=True)
class Chip:
    name: str
    arch: str
    cores: int
    ub_bytes: int
    l2_bytes: int
    gm_bytes: int
    constants: Mapping[str, float] = field(repr=False, compare=False)  # every number in its row
    uncertain: Mapping[str, Uncertain] = field(default_factory=dict, repr=False, compare=False)


def _uncertain(entry: dict[str, Any], mechanism: str, fitted: list[float] | None) -> Uncertain:
    origin = next(name for name in ("physical", "cited", "fitted") if name in entry)
    if origin == "fitted":
        bounds = entry[origin]
        value, low, high = fitted or (math.sqrt(bounds[0] * bounds[1]), *bounds)
    else:
        value, (low, high) = entry[origin], entry["range"]
        bounds = low, high
    return Uncertain(value, low, high, origin, mechanism, (bounds[0], bounds[1]))


def _chip(name: str, row: dict[str, Any], fitted: dict[str, list[float]]) -> Chip:
    constants: dict[str, float] = {}
    uncertain: dict[str, Uncertain] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            uncertain |= {constant: _uncertain(entry, key, fitted.get(constant)) for constant, entry in value.items()}
        elif isinstance(value, list):
            constants |= {f"{key}.{index}": item for index, item in enumerate(value)}
        elif isinstance(value, int | float):
            constants[key] = value
    constants |= {constant: entry.value for constant, entry in uncertain.items()}
    return Chip(
        name, row["arch"], row["cores"], row["ub_bytes"], row["l2_bytes"], _GM_BYTES[name], constants, uncertain
    )


_TABLE = workspace.read_toml(FOLDER / "chips.toml", 2)
_FIT = workspace.read_toml(FITTED, 2)
CHIPS: Mapping[str, Chip] = MappingProxyType(
    {name: _chip(name, row, _FIT.get(name, {})) for name, row in _TABLE.items() if isinstance(row, dict)}
)
# In logarithms. `doubt` widens it, and nine in ten published times then lay inside, with their family out of the fit.
SPREAD: float = _FIT["spread"]


def find_chip(name: str) -> Chip:
    """Returns a chip by our name for it, or by a device's, such as Ascend910B2."""
    key = str(name).strip().lower()
    if (key := chip_of(key) or key) not in CHIPS:
        raise unknown("chip", name, CHIPS)
    return CHIPS[key]


def doubt(starting: float, guessed: float, *, spread: float = SPREAD) -> float:
    """Returns the factor by which a time may be off, from the shares that starting and little-known work have in it.

    Starting depends on what ran before. Little-known work may well take half or twice its modelled time.
    """
    return math.exp(spread * (1 + min(starting, 1))) * (1 + min(guessed, 1))


def interval_text(interval_us: Sequence[float]) -> str:
    low, high = interval_us
    digits = max(0, 2 - math.floor(math.log10(low * high) / 2)) if low > 0 else 0
    return f"{low:.{digits}f} to {high:.{digits}f}"
