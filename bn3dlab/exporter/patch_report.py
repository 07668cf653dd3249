"""What the export of a patch returns, and its report for a pull request."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bn3dlab.core import VERSION
from bn3dlab.core.case import Case, shape_text
from bn3dlab.core.text import counted, table
from bn3dlab.exporter.regressions import MOST_LOSS, Comparison
from bn3dlab.toolchain.templates import render
from bn3dlab.tuning.sweep import weak_check

_TOLD = re.compile(r"The search|Large|Not? (searched|time)|WARNING|.* could not be searched")  # the report has all
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is none
_AGAIN = "To see it again: "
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


def _table(rows: Sequence[Comparison], operator: str) -> list[list[str]]:
    """Returns a line for each case. Those of one shape and the same times share a line."""
    alike: dict[tuple[str, ...], list[Case]] = {}
    for row in rows:
        case, sides = row.planned.case, (row.before, row.after)
        times = ["{:.2f} ({:.2f} to {:.2f})".format(each.time_us or 0, *each.interval_us or ()) for each in sides]
        ratio, low, high = row.speedup
        gain = f"{ratio:.3f}" + f" ({low:.3f} to {high:.3f})" * (low < high)
        role = [row.planned.role, *["no values"] * (not row.planned.has_values), *["zeros"] * bool(row.zeros)]
        largest = f" (largest input {shape_text(row.largest_input)})" if row.largest_input else ""
        shape = f"{case.operator} {case.shape} {case.dtype}"
        alike.setdefault((shape, largest, row.chip, ", ".join(role), *times, gain, row.time_source), []).append(case)
    cells = [["case", "chip", "role", "before, µs", "after, µs", "speedup", "times"]]
    for (_, largest, *rest), (first, *others) in alike.items():
        more = f" and {len(others)} more" if others else ""
        cells.append([str(first).removeprefix(f"{operator} ") + largest + more, *rest])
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

    @property
    def warning(self) -> str:
        weak = [row for row in self.cases if row.zeros]
        tuned = ", among them a tuned one" * any(row.planned.role == "tuned" for row in weak)
        where = f"in {len(weak)} of the {counted(len(self.cases), 'timed case')}{tuned}"
        return weak_check((name for row in weak for name in row.zeros), where)

    @property
    def _main_cases(self) -> list[Comparison]:
        """The tuned cases and the one that gains least."""
        worst = min(self.cases, key=lambda row: row.ratio, default=None)
        return [row for row in self.cases if row.planned.role == "tuned" or row is worst]

    def to_dict(self) -> dict[str, Any]:
        paths = {name: value and str(value) for name in ("file", "report", "root") for value in [getattr(self, name)]}
        cases = [row.to_dict() for row in self.cases]
        return {
            **vars(self),
            **paths,
            "format": "patch",
            "passed": self.passed,
            "warning": self.warning,
            "cases": cases,
        }

    def markdown(self) -> str:
        def local(text: object) -> str:
            """Keeps this machine's folders out of the text, and the operator's name out of each case."""
            text = " ".join(str(text).replace(f"{self.root}/", "").split())
            return re.sub(rf"\b{re.escape(self.operator)} (?=\d)", "", text)

        def code(text: object) -> str:
            return "`" + re.sub(r"[`|]+", " ", local(text)).strip() + "`"

        def prose(text: object) -> str:
            """Keeps a user's text from being read as Markdown. A command at its end becomes code."""
            said, again, command = local(text).partition(_AGAIN)
            return _MARKUP.sub(r"\\\g<0>", said) + (again and again + code(command))

        tables = {"main": _table(self._main_cases, self.operator), "every": _table(self.cases, self.operator)}
        return render("export/patch.md", patch=self, **tables, code=code, prose=prose, version=VERSION)

    def __repr__(self) -> str:
        lines = ["{file}:{line}: {name} from {before} to {after}".format(**each) for each in self.changes]
        if self.file:
            lines += table(_table(self._main_cases, self.operator))
            lines.append(f"Of {counted(len(self.cases), 'case')} timed, these are the tuned ones and the worst.")
        lines += [f"{name}: {line}" for name, said in self.searched.items() for line in said if _TOLD.match(line)]
        lines += [f"Dropped {name}: {reason}" for name, reason in list(self.dropped.items())[:_SHOWN]]
        for name, cases in self.wishes.items():
            lines += [f"These want {name}:", *(f"  {case}" for case in cases[:_SHOWN])]
            lines += [f"  and {len(cases) - _SHOWN} more, in the report"] * (len(cases) > _SHOWN)
        lines += [*self.notes, *filter(None, [self.warning, self.problem]), f"Report: {self.report}"]
        apply = [f"Apply:  {shlex.join(['git', '-C', str(self.root), 'apply', str(self.file)])}"] if self.file else []
        return "\n".join([*lines, *apply])
