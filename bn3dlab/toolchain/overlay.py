"""Builds a source as if some of its files were edited, and leaves them as they are.

The cache gets a copy of each file that leads to an edited one. A #line gives the copy its original's name, so errors,
findings and coverage name the user's own files.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from bn3dlab import workspace
from bn3dlab.core.errors import Unsupported
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.toolchain import build

Edits = Mapping[Path, Path]  # by a file's real path: the file of the cache that has its new content
_INCLUDE = re.compile(rb'(#\s*include\s*|__has_include\s*\(\s*)(["<])([^">\n]+)[">]')
_COMPUTED = re.compile(rb"(?m)^[ \t]*#[ \t]*include[ \t]+[A-Za-z_]\w*[ \t]*(\(|/|\r?$)")


def _found(include: re.Match[bytes], within: Path, folders: Sequence[Path]) -> Path | None:
    near = [within.parent] if include[2] == b'"' else []
    paths = (os.path.join(folder, os.fsdecode(include[3])) for folder in (*near, *folders))
    return next((Path(os.path.realpath(path)) for path in paths if os.path.isfile(path)), None)


@once_if_frozen
def overlaid(source: Path, folders: Sequence[Path], edits: Edits) -> Path:
    """Returns the file to compile in place of the source, which is itself if it reads no edited file."""
    if not edits:
        return source
    root, texts, includes = source.resolve(), dict[Path, bytes](), dict[Path, dict[bytes, Path]]()
    searched = [*folders, *workspace.include_roots()]
    for path in map(Path.resolve, build.read_sources([root], *folders).paths):
        texts[path] = edits.get(path, path).read_bytes().removeprefix(b"\xef\xbb\xbf")
        found = {each[0]: _found(each, path, searched) for each in _INCLUDE.finditer(texts[path])}
        includes[path] = {text: file for text, file in found.items() if file}
    if computed := [path for path, text in texts.items() if _COMPUTED.search(text)]:
        raise Unsupported(f"{computed[0]} includes a file by a macro, so no constant can be changed in its build.")
    copied = edits.keys() & texts.keys()
    while more := {path for path in texts.keys() - copied if copied & set(includes[path].values())}:
        copied |= more
    if root not in copied:
        return source

    key = [[str(path), build.digest(texts[path]), *map(str, includes[path].values())] for path in sorted(copied)]
    home = build.cache_folder() / "overlays" / build.digest(key)
    copies = {path: home / str(number) / path.name for number, path in enumerate(sorted(copied))}

    def relocated(path: Path) -> bytes:
        def absolute(include: re.Match[bytes]) -> bytes:
            file = includes[path].get(include[0])
            return b'%b"%b"' % (include[1], bytes(copies.get(file, file))) if file else include[0]

        return b'#line 1 "%b"\n' % bytes(path) + _INCLUDE.sub(absolute, texts[path])

    for path, copy in copies.items():
        build.write(copy, relocated(path))
    return copies[root]
