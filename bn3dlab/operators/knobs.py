"""A kernel's knobs, and the knobs.toml that lists them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from bn3dlab.core.errors import InputError, unknown, whole_number
from bn3dlab.workspace import read_toml

FORMAT_VERSION = 1
ANY_WHOLE_NUMBER = (-(2**63), 2**63 - 1)
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_Number = Annotated[int, msgspec.Meta(ge=ANY_WHOLE_NUMBER[0], le=ANY_WHOLE_NUMBER[1])]


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Any, ...]  # those that a search tries
    default: Any
    define: str | None = None  # the macro of a compile-time knob
    range: tuple[int, int] | None = None  # those that a caller may pass, if more than `values`
    modelled: bool = True  # False if the cost model cannot see its effect

    def check(self, value: Any) -> Any:
        if all(type(each) is int for each in self.values):
            value = whole_number(f"The knob {self.name}", value, *(self.range or ANY_WHOLE_NUMBER))
        if self.range:
            return value
        if value not in self.values:
            raise InputError(f"The knob {self.name} must be one of {list(self.values)}, not {value!r}.")
        return self.values[self.values.index(value)]


class _KnobTable(msgspec.Struct):
    values: Annotated[list[_Number], msgspec.Meta(min_length=1)] | Literal["cores"]
    help: Any = ""
    define: str | None = None
    range: tuple[_Number, _Number] | None = None
    default: _Number | None = None
    modelled: bool = True


class _KnobsFile(msgspec.Struct):
    version: int
    knobs: Annotated[dict[str, dict[str, Any]], msgspec.Meta(min_length=1)]
    chips: list[str] = []


def _convert(table: dict[str, Any], kind: Any, what: str) -> Any:
    for name in table.keys() - set(kind.__struct_fields__):
        raise unknown(f"field of {what}:", name, kind.__struct_fields__)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"In {what}: {error}.") from None


def read_knobs(path: Path, cores: int) -> tuple[dict[str, Knob], list[str]]:
    """The knobs, and the chips that the kernel is limited to, if any."""
    content = read_toml(path, FORMAT_VERSION)
    try:
        file = _convert(content, _KnobsFile, "the file")
        knobs = {
            name: _knob(name, _convert(table, _KnobTable, f"the knob {name}"), cores)
            for name, table in file.knobs.items()
        }
        macros = [knob.define for knob in knobs.values() if knob.define]
        if len(set(macros)) < len(macros):
            raise InputError(f"Two knobs define {max(macros, key=macros.count)}.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return knobs, file.chips


def _knob(name: str, table: _KnobTable, cores: int) -> Knob:
    for word in (name, name if table.define is None else table.define):
        if not IDENTIFIER.fullmatch(word):
            raise InputError(f"{word!r} must be a C identifier: letters, digits and underscores.")
    values = [cores, *(2**n for n in range(cores.bit_length()))] if table.values == "cores" else table.values
    if table.range and not table.range[0] <= min(values) <= max(values) <= table.range[1]:
        raise InputError(f"The range of {name} must be [lowest, highest] and hold all its values.")
    default = values[0] if table.default is None else table.default
    knob = Knob(name, tuple(sorted(set(values))), default, table.define, table.range, table.modelled)
    knob.check(default)
    return knob
