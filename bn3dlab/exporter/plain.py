"""Builds the bundle of a `Kernel`. Its tiling is Python, so its export holds the tuned launches as a table."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from bn3dlab import emulator, workspace
from bn3dlab.backends.sim import EmulatedLaunch
from bn3dlab.core.case import TENSOR_DTYPES, Case
from bn3dlab.core.errors import InputError
from bn3dlab.exporter.bundle import Bundle, Files, Run, Winner, c_literal, describe_tensors, relocated
from bn3dlab.exporter.golden import golden_file
from bn3dlab.own_kernel import Kernel, arguments, declarations, launch_tiler
from bn3dlab.own_kernel.launch_tiler import LaunchTiler
from bn3dlab.toolchain.build import read_sources

_LAUNCHER_FILES = ("runtime/launcher.h", "runtime/abi.h")
_MOST_TILING_BYTES = 1 << 14
# Any other type may be an enum, to which a number does not convert.
_NUMBER_TYPE = re.compile(r"\b(u?int\d*(_t)?|size_t|unsigned|long|short|float|bool)\b")
_HOST_CODE = re.compile(r"<<<|\bint\s+main\s*\(")
_NOT_CODE = r'//.*|/\*(?s:.*?)\*/|#\s*include.*|"(?:\\.|[^"\\\n])*"'
# The kernel becomes an ordinary function, and its tiling key and tiling data make way for the project's.
_REWRITES = {
    r'(?:extern\s*"C"\s*)?(?:__(?:aicore|vector)__\s+)?__global__\s+(?:(?:__\w+__(?:\([^)]*\))?|inline)\s+)*': (
        "__aicore__ inline "
    ),
    r"\b(?:KERNEL_TASK_TYPE\w*|REGISTER_TILING_FOR_TILINGKEY)\s*\([^;()]*\)\s*;": ";",
    r"\bTILING_KEY_VAR\b": "OWN_TILING_KEY",
    r"\bTILING_KEY_IS\b": "OWN_KEY_IS",
    r"\bREGISTER_TILING_DEFAULT\s*\(([^()]*)\)": r"using OwnTiling = \1",
    r"\bGET_TILING_DATA\s*\(": "GET_TILING_DATA_WITH_STRUCT(OwnTiling, ",
}


def _sources(operator: Kernel) -> tuple[dict[str, str], str]:
    """Returns the kernel's files and our launcher, by their names in the export, and the name of its main file."""
    source, folders = operator.file.source, operator.file.folders
    own = read_sources([source], *folders).paths
    top = os.path.commonpath([path.parent for path in own])
    names = {path: path.relative_to(top).as_posix() for path in own}
    names |= {workspace.NATIVE / name: name for name in _LAUNCHER_FILES}
    bases = [*folders, *workspace.include_roots()]
    return {name: relocated(path, names, bases)[0] for path, name in names.items()}, names[source]


def plan_of(winner: Winner) -> launch_tiler.Plan:
    """Returns the winner's launches and macros."""
    return cast(LaunchTiler, winner.kernel.tiler).plan(winner.config)


def for_cmake(operator: Kernel, winners: Sequence[Winner]) -> Bundle:
    """Builds the bundle of a CMake project, from winners of one chip and build."""
    rows = []
    for winner in winners:
        variant = EmulatedLaunch(winner.kernel.tiler.variant(winner.config), winner.chip).variant
        constants_at = -(-variant.workspace_bytes // 512) * 512
        rows.append(
            {
                "calls": plan_of(winner).calls,
                "count": len(variant.buffers),
                "arguments": variant.tiling,
                "constants": variant.constants,
                "constants_at": constants_at,
                "workspace_bytes": constants_at + len(variant.constants),
            }
        )
    texts, main = _sources(operator)
    files: Files = {f"kernel/{name}": text for name, text in texts.items()}
    fields = {"source": main, "launches": rows, "highest_rank": max(len(winner.case.shape) for winner in winners)}
    return Bundle("plain", [Run(winner.case, [winner]) for winner in winners], files, fields=fields)


def for_ops_nn(operator: Kernel, winners: Sequence[Winner], notes: list[str]) -> Bundle:
    """Builds the bundle of an operator project, from winners in the order in which they were tuned."""
    if not winners:
        raise InputError(
            " ".join([f"{operator.name} has no winner on sim or npu. Tune the cases that it is to serve.", *notes])
        )
    op_type = "".join(part[:1].upper() + part[1:] for part in operator.name.split("_"))
    winners = _distinct(operator, winners, notes)
    cases = [winner.case for winner in winners]
    if len({(*operator.input_specs(case), "", *operator.output_specs(case)) for case in cases}) > 1:
        raise InputError(f"The tuned cases of {operator.name} have different tensors, and a project has one set.")
    tensors = describe_tensors(operator, cases)
    if not tensors["inputs"]:
        raise InputError(f"{operator.name} has no input, and an operator project is tiled by its inputs' shapes.")
    if empty := [tensor["name"] for tensor in tensors["inputs"] if tensor["optional"]]:
        raise InputError(f"{empty[0]} is empty in a tuned case, which an operator project cannot say.")
    names = [tensor["name"] for tensor in (*tensors["inputs"], *tensors["outputs"])]
    parameters = dict(zip(names, tensors["parameters"], strict=True))  # an output takes its input's place
    rows = [_row(winner, op_type, parameters) for winner in winners]
    builds = []
    for row in rows:
        if row["macros"] not in builds:
            builds.append(row["macros"])
        row["key"] = builds.index(row["macros"]) + 1
    variants = [{"tiling_keys": [key], "macros": macros} for key, macros in enumerate(builds, 1)]
    runs = [Run(winner.case, [winner], [winner.chip]) for winner in winners]
    files, source = _device_sources(operator, [row["entry"] for row in rows])
    fields = {
        **tensors,
        "op_type": op_type,
        "summary": f"The kernel {operator.name}.",
        "auto_sync": operator.file.auto_sync,
        "scalars": list(operator.options),
        "rows": rows,
        "declarations": _declarations(rows),
        "tiling_header": f"../op_kernel/{operator.name}_tiling_data.h",
        "source": source,
        "coverage": "The operator takes only the cases below, each on the chip that it was tuned for. "
        f"To serve more, write the rule into `op_host/{operator.name}_tiling.cpp`, or tune them and export again.",
    }
    files["tests/assets/golden.py"] = golden_file(operator, runs, tensors)
    return Bundle("plain", runs, files, variants, fields)


def _clash(operator: Kernel, one: Winner, other: Winner) -> bool:
    """Tells whether one project cannot hold both: its outputs and tiling must follow from inputs and attributes."""

    def facts(case: Case, field: str) -> tuple[list[Any], list[Any]]:
        return [getattr(s, field) for s in operator.inputs(case)], [getattr(s, field) for s in operator.outputs(case)]

    shapes, other_shapes = facts(one.case, "shape"), facts(other.case, "shape")
    dtypes, other_dtypes = facts(one.case, "dtype"), facts(other.case, "dtype")
    same_dtypes = dtypes[0] == other_dtypes[0]
    same_shapes = shapes[0] == other_shapes[0] and one.case.options == other.case.options
    return (
        (same_dtypes and dtypes != other_dtypes)
        or (same_shapes and shapes != other_shapes)
        or (same_dtypes and same_shapes and one.chip == other.chip)
    )


def _distinct(operator: Kernel, winners: Sequence[Winner], notes: list[str]) -> list[Winner]:
    """Returns the winners that clash with no later one, and notes the others."""
    kept: list[Winner] = []
    for winner in reversed(winners):
        if later := next((each for each in kept if _clash(operator, each, winner)), None):
            notes.append(f"Left out {winner.case}: its inputs do not tell it from {later.case}.")
        else:
            kept.insert(0, winner)
    return kept


def _row(winner: Winner, op_type: str, parameters: Mapping[str, str]) -> dict[str, Any]:
    """Returns a row of the project's table: which case it serves, and how it is launched."""
    operator, case = winner.kernel.operator, winner.case
    tiler = cast(LaunchTiler, winner.kernel.tiler)
    plan = plan_of(winner)
    if len(plan.calls) > 1:
        raise InputError(f"{case} takes {len(plan.calls)} launches, and an operator project has one.")
    (call,) = plan.calls
    texts, fields = _arguments(winner, op_type, parameters)
    supplied = {f"DTYPE_{buffer.name.upper()}" for buffer in tiler.buffers}  # by the vendor's build
    macros = {n.replace("TILING_KEY_VAR", "OWN_TILING_KEY"): v for n, v in plan.defines.items() if n not in supplied}
    macros[f"{operator.name.upper()}_CALL"] = f"::{_renamed(call.entry, operator.name)}({', '.join(texts)})"
    system = launch_tiler.SYSTEM_WORKSPACE_BYTES if tiler.declarations.mentions("GetUserWorkspace") else 0
    return {
        "winner": winner,
        "inputs": [spec.shape for spec in operator.inputs(case)],
        "outputs": [spec.shape for spec in operator.outputs(case)],
        "dtypes": [TENSOR_DTYPES[spec.dtype].ge_name for spec in operator.inputs(case)],
        "conditions": [_condition(name, value) for name, value in case.options.items()],
        "entry": call.entry,
        "macros": macros,
        "fields": fields,
        "blocks": call.blocks,
        "workspace_bytes": plan.workspace_bytes - system,
    }


def _condition(name: str, value: Any) -> str:
    """Returns the C++ that tests whether an attribute has this value."""
    literal = c_literal(value)
    return f"!strcmp({name}_given, {literal})" if isinstance(value, str) else f"*{name}_given == {literal}"


def _arguments(winner: Winner, op_type: str, parameters: Mapping[str, str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the call's arguments as C++, and the fields of tiling data that they read: (type, literal or bytes)."""
    (call,) = plan_of(winner).calls
    variant = winner.kernel.tiler.variant(winner.config)
    built = emulator.library(
        variant.source, variant.defines, chip=winner.chip, auto_sync=variant.auto_sync, folders=variant.folders
    )
    texts = []
    fields: dict[str, Any] = {}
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
            literal = c_literal(np.frombuffer(content, wanted.dtype).item()) + "u" * (wanted.kind == "u")
            fields[field] = (TENSOR_DTYPES["fp32" if wanted.kind == "f" else wanted.dtype.name].c_type, literal)
            as_bytes = f"{op_type}Ops::Bytes{{reinterpret_cast<const uint8_t*>(&data.{field})}}"
            texts.append(f"data.{field}" if _NUMBER_TYPE.search(declaration) else as_bytes)
        else:
            fields[field] = ("", content)
            texts.append(f"{op_type}Ops::Bytes{{data.{field}}}")
    return texts, fields


def _declarations(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Returns the members of the tiling data, each large enough for every row."""
    declared = []
    total = 0
    for name in dict.fromkeys(name for row in rows for name in row["fields"]):
        kinds, values = zip(*(row["fields"][name] for row in rows if name in row["fields"]), strict=True)
        if len(set(kinds)) > 1:
            raise InputError(
                f"The kernel's parameter {name} has several types. Export each dtype from its own results."
            )
        total += max(map(len, values))
        declared.append(f"{kinds[0]} {name}" if kinds[0] else f"alignas(8) uint8_t {name}[{max(map(len, values))}]")
    if total > _MOST_TILING_BYTES:
        raise InputError(f"The kernel's arguments take {total:,} bytes, over the limit of 16 KiB for tiling data.")
    return declared


def _renamed(text: str, name: str) -> str:
    """Renames every use of `name` but the library's, since the project's entry takes the operator's name."""
    pattern = rf"{_NOT_CODE}|\b(?:AscendC|std)::{name}\b|\b({name})\b"
    return re.sub(pattern, lambda found: f"{name}_body" if found[1] else found[0], text)


def _device_sources(operator: Kernel, entries: list[str]) -> tuple[Files, str]:
    """Rewrites the sources so that the project's entry can call `entries`. Also returns the file that it includes."""
    copied, main = _sources(operator)
    texts = {name: text for name, text in copied.items() if name not in _LAUNCHER_FILES}
    codes = {name: declarations.scan(text).code for name, text in texts.items()}
    if hosts := [name for name, code in codes.items() if _HOST_CODE.search(code)]:
        raise InputError(f"{hosts[0]} has host code. Move its launches and main() to a file of their own.")
    declares = re.compile(rf"\b(?:void|namespace|struct|class)\s+{operator.name}\b")
    collides = any(map(declares.search, codes.values())) or any(_renamed(e, operator.name) != e for e in entries)
    files: Files = {}
    for name, text in texts.items():
        for pattern, replacement in _REWRITES.items():
            text = re.sub(pattern, replacement, text)
        files[f"op_kernel/kernel/{name}{'.h' * (name == main)}"] = _renamed(text, operator.name) if collides else text
    return files, f"kernel/{main}.h"
