"""The tiler of a kernel folder with a knobs.toml and a tiling.h, whose functions Python calls and `export` ships."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from bn3dlab import workspace
from bn3dlab.core.case import DTYPES, TENSOR_DTYPES, Case, Config
from bn3dlab.core.errors import BackendError, Infeasible, InputError, NoKernel
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.operators.specs import require_known
from bn3dlab.operators.tiler import ANY_WHOLE_NUMBER, IDENTIFIER, Buffer, Knob, Target, Tiler, Variant, pack
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

_ENTRY = workspace.NATIVE / "runtime/tiling_entry.cpp"
_REASON_BYTES = 256  # Refusal in runtime/abi.h
_DTYPE_NUMBERS = {name: TENSOR_DTYPES[name].number for name in DTYPES}  # Case in runtime/abi.h
_SAY = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
_KNOBS_VERSION = 1
_Number = Annotated[int, msgspec.Meta(ge=ANY_WHOLE_NUMBER[0], le=ANY_WHOLE_NUMBER[1])]


@dataclass(frozen=True)
class HeaderKnob(Knob):
    fixed: bool = False  # the default holds, whatever default_knobs makes of it


class _KnobTable(msgspec.Struct):
    values: Annotated[list[_Number], msgspec.Meta(min_length=1)] | Literal["cores"]
    help: Any = ""
    define: str | None = None
    range: tuple[_Number, _Number] | None = None
    default: _Number | None = None
    start: _Number | None = None
    modelled: bool = True


class _KnobsFile(msgspec.Struct):
    version: int
    knobs: Annotated[dict[str, dict[str, Any]], msgspec.Meta(min_length=1)]
    chips: list[str] = []


def _convert(table: dict[str, Any], kind: Any, what: str) -> Any:
    require_known(f"field of {what}:", table, kind.__struct_fields__)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"In {what}: {error}.") from None


@cache
def _shipped_starts() -> dict[str, dict[str, dict[str, int]]]:
    return dict(workspace.read_toml(workspace.NATIVE / "runtime/starts.toml", 1)["operators"])


def _starts(operator: str, folder: str, tables: dict[str, dict[str, Any]]) -> dict[str, int]:
    """Returns the shipped defaults that are only starts: the operator's own, or those of the file that it copied."""

    def likeness(starts: dict[str, int]) -> tuple[bool, int]:
        same = sum(tables.get(name, {}).get("default") == value for name, value in starts.items())
        return starts.keys() <= tables.keys(), same

    shipped = {name: folders[folder] for name, folders in _shipped_starts().items() if folder in folders}
    return shipped.get(operator) or max(shipped.values(), key=likeness, default={})


def _read_knobs(path: Path, operator: str, target: Target) -> tuple[dict[str, HeaderKnob], list[str]]:
    """Returns the knobs of a knobs.toml, and the chips that it limits the kernel to, if any."""
    content = workspace.read_toml(path, _KNOBS_VERSION)
    try:
        file = _convert(content, _KnobsFile, "the file")
        starts = _starts(operator, target.folder, file.knobs)
        knobs = {
            name: _knob(name, _convert(table, _KnobTable, f"the knob {name}"), target.cores, starts)
            for name, table in file.knobs.items()
        }
        macros = [knob.define for knob in knobs.values() if knob.define]
        if len(set(macros)) < len(macros):
            raise InputError(f"Two knobs define {max(macros, key=macros.count)}.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return knobs, file.chips


def _knob(name: str, table: _KnobTable, cores: int, starts: dict[str, int]) -> HeaderKnob:
    for word in (name, name if table.define is None else table.define):
        if not IDENTIFIER.fullmatch(word):
            raise InputError(f"{word!r} must be a C identifier: letters, digits and underscores.")
    values = [cores, *(2**n for n in range(cores.bit_length()))] if table.values == "cores" else table.values
    if table.range and not table.range[0] <= min(values) <= max(values) <= table.range[1]:
        raise InputError(f"The range of {name} must be [lowest, highest] and hold all its values.")
    if None not in (table.default, table.start):
        raise InputError(f"Give {name} a default, which holds for every case, or a start for default_knobs; not both.")
    default = next(each for each in (table.default, table.start, values[0]) if each is not None)
    fixed = table.default is not None and default != starts.get(name)
    knob = HeaderKnob(name, tuple(sorted(set(values))), default, table.define, table.range, table.modelled, fixed)
    knob.check(default)
    return knob


def _kernel_source(operator: str, target: Target) -> Path:
    """Finds the kernel's file. A workspace's folder supplies all of it, and a file in it goes before a chip's own."""
    folder = workspace.kernel_file(f"{operator}/{target.folder}")
    if not folder.is_dir():
        raise NoKernel(f"{operator} has no kernel for the {target.name} back end.")
    chips_folder = folder / f"arch{target.arch // 100}"
    if (folder / target.source).exists() or not any(folder.glob("arch[0-9]*/")):
        return folder / target.source
    if not chips_folder.is_dir():
        raise BackendError(f"The kernel of {operator} does not support {target.chip}: there is no {chips_folder}.")
    return chips_folder / target.source


def _packed(case: Case) -> bytes:
    axes = (*case.shape, *[1] * (8 - len(case.shape)))
    return pack([case.item_bytes, case.channel_axis, len(case.shape), *axes, _DTYPE_NUMBERS.get(case.dtype, -1)])


class HeaderTiler(Tiler):
    most_listed = 200_000
    exports_its_rule = True

    def __init__(self, case: Case, target: Target, buffers: Sequence[Buffer]) -> None:
        super().__init__(case, target)
        self.source = _kernel_source(case.operator, target)
        self._buffers = buffers
        if not (self.source.exists() and self.source.with_name("knobs.toml").exists()):
            self.read_sources()  # raises, with the file's name
        knobs, chips = _read_knobs(self.source.with_name("knobs.toml"), case.operator, target)
        self.knobs = knobs
        if chips and target.chip not in chips:
            raise BackendError(f"The kernel of {case.operator} does not support {target.chip}, only {chips}.")
        self._defines = {**case.defines, "BN3DLAB_KNOB_NAMES": ",".join(self.knobs)}
        self._library = build.load(host_compiler(), _ENTRY, self._defines, self.source.parent)
        self._problem = _packed(case), pack([target.cores, target.cache_bytes, target.ub_bytes, target.arch])
        values = (ctypes.c_int64 * len(self.knobs))(*(knob.default for knob in self.knobs.values()))
        self._library.bn3dlab_default_knobs(*self._problem, values)
        fixed = {name: knob.default for name, knob in knobs.items() if knob.fixed}
        self.default = dict(zip(self.knobs, values, strict=True)) | fixed
        if rule := getattr(self._library, "bn3dlab_baseline_knobs", None):
            rule.restype = ctypes.c_char_p
            self.baseline_label = rule(*self._problem, values).decode()
            self.baseline = dict(zip(self.knobs, values, strict=True))

    @once_if_frozen
    def read_sources(self) -> build.Sources:
        return build.read_sources([self.source, self.source.with_name("knobs.toml"), _ENTRY], self.source.parent)

    def tiling(self, config: Config) -> bytes:
        tiling = ctypes.create_string_buffer(self._library.bn3dlab_tiling_bytes())
        reason = ctypes.create_string_buffer(_REASON_BYTES)
        self._library.bn3dlab_make_tiling(*self._problem, pack(config[name] for name in self.knobs), tiling, reason)
        if reason.value:
            raise Infeasible(f"{self.case} does not fit {config}: {reason.value.decode(errors='replace')}")
        return tiling.raw

    def describe(self, config: Config) -> dict[str, int]:
        figures: dict[str, int] = {}
        if describe := getattr(self._library, "bn3dlab_describe", None):
            describe(self.tiling(config), _SAY(lambda name, value: figures.update({name.decode(): value})))
        return figures

    def distance(self, other: Case) -> float:
        self._library.bn3dlab_distance.restype = ctypes.c_double
        return float(self._library.bn3dlab_distance(_packed(other), self._problem[0]))

    def variant(self, config: Config) -> Variant:
        tiling = self.tiling(config)
        workspace_bytes = 0
        if size := getattr(self._library, "bn3dlab_workspace_bytes", None):
            size.restype = ctypes.c_int64
            workspace_bytes = size(tiling)
        macros = {knob.define: str(config[name]) for name, knob in self.knobs.items() if knob.define}
        defines = {**self._defines, "DTYPE": self.case.dtype, **macros}
        return Variant(self.case, self.source, defines, tiling, self._buffers, workspace_bytes)
