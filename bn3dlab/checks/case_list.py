"""`check --cases`: judges a kernel on every case of a list."""

import inspect
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bn3dlab import backends, workspace
from bn3dlab.cases import case_file
from bn3dlab.checks import gate
from bn3dlab.checks.one_case import check
from bn3dlab.checks.search import search
from bn3dlab.core.case import Case
from bn3dlab.core.errors import (
    Bn3dlabError,
    BuildError,
    CheckFailed,
    DeviceFault,
    Infeasible,
    InputError,
    NotJudged,
    TooLarge,
    WorkerError,
    whole_number,
)
from bn3dlab.core.journal import outcome_of, recorded
from bn3dlab.core.progress import progress_bar
from bn3dlab.operators import Operator
from bn3dlab.precision.report import Report
from bn3dlab.projects import discovery

_OF_ONE_ROW = (Infeasible, NotJudged, TooLarge, WorkerError)


@dataclass(frozen=True)
class NoVerdict:
    """A row that the kernel refuses, that does not build, or of which nothing could be judged."""

    case: Case
    chip: str | None
    error: Bn3dlabError
    passed = False

    @property
    def failed(self) -> bool:
        return isinstance(self.error, Infeasible | BuildError | CheckFailed | DeviceFault)

    @property
    def headline(self) -> str:
        chip = f" on {self.chip}" if self.chip else ""
        return f"{self.case}{chip}: {'FAILED' if self.failed else 'NOT JUDGED'}. {self.error}"

    def to_dict(self) -> dict[str, Any]:
        return {**self.case.to_dict(), "chip": self.chip, "passed": False, "reason": str(self.error)}


@dataclass(frozen=True)
class CaseReports:
    file: str
    rows: list[Report | NoVerdict]  # one for each case and chip
    skipped: list[Case] = field(default_factory=list)  # larger than `max_elements`
    notes: list[str] = field(default_factory=list)

    @property
    def cases(self) -> list[tuple[Case, Report | str]]:
        """Each case with its report, or with the reason why it has none."""
        return [(row.case, row if isinstance(row, Report) else str(row.error)) for row in self.rows]

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    @property
    def failures(self) -> int:
        return sum(row.failed if isinstance(row, NoVerdict) else not row.passed for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        cases, skipped = [row.to_dict() for row in self.rows], [case.to_dict() for case in self.skipped]
        return {"file": self.file, "passed": self.passed, "cases": cases, "skipped": skipped, "notes": self.notes}

    def __repr__(self) -> str:
        return self.details()

    def details(self) -> str:
        reports = [row for row in self.rows if isinstance(row, Report)]
        remarks = dict.fromkeys(str(remark) for report in reports for remark in [*report.notes, *report.warnings])
        unjudged = sum(not row.passed for row in self.rows) - self.failures
        counts = {"FAILED": self.failures, "NOT JUDGED": unjudged}
        totals = [f"{word}: {count} of {len(self.rows)} cases." for word, count in counts.items() if count]
        totals = totals or [f"PASSED: all {len(self.rows)} cases."]
        totals += [f"Not run, for their size: {len(self.skipped)} more."] if self.skipped else []
        return "\n".join([*(row.headline for row in self.rows), *remarks, *self.notes, " ".join(totals)])


def _read_for_chips(
    operator: Operator, file: Path, defaults: dict[str, Any], chips: list[str | None]
) -> list[tuple[Case, list[str | None]]]:
    """Returns the file's cases, each with those of the chips that it is meant for."""
    if len(chips) == 1:
        return [(case, chips) for case in case_file.read_cases(operator, file, defaults, chips[0])]
    cases = case_file.read_cases(operator, file, defaults)
    meant: list[list[str | None]] = [[] for _ in cases]
    for chip in chips:
        # The first reading has named the faulty rows and those that no chip runs. Here a chip may have no row.
        with warnings.catch_warnings(), suppress(InputError):
            warnings.simplefilter("ignore")
            own = case_file.read_cases(operator, file, defaults, chip)
            for case, found in zip(cases, meant, strict=True):
                found += [chip] if case in own and chip in operator.chips_of(case) else []
    return [(case, found or chips) for case, found in zip(cases, meant, strict=True)]


@recorded(lambda reports: "" if reports.passed else repr(reports))
def check_cases(
    operator: Any,
    cases_file: workspace.PathLike,
    *,
    dtype: Any = None,
    layout: str | None = None,
    max_elements: int | None = None,
    **keywords: Any,
) -> Any:
    """Runs `check`, with the same keywords, on each row of a CSV file. One that fails does not stop the others.

    An operator that lists several chips is checked on each that a row is meant for, unless `chip` names one.
    The file is a list of shapes, or in ops-test-kit's form. Cases with a tensor of over `max_elements` are left out.
    With a `budget`, the rows are instead where a search starts.
    """
    if keywords.get("shape") is not None or keywords.get("tensors") is not None:
        raise InputError("Give a cases file alone, without a shape or a dump.")
    if gate.is_asked(operator, True, gate.Flags(**{name: keywords.get(name) for name in vars(gate.Flags())})):
        if max_elements is not None:
            raise InputError("max_elements goes with one operator, and with no baseline or SARIF log.")
        return check(operator, cases=cases_file, dtype=dtype, layout=layout, **keywords)
    operator = discovery.find(operator)
    options = {name: keywords.pop(name) for name in operator.options if name in keywords}
    file = case_file.locate(operator, cases_file)
    chips = backends.chips_for(operator, keywords.get("backend", "auto"), keywords.get("chip"))
    listed = _read_for_chips(operator, file, {"dtype": dtype, "layout": layout, **options}, chips)
    most = math.inf if max_elements is None else whole_number("max_elements", max_elements, 1)
    cases = [(case, meant) for case, meant in listed if operator.size_of(case) <= most]
    if not cases:
        raise InputError(f"The smallest case of {file} has {min(operator.size_of(c) for c, _ in listed):,} elements.")
    if keywords.get("budget") is not None:
        taken = inspect.signature(search).parameters
        if unknown := [name for name, value in keywords.items() if value is not None and name not in taken]:
            raise InputError(f"A search of {operator.name} from a list of cases takes no {unknown[0]!r}.")
        return search(operator, [case for case, _ in cases], dtype=dtype, layout=layout, **options, **keywords)

    def row_of(case: Case, chip: str | None) -> Report | NoVerdict:
        asked: dict[str, Any] = {**keywords, **case.to_dict(), "operator": operator, "progress": False}
        if len(chips) > 1:
            asked["chip"] = chip
        try:
            report: Report = outcome_of(check, **asked)
        except Bn3dlabError as error:
            return NoVerdict(case, chip, error)
        return report

    rows, notes = [], []
    for case, meant in progress_bar(cases, "case", keywords.get("progress", True)):
        own = [row_of(case, chip) for chip in meant]
        refused = [row for row in own if isinstance(row, NoVerdict) and isinstance(row.error, Infeasible)]
        if len(refused) < len(own):  # a case needs only one chip that takes it
            notes += [f"{case} is not run on {row.chip}: {row.error}" for row in refused]
            own = [row for row in own if not any(row is each for each in refused)]
        rows += own
    errors = [row.error for row in rows if isinstance(row, NoVerdict) and not isinstance(row.error, _OF_ONE_ROW)]
    if len(errors) == len(rows):  # the fault is the command's or the operator's
        raise errors[0]
    return CaseReports(str(file), rows, [case for case, _ in listed if operator.size_of(case) > most], notes)
