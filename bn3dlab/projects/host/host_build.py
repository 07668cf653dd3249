"""Compiles a project's host code against native/host, and links it with the driver there into a program."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError
from bn3dlab.emulator import missing
from bn3dlab.projects.host.host_sources import Layout
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler

FOLDER = workspace.NATIVE / "host"
_KERNEL_TILING = workspace.NATIVE / "emulator/include/kernel_tiling/kernel_tiling.h"
# Tiling runs for microseconds, so only the compile time counts. The line tables let a crash name its line.
_FLAGS = ("-g1", "-w", "-fpermissive", "-Wno-narrowing", "-fPIE", "-ffunction-sections", "-fdata-sections")
_INCLUDE = re.compile(rb'#\s*include\s*["<]([\w/.+-]+)[">]')
_UNDEFINED = re.compile(r"undefined (?:reference to [`']|symbol: )([\w.$]+)")
_NAMES = re.compile(
    r"error: (?:'([^']+)' (?:was not declared|has not been declared|is not a member|does not name|in namespace)"
    r"|.* no member named '([^']+)'|(?:use of undeclared identifier|unknown type name|no type named) '([^']+)')"
)
_MOST_COMPILERS = 8
_SHOWN_LINES = 12


@dataclass(frozen=True)
class Program:
    path: Path
    sources: list[Path]  # the project's and its repository's
    undefined: list[str]  # functions that no source defines: a call of one ends the program
    failures: list[str]  # why the files that would define some of them did not compile


def _call(*command: str | Path) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "LC_ALL": "C"}  # the errors are read in English, with plain quotes
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
    )


def _cached(path: Path, make: Callable[[Path], None]) -> Path:
    """It appears by an atomic rename, since other processes share the cache."""
    try:
        if not path.is_file() or not path.stat().st_size:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                make(Path(scratch, path.name))
                Path(scratch, path.name).replace(path)
    except OSError as error:
        raise BuildError(f"Cannot build in {path.parent}: {error}. Set BN3DLAB_CACHE to a writable folder.") from None
    return path


def _demangled(symbols: list[str]) -> list[str]:
    tool = shutil.which("c++filt")
    return _call(tool, *symbols).stdout.splitlines() if tool and symbols else symbols


class Builder:
    def __init__(self, layout: Layout, level: str = "-O0") -> None:
        self._layout, self._level, compiler = layout, level, host_compiler()
        self._clang = "clang" in compiler.version
        self._command = (*compiler.command, level, *_FLAGS)
        ours = {path.relative_to(FOLDER).as_posix(): path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()}
        ours["include/kernel_tiling.h"] = _KERNEL_TILING.read_bytes()
        # A precompiled header is tied to its files' paths and times, so it is made from a copy.
        digests = {name: build.digest(content) for name, content in ours.items()}
        self._home = build.cache_folder() / "host" / build.digest([digests, self._command, str(compiler)])
        for name, content in ours.items():
            build.write(self._home / name, content)
        self._aliases = workspace.read_toml(FOLDER / "aliases.toml", 1)["headers"]
        self._prelude = build.write(self._home / "prelude.h", b'#include "include/cann/core.h"\n')
        self._read: dict[Path, build.Sources] = {}

    def read(self, unit: Path) -> build.Sources:
        if unit not in self._read:
            self._read[unit] = build.read_sources([unit], *self._layout.includes)
        return self._read[unit]

    def seen(self) -> list[Path]:
        return [path for sources in self._read.values() for path in sources.paths]

    def _alias(self, paths: Sequence[Path]) -> None:
        for name in {name.decode() for path in paths for name in _INCLUDE.findall(path.read_bytes())}:
            ours = (ours for ours, names in self._aliases.items() if any(fnmatchcase(name, one) for one in names))
            if ".." not in name and not name.startswith("/") and (header := next(ours, None)):
                text = "" if header == "cann/core.h" else f'#include "{self._home / "include" / header}"\n'
                build.write(self._home / "aliases" / name, os.fsencode(text))

    def _compiler(self, folders: Sequence[Path]) -> list[str | Path]:
        searched = (*folders, self._home / "include", self._home / "aliases")
        return [*self._command, "-include", self._prelude, *(f"-I{folder}" for folder in searched), "-x", "c++"]

    def _ours(self, output: Path, *command: str | Path) -> Path:
        def make(scratch: Path) -> None:
            if (done := _call(*command, "-o", scratch)).returncode:
                raise BuildError(f"{self._command[0]} cannot compile {FOLDER}:\n{done.stderr[:2000]}")

        return _cached(output, make)

    def _driver(self) -> Path:
        return self._ours(self._home / "driver.o", *self._compiler([]), "-g0", "-c", self._home / "driver/driver.cpp")

    def _object(self, unit: Path) -> Path:
        sources, folders = self.read(unit), self._layout.includes

        def make(scratch: Path) -> None:
            self._alias(sources.paths)
            if (done := _call(*self._compiler(folders), "-c", unit, "-o", scratch)).returncode:
                raise BuildError(self._diagnosis(unit, done.stderr))
            # The new code must not be kept under the old key.
            if build.read_sources([unit], *folders) != sources:
                raise BuildError(f"{unit} or one of its headers was saved during the build. Try again.")

        key = build.digest([str(unit), sources.digests])  # so a family of operators shares its objects
        return _cached(self._home / "objects" / f"{key}.o", make)

    def _diagnosis(self, unit: Path, errors: str) -> str:
        """All the missing headers, and the names that are missing when empty files stand in for those."""
        headers: list[str] = []
        with tempfile.TemporaryDirectory() as scratch:
            limit = "-ferror-limit=0" if self._clang else "-fmax-errors=0"
            command = [*self._compiler(self._layout.includes), f"-I{scratch}", "-fsyntax-only", limit, unit]
            while (header := missing.header(errors.encode())) and header not in headers:
                headers.append(header)
                if ".." not in header and not os.path.isabs(header):
                    build.write(Path(scratch, header), b"")
                    errors = _call(*command).stderr
        names = dict.fromkeys("".join(found) for found in _NAMES.findall(errors))
        lines = [line for line in errors.splitlines() if "error" in line] or errors.splitlines()
        message = f"{unit} did not compile."
        if headers:
            message += f" Missing headers: {', '.join(headers)}."
        if names:
            message += f" Missing names: {', '.join(names)}."
        if headers or names:
            message += " If they are CANN's, bn3dlab does not have them: matmul, atvoss and graph mode are left out."
        return "\n".join([message, *lines[:_SHOWN_LINES]])

    def _link(self, objects: list[Path]) -> tuple[Path, list[str]]:
        """The program, and the symbols that no object defines. Each of those leads to the driver's stand-in."""
        path = self._home / "programs" / build.digest([file.name for file in objects])
        listing = path.with_suffix(".undefined")

        def make(scratch: Path) -> None:
            flags = "-Wl,--gc-sections,--no-demangle,--allow-multiple-definition"
            command: list[str | Path] = [*self._command, "-pie", flags, *objects, "-o", scratch]
            done = _call(*command)
            if symbols := sorted(set(_UNDEFINED.findall(done.stderr))):
                done = _call(*command, *(f"-Wl,--defsym={symbol}=bn3dlab_undefined" for symbol in symbols))
            if done.returncode:
                raise BuildError(f"The host code of {self._layout.folder} did not link:\n{done.stderr[:2000]}")
            build.write(listing, "\n".join(_demangled(symbols)).encode())

        if not listing.exists():
            path.unlink(missing_ok=True)
        return _cached(path, make), listing.read_text().splitlines()

    def _neighbour(self, unit: Path) -> Path | BuildError:
        try:
            return self._object(unit)
        except BuildError as error:
            return error

    def program(self, required: Sequence[Path], optional: Sequence[Path]) -> Program:
        """Adds the repository's files that define what these leave undefined. Such a file, like an `optional` one, may
        fail to compile, as one for the cube cores does: that matters only to a case that reaches it."""
        self._ours(self._home / "prelude.h.gch", *self._command, "-x", "c++-header", self._prelude)
        units, failures = list(required), list[str]()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        with ThreadPoolExecutor(min(cores, _MOST_COMPILERS)) as pool:
            driver = pool.submit(self._driver)
            objects = list(pool.map(self._object, units))
            more = list(optional)
            while True:
                units += more
                results = list(pool.map(self._neighbour, more))
                objects += [result for result in results if isinstance(result, Path)]
                failures += [str(result) for result in results if isinstance(result, BuildError)]
                path, undefined = self._link([*objects, driver.result()])
                read = sorted({file for unit in units for file in self.read(unit).paths})
                if not (more := self._layout.definers(undefined, read) if undefined else []):
                    break
        if data := [symbol for symbol in undefined if "(" not in symbol]:
            # A `static const` member with no definition links in the vendor's build, which folds it away.
            if self._level == "-O0" and not failures:
                return Builder(self._layout, "-O2").program(required, optional)
            lacking = f"No host source of {self._layout.folder} or its repository defines {', '.join(data)}."
            raise BuildError("\n".join(failures or [lacking]))
        return Program(path, read, undefined, failures)
