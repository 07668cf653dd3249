"""What tuning a `Kernel` costs beside our own operators: `python -m benchmarks.own_kernel`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click

from bn3dlab.emulator import runtimes

_NEW = "mine"
# All have 524,288 elements.
_SHAPES = {_NEW: "1024,512", "bn3d_training_reduce_grad": "2,64,4,32,32", "norm_multiply_dropout_backward": "1024,512"}


def _sweep_seconds(operator: str, trials: int, cache: Path) -> float:
    """The commands as typed in an empty folder, with nothing built but the emulator's runtime."""
    commands = [["new", _NEW]] if operator == _NEW else []
    commands.append(["tune", operator, "--shape", _SHAPES[operator], "--backend", "sim", "--trials", str(trials)])
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(cache, f"{folder}/cache")
        environment = os.environ | {"BN3DLAB_CACHE": f"{folder}/cache", "BN3DLAB_RESULTS": f"{folder}/results"}
        start = time.perf_counter()
        for arguments in commands:
            command = [sys.executable, "-m", "bn3dlab", *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


@click.command()
@click.option("--trials", type=click.IntRange(1, 40), default=20, show_default=True, help="Of each sweep.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Each takes the sweeps in turn.")
def main(trials: int, rounds: int) -> None:
    """Print, as JSON, the median seconds of a whole sweep on sim. Your build cache and studies are not touched."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BN3DLAB_CACHE"] = cache
        runtimes()
        taken = [{name: _sweep_seconds(name, trials, Path(cache)) for name in _SHAPES} for _ in range(rounds)]
    seconds = {name: median(each[name] for each in taken) for name in _SHAPES}
    ratios = {name: seconds[_NEW] / seconds[name] for name in _SHAPES if name != _NEW}
    click.echo(json.dumps({"trials": trials, "sweep_s": seconds, "new_over_ours": ratios}, indent=1))


if __name__ == "__main__":
    main()
