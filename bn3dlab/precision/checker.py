"""Runs a kernel and judges what it wrote: for the tuner by the verdict alone, and for `check` with a whole report."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.backends.base import Launch
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import EmulatedLaunch, hazard_error
from bn3dlab.core.case import Array, Arrays, Case, Config, Shape, numpy_dtype
from bn3dlab.core.errors import HazardError, NotJudged
from bn3dlab.core.progress import progress_bar
from bn3dlab.core.text import counted
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator
from bn3dlab.own_kernel.golden import GoldenOperator
from bn3dlab.precision import origins, places
from bn3dlab.precision.diagnosis import NAN, UNWRITTEN, Relaunch, diagnose
from bn3dlab.precision.extents import require_goldens_shapes
from bn3dlab.precision.measures import Measures
from bn3dlab.precision.report import Report
from bn3dlab.precision.verdict import Errors, Verdict, judge

EXACT_ELEMENTS = 1 << 14  # so small a case is always held to the exact limits
_PROGRESS_ELEMENTS = 1 << 22  # a smaller check is over before a bar could be read
_MARGIN_BYTES = 4096
_UNTOUCHED = 0xA5
Accepts = Callable[[Finding], bool]  # tells whether a baseline lists a finding


def _checksum(array: Array) -> tuple[int, bytes]:
    """Sums the bytes at the speed of memory: a CRC would take longer than the trial."""
    data = array.reshape(-1).view(np.uint8)
    whole = data.size // 8 * 8
    return int(data[:whole].view(np.uint64).sum()), data[whole:].tobytes()


class Checker:
    """The tensors of one case, shared by all the configurations that are tried on it.

    Every tensor lies between margins. A store through a raw pointer that just misses a tensor then shows, where it
    would damage the heap and crash at some later time or never. `empty` makes their room.
    If the inputs are `hard`, elements that have no one right answer are not judged.
    """

    def __init__(
        self,
        kernel: BoundKernel,
        inputs: Arrays,
        empty: Callable[[Shape, Any], Array] = np.empty,
        hard: bool = False,
        accepts: Accepts | None = None,
    ) -> None:
        self._hard = hard
        self._accepts = accepts
        self.accepted: list[Finding] = []  # of the last run
        self.kernel = kernel
        self.operator = kernel.operator
        self._rooms: list[tuple[str, Array]] = []

        def between_margins(name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
            room = empty((math.prod(shape) * dtype.itemsize + 2 * _MARGIN_BYTES,), np.uint8)
            room[:_MARGIN_BYTES] = room[-_MARGIN_BYTES:] = _UNTOUCHED
            self._rooms.append((name, room))
            return room[_MARGIN_BYTES:-_MARGIN_BYTES].view(dtype.newbyteorder("=")).reshape(shape)

        self.inputs = {name: between_margins(name, array.shape, array.dtype) for name, array in inputs.items()}
        for name, array in inputs.items():
            self.inputs[name][...] = array
        specs = self.operator.output_specs_from(kernel.case, self.inputs)
        self.outputs = {name: between_margins(name, s.shape, numpy_dtype(s.dtype)) for name, s in specs.items()}
        self.arrays = [*self.inputs.values(), *self.outputs.values()]
        self._checksums = {name: _checksum(array) for name, array in self.inputs.items()}
        self._passed: dict[str, tuple[bytes, Errors]] = {}

    def run(self, launch: Launch) -> None:
        """Launches once on blanked outputs. Raises HazardError on a finding that is not accepted."""
        self.accepted = []
        try:
            self.kernel.run(launch, self.inputs, self.outputs)
        except HazardError as error:
            findings = [*map(self.kernel.at_entry, error.findings)]
            self.accepted = [*filter(self._accepts, findings)] if self._accepts else []
            if others := [finding for finding in findings if finding not in self.accepted]:
                raise hazard_error(others, self.kernel.case) from None
        self.operator.settle(self.kernel.case, self.outputs)

    def _stray_writes(self) -> list[str]:
        found = []
        for name, room in self._rooms:
            if (room[:_MARGIN_BYTES] != _UNTOUCHED).any():
                found.append(f"The kernel wrote before the start of {name}")
            if (room[-_MARGIN_BYTES:] != _UNTOUCHED).any():
                found.append(f"The kernel wrote past the end of {name}")
        return found

    def _side_effects(self) -> Sequence[str]:
        changed = [name for name, array in self.inputs.items() if _checksum(array) != self._checksums[name]]
        return [*self._stray_writes(), *(f"The kernel wrote to its input {name}" for name in changed)]

    def _excuse(self) -> list[str]:
        """Returns a note on the elements that are not judged. Raises NotJudged if that leaves none."""
        count = self.operator.excuse(self.kernel.case, self.inputs, self.outputs) if self._hard else 0
        why = "on these inputs fp32 arithmetic has no one right answer"
        if count and count == sum(output.size for output in self.outputs.values()) and not self._side_effects():
            raise NotJudged(f"{self.kernel.case} cannot be judged: {why}.")
        return [f"{counted(count, 'element')} passed unjudged: {why} there."] if count else []

    def is_plainly_right(self) -> bool:
        case = self.kernel.case
        return not self._side_effects() and self.operator.is_plainly_right(case, self.inputs, self.outputs)

    def verdict(self) -> Verdict:
        """Judges the last run. Raises NotJudged if it passes with nothing finite compared."""
        self._excuse()
        # Most configurations give the same bits, and comparing those is far cheaper than the reference.
        case, backend = self.kernel.case, self.kernel.backend.name
        bits = {name: output.tobytes() for name, output in self.outputs.items()}
        known = {name: errors for name, (before, errors) in self._passed.items() if before == bits[name]}
        fresh = {name: output for name, output in self.outputs.items() if name not in known}
        side_effects = self._side_effects()
        judged = judge(self.operator, case, backend, self.inputs, fresh, Errors) if fresh else {}
        if not side_effects:
            self._passed |= {name: (bits[name], errors) for name, errors in judged.items() if not errors.faults()}
        verdict = Verdict(case, backend, known | judged, side_effects, self.kernel.backend.chip)
        verdict.require_judged(self.inputs)
        return verdict

    def _relaunch(self, launch: Launch, name: str, offsets: Array, filling: Array) -> Array:
        flat = self.outputs[name].reshape(-1)
        judged = flat[offsets]
        self.kernel.blank(self.inputs, self.outputs)
        flat[offsets] = filling
        with suppress(HazardError):  # the first launch has reported it
            self.kernel.backend.run(launch, self.arrays)
        after, flat[offsets] = flat[offsets], judged
        return np.asarray(after)

    def report(
        self, config: Config, progress: bool = False, notes: Sequence[str] = (), launch: Launch | None = None
    ) -> Report:
        """Runs the configuration, and reports on its values and on the emulator's findings."""
        kernel = self.kernel
        launch = launch or kernel.launcher(config)
        hazard = None
        try:
            self.run(launch)
        except HazardError as error:
            hazard = error
        else:
            notes = [*notes, *self._excuse()]
        side_effects = self._side_effects()
        again = partial(self._relaunch, launch)
        report = _measure(self.operator, kernel.case, kernel.backend.name, self.inputs, self.outputs, progress, again)
        notes = [*notes, *(self.operator.notes if hazard else report.notes), *kernel.notes]
        report = replace(report, side_effects=side_effects, notes=notes, stray_writes=bool(self._stray_writes()))
        warnings = launch.warnings if isinstance(launch, EmulatedLaunch) else ()
        report = replace(report, chip=kernel.backend.chip, warnings=warnings)
        if side_effects:  # the reference came from inputs that the kernel had changed, so any likeness misleads
            report = replace(report, diagnosis={})
            for measures in report.outputs.values():
                measures.wrong_values = {}
        if (hazard or not report.passed) and not report.stray_writes:
            require_goldens_shapes(kernel, config, self.inputs)
        if hazard:
            return replace(report, side_effects=[str(hazard), *report.side_effects], findings=hazard.findings)
        report.require_judged(self.inputs)
        return report


def _locate(case: Case, output: Array, measures: Measures) -> None:
    names = [f"axis {axis} =" for axis in range(output.ndim)]
    if output.shape == case.shape and len(case.layout) == output.ndim > 2:
        names = [f"{letter} =" for letter in case.layout]
    elif output.ndim == 2:
        names = ["row", "column"]
    runs, total = measures.places.runs()
    measures.wrong_elements, measures.wrong_runs, measures.wrong_runs_total = measures.places.count, runs, total
    measures.pattern = places.pattern(measures.places, runs, total, output, names)


def examine(operator: Operator, case: Case, backend: str, inputs: Arrays, outputs: Arrays, progress: bool) -> Report:
    """Reports on outputs that were made elsewhere."""
    report = _measure(operator, case, backend, inputs, outputs, progress, None)
    report.require_judged(inputs)
    return report


def _measure(
    operator: Operator,
    case: Case,
    backend: str,
    inputs: Arrays,
    outputs: Arrays,
    progress: bool,
    relaunch: Relaunch | None,
) -> Report:
    total = sum(output.size for output in outputs.values())
    wanted = progress and case.elements >= _PROGRESS_ELEMENTS
    bar: Any = progress_bar(range(total), "element", wanted, desc="check", unit_scale=True)
    with np.errstate(all="ignore"), bar:
        measured, steps = judge(operator, case, backend, inputs, outputs, Measures, bar.update), {}
        for name, measures in measured.items():
            if measures.places.count and measures.faults():
                _locate(case, outputs[name], measures)
            if operator.numerics.steps(case) and name not in operator.numerics.summed:
                origins.explain(operator, case, inputs, name, measures)
                steps[name] = origins.breakdown(operator, case, inputs, name, outputs[name].dtype)
        diagnosis = diagnose(operator, case, inputs, outputs, measured, relaunch)
    why = "op.py declares it unwritten, an attribute turns it off, or the project's golden returns None for it"
    why = "the kernel leaves it alone, and no golden says that it may not" if operator.unproven else why
    notes = [f"{name} is not judged: {why}." for name in operator.unjudged(case, inputs)]
    for name, measures in measured.items():
        if not measures.compared:
            if not measures.faults():
                notes.append(f"Nothing finite was compared in {name}: only its NaN and Inf are judged.")
        elif not measures.nonzero:
            other = "Try another --seed, --distribution or --testcase, or other `inputs` in op.py."
            notes.append(f"The reference of {name} is all zeros, which a wrong kernel can give too. {other}")
        # An atomic add to the NaN that an output is filled with gives NaN.
        blank = measures.wrong_values.keys() & {UNWRITTEN, NAN} and measures.wrong_elements > measures.elements / 2
        if blank and isinstance(operator, GoldenOperator):
            notes.append(operator.advice(name))
    notes += operator.notes
    return Report(case, backend, measured, notes=notes, steps=steps, diagnosis=diagnosis, operator=operator)
