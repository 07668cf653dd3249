"""Tries configurations in a worker: build, check, time. Whatever a variant does, the result is a trial."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any, TypeVar

from bn3dlab import emulator
from bn3dlab.backends.blame import is_the_machines
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Config
from bn3dlab.core.errors import BackendError, BuildError, CheckFailed, DeviceFault, HazardError, Infeasible
from bn3dlab.core.timing import BATCH_SECONDS
from bn3dlab.operators.tiler import SOURCES_CHANGED, Space
from bn3dlab.toolchain import cann
from bn3dlab.tuning.host_locks import turn
from bn3dlab.tuning.retimed import Retimed
from bn3dlab.tuning.sweep import Trial
from bn3dlab.worker.pickling import pickled
from bn3dlab.worker.process import Lost, Worker

T = TypeVar("T")
SAMPLES, _EARLY_SAMPLES = 7, 3
_SET_UP_SECONDS = 600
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
        self._worker: Worker | None = None
        self._opened: BoundKernel | None = None  # the one that the worker is at
        self._prepared = self._retrying = False
        # Skipping the values is quicker, but a kernel that reads a length or an index then takes another path.
        self._needs_values = False
        self.seat = kernel.backend.seat(device)

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    def space(self) -> Space:
        return self._list("space")

    def _list(self, *call: Any) -> Space:
        try:
            space: Space = self._attempt(lambda: self._call("Listing the configurations", _SET_UP_SECONDS, *call))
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
            with self._turn(self.seat.times_on, alone=True):
                self._call("The launch", self.limits.timeout, "launch", configs[0])
                samples = self._sample(configs, rounds, sum(trial.time_us or 0 for trial in trials) / 1e6)
                self._judge("After repeated launches: ")
            return samples

        return [Retimed(trial.config, times) for trial, times in zip(trials, self._attempt(work), strict=True)]

    def doubt(self, timed: Retimed) -> Retimed:
        """With its time under each plausible set of the cost model's constants. Raises Failure."""

        def modelled(constants: Mapping[str, float] | None, values: bool) -> float:
            self._build([timed.config])
            run = self._call("The timing", self.limits.timeout, "emulate", timed.config, constants, values)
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
            return float(self._call("The emulation", limit, "model", config))

        try:
            return self._attempt(work)
        except Failure:
            return None

    def _run(self, config: Config, slow_us: float, rounds: int) -> Trial:
        self._build([config])
        with self._turn(self.seat.times_on, alone=True):
            start = time.monotonic()
            self._call("The launch", self.limits.timeout, "launch", config)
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
            self.seat.builds_on, alone=False
        ):  # a compiler on the same cores would disturb another's timing
            self._start()
            if not self._prepared:
                self._set_up("Making the inputs", math.inf, "prepare", self._seed)
                self._prepared = True
            for config in configs:
                self._call("The build", self.limits.build_timeout, "build", config)

    def _judge(self, when: str) -> list[dict[str, float]]:
        return list(self._call("Judging the result", _SET_UP_SECONDS + self.limits.timeout, "judge", when))

    def _sample(self, configs: Sequence[Config], rounds: int, round_seconds: float) -> list[list[float]]:
        limit = self.limits.timeout + 10 * rounds * (round_seconds + BATCH_SECONDS * len(configs))
        limit += self.kernel.backend.sampling_seconds
        return list(self._call("The timing", limit, "sample", configs, rounds))

    def _attempt(self, work: Callable[[], T], retrying: bool = False) -> T:
        """Turns the variant's faults into Failure. The machine's pass through, and end the sweep."""
        self._retrying = retrying
        try:
            return work()
        except Lost as lost:
            if lost.from_outside and not retrying:
                return self._attempt(work, retrying=True)
            raise Failure(lost.status, str(lost)) from None
        except (Infeasible, BuildError, CheckFailed, DeviceFault) as error:
            if isinstance(error, BuildError) and is_the_machines(error):
                raise
            if isinstance(error, CheckFailed | DeviceFault):
                self.close()  # its memory, or its card, is no longer to be trusted
            raise Failure(_STATUSES.get(type(error), "wrong"), str(error)) from None

    def _call(self, doing: str, limit: float, method: str, *arguments: Any) -> Any:
        return self._start().call(doing, limit, method, *arguments)

    def _set_up(self, doing: str, limit: float, method: str, *arguments: Any) -> Any:
        """A step that runs no variant, so that its failure is never held against one."""
        assert self._worker
        for_device = "" if self.device is None else f" for device {self.device}"
        try:
            return self._worker.call(doing, limit, method, *arguments)
        except (Lost, BackendError) as error:
            self.close()
            if isinstance(error, Lost) and error.from_outside and not self._retrying:
                raise
            raise BackendError(f"The worker{for_device} cannot start. {error}") from None

    def _start(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._check_stop()
            self._worker, self._opened = Worker(self.seat.environment, self._check_stop), None
        if self._opened is not self.kernel:
            self._opened, self._prepared = self.kernel, False
            kernel, expected = self.kernel, self.kernel.backend.identity()
            opening = self._operator, kernel.case, kernel.backend.name, kernel.backend.chip
            found = self._set_up("Opening the kernel", _SET_UP_SECONDS, "open", *opening)
            if found["sources"] != kernel.sources.digests:
                raise BackendError(SOURCES_CHANGED)
            for key in (key for key in expected if found[key] != expected[key]):
                raise BackendError(
                    f"Unlike hardware or compilers cannot share a study: its {key} is {expected[key]}, and that of "
                    f"device {self.device or 0} is {found[key]}. Show one kind of card with {cann.VISIBLE_CARDS}."
                )
        return self._worker

    @cached_property
    def _operator(self) -> bytes:
        return pickled(self.kernel.operator)

    def _turn(self, names: Sequence[str], alone: bool) -> AbstractContextManager[None]:
        return turn(names, alone, self._check_stop)

    def _check_stop(self) -> None:
        if self.stopping.is_set():
            raise CancelledError
