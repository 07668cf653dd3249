"""Builds AscendC sources with the host's compiler, against the emulator's headers and runtime."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError
from bn3dlab.emulator import missing
from bn3dlab.emulator.chips import FITTED, FOLDER, find_chip
from bn3dlab.emulator.rewriter import DEVICE_MARK, part_twins, rewrite
from bn3dlab.emulator.uncertainty import overrides
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import Compiler, host_compiler

# A kernel only calls the runtime, so it gains nothing from more than -O1.
_FLAGS = ("-O1", "-fno-trapping-math", "-fwrapv", "-UNDEBUG", "-Wno-unknown-pragmas", "-Wno-narrowing")
# Loops over lanes are to be vectorised. The four-word bit sets are not, because a wide load of narrow stores stalls.
_FAST = ("-O2", "-ftree-vectorize", "-fno-tree-slp-vectorize")
# The runtime's translation units, slowest first, each optimised only as far as its share of a run repays.
_UNITS = {"registers": _FAST, "launch": (), "tensors": (), "arithmetic": _FAST, "host": ("-Og",)}
# A line marker of a header that was found through a project's links. Findings are to name the file itself.
_LINKED_FILE = re.compile(rb'(?m)^(# \d+ ")([^"\\\n]*/_/\.\./[^"\\\n]*)')
_INCLUDE = FOLDER / "include"
_KEEP = () if os.uname().sysname == "Darwin" else ("-Wl,--no-as-needed",)
# Each runtime that this process has built against. Another compiler or other flags make another.
_runtimes: dict[Path, ctypes.CDLL] = {}


@dataclass(frozen=True)
class Options:
    """How every file of a library or a program is compiled."""

    defines: Mapping[str, str]
    chip: str
    auto_sync: bool
    folders: Sequence[Path]
    includes: Sequence[Path] = ()  # read before the file itself
    twins: Sequence[str] = ()  # functions that both the host and the device define


def identity(chip: str | None = None) -> dict[str, str]:
    """What a study on sim depends on. Raise a version when a change moves a modelled time, a value or a finding."""
    chips = build.digest((FOLDER / "chips.toml").read_bytes() + FITTED.read_bytes())
    found = {name: row for name, row in overrides().items() if chip in (None, name)}
    replaced = {"emulator/constants": build.digest(found)} if found else {}
    return {"emulator/cost model": "2", "emulator/checks": "3", "emulator/chips.toml": chips, **replaced}


def sources() -> list[Path]:
    """Every file that shapes the emulator's values or times."""
    return sorted(path for path in FOLDER.rglob("*") if path.suffix in (".h", ".cpp", ".toml"))


def _with(compiler: Compiler, *flags: str) -> Compiler:
    return replace(compiler, command=(*compiler.command, *flags))


def _compiler() -> Compiler:
    compiler = host_compiler()
    compiler.require_gcc(8, "The emulator")  # many servers with cards have 7.3
    quiet = ("-Wno-pass-failed", "-Wno-unused-command-line-argument") if "clang" in compiler.version else ()
    return _with(compiler, *_FLAGS, *quiet)


def _object(compiler: Compiler, source: Path) -> str:
    return str(build.library(_with(compiler, "-c"), source, {}))


@cache
def _build_runtime(compiler: Compiler, _cache_folder: Path) -> Path:
    def unit(name: str) -> str:
        return _object(_with(compiler, "-g0", *_UNITS[name]), FOLDER / "runtime" / f"{name}.cpp")

    with ThreadPoolExecutor(min(len(_UNITS), os.cpu_count() or 1)) as pool:
        objects = [*pool.map(unit, _UNITS)]
    return build.library(_with(compiler, *objects), FOLDER / "runtime" / "lifeline.cpp", {})


def _runtime(compiler: Compiler) -> Path:
    if not _build_runtime(compiler, build.cache_folder()).exists():  # the cache has been emptied
        _build_runtime.cache_clear()
    path = _build_runtime(compiler, build.cache_folder())
    if path not in _runtimes:
        try:
            _runtimes[path] = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"The emulator's runtime does not load: {error}. Check CXX and BN3DLAB_CACHE.") from None
    return path


def runtimes() -> list[ctypes.CDLL]:
    _runtime(_compiler())
    return list(_runtimes.values())


def _call(command: Sequence[str | Path]) -> subprocess.CompletedProcess[bytes]:
    # The errors are read in English, with plain quotes.
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={**os.environ, "LC_ALL": "C"})


def _preprocessor(compiler: Compiler, source: Path, options: Options) -> list[str]:
    chip = find_chip(options.chip)
    built_in = {
        "__NPU_ARCH__": chip.arch.removeprefix("dav-"),
        "BN3DLAB_CHIP": f'"{chip.row}"',
        "BN3DLAB_AUTO_SYNC": str(int(options.auto_sync)),
    }
    # With debug information the text would name the working folder, and be built again in each.
    command = [*compiler.command, "-g0", "-E", "-x", "c++"]
    for header in (_INCLUDE / "emulator" / "language.h", *options.includes):
        command += ["-include", os.path.abspath(header)]
    command += [f"-I{folder}" for folder in (*options.folders, *workspace.include_roots(), _INCLUDE, _aliases())]
    command += [f"-D{name}={value}" for name, value in {**built_in, **options.defines}.items()]
    return [*command, os.path.abspath(source)]


def _aliases() -> Path:
    """A folder of the vendor's other names for our headers."""
    table = (_INCLUDE / "aliases.toml").read_bytes()
    folder = build.cache_folder() / "aliases" / build.digest(table)
    if not (folder / "complete").exists():
        for header, names in workspace.read_toml(_INCLUDE / "aliases.toml", 1)["headers"].items():
            for name in names:
                build.write(folder / name, f"#include <{header}>\n".encode())
        build.write(folder / "complete", b"")
    return folder


def _rewritten(expanded: bytes, options: Options) -> bytes:
    text = _LINKED_FILE.sub(lambda mark: mark[1] + os.path.realpath(mark[2]), expanded).decode("latin-1")
    return rewrite(part_twins(text, options.twins) if options.twins else text).encode("latin-1")


def expand(source: Path, options: Options) -> tuple[str | None, str]:
    """The preprocessed text, or None, and the preprocessor's messages."""
    done = _call(_preprocessor(_compiler(), source, options))
    return None if done.returncode else os.fsdecode(done.stdout), done.stderr.decode(errors="replace")


def diagnostics(prelude: str, expanded: str) -> str:
    """All that the compiler's front end says of a preprocessed text, narrowing included. It is asked once."""
    compiler = _compiler()
    kept = build.cache_folder() / "diagnostics" / build.digest([prelude, expanded, compiler.command, str(compiler)])
    if not kept.exists():
        with tempfile.TemporaryDirectory() as scratch:
            file = build.write(Path(scratch, "expanded"), os.fsencode(prelude + rewrite(expanded)))
            done = _call([*_front_end(compiler), "-Wnarrowing", file])
        if done.returncode < 0:  # it was killed, so this is not all
            return os.fsdecode(done.stderr)
        build.write(kept, done.stderr)
    return os.fsdecode(kept.read_bytes())


def _front_end(compiler: Compiler) -> list[str]:
    limit = "-ferror-limit=0" if "clang" in compiler.version else "-fmax-errors=0"
    return [*compiler.command, "-fsyntax-only", limit, "-x", "c++-cpp-output"]


def _diagnose(compiler: Compiler, source: Path, options: Options) -> tuple[list[str], str]:
    """The missing headers, and all the errors that are left when empty files stand in for them."""
    headers: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        command = [*_preprocessor(compiler, source, options), f"-I{scratch}"]
        while (header := missing.header((done := _call(command)).stderr)) and header not in headers:
            headers.append(header)
            if ".." not in header and not os.path.isabs(header):
                build.write(Path(scratch, header), b"")
        if not done.returncode:
            expanded = build.write(Path(scratch, "expanded"), _rewritten(done.stdout, options))
            done = _call([*_front_end(compiler), expanded])
    return headers, done.stderr.decode(errors="replace") if done.returncode else ""


def _compile(compiler: Compiler, source: Path, options: Options, *flags: str) -> Path:
    """Rewrites after preprocessing, so that headers and macros are covered and line markers name the real files."""
    done = _call(_preprocessor(compiler, source, options))
    first_errors = done.stderr.decode(errors="replace")
    if not done.returncode:
        text = _rewritten(done.stdout, options)
        translated = build.store(source.name, text)
        try:
            return build.library(_with(compiler, *flags, "-x", "c++-cpp-output"), translated, {})
        except BuildError as error:
            first_errors = str(error)
    build.read_sources([source], *options.folders)  # names a file that is UTF-16
    headers, errors = _diagnose(compiler, source, options)
    if not options.twins and (twins := missing.redefined(errors)):
        defines = {**options.defines, "__aicore__": DEVICE_MARK}
        return _compile(compiler, source, replace(options, defines=defines, twins=twins), *flags)
    raise BuildError(missing.message(source.name, headers, errors, errors if errors and not headers else first_errors))


def library(
    source: Path,
    defines: Mapping[str, str],
    *,
    chip: str = "ascend950",
    auto_sync: bool = True,
    folders: Sequence[Path] = (),
    includes: Sequence[Path] = (),
) -> Path:
    """A cached shared library of the source, for ctypes. It exports what the source marks as visible."""
    compiler = _compiler()
    # The runtime comes before the source on the command line, where --as-needed would drop it.
    options = Options(defines, chip, auto_sync, folders, includes)
    return _compile(compiler, Path(source), options, *_KEEP, str(_runtime(compiler)))


def program(files: Sequence[Path], output: Path, options: Options) -> None:
    """Links an executable at `output`. A program that uses gtest gets the system's, and its main() if it has none."""
    compiler = _compiler()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [*pool.map(lambda file: _compile(compiler, file, options, "-c"), files)]
    uses_gtest = any(b"_ZN7testing" in path.read_bytes() for path in objects)
    libraries = ("-lgtest_main", "-lgtest") if uses_gtest else ()
    done = _call([*compiler.command, *objects, *libraries, *_KEEP, _runtime(compiler), "-o", output])
    if done.returncode:
        errors = "\n".join(done.stderr.decode(errors="replace").splitlines()[:25])
        raise BuildError(
            f"{files[0].name} does not link as a program with a main(). Name its other files with --source.\n{errors}"
        )
