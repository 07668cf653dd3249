"""Refuses a kernel that needs the cube cores, or an opbase that is not there, before anything is compiled."""

import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bn3dlab.core.errors import BuildError, InputError, Unsupported
from bn3dlab.emulator import builds, rewriter
from bn3dlab.projects import ARCH_FOLDERS, kernel_build, opbase
from bn3dlab.projects.host.sources import code
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import CompilerFailed, missing_headers

_CUBE = re.compile(
    r"\b(REGIST_MATMUL_OBJ|REGIST_CUBE_OBJ|Mmad(?=\s*[(<])|Fixpipe(?=\s*[(<])"
    r"|(?:Matmul|MatmulImpl|MatmulType|BlockMmad\w*)(?=\s*<))"
)
# Signs that a kernel uses the cube code in a neighbour's header, which a vector kernel may include for its helpers.
_CALLS_CUBE = re.compile(
    r"ASCEND_IS_AIC|KERNEL_TYPE_(AIC_ONLY|MIX_AIC_1)|TCubeTiling|CubeFormat|Mat[Mm]ul|Conv[23][Dd]"
)
_CUBE_LIBRARY = re.compile(r"(act|blaze|catlass|cmct)/")
_INCLUDE = re.compile(r'#\s*include\s*["<]([^">\n]+)')
_MARKER = re.compile(r'(?m)^# (\d+) "(.*)".*\n')


def _expanded(source: Path, options: builds.Options) -> tuple[str, list[str]]:
    """Returns the text that the chip's compiler sees, or nothing if it cannot be had, and the headers that it lacks."""
    texts = [b""]

    def expand(*flags: str) -> None:
        texts.append(builds.preprocess(builds.emulator_compiler(), source, options, *flags))

    lacking: list[str] = []
    try:
        expand()
    except CompilerFailed as failure:
        lacking = missing_headers(str(failure), expand)[0]
    return texts[-1].decode("latin-1"), lacking


def _cube_calls(expanded: str, files: set[Path]) -> Iterator[tuple[Path, int, str]]:
    """Yields the file, line and name of each."""
    parts = _MARKER.split(expanded)
    for first, name, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if (call := _CUBE.search(rewriter.masked(text))) and (file := Path(name).resolve()) in files:
            yield file, int(first) + text.count("\n", 0, call.start()), call[1]


def require_emulated(folder: Path, source: Path, options: builds.Options) -> None:
    """Raises Unsupported if the kernel needs what bn3dlab lacks. Code under an #if for another chip does not count."""
    texts = {path.resolve(): code(path) for path in build.read_sources([source], *options.folders).paths}
    cube = {path for path, text in texts.items() if _CUBE.search(text)}
    has_atvoss = any((headers / "atvoss").is_dir() for headers in options.folders)
    names = {name for text in texts.values() for name in _INCLUDE.findall(text)}
    if not (cube or any(_CUBE_LIBRARY.match(name) or ("atvoss/" in name and not has_atvoss) for name in names)):
        return
    expanded, lacking = _expanded(source, options)
    own = {path for path in texts if path.is_relative_to(folder) or path == source.resolve()}
    if not any(_CALLS_CUBE.search(texts[path]) for path in own):
        cube &= own
    signs = [f"{name} at {os.path.relpath(file, folder)}:{line}" for file, line, name in _cube_calls(expanded, cube)]
    if signs := [*signs, *filter(_CUBE_LIBRARY.match, lacking)]:
        raise Unsupported(f"{source.name} needs the cube cores on {options.chip}, which are not emulated: {signs[0]}.")
    if not has_atvoss and any("atvoss/" in header for header in lacking):
        raise Unsupported(f"{source.name} uses atvoss, and no opbase was found to supply it. {opbase.HOW_TO_GET}")


def require_kernel(folder: Path, kernel: kernel_build.KernelBuild, chip: str) -> None:
    require_emulated(folder, kernel.source, builds.Options(kernel.defines, chip, folders=kernel.folders))


def require_some_kernel(folder: Path, named_opbase: Path | None) -> None:
    """Refuses a project none of whose entries could run on any chip. It needs no OpDef, which would take a build."""
    folders = kernel_build.header_folders(folder, named_opbase)
    refusals = []
    for source, chip in product(filter(kernel_build.entries_of, kernel_build.sources(folder)), ARCH_FOLDERS):
        try:
            require_emulated(folder, source, builds.Options({}, chip, folders=folders))
        except Unsupported as refusal:
            refusals.append(refusal)
            continue
        except (BuildError, InputError):
            pass  # the build will say it, if it reads that file
        return
    if refusals:
        raise refusals[0]
