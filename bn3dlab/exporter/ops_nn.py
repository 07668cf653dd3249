"""Renders an operator as a project in the form of the vendor's ops-nn, from the templates in templates/ops-nn/."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bn3dlab import emulator
from bn3dlab.bottleneck.tracer import trace_without_advice
from bn3dlab.core.case import TENSOR_DTYPES, config_text, numpy_dtype
from bn3dlab.core.errors import CheckFailed, InputError
from bn3dlab.emulator import CompilerWarning
from bn3dlab.exporter import plain, tiled
from bn3dlab.exporter.bundle import Files, Run, Winner, c_literal, check_on_sim, tensor_format
from bn3dlab.exporter.tiled import RuleGuard
from bn3dlab.exporter.trials import csv_text
from bn3dlab.operators import Operator, Spec
from bn3dlab.own_kernel import Kernel
from bn3dlab.projects import ARCH_FOLDERS
from bn3dlab.projects.project import Project
from bn3dlab.toolchain.templates import TEMPLATES, render
from bn3dlab.tuning.sweep import Sweep

# The vendor builds for each of its products apart. Atlas A3 has the 910B's architecture.
_UNITS = {"ascend950": ["ascend950"], "ascend910b": ["ascend910b", "ascend910_93"]}
_CORES_MEET = re.compile(r"\b(SyncAll|CrossCoreWaitFlag|IBWait)\b")
_ATTRIBUTE_TYPES = {float: ("Float", "float"), int: ("Int", "int64_t"), bool: ("Bool", "bool"), str: ("String", "char")}
# A 16-bit rtol admits the golden's neighbour.
_TOLERANCES = {"fp32": ((1e-4, 1e-4), 1e-6), "fp16": ((1e-3, 1e-3), 1e-5), "bf16": ((2**-7, 1e-3), 1e-5)}


def project_files(
    operator: Operator,
    winners: Sequence[Winner],
    sweeps: Sequence[Sweep],
    failures: Sequence[str],
    notes: list[str],
    guard: RuleGuard,
) -> tuple[Files, list[Winner], list[CompilerWarning]]:
    """Returns the project's files, the winners that it holds, and what the vendor's compiler would refuse in it."""
    name = operator.name
    if isinstance(operator, Project):
        raise InputError(f"{name} is an operator project already: {operator.folder}.")
    if isinstance(operator, Kernel):
        bundle = plain.for_ops_nn(operator, winners, notes)
    else:
        bundle = tiled.for_ops_nn(operator, winners, notes, guard)
    files = dict(bundle.files)
    chips = [chip for chip in emulator.CHIPS.values() if any(chip.name in run.chips for run in bundle.runs)]
    device_code = [str(text) for file, text in files.items() if file.startswith("op_kernel")]
    warnings: list[CompilerWarning] = []
    fields = {
        **vars(bundle),
        **bundle.fields,
        "name": name,
        "namespace": bundle.fields["op_type"] + ("Ops" if bundle.kind == "plain" else "Tiling"),
        "chips": chips,
        "units": [unit for chip in chips for unit in _UNITS[chip.name]],
        "failures": failures,
        "searched": guard.searched,
        "zeroed": {name for winner in winners for name in winner.kernel.tiler.initial},
        "attributes": [_attribute(operator, each) for each in bundle.fields["scalars"]],
        "cores_meet": any(map(_CORES_MEET.search, device_code)),
        "precision": list(_precision(operator, bundle.runs, warnings)),
        "timing": list(_timing(operator, bundle.runs, sweeps)),
    }
    home = TEMPLATES / "ops-nn"
    top = home / "CMakeLists.txt.jinja", home / "README.md.jinja"
    for template in [*home.glob("op_*/*.jinja"), *home.glob("tests/**/*.jinja"), *top]:
        path = template.relative_to(home).with_suffix("").as_posix()
        files[path.replace("NAME", name)] = render(f"ops-nn/{path}", **fields)
    files[f"op_kernel/{name}.cpp"] = render(f"ops-nn/{bundle.kind}/kernel.cpp", **fields)
    if bundle.kind == "plain":
        files[f"op_kernel/{name}_tiling_data.h"] = render("ops-nn/plain/NAME_tiling_data.h", **fields)
    else:
        files[f"op_host/{name}_tiling.h"] = render("ops-nn/tiled/NAME_tiling.h", **fields)
        for n, build in enumerate(fields["builds"]):
            files[f"op_host/{name}_tiling_rule_{n}.cpp"] = render(
                "ops-nn/tiled/rule.cpp", **fields, build=build, number=n
            )
        for file, text in files.items():
            if file.endswith((".h", ".cpp")):
                files[file] = _without_our_name(str(text), fields["op_type"], name)
    files |= _unit_tests(operator, bundle.runs, fields)
    rows = [_case_row(operator, run, number, fields["scalars"]) for number, run in enumerate(bundle.runs)]
    files[f"tests/st/{ARCH_FOLDERS[chips[0].name][0]}/ttk_kernel_{name}.csv"] = csv_text(rows, list(rows[0]), "\n")
    return files, [winner for run in bundle.runs for winner in run.winners], warnings


def _unit_tests(operator: Operator, runs: Sequence[Run], fields: dict[str, Any]) -> Files:
    """Returns tests/ut. The vendor's build takes a tiling test only from the folder of the chip that it builds for."""
    tests = []
    for number, run in enumerate(runs):
        sides = {"inputs": operator.inputs(run.case), "outputs": operator.outputs(run.case)}
        tensors = {
            side: [(spec, TENSOR_DTYPES[spec.dtype].ge_name, tensor_format(run.case, spec)) for spec in specs]
            for side, specs in sides.items()
        }
        values = [c_literal(run.case.options[name]) for name in fields["scalars"]]
        tests.append({"name": re.sub(r"\W", "_", run.name(number)), "run": run, "values": values, **tensors})
    home, stem = "tests/ut/op_host", f"test_{operator.name}"
    files: Files = {f"{home}/{stem}_infershape.cpp": render("ops-nn/ut/infershape.cpp", **fields, tests=tests)}
    for chip in fields["chips"]:
        path = f"{home}/{ARCH_FOLDERS[chip.name][0]}/{stem}_tiling.cpp"
        files[path] = render("ops-nn/ut/tiling.cpp", **fields, tests=tests, chip=chip)
    return files


def _without_our_name(text: str, op_type: str, name: str) -> str:
    """Gives a source a namespace and macros of its own, so that several operators can be linked together."""
    text = re.sub(r"\bbn3dlab(?=\s*::|\s*\{|;|$)", f"{op_type}Ops", text, flags=re.MULTILINE)
    return text.replace("BN3DLAB_", f"{name.upper()}_").replace("bn3dlab", name)


def _code_cell(text: str) -> str:
    """Returns text as code in a cell of a Markdown table."""
    return "`" + text.replace("|", "\\|").replace("`", "'") + "`" if text else "-"


def _attribute(operator: Operator, name: str) -> dict[str, str]:
    """Describes an option as an attribute of the OpDef."""
    default = operator.options[name].default
    kind, c_type = _ATTRIBUTE_TYPES[operator.options[name].kind]
    shown = _code_cell(repr(default))
    return {"name": name, "type": kind, "c_type": c_type, "default": c_literal(default), "shown": shown}


def _precision(operator: Operator, runs: Sequence[Run], warnings: list[CompilerWarning]) -> Iterator[list[str]]:
    """Checks each run on the emulator, and yields the rows of the README's table of errors."""
    for number, run in enumerate(runs):
        tuned = {winner.chip: winner.config for winner in run.winners}
        for chip in (chip for chip in run.chips if chip in tuned or not tuned):
            report = check_on_sim(operator, run.case, chip, tuned.get(chip, "default"))
            if not report.passed:
                raise CheckFailed(f"Nothing was exported, since the kernel is wrong on {chip}. {report.headline}")
            warnings += report.warnings
            for name, errors in report.outputs.items():
                verdicts = errors.standards.verdicts() if errors.standards else {}
                standards = [verdicts.get(each, {}).get("passed") for each in ("mere_mare", "mixed")]
                words = [{True: "passed", False: "failed", None: "-"}[each] for each in standards]
                limit = errors.held_to or f"{errors.limit_units:g}"
                figures = [f"{errors.max_units:.2f}", limit, f"{errors.max_ulp:.1f}"]
                yield [run.name(number), chip, f"`{name}`", *figures, *words]


def _timing(operator: Operator, runs: Sequence[Run], sweeps: Sequence[Sweep]) -> Iterator[list[str]]:
    """Yields the rows of the README's table of times: the winners', or with none the default rule's on one case."""
    for number, run in enumerate(runs):
        for winner in run.winners:
            default = next((sweep.default for sweep in sweeps if sweep.study == winner.study), None)
            time = [f"{winner.time_us:.2f}", winner.time_source]
            beside = [f"{default.time_us:.2f}", winner.time_source] if default and default.time_us else ["-", "-"]
            yield [run.name(number), winner.chip, _code_cell(winner.knobs), *time, *beside]
    if not any(run.winners for run in runs):
        for chip in runs[0].chips:
            made = trace_without_advice(operator, runs[0].case, chip, "default")
            made.require_finished()
            time = [f"{made.time_us:.2f}", "modelled"]
            yield [runs[0].name(0), chip, _code_cell(config_text(made.config)), *time, *time]


def _tolerance(operator: Operator, name: str, spec: Spec) -> tuple[Any, Any]:
    """Returns an output's limits for ops-test-kit: (rtol, the share of elements that may miss it), and atol."""
    if isinstance(operator, Kernel):
        floats = numpy_dtype(spec.dtype).kind not in "iub"
        bounds = (operator.tolerance.rtol, operator.tolerance.atol)
        rtol, atol = (bound.get(name) if isinstance(bound, Mapping) else bound if floats else None for bound in bounds)
        if rtol is not None or atol is not None:
            return (float(rtol or 0), 0.0), float(atol or 0)
        if floats and operator.tolerance.standard:
            return None, None  # which leaves the output to the vendor's standard
    return _TOLERANCES.get(spec.dtype, ((0, 0), 0))


def _case_row(operator: Operator, run: Run, number: int, attributes: Sequence[str]) -> dict[str, str]:
    """Returns a run as a row of ops-test-kit's case file."""
    case = run.case
    inputs, outputs = operator.input_specs(case), operator.output_specs(case)
    row = {"testcase_name": run.name(number), "op_name": operator.name}
    for side, specs in {"input": inputs, "output": outputs}.items():
        given = [spec if spec.nbytes or side == "output" else None for spec in specs.values()]
        row[f"{side}_shapes"] = repr(tuple(spec and spec.shape for spec in given))
        row[f"{side}_dtypes"] = repr(tuple(spec and numpy_dtype(spec.dtype).name for spec in given))
        row[f"{side}_formats"] = repr(tuple(spec and tensor_format(case, spec) for spec in given))
    row["attributes"] = repr({name: case.options[name] for name in attributes})
    row["input_data_ranges"] = repr(tuple((0, 255) if spec.dtype == "uint8" else (-2, 2) for spec in inputs.values()))
    limits = [_tolerance(operator, name, spec) for name, spec in outputs.items()]
    row["precision_tolerances"], row["absolute_precision"] = map(repr, zip(*limits, strict=True))
    row["soc_series"] = repr(tuple(unit.capitalize().replace("b", "B") for chip in run.chips for unit in _UNITS[chip]))
    return {**row, "is_enabled": "True"}
