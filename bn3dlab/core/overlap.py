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
        if isinstance(tensor, np.ndarray):
            address, strides = tensor.ctypes.data, list(tensor.strides)
        else:
            address, strides = tensor.data_ptr(), [stride * tensor.itemsize for stride in tensor.stride()]
        if tensor.flags.c_contiguous if isinstance(tensor, np.ndarray) else tensor.is_contiguous():
            return cls(address, tensor.nbytes, [])  # the same bytes under any shape
        return cls(address, tensor.itemsize, [step for step in zip(strides, tensor.shape, strict=True) if step[1] > 1])

    def end(self) -> int:
        return self.address + self.item_bytes + sum(stride * (length - 1) for stride, length in self.steps)

    def overlaps_itself(self) -> bool:
        span = self.item_bytes
        for stride, length in sorted((abs(stride), length) for stride, length in self.steps):
            if stride < span:
                return True
            span += stride * (length - 1)
        return False


def _share(a: Tensor, b: Tensor) -> bool:
    if tensors.on_card(a):  # only the extents can be compared there
        first, second = _Footprint.of(a), _Footprint.of(b)
        return first.address < second.end() and second.address < first.end()
    return bool(np.shares_memory(tensors.to_numpy(a), tensors.to_numpy(b)))


def require_apart(names: Sequence[str], given: Sequence[Tensor], first_output: int) -> None:
    """For any strides. An output may be exactly an input."""
    for n in range(first_output, len(given)):
        name, output, footprint = names[n], given[n], _Footprint.of(given[n])
        if not output.flags.writeable if isinstance(output, np.ndarray) else output.requires_grad:
            why = "is read-only" if isinstance(output, np.ndarray) else "requires grad"
            raise InputError(f"{name} {why}; expected a tensor that can be overwritten.")
        if footprint.overlaps_itself() or (tensors.is_torch(output) and output.is_neg()):
            raise InputError(f"{name} is a broadcast, overlapping or negated view; each element needs its own place.")
        for other in range(n):
            in_place = other < first_output and _Footprint.of(given[other]) == footprint
            if not in_place and _share(given[other], output):
                raise InputError(
                    f"{name} partly overlaps {names[other]}; expected separate memory, or the same tensor."
                )
