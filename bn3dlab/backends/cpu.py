"""The cpu back end: a vectorised kernel on the runtime's thread pool."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from bn3dlab import workspace
from bn3dlab.backends.base import Backend, Launch, WorkerResources, pointers
from bn3dlab.core import timing
from bn3dlab.core.case import Array
from bn3dlab.core.tensors import addresses_of
from bn3dlab.operators.tiler import Variant
from bn3dlab.toolchain import build, host
from bn3dlab.toolchain.compiler import host_compiler

_POOL = workspace.NATIVE / "runtime/pool.cpp"
# Loaded once, whatever the compiler or workspace of later calls: two pools would compete for the cores.
_loaded: dict[str, Callable[..., bool]] = {}


current_team: ContextVar[bytes | None] = ContextVar("team", default=None)
R = TypeVar("R")


def on_team(team: bytes | None, function: Callable[..., R]) -> Callable[..., R]:
    """Wraps `function` to run its cpu kernels on a framework's OpenMP threads. `team` is pool.cpp's struct Team."""

    @wraps(function)
    def wrapped(*arguments: Any) -> R:
        token = current_team.set(team)
        try:
            return function(*arguments)
        finally:
            current_team.reset(token)

    return wrapped


def _pool_call() -> Any:
    if "call" not in _loaded:
        call = build.load(host_compiler(), _POOL, {}).bn3dlab_call
        call.restype = ctypes.c_bool
        _loaded.setdefault("call", call)
    return _loaded["call"]


class CpuLaunch:
    def __init__(self, entry: Any, tiling: bytes, scalars: bytes, about: object) -> None:
        self._run, self._entry, self.tiling, self.scalars = _pool_call(), entry, tiling, scalars
        self.functions = pointers([ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (self._run, entry)])
        self.no_memory = f"No memory for the kernel's scratch space in {about}."

    def __call__(self, addresses: Sequence[int]) -> None:
        # ctypes releases the GIL for the call.
        if not self._run(self._entry, self.tiling, pointers(addresses), self.scalars, current_team.get()):
            raise MemoryError(self.no_memory)


# A kernel, and the places of its tensors among a call's inputs and outputs.
Step = tuple[CpuLaunch, Sequence[int]]


class Cpu(Backend):
    name = "cpu"
    time_source = "measured"
    folder = "cpu"
    source = "kernel.cpp"
    cache = "warm"
    samples_singly = True

    def __init__(self, chip: str | None) -> None:
        super().__init__(chip)
        self.chip = None
        self.cores = host.cores()
        self.cache_bytes = host.last_cache_bytes()

    def identity(self) -> dict[str, str]:
        machine = f"{host.processor()}, {self.cores} threads, {self.cache_bytes / 2**20:g} MiB cache"
        return {"compiler": str(self.host_compiler), "machine": machine, "timer": timing.WALL_CLOCK}

    def runtime_digests(self) -> dict[str, str]:
        return build.read_sources([_POOL]).digests

    def resources(self, device: int | None) -> WorkerResources:
        cores = [f"core-{n}" for n in host.core_numbers()]
        return WorkerResources(times_on=cores, builds_on=cores)

    def launcher(self, variant: Variant) -> Launch:
        entry = variant.entry(build.load(self.host_compiler, variant.source, variant.defines), "bn3dlab_entry")
        return CpuLaunch(entry, variant.tiling, variant.scalars, variant.case)

    def timer(self, launch: Launch, arrays: Sequence[Array]) -> timing.Timer:
        """Returns a timer of the launch. The caller keeps the arrays alive."""
        addresses = addresses_of(arrays)
        return timing.wall_clock(lambda: launch(addresses))

    def sample(self, launches: Sequence[Launch], arrays: Sequence[Array], rounds: int) -> list[list[float]]:
        return timing.interleave([self.timer(launch, arrays) for launch in launches], rounds)
