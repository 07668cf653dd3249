"""Does a search's work in a worker, which reads the user's files once for all its cases."""

import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache
from typing import Any, Concatenate, ParamSpec, TypeVar

from bn3dlab.checks.trial import STRAY_WRITE, Outcome, Trial, failed_with, judge_addresses, judge_kernel, outcome_of
from bn3dlab.core.errors import Bn3dlabError, BuildError
from bn3dlab.core.frozen import COUNTING, frozen
from bn3dlab.operators import Operator
from bn3dlab.precision.checker import Accepts
from bn3dlab.precision.report import Report
from bn3dlab.worker.idle import close_workers
from bn3dlab.worker.isolation import KernelDied, isolated
from bn3dlab.worker.limits import Limits

P = ParamSpec("P")
R = TypeVar("R")
_MOST_BUILDS_AT_ONCE = 8


@lru_cache(maxsize=1)
def _known(search: str, counting: bool) -> dict[Any, Any]:
    return {COUNTING: counting}


def _in_search(operator: Operator, search: tuple[str, bool], function: Callable[..., R], *arguments: Any) -> R:
    with frozen(_known(*search)):
        return function(operator, *arguments)


def _builds_at_once() -> int:
    """Returns this process's share of the cores, which a check of several operators sets as OpenMP's."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(share) if share.isdecimal() and int(share) else os.cpu_count() or 1, _MOST_BUILDS_AT_ONCE)


def _build(operator: Operator, trials: Sequence[Trial]) -> list[BuildError | None]:
    with ThreadPoolExecutor(_builds_at_once()) as pool:
        builds = {}
        for n, trial in enumerate(trials):
            with suppress(Bn3dlabError):  # the trial itself will meet it
                kernel, config = trial.bind(operator)
                kernel.backend.prepare()
                builds[n] = pool.submit(copy_context().run, kernel.backend.launcher, kernel.tiler.variant(config))
        errors = {n: build.exception() for n, build in builds.items()}
    return [error if isinstance(error := errors.get(n), BuildError) else None for n in range(len(trials))]


class Runner:
    def __init__(
        self,
        operator: Operator,
        timeout: float | None,
        memory_limit: float | None,
        counting: bool = True,
        accepts: Accepts | None = None,
    ) -> None:
        self.operator = operator
        self._timeout = timeout
        self._limits = Limits.of(0, timeout, memory_limit)
        self.counting = counting
        self.accepts = accepts
        self._search = uuid.uuid4().hex, counting
        self._deaths: dict[str, KernelDied] = {}

    def call(self, function: Callable[Concatenate[Operator, P], R], *arguments: P.args, **_: P.kwargs) -> R:
        """Calls a module's function that launches no kernel."""
        return self._call(self._limits, function, *arguments)

    def _call(self, limits: Limits, function: Callable[..., R], *arguments: Any) -> R:
        result: R = isolated(limits, _in_search, self.operator, self._search, function, *arguments)
        return result

    def _launching(self, function: Callable[..., R], trial: Trial, *arguments: Any) -> R:
        limits = replace(
            Limits.of(0 if function is judge_addresses else trial.case.elements, self._timeout),
            nbytes=self._limits.nbytes,
        )
        if repr(trial) not in self._deaths:  # a hang would take the whole limit again
            try:
                return self._call(limits, function, trial, *arguments)
            except KernelDied as death:
                self._deaths[repr(trial)] = death
        raise self._deaths[repr(trial)]

    def build(self, trials: Sequence[Trial]) -> list[BuildError | None]:
        """Builds the trials' variants side by side, and returns the error of each."""
        return self.call(_build, trials)

    def outcome(self, trial: Trial, has_values: bool = True) -> Outcome:
        if not has_values:
            return Outcome(tuple(self.report(trial, has_values).findings))
        try:
            outcome = self._launching(outcome_of, trial, self.accepts)
        except KernelDied as death:
            return Outcome((death.finding,))
        if any(finding.kind == STRAY_WRITE for finding in outcome.findings):
            close_workers()  # their memory can no longer be trusted
        return outcome

    def report(self, trial: Trial, has_values: bool = True) -> Report:
        try:
            report = (
                self._launching(judge_kernel, trial, self.accepts)
                if has_values
                else self._launching(judge_addresses, trial)
            )
        except KernelDied as death:
            return failed_with(death.finding, trial.case, trial.backend, trial.chip)
        if report.stray_writes:
            close_workers()
        return report
