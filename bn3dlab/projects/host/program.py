"""Links a project's host code with native/host's driver into a program, and puts questions to that program."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab import workspace
from bn3dlab.core.case import Arrays
from bn3dlab.core.errors import BuildError, HostFault, HostHang, Infeasible, InputError, InputTypeError, Unsupported
from bn3dlab.emulator.chips import Chip
from bn3dlab.operators.specs import require_known
from bn3dlab.operators.testcases import Slot
from bn3dlab.projects import opbase
from bn3dlab.projects.host.sources import Layout
from bn3dlab.projects.opdef import Attribute, Binding, Named, ge_dtype, our_dtype
from bn3dlab.toolchain import build, host
from bn3dlab.toolchain.compiler import CompilerFailed, explain, host_compiler, missing_headers
from bn3dlab.toolchain.overlay import Edits, overlaid

FOLDER = workspace.NATIVE / "host"
_KERNEL_TILING = workspace.NATIVE / "emulator/include/kernel_tiling/kernel_tiling.h"
# Tiling runs for microseconds, so only the compile time counts.
_FLAGS = ("-w", "-fpermissive", "-Wno-narrowing", "-fPIE", "-ffunction-sections", "-fdata-sections")
_INCLUDE = re.compile(rb'#\s*include\s*["<]([\w/.+-]+)[">]')
_UNDEFINED = re.compile(r"undefined (?:reference to [`']|symbol: )([\w.$]+)")
_MOST_COMPILERS = 8
_LEFT_OUT = "If they are CANN's, bn3dlab does not have them: matmul and graph mode are left out."
_SHOWN_ERRORS = 3
_NO_KEY = 2**64 - 1  # what GET_TPL_TILING_KEY gives for arguments that it cannot pack
SECONDS = 10
_MOST_AXES = 25  # of gert::Shape
_ITEMS = {"int": np.int64, "float": np.float32, "bool": np.bool_}
_ABSENT = Slot((), "undefined", "NULL")
# From CANN's platform files. The cores, UB and L2 come from the caller and chips.toml.
_FACTS = {"l1_size": 512 << 10, "l0_a_size": 64 << 10, "l0_b_size": 64 << 10, "ubblock_size": 32, "vec_calc_size": 128}
_CHIP_FACTS: dict[str, dict[str, object]] = {
    "ascend950": {"Short_SoC_version": "Ascend950", "l0_c_size": 256 << 10, "vector_reg_width": 256},
    "ascend910b": {"Short_SoC_version": "Ascend910B", "l0_c_size": 128 << 10},
}
_ENDINGS: dict[int, str] = {
    signal.SIGFPE: "divided an integer by zero",
    signal.SIGSEGV: "crashed on a bad address",
    signal.SIGBUS: "crashed on a bad address",
    signal.SIGABRT: "aborted",
    signal.SIGXFSZ: "printed without end",
}


@dataclass(frozen=True)
class HostProgram:
    path: Path
    sources: list[Path]  # the project's and its repository's
    undefined: list[str]  # functions that no source defines: a call of one ends the program
    failures: list[str]  # why the files that would define some of them did not compile
    unsupported: str  # why, if some of them are atvoss's


class Builder:
    """Builds a project's programs. It optimises only if it is given the `first` builder, whose link has failed."""

    def __init__(self, layout: Layout, edits: Edits, first: "Builder | None" = None) -> None:
        self._edits = edits
        self._layout = layout
        self._first = first
        self._plain = host_compiler().with_flags("-O2" if first else "-O0", *_FLAGS).with_all_errors()
        ours = {path.relative_to(FOLDER).as_posix(): path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()}
        ours["include/kernel_tiling.h"] = _KERNEL_TILING.read_bytes()
        ours["prelude.h"] = b'#include "include/cann/core.h"\n'
        # A precompiled header is tied to its files' paths and times, so it is made from a copy.
        digests = {name: build.digest(content) for name, content in ours.items()}
        self._home = build.cache_folder() / "host" / build.digest([digests, self._plain.command, str(self._plain)])
        for name, content in ours.items():
            build.write(self._home / name, content)
        self._compiler = self._plain.with_flags("-include", self._home / "prelude.h", "-x", "c++")
        self._search = [f"-I{folder}" for folder in (*layout.includes, self._home / "include", self._home / "aliases")]
        self._aliases = {
            "" if header == "cann/core.h" else f'#include "{self._home / "include" / header}"\n': patterns
            for header, patterns in workspace.read_toml(FOLDER / "aliases.toml", 1)["headers"].items()
        }
        self._read: dict[Path, list[Path]] = {}

    def read(self, unit: Path) -> list[Path]:
        """Returns the file and all that it includes from the project and its repository."""
        if unit not in self._read:
            self._read[unit] = build.read_sources([unit], *self._layout.includes).paths
        return self._read[unit]

    def seen(self) -> list[Path]:
        return [path for paths in self._read.values() for path in paths]

    def _precompile(self) -> None:
        if not (link := self._home / "prelude.h.gch").exists():
            with suppress(OSError):  # another process was first; and without it a build is only slower
                link.symlink_to(build.output(self._plain, ".gch", "-x", "c++-header", self._home / "prelude.h"))

    def _driver(self) -> Path:
        source = self._home / "driver/driver.cpp"
        return build.output(self._compiler, ".o", f"-I{self._home / 'include'}", "-g0", "-c", source)

    def _object(self, unit: Path) -> Path:
        """Compiles a file. The folders of headers are not in the key, so a family of operators shares its objects."""
        names = {name.decode() for path in self.read(unit) for name in _INCLUDE.findall(path.read_bytes())}
        build.write_aliases(self._home / "aliases", names, self._aliases)
        compiler = self._compiler.with_flags("-c")
        try:
            source = overlaid(unit, self._layout.includes, self._edits)
            return build.compiled(compiler, source, self._layout.includes, ".o", self._search, key=str(unit))
        except CompilerFailed as failure:
            first_errors = str(failure)
        if not self._layout.opbase and any("atvoss/" in name for name in names):
            raise Unsupported(f"{unit.name} uses atvoss, and no opbase was found to supply it. {opbase.HOW_TO_GET}")
        check_syntax = partial(self._compiler.check, *self._search, "-fsyntax-only", unit)
        headers, errors = missing_headers(first_errors, check_syntax)
        raise BuildError(explain(unit, first_errors, headers, errors, _LEFT_OUT))

    def _link(self, objects: list[Path]) -> tuple[Path, list[str]]:
        """Returns the program, and the symbols that no object defines. Each of those leads to the driver's stand-in."""
        linker = self._plain.with_flags("-pie", "-Wl,--gc-sections,--no-demangle,--allow-multiple-definition", *objects)

        def list_undefined(listing: Path) -> None:
            try:
                build.output(linker, ".exe")
                listing.touch()
            except CompilerFailed as failure:
                if not (symbols := sorted(set(_UNDEFINED.findall(str(failure))))):
                    raise
                listing.write_text("\n".join(symbols))

        try:
            symbols = build.cached(linker, "undefined", ".txt", list_undefined).read_text().split()
            path = build.output(linker, ".exe", *(f"-Wl,--defsym={symbol}=bn3dlab_undefined" for symbol in symbols))
        except CompilerFailed as failure:
            raise BuildError(f"The host code of {self._layout.folder} did not link:\n{failure!s:.2000}") from None
        if symbols and shutil.which("c++filt"):
            symbols = subprocess.check_output(["c++filt", *symbols], text=True).splitlines()
        return path, symbols

    def _neighbour(self, unit: Path) -> Path | BuildError | Unsupported:
        try:
            return self._object(unit)
        except (BuildError, Unsupported) as error:
            return error

    def program(self, required: Sequence[Path], optional: Sequence[Path]) -> HostProgram:
        """Builds these files, and those of the repository that define what they leave undefined.

        Such a file, like an `optional` one, may fail to compile, as one for the cube cores does: that matters only to a
        case that reaches it.
        """
        self._precompile()
        units = list(required)
        errors: list[Exception] = []
        with ThreadPoolExecutor(min(len(host.core_numbers()), _MOST_COMPILERS)) as pool:
            driver = pool.submit((self._first or self)._driver)
            objects = list(pool.map(self._object, units))
            more = list(optional)
            while True:
                units += more
                results = list(pool.map(self._neighbour, more))
                objects += [result for result in results if isinstance(result, Path)]
                errors += [result for result in results if isinstance(result, Exception)]
                path, undefined = self._link([*objects, driver.result()])
                read = sorted({file for unit in units for file in self.read(unit)})
                if not (more := self._layout.definers(undefined, read) if undefined else []):
                    break
        failures = [str(error) for error in errors]
        unsupported = next((str(error) for error in errors if isinstance(error, Unsupported)), "")
        base = self._layout.opbase
        if base and not base.tiling_sources() and any("Ops::Base::" in symbol for symbol in undefined):
            unsupported = f"{base.root} has atvoss's headers, but not the sources of its tiling. {opbase.HOW_TO_GET}"
        if data := [symbol for symbol in undefined if "(" not in symbol]:
            if unsupported:
                raise Unsupported(unsupported)
            # A `static const` member with no definition links in the vendor's build, which folds it away.
            if not self._first and not failures:
                return Builder(self._layout, self._edits, self).program(required, optional)
            lacking = f"No host source of {self._layout.folder} or its repository defines {', '.join(data)}."
            raise BuildError("\n".join(failures or [lacking]))
        return HostProgram(path, read, undefined, failures, unsupported)


def word(content: str | bytes) -> str:
    return "x" + (content.encode() if isinstance(content, str) else content).hex()


def facts(chip: Chip, cores: int, ub_bytes: int, deterministic: bool = False) -> Iterator[object]:
    """Yields the words of a request that describe the chip."""
    cubes = max(cores // 2, 1)  # both chips have two vector cores to a cube core
    known = {**_FACTS, **_CHIP_FACTS[chip.name], "NpuArch": chip.arch.removeprefix("dav-"), "l2_size": chip.l2_bytes}
    known |= {"vector_core_cnt": cores, "cube_core_cnt": cubes, "ai_core_cnt": cubes, "ub_size": ub_bytes}
    known["deterministic"] = int(deterministic)
    yield len(known)
    yield from (f"{key} {value}" for key, value in known.items())


@cache
def _names(table: str, prefix: str = "") -> list[str]:
    rows = (FOLDER / "include/cann/types.h").read_text().split(f"#define BN3DLAB_{table}")[1].split("//")[0]
    return [prefix + name for name in re.findall(r"X\((\w+)", rows)]


@cache
def _dtypes() -> list[str]:
    return [*map(our_dtype, _names("DTYPES", "DT_"))]


def _tensors(side: Named, values: Arrays) -> Iterator[object]:
    yield from (len(side), sum(map(len, side)), *map(len, side))
    for name, tensor in (each for slots in side for each in slots.items()):
        formats = tensor.format, tensor.origin_format or tensor.format
        require_known("dtype", [tensor.dtype], _dtypes())
        require_known("format", formats, _names("FORMATS"))
        yield from map(word, (ge_dtype(tensor.dtype), *formats))
        for shape in (tensor.shape, tensor.shape if tensor.origin_shape is None else tensor.origin_shape):
            if len(shape) > _MOST_AXES:
                raise InputError(f"A shape may have {_MOST_AXES} axes, and {shape} has {len(shape)}.")
            yield from (len(shape), *map(int, shape))
        yield f"1 {word(values[name].tobytes())}" if name in values else 0


def _numbers(kind: str, values: Sequence[Any]) -> str:
    if any(isinstance(value, str | list | tuple) or (kind != "float" and value != int(value)) for value in values):
        raise ValueError
    return word(np.array([float(value) if kind == "float" else int(value) for value in values], _ITEMS[kind]).tobytes())


def _attribute(attribute: Attribute, value: Any) -> str:
    kind = attribute.type.rpartition("_")[2]
    depth = attribute.type.count("list_")
    if value is None:
        if attribute.default is None and attribute.required:
            raise InputError(f"The attribute {attribute.name} is required.")
        value = attribute.default if attribute.default is not None else [] if depth else "" if kind == "str" else 0
    try:
        if depth == 0:
            return f"0 {word(value.encode()) if kind == 'str' else _numbers(kind, [value])}"
        if depth == 1:
            values = [value] if np.ndim(value) == 0 else value
            return f"1 {len(values)} {_numbers(kind, values)}"
        return f"2 {len(value)} " + " ".join(f"{len(row)} {_numbers(kind, row)}" for row in value)
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputTypeError(f"The attribute {attribute.name} is of type {attribute.type}, not {value!r}.") from None


def node(binding: Binding, values: Arrays) -> Iterator[object]:
    """Yields the words of a request that describe the call. `values` are those of the inputs that the code reads."""
    definition = binding.definition
    yield from _tensors(binding.inputs, values)
    # CANN leaves an absent input out of the numbering, but not an absent output.
    yield from _tensors([slots or {"": _ABSENT} for slots in binding.outputs[: len(definition.outputs)]], {})
    yield len(definition.attributes)
    yield from (_attribute(each, binding.testcase.attributes.get(each.name)) for each in definition.attributes)


def _place(program: HostProgram, frames: list[int]) -> tuple[str, int]:
    """Returns the file and line of the innermost frame in the project. A frame's address is just past its call."""
    if tool := shutil.which("addr2line"):
        # The first three are a blank, the handler and the signal's return; the next is the instruction itself.
        addresses = [f"{frame - (index != 3):x}" for index, frame in enumerate(frames) if frame > 0]
        done = subprocess.run([tool, "-e", program.path, *addresses], capture_output=True)
        for line in os.fsdecode(done.stdout).splitlines():
            file, _, number = line.partition(" (discriminator")[0].rpartition(":")
            if os.path.normpath(file) in map(str, program.sources) and number.isdigit():
                return os.path.normpath(file), int(number)
    return "", 0


def ask(program: HostProgram, what: str, request: str) -> dict[str, Any]:
    """Runs the program on one request, and returns the driver's answer. `what` names the project's code."""
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                [program.path],
                input=request.encode(),
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=tempfile.gettempdir(),
                env={**os.environ, "BN3DLAB_HOST_SECONDS": str(SECONDS)},
                timeout=2 * SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise HostHang(f"{what} did not end in {SECONDS} s.") from None
        except OSError as error:
            raise BuildError(f"Cannot start {program.path}: {error}. Is BN3DLAB_CACHE on a noexec mount?") from None
        output.seek(max(output.seek(0, os.SEEK_END) - 600, 0))
        printed = output.read().decode(errors="replace").strip()
    said = f" It printed: {printed}" if printed else ""
    try:
        answer: dict[str, Any] = json.loads(done.stdout.decode(errors="replace"))
    except json.JSONDecodeError:
        raise HostFault(f"{what} ended its process, with status {done.returncode}.{said}") from None
    if "signal" in answer:
        file, line = _place(program, answer["frames"])
        place = f" at {file}:{line}" if file else ""
        if answer["signal"] == 0:  # from the stand-in for an undefined function
            if program.unsupported:
                raise Unsupported(program.unsupported)
            names = "; ".join(program.undefined)
            lacking = f"{what} calls a function{place} that no file defines. The undefined ones are: {names}."
            raise BuildError("\n".join([lacking, *program.failures]))
        if answer["signal"] == signal.SIGALRM:
            raise HostHang(f"{what} did not end in {SECONDS} s, and was stopped{place}.", file, line)
        raise HostFault(f"{what} {_ENDINGS.get(answer['signal'], 'crashed')}{place}.{said}", file, line)
    if "refused" in answer or answer.get("key") == _NO_KEY:
        logged = [f"{log['text'].strip()} ({os.path.normpath(log['file'])}:{log['line']})" for log in answer["errors"]]
        reason = "; ".join(logged[:_SHOWN_ERRORS]) or printed or "it logged no reason"
        raise Infeasible(f"{what} refuses this case: {reason}")
    return answer
