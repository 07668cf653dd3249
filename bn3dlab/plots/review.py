"""Shows a search as HTML: its verdict, its faults, and the source with its findings and the lines that never ran."""

import itertools
from contextlib import suppress
from html import escape
from pathlib import Path

from IPython.display import HTML

from bn3dlab.checks.search_report import SearchReport
from bn3dlab.core.errors import InputError
from bn3dlab.core.text import counted, decode
from bn3dlab.plots.style import BLUE, ORANGE, PURPLE, RED, banner, text_html

_CONTEXT = 4  # lines around a mark
_SHORT_FILE = 80  # lines, which are shown whole
_OPEN_FILES = 5


def _near(text: str) -> str:
    return text.replace(f"{Path.cwd()}/", "") if Path.cwd().name else text


def search_verdict(report: SearchReport) -> HTML:
    """Shows whether the search passed, and what it covered."""
    word = "PASSED" if report.passed else "FAILED" if report.faults else "NOT JUDGED"
    return HTML(banner(word, _near("\n".join([report.headline, *report.extent()]))))


def fault_list(report: SearchReport) -> HTML:
    """Shows each fault's line, its small case, the diagnosis and the command that shows it again."""
    parts = []
    for number, fault in enumerate(report.faults, 1):
        title, _, said = str(fault).partition("\n")
        whole = f"<details><summary>The whole report</summary>{text_html(_near(fault.report.details()))}</details>"
        lines = "".join(text_html(line.strip()) for line in said.split("\n"))
        parts.append(
            _row(
                f"<b>{text_html(f'{number}. {title}')}</b>{lines}{whole}",
                RED,
                "display: grid; gap: 6px; padding: 8px; margin-bottom: 8px",
            )
        )
    return HTML("".join(parts) or "None was found.")


def _row(content: str, colour: str, style: str = "", tint: str = "18") -> str:
    return f'<div style="border-left: 6px solid {colour}; background: {colour}{tint}; {style}">{content}</div>'


def _notes(report: SearchReport) -> dict[str, dict[int, dict[str, str]]]:
    """Returns what to say of each file's lines, with its colour."""
    said = []
    for number, fault in enumerate(report.faults, 1):
        findings = [finding for finding in fault.report.findings if finding.line]
        said += [(each.file, each.line, f"Fault {number}, {each.kind}: {each.message}", RED) for each in findings]
        if fault.line and (fault.file, fault.line) not in [(each.file, each.line) for each in findings]:
            said.append((fault.file, fault.line, f"Fault {number}, {fault.kind}: {fault.report.reason}", RED))
    said += [(each.file, each.line, f"Warning: {each.message}", PURPLE) for each in report.warnings if each.line]
    notes: dict[str, dict[int, dict[str, str]]] = {}
    for file, line, text, colour in said:
        notes.setdefault(file, {}).setdefault(line, {})[_near(text)] = colour
    return notes


def _listing(file: str, ran: dict[int, bool], notes: dict[int, dict[str, str]]) -> str:
    lines = []
    with suppress(OSError, InputError):
        lines = decode(Path(file).read_bytes(), file).replace("\r\n", "\n").removesuffix("\n").split("\n")
    # Of a long stretch that never ran, its ends are enough.
    stretches = [list(own) for has_run, own in itertools.groupby(sorted(ran), ran.get) if not has_run]
    marks = [*notes, *(own[end] for own in stretches for end in (0, -1))]
    near = {line + step for line in marks for step in range(-_CONTEXT, _CONTEXT + 1)}

    def row(number: int) -> str:
        sign = " " if ran.get(number, True) else "!"
        code = text_html(f"{number:5} {sign} {lines[number - 1]}", indent=16)
        own = notes.get(number, {})
        said = "".join(f'<div style="padding: 4px 0 4px 5em"><b>{text_html(text)}</b></div>' for text in own)
        if own or sign == "!":
            return _row(code + said, next(iter(own.values()), ORANGE), tint="30")
        return _row(code, BLUE if number in ran else "#ffffff", tint="00")

    parts = []
    for is_shown, group in itertools.groupby(
        range(1, len(lines) + 1), lambda n: n in near or len(lines) <= _SHORT_FILE
    ):
        numbers = list(group)
        rows = "".join(map(row, numbers))
        never = sum(not ran.get(number, True) for number in numbers)
        label = f"lines {numbers[0]} to {numbers[-1]}" + f", of which {never} never ran" * bool(never)
        fold = f'<summary style="opacity: 0.6">{label}</summary>'
        parts.append(rows if is_shown or len(numbers) <= _CONTEXT else f"<details>{fold}{rows}</details>")
    return "".join(parts) or "The file cannot be read."


def marked_source(report: SearchReport) -> HTML:
    """Shows the source with its faults and the lines that never ran. The rest of a long file is folded."""
    notes = _notes(report)
    files: dict[str, dict[int, bool]] = {file: {} for file in notes}
    for (file, line), has_run in sorted(report.coverage.lines.items()):
        files.setdefault(file, {})[line] = has_run
    opened = [*notes, *report.coverage.lines_not_run][: max(len(notes), _OPEN_FILES)] or [*files][:1]
    parts = []
    for file, ran in files.items():
        count = f"{sum(ran.values()):,} of {counted(len(ran), 'line')} ran" if ran else "lines not counted"
        title = f"<summary><code>{escape(_near(file))}</code>: {count}</summary>"
        listing = _listing(file, ran, notes.get(file, {}))
        parts.append(f'<details {"open" * (file in opened)} style="margin-bottom: 8px">{title}{listing}</details>')
    return HTML("".join(parts) or "No lines were counted, which takes the emulator and binutils.")
