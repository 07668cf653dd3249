"""Reads kernel times from the vendor's profilers: op_summary_*.csv, OpBasicInfo*.csv and kernel_details.csv."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bn3dlab.core.errors import InputError
from bn3dlab.core.text import decode
from bn3dlab.workspace import PathLike

MAX_BYTES = 256 << 20
_TITLE_LINES = 20
# In a folder, the first kind that it has: torch_npu's profiler writes the same rows in two of them.
_FILES = ("op_summary*.csv", "OpBasicInfo*.csv", "kernel_details*.csv")
# Each field's headings in those files, without case, spaces and punctuation.
_COLUMNS = {
    "name": ("opname", "name"),
    "type": ("optype", "type"),
    "time": ("taskdurationus", "durationus"),
    "blocks": ("blockdim", "blocknum"),
    "shapes": ("inputshapes",),
    "dtypes": ("inputdatatypes",),
    "formats": ("inputformats",),
    "V": ("aivvectimeus",),
    "S": ("aivscalartimeus",),
    "MTE2": ("aivmte2timeus",),
    "MTE3": ("aivmte3timeus",),
}
_PIPES = ("MTE2", "V", "MTE3", "S")
_NO_VALUE = ("", "N/A", "NA")
_CORE_KINDS = ("vector", "cube", "mix")  # what OpBasicInfo.csv has for a type


@dataclass(frozen=True)
class Row:
    """One run of a kernel. The shape, dtype and format are those of its first input, and empty if not recorded."""

    name: str
    type: str
    time_us: float
    blocks: int
    shape: str
    dtype: str
    format: str
    pipes_us: Mapping[str, float]

    @property
    def kernel(self) -> str:
        """In a graph, each layer's node has a name of its own."""
        return self.type or self.name


def squeezed(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _number(cell: str, heading: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"{heading} is {cell!r:.40}; expected a number such as 12.5, as the profiler writes it.")
    return value


def _row(cells: Mapping[str, str]) -> Row:
    shape, dtype, layout = (
        cells.get(key, "").strip('"').split(";")[0].strip() for key in ("shapes", "dtypes", "formats")
    )
    pipes = {pipe: _number(cells[pipe], f"The time of {pipe}") for pipe in _PIPES if pipe in cells}
    kind = "" if cells.get("type", "") in _CORE_KINDS else cells.get("type", "")
    time_us, blocks = _number(cells["time"], "The duration"), int(_number(cells.get("blocks", "0"), "The block count"))
    return Row(cells.get("name", ""), kind, time_us, blocks, shape, dtype.removeprefix("DT_"), layout, pipes)


def _header(file: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            headings = [*map(squeezed, next(csv.reader([line[:65536]], delimiter=delimiter), []))]
            if all({*headings} & {*_COLUMNS[needed]} for needed in ("name", "time")):
                return number, delimiter, headings
    raise InputError(
        f"{file} has no header with Op Name and Task Duration(us). Expected msprof's op_summary_*.csv or "
        "OpBasicInfo.csv, or torch_npu's kernel_details.csv."
    )


def _rows(file: Path) -> Iterator[Row]:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB. Profile fewer steps.")
    if (data := file.read_bytes()).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a workbook or an archive. Give the profiler's CSV file.")
    text = decode(data, file)
    start, delimiter, headings = _header(file, [*islice(io.StringIO(text, newline=None), _TITLE_LINES)])
    columns = {key: headings.index(name) for key, names in _COLUMNS.items() for name in names[::-1] if name in headings}
    reader = csv.reader(
        islice(io.StringIO(text, newline=None), start + 1, None), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#") or [*map(squeezed, cells)] == headings:
                continue
            if len(cells) <= max(columns.values()) or any(cells[len(headings) :]):
                raise InputError(f"It has {len(cells)} cells, and the header {len(headings)}.")
            given = {key: cells[index] for key, index in columns.items() if cells[index] not in _NO_VALUE}
            if "time" in given and (found := _row(given)).time_us and found.kernel:
                yield found
    except (InputError, csv.Error) as error:
        raise InputError(f"{file}, line {start + 1 + reader.line_num}: {error}") from None


def read(paths: Sequence[PathLike]) -> list[Row]:
    """Each path is a file, or a folder that a profiler wrote."""
    files: list[Path] = []
    for path in (Path(each).expanduser() for each in paths):
        found = next(filter(None, (sorted(path.rglob(kind)) for kind in _FILES)), []) if path.is_dir() else [path]
        if not (found and found[0].is_file()):
            raise InputError(f"{path} is neither a file nor a folder with {', '.join(_FILES)} in it.")
        files += found
    if not (rows := [row for file in dict.fromkeys(files) for row in _rows(file)]):
        raise InputError(f"There is no kernel's time in {', '.join(map(str, files))}.")
    return rows
