"""`check --cases`: judges a kernel on every case of a list."""

from dataclasses import dataclass, field
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.cases import case_file
from bn3dlab.checks.one_case import check
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BuildError, DefinitionError, Infeasible, InputError, TooLarge, WorkerError, whole_number
from bn3dlab.core.journal import outcome_of, recorded
from bn3dlab.core.progress import progress_bar
from bn3dlab.precision.report import Report
from bn3dlab.tuning.cases import chip_of

_FAULTS_BEFORE_GIVING_UP = 3


@dataclass(frozen=True)
class CaseReports:
    file: str
    cases: list[tuple[Case, Report | str]]  # with the refusal, where the kernel does not take the case
    skipped: list[Case] = field(default_factory=list)  # larger than `max_elements`

    @property
    def passed(self) -> bool:
        return all(isinstance(report, Report) and report.passed for _, report in self.cases)

    def to_dict(self) -> dict[str, Any]:
        cases = [
            report.to_dict() if isinstance(report, Report) else {**case.to_dict(), "passed": False, "reason": report}
            for case, report in self.cases
        ]
        return {
            "file": self.file,
            "passed": self.passed,
            "cases": cases,
            "skipped": [case.to_dict() for case in self.skipped],
        }

    def __repr__(self) -> str:
        lines = [
            report.headline if isinstance(report, Report) else f"{case}: FAILED. {report}"
            for case, report in self.cases
        ]
        reports = [report for _, report in self.cases if isinstance(report, Report)]
        lines += dict.fromkeys(str(remark) for report in reports for remark in [*report.notes, *report.warnings])
        failed = sum(not (isinstance(report, Report) and report.passed) for _, report in self.cases)
        total = f"FAILED: {failed} of {len(self.cases)} cases." if failed else f"PASSED: all {len(self.cases)} cases."
        left = f" Not run, for their size: {len(self.skipped)} more." if self.skipped else ""
        return "\n".join([*lines, total + left])


@recorded(lambda reports: "" if reports.passed else repr(reports))
def check_cases(
    operator: Any,
    cases_file: workspace.PathLike,
    *,
    dtype: Any = None,
    layout: str | None = None,
    max_elements: int | None = None,
    **keywords: Any,
) -> CaseReports:
    """Runs `check`, with the same keywords, on each row of a CSV file. One that fails does not stop the others.

    The file is a list of shapes, or in ops-test-kit's form. Cases with a tensor of over `max_elements` are left out.
    """
    operator = operators.find(operator)
    if keywords.get("shape") is not None or keywords.get("tensors") is not None:
        raise InputError("Give a cases file alone, without a shape or a dump.")
    options = {name: keywords.pop(name) for name in operator.options if name in keywords}
    file = case_file.locate(operator, cases_file)
    cases = case_file.read_cases(
        operator, file, {"dtype": dtype, "layout": layout, **options}, chip_of(operator, keywords)
    )
    most = None if max_elements is None else whole_number("max_elements", max_elements, 1)
    skipped = [case for case in cases if most and operator.size_of(case) > most]
    if len(skipped) == len(cases):
        raise InputError(f"The smallest case of {file} has {min(map(operator.size_of, cases)):,} elements.")
    cases = [case for case in cases if not (most and operator.size_of(case) > most)]
    faults: list[Exception] = []
    reports: list[tuple[Case, Report | str]] = []
    for case in progress_bar(cases, "case", keywords.get("progress", True)):
        try:
            asked = {**keywords, **case.to_dict(), "operator": operator, "progress": False}
            reports.append((case, outcome_of(check, **asked)))
        except (Infeasible, TooLarge, WorkerError) as error:
            reports.append((case, str(error)))
        except (BuildError, DefinitionError) as error:
            # One dtype may not build, or one row not suit the golden. If no case runs, the fault is the operator's.
            faults.append(error)
            if len(faults) == len(reports) + 1 == min(len(cases), _FAULTS_BEFORE_GIVING_UP):
                raise faults[0] from None
            reports.append((case, str(error)))
    return CaseReports(str(file), reports, skipped)
