"""Finds the host's C++ compiler, runs a compiler, and reads its errors."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from bn3dlab.core.errors import BackendError, BuildError

# To name the line of a crash. In version 5, addr2line takes the first function's file for the main one.
_LINE_TABLES = ("-gdwarf-4", "-g1")
FLAGS = (
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",  # g++ would fuse a multiply and an add, and change the chain's bits
    "-fno-math-errno",  # lets square roots vectorise; no value changes
    "-fno-strict-aliasing",
    "-fvisibility=hidden",  # else inline statics are shared between variants
    "-pthread",
    *_LINE_TABLES,
)
_INSTALL = (
    "Install one (`apt install g++`, `dnf install gcc-c++` or `conda install -c conda-forge cxx-compiler`), "
    "or set CXX to its path."
)
# In the words of g++, and then of clang.
_MISSING_HEADER = re.compile(r"fatal error: (?:(.+): No such file or directory|'(.+)' file not found)")
_UNDECLARED = re.compile(
    r"error: (?:'([^']+)' (?:was not declared|is not a member|has not been declared|does not name|in namespace)"
    r"|.*no member named '([^']+)'|there are no arguments to '(\w+)'"
    r"|(?:use of undeclared identifier|no (?:type|template) named|unknown type name) '([^']+)')"
)
_OVERLOADS = re.compile(r"error: no matching (?:member )?function for call to '([\w:]+)")
_REFUSALS = re.compile(r"error: static.assert(?:ion)? failed(?: due to requirement '.*')?:? \"?([^\"\n]+)")
_SHOWN_LINES = 25


class CompilerFailed(BuildError):
    """A compiler or a linker failed. The message is all that it printed."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # with all its flags
    version: str
    target: str  # a digest of the predefined macros, which say what -march=native came to
    gcc: int | None = None  # the major version, if it is GCC

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version

    def with_flags(self, *flags: str | Path) -> "Compiler":
        return replace(self, command=(*self.command, *map(str, flags)))

    def with_all_errors(self) -> "Compiler":
        return self.with_flags("-ferror-limit=0" if self.is_clang else "-fmax-errors=0")

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[bytes]:
        environment = {**os.environ, "LC_ALL": "C"}  # the errors are read in English, with plain quotes
        return subprocess.run([*self.command, *arguments], input=b"", capture_output=True, env=environment)

    def check(self, *arguments: str | Path) -> bytes:
        """Runs it and returns its standard output, or raises CompilerFailed."""
        done = self.run(*arguments)
        if done.returncode:
            raise CompilerFailed(done.stderr.decode(errors="replace").strip() or f"exit status {done.returncode}")
        return done.stdout

    def require_gcc(self, oldest: int, job: str) -> None:
        if self.gcc is not None and self.gcc < oldest:
            raise BuildError(
                f"{job} needs GCC {oldest} or newer, or clang, and {self.command[0]} is GCC {self.gcc}: "
                f"{self.version}. {_INSTALL}"
            )

    def __str__(self) -> str:
        return f"{self.version}, {shlex.join(flag for flag in self.command[1:] if flag not in FLAGS)} [{self.target}]"


def host_compiler() -> Compiler:
    """Returns $CXX, else the first on PATH. $BN3DLAB_CXXFLAGS is appended, and may name another instruction set."""
    try:
        named, extra = (shlex.split(os.environ.get(name, "")) for name in ("CXX", "BN3DLAB_CXXFLAGS"))
    except ValueError as error:
        raise BackendError(f"CXX or BN3DLAB_CXXFLAGS cannot be split into words: {error}.") from None
    path = next(filter(None, map(shutil.which, named[:1] or ["g++", "c++", "clang++"])), None)
    if path is None:
        problem = f"CXX names {named[0]!r}, which was not found." if named else "No g++, c++ or clang++ is on PATH."
        raise BackendError(f"bn3dlab needs a C++17 compiler. {problem} {_INSTALL}")
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in named + extra):
        extra.insert(0, "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native")
    return _probe((path, *named[1:], *FLAGS, *extra), os.stat(path).st_ctime_ns)


@cache
def _probe(command: tuple[str, ...], _installed_ns: int) -> Compiler:
    plain = [flag for flag in command if flag not in _LINE_TABLES]  # debug information may add to the predefined macros

    def ask(*arguments: str) -> str:
        try:
            done = subprocess.run([*plain, *arguments], input="", capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise BackendError(f"The compiler {command[0]} cannot be started: {error}. {_INSTALL}") from None
        if done.returncode or not done.stdout:
            raise BackendError(
                f"`{shlex.join(command)}` does not work as a C++17 compiler. Check CXX and BN3DLAB_CXXFLAGS. "
                f"{_INSTALL}\n{done.stderr.strip()}".strip()
            )
        return done.stdout

    macros = "\n".join(sorted(ask("-x", "c++", "-dM", "-E", "-").splitlines()))
    gcc = None if "__clang__" in macros else re.search(r"#define __GNUC__ (\d+)", macros)
    target = hashlib.sha256(macros.encode()).hexdigest()[:8]
    compiler = Compiler(command, ask("--version").splitlines()[0], target, int(gcc[1]) if gcc else None)
    compiler.require_gcc(7, "bn3dlab")
    return compiler


def missing_headers(errors: str, retry: Callable[[str], object]) -> tuple[list[str], str]:
    """Returns all the headers that a failed build lacks, and its errors once empty files stand in for them.

    A compiler stops at the first. `retry` builds again with one more flag, and may raise CompilerFailed.
    """
    headers: list[str] = []
    with tempfile.TemporaryDirectory() as stubs:
        while (found := _MISSING_HEADER.search(errors)) and (header := found[1] or found[2]) not in headers:
            headers.append(header)
            if ".." in header or os.path.isabs(header):
                break
            Path(stubs, header).parent.mkdir(parents=True, exist_ok=True)
            Path(stubs, header).touch()
            try:
                retry(f"-I{stubs}")
                errors = ""
            except CompilerFailed as failure:
                errors = str(failure)
    return headers, errors


def explain(source: Path, errors: str, headers: Sequence[str] = (), all_errors: str = "", hint: str = "") -> str:
    """Returns the message of a failed build: what `missing_headers` showed to be lacking, then the first errors."""
    lists = {
        "Headers not found": headers,
        "Names not declared": ["".join(groups) for groups in _UNDECLARED.findall(all_errors)],
        "Calls with no such form": _OVERLOADS.findall(all_errors),
        "Refused": _REFUSALS.findall(all_errors),
    }
    summary = [f"{title}: {'; '.join(dict.fromkeys(items))}." for title, items in lists.items() if items]
    if summary:
        summary.append(hint)
    lines = errors.splitlines()
    # A template's error comes after its list of callers, which can be long.
    first = next((index for index, line in enumerate(lines) if "error" in line), 0)
    shown = lines[max(first - 8, 0) :][:_SHOWN_LINES]
    return "\n".join([f"{source.name} did not compile: {lines[first]}", *summary, *shown])
