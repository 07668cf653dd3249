"""Keeps the plans of operator calls, and loads the native function that runs those of cpu kernels."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from bn3dlab import backends, operators, workspace
from bn3dlab.backends.base import Launch
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.cpu import CpuLaunch, Step
from bn3dlab.calls import tuned_table
from bn3dlab.core.errors import InputError
from bn3dlab.core.tensors import Tensor, is_torch
from bn3dlab.operators import Operator
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

_CALL_SOURCE = workspace.NATIVE / "runtime/call/call.cpp"
# What reading an unfit tensor or looking a plan up may raise. The call then gives None.
_UNUSABLE = (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError)
NativeCall = Callable[..., tuple[Tensor, ...] | None]
NativePlan = tuple[Any, ...]
# How often calls look for an edited kernel, a new tuned table or a changed environment.
RECHECK_SECONDS = 0.1
_MAX_PLANS = 4096
_SETTINGS = (
    "BN3DLAB_WORKSPACE",
    "BN3DLAB_RESULTS",
    "BN3DLAB_THREADS",
    "BN3DLAB_CXXFLAGS",
    "BN3DLAB_CACHE",
    "CXX",
    "ASCEND_HOME_PATH",
)


def native_plan(steps: Sequence[Step], allocate: Callable[..., tuple[Tensor, ...]] | None = None) -> NativePlan:
    """Returns a plan as call.cpp reads it. `allocate(inputs)` makes the outputs of a call that brings none."""
    return allocate, *((each.functions, each.tiling, each.scalars, bytes(at), each.no_memory) for each, at in steps)


@cache
def _load_native() -> tuple[Any, NativeCall, NativeCall]:
    library = ctypes.PyDLL(build.load(host_compiler(), _CALL_SOURCE, {})._name)  # unlike CDLL, it keeps the GIL
    library.bn3dlab_start(ctypes.py_object(None), ctypes.py_object(np.ndarray), ctypes.py_object(_UNUSABLE))
    library.bn3dlab_function.restype = ctypes.py_object
    return library, library.bn3dlab_function(False), library.bn3dlab_function(True)


@cache
def _register_torch() -> None:
    torch = sys.modules["torch"]
    base, tensor = torch._C.TensorBase, torch.empty(0, device="cpu")
    methods = base.is_neg.__get__(tensor), base.storage_offset.__get__(tensor)  # bound, or they hide their C functions
    # The public increment_version only wraps this one, at the cost of a tenth of a small call.
    functions = *methods, torch.utils.dlpack.to_dlpack, torch._C._increment_version
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    library = _load_native()[0]
    library.bn3dlab_meet_torch(*map(ctypes.py_object, (torch.Tensor, torch.nn.Parameter, *functions, exchange)))


def native_function(given: Sequence[Tensor], any_strides: bool = False) -> NativeCall:
    """Returns call.cpp's function for such tensors. With `any_strides`, the planner must check those of torch's."""
    if any(map(is_torch, given)):
        _register_torch()
    return _load_native()[2 if any_strides else 1]


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class _PlanCache:
    """Holds the plans, and drops them when a source file, the tuned table or a setting changes.

    It has no lock: a fork could inherit it held, and two threads that make the same plan do no harm.
    """

    def __init__(self) -> None:
        self.by_signature: dict[object, Any] = {}
        self.native: dict[object, NativePlan] = {}  # under the native function's own keys
        self.native_call: NativeCall = lambda *_: None  # until the first cpu plan
        self.native_steps: NativeCall = lambda *_: None
        self.host_launches: dict[object, CpuLaunch] = {}
        self.files: dict[Path, object] = {}
        self.settings: object = None
        self.recheck_at = 0.0

    def recheck(self) -> None:
        settings = (os.getcwd(), *map(os.environ.get, _SETTINGS))
        edited = any(_stamp(path) != stamp for path, stamp in self.files.copy().items())
        most = max(map(len, (self.by_signature, self.native, self.host_launches)))
        if edited or settings != self.settings or most > _MAX_PLANS:
            self.by_signature, self.native, self.host_launches, self.files, self.settings = {}, {}, {}, {}, settings
        self.recheck_at = time.monotonic() + RECHECK_SECONDS


plan_cache = _PlanCache()


def refresh() -> None:
    """Makes the next call see files and settings as they are now."""
    plan_cache.recheck_at = 0.0


def named_options(operator: Operator, options: tuple[Any, ...]) -> dict[str, Any]:
    """Returns a call's options by name. Any that a workspace's op.py has added keep their defaults."""
    return {
        "layout": operators.choose("layout", options[0], list(operator.layouts)),
        **dict(zip(operator.options, options[1:], strict=False)),
    }


def require_count(operator: Operator, what: str, count: int, names: Collection[str]) -> None:
    """Refuses a call that lacks a tensor which a workspace's op.py has added: the kernel would get no address."""
    if count != len(names):
        raise InputError(
            f"This call has {count} {what}, but the op.py of {operator.name} declares {', '.join(names)}. "
            "Give the changed operator a name of its own."
        )


def launcher(kernel: BoundKernel, config: Mapping[str, Any] | str | None) -> Launch:
    results = workspace.results_folder()
    for path in [*kernel.paths, tuned_table.path(results)]:
        plan_cache.files.setdefault(path, _stamp(path))
    return kernel.launcher(tuned_table.choose(results, kernel, config))


def host_step(name: str, shape: Sequence[int], dtype: Any, options: tuple[Any, ...], places: Sequence[int]) -> Step:
    """Returns the tuned cpu kernel, for a caller that vouches for the addresses. `options` is as in `call`."""
    if time.monotonic() > plan_cache.recheck_at:
        plan_cache.recheck()
    known = plan_cache.host_launches
    signature = (name, shape, dtype, options)
    if (launch := known.get(signature)) is None:
        operator = operators.find(name)
        case = operator.case(tuple(shape), dtype, **named_options(operator, options))
        require_count(operator, "tensors", len(places), [buffer.name for buffer in operator.buffers(case)])
        launch = known[signature] = cast(CpuLaunch, launcher(backends.kernel_for(operator, case, "cpu", None), None))
    return launch, places


def call_steps(
    planner: Callable[..., Sequence[Step] | None],
    options: tuple[Any, ...],
    inputs: tuple[Any, ...],
    outputs: tuple[Tensor, ...],
    team: bytes | None,
) -> bool:
    """Runs several cpu kernels in one native call, on torch tensors. Returns False if nothing ran.

    `planner(options, *inputs, *outputs)` is asked once for tensors of these shapes, strides and dtypes.
    """
    if time.monotonic() > plan_cache.recheck_at:
        plan_cache.recheck()
    known, request = plan_cache.native, (options, planner)
    if plan_cache.native_steps(known, request, inputs, outputs, team):
        return True
    given = inputs + outputs
    if not all(is_torch(tensor) and tensor.is_cpu for tensor in given) or not (steps := planner(options, *given)):
        return False
    plan_cache.native_steps = native_function(given, any_strides=True)
    return bool(plan_cache.native_steps(known, request, inputs, outputs, team, native_plan(steps)))
