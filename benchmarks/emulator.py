"""Times the emulator itself on this host: `python -m benchmarks.emulator`."""

import itertools
import json
import math
import resource
import sys
from functools import partial
from statistics import median
from typing import Any

import click

from benchmarks.common import scratch, seconds
from bn3dlab import backends, operators, tune
from bn3dlab.api.functions import bn3d_training_reduce_grad
from bn3dlab.core.case import DTYPES, Case
from bn3dlab.core.errors import Bn3dlabError
from bn3dlab.emulator import runtimes

_OPERATOR = operators.find(bn3d_training_reduce_grad)
_CALLS = 3


def _time_case(case: Case) -> dict[str, Any]:
    kernel = backends.kernel_for(_OPERATOR, case, "sim", None)
    build_s = seconds(lambda: kernel.launcher(kernel.tiler.default))
    inputs = _OPERATOR.make_inputs(case, 0)
    call = partial(bn3d_training_reduce_grad, *inputs.values(), layout=case.layout, backend="sim")
    rate = math.prod(case.shape) / median(seconds(call) for _ in range(_CALLS))
    # The whole process, with Python and the tensors themselves.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {"dtype": case.dtype, "layout": case.layout, "build_s": build_s, "elements_per_s": rate}
    return {**row, "memory_over_tensors": peak / _OPERATOR.bytes_moved(case)}


def _measure(shape: str, dtypes: tuple[str, ...], trials: int) -> dict[str, Any]:
    first = _OPERATOR.case(shape, dtypes[0], None)
    n, c, *space = first.shape
    shapes = {"NCDHW": first.shape, "NDHWC": (n, *space, c)}
    cases = [_OPERATOR.case(shapes[layout], dtype, layout) for dtype, layout in itertools.product(dtypes, shapes)]
    return {
        "shape": first.shape,
        "runtime_build_s": seconds(runtimes),
        "cases": [*map(_time_case, cases)],
        "trials": trials,
        "sweep_s": seconds(
            lambda: tune(_OPERATOR.name, shape=shape, dtype=first.dtype, backend="sim", trials=trials, progress=False)
        ),
    }


def _describe(report: dict[str, Any]) -> str:
    cases = report["cases"]
    return "\n".join(
        [
            f"{_OPERATOR.name} on sim at {report['shape']}, with all checks on, from an empty build cache",
            *(
                f"  {c['dtype']} {c['layout']}: {c['elements_per_s'] / 1e6:.3g} million elements a second"
                for c in cases
            ),
            f"Peak memory: at most {max(c['memory_over_tensors'] for c in cases):.1f} times the tensors",
            f"Building the runtime, once: {report['runtime_build_s']:.1f} s",
            f"Building a variant: at most {max(c['build_s'] for c in cases):.1f} s",
            f"A sweep of {report['trials']} trials in {cases[0]['dtype']}: {report['sweep_s']:.0f} s",
        ]
    )


@click.command()
@click.option("--shape", default="2,64,16,56,56", show_default=True, help="N,C,D,H,W, whatever the layout.")
@click.option("--dtype", "dtypes", multiple=True, default=[*DTYPES], help="Repeatable. [all]")
@click.option("--trials", type=click.IntRange(1), default=40, show_default=True, help="Of the sweep.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def main(shape: str, dtypes: tuple[str, ...], trials: int, as_json: bool) -> None:
    """Time the emulator's builds, a checked run and a sweep. Your build cache and studies are not touched."""
    with scratch():
        try:
            report = _measure(shape, dtypes, trials)
        except Bn3dlabError as error:
            raise click.UsageError(str(error)) from None
    click.echo(json.dumps(report, indent=1) if as_json else _describe(report))


if __name__ == "__main__":
    main()
