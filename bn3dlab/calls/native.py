"""Loads the native function that makes a whole call of a cpu kernel: native/runtime/call/call.cpp."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from bn3dlab import workspace
from bn3dlab.backends.cpu import Step
from bn3dlab.core import tensors
from bn3dlab.core.tensors import Tensor
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

_SOURCE = workspace.NATIVE / "runtime/call/call.cpp"
# What reading an unfit tensor or looking a plan up may raise. The call then gives None.
_UNUSABLE = (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError)
NativeCall = Callable[..., tuple[Tensor, ...] | None]
NativePlan = tuple[Any, ...]


def plan(steps: Sequence[Step], allocate: Callable[[Sequence[Tensor]], tuple[Tensor, ...]] | None = None) -> NativePlan:
    """As call.cpp reads it. `allocate(inputs)` makes the outputs of a call that brings none."""
    return allocate, *((each.functions, each.tiling, each.scalars, bytes(at), each.no_memory) for each, at in steps)


@cache
def _load() -> tuple[Any, NativeCall, NativeCall]:
    library = ctypes.PyDLL(build.load(host_compiler(), _SOURCE, {})._name)  # unlike CDLL, it keeps the GIL
    library.bn3dlab_start(ctypes.py_object(None), ctypes.py_object(np.ndarray), ctypes.py_object(_UNUSABLE))
    library.bn3dlab_function.restype = ctypes.py_object
    return library, library.bn3dlab_function(False), library.bn3dlab_function(True)


@cache
def _meet_torch() -> None:
    torch = sys.modules["torch"]
    is_neg = torch._C.TensorBase.is_neg.__get__(torch.empty(0, device="cpu"))  # bound, or it hides its C function
    # The public increment_version only wraps this one, at the cost of a tenth of a small call.
    functions = is_neg, torch.utils.dlpack.to_dlpack, torch._C._increment_version
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    _load()[0].bn3dlab_meet_torch(*map(ctypes.py_object, (torch.Tensor, torch.nn.Parameter, *functions, exchange)))


def call_for(given: Sequence[Tensor], any_strides: bool = False) -> NativeCall:
    """Able to read tensors of these kinds. With `any_strides`, whoever plans must check those of torch's."""
    if any(map(tensors.is_torch, given)):
        _meet_torch()
    return _load()[2 if any_strides else 1]
