"""Copies a kernel's sources so that they need no include path, and can be built several times in one file."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from bn3dlab.backends.kernel import Kernel
from bn3dlab.core import workspace
from bn3dlab.core.errors import InputError
from bn3dlab.toolchain.build import read_sources

_INCLUDE = re.compile(r'(?m)^([ \t]*#[ \t]*include[ \t]*)(["<]([^">\n]+)[">])')
_ONCE = re.compile(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b")
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)")
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")


@dataclass(frozen=True)
class Copied:
    files: dict[str, str]
    toolkit_includes: list[str]  # of the device code, which must come before any namespace
    macros: list[str]  # that one build of the device code has, and the next must not inherit


def read_text(path: Path) -> str:
    """A comment in another encoding keeps its bytes."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def copy_sources(kernel: Kernel) -> Copied:
    """tiling.h and its headers are included once. The rest is device code, and is included for each variant."""
    folder, roots = kernel.source.parent, workspace.roots("kernels")
    once = set(read_sources([folder / "tiling.h", workspace.kernel_file("runtime/abi.h")], folder).paths)
    names = {}
    for path in sorted({*once, *read_sources([kernel.source], folder).paths}):
        home = next((root for root in (folder, *roots) if path.is_relative_to(root)), None)
        if home is None:
            raise InputError(f"The kernel includes {path}, which is outside {roots[0]}. Move it there to export it.")
        names[path] = path.relative_to(home).as_posix()

    varying = ["DTYPE", *(knob.define for knob in kernel.knobs.values() if knob.define)]
    files, toolkit, macros = {}, [], [*varying]
    for path, name in names.items():

        def relative(include: re.Match[str], path: Path = path, name: str = name) -> str:
            for base in (path.parent, folder, *roots):
                if target := names.get(Path(os.path.normpath(base / include[3]))):
                    return f'{include[1]}"{posixpath.relpath(target, posixpath.dirname(name) or ".")}"'
            if path not in once:
                toolkit.append(include[2])
            return include[0]

        text = _INCLUDE.sub(relative, read_text(path))
        if path in once:
            if used := set(varying) & set(re.findall(r"\w+", _COMMENT.sub("", text))):
                raise InputError(f"{path} is part of the host's tiling, so it cannot depend on {min(used)}.")
        else:
            if _ONCE.search(text):
                guard = "EXPORTED_" + re.sub(r"[^A-Za-z0-9]", "_", name).upper()
                text = _ONCE.sub(f"#ifndef {guard}\n#define {guard}", text, count=1) + "\n#endif\n"
            macros += _DEFINE.findall(text)
        files[name] = text
    return Copied(files, list(dict.fromkeys(toolkit)), list(dict.fromkeys(macros)))
