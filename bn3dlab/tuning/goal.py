"""What a search is for. Here that is one case; joint.py has the goal of a whole list."""

from pathlib import Path
from typing import Any

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Config
from bn3dlab.operators.tiler import Space, Tiler
from bn3dlab.tuning.joint_tiler import JointTiler
from bn3dlab.tuning.retimed import Retimed
from bn3dlab.tuning.starts import warm_starts
from bn3dlab.tuning.sweep import Sweep
from bn3dlab.tuning.trials import Limits, TrialRunner


class Goal:
    def __init__(self, kernel: BoundKernel) -> None:
        self.kernel = kernel
        self.tiler: Tiler | JointTiler = kernel.tiler
        self.title = str(kernel.case)
        self.fields: dict[str, Any] = kernel.case.to_dict()  # with the kernel's identity, the study's key

    def runner(self, seed: int, limits: Limits, device: int | None) -> TrialRunner:
        return TrialRunner(self.kernel, seed, limits, device)

    def warm_starts(self, runner: TrialRunner, space: Space, results: Path, seed: int) -> list[Config]:
        return warm_starts(runner, space, results, seed)

    def enter(self, sweep: Sweep, results: Path) -> None:
        assert sweep.best
        enter(results, self.kernel, sweep.best, sweep)


def enter(results: Path, kernel: BoundKernel, best: Retimed, sweep: Sweep) -> None:
    winner = {"config": best.config, "time_us": best.time_us, "time_source": sweep.time_source}
    tuned_table.record(results, kernel, {**winner, "study": sweep.study})
