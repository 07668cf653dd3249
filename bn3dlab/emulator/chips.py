"""The table of chips, kernels/emulator/chips.toml."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from bn3dlab.core import workspace
from bn3dlab.core.errors import unknown

# Always the package's own: the runtime's entry points must match this release.
FOLDER = workspace.SHIPPED / "kernels" / "emulator"


@dataclass(frozen=True)
class Chip:
    name: str
    arch: str
    cores: int
    ub_bytes: int
    l2_bytes: int
    constants: Mapping[str, float] = field(repr=False, compare=False)  # every number in its row

    @property
    def row(self) -> str:
        """For the runtime, whose strtod would read a decimal point by the locale."""
        return "".join(f" {name}={round(value * 1e6)}e-6" for name, value in self.constants.items())


def _chip(name: str, row: dict[str, Any]) -> Chip:
    constants = dict(row["fitted"])
    for key, value in row.items():
        if isinstance(value, list):
            constants |= {f"{key}.{index}": item for index, item in enumerate(value)}
        elif isinstance(value, int | float):
            constants[key] = value
    return Chip(name, row["arch"], row["cores"], row["ub_bytes"], row["l2_bytes"], constants)


_TABLE = workspace.read_toml(FOLDER / "chips.toml", 1)
CHIPS: Mapping[str, Chip] = MappingProxyType(
    {name: _chip(name, row) for name, row in _TABLE.items() if name != "version"}
)


def find_chip(name: str) -> Chip:
    if (key := str(name).strip().lower()) not in CHIPS:
        raise unknown("chip", name, CHIPS)
    return CHIPS[key]
