"""Reads an ops-test-kit case file."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from bn3dlab.core.errors import InputError
from bn3dlab.core.text import decode
from bn3dlab.operators import testcases

MAX_BYTES = 16 << 20
_SHOWN_FAULTS = 10
_HEADER = re.compile(r"(?i)(?:^|[,;\t|])\W*input[_ ]shapes\W*?(?:[,;\t|]|$)")
_OTHER_COLUMNS = ("is_enabled", "soc_series", "manual_input_binaries", "manual_golden_binaries")
# Word processors curl the quotes, and Chinese keyboards type wide punctuation.
_TYPED = str.maketrans("‘’“”（），：［］｛｝−\xa0\u3000", "''\"\"(),:[]{}-  ")  # noqa: RUF001
SOCS = {"ascend950": ("ascend950", "ascend910_95"), "ascend910b": ("ascend910b",)}
T = TypeVar("T")


def lines_of(file: Path) -> list[str]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a workbook or an archive. Save the sheet as CSV.")
    if len(data) > MAX_BYTES:
        raise InputError(f"{file} is larger than the limit of 1 MiB for a cases file, or 16 MiB for ops-test-kit's.")
    return io.StringIO(decode(data, file), newline=None).readlines()


def header_line(lines: Sequence[str]) -> int | None:
    """None if this is no file of ops-test-kit's."""
    return next((n for n, line in enumerate(lines[:50]) if _HEADER.search(line) and "dtypes" in line.lower()), None)


def _columns(file: Path, line: str) -> tuple[str, list[str]]:
    delimiter = max(",;\t|", key=line.count)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    columns = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells]
    absent = [name for name in (*testcases.COLUMNS, *_OTHER_COLUMNS) if name not in columns]
    for name in columns:
        if name in (*testcases.COLUMNS, *_OTHER_COLUMNS):
            if columns.count(name) > 1:
                raise InputError(f"{file} has two columns for {name}.")
        elif close := get_close_matches(name, absent, 1, 0.9):  # else a tolerance or a range would be dropped
            raise InputError(f"{file}: Unknown column {name!r}. Did you mean {close[0]!r}?")
    return delimiter, columns


def _is_for(cells: dict[str, str], chip: str | None) -> bool:
    enabled = cells.get("is_enabled", "true").lower()
    if enabled not in ("true", "1", "yes", "false", "0", "no"):
        raise InputError(f"is_enabled must be True or False, not {enabled!r}.")
    listed = re.findall(r"-?\w+", cells.get("soc_series", "").lower().replace("none", ""))
    fits = []
    for names in [SOCS[chip]] if chip in SOCS else SOCS.values():
        named = [soc for soc in listed if soc.lstrip("-").startswith(names)]
        allowed = named or all(soc.startswith("-") for soc in listed)
        fits.append(allowed and not any(soc.startswith("-") for soc in named))
    return enabled in ("true", "1", "yes") and any(fits)


def read(
    file: Path, lines: Sequence[str], make: Callable[[testcases.Testcase], T], chip: str | None = None
) -> tuple[list[T], list[str]]:
    """What `make` returns for each row that is enabled and meant for the chip; and the faults of the other rows."""
    start = header_line(lines)
    if start is None:
        raise InputError(f"{file} has no header with input_shapes and input_dtypes.")
    delimiter, columns = _columns(file, lines[start])
    body = ["\n" if line.lstrip().startswith("#") or line == lines[start] else line for line in lines[start + 1 :]]
    rows, made, faults = csv.reader(body, delimiter=delimiter, skipinitialspace=True), [], []
    number = start + 2
    try:
        for row in rows:
            cells = {name: cell.translate(_TYPED).strip() for name, cell in zip(columns, row, strict=False)}
            cells = {name: cell for name, cell in cells.items() if cell}
            try:
                if any(cell.strip() for cell in row[len(columns) :]):
                    raise InputError("There are more cells than the header has. Quote a cell that has commas.")
                if any("\n" in cell and cell.count(delimiter) >= len(columns) - 1 > 2 for cell in row[-1:]):
                    raise InputError("A quote is not closed.")
                if cells and _is_for(cells, chip):
                    if any(re.search(r"\w", cells.get(name, "").replace("None", "")) for name in _OTHER_COLUMNS[2:]):
                        raise InputError("Data from files is not read. Judge it with `check --tensors`.")
                    made.append(make(testcases.parse({testcases.NAME: f"line_{number}", **cells})))
            except InputError as error:
                faults.append(f"{file}, line {number}: {error}")
            number = start + 2 + rows.line_num
    except csv.Error as error:
        faults.append(f"{file}, line {number}: {error}.")
    return made, faults


def read_all(file: Path, lines: Sequence[str], make: Callable[[testcases.Testcase], T], chip: str | None) -> list[T]:
    """As `read`, but a faulty row is an error, and so is a file with no case."""
    made, faults = read(file, lines, make, chip)
    require_no(faults)
    if not made:
        raise InputError(f"{file} has no enabled case{f' for {chip}' if chip else ''}.")
    return made


def require_no(faults: Sequence[str]) -> None:
    if faults:
        more = [f"... and {len(faults) - _SHOWN_FAULTS} more."] if len(faults) > _SHOWN_FAULTS else []
        raise InputError("\n".join([*faults[:_SHOWN_FAULTS], *more, "No case was run."]))
