"""Tries one configuration on every case of a list. Its time is the weighted geometric mean of theirs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Config
from bn3dlab.core.errors import Infeasible
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning.joint_sweep import JointTrial
from bn3dlab.tuning.joint_tiler import JointTiler, joint_space
from bn3dlab.tuning.retimed import Retimed
from bn3dlab.tuning.sweep import Trial
from bn3dlab.tuning.trials import SAMPLES, Failure, Limits, TrialRunner


class JointRunner(TrialRunner):
    """One worker goes from case to case. What leaves a case's variant and tiling as they were is not run again."""

    def __init__(
        self,
        kernels: Sequence[BoundKernel],
        weights: Sequence[float],
        tiler: JointTiler,
        seed: int,
        limits: Limits,
        device: int | None,
    ) -> None:
        super().__init__(kernels[0], seed, limits, device)
        self._kernels, self._weights, self._tiler = kernels, weights, tiler
        self._passed: dict[object, Trial] = {}
        self._doubted: dict[object, list[float]] = {}

    def _cases(self) -> Iterator[int]:
        for number, kernel in enumerate(self._kernels):
            self.kernel = kernel
            yield number

    def _key(self, number: int, config: Config) -> object:
        return number, self._kernels[number].tiler.signature(config)

    def _mean(self, by_case: Sequence[Sequence[float]]) -> list[float]:
        """Round by round. The ratio of two such means is the geometric mean of the cases' ratios."""
        logs = np.log(np.maximum(by_case, 1e-12))
        return [float(mean) for mean in np.exp(np.average(logs, axis=0, weights=self._weights))]

    def space(self) -> Space:
        cases = [kernel.case for kernel in self._kernels]
        return self._list(joint_space, cases, self._tiler.values, self._tiler.named)

    def rehearse(self, config: Config) -> None:
        own = self._tiler.split(config)
        for number in self._cases():
            super().rehearse(own[number])

    def run(self, config: Config, slow_us: float = math.inf, rounds: int = SAMPLES) -> Trial:
        """No case is cut short by `slow_us`: the others may make up for it."""
        own, trials = self._tiler.split(config), []
        try:
            keys = [(self._key(number, each), rounds) for number, each in enumerate(own)]
        except Infeasible as error:
            return JointTrial(config, "infeasible", reason=str(error))
        for number in self._cases():
            trial = self._passed.get(keys[number]) or super().run(own[number], rounds=rounds)
            if trial.status != "ok":
                return JointTrial(
                    config, trial.status, reason=f"In case {number + 1}, {self.kernel.case}: {trial.reason}"
                )
            self._passed[keys[number]] = trial
            trials.append(trial)
        # For each output, the case that comes nearest to its limit.
        errors = [(name, units, trial.limit_units[name]) for trial in trials for name, units in trial.max_units.items()]
        errors.sort(key=lambda error: error[1] / (error[2] or 1))
        units, limits = {name: units for name, units, _ in errors}, {name: limit for name, _, limit in errors}
        times = [trial.time_us or 0 for trial in trials]
        return JointTrial(config, "ok", self._mean([[time] for time in times])[0], "", units, limits, times)

    def retime(self, trials: Sequence[Trial], rounds: int) -> list[Retimed]:
        # The baseline's trial is a JointTrial too, so each has the times of its cases.
        joint = [trial for trial in trials if isinstance(trial, JointTrial)]
        own = [self._tiler.split(trial.config) for trial in joint]
        parts: list[list[Retimed]] = [[] for _ in joint]
        for number in self._cases():
            here = [Trial(split[number], "ok", trial.case_us[number]) for split, trial in zip(own, joint, strict=True)]
            # Those that run this case alike share their samples, so that noise is not reported as a gain or a loss.
            distinct = {self._key(number, trial.config): trial for trial in here}
            try:
                timed = dict(zip(distinct, super().retime(list(distinct.values()), rounds), strict=True))
            except Failure:
                self._passed.clear()  # each must run again to show whose fault it was
                raise
            for trial, each in zip(here, parts, strict=True):
                each.append(replace(timed[self._key(number, trial.config)], config=trial.config))
        return [self._joined(trial.config, each) for trial, each in zip(trials, parts, strict=True)]

    def doubt(self, timed: Retimed) -> Retimed:
        parts = list(timed.parts)
        for number in self._cases():
            if (key := self._key(number, parts[number].config)) not in self._doubted:
                self._doubted[key] = super().doubt(parts[number]).plausible_us
            parts[number] = replace(parts[number], plausible_us=self._doubted[key])
        return replace(self._joined(timed.config, parts), tried_as=timed.tried_as)

    def relabel(self, timed: Retimed, config: Config) -> Retimed:
        parts = [replace(part, config=own) for part, own in zip(timed.parts, self._tiler.split(config), strict=True)]
        return replace(super().relabel(timed, config), parts=parts)

    def _joined(self, config: Config, parts: list[Retimed]) -> Retimed:
        fields = ("samples_us", "likely_us", "plausible_us")
        samples, likely, plausible = (self._mean([getattr(part, name) for part in parts]) for name in fields)
        return Retimed(config, samples, None, likely, plausible, parts)
