"""What a worker process does: it builds, launches, judges and times the configurations of one case."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bn3dlab import backends, emulator, operators
from bn3dlab.api.tracing import trace_kernel
from bn3dlab.backends.base import Launch
from bn3dlab.backends.kernel import Kernel
from bn3dlab.backends.sim import Sim
from bn3dlab.core.case import Array, Case, Config
from bn3dlab.core.errors import BackendError, CheckFailed
from bn3dlab.precision.checking import Checker
from bn3dlab.toolchain import build
from bn3dlab.tuning.worker import serve

SOURCES_CHANGED = (
    "The kernel's sources changed during the sweep, so it stopped. "
    "The finished trials are kept with the old sources; the same command starts on the new ones."
)


def _checksum(array: Array) -> tuple[int, bytes]:
    """At the speed of memory: a CRC would take longer than the trial."""
    data = array.reshape(-1).view(np.uint8)
    whole = data.size // 8 * 8
    return int(data[:whole].view(np.uint64).sum()), data[whole:].tobytes()


class Rig:
    def open(self, case: Case, backend: str, chip: str | None) -> dict[str, Any]:
        self._kernel = backends.kernel_for(operators.find(case.operator), case, backend, chip)
        self._launches: dict[tuple[int, ...], Launch] = {}
        return self._kernel.identity()

    def space(self) -> list[Config]:
        return self._kernel.space()

    def prepare(self, seed: int) -> None:
        """All that is no one variant's fault, and so must not count against its limits."""
        self._checker = Checker(self._kernel, seed)
        self._checksums = {name: _checksum(array) for name, array in self._checker.inputs.items()}
        if isinstance(self._kernel.backend, Sim):
            emulator.building.runtimes()

    def build(self, config: Config) -> None:
        kernel = self._kernel
        if tuple(config.values()) in self._launches:
            return
        try:
            self._launches[tuple(config.values())] = kernel.launcher(config)
        finally:
            if build.read_sources(kernel.sources.paths, kernel.source.parent).digests != kernel.sources.digests:
                raise BackendError(SOURCES_CHANGED)

    def launch(self, config: Config) -> None:
        for output in self._checker.outputs.values():
            output.fill(np.nan)  # shows an element that is never written, or one that is added to
        self._kernel.backend.run(self._launches[tuple(config.values())], self._checker.arrays)

    def judge(self, when: str) -> None:
        for name, array in self._checker.inputs.items():
            if _checksum(array) != self._checksums[name]:
                raise CheckFailed(f"{when}The kernel wrote to its input {name}.")
        if not (verdict := self._checker.judge_outputs()).passed:
            raise CheckFailed(when + verdict.reason)

    def sample(self, configs: Sequence[Config], rounds: int) -> list[list[float]]:
        launches = [self._launches[tuple(config.values())] for config in configs]
        return self._kernel.backend.sample(launches, self._checker.arrays, rounds)

    @cached_property
    def _emulated(self) -> Kernel:
        card = self._kernel.backend
        model = Sim(card.chip)
        model.cores = card.cores  # so that the tiling is the one that the card will get
        return Kernel(self._kernel.operator, self._kernel.case, model)

    def model(self, config: Config) -> float:
        return trace_kernel(self._emulated, config).time_us


def main() -> None:
    serve(Rig())
