"""An operator's kernel beside its peers and the memory roof, in one interleaved run."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import pandas as pd

from bn3dlab import backends, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.benchmark.contests import BASELINE, CONTESTS, ON_HOST, OURS, UNTUNED
from bn3dlab.bottleneck.tracer import trace_kernel
from bn3dlab.core.case import Case, parse_shape, shape_text
from bn3dlab.core.errors import Infeasible, InputError, NoWinner
from bn3dlab.core.progress import progress_bar
from bn3dlab.core.timing import NOISY
from bn3dlab.operators import Operator
from bn3dlab.precision.checker import Checker
from bn3dlab.tuning.search import search

_FAIRER = "geomean_without_c3_ndhwc"


def _flatters(row: dict[str, Any]) -> bool:
    """torch and numpy vectorise along the last axis alone, so three channels there make them many times slower."""
    return bool(row["layout"] == "NDHWC" and parse_shape(row["shape"])[1:2] == (3,))


@dataclass(frozen=True)
class Benchmark:
    rows: list[dict[str, Any]]  # one for each case and contender
    identity: dict[str, Any]

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    def table(self, value: str = "gb_per_s") -> pd.DataFrame:
        """Cases down, contenders across."""
        return self.frame().pivot_table(value, ["shape", "dtype", "layout"], "contender", sort=False)

    def ratios(self) -> dict[str, Sequence[float]]:
        """Each contender's time over ours, case by case. A measured time is never set against a modelled one."""
        times = self.table("time_us")
        others = [name for name in times if name != OURS and not name.endswith(ON_HOST)]
        return {name: list((times[name] / times[OURS]).dropna()) for name in others}

    def speedups(self) -> dict[str, dict[str, float]]:
        """Where the cases mix C = 3 in NDHWC with others, each mean is also given for those others."""
        found = {
            name: {"geomean": geometric_mean(r), "min": min(r), "max": max(r)} for name, r in self.ratios().items()
        }
        others = [row for row in self.rows if not _flatters(row)]
        if 0 < len(others) < len(self.rows):
            for name, ratios in replace(self, rows=others).ratios().items():
                found[name][_FAIRER] = geometric_mean(ratios)
        return found

    def to_dict(self) -> dict[str, Any]:
        return {**self.identity, "speedups": self.speedups(), "rows": self.rows}

    def headings(self) -> tuple[str, str]:
        about = self.identity
        return (
            f"GB/s, {about['time_source']} on {about['machine']}; shapes are in the default layout",
            f"Speed of {OURS} relative to each",
        )

    def __repr__(self) -> str:
        title, relative = self.headings()
        table = self.table().round(2).rename_axis(columns=None).reset_index().to_string(index=False)
        means = []
        for name, r in self.speedups().items():
            fairer = f"   mean without C = 3 in NDHWC {r[_FAIRER]:6.2f}×" if _FAIRER in r else ""
            means.append(f"  {name:<20} {r['geomean']:6.2f}× {r['min']:6.2f}× {r['max']:6.2f}×{fairer}")
        return "\n".join(
            [title, table, "", f"{relative} (geometric mean, lowest, highest):", *means, *self.identity["notes"]]
        )


def noise_notes(rows: Sequence[dict[str, Any]]) -> list[str]:
    noisy = sum(np.ptp(row["spread_us"]) > NOISY * row["time_us"] for row in rows)
    span = f"the middle half of the samples spans over {NOISY:.0%} of their median"
    return [f"NOISY: for {noisy} of {len(rows)} times, {span}."] if noisy else []


def list_cases(
    operator: Operator, shapes: Any, dtypes: Any, layouts: Any, options: dict[str, Any]
) -> list[tuple[str, Case]]:
    """Each with its shape in the default layout."""
    for name, given in {"shapes": shapes, "dtypes": dtypes, "layouts": layouts}.items():
        if isinstance(given, str):
            raise InputError(f"{name} must be a list, such as [{given!r}].")
    if not (shapes or operator.bench_shapes):
        raise InputError(f"Give the shapes to time (--shape): {operator.name} has no standard ones.")
    cases: dict[str, tuple[str, Case]] = {}
    for shape, dtype, layout in itertools.product(
        map(parse_shape, shapes or operator.bench_shapes), dtypes or operator.bench_dtypes, layouts or operator.layouts
    ):
        case = operator.case(operator.in_layout(shape, layout), dtype, layout, **options)
        cases[str(case)] = shape_text(shape), case
    return list(cases.values())


def bench_operator(
    operator: Operator,
    cases: list[tuple[str, Case]],
    *,
    backend: str,
    chip: str | None,
    trials: int,
    rounds: int,
    seed: int,
    results: workspace.PathLike | None,
    peers: bool,
    progress: bool,
) -> Benchmark:
    kernels = [backends.kernel_for(operator, case, backend, chip) for _, case in cases]
    # Times from two back ends do not belong in one table: if `auto` finds a case that a card cannot run, all go to cpu.
    lead = max(kernels, key=lambda kernel: len(kernel.notes))
    chosen, model, rows = lead.backend, lead.backend.model(), []
    faults, failures = list[str](), list[Exception]()
    for label, case in progress_bar(cases, "case", progress):
        kernel = backends.kernel_for(operator, case, chosen.name, chip)
        try:
            sweep = search(kernel, trials, seed, results, progress=False)
        except (NoWinner, Infeasible) as error:
            faults.append(f"{case} has no winner, and so no row. {error}")
            failures.append(error)
            continue
        if sweep.faults:
            faults.append(f"{case}: {sweep.faults}")
        # Only what passed its trial is timed.
        named = {OURS: sweep.best, UNTUNED: sweep.default, BASELINE: sweep.baseline}
        configs = {name: timed.config for name, timed in named.items() if timed and timed.samples_us}
        checker = Checker(kernel, operator.make_inputs(case, seed))
        for name, times in CONTESTS[chosen.name](checker, configs, peers, rounds).items():
            row: dict[str, Any] = {"shape": label, "dtype": case.dtype, "layout": case.layout, "contender": name}
            row |= {"time_us": median(times), "spread_us": np.percentile(times, [25, 75]).tolist()}
            row["time_source"] = "measured" if name.endswith(ON_HOST) else chosen.time_source
            row["gb_per_s"] = operator.bytes_moved(case) / median(times) / 1e3
            if model and name in configs:
                emulated = trace_kernel(BoundKernel(operator, case, model), configs[name])
                row["modelled_us"] = emulated.time_us
                faults += [f"{case}, {name}: {finding}" for finding in emulated.findings]
            rows.append({**row, "config": configs.get(name)})
    if not rows:
        raise failures[0]
    notes = [*lead.notes, *faults, *noise_notes(rows)]
    if lead.tiler.baseline:
        notes.append(f"The {BASELINE} is {lead.tiler.baseline_label}.")
    about = {
        "operator": operator.name,
        "options": dict(case.options),
        "backend": chosen.name,
        **chosen.identity(),
        "time_source": chosen.time_source,
        "threads": chosen.cores,
        "versions": {name: version(name) for name in ("bn3dlab", "numpy", "torch") if sys.modules.get(name)},
        "notes": notes,
        "faults": faults,
    }
    return Benchmark(rows, about)
