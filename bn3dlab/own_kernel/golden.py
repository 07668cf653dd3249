"""What `Kernel` and `Project` share: a user's AscendC, which the user's golden judges, and their arguments' checks."""

import inspect
import json
import re
import traceback
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import (
    HELD_AS,
    TENSOR_DTYPES,
    Array,
    Arrays,
    Case,
    is_float,
    is_narrow,
    numpy_dtype,
    type_name,
)
from bn3dlab.core.errors import BackendError, DefinitionError, InputError, NoKernel, Unsupported
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.core.narrow import narrowed
from bn3dlab.operators import loader
from bn3dlab.operators.base import STANDARDS, Operator, far_from
from bn3dlab.operators.distributions import DISTRIBUTIONS
from bn3dlab.operators.fingerprint import Cache, fingerprint
from bn3dlab.operators.specs import Expected, Spec, choose
from bn3dlab.operators.tiler import ANY_WHOLE_NUMBER, IDENTIFIER, Buffer, Knob, Target
from bn3dlab.operators.tolerance import Bound, Reference, Tolerance
from bn3dlab.own_kernel.doubts import doubtful, is_within_rounding
from bn3dlab.toolchain.build import digest

T = TypeVar("T")
_NEAR = 2.0**-6  # a result this close needs no excuse
Draw = Callable[[Case, np.random.Generator], Mapping[str, Any]]
# The keywords and JSON keys that stand beside an operator's options.
TAKEN = frozenset(
    """operator case cases shape shapes dtype dtypes layout layouts backend chip config out seed trials results progress
    remeasure storage devices sampler warm_start timeout build_timeout tensors distribution rounds peers values
    inputs core_order auto_sync timeline json help study best default baseline speedup outcome ties cache identity
    runs notes passed reason outputs vendor host machine versions status error trial winner tile cores
    judged knobs find_knobs memory_limit require_outputs budget sarif write_baseline changed_since""".split()  # noqa: SIM905
)


class GoldenOperator(Operator):
    """An operator that is made of a user's functions and AscendC, and is judged by a golden."""

    least_axis = 0
    _supports: Callable[[Case], Any] | None = None
    _distributions: Sequence[str] = tuple(DISTRIBUTIONS)

    def __init__(
        self, name: str, knobs: Any, functions: Mapping[str, Any], rtol: Bound, atol: Bound, standard: str | None
    ) -> None:
        self.name = identifier("The name", name)
        for what, function in functions.items():
            if not callable(function):
                raise InputError(f"{what} must be a function, not {function!r:.60}.")
        self.knobs = {knob: _knob(knob, values) for knob, values in mapping("knobs", knobs).items()}
        self.tolerance = Tolerance(rtol, atol, None if standard is None else choose("standard", standard, STANDARDS))
        self._digests: dict[str, str] = {}
        self._cache = Cache()

    def _declare(self, unwritten: Any, zeroed: Any) -> None:
        self.unwritten = [identifier("An output's name", name) for name in listed("unwritten", unwritten)]
        self.zeroed = [identifier("An output's name", name) for name in listed("zeroed", zeroed)]

    def _declare_domain(self, supports: Any, distributions: Any) -> None:
        if not (supports is None or callable(supports)):
            raise InputError(f"supports must be a function of the case, not {supports!r:.60}.")
        self._supports = supports
        if distributions is not None:
            known = ["ordinary", *DISTRIBUTIONS]
            self._distributions = [
                choose("distribution", name, known) for name in listed("distributions", distributions)
            ]

    def supports(self, case: Case) -> bool:
        with loader.user_code(f"supports of {case} raised"):
            return self._supports is None or bool(self._supports(case))

    @property
    def distributions(self) -> Sequence[str]:
        return [name for name in self._distributions if name != "ordinary"]

    def excuse(self, case: Case, inputs: Arrays, outputs: Arrays) -> int:
        reference = self._reference(case, inputs)
        with np.errstate(all="ignore"):
            marked = doubtful(reference, lambda tamed: self._run_golden(case, tamed).answers, inputs, outputs)
            count = 0
            for name, doubt in marked.items():
                flat, answers = outputs[name].reshape(-1), reference.answers[name][doubt]
                near = np.isclose(flat[doubt].astype(np.float64), answers.astype(np.float64), _NEAR, equal_nan=True)
                flat[doubt], count = answers, count + int(np.count_nonzero(~near))
        return count

    def is_plainly_right(self, case: Case, inputs: Arrays, outputs: Arrays) -> bool:
        reference = self._reference(case, inputs)
        return all(is_within_rounding(reference, name, outputs[name].reshape(-1)) for name in reference.answers)

    def _tensors_of(self, case: Case, outputs: Collection[str]) -> list[str]:
        """Names the case's tensors that are these outputs."""
        return list(outputs)

    def unwritten_tensors(self, case: Case) -> list[str]:
        return self._tensors_of(case, self.unwritten)

    def zeros(self, case: Case) -> dict[str, float]:
        """Returns the outputs that the caller fills before a launch, each with its 0."""
        names = self._tensors_of(case, self.zeroed)
        if both := [name for name in names if name in self.input_specs(case)]:
            raise DefinitionError(f"{both[0]} is updated in place, so it cannot be zeroed. Let `inputs` give zeros.")
        return dict.fromkeys(names, 0)

    def advice(self, output: str) -> str:
        """Says how to declare an output that seems never to be written."""
        return (
            f'If the kernel leaves {output} unwritten by design, say so in op.py: unwritten=["{output}"]. '
            f'If it needs its caller to zero it: zeroed=["{output}"].'
        )

    @contextmanager
    def _defining(self, name: str) -> Iterator[None]:
        """Names the definition in its constructor's errors. One that no op.py makes is then known by its name."""
        try:
            yield
        except Unsupported:
            raise
        except InputError as error:
            raise DefinitionError(f"In the definition of {name}: {error}") from None
        if _op_folder() is None:
            loader.defined[name] = self

    def _digest(self, parts: Mapping[str, Any]) -> dict[str, str]:
        declared = {"the declared outputs": [self.unwritten, self.zeroed]} if self.unwritten or self.zeroed else {}
        parts = {**parts, **declared, "the tolerance": self.tolerance}
        return {name: digest(fingerprint(part)) for name, part in parts.items()}

    @once_if_frozen
    def _notice_changes(self) -> None:
        """Takes the digests anew, since a notebook may have changed a global that the golden reads."""
        if (digests := self.digests()) != self._digests:
            self._digests = digests
            self.revision += 1

    def _cached(self, name: str, key: object, make: Callable[[], T]) -> T:
        """Returns a value that is kept until its key or the definition changes."""
        return self._cache.get(name, (self._digests, key), make)

    def _chip_of(self, target: Target) -> str:
        if target.chip is None:
            raise NoKernel(f"{self.name} has no kernel for the {target.name} back end.")
        if self.chips and target.chip not in self.chips:
            raise BackendError(f"The kernel of {self.name} does not support {target.chip}, only {list(self.chips)}.")
        return target.chip

    def inputs(self, case: Case) -> list[Spec]:
        return list(self.input_specs(case).values())

    def outputs(self, case: Case) -> list[Spec]:
        return list(self.output_specs(case).values())

    def buffers(self, case: Case) -> list[Buffer]:
        zeros = self.zeros(case)
        return [replace(each, in_place=True) if each.name in zeros else each for each in super().buffers(case)]

    def unjudged(self, case: Case, inputs: Arrays) -> list[str]:
        answers = self._reference(case, inputs).answers
        return [name for name, spec in self.output_specs(case).items() if spec.nbytes and name not in answers]

    @abstractmethod
    def _run_golden(self, case: Case, inputs: Arrays) -> Reference: ...

    def _reference(self, case: Case, inputs: Arrays) -> Reference:
        """Returns what the golden says of these inputs. It is kept, since a sweep judges every trial on the same."""
        key = case_key(case), [digest(np.ravel(array).view(np.uint8).data) for array in inputs.values()]
        return self._cached("stand-in" if self.unproven else "reference", key, lambda: self._run_golden(case, inputs))

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        return self._reference(case, inputs).expect()

    def blank(self, case: Case, inputs: Arrays, outputs: Arrays) -> None:
        answers = self._reference(case, inputs).answers
        for name, output in outputs.items():
            flat = output.reshape(-1)
            if name in inputs:
                output[...] = inputs[name]
            elif name not in answers or name in self.zeros(case):
                flat[:] = 0
            elif is_float(flat.dtype):
                flat[:] = np.nan
                flat[np.isnan(answers[name].astype(np.float64, copy=False))] = 0
            else:
                flat[:] = far_from(answers[name].astype(flat.dtype))


def case_key(case: Case) -> str:
    return json.dumps(case.to_dict())


def drawn(draw: Draw, case: Case, seed: int) -> Arrays:
    """Returns the arrays that a definition's `inputs` function gives."""
    hints = {repr(case.dtype): "numpy's dtype for the case is case.numpy_dtype."}
    with loader.user_code(f"inputs of {case} raised", hints):
        given = draw(case, np.random.default_rng(seed))
    return as_arrays("inputs", given)


def call_by_name(function: Callable[..., Any], case: Case, arrays: Mapping[str, Any]) -> Any:
    """Calls a function with those of the tensors, the options and `case` that it has parameters for."""
    offered = {"case": case, **case.options, **arrays}
    parameters = inspect.signature(function).parameters.values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            names |= {*case.options, *arrays}
        elif p.name in names and p.name not in offered and p.default is p.empty:
            raise TypeError(f"it takes {p.name}, which is none of the inputs and options ({', '.join(offered)})")
    return call_in_its_library(function, {name: value for name, value in offered.items() if name in names})


def _names_torch(function: Callable[..., Any]) -> bool:
    code, scope = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    modules = [value.__name__ for value in scope.values() if inspect.ismodule(value)]
    return any(name.partition(".")[0] == "torch" for name in (*modules, *(code.co_names if code else ())))


def call_in_its_library(function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """Calls a function on arrays. One that may be written in torch, and does not take them, then gets tensors."""
    if not _names_torch(function):
        return function(**given)
    spare = {name: tensors.as_torch(value) for name, value in given.items()}  # it may write to the arrays, then raise
    try:
        return function(**given)
    except (TypeError, AttributeError) as error:
        if not re.search("numpy|ndarray|keyword argument|not callable", str(error)):
            raise
    return function(**spare)


def as_arrays(who: str, given: Any) -> Arrays:
    if not isinstance(given, Mapping):
        raise DefinitionError(f'{who} must return a dict of arrays, as in {{"x": x}}, not {type(given).__name__}.')
    arrays = {}
    for name, value in given.items():
        if not (isinstance(name, str) and IDENTIFIER.fullmatch(name)):
            raise DefinitionError(f"{who} returns a tensor named {name!r}; expected letters, digits and underscores.")
        try:
            arrays[name] = np.asarray(tensors.to_numpy(value) if tensors.is_torch(value) else value)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"{who} returns a {name} that is no array: {error}") from None
        if type_name(arrays[name].dtype) not in TENSOR_DTYPES.keys() - HELD_AS.keys():
            raise DefinitionError(f"{who} returns {name} as {arrays[name].dtype}; expected floats, integers or bools.")
    return arrays


def widened(inputs: Arrays) -> Arrays:
    """Returns the inputs with the narrow ones in a dtype that numpy can compute in: that of the floats beside them."""
    wide = next((array.dtype for array in inputs.values() if is_float(array.dtype)), np.float64)
    return inputs | {name: array.astype(wide) for name, array in inputs.items() if is_narrow(array.dtype)}


def as_stored(name: str, answer: Array, wanted: str) -> Array:
    """Returns a golden's answer as it is compared: floats in float64, and the others in the output's dtype."""
    dtype = numpy_dtype(wanted)
    if is_float(dtype):
        return answer.astype(np.float64)
    if is_narrow(dtype) and (wanted != "int4" or is_narrow(answer.dtype)):
        return narrowed(answer, dtype)
    with np.errstate(invalid="ignore"):
        stored = answer.astype(dtype)
    if (lost := np.flatnonzero(stored.astype(np.int8) != answer if wanted == "int4" else stored != answer)).size:
        raise DefinitionError(f"{name} is {wanted}, which cannot hold the golden's {answer[lost[0]]}.")
    return stored


def identifier(what: str, name: Any) -> str:
    if not (isinstance(name, str) and IDENTIFIER.fullmatch(name)):
        raise InputError(f"{what} must be letters, digits and underscores, and start with no digit, not {name!r}.")
    return name


def mapping(what: str, given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"{what} must be a dict, not {given!r:.60}.")
    return dict(given or {})


def listed(what: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not np.iterable(given):
        raise InputError(f"{what} must be a list, such as [{given!r}].")
    return [item.item() if isinstance(item, np.generic) else item for item in given]


def _op_folder() -> Path | None:
    """Returns the folder of the op.py that is running, if one is."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((file.resolve().parent for file in files if file.name == "op.py"), None)


def locate(given: Any, is_folder: bool = False) -> Path:
    if not isinstance(given, str | Path):
        raise InputError(f"Expected a path, not {given!r:.60}.")
    places = [start / Path(given).expanduser() for start in filter(None, [_op_folder(), Path.cwd()])]
    for place in places:
        if place.is_dir() if is_folder else place.is_file():
            if any(mark in str(place.resolve()) for mark in '"\n'):
                raise InputError(f"#include cannot name {place}, which has a quote or a line break in it.")
            return place.resolve()
    raise InputError(f"{given} was not found. Sought: {' and '.join(dict.fromkeys(map(str, places)))}.")


def _knob(name: Any, given: Any) -> Knob:
    identifier("A knob's name", name.partition("@")[0] if isinstance(name, str) else name)
    values = listed(f"The knob {name}", given)
    if not values or not all(isinstance(value, int | float | str) and "\n" not in str(value) for value in values):
        raise InputError(f"The knob {name} must list at least one number or word, not {given!r:.60}.")
    span = ANY_WHOLE_NUMBER if all(type(value) is int for value in values) else None
    return Knob(name, tuple(dict.fromkeys(values)), values[0], name if name.isupper() else None, span)
