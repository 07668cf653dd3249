"""Finds what builds here and not with the vendor's compiler: taken names, narrowing, and names that a chip lacks."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError
from bn3dlab.emulator import builds
from bn3dlab.emulator.chips import FOLDER, find_chip
from bn3dlab.emulator.results import CompilerWarning
from bn3dlab.emulator.rewriter import rewrite
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import Compiler, CompilerFailed
from bn3dlab.workspace import PathLike

_TABLE = workspace.read_toml(FOLDER / "include" / "vendor.toml", 1)
_MARKER = re.compile(r'^# (\d+) "(.*)"([ \d]*)\n', re.MULTILINE)
_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"')
_MESSAGE = re.compile(r"^(.+?):(\d+):\d+: (?:fatal )?(error|warning): (.*?)(?: \[-[^\]]*\])?$", re.MULTILINE)
_ALIAS = re.compile(r" [{(]aka '[^']*'[})]")
_NARROWING = re.compile(r"narrowing conversion|cannot be narrowed")


@cache
def _is_ours(file: str) -> bool:
    return Path(os.path.normpath(file)).is_relative_to(FOLDER / "include")


def _kernel_lines(expanded: str) -> Iterator[tuple[str, int, str]]:
    """Yields the lines that come from neither the system's headers nor the emulator's, without their strings."""
    parts = _MARKER.split(expanded)
    for first, file, flags, text in zip(*(parts[start::4] for start in range(1, 5)), strict=True):
        if "3" not in flags and not _is_ours(file):
            yield from (
                (file, number, _STRING.sub("", line)) for number, line in enumerate(text.split("\n"), int(first))
            )


def _lacking(expanded: str, release: str, chip: str) -> Iterator[CompilerWarning]:
    """Yields the uses of names that the release lacks. They count even in a branch that `if constexpr` drops."""
    row: dict[str, Any] = _TABLE[chip]
    later = _TABLE["releases"][_TABLE["releases"].index(release) + 1 :]
    when = dict.fromkeys(row["lacking"], f"in CANN {' or '.join(_TABLE['releases'])}")
    when |= {name: f"before CANN {first}" for first in later for name in row["since"].get(first, ())}
    names = "|".join(when)
    lines = [place for place in _kernel_lines(expanded) if re.search(names, place[2])]
    declares = rf"\b(?:void|auto|bool|int|\w+_t|struct|class|using|enum)\s+({names})\b"
    own = {name for _, _, line in lines for name in re.findall(declares, line)}
    for file, number, line in lines:
        for qualifier, name in re.findall(rf"(?<![\w.])(?<!->)(AscendC::)?({names})\b", line):
            if qualifier or name not in own:
                yield CompilerWarning("unavailable", file, number, f"{name} does not exist for {chip} {when[name]}.")


def _diagnostics(compiler: Compiler, expanded: bytes, taken: Sequence[str]) -> str:
    """Returns all that the compiler's front end says of a preprocessed text, narrowing included."""

    def ask(answer: Path) -> None:
        source = answer.with_name("expanded")
        prelude = "".join(f"enum class {name} {{}}; " for name in taken)
        source.write_bytes(os.fsencode(prelude + rewrite(os.fsdecode(expanded))))
        done = compiler.run("-fsyntax-only", "-Wnarrowing", "-x", "c++-cpp-output", source)
        if done.returncode < 0:  # what it has said is not all
            raise BuildError(f"{compiler.command[0]} was killed by signal {-done.returncode}. Try again.")
        answer.write_bytes(done.stderr)

    key = [builds.REWRITING, build.digest(expanded), taken]
    return os.fsdecode(build.cached(compiler, key, ".txt", ask).read_bytes())


def _refused(diagnostics: str, taken: Sequence[str]) -> Iterator[CompilerWarning]:
    for file, line, level, message in _MESSAGE.findall(diagnostics):
        if _is_ours(file):
            continue
        if _NARROWING.search(message):
            said = f"bisheng refuses narrowing inside braces: {_ALIAS.sub('', message)}. Add a static_cast."
            yield CompilerWarning("narrowing", file, int(line), said)
        elif level == "error" and (name := next((n for n in taken if re.search(rf"\b{n}\b", message)), None)):
            said = f"{name} collides with an enum that bisheng declares in the global namespace. Rename it."
            yield CompilerWarning("collision", file, int(line), said)


def warnings(source: PathLike, defines: Mapping[str, str] | None = None, **options: Any) -> list[CompilerWarning]:
    """Returns what the vendor's compiler would refuse on either release of CANN. It takes the options of `library`."""
    given = builds.Options(defines or {}, **options)
    chip = find_chip(given.chip).name
    compiler = builds.emulator_compiler()
    taken = _TABLE[chip]["globals"]
    found: list[CompilerWarning] = []
    for release in _TABLE["releases"]:
        major, minor = release.split(".")
        macros = {"BN3DLAB_VENDOR_TYPES": "1", "BN3DLAB_CANN": f"{major}{minor:0>2}", "ASC_DEVKIT_MINOR": minor}
        released = replace(given, defines={**given.defines, **macros})
        try:
            expanded = builds.preprocess(compiler, Path(source), released)
        except CompilerFailed as failure:
            file, line, _, message = next(iter(_MESSAGE.findall(str(failure))), (str(source), 0, "", failure))
            found.append(CompilerWarning("unavailable", file, int(line), f"With CANN {release}: {message}"))
            continue
        found += _lacking(os.fsdecode(expanded), release, chip)
        found += _refused(_diagnostics(compiler, expanded, taken), taken)
    return sorted(set(found), key=lambda warning: (warning.file, warning.line, warning.message))
