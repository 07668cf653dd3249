"""Tells which sources may use a raw pointer, and has those call runtime/pointers.cpp before each access.

That makes a build a quarter slower, and most kernels never need it. Where the text leaves a doubt, they get it.
"""

import re
from functools import cache
from pathlib import Path

from bn3dlab import workspace
from bn3dlab.emulator.rewriter import masked
from bn3dlab.toolchain.compiler import Compiler
from bn3dlab.toolchain.source_lines import is_users

_LINE_MARKER = re.compile(r'(?m)^# \d+ "(.*)".*$')
# A declaration. A product has spaces on both sides of its star, and no type before it.
_POINTER = re.compile(
    r"(?:[\w>]\*+\s*|\s\*+|\b(?:half|float|\w+_t|void|auto|char|int|[A-Z]\w?|DTYPE\w*) \*+ )"
    r"(?:(?:const|volatile|__restrict\w*)\s+)*(\w+)"
)
_TENSORS = re.compile(r"Tensor\s*<[^;()]*?>[&\s]+(\w+(?:\s*,\s*\w+(?=\s*[,;]))*)|\bauto\s+(\w+)\s*=[^;]*>\(\)[^;()]*;")
_ARRAY = re.compile(r"(?<!return)(?<!else)(?:(?<=\w)|(?<=[^ -]>))\s+(\w+)\s*\[[^]]")
_NAMED_ACCESS = re.compile(r"\b(\w+)\s*(?:\[|->)")
# A star with no left operand, as after a cast, and an index or an arrow after what is not a call that gives a tensor.
_UNNAMED_ACCESS = re.compile(
    r"(?:[-+*/%=<(,;{}[?:&|^!~]|\breturn|\belse)\s*\*(?!\s*(?:this\b|[&=>),]))|[)>]\s+\*[\w(]|\)\*\("
    r"|(?<!>\()(?<!Ptr\()\)\s*(?:\[|->)"
)
_NO_DATA = re.compile(r"(?i)^this$|^operator$|pipe|tiling")


def _is_shipped(file: str) -> bool:
    """Tells whether it is an unedited file of our own kernels, which reach GM and UB only through the API."""
    shipped = workspace.SHIPPED / "kernels" / f"./{file.rpartition('/kernels/')[2]}"
    return shipped.is_file() and Path(file).is_file() and shipped.read_bytes() == Path(file).read_bytes()


def uses_threads(translated: Path) -> bool:
    """Tells whether the source has a SIMT function. Its threads reach all memory through pointers."""
    return b"::emu::enter_thread(" in translated.read_bytes()


@cache  # the path of a translated source tells its content
def uses_pointers(translated: Path) -> bool:
    """Tells whether the user's own code may read or write GM or UB through a pointer."""
    _, *parts = _LINE_MARKER.split(translated.read_text(encoding="latin-1"))
    files = {file for file in set(parts[::2]) if is_users(file) and not file.startswith("<")}  # as <built-in> does
    if files and all(map(_is_shipped, files)):
        return False
    code = masked("".join(text for file, text in zip(parts[::2], parts[1::2], strict=True) if file in files))
    if _UNNAMED_ACCESS.search(code):
        return True
    pointers = set(_POINTER.findall(code))
    others = {*re.findall(r"\w+", repr(_TENSORS.findall(code))), *_ARRAY.findall(code)} - pointers
    names = {*_NAMED_ACCESS.findall(code), *pointers.intersection(re.findall(r"\)\s*\*\s*(\w+)", code))}
    return any(name not in others and not _NO_DATA.search(name) for name in names)


def hooks(compiler: Compiler) -> list[str]:
    """Returns the flags that instrument each load and store."""
    if compiler.is_clang:  # it would leave out the load of `p[i] += x`
        options = ("func-entry-exit=0", "atomics=0", "memintrinsics=0", "read-before-write=1")
        return ["-fsanitize=thread", *(word for each in options for word in ("-mllvm", f"-tsan-instrument-{each}"))]
    return ["-fsanitize=thread", *(["--param=tsan-instrument-func-entry-exit=0"] if (compiler.gcc or 0) >= 11 else [])]
