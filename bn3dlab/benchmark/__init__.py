"""`bench`, which times an operator beside its peers and the memory roof, or our BatchNorm3d beside torch's."""

import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import pandas as pd

from bn3dlab import backends, operators, workspace
from bn3dlab.backends.base import Backend
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.benchmark import contests
from bn3dlab.benchmark.contests import BASELINE, LAYER_EPSILON, ON_HOST, OURS, TORCH, UNTUNED
from bn3dlab.bottleneck.tracer import trace_kernel
from bn3dlab.core import tensors
from bn3dlab.core.case import Case, parse_shape, shape_text
from bn3dlab.core.errors import BackendError, Infeasible, InputError, NoWinner, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.progress import progress_bar
from bn3dlab.core.timing import NOISY
from bn3dlab.operators import Operator
from bn3dlab.precision.checker import Checker
from bn3dlab.tuning.goal import Goal, on_one_backend
from bn3dlab.tuning.search import tune
from bn3dlab.tuning.sweep import Sweep

__all__ = ["Benchmark", "bench"]
_LAYER = "BatchNorm3d"
_LAST_STEP = "bn3d_training_reduce_grad"
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
_FAIRER = "geomean_without_c3_ndhwc"


def _flatters(row: dict[str, Any]) -> bool:
    """Tells whether a case has C = 3 last, which slows torch and numpy: they vectorise along that axis alone."""
    return bool(row["layout"] == "NDHWC" and parse_shape(row["shape"])[1:2] == (3,))


@dataclass(frozen=True)
class Benchmark:
    rows: list[dict[str, Any]]  # one for each case and contender
    identity: dict[str, Any]

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    def table(self, value: str = "gb_per_s") -> pd.DataFrame:
        """Returns one value of the rows, with cases down and contenders across."""
        return self.frame().pivot_table(value, ["shape", "dtype", "layout"], "contender", sort=False)

    def ratios(self) -> dict[str, Sequence[float]]:
        """Returns each contender's time over ours, case by case. A measured time is never divided by a modelled one."""
        times = self.table("time_us")
        others = [name for name in times if name != OURS and not name.endswith(ON_HOST)]
        return {name: list((times[name] / times[OURS]).dropna()) for name in others}

    def speedups(self) -> dict[str, dict[str, float]]:
        """Returns the ratios' mean and range, and their mean without C = 3 in NDHWC if only some cases have that."""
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


class LayerBenchmark(Benchmark):
    """A benchmark of the layer, with a row for each case, step and contender."""

    def table(self, value: str = "time_us") -> pd.DataFrame:
        """Returns microseconds, with torch's time over ours."""
        times = self.frame().pivot_table(value, ["step", "shape", "dtype", "layout"], "contender", sort=False)
        return times.assign(speedup=times[TORCH] / times[OURS]).sort_index(level=0, sort_remaining=False)

    def ratios(self) -> dict[str, Sequence[float]]:
        return {step: list(ratios) for step, ratios in self.table()["speedup"].groupby("step")}

    def headings(self) -> tuple[str, str]:
        return f"µs, measured on {self.identity['machine']}", "Speed relative to torch"


@recorded(lambda benchmark: "\n".join(benchmark.identity.get("faults", [])))
def bench(
    operator: Any = _LAST_STEP,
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
    A sweep in the operator's place gives the case, the back end, the chip and the trials.
    The operator "BatchNorm3d" times our module beside torch's, on the host; it tunes only if `trials` is given.
    """
    rounds = whole_number("rounds", rounds, 1)
    if str(getattr(operator, "__name__", operator)).lower() == _LAYER.lower():
        plain = backend in ("auto", "cpu") and (chip, results, peers) == (None, None, True)
        if not plain or options.keys() - {"arithmetic"}:
            raise InputError(
                f"{_LAYER} is timed on cpu beside torch. It takes cases, arithmetic, trials, rounds and seed."
            )
        cases = _cases(operators.find(_LAST_STEP), shapes, dtypes, layouts, {"arithmetic": "folded", **options})
        return _bench_layer(cases, trials, rounds, seed, progress)
    if isinstance(operator, Sweep):
        if operator.is_joint or shapes or dtypes or layouts or options or (backend, chip) != ("auto", None):
            raise InputError("bench takes the sweep of one case, and then no other case, back end or chip.")
        sweep, operator = operator, operators.find(operator.case["operator"])
        backend, chip, trials = sweep.backend, sweep.chip, len(sweep.trials) if trials is None else trials
        (case,) = sweep.cases_of(operator)
        axes = list(case.shape)
        axes.insert(next(iter(operator.layouts.values())) % len(axes), axes.pop(case.channel_axis))
        cases = [(shape_text(tuple(axes)), case)]
    else:
        operator = operators.find(operator)
        cases = _cases(operator, shapes, dtypes, layouts, {**operator.bench_options, **options})
    kernels = on_one_backend(operator, [case for _, case in cases], backend, chip)
    lead = kernels[0]
    chosen = lead.backend
    model = chosen.model()
    budget = 40 if trials is None else trials
    rows, faults, failures = [], [], []
    for (label, case), kernel in zip(progress_bar(cases, "case", progress), kernels, strict=True):
        try:
            sweep = tune(Goal([kernel]), trials=budget, seed=seed, results=results, progress=False)
        except (NoWinner, Infeasible) as error:
            faults.append(f"{case} has no winner, and so no row. {error}")
            failures.append(error)
            continue
        if sweep.faults:
            faults.append(f"{case}: {sweep.faults}")
        # The contest runs in this process, so only what has passed its trial in the worker may enter it.
        named = {OURS: sweep.best, UNTUNED: sweep.default, BASELINE: sweep.baseline}
        configs = {name: timed.config for name, timed in named.items() if timed and timed.samples_us}
        checker = Checker(kernel, operator.make_inputs(case, seed))
        for name, times in contests.BY_BACKEND[chosen.name](checker, configs, peers, rounds).items():
            row = _row(label, case, times, "measured" if name.endswith(ON_HOST) else chosen.time_source, contender=name)
            row["gb_per_s"] = operator.bytes_moved(case) / row["time_us"] / 1e3
            if model and name in configs:
                emulated = trace_kernel(BoundKernel(operator, case, model), configs[name], checker.inputs)
                row["modelled_us"] = emulated.time_us
                faults += [f"{case}, {name}: {finding}" for finding in emulated.findings]
            rows.append({**row, "config": configs.get(name)})
    if not rows:
        raise failures[0]
    notes = [*lead.notes, *faults, *_noise_notes(rows)]
    if peers and chosen.name == "cpu" and "torch" in sys.modules and not contests.PYTHON_HEADER.exists():
        notes.append("torch.compile is left out, since it needs Python's headers: `apt install python3-dev`.")
    if lead.tiler.baseline:
        notes.append(f"The {BASELINE} is {lead.tiler.baseline_label}.")
    return Benchmark(rows, _identity(operator.name, dict(case.options), chosen, notes=notes, faults=faults))


def _bench_layer(
    cases: list[tuple[str, Case]], trials: int | None, rounds: int, seed: int, progress: bool
) -> Benchmark:
    # With 4 KiB pages, the faults on a fresh result take longer than the arithmetic. torch reads this once.
    if "torch" not in sys.modules:
        os.environ.setdefault(_HUGE_PAGES, "1")
    if tensors.load_torch() is None:
        raise BackendError(f"Timing {_LAYER} needs torch: pip install torch")
    cpu = backends.select("cpu")
    rows = []
    for label, case in progress_bar(cases, "case", progress):
        if trials is not None:
            _tune_layer(case, trials, seed)
        for (step, name), times in contests.of_layer(case, cpu.cores, seed, rounds).items():
            rows.append(_row(label, case, times, cpu.time_source, step=step, contender=name))
    huge = os.environ.get(_HUGE_PAGES) == "1"
    notes = [] if huge else [f"Huge pages are off. Set {_HUGE_PAGES}=1 before torch is imported."]
    notes += _noise_notes(rows)
    options = {"arithmetic": case.options["arithmetic"]}
    return LayerBenchmark(rows, _identity(_LAYER, options, cpu, huge_pages=huge, notes=notes))


def _tune_layer(case: Case, trials: int, seed: int) -> None:
    """Tunes the four kernels that the layer runs on this case."""
    steps: dict[str, dict[str, Any]] = {
        "bn3d_training_reduce": {"statistics": "moments"},
        "bn3d_training_update": {"statistics": "moments", "epsilon": LAYER_EPSILON},
        "bn3d_training_update_grad": {"epsilon": LAYER_EPSILON},
        _LAST_STEP: {**case.options, "epsilon": LAYER_EPSILON},
    }
    for name, options in steps.items():
        options |= {"shape": case.shape, "dtype": case.dtype, "layout": case.layout}
        tune(name, **options, backend="cpu", trials=trials, seed=seed, progress=False)


def _cases(
    operator: Operator, shapes: Any, dtypes: Any, layouts: Any, options: dict[str, Any]
) -> list[tuple[str, Case]]:
    """Returns the cases to time, each with its shape in the default layout."""
    for name, given in {"shapes": shapes, "dtypes": dtypes, "layouts": layouts}.items():
        if isinstance(given, str):
            raise InputError(f"{name} must be a list, such as [{given!r}].")
    if not (shapes or operator.bench_shapes):
        raise InputError(
            f"Give the shapes to time (`--shape`, or shapes= in Python): {operator.name} has no standard ones."
        )
    cases: dict[str, tuple[str, Case]] = {}
    for shape, dtype, layout in itertools.product(
        map(parse_shape, shapes or operator.bench_shapes), dtypes or operator.bench_dtypes, layouts or operator.layouts
    ):
        case = operator.case(operator.in_layout(shape, layout), dtype, layout, **options)
        cases[str(case)] = shape_text(shape), case
    return list(cases.values())


def _row(label: str, case: Case, times: Sequence[float], source: str, **names: str) -> dict[str, Any]:
    """Returns one contender's row: the median and the quartiles of its times."""
    row = {"shape": label, "dtype": case.dtype, "layout": case.layout, **names, "time_us": median(times)}
    return {**row, "spread_us": np.percentile(times, [25, 75]).tolist(), "time_source": source}


def _identity(name: str, options: dict[str, Any], backend: Backend, **more: Any) -> dict[str, Any]:
    """Returns what was timed, and on what."""
    about = {"operator": name, "options": options, "backend": backend.name, **backend.identity()}
    versions = {each: version(each) for each in ("bn3dlab", "numpy", "torch") if sys.modules.get(each)}
    return {**about, "time_source": backend.time_source, "threads": backend.cores, "versions": versions, **more}


def _noise_notes(rows: Sequence[dict[str, Any]]) -> list[str]:
    noisy = sum(np.ptp(row["spread_us"]) > NOISY * row["time_us"] for row in rows)
    span = f"the middle half of the samples spans over {NOISY:.0%} of their median"
    return [f"NOISY: for {noisy} of {len(rows)} times, {span}."] if noisy else []
