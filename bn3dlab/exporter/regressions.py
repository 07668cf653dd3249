"""Runs one operator on one chip with and without some changed constants, to find what they slow down or break."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bn3dlab.backends.base import Backend
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.cases.case_file import read_cases
from bn3dlab.checks.probes import Prober
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search_report import command_for
from bn3dlab.checks.shapes import Shapes, smaller
from bn3dlab.checks.trial import Trial as Run
from bn3dlab.core.case import Case, Config, Shape
from bn3dlab.core.errors import Bn3dlabError, HostFault, InputError, NotJudged
from bn3dlab.core.frozen import frozen
from bn3dlab.core.text import counted
from bn3dlab.exporter.large_shapes import on_large_shapes
from bn3dlab.operators import Operator
from bn3dlab.operators.constants import Definition
from bn3dlab.own_kernel.golden import case_key
from bn3dlab.own_kernel.launch_tiler import PlanTiler
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.guard import FaultSearch
from bn3dlab.tuning.sweep import Retimed, beats, speedup
from bn3dlab.tuning.trials import Failure, TrialRunner
from bn3dlab.workspace import PathLike

Changes = Mapping[Definition, int]
MOST_LOSS = 0.02
_FACTORS = (0.5, 2, 0.75, 1.5, 0.25, 4)  # of an axis of a tuned case. Those of a listed one take the first two.
_JUDGED_ELEMENTS = 1 << 17  # on average, for each case of the budget. The cases beyond are timed without values.
_LARGEST = 1 << 25  # elements, unless a tuned case comes near it
_ROUNDS, _TIMEOUT, _BUILD_TIMEOUT = 31, 120, 300


class Dropped(Exception):
    """Why a candidate may not ship."""


@dataclass(frozen=True)
class Planned:
    case: Case
    role: str  # "tuned", "listed" or "nearby"
    has_values: bool = True


@dataclass(frozen=True)
class Comparison:
    """One case before and after. If the changes break it, it has a `fault`, and no time after."""

    planned: Planned
    chip: str
    time_source: str
    before: Retimed
    after: Retimed
    fault: str
    zeros: Sequence[str] = ()  # the outputs that were right by being all zeros
    largest_input: Shape | None = None  # if it is larger than the case's own shape, as in a broadcast

    @property
    def speedup(self) -> tuple[float, float, float]:
        return speedup(self.after, self.before)

    @property
    def ratio(self) -> float:
        return 0 if self.fault else self.speedup[0]

    @property
    def gains(self) -> bool:
        return not self.fault and beats(self.after, self.before)

    @property
    def objection(self) -> str:
        """Says why the changes may not ship, if so. A measured loss must also be more than noise."""
        if self.fault:
            return f"a new fault on {self.chip} with {self.planned.case}: {self.fault}"
        if 1 / self.ratio > 1 + MOST_LOSS and (self.speedup[2] < 1 or self.time_source == "modelled"):
            return f"{1 / self.ratio - 1:.1%} slower ({self.time_source}) on {self.planned.case} on {self.chip}."
        return ""

    def to_dict(self) -> dict[str, Any]:
        about = {"case": self.planned.case.to_dict(), "chip": self.chip, "time_source": self.time_source}
        times = {"before": self.before.to_dict(), "after": self.after.to_dict()}
        return (
            vars(self.planned)
            | about
            | times
            | {"speedup": self.ratio, "zeros": list(self.zeros), "speedup_interval": self.speedup[1:]}
        )


class Bench:
    """An operator on a chip, with its tuned cases, its listed ones and the shapes around them."""

    def __init__(
        self, operator: Operator, backend: Backend, tuned: Sequence[Case], budget: int, baseline: PathLike | None
    ) -> None:
        self.operator, self.backend = operator, backend
        self.name = f"{operator.path or operator.name} on {backend.chip}"
        self._tuned, self._budget = tuned, budget
        self._frozen = partial(frozen, {})  # the files are read once
        self._kernels: dict[str, BoundKernel | None] = {}
        self._compared: dict[str, Comparison | None] = {}
        self._unread: list[str] = []
        self.untimed: dict[str, str] = {}  # why, by each case that has no time as the operator stands
        self._examples = operator.examples({})
        if not (lead := next(filter(None, map(self._bound, [*tuned, *self._examples])), None)):
            raise NotJudged("It takes none of its known cases, or needs what the emulator lacks.")
        if not isinstance(lead.tiler, PlanTiler):
            raise NotJudged("Only a project or a Kernel can be built with other constants.")
        self._tiler, self._goal = lead.tiler, Goal([lead], baseline=baseline)
        self._runner = TrialRunner(self._goal, 0, _TIMEOUT, _BUILD_TIMEOUT, None, None)
        self._runner.measures_errors = False
        self.close = self._runner.close

    def _bound(self, case: Case) -> BoundKernel | None:
        """Returns nothing for a case that the operator refuses as it stands."""
        if (key := case_key(case)) not in self._kernels:
            self._kernels[key] = None
            with self._frozen(), suppress(InputError, HostFault):
                kernel = BoundKernel(self.operator, case, self.backend)
                kernel.tiler.tiling(kernel.tiler.default)
                self._kernels[key] = kernel
        return self._kernels[key]

    def config(self, changes: Changes) -> Config:
        """Returns the knobs that make just those of the changes which this build reads."""
        tiler, constants = self._tiler, self._tiler.constants
        used = constants.used_in(constants.contents)
        own = {each for each in changes if each.file in constants.contents and each.name in used}
        config = {}
        for each in sorted(own, key=lambda each: each.place):
            for name in (*tiler.knobs, each.name, f"{each.name}@{constants.place(each)}"):
                with suppress(InputError):  # it is ambiguous
                    if each in (moved := tiler.knob(name).definitions) and own.issuperset(moved):
                        config[name] = changes[each]
                        break
            if (knob := tiler.knobs.get(each.name)) and knob.define and not knob.definitions:
                config[each.name] = changes[each]  # op.py's macro would hide the line
        return config

    def _around(self, cases: Sequence[Case], factors: Sequence[float]) -> Iterator[Planned]:
        for factor, case in itertools.product(factors, (case for case in cases if case.elements)):
            shape = case.shape
            for axis in dict.fromkeys([shape.index(max(shape)), len(shape) - 1, 0]):
                with suppress(InputError, HostFault):
                    other = smaller(shape, axis, math.ceil(shape[axis] * factor))
                    yield from [Planned(self.operator.reshaped(case, other), "nearby")] if other != shape else []

    @cached_property
    def _cases(self) -> list[Planned]:
        files = dict.fromkeys(self.operator.case_lists.values())
        with self._frozen(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of rows that are switched off, or are for another chip
            listed = []
            for file in files:
                try:
                    listed += read_cases(self.operator, file, {}, self.backend.chip)
                except InputError as error:
                    self._unread.append(f"Not timed: {error}")
            listed = sorted(listed or self._examples, key=self.operator.size_of, reverse=True)
            cases = [*(Planned(case, "tuned") for case in self._tuned), *(Planned(case, "listed") for case in listed)]
            cases += [*self._around(self._tuned, _FACTORS), *self._around(listed[: self._budget], _FACTORS[:2])]
        first = {case_key(each.case): each for each in reversed(cases)}
        return [each for each in cases if first[case_key(each.case)] is each]

    def _is_changed(self, case: Case, config: Config) -> bool:
        if not (kernel := self._bound(case)):
            return False
        with self._frozen(), suppress(Bn3dlabError):  # its trial will tell why
            return kernel.tiler.signature(kernel.tiler.default | config) != kernel.tiler.signature(kernel.tiler.default)
        return True

    def plan(self, changes: Changes) -> tuple[list[Planned], list[str]]:
        """Returns the cases to time, and says what is left out."""
        config, size_of, budget = self.config(changes), self.operator.size_of, self._budget
        largest = max([_LARGEST, *(4 * size_of(case) for case in self._tuned)])
        builds, runs, chosen, left = set[str](), set[str](), list[Planned](), list[Planned]()
        named = [each for each in self._cases if each.role != "nearby"]
        shown = named if len(named) <= budget // 5 else []  # a short list is reported whole
        for each in self._cases:
            if size_of(each.case) > largest:
                left.append(each)
            elif (kernel := self._bound(each.case)) and (each in shown or self._is_changed(each.case, config)):
                with self._frozen():
                    build = repr((each.case.dtype, kernel.tiler.figures(kernel.tiler.default)[0]))
                    tiler, options = kernel.tiler, self.operator.options_of(each.case)
                    run = repr(
                        (each.case.shape, options, self.operator.buffers(each.case), tiler.signature(tiler.default))
                    )
                if each.role == "nearby" and run in runs:  # it differs from another in its values alone
                    continue
                runs.add(run)
                is_full = each.role == "nearby" and sum(other.role == "nearby" for other in chosen) >= budget // 2
                if each.role != "tuned" and (is_full or len(builds | {build}) > budget // 5 + 1):
                    left.append(each)
                else:
                    builds.add(build)
                    chosen.append(each)
        sizes = sorted(size_of(each.case) for each in chosen if each.role != "tuned" and self.backend.is_exact)
        beyond = (
            size for size, total in zip(sizes, np.cumsum(sizes), strict=True) if total > budget * _JUDGED_ELEMENTS
        )
        bare = next(beyond, math.inf)
        chosen = [replace(each, has_values=each.role == "tuned" or size_of(each.case) < bare) for each in chosen]
        same = len(self._cases) - len(chosen) - len(left)
        said = [f"Unchanged, repeated or refused: {counted(same, 'listed or nearby case')}."] * bool(same)
        for role in ("listed", "nearby"):
            if own := [each.case for each in left if each.role == role]:
                said.append(
                    f"Not timed, for their size or the budget: {counted(len(own), f'{role} case')}, such as {own[0]}."
                )
        return chosen, said + self._unread

    def compare(self, changes: Changes, planned: Planned) -> Comparison | None:
        """Returns nothing if the case does not pass as the operator stands."""
        config, kernel = self.config(changes), self._bound(planned.case)
        if kernel and (key := repr((config, planned))) not in self._compared:
            with self._frozen():
                self._compared[key] = self._compare(kernel, config, planned)
        return self._compared[key] if kernel else None

    def _compare(self, kernel: BoundKernel, config: Config, planned: Planned) -> Comparison | None:
        runner, default, backend = self._runner, kernel.tiler.default, self.backend
        runner.turn_to(kernel)
        run = runner.run if planned.has_values else runner.run_without_values
        before, times = None, [Retimed(default, [])] * 2
        try:
            if not (before := run(default)).time_us:
                self.untimed[str(kernel.case)] = before.reason
                return None
            if not (fault := (after := run(default | config)).reason):
                times = runner.retime([before, after], _ROUNDS)
            if planned.role == "tuned" and backend.is_exact and not fault:
                times = [*map(runner.time_under_uncertainty, times)]
        except (Failure, InputError) as error:
            if not before:  # the golden has no answer
                self.untimed[str(kernel.case)] = str(error)
                return None
            fault = str(error)
        fault += f"\nTo see it again: {command_for(self.operator, self._run(kernel.case, config), {})}" * bool(fault)
        largest = max((spec.shape for spec in self.operator.inputs(kernel.case)), key=math.prod, default=())
        about = before.zeros or (), largest if math.prod(largest) > kernel.case.elements else None
        return Comparison(planned, str(backend.chip), backend.time_source, times[0], times[1], fault, *about)

    def _run(self, case: Case, config: Config | str) -> Run:
        return Run(case, self.backend.name, self.backend.chip, config, "ordinary", 0)

    def _strongest_first(self, changes: Changes) -> list[Case]:
        """Returns the planned cases by dtype. A large shape draws its values as the first of its dtype does."""
        planned = self.plan(changes)[0]
        dtypes = [each.case.dtype for each in planned]

        def rank(each: Planned) -> tuple[int, bool, bool]:
            row = self.compare(changes, each)
            return dtypes.index(each.case.dtype), not row or bool(row.zeros), not each.has_values

        return [each.case for each in sorted(planned, key=rank)]

    def search(self, changes: Changes) -> list[str]:
        """Returns what was searched. Raises Dropped for a new fault, or a shape that is no longer taken."""
        config, starts = self.config(changes), [*filter(self._bound, [*self._tuned, *self._examples])]
        shapes = Shapes(np.random.default_rng(0), [case.shape for case in starts])
        shapes.learn([*changes.values(), *(each.value or 0 for each in changes)])
        runner = Runner(self.operator, None, None, counting=False, accepts=self._goal.accepts)
        prober = Prober(runner, shapes)
        prober.draw([self._run(case, "default") for case in starts], self._budget)
        taken = [probe for probe in prober.probes if not probe.raises]
        answers = prober.ask([(replace(probe.trial, config=config), None) for probe in taken])
        if refused := [probe.trial.case for probe, answer in zip(taken, answers, strict=True) if not answer]:
            raise Dropped(
                f"the tiling no longer takes {min(refused, key=self.operator.size_of)} on {self.backend.chip}."
            )
        planned, chip = [each.case for each in self.plan(changes)[0]], str(self.backend.chip)
        is_changed = any(self._is_changed(case, config) for case in [*planned, *(each.trial.case for each in taken)])
        same = f"Not searched, since {counted(len(taken), 'drawn shape')} have the same code and tiling as before."
        said = [] if is_changed else [same]
        for backend in dict.fromkeys([self.backend.name, "sim"]) if is_changed else ():  # a card shows no race
            search = FaultSearch(self.operator, backend, chip, self._goal.known)
            fault, extent = search.for_a_patch(starts, config, self._budget)
            if fault:
                raise Dropped(f"a new fault on {chip} with {fault}")
            said += extent
        fault, large = on_large_shapes(runner, self._strongest_first(changes), chip, config, self._budget // 16 + 1)
        if fault:
            raise Dropped(f"a new fault on {chip} with {fault}")
        return [*said, large]
