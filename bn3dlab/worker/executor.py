"""What a worker process does: it builds, launches, judges and times the configurations of a case."""

import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from bn3dlab import backends
from bn3dlab.backends.base import Launch
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import EmulatedLaunch
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import BackendError, BuildError, CheckFailed, ToolchainError
from bn3dlab.core.frozen import frozen
from bn3dlab.core.tensors import addresses_of
from bn3dlab.emulator import Run
from bn3dlab.operators.tiler import SOURCES_CHANGED, Variant
from bn3dlab.precision.checker import EXACT_ELEMENTS, Accepts, Checker
from bn3dlab.precision.extents import require_goldens_shapes
from bn3dlab.toolchain import build

R = TypeVar("R")
_KEPT_BYTES = 2**29  # of tensors; references and remembered outputs take a few times as much again
_HOST_PROBE = """#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>
extern "C" __attribute__((visibility("default"))) const char* bn3dlab_entry() { return "%s"; }
"""
_DEVICE_PROBE = """#include "kernel_operator.h"
__global__ __vector__ void probe_%s() { AscendC::PipeBarrier<PIPE_ALL>(); }
extern "C" __attribute__((visibility("default"))) void bn3dlab_launch(
    const void*, void* const*, const double*, void* stream) {
    probe_%s<<<1, nullptr, stream>>>();
}
"""


class Executor:
    """One kernel and case inside the worker, with its tensors and its built variants."""

    def __init__(self, kernel: BoundKernel) -> None:
        self.kernel = kernel
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self._known: dict[Any, Any] = {}
        self.nbytes: int | None = None  # of the tensors, once they are made

    def identity(self) -> dict[str, Any]:
        return {**self.kernel.backend.identity(), "sources": self.kernel.sources.digests}

    def prepare(self, seed: int, accepts: Accepts | None = None) -> None:
        """Makes the inputs and the runtime, which must not count against any one variant's limits."""
        if self.nbytes is not None:
            return
        operator, case = self.kernel.operator, self.kernel.case
        self._checker = Checker(self.kernel, operator.make_inputs(case, seed), accepts=accepts)
        operator.blank(case, self._checker.inputs, self._checker.outputs)  # may work out the reference
        self.kernel.backend.prepare()
        self.nbytes = sum(array.nbytes for array in self._checker.arrays)

    def build(self, config: Config) -> None:
        """Builds a variant. Raises BuildError, or ToolchainError if nothing else builds either."""
        kernel = self.kernel
        if tuple(config.items()) in self._launches:
            return
        try:
            with frozen(self._known):  # many tilings share one variant
                self._launches[tuple(config.items())] = kernel.launcher(config)
        except BuildError:
            _require_a_working_toolchain(kernel)
            raise
        finally:
            if kernel.tiler.read_sources().digests != kernel.sources.digests:
                raise BackendError(SOURCES_CHANGED)

    def launch(self, config: Config) -> None:
        self._config = config
        try:
            self._checker.run(self._launches[tuple(config.items())])
        except CheckFailed:
            self._blame_the_golden()
            raise

    def judge(self, when: str, measures: bool = True) -> tuple[dict[str, float], dict[str, float]]:
        """Returns each output's largest error in units, and its limit. Those take dozens of runs of a golden."""
        if not measures and self.kernel.case.elements > EXACT_ELEMENTS and self._checker.is_plainly_right():
            return {}, {}
        if not (verdict := self._checker.verdict()).passed:
            self._blame_the_golden()
            raise CheckFailed(when + verdict.reason)
        outputs = verdict.outputs.items()
        return {name: e.max_units for name, e in outputs}, {name: e.limit_units for name, e in outputs}

    def zeros(self) -> list[str]:
        """Names the last launch's outputs that are all zeros."""
        outputs = self._checker.outputs.items()
        return [name for name, own in outputs if own.size and not (own.flat[:64].any() or own.any())]

    def _blame_the_golden(self) -> None:
        """Raises if the default configuration has failed because the golden gives an output the wrong shape."""
        if self._config == self.kernel.tiler.default:
            require_goldens_shapes(self.kernel, self._config, self._checker.inputs)

    def sample(self, configs: Sequence[Config], rounds: int) -> list[list[float]]:
        launches = [self._launches[tuple(config.items())] for config in configs]
        return self.kernel.backend.sample(launches, self._checker.arrays, rounds)

    def likely(self, config: Config) -> list[float]:
        return self.kernel.backend.likely(self._launches[tuple(config.items())], self._checker.arrays)

    def emulate(self, config: Config, constants: Mapping[str, float] | None, values: bool) -> Run:
        """Runs a variant on the emulator. Without `values` it needs no `prepare`, and maps no page of its arrays."""
        self.build(config)
        launch = self._launches[tuple(config.items())]
        assert isinstance(launch, EmulatedLaunch)
        if values:
            self.kernel.operator.blank(self.kernel.case, self._checker.inputs, self._checker.outputs)
        arrays = self._checker.arrays if values else [np.empty(b.nbytes, np.uint8) for b in launch.variant.buffers]
        return launch.trace(addresses_of(arrays), values, constants=constants)

    @cached_property
    def _modelled(self) -> BoundKernel:
        model = self.kernel.backend.model()
        assert model
        return BoundKernel(self.kernel.operator, self.kernel.case, model)

    def model(self, config: Config) -> float:
        """Returns the time that the back end's model foretells."""
        return self._modelled.backend.sample([self._modelled.launcher(config)], self._checker.arrays, 1)[0][0]


def _require_a_working_toolchain(kernel: BoundKernel) -> None:
    """Builds and loads a file that is known to be right. Its text is new each time, so the cache cannot answer."""
    backend, mark = kernel.backend, uuid.uuid4().hex
    try:
        build.load(backend.host_compiler, build.store("probe.cpp", (_HOST_PROBE % mark).encode()), {})
        if backend.chip:
            source = build.store("probe.asc", (_DEVICE_PROBE % (mark, mark)).encode())
            backend.launcher(Variant(kernel.case, source, {}, b"", []))
    except BuildError as error:
        raise ToolchainError(
            f"The toolchain of the {backend.name} back end is broken: it cannot build even an empty kernel. No trial "
            f"is held against the kernel; fix it, and the same command carries on. `bn3dlab doctor` may help.\n{error}"
        ) from None


_executors: dict[str, Executor] = {}  # by case; the last is the open one


def open_case(operator: bytes, case: Case, backend: str, chip: str | None) -> dict[str, Any]:
    """Makes this case the one that `run_step` works on, and returns its kernel's identity."""
    # The cases come round in a fixed order, so dropping the least recently used would drop each before its turn.
    if sum(executor.nbytes or 0 for executor in _executors.values()) > _KEPT_BYTES:
        _executors.popitem()
    executor = _executors.pop(repr(case), None)
    _executors[repr(case)] = executor or Executor(backends.kernel_for(pickle.loads(operator), case, backend, chip))
    return _executors[repr(case)].identity()


def run_step(step: Callable[..., R], *arguments: Any) -> R:
    return step(next(reversed(_executors.values())), *arguments)
