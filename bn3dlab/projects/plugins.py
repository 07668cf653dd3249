"""A project's own golden, input function and tolerances, from the files in tests/assets."""

import inspect
import math
import pkgutil
import random
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.loader import describe
from bn3dlab.projects.kernel_build import plain

FOLDER = "tests/assets"
_BOUNDS = {"rtol", "atol", "ptol", "threshold", "required_matched_ratio"}
_MARKS = (b"__golden__", b"__input__", b"__spec__", b"TestSpec")


@dataclass
class Plugins:
    golden: Callable[..., Any] | None = None
    inputs: Callable[..., Any] | None = None
    tolerance: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by the output's dtype
    unused: list[str] = field(default_factory=list)  # the project's ways to compare, which are not run


def files(folder: Path) -> list[Path]:
    return sorted((folder / FOLDER).glob("*.py"))


def _module(file: Path) -> dict[str, Any]:
    """Not by importing, which would write bytecode into the project."""
    module = types.ModuleType(f"bn3dlab_plugin_{file.stem}")
    module.__file__, wrote = str(file), sys.dont_write_bytecode
    sys.modules[module.__name__], sys.dont_write_bytecode = module, True
    sys.path.insert(0, str(file.parent))
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        hint = " Install it, or give a golden in op.py." if isinstance(error, ModuleNotFoundError) else ""
        raise DefinitionError(f"{file} cannot be loaded: {describe(error)}{hint}") from None
    finally:
        sys.path.remove(str(file.parent))
        sys.dont_write_bytecode = wrote
        for neighbour in file.parent.glob("*.py"):  # another project may have a helper of that name
            if getattr(sys.modules.get(neighbour.stem), "__file__", None) == str(neighbour):
                del sys.modules[neighbour.stem]
    return vars(module)


def _registered(file: Path, module: Mapping[str, Any], table: Any, names: set[str]) -> Any:
    own = [value for name, value in table.items() if plain(name) in names] if isinstance(table, Mapping) else []
    if own and isinstance(own[0], str) and own[0] not in module:
        raise DefinitionError(f"{file} registers {own[0]}, and defines nothing of that name.")
    return None if not own else module[own[0]] if isinstance(own[0], str) else own[0]


def _function(given: Any) -> Any:
    """A spec's golden may also be a dotted name, or a class whose constructor takes the attributes."""
    if isinstance(given, str):
        try:
            return _function(pkgutil.resolve_name(given))
        except (ImportError, AttributeError, ValueError) as error:
            raise DefinitionError(f"The spec's golden, {given}, cannot be loaded: {error}.") from None
    if not inspect.isclass(given):
        return given
    return lambda *tensors, **keywords: call(call(given, [], keywords), tensors, keywords)


def _for_the_kernel(file: Path, module: Mapping[str, Any], mark: str) -> Any:
    if not isinstance(table := module.get(mark, {}), Mapping):
        raise DefinitionError(f'{file}: {mark} must be a dict, as in {{"kernel": {{"my_op": "my_function"}}}}.')
    return table.get("kernel")


def _tolerance(given: Any) -> Any:
    specs = list(given.values()) if isinstance(given, Mapping) else [None]
    for spec in specs:
        if not isinstance(spec, Mapping) or not all(
            isinstance(spec[key], Real) and 0 <= spec[key] < math.inf for key in spec.keys() & _BOUNDS
        ):
            raise DefinitionError(
                f"The spec's tolerance must be like {{'float16': {{'standard': 'close', 'rtol': 0.001}}}}, "
                f"not {given!r:.100}."
            )
    return given


def load(folder: Path, *operator_names: str) -> Plugins:
    names, found, specs = {plain(name) for name in operator_names}, Plugins(), []
    for file in files(folder):
        if file.name != "golden.py" and not any(mark in file.read_bytes() for mark in _MARKS):
            continue  # a script that generates cases, say
        module = _module(file)
        by_name = {name.removesuffix("TestSpec"): name for name in module if name.endswith("TestSpec")}
        specs += [_registered(file, module, table, names) for table in (by_name, module.get("__spec__"))]
        if not any(hasattr(spec, "golden") for spec in specs):
            found.golden = _registered(file, module, _for_the_kernel(file, module, "__golden__"), names) or found.golden
        found.inputs = _registered(file, module, _for_the_kernel(file, module, "__input__"), names) or found.inputs
    for spec in filter(None, specs):  # as in ops-test-kit, a spec goes before the older form
        found.golden = _function(getattr(spec, "golden", None)) or found.golden
        found.inputs = getattr(spec, "customize_inputs", None) or found.inputs
        found.tolerance = _tolerance(getattr(spec, "tolerance", None) or {})
        found.unused = [name for name in ("pre_compare", "compare") if hasattr(spec, name)]
    if found.golden is None and (folder / FOLDER / "golden.py").is_file():
        raise DefinitionError(
            f"{folder / FOLDER / 'golden.py'} registers no golden for the kernel of {operator_names[0]}. "
            f'Add __golden__ = {{"kernel": {{"{operator_names[0]}": "the function\'s name"}}}}.'
        )
    return found


def call(function: Callable[..., Any], tensors: Sequence[Any], keywords: Mapping[str, Any], seed: int = 0) -> Any:
    """Tensors go by position, and those of the keywords that it takes by name."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a function of numpy's or torch's
        parameters = []
    by_position = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = list(tensors)
    while given and given[-1] is None and len(given) > len(by_position):
        given.pop()
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    taken = {name for name in keywords if takes_any or name in [p.name for p in parameters]}
    # Input functions draw from the global generators, and a verdict must be repeatable.
    state, other_state = np.random.get_state(), random.getstate()
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        with np.errstate(all="ignore"), redirect_stdout(sys.stderr):
            return function(*given, **{name: keywords[name] for name in taken - set(by_position[: len(given)])})
    finally:
        np.random.set_state(state)
        random.setstate(other_state)
