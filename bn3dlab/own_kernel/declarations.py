"""Reads the names that an AscendC source declares, for messages and for what a definition leaves unsaid.

This is no parser. Every type and offset that a launch relies on comes from the compiler.
"""

import re
from dataclasses import dataclass, field

_COMMENT_OR_TEXT = re.compile(r'//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'')
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:.*\\\n)*.*")
_ENTRY = re.compile(r"(?:template\s*<(.*)>[^<>]*?)?\b__global__\b.*?\bvoid\s+(\w+)\s*\((.*)\)")
_STRUCT = re.compile(r"\b(?:struct|class)\b(?:\s*(?:alignas|__attribute__)\s*\(.*\))?\s*(\w*)\s*(?:final\s*)?(?::.*)?$")


@dataclass(frozen=True)
class Entry:
    name: str  # with its namespaces
    template: list[str]  # the text of each template parameter
    parameters: list[str]


@dataclass
class _Scope:
    name: str | None  # None in a function's body
    fields: dict[str, bool] | None = None  # of a struct: whether each has a default


def _split(text: str) -> list[str]:
    """Splits at the commas outside any brackets."""
    parts = [""]
    depth = 0
    for letter in text:
        depth += (letter in "(<[") - (letter in ")>]")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return [" ".join(part.split()) for part in parts if part.strip()]


def declared_name(declaration: str) -> str:
    """Returns `rows` for `uint32_t rows[4] = {}`."""
    words = re.findall(r"[A-Za-z_]\w*", re.split(r"[=\[]", declaration)[0])
    return str(words[-1]) if words else ""


@dataclass
class Declarations:
    code: str  # without comments
    entries: dict[str, Entry] = field(default_factory=dict)
    structs: dict[str, dict[str, bool]] = field(default_factory=dict)

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{name}\b", self.code))

    def may_read(self, name: str) -> bool:
        """Tells whether the source may use the name. A macro can paste any name together."""
        return self.mentions(name) or "##" in self.code

    def tiling_keys(self) -> set[int]:
        """Returns the keys that TILING_KEY_IS asks for, by a number or by a constant that is one."""
        number = r"([0-9]+)[uUlL]*"
        named = dict(re.findall(rf"(\w+)(?:\s*=\s*|[ \t]+){number}\s*?[;\n]", self.code))
        asked = re.findall(rf"TILING_KEY_IS\(\s*(?:{number}|(\w+))\s*\)", self.code)
        return {int(key or named[name]) for key, name in asked if key or name in named}

    def reads_from_memory(self, struct: str) -> bool:
        return bool(re.search(rf"\b{struct}\s*\*|TILING\w*\(\s*[\w:]*\b{struct}\b", self.code))

    def asks_for(self, macro: str) -> bool:
        return bool(re.search(rf"#\s*ifn?def\s+{macro}\b|\bdefined\W+{macro}\b", self.code))

    def sets(self, macro: str) -> bool:
        """Tells whether the source gives this name a meaning of its own, which a -D would lose against or break."""
        own = rf"#\s*define\s+{macro}\b|\b(?:const|constexpr)\b[\w\s:]*\b{macro}\s*=(?!=)"
        own += rf"|\b(?:using|typename|class)\s+{macro}\b|\btypedef\b[^;]*\b{macro}\s*;"
        return bool(re.search(own, self.code)) and not self.asks_for(macro)


def scan(text: str) -> Declarations:
    found = Declarations(_COMMENT_OR_TEXT.sub(" ", text))
    scopes: list[_Scope] = []
    closed = None
    for piece, mark in re.findall(r"([^{};]*)([{};])", _DIRECTIVE.sub("", found.code)):
        head = " ".join(re.sub(r"\b(public|private|protected)\s*:", "", piece).split())
        names = [scope.name for scope in scopes]
        prefix = None if None in names else "".join(f"{name}::" for name in names if name)
        if closed and closed.fields is not None and not closed.name and prefix is not None and head.isidentifier():
            found.structs[prefix + head] = closed.fields  # typedef struct {...} Name;
        elif mark != "}" and scopes and (fields := scopes[-1].fields) is not None and _is_member(head):
            fields |= {declared_name(part): "=" in part or mark == "{" for part in _split(head)}
        closed = scopes.pop() if mark == "}" and scopes else None
        if mark == "{":
            scopes.append(_open(found, head, prefix))
    return found


def _is_member(head: str) -> bool:
    other = r"\b(static|using|typedef|enum|struct|class|union|friend|template)\b|^[^=]*\("
    return " " in head and not re.search(other, head)


def _open(found: Declarations, head: str, prefix: str | None) -> _Scope:
    if prefix is None:
        return _Scope(None)
    if entry := _ENTRY.search(head):
        parameters = [text for text in _split(entry[3]) if text != "void"]
        found.entries[entry[2]] = Entry(prefix + entry[2], _split(entry[1] or ""), parameters)
    elif namespace := re.search(r"\bnamespace\s*([\w:]*)$|\bextern$", head):
        return _Scope(namespace[1] or "")
    elif not re.search(r"\b(template|enum)\b", head) and (struct := _STRUCT.search(head)):
        fields: dict[str, bool] = {}
        if struct[1]:
            found.structs[prefix + struct[1]] = fields
        return _Scope(struct[1], fields)
    return _Scope(None)
