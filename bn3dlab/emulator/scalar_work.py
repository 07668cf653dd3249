"""Has each block of a device function tell the cost model how much scalar work it does.

The work is counted in the source's text, so a modelled time does not depend on what the host's compiler makes of it.
"""

import re
from collections.abc import Iterator

from bn3dlab.emulator.rewriter import DEVICE_MARK, edited, function_end, masked, next_mark

_BEFORE_A_BODY = re.compile(r"(?:\)|\bconst|\bnoexcept)\s*$")  # and not a member's initialiser
_HEAD = re.compile(r"\b(?:(?P<loop>for|while)|if(?:\s+constexpr)?)\s*\(|\b(?:else|do)\b(?=\s*{)")
_NEXT = re.compile(r"\S")
_FOLDED = re.compile(r"\bif\s+constexpr\b[^{;]*|\b(?:constexpr|static_assert|using)\b[^;]*|\bsizeof\s*\([^()]*\)")
# `<` and `>` are mostly a template's. A comparison counts with its branch.
_OPERATION = re.compile(r"[\w)\]]\s*(?:(?:[-+*/%^]|<<|&(?!&)|\|(?!\|))=?(?=\s*[\w(~])|\[)|\+\+|--")
_BRANCH = re.compile(r"\b(?:if|for|while|switch)\b|\?|&&|\|\|")
_DIVISION = re.compile(r"[/%]=?\s*(?=[a-z(])(?!k[A-Z])")  # by what has no constant's name


def _blocks(code: str, start: int, end: int) -> Iterator[tuple[int, int, int, str]]:
    """Yields the span of each loop and branch, the place for its count, and the form that the count takes there."""
    for head in _HEAD.finditer(code, start, end):
        closing = next_mark(code, head.end(), ")") if head[0].endswith("(") else head
        if not closing or not (first := _NEXT.search(code, closing.end())):
            continue
        if first[0] == "{":
            yield head.start() if head["loop"] else first.end(), function_end(code, first.start()), first.end(), "{};"
        elif head["loop"] and first[0] != ";" and (last := next_mark(code, first.start(), "{", ";")):
            yield head.start(), last.start(), closing.end(), "if ({}, false) {{}} else "


def _all_blocks(code: str) -> Iterator[tuple[int, int, int, str]]:
    for mark in re.finditer(DEVICE_MARK, code):
        body = next_mark(code, mark.end(), "{", ";")
        if not body or body[0] == ";" or not _BEFORE_A_BODY.search(code, mark.end(), body.start()):
            continue
        end = function_end(code, mark.end())
        yield body.end(), end, body.end(), "{};"
        yield from _blocks(code, body.end(), end)


def count_scalar_work(text: str) -> str:
    """Returns the text without DEVICE_MARK, and with a call of `scalar_work` in each block, keeping every line."""
    code = masked(text)
    uncounted = bytearray(code, "latin-1", "replace")
    edits = [(*mark.span(), "") for mark in re.finditer(DEVICE_MARK, code)]
    # The inner blocks come first, and leave nothing for those around them to count.
    inner_first = sorted(set(_all_blocks(code)), key=lambda block: (-block[0], block[1]))
    for number, (start, end, at, form) in enumerate(inner_first):
        own = _FOLDED.sub(" 1 ", uncounted[start:end].decode("latin-1"))
        uncounted[start:end] = b";" * (end - start)
        if any(counts := [len(kind.findall(own)) for kind in (_OPERATION, _BRANCH, _DIVISION)]):
            edits.append((at, at, " " + form.format(f"::bn3dlab::emu::scalar_work{(number, *counts)}")))
    return edited(text, edits)
