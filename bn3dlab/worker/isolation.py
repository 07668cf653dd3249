"""Runs a function that judges a kernel in a worker, which stays warm for the next one."""

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from bn3dlab import workspace
from bn3dlab.backends import card
from bn3dlab.core.errors import Bn3dlabError, CheckFailed, DeviceFault, TooLarge, WorkerError
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator, loader
from bn3dlab.operators.fingerprint import is_users
from bn3dlab.worker import idle
from bn3dlab.worker.limits import Limits
from bn3dlab.worker.pickling import pickled
from bn3dlab.worker.process import SET_UP_SECONDS, Worker, WorkerDied, keep_last_frames

P = ParamSpec("P")
R = TypeVar("R")
_BYTES_AN_ELEMENT = 256  # more than a right kernel's tensors, reference and emulation take together
_ADVICE = {
    "crash": "",
    "timeout": " If it is only slow, raise the limit with --timeout SECONDS (timeout= in Python).",
    "memory": " If it needs that much, raise the limit with --memory-limit MIB (memory_limit= in Python).",
}


class KernelDied(CheckFailed):
    """A kernel crashed, or was stopped at a limit."""

    def __init__(self, finding: Finding, backend: str) -> None:
        super().__init__(str(finding) if finding.line else finding.message)
        self.backend = backend  # empty if it died before a launch, in its tiling
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelDied, (self.finding, self.backend)


def isolated(
    limits: Limits,
    function: Callable[Concatenate[Operator, P], R],
    operator: Operator,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> R:
    """Calls a module's function in a worker, as if here. Raises KernelDied if a kernel crashes or passes a limit."""
    call = function, pickled(loader.current(operator)), arguments, keywords
    warm = idle.take(card.environment_for_workers())
    warm.worker.memory_bytes = limits.nbytes
    warm.worker.launch_seconds = limits.seconds
    environment = {**os.environ, **card.environment_for_workers()}
    try:
        doing = f"The worker for {operator.name}"
        answer = warm.worker.call(
            doing, SET_UP_SECONDS + limits.seconds, _run, environment, Path.cwd(), workspace.chosen.get(), *call
        )
    except WorkerDied as death:
        if warm.has_run and death.cause in ("crash", "killed"):  # an earlier kernel may have damaged its memory
            return isolated(limits, function, operator, *arguments, **keywords)
        raise _blame(death, warm.worker, limits) from None
    except BaseException:
        warm.worker.kill()
        raise
    outcome, warned, warm.modules = answer
    if isinstance(outcome, DeviceFault):
        warm.worker.kill()
    else:
        idle.keep(warm)
    for warning in warned:
        warnings.warn(warning, stacklevel=2)
    if isinstance(outcome, Bn3dlabError):
        raise outcome
    result: R = outcome
    return result


def _blame(death: WorkerDied, worker: Worker, limits: Limits) -> Bn3dlabError:
    """Returns KernelDied only where the kernel is at fault. Otherwise nothing has been judged."""
    if death.cause == "killed":
        return WorkerError(f"{death.reason} Another process ended it, as the system does when memory runs out.")
    message = death.reason + _ADVICE[death.cause]
    if death.cause == "memory" and limits.elements * _BYTES_AN_ELEMENT > limits.nbytes:
        return TooLarge(f"A case of {limits.elements:,} elements is too large. {message}")
    # A stray write may bring the worker down only later.
    if not (worker.in_kernel or death.place or (worker.launched_on and death.cause == "crash")):
        return WorkerError(message)
    return KernelDied(Finding(death.cause, *(death.place or ("", 0)), message), worker.launched_on)


@lru_cache(maxsize=1)  # an operator keeps its last reference, which the next check of that case needs again
def _unpickled(operator: bytes) -> Any:
    return pickle.loads(operator)


def _run(
    environment: dict[str, str],
    folder: Path,
    chosen_workspace: Path | None,
    function: Callable[..., Any],
    operator: bytes,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> tuple[Any, list[Warning | str], dict[str, int]]:
    """Runs in the worker. Returns the result or the error, the warnings, and the user's modules that are loaded."""
    if environment != os.environ:
        os.environ.clear()
        os.environ.update(environment)
    os.chdir(folder)
    workspace.chosen.set(chosen_workspace)
    keep_last_frames()  # a tiling function may crash before any launch
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = function(_unpickled(operator), *arguments, **keywords)
        except Bn3dlabError as error:
            outcome = error
        except MemoryError as error:
            outcome = TooLarge(f"Not enough memory. {error}")
    os.chdir("/")  # an idle worker must not keep a folder in use
    files = [str(module.__file__) for module in list(sys.modules.values()) if is_users(module)]
    warned = [each.message if each.category.__module__ == "builtins" else str(each.message) for each in caught]
    return outcome, warned, {file: idle.changed_at(file) for file in files}
