"""Times the tuning of a new `Kernel` beside our own operators: `python -m benchmarks.own_kernel`."""

import json
import shutil
from pathlib import Path
from statistics import median

import click

from benchmarks.common import scratch, time_commands
from bn3dlab.emulator import runtimes

_NEW = "mine"
# All have 524,288 elements.
_SHAPES = {_NEW: "1024,512", "bn3d_training_reduce_grad": "2,64,4,32,32", "norm_multiply_dropout_backward": "1024,512"}


def _sweep_seconds(operator: str, trials: int, cache: Path) -> float:
    """Times the commands as typed in an empty folder, with nothing built but the emulator's runtime."""
    commands = [["new", _NEW]] if operator == _NEW else []
    commands.append(["tune", operator, "--shape", _SHAPES[operator], "--backend", "sim", "--trials", str(trials)])
    with scratch() as folder:
        shutil.copytree(cache, folder / "cache")
        taken, passed = time_commands(commands, folder)
    if not passed:
        raise click.ClickException(f"The sweep of {operator} failed.")
    return taken


@click.command()
@click.option("--trials", type=click.IntRange(1, 40), default=20, show_default=True, help="Of each sweep.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Each takes the sweeps in turn.")
def main(trials: int, rounds: int) -> None:
    """Print, as JSON, the median seconds of a whole sweep on sim. Your build cache and studies are not touched."""
    with scratch() as folder:
        runtimes()
        taken = [{name: _sweep_seconds(name, trials, folder / "cache") for name in _SHAPES} for _ in range(rounds)]
    seconds = {name: median(each[name] for each in taken) for name in _SHAPES}
    ratios = {name: seconds[_NEW] / seconds[name] for name in _SHAPES if name != _NEW}
    click.echo(json.dumps({"trials": trials, "sweep_s": seconds, "new_over_ours": ratios}, indent=1))


if __name__ == "__main__":
    main()
