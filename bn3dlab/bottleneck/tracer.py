"""Looks inside one configuration: its tiling, and its run on the emulator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab import backends, emulator, operators, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import EmulatedLaunch, reserve
from bn3dlab.bottleneck import perfetto
from bn3dlab.bottleneck.explanation import Explanation
from bn3dlab.bottleneck.knob_gains import retime
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Arrays, Case, Config, Shape, numpy_dtype
from bn3dlab.core.errors import CheckFailed, InputError, InputTypeError, NotJudged, unknown, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.tensors import Tensor, addresses_of, on_card, require_tensor, to_numpy
from bn3dlab.emulator.chips import find_chip
from bn3dlab.emulator.results import Ownership, ownership
from bn3dlab.operators.base import Operator
from bn3dlab.worker.isolation import KernelDied, isolated
from bn3dlab.worker.limits import Limits, require_fit

_SMALL_BYTES = 8 << 20
_MOST_SURVEYS = 4  # so many times a survey's steps can still be timed


@dataclass(frozen=True)
class Trace:
    case: Case
    chip: emulator.Chip
    config: Config
    tiling: dict[str, int]  # the figures that the kernel's tiling describes
    run: emulator.Run
    outputs: Arrays  # empty unless it ran with values
    # By output: its shape, and which core stored what. Empty unless it ran with a timeline.
    owners: Mapping[str, tuple[Shape, Ownership]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    explanation: Explanation | None = None  # of where the time goes; only `trace` and `explain` give one
    finished: bool = True

    @property
    def time_us(self) -> float:
        """The modelled time, or NaN if the kernel crashed, was stopped or stored nothing."""
        return sum(launch.time_us for launch in self.run.launches) if self.finished else math.nan

    @property
    def interval_us(self) -> tuple[float, float]:
        """The interval in which a card's time is expected, nine times in ten."""
        return emulator.interval(self.run.launches) if self.finished else (math.nan, math.nan)

    @property
    def findings(self) -> list[emulator.Finding]:
        return list(self.run.findings)

    @property
    def bottleneck(self) -> str | None:
        """What limits the kernel: memory, vector, scalar, latency or launch."""
        return self.explanation.bottleneck if self.explanation else None

    def require_finished(self) -> None:
        """Raises CheckFailed if the kernel crashed or was stopped, which leaves nothing to plot."""
        if not self.finished:
            raise CheckFailed(repr(self))

    def write_timeline(self, file: workspace.PathLike) -> Path:
        """Writes the timeline as a file that Perfetto opens."""
        self.require_finished()
        if not self.owners:
            raise InputError("This trace is of a huge case, or was made with timeline=False, so it has no timeline.")
        return perfetto.write(self.run.launches, file)

    def details(self) -> str:
        if not self.finished:
            return repr(self)
        invalid = "NOT VALID: fix the findings first. A race is fast, since it skips a wait." if self.findings else ""
        return "\n".join(filter(None, [repr(self), invalid, str(self.explanation or "")]))

    def to_dict(self) -> dict[str, Any]:
        run = {"chip": self.chip.name, "config": self.config, "tiling": self.tiling}
        found = {"findings": [*map(asdict, self.findings)], "warnings": [*map(asdict, self.run.warnings)]}
        time = {"time_us": self.time_us, "interval_us": list(self.interval_us), "time_source": "modelled"}
        why: dict[str, Any] = self.explanation.to_dict() if self.explanation else {"bottleneck": None}
        why["notes"] = [*self.notes, *(self.explanation.notes if self.explanation else ())]
        return {**why, **self.case.to_dict(), **run, **time, **found}

    def __repr__(self) -> str:
        if not self.finished:
            return f"{self.case} on an emulated {self.chip.name}: FAILED. {self.notes[0]}"
        time = f"{self.time_us:.1f} µs (modelled), likely {emulator.interval_text(self.interval_us)}"
        lines = [f"{self.case} on an emulated {self.chip.name}: {time}  {self.config}"]
        return "\n".join([*lines, *self.notes, *map(str, [*self.run.warnings, *self.findings])])


def trace_kernel(
    kernel: BoundKernel,
    config: Config,
    inputs: Arrays | None = None,
    timeline: bool = False,
    core_order: int = 0,
    auto_sync: bool | None = None,
    advises: bool = False,
) -> Trace:
    """Runs one configuration on the emulator in this process: with values if there are `inputs`."""
    operator, case, chip = kernel.operator, kernel.case, kernel.backend.chip
    assert chip
    variant = kernel.tiler.variant(config)
    launch = EmulatedLaunch(variant if auto_sync is None else replace(variant, auto_sync=auto_sync), chip)
    if inputs is None:
        specs = operator.output_specs(case)
        sources = reserve([spec.nibbles or spec.nbytes for spec in (*operator.inputs(case), *specs.values())])
        pairs = zip(specs.items(), sources[len(sources) - len(specs) :], strict=True)
        outputs = {name: room.view(numpy_dtype(spec.dtype)).reshape(spec.shape) for (name, spec), room in pairs}
        del sources[len(sources) - len(specs) :]
    else:
        sources, outputs = list(inputs.values()), operator.make_outputs(case)
        kernel.blank(inputs, outputs)
    addresses = addresses_of([*sources, *outputs.values()])
    run = launch.trace(addresses, inputs is not None, timeline, core_order, advises=advises)
    owners = {name: (output.shape, ownership(run, output)) for name, output in outputs.items() if timeline}
    figures = kernel.tiler.describe(config)
    return Trace(case, emulator.CHIPS[chip], config, figures, run, {} if inputs is None else outputs, owners)


def _stored_nothing(kernel: BoundKernel, made: Trace, inputs: Arrays) -> bool:
    if made.run.copies_out or not any(output.size for output in made.outputs.values()):
        return False
    blank = kernel.operator.make_outputs(kernel.case)
    kernel.blank(inputs, blank)
    return all(blank[name].tobytes() == output.tobytes() for name, output in made.outputs.items())


def _given_inputs(given: Mapping[str, Tensor]) -> Arrays:
    """Returns the caller's tensors as arrays on the host, which a worker can read without torch."""
    if not isinstance(given, Mapping):
        raise InputTypeError(f"inputs must be a mapping of names to tensors, not {type(given).__name__}.")
    for name, tensor in given.items():
        require_tensor(name, tensor)
    return {name: to_numpy(tensor.cpu() if on_card(tensor) else tensor) for name, tensor in given.items()}


def _all_inputs(operator: Operator, case: Case, seed: int, given: Arrays) -> Arrays:
    specs = operator.input_specs(case)
    if strange := sorted(given.keys() - specs.keys()):
        raise unknown("input", strange[0], specs)
    inputs = {} if len(given) == len(specs) else operator.make_inputs(case, seed)
    for name, spec in specs.items():
        if name in given:
            operator.require_fit(case, name, given[name], spec)
            inputs[name] = np.require(given[name], requirements=["C", "A", "W"])
    return inputs


def _survey(kernel: BoundKernel, config: Config) -> emulator.Run:
    """Follows a huge case's addresses. Refuses one that needs its values, or has too many instructions to time."""
    run = EmulatedLaunch(kernel.tiler.variant(config), str(kernel.backend.chip)).survey()
    if any(survey.reads_values for survey in run.surveys):
        raise NotJudged(f"{kernel.case} is too large to run with values, and data may steer the kernel.")
    if not run.findings and any(survey.finished * _MOST_SURVEYS < survey.blocks for survey in run.surveys):
        raise NotJudged(f"{kernel.case} takes too many instructions to time. `check` follows its addresses.")
    return run


@dataclass(frozen=True)
class _Asked:
    """What a trace is to run. `trace` describes the fields."""

    case: Case
    limits: Limits
    chip: str | None
    config: Mapping[str, Any] | str | None
    values: bool | None = False  # None gives them to a small case
    seed: int = 0
    timeline: bool = False
    inputs: Arrays = field(default_factory=dict)
    core_order: int = 0
    auto_sync: bool | None = None
    advises: bool = True


def _failed(case: Case, chip: str, config: Config, run: emulator.Run, reason: str) -> Trace:
    return Trace(case, find_chip(chip), config, {}, run, {}, notes=[reason], finished=False)


def _run_trace(operator: Operator, asked: _Asked) -> Trace:
    """Does the work of `trace`, in the worker."""
    case, values, timeline = asked.case, asked.values, asked.timeline
    require_fit(operator, case, asked.limits.nbytes, bool(values))
    if values is None:
        values = operator.bytes_moved(case) <= _SMALL_BYTES
    kernel = backends.kernel_for(operator, case, "sim", asked.chip)
    config = tuned_table.choose(workspace.results_folder(), kernel, asked.config)
    arrays = _all_inputs(operator, case, asked.seed, asked.inputs) if values else None
    if arrays is None and operator.is_huge(case):
        if (run := _survey(kernel, config)).findings:
            return _failed(case, str(kernel.backend.chip), config, run, "\n".join(map(str, run.findings)))
        timeline = False  # it would have millions of spans
    made = trace_kernel(kernel, config, arrays, timeline, asked.core_order, asked.auto_sync, asked.advises)
    if arrays is not None and not made.findings and _stored_nothing(kernel, made, arrays):
        # An entry with no branch for its tiling key ends at once, in a good time.
        hint = f" Has the entry a branch for the tiling key {key}?" if (key := made.tiling.get("tiling_key")) else ""
        finding = emulator.Finding("no-store", "", 0, f"The kernel stored nothing into its outputs.{hint}")
        return replace(made, run=emulator.Run([finding], []), notes=[finding.message], finished=False)
    made = replace(made, run=replace(made.run, findings=[*map(kernel.at_entry, made.findings)]))
    return replace(made, notes=kernel.notes, explanation=Explanation.of(made.run.launches, made.chip.name))


def _in_worker(operator: Operator, asked: _Asked) -> Trace:
    """Returns the trace, or one whose only finding is the kernel's crash or hang.

    Without values, GetValue gives 0. So a run that may have gone another way for that is made again with them.
    """
    try:
        made = isolated(asked.limits, _run_trace, operator, asked)
    except KernelDied as death:
        chip = asked.chip or backends.emulated_chip(operator)
        made = _failed(asked.case, chip, {}, emulator.Run([death.finding], []), str(death))
    needs_values = made.run.reads_values or not made.run.copies_out
    if needs_values and not (asked.values or made.outputs or operator.is_huge(asked.case)):
        return _in_worker(operator, replace(asked, values=True))
    return made


def trace_without_advice(operator: Operator, case: Case, chip: str | None, config: Any) -> Trace:
    """Returns the findings and the time, as `trace` would."""
    return _in_worker(operator, _Asked(case, Limits.of(operator.size_of(case)), chip, config, advises=False))


@recorded(lambda run: "\n".join(map(str, run.findings)))
def trace(
    operator: Any,
    *,
    shape: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    chip: str | None = None,
    values: bool = False,
    seed: int = 0,
    inputs: Mapping[str, Tensor] | None = None,
    core_order: int = 0,
    auto_sync: bool | None = None,
    timeline: bool = True,
    timeout: float | None = None,
    memory_limit: float | None = None,
    **options: Any,
) -> Trace:
    """Runs the AscendC kernel on the emulator, and returns its findings instead of raising them.

    Without `values` it skips the arithmetic, which suits large shapes: the modelled time is the same. A kernel that
    reads data into scalars, which may steer it, always gets them. With them, it runs on the inputs that `seed` draws,
    and keeps the outputs. `inputs` replaces some or all of those, and implies `values`. A `core_order` other than 0
    seeds the order in which the cores run, which shows in an atomic merge. `auto_sync` is the compiler's own ordering
    of scalar accesses and, on 910B, of vector calls; None leaves it as the operator is built. `timeout` and
    `memory_limit` are as in `check`.
    """
    operator = operators.find(operator)
    case = operator.case(shape, dtype, layout, **options)
    limits = Limits.of(operator.size_of(case), timeout, memory_limit)
    given = _given_inputs({} if inputs is None else inputs)
    seed, core_order = whole_number("seed", seed, 0), whole_number("core_order", core_order, 0)
    values = bool(values) or inputs is not None
    return _in_worker(
        operator, _Asked(case, limits, chip, config, values, seed, timeline, given, core_order, auto_sync)
    )


@recorded(lambda run: "\n".join(map(str, run.findings)))
def explain(
    operator: Any,
    *,
    shape: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    chip: str | None = None,
    values: bool | None = None,
    seed: int = 0,
    timeline: bool = True,
    try_knobs: bool = True,
    timeout: float | None = None,
    memory_limit: float | None = None,
    **options: Any,
) -> Trace:
    """Traces the kernel, and then models other values of its knobs and constants, for the gains in `.explanation`.

    By default a small case runs with its values, and a large one only if they may steer the kernel.
    """
    operator = operators.find(operator)
    case = operator.case(shape, dtype, layout, **options)
    limits = Limits.of(operator.size_of(case), timeout, memory_limit)
    seed = whole_number("seed", seed, 0)
    made = _in_worker(operator, _Asked(case, limits, chip, config, values, seed, timeline))
    if made.findings or not (made.explanation and try_knobs):
        return made
    try:  # each run there has the limit on time, and all of them together have none
        unhurried = replace(limits, seconds=math.inf)
        account = made.explanation.account
        account = replace(account, launches=[replace(launch, spans=()) for launch in account.launches])
        traced = case, made.chip.name, made.config, account, bool(made.outputs)
        gains, refuted, notes = isolated(unhurried, retime, operator, *traced, seed, limits)
    except KernelDied as death:
        gains, refuted = [], set()
        notes = [f"No knob was tried, since another value crashes the tiling function. {death}"]
    return replace(made, explanation=made.explanation.with_gains(gains, refuted, notes))
