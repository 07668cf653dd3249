"""Reads a kernel's knobs.toml."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab.core.errors import InputError, unknown, whole_number
from bn3dlab.core.workspace import read_toml

FORMAT_VERSION = 1
_FIELDS = ("help", "define", "values", "range", "default", "modelled")


@dataclass(frozen=True)
class Knob:
    name: str
    help: str
    define: str | None  # the macro of a compile-time knob
    values: tuple[int, ...]  # those that a search tries
    range: tuple[int, int] | None  # those that a caller may pass, if more than `values`
    default: int
    modelled: bool  # False if the cost model cannot see its effect

    def check(self, value: Any) -> int:
        number = whole_number(f"The knob {self.name}", value, *(self.range or (-(2**63),)))
        if self.range is None and number not in self.values:
            raise InputError(f"The knob {self.name} must be one of {list(self.values)}, not {number}.")
        return number


def read_knobs(path: Path, cores: int) -> tuple[dict[str, Knob], list[str]]:
    """The knobs, and the chips that the kernel is limited to, if any."""
    content = read_toml(path, FORMAT_VERSION)
    try:
        for name in content.keys() - {"version", "chips", "knobs"}:
            raise unknown("table", name, ["chips", "knobs"])
        chips = content.get("chips", [])
        if not isinstance(chips, list):
            raise InputError('chips must be a list, such as ["ascend950"].')
        tables = content.get("knobs")
        if not isinstance(tables, dict) or not tables:
            raise InputError("Expected at least one table such as [knobs.tile].")
        knobs = {name: _knob(name, table, cores) for name, table in tables.items()}
        macros = [knob.define for knob in knobs.values() if knob.define]
        if len(set(macros)) < len(macros):
            raise InputError(f"Two knobs define {max(macros, key=macros.count)}.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return knobs, chips


def _knob(name: str, table: Any, cores: int) -> Knob:
    if not isinstance(table, dict):
        raise InputError(f"knobs.{name} must be a table, written [knobs.{name}].")
    for field in table.keys() - set(_FIELDS):
        raise unknown(f"field of the knob {name}:", field, _FIELDS)
    for word in (name, table.get("define", name)):
        if not (isinstance(word, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", word)):
            raise InputError(f"{word!r} must be a C identifier: letters, digits and underscores.")

    def numbers(field: str) -> list[int]:
        if not isinstance(table.get(field), list) or not table[field]:
            raise InputError(f"The knob {name} needs `{field}`, a list of whole numbers.")
        return [whole_number(f"Each of {name}'s {field}", value, -(2**63)) for value in table[field]]

    values = (
        [cores, *(2**n for n in range(cores.bit_length()))] if table.get("values") == "cores" else numbers("values")
    )
    bounds = numbers("range") if "range" in table else None
    if bounds and (len(bounds) != 2 or not bounds[0] <= min(values) <= max(values) <= bounds[1]):
        raise InputError(f"The range of {name} must be [lowest, highest] and hold all its values.")
    span = (bounds[0], bounds[1]) if bounds else None
    default = table.get("default", values[0])
    modelled = table.get("modelled", True)
    if not isinstance(modelled, bool):
        raise InputError(f"`modelled` of the knob {name} must be true or false.")
    knob = Knob(
        name, str(table.get("help", "")), table.get("define"), tuple(sorted(set(values))), span, default, modelled
    )
    knob.check(default)
    return knob
