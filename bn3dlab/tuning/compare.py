"""Compares two results folders, for a CI job: is any case slower beyond the noise, or less correct?"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.core.errors import InputError
from bn3dlab.core.journal import recorded
from bn3dlab.core.text import number, table
from bn3dlab.operators import Option
from bn3dlab.tuning.regressions import judge
from bn3dlab.tuning.store import shared_studies
from bn3dlab.tuning.store.records import load_sweeps
from bn3dlab.tuning.store.storage import locate, public_name
from bn3dlab.tuning.sweep import Sweep

_TOLERANCE = Option(0.0, "", bounds=(0, 100))
_FAILING = ("slower", "worse", "missing")


@dataclass(frozen=True)
class Row:
    case: str
    backend: str
    time_source: str
    status: str  # "same", "faster" or "new"; or, failing, "slower", "worse" or "missing"
    old_us: float | None
    new_us: float | None
    reason: str
    old_study: str | None
    new_study: str | None

    @property
    def ratio(self) -> float | None:
        return self.new_us / self.old_us if self.old_us and self.new_us else None


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    rows: list[Row]

    @property
    def passed(self) -> bool:
        return not any(row.status in _FAILING for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        rows = [{**asdict(row), "ratio": row.ratio} for row in self.rows]
        return {"passed": self.passed, "old": self.old, "new": self.new, "cases": rows}

    def __repr__(self) -> str:
        cells = [["case", "times", "old µs", "new µs", "new/old", "result"]]
        for row in self.rows:
            times = [number(row.old_us), number(row.new_us), number(row.ratio, 3)]
            status = row.status.upper() if row.status in _FAILING else row.status
            cells.append([row.case, f"{row.backend}, {row.time_source}", *times, status])
        failed = [f"{row.case}: {row.reason}" for row in self.rows if row.status in _FAILING]
        remarks = [f"{row.case}: {row.reason}" for row in self.rows if row.reason and row.status not in _FAILING]
        total = f"FAILED: {len(failed)} of {len(self.rows)} cases." if failed else "PASSED: nothing is slower or worse."
        return "\n".join([*table(cells, numeric=range(2, 5)), *remarks, *failed, total])


def _latest(place: workspace.PathLike, storage: str | None, shared: bool) -> tuple[str, dict[str, Sweep]]:
    """A name for messages, and one study for each case on each machine. Their sources and compilers may differ."""
    if "://" in str(place):
        name, sweeps = public_name(locate(Path(), str(place))), load_sweeps(storage=str(place))
    else:
        folder = workspace.results_folder(place)
        if not folder.is_dir():
            raise InputError(f"The results folder {folder} does not exist.")
        name, sweeps = str(folder), load_sweeps(folder, storage=storage)
        if shared:
            by_name = {sweep.study: sweep for sweep in sweeps}
            sweeps = [by_name[study] for study in shared_studies.read(folder) if study in by_name]
    if not sweeps:
        hint = (
            "in that storage"
            if storage or "://" in str(place)
            else "of its own. If they are on a server, pass --storage"
        )
        raise InputError(f"{name} has no studies to compare {hint}.")
    keys = ([sweep.case, *map(sweep.identity.get, ("backend", "machine", "timer"))] for sweep in sweeps)
    return name, {json.dumps(key, sort_keys=True): sweep for key, sweep in zip(keys, sweeps, strict=True)}


def _title(sweep: Sweep, sweeps: Iterable[Sweep]) -> str:
    """With what sets it apart from the others of that title."""
    alike = [other for other in sweeps if (other.title, other.backend) == (sweep.title, sweep.backend)]
    own, *others = ({**s.case, "machine": s.identity["machine"], "timer": s.identity["timer"]} for s in (sweep, *alike))
    apart = [f"{name}={value}" for name, value in own.items() if any(other.get(name) != value for other in others)]
    return f"{sweep.title} ({', '.join(apart)})" if apart else sweep.title


@recorded(lambda comparison: "" if comparison.passed else str(comparison))
def compare(
    old: workspace.PathLike,
    new: workspace.PathLike,
    *,
    tolerance: float | None = None,
    storage: str | Sequence[str] | None = None,
) -> Comparison:
    """Set the times, verdicts and errors of two results folders side by side. `passed` is false if `new` has regressed.

    A case is slower if the gap between the 95% intervals of the two winners, of the two defaults, or of the old winner
    on both sides, is more than `tolerance`, a fraction: by default 0.1 for measured times, and 0.01 for modelled ones.
    `storage` is the URL that both were tuned with, or one for each. A URL may also stand in a folder's place.
    """
    tolerance = None if tolerance is None else _TOLERANCE.parse("tolerance", tolerance)
    if not (old and new):
        raise InputError("Name both results folders; one is blank.")
    urls = [storage] if isinstance(storage, str) else list(storage or ())
    if len(urls) > 2:
        raise InputError("Give one storage for both folders, or one for each.")
    old_url, new_url = (urls[0], urls[-1]) if urls else (None, None)
    shared = bool(urls) and old_url == new_url
    (old_name, before), (new_name, after) = _latest(old, old_url, shared), _latest(new, new_url, shared)
    folders = [old_name, new_name]
    if not before.keys() & after.keys():
        firsts = (next(iter(sweeps.values())) for sweeps in (before, after))
        examples = (f"{f} has {s.title} on {s.identity['machine']}" for f, s in zip(folders, firsts, strict=True))
        raise InputError(f"No case was tuned in both folders on the same back end and machine: {'; '.join(examples)}.")
    rows = []
    for key, sweep in (before | after).items():
        pair = before.get(key), after.get(key)
        status, reason = judge(*pair, tolerance)
        old_us, new_us = (side.best.time_us if side and side.best else None for side in pair)
        old_study, new_study = (side.study if side else None for side in pair)
        title = _title(sweep, (before | after).values())
        rows.append(Row(title, sweep.backend, sweep.time_source, status, old_us, new_us, reason, old_study, new_study))
    return Comparison(old_name, new_name, rows)
