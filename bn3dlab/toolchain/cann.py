"""Finds the vendor's toolkit and its compiler."""

import glob
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from bn3dlab.core.errors import BackendError
from bn3dlab.toolchain.compiler import Compiler

VISIBLE_CARDS = "ASCEND_RT_VISIBLE_DEVICES"
_SET_UP = "Install the CANN toolkit, then run `source /usr/local/Ascend/cann/set_env.sh` in this shell."


def card_in_sight() -> bool:
    """Is there a sign of a card, so that `auto` should try it or say why not? Imports nothing."""
    return bool(os.environ.get("ASCEND_HOME_PATH") or glob.glob("/dev/davinci[0-9]*"))


def physical_card(index: int) -> int:
    """The host's number for the card that torch calls npu:index."""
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


def compiler(bisheng: str, arch: str, auto_sync: bool = True) -> Compiler:
    # The version line of bisheng is that of its clang, which several CANN releases share.
    toolkit = os.path.realpath(os.environ["ASCEND_HOME_PATH"])
    command = (bisheng, "-std=c++17", "-O3", f"--npu-arch={arch}", "-DASCENDC_DUMP=0")
    flags = () if auto_sync else ("--cce-auto-sync=off",)
    return Compiler(command + flags, _version(bisheng, os.stat(bisheng).st_ctime_ns), os.path.basename(toolkit))


@cache
def _version(bisheng: str, _installed_ns: int) -> str:
    try:
        done = subprocess.run([bisheng, "--version"], capture_output=True, text=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BackendError(f"{bisheng} does not start: {getattr(error, 'stderr', None) or error}. {_SET_UP}") from None
    return " ".join(done.stdout.strip().splitlines()[:2])
