"""The outcome of a search for one configuration over a list of cases."""

from dataclasses import dataclass, field
from typing import Any

from bn3dlab.core.case import shape_text
from bn3dlab.core.text import number, table
from bn3dlab.tuning.retimed import Retimed, speedup
from bn3dlab.tuning.sweep import Sweep, Trial


@dataclass(frozen=True)
class JointTrial(Trial):
    case_us: list[float] = field(default_factory=list)  # each case's time, if all were correct


@dataclass(frozen=True)
class CaseResult:
    case: dict[str, Any]
    weight: float
    label: str
    best: Retimed | None  # the joint winner on this case, with every knob filled in
    default: Retimed | None

    @property
    def speedup(self) -> tuple[float, float, float] | None:
        return speedup(self.best, self.default) if self.best and self.default else None

    @property
    def loss(self) -> float:
        """The share by which it takes longer than with the default; negative for a gain."""
        return 1 / self.speedup[0] - 1 if self.speedup else 0.0

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.case,
            "weight": self.weight,
            "passed": self.best is not None,
            "best": self.best and self.best.to_dict(),
            "default": self.default and self.default.to_dict(),
            "speedup": self.speedup and self.speedup[0],
            "speedup_interval": self.speedup and list(self.speedup[1:]),
        }


@dataclass(frozen=True, repr=False)
class JointSweep(Sweep):
    """Each of its times is the weighted geometric mean over the cases, so `speedup` is that of their speedups."""

    @property
    def passed(self) -> bool:
        return self.best is not None and not self.default_fault

    @property
    def cases(self) -> list[CaseResult]:
        listed, results = self.case["cases"], []
        apart = [name for name, value in listed[0].items() if any(each[name] != value for each in listed)]
        options = [name for name in apart if name not in ("shape", "dtype", "layout")]
        for n, (case, weight) in enumerate(zip(listed, self.case["weights"], strict=True)):
            words = [shape_text(case["shape"]), case["dtype"], case["layout"], *(f"{o}={case[o]}" for o in options)]
            best, default = (timed.parts[n] if timed and timed.parts else None for timed in (self.best, self.default))
            results.append(CaseResult(case, weight, " ".join(words), best, default))
        return results

    @property
    def worst_case(self) -> CaseResult | None:
        """None if there is no winner, or no default to set it against."""
        return max(self.cases, key=lambda case: case.loss) if self.speedup else None

    @property
    def worst_loss(self) -> float | None:
        """0 if no case is slower than with the default."""
        return None if (worst := self.worst_case) is None else max(worst.loss, 0.0)

    def to_dict(self) -> dict[str, Any]:
        return {
            **super().to_dict(),
            "passed": self.passed,
            "cases": [{**case.to_dict(), "time_source": self.time_source} for case in self.cases],
            "worst_loss": self.worst_loss,
            "worst_case": self.worst_case and self.worst_case.case,
        }

    def _details(self) -> list[str]:
        if not self.best:
            return []
        rows = [["case", "weight", "default µs", "winner µs", "speedup", "range"]]
        for case in self.cases:
            times = [number(timed.time_us if timed else None) for timed in (case.default, case.best)]
            ratio, *ends = (number(each, 3) for each in case.speedup or [None] * 3)
            rows.append([case.label, f"{case.weight:g}", *times, ratio, " to ".join(ends) if case.speedup else "-"])
        lines = ["The times above are weighted geometric means of these:", *table(rows, numeric=range(1, 5))]
        if worst := self.worst_case:
            slower = f"{worst.loss:.1%}, on {worst.label}." if worst.loss > 0 else "none; no case is slower."
            lines.append(f"Worst loss against the default: {slower}")
        return lines
