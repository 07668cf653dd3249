"""Builds AscendC sources with the host's compiler, against the emulator's headers and runtime."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bn3dlab.core import workspace
from bn3dlab.core.errors import BuildError
from bn3dlab.emulator.chips import FOLDER, find_chip
from bn3dlab.emulator.rewriting import rewrite
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import Compiler, host_compiler

# -O2 builds sooner than -O3. The runtime's loops over lanes are to be vectorised; its four-word bit sets are not,
# because a wide load of narrow stores stalls.
_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-fno-tree-slp-vectorize",
    "-fno-trapping-math",
    "-fwrapv",
    "-UNDEBUG",
    "-Wno-unknown-pragmas",
)
# Each runtime that this process has built against. Another compiler or other flags make another.
_runtimes: dict[Path, ctypes.CDLL] = {}


def identity() -> dict[str, str]:
    """What a study on sim depends on. Raise a version when a change moves a modelled time, a value or a finding."""
    chips = build.digest((FOLDER / "chips.toml").read_bytes())
    return {"emulator/cost model": "1", "emulator/checks": "1", "emulator/chips.toml": chips}


def sources() -> list[Path]:
    """Every file that shapes the emulator's values or times."""
    return sorted(path for path in FOLDER.rglob("*") if path.suffix in (".h", ".cpp", ".toml"))


def _with(compiler: Compiler, *flags: str) -> Compiler:
    return replace(compiler, command=(*compiler.command, *flags))


def _compiler() -> Compiler:
    compiler = host_compiler()
    quiet = ("-Wno-pass-failed", "-Wno-unused-command-line-argument") if "clang" in compiler.version else ()
    return _with(compiler, *_FLAGS, *quiet)


def _runtime(compiler: Compiler) -> Path:
    path = build.library(compiler, FOLDER / "runtime" / "runtime.cpp", {})
    if path not in _runtimes:
        try:
            _runtimes[path] = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"The emulator's runtime does not load: {error}. Check CXX and BN3DLAB_CACHE.") from None
    return path


def runtimes() -> list[ctypes.CDLL]:
    _runtime(_compiler())
    return list(_runtimes.values())


def _call(command: Sequence[str | Path], problem: str) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise BuildError(f"{problem}:\n" + "\n".join(done.stderr.decode(errors="replace").splitlines()[:25]))
    return done.stdout


def _translate(
    compiler: Compiler, source: Path, defines: Mapping[str, str], chip: str, auto_sync: bool, folders: Sequence[Path]
) -> Path:
    """Rewrites after preprocessing, so that headers and macros are covered and line markers name the real files."""
    found = find_chip(chip)
    built_in = {
        "__NPU_ARCH__": found.arch.removeprefix("dav-"),
        "BN3DLAB_CHIP": f'"{found.row}"',
        "BN3DLAB_AUTO_SYNC": str(int(auto_sync)),
    }
    include = FOLDER / "include"
    command = [*compiler.command, "-E", "-x", "c++", "-include", str(include / "emulator" / "language.h")]
    command += [f"-I{folder}" for folder in (*folders, *workspace.roots("kernels"), include)]
    command += [f"-D{name}={value}" for name, value in {**built_in, **defines}.items()]
    expanded = _call([*command, os.path.abspath(source)], f"{source.name} did not compile")
    text = rewrite(expanded.decode("latin-1")).encode("latin-1")
    path = build.cache_folder() / "ascendc" / build.digest(text) / source.name
    try:
        if not path.exists() or path.read_bytes() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as scratch:
                scratch.write(text)
            os.replace(scratch.name, path)
    except OSError as error:
        raise BuildError(f"Cannot build in {path.parent}: {error}. Set BN3DLAB_CACHE to a writable folder.") from None
    return path


def _link(compiler: Compiler, translated: Path, *flags: str) -> Path:
    # The runtime comes before the source on the command line, where --as-needed would drop it.
    keep = () if os.uname().sysname == "Darwin" else ("-Wl,--no-as-needed",)
    return build.library(
        _with(compiler, *flags, *keep, str(_runtime(compiler)), "-x", "c++-cpp-output"), translated, {}
    )


def library(
    source: Path,
    defines: Mapping[str, str],
    *,
    chip: str = "ascend950",
    auto_sync: bool = True,
    folders: Sequence[Path] = (),
) -> Path:
    """A cached shared library of the source, for ctypes. It exports what the source marks as visible."""
    compiler = _compiler()
    return _link(compiler, _translate(compiler, Path(source), defines, chip, auto_sync, folders))


def program(
    source: Path, defines: Mapping[str, str], output: Path, *, chip: str, auto_sync: bool, folders: Sequence[Path]
) -> None:
    """Links an executable at `output`, whose main() is in the cached library."""
    compiler = _compiler()
    built = _link(compiler, _translate(compiler, source, defines, chip, auto_sync, folders), "-fvisibility=default")
    _call([*compiler.command, built, "-o", output], f"{source.name} does not link as a program with a main()")
