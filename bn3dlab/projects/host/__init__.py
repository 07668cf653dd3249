"""The host half of a vendor-form project: its OpDef, infershape and tiling, built with the host's compiler."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab.core.case import TENSOR_DTYPES, Arrays, Shape
from bn3dlab.core.errors import BuildError, DefinitionError, Infeasible, Unsupported
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators.testcases import Slot
from bn3dlab.projects.host.program import Builder, HostProgram, ask, facts, node, word
from bn3dlab.projects.host.sources import Layout, code
from bn3dlab.projects.host.sources import op_types as op_types
from bn3dlab.projects.opdef import DETERMINISTIC, Binding, OpDef, op_def
from bn3dlab.toolchain import build
from bn3dlab.toolchain.overlay import Edits

_UNSET = Slot((), "undefined")
# By the number of ge::DataType.
_TYPES = {dtype.number: dtype.c_type for dtype in TENSOR_DTYPES.values()}
_OF_A_TENSOR = 100_000_000  # from here up, ASCENDC_TPL_INPUT and _OUTPUT: whatever dtype that tensor has
_MOST_ANSWERS = 256  # that are kept, since a search asks for each tiling several times
_LIST, _MIX = 1, 2
_CHOICE = re.compile(r"ASCENDC_TPL_(\w+?)_SEL\s*\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")


@dataclass(frozen=True)
class Tiling:
    key: int
    blocks: int
    data: bytes
    workspaces: tuple[int, ...]  # as the project set them, so with the system's part
    template_arguments: tuple[str, ...]  # C++ text, where the project uses ASCENDC_TPL_*
    struct: str | None  # the class that ASCENDC_TPL_TILING_STRUCT_SEL or REGISTER_TILING_DATA_CLASS names for this key
    # CANN's functions for which ours gave an estimate. The emulator does not read their results; a card would.
    estimates: tuple[str, ...]
    schedule_mode: int  # 1 starts all blocks together
    local_memory: int  # bytes of dynamic UB


class _Member(msgspec.Struct):
    type: str
    name: str
    offset: int
    bytes: int
    count: int  # 0 unless it is an array


class StructLayout(msgspec.Struct):
    name: str
    bytes: int
    fields: list[_Member]


class _Struct(msgspec.Struct):
    file: str
    layout: StructLayout


class _KeyField(msgspec.Struct):
    name: str
    kind: str
    bits: int
    values: list[int]


class KeyTemplate(msgspec.Struct):
    """An ASCENDC_TPL_ARGS_DECL: how a tiling key packs the template arguments of the kernel's entry."""

    file: str
    fields: list[_KeyField]


class Description(msgspec.Struct):
    """The driver's answer to "describe"."""

    definition: dict[str, Any]
    by_value: list[int]
    structs: list[_Struct]
    struct_uses: dict[str, str]  # by the operator's type, with or without a key
    templates: list[KeyTemplate]
    selections: dict[str, str]  # each file's ASCENDC_TPL_SEL, as text


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


class Host:
    """A project's host code, built on first use and again after an edit. Nothing is written into the project."""

    def __init__(self, folder: Path, chip: str, op_type: str | None = None, opbase: Path | None = None) -> None:
        self.folder = Path(folder).resolve()
        self._chip = find_chip(chip)
        self._op_type = op_type
        self.opbase = opbase
        self._edits: Edits = {}
        self._stamps: dict[Path, tuple[int, int, int] | None] = {}

    def __repr__(self) -> str:
        return f"Host({self.folder}, {self._chip.name}, {self._op_type}) at {id(self):#x}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Host, (self.folder, self._chip.name, self._op_type, self.opbase)

    @once_if_frozen
    def _refresh(self) -> None:
        """Starts afresh on first use, and if a file has changed since."""
        if self._stamps and all(_stamp(path) == stamp for path, stamp in self._stamps.items()):
            return
        self._layout = Layout(self.folder, self._chip.name, self._op_type, self.opbase)
        self._start()
        self._stamps = {path: _stamp(path) for path in self._layout.watched()}

    def _start(self) -> None:
        self._builder = Builder(self._layout, self._edits)
        self._edited: dict[str, Host] = {}
        self._programs: dict[str, HostProgram | BuildError | Unsupported] = {}
        self._answers: dict[tuple[str, str], dict[str, Any]] = {}
        self._descriptions: dict[str, Description] = {}
        self._definition: OpDef | None = None

    def edited(self, edits: Edits) -> "Host":
        """Returns the host code as it would be with these edits."""
        self._refresh()
        if edits and repr(edits) not in self._edited:
            other = Host(self.folder, self._chip.name, self._op_type, self.opbase)
            other._layout, other._stamps = self._layout, self._stamps
            other._edits = edits
            other._start()
            self._edited.setdefault(repr(edits), other)
        return self._edited[repr(edits)] if edits else self

    def _watch(self, paths: list[Path]) -> list[Path]:
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps
        return paths

    def _read(self, part: str) -> list[Path]:
        return self._watch([path for unit in self._layout.seeds(part) for path in self._builder.read(unit)])

    def _key_lists(self) -> list[Path]:
        """Returns a source with the kernel's ASCENDC_TPL_* lists, if the tiling sets a plain number without them."""
        if any("ASCENDC_TPL_ARGS_DECL" in self._layout.text(path) for path in self._read("tiling")):
            return []
        headers = [path for path in self._layout.kernel_headers() if "ASCENDC_TPL_ARGS_DECL" in self._layout.text(path)]
        return [build.store("keys.cpp", os.fsencode(f'#include "{header}"\n')) for header in headers[:1]]

    def _program(self, part: str) -> HostProgram:
        if part not in self._programs:
            self._read(part)
            try:
                optional = {"tiling": self._key_lists, "infer": self._layout.graph_inference}.get(part, list)
                self._programs[part] = self._builder.program(self._layout.seeds(part), optional())
            except (BuildError, Unsupported) as error:
                self._programs[part] = error
            self._watch(self._builder.seen())
        if isinstance(program := self._programs[part], Exception):
            raise program
        return program

    def _ask(self, part: str, request: str, *words: object) -> dict[str, Any]:
        what = f"The {'infershape' if part == 'infer' else part} of {self._layout.op_type}"
        text = " ".join(map(str, [request, word(self._layout.op_type), *words]))
        if (key := (part, build.digest(text.encode()))) not in self._answers:
            if len(self._answers) >= _MOST_ANSWERS:
                self._answers.clear()
            self._answers[key] = ask(self._program(part), what, text)
        answer = self._answers[key]
        if "unregistered" in answer:
            raise DefinitionError(f"{what} is not registered for {self._chip.name} in {self.folder / 'op_host'}.")
        return answer

    def _described(self, part: str) -> Description:
        if part not in self._descriptions:
            self._descriptions[part] = msgspec.convert(self._ask(part, "describe"), Description)
        return self._descriptions[part]

    def definition(self) -> OpDef:
        """Returns the OpDef, with the inputs whose values the tiling or the infershape asks for."""
        self._refresh()
        if self._definition is None:
            read = partial(op_def, self._layout.op_type, self._chip.name, self._described("definition").definition)
            by_value: list[int] = []
            for part in ("tiling", "infer") if self._chip.name in read(()).socs else ():
                if any("DataDependency" in self._layout.text(unit) for unit in self._layout.seeds(part)):
                    with contextlib.suppress(BuildError, Unsupported):  # `tile` or `infer` will say it
                        by_value += self._described(part).by_value
            self._definition = read(by_value)
        return self._definition

    def infer(self, binding: Binding, values: Arrays, blank: bool = True) -> list[list[Shape]]:
        """Returns the shapes that the infershape gives each output's tensors. With `blank`, they start with none."""
        self._refresh()
        blanks = [
            {name: replace(slot, shape=() if blank else slot.shape, origin_shape=None) for name, slot in slots.items()}
            or {"": _UNSET}
            for slots in binding.outputs
        ]
        chip = facts(self._chip, self._chip.cores, self._chip.ub_bytes)
        inferred = iter(self._ask("infer", "infer", *chip, *node(replace(binding, outputs=blanks), values))["outputs"])
        return [[tuple(next(inferred)["shape"]) for _ in slots] for slots in blanks]

    def tile(self, binding: Binding, values: Arrays, cores: int, ub_bytes: int) -> Tiling:
        """Runs the tiling. As on a card, the 910B's is told 256 bytes less than `ub_bytes`."""
        self._refresh()
        chip = facts(self._chip, cores, ub_bytes, bool(binding.testcase.attributes.get(DETERMINISTIC)))
        answer = self._ask("tiling", "tile", *chip, *node(binding, values))
        key = answer["key"]
        arguments, selected = self._template_arguments(key, answer["template"])
        uses = self._described("tiling").struct_uses
        struct = selected or uses.get(f"{self._layout.op_type}_{key}", uses.get(self._layout.op_type))
        data = bytes.fromhex(answer["data"])
        workspaces, estimates = tuple(answer["workspaces"]), tuple(answer["estimates"])
        launch = answer["schedule_mode"], answer["local_memory"]
        return Tiling(key, answer["blocks"], data, workspaces, arguments, struct, estimates, *launch)

    def _template_arguments(self, key: int, packed_by: int) -> tuple[tuple[str, ...], str | None]:
        """Returns what a key packs. `packed_by` numbers its template, or is -1 if the tiling set a plain number."""
        declared = self._described("tiling")
        if packed_by >= 0:
            return _selection(key, declared.templates[packed_by], declared.selections)
        for template in declared.templates:
            if Path(os.path.normpath(template.file)) in self._layout.kernel_headers():
                with contextlib.suppress(Infeasible):  # the lists may be those of another chip's entry
                    return _selection(key, template, declared.selections)
                break
        return (), None

    @once_if_frozen
    def tiling_structs(self) -> str:
        """Returns the tiling's structs as C++, without any that the kernel declares and no tiling key uses."""
        self._refresh()
        declared = self._described("tiling")
        sources = self._program("tiling").sources
        kernel = " ".join(map(self._layout.text, self._layout.kernel_headers()))
        own_use = re.compile(rf"{self._layout.op_type}(_\d+)?")
        used = {name for use, name in declared.struct_uses.items() if own_use.fullmatch(use)}
        taken = set(re.findall(r"\b(?:struct|class)\s+(\w+)\s*\{", kernel)) - used
        own = [one.layout for one in declared.structs if Path(os.path.normpath(one.file)) in sources]
        return _struct_text({layout.name: layout for layout in own if layout.name not in taken})

    @once_if_frozen
    def sources(self) -> list[Path]:
        """Returns the host code's files. This builds the tiling, since only the linker tells which it needs."""
        self._refresh()
        paths = {path.resolve() for path in (*self._program("tiling").sources, *self._read("infer"))}
        return sorted(path for path in paths if not path.is_relative_to(build.cache_folder()))


def _struct_lines(layout: StructLayout) -> Iterator[str]:
    """Yields a struct's C++, with its gaps spelt out: a nested struct lies at a multiple of 8 whatever its members."""
    yield f"struct {layout.name} {{"
    end = 0
    for member in [*layout.fields, None]:
        start = member.offset if member else layout.bytes
        if start > end:
            yield f"    uint8_t gap{end}_[{start - end}] = {{}};"
        if member:
            yield f"    {member.type} {member.name}{[member.count] if member.count else ''} = {{}};"
            end = start + member.bytes
    yield "};"
    if layout.bytes:
        yield f"static_assert(sizeof({layout.name}) == {layout.bytes});"


def _struct_text(layouts: Mapping[str, StructLayout]) -> str:
    """Returns a header that declares the structs. A nested one that is not among them is CANN's, or the kernel's."""
    ordered: dict[str, StructLayout] = {}

    def add(name: str) -> None:
        if name in layouts and name not in ordered:
            for member in layouts[name].fields:
                add(member.type)
            ordered[name] = layouts[name]

    for name in layouts:
        add(name)
    lines = [line for layout in ordered.values() for line in _struct_lines(layout)]
    return "\n".join(['#include "kernel_tiling/kernel_tiling.h"', *lines, ""]) if lines else ""


def _unpacked(key: int, template: KeyTemplate) -> dict[str, int]:
    values = {}
    rest = key
    for part in template.fields:
        rest, value = divmod(rest, 1 << part.bits)
        if part.kind == "place":
            value = part.values[value] if value < len(part.values) else -1
        if value not in part.values and max(part.values, default=0) < _OF_A_TENSOR:
            raise Infeasible(f"The tiling key {key} gives {part.name} a value that {template.file} does not declare.")
        values[part.name] = value
    if rest:
        raise Infeasible(f"The tiling key {key} has more bits than the template arguments of {template.file}.")
    return values


def _allows(kind: str, words: Sequence[str], value: int) -> bool:
    """Returns whether a selection's list has the value. One that is not plain numbers allows all."""
    try:
        numbers = [int({"true": "1", "false": "0"}.get(word, word).strip("()").rstrip("uUlL"), 0) for word in words]
    except ValueError:
        return True
    if kind != "UINT":
        return value in numbers
    if numbers[0] == _LIST:
        return value in numbers[1:]
    end = 2 + 2 * numbers[1]
    in_range = any(low <= value <= high for low, high in zip(numbers[2:end:2], numbers[3:end:2], strict=False))
    return in_range or (numbers[0] == _MIX and value in numbers[end:])


def _selected_struct(key: int, values: Mapping[str, int], file: str, text: str) -> str | None:
    """Returns the tiling struct of the selection that has these values. The vendor builds a kernel only for those."""
    selections = text.split("ASCENDC_TPL_ARGS_SEL")[1:]
    for selection in selections:
        choices = [(kind, *map(str.strip, words.split(","))) for kind, words in _CHOICE.findall(selection)]
        if all(_allows(kind, words, values[name]) for kind, name, *words in choices if name in values):
            return next((name for kind, name, *_ in choices if kind == "TILING_STRUCT"), None)
    # Under a condition, the kernel's build may see selections that the host's does not.
    if selections and not re.search(r"#\s*(?:el)?if(?:def)?\b", code(Path(file))):
        shown = ", ".join(f"{name}={value}" for name, value in values.items())
        raise Infeasible(f"No ASCENDC_TPL_ARGS_SEL of {file} has {shown}, so the tiling key {key} has no kernel.")
    return None


def _selection(key: int, template: KeyTemplate, selections: Mapping[str, str]) -> tuple[tuple[str, ...], str | None]:
    """Returns the C++ text of the arguments that a key packs, and the tiling struct that is selected with them."""
    values = _unpacked(key, template)
    struct = _selected_struct(key, values, template.file, selections.get(template.file, ""))
    typed = {part.name for part in template.fields if part.kind == "type"}
    return tuple(_TYPES.get(value, "void") if name in typed else str(value) for name, value in values.items()), struct
