"""Checks a huge case on its addresses alone, for offsets and counts that wrap."""

import math
from contextlib import suppress

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import EmulatedLaunch
from bn3dlab.core.case import Case, Config, Shape, numpy_dtype
from bn3dlab.core.errors import DefinitionError, Infeasible, InputError, NotJudged
from bn3dlab.emulator import CHIPS, Finding, Run
from bn3dlab.emulator.results import Gap
from bn3dlab.operators import Operator
from bn3dlab.own_kernel.growth import small_shapes
from bn3dlab.precision.report import Report
from bn3dlab.toolchain.source_lines import is_users

_PAST = 17 / 16  # so the last of 17 or more cores starts beyond the wrap
_MAY_BE_STEERED = "is too large to run with values, and data may steer the kernel's addresses."
_SPARE_SHARE = 1 / 64  # of an input may go unread, as the rows that fill no window do


def shapes(operator: Operator, example: Case, chip: str) -> list[Shape]:
    """Returns shapes like the example's that are just past the sizes at which 32 bits wrap, and that fit a card."""
    if not example.elements:
        return []
    most = CHIPS[chip].gm_bytes * example.elements / max(operator.bytes_moved(example), 1)
    # A kernel that refuses the largest, for its 32-bit count, may still wrap a signed offset or one in bytes.
    wraps = dict.fromkeys([2**32, 2**31, 2**32 // example.item_bytes, 2**31 // example.item_bytes])
    sizes = [size * _PAST for size in wraps if size * _PAST <= most]

    def grown(axis: int, size: float, shape: Shape = example.shape) -> Shape:
        axes = list(shape)
        axes[axis] *= math.ceil(size / math.prod(shape))
        return tuple(axes)

    # Only the start of a long block runs. With some rows, but not millions, a walk down a column reaches the wrap.
    taller = grown(0, 64 * example.elements)
    along_last = [grown(-1, size, shape) for size in sizes[:1] for shape in (example.shape, taller)]
    # A count that wraps is then small, so every block runs to its end, however small the tiles, and leaves a gap.
    barely = [2**32 + 1] if sizes and sizes[0] > 2**32 else []
    return [*dict.fromkeys([*(grown(0, size) for size in [*sizes[:1], *barely, *sizes[1:3]]), *along_last])]


def _small_runs(kernel: BoundKernel, config: Config | None, overflows: bool = False) -> list[Run]:
    """Surveys the same call at small shapes, to show what the kernel does by design."""
    runs = []
    first, *_, last = small_shapes(kernel.case.shape)
    for shape in (first, last):
        with suppress(InputError):
            small = BoundKernel(kernel.operator, kernel.operator.reshaped(kernel.case, shape), kernel.backend)
            variant = small.tiler.variant(config if config and small.tiler.allows(config) else small.tiler.default)
            runs.append(EmulatedLaunch(variant, str(kernel.backend.chip), overflows).survey())
    return runs


def _suspect_gaps(kernel: BoundKernel, run: Run) -> list[Gap]:
    """Returns the gaps in the outputs that are to be stored, and the wide ones in the inputs that are read."""
    operator, buffers = kernel.operator, kernel.operator.buffers(kernel.case)
    exempt = {*kernel.tiler.initial, *operator.unwritten_tensors(kernel.case)}

    def is_suspect(gap: Gap) -> bool:
        buffer = buffers[gap.region]
        if gap.of_stores:
            return buffer.is_output and buffer.name not in exempt
        return not buffer.is_output and _SPARE_SHARE * buffer.nbytes < gap.nbytes < buffer.nbytes

    return [gap for gap in run.gaps if is_suspect(gap)]


def _gap_finding(kernel: BoundKernel, gap: Gap) -> Finding:
    buffer = kernel.operator.buffers(kernel.case)[gap.region]
    size = numpy_dtype(buffer.dtype).itemsize
    kind, verb = ("unstored", "stores") if gap.of_stores else ("unread", "loads")
    message = (
        f"Nothing {verb} {gap.nbytes // size:,} of the {buffer.nbytes // size:,} elements of {buffer.name}, the first "
        f"being element {gap.first // size:,}. At small shapes the kernel {verb} them all, so look for a count or an "
        "offset that has too few bits, in the kernel or in its tiling."
    )
    return Finding(kind, gap.file, gap.line, message)


def _unexplained(kernel: BoundKernel, config: Config, run: Run) -> list[Finding]:
    """Returns the survey's findings, or else its first gap that small cases do not have."""
    is_whole = all(survey.finished == survey.blocks for survey in run.surveys)
    gaps = _suspect_gaps(kernel, run) if is_whole else []
    if not (run.findings or gaps):
        return []
    small = _small_runs(kernel, config)
    if any(survey.reads_values for survey in run.surveys) and (not small or any(each.findings for each in small)):
        raise NotJudged(f"{kernel.case} {_MAY_BE_STEERED}")
    if not (small or run.findings):
        raise NotJudged(f"{kernel.case} leaves part of a tensor alone, and no small case shows that to be a fault.")
    by_design = {(gap.region, gap.of_stores) for each in small for gap in each.gaps}
    gaps = [gap for gap in gaps if (gap.region, gap.of_stores) not in by_design]
    # A wrong address leaves a gap too, and an unstored output an unread input.
    return run.findings or [_gap_finding(kernel, gap) for gap in sorted(gaps, key=lambda gap: not gap.of_stores)[:1]]


def _findings(kernel: BoundKernel, config: Config, run: Run) -> list[Finding]:
    """Returns the faults, after the signed overflows that may have caused them."""
    if not (found := _unexplained(kernel, config, run)):
        return []
    found = [*_overflows(kernel, config), *found]
    # Where an index or a count was read as 0, only a wrap is surely the kernel's own.
    if any(survey.steered for survey in run.surveys) and not any(each.kind == "overflow" for each in found):
        raise NotJudged(f"{kernel.case} {_MAY_BE_STEERED}")
    return found


def _overflows(kernel: BoundKernel, config: Config) -> list[Finding]:
    """Returns the signed overflows that only the huge case has. A hash has them at any size."""
    run = EmulatedLaunch(kernel.tiler.variant(config), str(kernel.backend.chip), overflows=True).survey()
    found = [each for each in run.findings if each.kind == "overflow" and "signed" in each.message]
    small = _small_runs(kernel, config, overflows=True) if found else []
    harmless = {(finding.file, finding.line) for each in small for finding in each.findings}
    return [each for each in found if is_users(each.file) and (each.file, each.line) not in harmless]


def check(kernel: BoundKernel, config: Config) -> Report:
    """Runs the kernel with no values. The report passes if its addresses show no fault, and its note says what ran.

    Raises Infeasible if the kernel refuses the case, and NotJudged where addresses alone cannot tell.
    """
    operator, case, chip = kernel.operator, kernel.case, str(kernel.backend.chip)
    if operator.bytes_moved(case) > CHIPS[chip].gm_bytes:
        raise Infeasible(f"The tensors of {case} do not fit the {CHIPS[chip].gm_bytes >> 30} GiB of an {chip}.")
    try:
        run = EmulatedLaunch(kernel.tiler.variant(config), chip).survey()
    except DefinitionError as error:  # as when a parameter cannot hold its argument
        raise Infeasible(f"{case} cannot be launched. {error}") from None
    findings = _findings(kernel, config, run)
    if not findings and any(survey.simt for survey in run.surveys):
        raise NotJudged(f"{case} is too large to run with values, and SIMT threads are not run on addresses alone.")
    blocks, finished = (sum(getattr(survey, name) for survey in run.surveys) for name in ("blocks", "finished"))
    extent = (
        "every block" if finished == blocks else f"{finished} of {blocks} blocks whole, and the start of the others"
    )
    note = f"Only addresses were checked, with no values and no order of the pipes. It ran {extent}."
    if any(survey.reads_values for survey in run.surveys):
        note += " Each scalar that the kernel read was 0."
    reasons = ["\n".join(str(each) if each.line else each.message for each in findings)] if findings else []
    return Report(case, "sim", {}, reasons, chip, notes=[note], findings=findings, warnings=run.warnings)
