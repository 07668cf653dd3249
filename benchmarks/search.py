"""Times the search for a failing case on the kernel that `new` writes: `python -m benchmarks.search`."""

import json
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.common import scratch, time_commands
from bn3dlab import operators, workspace
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.trial import Trial
from bn3dlab.emulator import runtimes

_NEW = "mine"
_LONGEST_AXIS = 128  # so a small case has up to 16,384 elements


def _cpu_seconds() -> float:
    """Returns those of this process and of its workers."""
    own = psutil.Process()
    return float(sum(sum(process.cpu_times()[:2]) for process in [own, *own.children(recursive=True)]))


def _cases_in_a_cpu_second(folder: Path, count: int) -> float:
    """Runs and judges small cases of new shapes as a search does, after one that starts the worker."""
    with workspace.using(folder):
        operator = operators.find(_NEW)
        runner = Runner(operator, None, None, True)
        shapes = np.random.default_rng(0).integers(1, _LONGEST_AXIS + 1, (count + 1, 2)).tolist()
        first, *trials = (Trial(operator.case(shape), "sim", "ascend950", None, "ordinary", 0) for shape in shapes)
        runner.outcome(first)
        before = _cpu_seconds()
        if any(runner.outcome(trial).findings for trial in trials):
            raise click.ClickException("A case failed.")
        return count / (_cpu_seconds() - before)


@click.command()
@click.option("--cases", type=click.IntRange(20), default=200, show_default=True, help="Small cases to time.")
def main(cases: int) -> None:
    """Print, as JSON, the default search's seconds with only the runtime built, and the rate of small cases."""
    with scratch() as folder:
        runtimes()
        time_commands([["new", _NEW]], folder)
        seconds, passed = time_commands([["check", _NEW, "--backend", "sim"]], folder)
        if not passed:
            raise click.ClickException("The search failed.")
        rate = _cases_in_a_cpu_second(folder, cases)
    click.echo(json.dumps({"default_search_s": seconds, "small_cases_in_a_cpu_second": rate}, indent=1))


if __name__ == "__main__":
    main()
