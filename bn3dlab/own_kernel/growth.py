"""Learns from a few small cases how a `Kernel`'s tensors follow its case's shape, where its functions cannot run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from bn3dlab.core.case import Shape
from bn3dlab.operators import Spec

_SMALL_ELEMENTS = 1 << 19


def small_shapes(shape: Shape) -> list[Shape]:
    """Returns a small shape, the same with each shortened axis longer, and one with all of them longer still.

    Equal axes stay equal, and each keeps its remainder, so that what divides it or rounds it up does so alike.
    """
    for step in (128, 8, 1):
        short: dict[int, int] = {}
        for axis in sorted(set(shape), reverse=True):
            if axis > 2 * step and math.prod(short.get(each, each) for each in shape) > _SMALL_ELEMENTS:
                short[axis] = axis % step + step
        if math.prod(short.get(each, each) for each in shape) <= _SMALL_ELEMENTS:
            break
    longer = [{}, *({axis: short[axis] + step} for axis in short), {axis: short[axis] + 2 * step for axis in short}]
    return [tuple((short | change).get(axis, axis) for axis in shape) for change in longer]


def _length(shapes: Sequence[Shape], lengths: Sequence[int], shape: Shape) -> int:
    """Finds axes in whose product the lengths are linear, and returns the length at `shape`."""
    if len(set(lengths)) == 1:
        return lengths[0]
    axes = [axis for axis in range(len(shape)) if shape[axis] > 1]
    for chosen in (each for count in range(1, 6) for each in itertools.combinations(axes, count)):
        *sizes, size = (math.prod(each[axis] for axis in chosen) for each in (*shapes, shape))
        slope = Fraction(lengths[-1] - lengths[0], sizes[-1] - sizes[0] or 1)
        *fitted, length = (lengths[0] + slope * (each - sizes[0]) for each in (*sizes, size))
        if fitted == [*map(Fraction, lengths)] and length.denominator == 1 and length >= 0:
            return int(length)
    raise ValueError(f"an axis is {', '.join(map(str, lengths))} long at {', '.join(map(str, shapes))}")


def grown(shapes: Sequence[Shape], specs: Sequence[Mapping[str, Spec]], shape: Shape) -> dict[str, Spec]:
    """Returns the tensors at `shape`, from those at `shapes`. Raises ValueError if they follow no plain rule."""
    if len({tuple((name, len(spec.shape), spec.dtype) for name, spec in each.items()) for each in specs}) > 1:
        raise ValueError("the tensors' names, ranks or dtypes change with the shape")
    axes = {name: zip(*(each[name].shape for each in specs), strict=True) for name in specs[0]}
    return {
        name: Spec(tuple(_length(shapes, list(lengths), shape) for lengths in axes[name]), spec.dtype)
        for name, spec in specs[0].items()
    }
