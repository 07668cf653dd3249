"""Searches one configuration for a whole list of cases."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bn3dlab import backends, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import InputError, InputTypeError
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator
from bn3dlab.operators.tiler import Space
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.goal import Goal, enter
from bn3dlab.tuning.joint_sweep import JointSweep
from bn3dlab.tuning.joint_tiler import JointTiler
from bn3dlab.tuning.joint_trials import JointRunner
from bn3dlab.tuning.search import search
from bn3dlab.tuning.store.studies import study_name
from bn3dlab.tuning.sweep import Sweep
from bn3dlab.tuning.trials import Limits, TrialRunner

MAX_CASES = 500
_WEIGHTS = (1e-12, 1e12)
_WARM_STARTS = 3
_KEYWORDS = ("storage", "devices", "sampler", "warm_start", "timeout", "build_timeout", "remeasure")


class JointGoal(Goal):
    tiler: JointTiler

    def __init__(self, kernels: Sequence[BoundKernel], weights: Sequence[float], knobs: Any) -> None:
        super().__init__(kernels[0])
        self._kernels, self._weights = kernels, weights
        self.tiler = JointTiler([kernel.tiler for kernel in kernels], knobs)
        name, cases = self.kernel.case.operator, [kernel.case.to_dict() for kernel in kernels]
        self.fields = {"operator": name, "cases": cases, "weights": list(weights), "knobs": self.tiler.searched}
        self.title = f"{name}, {counted(len(cases), 'case')} jointly ({digest(self.fields)[:6]})"

    def runner(self, seed: int, limits: Limits, device: int | None) -> TrialRunner:
        return JointRunner(self._kernels, self._weights, self.tiler, seed, limits, device)

    def warm_starts(self, runner: TrialRunner, space: Space, results: Path, seed: int) -> list[Config]:
        """The winners nearest to the heaviest cases, as far as this search may set their knobs."""
        starts, values = [], self.tiler.values
        for n in sorted(range(len(self._kernels)), key=lambda n: -self._weights[n])[:_WARM_STARTS]:
            for winner in tuned_table.nearest(results, self._kernels[n])[:1]:
                starts.append(self.tiler.default | {k: v for k, v in winner.items() if v in values[k]})
        return [config for config in starts if self.tiler.allows(config)]

    def enter(self, sweep: Sweep, results: Path) -> None:
        """A case that was tuned on its own keeps that winner, if it is faster."""
        assert sweep.best
        entries, kept = tuned_table.read(results), 0
        for kernel, best in zip(self._kernels, sweep.best.parts, strict=True):
            earlier = entries.get(tuned_table.key(kernel), {})
            is_own = earlier.get("study") == study_name(Goal(kernel))
            if is_own and earlier["config"] != best.config and earlier.get("time_us", math.inf) < best.time_us:
                kept += 1
            else:
                enter(results, kernel, best, sweep)
        if kept:
            sweep.notes.append(f"Calls and exports keep the faster winner of {counted(kept, 'case')} tuned alone.")


def _weight(file: Path, case: Case, cells: Sequence[str]) -> float:
    """The rows of one case add up. Without a column of weights, it counts once."""
    total = 0.0
    for cell in cells or ["1"]:
        try:
            weight = float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
        except ValueError:
            weight = math.nan
        if not _WEIGHTS[0] <= weight <= _WEIGHTS[1]:
            raise InputError(f"{file}: The weight of {case} must be a number above 0, up to 1e12, not {cell!r}.")
        whole, comma, decimals = cell.partition(",")
        if comma and len(decimals) == 3 and decimals.isdigit() and whole != "0":
            readings = f"{whole}{decimals} or {whole}.{decimals}"
            raise InputError(f"{file}: The weight {cell!r} of {case} may be {readings}. Write one of these.")
        total += weight
    return total


def tune_jointly(
    operator: Operator,
    file: Path,
    rows: Sequence[tuple[Case, Sequence[str]]],
    *,
    knobs: Any = None,
    backend: str = "auto",
    chip: str | None = None,
    trials: int = 40,
    seed: int = 0,
    results: workspace.PathLike | None = None,
    progress: bool = True,
    **how: Any,
) -> JointSweep:
    for name in how.keys() - set(_KEYWORDS):
        raise InputTypeError(f"{name} is neither a keyword of tune nor an option of {operator.name}.")
    if len(rows) > MAX_CASES:
        raise InputError(f"{file} has {len(rows):,} cases, and the limit for a joint search is {MAX_CASES}.")
    weights = [_weight(file, case, cells) for case, cells in rows]
    # Times from two back ends do not belong in one mean: if `auto` finds a case that a card cannot run, all go to cpu.
    lead = max((backends.kernel_for(operator, case, backend, chip) for case, _ in rows), key=lambda k: len(k.notes))
    kernels = [BoundKernel(operator, case, lead.backend, lead.notes) for case, _ in rows]
    sweep = search(JointGoal(kernels, weights, knobs), trials, seed, results, progress, **how)
    assert isinstance(sweep, JointSweep)
    return sweep
