"""Runs AscendC on the host: values, findings and a modelled time. docs/emulator.md is the manual."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int64, c_uint64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab.core.errors import InputError
from bn3dlab.core.journal import recorded
from bn3dlab.emulator import builds, process
from bn3dlab.emulator.builds import library, runtimes
from bn3dlab.emulator.calibrated import constants, identity, in_force, plausible
from bn3dlab.emulator.chips import CHIPS, Chip, interval_text, words
from bn3dlab.emulator.portability import warnings
from bn3dlab.emulator.process import Echo, Limits
from bn3dlab.emulator.results import CompilerWarning, Emulation, Finding, Launch, Run, RunWarning, interval, parse
from bn3dlab.toolchain.build import cache_folder

__all__ = [
    "CHIPS",
    "Chip",
    "CompilerWarning",
    "Emulation",
    "Finding",
    "Launch",
    "Limits",
    "Region",
    "Run",
    "RunWarning",
    "constants",
    "emulate",
    "identity",
    "in_force",
    "interval",
    "interval_text",
    "library",
    "plausible",
    "run",
    "runtimes",
    "warnings",
]


@dataclass(frozen=True)
class Region:
    """Host memory that stands for one GM allocation."""

    name: str
    address: int
    nbytes: int
    initialised: bool
    holds_arguments: bool = False  # such as the tiling data: reading them by pointer is no reading of values
    is_scratch: bool = False  # a workspace: never-written data may pass through it


def run(
    call: Callable[[], object],
    memory: Sequence[Region],
    *,
    chip: str = "ascend950",
    values: bool = True,
    timeline: bool = False,
    survey: bool = False,
    seed: int = 0,
    advises: bool = False,
    constants: Mapping[str, float] | None = None,
) -> Run:
    """Checks and times the launches that `call` makes on this thread, in libraries from `library`.

    Without `values` only a raw pointer touches a byte of GM. A `survey` has no values and no time: it follows only the
    addresses in GM, and cuts a long launch short. A `seed` other than 0 shuffles the order in which the cores run.
    `constants` replace those of the cost model. With `advises`, each launch is also timed as advice would change it.
    """
    row = words({**in_force(chip, constants), "advises": advises}).encode()
    opened = []
    report = b""
    try:
        for runtime in runtimes():
            runtime.bn3dlab_emulator_begin(row, *map(c_bool, (values and not survey, timeline, survey)), c_uint64(seed))
            opened.append(runtime)
            for region in memory:
                kind = map(c_bool, (region.initialised, region.holds_arguments, region.is_scratch))
                runtime.bn3dlab_emulator_region(
                    region.name.encode(), c_int64(region.address), c_int64(region.nbytes), *kind
                )
        call()
    finally:
        for runtime in opened:
            runtime.bn3dlab_emulator_end.restype = c_char_p
            report += runtime.bn3dlab_emulator_end()
    return parse(report)


@recorded(lambda emulation: emulation.reason)
def emulate(
    file: str | os.PathLike[str],
    defines: Mapping[str, str] | None = None,
    *,
    chip: str = "ascend950",
    auto_sync: bool = True,
    folders: Sequence[Path] = (),
    arguments: Sequence[str] = (),
    values: bool = True,
    timeline: bool = False,
    sources: Sequence[str | os.PathLike[str]] = (),
    includes: Sequence[str | os.PathLike[str]] = (),
    output: str | os.PathLike[str] | None = None,
    limits: Limits | None = None,
    echo: Echo | None = None,
    advises: bool = False,
    constants: Mapping[str, float] | None = None,
) -> Emulation:
    """Builds a stand-alone AscendC program from `file` and its other `sources`, and runs it in the current folder.

    Each is compiled after the headers in `includes`. The executable is kept if `output` names a place for it.
    `echo` gets what the program prints, as it comes. `advises` and `constants` are as in `run`.
    """
    files, headers = ([Path(name).expanduser() for name in names] for names in ((file, *sources), includes))
    for path in (*files, *headers):
        if not path.is_file():
            raise InputError(f"{path.absolute()} is not a file.")
    if output and any(Path(output).resolve() == path.resolve() for path in (*files, *headers)):
        raise InputError(f"The executable would replace {output}. Give it another name.")
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        program = Path(output or Path(scratch, "program")).absolute()
        report = Path(scratch, "report")
        options: dict[str, Any] = {"chip": chip, "auto_sync": auto_sync, "folders": folders, "includes": headers}
        builds.program(files, program, builds.Options(defines or {}, **options))
        warned = tuple(dict.fromkeys(each for path in files for each in warnings(path, defines, **options)))
        report.touch()
        environment = {
            "BN3DLAB_EMULATOR_REPORT": str(report),
            "BN3DLAB_EMULATOR_OPTIONS": f" values={values:d} timeline={timeline:d}",
            "BN3DLAB_EMULATOR_CHIP": words({**in_force(chip, constants), "advises": advises}),
        }
        done = process.run([program, *arguments], environment, limits or Limits(), echo)
        found = parse(report.read_bytes())
    return Emulation(found.findings, found.launches, **vars(done), warnings=(*warned, *found.warnings))
