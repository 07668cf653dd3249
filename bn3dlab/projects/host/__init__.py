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
from bn3dlab.projects.host import host_run
from bn3dlab.projects.host.host_build import Builder, Program
from bn3dlab.projects.host.host_declarations import op_def, our_dtype, struct_text
from bn3dlab.projects.host.host_keys import template_arguments
from bn3dlab.projects.host.host_run import HostFault
from bn3dlab.projects.host.host_sources import Layout, op_types
from bn3dlab.projects.host.records import Attribute, Call, OpDef, Parameter, TensorDesc, Tiling
from bn3dlab.toolchain import build

__all__ = ["Attribute", "Call", "Host", "HostFault", "OpDef", "Parameter", "TensorDesc", "Tiling", "op_types"]

_UNSET = TensorDesc((), "undefined")
_NO_KEY = 2**64 - 1  # what GET_TPL_TILING_KEY gives for arguments that it cannot pack
_SHOWN_ERRORS = 3


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


class _Builds:
    """The programs of a project as its files are now, each built on first use."""

    def __init__(self, folder: Path, chip: str, op_type: str | None) -> None:
        self.layout, self._chip = Layout(folder, chip, op_type), chip
        self.op_type, self._builder = self.layout.op_type, Builder(self.layout)
        self._programs: dict[str, Program | BuildError] = {}
        self._described: dict[str, dict[str, Any]] = {}
        self._stamps = {path: _stamp(path) for path in self.layout.watched()}

    def stale(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def _watch(self, paths: Iterable[Path]) -> list[Path]:
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps
        return list(paths)

    def read(self, part: str) -> list[Path]:
        return self._watch([path for unit in self.layout.seeds(part) for path in self._builder.read(unit).paths])

    def _key_lists(self) -> list[Path]:
        """Where the tiling sets a plain number, only the kernel includes the lists that give it a meaning."""
        if any("ASCENDC_TPL_ARGS_DECL" in self.layout.text(path) for path in self.read("tiling")):
            return []
        headers = [path for path in self.layout.kernel_headers() if "ASCENDC_TPL_ARGS_DECL" in self.layout.text(path)]
        return [build.store("keys.cpp", os.fsencode(f'#include "{header}"\n')) for header in headers[:1]]

    def program(self, part: str) -> Program:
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

    def ask(self, part: str, request: str, *words: object) -> dict[str, Any]:
        what = f"The {'infershape' if part == 'infer' else part} of {self.op_type}"
        answer = host_run.ask(self.program(part), what, [request, host_run.word(self.op_type), *words])
        if answer.get("unregistered"):
            raise DefinitionError(f"{what} is not registered for {self._chip} in {self.layout.folder / 'op_host'}.")
        if answer.get("refused") or answer.get("key") == _NO_KEY:
            logged = [
                f"{log['text'].strip()} ({os.path.normpath(log['file'])}:{log['line']})" for log in answer["errors"]
            ]
            reason = "; ".join(logged[:_SHOWN_ERRORS]) or answer["printed"] or "it logged no reason"
            raise Infeasible(f"{what} refuses this case: {reason}")
        return answer

    def described(self, part: str) -> dict[str, Any]:
        if part not in self._described:
            self._described[part] = self.ask(part, "describe")
        return self._described[part]

    @cached_property
    def declared(self) -> OpDef:
        """Without what the tiling and the infershape add."""
        return op_def(self.op_type, self._chip, self.described("definition")["definition"], ())

    @cached_property
    def definition(self) -> OpDef:
        by_value: list[int] = []
        for part in ("tiling", "infer") if self._chip in self.declared.socs else ():
            if any("DataDependency" in self.layout.text(unit) for unit in self.layout.seeds(part)):
                with contextlib.suppress(BuildError):  # `tile` or `infer` will say it
                    by_value += self.described(part)["by_value"]
        by_value = [index for index in by_value if index < len(self.declared.inputs)]
        return op_def(self.op_type, self._chip, self.described("definition")["definition"], by_value)


class Host:
    """Builds on first use, and again after an edit. It writes nothing into the project."""

    def __init__(self, folder: Path, chip: str, op_type: str | None = None) -> None:
        self.folder, self.chip, self.op_type = Path(folder).resolve(), find_chip(chip).name, op_type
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
        """Of `call.outputs`, which may be empty, only the number of tensors and their dtypes and formats are used."""
        builds, chip = self._current(), find_chip(self.chip)
        definition = builds.declared
        listed = [
            len(group) for one, group in zip(definition.inputs, call.inputs, strict=False) if one.kind == "dynamic"
        ]
        blanks = [
            [replace(tensor, shape=(), origin_shape=None) for tensor in given]
            or [_UNSET] * (listed[0] if output.kind == "dynamic" and listed else 1)
            for output, given in zip(definition.outputs, [*call.outputs, *[()] * len(definition.outputs)], strict=False)
        ]
        words = (
            *host_run.facts(chip, chip.cores, chip.ub_bytes),
            *host_run.node(definition, replace(call, outputs=blanks)),
        )
        inferred, column = iter(builds.ask("infer", "infer", *words)["outputs"]), _column(definition, call)
        return [
            [
                TensorDesc(tuple(found["shape"]), output.dtypes[column], output.formats[column])
                if (dtype := our_dtype(found["dtype"])) == _UNSET.dtype
                else TensorDesc(
                    tuple(found["shape"]), dtype, output.formats[column] if blank is _UNSET else blank.format
                )
                for blank, found in zip(group, inferred, strict=False)
            ]
            for output, group in zip(definition.outputs, blanks, strict=True)
        ]

    def tile(self, call: Call, cores: int, ub_bytes: int) -> Tiling:
        """As on a card, the 910B's tiling is told 256 bytes less than `ub_bytes`."""
        builds = self._current()
        facts = host_run.facts(
            find_chip(self.chip), whole_number("cores", cores, 1), whole_number("ub_bytes", ub_bytes, 1)
        )
        answer = builds.ask("tiling", "tile", *facts, *host_run.node(builds.declared, call))
        key, declared = answer["key"], builds.described("tiling")
        templates = declared["templates"]
        if answer["template"] >= 0:
            templates = [templates[answer["template"]]]
        else:
            templates = [
                one for one in templates if Path(os.path.normpath(one["file"])) in builds.layout.kernel_headers()
            ]
        arguments, selected = None, None
        try:
            if templates:
                arguments, selected = template_arguments(key, templates[0], declared["selections"])
        except Infeasible:
            if answer["template"] >= 0:  # else the lists may be those of another chip's entry
                raise
        uses = declared["struct_uses"]
        return Tiling(
            key,
            answer["blocks"],
            bytes.fromhex(answer["data"]),
            tuple(answer["workspaces"]),
            arguments,
            uses.get(f"{builds.op_type}_{key}", uses.get(builds.op_type)),
            answer["local_memory"],
            answer["schedule_mode"],
            selected,
            tuple(answer["estimates"]),
        )

    def tiling_structs(self) -> str:
        """Leaves out a struct that the kernel's headers declare too, unless it is registered for the operator."""
        builds = self._current()
        declared, sources = builds.described("tiling"), builds.program("tiling").sources
        kernel = " ".join(map(builds.layout.text, builds.layout.kernel_headers()))
        used = {name for use, name in declared["struct_uses"].items() if re.fullmatch(rf"{builds.op_type}(_\d+)?", use)}
        taken = set(re.findall(r"\b(?:struct|class)\s+(\w+)\s*\{", kernel)) - used
        own = [one["layout"] for one in declared["structs"] if Path(os.path.normpath(one["file"])) in sources]
        return struct_text({layout["name"]: layout for layout in own if layout["name"] not in taken})

    def sources(self) -> list[Path]:
        """Builds the tiling, since only the linker tells which of its neighbours' files it needs."""
        builds = self._current()
        paths = {*builds.program("tiling").sources, *builds.read("infer")}
        return sorted(path for path in paths if not path.is_relative_to(build.cache_folder()))


def _column(definition: OpDef, call: Call) -> int:
    """The OpDef's column that fits the inputs best, for an output whose dtype the infershape does not set."""
    given = [(one, group[0]) for one, group in zip(definition.inputs, call.inputs, strict=True) if group]

    def fit(column: int) -> tuple[int, int]:
        dtypes = sum(one.dtypes[column] == tensor.dtype for one, tensor in given)
        return dtypes, sum(one.formats[column] == tensor.format for one, tensor in given)

    return max(range(len(definition.outputs[0].dtypes)), key=fit) if definition.outputs else 0
