"""The contract of a back end. Making one raises BackendError if it cannot run on this machine."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab.core.case import Array, Case
from bn3dlab.core.errors import BuildError, unknown
from bn3dlab.core.tensors import addresses_of
from bn3dlab.emulator import CHIPS, Chip
from bn3dlab.toolchain.compiler import Compiler, host_compiler

# Takes the host addresses of the inputs, then of the outputs, and returns when the outputs are written.
Launch = Callable[[Sequence[int]], None]


@dataclass(frozen=True)
class Buffer:
    name: str
    nbytes: int
    is_output: bool


@dataclass(frozen=True)
class Variant:
    """A source file and its defines, with all that a launch needs but the tensors."""

    case: Case
    source: Path
    defines: Mapping[str, str]
    tiling: bytes
    buffers: Sequence[Buffer]
    workspace_bytes: int = 0  # of GM, which an Ascend back end allocates and passes after the outputs

    @property
    def scalars(self) -> bytes:
        return struct.pack(f"{len(self.case.scalars)}d", *self.case.scalars)

    def entry(self, library: object, name: str) -> Any:
        if not hasattr(library, name):
            raise BuildError(f"{self.source} must export {name}; see runtime/abi.h.")
        return getattr(library, name)


def pointers(addresses: Sequence[int]) -> bytes:
    return struct.pack(f"{len(addresses)}P", *addresses)


class Backend(ABC):
    name: str
    time_source: str  # "measured" or "modelled"
    folder: str  # under kernels/<operator>/
    source: str  # the kernel's file in that folder
    cores: int
    cache_bytes: int
    ub_bytes = 0
    arch = 0  # the chip's __NPU_ARCH__
    runtime_sources: Sequence[Path] = ()  # what shapes the times beside the kernel

    def __init__(self, chip: str | None) -> None:
        self.chip = None if chip is None else str(chip).strip().lower()
        if self.chip is not None and self.chip not in CHIPS:
            raise unknown("chip", chip, CHIPS)
        self.host_compiler: Compiler = host_compiler()  # builds the tiling function

    def _take_chip(self, name: str) -> Chip:
        chip = CHIPS[name]
        self.chip, self.ub_bytes, self.arch = name, chip.ub_bytes, int(chip.arch.removeprefix("dav-"))
        return chip

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """The compiler, machine and timer, as far as they shape a time."""

    @abstractmethod
    def launcher(self, variant: Variant) -> Launch:
        """Build the variant."""

    @abstractmethod
    def sample(self, launches: Sequence[Launch], arrays: Sequence[Array], rounds: int) -> list[list[float]]:
        """Microseconds for each launch in each round, taken in turn. A model gives one round: all would be alike."""

    def run(self, launch: Launch, arrays: Sequence[Array]) -> None:
        """Launch once on contiguous host arrays."""
        launch(addresses_of(arrays))
