"""Rewrites a `Kernel`'s source, so that the entry of an operator project can include it and call it."""

import re

from bn3dlab.core.errors import InputError
from bn3dlab.exporter.project import Files
from bn3dlab.exporter.sources import LAUNCHER_FILES, copy_plain
from bn3dlab.own_kernel import declarations
from bn3dlab.own_kernel.definition import Definition

_HOST_CODE = re.compile(r"<<<|\bint\s+main\s*\(")
_NOT_CODE = r'//.*|/\*(?s:.*?)\*/|#\s*include.*|"(?:\\.|[^"\\\n])*"'
# The kernel becomes an ordinary function, and its tiling key and tiling data make way for the project's.
_REWRITES = {
    r'(?:extern\s*"C"\s*)?(?:__(?:aicore|vector)__\s+)?__global__\s+(?:(?:__\w+__(?:\([^)]*\))?|inline)\s+)*': (
        "__aicore__ inline "
    ),
    r"\b(?:KERNEL_TASK_TYPE\w*|REGISTER_TILING_FOR_TILINGKEY)\s*\([^;()]*\)\s*;": ";",
    r"\bTILING_KEY_VAR\b": "OWN_TILING_KEY",
    r"\bTILING_KEY_IS\b": "OWN_KEY_IS",
    r"\bREGISTER_TILING_DEFAULT\s*\(([^()]*)\)": r"using OwnTiling = \1",
    r"\bGET_TILING_DATA\s*\(": "GET_TILING_DATA_WITH_STRUCT(OwnTiling, ",
}


def renamed(text: str, name: str) -> str:
    """The project's entry takes the operator's name. Every use of it in the source moves alike, but the library's."""
    pattern = rf"{_NOT_CODE}|\b(?:AscendC|std)::{name}\b|\b({name})\b"
    return re.sub(pattern, lambda found: f"{name}_body" if found[1] else found[0], text)


def sources(operator: Definition, entries: list[str]) -> tuple[Files, str]:
    """The files, and the one that the entry includes. `entries` are the functions that it calls."""
    copied, main = copy_plain(operator.program.source, operator.program.folders)
    texts = {name: text for name, text in copied.items() if name not in LAUNCHER_FILES}
    codes = {name: declarations.scan(text).code for name, text in texts.items()}
    for name, code in codes.items():
        if _HOST_CODE.search(code):
            raise InputError(f"{name} has host code. Move its launches and main() to a file of their own.")
    declares = re.compile(rf"\b(?:void|namespace|struct|class)\s+{operator.name}\b")
    collides = any(map(declares.search, codes.values())) or any(renamed(e, operator.name) != e for e in entries)
    files: Files = {}
    for name, text in texts.items():
        for pattern, replacement in _REWRITES.items():
            text = re.sub(pattern, replacement, text)
        files[f"op_kernel/kernel/{name}{'.h' * (name == main)}"] = renamed(text, operator.name) if collides else text
    return files, f"kernel/{main}.h"
