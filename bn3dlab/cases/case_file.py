"""Reads cases from a CSV file: one of our lists of shapes, or a case file of ops-test-kit's.

Every column is a setting that we know, or a label by its name. A cell in any other column is refused.
"""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.cases.table import FAILED_FORMULA, Table, read_table, require_no
from bn3dlab.core.case import Case
from bn3dlab.core.errors import InputError, InputTypeError, unknown
from bn3dlab.operators import Operator, Option, testcases

MAX_LIST_BYTES = 1 << 20
MAX_KIT_BYTES = 16 << 20
SOCS = {"ascend950": ("ascend950", "ascend910_95"), "ascend910b": ("ascend910b",)}
_FOLDERS = {"ascend950": ("arch35",), "ascend910b": ("arch22", "arch32")}  # of tests/st
_SYNONYMS = {"shapes": "shape", "data_type": "dtype", "datatype": "dtype", "format": "layout", "data_format": "layout"}
_SYNONYMS |= {"weights": "weight", "权重": "weight", "eps": "epsilon", "epsilon": "eps"}
_LABEL_WORDS = (
    "name|id|index|no|nr|number|row|unnamed|label|tag|description|count|call|date|owner|author|"
    "test|case|op|layer|stage|network|model|序号|编号|用例|算子|名称|备注|说明|层|网络|模型"
)
_LABEL = re.compile(rf"(({_LABEL_WORDS})s?_?)+\d*|(note|comment|remark)s?(_.*|\d*)")
_KIT_BINARIES = ("manual_input_binaries", "manual_golden_binaries", "manual_xpu_binaries")
# These steer ops-test-kit's own run, or label rows in the vendor's files. The kernel's call is the same without them.
_KIT_LABELS = (
    *("priority", "dump_file_prefix", "output_shape_unknown_indexes", "dyn_input_shapes"),
    *("const_input_indexes", "input_ori_dtypes", "m_feat", "n_feat", "k_feat", "shape_size", "empty_tensor"),
    *("multicore_tail", "ub_tail", "ub_cal_num", "full_core", "one_core", "inf_nan", "align16"),
)
_KIT_COLUMNS = (*testcases.COLUMNS, "is_enabled", "soc_series", *_KIT_BINARIES)
_TASK_COLUMNS = {"operator": "op_name", "case_id": testcases.NAME, "input_shape": "input_shapes"}  # cann-bench's
_TASK_COLUMNS |= {"dtype": "input_dtypes", "attrs": "attributes", "value_range": "input_data_ranges"}
# Word processors curl the quotes.
_TYPED = str.maketrans("‘’“”−\xa0", "''\"\"- ")  # noqa: RUF001
_AXIS = re.compile(r"(torch\.Size)?[\s(\[]*-?\d+[\s)\]]*")
_WeightedCase = tuple[Case, list[str]]


def locate(operator: Operator, name: workspace.PathLike) -> Path:
    """Returns the file, or else the list of that name in the operator's kernel folder."""
    if not isinstance(name, str | os.PathLike):
        raise InputTypeError(f"The cases must be the path of a CSV file, or the name of a list, not {name!r:.60}.")
    file = Path(name).expanduser()
    shipped = operator.case_lists | {
        path.stem: path
        for root in reversed(workspace.roots("kernels"))
        for path in sorted((root / operator.name / "cases").glob("*.csv"))
    }
    file = file / "cases.csv" if os.path.isfile(file / "proto.yaml") else file  # a task of cann-bench
    if os.path.exists(file) and not file.is_dir():
        return file
    if os.fspath(name) in shipped:
        return shipped[os.fspath(name)]
    hint = f" The lists that come with {operator.name}: {', '.join(shipped)}." if shipped else ""
    raise InputError(f"There is no cases file at {file.absolute()}.{hint}")


def read_cases(operator: Operator, file: Path, defaults: Mapping[str, Any], chip: str | None = None) -> list[Case]:
    """Returns the distinct cases, in the file's order. `defaults` fills blank cells and absent columns."""
    return [case for case, _ in read_rows(operator, file, defaults, chip)]


def read_rows(
    operator: Operator, file: Path, defaults: Mapping[str, Any], chip: str | None = None
) -> list[_WeightedCase]:
    """Returns each case with the cells under `weight` of its rows. A warning names the rows that are switched off."""
    operator.settings(**defaults)  # a bad keyword is not the file's fault
    known = ["shape", "dtype", "layout", "operator", "weight", *operator.options]
    table = _read(file, known)
    is_kit = "input_shapes" in table.columns
    if not is_kit and file.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{file} is larger than the limit of 1 MiB for a list of shapes.")
    if (file.parent / "proto.yaml").is_file() and file.parent.resolve() != _task_folder(operator):
        said = f"{operator.name} is judged by its own golden. For the task's, give golden=bn3dlab.Task(...) in op.py."
        warnings.warn(said, stacklevel=2)
    chips = [chip] if chip in SOCS else operator.chips or list(SOCS)
    left_out = []

    def parse_row(number: int, cells: list[str]) -> _WeightedCase | None:
        if is_kit and (testcase := _kit_row(table, number, cells, chips)):
            return operator.case_of_row(testcase, **defaults), []
        if not is_kit and (fields := _list_row(table, cells, known)):
            return _list_case(operator, {**defaults, **fields}, "weight" in table.columns)
        left_out.append(str(number))
        return None

    rows, faults = table.parse(parse_row)
    require_no(faults, "No case was run.")
    if not rows:
        raise InputError(f"{file} has no cases that are enabled{f' for {chip}' if is_kit and chip else ''}.")
    if left_out:
        why = "is disabled, or is for another chip" if is_kit else "starts with #"
        lines = ", ".join(left_out[:20]) + (f" and {len(left_out) - 20} more" if left_out[20:] else "")
        warnings.warn(f"{file}: A row that {why} is left out: line {lines}.", stacklevel=2)
    cases: dict[str, _WeightedCase] = {}
    for case, weights in rows:
        cases.setdefault(repr(case), (case, []))[1].extend(weights)
    return list(cases.values())


def _task_folder(operator: Operator) -> Path | None:
    return getattr(getattr(operator, "task", None) or getattr(operator, "golden", None), "folder", None)


def read_testcases(file: Path) -> list[testcases.Testcase]:
    """Returns the enabled rows of a case file of ops-test-kit's, passing over faulty ones."""
    table = _read(file, ())
    return table.parse(lambda number, cells: _kit_row(table, number, cells, SOCS))[0]


def _read(file: Path, known: Collection[str]) -> Table:
    """Returns the file's table. The `known` columns are those of a list of shapes."""
    settings = [*known, *_KIT_COLUMNS]
    of_a_task = _TASK_COLUMNS if (file.parent / "proto.yaml").is_file() else {}

    def name_of(heading: str) -> str:
        name = re.sub(r"\W+", "_", re.sub(r"\(.*?\)", "", heading.lower())).strip("_")
        if name in of_a_task:
            return of_a_task[name]
        return _SYNONYMS[name] if name not in known and _SYNONYMS.get(name) in known else name

    table = read_table(file, ("input_shapes", "shape"), settings, name_of, MAX_KIT_BYTES)
    if table is None:
        raise InputError(f"{file} has no header with the column `shape`, or with ops-test-kit's `input_shapes`.")
    where = f"{file}, line {table.header}"
    for name in table.columns:
        if name in ("backend", "chip"):
            raise InputError(f"{where}: One run has one {name}. Drop the column, and pass --{name}.")
        if name in settings and table.columns.count(name) > 1:
            raise InputError(f"{where}: There are two columns for {name}.")
    return table


def _holds_something(cell: str) -> bool:
    return bool(re.search(r"\w", cell.replace("None", "")))


def _settings(table: Table, cells: list[str], known: Collection[str], labels: Collection[str] = ()) -> dict[str, str]:
    """Returns the row's filled cells in the `known` columns, and refuses any other that is no label."""
    if any(cells[len(table.columns) :]):
        raise InputError("There are more cells than the header has. Quote a shape, or any cell that has commas.")
    for position, (name, cell) in enumerate(zip(table.columns, cells, strict=False)):
        is_index = (position, name) == (0, "")  # as pandas writes it
        if name in known or name in labels or is_index or _LABEL.fullmatch(name) or not _holds_something(cell):
            continue
        if not name:
            raise InputError(f"The column {position + 1}, which has no name, holds {cell!r:.60}. Give it a heading.")
        raise InputError(f"{unknown('column', name, known)} If it is only a remark, call it note_{name}.")
    return {name: cell for name, cell in zip(table.columns, cells, strict=False) if cell and name in known}


def _list_row(table: Table, cells: list[str], known: Collection[str]) -> dict[str, str] | None:
    """Returns the settings in a row of one of our lists, or None if a # switches it off."""
    is_numbered = table.columns[0] not in known and re.match(r"#\s*\d", cells[0])
    if cells[0].startswith("#") and not is_numbered and not FAILED_FORMULA.match(cells[0]):
        return None
    cells = [cell.translate(_TYPED).strip("'\" ") for cell in cells]
    first = last = table.key
    following = table.columns[first + 1] if first + 1 < len(table.columns) else ""
    # An unquoted 8,64,16,56,56 spreads over five cells. That is plain unless the next column may hold a number.
    while following in ("", "dtype", "layout") and last < len(cells) and _AXIS.fullmatch(cells[last]):
        last += 1
    if last > first:
        cells = [*cells[:first], ",".join(cells[first:last]), *cells[last:]]
    fields = _settings(table, cells, known)
    pair = cells[first : first + 2]
    if len(pair) == 2 and all(map(str.isdigit, pair)) and following not in known:
        raise InputError(f"The shape may be {pair[0]} or {','.join(pair)}. Write ({pair[0]}) or {'x'.join(pair)}.")
    marks = ",." if table.delimiter == ";" else ","  # semicolons go with decimal commas
    for name, cell in fields.items():
        if name not in ("shape", "weight") and re.fullmatch(rf"-?[1-9]\d{{0,2}}[{marks}]\d{{3}}", cell):
            plain, decimal = re.sub("[,.]", "", cell), f"{cell.replace(',', '.')}0"
            raise InputError(f"{name} is {cell!r}, which may be thousands or a decimal. Write {plain} or {decimal}.")
    if "shape" not in fields:
        raise InputError("The shape is blank. Start the line with # if it is a remark.")
    return fields


def _list_case(operator: Operator, fields: dict[str, Any], has_weight: bool) -> _WeightedCase:
    if (named := fields.pop("operator", operator.name)).lower() != operator.name.lower():
        raise InputError(f"The operator is {named!r}, and this run is for {operator.name}.")
    weights = [fields.pop("weight", "1")] if has_weight and "weight" not in operator.options else []
    shape = fields["shape"] = fields["shape"].removeprefix("torch.Size")
    if "," in shape and re.search("[xX×*]", shape):
        raise InputError(f"The shape {shape!r} mixes commas and x. Use one of them, and no thousands separator.")
    for name, option in operator.options.items():
        if isinstance(text := fields.get(name), str):
            fields[name] = option.from_text(name, text)
    return operator.case(**fields), weights


def _kit_row(table: Table, number: int, cells: list[str], chips: Collection[Any]) -> testcases.Testcase | None:
    """Returns a row of ops-test-kit's, or None if it is disabled or meant for another chip."""
    fields = _settings(table, [cell.translate(_TYPED).strip() for cell in cells], _KIT_COLUMNS, _KIT_LABELS)
    enabled = Option(True).from_text("is_enabled", fields.get("is_enabled", "true"))
    admitted = [chip for chip in SOCS if enabled and _is_for(fields.get("soc_series", ""), chip)]
    if not any(chip in chips for chip in admitted):
        return None
    if any(_holds_something(fields.get(name, "")) for name in _KIT_BINARIES):
        raise InputError("Data from files is not read. Judge it with `check --tensors`.")
    if (table.file.parent / "proto.yaml").is_file():  # its JSON has Inf, NaN and 1e-5 as words
        fields = {name: re.sub(r'"(-?inf|nan|[\d.]+e-?\d+)"', r"\1", cell) for name, cell in fields.items()}
    folder = table.file.absolute().parent.name
    by_folder = [chip for chip in admitted if folder in (*_FOLDERS[chip], *SOCS[chip])]
    return replace(testcases.parse({testcases.NAME: f"line_{number}", **fields}), chips=tuple(by_folder or admitted))


def _is_for(soc_series: str, chip: str) -> bool:
    """Tells whether the cell admits the chip. A leading - excludes a series."""
    wanted: list[str] = []
    excluded: list[str] = []
    for sign, soc in re.findall(r"(-?)(\w+)", re.sub(r"none|ascend[ _-]?", "", soc_series.lower())):
        if not re.match(r"\d{3}|kirin|mc\d", soc):
            raise InputError(f"soc_series must name chips, as in ('Ascend910B', '-Ascend950'), not {soc_series!r:.60}.")
        (excluded if sign else wanted).append(f"ascend{soc}")
    is_wanted = not wanted or any(soc.startswith(SOCS[chip]) for soc in wanted)
    return is_wanted and not any(soc.startswith(SOCS[chip]) for soc in excluded)
