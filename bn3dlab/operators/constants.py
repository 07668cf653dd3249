"""Finds the integer constants that C++ sources define, and writes other values in their place."""

import ast
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from bn3dlab.core.errors import InputError
from bn3dlab.emulator.rewriter import masked

AS_WRITTEN = "auto"  # the default of a constant that follows from others
_NAME = re.compile(r"\w+")
_MACRO = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+([^\s\\](?:[^\n\\]*[^\s\\])?)[ \t\r]*$")
_STATEMENT = re.compile(r"(?m)(?:^|(?<=[;{}:]))[ \t]*((?:[\w:]+\s+){2,}?)(\w+\s*(?:=|\{)[^;#]*);")
_DECLARATOR = re.compile(r"\s*(\w+)\s*(?:=\s*([^,{}=\s][^,{}=]*?)|=?\s*\{\s*([^,{}]+?)\s*\})\s*(?:,|\Z)")
_INTEGER_TYPE = re.compile(r"\b(?:u?int(\d+)_t|size_t|int|unsigned|long|(short))\b")
_OTHER_TYPE = re.compile(r"\b(?:float\w*|double|half|bfloat16_t|bool|char)\b")
_LITERAL = re.compile(r"\b(0[xX][\da-fA-F']+|0[bB][01']+|\d[\d']*)([uUlL]*)\b")
_ARITHMETIC = re.compile(r"(?:[\s()+*/%<>-]|\b(?:\d\w*|[A-Z][A-Z\d_]*)\b|sizeof\s*\(\w+\))+")
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    ast.LShift: lambda a, b: a << min(b, 64),
}


@dataclass(frozen=True)
class Definition:
    name: str
    file: Path  # its real path
    line: int
    span: tuple[int, int]  # of its value, in the file's bytes
    text: str  # of its value
    value: int | None  # None if it follows from other names
    range: tuple[int, int]  # of its type

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def spelt(self, value: int) -> str:
        """Returns a value in the style of the present one, on as many lines."""
        literal = _LITERAL.fullmatch(self.text.strip("() "))
        text = f"{value:#x}" if self.text.lower().startswith("0x") else str(value)
        text += literal[2] if literal and value >= 0 else ""
        if self.text.replace(" ", "").endswith("*1024") and self.text.count("*") == 1 and value % 1024 == 0:
            text = f"{value // 1024} * 1024"
        return (f"({text})" if value < 0 else text) + "".join(re.findall(r"\r?\n", self.text))


def _computed(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=ast.USub()):
            return -_computed(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATIONS:
            return _OPERATIONS[type(node.op)](_computed(node.left), _computed(node.right))
    raise ValueError


def _value(text: str) -> int | None:
    """Returns the value of arithmetic on literals, such as 16 * 1024."""
    with suppress(ValueError, SyntaxError, ZeroDivisionError, RecursionError):
        plain = _LITERAL.sub(lambda literal: re.sub(r"^0(?=\d)", "0o", literal[1].replace("'", "")), text)
        return _computed(ast.parse(" ".join(plain.split()), mode="eval").body)
    return None


def _range(type_text: str) -> tuple[int, int]:
    sized = _INTEGER_TYPE.search(type_text)
    bits = 64 if not sized or re.search("size_t|long", type_text) else int(sized[1] or (16 if sized[2] else 32))
    if re.search(r"uint|unsigned|size_t", type_text):
        return 0, 2 ** min(bits, 63) - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _declared(code: str) -> Iterator[tuple[str, tuple[int, int], str]]:
    """Yields each constant's name, the span of its value, and its type."""
    for macro in _MACRO.finditer(code):
        if _ARITHMETIC.fullmatch(macro[2]):
            yield macro[1], macro.span(2), ""
    for statement in _STATEMENT.finditer(code):
        words, at = statement[1], statement.start(2)
        if not re.search(r"\bconst(expr)?\b", words) or _OTHER_TYPE.search(words):
            continue
        parts = []
        while (part := _DECLARATOR.match(code, at, statement.end(2))) and part[0].count("(") == part[0].count(")"):
            parts.append(part)
            at = part.end()
        for part in parts if at == statement.end(2) else ():  # else a function's parameters, or a call
            span = part.span(2 if part[2] else 3)
            # Any other `const` is a variable that is set at run time.
            is_fixed = _INTEGER_TYPE.search(words) and ("constexpr" in words or part[1].isupper())
            if is_fixed or _value(code[slice(*span)]) is not None:
                yield part[1], span, words


@lru_cache(maxsize=512)
def _definitions(file: Path, content: bytes) -> list[Definition]:
    code = masked(content.decode("latin-1").replace("\xef\xbb\xbf", "   ", 1))
    found = []
    for name, (start, end), type_text in _declared(code):
        text, line = code[start:end], code.count("\n", 0, start) + 1
        found.append(Definition(name, file, line, (start, end), text, _value(text), _range(type_text)))
    return found


@lru_cache(maxsize=512)
def _mentions(file: Path, content: bytes) -> set[str]:
    defining = _NAME.findall(" ".join(f"{each.name} {each.text}" for each in _definitions(file, content)))
    return set(Counter(_NAME.findall(masked(content.decode("latin-1")))) - Counter(defining))


class Constants:
    """Those of some files. A knob NAME is all of that name, and NAME@VALUE, NAME@FILE or NAME@FILE:LINE is some."""

    def __init__(self, files: Iterable[Path], folder: Path) -> None:
        self.folder = folder  # the operator's own
        self.contents = {file: file.read_bytes() for file in sorted({path.resolve() for path in files})}
        self.by_name: dict[str, list[Definition]] = {}
        for file, content in self.contents.items():
            for definition in _definitions(file, content):
                self.by_name.setdefault(definition.name, []).append(definition)

    def is_own(self, definition: Definition) -> bool:
        return definition.file.is_relative_to(self.folder)

    def place(self, definition: Definition) -> str:
        return os.path.relpath(definition.place, self.folder)

    def groups(self, knob: str) -> dict[str, list[Definition]]:
        """Returns the definitions that a name may mean, by the knob that means no others. Own ones hide the rest."""
        name, _, which = knob.partition("@")
        found = [
            each
            for each in self.by_name.get(name, [])
            if which in ("", str(each.value), self.place(each))
            or any(
                text.replace(" ", "").endswith(f"/{which.replace(' ', '')}") for text in (each.place, str(each.file))
            )
        ]
        alike: dict[object, list[Definition]] = {}
        for each in [*filter(self.is_own, found)] or found:
            alike.setdefault("".join(each.text.split()) if each.value is None else each.value, []).append(each)
        if len(alike) == 1:
            return {knob: alike.popitem()[1]}
        return {f"{name}@{self.place(own[0]) if own[0].value is None else own[0].value}": own for own in alike.values()}

    def find(self, knob: str) -> list[Definition]:
        """Returns the definitions that a knob moves together, none if it is no constant."""
        groups = self.groups(knob)
        if len(groups) > 1 or (not groups and (name := knob.partition("@")[0]) in self.by_name):
            problem = "is ambiguous: the source gives it several values" if groups else "matches no definition"
            listed = (groups or self.groups(name)).items()
            choices = "; ".join(f"{key} ({', '.join(map(self.place, own))})" for key, own in listed)
            raise InputError(f"The knob {knob} {problem}. Name one of: {choices}.")
        return groups.get(knob, [])

    def used_in(self, files: Iterable[Path]) -> set[str]:
        """Returns the names that these files mention apart from defining them, and those that they follow from."""
        files = self.contents.keys() & files
        definitions = [each for found in self.by_name.values() for each in found]
        used = {name for file in files for name in _mentions(file, self.contents[file])}
        while more := {word for each in definitions if each.name in used for word in _NAME.findall(each.text)} - used:
            used |= more
        return used

    def edited(self, changes: Mapping[Definition, int]) -> dict[Path, bytes]:
        """Returns the new content of each file that changes."""
        contents: dict[Path, bytes] = {}
        for each in sorted(changes, key=lambda each: each.span, reverse=True):
            old = contents.get(each.file, self.contents[each.file])
            contents[each.file] = old[: each.span[0]] + each.spelt(changes[each]).encode() + old[each.span[1] :]
        return dict(sorted(contents.items()))
