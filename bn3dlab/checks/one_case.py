"""`check`: judge a kernel on seeded inputs or on a list of cases, or judge the outputs in a dump."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bn3dlab import backends, operators, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import Sim
from bn3dlab.bottleneck.tracer import trace_kernel
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Arrays, Config, numpy_dtype
from bn3dlab.core.errors import Bn3dlabError, HazardError, InputError, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.dumps import fitting
from bn3dlab.dumps.mapped import Mapped
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision import tiles
from bn3dlab.precision.checker import Checker, examine
from bn3dlab.precision.report import Report


@recorded(lambda report: report.reason)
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
    config: Mapping[str, Any] | str | None = None,
    seed: int = 0,
    progress: bool = True,
    tile: int | None = None,
    cores: int | None = None,
    require_outputs: bool = False,
    **options: Any,
) -> Report:
    """Judge a result against float64: the kernel's on seeded inputs of `shape`, or the one in `tensors`.

    `tensors` is a mapping, a .npz, .safetensors or .pt file, or a folder of .npy or .bin files. It holds the inputs,
    named as the operator's arguments, and your kernel's outputs; without those its own kernel is judged.
    With `require_outputs`, a dump that lacks any output is refused.
    Raw .bin files need `shape` and `dtype`. `distribution` is as in `make_inputs`, and `config` as in a call.
    `tile`, in elements, and `cores` describe the tiling of a dump's kernel, so that the wrong tiles can be named.

    On sim, a finding raises HazardError, whose `report` has the verdict on that run's values.
    """
    operator = operators.find(operator)
    if tensors is None and shape is None and operator.default_shape is None:
        raise InputError("Give a dump to judge (--tensors), or a shape for seeded inputs (--shape).")
    if tensors is not None and distribution is not None:
        raise InputError("Give tensors or a distribution, not both: a dump brings its own inputs.")
    if require_outputs and tensors is None:
        raise InputError("Give the dump (--tensors) whose outputs are required.")
    if cores is not None and tile is None:
        raise InputError("Give the elements in a tile (--tile) with the number of cores.")
    tile = None if tile is None else whole_number("tile", tile, 1)
    cores = None if cores is None else whole_number("cores", cores, 1, 65535)
    asked = {"shape": shape, "dtype": dtype, "layout": layout, "backend": backend, "chip": chip, "config": config}
    asked |= {"distribution": distribution, "seed": seed, "tile": tile, "cores": cores, **options}

    def finish(report: Report, judged: str, ran: tuple[BoundKernel, Config, Arrays] | None = None) -> Report:
        if tile is not None:
            _name_given_tiles(report, tile, cores)
        elif ran:
            _name_own_tiles(report, *ran)
        if report.passed and operator.unproven:
            done = "ran with no finding, but" if ran else "was read, but"
            raise InputError(f"{report.case} {done} cannot be judged. {operator.unproven}")
        warnings = ran[0].warnings(ran[1]) if ran else []
        return replace(report, judged=judged, asked=asked, warnings=warnings)

    with Mapped() as mapped:
        if tensors is None:
            dump, case = None, operator.case(shape, dtype, layout, **options)
        else:
            dump = fitting.read(operator, tensors, shape, dtype, {"layout": layout, **options}, mapped)
            case = dump.case
            if require_outputs and dump.lacking:
                raise InputError(f"{dump.source} lacks {', '.join(dump.lacking)}, and every output is required.")
        if dump and dump.outputs:
            notes = list(dump.notes)
            if (backend, chip, config) != ("auto", None, None):
                notes.append("The dump has outputs of its own, so no back end was run.")
            report = examine(operator, case, DUMP, dump.inputs, dump.outputs, progress)
            report = replace(report, notes=[*notes, *report.notes])
            return finish(report, f"The dump's own outputs, from {dump.source}")

        kernel = backends.kernel_for(operator, case, backend, chip)
        if config is None and kernel.tiler.ships_its_default:
            config = kernel.tiler.default
        chosen = tuned_table.choose(workspace.results_folder(), kernel, config)
        if dump is None:
            inputs = operator.draw_inputs(case, seed, "ordinary" if distribution is None else distribution)
            checker, judged = Checker(kernel, inputs), "The operator's own kernel, on seeded inputs"
        else:
            inputs = {name: mapped.plain(array, aligned=True) for name, array in dump.inputs.items()}
            specs = operator.output_specs(case)
            outputs = {name: mapped.empty(spec.shape, numpy_dtype(spec.dtype)) for name, spec in specs.items()}
            checker = Checker(kernel, inputs, outputs)
            judged = f"The operator's own kernel, on the dump's inputs, from {dump.source}"
        try:
            return finish(
                checker.report(chosen, progress, dump.notes if dump else ()), judged, (kernel, chosen, inputs)
            )
        except HazardError as error:
            error.report = finish(error.report, judged, (kernel, chosen, inputs))
            raise


def _name_given_tiles(report: Report, tile: int, cores: int | None) -> None:
    """A smaller output, such as a sum over the rows, is tiled in some other way."""
    largest = max((measures.elements for measures in report.outputs.values()), default=0)
    for measures in report.outputs.values():
        if measures.wrong_runs and measures.elements == largest:
            measures.tiling = tiles.dealt(measures.places, measures.elements, tile, cores)


def _name_own_tiles(report: Report, kernel: BoundKernel, config: Config, inputs: Arrays) -> None:
    failed = {name: measures for name, measures in report.outputs.items() if measures.wrong_runs}
    emulated = kernel.backend.model() or kernel.backend
    if not failed or not isinstance(emulated, Sim):
        return
    # Where a kernel stores may depend on its data. But a card's case can be too large to emulate with values.
    data = inputs if emulated is kernel.backend else None
    with suppress(Bn3dlabError):  # a card's kernel may use what the emulator lacks, and its verdict must survive that
        trace = trace_kernel(BoundKernel(kernel.operator, kernel.case, emulated), config, data, timeline=True)
        blocks = max((launch.blocks for launch in trace.run.launches), default=0)
        for name, measures in failed.items():
            measures.tiling = tiles.stored(measures.places, trace.owners[name][1], blocks)
