"""The outcome of a search, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bn3dlab.core.case import Config, config_text
from bn3dlab.core.text import counted
from bn3dlab.core.timing import NOISY
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.retimed import Retimed, beats, comparison, speedup

if TYPE_CHECKING:
    import pandas as pd

FAULTS = ("wrong", "hazard", "crash")


@dataclass(frozen=True)
class Trial:
    config: Config
    status: str  # "ok", or why not: "infeasible", "build", "wrong", "hazard", "crash", "timeout", "pruned"
    time_us: float | None = None  # that of a pruned trial is from fewer samples
    reason: str = ""
    max_units: dict[str, float] = field(default_factory=dict)  # each output's largest error, if the trial was correct
    limit_units: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sweep:
    study: str
    title: str
    case: dict[str, Any]
    identity: dict[str, Any]  # back end, compiler, machine, timer and source digests
    time_source: str
    space_size: int
    trials: list[Trial]
    best: Retimed | None  # None until a sweep has finished with a correct trial
    default: Retimed | None
    baseline: Retimed | None = None  # if the kernel names one
    baseline_label: str = ""
    notes: list[str] = field(default_factory=list)
    finalists: list[Retimed] = field(default_factory=list)  # all that were in the final rounds
    # For each command that added trials: its seed, sampler, warm start, limits, host and versions, and those trials.
    runs: list[dict[str, Any]] = field(default_factory=list)
    cache: str = "cold"  # or "warm", at the start of a timed launch

    @property
    def backend(self) -> str:
        return str(self.identity["backend"])

    @property
    def speedup(self) -> tuple[float, float, float] | None:
        """The winner against the default: median, and the ends of its 95% interval or its plausible range."""
        return speedup(self.best, self.default) if self.best and self.default and self.default.samples_us else None

    @property
    def ties(self) -> list[Retimed]:
        """The other finalists that the winner does not clearly beat."""
        best = self.best
        return [
            other
            for other in self.finalists
            if best and other.config not in (best.config, best.tried_as) and not beats(best, other)
        ]

    @property
    def outcome(self) -> str | None:
        """`faster` if the default was beaten or failed; else it stays, after a `tie` or as the fastest (`default`)."""
        if not (self.best and self.default):
            return None
        return "faster" if self.best.config != self.default.config else "tie" if self.ties else "default"

    @property
    def winning_trial(self) -> Config | None:
        return (self.best.tried_as or self.best.config) if self.best else None

    @property
    def faults(self) -> str:
        """Empty unless a trial was wrong, had a finding or crashed."""
        faulty = [trial for trial in self.trials if trial.status in FAULTS]
        first = [f"{config_text(trial.config)}: {trial.reason}" for trial in faulty[:1]]
        return f"{counted(len(faulty), 'trial')} failed; the first, {first[0]}" if faulty else ""

    @property
    def default_fault(self) -> str:
        """As `faults`, for the default configuration, which is the first trial."""
        own = (t for t in self.trials if t.status in FAULTS and t.config == (self.default or self.trials[0]).config)
        return next((f"THE DEFAULT FAILS ({t.status}), and untuned shapes run it: {t.reason}" for t in own), "")

    @property
    def noise(self) -> float:
        """The widest gap between the quartiles of the winner's or the default's samples, over their median."""
        timed = [each for each in (self.best, self.default) if each and each.samples_us]
        return max((float(np.ptp(each.spread_us or 0)) / (each.time_us or 1) for each in timed), default=0.0)

    @property
    def is_noisy(self) -> bool:
        return self.noise > NOISY

    @property
    def warnings(self) -> list[str]:
        noisy = f"NOISY: the middle half of the samples spans {self.noise:.0%} of their median. "
        noisy += "When the machine is quiet, time it again with --remeasure, or remeasure=True."
        return list(filter(None, [self.default_fault, noisy if self.is_noisy else ""]))

    @property
    def provenance(self) -> dict[str, Any]:
        """What it takes to repeat the sweep. `runs` has the rest if it was continued with other settings."""
        first = self.runs[0] if self.runs else {}
        about = {key: first.get(key) for key in ("seed", "sampler", "versions", "host")}
        return {**about, "machine": self.identity["machine"], "source_hash": digest(self.identity["sources"])}

    def frame(self) -> "pd.DataFrame":
        """One row a trial."""
        import pandas as pd

        rows = [
            {**t.config, "status": t.status, "time_us": t.time_us, "time_source": self.time_source, "reason": t.reason}
            for t in self.trials
        ]
        return pd.DataFrame(rows).astype({"time_us": float}).rename_axis("trial") if rows else pd.DataFrame()

    def importance(self) -> dict[str, float]:
        """Each knob's share in what sets the fast trials apart (Optuna's PED-ANOVA). Empty with too few trials."""
        from bn3dlab.tuning.importance import importance

        timed = [(trial.config, trial.time_us or 0) for trial in self.trials if trial.status == "ok"]
        if self.best and self.best.tried_as:  # the winner shows that the knobs between the two do nothing
            timed.append(
                (self.best.config, next((t for c, t in timed if c == self.best.tried_as), self.best.time_us or 0))
            )
        exact = self.best is not None and len(self.best.samples_us) == 1
        return importance(timed, self.baseline.config if self.baseline else None, 0 if exact else max(self.noise, 0.03))

    def to_dict(self) -> dict[str, Any]:
        ratio = self.speedup
        return {
            **self.case,
            "study": self.study,
            "backend": self.backend,
            "time_source": self.time_source,
            "best": self.best and self.best.to_dict(),
            "default": self.default and self.default.to_dict(),
            "baseline": self.baseline and {"label": self.baseline_label, **self.baseline.to_dict()},
            "speedup": ratio and ratio[0],
            "speedup_interval": ratio and list(ratio[1:]),
            "outcome": self.outcome,
            "ties": [other.config for other in self.ties],
            "finalists": [timed.to_dict() for timed in self.finalists],
            "cache": self.cache,
            "space_size": self.space_size,
            "trials": [asdict(trial) for trial in self.trials],
            "identity": self.identity,
            **self.provenance,
            "runs": self.runs,
            "notes": self.notes,
            "noise": self.noise,
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        statuses = [trial.status for trial in self.trials]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)) or "none yet"
        lines = [
            f"{self.title} on {self.backend}",
            f"Trials:   {len(self.trials)} of {self.space_size:,} configurations ({counts})",
            f"Times:    {self.time_source} on {self.identity['machine']}; {self.identity['timer']}",
        ]
        if self.faults:
            lines.append(f"Faults:   {self.faults}")
        if self.best and self.default:
            lines += [f"Winner:   {self.best}", f"Default:  {self.default}"]
            if self.baseline:
                lines.append(f"Baseline: {self.baseline}")
            if self.outcome == "faster":
                lines += comparison(self.best, self.default, "the default")
                if self.ties:
                    lines.append(f"It is in a tie with {len(self.ties)} other finalist(s).")
            elif self.outcome == "tie":
                lines.append(f"The default stays: it is in a tie with {len(self.ties)} other finalist(s).")
                for doubted in [other for other in self.ties if other.plausible_us][:1]:
                    lines += comparison(doubted, self.default, "the default", "The fastest trial")
            else:
                lines.append("The default stays: no trial was as fast.")
            if self.baseline:
                lines += comparison(self.best, self.baseline, f"the baseline, which is {self.baseline_label}")
        if self.runs:
            about = self.provenance
            seeds = ", ".join(dict.fromkeys(str(run["seed"]) for run in self.runs))
            versions = ", ".join(f"{name} {about['versions'][name]}" for name in ("bn3dlab", "optuna", "numpy"))
            lines.append(
                f"Record:   seed {seeds}, sampler {about['sampler']}, sources {about['source_hash']}, {versions}"
            )
        return "\n".join([*lines, *self._details(), *self.warnings, *self.notes])

    def _details(self) -> list[str]:
        return []
