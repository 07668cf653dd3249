"""Finds an operator by its name: it is OPERATOR in kernels/<name>/op.py, of the workspace or else of the package.

Each load makes a Python package whose path is both kernels/ folders. So an op.py imports its neighbours relatively,
and what a workspace lacks comes from the package.
"""

import sys
import sysconfig
import traceback
import uuid
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from bn3dlab import workspace
from bn3dlab.core.errors import BackendError, Bn3dlabError, DefinitionError, unknown
from bn3dlab.operators.base import Home, Operator
from bn3dlab.operators.tiler import SOURCES_CHANGED
from bn3dlab.toolchain.build import digest_of

_PREFIX = "bn3dlab_kernels_"
_loaded: dict[tuple[Any, ...], Operator] = {}
_loading: ContextVar[Path | None] = ContextVar("loading", default=None)
defined: "WeakValueDictionary[str, Operator]" = WeakValueDictionary()  # by this process, outside any folder


class _UncachedLoader(SourceFileLoader):
    """Python trusts cached bytecode by the file's size and second, and so can miss a quick edit to a golden."""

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
                return spec_from_file_location(fullname, file, loader=_UncachedLoader(fullname, str(file)))
        inner = [str(folder / name) for folder in folders if (folder / name).is_dir()]
        return _package(fullname, inner) if inner and path else None


sys.meta_path.insert(0, _Finder())


def _package(name: str, folders: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    return spec


def names() -> list[str]:
    return sorted({file.parent.name for root in workspace.roots("kernels") for file in root.glob("*/op.py")})


def loadable() -> dict[str, Operator]:
    """A broken op.py stops only its own operator."""
    operators = {}
    for name in names():
        with suppress(DefinitionError):
            operators[name] = find(name)
    return operators


def find(operator: Any) -> Operator:
    """By its name or its function. An operator stands for itself."""
    if isinstance(operator, Operator):
        return operator
    name = getattr(operator, "__name__", operator)
    if isinstance(name, str) and name in names():
        return _load(tuple(workspace.roots("kernels")), name)
    if isinstance(name, str) and name in defined:
        return defined[name]
    raise unknown("operator", name, names())


def _files(roots: tuple[Path, ...], name: str, imported: list[Path]) -> dict[Path, str]:
    """The folder's own, since a function may import one later, and those that it imported from other folders."""
    own = {file.name: file for root in reversed(roots) for file in (root / name).glob("*.py")}
    files = {*own.values(), *(file for file in imported if file.is_file())}
    return {file: digest_of(file) for file in sorted(files)}


def _load(roots: tuple[Path, ...], name: str) -> Operator:
    known = _loaded.get((roots, name))
    if known and known.home and known.home.files == _files(roots, name, list(known.home.files)):
        return known
    file = next(root / name / "op.py" for root in roots if (root / name / "op.py").is_file())
    operator, imported = _execute(roots, file)
    if not isinstance(operator, Operator):
        raise DefinitionError(f"{file} must set OPERATOR, as in OPERATOR = bn3dlab.Kernel(...).")
    if getattr(operator, "name", None) != name:
        raise DefinitionError(f"{file} must name its operator {name!r}, as its folder is.")
    files = _files(roots, name, imported)
    operator.home = Home(roots, files, partial(_load_unchanged, roots, name, files))
    _loaded[roots, name] = operator
    return operator


def _load_unchanged(roots: tuple[Path, ...], name: str, files: dict[Path, str]) -> Operator:
    if _files(roots, name, list(files)) != files:
        raise BackendError(SOURCES_CHANGED)
    return _load(roots, name)


def _execute(roots: tuple[Path, ...], file: Path) -> tuple[object, list[Path]]:
    """OPERATOR, and the files under kernels/ that were imported for it."""
    package = f"{_PREFIX}{uuid.uuid4().hex}"
    sys.modules[package] = module_from_spec(_package(package, [str(root) for root in roots]))
    before, token = set(sys.modules), _loading.set(file.parent)
    try:
        module = import_module(f"{package}.{file.parent.name}.op")
    except (Exception, SystemExit) as error:
        raise DefinitionError(f"{file} cannot be loaded: {describe(error)}") from None
    finally:
        _loading.reset(token)
        imported = []
        for name in set(sys.modules) - before:
            loader = vars(sys.modules[name]).get("__loader__") if sys.modules[name] else None
            if isinstance(loader, _UncachedLoader):
                imported.append(Path(loader.path))
                if not name.startswith(package):  # another operator may have a helper.py of its own
                    del sys.modules[name]
    return getattr(module, "OPERATOR", None), imported


def describe(error: BaseException) -> str:
    """An exception from the user's code, with the last line of that code that it passed through."""
    if isinstance(error, Bn3dlabError):
        return str(error)
    ours = (str(Path(__file__).parents[1]), "<frozen", sysconfig.get_path("stdlib"))
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(ours) and "-packages" not in f.filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}{place}."
