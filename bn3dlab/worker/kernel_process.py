"""The caller's side of a worker that tries configurations of a kernel, one step at a time."""

from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec, TypeVar

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.errors import BackendError
from bn3dlab.operators.tiler import SOURCES_CHANGED
from bn3dlab.toolchain import cann
from bn3dlab.worker.executor import Executor, open_case, run_step
from bn3dlab.worker.limits import memory_bytes
from bn3dlab.worker.pickling import pickled
from bn3dlab.worker.process import SET_UP_SECONDS as SET_UP_SECONDS
from bn3dlab.worker.process import Worker

P = ParamSpec("P")
R = TypeVar("R")
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # the cores are for the timed kernel


class KernelProcess:
    """Starts its worker when first needed, and anew after that has died or been closed."""

    def __init__(
        self,
        environment: Mapping[str, str] = {},
        check_stop: Callable[[], None] = lambda: None,
        memory_limit: float | None = None,
    ) -> None:
        self._environment = {**_ENVIRONMENT, **environment}
        self._memory_bytes = memory_bytes(memory_limit)
        self._check_stop = check_stop
        self._worker: Worker | None = None
        self._opened: BoundKernel | None = None
        self._operator = b""

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    def start(self, module: str = __name__) -> Worker:
        """Starts the worker unless it runs, and does not wait while it imports `module`."""
        if self._worker is None or not self._worker.alive:
            self._check_stop()
            self._worker = Worker(self._environment, self._check_stop)
            self._worker.memory_bytes = self._memory_bytes
            self._worker.preload(module)
            self._opened = None
        return self._worker

    def open(self, kernel: BoundKernel) -> Worker:
        """Makes the worker ready for steps on this kernel. Nothing here is any one configuration's fault."""
        worker = self.start()
        if self._opened is not kernel:
            self._operator = self._operator or pickled(kernel.operator)
            opening = self._operator, kernel.case, kernel.backend.name, kernel.backend.chip
            found = worker.call("Opening the kernel", SET_UP_SECONDS, open_case, *opening)
            if found["sources"] != kernel.sources.digests:
                raise BackendError(SOURCES_CHANGED)
            for key, expected in kernel.backend.identity().items():
                if found[key] != expected:
                    raise BackendError(
                        f"Unlike hardware or compilers cannot share a study: its {key} is {expected}, and the "
                        f"worker's is {found[key]}. Show one kind of card with {cann.VISIBLE_CARDS}."
                    )
            self._opened = kernel
        return worker

    def call(
        self,
        kernel: BoundKernel,
        doing: str,
        seconds: float,
        step: Callable[Concatenate[Executor, P], R],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> R:
        """Runs a method of Executor, or a function that takes one first. Raises WorkerDied on a crash or a hang."""
        result: R = self.open(kernel).call(doing, seconds, run_step, step, *arguments)
        return result
