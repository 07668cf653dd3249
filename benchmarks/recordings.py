"""Launches of whole operators, kept as counts of what they issued, so that the cost model can time them again.

To add one, run it with BN3DLAB_EMULATOR_RECORDING naming a file. Put the line that the emulator writes there into
steps.txt.xz, after a name and a space, and its published time into timings.csv.
"""

import csv
import ctypes
import lzma
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from bn3dlab import emulator
from bn3dlab.core.errors import StoreError
from bn3dlab.emulator.chips import words

FOLDER = Path(__file__).with_name("recorded")


@cache
def _row(chip: str, constants: tuple[tuple[str, float], ...]) -> bytes:
    return words(emulator.in_force(chip, dict(constants))).encode()


@cache
def _runtime() -> ctypes.CDLL:
    runtime = emulator.runtimes()[0]
    runtime.bn3dlab_emulator_replay.restype = ctypes.c_bool
    return runtime


@dataclass(frozen=True, eq=False)
class Recording:
    """One launch. The fit takes it as it takes a probe. Its cycles on V stay those of the model that recorded it."""

    numbers: np.ndarray
    kernel = work = "recorded"

    @classmethod
    def of(cls, line: str) -> "Recording":
        return cls(np.fromstring(line, np.int64, sep=" "))

    def model(self, chip: str, constants: Mapping[str, float] | None = None) -> emulator.Launch:
        row, times = _row(chip, tuple((constants or {}).items())), (ctypes.c_double * 4)()
        if not _runtime().bn3dlab_emulator_replay(row, ctypes.c_void_p(self.numbers.ctypes.data), times):
            raise StoreError(f"The emulator does not read a recording of version {self.numbers[0]}.")
        time, fixed, fetch, guessed = times
        return emulator.Launch(time, "", 0, {}, 0, (), fixed_us=fixed, fetch_us=fetch, guessed_us=guessed)


def recorded(chip: str, longest_us: float) -> list[tuple[dict[str, str], Recording]]:
    """Returns the chip's rows of timings.csv, each with its launch."""
    table = csv.DictReader(line for line in (FOLDER / "timings.csv").read_text().splitlines() if line[0] != "#")
    rows = {row["name"]: row for row in table if row["chip"] == chip and float(row["published_us"]) <= longest_us}
    with lzma.open(FOLDER / "steps.txt.xz", "rt") as file:
        lines = (line.partition(" ") for line in file)
        return [(rows[name], Recording.of(steps)) for name, _, steps in lines if name in rows]
