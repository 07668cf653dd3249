"""The cpu back end: a vectorised kernel on the runtime's thread pool."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from bn3dlab.backends.base import Backend, Launch, Seat, pointers
from bn3dlab.core import timing, workspace
from bn3dlab.core.case import Array
from bn3dlab.core.tensors import addresses_of
from bn3dlab.operators.tiler import Variant
from bn3dlab.toolchain import build, host
from bn3dlab.toolchain.compiler import Compiler

_POOL = workspace.SHIPPED / "kernels/runtime/pool.cpp"
# Loaded once, whatever the compiler or workspace of later calls: two pools would compete for the cores.
_loaded: dict[str, Callable[..., bool]] = {}


current_team: ContextVar[bytes | None] = ContextVar("team", default=None)
R = TypeVar("R")


def on_team(team: bytes | None, function: Callable[..., R]) -> Callable[..., R]:
    """`function`, with its cpu kernels on a framework's OpenMP threads. `team` is the struct Team of pool.cpp."""

    @wraps(function)
    def wrapped(*arguments: Any) -> R:
        token = current_team.set(team)
        try:
            return function(*arguments)
        finally:
            current_team.reset(token)

    return wrapped


def _pool_call(compiler: Compiler) -> Callable[..., bool]:
    if "call" not in _loaded:
        call = build.load(compiler, _POOL, {}).bn3dlab_call
        call.restype = ctypes.c_bool
        _loaded.setdefault("call", call)
    return _loaded["call"]


class CpuLaunch:
    def __init__(self, run: Any, entry: Any, variant: Variant) -> None:
        self._run, self._entry, self._pack = run, entry, struct.Struct(f"{len(variant.buffers)}P").pack
        self.functions = pointers([ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (run, entry)])
        self.tiling, self.scalars = variant.tiling, variant.scalars
        self.no_memory = f"No memory for the kernel's scratch space in {variant.case}."

    def __call__(self, addresses: Sequence[int]) -> None:
        # ctypes releases the GIL for the call.
        if not self._run(self._entry, self.tiling, self._pack(*addresses), self.scalars, current_team.get()):
            raise MemoryError(self.no_memory)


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

    def seat(self, device: int | None) -> Seat:
        cores = [f"core-{n}" for n in host.core_numbers()]
        return Seat(times_on=cores, builds_on=cores)

    def launcher(self, variant: Variant) -> Launch:
        entry = variant.entry(build.load(self.host_compiler, variant.source, variant.defines), "bn3dlab_entry")
        return CpuLaunch(_pool_call(self.host_compiler), entry, variant)

    def timer(self, launch: Launch, arrays: Sequence[Array]) -> timing.Timer:
        """The caller keeps the arrays alive."""
        addresses = addresses_of(arrays)
        return timing.wall_clock(lambda: launch(addresses))

    def sample(self, launches: Sequence[Launch], arrays: Sequence[Array], rounds: int) -> list[list[float]]:
        return timing.interleave([self.timer(launch, arrays) for launch in launches], rounds)
