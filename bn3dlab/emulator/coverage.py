"""Tells which basic blocks of a kernel have run, and to which lines of its source they belong."""

import ctypes
import os
import re
import shutil
import subprocess
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.toolchain.source_lines import Place, users_places

# In objdump's listing for x86 or Arm: a function's start, or a call and the address after it.
_LISTED = re.compile(r"(?m)^[0-9a-f]+ <.*>:$|^ *([0-9a-f]+):\s+(?:callq?|blr?)\s+(.*)\n(?= *([0-9a-f]+):)")


@dataclass(frozen=True)
class Covered:
    """The basic blocks of a library that one case ran."""

    library: str
    blocks: Array
    counts: Array  # of each, up to 255

    @property
    def traits(self) -> set[Hashable]:
        """Names each block with its count, as far as that matters: once, twice, three times, a few, or many."""
        classes = np.searchsorted([2, 3, 4, 255], self.counts, "right")
        return {(self.library, trait) for trait in (self.blocks * 8 + classes).tolist()}


def take(library: ctypes.CDLL) -> Covered:
    """Returns what has run since the last call."""
    size = ctypes.c_int64()
    library.bn3dlab_block_counts.restype = ctypes.POINTER(ctypes.c_uint8)
    start = library.bn3dlab_block_counts(ctypes.byref(size))
    counts = np.ctypeslib.as_array(start, (size.value,))
    blocks = np.flatnonzero(counts)
    covered = Covered(library._name, blocks, counts[blocks])
    counts[blocks] = 0
    return covered


def places(library: str) -> dict[int, set[Place]]:
    """Returns the user's lines on which each block starts or makes a call. It takes binutils."""
    if not shutil.which("objdump"):
        return {}
    listing = subprocess.run(["objdump", "--disassemble", "--no-show-raw-insn", library], capture_output=True).stdout
    calls: dict[str, int] = {}
    block = None
    for address, callee, following in _LISTED.findall(os.fsdecode(listing)):
        if not address:
            block = None
        elif "__sanitizer_cov_trace_pc" in callee:
            block = int(following, 16) // 4
        if block is not None:
            calls[address] = block
    found: dict[int, set[Place]] = {}
    for block, lines in zip(calls.values(), users_places(library, list(calls)), strict=False):
        found.setdefault(block, set()).update(lines)
    # A closing brace holds only the compiler's own code, such as the clean-up after an exception.
    braces = {(file, line) for file in {file for own in found.values() for file, _ in own} for line in _braces(file)}
    return {block: own - braces for block, own in found.items()}


def _braces(file: str) -> list[int]:
    lines = Path(file).read_bytes().splitlines() if os.path.isfile(file) else []
    return [number for number, line in enumerate(lines, 1) if line.strip() in (b"}", b"};")]
