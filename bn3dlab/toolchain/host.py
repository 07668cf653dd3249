"""Facts about the host."""

import os
import platform
from functools import cache
from pathlib import Path

from bn3dlab.core.errors import InputError

MAX_THREADS = 256


def cores() -> int:
    """Returns the number of cores that this process may use, or $BN3DLAB_THREADS."""
    if text := os.environ.get("BN3DLAB_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
            raise InputError(f"BN3DLAB_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}.")
        return int(text)
    return min(len(core_numbers()), MAX_THREADS)


@cache
def processor() -> str:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()}"
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
    # Virtual machines often give several generations one name, and Arm gives none.
    numbers = "/".join(fields[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields)
    return f"{fields.get('model name', platform.machine())} ({numbers})"


@cache
def last_cache_bytes() -> int:
    sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=32 << 20)


def core_numbers() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
