"""Exports the tuned AscendC kernels and every trial to a folder that stands without bn3dlab."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab import backends, operators, workspace
from bn3dlab.calls import tuned_table
from bn3dlab.checks.guard import BUDGET
from bn3dlab.core.case import NARROW_DTYPES, config_text
from bn3dlab.core.errors import InputError, StoreError, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.text import counted
from bn3dlab.emulator import CompilerWarning
from bn3dlab.exporter import cmake, failures, ops_nn, trials
from bn3dlab.exporter.bundle import Files, Winner, emulate_flags
from bn3dlab.exporter.folder import read_manifest, untouched_text, write
from bn3dlab.exporter.patch import export_patch
from bn3dlab.exporter.patch_report import Patch as Patch
from bn3dlab.exporter.tiled import RuleGuard
from bn3dlab.operators import Operator
from bn3dlab.projects.project import Project
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.studies import load_sweeps
from bn3dlab.tuning.sweep import Sweep

_SHOWN_FAILURES = 10


@dataclass(frozen=True)
class Export:
    folder: Path
    kernels: list[dict[str, Any]]  # each with its `folder` inside the export, its `chip` and its `winners`
    trials: int
    t4_files: list[str]
    notes: list[str]
    warnings: tuple[CompilerWarning, ...] = ()
    format: str = "cmake"
    failures: tuple[str, ...] = ()  # a line for each trial that failed
    searched: tuple[str, ...] = ()  # a line for each search of a rule that serves untuned shapes

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder), "warnings": [asdict(each) for each in self.warnings]}

    def __repr__(self) -> str:
        lines = [f"Exported to {self.folder}"]
        if self.format == "ops-nn":
            count = counted(sum(len(kernel["winners"]) for kernel in self.kernels), "winner")
            lines.append(f"An operator project with {count}. The vendor's build has not been run on it.")
            lines.append(f"Check it with `bn3dlab adopt {shlex.quote(str(self.folder))} --name exported`, and then")
            chips = [f" --chip {kernel['chip']}" for kernel in self.kernels] or [""]
            lines.append(" and\n".join(f"`bn3dlab check exported --cases own{c}`" for c in chips) + ".")
        for kernel in self.kernels if self.format == "cmake" else ():
            kinds = " and ".join(sorted({winner["time_source"] for winner in kernel["winners"]}))
            lines.append(f"Kernel:   {kernel['folder']}, with {len(kernel['winners'])} winner(s) by {kinds} times")
            lines.append(f"          check it there with `bn3dlab emulate main.asc {kernel['emulate_flags']}`")
        if self.kernels and not self.searched:
            lines.append("Only the tuned cases are served, so no other shape was searched.")
            lines.append("To serve every shape, start from the C++ tiling that `bn3dlab new NAME --project` writes.")
        if self.trials:
            lines.append(f"Trials:   {self.trials} in trials.csv, and in {len(self.t4_files)} T4 file(s) under t4/")
        if self.failures:
            lines.append(
                f"WARNING: {counted(len(self.failures), 'trial')} failed in tuning. The README lists them all."
            )
            lines += [f"  {failure}" for failure in self.failures[:_SHOWN_FAILURES]]
        return "\n".join([*lines, *self.searched, *self.notes, *map(str, self.warnings)])


def _winners(results: Path, wanted: Operator | None) -> tuple[list[Winner], list[str], bool]:
    """Returns the winners that can be exported, a note for each that is left out, and whether one is out of date."""
    entries = [e for e in tuned_table.read(results).values() if e["identity"].get("backend") in ("sim", "npu")]
    chosen: dict[str, Winner] = {}
    left_out: dict[str, str] = {}
    unexported: dict[str, str] = {}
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
        if isinstance(operator, Project):
            winner_text = f"Its winner: {config_text(entry['config'])}. `--format patch` writes changed constants."
            unexported[str(case)] = f"{case} is a project already. {winner_text}"
            continue
        if narrow := [each.dtype for each in operator.buffers(case) if each.dtype in NARROW_DTYPES]:
            unexported[str(case)] = f"Left out {case}: an export cannot check {narrow[0]} tensors."
            continue
        # Numbers that are passed at launch do not make another winner, where the tiling is a function.
        options = case.defines if kernel.tiler.exports_its_rule else case.options
        key = str([kernel.backend.chip, name, case.shape, case.dtype, case.layout, options])
        try:
            if changed := tuned_table.changed(entry["identity"]["sources"], kernel.digests):
                left_out[key] = f"Left out {case}: {', '.join(changed)} changed after it was tuned. Tune it again."
                continue
            config = tuned_table.legal(kernel, entry["config"])
            if kernel.tiler.changes(config):
                left_out[key] = (
                    f"Left out {case}: its winner changes a constant. Apply `--format patch`, and tune again."
                )
                continue
            winner = msgspec.convert(entry | {"kernel": kernel, "config": config}, Winner)
        except (KeyError, ValueError, AttributeError, msgspec.ValidationError) as error:
            raise StoreError(f"{tuned_table.path(results)} has an entry that cannot be used ({error!r}).") from None
        chosen.pop(key, None)  # so that the order stays that of the entries
        chosen[key] = winner
    stale = [note for key, note in left_out.items() if key not in chosen]
    return list(chosen.values()), [*stale, *unexported.values()], bool(stale)


def _describe(folder: str, winners: list[Winner]) -> dict[str, Any]:
    """Returns an entry of `Export.kernels`, for winners of one chip."""
    return {
        "folder": folder,
        "chip": winners[0].chip,
        "emulate_flags": emulate_flags(winners),
        "source_hash": digest(tuned_table.of_the_kernel(winners[0].kernel.digests)),
        "winners": [{**w.case.to_dict(), **{k: v for k, v in vars(w).items() if k != "kernel"}} for w in winners],
    }


def _export_ops_nn(
    operator: Operator | None, winners: list[Winner], sweeps: list[Sweep], notes: list[str], parent: Path, budget: int
) -> Export:
    tuned = {winner.case.operator: winner.kernel.operator for winner in winners}
    if operator is None and len(tuned) != 1:
        raise InputError(f"Name the operator to export. Those with winners: {', '.join(tuned) or 'none'}.")
    operator = operator or tuned.popitem()[1]
    folder = parent / operator.name
    earlier = read_manifest(folder, "ops-nn")
    if earlier.kernels and not winners:
        raise InputError(f"Nothing was exported: {operator.name} has no winner, and {folder} would lose those it has.")
    failed = failures.failed_trials(sweeps, operator.name)
    guard = RuleGuard(budget)
    files, held, warnings = ops_nn.project_files(operator, winners, sweeps, failed, notes, guard)
    chips = dict.fromkeys(winner.chip for winner in held)
    kernels = [_describe(".", [winner for winner in held if winner.chip == chip]) for chip in chips]
    write(folder, earlier, files, kernels, notes)
    return Export(
        folder, kernels, 0, [], notes, tuple(dict.fromkeys(warnings)), "ops-nn", tuple(failed), (*guard.searched,)
    )


@recorded(lambda exported: exported.problem if isinstance(exported, Patch) else "")
def export(
    operator: Any = None,
    *,
    results: workspace.PathLike | None = None,
    out: workspace.PathLike | None = None,
    storage: str | None = None,
    full: bool = False,
    format: str = "cmake",
    budget: int | None = None,
    baseline: workspace.PathLike | None = None,
) -> Export | Patch:
    """Write each AscendC kernel that was tuned on sim or npu as a CMake project, and all trials as CSV and T4.

    `out` is by default the folder export in the results. An earlier export of the same project is replaced, unless it
    was edited; other projects stay. A large case checks itself on inputs that repeat, or with `full` on whole data.

    The `format` "ops-nn" instead writes one operator as a vendor-form project, in a folder of its name in `out`.

    A rule that will serve untuned shapes is first searched, with `budget` cases for each chip and build. A fault raises
    CheckFailed, and nothing is written.

    The `format` "patch" writes the best change to one operator's tuned constants that slows no case and brings no
    fault, and a report. The findings that the file `baseline` accepts are no faults.
    """
    operator = None if operator is None else operators.find(operator)
    name = operator and operator.name
    source = workspace.results_folder(results)
    format = operators.choose("format", format, ["cmake", "ops-nn", "patch"])
    is_patch = format == "patch"
    folder = Path(out or source / ("patch" if is_patch else "export")).expanduser().resolve()
    budget = whole_number("budget", BUDGET * (2 if is_patch else 1) if budget is None else budget, 1, 1_000_000)
    if is_patch:
        return export_patch(operator, load_sweeps(source, storage=storage), folder, budget, baseline)
    if baseline is not None:
        raise InputError("A baseline applies only to the format patch.")
    winners, notes, has_stale = _winners(source, operator)
    sweeps = [s for s in load_sweeps(source, storage=storage) if s.trials and name in (None, s.case["operator"])]
    current = failures.current_sweeps(sweeps, operator, notes)
    if has_stale and not winners:
        raise InputError(" ".join(["Nothing was exported, since no winner is up to date.", *notes]))
    if format == "ops-nn":
        return _export_ops_nn(operator, winners, current, notes, folder, budget)
    if not (sweeps or winners):
        raise InputError(" ".join([f"{source} has no results{f' of {name}' if name else ''} to export.", *notes]))
    if not (winners or notes):
        if any(sweep.backend != "cpu" for sweep in sweeps):
            raise InputError("Nothing was exported, since no case has a winner on sim or npu. Tune it again.")
        notes.append("No kernel was exported, since no case has a winner on sim or npu. Tune with `--backend sim`.")
    if not sweeps:
        notes.append("No trials were found. If they are on a server, name it with `--storage`.")
    notes += [f"{s.title} on {s.where} has no winner in the study {s.study!r}." for s in current if not s.best]

    earlier = read_manifest(folder, "cmake")
    t4_files = dict(map(trials.t4_file, sweeps))
    files: Files = {**t4_files}
    if sweeps:
        files["trials.csv"] = trials.trials_csv(sweeps, untouched_text(folder, earlier, "trials.csv"))
    projects = cmake.group_by_folder(winners)
    failed = {each.case.operator: failures.failed_trials(current, each.case.operator) for each in winners}
    guards = {project: RuleGuard(budget) for project in projects}
    for project, own in projects.items():
        files |= cmake.project_files(project, own, failed[own[0].case.operator], full, guards[project])
    kernels = [_describe(project, own) for project, own in sorted(projects.items())]
    warnings = tuple(dict.fromkeys(each for winner in winners for each in winner.kernel.warnings(winner.config)))
    write(folder, earlier, files, kernels, notes)
    count, lines = sum(len(sweep.trials) for sweep in sweeps), tuple(line for own in failed.values() for line in own)
    searched = tuple(line for guard in guards.values() for line in guard.searched)
    return Export(folder, kernels, count, list(t4_files), notes, warnings, format, lines, searched)
