"""The stored form of a study, and reading it back as a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import optuna
from optuna.trial import FrozenTrial

from bn3dlab import workspace
from bn3dlab.calls import tuned_table
from bn3dlab.core.errors import StoreError
from bn3dlab.core.files import check_version
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.store.storage import Store, locate, open_to_read
from bn3dlab.tuning.sweep import Retimed, Sweep, Trial

FORMAT_VERSION = 1
ATTRIBUTE = "bn3dlab"  # a study's header, and a trial's result
_SHARED_FILE = "shared_studies.jsonl"


class Header(msgspec.Struct):
    title: str
    case: dict[str, Any]
    identity: dict[str, Any]
    time_source: str
    space_size: int
    baseline_label: str
    cache: str = ""


class _SharedStudy(msgspec.Struct):
    version: int
    study: str


def _header(stored: Any) -> dict[str, Any]:
    header = msgspec.convert(stored, Header)
    # The first release did not store it, and only its cpu back end timed with a warm cache.
    header.cache = header.cache or ("warm" if header.identity["backend"] == "cpu" else "cold")
    return msgspec.structs.asdict(header)


def is_finished(trial: FrozenTrial) -> bool:
    return ATTRIBUTE in trial.user_attrs


def point_key(config: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    return frozenset(config.items())


def latest(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """Returns each point's last trial, in the place of its first."""
    return list({point_key(trial.params): trial for trial in trials}.values())


def trials_digest(trials: Sequence[Trial]) -> str:
    """Returns a digest of the fields that every release has stored."""
    fields = ("config", "status", "time_us", "reason")
    return digest([{name: getattr(trial, name) for name in fields} for trial in trials])


def roles_of(final: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored final rounds as fields of a Sweep."""
    roles = ("best", "default", "baseline", "finalists")
    timed = {role: msgspec.convert(final.get(role, []), list[Retimed]) for role in roles}
    return {role: each if role == "finalists" else next(iter(each), None) for role, each in timed.items()}


def to_sweep(store: Store, study: optuna.Study) -> Sweep:
    name = f"The study {study.study_name!r} in {store.name}"
    try:
        attributes = study.user_attrs
        check_version(name, attributes[ATTRIBUTE].get("version"), FORMAT_VERSION)
        stored = latest(list(filter(is_finished, study.get_trials(deepcopy=False))))
        trials = [msgspec.convert(trial.user_attrs[ATTRIBUTE], Trial) for trial in stored]
        runs: dict[str, dict[str, Any]] = {}
        for number, trial in enumerate(stored):
            run = trial.user_attrs["run"]
            runs.setdefault(digest(run), {**run, "trials": []})["trials"].append(number)
        final = attributes.get("final", {})
        # A verdict on other trials than the study now has is out of date.
        fields = roles_of(final if final.get("of") == trials_digest(trials) else {})
        fields |= _header(attributes[ATTRIBUTE])
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise StoreError(f"{name} is damaged ({error!r}). Restore it, or delete that study.") from None
    return Sweep(study.study_name, **fields, trials=trials, runs=list(runs.values()))


def load_sweeps(results: workspace.PathLike | None = None, *, storage: str | None = None) -> list[Sweep]:
    """Return every stored sweep, with the one last tuned at the end, whatever kernel or machine it was made with."""
    place = locate(workspace.results_folder(results), storage)
    if isinstance(place, Path) and not place.exists():
        return []
    with open_to_read(place) as store:
        ours = [study for study in store.optuna.get_all_studies() if ATTRIBUTE in study.user_attrs]
        names = [study.study_name for study in sorted(ours, key=lambda study: study.user_attrs.get("used", 0))]
        return [to_sweep(store, optuna.load_study(study_name=name, storage=store.optuna)) for name in names]


def add_shared_study(results: Path, study: str) -> None:
    """Lists a study as this folder's. On a server, those of other folders lie beside it."""
    with (results / _SHARED_FILE).open("ab") as file:
        file.write(msgspec.json.encode(_SharedStudy(FORMAT_VERSION, study)) + b"\n")


def shared_studies(results: Path) -> list[str]:
    """Returns a folder's studies on a server, in the order of their use."""
    file = results / _SHARED_FILE
    try:
        lines = msgspec.json.Decoder(_SharedStudy).decode_lines(file.read_bytes()) if file.exists() else []
    except msgspec.DecodeError as error:
        raise StoreError(f"{file} is damaged ({error}). Restore it, or move it away.") from None
    for line in lines:
        check_version(file, line.version, FORMAT_VERSION)
    # A folder from before there was a list has its winners' alone.
    return [str(entry.get("study")) for entry in tuned_table.read(results).values()] + [line.study for line in lines]
