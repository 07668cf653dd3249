"""Runs a program under limits, passes its output on as it comes, and leaves no process behind."""

import codecs
import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bn3dlab.core.errors import InputError
from bn3dlab.core.text import MIB

Echo = Callable[[str, bool], None]  # takes the text, and whether it is standard error's
_POLL_S = 0.05


@dataclass(frozen=True)
class Limits:
    time_s: float = 120
    memory_mib: float = 8192  # resident; watched only where there is a /proc
    output_mib: float = 16  # standard output and standard error together

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise InputError(f"The limit {name} must be above 0, not {value}.")


@dataclass(frozen=True)
class Ending:
    exit_code: int  # negative for a signal
    stdout: str
    stderr: str
    limit: str | None  # a sentence that names the limit that stopped it


def _resident_bytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    except OSError:
        return 0


def _passed(limits: Limits, seconds: float, pid: int, printed: int) -> str | None:
    if printed > limits.output_mib * MIB:
        return f"the output limit of {limits.output_mib:g} MiB. --output-limit raises it."
    if seconds > limits.time_s:
        return f"the time limit of {limits.time_s:g} s. --time-limit raises it."
    if _resident_bytes(pid) > limits.memory_mib * MIB:
        return f"the memory limit of {limits.memory_mib:g} MiB. --memory-limit raises it."
    return None


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _follow(process: subprocess.Popen[bytes], limits: Limits, echo: Echo | None) -> Ending:
    start, printed, limit = time.monotonic(), 0, None
    texts: tuple[list[str], list[str]] = [], []
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in texts]
    with selectors.DefaultSelector() as selector:
        for index, pipe in enumerate((process.stdout, process.stderr)):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, index)
        while limit is None:
            ended = process.poll() is not None
            if ended:
                _kill_group(process)  # a child would hold the pipes open
            ready = selector.select(0 if ended else _POLL_S if selector.get_map() else _POLL_S / 50)
            if ended and not ready:
                break
            for key, _ in ready:
                if not (chunk := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fd)
                printed += len(chunk)
                texts[key.data].append(decoders[key.data].decode(chunk, final=not chunk))
                if echo:
                    echo(texts[key.data][-1], bool(key.data))
            limit = _passed(limits, 0 if ended else time.monotonic() - start, process.pid, printed)
    _kill_group(process)
    return Ending(process.wait(), "".join(texts[0]), "".join(texts[1]), limit and f"The program was stopped at {limit}")


def run(command: Sequence[str | Path], environment: Mapping[str, str], limits: Limits, echo: Echo | None) -> Ending:
    """Runs the program to its end or a limit. It watches a pipe that closes when this process dies, even by SIGKILL."""
    watched, held = os.pipe()
    try:
        with subprocess.Popen(
            command,
            env={**os.environ, **environment, "BN3DLAB_EMULATOR_LIFELINE": str(watched)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[watched],
            start_new_session=True,
        ) as process:
            try:
                return _follow(process, limits, echo)
            finally:
                _kill_group(process)
    finally:
        os.close(watched)
        os.close(held)
