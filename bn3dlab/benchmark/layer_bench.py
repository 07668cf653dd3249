"""Our BatchNorm3d beside torch's, on the host, in one interleaved run. Both allocate their results through torch."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import torch

from bn3dlab import backends, operators
from bn3dlab.benchmark.contests import OURS, settled, torch_on
from bn3dlab.benchmark.operator_bench import Benchmark, noise_notes
from bn3dlab.core import tensors, timing
from bn3dlab.core.case import Case
from bn3dlab.core.errors import CheckFailed
from bn3dlab.core.progress import progress_bar
from bn3dlab.nn import BatchNorm3d, batchnorm_ops
from bn3dlab.tuning.search import search

NAME, TORCH = "BatchNorm3d", "torch"
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
_EPS = 1e-5


class LayerBenchmark(Benchmark):
    """It has a row for each case, step and contender."""

    def table(self, value: str = "time_us") -> pd.DataFrame:
        """Microseconds, with torch's time over ours."""
        times = self.frame().pivot_table(value, ["step", "shape", "dtype", "layout"], "contender", sort=False)
        return times.assign(speedup=times[TORCH] / times[OURS]).sort_index(level=0, sort_remaining=False)

    def ratios(self) -> dict[str, Sequence[float]]:
        return {step: list(ratios) for step, ratios in self.table()["speedup"].groupby("step")}

    def headings(self) -> tuple[str, str]:
        return f"µs, measured on {self.identity['machine']}", "Speed relative to torch"


def _calls(case: Case, seed: int) -> dict[tuple[str, str], Callable[[], Any]]:
    """Each returns the gradients of the input, the weight and the bias."""
    arrays = operators.find(case.operator).make_inputs(case, seed)
    grads, x = (tensors.to_torch(arrays[name]).movedim(case.channel_axis, 1).clone() for name in ("grads", "x"))
    mean, variance, arithmetic = *map(torch.tensor, [*arrays.values()][-2:]), case.options["arithmetic"]
    ours, theirs = BatchNorm3d(case.channels, arithmetic=arithmetic), torch.nn.BatchNorm3d(case.channels)
    leaf, weight, inverse = x.detach().requires_grad_(), ours.weight.detach(), (variance + _EPS).rsqrt()

    def step(layer: Any) -> Any:
        return torch.autograd.grad(layer(leaf), [leaf, layer.weight, layer.bias], grads)

    native = torch.ops.aten.native_batch_norm_backward.default
    return {
        ("forward + backward", OURS): partial(step, ours),
        ("forward + backward", TORCH): partial(step, theirs),
        ("backward", OURS): partial(
            batchnorm_ops.BACKWARD, grads, x, weight, mean, variance, _EPS, "cpu", arithmetic, True
        ),
        ("backward", TORCH): partial(native, grads, x, weight, None, None, mean, inverse, True, _EPS, [True] * 3),
    }


def _tune(case: Case, trials: int, seed: int) -> None:
    steps: dict[str, dict[str, Any]] = {
        "bn3d_training_reduce": {"statistics": "moments"},
        "bn3d_training_update": {"statistics": "moments", "epsilon": _EPS},
        "bn3d_training_update_grad": {"epsilon": _EPS},
        "bn3d_training_reduce_grad": {**case.options, "epsilon": _EPS},
    }
    for name, options in steps.items():
        operator = operators.find(name)
        kernel = backends.kernel_for(
            operator, operator.case(case.shape, case.dtype, case.layout, **options), "cpu", None
        )
        search(kernel, trials, seed, None, progress=False)


def bench_layer(
    cases: list[tuple[str, Case]], trials: int | None, rounds: int, seed: int, progress: bool
) -> LayerBenchmark:
    cpu, rows = backends.kernel_for(operators.find(cases[0][1].operator), cases[0][1], "cpu", None).backend, []
    for label, case in progress_bar(cases, "case", progress):
        if trials is not None:
            _tune(case, trials, seed)
        with torch_on(torch, cpu.cores):
            calls = _calls(case, seed)
            right = next(iter(calls.values()))()
            for key, call in calls.items():
                # Loose on purpose: torch sums narrow channels-last data in plain fp32.
                if any((a - b).abs().max() > 0.05 * b.abs().max() + 1e-3 for a, b in zip(call(), right, strict=True)):
                    raise CheckFailed(f"{key} gives other gradients in {case}, so the times cannot be compared.")
            del right
            samples = timing.interleave([partial(settled, timing.wall_clock(call)) for call in calls.values()], rounds)
        for (step, name), times in zip(calls, samples, strict=True):
            row: dict[str, Any] = {"shape": label, "dtype": case.dtype, "layout": case.layout}
            row |= {"step": step, "contender": name}
            row |= {"time_us": median(times), "spread_us": np.percentile(times, [25, 75]).tolist()}
            rows.append({**row, "time_source": cpu.time_source})
    huge = os.environ.get(_HUGE_PAGES) == "1"
    about: dict[str, Any] = {"operator": NAME, "options": {"arithmetic": case.options["arithmetic"]}, "backend": "cpu"}
    about |= {**cpu.identity(), "time_source": cpu.time_source, "threads": cpu.cores, "huge_pages": huge}
    notes = [] if huge else [f"Huge pages are off. Set {_HUGE_PAGES}=1 before torch is imported."]
    notes += noise_notes(rows)
    return LayerBenchmark(rows, {**about, "versions": {"torch": torch.__version__}, "notes": notes})
