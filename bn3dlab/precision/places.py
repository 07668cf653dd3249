"""Locates an output's wrong elements: their runs, their pattern, their tiles and cores, and a map of the error."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Shape
from bn3dlab.core.text import counted
from bn3dlab.emulator.results import Ownership
from bn3dlab.precision.comparison import Compared

LISTED_RUNS = 1000
MARKS = ("NaN or Inf, and no fault", "wrong", "wrong: Inf", "wrong: NaN")  # a cell shows the last that it holds
_MAP_CELLS = 96, 256  # fewer than a plot has pixels, so that one wrong element stays visible
_LONGEST_AXIS = 1 << 22
_BLOCK_BYTES = 32


class ErrorMap:
    """Shrinks an output, as rows of `width` elements, to a grid. Each cell keeps the worst of its elements."""

    def __init__(self, elements: int, width: int) -> None:
        self.rows, self.width = elements // width, width
        cells = min(self.rows, _MAP_CELLS[0]), min(width, _MAP_CELLS[1])
        self.units, self.marks = np.zeros(cells), np.zeros(cells, np.int64)  # 0, or 1 more than a place in MARKS

    def add(self, piece: Compared, wrong: Array) -> None:
        down, across = self.units.shape
        offsets = piece.expected.start + np.arange(wrong.size)
        row = offsets // self.width
        cell = row * down // self.rows * across + (offsets - row * self.width) * across // self.width
        np.fmax.at(self.units.reshape(-1), cell, piece.units)
        if wrong.any() or not piece.finite.all():
            infinite, nan = np.isinf(piece.actual), np.isnan(piece.actual)
            marks = np.select([wrong & nan, wrong & infinite, wrong, nan | infinite], [4, 3, 2, 1])
            np.maximum.at(self.marks.reshape(-1), cell, marks)


@dataclass
class Places:
    """Holds every wrong element of one output as compressed bits, since offsets could outgrow the tensor."""

    count: int = 0
    _pieces: list[tuple[int, bytes]] = field(default_factory=list)

    def add(self, start: int, wrong: Array) -> None:
        if found := int(np.count_nonzero(wrong)):
            self.count += found
            self._pieces.append((start, zlib.compress(np.packbits(wrong).tobytes(), 1)))

    def offsets(self) -> Iterator[Array]:
        """Yields the flat offsets in memory order, a piece at a time."""
        for start, bits in sorted(self._pieces):
            yield start + np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8)).view(bool))

    def sample(self, most: int) -> Array:
        """Returns up to `most` offsets at random, since even steps could fall in with the fault's own period."""
        ranks = np.sort(np.random.default_rng(0).choice(self.count, min(most, self.count), replace=False))
        chosen, before = [], 0
        for offsets in self.offsets():
            low, high = np.searchsorted(ranks, [before, before + offsets.size])
            chosen.append(offsets[ranks[low:high] - before])
            before += offsets.size
        return np.concatenate(chosen)

    def runs(self) -> tuple[list[list[int]], int]:
        """Returns the first runs as [start, length], and the number of all."""
        listed: list[list[int]] = []
        total, end = 0, -1
        for offsets in self.offsets():
            firsts = np.flatnonzero(np.diff(offsets, prepend=-2) != 1)
            starts, lengths = offsets[firsts], np.diff(firsts, append=offsets.size)
            if starts[0] == end:  # the run goes on from the piece before
                if total == len(listed):
                    listed[-1][1] += int(lengths[0])
                starts, lengths = starts[1:], lengths[1:]
            room = LISTED_RUNS - len(listed)
            listed += np.column_stack([starts[:room], lengths[:room]]).tolist()
            total, end = total + starts.size, int(offsets[-1]) + 1
        return listed, total


def _ranges(numbers: Array, most: int = 6) -> str:
    """Writes sorted numbers as "3, 8 to 11", or as "1, 9, … 33" where they go in even steps."""
    steps = np.diff(numbers)
    if len(numbers) > 4 and steps.min() == steps.max() > 1:
        return f"{numbers[0]}, {numbers[1]}, … {numbers[-1]}"
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    lasts = np.append(firsts[1:], len(numbers)) - 1
    pairs = zip(numbers[firsts[:most]], numbers[lasts[:most]], strict=True)
    text = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in pairs)
    return text if len(firsts) <= most else f"{text} and {len(numbers) - lasts[most - 1] - 1:,} more"


def _usual_value(values: Array) -> tuple[int, str]:
    """Returns the value that nearly all have, else 0, and "mostly " unless all do. A last run is often cut short."""
    value, count = Counter(values.tolist()).most_common(1)[0]
    return value if count >= 0.75 * len(values) else 0, "" if count == len(values) else "mostly "


def sized(elements: int, item_bytes: int) -> str:
    return f"{counted(elements, 'element')} ({counted(elements * item_bytes, 'byte')})"


def _describe_runs(runs: Sequence[Sequence[int]], total: int, item_bytes: int) -> str:
    starts, lengths = np.array(runs).T
    which = "The run is" if total == 1 else "The runs are" if total == len(runs) else f"The first {len(runs):,} are"
    length, how_often = _usual_value(lengths)
    start = how_often if length else f"{lengths.min():,} to "
    parts = [f"{start}{sized(length or lengths.max(), item_bytes)} long"]
    period, how_often = _usual_value(np.diff(starts)) if total > 2 else (0, "")
    if period:
        parts.append(f"{how_often}with a period of {sized(period, item_bytes)}")
    if common := int(np.gcd.reduce(starts)) * item_bytes:
        alignment = math.gcd(common, 512)
        aligned = f"starting on a multiple of {alignment} bytes"
        parts.append(aligned if alignment >= _BLOCK_BYTES else f"not aligned to {_BLOCK_BYTES} bytes")
    return f"{which} {', '.join(parts)}."


def _describe_axes(places: Places, shape: Shape, names: Sequence[str]) -> Iterator[str]:
    hit = {axis: np.zeros(size, bool) for axis, size in enumerate(shape) if 1 < size <= _LONGEST_AXIS}
    for offsets in places.offsets():
        for axis, seen in hit.items():
            if seen.size > offsets.size or not seen.all():
                seen[offsets // math.prod(shape[axis + 1 :]) % shape[axis]] = True
    limits, box = [], math.prod(shape)
    for axis, seen in hit.items():
        indices = np.flatnonzero(seen)
        # A few scattered elements miss most indices by chance, and follow no axis.
        if indices.size < seen.size and (indices.size == 1 or places.count >= 4 * indices.size):
            is_tail = indices[0] == seen.size - indices.size and indices.size < seen.size / 2
            tail = f" (the last {indices.size} of {seen.size})" if is_tail else ""
            limits.append(f"{names[axis]} {_ranges(indices)}{tail}")
            box = box // seen.size * indices.size
    if limits:
        yield f"They lie only at {'; '.join(limits)}, where {places.count:,} of {box:,} are wrong."


def pattern(
    places: Places, runs: Sequence[Sequence[int]], total: int, output: Array, axis_names: Sequence[str]
) -> list[str]:
    """Returns sentences on the number of wrong elements, their runs, and the axes that they keep to."""
    share = f"{places.count:,} of {counted(output.size, 'element')}"
    found = [f"{share} wrong, in {counted(total, 'run')} from offset {runs[0][0]:,}."]
    if places.count == output.size:
        return found
    found.append(_describe_runs(runs, total, output.itemsize))
    if total == 1 and sum(runs[0]) == output.size > 2 * places.count:
        found.append("It is the tensor's tail.")
    return [*found, *_describe_axes(places, output.shape, axis_names)]


def _numbered(noun: str, numbers: Array) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {_ranges(numbers)}"


def _tile_pattern(wrong: Array, cores: Array) -> str:
    """Says if the wrong tiles are all that some cores did, or the same turn of every core. Both arrays go by tile."""
    owners, firsts = np.unique(cores, return_index=True)
    lasts = len(cores) - 1 - np.unique(cores[::-1], return_index=True)[1]
    faulty = np.unique(cores[wrong])
    if wrong.all() or wrong.sum() < 2:
        return ""
    if np.array_equal(wrong, np.isin(cores, faulty)):
        return f"all the tiles of {_numbered('core', faulty)}"
    for which, tiles in {"the first tile": firsts, "the last tile": lasts}.items():
        if len(owners) > 1 and np.array_equal(np.flatnonzero(wrong), np.sort(tiles)):
            return f"{which} of every core"
    return "all but the first tile of every core" if np.array_equal(np.flatnonzero(~wrong), np.sort(firsts)) else ""


def stored_tiles(places: Places, owners: Ownership, blocks: int) -> dict[str, Any]:
    """Names the wrong tiles, their cores and their source lines, from the copies that the emulator saw."""
    wrong, ends = np.zeros(len(owners.cores), bool), np.sort(owners.ends)
    unstored = shared = gap = 0
    for offsets in places.offsets():
        copies = np.searchsorted(owners.starts, offsets, "right") - np.searchsorted(ends, offsets, "right")
        tiles = owners.tile_at(offsets[copies == 1])
        wrong[tiles[tiles >= 0]] = True
        if not unstored and not copies.all():
            gap = int(offsets[copies == 0][0])
        unstored += int(np.count_nonzero(copies == 0))
        shared += int(np.count_nonzero(copies > 1))
    tiles, cores, lines = np.flatnonzero(wrong), np.unique(owners.cores[wrong]), np.unique(owners.lines[wrong])
    sentences = []
    if tiles.size:
        which = _tile_pattern(wrong, owners.cores)
        sentences.append(
            f"Stored as {_numbered('tile', tiles)} of {wrong.size:,}, by {_numbered('core', cores)}, at source "
            f"{_numbered('line', lines)}{': ' + which if which else ''}."
        )
    if shared:
        sentences.append(f"More than one copy stored {shared:,} of them.")
    if unstored and wrong.size:
        after = int(np.searchsorted(owners.starts, gap))
        sides = {"after": owners.tiles[:after][-1:], "before": owners.tiles[after:][:1]}
        beside = [f"{side} tile {tile} (core {owners.cores[tile]})" for side, near in sides.items() for tile in near]
        sentences.append(f"No copy stored {unstored:,} of them; the first lies {' and '.join(beside)}.")
        if (idle := np.setdiff1d(np.arange(blocks), owners.cores)).size:
            sentences.append(f"No part of this output was stored by {_numbered('core', idle)}.")
    found = {"tiles": tiles[:LISTED_RUNS].tolist(), "cores": cores.tolist(), "lines": lines.tolist()}
    return {**found, "unstored": unstored, "description": " ".join(sentences)}


def given_tiles(places: Places, elements: int, tile: int, cores: int | None) -> dict[str, Any]:
    """Names the wrong tiles, as consecutive runs of `tile` elements, and infers how they were dealt to `cores`."""
    wrong = np.zeros(-(-elements // tile), bool)
    for offsets in places.offsets():
        wrong[offsets // tile] = True
    tiles = np.flatnonzero(wrong)
    text = f"With tiles of {counted(tile, 'element')}, they are in {_numbered('tile', tiles)} of {wrong.size:,}."
    found = {"tiles": tiles[:LISTED_RUNS].tolist(), "cores": [], "dealing": [], "description": text}
    if cores is None or wrong.all():
        return found
    numbers = np.arange(wrong.size)
    each, spare = divmod(wrong.size, cores)
    ways = {
        "round-robin": numbers % cores,
        "in contiguous runs": np.repeat(np.arange(cores), each + (np.arange(cores) < spare)),
    }
    if spare and each:
        ways["in contiguous runs of the rounded-up length"] = numbers // (each + 1)
    fits = {way: which for way, owners in ways.items() if (which := _tile_pattern(wrong, owners))}
    suspects = {way: np.unique(ways[way][wrong]) for way in fits or ways}
    first, *others = suspects.values()
    agreed = first.tolist() if all(np.array_equal(first, other) for other in others) else []
    if fits:
        text += "".join(f" Dealt {way}, those are {which}." for way, which in fits.items())
    elif agreed:
        text += f" They belong to {_numbered('core', first)}, whether dealt round-robin or in contiguous runs."
    else:
        either = "; ".join(f"{_numbered('core', each)} if {way}" for way, each in suspects.items())
        text += f" That does not show how tiles are dealt: {either}."
    return found | {"cores": agreed, "dealing": list(fits), "description": text}
