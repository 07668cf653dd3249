"""Builds the bundle of a kernel folder with a tiling.h. Its tiling is C++, so its export serves every shape."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import msgspec

from bn3dlab import backends, emulator, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.checks.guard import extent, search_shapes
from bn3dlab.core.case import TENSOR_DTYPES, Case, Config, config_text
from bn3dlab.core.errors import BackendError, CheckFailed, InputError
from bn3dlab.core.frozen import frozen
from bn3dlab.exporter.bundle import Bundle, Files, Run, Winner, describe_tensors, read_text, relocated
from bn3dlab.operators import Operator, Spec
from bn3dlab.operators.header_tiler import HeaderTiler
from bn3dlab.toolchain.build import read_sources

_PROBE = (3, 5, 56, 11, 13, 17, 19, 23)  # no two products of these are alike, and the third is whole blocks
_ONCE = re.compile(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b")
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)")
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")


@dataclass
class RuleGuard:
    """Searches the default rule, which the export runs on every shape that was not tuned."""

    budget: int
    searched: list[str] = field(default_factory=list)  # a line for each search

    def search(
        self, operator: Operator, chip: str, options: Mapping[str, Any], winners: Sequence[Winner]
    ) -> list[Case]:
        """Searches one build on one chip, and returns the cases that it ran. Raises CheckFailed unless all pass."""
        tuned = [operator.case(each.case.shape, each.case.dtype, each.case.layout, **options) for each in winners]
        run = {"backend": "sim", "chip": chip, "config": "default", "progress": False, **options}
        report = search_shapes(operator, [*operator.examples(options), *tuned], self.budget, **run)
        rule = f"the default rule of {operator.name} on an emulated {chip}"
        if not report.passed:
            faults = "\n".join([*map(str, report.faults), *report.unjudged])
            raise CheckFailed(f"Nothing was exported, since {rule} fails, and untuned shapes would run it.\n{faults}")
        built_for = f" ({config_text(dict(options))})" if options else ""
        self.searched.append(f"Searched {rule}{built_for} and found no fault: {extent(report)}")
        return [each.trial.case for each in report.tried]


def _names(paths: Iterable[Path], *homes: Path) -> dict[Path, str]:
    """Names each source by its path from the first of `homes`, or else of the include roots, that holds it."""
    roots = workspace.include_roots()
    names = {}
    for path in sorted(paths):
        home = next((root for root in (*homes, *roots) if path.is_relative_to(root)), None)
        if home is None:
            raise InputError(f"The kernel includes {path}, which is outside {roots[0]}. Move it there to export it.")
        names[path] = path.relative_to(home).as_posix()
    return names


def _macros(tiler: HeaderTiler) -> dict[str, str]:
    """Returns the macro of each compile-time knob."""
    return {name: knob.define for name, knob in tiler.knobs.items() if knob.define}


def _c_case(case: Case, namespace: str | None = None) -> str:
    """Returns the struct Case as C++. With a `namespace` it has all 8 axes, and a dtype of that namespace's enum."""
    if namespace is None:
        axes, dtype = case.shape, str(TENSOR_DTYPES[case.dtype].number)
    else:
        axes, dtype = (*case.shape, *[1] * (8 - len(case.shape))), f"{namespace}k{case.dtype.capitalize()}"
    return f"{{{case.item_bytes}, {case.channel_axis}, {len(case.shape)}, {{{', '.join(map(str, axes))}}}, {dtype}}}"


def _fields(operator: Operator, tiler: HeaderTiler) -> dict[str, Any]:
    """Returns what the templates of both formats read."""
    return {
        "knobs": tiler.knobs,
        "layouts": operator.layouts,
        "ranks": operator.ranks,
        "scalars": [name for name, option in operator.options.items() if option.kind is not str],
        "c_case": _c_case,
    }


def for_cmake(winners: Sequence[Winner], guard: RuleGuard) -> Bundle:
    """Builds the bundle of a CMake project, from winners of one chip and build."""
    kernel = winners[0].kernel
    operator = kernel.operator
    tiler = cast(HeaderTiler, kernel.tiler)
    options = kernel.case.options  # the program has one set of scalars
    runs = []
    for winner in winners:
        case = operator.case(winner.case.shape, winner.case.dtype, winner.case.layout, **options)
        runs.append(Run(case, [winner]))
    for dtype, layout, shape in itertools.product(operator.dtypes, operator.layouts, operator.awkward_shapes):
        runs.append(Run(operator.case(shape, dtype, layout, **options)))
    files, toolkit_includes, undefined = _cmake_sources(tiler)
    fields = {"macros": _macros(tiler), "toolkit_includes": toolkit_includes, "undefined": undefined}
    searched = guard.search(operator, winners[0].chip, options, winners)
    with frozen({}):  # it asks the tiling about hundreds of cases
        variants = _cmake_variants(winners, [*searched, *(run.case for run in runs)])
    return Bundle("tiled", runs, files, variants, _fields(operator, tiler) | fields)


def _untuned(kernel: BoundKernel) -> Iterator[BoundKernel]:
    """Yields a spread of cases around this one, in every dtype, to see which builds the default rule asks for."""
    operator, case = kernel.operator, kernel.case
    shapes = {
        (*case.shape[:axis], max(int(length * factor), 1), *case.shape[axis + 1 :])
        for axis, length in enumerate(case.shape)
        for factor in (0, 1 / 8, 1 / 2, 1, 2, 8, 512)
    }
    for shape, dtype in itertools.product(shapes, operator.dtypes):
        with suppress(InputError):
            yield BoundKernel(operator, operator.case(shape, dtype, case.layout, **case.options), kernel.backend)


def _cmake_variants(winners: Sequence[Winner], cases: Sequence[Case]) -> list[tuple[str, Config]]:
    """Returns the builds that the default rule asks for, on `cases` and around the winners, and then the winners'."""
    kernel = winners[0].kernel
    knobs = kernel.tiler.knobs
    by_rule = [(dtype, winner.kernel.tiler.default) for dtype in kernel.operator.dtypes for winner in winners]
    if any(knob.define for knob in knobs.values()):
        others = [BoundKernel(kernel.operator, case, kernel.backend) for case in cases]
        for tuned in {winner.case.layout: winner.kernel for winner in winners}.values():
            others += _untuned(tuned)
        by_rule += [(other.case.dtype, other.tiler.default) for other in others]
    builds = []
    for wanted in (by_rule, [(winner.case.dtype, winner.config) for winner in winners]):
        builds += sorted((dtype, tuple(c[name] if knobs[name].define else 0 for name in knobs)) for dtype, c in wanted)
    return [(dtype, dict(zip(knobs, values, strict=True))) for dtype, values in dict.fromkeys(builds)]


def _cmake_sources(tiler: HeaderTiler) -> tuple[Files, list[str], list[str]]:
    """Copies the sources, so that one file can include the tiling once and the device code for each variant.

    Also returns the device code's includes of the toolkit, which must come before any namespace, and its macros,
    which the next variant must not inherit.
    """
    folder = tiler.source.parent
    host = read_sources([folder / "tiling.h", workspace.kernel_file("runtime/nearest.h")], folder).paths
    names = _names({*host, *read_sources([tiler.source], folder).paths}, folder)
    varying = ["DTYPE", *_macros(tiler).values()]
    files: Files = {}
    toolkit, macros = [], [*varying]
    for path, name in names.items():
        text, others = relocated(path, names, [folder, *workspace.include_roots()])
        if path not in host:
            toolkit += others
            if _ONCE.search(text):
                guard = "EXPORTED_" + re.sub(r"[^A-Za-z0-9]", "_", name).upper()
                text = _ONCE.sub(f"#ifndef {guard}\n#define {guard}", text, count=1) + "\n#endif\n"
            macros += _DEFINE.findall(text)
        elif used := set(varying) & set(re.findall(r"\w+", _COMMENT.sub("", text))):
            raise InputError(f"{path} is part of the host's tiling, so it cannot depend on {min(used)}.")
        files[f"kernel/{name}"] = text
    return files, list(dict.fromkeys(toolkit)), list(dict.fromkeys(macros))


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    """A kernel's project/project.toml."""

    version: int
    op_type: str
    summary: str
    keys: list[int]
    builds: list[dict[str, Any]] = msgspec.field(default_factory=lambda: [{}])


@dataclass(frozen=True)
class _Build:
    """A set of options that an operator project compiles its tiling for."""

    options: dict[str, Any]
    defines: dict[str, str]
    winners: list[Winner]
    reads_optional: bool


def for_ops_nn(operator: Operator, winners: Sequence[Winner], notes: list[str], guard: RuleGuard) -> Bundle:
    """Builds the bundle of an operator project for all chips, from winners in the order in which they were tuned."""
    words = [name for name, option in operator.options.items() if option.kind is str]
    choices = {name: winners[-1].case.options[name] for name in words} if winners else {}
    probe = _PROBE[: min(operator.ranks[-1], max(operator.ranks[0], 3))]
    tilers = _tilers(operator, operator.case(probe, **choices))
    tiler = next(iter(tilers.values()))
    folder = tiler.source.parent.parent / "project"
    settings = _read_settings(folder)

    macros = _macros(tiler)
    builds, variants = list[_Build](), list[dict[str, Any]]()
    for options in settings.builds:
        case = operator.case(probe, **choices, **options)
        own = [winner for winner in winners if winner.case.defines == case.defines]
        build = _Build(choices | options, dict(case.defines), own, all(spec.nbytes for spec in operator.inputs(case)))
        builds.append(build)
        configs = [*(each.default for each in tilers.values()), *(winner.config for winner in own)]
        for values in dict.fromkeys(tuple(config[name] for name in macros) for config in configs):
            knobs = dict(zip(macros, values, strict=True))
            defines = build.defines | {macros[name]: value for name, value in knobs.items()}
            number = len(variants) + 1
            keys = [100 * number + key for key in settings.keys]
            variants.append({"number": number, "tiling_keys": keys, "build": build, "knobs": knobs, "macros": defines})
    left_out = [winner for winner in winners if not any(winner in build.winners for build in builds)]
    notes += [f"Left out {winner.case}: a project has one set of options, the last winner's." for winner in left_out]

    kinds = itertools.product(builds, operator.dtypes, operator.layouts)
    cases = [operator.case(probe, dtype, layout, **build.options) for build, dtype, layout in kinds]
    specs = operator.input_specs(cases[0]) | operator.output_specs(cases[0])
    largest = sys.float_info.max
    numbers = {name: option for name, option in operator.options.items() if name not in words}
    built_for = " It is built for " + ", ".join(f"{name} `{cases[0].options[name]}`" for name in words) + "."
    files, system_headers = _project_sources(folder, tiler)
    fields = {
        **_fields(operator, tiler),
        **describe_tensors(operator, cases),
        **msgspec.structs.asdict(settings),
        "auto_sync": tiler.variant(tiler.default).auto_sync,
        "tiling_header": f"{operator.name}_tiling.h",
        "system_headers": system_headers,
        "builds": builds,
        "shapes": {name: _c_shape(name, cases[0], spec) for name, spec in specs.items()},
        "bounds": {name: [min(max(b, -largest), largest) for b in option.bounds] for name, option in numbers.items()},
        "coverage": "A case that was tuned gets its winner's knobs, from the tables in `op_host/*_tiling_rule_*.cpp`. "
        "Any other gets the default rule of `op_host/tiling.h`." + built_for * bool(words),
    }
    for build, chip in itertools.product(builds, tilers):
        guard.search(operator, chip, operator.case(probe, **build.options).options, build.winners)
    return Bundle("tiled", _project_runs(operator, builds, list(tilers)), files, variants, fields)


def _tilers(operator: Operator, case: Case) -> dict[str, HeaderTiler]:
    """Returns the tiler of each chip that the kernel supports."""
    tilers = {}
    for chip in emulator.CHIPS:
        try:
            tilers[chip] = cast(HeaderTiler, backends.kernel_for(operator, case, "sim", chip).tiler)
        except BackendError as error:
            refusal = str(error)
    if not tilers:
        raise InputError(refusal)
    return tilers


def _read_settings(folder: Path) -> _Settings:
    file = folder / "project.toml"
    if not file.is_file():
        raise InputError(
            f"{folder} is missing. It joins the kernel to an operator project: docs/kernels.md describes it. If this "
            f"is a copy from an earlier release, move {folder.parent} away, and `bn3dlab init` copies today's."
        )
    try:
        return msgspec.convert(workspace.read_toml(file, 1), _Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"{file}: {error}.") from None


def _c_shape(name: str, case: Case, spec: Spec) -> str:
    """Returns a tensor's shape as C++, in terms of the first input's axes."""
    known = {
        case.shape: "data",
        (case.channels,): "Axes{data[channel_axis]}",
        case.shape[:-1]: "Axes(data.begin(), data.end() - 1)",
        (-(-case.elements // 8),): "Axes{(Elements(data) + 7) / 8}",
    }
    if spec.shape not in known:
        raise InputError(f"The shape of {name} follows from the first input's in a way that export does not know.")
    return known[spec.shape]


def _project_sources(folder: Path, tiler: HeaderTiler) -> tuple[Files, list[str]]:
    """Copies the device code to op_kernel, the rest to op_host, and the golden. Also returns the system's headers."""
    ascend = tiler.source.parent
    device = read_sources([folder / "entry.h"], ascend).paths
    if stale := {path for path in device if path.parent != folder} - set(tiler.read_sources().paths):
        raise InputError(
            f"{folder / 'entry.h'} runs {min(stale).name}, which {tiler.source} does not use. So the project would "
            f"not hold the kernel that was tuned. Move {folder.parent} away, and `bn3dlab init` copies today's."
        )
    host = read_sources([folder / "host.h"], ascend).paths
    names = _names({*device, *host}, folder, ascend)
    names = {path: f"{'op_kernel' if path in device else 'op_host'}/{name}" for path, name in names.items()}
    files: Files = {"tests/assets/golden.py": read_text(folder / "golden.py")}
    system = {"<algorithm>", "<stdint.h>", "<stdio.h>", "<string.h>"}
    for path, name in names.items():
        files[name], others = relocated(path, names, [ascend, *workspace.include_roots()])
        system.update(others if path in host else ())
    return files, sorted(system)


def _project_runs(operator: Operator, builds: Sequence[_Build], chips: Sequence[str]) -> list[Run]:
    """Returns the tuned cases, the awkward ones in the first build, and one of those in each other build."""
    tuned: dict[str, list[Winner]] = {}
    for winner in (winner for build in builds for winner in build.winners):
        tuned.setdefault(str(winner.case.to_dict()), []).append(winner)
    shapes = operator.awkward_shapes or (_PROBE[: operator.ranks[-1]][:3],)
    awkward = list(itertools.product(shapes, operator.dtypes, operator.layouts))
    cases = [operator.case(*each, **builds[0].options) for each in awkward]
    cases += [operator.case(*awkward[0], **build.options) for build in builds[1:]]
    return [Run(own[0].case, own, chips) for own in tuned.values()] + [Run(case, (), chips) for case in cases]
