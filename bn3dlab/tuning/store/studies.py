"""Writes studies to Optuna's storage, each under a key of all that shapes its times."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState, create_trial

from bn3dlab.calls import tuned_table
from bn3dlab.core.case import Config
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.store import records
from bn3dlab.tuning.store.records import ATTRIBUTE, FORMAT_VERSION, latest, point_key
from bn3dlab.tuning.store.storage import Store
from bn3dlab.tuning.sweep import Retimed, Sweep, Trial

_STATES = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


class StudyWriter:
    """Writes one process's trials to a study that others may be working on too.

    A running trial names its owner, who holds a lock of that name. One whose owner has ended, or has sent no
    heartbeat, becomes FAIL with no result: it does not count, and its point is free again.
    """

    def __init__(self, store: Store, goal: Goal, owner: str) -> None:
        self.store = store
        self.name = goal.study
        self._goal = goal
        self._owner = owner
        self.notes: list[str] = []
        self._study: optuna.Study | None = None
        with store.lock(self.name), suppress(KeyError):
            study = optuna.load_study(study_name=self.name, storage=store.optuna)
            if ATTRIBUTE in study.user_attrs:
                records.to_sweep(store, study)  # refuses a damaged or newer one before anything is written to it
                self._study = study
                study.set_user_attr("used", time.time())

    @property
    def study(self) -> optuna.Study:
        assert self._study
        return self._study

    @property
    def space_size(self) -> int | None:
        """The number of configurations, or None until the study exists."""
        return int(self._study.user_attrs[ATTRIBUTE]["space_size"]) if self._study else None

    def create(self, space_size: int) -> None:
        goal, backend = self._goal, self._goal.backend
        identity = goal.kernels[0].identity()
        fields = records.Header(
            goal.title, goal.fields, identity, backend.time_source, space_size, goal.baseline_label, backend.cache
        )
        header = {"version": FORMAT_VERSION, **msgspec.structs.asdict(fields)}
        with self.store.lock(self.name):
            self._study = optuna.create_study(storage=self.store.optuna, study_name=self.name, load_if_exists=True)
            if ATTRIBUTE not in self._study.user_attrs:
                self.notes += _why_new(self.store, header)
                self._study.set_metric_names([f"time_us ({backend.time_source})"])
                self._study.set_user_attr("used", time.time())
                self._study.set_user_attr(ATTRIBUTE, header)

    def taken(self, limits: Mapping[str, float]) -> list[FrozenTrial]:
        """Returns the finished and the running trials, except those that ran out of time under a shorter limit."""

        def stands(trial: FrozenTrial) -> bool:
            timed_out = trial.user_attrs.get(ATTRIBUTE, {}).get("status") == "timeout"
            return not (timed_out and any(trial.user_attrs["run"][key] < limit for key, limit in limits.items()))

        trials = self.study.get_trials(deepcopy=False)
        ours = [
            t for t in trials if ATTRIBUTE in t.user_attrs or ("owner" in t.user_attrs and not t.state.is_finished())
        ]
        return list(filter(stands, latest(ours)))

    def claim(
        self, config: Config, distributions: dict[str, BaseDistribution], run: dict[str, Any], device: int | None
    ) -> int:
        """Starts a trial and returns its id. It is one transaction, so that no trial lacks its point or its owner."""
        attributes = {"owner": self._owner, "run": run, "device": device}
        template = create_trial(
            state=TrialState.RUNNING, params=config, distributions=distributions, user_attrs=attributes
        )
        storage = self.store.optuna
        trial_id = storage.create_new_trial(storage.get_study_id_from_name(self.name), template)
        storage.record_heartbeat(trial_id)
        return trial_id

    def record(self, trial_id: int, trial: Trial) -> None:
        with suppress(UpdateFinishedTrialError):  # given up after a missed heartbeat; another has its point
            self.store.optuna.set_trial_user_attr(trial_id, ATTRIBUTE, trial.to_dict())
            _close(self.store, trial_id, trial.to_dict())

    def beat(self, trial_ids: Sequence[int]) -> None:
        for trial_id in trial_ids:
            self.store.optuna.record_heartbeat(trial_id)

    def free_abandoned(self) -> None:
        _close_abandoned(self.store, self._owner, own=False)
        if self._study:
            optuna.storages.fail_stale_trials(self._study)

    def replace(self, trials: Sequence[Trial], run: dict[str, Any]) -> None:
        """Stores new results of points that were tried before. The old ones stay in the storage, out of use."""
        replaced = {point_key(trial.config): trial for trial in trials}
        for old in latest(self.study.get_trials(deepcopy=False)):
            if trial := replaced.get(point_key(old.params)):
                self.record(self.claim(trial.config, old.distributions, run, None), trial)

    def times_stored(self, config: Config) -> int:
        return sum(trial.params == config for trial in self.study.get_trials(deepcopy=False))

    def conclude(
        self, sweep: Sweep, roles: dict[str, list[Retimed]], demoted: Sequence[Trial], run: dict[str, Any]
    ) -> Sweep:
        """Stores the final rounds of this state of the study, which others may have added to since."""
        self.replace(demoted, run)
        replaced = {point_key(trial.config): trial for trial in demoted}
        trials = [replaced.get(point_key(trial.config), trial) for trial in sweep.trials]
        times = {role: list(map(asdict, timed)) for role, timed in roles.items()}
        final = {"of": records.trials_digest(trials), **times}
        self.study.set_user_attr("final", final)
        return replace(sweep, trials=trials, **records.roles_of(final))

    def sweep(self) -> Sweep:
        return records.to_sweep(self.store, self.study)


@contextmanager
def open_study(store: Store, goal: Goal) -> Iterator[StudyWriter]:
    owner = uuid.uuid4().hex
    with store.lock(owner, single_use=True):
        writer = StudyWriter(store, goal, owner)
        try:
            yield writer
        except BaseException:
            with suppress(Exception):  # on a full disk this fails too, and is left to the next sweep
                _close_abandoned(store, owner, own=True)
            raise


def _close(store: Store, trial_id: int, result: Mapping[str, Any]) -> None:
    time_us = result.get("time_us")
    state = _STATES.get(result.get("status", ""), TrialState.FAIL)
    store.optuna.set_trial_state_values(trial_id, state, None if time_us is None else [time_us])


def _close_abandoned(store: Store, me: str, own: bool) -> None:
    """Closes ownerless trials in every study: after an edit to the kernel, theirs is never opened again."""
    for trial_id in store.running_trials():
        owner = store.optuna.get_trial(trial_id).user_attrs.get("owner")
        if isinstance(owner, str) and (own if owner == me else store.is_abandoned(owner)):
            with suppress(UpdateFinishedTrialError):
                # Read again: the owner may have stored its result just before it ended.
                _close(store, trial_id, store.optuna.get_trial(trial_id).user_attrs.get(ATTRIBUTE, {}))


def _why_new(store: Store, header: dict[str, Any]) -> list[str]:
    """Returns a note on how a new study differs from the last one of its title, if there is one."""
    for study in reversed(store.optuna.get_all_studies()):
        with suppress(KeyError, TypeError, AttributeError):  # another program's study, or a damaged one
            old = study.user_attrs[ATTRIBUTE]
            if old["version"] != FORMAT_VERSION or old["title"] != header["title"]:
                continue
            before, now = ({**h["case"], **h["identity"]} for h in (old, header))
            if before["backend"] != now["backend"]:
                continue
            was, files = before.pop("sources"), now.pop("sources")
            changes = [f"{name} changed" for name in tuned_table.changed(was, files)]
            if was != files and not changes:
                changes.append("bn3dlab's own checks or timing changed")
            differing = [key for key in now | before if before.get(key) != now.get(key)]
            changes += [f"the {key} was {before.get(key)} and is {now.get(key)}" for key in differing]
            kept = f"The earlier results are kept as {study.study_name!r}."
            return [f"Started afresh, since {'; '.join(changes)}. {kept}"]
    return []
