"""Turns a tiling key back into the template arguments of the kernel's entry, by the project's ASCENDC_TPL_* lists."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bn3dlab.core.errors import Infeasible
from bn3dlab.projects.host.host_sources import code

# By the number of ge::DataType.
_TYPES = {0: "float", 1: "half", 2: "int8_t", 3: "int32_t", 4: "uint8_t", 6: "int16_t", 7: "uint16_t", 8: "uint32_t"}
_TYPES |= {9: "int64_t", 10: "uint64_t", 11: "double", 12: "bool", 16: "complex64", 27: "bfloat16_t", 29: "int4b_t"}
_TYPES |= {33: "complex32", 34: "hifloat8_t", 35: "fp8_e5m2_t", 36: "fp8_e4m3fn_t", 37: "fp8_e8m0_t"}
_TYPES |= {40: "fp4x2_e2m1_t", 41: "fp4x2_e1m2_t"}
_OF_A_TENSOR = 100_000_000  # from here up, ASCENDC_TPL_INPUT and _OUTPUT: whatever dtype that tensor has
_LIST, _MIX = 1, 2
_CHOICE = re.compile(r"ASCENDC_TPL_(\w+?)_SEL\s*\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")


def _unpacked(key: int, template: Mapping[str, Any]) -> dict[str, int]:
    values, rest = {}, key
    for field in template["fields"]:
        rest, value = divmod(rest, 1 << field["bits"])
        listed = field["values"]
        if field["kind"] == "place":
            value = listed[value] if value < len(listed) else -1
        if value not in listed and max(listed, default=0) < _OF_A_TENSOR:
            raise Infeasible(
                f"The tiling key {key} gives {field['name']} a value that {template['file']} does not declare."
            )
        values[field["name"]] = value
    if rest:
        raise Infeasible(f"The tiling key {key} has more bits than the template arguments of {template['file']}.")
    return values


def _allows(kind: str, words: Sequence[str], value: int) -> bool:
    """A list that is not plain numbers allows all: only the compiler could tell."""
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
    """The tiling struct of the selection that has these values. The vendor builds a kernel only for a selection."""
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


def template_arguments(
    key: int, template: Mapping[str, Any], selections: Mapping[str, str]
) -> tuple[tuple[str, ...], str | None]:
    """Their C++ text, and the tiling struct that is selected with them."""
    values = _unpacked(key, template)
    struct = _selected(key, values, template["file"], selections.get(template["file"], ""))
    typed = {field["name"] for field in template["fields"] if field["kind"] == "type"}
    return tuple(_TYPES.get(value, "void") if name in typed else str(value) for name, value in values.items()), struct
