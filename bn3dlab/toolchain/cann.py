"""Finds the vendor's toolkit and its compiler."""

import glob
import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from bn3dlab.core.errors import BackendError
from bn3dlab.toolchain.compiler import Compiler

VISIBLE_CARDS = "ASCEND_RT_VISIBLE_DEVICES"
_SET_UP = "Install the CANN toolkit, then run `source /usr/local/Ascend/cann/set_env.sh` in this shell."

# The package with the AscendC headers goes first, since it can be upgraded alone.
_VERSION_FILES = ("share/info/asc-devkit/version.info", "*-linux/ascend_toolkit_install.info", "compiler/version.info")
_RELEASE = re.compile(r"^version\s*=\s*(\d+\.\d+(?:\.\S+)?)\s*$", re.IGNORECASE | re.MULTILINE)
# Atlas A3, Ascend910_93, has the 910B's architecture. Older CANN releases call the 950 Ascend910_95.
_DEVICE_NAMES = {"ascend950": r"ascend(950|910_95)", "ascend910b": r"ascend910(b\d|_93)"}


def chip_of(device_name: str) -> str | None:
    """Returns our name for a card's chip, or None for another, such as the bare Ascend910B: a first-generation 910."""
    return next((chip for chip, start in _DEVICE_NAMES.items() if re.match(start, device_name.lower())), None)


def card_in_sight() -> bool:
    """Returns whether there is a sign of a card, so that `auto` should try it or say why not. Imports nothing."""
    return bool(os.environ.get("ASCEND_HOME_PATH") or glob.glob("/dev/davinci[0-9]*"))


def physical_card(index: int) -> int:
    """Returns the host's number for the card that torch calls npu:index."""
    visible = re.findall(r"[0-9]+", os.environ.get(VISIBLE_CARDS, ""))
    if visible and index >= len(visible):
        raise BackendError(f"There is no device {index}: {VISIBLE_CARDS} shows {len(visible)}, which count from 0.")
    return int(visible[index]) if visible else index


def find_bisheng() -> str:
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        raise BackendError(f"The npu back end needs CANN, and ASCEND_HOME_PATH is not set. {_SET_UP}")
    folders = [Path(home, "bin"), Path(home, "compiler/ccec_compiler/bin"), os.environ.get("PATH", "")]
    path = shutil.which("bisheng", path=os.pathsep.join(map(str, folders)))
    if path is None:
        raise BackendError(f"CANN's compiler, bisheng, is neither under {home} nor on PATH. {_SET_UP}")
    return path


def release() -> str | None:
    """Returns the toolkit's release, such as 9.1.0 or 9.0.0-beta.2, or None if no file of it says."""
    home = Path(os.environ.get("ASCEND_HOME_PATH", os.devnull))
    for pattern in _VERSION_FILES:
        for file in sorted(home.glob(pattern)):
            with suppress(OSError):
                if found := _RELEASE.search(file.read_text(errors="replace")):
                    return found[1]
    return None


def compiler(bisheng: str, arch: str, auto_sync: bool = True) -> Compiler:
    # The version line of bisheng is that of its clang, which several CANN releases share.
    toolkit = os.path.realpath(os.environ["ASCEND_HOME_PATH"])
    command = (bisheng, "-std=c++17", "-O3", f"--npu-arch={arch}", "-DASCENDC_DUMP=0")
    flags = [] if auto_sync else ["--cce-auto-sync=off"]
    if number := release():
        major, minor = number.split(".")[:2]
        flags.append(f"-DBN3DLAB_CANN={int(major) * 100 + int(minor)}")
    version = _version(bisheng, os.stat(bisheng).st_ctime_ns)
    return Compiler((*command, *flags), version, f"CANN {number}" if number else os.path.basename(toolkit))


@cache
def _version(bisheng: str, _installed_ns: int) -> str:
    try:
        done = subprocess.run([bisheng, "--version"], capture_output=True, text=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BackendError(f"{bisheng} does not start: {getattr(error, 'stderr', None) or error}. {_SET_UP}") from None
    return " ".join(done.stdout.strip().splitlines()[:2])
