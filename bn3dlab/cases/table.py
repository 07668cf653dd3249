"""Reads a table from a CSV file, as spreadsheets save it and people type it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

from bn3dlab.core.errors import InputError
from bn3dlab.core.text import decode

T = TypeVar("T")
_TITLE_LINES = 50
_SHOWN_FAULTS = 10
_NUMBERS = re.compile(r"[\s#'‘“(\[]*\d[\d\sxX×*,.()\[\]'’”]*")  # noqa: RUF001
FAILED_FORMULA = re.compile(r"#(N/A|(REF|VALUE|NUM|DIV/0)!|NAME\?)")
_BRACKETED = re.compile(r"[(\[{].*[)\]}]", re.DOTALL)


@dataclass(frozen=True)
class Table:
    file: Path
    lines: list[str]
    header: int  # the number of its line, from 1
    delimiter: str
    columns: list[str]
    key: int  # the column that has numbers in every row, such as a shape. It tells a row from a remark
    name_of: Callable[[str], str]

    def parse(self, parse_row: Callable[[int, list[str]], T | None]) -> tuple[list[T], list[str]]:
        """Calls `parse_row` with each row's line number and cells. Returns its results but None, and the faults."""
        results, faults = [], []
        numbered = enumerate(self.lines[self.header :], self.header + 1)
        for number, line in numbered:
            try:
                cells = self._cells(line, (more for _, more in numbered))
                is_header = not self.has_key(cells) and [*map(self.name_of, cells)] == self.columns
                if not any(cells) or is_header or self._is_remark(cells):
                    continue
                if (result := parse_row(number, cells)) is not None:
                    results.append(result)
            except (InputError, csv.Error) as error:
                faults.append(f"{self.file}, line {number}: {error}")
        return results, faults

    def _cells(self, line: str, following: Iterable[str]) -> list[str]:
        """Returns the cells of the row that starts with `line`. A quoted one may take `following` lines."""
        # A remark may hold a lone quote, which would swallow the lines after it.
        if line.lstrip().startswith("#") and self._is_remark(_split(line, self.delimiter)):
            return []
        cells = next(csv.reader(chain([line], following), delimiter=self.delimiter, skipinitialspace=True))
        continued = [more for cell in cells if not _BRACKETED.fullmatch(cell) for more in cell.split("\n")[1:]]
        if any(self.has_key(_split(more, self.delimiter)) for more in continued):
            raise InputError("A quote is not closed.")
        # In a row that has all its cells, a full-width comma belongs to one.
        if len(cells) < len(self.columns) and not any("\n" in cell for cell in cells):
            cells = _split(line, self.delimiter)
        return [_narrow(cell).strip() for cell in cells]

    def has_key(self, cells: Sequence[str]) -> bool:
        return self.key < len(cells) and _is_numbers(cells[self.key])

    def _is_remark(self, cells: Sequence[str]) -> bool:
        """Tells whether a line starts with # and is no row, as `#2 stem,8x64` and a failed formula are."""
        first = cells[0].strip()
        is_numbered = self.key > 0 and len(cells) > 1 and re.match(r"#\d", first)
        return first.startswith("#") and not (self.has_key(cells) or is_numbered or FAILED_FORMULA.match(first))


def read_table(
    file: Path, keys: Sequence[str], known: Collection[str], name_of: Callable[[str], str], max_bytes: int
) -> Table | None:
    """Returns the table whose header has one of the `keys`, or None. `name_of` turns a heading into a column's name.

    A title may have a key in it too, so the header is the line, with the delimiter, that gives most `known` columns.
    """
    try:
        with file.open("rb") as stream:
            data = stream.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a workbook or an archive. Save the sheet as CSV.")
    if len(data) > max_bytes:
        raise InputError(f"{file} is larger than the limit of {max_bytes >> 20} MiB.")
    lines = io.StringIO(decode(data, file), newline=None).readlines()
    top = [line[: csv.field_size_limit()].replace("\0", "") for line in lines[:_TITLE_LINES]]

    def rank(table: Table) -> tuple[int, bool, int]:
        return len({*table.columns} & {*known}), not top[table.header - 1].startswith("#"), len(table.columns)

    tables = []
    for number, line in enumerate(top, 1):
        for delimiter in ",;\t|":
            columns = [*map(name_of, _split(line, delimiter))]
            if found := [columns.index(key) for key in keys if key in columns]:
                tables.append(Table(file, lines, number, delimiter, columns, found[0], name_of))
    if not tables:
        return None
    table = max(tables, key=rank)
    for number, line in enumerate(top[: table.header - 1], 1):
        cells = _split(line, table.delimiter)
        has_shape = any(_is_numbers(cell) and re.search(r"\d\s*[,xX×*]\s*\d", cell) for cell in cells)
        if (table.has_key(cells) or has_shape) and not line.lstrip().startswith("#"):
            raise InputError(
                f"{file}, line {number}: This looks like a row, above the header in line {table.header}. "
                "Keep one header above all rows, or start the line with #."
            )
    return table


def require_no(faults: Sequence[str], *closing: str) -> None:
    """Raises one InputError that lists the faults, if there are any."""
    if faults:
        more = [f"... and {len(faults) - _SHOWN_FAULTS} more."] if len(faults) > _SHOWN_FAULTS else []
        raise InputError("\n".join([*faults[:_SHOWN_FAULTS], *more, *closing]))


def _narrow(text: str) -> str:
    """Replaces only the full-width forms: on all the text, NFKC would also make 562 of 56²."""
    return re.sub("[\u3000\uff01-\uff5e]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)


def _split(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one line, taking full-width punctuation as plain."""
    return next(csv.reader([_narrow(line)], delimiter=delimiter, skipinitialspace=True))


def _is_numbers(cell: str) -> bool:
    """Tells whether a cell is a number, a shape or a tuple of shapes."""
    return bool(_NUMBERS.fullmatch(cell.replace("torch.Size", "")) or re.match(r"#?[(\[]\s*([(\[]|None)", cell))
