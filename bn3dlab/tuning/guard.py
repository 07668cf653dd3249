"""Searches a winner on other shapes, if it changes a constant of the source, or a project's tiling field or macro.

Such a value ships by being written into the source, where it serves every shape that the tiling accepts.
"""

import itertools
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bn3dlab.checks import guard
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search_report import command_for
from bn3dlab.checks.trial import Trial as Run
from bn3dlab.core.case import Config, config_text
from bn3dlab.core.errors import BuildError, InputError
from bn3dlab.projects.project import Project
from bn3dlab.projects.tiler import PLATFORM_KNOBS
from bn3dlab.tuning.finals import run_finals
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.studies import StudyWriter
from bn3dlab.tuning.sweep import Sweep, Trial
from bn3dlab.tuning.trials import TrialRunner

FAILS_ELSEWHERE = "Right where it was tuned, but not on "


class WinnerGuard:
    def __init__(self, goal: Goal, seed: int, timeout: float, memory_limit: float | None) -> None:
        self._goal, self._operator = goal, goal.kernels[0].operator
        self._runner = Runner(self._operator, timeout, memory_limit, counting=False, accepts=goal.accepts)
        self._asked: dict[str, Any] = {
            "seed": seed,
            "timeout": timeout,
            "memory_limit": memory_limit,
            "progress": False,
            "known": goal.known,
        }
        self.notes: list[str] = []

    def settle(self, sweep: Sweep, writer: StudyWriter, runner: TrialRunner) -> Sweep:
        """Fails each winner that is wrong on another shape, and holds the final rounds again, until one passes."""
        while sweep.best and self._overrides(sweep.best.config) and (found := self._search(sweep.best.config)):
            run, fault = found
            self.notes.append(f"Not stored: {config_text(sweep.best.config)}. {FAILS_ELSEWHERE}{fault}")
            writer.replace(Trial(sweep.best.tried_as or sweep.best.config, "wrong", reason=FAILS_ELSEWHERE + fault))
            for trial in (trial for trial in writer.sweep().trials if trial.time_us):
                # One run spares a search of each trial that has the same fault.
                if self._overrides(trial.config) and (fault := self._fault(run, trial.config)):
                    writer.replace(Trial(trial.config, "wrong", reason=FAILS_ELSEWHERE + fault))
                elif trial.status == "pruned":  # it may have lost only to those that fail
                    writer.replace(runner.run(trial.config))
            sweep = writer.sweep()
            sweep = writer.conclude(sweep, *run_finals(runner, sweep.trials))
        return sweep

    def _overrides(self, config: Config) -> bool:
        changed = {name for name, value in config.items() if value != self._goal.default[name]}
        is_project = isinstance(self._operator, Project)
        return bool(changed - set(PLATFORM_KNOBS) if is_project else self._goal.changes(config))

    def _search(self, config: Config) -> tuple[Run, str] | None:
        """Returns a run that fails with this configuration and not with the default, and its fault."""
        operator, backend = self._operator, self._goal.backend
        starts = [kernel.case for kernel in self._goal.kernels]
        starts += [] if operator.guesses_cases else [case for case in operator.examples({}) if case not in starts]
        report = guard.search_shapes(
            operator, starts, backend=backend.name, chip=backend.chip, config=config, **self._asked
        )
        shrunk = [fault.trial for fault in report.faults]
        shared = [self._fault(run, None) for run in shrunk]
        self.notes += [f"WARNING: the default fails on {fault}" for fault in shared if fault]
        # A fault that is shrunk to one of the default's may hide the winner's own, so the other cases are asked too.
        others = (each.trial for each in report.tried if not each.passed and each.trial.case.elements)
        own = (run for run, is_shared in zip(shrunk, shared, strict=True) if not is_shared)
        for run in itertools.chain(own, (run for run in others if not self._fault(run, None))):
            if fault := self._fault(run, config):
                return run, fault
        unbuilt = [each for each in report.unjudged if each != operator.unproven]
        said = f"Searched the winner on other shapes, and found no fault of its own: {guard.extent(report)}"
        self.notes += [said, *unbuilt]
        return None

    def _fault(self, run: Run, config: Config | None) -> str:
        """Names the case, the fault and the command that shows it, if the run fails with this configuration."""
        is_kernel = not isinstance(self._operator, Project)  # which would take its winner for None
        run = replace(run, config="default" if config is None and is_kernel else config)
        with suppress(InputError, BuildError):  # a refusal loses nothing in silence
            for finding in self._runner.outcome(run).findings[:1]:
                reason = str(finding) if finding.line else finding.message
                return f"{run.case}: {reason}\nTo see it again: {command_for(self._operator, run, {})}"
        return ""
