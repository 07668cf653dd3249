"""The short search of shapes by which `tune` and `export` guard a configuration that will serve untuned ones."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

from numpy.random import default_rng

from bn3dlab.bottleneck.tracer import trace
from bn3dlab.checks.probes import Prober
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search import report_of_search
from bn3dlab.checks.search_report import SearchReport, command_for
from bn3dlab.checks.shapes import Shapes, cost, smaller
from bn3dlab.checks.trial import Trial
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import Bn3dlabError, BuildError, Infeasible, NotJudged
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator

BUDGET = 50  # which allows six builds: two tiling keys in each of three dtypes
_MOST_WITH_VALUES = 1 << 23  # elements


def search_shapes(operator: Operator, starts: Sequence[Case], budget: int = BUDGET, **keywords: Any) -> SearchReport:
    """Searches on ordinary values, and returns the report whatever it holds. `keywords` are those of `search`."""
    fixed: dict[str, Any] = {"budget": budget, "distribution": "ordinary", "guarding": True}
    return report_of_search(operator, starts, **fixed | keywords)


def extent(report: SearchReport) -> str:
    """Says what was searched, and what was left out, as the end of a sentence."""
    cases = [each.trial.case for each in report.tried]
    dtypes = ", ".join(dict.fromkeys(case.dtype for case in cases))
    sizes = f"{min(case.elements for case in cases):,} to {max(case.elements for case in cases):,} elements"
    return " ".join([f"{counted(len(cases), 'case')} in {dtypes}, of {sizes}, with ordinary values.", *report.remarks])


def _large_trials(runner: Runner, starts: Sequence[Case], chip: str) -> Iterator[Trial]:
    """Yields one long row, then many rows, at each of three sizes that the default takes, for each dtype in turn."""
    for dtype in dict.fromkeys(case.dtype for case in starts if case.elements):
        case = next(case for case in starts if case.elements and case.dtype == dtype)
        trial, shape, last = Trial(case, "sim", chip, "default", "ordinary", 0), case.shape, len(case.shape) - 1
        for axis, size in product(dict.fromkeys([last, 0]), (2**31 // case.item_bytes, _MOST_WITH_VALUES, 2**32)):
            times = size // (cost(shape) if size == _MOST_WITH_VALUES else case.elements) + 1
            row = [(*[1] * last, (size // shape[-1] + 1) * shape[-1])] if axis == last else []
            asked = [(trial, each) for each in (*row, smaller(shape, axis, shape[axis] * times))]
            yield from [probe.trial for probe in Prober(runner, Shapes(default_rng(0), [])).ask(asked) if probe][:1]


def _large_faults(runner: Runner, trial: Trial) -> dict[str, str]:
    """Returns each kind of fault, with the command that shows it. Raises if the case cannot be judged."""
    operator, is_huge = runner.operator, runner.operator.is_huge(trial.case)
    try:
        findings, command = runner.outcome(trial, not is_huge).findings, command_for(operator, trial, {})
    except (BuildError, Infeasible) as error:
        return {type(error).__name__: str(error)}
    if is_huge and not findings and trial.case.elements < 2**32:
        with suppress(NotJudged):  # addresses alone show no overrun in UB, but a run without values does
            findings = tuple(trace(operator, **trial.case.keywords(), chip=trial.chip, config=trial.config).findings)
            command = command.replace("check", "trace", 1).replace(" --backend sim", "").replace(", backend='sim'", "")
    return {each.kind: f"{each if each.line else each.message}\nTo see it again: {command}" for each in findings[::-1]}


def on_large_shapes(operator: Operator, cases: Sequence[Case], chip: str, config: Config, most: int) -> tuple[str, str]:
    """Runs shapes beyond a search's, where a smaller reserve or count gives out. Returns a new fault, or what ran."""
    runner, passed, left = Runner(operator, None, None, counting=False), [], []
    for trial in islice(_large_trials(runner, cases or operator.examples({}), chip), most):
        left.append(f"{trial.case}{', with no values' * operator.is_huge(trial.case)}")
        with suppress(Bn3dlabError):
            if not (after := _large_faults(runner, replace(trial, config=config))):
                passed.append(left.pop())
            elif new := sorted(after.keys() - _large_faults(runner, trial).keys()):
                return f"{trial.case}: {after[new[0]]}", ""
    unjudged = f" Not judged, or failing without the patch too: {'; '.join(left)}." * bool(left)
    return "", f"Large shapes with no fault: {'; '.join(passed) or 'none'}.{unjudged}"
