"""Tunes a list of cases: each on its own, with one table at the end, or all jointly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bn3dlab import backends, operators, workspace
from bn3dlab.cases.case_file import locate, read_cases, read_rows
from bn3dlab.core.case import Case
from bn3dlab.core.errors import Bn3dlabError, Infeasible, InputError, NotJudged, NoWinner, TooLarge, ToolchainError
from bn3dlab.core.journal import recorded
from bn3dlab.core.progress import progress_bar
from bn3dlab.core.text import number, table
from bn3dlab.tuning.goal import Goal, on_one_backend
from bn3dlab.tuning.search import tune
from bn3dlab.tuning.sweep import Sweep
from bn3dlab.worker.limits import memory_bytes, require_fit

MAX_JOINT_CASES = 500
_WEIGHTS = (1e-12, 1e12)


@dataclass(frozen=True)
class Outcome:
    case: Case
    sweep: Sweep | None  # None if the search could not run
    error: str = ""
    is_judged: bool = True  # false if nothing shows whether its values are right

    @property
    def passed(self) -> bool:
        return bool(self.sweep and self.sweep.passed)

    @property
    def failed(self) -> bool:
        return bool(self.sweep.default_fault or not self.sweep.best) if self.sweep else self.is_judged

    @property
    def word(self) -> str:
        return "FAILED" if self.failed else "" if self.passed else "NOT JUDGED"

    def to_dict(self) -> dict[str, Any]:
        fields = self.sweep.to_dict() if self.sweep else {**self.case.to_dict(), "best": None, "trials": []}
        return {**fields, "passed": self.passed, "error": self.error or None}

    def row(self) -> list[str]:
        name = str(self.case).removeprefix(f"{self.case.operator} ")
        sweep = self.sweep
        if sweep is None:
            return [name, *["-"] * 5, self.word]
        cells = [name, f"{sweep.where}, {sweep.time_source}"]
        cells.append(f"{sum(trial.status in ('ok', 'pruned') for trial in sweep.trials)}/{len(sweep.trials)}")
        if not (sweep.best and sweep.default):
            return [*cells, *["-"] * 3, "FAILED"]
        changed = [f"{k}={value}" for k, value in sweep.best.config.items() if sweep.default.config[k] != value]
        cells += [number(sweep.default.time_us), number(sweep.best.time_us)]
        winner = (" ".join(changed) or "the default") + (f"; {self.word}" if self.word else "")
        return [*cells, number(sweep.speedup and sweep.speedup[0], 2), winner]


@dataclass(frozen=True)
class Summary:
    file: str
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        """Whether every case has a winner that is known to be right, and a default that does not fail."""
        return all(outcome.passed for outcome in self.outcomes)

    @property
    def faults(self) -> str:
        faults = (
            (each.case, each.error or (each.sweep and (each.sweep.faults or each.sweep.not_judged)))
            for each in self.outcomes
        )
        return "\n".join(f"{case}: {fault}" for case, fault in faults if fault)

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file, "passed": self.passed, "cases": [outcome.to_dict() for outcome in self.outcomes]}

    def __repr__(self) -> str:
        sweeps = [outcome.sweep for outcome in self.outcomes if outcome.sweep]
        good = "timed" if any(sweep.unproven for sweep in sweeps) else "correct"
        header = ["case", "times", good, "default µs", "winner µs", "speedup", "winner, against the default"]
        lines = table([header, *(outcome.row() for outcome in self.outcomes)], numeric=range(2, 6))
        failed = [f"{outcome.word} {outcome.case}: {outcome.error}" for outcome in self.outcomes if outcome.error]
        total = f"{len(self.outcomes) - len(failed)} of {len(self.outcomes)} cases have a winner."
        if ratios := [sweep.speedup[0] for sweep in sweeps if sweep.speedup]:
            total += f" The geometric mean of the speedups is {geometric_mean(ratios):.2f}."
        notes = dict.fromkeys(note for sweep in sweeps for note in sweep.notes)
        noisy = [f"{s.title}: {warning}" for s in sweeps if s.best for warning in s.warnings]
        return "\n".join([f"{self.outcomes[0].case.operator}: {self.file}", *lines, total, *failed, *noisy, *notes])


@recorded(lambda summary: summary.faults)
def tune_cases(
    operator: Any,
    cases_file: workspace.PathLike,
    *,
    dtype: Any = None,
    layout: str | None = None,
    joint: bool = False,
    **keywords: Any,
) -> Summary | Sweep:
    """Run `tune`, with the same keywords, on each row of a CSV file, or of a shipped list such as "networks".

    `dtype`, `layout` and the operator's options fill in what a row leaves out. The whole file is checked first.
    A case that fails is reported in the summary, whose `passed` is then false, and the others go on.

    With `joint`, one configuration is searched for all the cases, by the geometric mean of their speedups, which a
    column `weight` may weight.
    """
    operator = operators.find(operator)
    if keywords.pop("shape", None) is not None:
        raise InputError("Give either a shape or a cases file, not both.")
    defaults = {"dtype": dtype, "layout": layout, **{n: keywords.pop(n) for n in operator.options if n in keywords}}
    file = locate(operator, cases_file)
    chip = backends.chips_for(operator, keywords.get("backend", "auto"), keywords.get("chip"))[0]
    if joint:
        return _tune_jointly(operator, file, read_rows(operator, file, defaults, chip), **keywords)
    outcomes: list[Outcome] = []
    mistakes: list[Exception] = []
    for case in progress_bar(read_cases(operator, file, defaults, chip), "case", keywords.get("progress", True)):
        try:
            outcomes.append(Outcome(case, tune(**{**case.to_dict(), "operator": operator}, **keywords)))
        except NoWinner as error:
            outcomes.append(Outcome(case, error.sweep, str(error)))
        except (Infeasible, TooLarge, NotJudged, MemoryError) as error:
            outcomes.append(Outcome(case, None, str(error) or "Not enough memory.", not isinstance(error, NotJudged)))
        except (Bn3dlabError, OSError) as error:
            if isinstance(error, ToolchainError) and not any(outcome.sweep for outcome in outcomes):
                raise
            outcomes.append(Outcome(case, None, str(error)))
            mistakes.append(error)
    # One that every row has is about the command: a keyword, the back end or the store.
    if len(mistakes) == len(outcomes) and len({str(error) for error in mistakes}) == 1:
        raise mistakes[0]
    return Summary(str(file), outcomes)


def _weight(file: Path, case: Case, cells: Sequence[str]) -> float:
    """Returns the sum of a case's rows' weights, or 1 without such a column."""
    total = 0.0
    for cell in cells or ["1"]:
        try:
            weight = float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
        except ValueError:
            weight = math.nan
        if not _WEIGHTS[0] <= weight <= _WEIGHTS[1]:
            raise InputError(f"{file}: The weight of {case} must be a number above 0, up to 1e12, not {cell!r}.")
        whole, comma, decimals = cell.partition(",")
        if comma and len(decimals) == 3 and decimals.isdigit() and whole != "0":
            readings = f"{whole}{decimals} or {whole}.{decimals}"
            raise InputError(f"{file}: The weight {cell!r} of {case} may be {readings}. Write one of these.")
        total += weight
    return total


def _tune_jointly(
    operator: operators.Operator, file: Path, rows: Sequence[tuple[Case, Sequence[str]]], **keywords: Any
) -> Sweep:
    if len(rows) > MAX_JOINT_CASES:
        raise InputError(f"{file} has {len(rows):,} cases, and the limit for a joint search is {MAX_JOINT_CASES}.")
    weights = [_weight(file, case, cells) for case, cells in rows]
    for case, _ in rows:
        require_fit(operator, case, memory_bytes(keywords.get("memory_limit")))
    backend, chip = keywords.get("backend", "auto"), keywords.get("chip")
    kernels = on_one_backend(operator, [case for case, _ in rows], backend, chip)
    return tune(Goal(kernels, weights, keywords.get("knobs"), keywords.get("baseline")), **keywords)
