"""Times a small `check` that is not a process's first: `python -m benchmarks.second_check [PYTHON...]`."""

import json
import subprocess
import sys
from statistics import median

import click

from benchmarks.common import scratch

# Public names alone, so that another release's Python can run it.
_SCRIPT = """
import json, statistics, time
import bn3dlab

if "mine" not in bn3dlab.operators.names():
    bn3dlab.new("mine")
small = {"operator": "bn3d_training_reduce_grad", "shape": (2, 8, 4, 8, 8)}
checks = {
    "ours on cpu": {**small, "backend": "cpu"},
    "ours on sim": {**small, "backend": "sim"},
    "a Kernel on sim": {"operator": "mine", "shape": (64, 512), "backend": "sim"},
}
taken = {}
for name, keywords in checks.items():
    times = []
    for seed in range(8):
        start = time.perf_counter()
        assert bn3dlab.check(**keywords, seed=seed).passed
        times.append(1e3 * (time.perf_counter() - start))
    taken |= {f"{name}, first": times[0], f"{name}, second": times[1], f"{name}, later": statistics.median(times[2:])}
print(json.dumps(taken))
"""


@click.command()
@click.argument("pythons", nargs=-1, type=click.Path(exists=True))
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True, help="Each takes the Pythons in turn.")
def main(pythons: tuple[str, ...], rounds: int) -> None:
    """Print, as JSON, the median milliseconds with this Python and each of PYTHONS, which may have other releases."""
    taken: dict[str, list[dict[str, float]]] = {python: [] for python in (sys.executable, *pythons)}
    with scratch() as folder:
        for _ in range(rounds + 1):  # the first round builds
            for python, own in taken.items():
                own.append(json.loads(subprocess.check_output([python, "-c", _SCRIPT], cwd=folder)))
    medians = {python: {key: median(each[key] for each in own[1:]) for key in own[0]} for python, own in taken.items()}
    click.echo(json.dumps(medians, indent=1))


if __name__ == "__main__":
    main()
