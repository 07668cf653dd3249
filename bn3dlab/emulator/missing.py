"""Reads the errors of g++ and clang for what a source asks of the emulator and does not get."""

import re

_HEADER = re.compile(rb"fatal error: (?:(.+): No such file or directory|'(.+)' file not found)")
_NAMES = re.compile(
    r"error: (?:'([\w:]+)' (?:was not declared|is not a member of|has not been declared|does not name a|in namespace)"
    r"|.* has no member named '(\w+)'|there are no arguments to '(\w+)'"
    r"|(?:use of undeclared identifier|no (?:member|type|template) named|unknown type name) '(\w+)')"
)
_OVERLOADS = re.compile(r"error: no matching (?:member )?function for call to '([\w:]+)")
_REFUSALS = re.compile(r"error: static.assert(?:ion)? failed(?: due to requirement '.*')?:? \"?([^\"\n]+)")
_REDEFINED = re.compile(r"error: redefinition of '(?:[^'(]*?(\w+)\(|(\w+)')")
_SHOWN_LINES = 25
_OUT_OF_SCOPE = "Cube cores, SIMT, atvoss, and 8-bit and 4-bit floats are not emulated."


def header(errors: bytes) -> str | None:
    found = _HEADER.search(errors)
    return (found[1] or found[2]).decode(errors="replace") if found else None


def redefined(errors: str) -> list[str]:
    return sorted({"".join(row) for row in _REDEFINED.findall(errors)})


def message(name: str, headers: list[str], all_errors: str, shown_errors: str) -> str:
    lists = {
        "Headers not found": headers,
        "Names that neither the emulator nor the source declares": ["".join(row) for row in _NAMES.findall(all_errors)],
        "Calls with no such form": _OVERLOADS.findall(all_errors),
        "Refused": _REFUSALS.findall(all_errors),
    }
    summary = [f"{title}: {'; '.join(dict.fromkeys(items))}." for title, items in lists.items() if items]
    if summary:
        summary.append(_OUT_OF_SCOPE)
    lines = shown_errors.splitlines()
    # A template's error comes after its list of callers, which can be long.
    first = next((index for index, line in enumerate(lines) if "error" in line), 0)
    headline = f"{name} did not compile: {lines[first] if lines else ''}"
    return "\n".join([headline, *summary, *lines[max(first - 8, 0) :][:_SHOWN_LINES]])
