"""Takes bisheng's documented options and no others, and builds through the emulator.

The library's bn3dlab_launch hands the launch to the stream, which the stand-in torch_npu makes a function pointer.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

from bn3dlab import BuildError, emulator
from bn3dlab.toolchain import build

SHIM = """
extern "C" void emulated_launch(const void*, void* const*, const double*, void*);
using Stream = void (*)(decltype(&emulated_launch), const void*, void* const*, const double*);
extern "C" void bn3dlab_launch(const void* tiling, void* const* tensors, const double* scalars, void* stream) {
    reinterpret_cast<Stream>(stream)(emulated_launch, tiling, tensors, scalars);
}
"""

parser = argparse.ArgumentParser(allow_abbrev=False)
# Its libraries are linked to one emulator, so a build cache that outlives that emulator must see another compiler.
emulators = sorted(path for path in emulator.chips.FOLDER.rglob("*") if path.is_file())
release = zlib.crc32(b"".join(path.read_bytes() for path in [*emulators, Path(__file__)]))
parser.add_argument("--version", action="version", version=f"stand-in bisheng {release}")
parser.add_argument("--npu-arch", required=True, choices=[chip.arch for chip in emulator.CHIPS.values()])
parser.add_argument("-std", choices=["c++17"])
parser.add_argument("-O", choices="023")
parser.add_argument("-shared", action="store_true", required=True)
parser.add_argument("-fPIC", action="store_true", required=True)
parser.add_argument("--cce-auto-sync", choices=["on", "off"], default="on")
parser.add_argument("--cce-no-dcache-flush", action="store_true")
parser.add_argument("--cce-simd-vf-fusion", choices=["true", "false"])
parser.add_argument("--cce-simd-at-voss", choices=["true", "false"])
parser.add_argument("-g", action="store_true")
parser.add_argument("--mllvm", action="append")
parser.add_argument("-D", action="append", default=[])
parser.add_argument("-I", action="append", default=[], type=Path)
parser.add_argument("-o", required=True)
parser.add_argument("source", type=Path)
options = parser.parse_args("\0".join(sys.argv[1:]).replace("\0-mllvm\0", "\0--mllvm=").split("\0"))
if options.source.suffix != ".asc":
    parser.error("a source with another suffix needs -x asc")

chip = next(name for name, chip in emulator.CHIPS.items() if chip.arch == options.npu_arch)
defines = dict(define.split("=", 1) if "=" in define else (define, "1") for define in options.D)
if "TILING_KEY_VAR" in defines:
    sys.exit("error: 'TILING_KEY_VAR' macro redefined")
defines |= {"TILING_KEY_VAR": "0", "bn3dlab_launch": "emulated_launch"}
sources = build.read_sources([options.source], *options.I).paths
code = re.sub("//.*", "", "\n".join(path.read_text(encoding="latin-1") for path in sources))
if "ASCENDC_TPL_ARGS_DECL" in code and "bn3dlab_entry" in code and "ASCENDC_TPL_KERNEL" not in defines:
    sys.exit("error: without ASCENDC_TPL_KERNEL, template_argument.h is the host's")
if re.search(r"SyncAll(<\w+>)?\(\)", code) and "__mix__(0, 1)" not in code:
    sys.exit("error: SyncAll in a __vector__ kernel, which a card would never finish")
if log := os.environ.get("STANDIN_LOG"):
    Path(log).write_text(json.dumps({"arguments": sys.argv[1:], "code": code}))
toolkit = Path(os.environ["ASCEND_HOME_PATH"], "x86_64-linux/ascend_toolkit_install.info")
# These are read after the emulator's own headers, so that only the kernel's use of their names changes.
includes = [Path(__file__).with_name("cann") / "direct_launch.h"]
if chip == "ascend910b" and "version=9.0" in toolkit.read_text():
    includes.append(includes[0].with_name("without_control_registers.h"))
try:
    auto_sync = options.cce_auto_sync == "on"
    library = emulator.library(
        options.source, defines, chip=chip, auto_sync=auto_sync, folders=options.I, includes=includes
    )
except BuildError as error:
    sys.exit(str(error))
link = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-x", "none", library, "-o", options.o]
subprocess.run(link, input=SHIM, text=True, check=True)
