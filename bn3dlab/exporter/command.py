"""Exports the tuned AscendC kernels and every trial to a folder that stands without bn3dlab."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from bn3dlab import backends, operators, workspace
from bn3dlab.calls import tuned_table
from bn3dlab.core import VERSION
from bn3dlab.core.case import config_text
from bn3dlab.core.errors import CheckFailed, InputError, StoreError
from bn3dlab.core.journal import recorded
from bn3dlab.core.text import counted
from bn3dlab.emulator import CompilerWarning
from bn3dlab.exporter.project import Files, Winner, project_files, project_name
from bn3dlab.exporter.trial_files import t4, t4_name, trials_csv
from bn3dlab.exporter.writing import write_folder
from bn3dlab.operators import Operator
from bn3dlab.projects.adopted import Adopted
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.store.records import load_sweeps
from bn3dlab.tuning.sweep import Sweep


class _StoredWinner(msgspec.Struct):
    time_us: float
    time_source: Literal["measured", "modelled"]
    study: str


@dataclass(frozen=True)
class Export:
    folder: Path
    kernels: list[dict[str, Any]]  # each with its `folder` inside the export, its `chip` and its `winners`
    trials: int
    t4_files: list[str]
    notes: list[str]
    warnings: tuple[CompilerWarning, ...] = ()
    format: str = "cmake"

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder), "warnings": [asdict(each) for each in self.warnings]}

    def __repr__(self) -> str:
        lines = [f"Exported to {self.folder}"]
        if self.format == "ops-nn":
            count = counted(sum(len(kernel["winners"]) for kernel in self.kernels), "winner")
            lines.append(f"An operator project with {count}. The vendor's build has not been run on it.")
            lines.append(f"Check it with `bn3dlab adopt {shlex.quote(str(self.folder))} --name exported`, and then")
            chips = [f" --chip {kernel['chip']}" for kernel in self.kernels] or [""]
            lines.append(" and\n".join(f"`bn3dlab check exported --backend sim --cases own{c}`" for c in chips) + ".")
        for kernel in self.kernels if self.format == "cmake" else ():
            kinds = " and ".join(sorted({winner["time_source"] for winner in kernel["winners"]}))
            lines.append(f"Kernel:   {kernel['folder']}, with {len(kernel['winners'])} winner(s) by {kinds} times")
            lines.append(f"          check it there with `bn3dlab emulate main.asc {kernel['emulate_flags']}`")
        if self.trials:
            lines.append(f"Trials:   {self.trials} in trials.csv, and in {len(self.t4_files)} T4 file(s) under t4/")
        return "\n".join([*lines, *self.notes, *map(str, self.warnings)])


def _winners(results: Path, wanted: Operator | None) -> tuple[list[Winner], list[str]]:
    """And a note for each case that has only a winner of an earlier kernel."""
    entries = [e for e in tuned_table.read(results).values() if e["identity"].get("backend") in ("sim", "npu")]
    chosen: dict[str, Winner] = {}
    left_out: dict[str, str] = {}
    # The last for a case stays: a card's winner comes after the emulator's, and otherwise the later after the earlier.
    for entry in sorted(entries, key=lambda entry: entry["identity"]["backend"] == "npu"):
        fields = dict(entry["case"])
        name = fields.pop("operator", None)
        if wanted and wanted.name != name:
            continue
        try:
            operator = wanted or operators.find(name)
            kernel = backends.kernel_for(operator, operator.case(**fields), "sim", entry.get("chip"))
        except (InputError, TypeError) as error:
            left_out[str(name)] = f"Left out {name}, which needs its definition: {error}"
            continue
        case = kernel.case
        if isinstance(operator, Adopted):
            left_out[str(case)] = f"{case} is a project already. Its winner: {config_text(entry['config'])}."
            continue
        # Numbers that are passed at launch do not make another winner, where the tiling is a function.
        options = case.defines if kernel.tiler.exports_its_rule else case.options
        key = str([kernel.backend.chip, name, case.shape, case.dtype, case.layout, options])
        try:
            if changed := tuned_table.changed(entry["identity"]["sources"], kernel.digests):
                left_out[key] = f"Left out {case}: {', '.join(changed)} changed after it was tuned. Tune it again."
                continue
            config = kernel.tiler.complete(entry["config"])
            kernel.tiler.tiling(config)
            stored = msgspec.convert(entry, _StoredWinner)
        except (KeyError, ValueError, AttributeError, msgspec.ValidationError) as error:
            raise StoreError(f"{tuned_table.path(results)} has an entry that cannot be used ({error!r}).") from None
        chosen.pop(key, None)  # so that the order stays that of the entries
        chosen[key] = Winner(kernel, config, stored.time_us, stored.time_source, stored.study)
    return list(chosen.values()), [note for key, note in left_out.items() if key not in chosen]


def _projects(winners: list[Winner]) -> dict[str, list[Winner]]:
    """By folder. Where one name has several builds, the later ones get a number."""
    projects: dict[str, list[Winner]] = {}
    for winner in sorted(winners, key=lambda winner: str(winner.kernel.case)):
        folder = name = f"{winner.kernel.backend.chip}/{project_name(winner.kernel)}"
        number = 1
        while folder in projects and projects[folder][0].build != winner.build:
            number += 1
            folder = f"{name}_{number}"
        projects.setdefault(folder, []).append(winner)
    return projects


def _default_faults(winners: list[Winner], sweeps: list[Sweep]) -> list[str]:
    """Refuses a kernel whose export would serve other shapes with a default that is known to fail."""
    notes = []
    for kernel in (winner.kernel for winner in winners):
        own = (s for s in sweeps if s.case["operator"] == kernel.case.operator and s.backend != "cpu")
        current = (s for s in own if not tuned_table.changed(s.identity["sources"], kernel.digests))
        latest = {str([s.case, s.identity["machine"]]): s for s in current}
        faults = [f"{sweep.title}: {sweep.default_fault}" for sweep in latest.values() if sweep.default_fault]
        if faults and kernel.tiler.exports_its_rule:
            raise CheckFailed(f"Nothing was exported. Correct the kernel, and tune it again. {faults[0]}")
        notes += [f"WARNING: only the exported cases and knobs were found correct. {fault}" for fault in faults]
    return list(dict.fromkeys(notes))


def _describe(name: str, winners: list[Winner]) -> dict[str, Any]:
    kernel = winners[0].kernel
    return {
        "folder": name,
        "chip": kernel.backend.chip,
        "emulate_flags": winners[0].emulate_flags,
        "source_hash": digest(tuned_table.of_the_kernel(kernel.digests)),
        "winners": [
            {**w.kernel.case.to_dict(), **{k: v for k, v in vars(w).items() if k != "kernel"}} for w in winners
        ],
    }


def _warnings(winners: list[Winner]) -> tuple[CompilerWarning, ...]:
    return tuple(dict.fromkeys(each for winner in winners for each in winner.kernel.warnings(winner.config)))


def _export_project(
    operator: Operator | None, winners: list[Winner], sweeps: list[Sweep], notes: list[str], parent: Path
) -> Export:
    from bn3dlab.exporter import ops_nn

    tuned = {winner.kernel.operator.name: winner.kernel.operator for winner in winners}
    if operator is None and len(tuned) != 1:
        raise InputError(f"Name the operator to export. Those with winners: {', '.join(tuned) or 'none'}.")
    operator = operator or tuned.popitem()[1]
    notes += _default_faults(winners, sweeps)
    files, held, warnings = ops_nn.project_files(operator, winners, sweeps, notes)
    chips = dict.fromkeys(winner.kernel.backend.chip for winner in held)
    kernels = [_describe(".", [winner for winner in held if winner.kernel.backend.chip == chip]) for chip in chips]
    folder = parent / operator.name
    write_folder(folder, files, {"bn3dlab": VERSION, "format": "ops-nn", "kernels": kernels, "notes": notes})
    return Export(folder, kernels, 0, [], notes, tuple(dict.fromkeys(warnings)), "ops-nn")


@recorded(lambda exported: "")
def export(
    operator: Any = None,
    *,
    results: workspace.PathLike | None = None,
    out: workspace.PathLike | None = None,
    storage: str | None = None,
    full: bool = False,
    format: str = "cmake",
) -> Export:
    """Write each AscendC kernel that was tuned on sim or npu as a CMake project, and all trials as CSV and T4.

    `out` is by default the folder export in the results. An earlier export there is replaced, unless it was edited.
    With `full`, the self-check gets the whole data of every tuned case, however large.

    The `format` "ops-nn" instead writes one operator as a vendor-form project, in a folder of its name in `out`.
    """
    operator = None if operator is None else operators.find(operator)
    name = operator and operator.name
    source = workspace.results_folder(results)
    folder = Path(out or source / "export").expanduser().resolve()
    winners, notes = _winners(source, operator)
    projects = _projects(winners)
    sweeps = [s for s in load_sweeps(source, storage=storage) if s.trials and name in (None, s.case["operator"])]
    if operators.choose("format", format, ["cmake", "ops-nn"]) == "ops-nn":
        return _export_project(operator, winners, sweeps, notes, folder)
    if not (sweeps or projects):
        raise InputError(" ".join([f"{source} has no results{f' of {name}' if name else ''} to export.", *notes]))
    notes += _default_faults(winners, sweeps)
    if not (projects or notes):
        notes.append("No kernel was exported, since no case has a winner on sim or npu. Tune with `--backend sim`.")
    if not sweeps:
        notes.append("No trials were found. If they are on a server, name it with `--storage`.")
    notes += [
        f"{sweep.title} on {sweep.backend} has no winner in the study {sweep.study!r}."
        for sweep in sweeps
        if not sweep.best
    ]

    t4_files = {f"t4/{t4_name(sweep)}": t4(sweep) for sweep in sweeps}
    files: Files = {"trials.csv": trials_csv(sweeps), **t4_files} if sweeps else {}
    for project, own in projects.items():
        made = project_files(project.partition("/")[2], own, full)
        files |= {f"{project}/{file}": content for file, content in made.items()}
    kernels = [_describe(project, winners) for project, winners in sorted(projects.items())]
    write_folder(folder, files, {"bn3dlab": VERSION, "kernels": kernels, "notes": notes})
    return Export(
        folder, kernels, sum(len(sweep.trials) for sweep in sweeps), list(t4_files), notes, _warnings(winners)
    )
