"""Loads a project's golden, input function and tolerances from tests/assets, and runs a golden on a case."""

import inspect
import math
import pkgutil
import random
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import Array, Arrays, Case, is_float, is_narrow, numpy_dtype
from bn3dlab.core.errors import DefinitionError
from bn3dlab.core.narrow import narrowed
from bn3dlab.operators import loader
from bn3dlab.operators.bands import limits_in_bands
from bn3dlab.operators.probing import Limit, as_floats, find_limits
from bn3dlab.operators.tolerance import Closeness, Reference, Tolerance
from bn3dlab.own_kernel.golden import as_stored, call_in_its_library, widened
from bn3dlab.projects.executors import AtkTest, Executor
from bn3dlab.projects.kernel_build import plain
from bn3dlab.projects.opdef import SHAPES, Binding, OpDef

_HINTS = {"ModuleNotFoundError": "Install it, or give a golden in op.py."}
FOLDER = "tests/assets"
_BOUNDS = {"rtol", "atol", "ptol", "threshold", "required_matched_ratio"}
_FAR = 2.0**-4  # of a result's size: no rounding moves it that much
_MARKS = (b"__golden__", b"__input__", b"__spec__", b"TestSpec")


@dataclass
class Assets:
    golden: Callable[..., Any] | None = None
    inputs: Callable[..., Any] | None = None
    tolerance: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by the output's dtype
    unused: list[str] = field(default_factory=list)  # the project's ways to compare, which are not run
    problem: str = ""  # why there is no golden, though the project has one
    lacks_inputs: bool = False  # its input function does not run, so the drawn inputs may be invalid
    needs_positives: bool = False  # the golden gives NaN on the default range
    source: str = ""  # of a golden that is not in tests/assets


def files(folder: Path) -> list[Path]:
    return sorted((folder / FOLDER).glob("*.py"))


def all_files(folder: Path) -> list[Path]:
    """Lists the files that a golden may come from."""
    own = files(folder)
    return own if (folder / FOLDER / "golden.py") in own else [*own, *sorted(folder.glob("tests/st/*/executor_*.py"))]


def run_file(file: Path) -> dict[str, Any]:
    """Runs a file with its folder on the path, as ops-test-kit does, and writes no bytecode into the project."""
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(file.parent))
    try:
        with redirect_stdout(sys.stderr):
            return vars(loader.execute(file, (file.parents[1],), _HINTS)[0])
    finally:
        sys.path.remove(str(file.parent))
        sys.dont_write_bytecode = setting


def _registered(file: Path, module: Mapping[str, Any], table: Any, names: set[str]) -> Any:
    own = [value for name, value in table.items() if plain(name) in names] if isinstance(table, Mapping) else []
    if own and isinstance(own[0], str) and own[0] not in module:
        raise DefinitionError(f"{file} registers {own[0]}, and defines nothing of that name.")
    return None if not own else module[own[0]] if isinstance(own[0], str) else own[0]


def _function(given: Any) -> Any:
    """Returns a spec's golden, which may also be a dotted name."""
    try:
        return pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise DefinitionError(f"The spec's golden, {given}, cannot be loaded: {error}.") from None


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


def load(folder: Path, definition: OpDef, *operator_names: str) -> Assets:
    """Returns what tests/assets has, with an ATK executor if it has no golden. What cannot load is a `problem`."""
    try:
        found = _load(folder, *operator_names)
    except DefinitionError as error:
        texts = b"".join(file.read_bytes() for file in files(folder))
        found = Assets(problem=str(error), lacks_inputs=b"__input__" in texts or b"customize_inputs" in texts)
    if found.golden is None and (test := AtkTest.find(folder, definition)):
        try:
            return replace(found, golden=test.golden(run_file), problem="", source=f"the ATK executor in {test.folder}")
        except DefinitionError as error:
            found.problem = found.problem or str(error)
    return found


def _load(folder: Path, *operator_names: str) -> Assets:
    names = {plain(name) for name in operator_names}
    found = Assets()
    specs = []
    for file in files(folder):
        if file.name != "golden.py" and not any(mark in file.read_bytes() for mark in _MARKS):
            continue  # a script that generates cases, say
        module = run_file(file)
        by_name = {name.removesuffix("TestSpec"): name for name in module if name.endswith("TestSpec")}
        specs += [_registered(file, module, table, names) for table in (by_name, module.get("__spec__"))]
        if not any(hasattr(spec, "golden") for spec in specs):
            found.golden = _registered(file, module, _for_the_kernel(file, module, "__golden__"), names) or found.golden
        found.inputs = _registered(file, module, _for_the_kernel(file, module, "__input__"), names) or found.inputs
    for spec in filter(None, specs):  # as in ops-test-kit, a spec goes before the older form
        found.golden = _function(getattr(spec, "golden", None)) or found.golden
        found.inputs = getattr(spec, "customize_inputs", None) or found.inputs
        found.tolerance = _tolerance(getattr(spec, "tolerance", None) or {})
        found.unused = [name for name in ("pre_compare", "compare") if getattr(spec, name, None)]
    if found.golden is None and (folder / FOLDER / "golden.py").is_file():
        raise DefinitionError(
            f"{folder / FOLDER / 'golden.py'} registers no golden for the kernel of {operator_names[0]}. "
            f'Add __golden__ = {{"kernel": {{"{operator_names[0]}": "the function\'s name"}}}}.'
        )
    return found


def _arguments(
    parameters: Sequence[inspect.Parameter], given: Mapping[str, Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Gives a tensor to the parameter of its name, and the other tensors to the other parameters in turn."""
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    by_position = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    others = [tensor for name, tensor in given.items() if name not in names]
    positional = []
    for name in by_position:
        if name not in given and (not others or (name in keywords and others[0] is None)):
            break
        positional.append(given[name] if name in given else others.pop(0))
    while others and others[-1] is None:
        others.pop()
    offered = {**keywords, **{name: given[name] for name in names if name in given}}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    taken = [name for name in offered if (takes_any or name in names) and name not in by_position[: len(positional)]]
    return [*positional, *others], {name: offered[name] for name in taken}


def _scalar(given: Any) -> Any:
    return given.reshape(()) if isinstance(given, np.ndarray) and given.shape == (1,) else given


def call(
    function: Callable[..., Any],
    given: Mapping[str, Any],
    keywords: Mapping[str, Any],
    seed: int = 0,
    in_its_library: bool = False,
) -> Any:
    """Calls a project's function with the tensors, and with those keywords that it takes."""
    if inspect.isclass(function):  # both making it and calling it take their arguments by name
        own = inspect.signature(function).parameters
        kept = {name: given[name] for name in given if name in own}
        instance = call(partial(function), {}, {**keywords, **kept})
        return call(instance, {name: given[name] for name in given if name not in kept}, {**keywords, **kept}, seed)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a function of numpy's or torch's
        parameters = []
    positional, named = _arguments(parameters, given, keywords)
    # Input functions draw from the global generators, and a verdict must be repeatable.
    state, other_state = np.random.get_state(), random.getstate()
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        with np.errstate(all="ignore"), redirect_stdout(sys.stderr), warnings.catch_warnings():
            if in_its_library:
                return call_in_its_library(function, named)
            warnings.simplefilter("ignore")  # a project's own are not the user's to act on
            try:
                return function(*positional, **named)
            except TypeError as error:
                if "only 0-dimensional arrays" not in str(error):
                    raise
            # Before numpy 2.4, int() took any array of one element.
            return function(*map(_scalar, positional), **{name: _scalar(each) for name, each in named.items()})
    finally:
        np.random.set_state(state)
        random.setstate(other_state)


def flattened(given: Any) -> list[Array | None]:
    if isinstance(given, list | tuple):
        return [array for each in given for array in flattened(each)]
    if given is None:
        return [None]
    if tensors.is_torch(given) and given.is_complex():
        given = sys.modules["torch"].view_as_real(given.resolve_conj())
    array = np.asarray(tensors.to_numpy(given) if tensors.is_torch(given) else given)
    return [np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array]


@dataclass(frozen=True)
class Golden:
    """A project's golden, for one case."""

    case: Case
    binding: Binding
    function: Callable[..., Any]
    by_name: bool  # it comes from op.py, and so takes its tensors by name and in float64
    unwritten: Collection[str]
    is_whole: bool = True  # else it may be given a band of the case's rows

    @cached_property
    def _keywords(self) -> Callable[[str | None], dict[str, Any]]:
        return cache(self.binding.keywords)  # they take longer than a small case's golden

    def reference(self, inputs: Arrays, tolerance: Tolerance, specs: Mapping[str, Mapping[str, Any]]) -> Reference:
        """Runs the golden. The project's own is judged by `specs` and the row, unless op.py gives a tolerance."""
        slots = self.binding.output_slots
        if not slots:
            raise DefinitionError(
                f"{self.case} has no output, so nothing would be checked. Give a row with output_shapes, and with "
                "output_inplace_indexes if the kernel updates its inputs."
            )
        answers = {}
        if any(slot.elements for slot in slots.values()) and not (answers := self._first_answers(inputs)):
            raise DefinitionError(f"The golden of {self.case} returns no output to judge, so nothing would be checked.")
        given = self.by_name or tolerance != Tolerance()
        limits = cache(partial(self._limits, inputs, answers, required=given))
        return Reference(answers, limits, tolerance if given else Closeness(slots, specs, inputs))

    def _first_answers(self, inputs: Arrays) -> Arrays:
        if self.by_name:
            return self._run(as_floats(inputs, np.float64))
        try:
            return self._run({name: array.copy() for name, array in inputs.items()})  # it may write to them
        except DefinitionError:
            # A golden that is written for the cross check expects 16-bit floats to come widened.
            with suppress(DefinitionError):
                return self._run(as_floats(inputs, np.float32), "float32")
            raise

    def _run(self, inputs: Arrays, floats: str | None = None) -> Arrays:
        binding = self.binding
        slots = binding.output_slots
        arguments = binding.arguments(widened(inputs) if self.by_name else inputs)
        with loader.user_code(f"The golden of {self.case} raised", {} if self.by_name else _HINTS):
            if self.by_name:
                given = call(self.function, {}, binding.attributes() | arguments, in_its_library=True)
            elif isinstance(self.function, Executor):
                given = call(self.function, {}, binding.attributes() | arguments)
            else:
                given = call(self.function, arguments, self._keywords(floats))
        answers = {}
        further = [name for slots in binding.outputs[len(binding.definition.outputs) :] for name in slots]
        paired = dict(self._paired(given))
        if binding.shaped_by_kernel:
            paired |= self._padded(paired)
        for name in [name for name, slot in slots.items() if slot.elements and name not in self.unwritten]:
            # None is how a project's own golden tells ops-test-kit not to compare an output.
            if (answer := paired.get(name)) is None and (self.by_name or name not in {*paired, *further}):
                raise DefinitionError(
                    f"The golden of {self.case} must return {name} too. If the kernel leaves it unwritten by design, "
                    f'say so in op.py: unwritten=["{name}"].'
                )
            if answer is not None:
                if (self.is_whole and answer.size != slots[name].elements) or answer.dtype.kind in "OSU":
                    raise DefinitionError(
                        f"The golden of {self.case} gives {name} as {answer.dtype} {answer.shape}, and the case "
                        f"says {slots[name].shape}. With no output_shapes, a row takes the project's infershape."
                    )
                if is_narrow(dtype := numpy_dtype(slots[name].dtype)):
                    answer = narrowed(answer, dtype)
                answers[name] = answer.ravel()
        return answers

    def _padded(self, paired: Mapping[str, Array | None]) -> Arrays:
        """Returns the outputs whose shapes the kernel decides, filled up with zeros, and those shapes."""
        slots = self.binding.output_slots
        padded = {SHAPES: np.zeros(slots[SHAPES].shape, np.uint64)}
        for row, name in zip(padded[SHAPES], self.binding.shaped_by_kernel, strict=True):
            if (answer := paired.get(name)) is None:
                raise DefinitionError(f"The golden of {self.case} must return {name}, whose shape the kernel decides.")
            row[: answer.ndim + 1] = answer.ndim, *answer.shape
            padded[name] = np.append(answer, np.zeros(max(slots[name].elements - answer.size, 0), answer.dtype))
        return padded

    def _paired(self, given: Any) -> Iterator[tuple[str, Array | None]]:
        binding = self.binding
        if isinstance(given, Mapping):
            names = [parameter.name for parameter in binding.definition.outputs]
            if not given.keys() <= set(names):
                raise DefinitionError(f"The golden must return {', '.join(names)}, not {', '.join(map(str, given))}.")
            for name, slots in zip(names, binding.outputs, strict=False):
                yield from zip(slots, flattened(given.get(name, [])), strict=False)
            return
        arrays = flattened(given)
        present = [name for name in binding.output_slots if name != SHAPES]
        with_absent = [name for slots in binding.outputs for name in slots or [""]]
        yield from zip(present if len(arrays) == len(present) else with_absent, arrays, strict=False)

    def overflows(self, inputs: Arrays) -> bool:
        """Tells whether the golden gives quite another result in float32 than in float64, as when a square is Inf."""
        narrow, wide = self._run(as_floats(inputs, np.float32), "float32"), self._widened(as_floats(inputs, np.float64))
        with np.errstate(all="ignore"):
            for name in narrow.keys() & wide.keys():
                stored = numpy_dtype(self.binding.output_slots[name].dtype)
                ours, exact = (answers[name].astype(stored).astype(np.float64) for answers in (narrow, wide))
                typical = np.abs(exact[np.isfinite(exact)]).sum() / exact.size
                if is_float(stored) and not np.allclose(ours, exact, _FAR, _FAR * typical, equal_nan=True):
                    return True
        return False

    def _widened(self, inputs: Arrays) -> Arrays:
        """Runs the golden on wider floats than the kernel's. Most take float64, and nearly all float32."""
        floats = next((array.dtype.name for array in inputs.values() if is_float(array.dtype)), None)
        with suppress(DefinitionError):
            return self._run(inputs, floats)
        return self._run(as_floats(inputs, np.float32), "float32")

    def _stored(self, answers: Arrays) -> Arrays:
        return {name: as_stored(name, each, self.binding.output_slots[name].dtype) for name, each in answers.items()}

    def _in_float64(self, inputs: Arrays) -> Arrays:
        return self._stored(self._widened(as_floats(inputs, np.float64)))

    def _limits(self, inputs: Arrays, answers: Arrays, required: bool) -> dict[str, Limit]:
        part = replace(self, is_whole=False)
        if self.by_name:
            values = self._stored(answers)
            return limits_in_bands(part._run, inputs, values) or find_limits(part._run, inputs, values)
        limits = {}
        with suppress(DefinitionError):
            banded = limits_in_bands(part._widened, inputs, answers, part._first_answers, part._in_float64)
            limits = banded or find_limits(part._widened, inputs, self._in_float64(inputs))
        if required and answers.keys() - limits.keys():
            raise DefinitionError(f"A tolerance in op.py needs the golden of {self.case} to run on float32.")
        return limits
