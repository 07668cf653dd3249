"""Compiles a source file and its defines into a shared library, cached under all that shapes it."""

import ctypes
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError, InputError
from bn3dlab.toolchain import host
from bn3dlab.toolchain.compiler import Compiler

_INCLUDE = re.compile(rb'#\s*include\s*(?:["<]([^">\n]+)[">]|([A-Za-z_]))')
_SUFFIXES = {".h", ".hh", ".hpp", ".inc", ".inl", ".def", ".c", ".cc", ".cpp", ".asc"}
_SHOWN_LINES = 25


def digest(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of(file: Path) -> str:
    """Line ends and a byte-order mark mean nothing to a compiler."""
    return digest(file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))


@dataclass(frozen=True)
class Sources:
    paths: list[Path]
    # By name under kernels/, so that an unedited copy elsewhere shares its variants and studies.
    digests: dict[str, str]


def read_sources(files: Iterable[Path], *folders: Path) -> Sources:
    """The files and all that they include, under any condition, from `folders` or kernels/."""
    roots = workspace.include_roots()
    found: dict[Path, str] = {}
    pending = list(files)
    while pending:
        path = Path(os.path.normpath(pending.pop()))
        if path in found:
            continue
        try:
            # Line ends and a byte-order mark mean nothing to the compiler.
            text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        except OSError as error:
            raise BuildError(f"Cannot read {path}: {error.strerror}. `bn3dlab init` restores missing files.") from None
        if text.startswith((b"\xff\xfe", b"\xfe\xff")) or b"#\0" in text:
            raise InputError(f"{path} is UTF-16, which no C++ compiler reads. Save it as UTF-8.")
        found[path] = digest(text)
        for name, macro in _INCLUDE.findall(text):
            if macro:  # a computed name could be any file
                near = (file for root in (path.parent, *folders, *roots) for file in root.rglob("*"))
                pending += [file for file in near if file.suffix in _SUFFIXES and file.is_file()]
            else:
                candidates = (folder / os.fsdecode(name) for folder in (path.parent, *folders, *roots))
                pending += [file for file in candidates if os.path.isfile(file)][:1]

    digests: dict[str, str] = {}
    for path in sorted(found):
        name = next((path.relative_to(root) for root in roots if path.is_relative_to(root)), path).as_posix()
        # A workspace's header and the package's can both be in use under one name.
        digests[name] = "+".join(sorted({found[path], digests.get(name, found[path])}))
    return Sources(sorted(found), dict(sorted(digests.items())))


def cache_folder() -> Path:
    return Path(os.environ.get("BN3DLAB_CACHE") or platformdirs.user_cache_dir("bn3dlab")).expanduser().resolve()


def store(name: str, content: bytes) -> Path:
    """A generated source, in a folder of the cache that is named after its content."""
    return write(cache_folder() / "sources" / digest(content) / name, content)


def write(path: Path, content: bytes) -> Path:
    """Atomically, since other processes share the cache."""
    try:
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as scratch:
                scratch.write(content)
            os.replace(scratch.name, path)
    except OSError as error:
        raise BuildError(f"Cannot build in {path.parent}: {error}. Set BN3DLAB_CACHE to a writable folder.") from None
    return path


def library(compiler: Compiler, source: Path, defines: Mapping[str, str], *folders: Path) -> Path:
    """Takes no lock: a library appears by an atomic rename, and is named by its content so that damage shows."""
    while True:
        sources = read_sources([source], *folders)
        key = digest([sources.digests, dict(defines), compiler.command, str(compiler), host.processor()])
        home = cache_folder() / key
        for path in sorted(home.glob("*.so")):
            if digest(path.read_bytes()) == path.stem:
                return path
        try:
            home.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                built = Path(scratch, "variant.so")
                _compile(compiler, source, defines, [*folders, *workspace.include_roots()], built)
                # A file saved during the build would put the new code under the old key.
                if read_sources([source], *folders) == sources:
                    return built.replace(home / f"{digest(built.read_bytes())}.so")
        except OSError as error:
            raise BuildError(f"Cannot build in {home}: {error}. Set BN3DLAB_CACHE to a writable folder.") from None


def _compile(compiler: Compiler, source: Path, defines: Mapping[str, str], folders: list[Path], output: Path) -> None:
    command = [*compiler.command, "-shared", "-fPIC", *(f"-I{folder}" for folder in folders)]
    command += [*(f"-D{name}={value}" for name, value in defines.items()), str(source), "-o"]
    done = subprocess.run(
        [*command, output], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        first = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
        raise BuildError(
            f"{source.name} did not compile: {first}\n"
            + "\n".join(lines[:_SHOWN_LINES])
            + f"\nMend the source, or use another compiler than {compiler.command[0]}. To see all the errors, run:\n"
            + shlex.join([*command, os.devnull])
        )


def load(compiler: Compiler, source: Path, defines: Mapping[str, str], *folders: Path) -> ctypes.CDLL:
    path = library(compiler, source, defines, *folders)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"{source} compiled but does not load: {error}. Define the missing symbol, if one is named. Otherwise "
            f"check that {compiler.command[0]} builds for this machine and BN3DLAB_CACHE is not on a noexec mount."
        ) from None
