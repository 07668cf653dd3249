"""Copies a kernel's sources so that they need no include path, and can be built several times in one file."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bn3dlab import workspace
from bn3dlab.core.errors import InputError
from bn3dlab.operators.header_tiler import HeaderTiler
from bn3dlab.toolchain.build import read_sources

_INCLUDE = re.compile(r'(?m)^([ \t]*#[ \t]*include[ \t]*)(["<]([^">\n]+)[">])')
_ONCE = re.compile(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b")
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)")
LAUNCHER_FILES = ("runtime/launcher.h", "runtime/abi.h")
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")


@dataclass(frozen=True)
class Copied:
    files: dict[str, str]
    toolkit_includes: list[str]  # of the device code, which must come before any namespace, if they exist
    macros: list[str]  # that one build of the device code has, and the next must not inherit


def read_text(path: Path) -> str:
    """A comment in another encoding keeps its bytes."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def relocated(path: Path, names: Mapping[Path, str], folders: Sequence[Path]) -> tuple[str, list[str]]:
    """The text, with each include of a copied file made relative; and the other includes."""
    others = []

    def relative(include: re.Match[str]) -> str:
        for base in (path.parent, *folders):
            if target := names.get(Path(os.path.normpath(base / include[3]))):
                return f'{include[1]}"{posixpath.relpath(target, posixpath.dirname(names[path]) or ".")}"'
        others.append(include[2])
        return include[0]

    return _INCLUDE.sub(relative, read_text(path)), others


def copy_plain(source: Path, folders: Sequence[Path]) -> tuple[dict[str, str], str]:
    """A plain kernel's files and our launcher, by their names in the export; and the name of `source`."""
    own = read_sources([source], *folders).paths
    top = os.path.commonpath([path.parent for path in own])
    names = {path: path.relative_to(top).as_posix() for path in own}
    names |= {workspace.NATIVE / name: name for name in LAUNCHER_FILES}
    bases = [*folders, *workspace.include_roots()]
    return {name: relocated(path, names, bases)[0] for path, name in names.items()}, names[source]


def copy_tiled(tiler: HeaderTiler) -> Copied:
    """tiling.h and its headers are included once. The rest is device code, and is included for each variant."""
    folder, roots = tiler.source.parent, workspace.include_roots()
    once = set(read_sources([folder / "tiling.h", workspace.kernel_file("runtime/nearest.h")], folder).paths)
    names = {}
    for path in sorted({*once, *read_sources([tiler.source], folder).paths}):
        home = next((root for root in (folder, *roots) if path.is_relative_to(root)), None)
        if home is None:
            raise InputError(f"The kernel includes {path}, which is outside {roots[0]}. Move it there to export it.")
        names[path] = path.relative_to(home).as_posix()

    varying = ["DTYPE", *(knob.define for knob in tiler.knobs.values() if knob.define)]
    files, toolkit, macros = {}, [], [*varying]
    for path, name in names.items():
        text, others = relocated(path, names, [folder, *roots])
        if path in once:
            if used := set(varying) & set(re.findall(r"\w+", _COMMENT.sub("", text))):
                raise InputError(f"{path} is part of the host's tiling, so it cannot depend on {min(used)}.")
        else:
            toolkit += others
            if _ONCE.search(text):
                guard = "EXPORTED_" + re.sub(r"[^A-Za-z0-9]", "_", name).upper()
                text = _ONCE.sub(f"#ifndef {guard}\n#define {guard}", text, count=1) + "\n#endif\n"
            macros += _DEFINE.findall(text)
        files[name] = text
    return Copied(files, list(dict.fromkeys(toolkit)), list(dict.fromkeys(macros)))
