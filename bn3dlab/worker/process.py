"""A process that runs kernels and can be killed. It imports neither Optuna nor the caller's script."""

import codecs
import gc
import math
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import psutil

from bn3dlab import workspace
from bn3dlab.core import progress
from bn3dlab.core.errors import BackendError, Bn3dlabError
from bn3dlab.core.text import MIB, size_text
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import host_compiler
from bn3dlab.toolchain.source_lines import last_line

R = TypeVar("R")
SET_UP_SECONDS = 600  # for a step that launches no kernel
_START = "import sys; sys.path[:] = sys.argv[4:]; from bn3dlab.worker.process import serve; serve()"
GC_THRESHOLD = 50_000  # objects; at Python's 700, a tenth of a short process goes to collecting after its imports
# glibc hands numpy's temporaries back to the system, and faulting them in again takes a third of a large check.
_KEEP_FREED = {"MALLOC_MMAP_THRESHOLD_": str(4 * MIB), "MALLOC_TRIM_THRESHOLD_": str(32 * MIB)}
_POLL_SECONDS = 0.05
_KEPT_OUTPUT = 1500  # characters
_MOST_SHOWN = MIB  # characters of one call's output: a kernel that prints without end would choke a notebook
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class WorkerDied(Exception):
    """The worker ended, or was ended, before it answered."""

    def __init__(self, cause: str, reason: str, place: tuple[str, int] | None, printed: str = "") -> None:
        where = f" The kernel's last line was {place[0]}:{place[1]}." if place else ""
        super().__init__(f"{reason}{where}\n{printed}".strip())
        self.cause = cause  # "crash", "timeout", "memory", or "killed" from outside
        self.reason = reason
        self.place = place
        self.status = "timeout" if cause == "timeout" else "crash"  # of a trial
        self.from_outside = cause == "killed"


class Worker:
    """The caller's end of the process. With `shows_output`, what the worker prints is printed here."""

    def __init__(
        self, environment: Mapping[str, str], check_stop: Callable[[], None] = lambda: None, shows_output: bool = False
    ) -> None:
        self.memory_bytes = math.inf  # the limit
        self.launch_seconds: float | None = None  # if set, each launch has this limit, and restarts the call's own
        self._check_stop = check_stop
        self._shows_output = shows_output
        self._frames = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        self._connection, far = Pipe()
        with far:
            descriptors = [far.fileno(), self._frames.fileno()]
            # In a session of its own, so that one signal ends its compilers too, and Ctrl-C reaches only the caller.
            # Unbuffered, so that a kernel's last printf survives its crash.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *map(str, [*descriptors, os.getpid(), *sys.path])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,
                env={**_KEEP_FREED, **os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", **environment},
            )
        assert self._process.stdout and self._process.stderr
        self._streams = {self._process.stdout.fileno(): "stdout", self._process.stderr.fileno(): "stderr"}
        self._decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in self._streams}
        for pipe in self._streams:
            os.set_blocking(pipe, False)

    def preload(self, module: str) -> None:
        """Has the worker import a module, and does not wait for that."""
        with suppress(ConnectionError):  # the next call reports its death
            self._connection.send(module)

    def call(self, doing: str, limit: float, function: Callable[..., R], *arguments: Any) -> R:
        """Calls a module's function in the worker, and raises what that raises. `limit` is in seconds."""
        request = pickle.dumps((function, arguments), protocol=5)
        self._printed = ""
        self._shown = 0
        self.in_kernel = False
        self.launched_on = ""  # the back end of this call's last launch
        try:
            self._connection.send_bytes(request)
            answer: tuple[Exception | None, R] = self._await_answer(doing, limit)
            self._read_output()
        except (EOFError, ConnectionError):
            raise self._death(doing) from None
        except BaseException:
            self.kill()
            raise
        error, result = answer
        if error:
            raise error
        return result

    def _await_answer(self, doing: str, limit: float) -> Any:
        allowed = limit
        started = time.monotonic()
        while True:
            if self._connection in wait([self._connection, *self._streams], _POLL_SECONDS):
                message = self._connection.recv()
                if not isinstance(message, str):
                    return message
                self.in_kernel = bool(message)
                self.launched_on = message or self.launched_on
                if self.launch_seconds is not None:
                    allowed = self.launch_seconds if self.in_kernel else limit
                    started = time.monotonic()
                continue
            self._read_output()
            self._check_stop()
            # The second look is for a caller that was suspended while the answer came.
            if time.monotonic() - started > allowed and not self._connection.poll():
                raise self._stop("timeout", f"{self._subject(doing)} took longer than the limit of {allowed:.5g} s.")
            if self.resident_bytes() > self.memory_bytes:
                used = f"took more memory than the limit of {size_text(self.memory_bytes)}"
                raise self._stop("memory", f"{self._subject(doing)} {used}.")

    def _subject(self, doing: str) -> str:
        return "The kernel" if self.in_kernel and self.launch_seconds is not None else doing

    def resident_bytes(self) -> int:
        """Returns the memory that the worker holds, less that of mapped files, which the system can take back."""
        memory = psutil.Process(self._process.pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _read_output(self) -> None:
        for pipe, stream in self._streams.items():
            with suppress(BlockingIOError):
                text = self._decoders[pipe].decode(os.read(pipe, MIB))
                self._printed = (self._printed + text)[-_KEPT_OUTPUT:]
                if self._shows_output and text and self._shown < _MOST_SHOWN:
                    self._shown += len(text)
                    cut = "\n(The rest of the output is left out.)\n" if self._shown >= _MOST_SHOWN else ""
                    print(text + cut, end="", file=getattr(sys, stream), flush=True)

    def _stop(self, cause: str, reason: str) -> WorkerDied:
        """Ends the worker by a signal on which it writes its call stack."""
        os.kill(self._process.pid, signal.SIGUSR2)
        wait([self._connection], 3)
        return WorkerDied(cause, reason, self._last_line())

    def _death(self, doing: str) -> WorkerDied:
        self._read_output()
        place = self._last_line()
        code = self.kill()
        how = f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
        printed = "" if self._shows_output else self._printed.replace("\0", "").strip()
        cause = "killed" if code in _FROM_OUTSIDE else "crash"
        if self.launched_on and not self.in_kernel:
            how += " after the launch, as when a kernel has written outside its tensors"
        return WorkerDied(cause, f"{self._subject(doing)} {how}.", place, printed)

    def _last_line(self) -> tuple[str, int] | None:
        self._frames.seek(0)
        return last_line(self._frames.read())

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def kill(self) -> int:
        """Ends the worker and all that it started, and returns its exit status."""
        if self.alive:
            # Before the wait, while no other process can have this number.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._connection.close()
            self._frames.close()
            with self._process:  # closes the pipes, and waits
                pass
        return self._process.returncode


def serve() -> None:
    """Runs in the worker, and answers calls until the caller ends, however it does."""
    pipe, _, parent = map(int, sys.argv[1:4])
    connection = Connection(pipe)
    os.set_inheritable(pipe, False)
    gc.set_threshold(GC_THRESHOLD)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is a verdict, and should leave no gigabytes behind

    def follow_parent() -> None:
        # Runs even while a kernel hangs, since ctypes releases the GIL. A fork of the parent may keep the pipe open.
        while not select.select([sys.stdin], [], [], 1)[0] and os.getppid() == parent:
            pass
        os.killpg(0, signal.SIGKILL)

    def announce(backend: str) -> None:
        keep_last_frames()
        connection.send(backend)

    threading.Thread(target=follow_parent, daemon=True).start()
    progress.launch_listeners.append(announce)
    with suppress(EOFError, ConnectionError):
        while True:
            if isinstance(request := connection.recv(), str):
                import_module(request)
            else:
                connection.send(_answer(*request))


@cache
def keep_last_frames() -> None:
    """Makes the worker write its call stack for the caller when a signal ends it."""
    with suppress(BackendError):  # a broken compiler is reported by the build that needs it
        source = workspace.NATIVE / "runtime/last_frames.cpp"
        build.load(host_compiler(), source, {}).bn3dlab_keep_last_frames(int(sys.argv[2]))


def _answer(function: Callable[..., R], arguments: tuple[Any, ...]) -> tuple[Exception | None, R | None]:
    try:
        return None, function(*arguments)
    except (Bn3dlabError, OSError) as error:
        return error, None
    except MemoryError as error:
        return MemoryError(str(error)), None
    except Exception:
        return BackendError(f"The worker failed:\n{traceback.format_exc()}"), None
