"""What a project's op_host code declares, is asked and answers, and how that is read from the driver's JSON."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from bn3dlab.core.errors import DefinitionError, Infeasible
from bn3dlab.projects.host.sources import code

_OUR_NAMES = {"DT_FLOAT": "fp32", "DT_FLOAT16": "fp16", "DT_DOUBLE": "float64"}
_GE_NAMES = {ours: theirs for theirs, ours in _OUR_NAMES.items()}
_GE_NAMES |= {"float32": "DT_FLOAT", "bfloat16": "DT_BF16"}
_OPTIONAL, _REQUIRED = 1, 2  # of ops::Option
_KINDS: dict[int, Literal["optional", "dynamic"]] = {_OPTIONAL: "optional", 3: "dynamic"}
_SOC_NAMES = {"ascend910_95": "ascend950"}  # its name before release
_MOST_COLUMNS = 100_000
_Record = dict[str, Any]  # the settings that an OpDef has made, whichever they are
# By the number of ge::DataType.
_TYPES = {0: "float", 1: "half", 2: "int8_t", 3: "int32_t", 4: "uint8_t", 6: "int16_t", 7: "uint16_t", 8: "uint32_t"}
_TYPES |= {9: "int64_t", 10: "uint64_t", 11: "double", 12: "bool", 16: "complex64", 27: "bfloat16_t", 29: "int4b_t"}
_TYPES |= {33: "complex32", 34: "hifloat8_t", 35: "fp8_e5m2_t", 36: "fp8_e4m3fn_t", 37: "fp8_e8m0_t"}
_TYPES |= {40: "fp4x2_e2m1_t", 41: "fp4x2_e1m2_t"}
_OF_A_TENSOR = 100_000_000  # from here up, ASCENDC_TPL_INPUT and _OUTPUT: whatever dtype that tensor has
_LIST, _MIX = 1, 2
_CHOICE = re.compile(r"ASCENDC_TPL_(\w+?)_SEL\s*\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")


@dataclass(frozen=True)
class Parameter:
    """An input or an output. The dtypes and formats of all parameters are read column by column."""

    name: str
    kind: Literal["required", "optional", "dynamic"]
    dtypes: tuple[str, ...]
    formats: tuple[str, ...]
    by_value: bool = False  # the host code reads its values
    initial: float | None = None  # the runtime fills this output before the launch
    shape_by_kernel: bool = False  # OutputShapeDependOnCompute: the entry takes one more address, for the shapes


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str  # int, float, bool, str, list_int, list_float, list_bool or list_list_int
    required: bool
    default: Any = None


@dataclass(frozen=True)
class OpDef:
    """An operator's definition for one chip."""

    op_type: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: tuple[Attribute, ...]
    socs: tuple[str, ...]
    op_file: str | None = None
    op_interface: str | None = None


@dataclass(frozen=True)
class TensorDesc:
    shape: tuple[int, ...]
    dtype: str
    format: str = "ND"
    origin_shape: tuple[int, ...] | None = None
    origin_format: str | None = None
    value: NDArray[Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Call:
    """An operator's arguments. Each parameter has a sequence: empty if it is absent, and longer if it is dynamic."""

    inputs: Sequence[Sequence[TensorDesc]]
    outputs: Sequence[Sequence[TensorDesc]]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tiling:
    key: int
    blocks: int
    data: bytes
    workspaces: tuple[int, ...]  # as the project set them, so with the system's part
    template_arguments: tuple[str, ...] | None = None  # C++ text, where the project uses ASCENDC_TPL_*
    struct: str | None = None  # the class that REGISTER_TILING_DATA_CLASS names for this key
    local_memory_bytes: int = 0
    schedule_mode: int = 0
    template_struct: str | None = None  # the ASCENDC_TPL_TILING_STRUCT_SEL of these template arguments
    # CANN's functions for which ours gave an estimate. The emulator does not read their results; a card would.
    estimates: tuple[str, ...] = ()


class _Member(msgspec.Struct):
    type: str
    name: str
    offset: int
    bytes: int
    count: int  # 0 unless it is an array


class StructLayout(msgspec.Struct):
    name: str
    bytes: int
    fields: list[_Member]


class _Struct(msgspec.Struct):
    file: str
    layout: StructLayout


class _KeyField(msgspec.Struct):
    name: str
    kind: str
    bits: int
    values: list[int]


class KeyTemplate(msgspec.Struct):
    """An ASCENDC_TPL_ARGS_DECL: how a tiling key packs the template arguments of the kernel's entry."""

    file: str
    fields: list[_KeyField]


class Description(msgspec.Struct):
    """The driver's answer to "describe"."""

    definition: _Record
    by_value: list[int]
    structs: list[_Struct]
    struct_uses: dict[str, str]  # by the operator's type, with or without a key
    templates: list[KeyTemplate]
    selections: dict[str, str]  # each file's ASCENDC_TPL_SEL, as text


class TileAnswer(msgspec.Struct):
    key: int
    blocks: int
    data: str  # in hexadecimal
    workspaces: tuple[int, ...]
    local_memory: int
    schedule_mode: int
    template: int  # the number of the one that packed the key, or -1
    estimates: tuple[str, ...]


class _Inferred(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]


class InferAnswer(msgspec.Struct):
    outputs: list[_Inferred]


def our_dtype(name: str) -> str:
    return _OUR_NAMES.get(name, name.removeprefix("DT_").lower())


def ge_dtype(name: str) -> str:
    return _GE_NAMES.get(name, f"DT_{name.upper()}")


def _value(kind: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_value(kind, item) for item in value]
    if value is not None and kind.endswith("float"):
        return float(str(np.float32(value)))  # 1e-6, as it was written
    return bool(value) if value is not None and kind.endswith("bool") else value


def _overlaid(common: _Record, chips: _Record) -> _Record:
    """Returns a parameter's settings on one chip, whose list replaces the common one of either sort."""
    replaced = [what for what in ("dtypes", "formats") if any(what in key for key in chips)]
    return {key: value for key, value in common.items() if not any(what in key for what in replaced)} | chips


def _columns(op_type: str, records: list[tuple[str, _Record]]) -> dict[tuple[int, str], tuple[str, ...]]:
    """Returns each parameter's dtypes and formats, column by column.

    DataType and Format lists go side by side; DataTypeList and FormatList multiply them; Follow copies.
    """
    cells = [(index, what) for index in range(len(records)) for what in ("dtypes", "formats")]
    own = [(index, what) for index, what in cells if f"{what}_of" not in records[index][1]]
    fixed = {(index, what): records[index][1][what] for index, what in own if records[index][1].get(what)}
    free = {(index, what): records[index][1].get(f"any_{what}") for index, what in own if (index, what) not in fixed}
    choices = {cell: values or ["ND" if cell[1] == "formats" else "DT_UNDEFINED"] for cell, values in free.items()}
    width = max(map(len, fixed.values()), default=1)
    for (index, what), values in fixed.items():
        if len(values) not in (1, width):
            name = records[index][0]
            raise DefinitionError(
                f"The OpDef of {op_type} lists {len(values)} {what} for {name}, and {width} elsewhere."
            )
    if width * math.prod(map(len, choices.values())) > _MOST_COLUMNS:
        raise DefinitionError(f"The OpDef of {op_type} has over {_MOST_COLUMNS:,} combinations of dtypes and formats.")
    rows = list(itertools.product(range(width), *choices.values()))
    columns = {cell: tuple(values[row[0] % len(values)] for row in rows) for cell, values in fixed.items()}
    columns |= {cell: tuple(row[place] for row in rows) for place, cell in enumerate(choices, 1)}
    names = [name for name, _ in records]
    for index, what in [cell for cell in cells if cell not in own] * 2:  # twice, for one that follows a later follower
        leader = records[index][1][f"{what}_of"]
        if leader not in names:
            raise DefinitionError(f"In the OpDef of {op_type}, {names[index]} follows {leader}, which is not there.")
        columns[index, what] = columns.get((names.index(leader), what), ())
    return columns


def op_def(op_type: str, chip: str, record: _Record, by_value: Collection[int]) -> OpDef:
    socs = {_SOC_NAMES.get(soc.lower(), soc.lower()): config for soc, config in record["socs"].items()}
    config = socs.get(chip, {})
    records = [
        (name, _overlaid(common, config.get(side, {}).get(name, {})))
        for side in ("inputs", "outputs")
        for name, common in record[side].items()
    ]
    columns = _columns(op_type, records)
    parameters = [
        Parameter(
            name,
            _KINDS.get(settings.get("kind", _REQUIRED), "required"),
            tuple(map(our_dtype, columns[index, "dtypes"])),
            columns[index, "formats"],
            bool(settings.get("by_value")) or index in by_value,
            float(settings["initial"]) if "initial" in settings else None,
            "shape_by_kernel" in settings,
        )
        for index, (name, settings) in enumerate(records)
    ]
    attributes = [
        Attribute(name, kind, settings.get("kind") != _OPTIONAL, _value(kind, settings.get("default")))
        for name, settings in record["attributes"].items()
        for kind in [settings.get("type", "int")]
    ]
    count = len(record["inputs"])
    sides = tuple(parameters[:count]), tuple(parameters[count:])
    entry = config.get("opFile.value"), config.get("opInterface.value")
    return OpDef(op_type, *sides, tuple(attributes), tuple(socs), *entry)


def _struct_lines(layout: StructLayout) -> Iterator[str]:
    """Yields a struct's C++, with its gaps spelt out: a nested struct lies at a multiple of 8 whatever its members."""
    yield f"struct {layout.name} {{"
    end = 0
    for member in [*layout.fields, None]:
        start = member.offset if member else layout.bytes
        if start > end:
            yield f"    uint8_t gap{end}_[{start - end}] = {{}};"
        if member:
            yield f"    {member.type} {member.name}{[member.count] if member.count else ''} = {{}};"
            end = start + member.bytes
    yield "};"
    if layout.bytes:
        yield f"static_assert(sizeof({layout.name}) == {layout.bytes});"


def struct_text(layouts: Mapping[str, StructLayout]) -> str:
    """Returns a header that declares the structs. A nested one that is not among them is CANN's, or the kernel's."""
    ordered: dict[str, StructLayout] = {}

    def add(name: str) -> None:
        if name in layouts and name not in ordered:
            for member in layouts[name].fields:
                add(member.type)
            ordered[name] = layouts[name]

    for name in layouts:
        add(name)
    lines = [line for layout in ordered.values() for line in _struct_lines(layout)]
    return "\n".join(['#include "kernel_tiling/kernel_tiling.h"', *lines, ""]) if lines else ""


def _unpacked(key: int, template: KeyTemplate) -> dict[str, int]:
    values = {}
    rest = key
    for part in template.fields:
        rest, value = divmod(rest, 1 << part.bits)
        if part.kind == "place":
            value = part.values[value] if value < len(part.values) else -1
        if value not in part.values and max(part.values, default=0) < _OF_A_TENSOR:
            raise Infeasible(f"The tiling key {key} gives {part.name} a value that {template.file} does not declare.")
        values[part.name] = value
    if rest:
        raise Infeasible(f"The tiling key {key} has more bits than the template arguments of {template.file}.")
    return values


def _allows(kind: str, words: Sequence[str], value: int) -> bool:
    """Returns whether a selection's list has the value. One that is not plain numbers allows all."""
    try:
        numbers = [int({"true": "1", "false": "0"}.get(word, word).strip("()").rstrip("uUlL"), 0) for word in words]
    except ValueError:
        return True
    if kind != "UINT":
        return value in numbers
    if numbers[0] == _LIST:
        return value in numbers[1:]
    end = 2 + 2 * numbers[1]
    in_range = any(low <= value <= high for low, high in zip(numbers[2:end:2], numbers[3:end:2], strict=False))
    return in_range or (numbers[0] == _MIX and value in numbers[end:])


def _selected(key: int, values: Mapping[str, int], file: str, text: str) -> str | None:
    """Returns the tiling struct of the selection that has these values. The vendor builds a kernel only for those."""
    selections = text.split("ASCENDC_TPL_ARGS_SEL")[1:]
    for selection in selections:
        choices = [(kind, *map(str.strip, words.split(","))) for kind, words in _CHOICE.findall(selection)]
        if all(_allows(kind, words, values[name]) for kind, name, *words in choices if name in values):
            return next((name for kind, name, *_ in choices if kind == "TILING_STRUCT"), None)
    # Under a condition, the kernel's build may see selections that the host's does not.
    if selections and not re.search(r"#\s*(?:el)?if(?:def)?\b", code(Path(file))):
        shown = ", ".join(f"{name}={value}" for name, value in values.items())
        raise Infeasible(f"No ASCENDC_TPL_ARGS_SEL of {file} has {shown}, so the tiling key {key} has no kernel.")
    return None


def template_arguments(key: int, template: KeyTemplate, selections: str) -> tuple[tuple[str, ...], str | None]:
    """Returns the C++ text of the arguments that a key packs, and the tiling struct that is selected with them."""
    values = _unpacked(key, template)
    struct = _selected(key, values, template.file, selections)
    typed = {part.name for part in template.fields if part.kind == "type"}
    return tuple(_TYPES.get(value, "void") if name in typed else str(value) for name, value in values.items()), struct
