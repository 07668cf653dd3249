"""Exports the tuned AscendC kernels and every trial to a folder that stands without bn3dlab."""

import json
import shlex
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab import backends, operators, workspace
from bn3dlab.calls import tuned_table
from bn3dlab.core import VERSION
from bn3dlab.core.case import config_text
from bn3dlab.core.errors import CheckFailed, InputError, StoreError
from bn3dlab.core.files import parse_stored
from bn3dlab.core.journal import recorded
from bn3dlab.core.text import counted
from bn3dlab.emulator import CompilerWarning
from bn3dlab.exporter import cmake, ops_nn, trials
from bn3dlab.exporter.bundle import Files, Winner
from bn3dlab.operators import Operator
from bn3dlab.projects.project import Project
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.studies import load_sweeps
from bn3dlab.tuning.sweep import Sweep

MANIFEST = "export.json"
FORMAT_VERSION = 1


class _Manifest(msgspec.Struct):
    files: dict[str, str]  # the digest of each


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
    """Returns the stored winners that can be exported, and a note for each case that is left out."""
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
        if isinstance(operator, Project):
            left_out[str(case)] = f"{case} is a project already. Its winner: {config_text(entry['config'])}."
            continue
        # Numbers that are passed at launch do not make another winner, where the tiling is a function.
        options = case.defines if kernel.tiler.exports_its_rule else case.options
        key = str([kernel.backend.chip, name, case.shape, case.dtype, case.layout, options])
        try:
            if changed := tuned_table.changed(entry["identity"]["sources"], kernel.digests):
                left_out[key] = f"Left out {case}: {', '.join(changed)} changed after it was tuned. Tune it again."
                continue
            config = tuned_table.legal(kernel, entry["config"])
            winner = msgspec.convert(entry | {"kernel": kernel, "config": config}, Winner)
        except (KeyError, ValueError, AttributeError, msgspec.ValidationError) as error:
            raise StoreError(f"{tuned_table.path(results)} has an entry that cannot be used ({error!r}).") from None
        chosen.pop(key, None)  # so that the order stays that of the entries
        chosen[key] = winner
    return list(chosen.values()), [note for key, note in left_out.items() if key not in chosen]


def _default_faults(winners: list[Winner], sweeps: list[Sweep]) -> list[str]:
    """Returns a warning for each default that is known to fail. Raises if the export would run it on other shapes."""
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


def _describe(folder: str, winners: list[Winner]) -> dict[str, Any]:
    """Returns an entry of `Export.kernels`, for winners of one chip."""
    return {
        "folder": folder,
        "chip": winners[0].chip,
        "emulate_flags": winners[0].emulate_flags,
        "source_hash": digest(tuned_table.of_the_kernel(winners[0].kernel.digests)),
        "winners": [{**w.case.to_dict(), **{k: v for k, v in vars(w).items() if k != "kernel"}} for w in winners],
    }


def _export_ops_nn(
    operator: Operator | None, winners: list[Winner], sweeps: list[Sweep], notes: list[str], parent: Path
) -> Export:
    tuned = {winner.case.operator: winner.kernel.operator for winner in winners}
    if operator is None and len(tuned) != 1:
        raise InputError(f"Name the operator to export. Those with winners: {', '.join(tuned) or 'none'}.")
    operator = operator or tuned.popitem()[1]
    files, held, warnings = ops_nn.project_files(operator, winners, sweeps, notes)
    chips = dict.fromkeys(winner.chip for winner in held)
    kernels = [_describe(".", [winner for winner in held if winner.chip == chip]) for chip in chips]
    folder = parent / operator.name
    _write_folder(folder, files, {"format": "ops-nn", "kernels": kernels, "notes": notes})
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
    sweeps = [s for s in load_sweeps(source, storage=storage) if s.trials and name in (None, s.case["operator"])]
    notes += _default_faults(winners, sweeps)
    if operators.choose("format", format, ["cmake", "ops-nn"]) == "ops-nn":
        return _export_ops_nn(operator, winners, sweeps, notes, folder)
    if not (sweeps or winners):
        raise InputError(" ".join([f"{source} has no results{f' of {name}' if name else ''} to export.", *notes]))
    if not (winners or notes):
        notes.append("No kernel was exported, since no case has a winner on sim or npu. Tune with `--backend sim`.")
    if not sweeps:
        notes.append("No trials were found. If they are on a server, name it with `--storage`.")
    notes += [f"{s.title} on {s.backend} has no winner in the study {s.study!r}." for s in sweeps if not s.best]

    t4_files = dict(map(trials.t4_file, sweeps))
    files: Files = {"trials.csv": trials.trials_csv(sweeps), **t4_files} if sweeps else {}
    projects = cmake.group_by_folder(winners)
    for project, own in projects.items():
        files |= cmake.project_files(project, own, full)
    kernels = [_describe(project, own) for project, own in sorted(projects.items())]
    _write_folder(folder, files, {"kernels": kernels, "notes": notes})
    warnings = dict.fromkeys(each for winner in winners for each in winner.kernel.warnings(winner.config))
    return Export(folder, kernels, sum(len(sweep.trials) for sweep in sweeps), list(t4_files), notes, tuple(warnings))


def _untouched(folder: Path) -> set[str]:
    """Returns the files of the earlier export that are still as it wrote them."""
    file = folder / MANIFEST
    listed = parse_stored(file.read_bytes(), file, _Manifest, FORMAT_VERSION).files if file.exists() else {}
    inside = {name: folder / name for name in listed if (folder / name).resolve().is_relative_to(folder)}
    return {name for name, path in inside.items() if path.is_file() and digest(path.read_bytes()) == listed[name]}


def _write_folder(folder: Path, contents: Files, about: dict[str, Any]) -> None:
    """Writes an export over an earlier one, without touching a file that the user has added or edited."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    files = {
        name: content.encode(errors="surrogateescape") if isinstance(content, str) else content
        for name, content in contents.items()
    }
    untouched = _untouched(folder)
    for name, content in files.items():
        path = folder / name
        if name not in untouched and path.exists() and (path.is_dir() or path.read_bytes() != content):
            raise InputError(
                f"{path} is not as an export left it, and would be lost. Move it away, or export to another folder."
            )
    digests = {name: digest(data) for name, data in files.items()}
    manifest = {"version": FORMAT_VERSION, "bn3dlab": VERSION, **about, "files": digests}
    files[MANIFEST] = json.dumps(manifest, indent=1).encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # All is written before anything is replaced, so that a full disk leaves the earlier export whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".draft") as draft:
            for number, content in enumerate(files.values()):
                Path(draft, str(number)).write_bytes(content)
            for number, name in enumerate(files):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(draft, str(number)).replace(folder / name)
    except OSError as error:
        raise StoreError(f"{folder} cannot be written: {error.strerror or error}. Name another with --out.") from None
    for name in untouched - files.keys():
        (folder / name).unlink()
        with suppress(OSError):  # until a folder is not empty
            for parent in (folder / name).parents:
                parent.rmdir()
