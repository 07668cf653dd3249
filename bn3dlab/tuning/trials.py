"""Tries configurations in a worker: build, check, time. Whatever a variant does, the result is a trial."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, TypeVar

from bn3dlab import emulator
from bn3dlab.backends.blame import is_the_machines
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Config
from bn3dlab.core.errors import BackendError, BuildError, CheckFailed, DeviceFault, HazardError, Infeasible
from bn3dlab.core.timing import BATCH_SECONDS
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning.host_locks import turn
from bn3dlab.tuning.retimed import Retimed
from bn3dlab.tuning.sweep import Trial
from bn3dlab.worker.executor import Executor
from bn3dlab.worker.kernel_process import SET_UP_SECONDS, KernelProcess
from bn3dlab.worker.process import WorkerDied

T = TypeVar("T")
SAMPLES, _EARLY_SAMPLES = 7, 3
_STATUSES = {Infeasible: "infeasible", BuildError: "build", HazardError: "hazard", DeviceFault: "crash"}


@dataclass(frozen=True)
class Limits:
    timeout: float  # seconds for one launch
    build_timeout: float


class Failure(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class TrialRunner:
    """One device's worker. It starts when first needed, and anew after anything that may have damaged it."""

    def __init__(self, kernel: BoundKernel, seed: int, limits: Limits, device: int | None) -> None:
        self.kernel, self.device, self._seed, self.limits = kernel, device, seed, limits
        self.stopping = threading.Event()
        self._retrying = False
        # Skipping the values is quicker, but a kernel that reads a length or an index then takes another path.
        self._needs_values = False
        self.resources = kernel.backend.resources(device)
        self._process = KernelProcess(self.resources.environment, self._check_stop)

    def close(self) -> None:
        self._process.close()

    def space(self) -> Space:
        return self._list(Executor.space)

    def _list(self, *call: Any) -> Space:
        def work() -> Any:
            self._set_up("Opening the kernel", Executor.identity)
            return self._call("Listing the configurations", SET_UP_SECONDS, *call)

        try:
            space: Space = self._attempt(work)
        except Failure as failure:
            if failure.status == "infeasible":
                raise Infeasible(str(failure)) from None
            raise BackendError(f"The tiling function of {self.kernel.case.operator} failed. {failure}") from None
        return space

    def rehearse(self, config: Config) -> None:
        """Builds one variant, so that a mistake in the definition shows before any trial. Its own faults can wait."""
        with suppress(Failure):
            self._attempt(lambda: self._build([config]))

    def run(self, config: Config, slow_us: float = math.inf, rounds: int = SAMPLES) -> Trial:
        try:
            return self._attempt(lambda: self._run(config, slow_us, rounds))
        except Failure as failure:
            return Trial(config, failure.status, reason=str(failure))

    def retime(self, trials: Sequence[Trial], rounds: int) -> list[Retimed]:
        """Interleaved samples of trials that were ok. Raises Failure if one of them now fails."""
        if (backend := self.kernel.backend).is_exact:
            return [Retimed(t.config, [t.time_us or 0], likely_us=backend.likely(t.time_us or 0)) for t in trials]

        def work() -> list[list[float]]:
            configs = [trial.config for trial in trials]
            self._build(configs)
            with self._turn(self.resources.times_on, alone=True):
                self._call("The launch", self.limits.timeout, Executor.launch, configs[0])
                samples = self._sample(configs, rounds, sum(trial.time_us or 0 for trial in trials) / 1e6)
                self._judge("After repeated launches: ")
            return samples

        return [Retimed(trial.config, times) for trial, times in zip(trials, self._attempt(work), strict=True)]

    def doubt(self, timed: Retimed) -> Retimed:
        """With its time under each plausible set of the cost model's constants. Raises Failure."""

        def modelled(constants: Mapping[str, float] | None, values: bool) -> float:
            self._build([timed.config])
            run = self._call("The timing", self.limits.timeout, Executor.emulate, timed.config, constants, values)
            return float(sum(launch.time_us for launch in run.launches))

        if not self._needs_values:
            try:
                self._needs_values = not math.isclose(self._attempt(lambda: modelled(None, False)), timed.time_us or 0)
            except Failure:
                self._needs_values = True
        sets = emulator.plausible(str(self.kernel.backend.chip))
        return replace(timed, plausible_us=self._attempt(lambda: [modelled(each, self._needs_values) for each in sets]))

    def relabel(self, timed: Retimed, config: Config) -> Retimed:
        """The same times, for a configuration that is known to take them."""
        return replace(timed, config=config, tried_as=timed.tried_as or timed.config)

    def model(self, config: Config) -> float | None:
        """The emulator's time for a card's configuration."""
        limit = self.limits.build_timeout + self.limits.timeout

        def work() -> float:
            self._build([])
            return float(self._call("The emulation", limit, Executor.model, config))

        try:
            return self._attempt(work)
        except Failure:
            return None

    def _run(self, config: Config, slow_us: float, rounds: int) -> Trial:
        self._build([config])
        with self._turn(self.resources.times_on, alone=True):
            start = time.monotonic()
            self._call("The launch", self.limits.timeout, Executor.launch, config)
            seconds = time.monotonic() - start
            units = self._judge("")
            singly = self.kernel.backend.samples_singly
            (samples,) = self._sample([config], _EARLY_SAMPLES if singly else rounds, seconds)
            if singly:
                if min(samples) > slow_us:
                    reason = f"Each of {len(samples)} samples took over {slow_us:.1f} µs, which is clearly slow."
                    self._judge("After repeated launches: ")
                    return Trial(config, "pruned", median(samples), reason, *units)
                samples += self._sample([config], rounds - _EARLY_SAMPLES, seconds)[0]
                self._judge("After repeated launches: ")
        return Trial(config, "ok", median(samples), "", *units)

    def _build(self, configs: Sequence[Config]) -> None:
        with self._turn(
            self.resources.builds_on, alone=False
        ):  # a compiler on the same cores would disturb another's timing
            self._set_up("Making the inputs", Executor.prepare, self._seed)
            for config in configs:
                self._call("The build", self.limits.build_timeout, Executor.build, config)

    def _judge(self, when: str) -> list[dict[str, float]]:
        return list(self._call("Judging the result", SET_UP_SECONDS + self.limits.timeout, Executor.judge, when))

    def _sample(self, configs: Sequence[Config], rounds: int, round_seconds: float) -> list[list[float]]:
        limit = self.limits.timeout + 10 * rounds * (round_seconds + BATCH_SECONDS * len(configs))
        limit += self.kernel.backend.sampling_seconds
        return list(self._call("The timing", limit, Executor.sample, configs, rounds))

    def _attempt(self, work: Callable[[], T], retrying: bool = False) -> T:
        """Turns the variant's faults into Failure. The machine's pass through, and end the sweep."""
        self._retrying = retrying
        try:
            return work()
        except WorkerDied as lost:
            if lost.from_outside and not retrying:
                return self._attempt(work, retrying=True)
            raise Failure(lost.status, str(lost)) from None
        except (Infeasible, BuildError, CheckFailed, DeviceFault) as error:
            if isinstance(error, BuildError) and is_the_machines(error):
                raise
            if isinstance(error, CheckFailed | DeviceFault):
                self.close()  # its memory, or its card, is no longer to be trusted
            raise Failure(_STATUSES.get(type(error), "wrong"), str(error)) from None

    def _call(self, doing: str, limit: float, step: Callable[..., T], *arguments: Any) -> T:
        return self._process.call(self.kernel, doing, limit, step, *arguments)

    def _set_up(self, doing: str, step: Callable[..., object], *arguments: Any) -> None:
        """Runs a step that uses no variant, so that its failure is never held against one."""
        for_device = "" if self.device is None else f" for device {self.device}"
        try:
            self._call(doing, math.inf, step, *arguments)
        except (WorkerDied, BackendError) as error:
            self.close()
            if isinstance(error, WorkerDied) and error.from_outside and not self._retrying:
                raise
            raise BackendError(f"The worker{for_device} cannot start. {error}") from None

    def _turn(self, names: Sequence[str], alone: bool) -> AbstractContextManager[None]:
        return turn(names, alone, self._check_stop)

    def _check_stop(self) -> None:
        if self.stopping.is_set():
            raise CancelledError
