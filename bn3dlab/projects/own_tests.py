"""Reads the calls in a project's tiling unit tests and examples. One that is not plain is left out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.operators.testcases import Side, Slot, Testcase, literal
from bn3dlab.projects.executors import is_own
from bn3dlab.projects.host.sources import code
from bn3dlab.projects.opdef import OpDef, Parameter, our_dtype

_NOT_PLAIN = (ValueError, TypeError, LookupError, AttributeError)
_EXPECTS_REFUSAL = re.compile(r"GRAPH_FAILED|_NE\(\s*tiling_?func|_FALSE\(|^[^)]*(fail|invalid|error|reject)", re.I)
_VARIABLE = re.compile(r"[\w>] +(\w+)\s*(?:=\s*([^;=]+)|\((\{[^;]*\})\));")
_FUNCTION = re.compile(r"^\w[^\n(;]* (\w+)\(([^;]*?)\)\s*\{(.*?)^\}", re.S | re.M)
_PASSED_ON = re.compile(r" (\w+) =\s*\1\s*;")
_ARITHMETIC = re.compile(r"(?<![\w.])(\d+)\s*([*/])\s*(\d+)(?![\w.])")
_ADDED = re.compile(r"^\s*ADD_(?:\w+_)?(INPUT|OUTPUT|INPUT_ATTR)\((.*)\);", re.M)
_CREATED = re.compile(r"CreateAclTensor\w*\([^,;]+,\s*(\w+),[^;]*?ACL_(\w+),[^;]*?&(\w+)")


def _fold(found: re.Match[str]) -> str:
    left, right = int(found[1]), int(found[3])
    return str(left * right if found[2] == "*" else left // max(right, 1))


def _value(text: str, body: str) -> Any:
    """Returns the value of C++ initialisers, with the variables of a function's `body` put in."""
    variables = {name: given or braced for name, given, braced in _VARIABLE.findall(body)}
    for _ in range(4):
        text = re.sub(r'(?<![":\w])&?(\w+)', lambda found: variables.get(found[1], found[0]), text)
    text = re.sub(r"(\w+::)*(CreateFrom|static_cast|vector)<[^({]*>|\w+::|(?<=[\d.])[fFuUlL]+\b", "", text)
    text = re.sub(r"\.data\(\)|\bShape(?=\()", "", text)
    text = re.sub(r"\bMake\w*Shape\((\{[^{}]*\})\)", r"{\1, \1}", text)  # a helper that gives both shapes
    while (folded := _ARITHMETIC.sub(_fold, text, 1)) != text:
        text = folded
    return literal("", "[" + text.replace("{", "[").replace("}", "]").replace("nullptr", "None") + "]")


def _arguments(method: str, body: str) -> list[Any]:
    """Returns the arguments of each call of a TilingContextFaker's method."""
    return [_value(text, body) for text in re.findall(rf"\.{method}\((.*?)\)\s*(?=\.[A-Z])", body, re.S)]


def _slot(shape: Sequence[int], dtype: str, layout: str = "ND") -> Slot:
    if not all(type(axis) is int and axis >= 0 for axis in shape):
        raise ValueError(shape)
    return Slot(tuple(shape), dtype, layout.removeprefix("FORMAT_"))


def _side(parameters: Sequence[Parameter], slots: Sequence[Slot | None], counts: Sequence[int] = ()) -> Side:
    """Shares the tensors among the parameters, by `counts` if those make sense."""
    rest = iter(slots)
    fit = all(count < 2 or each.kind == "dynamic" for each, count in zip(parameters, counts, strict=False))
    counts = counts if fit and sum(counts) == len(slots) else [1] * len(slots)
    side = [list(filter(None, islice(rest, count))) for count in counts]
    return (side + [[]] * len(parameters))[: len(parameters)]


def _unit_test(definition: OpDef, body: str) -> Testcase:
    slots: list[Slot | None]
    constants: list[Any] = []
    if found := re.search(r"TilingContextPara\s+\w+\s*\((.*?),\s*&\w+\s*[,)]", body, re.S):
        text = re.sub(r"[\w:]*OpAttr\(", "(", found[1])
        _, tensors, results, *rest = _value(text, body)
        outputs = [shapes for shapes, *_ in results]
        slots = [_slot(shapes[1], our_dtype(dtype), layout) for shapes, dtype, layout, *_ in tensors]
        constants = [each[4] if each[3:4] == [True] else None for each in tensors]
        pairs: list[Any] = next((each for each in rest if each and not isinstance(each[0], int)), [])
        counts: list[int] = next((each for each in rest if each and isinstance(each[0], int)), [])
    else:
        types = {number: (our_dtype(dtype), layout) for number, dtype, _, layout in _arguments("NodeInputTd", body)}
        shapes, outputs = (_arguments(f"{side}Shapes", body)[0][0] for side in ("Input", "Output"))
        slots = [_slot(each[1], *types[number]) if each else None for number, each in enumerate(shapes)]
        pairs = next(iter(_arguments("NodeAttrs", body)), [[]])[0]
        counts = next(iter(_arguments("IrInstanceNum", body)), [[]])[0]
    # The tiling reads attributes by position, so a test's names for them may be anything.
    attributes = {each.name: value for each, (_, value) in zip(definition.attributes, pairs, strict=False)}
    for each, slot, values in zip(definition.inputs, slots, constants, strict=False):
        if each.by_value and slot and np.size(values) == slot.elements and np.array(values).dtype.kind in "if":
            attributes[each.name] = values
    written = _side(definition.outputs, [_slot(each[1], "") if each else None for each in outputs])
    return Testcase("", _side(definition.inputs, slots, counts), written, attributes, ())


def _items(text: str) -> list[str]:
    """Splits a list at its outer commas. The list ends at the first bracket that it has not opened."""
    items, depth = [""], 0
    for letter in text:
        if (depth := depth + (letter in "({<") - (letter in ")}>")) < 0:
            break
        if letter == "," and not depth:
            items.append("")
        else:
            items[-1] += letter
    return items


def _bodies(text: str) -> Iterator[str]:
    """Yields each test that expects success. One that calls a helper becomes that helper, with its arguments."""
    helpers = [each for each in _FUNCTION.findall(text) if "TilingContext" in each[2] and "TEST" not in each[0]]
    for test in re.split(r"\bTEST(?:_F)?\s*\(", text)[1:]:
        if not _EXPECTS_REFUSAL.search(test := test.partition("\n}")[0]):
            yield test
            for name, parameters, body in helpers:
                declared = [each.partition("=") for each in _items(parameters)]
                for call in re.split(rf"\b{name}\s*\(", test)[1:]:
                    pairs = zip_longest(declared, _items(call)[: len(declared)])
                    given = [f"auto {own.replace('&', ' ').strip()} = {new or old};" for (own, _, old), new in pairs]
                    yield "\n".join([test, body, *(each for each in given if not _PASSED_ON.search(each))])


def unit_tests(folder: Path, definition: OpDef) -> Iterator[Testcase]:
    for file in sorted(folder.glob("tests/ut/**/*tiling*.cpp")):
        for body in _bodies(code(file)):
            with suppress(*_NOT_PLAIN):
                yield _unit_test(definition, body)


def aclnn_calls(folder: Path, definition: OpDef) -> Iterator[Testcase]:
    """Yields calls of the aclnn function of the operator's name, whose first tensors are taken as the inputs."""
    count = sum(each.kind != "optional" for each in definition.inputs)
    for text in map(code, sorted(folder.glob("examples/**/test_aclnn*.cpp"))):
        created = {name: (shape, our_dtype(f"DT_{dtype}")) for shape, dtype, name in _CREATED.findall(text)}
        for function, arguments in re.findall(r"(aclnn\w+)GetWorkspaceSize\(([^;]*)\);", text)[:1]:
            with suppress(*_NOT_PLAIN):
                listed = [created[name] for name in re.findall(r"\w+", arguments) if name in created][:count]
                if is_own(function, definition.op_type, any_version=True):
                    slots = [_slot(_value(shape, text)[0], dtype) for shape, dtype in listed]
                    yield Testcase("", _side(definition.inputs, slots), None, {}, ())


def graph_calls(folder: Path, definition: OpDef) -> Iterator[Testcase]:
    """Yields the calls of the graph examples, whose macros name each input and attribute as the OpDef does."""
    inputs, declared = ([each.name for each in side] for side in (definition.inputs, definition.attributes))
    for text in map(code, sorted(folder.glob("examples/**/test_geir*.cpp"))):
        slots, attributes = {}, {}
        with suppress(*_NOT_PLAIN):
            for kind, arguments in _ADDED.findall(text):
                items = [item.strip() for item in _items(arguments)]
                if kind == "INPUT_ATTR" and items[0] in declared:
                    attributes[items[0]] = _value(items[1], text)[0]
                elif kind == "INPUT" and items[1] in inputs:
                    dtype, shape = _value(", ".join(items[2:4]), text)
                    slots[items[1]] = [_slot(shape, our_dtype(dtype))]
            yield Testcase("", [slots.get(name, []) for name in inputs], None, attributes, ())
