"""Judges what a kernel wrote: quickly for the tuner, and in full for `check`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bn3dlab import backends, operators
from bn3dlab.backends.base import Launch
from bn3dlab.backends.kernel import Kernel
from bn3dlab.core import workspace
from bn3dlab.core.case import DTYPES, Arrays, Case
from bn3dlab.core.errors import InputError, whole_number
from bn3dlab.core.progress import progress_bar
from bn3dlab.operators.base import Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision import mistakes, origins
from bn3dlab.precision.dumps import fitting as dumps
from bn3dlab.precision.dumps.mapped import Mapped
from bn3dlab.precision.measures import measure
from bn3dlab.precision.report import Report
from bn3dlab.precision.verdict import Verdict, judge
from bn3dlab.tuning import table

_PROGRESS_ELEMENTS = 1 << 22  # a smaller check is over before a bar could be read


def run_once(kernel: Kernel, launch: Launch, inputs: Arrays, outputs: Arrays) -> None:
    for output in outputs.values():
        output.fill(np.nan)  # else an element that is never written could keep an earlier launch's right value
    kernel.backend.run(launch, [*inputs.values(), *outputs.values()])


class Checker:
    """The tensors of one case, shared by all the configurations that are tried on it."""

    def __init__(self, kernel: Kernel, seed: int) -> None:
        self.kernel = kernel
        self.operator = kernel.operator
        self.inputs = self.operator.make_inputs(kernel.case, whole_number("seed", seed, 0))
        self.outputs = self.operator.make_outputs(kernel.case)
        self.arrays = [*self.inputs.values(), *self.outputs.values()]
        self._passed: tuple[Verdict, list[bytes]] | None = None

    def check(self, launch: Launch) -> Verdict:
        run_once(self.kernel, launch, self.inputs, self.outputs)
        return self.judge_outputs()

    def judge_outputs(self) -> Verdict:
        # Most configurations give the same bits, and comparing those is far cheaper than the reference.
        bits = [output.tobytes() for output in self.outputs.values()]
        if self._passed and self._passed[1] == bits:
            return self._passed[0]
        case, backend = self.kernel.case, self.kernel.backend.name
        verdict = judge(case, backend, self.operator.expect(case, self.inputs, backend), self.outputs)
        if verdict.passed:
            self._passed = verdict, bits
        return verdict


def examine(operator: Operator, case: Case, backend: str, inputs: Arrays, outputs: Arrays, progress: bool) -> Report:
    total = sum(output.size for output in outputs.values())
    wanted = progress and case.elements >= _PROGRESS_ELEMENTS
    bar: Any = progress_bar(range(total), "element", wanted, desc="check", unit_scale=True)
    with np.errstate(all="ignore"), bar:
        measured, steps = measure(operator, case, backend, inputs, outputs, bar.update), {}
        for name, measures in measured.items():
            if operator.numerics.steps(case) and name not in operator.numerics.summed:
                origins.explain(operator, case, inputs, name, measures)
                steps[name] = origins.breakdown(operator, case, inputs, name, outputs[name].dtype)
        return Report(case, backend, measured, steps, mistakes.diagnose(operator, case, inputs, outputs, measured))


def check(
    operator: Any,
    *,
    tensors: workspace.PathLike | Mapping[str, Any] | None = None,
    shape: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    distribution: str | None = None,
    backend: str = "auto",
    chip: str | None = None,
    config: Mapping[str, int] | str | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Judge a result against float64: our kernel's on seeded inputs of `shape`, or the one in `tensors`.

    `tensors` is a mapping, a .npz, .safetensors or .pt file, or a folder of .npy or .bin files. It holds the inputs,
    named as the operator's arguments, and your kernel's outputs; without those our kernel is judged. Raw .bin files
    need `shape` and `dtype`. `distribution` is as in `make_inputs`, and `config` as in an operator call.
    """
    found = operators.find(operator)
    if tensors is None and shape is None:
        raise InputError("Give a dump to judge (--tensors), or a shape for seeded inputs (--shape).")
    if tensors is not None and distribution is not None:
        raise InputError("Give tensors or a distribution, not both: a dump brings its own inputs.")
    with Mapped() as mapped:
        if tensors is None:
            dump, case = None, found.case(shape, "fp32" if dtype is None else dtype, layout, **options)
        else:
            dump = dumps.read(found, tensors, shape, dtype, {"layout": layout, **options}, mapped)
            case = dump.case
        if dump and dump.outputs:
            unused = (backend, chip, config) != ("auto", None, None)
            notes = [*dump.notes, *["The dump has outputs of its own, so no back end was run."] * unused]
            return replace(examine(found, case, DUMP, dump.inputs, dump.outputs, progress), notes=notes)

        kernel = backends.kernel_for(found, case, backend, chip)
        launch = kernel.launcher(table.choose(workspace.results_folder(), kernel, config))
        if dump:
            inputs = {name: mapped.plain(array, aligned=True) for name, array in dump.inputs.items()}
            specs = zip(found.output_names, found.outputs(case), strict=True)
            outputs = {name: mapped.empty(spec.shape, DTYPES[spec.dtype]) for name, spec in specs}
        else:
            inputs = found.draw_inputs(case, seed, "ordinary" if distribution is None else distribution)
            outputs = found.make_outputs(case)
        run_once(kernel, launch, inputs, outputs)
        report = examine(found, case, kernel.backend.name, inputs, outputs, progress)
        return replace(report, notes=[*(dump.notes if dump else ()), *kernel.notes])
