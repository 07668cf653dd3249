"""The sim back end: the AscendC source on the emulator. Its times are modelled."""

import mmap
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bn3dlab import emulator
from bn3dlab.backends.base import Backend, Launch, as_packed, pointers
from bn3dlab.core.case import Array, Case
from bn3dlab.core.errors import HazardError
from bn3dlab.core.progress import launching
from bn3dlab.core.tensors import addresses_of
from bn3dlab.core.text import counted
from bn3dlab.emulator import calibrated
from bn3dlab.operators.tiler import Variant
from bn3dlab.toolchain import build

DEFAULT_CHIP = "ascend950"
_SHOWN_FINDINGS = 5
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names only from 3.13


def reserve(sizes: Sequence[int]) -> list[Array]:
    """Returns arrays of so many bytes that take no memory. They lie far apart, so a stray pointer names no other."""
    pitch = 2 * (max(sizes, default=0) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, pitch * (len(sizes) + 1), mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)
    return [room[pitch // 2 + n * pitch :][:size] for n, size in enumerate(sizes)]


def hazard_error(findings: Sequence[emulator.Finding], case: Case) -> HazardError:
    shown = map(str, findings[:_SHOWN_FINDINGS])
    error = HazardError("\n".join([f"The emulator has {counted(len(findings), 'finding')} in {case}:", *shown]))
    error.findings = list(findings)
    return error


class EmulatedLaunch:
    def __init__(self, variant: Variant, chip: str, overflows: bool = False) -> None:
        path = emulator.library(
            variant.source,
            variant.defines,
            overflows,
            chip=chip,
            auto_sync=variant.auto_sync,
            folders=variant.folders,
            checks_pointers=True,
        )
        self.library = library = build.open_library(path, variant.source.name)
        self._entry = variant.entry(library, "bn3dlab_launch")
        self.variant, self._chip = variant.finish(variant, library), chip
        self.time_us: float | None = None  # of the last run
        self.constants: dict[str, float] = {}  # the cost model's, in that run
        self.warnings: Sequence[emulator.RunWarning] = ()  # of that run
        self.interval_us = 0.0, 0.0  # likewise

    def trace(
        self,
        addresses: Sequence[int],
        values: bool = True,
        timeline: bool = False,
        core_order: int = 0,
        constants: Mapping[str, float] | None = None,
        **options: bool,
    ) -> emulator.Run:
        """Runs it. The `options` are `survey` and `advises`, as in `emulator.run`."""
        variant = self.variant
        options.update(values=values, timeline=timeline)
        # Each run has its own, so that threads can share a launch.
        workspace = np.empty(variant.workspace_bytes, np.uint8) if values else reserve([variant.workspace_bytes])[0]
        with as_packed(variant.buffers if values else (), addresses) as packed:
            data = np.frombuffer(variant.constants_for(packed), np.uint8)
            memory = [
                *(
                    emulator.Region(buffer.name, address, buffer.nbytes, buffer.in_place or not buffer.is_output)
                    for buffer, address in zip(variant.buffers, packed, strict=True)
                ),
                emulator.Region("the workspace", workspace.ctypes.data, workspace.nbytes, False, is_scratch=True),
                emulator.Region("the tiling data", data.ctypes.data, data.nbytes, True, holds_arguments=True),
            ]

            def launch() -> None:
                with launching("sim"):
                    self._entry(variant.tiling, pointers([each.address for each in memory]), variant.scalars, None)

            run = emulator.run(launch, memory, chip=self._chip, seed=core_order, constants=constants, **options)
        self.constants = emulator.in_force(self._chip, constants)
        self.time_us, self.warnings = sum(launch.time_us for launch in run.launches), run.warnings
        self.interval_us = emulator.interval(run.launches)
        return run

    def survey(self) -> emulator.Run:
        """Follows only the addresses in GM, which takes no memory and a bounded number of steps."""
        addresses = addresses_of(room := reserve([buffer.nbytes for buffer in self.variant.buffers]))
        run = self.trace(addresses, values=False, survey=True)
        numbers = {address: n for n, address in enumerate(addresses) if room[n].size}
        return replace(
            run, gaps=[replace(gap, region=numbers[gap.region]) for gap in run.gaps if gap.region in numbers]
        )

    def __call__(self, addresses: Sequence[int]) -> None:
        if findings := self.trace(addresses).findings:
            raise hazard_error(findings, self.variant.case)


class Sim(Backend):
    name = "sim"
    time_source = "modelled"
    folder = "ascend"
    source = "kernel.asc"
    is_exact = True
    chip: str

    def __init__(self, chip: str | None) -> None:
        super().__init__(chip or DEFAULT_CHIP)
        facts = self._take_chip(self.chip)
        self.cores, self.cache_bytes = facts.cores, facts.l2_bytes

    def identity(self) -> dict[str, str]:
        # The host's compiler does not shape a modelled time, so these studies carry over between machines.
        return {"compiler": "emulator", "machine": f"emulated {self.chip}", "timer": "cost model, cold L2"}

    def runtime_digests(self) -> dict[str, str]:
        return emulator.identity(self.chip)

    def notes(self) -> list[str]:
        return calibrated.notes(self.chip)

    def run(self, launch: Launch, arrays: Sequence[Array]) -> None:
        launch(addresses_of(arrays))  # it marks the launch itself, apart from the reading of its report

    def prepare(self) -> None:
        emulator.runtimes()

    def launcher(self, variant: Variant) -> EmulatedLaunch:
        return EmulatedLaunch(variant, self.chip)

    def warnings(self, variant: Variant) -> list[emulator.CompilerWarning]:
        return emulator.warnings(variant.source, variant.defines, chip=self.chip, folders=variant.folders)

    def sample(self, launches: Sequence[Launch], arrays: Sequence[Array], rounds: int) -> list[list[float]]:
        times = []
        for launch in launches:
            assert isinstance(launch, EmulatedLaunch)
            if launch.constants != emulator.in_force(self.chip):
                run = launch.trace(addresses_of(arrays), values=False)
                if run.reads_values:
                    launch.trace(addresses_of(arrays))
            times.append([launch.time_us or 0.0])
        return times

    def likely(self, launch: Launch, arrays: Sequence[Array]) -> list[float]:
        assert isinstance(launch, EmulatedLaunch)
        self.sample([launch], arrays, 1)
        return list(launch.interval_us)
