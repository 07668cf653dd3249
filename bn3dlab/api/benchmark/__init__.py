"""Our public function beside its peers and the memory roof, in one interleaved run."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import pandas as pd

from bn3dlab import backends, operators
from bn3dlab.api.benchmark.contests import BASELINE, OURS, RACES, UNTUNED
from bn3dlab.api.tracing import trace_kernel
from bn3dlab.core import workspace
from bn3dlab.core.case import DTYPES, Case, parse_shape, shape_text
from bn3dlab.core.errors import InputError, whole_number
from bn3dlab.core.progress import progress_bar
from bn3dlab.operators.base import Operator
from bn3dlab.precision.checking import Checker
from bn3dlab.tuning.search import search


@dataclass(frozen=True)
class Benchmark:
    rows: list[dict[str, Any]]  # one for each case and contender
    identity: dict[str, Any]

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    def table(self, value: str = "gb_per_s") -> pd.DataFrame:
        """Cases down, contenders across."""
        return self.frame().pivot_table(value, ["shape", "dtype", "layout"], "contender", sort=False)

    def speedups(self) -> dict[str, dict[str, float]]:
        """Each contender's time over ours, across the cases."""
        times = self.table("time_us")
        ratios = {name: list(times[name] / times[OURS]) for name in times if name != OURS}
        return {name: {"geomean": geometric_mean(r), "min": min(r), "max": max(r)} for name, r in ratios.items()}

    def to_dict(self) -> dict[str, Any]:
        return {**self.identity, "speedups": self.speedups(), "rows": self.rows}

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"GB/s, {self.identity['time_source']} on {self.identity['machine']}; shapes are in the default layout",
                self.table().round(1).rename_axis(columns=None).reset_index().to_string(index=False),
                "",
                f"Speed of {OURS} relative to each (geometric mean, lowest, highest):",
                *(
                    f"  {name:<16} {r['geomean']:6.2f}× {r['min']:6.2f}× {r['max']:6.2f}×"
                    for name, r in self.speedups().items()
                ),
                *self.identity["notes"],
            ]
        )


def _cases(found: Operator, shapes: Any, dtypes: Any, layouts: Any, options: dict[str, Any]) -> list[tuple[str, Case]]:
    """Each with its shape in the default layout."""
    for name, given in {"shapes": shapes, "dtypes": dtypes, "layouts": layouts}.items():
        if isinstance(given, str):
            raise InputError(f"{name} must be a list, such as [{given!r}].")
    cases: dict[str, tuple[str, Case]] = {}
    for shape, dtype, layout in itertools.product(
        shapes or found.bench_shapes, dtypes or DTYPES, layouts or found.layouts
    ):
        axes = list(parse_shape(shape))
        source, target = (found.case(axes, dtype, each, **options).channel_axis for each in (None, layout))
        label = shape_text(tuple(axes))
        axes.insert(target, axes.pop(source))
        case = found.case(axes, dtype, layout, **options)
        cases[str(case)] = label, case
    return list(cases.values())


def bench(
    operator: Any = "bn3d_training_reduce_grad",
    *,
    shapes: Sequence[Any] | None = None,
    dtypes: Sequence[Any] | None = None,
    layouts: Sequence[str] | None = None,
    backend: str = "auto",
    chip: str | None = None,
    trials: int | None = None,
    rounds: int = 15,
    seed: int = 0,
    results: workspace.PathLike | None = None,
    peers: bool = True,
    progress: bool = True,
    **options: Any,
) -> Benchmark:
    """Tune each case up to `trials` (40), then time it beside the others. None takes all the standard ones.

    `shapes` are in the operator's default layout, (N, C, D, H, W); the channel axis is moved for other layouts.
    The operator "BatchNorm3d" times our module beside torch's, on the host; it tunes only if `trials` is given.
    """
    rounds = whole_number("rounds", rounds, 1)
    from bn3dlab.nn import benchmark as module

    if str(getattr(operator, "__name__", operator)).lower() == module.NAME.lower():
        if (backend, chip, results, peers) not in [
            (name, None, None, True) for name in ("auto", "cpu")
        ] or options.keys() - {"arithmetic"}:
            raise InputError(
                f"{module.NAME} is timed on cpu beside torch. It takes cases, arithmetic, trials, rounds and seed."
            )
        options = {"arithmetic": "folded", **options}
        cases = _cases(operators.find("bn3d_training_reduce_grad"), shapes, dtypes, layouts, options)
        return module.bench_module(cases, trials, rounds, seed, progress)
    found = operators.find(operator)
    trials, options = 40 if trials is None else trials, {**found.bench_options, **options}
    cases = _cases(found, shapes, dtypes, layouts, options)
    kernels = [backends.kernel_for(found, case, backend, chip) for _, case in cases]
    # Times from two back ends do not belong in one table: if `auto` finds a case that a card cannot run, all go to cpu.
    lead = max(kernels, key=lambda kernel: len(kernel.notes))
    chosen, rows = lead.backend, []
    for label, case in progress_bar(cases, "case", progress):
        kernel = backends.kernel_for(found, case, chosen.name, chip)
        sweep = search(kernel, trials, seed, results, progress=False)
        assert sweep.best is not None
        configs = {OURS: sweep.best.config, UNTUNED: kernel.default}
        if sweep.baseline and sweep.baseline.samples_us:
            configs[BASELINE] = sweep.baseline.config
        for name, times in RACES[chosen.name](Checker(kernel, seed), configs, peers, rounds).items():
            row: dict[str, Any] = {"shape": label, "dtype": case.dtype, "layout": case.layout, "contender": name}
            row |= {"time_us": median(times), "spread_us": np.percentile(times, [25, 75]).tolist()}
            row |= {"time_source": chosen.time_source, "gb_per_s": found.bytes_moved(case) / median(times) / 1e3}
            if chosen.name == "npu" and name in configs:
                modelled = backends.kernel_for(found, case, "sim", chosen.chip)
                row["modelled_us"] = trace_kernel(modelled, configs[name]).time_us
            rows.append({**row, "config": configs.get(name)})
    versions = {name: version(name) for name in ("bn3dlab", "numpy", "torch") if sys.modules.get(name)}
    about: dict[str, Any] = {
        "operator": found.name,
        "options": dict(case.options),
        "backend": chosen.name,
        **chosen.identity(),
    }
    notes = [*lead.notes, *[f"The {BASELINE} is {lead.baseline_label}."] * bool(lead.baseline)]
    about |= {"time_source": chosen.time_source, "threads": chosen.cores, "versions": versions, "notes": notes}
    return Benchmark(rows, about)
