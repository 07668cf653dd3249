"""The operator project of a `Kernel`. Its tiling is Python, so the project holds the tuned launches as a table."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bn3dlab import emulator
from bn3dlab.core.case import Case, numpy_dtype
from bn3dlab.core.errors import InputError
from bn3dlab.exporter import ops_nn_device
from bn3dlab.exporter.ops_nn_golden import golden_file
from bn3dlab.exporter.ops_nn_parts import Draft, Limits, Run, c_literal, run_name, tensors
from bn3dlab.exporter.project import Winner
from bn3dlab.own_kernel import arguments, declarations, launches
from bn3dlab.own_kernel.definition import Definition
from bn3dlab.own_kernel.launch_tiler import LaunchTiler, c_type
from bn3dlab.projects.tiler import ge_dtype

_MOST_TILING_BYTES = 1 << 14
# Any other type may be an enum, to which a number does not convert.
_NUMBER_TYPE = re.compile(r"\b(u?int\d*(_t)?|size_t|unsigned|long|short|float|bool)\b")


def _launch(winner: Winner, op_type: str, parameters: Mapping[str, str]) -> dict[str, Any]:
    """The call as C++, and the fields of the tiling data that it reads: a number with its type, or bytes."""
    kernel, tiler = winner.kernel, winner.kernel.tiler
    assert isinstance(tiler, LaunchTiler)
    plan, variant = tiler.plan(winner.config), tiler.variant(winner.config)
    if len(plan.calls) > 1:
        raise InputError(f"{kernel.case} takes {len(plan.calls)} launches, and an operator project has one.")
    (call,), chip = plan.calls, str(kernel.backend.chip)
    built = emulator.library(
        variant.source, variant.defines, chip=chip, auto_sync=variant.auto_sync, folders=variant.folders
    )
    texts, fields = [], {}
    for index, (value, wanted, content) in enumerate(arguments.contents(ctypes.CDLL(str(built)), 0, call)):
        declaration = call.parameters[index] if index < len(call.parameters) else ""
        has_name = re.search(r"[\s*&]\w+\s*(=|$)", declaration)
        field = declarations.declared_name(declaration) if has_name else f"argument{index}"
        if isinstance(value, str):
            address = f"{parameters[value]}_gm" if value in parameters else "AscendC::GetUserWorkspace(workspace)"
            texts.append(f"{op_type}Ops::Address{{{address}}}")
        elif value is None:
            texts.append("nullptr")
        elif wanted.is_pointer:
            fields[field] = ("", content + bytes(-len(content) % 32))  # a kernel may copy it in whole blocks
            texts.append(f"{op_type}Ops::Address{{tiling + __builtin_offsetof({op_type}ProjectData, {field})}}")
        elif wanted.dtype is not None and (wanted.kind in "iub" or wanted.dtype == np.float32) and not wanted.count:
            number = np.frombuffer(content, wanted.dtype).item()
            suffix = "u" * (wanted.kind == "u")
            fields[field] = (c_type("fp32" if wanted.kind == "f" else wanted.dtype.name), c_literal(number) + suffix)  # type: ignore[assignment]
            as_bytes = f"{op_type}Ops::Bytes{{reinterpret_cast<const uint8_t*>(&data.{field})}}"
            texts.append(f"data.{field}" if _NUMBER_TYPE.search(declaration) else as_bytes)
        else:
            fields[field] = ("", content)
            texts.append(f"{op_type}Ops::Bytes{{data.{field}}}")
    supplied = {f"DTYPE_{buffer.name.upper()}" for buffer in tiler.buffers}  # by the vendor's build
    macros = {
        name.replace("TILING_KEY_VAR", "OWN_TILING_KEY"): value
        for name, value in plan.defines.items()
        if name not in supplied
    }
    system = launches.SYSTEM_WORKSPACE_BYTES if tiler.declarations.mentions("GetUserWorkspace") else 0
    return {
        "winner": winner,
        "macros": macros,
        "entry": call.entry,
        "call": f"::{ops_nn_device.renamed(call.entry, kernel.operator.name)}({', '.join(texts)})",
        "typed": fields,
        "blocks": call.blocks,
        "workspace_bytes": plan.workspace_bytes - system,
    }


def _declarations(rows: Sequence[dict[str, Any]]) -> list[str]:
    declared, total = [], 0
    for name in dict.fromkeys(name for row in rows for name in row["typed"]):
        kinds, values = zip(*(row["typed"][name] for row in rows if name in row["typed"]), strict=True)
        if len(set(kinds)) > 1:
            raise InputError(
                f"The kernel's parameter {name} has several types. Export each dtype from its own results."
            )
        total += max(map(len, values))
        declared.append(f"{kinds[0]} {name}" if kinds[0] else f"alignas(8) uint8_t {name}[{max(map(len, values))}]")
    if total > _MOST_TILING_BYTES:
        raise InputError(f"The kernel's arguments take {total:,} bytes, over the limit of 16 KiB for tiling data.")
    return declared


def _tolerances(operator: Definition, winner: Winner) -> dict[str, Limits]:
    given: dict[str, Limits] = {}
    for name, spec in operator.output_specs(winner.kernel.case).items():
        floats = numpy_dtype(spec.dtype).kind not in "iub"
        bounds = (operator.tolerance.rtol, operator.tolerance.atol)
        rtol, atol = (bound.get(name) if isinstance(bound, Mapping) else bound if floats else None for bound in bounds)
        if rtol is not None or atol is not None:
            given[name] = ((float(rtol or 0), 0.0), float(atol or 0))
        elif floats and operator.tolerance.standard:
            given[name] = (None, None)  # which leaves the output to the vendor's standard
    return given


def _clash(operator: Definition, one: Winner, other: Winner) -> bool:
    """An operator's outputs and tiling must follow from its inputs and attributes, and a `Kernel`'s need not."""

    def facts(case: Case, field: str) -> tuple[list[Any], list[Any]]:
        return [getattr(s, field) for s in operator.inputs(case)], [getattr(s, field) for s in operator.outputs(case)]

    cases = one.kernel.case, other.kernel.case
    (shapes, other_shapes), (dtypes, other_dtypes) = ([facts(c, field) for c in cases] for field in ("shape", "dtype"))
    same_dtypes = dtypes[0] == other_dtypes[0]
    same_shapes = shapes[0] == other_shapes[0] and cases[0].options == cases[1].options
    return (
        (same_dtypes and dtypes != other_dtypes)
        or (same_shapes and shapes != other_shapes)
        or (same_dtypes and same_shapes and one.kernel.backend.chip == other.kernel.backend.chip)
    )


def _distinct(operator: Definition, winners: Sequence[Winner], notes: list[str]) -> list[Winner]:
    kept: list[Winner] = []
    for winner in reversed(winners):
        if later := next((each for each in kept if _clash(operator, each, winner)), None):
            notes.append(f"Left out {winner.kernel.case}: its inputs do not tell it from {later.kernel.case}.")
        else:
            kept.insert(0, winner)
    return kept


def draft(operator: Definition, winners: Sequence[Winner], notes: list[str]) -> Draft:
    if not winners:
        raise InputError(
            " ".join([f"{operator.name} has no winner on sim or npu. Tune the cases that it is to serve.", *notes])
        )
    op_type = "".join(part[:1].upper() + part[1:] for part in operator.name.split("_"))
    winners = _distinct(operator, winners, notes)
    cases = [winner.kernel.case for winner in winners]
    if len({(*operator.input_specs(case), "", *operator.output_specs(case)) for case in cases}) > 1:
        raise InputError(f"The tuned cases of {operator.name} have different tensors, and a project has one set.")
    described = tensors(operator, cases)
    if not described["inputs"]:
        raise InputError(f"{operator.name} has no input, and an operator project is tiled by its inputs' shapes.")
    for tensor in described["inputs"]:
        if tensor["optional"]:
            raise InputError(f"{tensor['name']} is empty in a tuned case, which an operator project cannot say.")
    names = [tensor["name"] for tensor in (*described["inputs"], *described["outputs"])]
    parameters = dict(zip(names, described["parameters"], strict=True))  # an output takes its input's place
    rows = [_launch(winner, op_type, parameters) for winner in winners]
    variants: list[dict[str, Any]] = []
    runs: list[Run] = []
    for row, winner, case in zip(rows, winners, cases, strict=True):
        own = {"macros": row["macros"], "call": row["call"]}
        if own not in variants:
            variants.append(own)
        inputs = operator.inputs(case)
        row["key"], row["fields"] = variants.index(own) + 1, {name: value for name, (_, value) in row["typed"].items()}
        row["inputs"], row["dtypes"] = [spec.shape for spec in inputs], [ge_dtype(spec.dtype) for spec in inputs]
        row["outputs"] = [spec.shape for spec in operator.outputs(case)]
        row["conditions"] = [
            f"!strcmp({name}_given, {c_literal(value)})"
            if isinstance(value, str)
            else f"*{name}_given == {c_literal(value)}"
            for name, value in case.options.items()
        ]
        chip = str(winner.kernel.backend.chip)
        runs.append(Run(run_name(len(runs), case, True), case, [chip], {chip: winner}))
    files, source = ops_nn_device.sources(operator, [row["entry"] for row in rows])
    fields = {
        **described,
        "kind": "plain",
        "op_type": op_type,
        "summary": f"The kernel {operator.name}.",
        "chips": [chip for name, chip in emulator.CHIPS.items() if any(name in run.chips for run in runs)],
        "auto_sync": operator.program.auto_sync,
        "rows": rows,
        "fields": _declarations(rows),
        "variants": [{**variant, "number": number} for number, variant in enumerate(variants, 1)],
        "source": source,
        "coverage": "The operator takes only the cases below, each on the chip that it was tuned for. "
        f"To serve more, write the rule into `op_host/{operator.name}_tiling.cpp`, or tune them and export again.",
    }
    files["tests/assets/golden.py"] = golden_file(operator, runs, described)
    return Draft(fields, files, runs, list(operator.options), _tolerances(operator, winners[0]))
