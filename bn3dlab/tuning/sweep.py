"""The outcome of a search, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bn3dlab.core.case import Case, Config, config_text, shape_text
from bn3dlab.core.text import counted, number, table
from bn3dlab.core.timing import NOISY, median_interval
from bn3dlab.operators import Operator
from bn3dlab.toolchain.build import digest

if TYPE_CHECKING:
    import pandas as pd

# A trial's statuses, with their words in the T4 format. It has none for a race, whose results cannot be trusted.
T4_WORDS = {
    "ok": "correct",
    "pruned": "correct",
    "infeasible": "constraints",
    "build": "compile",
    "wrong": "correctness",
    "hazard": "correctness",
    "crash": "runtime",
    "timeout": "timeout",
}
FAULTS = ("wrong", "hazard", "crash")
# Another point may be past what the compiler or the time limit allows. The default must not be.
FAILURES = (*FAULTS, "build", "timeout")
# A gain below this is within what code placement and page colouring do from one process to the next.
_LEAST_GAIN = 1.01


def weak_check(zeros: Iterable[str], where: str) -> str:
    """Warns of outputs that were judged against zeros, if there are any."""
    if not (names := " or ".join(dict.fromkeys(zeros))):
        return ""
    return (
        f"WEAK CHECK: {names} is all zeros {where}. A wrong kernel can give that too. "
        "For other values, give op.py another inputs function, or for a project tune another row with --testcase."
    )


@dataclass(frozen=True)
class Trial:
    """The verdict and the time of one configuration."""

    config: Config
    status: str  # a key of T4_WORDS
    time_us: float | None = None  # that of a pruned trial is from fewer samples
    reason: str = ""
    max_units: dict[str, float] = field(default_factory=dict)  # each output's largest error, if the trial was correct
    limit_units: dict[str, float] = field(default_factory=dict)
    case_us: list[float] | None = None  # in a joint sweep: each case's time, if all were correct
    zeros: list[str] | None = None  # the outputs that were right by being all zeros, if any

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None or key == "time_us"}


@dataclass(frozen=True)
class Retimed:
    """A configuration's time from the final, interleaved rounds. It has none if it failed its trial."""

    config: Config
    samples_us: list[float]
    tried_as: Config | None = None  # the trial, where knobs that had no effect were then set back to their defaults
    likely_us: list[float] = field(default_factory=list)  # around a modelled time, by the model's known error
    plausible_us: list[float] = field(default_factory=list)  # under each plausible set of the model's constants
    # Quoted whole, since Python 3.10 does not resolve a quoted name inside list[...] when a study is read.
    parts: "list[Retimed]" = field(default_factory=list)  # each case's own, in a joint sweep

    @property
    def time_us(self) -> float | None:
        return float(np.median(self.samples_us)) if self.samples_us else None

    @property
    def spread_us(self) -> list[float] | None:
        """The first and third quartiles."""
        return [float(q) for q in np.percentile(self.samples_us, [25, 75])] if self.samples_us else None

    @property
    def interval_us(self) -> list[float] | None:
        """The median's 95% interval, or where a card's time is likely to lie for a modelled one."""
        return self.likely_us or (list(median_interval(self.samples_us)) if self.samples_us else None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "time_us": self.time_us,
            "interval_us": self.interval_us,
            "spread_us": self.spread_us,
            "config": self.config,
            "samples_us": self.samples_us,
            **({"plausible_us": self.plausible_us} if self.plausible_us else {}),
        }

    def __str__(self) -> str:
        if self.interval_us is None:
            return f"failed its trial  {self.config}"
        kind = "likely" if self.likely_us else "95% interval" if len(self.samples_us) > 1 else ""
        spread = " ({} {:.1f} to {:.1f})".format(kind, *self.interval_us) if kind else ""
        return f"{self.time_us:.1f} µs{spread}  {config_text(self.config)}".rstrip()


def speedup(challenger: Retimed, default: Retimed) -> tuple[float, float, float]:
    """Returns the median ratio of the rounds, and its 95% interval or its range over the plausible constants."""
    ratios = [slow / fast for slow, fast in zip(default.samples_us, challenger.samples_us, strict=True)]
    ends = [*median_interval(ratios)]
    ends += [slow / fast for slow, fast in zip(default.plausible_us, challenger.plausible_us, strict=False)]
    return float(np.median(ratios)), min(ends), max(ends)


def beats(challenger: Retimed, other: Retimed) -> bool:
    """Tells whether the challenger is clearly the faster."""
    # Releases whose modelled times had no interval counted any gain, and their studies are read as they were.
    is_bare = len(other.samples_us) == 1 and not other.likely_us
    return speedup(challenger, other)[1] > (1 + 1e-9 if is_bare else _LEAST_GAIN)


def _comparison(best: Retimed, other: Retimed, name: str, subject: str = "The winner") -> list[str]:
    if not other.samples_us:
        return []
    ratio, low, high = speedup(best, other)
    interval = f" (95% interval {low:.2f} to {high:.2f})" if len(best.samples_us) > 1 else ""
    if best.plausible_us and other.plausible_us:
        interval = f" ({low:.3f} to {high:.3f} over the model's plausible constants)"
    return [f"{subject} is {ratio:.2f}×{interval} as fast as {name}."]


@dataclass(frozen=True)
class CaseResult:
    """One case's part in a sweep."""

    case: dict[str, Any]
    weight: float
    label: str
    best: Retimed | None  # the winner on this case, with every knob filled in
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


@dataclass(frozen=True)
class Sweep:
    """A study's trials and its winner. In a joint sweep, each time is the weighted geometric mean over the cases."""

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
    chip: str | None = None  # None on cpu, and in the studies of earlier releases
    unproven: str = ""  # why a trial that is ok is still not known to be right, if it is not

    @property
    def backend(self) -> str:
        return str(self.identity["backend"])

    @property
    def where(self) -> str:
        """The back end, with its chip."""
        return f"{self.backend} ({self.chip})" if self.chip else self.backend

    @property
    def is_joint(self) -> bool:
        return "shape" not in self.case

    @property
    def passed(self) -> bool:
        return self.best is not None and not self.default_fault and not self.unproven

    @property
    def speedup(self) -> tuple[float, float, float] | None:
        """The winner against the default: median, and the ends of its 95% interval or its plausible range."""
        return speedup(self.best, self.default) if self.best and self.default and self.default.samples_us else None

    @property
    def cases(self) -> list[CaseResult]:
        listed, weights = (self.case["cases"], self.case["weights"]) if self.is_joint else ([self.case], [1.0])
        apart = [name for name, value in listed[0].items() if any(each[name] != value for each in listed)]
        options = [name for name in apart if name not in ("shape", "dtype", "layout")]
        results = []
        for n, (case, weight) in enumerate(zip(listed, weights, strict=True)):
            words = [shape_text(case["shape"]), case["dtype"], case["layout"], *(f"{o}={case[o]}" for o in options)]
            timed = [each if each and each.samples_us else None for each in (self.best, self.default)]
            best, default = (each.parts[n] if each and each.parts else each for each in timed)
            results.append(CaseResult(case, weight, " ".join(words), best, default))
        return results

    def cases_of(self, operator: Operator) -> list[Case]:
        """Returns its cases. Raises InputError or TypeError if the operator no longer takes one."""
        fields = ({k: v for k, v in each.case.items() if k not in ("operator", "knobs")} for each in self.cases)
        return [operator.case(**each) for each in fields]

    @property
    def worst_case(self) -> CaseResult | None:
        """The case that gains least, or None without a winner and a default to compare."""
        return max(self.cases, key=lambda case: case.loss) if self.speedup else None

    @property
    def worst_loss(self) -> float | None:
        """The worst case's loss, or 0 if no case is slower than with the default."""
        return None if (worst := self.worst_case) is None else max(worst.loss, 0.0)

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
        """The verdict: `faster` if the default was beaten or failed, else `tie`, or `default` if that is fastest."""
        if not (self.best and self.default):
            return None
        return "faster" if self.best.config != self.default.config else "tie" if self.ties else "default"

    @property
    def winning_trial(self) -> Config | None:
        return (self.best.tried_as or self.best.config) if self.best else None

    @property
    def _faulty_trials(self) -> str:
        faulty = [trial for trial in self.trials if trial.status in FAULTS]
        if not faulty:
            return ""
        return f"{counted(len(faulty), 'trial')} failed; the first, {config_text(faulty[0].config)}: {faulty[0].reason}"

    @property
    def faults(self) -> str:
        """A sentence on a default that fails, or else on the trials that were wrong, had a finding or crashed."""
        return self.default_fault or self._faulty_trials

    @property
    def failed_default(self) -> Trial | None:
        """The trial of the default configuration, which is the first, if it failed."""
        own = (trial for trial in self.trials if trial.config == (self.default or self.trials[0]).config)
        return next((trial for trial in own if trial.status in FAILURES), None)

    @property
    def default_fault(self) -> str:
        trial = self.failed_default
        return f"THE DEFAULT FAILS ({trial.status}), and untuned shapes run it: {trial.reason}" if trial else ""

    @property
    def not_judged(self) -> str:
        return "NOT JUDGED: with no golden, no trial's values are known to be right." if self.unproven else ""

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
        zeros = (name for trial in self.trials for name in trial.zeros or ())
        weak = weak_check(zeros, "in one or more of the cases" if self.is_joint else "on these inputs")
        return list(filter(None, [self.default_fault, self.not_judged, weak, noisy if self.is_noisy else ""]))

    @property
    def provenance(self) -> dict[str, Any]:
        """What it takes to repeat the sweep. `runs` has the rest if it was continued with other settings."""
        first = self.runs[0] if self.runs else {}
        about = {key: first.get(key) for key in ("seed", "sampler", "versions", "host")}
        return {**about, "machine": self.identity["machine"], "source_hash": digest(self.identity["sources"])}

    def frame(self) -> "pd.DataFrame":
        """Returns a table with one row for each trial."""
        import pandas as pd

        rows = [
            {**t.config, "status": t.status, "time_us": t.time_us, "time_source": self.time_source, "reason": t.reason}
            for t in self.trials
        ]
        return pd.DataFrame(rows).astype({"time_us": float}).rename_axis("trial") if rows else pd.DataFrame()

    def importance(self) -> dict[str, float]:
        """Returns each knob's share in what sets the fast trials apart (PED-ANOVA), given four timed trials."""
        timed = [(trial.config, trial.time_us or 0) for trial in self.trials if trial.status == "ok"]
        if self.best and self.best.tried_as:  # the winner shows that the knobs between the two do nothing
            time_us = next((t for config, t in timed if config == self.best.tried_as), self.best.time_us or 0)
            timed.append((self.best.config, time_us))
        noise = 0 if self.best and len(self.best.samples_us) == 1 else max(self.noise, 0.03)
        baseline = self.baseline.config if self.baseline else None
        return _importance(timed, baseline, noise) if len(timed) >= 4 else {}

    def to_dict(self) -> dict[str, Any]:
        ratio = self.speedup
        fields = {
            **self.case,
            "study": self.study,
            "backend": self.backend,
            "chip": self.chip,
            "passed": self.passed,
            "unproven": self.unproven,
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
            "trials": [trial.to_dict() for trial in self.trials],
            "identity": self.identity,
            **self.provenance,
            "runs": self.runs,
            "notes": self.notes,
            "noise": self.noise,
            "warnings": self.warnings,
        }
        if self.is_joint:
            shared = {"time_source": self.time_source} | ({"passed": False} if self.unproven else {})
            fields["cases"] = [case.to_dict() | shared for case in self.cases]
            fields["worst_loss"] = self.worst_loss
            fields["worst_case"] = self.worst_case and self.worst_case.case
        return fields

    def __repr__(self) -> str:
        statuses = [trial.status for trial in self.trials]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)) or "none yet"
        lines = [
            f"{self.title} on {self.where}",
            f"Trials:   {len(self.trials)} of {self.space_size:,} configurations ({counts})",
            f"Times:    {self.time_source} on {self.identity['machine']}; {self.identity['timer']}",
        ]
        if options := {name: value for name, value in self.case.items() if isinstance(value, int | float)}:
            lines.append(f"Options:  {config_text(options)}")
        if self._faulty_trials:
            lines.append(f"Faults:   {self._faulty_trials}")
        if self.best and self.default:
            lines += [f"Winner:   {self.best}", f"Default:  {self.default}"]
            if self.baseline:
                lines.append(f"Baseline: {self.baseline}")
            best = self.best.config
            ties = "; ".join(config_text({k: v for k, v in t.config.items() if v != best.get(k)}) for t in self.ties)
            if self.outcome == "faster":
                lines += _comparison(self.best, self.default, "the default")
                if self.ties:
                    lines.append(f"It is in a tie with: {ties}.")
            elif self.outcome == "tie":
                lines.append(f"The default stays: it is in a tie with: {ties}.")
                if uncertain := [other for other in self.ties if other.plausible_us]:
                    lines += _comparison(uncertain[0], self.default, "the default", "The fastest trial")
            else:
                lines.append("The default stays: no trial was as fast.")
            if self.baseline:
                lines += _comparison(self.best, self.baseline, f"the baseline, which is {self.baseline_label}")
        if self.runs:
            about = self.provenance
            seeds = ", ".join(dict.fromkeys(str(run["seed"]) for run in self.runs))
            versions = ", ".join(f"{name} {about['versions'][name]}" for name in ("bn3dlab", "optuna", "numpy"))
            lines.append(
                f"Record:   seed {seeds}, sampler {about['sampler']}, sources {about['source_hash']}, {versions}"
            )
        return "\n".join([*lines, *self._case_table(), *self.warnings, *self.notes])

    def _case_table(self) -> list[str]:
        if not (self.is_joint and self.best):
            return []
        rows = [["case", "weight", "default µs", "winner µs", "speedup", "range"]]
        for case in self.cases:
            times = [number(timed.time_us if timed else None) for timed in (case.default, case.best)]
            ratio, *ends = (number(each, 3) for each in case.speedup or [None] * 3)
            rows.append([case.label, f"{case.weight:g}", *times, ratio, " to ".join(ends) if case.speedup else "-"])
        rows = rows if self.outcome == "faster" else [row[:3] for row in rows]
        lines = ["The times above are weighted geometric means of these:", *table(rows, numeric=range(1, 5))]
        if self.outcome == "faster" and (worst := self.worst_case):
            slower = f"{worst.loss:.1%}, on {worst.label}." if worst.loss > 0 else "none; no case is slower."
            lines.append(f"Worst loss against the default: {slower}")
        return lines


def _idle_knobs(timed: Sequence[tuple[Config, float]], names: Sequence[str], noise: float) -> list[str]:
    """Returns the knobs that do nothing: trials that differ in these alone always take the same time."""
    idle: list[str] = []
    for name in names:
        others = [other for other in names if other not in (*idle, name)]
        groups: dict[tuple[object, ...], list[tuple[Config, float]]] = {}
        for config, time_us in timed:
            groups.setdefault(tuple(config[other] for other in others), []).append((config, time_us))
        times = [[time_us for _, time_us in group] for group in groups.values()]
        steady = all(max(each) <= min(each) * (1 + noise + 1e-9) for each in times)
        alike = list(groups.values())
        if not noise:  # two equal times are then evidence, whatever else differs
            alike = [[pair for pair in timed if pair[1] == time_us] for time_us in {t for _, t in timed}]
        if steady and any(len({config[name] for config, _ in group}) > 1 for group in alike):
            idle.append(name)
    return idle


def _importance(timed: Sequence[tuple[Config, float]], baseline: Config | None, noise: float) -> dict[str, float]:
    """Returns each knob's share. `noise` is the share by which two times may differ for no reason."""
    import optuna  # slow to import, and a plot does not need it

    from bn3dlab.tuning.storage import quiet

    # The baseline sets every knob, also those that the search has pinned since they do nothing here.
    names = [name for name in timed[0][0] if len({config[name] for config, _ in timed if config != baseline}) > 1]
    idle = dict.fromkeys(_idle_knobs(timed, names, noise), 0.0)
    varied: dict[str, Any] = {
        name: optuna.distributions.CategoricalDistribution(list(dict.fromkeys(config[name] for config, _ in timed)))
        for name in names
        if name not in idle
    }
    if not varied:
        return idle
    with quiet():
        study = optuna.create_study()
        for config, time_us in timed:
            params = {name: config[name] for name in varied}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=varied, value=time_us))
        # The fastest third: the default tenth is only three trials of a short sweep.
        # Against the other trials, a knob that the search settled early would seem not to matter.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3, evaluate_on_local=False)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()} | idle
