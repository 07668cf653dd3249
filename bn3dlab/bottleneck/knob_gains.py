"""Puts a figure on advice: changes one knob or constant of the source at a time, and models the kernel again."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar, cast

from bn3dlab import backends, emulator
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.bottleneck.account import Account
from bn3dlab.bottleneck.advice import Advice, Retimed, cured, followed, wants_other_tiles
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import Bn3dlabError, ToolchainError
from bn3dlab.core.text import MIB
from bn3dlab.operators import Operator
from bn3dlab.operators.tiler import Buffer
from bn3dlab.own_kernel.launch_tiler import PlanTiler
from bn3dlab.worker.executor import Executor
from bn3dlab.worker.kernel_process import KernelProcess
from bn3dlab.worker.limits import Limits
from bn3dlab.worker.process import WorkerDied

R = TypeVar("R")
MOST_RUNS = 40
_MOST_CONSTANTS = 4  # each value costs a build
_MOST_COMPANIONS = 3
_OF_BUFFERS = re.compile(r"(?i)buf|queue|tile|chunk|(?:^|_)(?:db|stages?)(?:_|$)")
_LEAST_GAIN = 1.03
_SURE_GAIN = 1.5  # no plausible constants undo this much
_MOST_CHECKED_BYTES = 32 << 20  # with values, the emulator takes seconds for this


def _take_buffers(executor: Executor, buffers: list[Buffer]) -> None:
    """Spares the worker drawing the inputs and running the golden, by which it would learn the tensors' sizes."""
    cast(PlanTiler, executor.kernel.tiler).buffers = buffers


class _Bench:
    """Runs other configurations in a worker, since any of them may crash or hang."""

    def __init__(self, kernel: BoundKernel, seed: int, limits: Limits) -> None:
        self.needs_values = False
        self._seed = seed
        self._seconds = 2 * limits.seconds  # a step may also build
        self._kernel = kernel
        self._chip = str(kernel.backend.chip)
        self._process = KernelProcess(memory_limit=limits.nbytes / MIB)
        self._process.start(__name__)
        self._accounts: dict[str, Account | None] = {}

    def close(self) -> None:
        self._process.close()

    def _call(self, step: Callable[..., R], *arguments: Any) -> R:
        return self._process.call(self._kernel, "A knob's run", self._seconds, step, *arguments)

    def account(self, config: Config, constants: Mapping[str, float] | None = None) -> Account | None:
        """Models a run. Returns None if it fails or has a finding: a race is fast, since it skips a wait."""
        if (key := repr((config, constants, self.needs_values))) not in self._accounts:
            self._accounts[key] = self._run(config, constants)
        return self._accounts[key]

    def _run(self, config: Config, constants: Mapping[str, float] | None) -> Account | None:
        try:
            if self.needs_values:
                self._call(Executor.prepare, self._seed)
            elif isinstance(self._kernel.tiler, PlanTiler):
                self._call(_take_buffers, self._kernel.tiler.buffers)
            run = self._call(Executor.emulate, config, constants, self.needs_values)
        except ToolchainError:
            raise
        except (Bn3dlabError, WorkerDied):
            return None
        return Account(run.launches, emulator.in_force(self._chip)) if run.launches and not run.findings else None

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


def _constants(kernel: BoundKernel) -> list[str]:
    """Returns the source's own constants whose names speak of buffers or tiles, and which are no knobs yet."""
    if not isinstance(tiler := kernel.tiler, PlanTiler):
        return []
    constants = tiler.constants
    unlisted = constants.used_in(constants.contents) - tiler.knobs.keys()
    names = [name for name in constants.by_name if name in unlisted and _OF_BUFFERS.search(name)]
    groups = {knob: found[0] for name in names for knob, found in constants.groups(name).items()}
    own = [knob for knob, first in groups.items() if constants.is_own(first) and first.value]
    return sorted(own, key=lambda knob: groups[knob].value != 1)[:_MOST_CONSTANTS]  # a single buffer first


def _room(config: Config, walks: Mapping[str, list[list[Any]]], knob: str) -> list[Config]:
    """Returns changes that may make room for a larger value of the knob: each halves another, the largest first."""
    found = []
    for name, own in walks.items():
        numbers = [value for walk in own for value in walk if isinstance(value, int) and isinstance(config[name], int)]
        if name != knob and (halves := [value for value in numbers if 0 < 2 * value <= config[name]]):
            found.append({name: max(halves)})
    return sorted(found, key=lambda change: -max(change.values()))[:_MOST_COMPANIONS]


def _candidates(kernel: BoundKernel, config: Config, knob: str) -> list[list[Any]]:
    """Returns walks of values, each of which is followed for as long as it gains."""
    tiler, now = kernel.tiler, config[knob]
    distinct = {repr(tiler.signature(config)): now}
    for value in tiler.values[knob] if knob in tiler.knobs else tiler.knob(knob).values:
        try:
            distinct.setdefault(repr(tiler.signature({**config, knob: value})), value)
        except Bn3dlabError:
            if (now, value) == (1, 2):  # a second buffer may fit once another is halved
                distinct["doubled"] = value
    others = [*distinct.values()][1:]
    if len(others) > 3 and all(isinstance(value, Real) for value in (now, *others)):
        return [sorted(v for v in others if v > now), sorted((v for v in others if v < now), reverse=True)]
    return [[value] for value in others]


def retime(
    operator: Operator,
    case: Case,
    chip: str,
    config: Config,
    before: Account,
    had_values: bool,
    seed: int,
    limits: Limits,
) -> tuple[list[Advice], set[str], list[str]]:
    """Returns each knob's best other value that gains, as the advice that it follows.

    `before` is the account of the traced run. Also returns the kinds of advice that a knob has followed with no gain,
    and notes on what was tried.
    """
    kernel = backends.kernel_for(operator, case, "sim", chip)
    found: list[Advice] = []
    notes: list[str] = []
    constants = _constants(kernel)
    walks = {knob: _candidates(kernel, config, knob) for knob in kernel.tiler.knobs}
    if not constants and not any(walk for own in walks.values() for walk in own):
        return [], set(), ["No knob has another value to try."]
    small = kernel.operator.bytes_moved(kernel.case) <= _MOST_CHECKED_BYTES
    with closing(_Bench(kernel, seed, limits)) as bench:
        if had_values:
            bare = None if small and before.reads_values else bench.account(config)
            bench.needs_values = not (bare and math.isclose(bare.time_us, before.time_us, rel_tol=0.01))
        if bench.needs_values and not small:
            reason = "at this size that skips the values, and the kernel then takes another path"
            return [], set(), [f"No knob was tried: {reason}."]
        whole = {name: kernel.tiler.knob(name).default for name in constants} | config
        if wants_other_tiles(before):
            walks |= {name: _candidates(kernel, whole, name) for name in constants}
        runs = 0
        no_gain: set[str] = set()
        gaining: set[str] = set()
        for knob, own in walks.items():
            faster = []
            for walk in own:
                best = before.time_us
                for value in walk[: max(MOST_RUNS - runs, 0)]:
                    companions: list[Config] = [{}]
                    if (whole[knob], value) == (1, 2):
                        companions += _room(whole, walks, knob)
                    for also in companions:
                        runs += 1
                        if after := bench.account({**config, knob: value, **also}):
                            break
                    if after and after.time_us * _LEAST_GAIN <= before.time_us:
                        faster.append((value, also, after))
                        gaining |= followed(before, after)
                    elif after:
                        no_gain |= followed(before, after)
                    if after is None or after.time_us > best * _LEAST_GAIN:
                        break
                    best = min(best, after.time_us)
            for value, also, after in sorted(faster, key=lambda each: each[2].time_us):
                changed, gain = {**config, knob: value, **also}, before.time_us / after.time_us
                retimed = Retimed(knob, value, changed, after.time_us, gain, small, also)
                if gain < _SURE_GAIN and not bench.holds(config, changed):
                    notes.append(f"{retimed.change} models {gain:.2f}× as fast, which is within the model's doubt.")
                    break
                if small and not bench.is_right(changed):
                    notes.append(f"{retimed.change} would be faster, but fails `check`.")
                    continue
                kinds = cured(before, after) or [Advice("knob", "Change a knob.", before.time_us - after.time_us)]
                found += [replace(advice, retimed=retimed) for advice in kinds]
                break
    limit = ", which is the limit" if runs >= MOST_RUNS else ""
    notes.append(f"Other values of single knobs tried: {runs}{limit}. `bn3dlab tune` tries them together.")
    return found, no_gain - gaining, notes
