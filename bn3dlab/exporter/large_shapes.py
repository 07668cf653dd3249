"""Runs a patch on shapes beyond a search's, where a smaller reserve or count gives out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product

from numpy.random import default_rng

from bn3dlab.bottleneck.tracer import trace_without_advice
from bn3dlab.checks.probes import Prober
from bn3dlab.checks.runner import Runner
from bn3dlab.checks.search_report import command_for
from bn3dlab.checks.shapes import Shapes, cost, smaller
from bn3dlab.checks.trial import Trial
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import Bn3dlabError, BuildError, Infeasible, NotJudged

_MOST_WITH_VALUES = 1 << 23  # elements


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
    """Returns each kind of fault that is not accepted, with the command that shows it. Raises if none can show."""
    operator, is_huge, command = runner.operator, runner.operator.is_huge(trial.case), "check"
    try:
        findings = runner.outcome(trial, not is_huge).findings
    except (BuildError, Infeasible) as error:
        return {type(error).__name__: str(error)}
    is_whole = not findings
    if is_huge and not findings and trial.case.elements < 2**32:
        with suppress(NotJudged):  # addresses alone show no overrun in UB, but a run without values does
            traced = trace_without_advice(operator, trial.case, trial.chip, trial.config)
            findings, is_whole, command = tuple(traced.findings), traced.finished, "trace"
    faults = [each for each in findings if not (runner.accepts and runner.accepts(each))]
    if not (faults or is_whole):
        raise NotJudged("An accepted finding cuts its run short.")
    again = f"To see it again: {command_for(operator, trial, {}, command)}"
    return {each.kind: f"{each if each.line else each.message}\n{again}" for each in reversed(faults)}


def on_large_shapes(runner: Runner, cases: Sequence[Case], chip: str, config: Config, most: int) -> tuple[str, str]:
    """Returns a fault that the default has not, or else what ran."""
    operator, passed, left = runner.operator, [], []
    for trial in islice(_large_trials(runner, cases or operator.examples({}), chip), most):
        left.append(f"{trial.case}{', with no values' * operator.is_huge(trial.case)}")
        with suppress(Bn3dlabError):
            if not (after := _large_faults(runner, replace(trial, config=config))):
                passed.append(left.pop())
            elif new := sorted(after.keys() - _large_faults(runner, trial).keys()):
                return f"{trial.case}: {after[new[0]]}", ""
    unjudged = f" Not judged, or failing without the patch too: {'; '.join(left)}." * bool(left)
    return "", f"Large shapes with no fault: {'; '.join(passed) or 'none'}.{unjudged}"
