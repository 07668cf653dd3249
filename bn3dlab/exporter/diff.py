"""Writes changes to files as a patch for `git apply`. It works on bytes, so any encoding and line end stays."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path

_QUOTED = re.compile(rb'["\\\x00-\x1f]')


def _named(side: bytes, path: Path) -> bytes:
    name = side + bytes(path)
    return b'"%b"' % _QUOTED.sub(lambda byte: b"\\%03o" % byte[0][0], name) if _QUOTED.search(name) else name


def git_diff(before: Mapping[Path, bytes], after: Mapping[Path, bytes], root: Path) -> bytes:
    parts = []
    for file, content in after.items():
        old, new = (_named(side, file.relative_to(root)) for side in (b"a/", b"b/"))
        end = b"\t" * (b" " in old)  # which tells where such a name ends
        parts.append(b"diff --git %b %b\n" % (old, new))
        lines = (re.findall(rb"[^\n]*\n|[^\n]+", each) for each in (before[file], content))
        for line in difflib.diff_bytes(difflib.unified_diff, next(lines), next(lines), old + end, new + end):
            parts.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(parts)
