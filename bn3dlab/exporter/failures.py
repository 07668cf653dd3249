"""Finds what failed in the sweeps behind an export, and refuses one whose default configuration is at fault."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bn3dlab import backends, operators
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Case, config_text
from bn3dlab.core.errors import BuildError, CheckFailed, InputError, NoKernel, NotJudged
from bn3dlab.exporter.bundle import check_on_sim
from bn3dlab.operators import Operator
from bn3dlab.tuning.sweep import FAILURES, Sweep

_REASON_LENGTH = 300


def current_sweeps(sweeps: Sequence[Sweep], wanted: Operator | None, notes: list[str]) -> list[Sweep]:
    """Returns the last AscendC sweep of each case that still holds for today's sources.

    Raises CheckFailed if a default does not build, or fails and would run on other shapes. Else it notes the failure.
    """
    latest = {}
    for sweep in (sweep for sweep in sweeps if sweep.backend != "cpu"):
        with suppress(InputError, TypeError, NoKernel):  # the operator is gone, or no longer has such a case
            operator = wanted or operators.find(sweep.case["operator"])
            cases = sweep.cases_of(operator)
            kernel = backends.kernel_for(operator, cases[0], "sim", sweep.chip)
            if not tuned_table.changed(sweep.identity["sources"], kernel.digests):
                latest[str([sweep.case, sweep.identity["machine"]])] = sweep, kernel, cases
    current = []
    for sweep, kernel, cases in latest.values():
        if trial := sweep.failed_default:
            if sweep.backend == "sim" and not any(_fails_still(kernel.operator, case, sweep) for case in cases):
                if sweep.best:
                    current.append(replace(sweep, trials=[each for each in sweep.trials if each is not trial]))
                continue
            fault = f"{sweep.title} on {sweep.where}: {sweep.default_fault}"
            if trial.status == "build" or kernel.tiler.exports_its_rule:
                raise CheckFailed(f"Nothing was exported. Correct the kernel, and tune it again. {fault}")
            notes.append(f"WARNING: the default configuration is not exported. {fault}")
        current.append(sweep)
    return current


def _fails_still(operator: Operator, case: Case, sweep: Sweep) -> bool:
    """Runs the default again, since its failure may have been the machine's, a limit's or an older emulator's."""
    try:
        return not check_on_sim(operator, case, sweep.chip, "default", seed=sweep.provenance["seed"] or 0).passed
    except NotJudged:
        return False
    except (BuildError, InputError):
        return True


def failed_trials(sweeps: Sequence[Sweep], operator: str) -> list[str]:
    """Returns a line for each of an operator's trials that failed."""
    lines = []
    for sweep in (sweep for sweep in sweeps if sweep.case["operator"] == operator):
        for trial in (trial for trial in sweep.trials if trial.status in FAILURES):
            named = f"{sweep.title} on {sweep.where}, {config_text(trial.config)}: {trial.status}."
            lines.append(" ".join(f"{named} {trial.reason[:_REASON_LENGTH]}".split()))
    return lines
