"""Describes a function by what it does, for the key of a study: its code, and every value that the code names.

Source text would not do. A function from a REPL has none, and a golden changes with the globals that it reads.
"""

import dis
import functools
import inspect
import os
import sys
import sysconfig
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from bn3dlab.toolchain.build import digest

_INSTALLED = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}")
_PLAIN = (str, bytes, int, float, complex, range, slice, type(None), np.dtype, np.generic, os.PathLike)
T = TypeVar("T")


class Cache:
    """Keeps what is worked out from a definition, outside its fingerprint and its pickle."""

    def __init__(self, token: str = "") -> None:
        # A worker keeps the operator of equal pickles, and one that is defined anew must not get the old values.
        self._token = token or uuid.uuid4().hex
        self._entries: dict[str, tuple[object, Any]] = {}

    def get(self, name: str, key: object, make: Callable[[], T]) -> T:
        """Returns the value of that name, which is made anew whenever its key changes."""
        if name not in self._entries or self._entries[name][0] != key:
            self.forget(name)  # first, since a reference can be large
            self._entries[name] = key, make()
        return cast(T, self._entries[name][1])

    def forget(self, name: str) -> None:
        self._entries.pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._token,)


def is_installed(file: str | None) -> bool:
    """Tells whether a file belongs to Python, to a library or to bn3dlab."""
    return file is not None and (file.startswith(_INSTALLED) or "-packages" in file)


def is_users(module: object) -> bool:
    """Tells whether this is a module that the user may edit, as opposed to a library."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and not is_installed(file)


def fingerprint(value: Any, modules: set[ModuleType] | None = None) -> str:
    """Returns a text that changes whenever the value does. `modules` receives the user's modules that it uses."""
    return _Describer(set() if modules is None else modules).describe(value)


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each))]


@functools.lru_cache(256)
def instructions(code: CodeType) -> Sequence[dis.Instruction]:
    """Returns the bytecode of a function and of the functions nested in it."""
    return [step for each in _nested(code) for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]


class _Describer:
    def __init__(self, modules: set[ModuleType]) -> None:
        self._modules = modules
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not used again

    def describe(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if not isinstance(value, tuple | frozenset):  # equal constants may be one object or two
            if id(value) in self._seen:
                return f"<{self._seen[id(value)][0]}>"
            self._seen[id(value)] = len(self._seen), value
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        parts = value if isinstance(value, list | tuple) else self._parts(value)
        return f"{type(value).__name__}({', '.join(map(self.describe, parts))})"

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Cache):
            return []
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, counts, value.co_consts, value.co_names, value.co_varnames, value.co_freevars]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            module = sys.modules.get(value.__module__)
            if not (self._note(module) or module is None or value.__module__ == "__main__"):
                return [value.__module__, value.__qualname__]
            members = vars(value).items()
            return [value.__bases__, [pair for pair in members if callable(pair[1]) or not pair[0].startswith("__")]]
        if hasattr(value, "__array__") and hasattr(value, "shape"):
            with suppress(TypeError, RuntimeError):
                array = np.asarray(value)
                return [str(array.dtype), array.shape, digest(array.tobytes())]
        slots = inspect.getmembers(type(value), inspect.ismemberdescriptor) if hasattr(value, "__slots__") else []
        state = {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name, _ in slots}}
        text = repr(value)
        return [type(value), state or (None if " at 0x" in text else text), getattr(value, "__name__", None)]

    def _note(self, module: Any) -> bool:
        if own := is_users(module):
            self._modules.add(module)
        return own

    def _function(self, function: FunctionType) -> list[Any]:
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                cells.append(cell.cell_contents)
        if is_installed(function.__code__.co_filename):
            # A library's decorator may wrap the user's function.
            return [function.__module__, function.__qualname__, [cell for cell in cells if callable(cell)]]
        self._note(sys.modules.get(function.__module__))
        steps = instructions(function.__code__)
        loaded = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        imported = _imports(function, steps)
        used = [*cells, *(function.__globals__.get(name) for name in loaded), *imported]
        names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
        for value in used:  # the list grows, which follows package.module.function
            if self._note(value):
                members = [vars(value)[name] for name in names if name in vars(value)]
                used += [member for member in members if all(member is not other for other in used)]
        # A worker imports such a module afresh, so its file counts as well as what this process has of it.
        files = [digest(Path(vars(each)["__file__"]).read_bytes()) for each in used if imported and is_users(each)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, used, files]


def _imports(function: FunctionType, steps: Sequence[dis.Instruction]) -> list[ModuleType]:
    """Returns the user's modules that a function imports when it runs."""
    modules = []
    for level, names, statement in zip(steps, steps[1:], steps[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            with suppress(Exception):  # the function meets the same error when it is called, and that is reported
                spec = None if level.argval else find_spec(statement.argval.partition(".")[0])
                if not (spec and is_installed(spec.origin)):
                    modules.append(__import__(statement.argval, function.__globals__, None, names.argval, level.argval))
    return modules
