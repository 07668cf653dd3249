"""Finds the kernels, notebooks and results in use, and makes a workspace of the user's own."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tomli

from bn3dlab.core.errors import InputError, StoreError
from bn3dlab.core.files import check_version
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.core.text import decode

MARKER = "bn3dlab.toml"
FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).resolve().parent
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
NATIVE = SHIPPED / "native"  # C++ that must match the package's release, so a workspace gets no copy of it
chosen: ContextVar[Path | None] = ContextVar("workspace", default=None)  # by `using`


def read_toml(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        content = tomli.loads(decode(path.read_bytes(), path))
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if "version" not in content:
        raise StoreError(f"{path} has no format version. Begin it with the line: version = {newest_version}")
    check_version(path, content["version"], newest_version)
    return content


@contextmanager
def using(folder: Path) -> Iterator[None]:
    """Makes `folder` the workspace for this thread in the block. Operator calls keep their plans, so may miss it."""
    token = chosen.set(folder)
    try:
        yield
    finally:
        chosen.reset(token)


@once_if_frozen
def find() -> Path | None:
    """Returns $BN3DLAB_WORKSPACE, else the nearest folder from here upwards that has the marker file."""
    if folder := chosen.get():
        return folder
    if named := os.environ.get("BN3DLAB_WORKSPACE"):
        candidates = [Path(named).expanduser().resolve()]
    else:
        candidates = [Path.cwd(), *Path.cwd().parents]
    for folder in candidates:
        if os.path.isfile(folder / MARKER):
            read_toml(folder / MARKER, FORMAT_VERSION)
            return folder
    if named:
        raise InputError(f"BN3DLAB_WORKSPACE is {named}, which has no {MARKER}. Run `bn3dlab init` there, or unset it.")
    return None


def roots(folder: str) -> list[Path]:
    """Returns the places of `kernels` or `notebooks`. What a workspace lacks comes from the package."""
    return [root / folder for root in dict.fromkeys([find() or SHIPPED, SHIPPED])]


def include_roots() -> list[Path]:
    """Returns the folders in which an #include is sought. Studies know a source by its name under one of them."""
    return [*roots("kernels"), NATIVE]


def kernel_file(name: str) -> Path:
    """Finds a file or folder under the include roots: the workspace's if it has one, else the package's."""
    candidates = [root / name for root in include_roots()]
    return next((path for path in candidates if path.exists()), candidates[0])


def results_folder(given: PathLike | None = None) -> Path:
    default = (find() or Path.cwd()) / "tuning_results"
    folder = Path(given or os.environ.get("BN3DLAB_RESULTS") or default).expanduser().resolve()
    if folder.is_file():
        raise InputError(f"The results folder {folder} is a file.")
    return folder


def require_utf8(path: Path) -> Path:
    """SQLAlchemy's URLs and Jupyter's messages cannot carry any other."""
    shown = os.fsencode(path).decode(errors="backslashreplace")
    if shown != str(path):
        raise InputError(f"The path {shown} is not valid UTF-8. Rename it, or name another with --results.")
    return path


def init(folder: PathLike = ".") -> tuple[list[Path], list[Path]]:
    """Copies the kernels and notebooks out for editing. Returns the files written, and those kept as they were."""
    target = Path(folder).expanduser().resolve()
    sources = [*SHIPPED.glob("notebooks/*.ipynb")]
    files = (path for path in (SHIPPED / "kernels").rglob("*") if path.is_file())
    sources += [path for path in files if path.name != "faults.toml" and path.suffix != ".pyc"]
    written: list[Path] = []
    kept: list[Path] = []
    for source in sorted(sources):
        copy = target / source.relative_to(SHIPPED)
        if copy.exists():
            kept.append(copy)
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        written.append(shutil.copyfile(source, copy))
    mark(target)
    return written, kept


def mark(folder: Path) -> None:
    if not (folder / MARKER).exists():
        (folder / MARKER).write_text(f"# Marks this folder as a bn3dlab workspace.\nversion = {FORMAT_VERSION}\n")
