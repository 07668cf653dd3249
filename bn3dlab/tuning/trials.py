"""Tries configurations in a worker: build, check, time. Whatever a variant does, the result is a trial."""

import fcntl
import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np

from bn3dlab import emulator
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Config
from bn3dlab.core.errors import (
    BackendError,
    BuildError,
    CheckFailed,
    DeviceFault,
    HazardError,
    HostFault,
    Infeasible,
    ToolchainError,
)
from bn3dlab.core.timing import BATCH_SECONDS
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning.goal import Goal, list_space
from bn3dlab.tuning.sweep import Retimed, Trial
from bn3dlab.worker.executor import Executor
from bn3dlab.worker.kernel_process import KernelProcess
from bn3dlab.worker.process import SET_UP_SECONDS, WorkerDied

T = TypeVar("T")
MEMORY_ADVICE = "If it needs that much, repeat the sweep with a higher --memory-limit (memory_limit= in Python)."
_SAMPLES, _EARLY_SAMPLES = 7, 3
_PATIENCE_SECONDS = 120
_STATUSES = {Infeasible: "infeasible", BuildError: "build", HazardError: "hazard", DeviceFault: "crash"}


class Failure(Exception):
    """A fault of the configuration's, with the status that its trial gets."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class TrialRunner:
    """Runs a goal's configurations in one device's worker, which goes from case to case.

    A configuration's time is the weighted geometric mean of the cases'. A case is run once for each variant and tiling.
    """

    def __init__(
        self,
        goal: Goal,
        seed: int,
        timeout: float,
        build_timeout: float,
        device: int | None,
        memory_limit: float | None,
    ) -> None:
        self.goal = goal
        self.device = device
        self.resources = goal.backend.resources(device)
        self.stopping = threading.Event()
        self.measures_errors = True  # else a large case that is plainly right passes unmeasured
        self._seed = seed
        self._timeout = timeout  # seconds for one launch
        self._build_timeout = build_timeout
        self._process = KernelProcess(self.resources.environment, self._check_stop, memory_limit)
        self._retrying = False
        # Skipping the values is quicker, but a kernel that reads a length or an index then takes another path.
        self._needs_values = False
        self._passed: dict[object, Trial] = {}
        self._plausible: dict[object, list[float]] = {}

    def __enter__(self) -> "TrialRunner":
        """Starts the worker, whose imports then go on beside the caller's work."""
        self._process.start(list_space.__module__)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def space(self) -> Space:
        goal, kernel = self.goal, self.goal.kernels[0]
        arguments = [each.case for each in goal.kernels], goal.weights if goal.is_joint else (), goal.searched

        def work() -> Space:
            self._set_up(kernel, "Opening the kernel", Executor.identity)
            return self._process.call(kernel, "Listing the configurations", SET_UP_SECONDS, list_space, *arguments)

        try:
            return self._attempt(work)
        except Failure as failure:
            if failure.status == "infeasible":
                raise Infeasible(str(failure)) from None
            raise BackendError(f"The tiling function of {kernel.case.operator} failed. {failure}") from None

    def prebuild(self, config: Config) -> None:
        """Builds one variant, so that a mistake in the definition shows before any trial. Its own faults can wait."""
        for kernel, own in self.goal.split(config):
            with suppress(Failure):
                self._attempt(partial(self._build, kernel, [own]))

    def run(self, config: Config, slow_us: float = math.inf, rounds: int = _SAMPLES) -> Trial:
        """Returns a configuration's trial, which is pruned above `slow_us` unless other cases may make up for it."""
        is_joint = self.goal.is_joint
        trials, where = list[Trial](), ""
        try:
            for (kernel, own), signature in zip(self.goal.split(config), self._signatures(config), strict=True):
                where = f"In case {len(trials) + 1}, {kernel.case}: " if is_joint else ""
                work = partial(self._run, kernel, own, math.inf if is_joint else slow_us, rounds)
                trials.append(self._passed.get((kernel, signature, rounds)) or self._attempt(work))
                if trials[-1].status == "ok":
                    self._passed[kernel, signature, rounds] = trials[-1]
        except (Infeasible, Failure) as error:
            status = error.status if isinstance(error, Failure) else "infeasible"
            return Trial(config, status, reason=f"{where}{error}", case_us=[] if is_joint else None)
        if not is_joint:
            return replace(trials[0], config=config)
        # For each output, the case that comes nearest to its limit.
        errors = [(name, units, trial.limit_units[name]) for trial in trials for name, units in trial.max_units.items()]
        errors.sort(key=lambda error: error[1] / (error[2] or 1))
        units, limits = {name: units for name, units, _ in errors}, {name: limit for name, _, limit in errors}
        times = [trial.time_us or 0 for trial in trials]
        zeros = sorted({name for trial in trials for name in trial.zeros or ()}) or None
        return Trial(config, "ok", self._mean([[time_us] for time_us in times])[0], "", units, limits, times, zeros)

    def turn_to(self, kernel: BoundKernel) -> None:
        """Makes another case of the same operator and back end the goal, and keeps the worker."""
        accepts, self.goal = self.goal.accepts, Goal([kernel])
        self.goal.accepts, self._needs_values = accepts, False

    def run_without_values(self, config: Config) -> Trial:
        """Returns the emulator's time and findings of the first case. It has no time if that depends on values."""
        kernel, accepts = self.goal.kernels[0], self.goal.accepts

        def work() -> Trial:
            self._process.call(kernel, "The build", self._build_timeout, Executor.build, config)
            run = self._process.call(kernel, "The timing", self._timeout, Executor.emulate, config, None, False)
            if run.reads_values:
                return Trial(config, "infeasible", reason="Its path depends on the values.")
            if findings := [each for each in map(kernel.at_entry, run.findings) if not (accepts and accepts(each))]:
                return Trial(config, "hazard", reason=str(findings[0]))
            return Trial(config, "ok", float(sum(launch.time_us for launch in run.launches)))

        try:
            self._signatures(config)
            return self._attempt(work)
        except (Infeasible, Failure) as error:
            return Trial(config, error.status if isinstance(error, Failure) else "infeasible", reason=str(error))

    def _signatures(self, config: Config) -> list[object]:
        """With another value of a constant, the host code may not build, or may crash."""
        try:
            return self.goal.signatures(config)
        except (BuildError, HostFault) as error:
            if not self.goal.changes(config):
                raise
            raise Failure("build" if isinstance(error, BuildError) else "crash", str(error)) from None

    def retime(self, trials: Sequence[Trial], rounds: int) -> list[Retimed]:
        """Returns interleaved samples of trials that were ok. Raises Failure if one of them now fails."""
        splits = [self.goal.split(trial.config) for trial in trials]
        parts: list[list[Retimed]] = [[] for _ in trials]
        for number, kernel in enumerate(self.goal.kernels):
            configs = [split[number][1] for split in splits]
            times = [trial.case_us[number] if trial.case_us else trial.time_us or 0 for trial in trials]
            signatures = [kernel.tiler.signature(config) for config in configs]
            # Those that run this case alike share their samples, so that noise is not reported as a gain or a loss.
            distinct = dict(zip(signatures, zip(configs, times, strict=True), strict=True))
            try:
                timed = self._attempt(partial(self._retime, kernel, list(distinct.values()), rounds))
            except Failure:
                self._passed.clear()  # each must run again to show whose fault it was
                raise
            by_signature = dict(zip(distinct, timed, strict=True))
            for own, config, signature in zip(parts, configs, signatures, strict=True):
                own.append(replace(by_signature[signature], config=config))
        return [self._combine(trial.config, own) for trial, own in zip(trials, parts, strict=True)]

    def time_under_uncertainty(self, timed: Retimed) -> Retimed:
        """Adds the time under each plausible set of the cost model's constants. Raises Failure."""
        parts = []
        for kernel, part in zip(self.goal.kernels, timed.parts or [timed], strict=True):
            key = kernel, kernel.tiler.signature(part.config)
            if key not in self._plausible:
                self._plausible[key] = self._plausible_times(kernel, part.config, part.time_us or 0)
            parts.append(replace(part, plausible_us=self._plausible[key]))
        return replace(self._combine(timed.config, parts), tried_as=timed.tried_as)

    def model(self, config: Config) -> Trial:
        """Returns a trial with the emulator's time for the first case on a card."""
        kernel, limit = self.goal.kernels[0], self._build_timeout + self._timeout

        def work() -> float:
            self._build(kernel, [])
            return self._process.call(kernel, "The emulation", limit, Executor.model, config)

        try:
            return Trial(config, "ok", self._attempt(work))
        except Failure as failure:
            return Trial(config, failure.status)

    def _mean(self, by_case: Sequence[Sequence[float]]) -> list[float]:
        """Returns each round's weighted geometric mean. The ratio of two such is the mean of the cases' ratios."""
        logs = np.log(np.maximum(by_case, 1e-12))
        return [float(mean) for mean in np.exp(np.average(logs, axis=0, weights=self.goal.weights))]

    def _combine(self, config: Config, parts: list[Retimed]) -> Retimed:
        if not self.goal.is_joint:
            return parts[0]
        fields = ("samples_us", "likely_us", "plausible_us")
        samples, likely, plausible = (self._mean([getattr(part, name) for part in parts]) for name in fields)
        return Retimed(config, samples, None, likely, plausible, parts)

    def _run(self, kernel: BoundKernel, config: Config, slow_us: float, rounds: int) -> Trial:
        self._build(kernel, [config])
        with self._lock(self.resources.times_on, fcntl.LOCK_EX):
            start = time.monotonic()
            self._process.call(kernel, "The launch", self._timeout, Executor.launch, config)
            seconds = time.monotonic() - start
            units = self._judge(kernel, "")
            zeros = self._process.call(kernel, "Judging the result", SET_UP_SECONDS, Executor.zeros) or None
            singly = kernel.backend.samples_singly
            (samples,) = self._sample(kernel, [config], _EARLY_SAMPLES if singly else rounds, seconds)
            if singly:
                if min(samples) > slow_us:
                    reason = f"Each of {len(samples)} samples took over {slow_us:.1f} µs, which is clearly slow."
                    self._judge(kernel, "After repeated launches: ")
                    return Trial(config, "pruned", median(samples), reason, *units)
                samples += self._sample(kernel, [config], rounds - _EARLY_SAMPLES, seconds)[0]
                self._judge(kernel, "After repeated launches: ")
        return Trial(config, "ok", median(samples), "", *units, zeros=zeros)

    def _retime(self, kernel: BoundKernel, timed: Sequence[tuple[Config, float]], rounds: int) -> list[Retimed]:
        configs = [config for config, _ in timed]
        self._build(kernel, configs)
        if kernel.backend.is_exact:
            likely = (
                self._process.call(kernel, "The timing", self._timeout, Executor.likely, each) for each in configs
            )
            return [Retimed(config, [time_us], likely_us=next(likely)) for config, time_us in timed]
        with self._lock(self.resources.times_on, fcntl.LOCK_EX):
            self._process.call(kernel, "The launch", self._timeout, Executor.launch, configs[0])
            samples = self._sample(kernel, configs, rounds, sum(time_us for _, time_us in timed) / 1e6)
            self._judge(kernel, "After repeated launches: ")
        return [Retimed(config, times) for config, times in zip(configs, samples, strict=True)]

    def _plausible_times(self, kernel: BoundKernel, config: Config, time_us: float) -> list[float]:
        def modelled(constants: Mapping[str, float] | None, values: bool) -> tuple[float, bool]:
            self._build(kernel, [config])
            run = self._process.call(kernel, "The timing", self._timeout, Executor.emulate, config, constants, values)
            return float(sum(launch.time_us for launch in run.launches)), run.reads_values

        if not self._needs_values:
            try:
                # Two paths may take the same time. A read through a raw pointer shows in the time alone.
                on_zeros_us, reads_values = self._attempt(lambda: modelled(None, False))
                self._needs_values = reads_values or not math.isclose(on_zeros_us, time_us)
            except Failure:
                self._needs_values = True
        sets = emulator.plausible(str(kernel.backend.chip))
        return self._attempt(lambda: [modelled(constants, self._needs_values)[0] for constants in sets])

    def _build(self, kernel: BoundKernel, configs: Sequence[Config]) -> None:
        # A compiler on the same cores would disturb another sweep's timing.
        with self._lock(self.resources.builds_on, fcntl.LOCK_SH):
            self._set_up(kernel, "Making the inputs", Executor.prepare, self._seed, self.goal.accepts)
            for config in configs:
                self._process.call(kernel, "The build", self._build_timeout, Executor.build, config)

    def _judge(self, kernel: BoundKernel, when: str) -> tuple[dict[str, float], dict[str, float]]:
        limit = SET_UP_SECONDS + self._timeout
        return self._process.call(kernel, "Judging the result", limit, Executor.judge, when, self.measures_errors)

    def _sample(self, kernel: BoundKernel, configs: Sequence[Config], rounds: int, seconds: float) -> list[list[float]]:
        """Returns each configuration's samples. `seconds` is how long one round is expected to take."""
        limit = self._timeout + 10 * rounds * (seconds + BATCH_SECONDS * len(configs))
        limit += kernel.backend.sampling_seconds
        return self._process.call(kernel, "The timing", limit, Executor.sample, configs, rounds)

    def _attempt(self, work: Callable[[], T], retrying: bool = False) -> T:
        """Turns the variant's faults into Failure. The machine's pass through, and end the sweep."""
        self._retrying = retrying
        try:
            return work()
        except WorkerDied as died:
            if died.from_outside and not retrying:
                return self._attempt(work, retrying=True)
            raise Failure(died.status, f"{died} {MEMORY_ADVICE}" if died.cause == "memory" else str(died)) from None
        except ToolchainError:
            raise
        except (Infeasible, BuildError, CheckFailed, DeviceFault) as error:
            if isinstance(error, CheckFailed | DeviceFault):
                self.close()  # its memory, or its card, is no longer to be trusted
            status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), "wrong")
            raise Failure(status, str(error)) from None

    def _set_up(self, kernel: BoundKernel, doing: str, step: Callable[..., object], *arguments: Any) -> None:
        """Runs a step that uses no variant, so that its failure is never held against one."""
        for_device = "" if self.device is None else f" for device {self.device}"
        try:
            self._process.call(kernel, doing, math.inf, step, *arguments)
        except (WorkerDied, BackendError) as error:
            self.close()
            if isinstance(error, WorkerDied) and error.from_outside and not self._retrying:
                raise
            raise BackendError(f"The worker{for_device} cannot start. {error}") from None

    @contextmanager
    def _lock(self, names: Sequence[str], mode: int) -> Iterator[None]:
        """Holds the host's locks on these cores and cards. All list them in one order, so no two sweeps deadlock."""
        with ExitStack() as stack:
            warn_at = time.monotonic() + _PATIENCE_SECONDS
            for name in names:
                stack.callback(os.close, descriptor := _open_lock(name))
                while not _try_lock(descriptor, mode):
                    self._check_stop()
                    time.sleep(0.005)
                    if time.monotonic() > warn_at:
                        logging.getLogger("bn3dlab").warning("Waiting for another sweep, which is using %s.", name)
                        warn_at = math.inf
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing would leave it with a forked child
            yield

    def _check_stop(self) -> None:
        if self.stopping.is_set():
            raise CancelledError


def _open_lock(name: str) -> int:
    """Opens a lock file that all the sweeps on a host share, whatever their user or results folder."""
    # Not TMPDIR, which batch systems set for each job.
    folder = os.environ.get("BN3DLAB_LOCKS") or ("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
    file = Path(folder, f"bn3dlab-{name}.lock")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            file.touch(exist_ok=False)
            file.chmod(0o444)
    # Read-only, which is enough for flock and is all that another user's file allows.
    return os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
