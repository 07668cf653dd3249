"""The build cache: generated sources, and what compilers make, each stored under all that shapes it."""

import ctypes
import hashlib
import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import platformdirs

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError, InputError
from bn3dlab.core.files import write_atomically
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.toolchain import host
from bn3dlab.toolchain.compiler import Compiler, CompilerFailed, explain

_INCLUDE = re.compile(rb'#\s*include\s*(?:(["<])([^">\n]+)[">]|([A-Za-z_]))')
_SUFFIXES = {".h", ".hh", ".hpp", ".inc", ".inl", ".def", ".c", ".cc", ".cpp", ".asc"}


def digest(content: object) -> str:
    data = content if isinstance(content, bytes | memoryview) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _source_text(file: Path) -> bytes:
    """Returns the bytes without a byte-order mark and with plain line ends, which are all one to a compiler."""
    return file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def digest_of(file: Path) -> str:
    return digest(_source_text(file))


@dataclass(frozen=True)
class Sources:
    paths: list[Path]
    # By name under kernels/, so that an unedited copy elsewhere shares its variants and studies.
    digests: dict[str, str]


def is_source(file: Path) -> bool:
    return file.suffix in _SUFFIXES and file.is_file()


def _shortened(path: Path) -> Path:
    """Returns the path without `..`. After a link, that leads to the parent of the link's target."""
    short = os.path.normpath(path)
    if ".." in path.parts and not (os.path.isfile(short) and os.path.isfile(path) and os.path.samefile(short, path)):
        return Path(os.path.realpath(path))
    return Path(short)


def read_sources(files: Iterable[Path], *folders: Path) -> Sources:
    """Returns the files and all that they include, under any condition, from `folders` or kernels/."""
    roots = workspace.include_roots()
    found: dict[Path, str] = {}
    pending = list(files)
    while pending:
        path = _shortened(pending.pop())
        if path in found:
            continue
        try:
            text = _source_text(path)
        except OSError as error:
            raise BuildError(f"Cannot read {path}: {error.strerror}. `bn3dlab init` restores missing files.") from None
        if text.startswith((b"\xff\xfe", b"\xfe\xff")) or b"#\0" in text:
            raise InputError(f"{path} is UTF-16, which no C++ compiler reads. Save it as UTF-8.")
        found[path] = digest(text)
        for bracket, name, macro in _INCLUDE.findall(text):
            if macro:  # a computed name could be any file
                near = (file for root in (path.parent, *folders, *roots) for file in root.rglob("*"))
                pending += [file for file in near if is_source(file)]
            else:
                searched = (*folders, *roots, path.parent) if bracket == b"<" else (path.parent, *folders, *roots)
                candidates = (os.path.join(folder, os.fsdecode(name)) for folder in searched)
                if included := next(filter(os.path.isfile, candidates), None):
                    pending.append(Path(included))

    digests: dict[str, str] = {}
    for path in sorted(found):
        whole = str(path)
        name = next((whole.removeprefix(f"{root}/") for root in roots if whole.startswith(f"{root}/")), whole)
        # A workspace's header and the package's can both be in use under one name.
        digests[name] = "+".join(sorted({found[path], digests.get(name, found[path])}))
    return Sources(sorted(found), dict(sorted(digests.items())))


def cache_folder() -> Path:
    return Path(os.environ.get("BN3DLAB_CACHE") or platformdirs.user_cache_dir("bn3dlab")).expanduser().resolve()


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"Cannot build in {folder}: {error}. Set BN3DLAB_CACHE to a writable folder.") from None


def write(path: Path, content: bytes) -> Path:
    """Writes a file of the cache, unless it has that content already."""
    with _writing_in(path.parent):
        return path if path.exists() and path.read_bytes() == content else write_atomically(path, content)


@once_if_frozen
def store(name: str, content: bytes) -> Path:
    """Writes a generated source into a folder of the cache that is named after its content."""
    return write(cache_folder() / "sources" / digest(content) / name, content)


def write_aliases(folder: Path, names: Iterable[str], patterns: Mapping[str, Sequence[str]]) -> None:
    """Writes a header for each name that matches a pattern. `patterns` lists them by the text that it gets."""
    for name in names:
        texts = [text for text, own in patterns.items() if any(fnmatchcase(name, pattern) for pattern in own)]
        if texts and ".." not in name and not os.path.isabs(name):
            write(folder / name, os.fsencode(texts[0]))


def cached(compiler: Compiler, key: object, suffix: str, make: Callable[[Path], object]) -> Path:
    """Returns the file that `make` writes for this compiler and key, and calls it only if there is none yet.

    It takes no lock: a file appears by an atomic rename, and is named by its content so that damage shows.
    """
    home = cache_folder() / digest([key, compiler.command, str(compiler), host.processor()])
    with _writing_in(home):
        for path in sorted(home.glob(f"*{suffix}")):
            if digest(path.read_bytes()) == path.stem:
                return path
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            make(made := Path(scratch, f"output{suffix}"))
            return made.replace(home / f"{digest(made.read_bytes())}{suffix}")


def output(compiler: Compiler, suffix: str, *arguments: str | Path) -> Path:
    """Returns the compiler's output for files of the cache, whose paths tell their contents."""
    return cached(compiler, [*map(str, arguments)], suffix, lambda path: compiler.check(*arguments, "-o", path))


class _SourceChanged(Exception):
    """A file was saved during the build, which would put the new code under the old key."""


def compiled(
    compiler: Compiler, source: Path, folders: Sequence[Path], suffix: str, search: Sequence[str], key: str = ""
) -> Path:
    """Returns the compiler's output for a source that may be edited.

    It is stored under `key` and the digests of all that it includes, so copies share it whatever their `search` flags.
    """

    def make(path: Path) -> None:
        compiler.check(*search, source, "-o", path)
        if read_sources([source], *folders) != sources:
            raise _SourceChanged

    while True:
        sources = read_sources([source], *folders)
        with suppress(_SourceChanged):
            return cached(compiler, [key, sources.digests], suffix, make)


@once_if_frozen
def library(compiler: Compiler, source: Path, defines: Mapping[str, str], *folders: Path) -> Path:
    """Returns a shared library of the source."""
    compiler = compiler.with_flags("-shared", "-fPIC", *(f"-D{name}={defines[name]}" for name in sorted(defines)))
    search = [f"-I{folder}" for folder in (*folders, *workspace.include_roots())]
    try:
        return compiled(compiler, source, folders, ".so", search)
    except CompilerFailed as failure:
        command = shlex.join([*compiler.command, *search, str(source), "-o", os.devnull])
        advice = f"Mend the source, or use another compiler than {compiler.command[0]}. To see all the errors, run:"
        raise BuildError("\n".join([explain(source, str(failure)), advice, command])) from None


def open_library(path: Path, what: object) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"{what} compiled but does not load: {error}. Define the missing symbol, if one is named. Otherwise "
            "check that the compiler builds for this machine and BN3DLAB_CACHE is not on a noexec mount."
        ) from None


def load(compiler: Compiler, source: Path, defines: Mapping[str, str], *folders: Path) -> ctypes.CDLL:
    return open_library(library(compiler, source, defines, *folders), source)
