"""Runs users' Python files, and finds an operator: OPERATOR in kernels/<name>/op.py, of the workspace or the package.

Each load makes a Python package whose path is both kernels/ folders. So an op.py imports its neighbours relatively,
and what a workspace lacks comes from the package.
"""

import sys
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast
from weakref import WeakValueDictionary

from bn3dlab import workspace
from bn3dlab.core.errors import BackendError, Bn3dlabError, DefinitionError, InputError, Unsupported, unknown
from bn3dlab.operators.base import Home, Operator
from bn3dlab.operators.fingerprint import is_installed
from bn3dlab.operators.tiler import SOURCES_CHANGED
from bn3dlab.toolchain.build import digest_of

_PREFIX = "bn3dlab_kernels_"
_loaded: dict[tuple[Any, ...], Operator] = {}
_loading: ContextVar[Path | None] = ContextVar("loading", default=None)
defined: "WeakValueDictionary[str, Operator]" = WeakValueDictionary()  # by this process, outside any folder


class _UncachedLoader(SourceFileLoader):
    """Compiles the source every time: Python trusts bytecode by size and second, and so can miss a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.startswith(_PREFIX) and path:
            folders = [Path(folder) for folder in path]
        elif not path and (beside := _loading.get()):  # a plain `import helper`, as in a script
            folders = [beside]
        else:
            return None
        name = fullname.rpartition(".")[2]
        for file in (folder / f"{name}.py" for folder in folders):
            if file.is_file():
                return _module(fullname, file)
        inner = [str(folder / name) for folder in folders if (folder / name).is_dir()]
        return _package(fullname, inner) if inner and path else None


sys.meta_path.insert(0, _Finder())


def _module(name: str, file: Path) -> ModuleSpec:
    return cast(ModuleSpec, spec_from_file_location(name, file, loader=_UncachedLoader(name, str(file))))


def _package(name: str, folders: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    return spec


def names() -> list[str]:
    return sorted({file.parent.name for root in workspace.roots("kernels") for file in root.glob("*/op.py")})


def loadable() -> dict[str, Operator]:
    """Returns the operators that load, by name. A broken op.py stops only its own."""
    operators = {}
    for name in names():
        with suppress(DefinitionError, MemoryError):
            operators[name] = find(name)
    return operators


def find(operator: Any) -> Operator:
    """Returns the operator of a name or of a function. An operator stands for itself."""
    if isinstance(operator, Operator):
        return operator
    name = getattr(operator, "__name__", operator)
    if isinstance(name, str) and name in names():
        return _load(tuple(workspace.roots("kernels")), name)
    if isinstance(name, str) and name in defined:
        return defined[name]
    if not workspace.find() and str(name) in [file.parent.name for file in Path("kernels").glob("*/op.py")]:
        raise InputError(f"kernels/{name}/op.py is in no workspace. Run `bn3dlab init` here to make one.")
    raise unknown("operator", name, names())


def _files(roots: tuple[Path, ...], name: str, imported: list[Path]) -> dict[Path, str]:
    """Digests the folder's own files, since a function may import one later, and those imported from elsewhere."""
    own = {file.name: file for root in reversed(roots) for file in (root / name).glob("*.py")}
    files = {*own.values(), *(file for file in imported if file.is_file())}
    return {file: digest_of(file) for file in sorted(files)}


def _load(roots: tuple[Path, ...], name: str) -> Operator:
    known = _loaded.get((roots, name))
    if known and known.home and known.home.files == _files(roots, name, list(known.home.files)):
        return known
    file = next(root / name / "op.py" for root in roots if (root / name / "op.py").is_file())
    module, imported = execute(file, roots)
    operator = getattr(module, "OPERATOR", None)
    if not isinstance(operator, Operator):
        raise DefinitionError(f"{file} must set OPERATOR, as in OPERATOR = bn3dlab.Kernel(...).")
    if getattr(operator, "name", None) != name:
        raise DefinitionError(f"{file} must name its operator {name!r}, as its folder is.")
    files = _files(roots, name, imported)
    operator.home = Home(roots, files, partial(_load_unchanged, roots, name, files))
    _loaded[roots, name] = operator
    return operator


def current(operator: Operator) -> Operator:
    """Returns the operator as its folder now defines it, if it has one."""
    return _load(operator.home.roots, operator.name) if operator.home else operator


def _load_unchanged(roots: tuple[Path, ...], name: str, files: dict[Path, str]) -> Operator:
    if _files(roots, name, list(files)) != files:
        raise BackendError(SOURCES_CHANGED)
    return _load(roots, name)


def execute(file: Path, roots: tuple[Path, ...], hints: Mapping[str, str] = {}) -> tuple[ModuleType, list[Path]]:
    """Runs the file <root>/<folder>/<name>.py afresh. Returns its module, and the user's files that it imported."""
    package = f"{_PREFIX}{uuid.uuid4().hex}"
    sys.modules[package] = module_from_spec(_package(package, [str(root) for root in roots]))
    before = set(sys.modules)
    spec = _module(f"{package}.{file.parent.name}.{file.stem}", file)
    module = sys.modules[spec.name] = module_from_spec(spec)
    token = _loading.set(file.parent)
    try:
        with user_code(f"{file} cannot be loaded:", hints):
            spec.loader.exec_module(module)  # type: ignore[union-attr]
    finally:
        _loading.reset(token)
        imported = []
        for name in set(sys.modules) - before:
            loader = vars(sys.modules[name]).get("__loader__") if sys.modules[name] else None
            if isinstance(loader, _UncachedLoader):
                imported.append(Path(loader.path))
                if not name.startswith(package):  # another operator may have a helper.py of its own
                    del sys.modules[name]
    return module, imported


@contextmanager
def user_code(opening: str, hints: Mapping[str, str] = {}) -> Iterator[None]:
    """Turns an exception in the block into a DefinitionError, and adds each hint whose key is in its text."""
    try:
        yield
    except (MemoryError, Unsupported):
        raise
    except (Exception, SystemExit) as error:
        text = describe(error)
        raise DefinitionError(" ".join([opening, text, *(hints[key] for key in hints if key in text)])) from None


def place_of(error: BaseException) -> tuple[str, int]:
    """Returns the last file and line of the user's code that an exception passed through, or an empty name."""
    place = "", 0
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if file == "<dynamic-code>":  # what cloudpickle calls the file of a function that it sent to a worker
            file = frame.f_globals.get("__file__", file)
        if not (is_installed(file) or file.startswith("<frozen")):
            place = file, line
    return place


def describe(error: BaseException) -> str:
    """Describes an exception from the user's code, with the last line of that code that it passed through."""
    if isinstance(error, Bn3dlabError):
        return str(error)
    file, line = place_of(error)
    place = f" ({Path(file).name}, line {line})" if file else ""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}{place}."
