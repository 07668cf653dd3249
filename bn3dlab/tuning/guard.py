"""Searches a winner on other shapes, if it changes a constant of the source, or a project's tiling field or macro.

Such a value ships by being written into the source, where it serves every shape that the tiling accepts.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bn3dlab.checks import guard
from bn3dlab.checks.known import Known
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search_report import SearchReport, command_for
from bn3dlab.checks.trial import Trial as Run
from bn3dlab.core.case import Case, Config, config_text
from bn3dlab.core.errors import BuildError, InputError
from bn3dlab.core.text import counted
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator
from bn3dlab.projects.project import Project
from bn3dlab.projects.tiler import PLATFORM_KNOBS
from bn3dlab.tuning.finals import run_finals
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.studies import StudyWriter
from bn3dlab.tuning.sweep import Sweep, Trial
from bn3dlab.tuning.trials import TrialRunner

FAILS_ELSEWHERE = "Right where it was tuned, but not on "


class FaultSearch:
    """Searches for the faults that a configuration has, and the default has not."""

    def __init__(
        self,
        operator: Operator,
        backend: str,
        chip: str | None,
        known: Known | None,
        seed: int = 0,
        timeout: float | None = None,
        memory_limit: float | None = None,
    ) -> None:
        self._operator = operator
        self._runner = Runner(operator, timeout, memory_limit, counting=False, accepts=known.accepts if known else None)
        self._asked: dict[str, Any] = {"backend": backend, "chip": chip, "known": known, "progress": False}
        self._asked |= {"seed": seed, "timeout": timeout, "memory_limit": memory_limit}
        # A Kernel would take its winner for None.
        self._default = None if isinstance(operator, Project) else "default"
        self.warnings: list[str] = []

    def search(
        self, starts: Sequence[Case], config: Config, **keywords: Any
    ) -> tuple[SearchReport, tuple[Run, str] | None]:
        """Also returns a run that has a fault of the configuration's own, and that fault."""
        report = guard.search_shapes(self._operator, starts, config=config, **self._asked, **keywords)
        shrunk = [fault.trial for fault in report.faults]
        for run in (replace(run, config=self._default) for run in shrunk):
            self.warnings += [
                f"WARNING: the default fails on {self._told(run, each)}" for each in self._findings(run)[:1]
            ]
        # A fault that is shrunk to one of the default's may hide the winner's own, so the other cases are asked too.
        others = (each.trial for each in report.tried if not each.passed and each.trial.case.elements)
        found = ((run, fault) for run in itertools.chain(shrunk, others) if (fault := self.fault(run, config)))
        return report, next(found, None)

    def for_a_patch(self, starts: Sequence[Case], config: Config, budget: int) -> tuple[str, list[str]]:
        """Searches hard values too. Returns a new fault, or else what was covered."""
        report, found = self.search(starts, config, budget=budget, distribution=None)
        if found:
            return found[1], []
        if doubts := [each for each in report.unjudged if each != self._operator.unproven]:
            before = guard.search_shapes(self._operator, starts, budget, config=self._default, **self._asked).unjudged
            if new := [each for each in doubts if not any(old.startswith(each.partition(".")[0]) for old in before)]:
                return f"a case of the search: {new[0]}", []
        extent = [line for line in report.extent() if not line.startswith("No lines were counted")]
        said = f"The search ran {counted(report.cases_run, 'case')} on {report.backend}, and found no new fault."
        return "", [said, *extent, *self.warnings]

    def fault(self, run: Run, config: Config) -> str:
        """Names the case, the fault and the command that shows it, if the default has none of its kind in this run."""
        run = replace(run, config=config)
        if findings := self._findings(run):
            shared = {each.kind for each in self._findings(replace(run, config=self._default))}
            return next((self._told(run, each) for each in findings if each.kind not in shared), "")
        return ""

    def _findings(self, run: Run) -> Sequence[Finding]:
        with suppress(InputError, BuildError):  # a refusal loses nothing in silence
            return self._runner.outcome(run).findings
        return ()

    def _told(self, run: Run, finding: Finding) -> str:
        reason = finding.message
        if finding.line:  # its folder is named once
            reason = str(replace(finding, message=reason.replace(f"{Path(finding.file).parent}/", "")))
        return f"{run.case}: {reason}\nTo see it again: {command_for(self._operator, run, {})}"


class WinnerGuard:
    def __init__(self, goal: Goal, seed: int, timeout: float, memory_limit: float | None) -> None:
        self._goal, self._operator = goal, goal.kernels[0].operator
        where = goal.backend.name, goal.backend.chip
        self._faults = FaultSearch(self._operator, *where, goal.known, seed, timeout, memory_limit)
        self.notes = self._faults.warnings

    def settle(self, sweep: Sweep, writer: StudyWriter, runner: TrialRunner) -> Sweep:
        """Fails each winner that is wrong on another shape, and holds the final rounds again, until one passes."""
        while sweep.best and self._overrides(sweep.best.config) and (found := self._search(sweep.best.config)):
            run, fault = found
            self.notes.append(f"Not stored: {config_text(sweep.best.config)}. {FAILS_ELSEWHERE}{fault}")
            writer.replace(Trial(sweep.best.tried_as or sweep.best.config, "wrong", reason=FAILS_ELSEWHERE + fault))
            for trial in (trial for trial in writer.sweep().trials if trial.time_us):
                # One run spares a search of each trial that has the same fault.
                if self._overrides(trial.config) and (fault := self._faults.fault(run, trial.config)):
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
        operator = self._operator
        starts = [kernel.case for kernel in self._goal.kernels]
        starts += [] if operator.guesses_cases else [case for case in operator.examples({}) if case not in starts]
        report, found = self._faults.search(starts, config)
        if not found:
            said = f"Searched the winner on other shapes, and found no fault of its own: {guard.extent(report)}"
            self.notes += [said, *(each for each in report.unjudged if each != operator.unproven)]
        return found
