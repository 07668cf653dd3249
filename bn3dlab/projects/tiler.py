"""The tiler of an adopted project: its own tiling function, told the cores and the UB that the knobs give."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import DefinitionError, Infeasible
from bn3dlab.operators.knobs import Knob
from bn3dlab.operators.tiler import Buffer, Target, Tiler, Variant
from bn3dlab.own_kernel import arguments, declarations, launches
from bn3dlab.own_kernel.launch_tiler import c_type
from bn3dlab.projects import shaping
from bn3dlab.projects.binding import Binding
from bn3dlab.projects.host import Host
from bn3dlab.projects.host.records import Call, Tiling
from bn3dlab.projects.kernel_build import KernelBuild
from bn3dlab.toolchain import build
from bn3dlab.toolchain.templates import render

AS_TILED = "auto"  # the default of a knob that is a tiling field
PLATFORM_KNOBS = ("cores", "ub_bytes")
_GE_NAMES = {"fp32": "FLOAT", "fp16": "FLOAT16", "float64": "DOUBLE"}


@dataclass(frozen=True)
class Parts:
    """Of one project on one chip."""

    folder: Path
    host: Host
    kernel: KernelBuild
    knobs: Mapping[str, Knob]  # the user's
    tiling_struct: str | None


def ge_dtype(dtype: str) -> str:
    return f"DT_{_GE_NAMES.get(dtype, dtype.upper())}"


def _platform_knobs(target: Target) -> dict[str, Knob]:
    cores = [target.cores, *(count for count in (48, 40, 32, 24, 16, 8, 4, 2, 1) if count < target.cores)]
    sizes = [target.ub_bytes, *(target.ub_bytes * eighths // 8 // 1024 * 1024 for eighths in (6, 4, 3, 2, 1))]
    return {
        "cores": Knob("cores", tuple(cores), target.cores, range=(1, target.cores)),
        "ub_bytes": Knob("ub_bytes", tuple(sizes), target.ub_bytes, range=(1, target.ub_bytes)),
    }


class ProjectTiler(Tiler):
    most_listed = 1000
    exports_its_rule = False
    ships_its_default = True

    def __init__(
        self, case: Case, target: Target, parts: Parts, binding: Binding, call: Call, buffers: Sequence[Buffer]
    ) -> None:
        super().__init__(case, target)
        self.parts, self._binding, self._call = parts, binding, call
        self.initial = {name: value for name, value in binding.initial.items() if name not in binding.input_slots}
        self._buffers = [replace(each, in_place=True) if each.name in self.initial else each for each in buffers]
        self.knobs = _platform_knobs(target)
        for name, knob in parts.knobs.items():
            if name in PLATFORM_KNOBS:  # the default stays the chip's own figure, as the runtime would report it
                most = self.knobs[name].default
                knob = replace(self.knobs[name], values=tuple(value for value in knob.values if value <= most))
            self.knobs[name] = knob
        self.default = {name: knob.default for name, knob in self.knobs.items()}
        self._fields = [name for name, knob in parts.knobs.items() if not (knob.define or name in PLATFORM_KNOBS)]
        self._tilings: dict[tuple[Any, ...], Tiling | Infeasible] = {}
        kernel = build.read_sources([parts.kernel.source], *parts.kernel.folders)
        self._source = declarations.scan("\n".join(path.read_text(encoding="latin-1") for path in kernel.paths))
        for name in (name for name, knob in parts.knobs.items() if knob.define):
            if self._source.sets(name) or not self._source.mentions(name):
                cause = f"sets it itself. Put that under #ifndef {name}" if self._source.sets(name) else "never uses it"
                raise DefinitionError(f"The knob {name} would change nothing: the kernel {cause}.")

    def read_sources(self) -> build.Sources:
        """Named from the project's folder, so that a study survives a move of the whole."""
        parts = self.parts
        paths = {path.resolve() for path in build.read_sources([parts.kernel.source], *parts.kernel.folders).paths}
        paths |= set(parts.host.sources())
        digests = {os.path.relpath(path, parts.folder): build.digest_of(path) for path in sorted(paths)}
        digests["the build's settings"] = build.digest([parts.kernel.auto_sync, parts.kernel.defines])
        return build.Sources(sorted(paths), digests)

    def _tiled(self, config: Config) -> Tiling:
        key = config["cores"], config["ub_bytes"]
        if key not in self._tilings:
            try:
                self._tilings[key] = self.parts.host.tile(self._call, *key)
            except Infeasible as error:
                self._tilings[key] = Infeasible(f"{self.case} does not fit {config}: {error}")
        if isinstance(tiling := self._tilings[key], Infeasible):
            raise tiling.with_traceback(None)
        if tiling.estimates and self.target.time_source == "measured":
            raise Infeasible(
                f"The tiling of {self.case} calls {', '.join(tiling.estimates)}, of which bn3dlab's version fills in "
                "only what the emulator reads. A card would compute wrongly, so use the sim back end."
            )
        least = 1 if self.case.elements else 0  # an empty tensor needs no launch
        if not least <= tiling.blocks <= launches.MOST_BLOCKS:
            raise Infeasible(f"{self.case} does not fit {config}: the tiling function asks for {tiling.blocks} blocks.")
        return tiling

    def tiling(self, config: Config) -> tuple[Tiling, tuple[Any, ...]]:
        return self._tiled(config), tuple(config[name] for name in self._fields)

    def _macros(self, config: Config, tiling: Tiling) -> dict[str, str]:
        binding, definition = self._binding, self._binding.definition
        column, macros = shaping.column_of(definition, binding.testcase), {}
        sides = [*zip(definition.inputs, binding.inputs, strict=True)]
        for parameter, slots in [*sides, *zip(definition.outputs, binding.outputs, strict=False)]:
            slot, name = next(iter(slots.values()), None), parameter.name.upper()
            dtype = slot.dtype if slot else shaping.dtype_in(parameter, column)
            macros[f"DTYPE_{name}"] = c_type(dtype)
            macros[f"ORIG_DTYPE_{name}"] = ge_dtype(dtype)
            macros[f"FORMAT_{name}"] = f"FORMAT_{slot.format if slot else 'ND'}"
        # Fewer macros make fewer builds.
        used = {name: value for name, value in macros.items() if self._source.may_read(name)}
        knobs = {name: launches.macro_text(config[name]) for name, knob in self.knobs.items() if knob.define}
        # CANN's runtime launches operators in its Inf/NaN mode, and the projects' own cases expect that.
        fixed = {"TILING_KEY_VAR": f"{tiling.key}UL", "BN3DLAB_INF_NAN": "1"}
        return {**self.parts.kernel.defines, **used, **fixed, **knobs}

    def _tiling_argument(self, config: Config, tiling: Tiling) -> arguments.Struct | None:
        fields = {name: config[name] for name in self._fields if config[name] != AS_TILED}
        if not self._fields:
            return None
        own = self.parts.tiling_struct or tiling.template_struct or tiling.struct
        fitting = [name for name, members in self._source.structs.items() if set(self._fields) <= members.keys()]
        fitting = [name for name in fitting if self._source.reads_from_memory(name.rpartition("::")[2])]
        if own is None and len(fitting) != 1:
            problem = f"{' and '.join(fitting)} both have" if fitting else "No tiling struct of the kernel has"
            raise DefinitionError(
                f"{problem} {', '.join(self._fields)}. A knob is cores, ub_bytes, a macro in capitals, or a field of "
                "the tiling data, whose type `tiling_struct` can name."
            )
        # Every field is named to the compiler, so that a misspelt one shows at the default too.
        return arguments.Struct(own or fitting[0], dict.fromkeys(self._fields) | fields, tiling.data)

    def _tensors(self) -> list[Any]:
        binding, definition = self._binding, self._binding.definition
        sides = [*zip(definition.inputs, binding.inputs, strict=True)]
        tensors: list[Any] = []
        for parameter, slots in [*sides, *zip(definition.outputs, binding.outputs, strict=False)]:
            if parameter.kind == "dynamic":
                tensors.append(arguments.TensorList({name: slot.shape for name, slot in slots.items()}))
            else:
                tensors.append(next(iter(slots), None))
        if any(parameter.shape_by_kernel for parameter in definition.outputs):
            tensors.append(arguments.Bytes(bytes(9 * 8 * len(definition.outputs))))  # a rank and eight axes for each
        return tensors

    def variant(self, config: Config) -> Variant:
        kernel, tiling, tensors = self.parts.kernel, self._tiled(config), self._tensors()
        entry = kernel.entry
        if len(entry.parameters) != len(tensors) + 2 and not self._source.mentions("__CCE_KT_TEST__"):
            raise DefinitionError(
                f"{entry.name} in {kernel.source} takes {len(entry.parameters)} addresses, and the OpDef makes "
                f"{len(tensors) + 2}: the inputs, the outputs, the workspace and the tiling."
            )
        struct = self._tiling_argument(config, tiling)
        given = [*tensors, arguments.WORKSPACE, struct.fields if struct else arguments.Bytes(tiling.data)]
        call = arguments.Call("bn3dlab_entry", tiling.blocks, given, {len(given) - 1: struct} if struct else {}, [])
        listed = ", ".join(tiling.template_arguments or ())
        wrapper = render(
            "project.asc",
            source=kernel.source,
            structs=self.parts.host.tiling_structs(),
            struct=tiling.template_struct or tiling.struct,
            entry=f"{entry.name}<{listed}>" if listed else entry.name,
            tensors=len(tensors),
        )
        wrapped = build.store("entry.h", os.fsencode(wrapper))
        launcher = render("launcher.asc", source=wrapped, calls=[call])
        return Variant(
            self.case,
            build.store(f"{kernel.source.stem}.asc", os.fsencode(launcher)),
            self._macros(config, tiling),
            b"",
            self._buffers,
            max(tiling.workspaces[:1], default=0),
            folders=kernel.folders,
            auto_sync=kernel.auto_sync,
            finish=partial(arguments.packed, [call], all_outputs=False),
        )

    def describe(self, config: Config) -> dict[str, int]:
        tiling = self._tiled(config)
        return {"cores": tiling.blocks, "tiling_key": tiling.key, "workspace_bytes": sum(tiling.workspaces)}

    def distance(self, other: Case) -> float:
        sizes = (max(other.elements, 1), max(self.case.elements, 1))
        return 0 if other == self.case else (max(sizes) / min(sizes)) ** 2
