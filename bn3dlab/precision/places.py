"""Where an output's wrong elements lie: their runs, their pattern, and a map of the error."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bn3dlab.core.case import Array, Shape
from bn3dlab.core.text import counted
from bn3dlab.precision.comparison import Compared

LISTED_RUNS = 1000
MARKS = ("NaN or Inf, and no fault", "wrong", "wrong: Inf", "wrong: NaN")  # a cell shows the last that it holds
_MAP_CELLS = 96, 256  # fewer than a plot has pixels, so that one wrong element stays visible
_LONGEST_AXIS = 1 << 22
_BLOCK_BYTES = 32


class ErrorMap:
    """The output as rows of `width` elements, shrunk to a grid. Each cell keeps the worst of its elements."""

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
    """Every wrong element of one output, as compressed bits: a list of offsets could be larger than the tensor."""

    count: int = 0
    _pieces: list[tuple[int, bytes]] = field(default_factory=list)

    def add(self, start: int, wrong: Array) -> None:
        if found := int(np.count_nonzero(wrong)):
            self.count += found
            self._pieces.append((start, zlib.compress(np.packbits(wrong).tobytes(), 1)))

    def offsets(self) -> Iterator[Array]:
        """In memory order, a piece at a time."""
        for start, bits in sorted(self._pieces):
            yield start + np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8)).view(bool))

    def sample(self, most: int) -> Array:
        """Drawn at random, since even steps could fall in with the fault's own period."""
        ranks = np.sort(np.random.default_rng(0).choice(self.count, min(most, self.count), replace=False))
        chosen, before = [], 0
        for offsets in self.offsets():
            low, high = np.searchsorted(ranks, [before, before + offsets.size])
            chosen.append(offsets[ranks[low:high] - before])
            before += offsets.size
        return np.concatenate(chosen)

    def runs(self) -> tuple[list[list[int]], int]:
        """The first runs as [start, length], and the number of all."""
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


def spans(numbers: Array, most: int = 6) -> str:
    """Sorted numbers as "3, 8 to 11", or as "1, 9, … 33" where they go in even steps."""
    steps = np.diff(numbers)
    if len(numbers) > 4 and steps.min() == steps.max() > 1:
        return f"{numbers[0]}, {numbers[1]}, … {numbers[-1]}"
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    lasts = np.append(firsts[1:], len(numbers)) - 1
    pairs = zip(numbers[firsts[:most]], numbers[lasts[:most]], strict=True)
    text = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in pairs)
    return text if len(firsts) <= most else f"{text} and {len(numbers) - lasts[most - 1] - 1:,} more"


def _usual(values: Array) -> tuple[int, str]:
    """The value that nearly all have, else 0. The last run of a tensor is often cut short."""
    value, count = Counter(values.tolist()).most_common(1)[0]
    return value if count >= 0.75 * len(values) else 0, "" if count == len(values) else "mostly "


def _rhythm(runs: Sequence[Sequence[int]], total: int, item_bytes: int) -> str:
    def sized(elements: int) -> str:
        return f"{counted(elements, 'element')} ({counted(elements * item_bytes, 'byte')})"

    starts, lengths = np.array(runs).T
    which = "The run is" if total == 1 else "The runs are" if total == len(runs) else f"The first {len(runs):,} are"
    length, how_often = _usual(lengths)
    parts = [f"{how_often}{sized(length)} long" if length else f"{lengths.min():,} to {sized(lengths.max())} long"]
    period, how_often = _usual(np.diff(starts)) if total > 2 else (0, "")
    if period:
        parts.append(f"{how_often}with a period of {sized(period)}")
    if common := int(np.gcd.reduce(starts)) * item_bytes:
        alignment = math.gcd(common, 512)
        aligned = f"starting on a multiple of {alignment} bytes"
        parts.append(aligned if alignment >= _BLOCK_BYTES else f"not aligned to {_BLOCK_BYTES} bytes")
    return f"{which} {', '.join(parts)}."


def _axes(places: Places, shape: Shape, names: Sequence[str]) -> Iterator[str]:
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
            limits.append(f"{names[axis]} {spans(indices)}{tail}")
            box = box // seen.size * indices.size
    if limits:
        yield f"They lie only at {'; '.join(limits)}, where {places.count:,} of {box:,} are wrong."


def pattern(
    places: Places, runs: Sequence[Sequence[int]], total: int, output: Array, axis_names: Sequence[str]
) -> list[str]:
    """Facts alone, as sentences."""
    share = f"{places.count:,} of {counted(output.size, 'element')}"
    found = [f"{share} wrong, in {counted(total, 'run')} from offset {runs[0][0]:,}."]
    if places.count == output.size:
        return found
    found.append(_rhythm(runs, total, output.itemsize))
    if total == 1 and sum(runs[0]) == output.size > 2 * places.count:
        found.append("It is the tensor's tail.")
    return [*found, *_axes(places, output.shape, axis_names)]
