"""The published times of native/calibration/timings.csv, each with the small program that stands for its own."""

import csv
from dataclasses import dataclass, replace

from bn3dlab.calibration.programs import SOURCE, Program
from bn3dlab.calibration.solver import Measurement
from bn3dlab.emulator.chips import find_chip

_NOISE = {"card": 0.06, "simulator": 0.09}
# A pipe's time helps to tell the constants apart, but the profiler does not say just what it counts.
_PIPE_NOISE = {"V": 0.12, "MTE2": 0.15, "MTE3": 0.15, "S": 0.3}
_SET_UP_US = 1.0  # of the launch, which the profiler counts to S
_REPETITIONS = 100


@dataclass(frozen=True)
class Row:
    name: str
    family: str  # rows are left out by what comes before a slash, and put in order by the whole
    fitted: bool  # False for the rows that are kept to check the fit
    figure: Measurement
    pipes: tuple[Measurement, ...]

    @property
    def group(self) -> str:
        return self.family.partition("/")[0]


def _pairs(text: str) -> dict[str, str]:
    return dict(word.split("=") for word in text.split())


def _row(cells: dict[str, str]) -> Row:
    numbers = {name: int(value, 0) for name, value in _pairs(cells["numbers"]).items()}
    program = Program(cells["kernel"], cells["work"] or "nothing", **numbers)
    time, scale, metric = float(cells["published"]), float(cells["scale"] or 1), cells["metric"]
    time_us = time / find_chip(cells["chip"]).constants["clock_mhz"] if metric == "vector_cycles" else time
    figure = Measurement(program, time_us, None if metric == "task_us" else "V", scale, _NOISE[cells["timed_on"]])
    pipes = tuple(
        Measurement(program, float(busy) - _SET_UP_US * (pipe == "S"), pipe, scale, _PIPE_NOISE[pipe])
        for pipe, busy in _pairs(cells["pipes_us"]).items()
    )
    return Row(cells["name"], cells["family"], cells["use"] == "fit", figure, pipes)


def published(chip: str) -> list[Row]:
    lines = [line for line in SOURCE.with_name("timings.csv").read_text().splitlines() if not line.startswith("#")]
    return [_row(cells) for cells in csv.DictReader(lines) if cells["chip"] == find_chip(chip).name]


def probes(chip: str, cores: int | None = None) -> dict[str, Program]:
    """Programs whose task durations tell the constants of a card with so many vector cores."""
    cores = cores or find_chip(chip).cores
    found = {f"idle_{count}": Program("resident", cores=count) for count in (1, max(cores // 2, 1), cores)}
    found["scalar_add"] = Program("resident", "scalar_add", nbytes=8192, second=8192, third=16384)
    found["queued_small_tiles"] = Program("queued", "adds", count=256, nbytes=256, buffers=2)
    found["queued_deeply"] = Program("queued", "adds", count=256, nbytes=256, buffers=4)  # so that S is the limit
    for row in published(chip):
        program = row.figure.program
        if program.kernel == "resident":  # so that the work outweighs the launch
            program = replace(program, count=max(program.count, _REPETITIONS))
        if program.cores > cores:  # a sweep keeps each core's rows
            program = replace(program, cores=cores, second=program.second // program.cores * cores)
        if program not in found.values():
            found[row.name] = program
    return found
