"""What a search returns: each fault on a small case, and what was covered."""

import itertools
import json
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bn3dlab import backends
from bn3dlab.checks.known import Sightings
from bn3dlab.checks.trial import WRONG_VALUES, Trial
from bn3dlab.core.case import Case
from bn3dlab.core.errors import InputError
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator
from bn3dlab.own_kernel.golden import GoldenOperator
from bn3dlab.precision.report import Report
from bn3dlab.toolchain import cann
from bn3dlab.toolchain.source_lines import Place

_MOST_SHOWN = 24  # ranges of lines, or tiling keys


def _brief(operator: Operator, case: Case, cells: dict[str, str]) -> dict[str, str]:
    """Drops the cells and the quotes that a project's row can do without. A shell line would escape each quote."""
    for name, cell in list(cells.items()):
        unquoted = cells | {name: re.sub(r"'([A-Za-z_]\w*)'", r"\1", cell)}
        for shorter in unquoted, {other: cells[other] for other in cells if other != name}:
            with suppress(InputError):
                if name != "output_shapes" and operator.case(None, testcase=shorter) == case:
                    cells = shorter
    return cells


def command_for(operator: Operator, trial: Trial, limits: Mapping[str, float | None], command: str = "check") -> str:
    """Returns the shell line that runs this trial alone. For a definition with no op.py, it is a Python call."""
    case = trial.case.keywords()
    with suppress(InputError):  # a project's row is long, and may follow from its shape and attributes
        plain = {name: case[name] for name in ("shape", "dtype", "layout")}
        plain |= {name: value for name, value in sorted(trial.case.setting) if name in operator.options}
        case = plain if operator.case(**plain) == trial.case else case
    for name in [name for name in reversed(case) if name not in ("shape", "dtype")]:
        with suppress(InputError):
            fewer = {other: value for other, value in case.items() if other != name}
            case = fewer if operator.case(**fewer) == trial.case else case
    if "testcase" in case:  # it holds all the rest
        case = {"testcase": _brief(operator, trial.case, case["testcase"])}
    is_plain = command == "trace" or (trial.backend == "sim" and not (operator.has_cpu_kernel or cann.card_in_sight()))
    run: dict[str, Any] = {"backend": None if is_plain else trial.backend, "chip": trial.chip, "config": trial.config}
    run |= {
        "distribution": None if trial.distribution == "ordinary" else trial.distribution,
        "seed": trial.seed or None,
    }
    given = {name: value for name, value in {**case, **run, **limits}.items() if value is not None}
    if not (operator.home or operator.path):
        keywords = ", ".join(f"{name}={value!r}" for name, value in given.items())
        return f"bn3dlab.{command}({operator.name!r}, {keywords})"
    words = ["bn3dlab", command, operator.path or operator.name]
    for name, value in given.items():
        text = ",".join(map(str, value)) if name == "shape" else json.dumps(value) if isinstance(value, dict) else value
        words += [f"--{name.replace('_', '-')}", str(text)]
    return shlex.join(words)


@dataclass(frozen=True)
class Fault:
    kind: str  # a finding's, "tiling", "wrong-values" or "stray-write"
    file: str
    line: int
    trial: Trial
    report: Report
    command: str
    advice: str

    def to_dict(self) -> dict[str, Any]:
        trial, place = self.trial, {"kind": self.kind, "file": self.file, "line": self.line}
        run = {"case": trial.case.to_dict(), "backend": trial.backend, "chip": trial.chip}
        said = {"reason": self.report.reason, "conclusion": self.report.conclusion}
        return place | run | {"distribution": trial.distribution, "command": self.command} | said

    def __str__(self) -> str:
        values = "" if self.trial.distribution == "ordinary" else f', on "{self.trial.distribution}" inputs'
        lines = [
            *self.report.diagnosis_lines(),
            *self.report.notes,
            self.report.conclusion,
            f"To see it again: {self.command}",
            self.advice,
        ]
        place = f" at {self.file}:{self.line}" if self.line else ""
        is_hint = self.line and self.kind == WRONG_VALUES
        values += " (a hint: the store, or a line that only failing cases ran)" if is_hint else ""
        text = f"{self.kind}{place}{values}\n" + textwrap.indent("\n".join(filter(None, lines)), "    ")
        text = text.replace(f"{self.file}:{self.line}: {self.kind}: ", "")  # the heading has said it
        return _from_here(text)


def _from_here(text: str) -> str:
    """Shortens the paths that lie below the current folder."""
    return text.replace(f"{Path.cwd()}/", "") if Path.cwd().name else text


def advice_on(operator: Operator, trial: Trial) -> str:
    """Says how to declare that the kernel need not take this trial."""
    if not isinstance(operator, GoldenOperator):
        return ""
    advice = "If it need not take this case, refuse it in the tiling, or give op.py `supports=lambda case: ...`."
    if trial.distribution != "ordinary":
        advice = "If it need not take such values, list in op.py those that it must: `distributions=[...]`."
    if not operator.chips and trial.chip not in (None, backends.emulated_chip(operator)):
        advice += f"\nIf it need not run on {trial.chip}, list in op.py the chips that it must: `chips=[...]`."
    return f"{advice} `bn3dlab adopt` writes an op.py." if operator.path else advice


@dataclass(frozen=True)
class Tried:
    """One case of a search."""

    trial: Trial
    tiling_key: int | None
    passed: bool
    units: float | None  # the largest error, if it was measured
    has_values: bool = True  # else it ran on addresses alone


def _shown(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_SHOWN:,} more" if len(items) > _MOST_SHOWN else ""
    return ", ".join(map(str, items[:_MOST_SHOWN])) + more


@dataclass(frozen=True)
class Coverage:
    lines: Mapping[Place, bool] = field(default_factory=dict)  # of the emulated variants: whether each ran
    tiling_keys: Sequence[int] = ()
    tiling_keys_not_run: Sequence[int] = ()

    @property
    def lines_not_run(self) -> dict[str, list[int]]:
        places = sorted(place for place, ran in self.lines.items() if not ran)
        return {file: [line for _, line in own] for file, own in itertools.groupby(places, lambda place: place[0])}

    def to_dict(self) -> dict[str, Any]:
        counts = {"lines": len(self.lines), "lines_run": sum(self.lines.values())}
        return vars(self) | counts | {"lines_not_run": self.lines_not_run}

    def sentences(self) -> Iterator[str]:
        if self.lines:
            yield f"Lines run: {sum(self.lines.values()):,} of the {len(self.lines):,} that have code in these builds."
        else:
            yield "No lines were counted, which takes the emulator and binutils."
        for file in self.lines_not_run:
            own = sorted((line, ran) for (other, line), ran in self.lines.items() if other == file)
            runs = [[line for line, _ in run] for ran, run in itertools.groupby(own, lambda pair: pair[1]) if not ran]
            spans = [f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs]
            yield f"Never ran: {_from_here(file)}: {_shown(spans)}"
        if self.tiling_keys or self.tiling_keys_not_run:
            never = _shown(self.tiling_keys_not_run) or "none that is known"
            yield f"Tiling keys run: {_shown(self.tiling_keys) or 'none'}. Never ran: {never}."


@dataclass(frozen=True, repr=False)
class SearchReport(Report):
    """The report of the first fault's case, or else of the default one, with all that the search saw."""

    faults: Sequence[Fault] = ()
    tried: Sequence[Tried] = ()
    refusals: Sequence[str] = ()  # the reason for each case that was refused
    skipped: int = 0  # cases that could not be judged
    coverage: Coverage = Coverage()
    unjudged: Sequence[str] = ()  # why it is not green, although no fault is known
    remarks: Sequence[str] = ()
    sightings: Sightings | None = None  # under a baseline

    @property
    def cases_run(self) -> int:
        return len(self.tried)

    @property
    def refused(self) -> int:
        return len(self.refusals)

    @property
    def passed(self) -> bool:
        return not (self.faults or self.unjudged)

    @property
    def headline(self) -> str:
        word = f"FAILED, with {counted(len(self.faults), 'fault')}" if self.faults else "NOT JUDGED"
        cases = f"{counted(self.cases_run, 'case')} run, and {self.refused:,} refused"
        skipped = f" {self.skipped:,} more could not be judged." if self.skipped else ""
        return f"{self.case.operator}: {'passed' if self.passed else word}. {cases}.{skipped}"

    def _ranges(self, brief: bool = False) -> Iterator[str]:
        trials = [each.trial for each in self.tried]
        where = Counter(f"{trial.backend} for {trial.chip}" if trial.chip else trial.backend for trial in trials)
        dtypes = Counter(trial.case.dtype for trial in trials)
        yield f"Ran on {', '.join(f'{name} ({count})' for name, count in where.items())}, in {', '.join(dtypes)}."
        sizes = [each.trial.case.elements for each in self.tried if each.has_values]
        huge = [each.trial.case.elements for each in self.tried if not each.has_values]
        beyond = f", and up to {max(huge):,} on addresses alone" if huge else ""
        yield f"Sizes: {min(sizes, default=0):,} to {max(sizes, default=0):,} elements{beyond}."
        hard = {trial.case.dtype for trial in trials if trial.distribution != "ordinary"}
        spared = [dtype for dtype in dtypes if hard and dtype not in hard]
        but = f" In {', '.join(spared)}, only ordinary." if spared else ""
        values = dict.fromkeys(trial.distribution for trial in trials)
        yield f"Values: {f'{len(values)} kinds' if brief and len(values) > 3 else ', '.join(values)}.{but}"

    def to_dict(self) -> dict[str, Any]:
        counts = {"cases_run": self.cases_run, "cases_refused": self.refused, "coverage": self.coverage.to_dict()}
        said = {"not_judged": self.unjudged, "notes": [*self.notes, *self.remarks]}
        return super().to_dict() | counts | said | {"faults": [fault.to_dict() for fault in self.faults]}

    def extent(self) -> list[str]:
        """Says what was tried, and what was not."""
        own = [] if self.faults else [*self.notes, *map(str, self.warnings)]
        remarks = dict.fromkeys([*self.unjudged, *self.remarks, *own])
        return [*self._ranges(), *self.coverage.sentences(), *remarks]

    def __repr__(self) -> str:
        """A pass is two lines, and one more for each doubt, such as code that never ran."""
        tried = [*self._ranges(brief=True), next(self.coverage.sentences())]
        return self._brief(tried, self.extent()[len(tried) :]) if self.passed else self.details()

    def details(self) -> str:
        faults = [f"\n{number}. {fault}\n" for number, fault in enumerate(self.faults, 1)]
        kinds = [re.sub(r"\S*\d\S*", "", reason) for reason in self.refusals]  # without the case's numbers
        commonest = [self.refusals[kinds.index(kind)] for kind, _ in Counter(kinds).most_common(1)]
        refused = [f"The commonest refusal: {reason}" for reason in commonest]
        return "\n".join([self.headline, *faults, *self.extent(), *refused])
