"""What every operator project that `export` writes is told: its tensors, attributes and case file."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bn3dlab.core.case import Case, numpy_dtype, shape_text
from bn3dlab.exporter.project import Files, Winner
from bn3dlab.operators import Operator, Spec
from bn3dlab.projects.tiler import ge_dtype

_ATTRIBUTE_TYPES = {float: ("Float", "float"), int: ("Int", "int64_t"), bool: ("Bool", "bool"), str: ("String", "char")}
Limits = tuple[tuple[float, float] | None, float | None]  # rtol and the share of elements that may miss it, then atol
# A 16-bit rtol admits the golden's neighbour.
_TOLERANCES = {"fp32": ((1e-4, 1e-4), 1e-6), "fp16": ((1e-3, 1e-3), 1e-5), "bf16": ((2**-7, 1e-3), 1e-5)}


@dataclass(frozen=True)
class Run:
    """A row of the case file."""

    name: str
    case: Case
    chips: Sequence[str]
    winners: Mapping[str, Winner] = field(default_factory=dict)  # by chip


@dataclass(frozen=True)
class Draft:
    """The part of a project that depends on the kind of kernel."""

    fields: dict[str, Any]
    files: Files
    runs: list[Run]
    attributes: list[str]
    tolerances: Mapping[str, Limits] = field(default_factory=dict)  # by output


def run_name(number: int, case: Case, tuned: bool) -> str:
    return f"{'tuned' if tuned else 'rule'}_{number}_{shape_text(case.shape)}_{case.dtype}_{case.layout}"


def c_literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return '__builtin_nanf("")' if math.isnan(value) else "-" * (value < 0) + "__builtin_inff()"
    return json.dumps(value, ensure_ascii=False) + "f" * isinstance(value, float)


def code_cell(text: str) -> str:
    """For a Markdown table."""
    return "`" + text.replace("|", "\\|").replace("`", "'") + "`" if text else "-"


def attributes(operator: Operator, names: Sequence[str]) -> list[dict[str, str]]:
    described = []
    for name in names:
        option = operator.options[name]
        kind, c_type = _ATTRIBUTE_TYPES[option.kind]
        default, shown = c_literal(option.default), code_cell(repr(option.default))
        described.append({"name": name, "type": kind, "c_type": c_type, "default": default, "shown": shown})
    return described


def _format(case: Case, spec: Spec) -> str:
    return case.layout if spec.shape == case.shape else "ND"


def tensors(operator: Operator, cases: Sequence[Case]) -> dict[str, Any]:
    """The OpDef's lists. An input that is empty in some case is optional."""
    sides = [(operator.input_specs(case), operator.output_specs(case)) for case in cases]
    columns: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for case, (inputs, outputs) in zip(cases, sides, strict=True):
        column = [(ge_dtype(spec.dtype), _format(case, spec)) for spec in (*inputs.values(), *outputs.values())]
        columns.setdefault((case.layout, *(dtype for dtype, _ in column)), column)
    described: list[dict[str, Any]] = [
        {
            "name": name,
            "dtypes": [each[n][0] for each in columns.values()],
            "formats": [each[n][1] for each in columns.values()],
        }
        for n, name in enumerate([*sides[0][0], *sides[0][1]])
    ]
    count = len(sides[0][0])
    for n, tensor in enumerate(described):
        tensor["optional"] = n < count and any(not inputs[tensor["name"]].nbytes for inputs, _ in sides)
    by_dtypes = {key[1:]: number for number, key in reversed([*enumerate(columns)])}
    names = [tensor["name"] for tensor in described]
    return {
        "inputs": described[:count],
        "outputs": described[count:],
        "dtype_columns": sorted(by_dtypes.values()),
        "parameters": [f"{name}_out" if name in names[:n] else name for n, name in enumerate(names)],
    }


def case_file(operator: Operator, draft: Draft) -> str:
    rows = []
    for run in draft.runs:
        case, row = run.case, {"testcase_name": run.name, "op_name": operator.name}
        inputs, outputs = operator.input_specs(case), operator.output_specs(case)
        for side, specs in {"input": inputs, "output": outputs}.items():
            given = [spec if spec.nbytes or side == "output" else None for spec in specs.values()]
            row[f"{side}_shapes"] = repr(tuple(spec and spec.shape for spec in given))
            row[f"{side}_dtypes"] = repr(tuple(spec and numpy_dtype(spec.dtype).name for spec in given))
            row[f"{side}_formats"] = repr(tuple(spec and _format(case, spec) for spec in given))
        limits = [
            draft.tolerances.get(name, _TOLERANCES.get(spec.dtype, ((0, 0), 0))) for name, spec in outputs.items()
        ]
        row["attributes"] = repr({name: case.options[name] for name in draft.attributes})
        row["input_data_ranges"] = repr(
            tuple((0, 255) if spec.dtype == "uint8" else (-2, 2) for spec in inputs.values())
        )
        row["precision_tolerances"], row["absolute_precision"] = map(repr, zip(*limits, strict=True))
        row["soc_series"] = repr(tuple(chip.capitalize().replace("b", "B") for chip in run.chips))
        rows.append({**row, "is_enabled": "True"})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
