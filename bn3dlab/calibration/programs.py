"""The small programs of native/calibration, which stand for published kernels and are timed on a card."""

import csv
import ctypes
import struct
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

from bn3dlab import emulator
from bn3dlab.core.errors import HazardError
from bn3dlab.emulator.chips import FOLDER, find_chip
from bn3dlab.toolchain.build import cache_folder

SOURCE = FOLDER.parent / "calibration" / "kernel.asc"
# As programs.h numbers them.
KERNELS = ("sweep", "flagged", "queued", "resident")
WORK = (
    *("nothing", "scalar_add", "add", "strided_add", "mul", "div", "exp", "sqrt", "adds", "muls", "gelu_calls"),
    *("gelu", "norm_calls", "norm_functions", "spread", "modulo", "softmax_calls", "softmax_functions"),
    *("softmax_merged", "short_softmax", "curve", "broadcast", "axpy", "row_sums", "column_sums"),
)
_REPETITIONS = 100
_APART = 1 << 40  # a timing-only run touches no byte, so any addresses do


@cache
def _library(chip: str, _cache_folder: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(emulator.library(SOURCE, {}, chip=chip)))


@dataclass(frozen=True)
class Probe:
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
        """Returns the first argument of bn3dlab_launch, whose tensors are two inputs and an output."""
        numbers = astuple(replace(self, pitch=self.pitch or self.nbytes))[2:]
        return struct.pack("12q", KERNELS.index(self.kernel), WORK.index(self.work), *numbers)

    @property
    def tensor_bytes(self) -> int:
        """Returns what each of the three tensors must hold."""
        if self.kernel == "resident":
            return 32
        if self.kernel == "sweep":
            return self.second * self.pitch
        abreast = max(self.pitch // self.nbytes, 1)
        return -(-self.cores // abreast) * abreast * max(self.count, 2) * self.runs * self.nbytes

    def model(self, chip: str, constants: Mapping[str, float] | None = None) -> emulator.Launch:
        entry = _library(chip, cache_folder()).bn3dlab_launch
        memory = [emulator.Region(name, _APART * (1 + n), self.tensor_bytes, True) for n, name in enumerate("xyz")]
        tensors = (ctypes.c_void_p * 3)(*(region.address for region in memory))
        run = emulator.run(
            lambda: entry(self.tiling, tensors, None, None), memory, chip=chip, values=False, constants=constants
        )
        if run.findings:
            raise HazardError(f"The emulator refuses {self}: {run.findings[0]}")
        return run.launches[0]


def timings(chip: str) -> list[tuple[dict[str, str], Probe]]:
    """Returns the chip's rows of timings.csv, each with the probe that stands for the published kernel."""
    lines = [line for line in SOURCE.with_name("timings.csv").read_text().splitlines() if not line.startswith("#")]
    found = []
    for row in csv.DictReader(lines):
        if row["chip"] == find_chip(chip).name:
            numbers = {name: int(value, 0) for name, value in (word.split("=") for word in row["numbers"].split())}
            found.append((row, Probe(row["kernel"], row["work"] or "nothing", **numbers)))
    return found


def probes(chip: str, cores: int | None = None) -> dict[str, Probe]:
    """Returns programs whose task durations tell the constants of a card with so many vector cores."""
    cores = cores or find_chip(chip).cores
    found = {f"idle_{count}": Probe("resident", cores=count) for count in (1, max(cores // 2, 1), cores)}
    found["scalar_add"] = Probe("resident", "scalar_add", nbytes=8192, second=8192, third=16384)
    found["queued_small_tiles"] = Probe("queued", "adds", count=256, nbytes=256, buffers=2)
    found["queued_deeply"] = Probe("queued", "adds", count=256, nbytes=256, buffers=4)  # so that S is the limit
    for row, program in timings(chip):
        if program.kernel == "resident":  # so that the work outweighs the launch
            program = replace(program, count=max(program.count, _REPETITIONS))
        if program.cores > cores:  # a sweep keeps each core's rows
            program = replace(program, cores=cores, second=program.second // program.cores * cores)
        if program not in found.values():
            found[row["name"]] = program
    return found
