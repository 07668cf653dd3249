"""Draws the shapes on which kernels tend to fail, and picks those that tile in the most different ways."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bn3dlab.core.case import Shape

MOST_COST = 1 << 22
_FILLING_COST = 3_000_000
_FEW = 5
_ROW_COST = 24  # a kernel's instructions for one row take the emulator as long as so many elements
_LONGEST_AXIS = 1 << 21
_NUMBER = re.compile(r"\b(?<!\.)(0x[0-9a-f]+|[1-9][0-9]*)[ul]*\b(?!\.)(?:\s*(\*|<<)\s*([1-9][0-9]?[0-9]*))?", re.I)
_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/|#.*include.*")


def cost(shape: Shape) -> int:
    """Estimates the work of checking a shape, in elements."""
    return math.prod(shape) + _ROW_COST * math.prod(shape[:-1])


def constants(paths: Iterable[Path]) -> set[int]:
    """Returns the whole numbers that are written in these sources, with products such as 24 * 1024 worked out."""
    found = set()
    for path in paths:
        for first, operation, second in _NUMBER.findall(_COMMENT.sub("", path.read_text(encoding="latin-1"))):
            found.add(number := int(first, 0))
            if operation:
                found.add(number * int(second) if operation == "*" else number << min(int(second), 64))
    return found


class Shapes:
    """Draws axes at and beside the sizes that matter: powers of two, and what the source and the tiling hold."""

    def __init__(self, rng: np.random.Generator, known: Collection[Shape]) -> None:
        self.rng = rng
        self._own = [1]
        self.known = set(known)

    def tied(self, shape: Shape, leading: int = 0) -> Shape:
        """Makes equal the axes that are so in all the known shapes, if there are several. They follow `leading`."""
        known = [each for each in self.known if len(each) == len(shape)]
        order = [leading, *range(len(shape))]

        def are_tied(one: int, other: int) -> bool:
            return one == other or (all(e[one] == e[other] for e in known) and len({e[one] for e in known}) > 1)

        return tuple(shape[next(n for n in order if are_tied(n, axis))] for axis in range(len(shape)))

    def evened(self, shape: Shape, steps: Shape) -> Shape:
        """Makes tied axes equal and keeps the number of elements, or a few more: each is a multiple of its step."""
        leaders = self.tied(tuple(range(len(shape))))
        groups = [[size for size, own in zip(shape, leaders, strict=True) if own == leader] for leader in leaders]
        means = (math.prod(group) ** (1 / len(group)) if len(set(group)) > 1 else group[0] for group in groups)
        return self.tied(tuple(math.ceil(mean / step) * step for mean, step in zip(means, steps, strict=True)))

    def learn(self, sizes: Iterable[int]) -> None:
        self._own = sorted({*self._own, *(size for size in sizes if 1 < size <= _LONGEST_AXIS)})

    def pick(self, items: Sequence[int]) -> int:
        return items[int(self.rng.integers(len(items)))]

    def _axis(self, most: int) -> int:
        """Draws a size up to `most`."""
        rng = self.rng
        own = [size for size in self._own if size <= most]
        anywhere = int(most ** rng.random())
        marks = [
            1 << int(rng.integers(most.bit_length())),
            self.pick(own),
            self.pick(own) * self.pick([2, 3, 4, 8]),
            self.pick(own) // self.pick([2, 4, 8]),  # a constant may count bytes
            self.pick(own) * self.pick(own),
            anywhere,
            -(-anywhere // 16) * 16,
        ]
        size = self.pick(marks) + self.pick([-1, 0, 0, 1, 1, 8, 16])
        return size if 1 <= size <= most else anywhere

    def fresh(self, rank: int, most: int) -> Shape:
        """Draws a shape of at most `most` elements. The axis that comes first takes what it likes."""
        axes = [1] * rank
        for axis in self.rng.permutation(rank):
            room = min(max(most // math.prod(axes), 1), _LONGEST_AXIS)
            axes[axis] = max(self._axis(room), self._axis(room))
        return tuple(axes)

    def near(self, shape: Shape, most: int) -> Shape:
        """Draws one axis anew, since an operator may take only some values of the others."""
        axes = [max(axis, 1) for axis in shape]
        axis = self.rng.integers(len(axes))
        size, axes[axis] = axes[axis], 1
        drawn = self._axis(min(max(most // math.prod(axes), 2), _LONGEST_AXIS))
        axes[axis] = self.pick([drawn, drawn, drawn, size + 1, size * 2, max(size // 2, 1)])
        return tuple(axes)

    def aligned(self, shape: Shape) -> Shape:
        step = self.pick([8, 16, 64, 128])
        return (*shape[:-1], -(-shape[-1] // step) * step)

    def filling(self, grains: Sequence[int], length: int) -> Shape:
        """Returns a shape with rows of about that length, and enough of them to fill every core's UB."""
        axes = list(grains)
        axes[-1] *= -(-length // axes[-1])
        axis = int(self.rng.integers(max(len(axes) - 1, 1)))
        axes[axis] *= max(_FILLING_COST // cost(tuple(axes)), 1)
        return self.tied(tuple(axes), axis)

    def stretched(self, grains: Sequence[int], axis: int, length: int) -> Shape:
        """Returns a shape with one axis just past that length, and a few elements across it."""
        axes = list(grains)
        across = 0 if axis else -1
        axes[across] *= -(-_FEW // axes[across])
        axes[axis] = (length // grains[axis] + 1) * grains[axis]
        return self.tied(tuple(axes), axis)

    def edges(self, known: Shape) -> Iterator[Shape]:
        """Yields each axis at 0, at 1, past 16 bits and at each constant, beside short axes and the known ones."""
        yield from [(1,) * len(known), (3,) * len(known)]
        for axis, others in itertools.product(range(len(known)), [(2,) * len(known), (16,) * len(known), known]):
            for size in (0, 1, 2**16 + 1, 2**16 + 64, 2**20 + 64, *self._own[:40]):
                yield (*others[:axis], size, *others[axis + 1 :])


def smaller(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def traits(
    probes: Sequence[tuple[Shape, Hashable, Sequence[int]]], marked: Collection[int] = ()
) -> list[set[Hashable]]:
    """Describes each shape and tiling coarsely, under its tiling key: a tail of zero, a field at its cap, and so on."""
    values = Counter((key, n, number) for _, key, numbers in probes for n, number in enumerate(numbers))
    caps = {(key, n): number for key, n, number in sorted(values, key=lambda each: each[2])}
    described: list[set[Hashable]] = []
    for shape, key, numbers in probes:
        is_ragged = shape[-1] % 8 != 0
        own: set[Hashable] = {("size", math.prod(shape).bit_length(), math.prod(shape) % 16 == 0)}
        for n, size in enumerate(shape):
            own |= {("axis", n, size.bit_length(), size % 16 == 0), ("axis is", n, size if size in marked else 0)}
        for n, number in enumerate(numbers):
            is_capped = number == caps[key, n] and values[key, n, number] > 2
            own |= {(n, min(number, 3), number % 8 == 0), (n, is_capped, is_ragged), (n, number.bit_length() // 4)}
        described.append({(key, trait) for trait in own})
    return described


def most_different(described: Sequence[set[Hashable]], costs: Sequence[int]) -> Iterator[int]:
    """Yields indices until all traits are covered, each time of the one with the most new traits for its cost."""
    left = {index: set(own) for index, own in enumerate(described)}
    while left:
        best = max(left, key=lambda index: len(left[index]) / math.sqrt(costs[index] + (1 << 14)))
        yield best
        covered = left.pop(best)
        left = {index: rest for index, own in left.items() if (rest := own - covered)}
