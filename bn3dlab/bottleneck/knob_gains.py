"""Puts a figure on advice: changes one knob at a time, and models the kernel again."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

from bn3dlab import backends, emulator
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.bottleneck.account import Account
from bn3dlab.bottleneck.advice import Advice, Retimed, cured
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import Bn3dlabError, ToolchainError
from bn3dlab.operators import Operator
from bn3dlab.worker.executor import Executor
from bn3dlab.worker.kernel_process import KernelProcess
from bn3dlab.worker.limits import MIB, Limits
from bn3dlab.worker.process import WorkerDied

R = TypeVar("R")
MOST_RUNS = 40
_LEAST_GAIN = 1.03
_SURE_GAIN = 1.5  # no plausible constants undo this much
_MOST_CHECKED_BYTES = 32 << 20  # with values, the emulator takes seconds for this


class _Bench:
    """Runs other configurations in a worker, since any of them may crash or hang."""

    def __init__(self, kernel: BoundKernel, seed: int, limits: Limits) -> None:
        self.needs_values = False
        self._seed = seed
        self._seconds = 2 * limits.seconds  # a step may also build
        self._kernel = kernel
        self._chip = str(kernel.backend.chip)
        self._process = KernelProcess(memory_limit=limits.nbytes / MIB)

    def close(self) -> None:
        self._process.close()

    def _call(self, step: Callable[..., R], *arguments: Any) -> R:
        return self._process.call(self._kernel, "A knob's run", self._seconds, step, *arguments)

    def account(self, config: Config, constants: Mapping[str, float] | None = None) -> Account | None:
        """Models a run. Returns None if it fails or has a finding: a race is fast, since it skips a wait."""
        try:
            if self.needs_values:
                self._call(Executor.prepare, self._seed)
            run = self._call(Executor.emulate, config, constants, self.needs_values)
        except ToolchainError:
            raise
        except (Bn3dlabError, WorkerDied):
            return None
        return Account(run.launches, emulator.in_force(self._chip)) if run.launches and not run.findings else None

    def repeats(self, config: Config, time_us: float) -> Account | None:
        """Returns the account of a run, if that takes this time."""
        account = self.account(config)
        return account if account and math.isclose(account.time_us, time_us, rel_tol=0.01) else None

    def is_right(self, config: Config) -> bool:
        with suppress(Bn3dlabError, WorkerDied):
            self._call(Executor.prepare, self._seed)
            self._call(Executor.build, config)
            self._call(Executor.launch, config)
            self._call(Executor.judge, "")
            return True
        self.close()
        return False

    def holds(self, old: Config, new: Config) -> bool:
        """Says whether `new` is faster across the plausible range of the model's constants."""
        for constants in emulator.plausible(self._chip):
            before, after = self.account(old, constants), self.account(new, constants)
            if not (before and after and after.time_us < before.time_us):
                return False
        return True


def _candidates(kernel: BoundKernel, config: Config, knob: str) -> list[list[Any]]:
    """Returns walks of values, each of which is followed for as long as it gains."""
    tiler, now = kernel.tiler, config[knob]
    distinct = {repr(tiler.signature(config)): now}
    for value in tiler.values[knob]:
        with suppress(Bn3dlabError):
            distinct.setdefault(repr(tiler.signature({**config, knob: value})), value)
    others = [*distinct.values()][1:]
    if len(others) > 3 and all(isinstance(value, Real) for value in (now, *others)):
        return [sorted(v for v in others if v > now), sorted((v for v in others if v < now), reverse=True)]
    return [[value] for value in others]


def retime(
    operator: Operator, case: Case, chip: str, config: Config, time_us: float, seed: int, limits: Limits
) -> tuple[list[Advice], list[str]]:
    """Returns each knob's best other value that gains, as the advice that it follows, and notes on what was tried."""
    kernel = backends.kernel_for(operator, case, "sim", chip)
    found: list[Advice] = []
    notes: list[str] = []
    walks = {knob: _candidates(kernel, config, knob) for knob in kernel.tiler.knobs}
    if not any(walk for own in walks.values() for walk in own):
        return [], ["No knob has another value to try, so no gain was modelled."]
    small = kernel.operator.bytes_moved(kernel.case) <= _MOST_CHECKED_BYTES
    with closing(_Bench(kernel, seed, limits)) as bench:
        before = bench.repeats(config, time_us)
        if small and (not before or before.reads_values):
            bench.needs_values = True  # its data may steer it
            before = bench.repeats(config, time_us)
        if not before:
            return [], [
                "No knob was tried: at this size that skips the values, and the kernel then takes another path."
            ]
        runs = 0
        for knob, own in walks.items():
            faster = []
            for walk in own:
                best = before.time_us
                for value in walk[: MOST_RUNS - runs]:
                    runs += 1
                    after = bench.account({**config, knob: value})
                    if after and after.time_us * _LEAST_GAIN <= before.time_us:
                        faster.append((value, after))
                    if after is None or after.time_us > best * _LEAST_GAIN:
                        break
                    best = min(best, after.time_us)
            for value, after in sorted(faster, key=lambda pair: pair[1].time_us):
                changed, gain = {**config, knob: value}, before.time_us / after.time_us
                if gain < _SURE_GAIN and not bench.holds(config, changed):
                    notes.append(f"{knob}={value} models {gain:.2f}× as fast, which is within the model's doubt.")
                    break
                if small and not bench.is_right(changed):
                    notes.append(f"{knob}={value} would be faster, but fails `check`.")
                    continue
                retimed = Retimed(knob, value, changed, after.time_us, gain, small)
                followed = cured(before, after) or [Advice("knob", "Change a knob.", before.time_us - after.time_us)]
                found += [replace(advice, retimed=retimed) for advice in followed]
                break
    limit = ", which is the limit" if runs >= MOST_RUNS else ""
    return found, [*notes, f"Other values of single knobs tried: {runs}{limit}. `bn3dlab tune` tries them together."]
