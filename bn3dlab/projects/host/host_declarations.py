"""Reads what a project's host code declares, from the driver's JSON: the OpDef, and the tiling structs."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from bn3dlab.core.errors import DefinitionError
from bn3dlab.projects.host.records import Attribute, OpDef, Parameter

_OUR_NAMES = {"DT_FLOAT": "fp32", "DT_FLOAT16": "fp16", "DT_DOUBLE": "float64"}
_GE_NAMES = {ours: theirs for theirs, ours in _OUR_NAMES.items()}
_GE_NAMES |= {"float32": "DT_FLOAT", "bfloat16": "DT_BF16"}
_OPTIONAL, _REQUIRED = 1, 2  # of ops::Option
_KINDS: dict[int, Literal["optional", "dynamic"]] = {_OPTIONAL: "optional", 3: "dynamic"}
_SOC_NAMES = {"ascend910_95": "ascend950"}  # its name before release
_MOST_COLUMNS = 100_000
_Record = dict[str, Any]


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
    """A chip's list replaces the common one of either sort."""
    replaced = [what for what in ("dtypes", "formats") if any(what in key for key in chips)]
    return {key: value for key, value in common.items() if not any(what in key for what in replaced)} | chips


def _columns(op_type: str, records: list[tuple[str, _Record]]) -> dict[tuple[int, str], tuple[str, ...]]:
    """DataType and Format lists go side by side; DataTypeList and FormatList multiply them; Follow copies."""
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


def _struct(layout: _Record) -> Iterator[str]:
    """The gaps are spelt out, since a nested struct lies at a multiple of 8 whatever its members."""
    yield f"struct {layout['name']} {{"
    end = 0
    for field in [*layout["fields"], {"offset": layout["bytes"]}]:
        if field["offset"] > end:
            yield f"    uint8_t gap{end}_[{field['offset'] - end}] = {{}};"
        if "name" in field:
            yield f"    {field['type']} {field['name']}{[field['count']] if field['count'] else ''} = {{}};"
            end = field["offset"] + field["bytes"]
    yield "};"
    if layout["bytes"]:
        yield f"static_assert(sizeof({layout['name']}) == {layout['bytes']});"


def struct_text(layouts: Mapping[str, _Record]) -> str:
    """A nested struct that is not among `layouts` is CANN's, or the kernel's own."""
    ordered: dict[str, _Record] = {}

    def add(name: str) -> None:
        if name in layouts and name not in ordered:
            for field in layouts[name]["fields"]:
                add(field["type"])
            ordered[name] = layouts[name]

    for name in layouts:
        add(name)
    lines = [line for layout in ordered.values() for line in _struct(layout)]
    return "\n".join(['#include "kernel_tiling/kernel_tiling.h"', *lines, ""]) if lines else ""
