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
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.retimed import Retimed
from bn3dlab.tuning.store.records import (
    ATTRIBUTE,
    FORMAT_VERSION,
    Header,
    latest,
    point_key,
    roles_of,
    to_sweep,
    trials_digest,
)
from bn3dlab.tuning.store.storage import Store
from bn3dlab.tuning.sweep import Sweep, Trial

_STATES = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


def study_name(goal: Goal) -> str:
    return f"{goal.title} {goal.kernel.backend.name} {digest([goal.fields, goal.kernel.identity()])}"


class StudyKeeper:
    """One process's dealings with a study that others may be working on too.

    A running trial names its owner, who holds a lock of that name. One whose owner has ended, or has sent no
    heartbeat, becomes FAIL with no result: it does not count, and its point is free again.
    """

    def __init__(self, store: Store, goal: Goal, owner: str) -> None:
        self._store, self.goal, self._owner = store, goal, owner
        self.name = study_name(goal)
        self.notes: list[str] = []
        self._study: optuna.Study | None = None
        with store.lock(self.name), suppress(KeyError):
            study = optuna.load_study(study_name=self.name, storage=store.optuna)
            if ATTRIBUTE in study.user_attrs:
                to_sweep(store, study)  # refuses a damaged or newer one before anything is written to it
                self._study = study
                study.set_user_attr("used", time.time())

    @property
    def study(self) -> optuna.Study:
        assert self._study
        return self._study

    @property
    def space_size(self) -> int | None:
        """None until the study exists."""
        return int(self._study.user_attrs[ATTRIBUTE]["space_size"]) if self._study else None

    def create(self, space_size: int) -> None:
        goal, kernel = self.goal, self.goal.kernel
        backend, label = kernel.backend, goal.tiler.baseline_label
        fields = Header(
            goal.title, goal.fields, kernel.identity(), backend.time_source, space_size, label, backend.cache
        )
        header = {"version": FORMAT_VERSION, **msgspec.structs.asdict(fields)}
        with self._store.lock(self.name):
            self._study = optuna.create_study(storage=self._store.optuna, study_name=self.name, load_if_exists=True)
            if ATTRIBUTE not in self._study.user_attrs:
                self.notes += _why_new(self._store, header)
                self._study.set_metric_names([f"time_us ({kernel.backend.time_source})"])
                self._study.set_user_attr("used", time.time())
                self._study.set_user_attr(ATTRIBUTE, header)

    def taken(self, limits: Mapping[str, float]) -> list[FrozenTrial]:
        """The finished and the running trials. One that ran out of time is tried again under a longer limit."""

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
        """In one transaction, so that no trial is ever without its point or its owner. Returns its id."""
        attributes = {"owner": self._owner, "run": run, "device": device}
        template = create_trial(
            state=TrialState.RUNNING, params=config, distributions=distributions, user_attrs=attributes
        )
        storage = self._store.optuna
        trial_id = storage.create_new_trial(storage.get_study_id_from_name(self.name), template)
        storage.record_heartbeat(trial_id)
        return trial_id

    def record(self, trial_id: int, trial: Trial) -> None:
        with suppress(UpdateFinishedTrialError):  # given up after a missed heartbeat; another has its point
            self._store.optuna.set_trial_user_attr(trial_id, ATTRIBUTE, asdict(trial))
            _close(self._store, trial_id, asdict(trial))

    def beat(self, trial_ids: Sequence[int]) -> None:
        for trial_id in trial_ids:
            self._store.optuna.record_heartbeat(trial_id)

    def free_abandoned(self) -> None:
        _close_abandoned(self._store, self._owner, own=False)
        if self._study:
            optuna.storages.fail_stale_trials(self._study)

    def replace(self, trials: Sequence[Trial], run: dict[str, Any]) -> None:
        """Stores new results of points that were tried before. The old ones stay in the storage, out of use."""
        replaced = {point_key(trial.config): trial for trial in trials}
        for old in latest(self.study.get_trials(deepcopy=False)):
            if trial := replaced.get(point_key(old.params)):
                self.record(self.claim(trial.config, old.distributions, run, None), trial)

    def conclude(
        self, sweep: Sweep, roles: dict[str, list[Retimed]], demoted: Sequence[Trial], run: dict[str, Any]
    ) -> Sweep:
        """Stores the final rounds of this state of the study, which others may have added to since."""
        self.replace(demoted, run)
        replaced = {point_key(trial.config): trial for trial in demoted}
        trials = [replaced.get(point_key(trial.config), trial) for trial in sweep.trials]
        final = {"of": trials_digest(trials), **{role: list(map(asdict, timed)) for role, timed in roles.items()}}
        self.study.set_user_attr("final", final)
        return replace(sweep, trials=trials, **roles_of(final))

    def sweep(self) -> Sweep:
        return to_sweep(self._store, self.study)


@contextmanager
def open_study(store: Store, goal: Goal) -> Iterator[StudyKeeper]:
    owner = uuid.uuid4().hex
    with store.lock(owner, single_use=True):
        keeper = StudyKeeper(store, goal, owner)
        try:
            yield keeper
        except BaseException:
            with suppress(Exception):  # on a full disk this fails too, and is left to the next sweep
                _close_abandoned(store, owner, own=True)
            raise


def _close(store: Store, trial_id: int, result: Mapping[str, Any]) -> None:
    time_us = result.get("time_us")
    state = _STATES.get(result.get("status", ""), TrialState.FAIL)
    store.optuna.set_trial_state_values(trial_id, state, None if time_us is None else [time_us])


def _close_abandoned(store: Store, me: str, own: bool) -> None:
    """In every study: after an edit to the kernel, the one that was interrupted is never opened again."""
    for trial_id in store.running_trials():
        owner = store.optuna.get_trial(trial_id).user_attrs.get("owner")
        if isinstance(owner, str) and (own if owner == me else store.is_abandoned(owner)):
            with suppress(UpdateFinishedTrialError):
                # Read again: the owner may have stored its result just before it ended.
                _close(store, trial_id, store.optuna.get_trial(trial_id).user_attrs.get(ATTRIBUTE, {}))


def _why_new(store: Store, header: dict[str, Any]) -> list[str]:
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
            changes += [f"the {k} was {before.get(k)} and is {now[k]}" for k in now if before.get(k) != now[k]]
            return [
                f"Started afresh, since {'; '.join(changes)}. The earlier results are kept as {study.study_name!r}."
            ]
    return []
