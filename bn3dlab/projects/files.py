"""Lists the files on which a project depends, from their text alone."""

from contextlib import suppress
from pathlib import Path

from bn3dlab.core.errors import BuildError, InputError
from bn3dlab.projects import ARCH_FOLDERS, kernel_build
from bn3dlab.projects.host.sources import Layout, op_types
from bn3dlab.toolchain import build


def project_files(folder: Path, opbase: Path | None = None) -> set[Path]:
    """Returns the project's own files, and all others that its builds may read for any chip, as real paths.

    It needs no compiler, so it lists every source that the linker might call for.
    """
    folder = folder.resolve()
    own = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    found = {*own, *kernel_build.configuration(folder)}
    kernels = [path for path in own if path.is_relative_to(kernel_build.home(folder))]
    searches = {tuple(kernel_build.header_folders(folder, opbase)): set(filter(build.is_source, kernels))}
    with suppress(BuildError, InputError):  # a broken project is still chosen by its own files
        for layout in [Layout(folder, chip, name, opbase) for name in op_types(folder) for chip in ARCH_FOLDERS]:
            units = [*layout.seeds("tiling"), *layout.seeds("infer"), *layout.graph_inference()]
            units += layout.near(build.read_sources(units, *layout.includes).paths)
            searches.setdefault(tuple(layout.includes), set()).update(units)
            found.update(layout.cmake_lists())
    for folders, sources in searches.items():
        with suppress(BuildError, InputError):
            found.update(build.read_sources(sources, *folders).paths)
    return {path.resolve() for path in found if path.is_file()}
