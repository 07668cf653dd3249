"""`check`: judges a kernel on seeded inputs, or judges the outputs in a dump."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bn3dlab import backends, workspace
from bn3dlab.checks import gate
from bn3dlab.checks.search import search
from bn3dlab.checks.trial import Trial, failed_with, judge_addresses, judge_kernel
from bn3dlab.core.case import Case
from bn3dlab.core.errors import Bn3dlabError, Infeasible, InputError, NotJudged, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.dumps import reader
from bn3dlab.emulator import CHIPS
from bn3dlab.operators import Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision import places
from bn3dlab.precision.checker import examine
from bn3dlab.precision.report import Report
from bn3dlab.projects import discovery
from bn3dlab.worker.idle import close_workers
from bn3dlab.worker.isolation import KernelDied, isolated
from bn3dlab.worker.limits import Limits, require_fit

ONLY_NAMED = "Only this case was tried. With no case named, `check` searches for one that fails."


@dataclass(frozen=True)
class _Request:
    """The arguments of `check`, apart from the operator, the dump and the limits."""

    shape: Any
    dtype: Any
    layout: str | None
    options: dict[str, Any]
    backend: str
    chip: str | None
    config: Mapping[str, Any] | str | None
    distribution: str | None
    seed: int
    tile: int | None
    cores: int | None
    progress: bool

    def keywords(self) -> dict[str, Any]:
        named = {name: value for name, value in vars(self).items() if name not in ("options", "progress")}
        return named | self.options

    def trial(self, case: Case) -> Trial:
        distribution = "ordinary" if self.distribution is None else self.distribution
        return Trial(case, self.backend, self.chip, self.config, distribution, self.seed)

    def read(self, operator: Operator, tensors: Any) -> reader.Dump:
        return reader.read(operator, tensors, self.shape, self.dtype, {"layout": self.layout, **self.options})


@recorded(lambda report: report.reason)
def check(
    operator: Any,
    *others: Any,
    tensors: workspace.PathLike | Mapping[str, Any] | None = None,
    shape: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    distribution: str | None = None,
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, Any] | str | None = None,
    seed: int = 0,
    budget: int | None = None,
    progress: bool = True,
    tile: int | None = None,
    cores: int | None = None,
    require_outputs: bool | None = None,
    timeout: float | None = None,
    memory_limit: float | None = None,
    baseline: workspace.PathLike | None = None,
    write_baseline: workspace.PathLike | None = None,
    sarif: workspace.PathLike | None = None,
    changed_since: str | None = None,
    **options: Any,
) -> Any:
    """Searches for a case on which the kernel fails, or judges it on `shape`, or judges the result in `tensors`.

    The search runs `budget` cases, and holds fixed the dtype, layout, options, chip, config and distribution that are
    given. With a budget, `shape` is where it starts. Its report is that of the first fault, or of the default case,
    with `faults`, `cases_run` and `coverage` besides. `shape="default"` names the case that `trace` and `tune` take
    when they are given no shape.

    `tensors` is a mapping, a .npz, .safetensors or .pt file, or a folder of .npy or .bin files. It holds the inputs,
    named as the operator's arguments, and all your kernel's outputs. With `require_outputs=False` it may lack some;
    if it has none, as a dump from `nn.capture` has not, the operator's own kernel is judged on its inputs.
    Raw .bin files need `shape` and `dtype`. `distribution` is as in `make_inputs`, and `config` as in a call.
    `tile`, in elements, and `cores` describe the tiling of a dump's kernel, so that the wrong tiles can be named.

    The kernel runs in a worker process. If it crashes, runs for over `timeout` seconds (60 for a small case) or takes
    over `memory_limit` MiB, the report fails and names its last line. On sim, a finding of the emulator raises
    HazardError, whose `report` has the verdict on that run's values.

    With several operators, a folder of projects, or any of `baseline`, `write_baseline`, `sarif` and `changed_since`,
    each operator is searched in a process of its own. The report then has a row for each in `operators`.
    """
    is_named = any(each is not None for each in (tensors, shape, options.get("testcase"), tile))
    operator = [operator, *others] if others else operator
    flags = gate.Flags(baseline, write_baseline, sarif, changed_since)
    if gate.is_asked(operator, is_named, flags):
        if any(each is not None for each in (tensors, tile, cores, require_outputs)):
            raise InputError("A dump or a tile goes with one operator, and with no baseline or SARIF log.")
        setting = {"shape": shape, "dtype": dtype, "layout": layout, "distribution": distribution, **options}
        run = {"backend": backend, "chip": chip, "config": config, "seed": seed, "budget": budget}
        return gate.check(operator, setting | run | {"timeout": timeout, "memory_limit": memory_limit}, flags, progress)
    operator = discovery.find(operator)
    shape = None if isinstance(shape, str) and shape == "default" else shape
    if budget is not None and (tensors is not None or tile is not None):
        raise InputError("A search draws its own cases, so give a budget without a dump or a tile.")
    if tensors is not None and distribution is not None:
        raise InputError("Give tensors or a distribution, not both: a dump brings its own inputs.")
    if require_outputs and tensors is None:
        raise InputError("Give the dump (--tensors) whose outputs are required.")
    if cores is not None and tile is None:
        raise InputError("Give the elements in a tile (--tile) with the number of cores.")
    tile = None if tile is None else whole_number("tile", tile, 1)
    cores = None if cores is None else whole_number("cores", cores, 1, 65535)
    config = dict(config) if isinstance(config, Mapping) else config
    request = _Request(shape, dtype, layout, options, backend, chip, config, distribution, seed, tile, cores, progress)

    def in_worker(case: Case, dump: reader.Dump | workspace.PathLike | None) -> Report:
        limits = Limits.of(operator.size_of(case), timeout, memory_limit)
        chips = backends.chips_for(operator, backend, chip)

        def on_chip(each: str | None) -> Report:
            try:
                report = isolated(limits, _judge, operator, case, dump, replace(request, chip=each), limits)
            except KernelDied as death:
                return failed_with(death.finding, case, death.backend or backend, each or chips[0])
            if report.stray_writes:
                close_workers()  # their memory can no longer be trusted
            return report

        return (
            on_chip(chip) if len(chips) == 1 else _on_each([c for c in chips if c in operator.chips_of(case)], on_chip)
        )

    if budget is not None or not is_named:
        starts = [operator.case(shape, dtype, layout, **options)] if is_named else []
        keywords = {
            name: value
            for name, value in request.keywords().items()
            if name not in ("shape", "tile", "cores", "testcase")
        }
        keywords |= {"timeout": timeout, "memory_limit": memory_limit}
        return search(operator, starts, budget=budget, progress=progress, **keywords)
    if tensors is None:
        report = in_worker(operator.case(shape, dtype, layout, **options), None)
        report = replace(report, notes=[*report.notes, ONLY_NAMED]) if report.passed else report
    else:
        dump = request.read(operator, tensors)
        _require_outputs(dump, require_outputs)
        if dump.outputs and not operator.unproven:  # with no golden, the reference is a run of the kernel
            report = _judge_dump(operator, dump, request)
        else:  # a file is mapped again, since it may be larger than the memory
            report = in_worker(dump.case, dump if isinstance(tensors, Mapping) else tensors)
    asked = {"require_outputs": require_outputs, "timeout": timeout, "memory_limit": memory_limit}
    report = replace(report, operator=operator, asked=request.keywords() | asked)
    if report.passed and operator.unproven:
        done = "was read, but" if report.backend == DUMP else "ran with no finding, but"
        raise NotJudged(f"{report.case} {done} cannot be judged. {operator.unproven}")
    report.require_no_hazard()
    return report


def _on_each(chips: Sequence[str | None], on_chip: Callable[[str | None], Report]) -> Report:
    """Returns the first report that fails, or else the first, with a note of what happened on each other chip."""
    reports, errors = [], {}
    for chip in chips:
        try:
            reports.append(on_chip(chip))
        except Bn3dlabError as error:
            errors[chip] = error
    if not reports:
        raise min(errors.values(), key=lambda error: isinstance(error, Infeasible))
    shown = min(reports, key=lambda report: report.passed)
    for chip, problem in errors.items():
        if shown.passed and not isinstance(problem, Infeasible):  # a chip may refuse a case, but not go unchecked
            raise NotJudged(f"{shown.case} could not be checked on {chip}. Name a chip to check it alone. {problem}")
    others = [replace(report, judged="").headline for report in reports if report is not shown]
    return replace(shown, notes=[*others, *(f"Not run on {chip}: {e}" for chip, e in errors.items()), *shown.notes])


def _require_outputs(dump: reader.Dump, required: bool | None) -> None:
    if required is None:
        required = bool(dump.outputs) or not dump.is_capture
    if required and dump.lacking:
        other = "judge the outputs that it has" if dump.outputs else "run the operator's own kernel on its inputs"
        raise InputError(
            f"{dump.source} lacks {', '.join(dump.lacking)}, and every output is required. To {other}, give "
            "--no-require-outputs (require_outputs=False in Python)."
        )


def _judge(
    operator: Operator, case: Case, dump: reader.Dump | workspace.PathLike | None, request: _Request, limits: Limits
) -> Report:
    """Runs in the worker. The report leaves without the operator, which the caller has."""
    if dump is None and operator.is_huge(case) and _is_for_addresses(operator, case, request):
        report = judge_addresses(operator, request.trial(case))
        if report.passed:
            raise NotJudged(f"{case} is too large to run with values, and has no wrong address. {report.notes[0]}")
        return report
    if dump is None:
        require_fit(operator, case, limits.nbytes)
    elif not isinstance(dump, reader.Dump):
        dump = request.read(operator, dump)
    if dump and dump.outputs:
        return replace(_judge_dump(operator, dump, request), operator=None)
    return replace(_judge_kernel(operator, case, dump, request), operator=None)


def _is_for_addresses(operator: Operator, case: Case, request: _Request) -> bool:
    """Tells whether a huge case would run on the emulator, and fits a card."""
    if operator.bytes_moved(case) > max(chip.gm_bytes for chip in CHIPS.values()):
        return False
    return backends.kernel_for(operator, case, request.backend, request.chip).backend.name == "sim"


def _judge_dump(operator: Operator, dump: reader.Dump, request: _Request) -> Report:
    notes = list(dump.notes)
    if (request.backend, request.chip, request.config) != ("auto", None, None):
        notes.append("The dump has outputs of its own, so no back end was run.")
    report = examine(operator, dump.case, DUMP, dump.inputs, dump.outputs, request.progress)
    if request.tile is not None:
        _name_given_tiles(report, request.tile, request.cores)
    return replace(report, notes=[*notes, *report.notes], judged=f"The dump's own outputs, from {dump.source}")


def _judge_kernel(operator: Operator, case: Case, dump: reader.Dump | None, request: _Request) -> Report:
    report = judge_kernel(operator, request.trial(case), progress=request.progress, dump=dump)
    if request.tile is not None:
        _name_given_tiles(report, request.tile, request.cores)
    return report


def _name_given_tiles(report: Report, tile: int, cores: int | None) -> None:
    """Names the wrong tiles of the largest outputs. A smaller one, such as a sum over rows, is tiled in another way."""
    largest = max((measures.elements for measures in report.outputs.values()), default=0)
    for measures in report.outputs.values():
        if measures.wrong_runs and measures.elements == largest:
            measures.tiling = places.given_tiles(measures.places, measures.elements, tile, cores)
