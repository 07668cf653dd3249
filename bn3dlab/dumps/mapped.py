"""Arrays that live in files, so that a dump may be larger than the memory."""

import math
import mmap
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Shape

CHUNK_BYTES = 32 << 20
_RELEASE_SECONDS = 0.01


class Mapped:
    """A context in which the pages of its arrays are handed back to the system soon after they were touched.

    Left alone they would count as this process's memory. A thread does it, because one kernel launch walks through
    whole tensors. The mappings are shared, so no content is lost, and the arrays stay valid afterwards.
    """

    def __init__(self) -> None:
        self._large: list[mmap.mmap] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._release, daemon=True)

    def __enter__(self) -> "Mapped":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _release(self) -> None:
        while not self._done.wait(_RELEASE_SECONDS):
            for mapping in self._large:
                mapping.madvise(mmap.MADV_DONTNEED)

    def _map(self, descriptor: int, access: int, offset: int, shape: Shape, dtype: Any) -> Array:
        mapping = mmap.mmap(descriptor, 0, access=access)
        if len(mapping) > CHUNK_BYTES:
            self._large.append(mapping)
        return np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)

    def view(self, path: Path, offset: int, shape: Shape, dtype: Any) -> Array:
        """Read-only."""
        if 0 in shape:
            return np.empty(shape, dtype)
        with path.open("rb") as file:
            return self._map(file.fileno(), mmap.ACCESS_READ, offset, shape, dtype)

    def empty(self, shape: Shape, dtype: Any) -> Array:
        """In a nameless temporary file, if it is large."""
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= CHUNK_BYTES:
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile() as file:
            try:  # on a full disk, a store to a page that was not reserved would kill the process
                getattr(os, "posix_fallocate", lambda fd, _, n: os.ftruncate(fd, n))(file.fileno(), 0, size)
            except OSError as error:
                raise OSError(f"No room for {size:,} bytes in {tempfile.gettempdir()}; set TMPDIR. {error}") from None
            return self._map(file.fileno(), mmap.ACCESS_WRITE, 0, shape, dtype)

    def gather(self, shape: Shape, dtype: Any, chunk: Callable[[slice], Array]) -> Array:
        """A new array from consecutive runs of its elements."""
        array = self.empty(shape, dtype)
        for start in range(0, array.size, step := CHUNK_BYTES // array.itemsize):
            run = slice(start, min(start + step, array.size))
            array.reshape(-1)[run] = chunk(run)
        return array

    def plain(self, array: Array, aligned: bool = False) -> Array:
        """The array itself, or a contiguous copy in the machine's byte order. Kernels also need it aligned."""
        if array.flags.c_contiguous and array.dtype.isnative and (array.flags.aligned or not aligned):
            return array
        return self.gather(array.shape, array.dtype.newbyteorder("="), lambda run: flat_run(array, run))


def flat_run(array: Array, run: slice) -> Array:
    return np.asarray((array.reshape(-1) if array.flags.c_contiguous else array.flat)[run])
