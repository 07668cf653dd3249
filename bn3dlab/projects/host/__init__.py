"""The host half of a vendor-form project: its OpDef, infershape and tiling, built with the host's compiler."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bn3dlab.core.errors import BuildError, DefinitionError, Infeasible, whole_number
from bn3dlab.emulator.chips import find_chip
from bn3dlab.projects.host import records
from bn3dlab.projects.host.program import Answer, Builder, HostFault, HostProgram, ask, facts, node, word
from bn3dlab.projects.host.records import Attribute, Call, Description, OpDef, Parameter, TensorDesc, Tiling
from bn3dlab.projects.host.sources import Layout, op_types
from bn3dlab.toolchain import build

__all__ = ["Attribute", "Call", "Host", "HostFault", "OpDef", "Parameter", "TensorDesc", "Tiling", "op_types"]

_UNSET = TensorDesc((), "undefined")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


class _Builds:
    """The programs of a project as its files are now, each built on first use."""

    def __init__(self, folder: Path, chip: str, op_type: str | None) -> None:
        self.layout = Layout(folder, chip, op_type)
        self.op_type = self.layout.op_type
        self._chip = chip
        self._builder = Builder(self.layout)
        self._programs: dict[str, HostProgram | BuildError] = {}
        self._described: dict[str, Description] = {}
        self._stamps = {path: _stamp(path) for path in self.layout.watched()}

    def stale(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def _watch(self, paths: Iterable[Path]) -> list[Path]:
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps
        return list(paths)

    def read(self, part: str) -> list[Path]:
        return self._watch([path for unit in self.layout.seeds(part) for path in self._builder.read(unit)])

    def _key_lists(self) -> list[Path]:
        """Returns a source with the kernel's ASCENDC_TPL_* lists, if the tiling sets a plain number without them."""
        if any("ASCENDC_TPL_ARGS_DECL" in self.layout.text(path) for path in self.read("tiling")):
            return []
        headers = [path for path in self.layout.kernel_headers() if "ASCENDC_TPL_ARGS_DECL" in self.layout.text(path)]
        return [build.store("keys.cpp", os.fsencode(f'#include "{header}"\n')) for header in headers[:1]]

    def program(self, part: str) -> HostProgram:
        if part not in self._programs:
            self.read(part)
            try:
                optional = {"tiling": self._key_lists, "infer": self.layout.graph_inference}.get(part, list)
                built = self._builder.program(self.layout.seeds(part), optional())
                self._programs[part] = built
                self._watch(built.sources)
            except BuildError as error:
                self._programs[part] = error
                self._watch(self._builder.seen())
        if isinstance(program := self._programs[part], BuildError):
            raise program
        return program

    def ask(self, part: str, request: str, schema: type[Answer], *words: object) -> Answer:
        what = f"The {'infershape' if part == 'infer' else part} of {self.op_type}"
        answer = ask(self.program(part), what, [request, word(self.op_type), *words], schema)
        if answer is None:
            raise DefinitionError(f"{what} is not registered for {self._chip} in {self.layout.folder / 'op_host'}.")
        return answer

    def described(self, part: str) -> Description:
        if part not in self._described:
            self._described[part] = self.ask(part, "describe", Description)
        return self._described[part]

    @cached_property
    def declared(self) -> OpDef:
        """Returns the OpDef without what the tiling and the infershape add."""
        return records.op_def(self.op_type, self._chip, self.described("definition").definition, ())

    @cached_property
    def definition(self) -> OpDef:
        by_value: list[int] = []
        for part in ("tiling", "infer") if self._chip in self.declared.socs else ():
            if any("DataDependency" in self.layout.text(unit) for unit in self.layout.seeds(part)):
                with contextlib.suppress(BuildError):  # `tile` or `infer` will say it
                    by_value += self.described(part).by_value
        by_value = [index for index in by_value if index < len(self.declared.inputs)]
        return records.op_def(self.op_type, self._chip, self.described("definition").definition, by_value)


class Host:
    """A project's host code, built on first use and again after an edit. Nothing is written into the project."""

    def __init__(self, folder: Path, chip: str, op_type: str | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.chip = find_chip(chip).name
        self.op_type = op_type
        self._builds: _Builds | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Host, (self.folder, self.chip, self.op_type)

    def _current(self) -> _Builds:
        if self._builds is None or self._builds.stale():
            self._builds = _Builds(self.folder, self.chip, self.op_type)
        return self._builds

    def definition(self) -> OpDef:
        return self._current().definition

    def infer(self, call: Call) -> list[list[TensorDesc]]:
        """Runs the infershape. Of `call.outputs`, which may be empty, only the counts, dtypes and formats are used."""
        builds = self._current()
        chip = find_chip(self.chip)
        definition = builds.declared
        listed = [
            len(group) for one, group in zip(definition.inputs, call.inputs, strict=False) if one.kind == "dynamic"
        ]
        blanks = [
            [replace(tensor, shape=(), origin_shape=None) for tensor in given]
            or [_UNSET] * (listed[0] if output.kind == "dynamic" and listed else 1)
            for output, given in zip(definition.outputs, [*call.outputs, *[()] * len(definition.outputs)], strict=False)
        ]
        words = *facts(chip, chip.cores, chip.ub_bytes), *node(definition, replace(call, outputs=blanks))
        inferred = iter(builds.ask("infer", "infer", records.InferAnswer, *words).outputs)
        column = _column(definition, call)

        def filled(output: Parameter, blank: TensorDesc) -> TensorDesc:
            found = next(inferred)
            if (dtype := records.our_dtype(found.dtype)) == _UNSET.dtype:
                return TensorDesc(found.shape, output.dtypes[column], output.formats[column])
            return TensorDesc(found.shape, dtype, output.formats[column] if blank is _UNSET else blank.format)

        return [[filled(one, blank) for blank in group] for one, group in zip(definition.outputs, blanks, strict=True)]

    def tile(self, call: Call, cores: int, ub_bytes: int) -> Tiling:
        """Runs the tiling. As on a card, the 910B's is told 256 bytes less than `ub_bytes`."""
        builds = self._current()
        chip = facts(find_chip(self.chip), whole_number("cores", cores, 1), whole_number("ub_bytes", ub_bytes, 1))
        answer = builds.ask("tiling", "tile", records.TileAnswer, *chip, *node(builds.declared, call))
        declared = builds.described("tiling")
        if answer.template >= 0:
            templates = [declared.templates[answer.template]]
        else:
            headers = builds.layout.kernel_headers() if declared.templates else []
            templates = [one for one in declared.templates if Path(os.path.normpath(one.file)) in headers]
        arguments = selected = None
        try:
            if templates:
                selections = declared.selections.get(templates[0].file, "")
                arguments, selected = records.template_arguments(answer.key, templates[0], selections)
        except Infeasible:
            if answer.template >= 0:  # else the lists may be those of another chip's entry
                raise
        return Tiling(
            answer.key,
            answer.blocks,
            bytes.fromhex(answer.data),
            answer.workspaces,
            arguments,
            declared.struct_uses.get(f"{builds.op_type}_{answer.key}", declared.struct_uses.get(builds.op_type)),
            answer.local_memory,
            answer.schedule_mode,
            selected,
            answer.estimates,
        )

    def tiling_structs(self) -> str:
        """Returns the tiling's structs as C++, without any that the kernel declares and no tiling key uses."""
        builds = self._current()
        declared = builds.described("tiling")
        sources = builds.program("tiling").sources
        kernel = " ".join(map(builds.layout.text, builds.layout.kernel_headers()))
        used = {name for use, name in declared.struct_uses.items() if re.fullmatch(rf"{builds.op_type}(_\d+)?", use)}
        taken = set(re.findall(r"\b(?:struct|class)\s+(\w+)\s*\{", kernel)) - used
        own = [one.layout for one in declared.structs if Path(os.path.normpath(one.file)) in sources]
        return records.struct_text({layout.name: layout for layout in own if layout.name not in taken})

    def sources(self) -> list[Path]:
        """Returns the host code's files. This builds the tiling, since only the linker tells which it needs."""
        builds = self._current()
        paths = {*builds.program("tiling").sources, *builds.read("infer")}
        return sorted(path for path in paths if not path.is_relative_to(build.cache_folder()))


def _column(definition: OpDef, call: Call) -> int:
    """Returns the OpDef's column that fits the inputs best, for an output whose dtype the infershape does not set."""
    given = [(one, group[0]) for one, group in zip(definition.inputs, call.inputs, strict=True) if group]

    def fit(column: int) -> tuple[int, int]:
        dtypes = sum(one.dtypes[column] == tensor.dtype for one, tensor in given)
        return dtypes, sum(one.formats[column] == tensor.format for one, tensor in given)

    return max(range(len(definition.outputs[0].dtypes)), key=fit) if definition.outputs else 0
