"""Tells a variant that cannot be built from a toolchain that cannot build. A study stores only the first."""

import errno
import os
import re
import uuid

from bn3dlab.backends.base import Launch
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Config
from bn3dlab.core.errors import BuildError, ToolchainError
from bn3dlab.operators.tiler import Variant
from bn3dlab.toolchain import build

# What a compiler says when the machine lets it down. A small file may well build where the variant did not.
_MACHINE_TROUBLE = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EIO, errno.EMFILE, errno.EAGAIN)),
    "File size limit exceeded",
    "Killed signal terminated",
    "unable to execute command: Killed",
    "out of memory",
    "memory exhausted",
    "std::bad_alloc'",
    "Cannot build in",
)
_KILLED = re.compile(r"did not compile: exit status (-9|-15|137|143)\b")
_AT_A_LINE = re.compile(r":\d+:(\d+:)? (fatal )?error")
_HOST_PROBE = """#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>
extern "C" __attribute__((visibility("default"))) const char* bn3dlab_entry() { return "%s"; }
"""
_DEVICE_PROBE = """#include "kernel_operator.h"
__global__ __vector__ void probe_%s() { AscendC::PipeBarrier<PIPE_ALL>(); }
extern "C" __attribute__((visibility("default"))) void bn3dlab_launch(
    const void*, void* const*, const double*, void* stream) {
    probe_%s<<<1, nullptr, stream>>>();
}
"""


def is_the_machines(error: BuildError) -> bool:
    text = str(error)
    return isinstance(error, ToolchainError) or any(s in text for s in _MACHINE_TROUBLE) or bool(_KILLED.search(text))


def _require_a_working_toolchain(kernel: BoundKernel) -> None:
    """Builds and loads a file that is known to be right. Its text is new each time, so the cache cannot answer."""
    backend, mark = kernel.backend, uuid.uuid4().hex
    try:
        build.load(backend.host_compiler, build.store("probe.cpp", (_HOST_PROBE % mark).encode()), {})
        if backend.chip:
            source = build.store("probe.asc", (_DEVICE_PROBE % (mark, mark)).encode())
            backend.launcher(Variant(kernel.case, source, {}, b"", []))
    except BuildError as error:
        raise ToolchainError(
            f"The toolchain of the {backend.name} back end is broken: it cannot build even an empty kernel. No trial "
            f"is held against the kernel; mend it, and the same command carries on. `bn3dlab doctor` may help.\n{error}"
        ) from None


def launcher(kernel: BoundKernel, config: Config) -> Launch:
    """As the kernel's own. A BuildError from here is the variant's unless `is_the_machines`."""
    try:
        return kernel.launcher(config)
    except BuildError as error:
        if is_the_machines(error):
            raise
        _require_a_working_toolchain(kernel)
        if _AT_A_LINE.search(str(error)) and not re.search("No such file|not found", str(error)):
            raise
    return kernel.launcher(config)  # the trouble may have passed, as when a network disk comes back
