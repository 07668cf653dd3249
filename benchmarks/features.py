"""Times each feature by command and in Python, with its peak memory: `python -m benchmarks.features`."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil

_ROOT = Path(__file__).parents[1]
_OPERATORS = {"ours": "bn3d_training_reduce_grad", "Kernel": "mine", "project": "theirs"}
_COLUMNS = 4104
# A sweep and a notebook run their case dozens of times.
_ROWS = {
    "once": {"small": 5, "large": 4099, "10x": 40990},
    "often": {"small": 5, "large": 131, "10x": 1310},
}
_TRIALS = 40
# Public names alone, so that another release can run it.
_SCRIPT = """
import json, sys, time
import bn3dlab

name, operator, keywords = json.loads(sys.argv[1])
if name == "call":
    inputs = bn3dlab.make_inputs(operator, shape=keywords.pop("shape"), dtype=keywords.pop("dtype"))
    function, arguments, keywords = getattr(bn3dlab, operator), [], inputs | keywords
    function(**keywords)  # makes its plan
else:
    function, arguments = getattr(bn3dlab, name), [operator]
start = time.perf_counter()
result = function(*arguments, **keywords)
print(time.perf_counter() - start)
sys.exit(not getattr(result, "passed", True))
"""


@dataclass(frozen=True)
class Job:
    feature: str
    subject: str
    size: str
    interface: str  # "command" or "Python"
    name: str  # of the command and the function
    argument: str
    keywords: dict[str, Any]

    @property
    def title(self) -> str:
        return " ".join(filter(None, [self.feature, self.subject, self.size, self.interface]))

    def words(self) -> list[str]:
        if self.interface == "Python":
            return ["-c", _SCRIPT, json.dumps([self.name, self.argument, self.keywords])]
        words = ["-m", "bn3dlab", self.name, self.argument]
        for name, value in self.keywords.items():
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
        return words


@dataclass(frozen=True)
class Taken:
    seconds: float  # of the whole command, or of the call alone in Python
    peak_mib: float  # of the process and its workers, with shared pages counted once


def _case(subject: str, rows: int) -> dict[str, Any]:
    shape = [rows, 8, 3, 9, 19] if subject == "ours" else [rows, _COLUMNS]
    return {"shape": shape, "dtype": "fp16"}


def jobs() -> Iterator[Job]:
    for (subject, operator), interface in itertools.product(_OPERATORS.items(), ["command", "Python"]):
        target = {"backend": "sim", "chip": "ascend950"}
        for size, rows in _ROWS["once"].items():
            case = _case(subject, rows)
            yield Job("check", subject, size, interface, "check", operator, case | target)
            yield Job("trace", subject, size, interface, "trace", operator, case)
            if interface == "Python":
                yield Job("call", subject, size, interface, "call", operator, case | target)
        for size, rows in _ROWS["often"].items():
            case = _case(subject, rows)
            yield Job("tune", subject, size, interface, "tune", operator, case | target | {"trials": _TRIALS})
            if subject == "project":
                yield Job(
                    "find-knobs", subject, size, interface, "tune", operator, case | target | {"find_knobs": True}
                )
            yield Job("export", subject, size, interface, "export", operator, case | target)
        yield Job("search", subject, "", interface, "check", operator, {})
        if subject == "project":
            yield Job("adopt", subject, "", interface, "adopt", "theirs", {"name": "again"})
    for notebook in sorted(_ROOT.glob("notebooks/*.ipynb")):
        yield Job("notebook", notebook.stem, "", "command", "run", notebook.stem, {})


def _mebibytes(pid: int) -> float:
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total / 2**20


class Release:
    """A checkout of bn3dlab, with a workspace and a build cache of its own."""

    def __init__(self, checkout: Path, folder: Path) -> None:
        self.folder = folder
        places = {"PYTHONPATH": checkout, "BN3DLAB_CACHE": folder / "cache", "BN3DLAB_RESULTS": folder / "results"}
        self._environment = {**os.environ, "BN3DLAB_WORKSPACE": "", **{key: str(own) for key, own in places.items()}}
        folder.mkdir()

    def run(self, *words: str) -> tuple[Taken | None, str]:
        """Returns what Python takes with these arguments, or None if it fails, and what it prints."""
        with tempfile.TemporaryFile("w+") as printed:
            start, peak = time.perf_counter(), 0.0
            process = subprocess.Popen(
                [sys.executable, *words], cwd=self.folder, env=self._environment, stdout=printed, stderr=printed
            )
            while process.poll() is None:
                peak = max(peak, _mebibytes(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            taken = Taken(time.perf_counter() - start, peak)
            printed.seek(0)
            return None if process.returncode else taken, printed.read()

    def measure(self, job: Job) -> Taken | None:
        for left in ("results", "kernels/again"):
            shutil.rmtree(self.folder / left, ignore_errors=True)
        if job.name == "export":
            self.run(*replace(job, name="tune", keywords=job.keywords | {"trials": 3}).words())
            job = replace(job, keywords={})
        taken, printed = self.run(*job.words())
        return Taken(float(printed.split()[-1]), taken.peak_mib) if taken and job.interface == "Python" else taken


def _releases(checkouts: list[Path], folder: Path) -> list[Release]:
    """Gives each the same two operators, which the first writes."""
    releases = [Release(checkout, folder / str(number)) for number, checkout in enumerate(checkouts)]
    releases[0].run("-m", "bn3dlab", "new", "theirs", "--project")
    for release in releases[1:]:
        shutil.copytree(releases[0].folder / "theirs", release.folder / "theirs")
        release.run("-m", "bn3dlab", "adopt", "theirs")
    for release in releases:
        release.run("-m", "bn3dlab", "new", "mine")
    return releases


def _middle(runs: list[Taken | None]) -> Taken | None:
    done = [run for run in runs if run]
    return Taken(median(run.seconds for run in done), max(run.peak_mib for run in done)) if done == runs else None


@click.command()
@click.option("--only", default="", help="A pattern for the rows to time, such as 'check .* large'.")
@click.option("--against", type=click.Path(exists=True, path_type=Path), multiple=True, help="Another checkout.")
@click.option(
    "--rounds", type=click.IntRange(1), default=3, show_default=True, help="Each takes the checkouts in turn."
)
@click.option("--cold", is_flag=True, help="Count each row's first run, which builds.")
def main(only: str, against: tuple[Path, ...], rounds: int, cold: bool) -> None:
    """Print each row's median seconds and peak MiB. Your build cache and studies are not touched."""
    with tempfile.TemporaryDirectory() as folder:
        releases = _releases([_ROOT, *(checkout.resolve() for checkout in against)], Path(folder))
        for job in (job for job in jobs() if re.search(only, job.title)):
            has_built = cold or job.size == "10x"
            runs = [[release.measure(job) for release in releases] for _ in range(rounds + (not has_built))]
            cells = [_middle([*own][-rounds:]) for own in zip(*runs, strict=True)]
            figures = (
                f"{each.seconds:8.3f} s {each.peak_mib:6.0f} MiB" if each else f"{'fails':>21}" for each in cells
            )
            click.echo(f"{job.title:36}{' |'.join(figures)}")


if __name__ == "__main__":
    main()
