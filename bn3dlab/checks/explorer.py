"""Chooses and runs the cases of a search: by how they tile, by the code that they reach, and by their values."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from bn3dlab.checks import addresses
from bn3dlab.checks.probes import Probe, Prober
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.shapes import MOST_COST, Shapes, cost, most_different, smaller, traits
from bn3dlab.checks.trial import Outcome, Trial
from bn3dlab.core.case import Shape
from bn3dlab.core.errors import Bn3dlabError, BuildError, DefinitionError, Infeasible, InputError, TooLarge, WorkerError
from bn3dlab.emulator import CHIPS

_COST_OF_A_CASE = 60_000  # elements, on average: what keeps a search within its time
_SMALL_COST = 1 << 16
_TINY_COST = 1 << 10
_QUICK_COST = 1 << 18  # even a kernel that goes element by element ends such a case in time
_SHORT_AXIS = 256
_ROW_LENGTHS = (37, 1001, 3, 20011, 250, 4099)
_CASES_FOR_A_HUGE_ONE = 34  # of the budget, since each takes up to a second
_LONG_AXES = (1 << 14, 1 << 12, 1 << 10)  # a long row, or a shorter one if the tiling refuses it
_MANY_ROWS = (1 << 11,)
_SHAPES_OF_A_KEY = 16
_USUAL_BUILDS = 12
_MOST_RAISING = 6
_MOST_FAILURES = 25  # after so many with nothing new, each further case finds the same faults again
STOPS = ("timeout", "memory")


@dataclass(frozen=True, eq=False)
class Result:
    probe: Probe
    outcome: Outcome
    has_values: bool = True  # else it ran on addresses alone

    @property
    def is_slow(self) -> bool:
        """Tells whether the kernel ran out of time on a case so large that it may be right."""
        is_late = any(finding.kind == "timeout" for finding in self.outcome.findings)
        return is_late and not self.probe.raises and cost(self.probe.shape) > _QUICK_COST


def _setting(probe: Probe) -> set[Hashable]:
    """Describes all but the shape."""
    target, case = probe.trial.target, probe.trial.case
    return {probe.path, (target, case.dtype), (target, probe.variant), (target, case.layout), *case.setting}


class Explorer:
    def __init__(self, runner: Runner, prober: Prober, shapes: Shapes, budget: int) -> None:
        self._runner, self.prober, self.shapes = runner, prober, shapes
        self.advance: Callable[[], object] = lambda: None  # is called after each case
        self.budget = budget
        self.results: list[Result] = []
        self.builds: dict[Hashable, BuildError | None] = {}
        self.errors: list[Bn3dlabError] = []  # of the cases that were refused or skipped
        self.broken: dict[str, DefinitionError] = {}  # by dtype: the first error of a golden or of `inputs`
        self.slow: list[Result] = []
        self._seen: set[str] = set()
        self._longest_axis = self._most_cost = math.inf
        self._spare_cost = budget * _COST_OF_A_CASE

    @property
    def is_stopped(self) -> bool:
        kinds = [result.outcome.findings[0].kind for result in self.results if result.outcome.findings]
        # A common fault, as of every ragged row, must not hide the rarer ones on the rows that pass.
        most_fail = len(kinds) >= _MOST_FAILURES and 4 * len(kinds) > 3 * len(self.results)
        is_repeating = most_fail and not self._runner.accepts and not self._has_news()  # a baseline may accept them all
        return any(kind in STOPS for kind in kinds) or is_repeating

    def _has_news(self) -> bool:
        """Tells whether the last cases have failed at a place where no earlier one did."""
        places = [{(r.probe.path, each.file, each.line) for each in r.outcome.findings} for r in self.results]
        return set().union(*places) != set().union(*places[:-_MOST_FAILURES])

    @property
    def passed(self) -> list[Probe]:
        return [result.probe for result in self.results if result.has_values and not result.outcome.findings]

    def is_built(self, probe: Probe) -> bool:
        return probe.raises or self.builds.get(probe.build, True) is None

    def build(self, first: Sequence[Probe]) -> None:
        """Builds the variants of `first`, then those that add a tiling key, a dtype or an option, then a few more."""
        probes = [probe for probe in self.prober.probes if not probe.raises and probe.trial.case.elements]
        smallest = {probe.build: probe for probe in sorted(probes, key=lambda probe: -cost(probe.shape))}
        offered = [smallest[build] for build in dict.fromkeys(probe.build for probe in probes)]
        known = set().union(*map(_setting, first))
        new = [offered[n] for n in most_different([_setting(p) - known for p in offered], [0] * len(offered))]
        needed = {probe.build: probe for probe in [*first, *new] if not probe.raises}
        most = min(max(len(needed), _USUAL_BUILDS), self.budget // 10 + 1)
        chosen = list((needed | {probe.build: needed.get(probe.build, probe) for probe in offered}).values())[:most]
        errors = self._runner.build([probe.trial for probe in chosen])
        self.builds |= {probe.build: error for probe, error in zip(chosen, errors, strict=True)}

    def run(self, probes: Iterable[Probe], until: float = 1.0, costs: bool = True) -> None:
        """Runs cases until that share of the budget is spent."""
        for probe in probes:
            if len(self.results) >= self.budget * until or self.is_stopped:
                return
            own_cost = cost(probe.shape) if costs else 0
            if self.has_run(probe.trial) or own_cost > max(self._spare_cost, _SMALL_COST):
                continue
            if max(probe.shape) > self._longest_axis or cost(probe.shape) > self._most_cost:
                continue
            self._seen.add(repr(probe.trial))
            try:
                outcome = self._runner.outcome(probe.trial)
            except BuildError as error:
                self.builds[probe.build] = error
            except (TooLarge, WorkerError) as error:  # a golden may need far more than the tensors do
                if max(cost(probe.shape), *probe.shape) < _TINY_COST:  # size is not the cause
                    raise
                self.errors.append(error)
                self._longest_axis = max(max(probe.shape) // 8, _SHORT_AXIS)
            except InputError as error:
                self.errors.append(error)
                if isinstance(error, DefinitionError):
                    self.broken.setdefault(probe.trial.case.dtype, error)
            else:
                self._spare_cost -= own_cost
                self.add(Result(probe, outcome))

    def add(self, result: Result) -> None:
        self._seen.add(repr(result.probe.trial))
        if result.is_slow:
            self.slow.append(result)
            self._most_cost = min(self._most_cost, max(cost(result.probe.shape) // 8, _QUICK_COST))
            return
        self.results.append(result)
        self.advance()

    def attempt(self, trial: Trial, shape: Shape | None = None) -> Result | None:
        """Runs a trial outside the budget, at that shape or its own. Returns None if it gives no verdict."""
        (probe,) = self.prober.ask([(trial, shape)])
        with suppress(Bn3dlabError):
            if probe and self.is_built(probe):
                return Result(probe, self._runner.outcome(probe.trial))
        return None

    def has_run(self, trial: Trial) -> bool:
        return repr(trial) in self._seen

    @property
    def refusals(self) -> list[str]:
        return [*self.prober.refusals, *(str(error) for error in self.errors if isinstance(error, Infeasible))]

    @property
    def skipped(self) -> list[Bn3dlabError]:
        return [error for error in self.errors if not isinstance(error, Infeasible)]

    def by_tiling(self, marked: set[int], until: float) -> None:
        """Runs the cases on which the tiling raises, and those that tile in the most different ways."""
        probes = sorted(filter(self.is_built, self.prober.probes), key=lambda probe: cost(probe.shape))
        enough = len(self.results) + _MOST_RAISING  # a case that is skipped, as where `inputs` raises, does not count
        self.run((probe for probe in probes if probe.raises and len(self.results) < enough), until)
        probes = [probe for probe in probes if not probe.raises]
        described = traits([(probe.shape, probe.path, probe.numbers) for probe in probes], marked)
        for probe, own in zip(probes, described, strict=True):
            is_ragged, size = probe.shape[-1] % 16 != 0, probe.trial.case.elements.bit_length() // 5
            own |= {(each, is_ragged, size) for each in (probe.build, *_setting(probe))}
            own |= {("empty", probe.path, tuple(axis == 0 for axis in probe.shape))}
            own |= {(probe.threshold, weight) for weight in range(8)}
        order = most_different(described, [cost(probe.shape) for probe in probes])
        self.run(filter(self.is_built, (probes[n] for n in order)), until)

    def by_size(self, until: float) -> None:
        """Runs cases that fill every core's UB, with rows of many lengths that need padding, on each variant."""
        probes = list({probe.build: probe for probe in self.passed if probe.trial.case.elements}.values())
        asked: list[tuple[Trial, Shape]] = []
        for probe, length in zip(itertools.cycle(probes), _ROW_LENGTHS):
            asked.append((probe.trial, self.shapes.filling(self.prober.grains(len(probe.shape)), length)))
        self.run(filter(self.is_built, self.prober.ask_about(asked)), until, False)

    def by_rounds(self, until: float) -> None:
        """Makes each axis longer than the cores are many, under each tiling key, so that a core goes round again."""
        probes = sorted(filter(self.is_built, self.prober.probes), key=lambda probe: cost(probe.shape))
        chosen = []
        for path in dict.fromkeys(r.probe.path for r in self.results if r.probe.trial.chip and not r.probe.raises):
            own = [p for p in probes if p.path == path and p.trial.case.elements][:_SHAPES_OF_A_KEY]
            cores = CHIPS[str(own[0].trial.chip)].cores if own else 0
            run = [result.probe.shape for result in self.results if result.probe.path == path]
            for axis in range(-max((len(p.shape) for p in own), default=0), -1):
                if all(len(shape) < -axis or shape[axis] <= cores for shape in run):
                    asked = [(p.trial, smaller(p.shape, axis, cores + 1)) for p in own if len(p.shape) >= -axis]
                    same = [p for p in self.prober.ask_about(asked) if p.path == path and self.is_built(p)]
                    chosen += sorted(same, key=lambda probe: cost(probe.shape))[:1]
        self.run(chosen, until, False)

    def by_addresses(self) -> None:
        """Runs huge shapes until one fails: several like the first case, and one like each other variant."""
        like: dict[Hashable, Probe] = {}
        for probe in [*self.passed[:1], *self._most_covering()]:
            if probe.trial.backend == "sim":
                like.setdefault((probe.path, probe.trial.case.item_bytes), probe)
        asked: list[tuple[Trial, Shape]] = []
        for probe in like.values():
            shapes = self._runner.call(addresses.shapes, probe.trial.case, str(probe.trial.chip))
            shapes = [*dict.fromkeys(self.shapes.evened(shape, probe.shape) for shape in shapes)]
            asked += [(probe.trial, shape) for shape in (shapes[:1] if asked else shapes)]
        probes = [probe for probe in self.prober.ask(asked) if probe and self.builds.get(probe.build) is None]
        for probe in sorted(probes[: self.budget // _CASES_FOR_A_HUGE_ONE], key=lambda probe: cost(probe.shape)):
            if self.is_stopped or len(self.results) >= self.budget or cost(probe.shape) > self._most_cost:
                return
            try:
                outcome = self._runner.outcome(probe.trial, has_values=False)
            except Bn3dlabError as error:
                self.errors.append(error)
                continue
            self.builds[probe.build] = None
            self.add(Result(probe, outcome, has_values=False))
            if outcome.findings:
                return

    def _most_covering(self) -> list[Probe]:
        """Returns small cases that passed, and that between them have each setting and reach all the code seen."""
        results = [r for r in self.results if not r.outcome.findings and 0 < cost(r.probe.shape) <= _SMALL_COST]
        results = [r for r in results if r.probe.trial.config == self.results[0].probe.trial.config]
        # With few rows, or short ones, one planted value would fill the whole result.
        roomy = [r for r in results if r.probe.shape[-1] >= 16 and math.prod(r.probe.shape[:-1] or [8]) >= 8]
        results = roomy or results
        described = []
        for result in results:
            own = {(each, weight) for each in _setting(result.probe) for weight in range(64)}
            own |= {(result.probe.trial.case.dtype, weight) for weight in range(1024)}  # before any on a second chip
            described.append(own | (result.outcome.covered.traits if result.outcome.covered else set()))
        return [results[n].probe for n in most_different(described, [cost(r.probe.shape) for r in results])]

    def _stretched(self, probe: Probe) -> list[Probe]:
        """Returns a case with long rows and one with many, if they pass: there a result is carried between tiles."""
        rank = len(probe.shape)
        grains = self.prober.grains(rank)
        chosen = []
        for axis, lengths in {0: _MANY_ROWS, rank - 1: _LONG_AXES}.items():
            answers = self.prober.ask([(probe.trial, self.shapes.stretched(grains, axis, n)) for n in lengths])
            chosen += [each for each in answers if each and self.is_built(each) and cost(each.shape) <= MOST_COST][:1]
        self.run(chosen, costs=False)
        passed = [each.trial for each in self.passed]
        return [each for each in chosen if each.trial in passed]

    def by_values(self, distributions: Sequence[str], until: float) -> None:
        """Runs each distribution on shapes that pass on ordinary inputs, so that a fault is one of the values."""
        probes = self._most_covering() or self.passed[:1]
        if probes and distributions:
            place = 3 if len({probe.trial.case.dtype for probe in probes}) > 2 else 2  # after each float dtype
            probes[place:place] = self._stretched(probes[0])
        pairs = itertools.product(probes, distributions)
        self.run((replace(probe, trial=replace(probe.trial, distribution=name)) for probe, name in pairs), until, False)

    def by_other_tilings(self, configs: Sequence[dict[str, int]], until: float) -> None:
        """Runs shapes that pass again, with the tiling told of other cores and another UB."""
        probes = self.passed
        order = self.shapes.rng.permutation(len(probes))
        trials = [replace(probes[n].trial, config=configs[turn % len(configs)]) for turn, n in enumerate(order)]
        answers = self.prober.ask([(trial, None) for trial in trials])
        self.run((probe for probe in answers if probe and not probe.raises and self.is_built(probe)), until)

    def by_coverage(self, until: float) -> None:
        """Changes one axis of the cases that reached new code, or went round a loop a new number of times."""
        reached: set[Hashable] = set()
        parents: list[Probe] = []
        counted = 0
        shapes = self.shapes
        for _ in range(self.budget):
            for result in self.results[counted:]:
                own = result.outcome.covered.traits if result.outcome.covered else {result.probe.build}
                if own - reached and result.has_values and not result.outcome.findings:
                    parents.append(result.probe)
                reached |= own
            counted = len(self.results)
            if not parents or counted >= self.budget * until or self.is_stopped:
                return
            chosen = [parents[int(n**0.5 * len(parents))] for n in shapes.rng.random(8)]  # the newest most often
            asked = [(p.trial, shapes.near(p.shape, shapes.pick([1 << 12, _SMALL_COST]))) for p in chosen]
            self.run(filter(self.is_built, self.prober.ask_about(asked)), until)
