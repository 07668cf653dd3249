"""One run of a kernel on seeded inputs: its whole report, or the quick outcome that a search needs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from bn3dlab import backends, workspace
from bn3dlab.backends.base import Launch
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import EmulatedLaunch, Sim
from bn3dlab.bottleneck.tracer import trace_kernel
from bn3dlab.calls import tuned_table
from bn3dlab.checks import addresses
from bn3dlab.core.case import Arrays, Case, Config
from bn3dlab.core.errors import Bn3dlabError, DefinitionError, HazardError, HostFault, HostHang, Infeasible, NotJudged
from bn3dlab.core.frozen import is_counting
from bn3dlab.core.progress import launching
from bn3dlab.dumps import formats, reader
from bn3dlab.emulator import Finding, coverage
from bn3dlab.operators import Operator
from bn3dlab.precision import places
from bn3dlab.precision.checker import EXACT_ELEMENTS, Accepts, Checker
from bn3dlab.precision.report import Report
from bn3dlab.precision.verdict import Verdict
from bn3dlab.projects.cases import ProjectCase
from bn3dlab.projects.project import Project

WRONG_VALUES = "wrong-values"
STRAY_WRITE = "stray-write"


class BeyondDomain(NotJudged):
    """The kernel differs from a project's golden only on values that the project may never have meant to take."""


@dataclass(frozen=True)
class Trial:
    """All that decides a run."""

    case: Case
    backend: str
    chip: str | None
    config: Mapping[str, Any] | str | None
    distribution: str
    seed: int

    @property
    def target(self) -> tuple[str, str | None]:
        return self.backend, self.chip

    def bind(self, operator: Operator) -> tuple[BoundKernel, Config]:
        kernel = backends.kernel_for(operator, self.case, self.backend, self.chip)
        if self.config is None and kernel.tiler.ships_its_default:
            return kernel, kernel.tiler.default
        return kernel, tuned_table.choose(workspace.results_folder(), kernel, self.config)

    def checker(self, kernel: BoundKernel, accepts: Accepts | None = None) -> Checker:
        inputs = kernel.operator.draw_inputs(self.case, self.seed, self.distribution)
        return Checker(kernel, inputs, hard=self.distribution != "ordinary", accepts=accepts)

    def keywords(self) -> dict[str, Any]:
        """Returns the keywords with which `check` runs this alone."""
        return self.case.keywords() | {name: value for name, value in vars(self).items() if name != "case"}


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...] = ()  # none if it passed
    units: float | None = None  # the largest error, if it was measured
    covered: coverage.Covered | None = None
    accepted: tuple[Finding, ...] = ()  # by a baseline
    errors: Mapping[str, float] = field(default_factory=dict)  # how wrong each output is that fails


def failed_with(finding: Finding, case: Case, backend: str, chip: str | None) -> Report:
    """Returns the report of a run that gave no values."""
    reason = str(finding) if finding.line else finding.message
    return Report(case, backend, {}, [reason], chip=None if backend == "cpu" else chip, findings=[finding])


def _launch_or_fault(kernel: BoundKernel, config: Config) -> Launch | Finding:
    """Builds the launch, or returns the fault of a tiling that crashes or raises on this case.

    If it does so on the definition's own shape too, it is the definition that is broken, and that error is raised.
    """
    operator, case = kernel.operator, kernel.case
    try:
        with launching(kernel.backend.name):  # a tiling that never ends has a launch's limit
            kernel.tiler.tiling(config)
        return kernel.launcher(config)
    except HostFault as error:
        return Finding("timeout" if isinstance(error, HostHang) else "tiling", error.file, error.line, str(error))
    except DefinitionError as error:
        with suppress(Bn3dlabError):
            usual = operator.reshaped(case, operator.default_shape or (*[4] * (len(case.shape) - 1), 256))
            BoundKernel(operator, usual, kernel.backend).launcher(config)
            return Finding("tiling", error.file, error.line, str(error))
        raise


def _require_defined(trial: Trial, checker: Checker) -> None:
    """Raises BeyondDomain if all that is wrong is NaN where our values left a function's domain.

    A project's golden may clamp only to tame its own test data. But the kernel may also have forgotten to.
    """
    operator, case = checker.operator, trial.case
    if trial.distribution == "ordinary" or not isinstance(operator, Project):
        return
    if operator.excuse_clamped(case, checker.inputs, checker.outputs) and checker.verdict().passed:
        raise BeyondDomain(
            "The kernel gives NaN where the golden clamps an input to its function's domain, on "
            f'"{trial.distribution}" inputs of {case}. If the kernel must clamp too, give `golden` in op.py, and this '
            "is a fault. If not, list there the values that it must take: `distributions=[...]`."
        )


def judge_kernel(
    operator: Operator,
    trial: Trial,
    accepts: Accepts | None = None,
    progress: bool = False,
    dump: reader.Dump | None = None,
) -> Report:
    """Runs the kernel, on the dump's inputs if there is one, and returns the whole report."""
    kernel, config = trial.bind(operator)
    if dump is None:
        checker, judged = trial.checker(kernel, accepts), "The operator's own kernel, on seeded inputs"
    else:
        checker = Checker(kernel, dump.inputs, formats.empty)
        judged = f"The operator's own kernel, on the dump's inputs, from {dump.source}"
    if isinstance(launch := _launch_or_fault(kernel, config), Finding):
        return failed_with(launch, trial.case, kernel.backend.name, kernel.backend.chip)
    report = checker.report(config, progress, dump.notes if dump else (), launch)
    if not (report.passed or report.side_effects):
        _require_defined(trial, checker)
    _name_own_tiles(report, kernel, config, checker.inputs)
    return replace(report, operator=None, judged=judged, warnings=[*kernel.warnings(config), *report.warnings])


def _name_own_tiles(report: Report, kernel: BoundKernel, config: Config, inputs: Arrays) -> None:
    """Names the wrong tiles and cores from the copies that the emulator sees."""
    failed = {name: measures for name, measures in report.outputs.items() if measures.wrong_runs}
    emulated = kernel.backend.model() or kernel.backend
    if not failed or report.stray_writes or not isinstance(emulated, Sim):
        return
    # Where a kernel stores may depend on its data. But a card's case can be too large to emulate with values.
    data = inputs if emulated is kernel.backend else None
    with suppress(Bn3dlabError):  # a card's kernel may use what the emulator lacks, and its verdict must survive that
        trace = trace_kernel(BoundKernel(kernel.operator, kernel.case, emulated), config, data, timeline=True)
        blocks = max((launch.blocks for launch in trace.run.launches), default=0)
        for name, measures in failed.items():
            measures.tiling = places.stored_tiles(measures.places, trace.owners[name][1], blocks)


def _findings_of(verdict: Verdict) -> tuple[Finding, ...]:
    if verdict.side_effects:
        return (Finding(STRAY_WRITE, "", 0, verdict.reason),)
    # Where fp32 itself loses the class and the options ask for no repair, the kernel has done as it was told.
    for errors in verdict.outputs.values():
        errors.wrong_class -= errors.unrepaired
        errors.unrepaired = 0
    return () if verdict.passed else (Finding(WRONG_VALUES, "", 0, verdict.reason),)


def judge_addresses(operator: Operator, trial: Trial) -> Report:
    """Runs a huge case with no values."""
    kernel, config = trial.bind(operator)
    try:
        return addresses.check(kernel, config)
    except HostFault as error:
        return failed_with(Finding("tiling", error.file, error.line, str(error)), trial.case, *trial.target)


def outcome_of(operator: Operator, trial: Trial, accepts: Accepts | None = None) -> Outcome:
    """Runs the kernel in a search, and tells only whether it fails, and what code it reaches."""
    kernel, config = trial.bind(operator)
    checker = trial.checker(kernel, accepts)
    if isinstance(launch := _launch_or_fault(kernel, config), Finding):
        if isinstance(trial.case, ProjectCase) and not operator.unproven:
            operator.unjudged(trial.case, checker.inputs)  # raises if the golden takes no such call either
        return Outcome((launch,))
    counted = launch.library if is_counting() and isinstance(launch, EmulatedLaunch) else None
    if counted:
        coverage.take(counted)
    findings: tuple[Finding, ...] = ()
    try:
        checker.run(launch)
    except HazardError as error:
        findings = tuple(error.findings)
        # With no golden, nothing says that the data are valid.
        if operator.unproven and findings[0].message.startswith("An assertion"):
            raise Infeasible(f"The kernel refuses its inputs: give `inputs` in op.py. {findings[0]}") from None
    covered = coverage.take(counted) if counted else None
    ran = Outcome(findings, covered=covered, accepted=tuple(checker.accepted))
    if findings:
        return ran
    # The exact limits take dozens of runs of a golden. Small cases hold the kernel to them.
    if (
        operator.size_of(trial.case) > EXACT_ELEMENTS
        and trial.distribution == "ordinary"
        and checker.is_plainly_right()
    ):
        return ran
    verdict = checker.verdict()
    findings, units = _findings_of(verdict), max((e.max_units for e in verdict.outputs.values()), default=0)
    if findings:
        _require_defined(trial, checker)
    measures = ("max_units", "over_limit", "wrong_class", "wrong_bits")
    wrong = {name: errors for name, errors in verdict.outputs.items() if errors.faults()}
    sizes = {f"{name} {measure}": float(getattr(own, measure)) for name, own in wrong.items() for measure in measures}
    return replace(ran, findings=findings, units=units, errors=sizes)
