"""Lists the changes to an operator's constants that its sweeps have found to gain."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from bn3dlab import backends
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import InputError
from bn3dlab.operators import Operator
from bn3dlab.operators.constants import Definition
from bn3dlab.own_kernel.golden import case_key
from bn3dlab.own_kernel.launch_tiler import PlanTiler
from bn3dlab.projects.tiler import PLATFORM_KNOBS, ProjectTiler
from bn3dlab.tuning.guard import FAILS_ELSEWHERE
from bn3dlab.tuning.sweep import Sweep

_MOST = 24


@dataclass(frozen=True)
class Change:
    knob: str
    value: int
    definitions: tuple[Definition, ...]

    def __str__(self) -> str:
        return f"{self.knob}={self.value}"


Candidate = frozenset[Change]


def changes_of(candidate: Candidate) -> dict[Definition, int]:
    return {each: change.value for change in sorted(candidate, key=str) for each in change.definitions}


def text_of(candidate: Candidate) -> str:
    return " ".join(sorted(map(str, candidate)))


def _split(tiler: PlanTiler, config: Config) -> tuple[Candidate, list[str]]:
    """Returns the changes that a patch can hold, and why it cannot hold each other one."""
    changes, others = set(), dict[str, list[str]]()
    for name, value in config.items():
        knob = tiler.knob(name)
        if value in (None, knob.default):
            continue
        found, why = knob.definitions, "is op.py's knob, and no constant of the source. Put that value first there"
        if isinstance(tiler, ProjectTiler) and not found:
            why = "is written over a field of the tiling data, which the tiling function computes. Change it there"
            if name in PLATFORM_KNOBS:
                why = "only tells the tiling function of a smaller chip, and is nowhere in the source"
            elif knob.define:
                why = "is a macro that op.py sets, and the source has no #define of its default to change"
                if type(value) is int and name not in tiler.file.defines:
                    found = [each for each in tiler.constants.by_name.get(name, ()) if each.value == knob.default]
        if found:
            changes.add(Change(name, value, tuple(found)))
        else:
            others.setdefault(why, []).append(f"{name}={value}")
    subjects = {
        why: f"{', '.join(own)} cannot be a patch: {'each' if own[1:] else 'it'}" for why, own in others.items()
    }
    return frozenset(changes), [f"The winner's {subject} {why}." for why, subject in subjects.items()]


class Tuned:
    """What the sweeps of an operator's present sources hold. Raises InputError if they changed no constant."""

    def __init__(self, operator: Operator, sweeps: Sequence[Sweep]) -> None:
        self.operator = operator
        self.notes: list[str] = []
        self.dropped: dict[str, str] = {}  # by the tuner's own search
        self.cases: dict[tuple[str, str], tuple[Case, float]] = {}  # with their weights, by chip and key
        self._gains: dict[Candidate, float] = {}
        self._has_searched_constants = False
        self._winners: dict[tuple[Definition, ...], Change] = {}
        sweeps = [each for each in sweeps if each.case["operator"] == operator.name and each.backend != "cpu"]
        for sweep in sweeps:
            with suppress(InputError, TypeError):  # it no longer has such a case
                self._read(sweep)
        self.card = backends.card_for(operator, None) if any(each.backend == "npu" for each in sweeps) else None
        left = (each for each in self._gains if text_of(each) not in self.dropped)
        fastest = sorted(left, key=lambda each: -self._gains[each])[:_MOST]
        # Gains that were found apart may add up.
        alone = {change.definitions: change for each in reversed(fastest) if len(each) == 1 for change in each}
        together = frozenset((alone | self._winners).values())
        self.candidates = [*filter(None, dict.fromkeys([together, *fastest]))]
        if not (self.candidates or self.dropped):
            said = "No trial gained by a constant" if self.cases else "No sweep on sim or npu holds for today's sources"
            advice = f"`bn3dlab tune {operator.name} --find-knobs` searches the constants of a project or a Kernel."
            if self._has_searched_constants:
                advice = "`tune --knob NAME=VALUES` tries other constants or values."
            raise InputError(" ".join(["Nothing was exported.", *self.notes, f"{said}.", advice]))

    def _read(self, sweep: Sweep) -> None:
        cases = sweep.cases_of(self.operator)
        kernel = backends.kernel_for(self.operator, cases[0], "sim", sweep.chip)
        tiler = kernel.tiler
        if not isinstance(tiler, PlanTiler) or tuned_table.changed(sweep.identity["sources"], kernel.digests):
            return
        self.folder = tiler.folder
        if (knobs := sweep.case.get("knobs")) is not None:  # there are none if --find-knobs found none
            self._has_searched_constants |= not knobs or any(tiler.knob(name).definitions for name in knobs)
        notes = [sweep.default_fault]
        if before := next((each.time_us for each in sweep.trials if not any(_split(tiler, each.config))), None):
            for case, each in zip(cases, sweep.cases, strict=True):
                self.cases[str(kernel.backend.chip), case_key(case)] = case, each.weight
            for trial in sweep.trials:
                candidate, _ = _split(tiler, trial.config)
                if candidate and trial.reason.startswith(FAILS_ELSEWHERE):
                    fault = trial.reason.removeprefix(FAILS_ELSEWHERE)
                    self.dropped[text_of(candidate)] = f"a new fault on {sweep.chip} with {fault}"
                    self._gains = {frozenset([change]): 1.0 for change in sorted(candidate, key=str)} | self._gains
                elif trial.time_us and trial.time_us < before:
                    self._gains[candidate] = max(before / trial.time_us, self._gains.get(candidate, 0))
            candidate, others = _split(tiler, sweep.best.config if sweep.best else {})
            self._winners |= {change.definitions: change for change in candidate}
            notes += others
        self.notes += [each for each in notes if each and each not in self.notes]
