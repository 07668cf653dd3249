"""A process that runs kernels and can be killed. It imports neither Optuna nor the caller's script."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar, cast

from bn3dlab.core.errors import BackendError, Bn3dlabError

R = TypeVar("R")
_START = "import sys; sys.path[:] = sys.argv[3:]; from bn3dlab.worker.process import serve; serve()"
_KEPT_OUTPUT_BYTES = 1500
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class WorkerDied(Exception):
    """The process ended, or was ended, before it answered."""

    def __init__(self, status: str, reason: str, from_outside: bool = False) -> None:
        super().__init__(reason)
        self.status, self.from_outside = status, from_outside


class Worker:
    def __init__(self, environment: Mapping[str, str], check_stop: Callable[[], None]) -> None:
        self._check_stop = check_stop
        self._connection, far = Pipe()
        with far:
            arguments = [str(far.fileno()), str(os.getpid()), *map(str, sys.path)]
            # In a session of its own, so that one signal ends its compilers too, and Ctrl-C reaches only the caller.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[far.fileno()],
                start_new_session=True,
                # Untranslated, so that a compiler's report of a full disk is recognised.
                env={**os.environ, "LANGUAGE": "C", "OPENBLAS_NUM_THREADS": "1", **environment},
            )
        assert self._process.stdout
        self._output = self._process.stdout.fileno()
        os.set_blocking(self._output, False)
        self._printed = b""

    def call(self, doing: str, limit: float, function: Callable[..., R], *arguments: Any) -> R:
        """Calls a module's function in the worker, and raises what that raises. `limit` is in seconds."""
        deadline, self._printed = time.monotonic() + limit, b""
        try:
            self._connection.send((function, arguments))
            while self._connection not in wait([self._connection, self._output], 0.05):
                self._read_output()
                self._check_stop()
                # The second look is for a caller that was suspended while the answer came.
                if time.monotonic() > deadline and not self._connection.poll():
                    raise WorkerDied("timeout", f"{doing} took longer than the limit of {limit:.3g} s.")
            error, result = self._connection.recv()
        except (EOFError, ConnectionError):
            self._read_output()
            code = self.kill()
            how = f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
            printed = self._printed.decode(errors="replace").replace("\0", "").strip()
            raise WorkerDied("crash", f"{doing}: the worker {how}.\n{printed}".strip(), code in _FROM_OUTSIDE) from None
        except BaseException:
            self.kill()
            raise
        self._read_output()
        if error:
            raise error
        return cast(R, result)

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            self._printed = (self._printed + os.read(self._output, 1 << 20))[-_KEPT_OUTPUT_BYTES:]

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def kill(self) -> int:
        if self.alive:
            # Before the wait, while no other process can have this number.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._connection.close()
            with self._process:  # closes the pipes, and waits
                pass
        return self._process.returncode


def serve() -> None:
    """The worker's side: answers calls until the caller ends, however it does."""
    connection, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(connection.fileno(), False)

    def follow_parent() -> None:
        # Runs even while a kernel hangs, since ctypes releases the GIL. A fork of the parent may keep the pipe open.
        while not select.select([sys.stdin], [], [], 1)[0] and os.getppid() == parent:
            pass
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            answer: tuple[Exception | None, Any]
            try:
                answer = None, function(*arguments)
            except (Bn3dlabError, OSError) as error:
                answer = error, None
            except MemoryError as error:
                answer = MemoryError(str(error)), None
            except Exception:
                answer = BackendError(f"The worker failed:\n{traceback.format_exc()}"), None
            connection.send(answer)
