"""Loads the native function that makes a whole call of a cpu kernel: kernels/runtime/call/call.cpp."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bn3dlab.core import tensors, workspace
from bn3dlab.core.tensors import Tensor
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

_SOURCE = workspace.SHIPPED / "kernels/runtime/call/call.cpp"
NativeCall = Callable[..., tuple[Tensor, ...] | None]


class NativePlan(NamedTuple):
    functions: bytes  # the addresses of the pool's bn3dlab_call and of the variant's entry
    tiling: bytes
    scalars: bytes
    allocate: Callable[[Sequence[Tensor]], tuple[Tensor, ...]]  # the outputs, for these inputs
    no_memory: str


@cache
def _load() -> tuple[Any, NativeCall]:
    library = ctypes.PyDLL(build.load(host_compiler(), _SOURCE, {})._name)  # unlike CDLL, it keeps the GIL
    library.bn3dlab_make_call.restype = ctypes.py_object
    return library, library.bn3dlab_make_call(ctypes.py_object(None), ctypes.py_object(np.ndarray))


@cache
def _meet_torch() -> None:
    torch = sys.modules["torch"]
    # The public increment_version only wraps this one, at the cost of a tenth of a small call.
    functions = torch.Tensor.is_neg, torch.utils.dlpack.to_dlpack, torch._C._increment_version
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    _load()[0].bn3dlab_meet_torch(*map(ctypes.py_object, (torch.Tensor, torch.nn.Parameter, *functions, exchange)))


def call_for(given: Sequence[Tensor]) -> NativeCall:
    """The one function, able to read tensors of these kinds."""
    if any(map(tensors.is_torch, given)):
        _meet_torch()
    return _load()[1]
