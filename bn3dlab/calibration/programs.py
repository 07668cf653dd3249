"""The small programs of native/calibration, and how they run on the emulator."""

import ctypes
import struct
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

from bn3dlab.core.errors import HazardError
from bn3dlab.emulator import builds, runs
from bn3dlab.emulator.chips import FOLDER
from bn3dlab.emulator.results import Launch
from bn3dlab.toolchain.build import cache_folder

SOURCE = FOLDER.parent / "calibration" / "kernel.asc"
# As programs.h numbers them.
KERNELS = ("sweep", "flagged", "queued", "resident")
WORK = (
    *("nothing", "scalar_add", "add", "strided_add", "mul", "div", "exp", "sqrt", "adds", "muls", "gelu_calls"),
    *("gelu", "norm_calls", "norm_functions", "spread", "modulo", "softmax_calls", "softmax_functions"),
    *("softmax_merged", "short_softmax", "curve", "broadcast", "axpy", "row_sums", "column_sums"),
)
_APART = 1 << 40  # a timing-only run touches no byte, so any addresses do


@cache
def _library(chip: str, _cache_folder: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(builds.library(SOURCE, {}, chip=chip)))


@dataclass(frozen=True)
class Program:
    """One launch of SOURCE. programs.h says what the numbers mean."""

    kernel: str
    work: str = "nothing"
    cores: int = 1
    variant: int = 0
    count: int = 1
    nbytes: int = 32
    runs: int = 1
    pitch: int = 0  # 0 for runs that abut
    buffers: int = 1
    bypass: int = 0
    second: int = 0
    third: int = 0

    @property
    def tiling(self) -> bytes:
        """The first argument of bn3dlab_launch, whose tensors are two inputs and an output."""
        numbers = astuple(replace(self, pitch=self.pitch or self.nbytes))[2:]
        return struct.pack("12q", KERNELS.index(self.kernel), WORK.index(self.work), *numbers)

    @property
    def tensor_bytes(self) -> int:
        """What each of the three tensors must hold."""
        if self.kernel == "resident":
            return 32
        if self.kernel == "sweep":
            return self.second * self.pitch
        abreast = max(self.pitch // self.nbytes, 1)
        return -(-self.cores // abreast) * abreast * max(self.count, 2) * self.runs * self.nbytes

    def model(self, chip: str, constants: Mapping[str, float] | None = None) -> Launch:
        entry = _library(chip, cache_folder()).bn3dlab_launch
        memory = [runs.Region(name, _APART * (1 + n), self.tensor_bytes, True) for n, name in enumerate("xyz")]
        tensors = (ctypes.c_void_p * 3)(*(region.address for region in memory))
        run = runs.run(
            lambda: entry(self.tiling, tensors, None, None), memory, chip=chip, values=False, constants=constants
        )
        if run.findings:
            raise HazardError(f"The emulator refuses {self}: {run.findings[0]}")
        return run.launches[0]
