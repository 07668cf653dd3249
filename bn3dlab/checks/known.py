"""Tells the new faults of a search from those that a baseline knows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bn3dlab.checks import kept
from bn3dlab.checks.explorer import STOPS, Result
from bn3dlab.checks.marks import Mark, place_of
from bn3dlab.checks.shapes import cost
from bn3dlab.checks.trial import Outcome, Trial
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator
from bn3dlab.toolchain.source_lines import Place

_WORSE = 2  # times an error or a count of wrong elements: more than another order of rounding gives


@dataclass
class Run:
    """A case of the search that wrote the baseline."""

    case: kept.Entry
    harm: dict[str, float]  # empty if it passed


@dataclass(frozen=True)
class Sighting:
    finding: Finding
    command: str


@dataclass(frozen=True)
class Sightings:
    """What a baseline would keep of a search."""

    faults: Mapping[Mark, Sighting]  # each on its smallest case
    runs: Sequence[Run]
    entry: Place  # of the kernel, which stands for the place of a fault that has none


def _harm(outcome: Outcome) -> dict[str, float]:
    kinds = dict.fromkeys((finding.kind for finding in (*outcome.findings, *outcome.accepted)), 1.0)
    return kinds | {name: min(size, 1e300) for name, size in outcome.errors.items() if size > 0}  # JSON has no Inf


def _with(result: Result, findings: Sequence[Finding]) -> Result:
    return replace(result, outcome=replace(result.outcome, findings=tuple(findings)))


@dataclass(frozen=True)
class Known:
    """The accepted faults of one operator. With `marks` of None all are accepted, for a baseline that is written."""

    root: Path  # of the repository
    marks: frozenset[Mark] | None = frozenset()
    runs: Sequence[Run] = ()

    @property
    def accepts(self) -> Callable[[Finding], bool]:
        """Tells whether one of the emulator's findings is known. It goes to a worker for each case, so has no runs."""
        return replace(self, runs=())._accepts

    def _accepts(self, finding: Finding) -> bool:
        place = place_of(finding, self.root)
        return bool(place) and (self.marks is None or Mark(finding.kind, place) in self.marks)

    def _mark(self, finding: Finding, result: Result) -> Mark:
        if place := place_of(finding, self.root):
            return Mark(finding.kind, place)
        trial, key = result.probe.trial, result.probe.key
        on = f"{trial.case.dtype}, {trial.chip or trial.backend}" + ("" if key is None else f", tiling key {key}")
        return Mark(finding.kind, (), trial.distribution if result.has_values else "addresses alone", on)

    def trials(self, operator: Operator) -> list[Trial | None]:
        return [run.case.trial(operator) for run in self.runs]

    def new(self, results: Sequence[Result]) -> list[Result]:
        """Returns the results with only the findings that are not known."""
        if self.marks is None:
            return []
        return [_with(r, [f for f in r.outcome.findings if self._mark(f, r) not in self.marks]) for r in results]

    def worse(self, results: Sequence[Result], trials: Sequence[Trial | None]) -> list[Result]:
        """Returns the cases that do worse than they did. A new fault shows so where it has a known kind and place."""
        before = {repr(trial): run.harm for trial, run in zip(trials, self.runs, strict=True)}
        found = []
        for result, new in zip(results, self.new(results), strict=False):
            outcome, then = result.outcome, before.get(repr(result.probe.trial))
            if then is None or new.outcome.findings:
                continue
            if any(size > _WORSE * then.get(name, 0) for name, size in _harm(outcome).items()):
                fresh = [finding for finding in outcome.accepted if finding.kind not in then]
                found.append(_with(result, fresh or outcome.findings))
        return found

    def sightings(self, results: Sequence[Result], entry: Place, command_for: Callable[[Trial], str]) -> Sightings:
        faults: dict[Mark, Sighting] = {}
        for result in sorted(results, key=lambda result: cost(result.probe.shape)):
            for finding in (*result.outcome.accepted, *result.outcome.findings):
                if (mark := self._mark(finding, result)) not in faults:
                    faults[mark] = Sighting(finding, command_for(result.probe.trial))
        runs = [Run(kept.Entry.of(result.probe.trial), _harm(result.outcome)) for result in results]
        return Sightings(faults, [run for run in runs if not run.harm.keys() & set(STOPS)], entry)
