"""The toy kernel of the tuner's tests, and ways to watch sweeps from outside."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
from support import BN, ROOT

import bn3dlab

STANDINS = ROOT / "tests/standins"
SHAPE = (2, 3, 4, 5, 6)


class Toy:
    """Puts the toy in the place of BN3DTrainingReduceGrad's cpu kernel, with one knob n from 0 to `points` - 1."""

    def __init__(self, kernels, monkeypatch, points, clock="100 + n", faults=""):
        self.folder, self._monkeypatch = kernels / BN / "cpu", monkeypatch
        shutil.copytree(STANDINS / "toy", self.folder, dirs_exist_ok=True)
        (self.folder / "knobs.toml").write_text(f"version = 1\n[knobs.n]\nvalues = {list(range(points))}\n")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(STANDINS / "clock"), str(ROOT)]))
        monkeypatch.setenv("BN3DLAB_LOCKS", str(Path("host-locks").resolve()))
        self.script(clock, faults)

    def script(self, clock="100 + n", faults=""):
        self._monkeypatch.setenv("TOY_CLOCK", clock)
        self._monkeypatch.setenv("TOY_FAULTS", faults)

    def tune(self, **options):
        return bn3dlab.tune(BN, **{"shape": SHAPE, "trials": 50, "progress": False, **options})

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "bn3dlab", "tune", BN, "--shape", "2,3,4,5,6", "--json", *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def tried(sweep):
    return [trial.config["n"] for trial in sweep.trials]


def statuses(sweep):
    return {trial.config["n"]: trial.status for trial in sweep.trials}


def samples():
    """Process, n, start and end of every sample so far."""
    lines = Path("samples.log").read_text().splitlines() if Path("samples.log").exists() else []
    return [(int(pid), int(n), float(start), float(end)) for pid, n, start, end in map(str.split, lines)]


def states():
    with closing(sqlite3.connect("tuning_results/studies.db")) as connection:
        return [state for (state,) in connection.execute("SELECT state FROM trials ORDER BY trial_id")]


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def hung_worker():
    return psutil.Process(int(until(lambda: next(Path().glob("hung-*"), None)).name.removeprefix("hung-")))


def processes_here():
    """All others that run in this test's folder, whoever their parent now is."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cwd() == os.getcwd():
                found.append(process)
    return found
