"""The host's C++ compiler."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

from bn3dlab.core.errors import BackendError, BuildError

FLAGS = (
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",  # g++ would fuse a multiply and an add, and change the chain's bits
    "-fno-math-errno",  # lets square roots vectorise; no value changes
    "-fno-strict-aliasing",
    "-fvisibility=hidden",  # else inline statics are shared between variants
    "-pthread",
    "-g1",  # line tables, to name the line of a crash
)
_INSTALL = (
    "Install one (`apt install g++`, `dnf install gcc-c++` or `conda install -c conda-forge cxx-compiler`), "
    "or set CXX to its path."
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # with all its flags
    version: str
    target: str  # a digest of the predefined macros, which say what -march=native came to
    gcc: int | None = None  # the major version, if it is GCC

    def require_gcc(self, oldest: int, job: str) -> None:
        if self.gcc is not None and self.gcc < oldest:
            raise BuildError(
                f"{job} needs GCC {oldest} or newer, or clang, and {self.command[0]} is GCC {self.gcc}: "
                f"{self.version}. {_INSTALL}"
            )

    def __str__(self) -> str:
        return f"{self.version}, {shlex.join(flag for flag in self.command[1:] if flag not in FLAGS)} [{self.target}]"


def host_compiler() -> Compiler:
    """$CXX, else the first on PATH. $BN3DLAB_CXXFLAGS is appended, and may name another instruction set."""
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
    plain = [flag for flag in command if flag != "-g1"]  # debug information adds to the predefined macros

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
