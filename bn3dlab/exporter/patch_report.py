"""What the export of a patch returns, and its report for a pull request."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bn3dlab.core import VERSION
from bn3dlab.core.text import counted, table
from bn3dlab.exporter.regressions import MOST_LOSS, Comparison
from bn3dlab.toolchain.templates import render

_TOLD = re.compile(r"The search|Large|Not? (searched|time)|WARNING|.* could not be searched")  # the report has all
_SHOWN = 5  # of the dropped candidates, and of the cases that want one value


def wishes(timed: Mapping[str, Sequence[Comparison | None]]) -> dict[str, list[str]]:
    """Sorts the cases by the candidate that is fastest on each. Those on which all are about as fast are left out."""
    by_case: dict[tuple[str, int, str], dict[str, float]] = {}
    for name, rows in timed.items():
        for row in filter(None, rows):
            by_case.setdefault((row.chip, row.planned.case.elements, str(row.planned.case)), {})[name] = row.ratio
    wanted: dict[str, list[str]] = {}
    for (chip, _, case), ratios in sorted(by_case.items()):
        best, worst = (end(ratios, key=ratios.__getitem__) for end in (max, min))
        if ratios[best] > 1 + MOST_LOSS:
            wanted.setdefault(best, []).append(f"{case} on {chip}: {ratios[best]:.2f}× as fast")
        elif ratios[worst] < 1 / (1 + MOST_LOSS):
            harm = f"is {1 / ratios[worst] - 1:.1%} slower" if ratios[worst] else "fails"
            wanted.setdefault("the source as it is", []).append(f"{case} on {chip}: {worst} {harm}")
    return wanted


def _table(rows: Sequence[Comparison]) -> list[list[str]]:
    cells = [["case", "chip", "role", "before, µs", "after, µs", "speedup", "times"]]
    for row in rows:
        sides = row.before, row.after
        times = ["{:.2f} ({:.2f} to {:.2f})".format(each.time_us or 0, *each.interval_us or ()) for each in sides]
        ratio, low, high = row.speedup
        gain = f"{ratio:.3f}" + f" ({low:.3f} to {high:.3f})" * (low < high)
        role = row.planned.role if row.planned.has_values else f"{row.planned.role}, no values"
        cells.append([str(row.planned.case), row.chip, role, *times, gain, row.time_source])
    return cells


@dataclass(frozen=True)
class Patch:
    operator: str
    report: Path
    root: Path  # from which the patch names its files
    dropped: dict[str, str]  # why, by each candidate's values
    notes: list[str]
    unchecked: list[str]
    file: Path | None = None  # None if every candidate was dropped
    changes: list[dict[str, Any]] = field(default_factory=list)  # each a name, file, line, before and after
    cases: list[Comparison] = field(default_factory=list)
    searched: dict[str, list[str]] = field(default_factory=dict)  # by operator and chip
    wishes: dict[str, list[str]] = field(default_factory=dict)  # the cases that want each candidate, if none remains

    @property
    def problem(self) -> str:
        if not self.file:
            return f"No patch for {self.operator}: every candidate was dropped."
        return f"NOT JUDGED: {' '.join(self.unchecked)}" if self.unchecked else ""

    @property
    def passed(self) -> bool:
        return not self.problem

    def to_dict(self) -> dict[str, Any]:
        paths = {name: value and str(value) for name in ("file", "report", "root") for value in [getattr(self, name)]}
        cases = [row.to_dict() for row in self.cases]
        return {**vars(self), **paths, "format": "patch", "passed": self.passed, "cases": cases}

    def markdown(self) -> str:
        def code(text: object) -> str:
            """Keeps a user's text from being read as Markdown, and this machine's folders out of it."""
            return "`" + re.sub(r"[`|\s]+", " ", str(text).replace(f"{self.root}/", "")).strip() + "`"

        return render("export/patch.md", patch=self, rows=_table(self.cases), code=code, version=VERSION)

    def __repr__(self) -> str:
        lines = ["{file}:{line}: {name} from {before} to {after}".format(**each) for each in self.changes]
        if self.file:
            worst = min(self.cases, key=lambda row: row.ratio)
            lines += table(_table([row for row in self.cases if row.planned.role == "tuned" or row is worst]))
            lines.append(f"Of {counted(len(self.cases), 'case')} timed, these are the tuned ones and the worst.")
        lines += [f"{name}: {line}" for name, said in self.searched.items() for line in said if _TOLD.match(line)]
        lines += [f"Dropped {name}: {reason}" for name, reason in list(self.dropped.items())[:_SHOWN]]
        for name, cases in self.wishes.items():
            lines += [f"These want {name}:", *(f"  {case}" for case in cases[:_SHOWN])]
            lines += [f"  and {len(cases) - _SHOWN} more, in the report"] * (len(cases) > _SHOWN)
        lines += [*self.notes, *filter(None, [self.problem]), f"Report: {self.report}"]
        apply = [f"Apply:  {shlex.join(['git', '-C', str(self.root), 'apply', str(self.file)])}"] if self.file else []
        return "\n".join([*lines, *apply])
