"""Reads a list of cases from a CSV file, as spreadsheets save it and people type it."""

import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bn3dlab.core import workspace
from bn3dlab.core.case import Case, dtype_name
from bn3dlab.core.errors import InputError
from bn3dlab.operators.base import Operator

MAX_BYTES = 2**20
_TITLE_LINES = 50
_SHOWN_FAULTS = 10
_SYNONYMS = {"shapes": "shape", "data_type": "dtype", "datatype": "dtype", "format": "layout", "data_format": "layout"}
_AXIS = re.compile(r"(torch\.Size)?[\s(\[]*-?\d+[\s)\]]*")


def locate(operator: Operator, name: workspace.PathLike) -> Path:
    """A file, or else the name of one of the lists in the operator's kernel folder."""
    file = Path(name).expanduser()
    shipped = {
        path.stem: path
        for root in reversed(workspace.roots("kernels"))
        for path in sorted((root / operator.name / "cases").glob("*.csv"))
    }
    if os.path.exists(file) and not file.is_dir():
        return file
    if os.fspath(name) in shipped:
        return shipped[os.fspath(name)]
    hint = f" The lists that come with {operator.name}: {', '.join(shipped)}." if shipped else ""
    raise InputError(f"The cases file {file} {'is a folder' if os.path.isdir(file) else 'does not exist'}.{hint}")


def read_cases(operator: Operator, file: Path, defaults: Mapping[str, Any]) -> list[Case]:
    """The distinct cases, in the file's order. `defaults` fills blank cells and absent columns."""
    operator.settings(**defaults)  # a bad keyword is not the file's fault
    lines = _lines(file)
    known = ["shape", "dtype", "layout", "operator", *operator.options]
    start, delimiter, columns = _header(file, lines, known)
    cases: dict[str, Case] = {}
    faults = []
    # A comment may hold a lone quote, which would swallow the lines after it.
    body = ("\n" if _is_remark(line) else line for line in lines[start + 1 :])
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    number = start + 2
    try:
        for row in rows:
            cells = [cell.strip().strip("'‘’“”") for cell in row]  # noqa: RUF001
            try:
                if any("\n" in cell and re.search(r"\n\W*\d+\s*[,xX×]\s*\d", cell) for cell in cells):
                    raise InputError("A quote is not closed.")
                if any(cells) and not _is_remark(",".join(cells)) and _names(cells, known) != columns:
                    case = _case(operator, {**defaults, **_fields(operator, columns, cells, known)})
                    cases.setdefault(json.dumps(case.to_dict()), case)
            except InputError as error:
                faults.append(f"{file}, line {number}: {error}")
            number = start + 2 + rows.line_num
    except csv.Error as error:
        faults.append(f"{file}, line {number}: {error}.")
    if faults:
        more = [f"... and {len(faults) - _SHOWN_FAULTS} more."] if len(faults) > _SHOWN_FAULTS else []
        raise InputError("\n".join([*faults[:_SHOWN_FAULTS], *more, "Nothing was tuned."]))
    if not cases:
        raise InputError(f"{file} has a header and no cases.")
    return list(cases.values())


def _lines(file: Path) -> list[str]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a workbook or an archive. Save the sheet as CSV.")
    if len(data) > MAX_BYTES:
        raise InputError(f"{file} is larger than the limit of 1 MiB for a cases file.")
    # All that matters is ASCII, so a remark in a legacy encoding does no harm.
    return io.StringIO(data.decode(json.detect_encoding(data), errors="replace"), newline=None).readlines()


def _is_remark(line: str) -> bool:
    """`#1 stem,2x8x4x6x6` is a numbered row, and `#2x8x4x6x6` a case that is switched off."""
    return line.lstrip().startswith("#") and not re.match(r"\s*#\d+( +[^\W\dxX][^,;\t|]*)?[,;\t|].*\dx\d", line)


def _name(cell: str, known: Sequence[str]) -> str:
    name = re.sub(r"\W+", "_", re.sub(r"\(.*?\)", "", cell.lower())).strip("_")
    if name in ("eps", "epsilon"):
        return "eps" if "eps" in known else "epsilon"
    return _SYNONYMS.get(name, name)


def _names(cells: Sequence[str], known: Sequence[str]) -> list[str]:
    return [_name(cell, known) for cell in cells]


def _header(file: Path, lines: Sequence[str], known: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most known columns: a title may have the word shape in it too."""
    readings = [
        (n, delimiter, _names(next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True)), known))
        for n, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in ",;\t|"
    ]
    readings = [reading for reading in readings if "shape" in reading[2]]
    if not readings:
        raise InputError(f"{file} has no header. Put the line `shape,dtype,layout` above the cases.")
    header = max(readings, key=lambda reading: (len({*reading[2]} & {*known}), not _is_remark(lines[reading[0]])))
    for name in header[2]:
        if name in ("backend", "chip"):
            raise InputError(
                f"{file}, line {header[0] + 1}: One run has one {name}. Drop the column, and pass --{name}."
            )
        if name in known and header[2].count(name) > 1:
            raise InputError(f"{file}, line {header[0] + 1}: There are two columns for {name}.")
        if name not in known and (close := get_close_matches(name, {*known} - {*header[2]}, 1, 0.8)):
            raise InputError(f"{file}, line {header[0] + 1}: Unknown column {name!r}. Did you mean {close[0]!r}?")
    return header


def _fields(operator: Operator, columns: list[str], cells: list[str], known: Sequence[str]) -> dict[str, str]:
    first = last = columns.index("shape")
    # An unquoted 8,64,16,56,56 spreads over five cells. That is plain unless the next column may hold a number.
    if columns[first + 1 : first + 2] in ([], [""], ["dtype"], ["layout"]):
        while last < len(cells) and _AXIS.fullmatch(cells[last]):
            last += 1
    if last > first:
        cells = [*cells[:first], ",".join(cells[first:last]), *cells[last:]]
    if any(cells[len(columns) :]):
        raise InputError("There are more cells than the header has. Quote a shape with commas, or write 8x64x16.")
    fields: dict[str, str] = {}
    for name, cell in zip(columns, cells, strict=False):
        if name in known:
            fields |= {name: cell} if cell else {}
        elif dtype_name(cell) and "dtype" not in columns:
            raise InputError(f"The column {name!r} holds {cell!r}. Call it dtype.")
        elif cell.upper() in operator.layouts and "layout" not in columns:
            raise InputError(f"The column {name!r} holds {cell!r}. Call it layout.")
    if "shape" not in fields:
        raise InputError("The shape is blank. Start the line with # if it is a remark.")
    return fields


def _case(operator: Operator, fields: dict[str, Any]) -> Case:
    if (named := fields.pop("operator", operator.name)).lower() != operator.name.lower():
        raise InputError(f"The operator is {named!r}, and this run tunes {operator.name}.")
    shape = fields["shape"] = fields["shape"].removeprefix("torch.Size")
    if "," in shape and re.search("[xX×*]", shape):
        raise InputError(f"The shape {shape!r} mixes commas and x. Use one of them, and no thousands separator.")
    for name, option in operator.options.items():
        if isinstance(text := fields.get(name), str):
            fields[name] = option.from_text(name, text)
    return operator.case(**fields)
