"""Reads the calls in a project's tiling unit tests, ATK cases and aclnn examples. One that is not plain is left out."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from bn3dlab.core.case import type_name
from bn3dlab.operators.testcases import Slot, Testcase, literal
from bn3dlab.projects.host.sources import code
from bn3dlab.projects.kernel_build import plain
from bn3dlab.projects.opdef import OpDef, our_dtype

_NOT_PLAIN = (ValueError, TypeError, LookupError, AttributeError)
_EXPECTS_REFUSAL = re.compile(r"GRAPH_FAILED|_NE\(\s*tiling_?func|_FALSE\(|^[^)]*(fail|invalid|error)", re.I)
_VARIABLE = re.compile(r"[\w>] +(\w+)\s*(?:=\s*([^;=]+)|\((\{[^;]*\})\));")
_CREATED = re.compile(r"CreateAclTensor\w*\([^,;]+,\s*(\w+),[^;]*?ACL_(\w+),[^;]*?&(\w+)")


def _value(text: str, body: str) -> Any:
    """Returns the value of C++ initialisers, with the variables of a function's `body` put in."""
    variables = {name: given or braced for name, given, braced in _VARIABLE.findall(body)}
    for _ in range(2):
        text = re.sub(r'(?<![":\w])&?(\w+)', lambda found: variables.get(found[1], found[0]), text)
    text = re.sub(r"(\w+::)*(CreateFrom|static_cast|vector)<[^({]*>|\w+::|(?<=[\d.])[fFuUlL]+\b", "", text)
    return literal("", "[" + text.replace("{", "[").replace("}", "]").replace("nullptr", "None") + "]")


def _arguments(method: str, body: str) -> list[Any]:
    """Returns the arguments of each call of a TilingContextFaker's method."""
    return [_value(text, body) for text in re.findall(rf"\.{method}\((.*?)\)\s*(?=\.[A-Z])", body, re.S)]


def _slot(shape: Sequence[int], dtype: str, layout: str = "ND") -> Slot:
    if not all(type(axis) is int and axis >= 0 for axis in shape):
        raise ValueError(shape)
    return Slot(tuple(shape), dtype, layout.removeprefix("FORMAT_"))


def _row(definition: OpDef, slots: Sequence[Slot | None], counts: Sequence[int], attributes: Any) -> Testcase:
    """Shares the tensors among the inputs, by `counts` if those add up."""
    rest = iter(slots)
    counts = counts if sum(counts) == len(slots) else [1] * len(slots)
    inputs = [list(filter(None, islice(rest, count))) for count in counts]
    inputs += [[]] * (len(definition.inputs) - len(inputs))
    return Testcase("", inputs, None, attributes, ())


def _unit_test(definition: OpDef, body: str) -> Testcase:
    slots: list[Slot | None]
    if found := re.search(r"TilingContextPara\s+\w+\s*\((.*?),\s*&\w+\s*[,)]", body, re.S):
        text = re.sub(r"[\w:]*OpAttr\(", "(", found[1])
        _, tensors, _, *rest = _value(text, body)
        slots = [_slot(shapes[1], our_dtype(dtype), layout) for shapes, dtype, layout, *_ in tensors]
        pairs = next((each for each in rest if each and not isinstance(each[0], int)), [])
        counts = next((each for each in rest if each and isinstance(each[0], int)), [])
    else:
        types = {number: (our_dtype(dtype), layout) for number, dtype, _, layout in _arguments("NodeInputTd", body)}
        shapes = _arguments("InputShapes", body)[0][0]
        slots = [_slot(each[1], *types[number]) if each else None for number, each in enumerate(shapes)]
        pairs = next(iter(_arguments("NodeAttrs", body)), [[]])[0]
        counts = next(iter(_arguments("IrInstanceNum", body)), [[]])[0]
    # The tiling reads attributes by position, so a test's names for them may be anything.
    attributes = {each.name: value for each, (_, value) in zip(definition.attributes, pairs, strict=False)}
    return _row(definition, slots, counts, attributes)


def unit_tests(folder: Path, definition: OpDef) -> Iterator[Testcase]:
    for file in sorted(folder.glob("tests/ut/**/*tiling*.cpp")):
        for body in re.split(r"\bTEST(?:_F)?\s*\(", code(file))[1:]:
            with suppress(*_NOT_PLAIN):
                if not _EXPECTS_REFUSAL.search(body):
                    yield _unit_test(definition, body)


def aclnn_calls(folder: Path, definition: OpDef) -> Iterator[Testcase]:
    """Yields calls of the aclnn function of the operator's name, whose first tensors are taken as the inputs."""
    count = sum(each.kind != "optional" for each in definition.inputs)
    declared = {plain(each.name): each.name for each in definition.attributes}

    def is_own(function: str) -> bool:
        return plain(function).replace("backward", "grad") == "aclnn" + plain(definition.op_type)

    for file in sorted(folder.glob("tests/st/*/atk_*.json")):
        with suppress(*_NOT_PLAIN):
            for call in json.loads(file.read_bytes())[:200] if is_own(file.parent.name) else ():
                given = {plain(each["name"]): each for each in call["inputs"]}
                tensors = [each for each in given.values() if each["type"] == "tensor"][:count]
                attributes = {declared[name]: given[name]["range_values"] for name in given if name in declared}
                slots = [_slot(each["shape"], type_name(each["dtype"])) for each in tensors]
                yield _row(definition, slots, (), attributes)
    for text in map(code, sorted(folder.glob("examples/**/test_aclnn*.cpp"))):
        created = {name: (shape, our_dtype(f"DT_{dtype}")) for shape, dtype, name in _CREATED.findall(text)}
        for function, arguments in re.findall(r"(aclnn\w+)GetWorkspaceSize\(([^;]*)\);", text)[:1]:
            with suppress(*_NOT_PLAIN):
                listed = [created[name] for name in re.findall(r"\w+", arguments) if name in created][:count]
                if is_own(function):
                    yield _row(definition, [_slot(_value(shape, text)[0], dtype) for shape, dtype in listed], (), {})
