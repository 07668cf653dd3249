"""Keeps studies in Optuna's storage, each under a key of all that shapes its times, and reads them back as sweeps."""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution
from sqlalchemy.engine import URL

from bn3dlab import workspace
from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Config
from bn3dlab.core.errors import StoreError
from bn3dlab.core.files import check_version
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.storage import Store, locate, open_store, open_to_read
from bn3dlab.tuning.sweep import Retimed, Sweep, Trial

FORMAT_VERSION = 1
SCREENING = "Screening of "  # starts the name of a study that finds the knobs for another, and has no winner
_ATTRIBUTE = "bn3dlab"  # a study's header, and a trial's result
_SHARED_FILE = "shared_studies.jsonl"
_STATES = {"ok": "COMPLETE", "pruned": "PRUNED"}  # Optuna's. Any other status is its FAIL.


def _config(trial: Mapping[str, Any]) -> Config:
    """Returns the point of a stored trial, which is in its result once it has one."""
    return dict(trial.get(_ATTRIBUTE, trial)["config"])


def _latest(trials: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Returns each point's last trial, in the place of its first."""
    return list({frozenset(_config(trial).items()): trial for trial in trials}.values())


def _trials_digest(trials: Sequence[Trial]) -> str:
    """Returns a digest of the fields that every release has stored."""
    fields = ("config", "status", "time_us", "reason")
    return digest([{name: getattr(trial, name) for name in fields} for trial in trials])


def _roles(final: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored final rounds as fields of a Sweep."""
    roles = ("best", "default", "baseline", "finalists")
    timed = {role: msgspec.convert(final.get(role, []), list[Retimed]) for role in roles}
    return {role: each if role == "finalists" else next(iter(each), None) for role, each in timed.items()}


def _to_sweep(store: Store, study: str, attributes: Mapping[str, Any]) -> Sweep:
    name = f"The study {study!r} in {store.name}"
    try:
        header, final = attributes[_ATTRIBUTE], attributes.get("final", {})
        check_version(name, header.get("version"), FORMAT_VERSION)
        stored = _latest(trial for trial in store.trials(study).values() if _ATTRIBUTE in trial)
        trials = [msgspec.convert(trial[_ATTRIBUTE], Trial) for trial in stored]
        runs: dict[str, dict[str, Any]] = {}
        for number, trial in enumerate(stored):
            runs.setdefault(digest(trial["run"]), {**trial["run"], "trials": []})["trials"].append(number)
        # The first release did not store it, and only its cpu back end timed with a warm cache.
        cache = "warm" if header["identity"]["backend"] == "cpu" else "cold"
        # Nor did earlier ones store the chip, which the emulator's machine names.
        chip = header["identity"]["machine"].partition("emulated ")[2] or None
        fields = {"cache": cache, "chip": chip, **header}
        fields |= {"study": study, "trials": trials, "runs": list(runs.values())}
        # A verdict on other trials than the study now has is out of date.
        return msgspec.convert(fields | _roles(final if final.get("of") == _trials_digest(trials) else {}), Sweep)
    except (KeyError, TypeError, AttributeError, ValueError, msgspec.ValidationError) as error:
        raise StoreError(f"{name} is damaged ({error!r}). Restore it, or delete that study.") from None


def load_sweeps(results: workspace.PathLike | None = None, *, storage: str | None = None) -> list[Sweep]:
    """Return every stored sweep, with the one last tuned at the end, whatever kernel or machine it was made with."""
    place = locate(workspace.results_folder(results), storage)
    if isinstance(place, Path) and not place.exists():
        return []
    with open_to_read(place) as store:
        studies = store.studies()
        ours = [name for name, attributes in studies.items() if _ATTRIBUTE in attributes]
        ours.sort(key=lambda name: studies[name].get("used", 0))
        return [_to_sweep(store, name, studies[name]) for name in ours if not name.startswith(SCREENING)]


class _SharedStudy(msgspec.Struct):
    version: int
    study: str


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


class StudyWriter:
    """Writes one process's trials to a study that others may be working on too. Each is stored with `run`.

    A running trial names its owner, who holds a lock of that name. One whose owner has ended, or has sent no
    heartbeat, becomes FAIL with no result: it does not count, and its point is free again.
    """

    def __init__(self, store: Store, goal: Goal, run: dict[str, Any]) -> None:
        self.store = store
        self.name = goal.study
        self.run = run
        self.owner = uuid.uuid4().hex
        self.space_size: int | None = None  # until the study exists
        self._goal = goal
        self._trials: dict[int, dict[str, Any]] = {}  # as last read
        if _ATTRIBUTE in store.studies().get(self.name, {}):
            with store.lock(self.name):
                self._study = optuna.load_study(study_name=self.name, storage=store.optuna)
                self.space_size = self.sweep().space_size  # refuses a damaged or newer one before any write
                self._study.set_user_attr("used", time.time())

    def create(self, space_size: int) -> list[str]:
        """Starts the study, unless it exists. Returns a note if it follows another of its title."""
        goal = self._goal
        header = {
            "version": FORMAT_VERSION,
            "title": goal.title,
            "case": goal.fields,
            "identity": goal.kernels[0].identity(),
            "time_source": goal.backend.time_source,
            "space_size": space_size,
            "baseline_label": goal.baseline_label,
            "cache": goal.backend.cache,
            "chip": goal.backend.chip,
            "unproven": goal.kernels[0].operator.unproven,
        }
        with self.store.lock(self.name):
            self._study = optuna.create_study(storage=self.store.optuna, study_name=self.name, load_if_exists=True)
            self.space_size = space_size
            if _ATTRIBUTE in self._study.user_attrs:
                return []
            notes = _why_new(self.store, header)
            self._study.set_metric_names([f"time_us ({goal.backend.time_source})"])
            self._study.set_user_attr("used", time.time())
            self._study.set_user_attr(_ATTRIBUTE, header)
            return notes

    def _stored(self) -> dict[int, dict[str, Any]]:
        """Returns the trials by their ids. A finished one never changes, so it is read only once."""
        running = (trial_id for trial_id, trial in self._trials.items() if trial["state"] == "RUNNING")
        self._trials |= self.store.trials(self.name, min(running, default=max(self._trials, default=-1) + 1))
        return self._trials

    def taken(self) -> list[Trial]:
        """Returns the finished and the running trials, except those that ran out of time under a shorter limit."""
        ours = (t for t in self._stored().values() if _ATTRIBUTE in t or ("config" in t and t["state"] == "RUNNING"))
        taken = []
        for trial in _latest(ours):
            result, then = trial.get(_ATTRIBUTE, {}), trial["run"]
            status = result.get("status", "running")
            if status != "timeout" or all(then[limit] >= self.run[limit] for limit in ("timeout", "build_timeout")):
                taken.append(Trial(_config(trial), status, result.get("time_us")))
        return taken

    def claim(self, config: Config, distributions: dict[str, BaseDistribution], device: int | None) -> int:
        """Starts a trial and returns its id. The caller holds the lock of the study's name."""
        attributes = {"owner": self.owner, "config": config, "run": self.run, "device": device}
        return self.store.start_trial(self._study_id, config, distributions, attributes)

    @cached_property
    def _study_id(self) -> int:
        return self.store.optuna.get_study_id_from_name(self.name)

    def record(self, trial_id: int, trial: Trial) -> None:
        self.store.end_trial(trial_id, _STATES.get(trial.status, "FAIL"), trial.time_us, {_ATTRIBUTE: trial.to_dict()})

    def free_abandoned(self, own: bool = False) -> None:
        """Closes ownerless trials in every study: after an edit to the kernel, theirs is never opened again."""
        for trial_id, owner in self.store.running_trials():
            if isinstance(owner, str) and (own if owner == self.owner else self.store.is_abandoned(owner)):
                self.store.end_trial(trial_id, "FAIL", None, {})
        if self.space_size is not None:
            optuna.storages.fail_stale_trials(self._study)

    def attempts(self, config: Config) -> list[int]:
        """Returns the ids of a point's finished trials."""
        return [number for number, trial in self._stored().items() if _ATTRIBUTE in trial and _config(trial) == config]

    def replace(self, trial: Trial) -> None:
        """Stores a new result of a point, if that was tried before. The old ones stay in the storage, out of use."""
        if earlier := self.attempts(trial.config):
            distributions = self.store.optuna.get_trial(earlier[-1]).distributions
            with self.store.lock(self.name):
                self.record(self.claim(trial.config, distributions, None), trial)

    def conclude(self, sweep: Sweep, roles: dict[str, list[Retimed]], demoted: Sequence[Trial]) -> Sweep:
        """Stores the final rounds of this state of the study, which others may have added to since."""
        trials = sweep.trials
        for failed in demoted:
            self.replace(failed)
            trials = [failed if trial.config == failed.config else trial for trial in trials]
        times = {role: list(map(asdict, timed)) for role, timed in roles.items()}
        self._study.set_user_attr("final", {"of": _trials_digest(trials), **times})
        return replace(sweep, trials=trials, **_roles(times))

    def sweep(self) -> Sweep:
        return _to_sweep(self.store, self.name, self._study.user_attrs)


@contextmanager
def open_study(place: Path | URL, goal: Goal, run: dict[str, Any]) -> Iterator[StudyWriter]:
    """Opens a goal's study for writing, and frees the points that were left running."""
    with open_store(place) as store:
        # Optuna needs these to start a study, and they load while the worker lists the space.
        threading.Thread(target=lambda: [*map(import_module, ["sqlalchemy.orm", "alembic.command"])]).start()
        writer = StudyWriter(store, goal, run)
        with store.lock(writer.owner, single_use=True):
            try:
                writer.free_abandoned()
                yield writer
            except BaseException:
                with suppress(Exception):  # on a full disk this fails too, and is left to the next sweep
                    writer.free_abandoned(own=True)
                raise


def _why_new(store: Store, header: dict[str, Any]) -> list[str]:
    """Returns a note on how a new study differs from the last one of its title, if there is one."""
    for study, attributes in reversed(store.studies().items()):
        with suppress(KeyError, TypeError, AttributeError):  # another program's study, or a damaged one
            old = attributes[_ATTRIBUTE]
            if old["version"] != FORMAT_VERSION or old["title"] != header["title"]:
                continue
            before, now = ({**h["case"], **h["identity"]} for h in (old, header))
            if any(before.get(key) != now.get(key) for key in ("backend", "knobs")):  # another search
                continue
            was, files = before.pop("sources"), now.pop("sources")
            changes = [f"{name} changed" for name in tuned_table.changed(was, files)]
            if was != files and not changes:
                changes.append("bn3dlab's own checks or timing changed")
            differing = [key for key in now | before if before.get(key) != now.get(key)]
            changes += [f"the {key} was {before.get(key)} and is {now.get(key)}" for key in differing]
            kept = f"The earlier results are kept as {study!r}."
            return [f"Started afresh, since {'; '.join(changes)}. {kept}"]
    return []
