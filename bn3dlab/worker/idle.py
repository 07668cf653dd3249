"""Keeps workers warm between calls. It imports no numpy, so that a command can start one before its own imports."""

import atexit
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from bn3dlab.worker.process import Worker

_READ_AT_START = ("ASCEND", "LD_", "PYTHON")  # a worker that has loaded its libraries no longer heeds these
_MOST_IDLE_BYTES = 1 << 30


@dataclass
class Warm:
    worker: Worker
    start: object  # what it read when it started
    modules: dict[str, int] = field(default_factory=dict)  # the user's files that it has imported, with their times
    has_run: bool = False


_idle: list[Warm] = []  # one for each thread that has checked at the same time as another
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def close_workers() -> None:
    while _idle:
        _idle.pop().worker.kill()


def changed_at(file: str) -> int:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else 0


def take(environment: Mapping[str, str]) -> Warm:
    """Returns a worker that sees the libraries and modules that a new one would."""
    read = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    start = [*sys.path], read, environment
    try:
        warm = _idle.pop()
    except IndexError:
        return Warm(Worker(environment, shows_output=True), start)
    if warm.start == start and all(changed_at(file) == then for file, then in warm.modules.items()):
        return warm
    warm.worker.kill()
    return take(environment)


def keep(warm: Warm) -> None:
    """Takes a worker back after a call, or ends it if it holds much memory."""
    warm.has_run = True
    if warm.worker.resident_bytes() > _MOST_IDLE_BYTES:
        warm.worker.kill()
    else:
        _idle.append(warm)


def start_ahead(module: str) -> None:
    """Starts the worker of the next call, which imports `module` while the caller goes on."""
    warm = take({})
    warm.worker.preload(module)
    _idle.append(warm)
