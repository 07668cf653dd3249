"""The time and the memory that a kernel may take in a worker."""

import math
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import psutil

from bn3dlab.core.case import Case
from bn3dlab.core.errors import InputError, TooLarge
from bn3dlab.core.text import MIB, size_text
from bn3dlab.operators import Operator

_SMALL_CASE_SECONDS = 60
_ELEMENTS_A_SECOND = 250_000  # a hundredth of the emulator's usual speed, since a kernel may go element by element
_MEMORY_SHARE = 0.75
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def memory_bytes(memory_limit: float | None) -> float:
    """Returns the limit that was given in MiB, or else three quarters of the memory that is free."""
    if memory_limit is not None:
        return _positive("memory_limit", memory_limit) * MIB
    container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    free: int = psutil.virtual_memory().available
    return _MEMORY_SHARE * min(free, math.inf if container == "max" else int(container))


@dataclass(frozen=True)
class Limits:
    seconds: float  # for one launch
    nbytes: float  # for the whole worker
    elements: int  # of the case's largest tensor

    @classmethod
    def of(cls, elements: int, timeout: float | None = None, memory_limit: float | None = None) -> "Limits":
        """Returns the limits that were given, or else the defaults for a case of this size."""
        usual = max(_SMALL_CASE_SECONDS, round(elements / _ELEMENTS_A_SECOND))
        return cls(usual if timeout is None else _positive("timeout", timeout), memory_bytes(memory_limit), elements)


def require_fit(operator: Operator, case: Case, nbytes: float, values: bool = True) -> None:
    """Refuses a case that is sure to need more memory than `nbytes`, before any of it is taken."""
    needed = operator.least_memory(case, values)
    if needed > nbytes:
        raise TooLarge(
            f"{case} needs at least {size_text(needed)} of memory, and the limit is {size_text(nbytes)}. "
            "Take a smaller shape, or raise the limit with --memory-limit MIB (memory_limit= in Python)."
        )
