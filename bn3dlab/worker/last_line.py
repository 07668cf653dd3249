"""Finds the line of a kernel's source at which a worker crashed or was stopped."""

import itertools
import os
import re
import shutil
import subprocess

from bn3dlab import workspace
from bn3dlab.toolchain import build

# Another copy of bn3dlab may have filled the cache, so our own files are known by their folders' names.
_NOT_THE_KERNELS = re.compile(r"/native/(runtime|emulator)/|^/usr/(include|lib)/|/include/c\+\+/|/lib/(gcc|clang)/")


def last_line(frames: bytes) -> tuple[str, int] | None:
    """Returns the innermost file and line of that stack which is neither bn3dlab's nor the compiler's."""
    if not shutil.which("addr2line"):
        return None
    built = str(build.cache_folder())
    pairs = [line.split(" ", 1) for line in os.fsdecode(frames).split("\n")[:-1]]
    for library, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
        if not library.startswith(built):
            continue
        command = ["addr2line", "--inlines", "--exe", library, *(offset for offset, _ in group)]
        places = os.fsdecode(subprocess.run(command, capture_output=True).stdout)
        for file, line in re.findall(r"(?m)^(/.*):([1-9][0-9]*)", places):
            file = os.path.normpath(file)
            if not file.startswith(f"{built}/sources/") and not _NOT_THE_KERNELS.search(file):
                # Equal copies of a kernel share their builds, so this one may have been built in another workspace.
                own = workspace.kernel_file(file.rpartition("/kernels/")[2])
                return str(own) if own.is_file() else file, int(line)
    return None
