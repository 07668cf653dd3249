"""Makes all the sweeps on a host take turns on its cores and cards, whatever their user or results folder."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PATIENCE_SECONDS = 120


def _open(name: str) -> int:
    # Not TMPDIR, which batch systems set for each job.
    folder = os.environ.get("BN3DLAB_LOCKS") or ("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
    file = Path(folder, f"bn3dlab-{name}.lock")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            file.touch(exist_ok=False)
            file.chmod(0o444)
    # Read-only, which is enough for flock and is all that another user's file allows.
    return os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


@contextmanager
def turn(names: Sequence[str], alone: bool, check_stop: Callable[[], None]) -> Iterator[None]:
    """Every caller lists the names in one order, so that no two wait for each other."""
    with ExitStack() as stack:
        warn_at = time.monotonic() + _PATIENCE_SECONDS
        for name in names:
            stack.callback(os.close, descriptor := _open(name))
            while not _take(descriptor, alone):
                check_stop()
                time.sleep(0.005)
                if time.monotonic() > warn_at:
                    logging.getLogger("bn3dlab").warning("Waiting for another sweep, which is using %s.", name)
                    warn_at = float("inf")
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing would leave it with a forked child
        yield


def _take(descriptor: int, alone: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
