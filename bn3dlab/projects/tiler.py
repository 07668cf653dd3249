"""The tiler of an adopted project: its own tiling function, told the cores and the UB that the knobs give."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import DefinitionError, Infeasible
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.operators.tiler import Knob, Target, Variant
from bn3dlab.own_kernel import arguments
from bn3dlab.own_kernel.golden import GoldenOperator
from bn3dlab.own_kernel.launch_tiler import MOST_BLOCKS, Plan, PlanTiler, c_type
from bn3dlab.projects import cases, kernel_build, support
from bn3dlab.projects.host import Host, Tiling
from bn3dlab.projects.opdef import DETERMINISTIC, SHAPES, TILED_FORMAT, Binding, bind, ge_dtype
from bn3dlab.toolchain import build
from bn3dlab.toolchain.templates import render

AS_TILED = "auto"  # the default of a knob that is a tiling field
PLATFORM_KNOBS = ("cores", "ub_bytes")
_MOST_WORDS = 128  # what follows is mostly a table with a place for each core
_FLOAT_BITS = 1 << 29  # a word from here up is more likely a float than a size
_SYNCS_CORES = re.compile(r"\bSyncAll\s*(<[^;]*?>)?\s*\(\s*\)|\bCrossCoreSetFlag\b|_MIX_AIV_1_0\b")


def _require_listed(binding: Binding, chip: str) -> None:
    """Refuses dtypes and formats that no column of the chip's OpDef has, since the vendor builds no kernel for them."""
    given = [
        (parameter, slot) for parameter, slots in binding.parameters for slot in slots.values() if parameter.dtypes
    ]

    def fits(column: int) -> bool:
        dtypes = all(parameter.dtype(column) in (slot.dtype, "undefined") for parameter, slot in given)
        pairs = [{slot.format, *parameter.formats[column : column + 1]} for parameter, slot in given]
        return dtypes and all(len(pair) == 1 or ("ND" in pair and not TILED_FORMAT.search(str(pair))) for pair in pairs)

    if not any(map(fits, range(max((len(parameter.dtypes) for parameter, _ in given), default=1)))):
        shown = ", ".join(f"{parameter.name} as {slot.dtype} {slot.format}" for parameter, slot in given)
        raise Infeasible(f"The OpDef of {binding.definition.op_type} for {chip} does not list {shown}.")


def _with_platform_knobs(given: Mapping[str, Knob], target: Target) -> dict[str, Knob]:
    """Adds `cores` and `ub_bytes`. The user may list their values, but the default stays the chip's own figure."""
    cores = [target.cores, *(count for count in (48, 40, 32, 24, 16, 8, 4, 2, 1) if count < target.cores)]
    sizes = [target.ub_bytes, *(target.ub_bytes * eighths // 8 // 1024 * 1024 for eighths in (6, 4, 3, 2, 1))]
    knobs = {
        "cores": Knob("cores", tuple(cores), target.cores, range=(1, target.cores)),
        "ub_bytes": Knob("ub_bytes", tuple(sizes), target.ub_bytes, range=(1, target.ub_bytes)),
    }
    for name, knob in given.items():
        if name in PLATFORM_KNOBS:
            knob = replace(knobs[name], values=tuple(value for value in knob.values if value <= knobs[name].default))
        knobs[name] = knob
    return knobs


@once_if_frozen
def _kernel_of(host: Host, chip: str) -> kernel_build.KernelBuild:
    kernel = kernel_build.find(host.folder, host.definition(), chip, host.opbase)
    support.require_kernel(host.folder, kernel, chip)
    return kernel


class ProjectTiler(PlanTiler):
    most_listed = 1000
    ships_its_default = True
    passes_all_outputs = False
    file: kernel_build.KernelBuild

    def __init__(
        self, operator: GoldenOperator, case: cases.ProjectCase, target: Target, host: Host, tiling_struct: str | None
    ) -> None:
        buffers = operator.buffers(case)  # first, since it refuses a dtype that cannot run
        binding = bind(host.definition(), case.testcase)
        _require_listed(binding, str(target.chip))
        self._host = host
        super().__init__(operator, case, target, _kernel_of(host, str(target.chip)))
        self.notes = self.file.notes
        self._tiling_struct = tiling_struct
        self._binding = binding
        is_drawn = binding.by_value and not operator.is_huge(case)
        values = operator.make_inputs(case, 0) if is_drawn else binding.draw(0, binding.by_value)
        self._values = {name: values[name] for name in binding.by_value}
        self._tilings: dict[tuple[Any, ...], Tiling | Infeasible] = {}
        self.initial = {name: value for name, value in binding.initial.items() if name not in binding.input_slots}
        self.buffers = [replace(each, in_place=True) if each.name in self.initial else each for each in buffers]
        others = [*self._macro_knobs, *PLATFORM_KNOBS]
        self._fields = [name for name, knob in self.knobs.items() if name not in others and not knob.definitions]
        self.knobs = _with_platform_knobs(self.knobs, target)
        self.default = {name: knob.default for name, knob in self.knobs.items()}
        if unused := [name for name in self._macro_knobs if not self.declarations.mentions(name)]:
            problem = f"The knob {unused[0]} would change nothing: the kernel never uses it."
            raise DefinitionError(f"{problem} {self._unknown(unused[0])}")

    @property
    def folder(self) -> Path:
        return self._host.folder

    def _is_own_knob(self, name: str) -> bool:
        return name in PLATFORM_KNOBS or bool(re.search(rf"(\.|->)\s*{name}\b", self.declarations.code))

    def listed(self, name: str) -> Sequence[Any]:
        """Beside a constant, `cores` and `ub_bytes` are searched only if op.py names them: no patch can set them."""
        has_constants = any(knob.definitions for knob in self.knobs.values())
        return () if has_constants and name not in self._operator.knobs else super().listed(name)

    @cached_property
    def host_files(self) -> set[Path]:
        return set(self._host.sources())

    def host_for(self, config: Config) -> Host:
        return self._host.edited(self._edits(config, self.host_files)) if self.changes(config) else self._host

    @once_if_frozen
    def read_sources(self) -> build.Sources:
        """Names the sources from the project's folder, so that a study survives a move of the whole."""
        paths = sorted({*(path.resolve() for path in self._kernel_sources().paths), *self._host.sources()})
        digests = {os.path.relpath(path, self._host.folder): build.digest_of(path) for path in paths}
        settings: list[object] = [self.file.auto_sync, self.file.defines]
        settings += self.file.options if self.target.time_source == "measured" else []
        settings += {self.file.mode} - {kernel_build.DEFAULT_MODE}
        digests["the build's settings"] = build.digest(settings)
        return build.Sources(paths, digests)

    def _tiled(self, config: Config) -> Tiling:
        host = self.host_for(config)
        key = host, config["cores"], config["ub_bytes"]
        if key not in self._tilings:
            try:
                self._tilings[key] = host.tile(self._binding, self._values, *key[1:])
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
        if not least <= tiling.blocks <= MOST_BLOCKS:
            raise Infeasible(f"{self.case} does not fit {config}: the tiling function asks for {tiling.blocks} blocks.")
        return tiling

    def tiling(self, config: Config) -> tuple[Tiling, tuple[Any, ...]]:
        return self._tiled(config), tuple(config[name] for name in self._fields)

    @once_if_frozen
    def _conditions(self) -> str:
        return " ".join(re.findall(r"#\s*(?:el)?if(?:.*\\\n)*.*", self.declarations.code))

    @once_if_frozen
    def _may_read(self, macro: str) -> bool:
        return self.declarations.may_read(macro)

    @once_if_frozen
    def _syncs_cores(self) -> bool:
        return bool(_SYNCS_CORES.search(self.declarations.code))

    def _macros(self, config: Config, tiling: Tiling) -> dict[str, str]:
        column = cases.column_of(self._binding.definition, self._binding.testcase)
        conditions = self._conditions()
        macros = {name: "1" for name in (self.file.mode,) if re.search(rf"\b{re.escape(name)}\b", conditions)}
        macros["DETERMINISTIC_MODE"] = "1" if self._binding.testcase.attributes.get(DETERMINISTIC) else "0"
        for parameter, slots in self._binding.parameters:
            slot = next(iter(slots.values()), None)
            name = parameter.name.upper()
            name += "_REF" * (f"DTYPE_{name}" in macros)  # an output with an input's name
            # An absent tensor has no macros. A kernel that never asks for them runs from a binary built with them.
            if not slot and re.search(rf"(defined|ifn?def)[\s(]*(DTYPE|ORIG_DTYPE|FORMAT)_{name}\b", conditions):
                continue
            dtype = slot.dtype if slot else parameter.dtype(column)
            macros[f"DTYPE_{name}"] = c_type(dtype)
            macros[f"ORIG_DTYPE_{name}"] = ge_dtype(dtype)
            macros[f"FORMAT_{name}"] = f"FORMAT_{slot.format if slot else 'ND'}"
        # Fewer macros make fewer builds.
        used = {name: value for name, value in macros.items() if self._may_read(name)}
        fixed = {"TILING_KEY_VAR": f"{tiling.key}UL"}
        if tiling.local_memory and self.target.time_source == "measured":  # the emulator has no dynamic UB
            fixed["BN3DLAB_DYNAMIC_UB"] = str(tiling.local_memory)
        return {**used, **self.file.defines, **fixed, **self._knob_macros(config)}

    def _tiling_argument(self, config: Config, tiling: Tiling) -> arguments.Struct | None:
        fields = {name: config[name] for name in self._fields if config[name] != AS_TILED}
        if not self._fields:
            return None
        own = self._tiling_struct or tiling.struct
        fitting = [name for name, members in self.declarations.structs.items() if set(self._fields) <= members.keys()]
        fitting = [name for name in fitting if self.declarations.reads_from_memory(name.rpartition("::")[2])]
        if own is None and len(fitting) != 1:
            problem = f"{' and '.join(fitting)} both have" if fitting else "No tiling struct of the kernel has"
            raise DefinitionError(
                f"{problem} {', '.join(self._fields)}. A knob is cores, ub_bytes, a macro in capitals, or a field of "
                "the tiling data, whose type `tiling_struct` can name."
            )
        # Every field is named to the compiler, so that a misspelt one shows at the default too.
        return arguments.Struct(own or fitting[0], dict.fromkeys(self._fields) | fields, tiling.data)

    def _tensors(self) -> list[Any]:
        definition = self._binding.definition
        tensors: list[Any] = []
        for parameter, slots in self._binding.parameters:
            if parameter.kind == "dynamic":
                tensors.append(arguments.TensorList({name: slot.shape for name, slot in slots.items()}))
            else:
                tensors.append(next(iter(slots), None))
        if any(parameter.shape_by_kernel for parameter in definition.outputs):
            tensors.append(SHAPES if self._binding.shaped_by_kernel else None)
        return tensors

    def plan(self, config: Config) -> Plan:
        tiling = self._tiled(config)
        tensors = self._tensors()
        entry = self.file.entry
        if len(entry.parameters) != len(tensors) + 2 and not self.declarations.mentions("__CCE_KT_TEST__"):
            raise DefinitionError(
                f"{entry.name} in {self.file.source} takes {len(entry.parameters)} addresses, and the OpDef makes "
                f"{len(tensors) + 2}: the inputs, the outputs, the workspace and the tiling."
            )
        struct = self._tiling_argument(config, tiling)
        given = [*tensors, arguments.WORKSPACE, struct.fields if struct else arguments.Bytes(tiling.data)]
        call = arguments.Call("bn3dlab_entry", tiling.blocks, given, {len(given) - 1: struct} if struct else {}, [])
        listed = ", ".join(tiling.template_arguments)
        wrapper = render(
            "project.asc",
            source=self.file.source,
            structs=self.host_for(config).tiling_structs(),
            struct=tiling.struct,
            entry=f"{entry.name}<{listed}>" if listed else entry.name,
            tensors=len(tensors),
            schedule_mode=tiling.schedule_mode,
            syncs_cores=self._syncs_cores(),
        )
        wrapped = build.store("entry.h", os.fsencode(wrapper))
        return Plan(wrapped, [call], self._macros(config, tiling), max(tiling.workspaces[:1], default=0))

    def variant(self, config: Config) -> Variant:
        return replace(super().variant(config), options=self.file.options)

    def describe(self, config: Config) -> dict[str, int]:
        tiling = self._tiled(config)
        return {"cores": tiling.blocks, "tiling_key": tiling.key, "workspace_bytes": sum(tiling.workspaces)}

    def figures(self, config: Config) -> tuple[tuple[Any, ...], list[int]]:
        """Reads the tiling data as words of 32 bits, since a plain struct's fields are known only to the compiler."""
        tiling = self._tiled(config)
        words = np.frombuffer(tiling.data, np.uint32, min(len(tiling.data) // 4, _MOST_WORDS))
        variant = tiling.key, *self._macros(config, tiling).items()
        return variant, [tiling.blocks, *np.where(words < _FLOAT_BITS, words, 0).tolist()]

    def distance(self, other: Case) -> float:
        return 0 if other == self.case else max(super().distance(other), 1)
