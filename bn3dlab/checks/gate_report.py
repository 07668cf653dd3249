"""What a check of several operators returns: a row for each, and one table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from bn3dlab.checks.baseline import NOT_JUDGED, NOT_SUPPORTED, Entry, Record
from bn3dlab.checks.known import Run, Sighting
from bn3dlab.checks.marks import Mark
from bn3dlab.core.errors import HazardError, NotJudged
from bn3dlab.core.text import counted, table
from bn3dlab.emulator import Finding
from bn3dlab.toolchain.source_lines import Place

RIGHT, FAULTY = "right", "faulty"
STATES = RIGHT, FAULTY, NOT_JUDGED, NOT_SUPPORTED
_SHOWN_CHARACTERS = 110
_GIVE_NO_VALUES = ("tiling", "crash", "timeout", "memory")


@dataclass
class Row:
    """One operator's result, as plain data, since it comes from another process."""

    name: str
    faults: list[dict[str, Any]] = field(default_factory=list)  # those that no baseline accepts, as in --json
    hazards: list[Finding] = field(default_factory=list)  # if the first fault is a finding of the emulator
    causes: dict[Mark, str] = field(default_factory=dict)  # why it is not judged, or not supported
    sightings: Mapping[Mark, Sighting] = field(default_factory=dict)
    runs: Sequence[Run] = ()
    entry: Place = ("", 0)  # of its kernel
    search: dict[str, Any] = field(default_factory=dict)  # the search's --json, if it came to an end
    text: str = ""  # its report
    seconds: float = 0.0
    record: Record = field(default_factory=Record)  # the baseline's
    is_whole: bool = True  # no case, dtype or the like was fixed

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.record.accepted if entry.marks & self.sightings.keys()]

    @property
    def unlisted(self) -> list[str]:
        return [text for mark, text in self.causes.items() if mark not in self.record.marks]

    @property
    def stale(self) -> list[Entry]:
        """The baseline's entries that no longer occur. That is unknown of a fault where something new may hide it."""
        seen = {*self.sightings, *self.causes}
        is_cut_short = any(mark.kind in _GIVE_NO_VALUES for mark in self.sightings.keys() - self.record.marks)
        shows_faults = self.search and self.passed and not is_cut_short
        stale = [entry for entry in self.record.accepted if not entry.marks & seen]
        return [entry for entry in stale if self.is_whole and (shows_faults or entry.kind in STATES)]

    @property
    def state(self) -> str:
        return FAULTY if self.faults or self.accepted else next((mark.kind for mark in self.causes), RIGHT)

    @property
    def passed(self) -> bool:
        return not (self.faults or self.unlisted)

    def cells(self, root: str) -> list[str]:
        said = [f"{fault['kind']} at {fault['file'].rpartition('/')[2]}:{fault['line']}" for fault in self.faults]
        said = said or self.unlisted or [*map(str, self.accepted), *self.causes.values()]
        first = " ".join("".join(said[:1]).replace(f"{root}/", "").split())
        first = first if len(first) <= _SHOWN_CHARACTERS else f"{first[: _SHOWN_CHARACTERS - 1]}…"
        state = f"{self.state}, accepted" if self.passed and self.state != RIGHT else self.state
        counts = self.search.get("cases_run", 0), len(self.faults), len(self.accepted), round(self.seconds)
        return [self.name, state, *map(str, counts), first]

    def to_dict(self) -> dict[str, Any]:
        entries = {"accepted": msgspec.to_builtins(self.accepted), "stale": msgspec.to_builtins(self.stale)}
        reasons = [*(fault["reason"] for fault in self.faults), *self.causes.values(), ""]
        verdict = {"operator": self.name, "status": self.state, "passed": self.passed, "reason": reasons[0]}
        counts = {"cases_run": self.search.get("cases_run", 0), "seconds": round(self.seconds, 1)}
        return self.search | verdict | counts | entries | {"faults": self.faults, "not_judged": [*self.causes.values()]}


@dataclass(frozen=True, repr=False)
class GateReport:
    root: str  # of the repository
    operators: Sequence[Row]
    unchanged: int = 0  # operators that --changed-since left out
    gone: Sequence[str] = ()  # operators of the baseline that are no longer there
    notes: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.operators)

    @property
    def faults(self) -> list[dict[str, Any]]:
        return [{"operator": row.name, **fault} for row in self.operators for fault in row.faults]

    @property
    def failures(self) -> int:
        return sum(bool(row.faults) for row in self.operators)

    @property
    def reason(self) -> str:
        return "" if self.passed else repr(self)

    def require_no_hazard(self) -> None:
        """Raises as the check of one operator does: for a finding, or where no fault is known and it is no pass."""
        error: HazardError | NotJudged
        if hazards := [finding for row in self.operators for finding in row.hazards]:
            error = HazardError(self.details())
            error.findings = hazards
        elif self.passed or self.failures:
            return
        else:
            error = NotJudged(self.details())
        error.report = self
        raise error

    def to_dict(self) -> dict[str, Any]:
        only = self.operators[0].to_dict() if len(self.operators) == 1 else {}
        rows = [row.to_dict() for row in self.operators]
        others = {"unchanged": self.unchanged, "gone": self.gone}
        return only | {"passed": self.passed, "operators": rows, "faults": self.faults} | others

    def _summary(self) -> Iterator[str]:
        for row in self.operators:
            yield from (f"In the baseline, but no longer occurs: {row.name}: {entry}" for entry in row.stale)
        yield from (f"In the baseline, but no longer there: {name}" for name in self.gone)
        yield from self.notes
        if self.operators:
            header = ["operator", "result", "cases", "new faults", "accepted", "seconds", ""]
            yield from table([header, *(row.cells(self.root) for row in self.operators)], numeric=range(2, 6))
        counts = Counter(row.state for row in self.operators)
        word = "PASSED" if self.passed else "FAILED" if self.failures else "NOT JUDGED"
        totals = ", ".join(f"{counts[state]:,} {state}" for state in STATES)
        unchanged = f" Unchanged, and so not checked: {self.unchanged:,}." if self.unchanged else ""
        yield f"{word}. {counted(len(self.operators), 'operator')}: {totals}.{unchanged}"

    def __repr__(self) -> str:
        return "\n".join(self._summary()) if self.passed else self.details()

    def details(self) -> str:
        shown = [row for row in self.operators if not row.passed or (len(self.operators) == 1 and row.state == RIGHT)]
        return "\n".join([*(f"== {row.name}\n{row.text}\n" for row in shown), *self._summary()])
