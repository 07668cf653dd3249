"""Searches for the cases on which a kernel fails."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bn3dlab import backends
from bn3dlab.checks import kept
from bn3dlab.checks.explorer import Explorer, Result
from bn3dlab.checks.faults import Lines, Shrinker, distinct, signature
from bn3dlab.checks.probes import Probe, Prober
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search_report import Coverage, Fault, SearchReport, Tried, advice_on, command_for
from bn3dlab.checks.shapes import MOST_COST, Shapes, constants, cost
from bn3dlab.checks.trial import WRONG_VALUES, Trial, failed_with
from bn3dlab.core.case import Case
from bn3dlab.core.errors import Bn3dlabError, Infeasible, NotJudged, whole_number
from bn3dlab.core.progress import counter
from bn3dlab.core.text import counted
from bn3dlab.emulator import CHIPS, Finding
from bn3dlab.operators import Operator
from bn3dlab.own_kernel import Kernel
from bn3dlab.precision.report import Report
from bn3dlab.toolchain.source_lines import Place, is_users

BUDGET = 240
_MOST_FAULTS = 8
_MOST_SETTINGS = 120
_LARGEST_DEFAULT = 1 << 25


def _targets(operator: Operator, backend: str, chip: str | None) -> list[tuple[str, str | None]]:
    """Returns the back ends and chips to search on. Under `auto`, an operator with both kernels gets both."""
    chips = backends.chips_for(operator, backend, chip)
    if backend != "auto":
        return [(backend, each) for each in ([None] if backend == "cpu" else chips)]
    cpu: list[tuple[str, str | None]] = [("cpu", None)] if operator.has_cpu_kernel else []
    if card := backends.card_for(operator, chip):
        return [("npu", card.chip), *cpu]
    return [*cpu, *(("sim", each) for each in (CHIPS if chips == [None] else chips))]


def _settings(operator: Operator, starts: Sequence[Case], pins: Mapping[str, Any]) -> tuple[list[Case], list[Case]]:
    """Runs in the worker. Returns the known cases, and those that differ from one in a thing or two."""
    examples = list(starts) or operator.examples(pins)
    once = [other for case in examples for other in operator.variations(case, pins)]
    twice = [other for case in once[:12] for other in operator.variations(case, pins)]
    others = {repr(case): case for case in [*once, *twice] if case not in examples}
    return examples, list(others.values())[:_MOST_SETTINGS]


@dataclass(frozen=True)
class _Source:
    """What the kernel's files tell."""

    constants: set[int]
    keys: set[int]
    entry: Place
    other_tilings: list[dict[str, int]]


def _read_source(operator: Operator, trial: Trial) -> _Source:
    """Runs in the worker."""
    kernel, config = trial.bind(operator)
    files = [path for path in kernel.paths if is_users(str(path)) and path.is_file()]
    definitions = [(path, path.read_text(encoding="latin-1")) for path in files if path.suffix != ".py"]
    entries = [
        (str(path), text.count("\n", 0, found.start()) + 1)
        for path, text in definitions
        if (found := re.search(r"__global__|bn3dlab_(launch|run)\b", text))
    ]
    others = []
    if operator.unproven and trial.config is None:
        cores, ub_bytes = (config["cores"], config["ub_bytes"])
        others = [{"cores": 3}, {"ub_bytes": ub_bytes // 2}, {"cores": cores // 2, "ub_bytes": ub_bytes * 3 // 4}]
    sizes = constants(files) | {value for value in config.values() if type(value) is int} | {kernel.backend.cores}
    return _Source(sizes, kernel.tiler.declared_keys(), min(entries, default=("", 0)), others)


class _Search:
    def __init__(self, runner: Runner, asked: Trial, starts: Sequence[Case], pins: Mapping[str, Any]) -> None:
        self.runner, self.operator, self.asked, self.pins = runner, runner.operator, asked, pins
        self.targets = _targets(self.operator, asked.backend, asked.chip)
        self.is_guess = self.operator.guesses_cases and not starts
        examples, others = runner.call(_settings, starts, pins)
        self.shapes = Shapes(np.random.default_rng(asked.seed), [case.shape for case in examples])
        self.prober = Prober(runner, self.shapes)
        self.examples = self._accepted(examples)
        if self.is_guess:  # a kernel may take another rank without meaning to
            known = [probe for probe in self.examples if not probe.raises] or self.examples
            self.examples = [probe for probe in known if probe.shape == known[0].shape]
            others = [case for case in others if known and case.shape == known[0].shape]
        self.others = self._accepted(others)
        if not self.examples and not self.others:
            runner.report(replace(asked, case=examples[0]))  # raises, with the reason
            raise Infeasible(f"{self.operator.name} takes none of its known cases, such as {examples[0]}.")
        by_target: dict[tuple[str, str | None], _Source] = {}
        for probe in (*self.examples, *self.others):
            if (target := (probe.trial.backend, probe.trial.chip)) not in by_target:
                by_target[target] = runner.call(_read_source, probe.trial)
        sources = list(by_target.values())
        self.source = replace(sources[0], keys=set().union(*(source.keys for source in sources)))
        self.entries = {target: source.entry for target, source in by_target.items()}
        self.marked = set().union(*(source.constants for source in sources))
        self.shapes.learn(self.marked)

    def _accepted(self, cases: Sequence[Case]) -> list[Probe]:
        trials = [
            replace(self.asked, case=case, backend=backend, chip=chip)
            for case in cases
            for backend, chip in self.targets
            if len(self.targets) == 1 or chip in (self.operator.chips_of(case) or [chip])
        ]
        return [*filter(None, self.prober.ask([(trial, None) for trial in trials]))]

    def kept_failures(self, distribution: str | None) -> list[Result]:
        """Runs the cases that failed before, as far as they are within this search."""
        distributions = [distribution] if distribution else ["ordinary", *self.operator.distributions]
        results = []
        for trial in self.runner.call(kept.read):
            own = {**self.operator.options_of(trial.case), **trial.case.to_dict()}
            first = (self.examples or self.others)[0].trial.case
            pinned = {**self.operator.options_of(first), **first.to_dict()}
            if any(own.get(name) != pinned.get(name) for name in self.pins) or trial.distribution not in distributions:
                continue
            if self.asked.config is not None or trial.config not in self.source.other_tilings:
                trial = replace(trial, config=self.asked.config)
            (probe,) = (
                Prober(self.runner, self.shapes).ask([(trial, None)])
                if (trial.backend, trial.chip) in self.targets
                else [None]
            )
            try:
                results += [Result(probe, self.runner.outcome(trial))] if probe else []
            except Bn3dlabError:  # the definition has changed
                continue
        return [result for result in results if result.outcome.findings]

    def explore(self, budget: int, distribution: str | None, bar: Any) -> None:
        starts = [*self.examples, *self.others]
        explorer = self.explorer = Explorer(self.runner, self.prober, self.shapes, budget, bar)
        self.prober.draw([probe.trial for probe in starts], 2 * budget)
        explorer.build(starts[:1])
        usable = [probe for probe in self.prober.probes if probe in starts or not probe.raises]
        usable = [probe for probe in usable if explorer.is_built(probe) and cost(probe.shape) <= _LARGEST_DEFAULT]
        # This raises for a definition that is broken, as a check of that one case would.
        self.first = next((probe for probe in starts if probe in usable), (usable or starts)[0]).trial
        self.first_report = self.runner.report(self.first)
        self.prober.find_thresholds([*filter(explorer.is_built, self.prober.probes)], budget)

        explorer.run(filter(None, self.prober.ask([(self.first, None)])), costs=False)
        if not (self.first_report.passed or any(result.outcome.findings for result in explorer.results)):
            # The report holds even a large case to the exact limits.
            finding = Finding(WRONG_VALUES, "", 0, self.first_report.reason)
            explorer.results = [
                replace(each, outcome=replace(each.outcome, findings=(finding,))) for each in explorer.results
            ]
        small = [probe for probe in self.examples if cost(probe.shape) <= MOST_COST and explorer.is_built(probe)]
        explorer.run(small, 0.15)
        explorer.by_tiling(self.marked, 0.58)
        explorer.by_size(0.61)
        explorer.by_coverage(0.7)
        if self.source.other_tilings:
            explorer.by_other_tilings(self.source.other_tilings, 0.97)
        elif not (distribution or self.operator.unproven):
            explorer.by_values(self.operator.distributions, 0.97)
        explorer.by_coverage(1)

    def faults(self, earlier: list[Result], lines: Lines, limits: Mapping[str, float | None]) -> list[Fault]:
        """Returns each distinct fault, on a small case. Those that were kept are small already."""
        shrinker = Shrinker(self.runner, self.prober, self.shapes, self.explorer.is_built)
        faults: dict[object, Fault] = {}
        for result in distinct([*earlier, *self.explorer.results])[:_MOST_FAULTS]:
            small = result if any(result is each for each in earlier) else shrinker.shrink(result)
            trial = small.probe.trial
            report = self.runner.report(trial)
            if report.passed:  # it does not fail every time
                report = failed_with(small.outcome.findings[0], trial.case, trial.backend, trial.chip)
            finding = lines.blame(small, report, self.entries[trial.backend, trial.chip])
            command, advice = command_for(self.operator, trial, **limits), advice_on(self.operator, trial)
            fault = Fault(finding.kind, finding.file, finding.line, trial, self.signed(report, trial), command, advice)
            faults.setdefault((signature(small), finding.file, finding.line), fault)
        return list(faults.values())

    def signed(self, report: Report, trial: Trial) -> Report:
        return replace(report, operator=self.operator, asked=trial.keywords(), judged="")

    def coverage(self, lines: Lines) -> Coverage:
        run = {result.probe.key for result in self.explorer.results}
        known = self.source.keys | {probe.key for probe in self.prober.probes}
        return Coverage(lines.all(), *(sorted(key for key in keys if key is not None) for keys in (run, known - run)))

    def unjudged(self) -> list[str]:
        """Says why a search that found no fault is still no pass."""
        unbuilt = dict.fromkeys(str(error) for error in self.explorer.builds.values() if error)
        said = [f"A variant that the tiling asks for does not build here. {error}" for error in list(unbuilt)[:1]]
        return [*said, *filter(None, [self.operator.unproven])]

    def remarks(self) -> list[str]:
        said = []
        if self.is_guess:
            said.append(f"{self.operator.name} lists no shape or case, so {self.first.case} was guessed as a start.")
        if skipped := [error for error in self.explorer.errors if not isinstance(error, Infeasible)]:
            said.append(f"Skipped {counted(len(skipped), 'case')} that could not be judged. The first: {skipped[0]}")
        if unbuilt := {probe.build for probe in self.prober.probes if not probe.raises} - self.explorer.builds.keys():
            said.append(
                f"Not built, to save time: {counted(len(unbuilt), 'further variant')}. A larger budget has more."
            )
        return said


def search(
    operator: Operator,
    starts: Sequence[Case] = (),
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
    **settings: Any,
) -> SearchReport:
    """Runs `budget` cases around `starts`, or around the operator's own. The `settings` that are given stay fixed.

    It raises HazardError if the first fault is a finding, and NotJudged if it has neither a fault nor a pass.
    """
    budget = whole_number("budget", BUDGET if budget is None else budget, 1, 1_000_000)
    pins = {name: value for name, value in settings.items() if value is not None}
    asked = Trial(None, backend, chip, config, distribution or "ordinary", whole_number("seed", seed, 0))  # type: ignore[arg-type]
    work = _Search(Runner(operator, timeout, memory_limit), asked, starts, pins)
    earlier = work.kept_failures(distribution)
    with counter(budget, 0, "case", progress) as bar:
        work.explore(budget, distribution, bar)
    results = work.explorer.results
    lines = Lines(results)
    faults = work.faults(earlier, lines, {"timeout": timeout, "memory_limit": memory_limit})
    unjudged = work.unjudged()
    if faults and work.is_guess and not isinstance(operator, Kernel):  # whose `inputs` makes a valid call of any shape
        unjudged = [f"A guessed case fails, but may be no valid call. Name one that is.\n{faults[0]}"]
        faults = []
    if faults:
        kept.add(operator, [fault.trial for fault in faults])
    tried = [Tried(r.probe.trial, r.probe.key, not r.outcome.findings, r.outcome.units) for r in results]
    shown = faults[0].report if faults else work.signed(work.first_report, work.first)
    seen = {"tried": tried, "refused": work.explorer.refused, "coverage": work.coverage(lines)}
    report = SearchReport(**vars(shown), **seen, faults=faults, unjudged=unjudged, remarks=work.remarks())  # type: ignore[arg-type]
    if unjudged and not faults:
        error = NotJudged(f"{operator.name} ran {counted(len(tried), 'case')}, but cannot be judged. {unjudged[0]}")
        error.report = report
        raise error
    report.require_no_hazard()
    return report
