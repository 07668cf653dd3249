"""Takes bisheng's documented options and no others, and builds through the emulator.

The library's bn3dlab_launch hands the launch to the stream, which the stand-in torch_npu makes a function pointer.
"""

import argparse
import os
import subprocess
import sys
import zlib
from pathlib import Path

from bn3dlab import BuildError, emulator

SHIM = """
extern "C" void emulated_launch(const void*, void* const*, const double*, void*);
using Stream = void (*)(decltype(&emulated_launch), const void*, void* const*, const double*);
extern "C" void bn3dlab_launch(const void* tiling, void* const* tensors, const double* scalars, void* stream) {
    reinterpret_cast<Stream>(stream)(emulated_launch, tiling, tensors, scalars);
}
"""

parser = argparse.ArgumentParser(allow_abbrev=False)
# Its libraries are linked to one emulator, so a build cache that outlives that emulator must see another compiler.
release = zlib.crc32(b"".join(path.read_bytes() for path in emulator.sources()))
parser.add_argument("--version", action="version", version=f"stand-in bisheng {release}")
parser.add_argument("--npu-arch", required=True, choices=[chip.arch for chip in emulator.CHIPS.values()])
parser.add_argument("-std", choices=["c++17"])
parser.add_argument("-O", choices="023")
parser.add_argument("-shared", action="store_true", required=True)
parser.add_argument("-fPIC", action="store_true", required=True)
parser.add_argument("--cce-auto-sync", choices=["on", "off"], default="on")
parser.add_argument("-D", action="append", default=[])
parser.add_argument("-I", action="append", default=[], type=Path)
parser.add_argument("-o", required=True)
parser.add_argument("source", type=Path)
options = parser.parse_args()
if options.source.suffix != ".asc":
    parser.error("a source with another suffix needs -x asc")

chip = next(name for name, chip in emulator.CHIPS.items() if chip.arch == options.npu_arch)
defines = dict(define.split("=", 1) for define in options.D) | {"bn3dlab_launch": "emulated_launch"}
toolkit = Path(os.environ["ASCEND_HOME_PATH"], "x86_64-linux/ascend_toolkit_install.info")
if chip == "ascend910b" and "version=9.0" in toolkit.read_text():
    # The header is read after the emulator's own, so that only the kernel's use of these names is refused.
    includes = [Path(__file__).with_name("cann") / "without_control_registers.h"]
else:
    includes = []
try:
    auto_sync = options.cce_auto_sync == "on"
    library = emulator.library(
        options.source, defines, chip=chip, auto_sync=auto_sync, folders=options.I, includes=includes
    )
except BuildError as error:
    sys.exit(str(error))
link = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-x", "none", library, "-o", options.o]
subprocess.run(link, input=SHIM, text=True, check=True)
