"""The contract of a back end. Making one raises BackendError if it cannot run on this machine."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from bn3dlab.core import narrow
from bn3dlab.core.case import Array
from bn3dlab.core.progress import launching
from bn3dlab.core.tensors import addresses_of
from bn3dlab.emulator import CHIPS, Chip, CompilerWarning
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators.tiler import Buffer, Target, Variant
from bn3dlab.toolchain.compiler import Compiler, host_compiler

# Takes the host addresses of the inputs, then of the outputs, and returns when the outputs are written.
Launch = Callable[[Sequence[int]], None]
_MARGIN_BYTES = 4096  # around a packed copy, so that a stray store does not damage the heap


@contextmanager
def as_packed(buffers: Sequence[Buffer], addresses: Sequence[int]) -> Iterator[list[int]]:
    """Gives the addresses for a launch, with packed copies for 4-bit tensors. Unpacks those that are outputs after."""
    copies = {}
    for number, buffer in enumerate(buffers):
        if buffer.nibbles:
            own = np.ctypeslib.as_array((ctypes.c_uint8 * buffer.nibbles).from_address(addresses[number]))
            copies[number] = own, np.pad(narrow.packed(own), _MARGIN_BYTES)[_MARGIN_BYTES:]
    try:
        yield [copies[n][1].ctypes.data if n in copies else address for n, address in enumerate(addresses)]
    finally:
        for number, (own, pairs) in copies.items():
            if buffers[number].is_output:
                own[:] = narrow.unpacked(pairs, own.size)


def pointers(addresses: Sequence[int]) -> bytes:
    return struct.pack(f"{len(addresses)}P", *addresses)


@dataclass(frozen=True)
class WorkerResources:
    """Where one worker of a sweep runs. Sweeps on a host take turns on the cores and cards that these name."""

    times_on: Sequence[str] = ()
    builds_on: Sequence[str] = ()  # which a build would disturb
    environment: Mapping[str, str] = field(default_factory=dict)


class Backend(Target, ABC):
    cache = "cold"  # at the start of a timed launch
    is_exact = False  # the time is the same in every sample, so one is enough
    samples_singly = False  # a sample costs only its own launches, which run on the tensors that are judged
    sampling_seconds = 0.0  # that taking samples may need, beside the launches
    packages: Sequence[str] = ()  # whose versions a sweep records

    def __init__(self, chip: str | None) -> None:
        self.chip = None if chip is None else find_chip(chip).name
        self.host_compiler: Compiler = host_compiler()

    def _take_chip(self, name: str) -> Chip:
        chip = CHIPS[name]
        self.chip, self.ub_bytes, self.arch = name, chip.ub_bytes, int(chip.arch.removeprefix("dav-"))
        return chip

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Names the compiler, machine and timer, as far as they shape a time."""

    @abstractmethod
    def launcher(self, variant: Variant) -> Launch:
        """Builds the variant, and returns its launch."""

    @abstractmethod
    def sample(self, launches: Sequence[Launch], arrays: Sequence[Array], rounds: int) -> list[list[float]]:
        """Times each launch in each round, in turn, in microseconds. A model gives one round: all would be alike."""

    def likely(self, launch: Launch, arrays: Sequence[Array]) -> list[float]:
        """Returns the interval around a model's time in which a card's is likely to lie."""
        return []

    def warnings(self, variant: Variant) -> list[CompilerWarning]:
        """Returns what the vendor's compiler would refuse in the variant, where another has built it."""
        return []

    def run(self, launch: Launch, arrays: Sequence[Array]) -> None:
        """Launches once on contiguous host arrays."""
        with launching(self.name):
            launch(addresses_of(arrays))

    def runtime_digests(self) -> dict[str, str]:
        """Returns the digests of our own code that shapes the times beside the kernel."""
        return {}

    def notes(self) -> list[str]:
        """Returns what the reader of its times should know."""
        return []

    def prepare(self) -> None:
        """Builds what all variants need, so that no trial's time limit pays for it."""

    def resources(self, device: int | None) -> WorkerResources:
        return WorkerResources()

    def model(self) -> "Backend | None":
        """Returns a back end that predicts this one's times, if there is one."""
        return None
