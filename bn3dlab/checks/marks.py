"""Names a fault by its kind and by the text of its place, which stay the same when lines move."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from bn3dlab.emulator import Finding

# Where a run is cut off, or which line a wrong value is blamed on, changes from one run or case to the next.
_PLACELESS = ("timeout", "memory", "crash")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(r"\b(?:__aicore__|__global__|__sim[td]_\w+|graphStatus|def)\b[^;{}()]*?(\w+)\s*\(")
_MENTIONED = re.compile(r"(?<![^\s(])(/[^:\n]+):(\d+)")


@dataclass(frozen=True, order=True)
class Mark:
    """A fault that has no line of its own is known by the values and the setting on which it shows."""

    kind: str
    place: tuple[str, ...] = ()  # its line, and then any other that takes part, as in a race
    values: str = ""  # the distribution
    on: str = ""  # the dtype, the chip and the tiling key


def relative(path: str | Path, root: Path) -> str:
    """Returns a path as it is in every checkout. Of one outside the repository, only the end is."""
    path = Path(path)
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else f".../{path.parent.name}/{path.name}"


@lru_cache(maxsize=4096)
def _line_text(file: Path, line: int, changed_at: int) -> str:
    """Returns the line's function and statement, however that is wrapped. Those that share both are numbered."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), file.read_text("utf-8", "replace"))
    starts = {text.count("\n", 0, found.start(1)): found[1] for found in _FUNCTION.finditer(text)}
    function, statement, lines = "", "", []
    for number, code in enumerate(text.split("\n")):
        function = starts.get(number, function)
        statement += "".join(code.split())
        if file.suffix == ".py" or statement.startswith("#") or statement.endswith(tuple(";{}:\\")):
            lines.append(f"{function}: {statement}")
            statement = ""
            if number + 1 >= line:
                break
    else:
        lines.append(f"{function}: {statement}")
    twins = lines.count(lines[-1])
    return lines[-1] if twins == 1 else f"{lines[-1]} #{twins}"


def place_of(finding: Finding, root: Path) -> tuple[str, ...]:
    """Returns nothing for a fault that has no line of its own."""
    if not finding.line or finding.kind in _PLACELESS:
        return ()
    mentioned = sorted((file, int(line)) for file, line in _MENTIONED.findall(finding.message))
    lines = [(Path(file), line) for file, line in dict.fromkeys([(finding.file, finding.line), *mentioned])]
    return tuple(
        f"{relative(file, root)}: {_line_text(file, line, file.stat().st_mtime_ns)}"
        for file, line in lines
        if line and file.is_file()
    )
