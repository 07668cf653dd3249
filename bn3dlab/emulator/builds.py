"""Builds AscendC sources with the host's compiler, against the emulator's headers and runtime."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError
from bn3dlab.core.frozen import is_counting, once_if_frozen
from bn3dlab.emulator import pointers
from bn3dlab.emulator.chips import FOLDER, find_chip, words
from bn3dlab.emulator.rewriter import DEVICE_MARK, rename_device_functions, rewrite, widen_choices
from bn3dlab.emulator.scalar_work import count_scalar_work
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import Compiler, CompilerFailed, explain, host_compiler, missing_headers

# A kernel only calls the runtime, so it gains nothing from more than -O1.
_FLAGS = ("-O1", "-fno-trapping-math", "-fwrapv", "-UNDEBUG", "-Wno-unknown-pragmas", "-Wno-narrowing")
# Loops over lanes are to be vectorised. The four-word bit sets are not, because a wide load of narrow stores stalls.
_FAST = ("-O2", "-ftree-vectorize", "-fno-tree-slp-vectorize")
# The runtime's files in groups, slowest first. A group is one translation unit, since each unit takes the time to read
# the standard headers, and is optimised only as far as its share of a run repays.
_UNITS = {
    ("cores", "launch", "pointers", "simt", "survey"): ("-O2",),
    ("vector_function", "register_moves", "registers"): _FAST,
    ("ub", "arithmetic", "tensor_compute"): _FAST,
    ("composite", "nddma", "copies", "tensor_reduce", "ordering"): (),
    ("allocations", "modes", "report", "host"): ("-Og",),
}
# A line marker of a header that was found through a project's links. Findings are to name the file itself.
_LINKED_FILE = re.compile(rb'(?m)^(# \d+ ")([^"\\\n]*/_/\.\./[^"\\\n]*)')
# What turns a preprocessed text into a stored one.
REWRITING = [build.digest_of(Path(__file__).with_name(name)) for name in ("builds.py", "rewriter.py", "scalar_work.py")]
_INCLUDE = FOLDER / "include"
_KEEP = () if os.uname().sysname == "Darwin" else ("-Wl,--no-as-needed",)
_REDEFINED = re.compile(r"error: redefinition of '(?:[^'(]*?(\w+)\(|(\w+)')")
_MIXED_CHOICE = re.compile(
    r"(?m)^(.*?):(\d+):\d+: error: (?:operands to '\?:' have different|conditional expression is ambiguous).*"
)
_SHOWN_LINES = 25
_LEFT_OUT = "Cube cores are not emulated."
_INSTALL_GTEST = (
    "needs gtest, which was not found. Install it: `apt install libgtest-dev`, `dnf install gtest-devel` or "
    "`conda install -c conda-forge gtest`."
)
# Each runtime that this process has built against. Another compiler or other flags make another.
_runtimes: dict[Path, ctypes.CDLL] = {}


@dataclass(frozen=True)
class Options:
    """How every file of a library or a program is compiled."""

    defines: Mapping[str, str]
    chip: str = "ascend950"
    auto_sync: bool = True
    folders: Sequence[Path] = ()  # of headers
    includes: Sequence[Path] = ()  # read before the file itself
    twins: Sequence[str] = ()  # functions that both the host and the device define
    choices: Sequence[tuple[str, int]] = ()  # files and lines with a `?:` between a 16-bit float and a number
    checks_pointers: bool = False  # then a kernel may reach no memory of the host's but the regions of its run


def emulator_compiler() -> Compiler:
    compiler = host_compiler()
    compiler.require_gcc(8, "The emulator")  # many servers with cards have 7.3
    quiet = ("-Wno-pass-failed", "-Wno-unused-command-line-argument") if compiler.is_clang else ()
    return compiler.with_flags(*_FLAGS, *quiet).with_all_errors()


@cache
def _build_runtime(compiler: Compiler, _cache_folder: Path) -> Path:
    def unit(names: tuple[str, ...]) -> Path:
        source = build.store("runtime.cpp", "".join(f'#include "{name}.cpp"\n' for name in names).encode())
        return build.library(compiler.with_flags("-g0", *_UNITS[names], "-c"), source, {}, FOLDER / "runtime")

    with ThreadPoolExecutor(min(len(_UNITS), os.cpu_count() or 1)) as pool:
        objects = [*pool.map(unit, _UNITS)]
    return build.library(compiler.with_flags("-g0", *objects), FOLDER / "runtime" / "lifeline.cpp", {})


def _runtime(compiler: Compiler) -> Path:
    if not _build_runtime(compiler, build.cache_folder()).exists():  # the cache has been emptied
        _build_runtime.cache_clear()
    path = _build_runtime(compiler, build.cache_folder())
    if path not in _runtimes:
        _runtimes[path] = build.open_library(path, "The emulator's runtime")
    return path


def runtimes() -> list[ctypes.CDLL]:
    """Builds the runtime if need be, and returns all that this process has loaded."""
    _runtime(emulator_compiler())
    return list(_runtimes.values())


def _aliases() -> Path:
    """Returns a folder of the vendor's other names for our headers."""
    table = _INCLUDE / "aliases.toml"
    folder = build.cache_folder() / "aliases" / build.digest_of(table)
    if not (folder / "complete").exists():
        aliases = {f"#include <{ours}>\n": names for ours, names in workspace.read_toml(table, 1)["headers"].items()}
        build.write_aliases(folder, [name for names in aliases.values() for name in names], aliases)
        build.write(folder / "complete", b"")
    return folder


def preprocess(compiler: Compiler, source: Path, options: Options, *more: str) -> bytes:
    """Returns the source with its headers and macros expanded, or raises CompilerFailed."""
    chip = find_chip(options.chip)
    built_in = {
        "__NPU_ARCH__": chip.arch.removeprefix("dav-"),
        "BN3DLAB_CHIP": f'"{words(chip.constants)}"',
        "BN3DLAB_AUTO_SYNC": str(int(options.auto_sync)),
    }
    # With debug information the text would name the working folder, and be built again in each.
    flags = ["-g0", "-E", "-x", "c++"]
    for header in (_INCLUDE / "emulator" / "language.h", *options.includes):
        flags += ["-include", os.path.abspath(header)]
    flags += [f"-I{folder}" for folder in (*options.folders, *workspace.include_roots(), _INCLUDE, _aliases())]
    flags += [f"-D{name}={value}" for name, value in {**built_in, **options.defines}.items()]
    return compiler.check(*flags, *more, os.path.abspath(source))


def _translate(compiler: Compiler, source: Path, options: Options, *more: str) -> Path:
    """Stores the source as plain C++. It is preprocessed first, so that headers and macros are rewritten too.

    That is done on every call, since only the preprocessor knows which files it would read now.
    """
    expanded = preprocess(compiler, source, options, f"-D__aicore__={DEVICE_MARK}", *more)
    if b"/_/../" in expanded:
        real = cache(os.path.realpath)
        expanded = _LINKED_FILE.sub(lambda mark: mark[1] + real(mark[2]), expanded)

    def make(path: Path) -> None:
        text = expanded.decode("latin-1")
        if options.twins:
            text = rename_device_functions(text, options.twins)
        if options.choices:
            text = widen_choices(text, options.choices)
        path.write_bytes(rewrite(count_scalar_work(text)).encode("latin-1"))

    return build.cached(compiler, [REWRITING, build.digest(expanded), options.twins, options.choices], ".ii", make)


def _compile(compiler: Compiler, source: Path, options: Options, *flags: str) -> Path:
    """Returns the source's object file."""

    def check_syntax(flag: str) -> None:
        compiler.check("-fsyntax-only", "-x", "c++-cpp-output", _translate(compiler, source, options, flag))

    try:
        translated = _translate(compiler, source, options)
        is_hooked = pointers.uses_threads(translated) or (
            options.checks_pointers and pointers.uses_pointers(translated)
        )
        hooks = pointers.hooks(compiler) if is_hooked else []
        return build.output(compiler, ".o", "-c", "-fPIC", *flags, *hooks, "-x", "c++-cpp-output", translated)
    except CompilerFailed as failure:
        first_errors = str(failure)
    build.read_sources([source], *options.folders)  # names a file that is UTF-16
    headers, errors = missing_headers(first_errors, check_syntax)
    if any(header.startswith("gtest/") for header in headers):
        raise BuildError(f"{source.name} {_INSTALL_GTEST}")
    twins = sorted({"".join(groups) for groups in _REDEFINED.findall(errors)})
    if twins and not options.twins:
        return _compile(compiler, source, replace(options, twins=twins), *flags)
    choices = [(found[1], int(found[2])) for found in _MIXED_CHOICE.finditer(errors) if "Float16<" in found[0]]
    if not set(choices) <= set(options.choices):
        return _compile(compiler, source, replace(options, choices=[*options.choices, *choices]), *flags)
    raise BuildError(explain(source, first_errors, headers, errors, _LEFT_OUT))


@once_if_frozen
def library(source: Path, defines: Mapping[str, str], overflows: bool = False, **options: Any) -> Path:
    """Returns a cached shared library of the source, for ctypes. It exports what the source marks as visible.

    The `options` are `chip`, `auto_sync`, `folders` of headers, `includes` that are read before the source, and
    `checks_pointers`. With `overflows`, each signed overflow is a finding.
    """
    compiler = emulator_compiler()
    flags = ["-fno-wrapv", "-fsanitize=signed-integer-overflow"] if overflows else []
    counter = []
    if is_counting():  # only a search needs the blocks counted, which makes a build slower
        counter = [build.library(compiler.with_flags("-g0", "-c"), FOLDER / "runtime" / "coverage.cpp", {})]
        flags.append("-fsanitize-coverage=trace-pc")
    compiled = _compile(compiler, Path(source), Options(defines, **options), *flags)
    # It is linked apart, since the flags would bring in the sanitizers' own runtimes.
    return build.output(compiler, ".so", "-shared", *counter, compiled, *_KEEP, _runtime(compiler))


def program(files: Sequence[Path], output: Path, options: Options) -> None:
    """Links an executable at `output`. A program that uses gtest gets the system's, and its main() if it has none."""
    compiler = emulator_compiler()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [*pool.map(lambda file: _compile(compiler, file, options), files)]
    uses_gtest = any(b"_ZN7testing" in path.read_bytes() for path in objects)
    libraries = ("-lgtest_main", "-lgtest") if uses_gtest else ()
    try:
        compiler.check(*objects, *libraries, *_KEEP, _runtime(compiler), "-o", output)
    except CompilerFailed as failure:
        problem = "does not link as a program with a main(). Name its other files with --source."
        errors = str(failure).splitlines()[:_SHOWN_LINES]
        headline = f"{files[0].name} {_INSTALL_GTEST if '-lgtest' in str(failure) else problem}"
        raise BuildError("\n".join([headline, *errors])) from None
