"""The precision notebooks' experiments. Each returns a table."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from bn3dlab import backends, operators, workspace
from bn3dlab.bottleneck.tracer import trace_kernel
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Array, Arrays, Case
from bn3dlab.core.errors import CheckFailed, InputError, whole_number
from bn3dlab.operators.base import Expected, Operator
from bn3dlab.operators.numerics import DUMP, run
from bn3dlab.precision import diagnosis
from bn3dlab.precision.checker import Checker, examine
from bn3dlab.precision.comparison import compare
from bn3dlab.precision.report import Report
from bn3dlab.precision.verdict import TITLES
from bn3dlab.worker.isolation import isolated
from bn3dlab.worker.limits import Limits

RIGHT = "(none: our kernel)"
_TIMING_ROUNDS = 15
_CORES, _BLOCK_ROWS = 64, 64


def _kernel_outputs(operator: Operator, case: Case, inputs: Arrays, backend: str, chip: str | None) -> Arrays:
    return isolated(Limits.of(operator.size_of(case)), _run_default, operator, case, inputs, backend, chip)


def _run_default(operator: Operator, case: Case, inputs: Arrays, backend: str, chip: str | None) -> Arrays:
    kernel, outputs = backends.kernel_for(operator, case, backend, chip), operator.make_outputs(case)
    kernel.run(kernel.launcher(kernel.tiler.default), inputs, outputs)
    return outputs


def standards_table(
    operator: Any, *, dtype: Any = "bf16", seed: int = 0, backend: str = "cpu", chip: str | None = None
) -> pd.DataFrame:
    """Shows which standards pass each wrong result, on the inputs that expose it. The first row is a right result."""
    operator = operators.find(operator)
    if not operator.numerics.small_case:
        raise InputError(f"{operator.name} has no set of wrong results.")
    case = operator.case(dtype=dtype, **operator.numerics.small_case)

    def row(distribution: str, wrong: diagnosis.Mutant | None) -> dict[str, Any]:
        inputs = operator.draw_inputs(case, seed, distribution)
        outputs = (
            diagnosis.mutant_outputs(operator, case, wrong, inputs)
            if wrong
            else _kernel_outputs(operator, case, inputs, backend, chip)
        )
        report = examine(operator, case, DUMP, inputs, outputs, progress=False)
        vendor = {TITLES[standard]: passed for standard, passed in report.vendor.items()}
        return {"inputs": distribution, "bn3dlab": report.passed, **vendor, "diagnosis": ", ".join(report.diagnosis)}

    rows = {wrong.name: row(wrong.distribution, wrong) for wrong in diagnosis.catalogue(operator, case)}
    return pd.DataFrame.from_dict({RIGHT: row("ordinary", None), **rows}, orient="index").rename_axis("mistake")


def speed_and_error(report: Report, option: str = "arithmetic", distribution: str = "ordinary") -> pd.DataFrame:
    """Gives the time and the largest error for each choice of an option, on seeded inputs of a report's case."""
    operator, case = operators.find(report.operator or report.case.operator), report.case
    if option not in operator.options or not operator.options[option].choices:
        raise InputError(f"{operator.name} has no option {option!r} with choices to compare.")
    backend = "auto" if report.backend == DUMP else report.backend
    limits = Limits.of(operator.size_of(case))
    return pd.DataFrame(isolated(limits, _try_choices, operator, case, option, distribution, backend, report.chip))


def _try_choices(
    operator: Operator, case: Case, option: str, distribution: str, backend: str, chip: str | None
) -> list[dict[str, Any]]:
    inputs = operator.draw_inputs(case, 0, distribution)
    rows, launches = [], []
    for choice in operator.options[option].choices:
        try:
            each = operator.case(case.shape, case.dtype, case.layout, **{**case.options, option: choice})
        except InputError:  # this choice does not go with the other options
            continue
        kernel = backends.kernel_for(operator, each, backend, chip)
        config = tuned_table.choose(workspace.results_folder(), kernel, None)
        launches.append(kernel.launcher(config))
        checker = Checker(kernel, inputs)
        report = checker.report(config)
        if report.findings:
            raise CheckFailed(report.reason)
        rows.append({"choice": choice, "max_units": max(measures.max_units for measures in report.outputs.values())})
    samples = kernel.backend.sample(launches, checker.arrays, _TIMING_ROUNDS)
    source = kernel.backend.time_source
    return [{**row, "time_us": median(times), "time_source": source} for row, times in zip(rows, samples, strict=True)]


def _summed(operator: Operator, case: Case, inputs: Arrays, output: str) -> Expected:
    if output not in operator.numerics.summed or output not in operator.output_names:
        raise InputError(f"{output!r} is not an output of {operator.name} that is summed over the rows.")
    return next(expected for expected in operator.expect(case, inputs, DUMP) if expected.output == output)


def _max_units(total: Array, expected: Expected) -> float:
    return float(compare(total.astype(np.float32), expected).units.max())


def _in_core_order(operator: Operator, case: Case, inputs: Arrays, chip: str | None, order: int) -> Arrays:
    kernel = backends.kernel_for(operator, case, "sim", chip)
    return trace_kernel(kernel, kernel.tiler.default, inputs, core_order=order).outputs


def merge_spread(
    operator: Any, *, shape: Any, output: str = "d_weight", runs: int = 16, chip: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """Gives every element's signed error in units, by merge, over emulated runs with the cores in other orders."""
    operator, frames = operators.find(operator), []
    if "merge" not in operator.options:
        raise InputError(f"{operator.name} has no choice of merge.")
    for merge in operator.options["merge"].choices:
        case = operator.case(shape, "fp32", merge=merge)
        inputs = operator.draw_inputs(case, seed, "one_sign")
        expected = _summed(operator, case, inputs, output)
        for order in range(1, whole_number("runs", runs, 2) + 1):
            total = isolated(Limits.of(case.elements), _in_core_order, operator, case, inputs, chip, order)[output]
            errors = {"channel": np.arange(total.size), "error_units": (total - expected.value) / expected.unit}
            frames.append(pd.DataFrame({"merge": merge, "run": order, **errors}))
    frame = pd.concat(frames, ignore_index=True)
    frame.attrs = {"output": output}
    return frame


def _in_turn(terms: Array) -> Array:
    return np.asarray(np.cumsum(terms, axis=0)[-1])  # np.sum is free to choose its own order


def _runs(terms: Array, rows: int) -> Array:
    """Returns the sum of each run of this many rows."""
    padded = np.pad(terms, [(0, -len(terms) % rows), (0, 0)])
    return _in_turn(padded.reshape(-1, rows, terms.shape[1]).swapaxes(0, 1))


def _pairwise(terms: Array) -> Array:
    return np.asarray(terms[0]) if len(terms) == 1 else _pairwise(_runs(terms, 2))


def _compensated(terms: Array) -> Array:
    total = lost = np.zeros(terms.shape[1], np.float32)
    for term in terms:
        corrected = term - lost
        before, total = total, total + corrected
        lost = (total - before) - corrected
    return total


_SUMMATIONS: dict[str, Callable[[Array], Array]] = {
    "one running sum": _in_turn,
    f"a running sum on each of {_CORES} cores": lambda terms: _in_turn(_runs(terms, -(-len(terms) // _CORES))),
    f"blocks of {_BLOCK_ROWS}, compensated": lambda terms: _compensated(_runs(terms, _BLOCK_ROWS)),
    f"blocks of {_BLOCK_ROWS}, then float64": lambda terms: _runs(terms, _BLOCK_ROWS).sum(axis=0, dtype=np.float64),
    "pairwise": _pairwise,
}


def summation_growth(
    operator: Any,
    *,
    output: str = "d_weight",
    rows: Sequence[int] = (100, 1_000, 10_000, 100_000, 1_000_000),
    columns: int = 8,
    distribution: str = "one_sign",
    backend: str = "auto",
    seed: int = 0,
    chip: str | None = None,
) -> pd.DataFrame:
    """Gives the largest error of a sum over the rows, by their number, for each way of summing and our kernel."""
    operator, measured = operators.find(operator), {}
    for count in rows:
        case = operator.case((count, columns), "fp32")
        inputs, steps = operator.draw_inputs(case, seed, distribution), operator.numerics.steps(case)
        expected = _summed(operator, case, inputs, output)
        terms = np.concatenate(
            [run(steps, piece, np.float32)[output] for piece in operator.numerics.pieces(case, inputs)]
        )
        totals = {name: way(terms) for name, way in _SUMMATIONS.items()}
        totals["our kernel"] = _kernel_outputs(operator, case, inputs, backend, chip)[output]
        measured[count] = {name: _max_units(total, expected) for name, total in totals.items()}
    frame = pd.DataFrame.from_dict(measured, orient="index").rename_axis("rows")
    frame.attrs = {"output": output, "limit": expected.limit} if measured else {}
    return frame
