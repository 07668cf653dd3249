"""Reads a list of cases from a CSV file, as spreadsheets save it and people type it."""

import csv
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.cases import testcase_file
from bn3dlab.core.case import Case, dtype_name, type_name
from bn3dlab.core.errors import InputError, InputTypeError
from bn3dlab.operators.base import Operator

MAX_BYTES = 2**20
_TITLE_LINES = 50
_SYNONYMS = {"shapes": "shape", "data_type": "dtype", "datatype": "dtype", "format": "layout", "data_format": "layout"}
_AXIS = re.compile(r"(torch\.Size)?[\s(\[]*-?\d+[\s)\]]*")
_SHAPE = r"(torch\.Size)?[\s(\[]*\d+(\s*[,xX×*]\s*\d+)+[\s)\]]*"
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)? ?%?", re.IGNORECASE)
_SWALLOWED_ROW = re.compile(r"\n(.*[,;\t|])?[^\w\n]*(torch\.Size\W*)?\d")  # any cell of it may be the shape
_ASSIGNED = re.compile(r"""([a-z]\w*)["']?\s*[=:]\s*["']?([\w.+-]+)""", re.IGNORECASE)
# Other tools' words for a setting, in a column's name or in its cells.
_FOREIGN = {
    "dtype": re.compile(r"(?<![a-z])(d(ata_?)?types?|precision|k?(b?float|half|bf|fp)(16|32)?)(?![a-z])|精度|数据类型"),
    "layout": re.compile(r"(?<![a-z])(layouts?|formats?|fmt|channels?.?(last|first)|n[cdhw01]{3,})(?![a-z])|格式"),
}
# Columns that only describe a case, whatever their cells look like.
_LABEL = re.compile(
    r"(.*_)?(name|id|index|no|nr|note|comment|remark|description|label|tag|layer|network|model|case|count|date)s?_?\d*"
    r"|note_.*|row|stage|calls|序号|编号|.*名称|备注|说明|层|网络|模型"
)


def locate(operator: Operator, name: workspace.PathLike) -> Path:
    """A file, or else the name of one of the lists in the operator's kernel folder."""
    if not isinstance(name, str | os.PathLike):
        raise InputTypeError(f"The cases must be the path of a CSV file, or the name of a list, not {name!r:.60}.")
    file = Path(name).expanduser()
    shipped = operator.case_lists | {
        path.stem: path
        for root in reversed(workspace.roots("kernels"))
        for path in sorted((root / operator.name / "cases").glob("*.csv"))
    }
    if os.path.exists(file) and not file.is_dir():
        return file
    if os.fspath(name) in shipped:
        return shipped[os.fspath(name)]
    hint = f" The lists that come with {operator.name}: {', '.join(shipped)}." if shipped else ""
    if os.path.isdir(file):
        raise InputError(f"The cases file {file} is a folder.{hint}")
    sought = "" if file.is_absolute() else f" Sought: {file.absolute()}."
    raise InputError(f"The cases file {file} does not exist.{sought}{hint}")


def read_cases(operator: Operator, file: Path, defaults: Mapping[str, Any], chip: str | None = None) -> list[Case]:
    """The distinct cases, in the file's order. `defaults` fills blank cells and absent columns."""
    return [case for case, _ in read_rows(operator, file, defaults, chip)]


def read_rows(
    operator: Operator, file: Path, defaults: Mapping[str, Any], chip: str | None = None
) -> list[tuple[Case, list[str]]]:
    """Each case with the cell under `weight` of each of its rows, if there is such a column."""
    operator.settings(**defaults)  # a bad keyword is not the file's fault
    lines = testcase_file.lines_of(file)
    if testcase_file.header_line(lines) is not None:
        made = testcase_file.read_all(file, lines, lambda row: operator.case_of_row(row, **defaults), chip)
        return list({json.dumps(case.to_dict()): (case, list[str]()) for case in made}.values())
    if any("stc_inputs" in line for line in lines[:1]):
        raise InputError(f"{file} is in ops-test-kit's older form, with stc_inputs. Today's has input_shapes.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is larger than the limit of 1 MiB for a cases file.")
    known = ["shape", "dtype", "layout", "operator", "weight", *operator.options]
    start, delimiter, columns = _header(file, lines, known)
    cases: dict[str, tuple[Case, list[str]]] = {}
    faults = []
    numbered, weighted = columns[0] not in known, "weight" in columns and "weight" not in operator.options
    body = []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        if _is_remark(line, numbered):
            if numbered and re.match(rf"\s*#\w.*[,;\t|]\W*{_SHAPE}", _narrow(line)):
                warnings.warn(f"{file}, line {number} starts with #, so its case is left out.", stacklevel=2)
            body.append("\n")  # a remark may hold a lone quote, which would swallow the lines after it
        elif len(_split(line, delimiter)) < len(columns):
            body.append(_narrow(line))
        else:  # it has all its cells, so a full-width comma belongs to one
            body.append(line)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    number = start + 2
    try:
        for row in rows:
            cells = [_narrow(cell).strip().strip("'‘’“”") for cell in row]  # noqa: RUF001
            try:
                if any(_SWALLOWED_ROW.search(_narrow(cell)) for cell in row):
                    raise InputError("A quote is not closed.")
                if any(cells) and not _is_remark(",".join(cells), numbered) and _names(cells, known) != columns:
                    fields = {**defaults, **_fields(operator, columns, cells, known)}
                    weight = [fields.pop("weight", "1")] if weighted else []
                    case = _case(operator, fields)
                    cases.setdefault(json.dumps(case.to_dict()), (case, []))[1].extend(weight)
            except InputError as error:
                faults.append(f"{file}, line {number}: {error}")
            number = start + 2 + rows.line_num
    except csv.Error as error:
        faults.append(f"{file}, line {number}: {error}.")
    testcase_file.require_no(faults)
    if not cases:
        raise InputError(f"{file} has a header and no cases.")
    return list(cases.values())


def _narrow(text: str) -> str:
    """Only the full-width forms: on all the text, NFKC would also make 562 of 56²."""
    return re.sub("[\u3000\uff01-\uff5e]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True))


def _is_remark(line: str, numbered: bool = False) -> bool:
    """`#2x8x4x6x6` is a case that is switched off. If the first column may be `numbered`, `#1 stem,2x8` is a row."""
    line = _narrow(line).lstrip()
    row = (
        r"#\d.*[,;\t|].*\d|#\s+\d.*[,;\t|]\W*(torch\.Size\W*)?\d"
        if numbered
        else r"#\d+( +[^\W\dxX][^,;\t|]*)?[,;\t|].*\d[xX×*]\d"
    )
    failed_formula = r"#(N/A|(REF|VALUE|NUM|DIV/0)!|NAME\?)"
    return line.startswith("#") and not re.match(f"{row}|{failed_formula}", line)


def _name(cell: str, known: Sequence[str]) -> str:
    name = re.sub(r"\W+", "_", re.sub(r"\(.*?\)", "", cell.lower())).strip("_")
    if name in ("eps", "epsilon"):
        return "eps" if "eps" in known else "epsilon"
    return "weight" if name in ("weights", "权重") and name not in known else _SYNONYMS.get(name, name)


def _names(cells: Sequence[str], known: Sequence[str]) -> list[str]:
    return [_name(cell, known) for cell in cells]


def _header(file: Path, lines: Sequence[str], known: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most known columns: a title may have the word shape in it too."""
    readings = [
        (n, delimiter, _names(_split(_narrow(line), delimiter), known))
        for n, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in ",;\t|"
    ]
    readings = [reading for reading in readings if "shape" in reading[2]]
    if not readings:
        raise InputError(f"{file} has no header. Put the line `shape,dtype,layout` above the cases.")
    header = max(readings, key=lambda reading: (len({*reading[2]} & {*known}), not _is_remark(lines[reading[0]])))
    for number, line in enumerate(lines[: header[0]], 1):
        if not _is_remark(line) and re.search(rf'(^|[,;\t|"]){_SHAPE}($|[,;\t|"])', _narrow(line)):
            raise InputError(
                f"{file}, line {number}: This looks like a case, above the header in line {header[0] + 1}. "
                "Keep one header above all cases, or start the line with #."
            )
    for name in header[2]:
        if name in ("backend", "chip"):
            raise InputError(
                f"{file}, line {header[0] + 1}: One run has one {name}. Drop the column, and pass --{name}."
            )
        if name in known and header[2].count(name) > 1:
            raise InputError(f"{file}, line {header[0] + 1}: There are two columns for {name}.")
        absent = [other for other in known if other not in header[2] and (other, name) != ("weight", "height")]
        close = get_close_matches(name, absent, 1, 0.8) or [other for other in absent if other.startswith(f"{name}_")]
        if name not in known and close:
            raise InputError(f"{file}, line {header[0] + 1}: Unknown column {name!r}. Did you mean {close[0]!r}?")
    return header


def _lookalikes(operator: Operator, cell: str) -> list[str]:
    """The settings that could have this value."""
    names = [name for name, option in operator.options.items() if cell.lower() in map(str.lower, option.choices)]
    if dtype_name(cell) or type_name(cell) in operator.dtypes:
        names.append("dtype")
    if cell.upper() in operator.layouts:
        names.append("layout")
    if _NUMBER.fullmatch(cell):
        names += [name for name, option in operator.options.items() if option.kind in (int, float)]
    elif re.fullmatch(_SHAPE, cell) and len(re.findall(r"\d+", cell)) in operator.ranks:
        names.append("shape")
    if cell.lower() in ("true", "false", "yes", "no", "1", "0"):
        names += [name for name, option in operator.options.items() if option.kind is bool]
    return names


def _require_free_text(operator: Operator, columns: list[str], position: int, cell: str) -> None:
    """Else a setting under another name would be dropped, and another case tuned."""
    name, meant = columns[position], _lookalikes(operator, cell)
    if _LABEL.fullmatch(name) or (position, name) == (0, ""):
        meant = [each for each in meant if each in ("dtype", "layout") and each not in columns]
    elif cell and not meant:
        for key, value in _ASSIGNED.findall(cell):
            option = _name(key, [*operator.options])
            meant += [option] if option in operator.options else _lookalikes(operator, value)
        meant = meant or [setting for setting, words in _FOREIGN.items() if words.search(f"{name} {cell.lower()}")]
    if meant:
        free = [each for each in dict.fromkeys(meant) if each not in columns]
        advice = f"Call it {' or '.join(free)}" if free else f"There is one for {meant[0]} already, so drop it"
        column = repr(name) if name else f"{position + 1}, which has no name,"
        raise InputError(f"The column {column} holds {cell!r}. {advice}; if it is only a remark, call it note.")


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
    pair = cells[first : first + 2]
    if len(pair) == 2 and all(map(str.isdigit, pair)) and columns[first + 1] not in known:
        raise InputError(f"The shape may be {pair[0]} or {','.join(pair)}. Write ({pair[0]}) or {'x'.join(pair)}.")
    fields: dict[str, str] = {}
    for position, (name, cell) in enumerate(zip(columns, cells, strict=False)):
        if name not in known:
            _require_free_text(operator, columns, position, cell)
        elif cell:
            fields[name] = cell
    if "shape" not in fields:
        raise InputError("The shape is blank. Start the line with # if it is a remark.")
    return fields


def _case(operator: Operator, fields: dict[str, Any]) -> Case:
    if (named := fields.pop("operator", operator.name)).lower() != operator.name.lower():
        raise InputError(f"The operator is {named!r}, and this run is for {operator.name}.")
    shape = fields["shape"] = fields["shape"].removeprefix("torch.Size")
    if "," in shape and re.search("[xX×*]", shape):
        raise InputError(f"The shape {shape!r} mixes commas and x. Use one of them, and no thousands separator.")
    for name, option in operator.options.items():
        if isinstance(text := fields.get(name), str):
            fields[name] = option.from_text(name, text)
    return operator.case(**fields)
