"""Exports the tuned AscendC kernels and every trial to a folder that stands without bn3dlab."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import __version__, backends, operators
from bn3dlab.api.handover.project import Winner, project_files, project_name
from bn3dlab.api.handover.trial_files import t4, t4_name, trials_csv
from bn3dlab.api.handover.writing import write_folder
from bn3dlab.core import workspace
from bn3dlab.core.errors import InputError, StoreError
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning import table
from bn3dlab.tuning.studies import load_sweeps


@dataclass(frozen=True)
class Export:
    folder: Path
    kernels: list[dict[str, Any]]  # each with its `folder` inside the export, its `chip` and its `winners`
    trials: int
    t4_files: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder)}

    def __repr__(self) -> str:
        lines = [f"Exported to {self.folder}"]
        for kernel in self.kernels:
            sources = " and ".join(sorted({winner["time_source"] for winner in kernel["winners"]}))
            lines.append(f"Kernel:   {kernel['folder']}, with {len(kernel['winners'])} winner(s) by {sources} times")
            lines.append(f"          check it there with `bn3dlab emulate main.asc --chip {kernel['chip']}`")
        if self.trials:
            lines.append(f"Trials:   {self.trials} in trials.csv, and in {len(self.t4_files)} T4 file(s) under t4/")
        return "\n".join(lines + self.notes)


def _kernel_sources(sources: dict[str, str]) -> dict[str, str]:
    """A winner stays right for its kernel when only the emulator has changed."""
    return {name: content for name, content in sources.items() if not name.startswith("emulator/")}


def _winners(results: Path, operator: str | None) -> tuple[dict[str, list[Winner]], list[str]]:
    """By the folder that they go to, and a note for each case that has only a winner of an earlier kernel."""
    entries = [e for e in table.read(results).values() if e["identity"].get("backend") in ("sim", "npu")]
    chosen: dict[tuple[str, str], Winner] = {}
    stale: dict[tuple[str, str], str] = {}
    # The last for a case stays: a card's winner comes after the emulator's, and otherwise the later after the earlier.
    for entry in sorted(entries, key=lambda entry: entry["identity"]["backend"] == "npu"):
        try:
            fields = dict(entry["case"])
            found = operators.find(fields.pop("operator"))
            if operator not in (None, found.name):
                continue
            kernel = backends.kernel_for(found, found.case(**fields), "sim", entry["chip"])
            case, name = kernel.case, f"{kernel.backend.chip}/{project_name(kernel)}"
            key = (name, f"{case.shape} {case.dtype} {case.layout}")
            then, now = _kernel_sources(entry["identity"]["sources"]), _kernel_sources(kernel.sources.digests)
            if changed := sorted(file for file in {*then, *now} if then.get(file) != now.get(file)):
                stale[key] = f"Left out {case}: {', '.join(changed)} changed after it was tuned. Tune it again."
                continue
            config = kernel.complete(entry["config"])
            kernel.tiling(config)
            chosen[key] = Winner(kernel, config, float(entry["time_us"]), str(entry["time_source"]), entry["study"])
            if entry["time_source"] not in ("measured", "modelled"):
                raise ValueError(f"time_source {entry['time_source']!r}")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StoreError(f"{table.path(results)} has an entry that cannot be used ({error!r}).") from None
    folders: dict[str, list[Winner]] = {}
    for (name, _), winner in chosen.items():
        folders.setdefault(name, []).append(winner)
    return folders, [note for key, note in stale.items() if key not in chosen]


def _describe(name: str, winners: list[Winner]) -> dict[str, Any]:
    kernel = winners[0].kernel
    return {
        "folder": name,
        "chip": kernel.backend.chip,
        "source_hash": digest(_kernel_sources(kernel.sources.digests)),
        "winners": [
            {**w.kernel.case.to_dict(), **{k: v for k, v in vars(w).items() if k != "kernel"}} for w in winners
        ],
    }


def export(
    operator: Any = None,
    *,
    results: workspace.PathLike | None = None,
    out: workspace.PathLike | None = None,
    storage: str | None = None,
) -> Export:
    """Write each AscendC kernel that was tuned on sim or npu as a CMake project, and all trials as CSV and T4.

    `out` is by default the folder export in the results. An earlier export there is replaced, unless it was edited.
    """
    name = None if operator is None else operators.find(operator).name
    source = workspace.results_folder(results)
    folder = Path(out or source / "export").expanduser().resolve()
    projects, notes = _winners(source, name)
    sweeps = [s for s in load_sweeps(source, storage=storage) if s.trials and name in (None, s.case["operator"])]
    if not (sweeps or projects):
        raise InputError(" ".join([f"{source} has no results{f' of {name}' if name else ''} to export.", *notes]))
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
    files = {"trials.csv": trials_csv(sweeps), **t4_files} if sweeps else {}
    for project, winners in projects.items():
        files |= {f"{project}/{file}": text for file, text in project_files(winners).items()}
    kernels = [_describe(project, winners) for project, winners in sorted(projects.items())]
    write_folder(folder, files, {"bn3dlab": __version__, "kernels": kernels, "notes": notes})
    return Export(folder, kernels, sum(len(sweep.trials) for sweep in sweeps), list(t4_files), notes)
