"""The sweep: propose, try, store, until the study has its trials."""

import math
import platform
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from bn3dlab import backends, operators, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.calls import tuned_table
from bn3dlab.core import timing
from bn3dlab.core.errors import NoWinner, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.progress import counter, progress_bar
from bn3dlab.tuning import finals, settings
from bn3dlab.tuning.goal import Goal
from bn3dlab.tuning.proposing import Proposer, proposer_for
from bn3dlab.tuning.sampler import DEFAULT_SAMPLER, check_sampler
from bn3dlab.tuning.store import shared_studies, studies
from bn3dlab.tuning.store.records import is_finished
from bn3dlab.tuning.store.storage import HEARTBEAT_SECONDS, Store, locate, open_store
from bn3dlab.tuning.store.studies import StudyKeeper
from bn3dlab.tuning.sweep import Sweep, Trial
from bn3dlab.tuning.trials import Limits, TrialRunner

_POLL_SECONDS = 0.2
_CLEARLY_SLOW = 1.5  # times the best trial so far
_FULL_TRIALS = 8


@recorded(lambda sweep: sweep.faults)
def tune(
    operator: Any,
    *,
    shape: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    backend: str = "auto",
    chip: str | None = None,
    trials: int = 40,
    seed: int = 0,
    results: workspace.PathLike | None = None,
    progress: bool = True,
    storage: str | None = None,
    devices: Sequence[int] | str | None = None,
    sampler: Any = DEFAULT_SAMPLER,
    warm_start: bool | Sequence[Mapping[str, Any]] = True,
    timeout: float = settings.TIMEOUT,
    build_timeout: float = settings.BUILD_TIMEOUT,
    remeasure: bool = False,
    **options: Any,
) -> Sweep:
    """Search the kernel's knobs for one case, and enter the winner in the tuned table.

    `trials` is the study's total: the same call again does no work, and a larger number continues. `storage` is a
    database URL that hosts can share, and `devices` lists the cards, each of which gets a worker. `sampler` is a name
    or one of Optuna's samplers. `warm_start` may list the configurations to try first. The limits are in seconds, for
    one launch and one build. `options` are the operator's own, such as `arithmetic`.
    `remeasure` times the study's trials again, for one that was taken on a busy machine.

    Raises NoWinner if no trial was correct.
    """
    operator = operators.find(operator)
    kernel = backends.kernel_for(operator, operator.case(shape, dtype, layout, **options), backend, chip)
    how: dict[str, Any] = {"storage": storage, "devices": devices, "sampler": sampler, "warm_start": warm_start}
    how["remeasure"] = remeasure
    return search(kernel, trials, seed, results, progress, **how, timeout=timeout, build_timeout=build_timeout)


def search(
    goal: BoundKernel | Goal,
    trials: int,
    seed: int,
    results: workspace.PathLike | None,
    progress: bool,
    *,
    storage: str | None = None,
    devices: Sequence[int] | str | None = None,
    sampler: Any = DEFAULT_SAMPLER,
    warm_start: bool | Sequence[Mapping[str, Any]] = True,
    timeout: float = settings.TIMEOUT,
    build_timeout: float = settings.BUILD_TIMEOUT,
    remeasure: bool = False,
) -> Sweep:
    goal = goal if isinstance(goal, Goal) else Goal(goal)
    kernel, tiler = goal.kernel, goal.tiler
    trials, seed = whole_number("trials", trials, 1), whole_number("seed", seed, 0)
    limits = Limits(settings.seconds("timeout", timeout), settings.seconds("build_timeout", build_timeout))
    method, given = check_sampler(sampler), settings.starts(tiler, warm_start)
    runners = [goal.runner(seed, limits, device) for device in settings.devices(devices)]
    folder = workspace.results_folder(results)
    place = locate(folder, storage)
    tuned_table.read(folder)  # a table that cannot take the winner is refused before the work
    folder.mkdir(parents=True, exist_ok=True)
    run = {
        "seed": seed,
        "sampler": method if isinstance(method, str) else type(method).__name__,
        "warm_start": [],
        "devices": [runner.device for runner in runners if runner.device is not None],
        **asdict(limits),
        "host": platform.node(),
        "versions": settings.versions(kernel),
    }
    notes = [*kernel.notes, *kernel.operator.notes]
    if run["devices"] and runners[0].resources.builds_on:
        notes.append(f"On {kernel.backend.name}, the devices' workers build side by side and take turns on the cores.")

    with ExitStack() as stack:
        store = stack.enter_context(open_store(place))
        keeper = stack.enter_context(studies.open_study(store, goal))
        for runner in runners:
            stack.enter_context(closing(runner))
        keeper.free_abandoned()
        if storage is not None:
            shared_studies.add(folder, keeper.name)
        if remeasure and keeper.space_size is not None:
            for trial in progress_bar([trial for trial in keeper.sweep().trials if trial.time_us], "trial", progress):
                keeper.replace([runners[0].run(trial.config)], run)
        size = keeper.space_size
        if size is None or sum(map(is_finished, keeper.taken(asdict(limits)))) < min(trials, size):
            space = runners[0].space()
            if size is None:
                runners[0].rehearse(space.legal[0] if space.legal else tiler.default)
            keeper.create(space.size)
            listed, budget = [*space.legal, *space.refused], min(trials, space.size)
            first = [config for config in tiler.named if config in listed or not listed]
            first += [trial.config for trial in keeper.sweep().trials if trial.status == "timeout"]
            if given is None and budget > len(first):
                given = goal.warm_starts(runners[0], space, folder, seed)
            run["warm_start"] = given or []
            proposer = proposer_for(tiler, space, first + (given or []), seed, method)
            _fill(store, keeper, runners, proposer, budget, run, progress)
        elif not any((old["seed"], old["sampler"]) == (seed, run["sampler"]) for old in keeper.sweep().runs):
            notes.append(
                "The study already has its trials, from another seed or sampler. Ask for more, or name another results "
                "folder."
            )
        for runner in runners[1:]:
            runner.close()
        # Whoever comes second waits, and then finds the final rounds done.
        with store.lock(f"final {keeper.name}"):
            sweep = keeper.sweep()
            if (remeasure or sweep.best is None) and any(trial.status == "ok" for trial in sweep.trials):
                sweep = keeper.conclude(sweep, *finals.final(runners[0], tiler, sweep.trials), run)
    return _publish(replace(sweep, notes=keeper.notes + notes), goal, folder)


def _fill(
    store: Store,
    keeper: StudyKeeper,
    runners: Sequence[TrialRunner],
    sampler: Proposer,
    budget: int,
    run: dict[str, Any],
    progress: bool,
) -> None:
    """Only this thread touches the storage. Each runner's thread just waits for its worker."""
    limits = asdict(runners[0].limits)
    # A modelled sweep goes in whole rounds, so that its course does not depend on which worker finishes first.
    in_rounds = runners[0].kernel.backend.is_exact
    busy: dict[Future[Trial], tuple[TrialRunner, int]] = {}
    done = sum(map(is_finished, keeper.taken(limits)))
    beat_at = time.monotonic() + HEARTBEAT_SECONDS
    with counter(budget, done, "trial", progress) as bar, ThreadPoolExecutor(len(runners)) as threads:
        try:
            while busy or done < budget:
                working = [runner for runner, _ in busy.values()]
                for runner in [] if in_rounds and busy else [r for r in runners if r not in working]:
                    with store.lock(keeper.name):
                        taken = keeper.taken(limits)
                        if len(taken) >= budget:
                            break
                        config = sampler.propose(taken)
                        trial_id = keeper.claim(config, sampler.distributions, run, runner.device)
                    slow_us = math.inf if config in keeper.goal.tiler.named else _slow_us(taken)
                    busy[threads.submit(runner.run, config, slow_us)] = runner, trial_id
                if not busy:  # the last trials are with other processes, which may yet be killed
                    time.sleep(_POLL_SECONDS)
                ready = wait(busy, _POLL_SECONDS, FIRST_COMPLETED).done
                for future in ready:
                    keeper.record(busy[future][1], future.result())
                    del busy[future]
                if time.monotonic() > beat_at or not (busy or ready):
                    keeper.beat([trial_id for _, trial_id in busy.values()])
                    keeper.free_abandoned()
                    beat_at = time.monotonic() + HEARTBEAT_SECONDS
                if ready or not busy:
                    done = sum(map(is_finished, keeper.taken(limits)))
                    bar.update(min(done, budget) - bar.n)
        except BaseException:
            for runner in runners:
                runner.stopping.set()
            with suppress(Exception):  # the first error is the one to report
                for future, (_, trial_id) in busy.items():
                    if future.exception() is None:
                        keeper.record(trial_id, future.result())
            raise


def _slow_us(taken: Sequence[FrozenTrial]) -> float:
    """The time from which a trial is dropped. The first ones supply the finalists, unless they are costly to time."""
    slow_us = _CLEARLY_SLOW * min((trial.value for trial in taken if trial.value), default=math.inf)
    return slow_us if len(taken) >= _FULL_TRIALS else max(slow_us, timing.BATCH_SECONDS * 1e6)


def _publish(sweep: Sweep, goal: Goal, folder: Path) -> Sweep:
    if sweep.best is None:
        first = sweep.trials[0]
        error = NoWinner(f"No trial of {goal.title} was correct. The first has status {first.status}: {first.reason}")
        error.sweep = sweep
        raise error
    goal.enter(sweep, folder)
    if folder != workspace.results_folder():
        sweep.notes.append(f"Operator calls use this winner when BN3DLAB_RESULTS is {folder}.")
    return sweep
