"""All use of torch_npu. This is the part that only a card can exercise, and it has not run on one."""

import csv
import ctypes
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bn3dlab.core.errors import BackendError, DeviceFault
from bn3dlab.core.tensors import Tensor
from bn3dlab.core.timing import shuffled_rounds
from bn3dlab.toolchain import cann

WARM_UPS = 5
_ND_FORMAT = 2
_PLAIN_FORMATS = (0, _ND_FORMAT, 30)  # NCHW, ND and NCDHW: memory in the order of the axes
_PAIR = "Install the torch and torch_npu that match your CANN release; docs/npu.md has the steps."


class Card:
    """torch's current NPU."""

    def __init__(self) -> None:
        if find_spec("torch_npu") is None:
            raise BackendError(f"The npu back end needs torch_npu, which is not installed. {_PAIR}")
        try:
            self.torch: Any = import_module("torch")
            self._torch_npu: Any = import_module("torch_npu")
            self._npu = self._torch_npu.npu
            available = self._npu.is_available()
        except Exception as error:  # a missing CANN library comes as ImportError, OSError or RuntimeError
            raise BackendError(
                f"torch_npu is installed but does not load: {error.__cause__ or error}. {_PAIR}"
            ) from None
        if not available:
            raise BackendError("torch_npu finds no card. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES.")
        with self.faults():
            self.device = self.torch.device("npu", self._npu.current_device())
            properties = self._npu.get_device_properties(self.device.index)
        self.name: str = properties.name
        self.cores: int = properties.vector_core_num
        self.l2_bytes: int = properties.L2_cache_size

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except BackendError:
            raise
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise MemoryError(f"The card is full: {error}") from None
            raise DeviceFault(
                f"The card reported a fault: {error}\nIt stays unusable until this process ends. "
                "The same case with backend sim names the line of an out-of-bounds access or a missing wait."
            ) from None

    def launch(self, enqueue: Callable[[ctypes.c_void_p], object], device: Any) -> None:
        with self._npu.device(device):
            # torch_npu holds its operators in a queue on the host, which a direct launch would overtake.
            # Reading the handle empties that queue, so it is read anew for each launch and never kept.
            enqueue(ctypes.c_void_p(self._npu.current_stream().npu_stream))

    def synchronize(self) -> None:
        self._npu.synchronize(self.device)

    def is_plain(self, tensor: Tensor) -> bool:
        """Says whether a kernel can use its memory as it is. torch_npu also has private, tiled formats."""
        return bool(
            tensor.is_contiguous() and not tensor.is_neg() and self._torch_npu.get_npu_format(tensor) in _PLAIN_FORMATS
        )

    def plain(self, tensor: Tensor) -> Tensor:
        if self.is_plain(tensor):
            return tensor
        return self._torch_npu.npu_format_cast(tensor.detach(), _ND_FORMAT).resolve_neg().contiguous()

    def sample(self, calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
        """Sums each call's kernel durations from one profile. Events would add the host's gaps."""
        profiler, order = self._torch_npu.profiler, shuffled_rounds(len(calls), rounds)
        with self.faults(), tempfile.TemporaryDirectory(prefix="bn3dlab_profile_") as folder:
            # Reading half as much again as L2 holds evicts the tensors, and leaves no dirty lines to write back.
            flush = self.torch.zeros(self.l2_bytes * 3 // 8, device=self.device)
            # A peer may run any number of kernels. This one, which none of them uses, brackets each call.
            marker = self.torch.zeros(8, device=self.device).cos_
            for call in [flush.sum, marker, *calls] * WARM_UPS:
                call()
            self.synchronize()
            with (
                _stdout_to_stderr(),
                profiler.profile(
                    activities=[profiler.ProfilerActivity.NPU],
                    on_trace_ready=profiler.tensorboard_trace_handler(folder),
                    experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
                ),
            ):
                marker()
                for n in order:
                    for call in (flush.sum, marker, calls[n], marker):
                        call()
                self.synchronize()
            times = _between_markers(Path(folder))[1::2]
        if len(times) != len(order) or not all(times):
            raise BackendError(
                f"The profiler recorded {sum(map(bool, times))} of {len(order)} calls. Check that CANN's msprof is on "
                "PATH, and that nothing else is profiling this card."
            )
        return [[time for n, time in zip(order, times, strict=True) if n == own] for own in range(len(calls))]


def _between_markers(folder: Path) -> list[float]:
    """Sums the durations between each two runs of the profile's first kernel."""
    rows: list[dict[str, str]] = []
    for file in folder.rglob("kernel_details.csv"):
        with file.open(newline="", encoding="utf-8") as stream:
            rows += csv.DictReader(stream)
    sums: list[float] = []
    try:
        # Start times are microseconds since 1970, whose nanoseconds a float would lose.
        rows.sort(key=lambda row: Decimal(row["Start Time(us)"]))
        for row in rows:
            if row["Name"] == rows[0]["Name"]:
                sums.append(0.0)
            else:
                sums[-1] += float(row["Duration(us)"])
    except (KeyError, ValueError, TypeError, ArithmeticError) as error:
        raise BackendError(f"The profiler's kernel_details.csv has an unexpected form ({error!r}).") from None
    return sums[:-1]


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps standard output clean for --json, since the profiler and its child processes print progress."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def environment_for_workers() -> dict[str, str]:
    """Returns the variables that give a new process the card that this one has chosen, if it has chosen one."""
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    if npu is None or not npu.is_initialized():
        return {}
    return {cann.VISIBLE_CARDS: str(cann.physical_card(npu.current_device()))}
