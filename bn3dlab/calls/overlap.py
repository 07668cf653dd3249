"""Decides whether the tensors in `out` can be written without harming the inputs or each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.errors import InputError
from bn3dlab.core.tensors import Tensor


class _Footprint(NamedTuple):
    address: int
    item_bytes: int
    steps: list[tuple[int, int]]  # the stride in bytes and the length of each axis longer than 1

    @classmethod
    def of(cls, tensor: Tensor) -> "_Footprint":
        address, is_array = tensors.address_of(tensor), isinstance(tensor, np.ndarray)
        if tensor.flags.c_contiguous if is_array else tensor.is_contiguous():
            return cls(address, tensor.nbytes, [])  # the same bytes under any shape
        strides = tensor.strides if is_array else [stride * tensor.itemsize for stride in tensor.stride()]
        return cls(address, tensor.itemsize, [step for step in zip(strides, tensor.shape, strict=True) if step[1] > 1])

    def extent(self) -> tuple[int, int]:
        """Its first byte, and the one past its last."""
        begin, end = self.address, self.address + self.item_bytes
        for stride, length in self.steps:
            begin, end = begin + min(stride, 0) * (length - 1), end + max(stride, 0) * (length - 1)
        return begin, end

    def overlaps_itself(self) -> bool:
        span = self.item_bytes
        for stride, length in sorted((abs(stride), length) for stride, length in self.steps):
            if stride < span:
                return True
            span += stride * (length - 1)
        return False


def _share(a: Tensor, b: Tensor) -> bool:
    """Of two whose extents meet. On a card, only those can be compared."""
    return tensors.on_card(a) or bool(np.shares_memory(tensors.to_numpy(a), tensors.to_numpy(b)))


def require_apart(names: Sequence[str], given: Sequence[Tensor], first_output: int) -> None:
    """For any strides. An output may be exactly an input."""
    footprints = [*map(_Footprint.of, given)]
    extents = [footprint.extent() for footprint in footprints]
    for n in range(first_output, len(given)):
        name, output, footprint, (begin, end) = names[n], given[n], footprints[n], extents[n]
        if not output.flags.writeable if isinstance(output, np.ndarray) else output.requires_grad:
            why = "is read-only" if isinstance(output, np.ndarray) else "requires grad"
            raise InputError(f"{name} {why}; expected a tensor that can be overwritten.")
        if footprint.overlaps_itself() or (tensors.is_torch(output) and output.is_neg()):
            raise InputError(f"{name} is a broadcast, overlapping or negated view; each element needs its own place.")
        for other, (other_begin, other_end) in enumerate(extents[:n]):
            in_place = other < first_output and footprints[other] == footprint
            if not in_place and other_begin < end and begin < other_end and _share(given[other], output):
                raise InputError(
                    f"{name} partly overlaps {names[other]}; expected separate memory, or the same tensor."
                )
