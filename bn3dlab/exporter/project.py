"""Fills the templates in templates/export/ with one kernel's winners."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bn3dlab import backends, emulator
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.backends.sim import EmulatedLaunch
from bn3dlab.core import VERSION
from bn3dlab.core.case import Case, Config, config_text, shape_text
from bn3dlab.core.errors import InputError
from bn3dlab.exporter.self_check import make_check
from bn3dlab.exporter.sources import copy_plain, copy_tiled
from bn3dlab.operators.header_tiler import HeaderTiler
from bn3dlab.own_kernel.launch_tiler import LaunchTiler
from bn3dlab.toolchain.templates import render

_QUICK_ELEMENTS = 1 << 16  # a self-check's data are files, so a larger case is cut down to this
Files = dict[str, str | bytes]


@dataclass(frozen=True)
class Winner:
    kernel: BoundKernel  # on sim, whichever back end it was tuned on: exporting needs no card
    config: Config
    time_us: float
    time_source: str
    study: str

    @property
    def label(self) -> str:
        case = self.kernel.case
        return f"{shape_text(case.shape)} {case.dtype} {case.layout}"

    @property
    def knobs(self) -> str:
        return config_text(self.config)

    @property
    def build(self) -> dict[str, Any]:
        """What the winners of one project must agree on."""
        tiler, case = self.kernel.tiler, self.kernel.case
        if isinstance(tiler, LaunchTiler):
            return {"defines": tiler.plan(self.config).defines, "options": dict(case.options)}
        return {"defines": dict(case.defines)}

    @property
    def emulate_flags(self) -> str:
        auto_sync = self.kernel.tiler.variant(self.config).auto_sync
        return f"--chip {self.kernel.backend.chip}" + ("" if auto_sync else " --no-auto-sync")


def project_name(kernel: BoundKernel) -> str:
    """The operator, and the options that are not at their default. It is also a C++ namespace."""
    plain = kernel.operator.case(kernel.case.shape, kernel.case.dtype).defines
    changed = [macro.lower() for macro, value in kernel.case.defines.items() if plain.get(macro) != value]
    return "_".join([kernel.case.operator, *changed])


def project_files(name: str, winners: Sequence[Winner], full: bool) -> Files:
    """All the winners are of one operator, chip and build."""
    winners = sorted(winners, key=lambda winner: (winner.kernel.case.shape, str(winner.kernel.case)))
    first, kernel = winners[0], winners[0].kernel
    fields: dict[str, Any] = {
        "name": name,
        "operator": kernel.operator.name,
        "version": VERSION,
        "chip": (chip := emulator.CHIPS[str(kernel.backend.chip)]),
        "arch": chip.arch,
        "winners": winners,
        "defines": first.build["defines"],
        "auto_sync": kernel.tiler.variant(first.config).auto_sync,
        "emulate_flags": first.emulate_flags,
        "tensors": [buffer.name for buffer in kernel.operator.buffers(kernel.case)],
    }
    fields |= _plain_fields(winners) if isinstance(kernel.tiler, LaunchTiler) else _tiled_fields(winners, full)
    templates = ["CMakeLists.txt", "README.md", "main.asc", *(f"{fields['kind']}/{file}" for file in fields["files"])]
    files: Files = {template.rpartition("/")[2]: render(f"export/{template}", **fields) for template in templates}
    files |= {f"data/{check.file}": check.data for check in fields["checks"]}
    return files | {f"kernel/{file}": text for file, text in fields["sources"].items()}


def _plain_fields(winners: Sequence[Winner]) -> dict[str, Any]:
    launches, checks = [], []
    for number, winner in enumerate(winners):
        kernel, tiler = winner.kernel, winner.kernel.tiler
        assert isinstance(tiler, LaunchTiler)
        variant = EmulatedLaunch(tiler.variant(winner.config), str(kernel.backend.chip)).variant
        constants_at = -(-variant.workspace_bytes // 512) * 512
        launches.append(
            {
                "calls": tiler.plan(winner.config).calls,
                "count": len(variant.buffers),
                "arguments": variant.tiling,
                "constants": variant.constants,
                "constants_at": constants_at,
                "workspace_bytes": constants_at + len(variant.constants),
            }
        )
        checks.append(make_check(kernel.operator, kernel.case, kernel.case, True, number))
    assert isinstance(tiler, LaunchTiler)
    sources, source = copy_plain(tiler.program.source, tiler.program.folders)
    return {
        "kind": "plain",
        "files": ["tuned_tiling.h", "launch.asc"],
        "sources": sources,
        "source": source,
        "launches": launches,
        "checks": checks,
        "highest_rank": max(len(winner.kernel.case.shape) for winner in winners),
    }


def _c_case(case: Case, namespace: str = "") -> str:
    axes = ", ".join(map(str, [*case.shape, *[1] * (8 - len(case.shape))]))
    dtype = f"{namespace}k{case.dtype.capitalize()}"
    return f"{{{case.item_bytes}, {case.channel_axis}, {len(case.shape)}, {{{axes}}}, {dtype}}}"


def _untuned(kernel: BoundKernel) -> Iterator[BoundKernel]:
    """A spread of cases around this one, in every dtype, to see which builds the default rule asks for."""
    operator, case = kernel.operator, kernel.case
    shapes = {
        (*case.shape[:axis], max(int(length * factor), 1), *case.shape[axis + 1 :])
        for axis, length in enumerate(case.shape)
        for factor in (0, 1 / 8, 1 / 2, 1, 2, 8, 512)
    }
    for shape, dtype in itertools.product(shapes, operator.dtypes):
        with suppress(InputError):
            yield BoundKernel(operator, operator.case(shape, dtype, case.layout, **case.options), kernel.backend)


def _variants(winners: Sequence[Winner]) -> list[tuple[str, Config]]:
    """The default rule's builds, and then the winners'. In that order, no winner's stands in for one of the rule's."""
    kernel = winners[0].kernel
    knobs = kernel.tiler.knobs
    by_rule = [(dtype, winner.kernel.tiler.default) for dtype in kernel.operator.dtypes for winner in winners]
    if any(knob.define for knob in knobs.values()):
        for tuned in {winner.kernel.case.layout: winner.kernel for winner in winners}.values():
            by_rule += [(other.case.dtype, other.tiler.default) for other in _untuned(tuned)]
    builds = []
    for wanted in (by_rule, [(winner.kernel.case.dtype, winner.config) for winner in winners]):
        builds += sorted((dtype, tuple(c[name] if knobs[name].define else 0 for name in knobs)) for dtype, c in wanted)
    return [(dtype, dict(zip(knobs, values, strict=True))) for dtype, values in dict.fromkeys(builds)]


def _shrunk(winner: Winner, options: dict[str, Any]) -> Case:
    """Halves the outermost axes first, and keeps the one that the parameters follow."""
    operator, case = winner.kernel.operator, winner.kernel.case
    axes = list(case.shape)
    for axis in range(len(axes)):
        while axis != case.channel_axis and axes[axis] > 1 and math.prod(axes) > _QUICK_ELEMENTS:
            axes[axis] = (axes[axis] + 1) // 2
    small = operator.case(axes, case.dtype, case.layout, **options)
    fits = backends.kernel_for(operator, small, "sim", winner.kernel.backend.chip).tiler.allows(winner.config)
    return small if fits else operator.case(case.shape, case.dtype, case.layout, **options)


def _tiled_fields(winners: Sequence[Winner], full: bool) -> dict[str, Any]:
    kernel = winners[0].kernel
    operator, tiler, options = kernel.operator, kernel.tiler, dict(kernel.case.options)
    assert isinstance(tiler, HeaderTiler)
    # The program has one set of scalars, which are those of the first winner.
    runs = []
    for winner in winners:
        case = operator.case(winner.kernel.case.shape, winner.kernel.case.dtype, winner.kernel.case.layout, **options)
        runs.append((case, case if full else _shrunk(winner, options), True))
    for dtype, layout, shape in itertools.product(operator.dtypes, operator.layouts, operator.awkward_shapes):
        case = operator.case(shape, dtype, layout, **options)
        runs.append((case, case, False))
    copied = copy_tiled(tiler)
    return {
        "kind": "tiled",
        "files": ["tuned_tiling.h", "launch.asc", "variant.inc"],
        "sources": copied.files,
        "copied": copied,
        "checks": [make_check(operator, *run, number) for number, run in enumerate(runs)],
        "c_case": _c_case,
        "knobs": tiler.knobs,
        "macros": {name: knob.define for name, knob in tiler.knobs.items() if knob.define},
        "variants": _variants(winners),
        "layouts": operator.layouts,
        "lowest_rank": operator.ranks[0],
        "highest_rank": operator.ranks[-1],
        "scalars": [name for name, option in operator.options.items() if option.kind is not str],
        "scalar_values": list(kernel.case.scalars),
    }
