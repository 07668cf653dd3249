"""What the measurements share: a stopwatch, an empty build cache, and commands run as a user types them."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import click


def seconds(work: Callable[[], object]) -> float:
    """Returns the wall-clock time of one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def scratch() -> Iterator[Path]:
    """Yields an empty folder, whose cache/ and results/ stand in for the user's, in subprocesses too."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, BN3DLAB_CACHE=f"{folder}/cache", BN3DLAB_RESULTS=f"{folder}/results"),
    ):
        yield Path(folder)


def time_commands(commands: Sequence[Sequence[str]], folder: Path) -> tuple[float, bool]:
    """Runs bn3dlab's commands in a folder. Returns their seconds, and whether the last one's verdict was a pass."""
    environment = {**os.environ, "BN3DLAB_WORKSPACE": ""}
    start = time.perf_counter()
    for arguments in commands:
        command = [sys.executable, "-m", "bn3dlab", *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            raise click.UsageError(done.stderr.strip())
    return time.perf_counter() - start, done.returncode == 0
