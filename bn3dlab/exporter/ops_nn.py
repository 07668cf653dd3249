"""Writes an operator as a project in the form of the vendor's ops-nn, from the templates in templates/ops-nn/."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bn3dlab import backends
from bn3dlab.bottleneck.tracer import trace_kernel
from bn3dlab.checks.one_case import check
from bn3dlab.core.case import config_text
from bn3dlab.core.errors import CheckFailed, InputError
from bn3dlab.core.journal import outcome_of
from bn3dlab.emulator import CompilerWarning
from bn3dlab.exporter import ops_nn_parts, ops_nn_plain, ops_nn_tiled
from bn3dlab.exporter.ops_nn_parts import Run, code_cell
from bn3dlab.exporter.project import Files, Winner
from bn3dlab.operators import Operator
from bn3dlab.own_kernel.definition import Definition
from bn3dlab.projects.adopted import Adopted
from bn3dlab.projects.kernel_build import ARCH_FOLDERS
from bn3dlab.toolchain.templates import TEMPLATES, render
from bn3dlab.tuning.sweep import Sweep

_CORES_MEET = re.compile(r"\b(SyncAll|CrossCoreWaitFlag|IBWait)\b")


def _precision(operator: Operator, runs: Sequence[Run], warnings: list[CompilerWarning]) -> Iterator[list[str]]:
    for run in runs:
        for chip in run.chips:
            if run.winners and chip not in run.winners:
                continue
            config = run.winners[chip].config if run.winners else "default"
            asked = {**run.case.to_dict(), "operator": operator, "backend": "sim", "chip": chip, "config": config}
            report = outcome_of(check, **asked, progress=False)
            if not report.passed:
                raise CheckFailed(f"Nothing was exported, since the kernel is wrong on {chip}. {report.headline}")
            warnings += report.warnings
            for name, errors in report.outputs.items():
                verdicts = errors.standards.verdicts() if errors.standards else {}
                standards = [verdicts.get(each, {}).get("passed") for each in ("mere_mare", "mixed")]
                figures = [
                    f"{errors.max_units:.2f}",
                    errors.standard or f"{errors.limit_units:g}",
                    f"{errors.max_ulp:.1f}",
                ]
                words = [{True: "passed", False: "failed", None: "-"}[each] for each in standards]
                yield [run.name, chip, f"`{name}`", *figures, *words]


def _timing(operator: Operator, runs: Sequence[Run], sweeps: Sequence[Sweep]) -> Iterator[list[str]]:
    for run in runs:
        for chip, winner in run.winners.items():
            default = next((sweep.default for sweep in sweeps if sweep.study == winner.study), None)
            beside = [f"{default.time_us:.2f}", winner.time_source] if default and default.time_us else ["-", "-"]
            yield [run.name, chip, code_cell(winner.knobs), f"{winner.time_us:.2f}", winner.time_source, *beside]
    if not any(run.winners for run in runs):
        for chip in runs[0].chips:
            kernel = backends.kernel_for(operator, runs[0].case, "sim", chip)
            time = [f"{trace_kernel(kernel, kernel.tiler.default).time_us:.2f}", "modelled"]
            yield [runs[0].name, chip, code_cell(config_text(kernel.tiler.default)), *time, *time]


def _without_our_name(text: str, op_type: str, name: str) -> str:
    """The sources get a namespace and macros of their own, so that several operators can be linked together."""
    text = re.sub(r"\bbn3dlab(?=\s*::|\s*\{|;|$)", f"{op_type}Ops", text, flags=re.MULTILINE)
    return text.replace("BN3DLAB_", f"{name.upper()}_").replace("bn3dlab", name)


def project_files(
    operator: Operator, winners: Sequence[Winner], sweeps: Sequence[Sweep], notes: list[str]
) -> tuple[Files, list[Winner], list[CompilerWarning]]:
    """And the winners that it holds, and what the vendor's compiler would refuse in its kernel."""
    if isinstance(operator, Adopted):
        raise InputError(f"{operator.name} is an operator project already: {operator.folder}.")
    if isinstance(operator, Definition):
        draft = ops_nn_plain.draft(operator, winners, notes)
    else:
        draft = ops_nn_tiled.draft(operator, winners, notes)
    name, kind, files = operator.name, draft.fields["kind"], dict(draft.files)
    warnings: list[CompilerWarning] = []
    fields: dict[str, Any] = {
        **draft.fields,
        "name": name,
        "namespace": f"{draft.fields['op_type']}{'Ops' if kind == 'plain' else 'Tiling'}",
        "attributes": ops_nn_parts.attributes(operator, draft.attributes),
        "cores_meet": any(
            _CORES_MEET.search(str(text)) for file, text in files.items() if file.startswith("op_kernel")
        ),
        "precision": list(_precision(operator, draft.runs, warnings)),
        "timing": list(_timing(operator, draft.runs, sweeps)),
    }
    home = TEMPLATES / "ops-nn"
    for template in [*home.glob("op_*/*.jinja"), home / "CMakeLists.txt.jinja", home / "README.md.jinja"]:
        path = template.relative_to(home).with_suffix("").as_posix()
        files[path.replace("NAME", name)] = render(f"ops-nn/{path}", **fields)
    files[f"op_kernel/{name}.cpp"] = render(f"ops-nn/{kind}/kernel.cpp", **fields)
    if kind == "plain":
        files[f"op_kernel/{name}_tiling_data.h"] = render("ops-nn/plain/NAME_tiling_data.h", **fields)
    else:
        files[f"op_host/{name}_tiling.h"] = render("ops-nn/tiled/NAME_tiling.h", **fields)
        for number, build in enumerate(fields["builds"]):
            rule = render("ops-nn/tiled/rule.cpp", **fields, build=build, number=number)
            files[f"op_host/{name}_tiling_rule_{number}.cpp"] = rule
        for file, text in files.items():
            if Path(file).suffix in (".h", ".cpp"):
                files[file] = _without_our_name(str(text), fields["op_type"], name)
    arch = ARCH_FOLDERS[fields["chips"][0].name][0]
    files[f"tests/st/{arch}/ttk_kernel_{name}.csv"] = ops_nn_parts.case_file(operator, draft)
    return files, [winner for run in draft.runs for winner in run.winners.values()], warnings
