"""Times whole calls on 16 elements, beside one of torch's own operators: `python -m benchmarks.call`."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import click
import numpy as np
import torch
from tabulate import tabulate

from bn3dlab.api import functions
from bn3dlab.core import timing
from bn3dlab.operators import make_inputs

_CASES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "bn3d_training_reduce_grad": ((1, 2, 2, 2, 2), {}),
    "norm_multiply_dropout_backward": ((2, 8), {"dropout_ratio": 0.1}),
}
_KINDS: dict[str, Callable[..., Any]] = {"torch": torch.tensor, "numpy": np.array}
_PEER = "torch.addcmul"


@click.command()
@click.option("--rounds", type=click.IntRange(1), default=101, show_default=True, help="Each takes the calls in turn.")
def main(rounds: int) -> None:
    """Print the time of each call, given its tensors by position, and `out`."""
    a, b, c, out = torch.ones(4, 16)
    calls: dict[str, Callable[[], object]] = {_PEER: partial(torch.addcmul, a, b, c, out=out)}
    for name, (shape, options) in _CASES.items():
        for kind, convert in _KINDS.items():
            inputs = map(convert, make_inputs(name, shape=shape, **options).values())
            call = partial(getattr(functions, name), *inputs, **options)
            calls[f"{name}, {kind}"] = partial(call, out=call())
    samples = timing.interleave([timing.wall_clock(partial(_hundred, call)) for call in calls.values()], rounds)
    times = {name: median(each) / 100 for name, each in zip(calls, samples, strict=True)}
    rows = [(name, time, time / times[_PEER]) for name, time in times.items()]
    click.echo(tabulate(rows, ["call", "µs, measured", f"over {_PEER}"], floatfmt=".2f"))


def _hundred(call: Callable[[], object]) -> None:
    """Calls it 100 times: reading the clock after each would add to both sides, and flatter the slower one."""
    for _ in range(100):
        call()


if __name__ == "__main__":
    main()
