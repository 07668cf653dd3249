"""The sweep: propose, try, store, until the study has its trials."""

import math
import platform
import re
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab import operators, workspace
from bn3dlab.backends.base import Backend
from bn3dlab.calls import plans, tuned_table
from bn3dlab.core import timing
from bn3dlab.core.case import Config, config_text
from bn3dlab.core.errors import InputError, InputTypeError, NoWinner, whole_number
from bn3dlab.core.journal import recorded
from bn3dlab.core.progress import counter, progress_bar
from bn3dlab.core.text import counted
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning.finals import run_finals
from bn3dlab.tuning.goal import Found, Goal, on_one_backend
from bn3dlab.tuning.guard import FAILS_ELSEWHERE, WinnerGuard
from bn3dlab.tuning.sampler import DEFAULT_SAMPLER, Sampler, SpaceSampler, sampler_for, sampler_name
from bn3dlab.tuning.screening import Screening
from bn3dlab.tuning.storage import HEARTBEAT_SECONDS, locate
from bn3dlab.tuning.studies import StudyWriter, add_shared_study, open_study
from bn3dlab.tuning.sweep import Sweep, Trial
from bn3dlab.tuning.trials import MEMORY_ADVICE, TrialRunner
from bn3dlab.worker.limits import Limits, memory_bytes, require_fit

_TRIALS, _FOUND_TRIALS = 40, 16  # each of the second kind may take two builds
_MAX_SECONDS = 1e9  # JSON has no infinity
_MAX_DEVICES = 64
_POLL_SECONDS = 0.2
_CLEARLY_SLOW = 1.5  # times the best trial so far
_FULL_TRIALS = 8
_WARM_STARTS = 3  # of each kind
_MODELLED_TRIALS, _MODELLED_SECONDS = 30, 120
_MOST_STORED = 5  # failures of one point: a linker's message names another scratch file each time


@recorded(lambda sweep: sweep.faults or sweep.not_judged)
def tune(
    operator: Any,
    *,
    shape: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    backend: str = "auto",
    chip: str | None = None,
    knobs: Any = None,
    find_knobs: bool = False,
    trials: int | None = None,
    seed: int = 0,
    results: workspace.PathLike | None = None,
    progress: bool = True,
    storage: str | None = None,
    devices: Sequence[int] | str | None = None,
    sampler: Any = DEFAULT_SAMPLER,
    warm_start: bool | Sequence[Mapping[str, Any]] = True,
    timeout: float = 120.0,
    build_timeout: float = 300.0,
    memory_limit: float | None = None,
    remeasure: bool = False,
    baseline: workspace.PathLike | None = None,
    **options: Any,
) -> Sweep:
    """Search the kernel's knobs for one case, and enter the winner in the tuned table.

    `trials` is the study's total, 40 by default: the same call again does no work, and a larger number continues.
    `storage` is a database URL that hosts can share, and `devices` lists the cards, each of which gets a worker.
    `sampler` is a name or one of Optuna's samplers. `warm_start` may list the configurations to try first. The
    timeouts are in seconds, for one launch and one build; `memory_limit` is in MiB, for one worker. `options` are the
    operator's own, such as `arithmetic`. `remeasure` times the study's trials again, for one that was taken on a busy
    machine. The findings that the file `baseline` accepts fail no trial; wrong values always do.

    `knobs` names the only ones to search, or maps them to the values to try. Each may be an integer constant of a
    project's or a Kernel's source. `find_knobs` adds the constants that move the time; `trials` is then 16 by default.

    A winner that changes a constant of the source, or a project's tiling field or macro, must also pass a search of
    other shapes.

    Raises NoWinner if no trial was correct.
    """
    if isinstance(operator, Goal):  # from a joint search or a benchmark, which bind their kernels themselves
        goal = operator
        if options:
            name = goal.fields["operator"]
            raise InputTypeError(f"{min(options)} is neither a keyword of tune nor an option of {name}.")
    else:
        operator = operators.find(operator)
        case = operator.case(shape, dtype, layout, **options)
        require_fit(
            operator, case, memory_bytes(memory_limit)
        )  # before a Kernel draws its inputs to learn their shapes
        goal = Goal(on_one_backend(operator, [case], backend, chip), knobs=knobs, baseline=baseline)
    trials = whole_number("trials", (_FOUND_TRIALS if find_knobs else _TRIALS) if trials is None else trials, 1)
    seed = whole_number("seed", seed, 0)
    timeout = _seconds("timeout", timeout)
    build_timeout = _seconds("build_timeout", build_timeout)
    starts = None if find_knobs else _given_starts(goal, warm_start)
    cards = _devices(devices)
    for kernel in goal.kernels:
        require_fit(kernel.operator, kernel.case, memory_bytes(memory_limit))
    run = {
        "seed": seed,
        "sampler": sampler_name(sampler),
        "warm_start": [],
        "devices": [card for card in cards if card is not None],
        "timeout": timeout,
        "build_timeout": build_timeout,
        "host": platform.node(),
        "versions": _versions(goal.backend),
    }
    folder = workspace.results_folder(results)
    place = locate(folder, storage)
    tuned_table.read(folder)  # a table that cannot take the winner is refused before the work
    folder.mkdir(parents=True, exist_ok=True)
    lead = goal.kernels[0]
    notes = [*lead.notes, *lead.operator.notes]
    if find_knobs:
        screening = Screening(goal, seed, memory_limit, baseline)
        found, changes, said = screening.result(_screen(screening, place, run, memory_limit, remeasure, progress))
        goal = Goal(goal.kernels, goal.weights if goal.is_joint else (), Found(found | (goal.searched or {})), baseline)
        starts = (
            [goal.default | change for change in changes] if warm_start is True else _given_starts(goal, warm_start)
        )
        notes.append(said)
        if others := [name for name in lead.tiler.knobs if name not in (goal.searched or ())]:
            notes.append(f"Not searched, and at their defaults: {', '.join(others)}. --knob NAME adds one.")
    runners = [TrialRunner(goal, seed, timeout, build_timeout, card, memory_limit) for card in cards]
    if goal.known:
        accepted = counted(len(goal.known.marks or ()), "finding")
        notes.append(f"The baseline accepts {accepted}. Mending one may change the times: a race skips a wait.")
    if run["devices"] and runners[0].resources.builds_on:
        notes.append(f"On {goal.backend.name}, the devices' workers build side by side and take turns on the cores.")

    with ExitStack() as stack:
        for runner in runners:
            stack.enter_context(runner)
        writer = stack.enter_context(open_study(place, goal, run))
        if storage is not None:
            add_shared_study(folder, writer.name)
        size = writer.space_size
        if size is not None:
            _run_again(writer, runners[0], remeasure, memory_limit is not None, progress)
        if size is None or _finished(writer.taken()) < min(trials, size):
            space = runners[0].space()
            if size is None:
                runners[0].prebuild(space.legal[0] if space.legal else goal.default)
            notes = writer.create(space.size) + notes
            budget = min(trials, space.size)
            listed = [*space.legal, *space.refused]
            first = [config for config in goal.named if config in listed or not listed]
            first += [trial.config for trial in writer.sweep().trials if trial.status == "timeout"]
            if starts is None and budget > len(first):
                starts = _find_starts(runners[0], space, folder, seed)
            run["warm_start"] = starts or []
            proposer = sampler_for(goal, space, first + (starts or []), seed, sampler)
            _fill(writer, runners, proposer, budget, progress)
        elif not any((old["seed"], old["sampler"]) == (seed, run["sampler"]) for old in writer.sweep().runs):
            advice = "Ask for more, or name another results folder."
            notes.append(f"The study already has its trials, from another seed or sampler. {advice}")
        for runner in runners[1:]:
            runner.close()
        # Whoever comes second waits, and then finds the final rounds done.
        with writer.store.lock(f"final {writer.name}"):
            sweep = writer.sweep()
            if (remeasure or sweep.best is None) and any(trial.status == "ok" for trial in sweep.trials):
                sweep = writer.conclude(sweep, *run_finals(runners[0], sweep.trials))
            guard = WinnerGuard(goal, seed, timeout, memory_limit)
            sweep = guard.settle(sweep, writer, runners[0])
            notes += dict.fromkeys(guard.notes)
    return _publish(replace(sweep, notes=notes, chip=goal.backend.chip, unproven=lead.operator.unproven), goal, folder)


def _screen(
    screening: Screening, place: Any, run: dict[str, Any], memory_limit: float | None, remeasure: bool, progress: bool
) -> list[Trial]:
    """Returns the trials of a screening, and runs those that its study lacks."""
    goal, points = screening.goal, screening.points
    # A fact with another value may well make a loop endless.
    run = run | {"timeout": min(run["timeout"], Limits.of(goal.kernels[0].case.elements).seconds / 3)}
    limits = run["seed"], run["timeout"], run["build_timeout"]
    runners = [TrialRunner(goal, *limits, card, memory_limit) for card in run["devices"] or [None]]
    with ExitStack() as stack:
        for runner in runners:
            stack.enter_context(runner).measures_errors = False
        writer = stack.enter_context(open_study(place, goal, run))
        writer.create(len(points))
        _run_again(writer, runners[0], remeasure, memory_limit is not None, progress)
        _fill(writer, runners[:1], SpaceSampler(points, points), 1, progress=False)
        if not writer.sweep().failed_default:
            taken = [trial.config for trial in writer.taken()]
            screening.prebuild([point for point in points if point not in taken])
            _fill(writer, runners, SpaceSampler(points, points), len(points), progress)
        return writer.sweep().trials


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not float(value) > 0:
        raise InputError(f"{name} must be more than 0 seconds, not {value}.")
    return min(float(value), _MAX_SECONDS)


def _devices(given: Any) -> list[int | None]:
    """Parses cards' numbers, or text such as `0,1,2,3`, `0-3` or `npu:0 npu:1`. None is the current device."""
    if given is None:
        return [None]
    if isinstance(given, str):
        parts = re.split(r"[\s,;]+", given.lower().replace("npu:", "").strip("()[],; "))
        spans = [match for part in parts if (match := re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part))]
        if len(spans) < len(parts) or any(int(span[1]) > int(span[2] or span[1]) for span in spans):
            raise InputError(f"devices must be numbers of cards, such as 0,1,2,3 or 0-3, not {given!r}.")
        given = [n for span in spans for n in range(int(span[1]), int(span[2] or span[1]) + 1)]
    numbers = [whole_number("Each device", n, 0, _MAX_DEVICES - 1) for n in (given if np.iterable(given) else [given])]
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"devices must name at least one card, and none twice, not {numbers}.")
    return [*numbers]


def _given_starts(goal: Goal, given: Any) -> list[Config] | None:
    """Returns the caller's warm starts, or None if they are to be found."""
    if isinstance(given, bool):
        return None if given else []
    if isinstance(given, str | Mapping) or not np.iterable(given):
        raise InputTypeError(f"warm_start must be True, False or a list of configurations, not {given!r}.")
    configs = [goal.complete(config) for config in given]
    for config in configs:
        goal.signatures(config)  # raises, with the reason
    return configs


def _versions(backend: Backend) -> dict[str, str]:
    names = ["bn3dlab", "optuna", "numpy", "ml_dtypes", *backend.packages]
    found = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in names}
    found |= {"python": platform.python_version(), "system": f"{platform.system()} {platform.release()}"}
    return found | {"host_compiler": backend.host_compiler.version}


def _find_starts(runner: TrialRunner, space: Space, results: Path, seed: int) -> list[Config]:
    """Returns the winners of similar tuned cases and, where a model foretells the back end, the model's fastest."""
    goal = runner.goal
    if goal.is_plain:
        winners = tuned_table.nearest(results, goal.kernels[0])[:_WARM_STARTS]
        starts = [{name: winner[name] for name in goal.default} for winner in winners]  # without other constants
        return starts + (_models_fastest(runner, space, starts, seed) if goal.backend.model() else [])
    # The winner nearest to each of the heaviest cases, as far as this search may set its knobs.
    heaviest = sorted(zip(goal.weights, goal.kernels, strict=True), key=lambda pair: -pair[0])[:_WARM_STARTS]
    winners = [winner for _, kernel in heaviest for winner in tuned_table.nearest(results, kernel)[:1]]
    starts = [goal.default | {k: v for k, v in winner.items() if v in goal.values.get(k, ())} for winner in winners]
    return [config for config in starts if goal.allows(config)]


def _models_fastest(runner: TrialRunner, space: Space, starts: list[Config], seed: int) -> list[Config]:
    tiler = runner.goal.kernels[0].tiler
    if space.legal:
        unseen = [name for name, knob in tiler.knobs.items() if not knob.modelled]
        points = [config for config in space.legal if all(config[name] == space.legal[0][name] for name in unseen)]
        space = Space(len(points), points)
    sampler = sampler_for(runner.goal, space, [tiler.default, *starts], seed)
    trials: list[Trial] = []
    deadline = time.monotonic() + _MODELLED_SECONDS
    while len(trials) < min(_MODELLED_TRIALS, space.size) and time.monotonic() < deadline:
        trials.append(runner.model(sampler.propose(trials)))
    ranked = sorted((trial for trial in trials[1:] if trial.time_us), key=lambda trial: trial.time_us or 0)
    return [trial.config for trial in ranked[:_WARM_STARTS]]


def _run_again(
    writer: StudyWriter, runner: TrialRunner, remeasure: bool, has_memory_limit: bool, progress: bool
) -> None:
    """Runs the stored trials again that the machine may have let down and, with `remeasure`, those with a time."""

    def is_due(trial: Trial) -> bool:
        if trial.time_us or trial.reason.startswith(FAILS_ELSEWHERE):
            return remeasure
        return trial.status == "build" or (has_memory_limit and trial.reason.endswith(MEMORY_ADVICE))

    with writer.store.lock(f"again {writer.name}"):
        for old in progress_bar(list(filter(is_due, writer.sweep().trials)), "trial", progress):
            new = runner.run(old.config)
            fails_still = not new.time_us and new.status == old.status
            if not fails_still or (new.reason != old.reason and len(writer.attempts(old.config)) < _MOST_STORED):
                writer.replace(new)


def _fill(writer: StudyWriter, runners: Sequence[TrialRunner], sampler: Sampler, budget: int, progress: bool) -> None:
    """Runs trials until the study has `budget`. Only this thread uses the storage; the others wait for workers."""
    # A modelled sweep goes in whole rounds, so that its course does not depend on which worker finishes first.
    in_rounds = runners[0].goal.backend.is_exact
    busy: dict[Future[Trial], tuple[TrialRunner, int]] = {}
    taken = writer.taken()
    beat_at = time.monotonic() + HEARTBEAT_SECONDS
    with counter(budget, _finished(taken), "trial", progress) as bar, ThreadPoolExecutor(len(runners)) as threads:
        try:
            while True:
                working = [runner for runner, _ in busy.values()]
                for runner in [] if in_rounds and busy else [r for r in runners if r not in working]:
                    with writer.store.lock(writer.name):
                        taken = writer.taken()
                        if len(taken) >= budget:
                            break
                        config = sampler.propose(taken)
                        trial_id = writer.claim(config, sampler.distributions, runner.device)
                    slow_us = math.inf if config in runner.goal.named else _slow_us(taken)
                    busy[threads.submit(runner.run, config, slow_us)] = runner, trial_id
                bar.update(min(_finished(taken), budget) - bar.n)
                if not busy:
                    if _finished(taken) >= budget:
                        return
                    time.sleep(_POLL_SECONDS)  # the last trials are with other processes, which may yet be killed
                ready = wait(busy, _POLL_SECONDS, FIRST_COMPLETED).done
                for future in ready:
                    writer.record(busy[future][1], future.result())
                    del busy[future]
                if time.monotonic() > beat_at or not (busy or ready):
                    for _, trial_id in busy.values():
                        writer.store.optuna.record_heartbeat(trial_id)
                    writer.free_abandoned()
                    beat_at = time.monotonic() + HEARTBEAT_SECONDS
        except BaseException:
            for runner in runners:
                runner.stopping.set()
            with suppress(Exception):  # the first error is the one to report
                for future, (_, trial_id) in busy.items():
                    if future.exception() is None:
                        writer.record(trial_id, future.result())
            raise


def _finished(taken: Sequence[Trial]) -> int:
    return sum(trial.status != "running" for trial in taken)


def _slow_us(taken: Sequence[Trial]) -> float:
    """Returns the time from which a trial is pruned. The first supply the finalists, unless they are slow to time."""
    slow_us = _CLEARLY_SLOW * min((trial.time_us for trial in taken if trial.time_us), default=math.inf)
    return slow_us if len(taken) >= _FULL_TRIALS else max(slow_us, timing.BATCH_SECONDS * 1e6)


def _publish(sweep: Sweep, goal: Goal, folder: Path) -> Sweep:
    """Enters the winner in the tuned table for each case, or raises NoWinner."""
    if sweep.best is None:
        first = sweep.trials[0]
        error = NoWinner(f"No trial of {goal.title} was correct. The first has status {first.status}: {first.reason}")
        error.sweep = sweep
        raise error
    entries = tuned_table.read(folder)
    for kernel, best in zip(goal.kernels, sweep.best.parts or [sweep.best], strict=True):
        earlier = entries.get(tuned_table.key(kernel), {})
        was_tuned_alone = not goal.is_plain and earlier.get("study") == Goal([kernel]).study
        if was_tuned_alone and earlier["config"] != best.config and earlier.get("time_us", math.inf) < best.time_us:
            kept = f"{earlier['time_us']:.1f} µs with {config_text(earlier['config'])}"
            sweep.notes.append(f"An earlier sweep's winner of {kernel.case} is faster, so it stays in use: {kept}.")
        else:
            winner = {"config": best.config, "time_us": best.time_us, "time_source": sweep.time_source}
            tuned_table.record(folder, kernel, {**winner, "study": sweep.study})
    plans.refresh()
    if folder != workspace.results_folder():
        sweep.notes.append(f"Operator calls use this winner when BN3DLAB_RESULTS is {folder}.")
    return sweep
