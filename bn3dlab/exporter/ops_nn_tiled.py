"""The operator project of a kernel folder with a tiling.h, which then serves every shape."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab import backends, emulator, workspace
from bn3dlab.core.case import Case
from bn3dlab.core.errors import BackendError, InputError
from bn3dlab.exporter.ops_nn_parts import Draft, Run, run_name, tensors
from bn3dlab.exporter.project import Files, Winner
from bn3dlab.exporter.sources import read_text, relocated
from bn3dlab.operators import Operator, Spec
from bn3dlab.operators.header_tiler import DTYPE_NUMBERS, HeaderTiler
from bn3dlab.toolchain.build import read_sources

_PROBE = (3, 5, 56, 11, 13, 17, 19, 23)  # no two products of these are alike, and the third is whole blocks


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    op_type: str
    summary: str
    keys: list[int]
    builds: list[dict[str, Any]] = msgspec.field(default_factory=lambda: [{}])


@dataclass(frozen=True)
class _Build:
    options: dict[str, Any]
    defines: dict[str, str]
    winners: list[Winner]
    reads_optional: bool


def _shape_text(name: str, case: Case, spec: Spec) -> str:
    """As C++, from the first input's axes."""
    known = {
        case.shape: "data",
        (case.channels,): "Axes{data[channel_axis]}",
        case.shape[:-1]: "Axes(data.begin(), data.end() - 1)",
        (-(-case.elements // 8),): "Axes{(Elements(data) + 7) / 8}",
    }
    if spec.shape not in known:
        raise InputError(f"The shape of {name} follows from the first input's in a way that export does not know.")
    return known[spec.shape]


def _c_case(case: Case) -> str:
    axes = ", ".join(map(str, case.shape))
    return f"{{{case.item_bytes}, {case.channel_axis}, {len(case.shape)}, {{{axes}}}, {DTYPE_NUMBERS[case.dtype]}}}"


def _sources(folder: Path, tiler: HeaderTiler) -> tuple[Files, list[str]]:
    """What the device code includes goes to op_kernel, and the rest to op_host. Also the host's system headers."""
    ascend, roots = tiler.source.parent, workspace.include_roots()
    device = read_sources([folder / "entry.h"], ascend).paths
    if stale := {path for path in device if path.parent != folder} - set(tiler.read_sources().paths):
        raise InputError(
            f"{folder / 'entry.h'} runs {min(stale).name}, which {tiler.source} does not use. So the project would "
            f"not hold the kernel that was tuned. Move {folder.parent} away, and `bn3dlab init` copies today's."
        )
    names = {}
    host = read_sources([folder / "host.h"], ascend).paths
    for path in {*device, *host}:
        home = next((root for root in (folder, ascend, *roots) if path.is_relative_to(root)), None)
        if home is None:
            raise InputError(f"The kernel includes {path}, which is outside {roots[0]}. Move it there to export it.")
        names[path] = f"{'op_kernel' if path in device else 'op_host'}/{path.relative_to(home).as_posix()}"
    copies = {path: relocated(path, names, [ascend, *roots]) for path in names}
    system = {"<algorithm>", "<stdint.h>", "<stdio.h>", "<string.h>"}.union(*(copies[path][1] for path in host))
    return {names[path]: text for path, (text, _) in copies.items()}, sorted(system)


def _tilers(operator: Operator, case: Case) -> dict[str, HeaderTiler]:
    tilers, refusal = {}, None
    for chip in emulator.CHIPS:
        try:
            tiler = backends.kernel_for(operator, case, "sim", chip).tiler
            assert isinstance(tiler, HeaderTiler)
            tilers[chip] = tiler
        except BackendError as error:
            refusal = error
    if not tilers:
        raise InputError(str(refusal))
    return tilers


def _runs(operator: Operator, builds: Sequence[_Build], chips: Sequence[str]) -> list[Run]:
    tuned: dict[str, list[Winner]] = {}
    for winner in (winner for build in builds for winner in build.winners):
        tuned.setdefault(str(winner.kernel.case.to_dict()), []).append(winner)
    runs: list[Run] = []
    for winners in tuned.values():
        case, by_chip = winners[0].kernel.case, {str(winner.kernel.backend.chip): winner for winner in winners}
        runs.append(Run(run_name(len(runs), case, True), case, chips, by_chip))
    shapes = operator.awkward_shapes or (_PROBE[: operator.ranks[-1]][:3],)
    wanted = [(*each, builds[0]) for each in itertools.product(shapes, operator.dtypes, operator.layouts)]
    for shape, dtype, layout, build in [*wanted, *((*wanted[0][:3], build) for build in builds[1:])]:
        case = operator.case(shape, dtype, layout, **build.options)
        runs.append(Run(run_name(len(runs), case, False), case, chips))
    return runs


def draft(operator: Operator, winners: Sequence[Winner], notes: list[str]) -> Draft:
    """`winners` are in the order in which they were tuned."""
    words = [name for name, option in operator.options.items() if option.kind is str]
    choices = {name: winners[-1].kernel.case.options[name] for name in words} if winners else {}
    probe = _PROBE[: min(operator.ranks[-1], max(operator.ranks[0], 3))]
    tilers = _tilers(operator, operator.case(probe, **choices))
    tiler = next(iter(tilers.values()))
    folder = tiler.source.parent.parent / "project"
    if not (folder / "project.toml").is_file():
        raise InputError(
            f"{folder} is missing. It joins the kernel to an operator project: docs/extending.md describes it. If this "
            f"is a copy from an earlier release, move {folder.parent} away, and `bn3dlab init` copies today's."
        )
    try:
        settings = msgspec.convert(workspace.read_toml(folder / "project.toml", 1), _Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / 'project.toml'}: {error}.") from None

    builds = []
    for options in settings.builds:
        case = operator.case(probe, **choices, **options)
        own = [winner for winner in winners if winner.kernel.case.defines == case.defines]
        builds.append(_Build(choices | options, dict(case.defines), own, all(s.nbytes for s in operator.inputs(case))))
    kept = [winner for build in builds for winner in build.winners]
    notes += [
        f"Left out {w.kernel.case}: a project has one set of options, the last winner's."
        for w in winners
        if w not in kept
    ]

    compiled = {name: str(knob.define) for name, knob in tiler.knobs.items() if knob.define}
    variants: list[dict[str, Any]] = []
    for build in builds:
        configs = [*(each.default for each in tilers.values()), *(winner.config for winner in build.winners)]
        for values in dict.fromkeys(tuple(config[name] for name in compiled) for config in configs):
            macros = build.defines | dict(zip(compiled.values(), values, strict=True))
            knobs = dict(zip(compiled, values, strict=True))
            variants.append({"number": len(variants) + 1, "build": build, "knobs": knobs, "macros": macros})

    kinds = itertools.product(builds, operator.dtypes, operator.layouts)
    cases = [operator.case(probe, dtype, layout, **build.options) for build, dtype, layout in kinds]
    specs = operator.input_specs(cases[0]) | operator.output_specs(cases[0])
    numbers = [name for name in operator.options if name not in words]
    largest = sys.float_info.max
    built_for = " It is built for " + ", ".join(f"{name} `{cases[0].options[name]}`" for name in words) + "."
    files, system_headers = _sources(folder, tiler)
    files["tests/assets/golden.py"] = read_text(folder / "golden.py")
    fields = {
        **tensors(operator, cases),
        **msgspec.structs.asdict(settings),
        "kind": "tiled",
        "chips": [emulator.CHIPS[chip] for chip in tilers],
        "auto_sync": tiler.variant(tiler.default).auto_sync,
        "system_headers": system_headers,
        "builds": builds,
        "variants": variants,
        "knobs": tiler.knobs,
        "layouts": operator.layouts,
        "ranks": operator.ranks,
        "shapes": {name: _shape_text(name, cases[0], spec) for name, spec in specs.items()},
        "bounds": {n: [min(max(b, -largest), largest) for b in operator.options[n].bounds] for n in numbers},
        "c_case": _c_case,
        "coverage": "A case that was tuned gets its winner's knobs, from the tables in `op_host/*_tiling_rule_*.cpp`. "
        "Any other gets the default rule of `op_host/tiling.h`." + built_for * bool(words),
    }
    return Draft(fields, files, _runs(operator, builds, list(tilers)), numbers)
