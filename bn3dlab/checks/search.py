"""Searches for the cases on which a kernel fails."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bn3dlab.checks import kept, starts
from bn3dlab.checks.explorer import STOPS, Explorer, Result
from bn3dlab.checks.faults import Lines, distinct, further_findings, shrink, signature, without_echoes
from bn3dlab.checks.known import Known
from bn3dlab.checks.probes import Probe, Prober
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search_report import Coverage, Fault, SearchReport, Tried, advice_on, command_for
from bn3dlab.checks.shapes import MOST_COST, Shapes, cost
from bn3dlab.checks.trial import WRONG_VALUES, BeyondDomain, Trial, failed_with
from bn3dlab.core.case import Case
from bn3dlab.core.errors import Bn3dlabError, HazardError, Infeasible, NotJudged, whole_number
from bn3dlab.core.progress import counter
from bn3dlab.core.text import counted
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator
from bn3dlab.own_kernel import Kernel
from bn3dlab.own_kernel.golden import GoldenOperator
from bn3dlab.precision.report import Report

BUDGET = 240
_MOST_FAULTS = 8
_LARGEST_DEFAULT = 1 << 25  # elements


@dataclass(frozen=True)
class _Asked:
    budget: int
    backend: str
    chip: str | None
    config: Mapping[str, Any] | str | None
    distribution: str | None
    seed: int
    limits: dict[str, float | None]
    pins: dict[str, Any]  # a dtype, a layout or options


def compilers_words(text: str) -> tuple[str, ...]:
    """Returns the first error in a message without its place, if it quotes one."""
    return tuple(re.findall(r" error: (.*)", text)[:1])


class _Search:
    def __init__(self, runner: Runner, named: Sequence[Case], asked: _Asked) -> None:
        operator = runner.operator
        self.runner, self.operator, self.asked = runner, operator, asked
        self.targets = starts.targets_of(operator, asked.backend, asked.chip)
        self.is_named = bool(named)
        self.is_guess = operator.guesses_cases and not named
        examples, others = self.runner.call(starts.known_cases, named, asked.pins)
        self.shapes = Shapes(np.random.default_rng(asked.seed), [case.shape for case in examples])
        self.prober = Prober(self.runner, self.shapes)
        self.explorer = Explorer(self.runner, self.prober, self.shapes, asked.budget)
        # A kernel may take another rank without meaning to, so the search's prober never hears of the other guesses.
        if self.is_guess and (guesses := self._accepted(examples, Prober(runner, self.shapes))):
            shape = min(guesses, key=lambda probe: probe.raises).shape
            examples, others = ([case for case in cases if case.shape == shape] for cases in (examples, others))
        self.examples = self._accepted(examples, self.prober)
        self.starts = [*self.examples, *self._accepted(others, self.prober)]
        if not self.starts:
            self.runner.report(self._trial(examples[0]))  # raises, with the reason
            raise Infeasible(f"{operator.name} takes none of its known cases, such as {examples[0]}.")
        first = {probe.trial.target: probe.trial for probe in reversed(self.starts)}
        self.sources = {target: self.runner.call(starts.read_source, trial) for target, trial in first.items()}
        for probe in {len(probe.shape): probe for probe in reversed(self.starts) if not probe.raises}.values():
            self.shapes.known.update(runner.call(starts.grown_in_pairs, probe.trial))
        if isinstance(operator, Kernel):
            ranks = {len(probe.shape): probe.trial.case for probe in reversed(self.starts)}
            self.prober.squared_axes = {n: runner.call(starts.squared_axes, case) for n, case in ranks.items()}
        self.constants = {size for source in self.sources.values() for size in source.constants}
        self.other_tilings = self.sources[self.starts[0].trial.target].other_tilings

    def _trial(self, case: Case) -> Trial:
        asked = self.asked
        return Trial(case, asked.backend, asked.chip, asked.config, asked.distribution or "ordinary", asked.seed)

    def _accepted(self, cases: Sequence[Case], prober: Prober) -> list[Probe]:
        trials = starts.on_targets(self.operator, self._trial(cases[0]), cases, self.targets) if cases else []
        return [*filter(None, prober.ask([(trial, None) for trial in trials]))]

    def retry(self, earlier: Sequence[Trial], any_setting: bool = False) -> list[Result]:
        """Runs the cases of an earlier search, as far as they are within this one."""
        asked, prober = self.asked, Prober(self.runner, self.shapes)  # its own, so that they do not steer the search
        distributions = [asked.distribution] if asked.distribution else ["ordinary", *self.operator.distributions]
        settings = [starts.setting_of(self.operator, probe.trial.case) for probe in self.starts]
        trials = [
            trial if trial.config in self.other_tilings else replace(trial, config=asked.config)
            for trial in earlier
            if trial.target in self.sources and trial.distribution in distributions
            if any_setting or starts.setting_of(self.operator, trial.case) in settings
        ]
        results = []
        for probe in filter(None, prober.ask([(trial, None) for trial in trials])):
            has_values = not self.operator.is_huge(probe.trial.case)
            with suppress(Bn3dlabError):  # the definition has changed
                results.append(Result(probe, self.runner.outcome(probe.trial, has_values), has_values))
            if results and any(finding.kind in STOPS for finding in results[-1].outcome.findings):
                break
        return [result for result in results if not result.is_slow]

    def run_default(self) -> Report:
        """Builds the variants, and reports on the first case. A broken definition raises, as on any one case."""
        explorer = self.explorer
        self.shapes.learn(self.constants)
        self.prober.draw([probe.trial for probe in self.starts], 2 * explorer.budget)
        explorer.build(self.starts[:1])
        offered = [*self.starts, *(probe for probe in self.prober.probes if not probe.raises)]
        usable = (probe for probe in offered if explorer.is_built(probe) and cost(probe.shape) <= _LARGEST_DEFAULT)
        first = next(usable, offered[0])
        report = self.runner.report(first.trial)
        outcome = self.runner.outcome(first.trial)
        if not (report.passed or outcome.findings):  # the report holds even a large case to the exact limits
            outcome = replace(outcome, findings=(Finding(WRONG_VALUES, "", 0, report.reason),))
        explorer.add(result := Result(first, outcome))
        if result.is_slow:
            first = min(
                (p for p in offered if explorer.is_built(p) and p.trial.case.elements), key=lambda p: cost(p.shape)
            )
            report = self.runner.report(first.trial)
            explorer.results.append(Result(first, self.runner.outcome(first.trial)))
        return self._signed(report, first.trial)

    def explore(self) -> None:
        """Spends the budget. Each step may go up to a share of it."""
        explorer = self.explorer
        self.prober.find_thresholds([*filter(explorer.is_built, self.prober.probes)], explorer.budget)
        self.prober.find_whole_tiles([*filter(explorer.is_built, self.prober.probes)], explorer.budget)
        if self.is_named and self.runner.counting:  # a guard's starts are only examples
            explorer.run((probe for probe in self.examples if cost(probe.shape) <= _LARGEST_DEFAULT), costs=False)
        explorer.run((p for p in self.examples if cost(p.shape) <= MOST_COST and explorer.is_built(p)), 0.15)
        explorer.by_tiling(self.constants, 0.58)
        explorer.by_size(0.61)
        explorer.by_rounds(0.64)
        explorer.by_coverage(0.68)
        if self.runner.counting:  # a guard judges values
            explorer.by_addresses()
        if self.other_tilings:
            explorer.by_other_tilings(self.other_tilings, 0.97)
        elif not (self.asked.distribution or self.operator.unproven):
            explorer.by_values(self.operator.distributions, 0.97)
        explorer.by_coverage(1)

    def faults(self, earlier: list[Result], found: list[Result], lines: Lines) -> list[Fault]:
        """Returns each distinct fault, on a small case. The cases of an `earlier` search stay as they are."""
        first_chips = dict(reversed(self.targets))  # by back end
        faults: dict[object, Fault] = {}
        results = distinct([*earlier, *found])[:_MOST_FAULTS]
        shrunk = [r if r in earlier else shrink(self.explorer, r, first_chips[r.probe.trial.backend]) for r in results]
        for small in without_echoes(self.explorer, shrunk):
            trial = small.probe.trial
            report = self.runner.report(trial, small.has_values)
            if report.passed:  # it does not fail every time
                report = failed_with(small.outcome.findings[0], trial.case, trial.backend, trial.chip)
            if isinstance(self.operator, GoldenOperator) and self.explorer.passed:  # so it does write its outputs
                unfit = [*map(self.operator.advice, report.outputs)]
                report = replace(report, notes=[note for note in report.notes if note not in unfit])
            blamed = lines.blame(small, report, self.sources[trial.target].entry)
            command, advice = command_for(self.operator, trial, self.asked.limits), advice_on(self.operator, trial)
            fault = Fault(blamed.kind, blamed.file, blamed.line, trial, self._signed(report, trial), command, advice)
            faults.setdefault((signature(small), blamed.file, blamed.line), fault)
        return list(faults.values())

    def _signed(self, report: Report, trial: Trial) -> Report:
        return replace(report, operator=self.operator, asked=trial.keywords(), judged="")

    def coverage(self, lines: Lines) -> Coverage:
        run = {result.probe.key for result in self.explorer.results}
        known = {probe.key for probe in self.prober.probes}.union(*(source.keys for source in self.sources.values()))
        return Coverage(lines.all(), *(sorted(key for key in keys if key is not None) for keys in (run, known - run)))

    def _unclaimed(self) -> set[starts.Target]:
        """Returns the further chips for which nothing builds, of an operator that lists none."""
        explorer = self.explorer
        built = {result.probe.trial.target for result in explorer.results if not result.probe.raises}
        failed = {probe.trial.target for probe in self.prober.probes if explorer.builds.get(probe.build)}
        return set() if self.operator.chips else failed - built - {self.targets[0]}

    def unjudged(self) -> list[str]:
        """Says why a search that found no fault is still no pass."""
        unclaimed = self._unclaimed()
        builds = (self.explorer.builds.get(p.build) for p in self.prober.probes if p.trial.target not in unclaimed)
        errors = {compilers_words(str(error)): error for error in builds if error}.values()
        said = [f"A variant that the tiling asks for does not build here. {error}" for error in errors]
        judged = {
            result.probe.trial.case.dtype
            for result in self.explorer.results
            if result.probe.trial.case.elements and result.has_values
        }
        broken = self.explorer.broken.items()
        said += [f"No {dtype} case could be judged. {error}" for dtype, error in broken if dtype not in judged]
        said += [str(error) for error in self.explorer.errors if isinstance(error, BeyondDomain)][:1]
        for result in self.explorer.slow[:1]:
            late = result.outcome.findings[0]
            said.append(f"A case hangs, or is only slow. {result.probe.trial.case}: {late.message}")
        if self.runner.accepts and self.explorer.is_stopped:
            said.append("The search stopped at a hang, or at the limit on memory.")
        return [*said, *filter(None, [self.operator.unproven])]

    def remarks(self, faults: Sequence[Fault], found: Sequence[Result]) -> list[str]:
        explorer = self.explorer
        said = further_findings(found, {(fault.file, fault.line) for fault in faults}) if faults else []
        if self.is_guess:
            said.append(
                f"{self.operator.name} lists no shape, so the search began at a guess: {self.starts[0].trial.case}."
            )
        said += [f"Not run on {chip}, for which it does not build." for _, chip in self._unclaimed()]
        for shape in {len(probe.shape): probe.shape for probe in self.starts}.values():
            leaders = self.shapes.tied(tuple(range(len(shape))))
            tied = [f"{leader} and {axis}" for axis, leader in enumerate(leaders) if leader != axis]
            said += [f"In shapes of {len(shape)} axes, these were kept equal: {', '.join(tied)}."] if tied else []
        if skipped := explorer.skipped:
            said.append(f"Skipped {counted(len(skipped), 'case')} that could not be judged. The first: {skipped[0]}")
        if left := [probe for probe in self.examples if not explorer.has_run(probe.trial)]:
            said.append(f"Not run, to save time: {counted(len(left), 'known case')}, such as {left[0].trial.case}.")
        if unbuilt := {probe.build for probe in self.prober.probes if not probe.raises} - explorer.builds.keys():
            said.append(f"Not built, to save time: {counted(len(unbuilt), 'variant')}. `check --budget` builds more.")
        return said


def search(
    operator: Operator,
    named: Sequence[Case] = (),
    *,
    budget: int | None = None,
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    distribution: str | None = None,
    seed: int = 0,
    progress: bool = True,
    timeout: float | None = None,
    memory_limit: float | None = None,
    guarding: bool = False,
    known: Known | None = None,
    **settings: Any,
) -> SearchReport:
    """Runs `budget` cases around the `named` ones, or the operator's own. The `settings` that are given stay fixed.

    It raises HazardError if the first fault is a finding, and NotJudged if it has neither a fault nor a pass.
    With `guarding`, for `tune` and `export`, it runs their builds, which count no lines, and no huge or kept case.
    The faults that are `known` do not count.
    """
    budget = whole_number("budget", BUDGET if budget is None else budget, 1, 1_000_000)
    limits = {"timeout": timeout, "memory_limit": memory_limit}
    pins = {name: value for name, value in settings.items() if value is not None}
    asked = _Asked(budget, backend, chip, config, distribution, whole_number("seed", seed, 0), limits, pins)
    # A Kernel's `inputs` makes a valid call of any shape.
    may_be_invalid = operator.guesses_cases and not named and not isinstance(operator, Kernel)
    known = None if may_be_invalid else known
    keeps = not (guarding or known or operator.path)
    runner = Runner(operator, timeout, memory_limit, not guarding, known.accepts if known else None)
    work = _Search(runner, named, asked)
    with counter(budget, 0, "case", progress) as bar:
        work.explorer.advance = bar.update
        earlier = work.retry(runner.call(kept.read)) if keeps else []
        default = work.run_default()
        work.explore()
    found = results = work.explorer.results
    lines = Lines(results)
    sightings = None
    if known:
        before = runner.call(known.trials)
        left = [trial for trial in before if trial and not work.explorer.has_run(trial)]
        seen = [*results, *work.retry(left, any_setting=not (pins or named))]
        entry = work.sources[work.starts[0].trial.target].entry
        sightings = known.sightings(seen, entry, lambda trial: command_for(operator, trial, limits))
        earlier, found = known.worse(seen, before), known.new(seen)
    faults, unjudged = work.faults(earlier, found, lines), work.unjudged()
    if faults and may_be_invalid:
        faults, unjudged = [], [f"A guessed case fails, but may be no valid call. Name one that is.\n{faults[0]}"]
    if faults and keeps:
        kept.add(operator, [fault.trial for fault in faults])
    report = SearchReport(
        **vars(faults[0].report if faults else default),
        faults=faults,
        tried=[
            Tried(r.probe.trial, r.probe.key, not r.outcome.findings, r.outcome.units, r.has_values) for r in results
        ],
        refusals=work.explorer.refusals,
        skipped=len(work.explorer.skipped),
        coverage=work.coverage(lines),
        unjudged=unjudged,
        remarks=work.remarks(faults, found),
        sightings=sightings,
    )
    if unjudged and not faults:
        error = NotJudged(
            f"{operator.name} ran {counted(report.cases_run, 'case')}, but cannot be judged. {unjudged[0]}"
        )
        error.report = report
        raise error
    report.require_no_hazard()
    return report


def report_of_search(operator: Operator, named: Sequence[Case], **keywords: Any) -> SearchReport:
    """Searches, and returns the report also where `search` raises with one."""
    try:
        return search(operator, named, **keywords)
    except (HazardError, NotJudged) as error:
        if not isinstance(error.report, SearchReport):
            raise
        return error.report
