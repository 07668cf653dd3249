"""Keeps the plans of operator calls, and drops them when a source file, the tuned table or a setting changes."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from bn3dlab import backends, operators, workspace
from bn3dlab.backends.base import Launch
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.cpu import CpuLaunch, Step
from bn3dlab.calls import native, tuned_table
from bn3dlab.core.errors import InputError
from bn3dlab.core.tensors import Tensor, is_torch
from bn3dlab.operators import Operator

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


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class _Plans:
    """No lock: a fork could inherit it held, and two threads that make the same plan do no harm."""

    def __init__(self) -> None:
        self.by_signature: dict[object, Any] = {}
        self.native: dict[object, native.NativePlan] = {}  # under the native function's own keys
        self.native_call: native.NativeCall = lambda *_: None  # until the first cpu plan
        self.native_steps: native.NativeCall = lambda *_: None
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


kept = _Plans()


def refresh() -> None:
    """Make the next call see files and settings as they are now."""
    kept.recheck_at = 0.0


tuned_table.watchers.append(refresh)


def named(operator: Operator, options: tuple[Any, ...]) -> dict[str, Any]:
    """A workspace's op.py may have added options, which keep their defaults."""
    return {
        "layout": operators.choose("layout", options[0], list(operator.layouts)),
        **dict(zip(operator.options, options[1:], strict=False)),
    }


def require_count(operator: Operator, what: str, count: int, names: Collection[str]) -> None:
    """A workspace's op.py may have added a tensor, for which the kernel would get no address."""
    if count != len(names):
        raise InputError(
            f"This call has {count} {what}, but the op.py of {operator.name} declares {', '.join(names)}. "
            "Give the changed operator a name of its own."
        )


def launcher(kernel: BoundKernel, config: Mapping[str, Any] | str | None) -> Launch:
    results = workspace.results_folder()
    for path in [*kernel.paths, tuned_table.path(results)]:
        kept.files.setdefault(path, _stamp(path))
    return kernel.launcher(tuned_table.choose(results, kernel, config))


def host_step(name: str, shape: Sequence[int], dtype: Any, options: tuple[Any, ...], places: Sequence[int]) -> Step:
    """The tuned cpu kernel, for a caller that vouches for the addresses. `options` is as in `call`."""
    if time.monotonic() > kept.recheck_at:
        kept.recheck()
    known, signature = kept.host_launches, (name, shape, dtype, options)
    if (launch := known.get(signature)) is None:
        operator = operators.find(name)
        case = operator.case(tuple(shape), dtype, **named(operator, options))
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
    """Several cpu kernels in one native call, on torch tensors. False if nothing ran.

    `planner(options, *inputs, *outputs)` is asked once for tensors of these shapes, strides and dtypes.
    """
    if time.monotonic() > kept.recheck_at:
        kept.recheck()
    known, request = kept.native, (options, planner)
    if kept.native_steps(known, request, inputs, outputs, team):
        return True
    given = inputs + outputs
    if not all(is_torch(tensor) and tensor.is_cpu for tensor in given) or not (steps := planner(options, *given)):
        return False
    kept.native_steps = native.call_for(given, any_strides=True)
    return bool(kept.native_steps(known, request, inputs, outputs, team, native.plan(steps)))
