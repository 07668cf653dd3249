"""Runs a project's golden on one case, and makes its answers the expectation of every output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import Array, Arrays, Case, is_float, numpy_dtype
from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.base import Expected, Spec
from bn3dlab.operators.loader import describe
from bn3dlab.own_kernel import golden
from bn3dlab.own_kernel.tolerance import Tolerance
from bn3dlab.own_kernel.user_functions import as_stored
from bn3dlab.projects import closeness, plugins
from bn3dlab.projects.binding import Binding

_PIECE = 1 << 16
_GOLDENS_OWN_ERROR = 2.0**-6  # of the output's size. If float64 moves the golden further, it is another function then.


def flattened(given: Any) -> list[Array | None]:
    if isinstance(given, list | tuple):
        return [array for each in given for array in flattened(each)]
    return [
        None if given is None else np.asarray(tensors.to_numpy(given.detach()) if tensors.is_torch(given) else given)
    ]


class Judge:
    """For one set of inputs. `function` is the project's own; one from op.py takes and returns tensors by name."""

    def __init__(
        self,
        case: Case,
        binding: Binding,
        inputs: Arrays,
        function: Callable[..., Any],
        by_name: bool,
        tolerance: Tolerance,
        specs: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._case, self._binding, self._inputs, self._function = case, binding, inputs, function
        self._by_name, self._tolerance, self._specs = by_name, tolerance, specs
        if not binding.output_slots:
            raise DefinitionError(
                f"{case} has no output, so nothing would be checked. Give a row with output_shapes, and with "
                "output_inplace_indexes if the kernel updates its inputs."
            )
        self.slots = {name: slot for name, slot in binding.output_slots.items() if slot.elements}
        self.answers = self._first_answers() if self.slots else {}
        if self.slots and not self.answers:
            raise DefinitionError(f"The golden of {case} returns no output, so nothing would be checked.")

    def _first_answers(self) -> Arrays:
        if self._by_name:
            return self._run(golden.as_floats(self._inputs, np.float64))
        try:
            return self._run({name: array.copy() for name, array in self._inputs.items()})  # it may write to them
        except DefinitionError:
            # A golden that is written for the cross check expects 16-bit floats to come widened.
            with suppress(DefinitionError):
                return self._run(golden.as_floats(self._inputs, np.float32), "float32")
            raise

    def _run(self, inputs: Arrays, floats: str | None = None) -> Arrays:
        binding = self._binding
        arguments, keywords = binding.arguments(inputs), binding.keywords(floats)
        try:
            if self._by_name:
                names = [parameter.name for parameter in binding.definition.inputs]
                named = dict(zip(names, arguments, strict=True))
                given = plugins.call(self._function, [], {**binding.attributes(), **named})
            else:
                given = plugins.call(self._function, arguments, keywords)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise DefinitionError(f"The golden of {self._case} raised {describe(error)}") from None
        if any(output.shape_by_kernel for output in binding.definition.outputs):
            raise DefinitionError(f"The kernel of {self._case} decides an output's shape, so it cannot be judged.")
        answers = {}
        for name, answer in self._paired(given):
            if answer is not None and name in self.slots:
                if answer.size != self.slots[name].elements or answer.dtype.kind in "OSU":
                    raise DefinitionError(
                        f"The golden of {self._case} gives {name} as {answer.dtype} {answer.shape}, and the case "
                        f"says {self.slots[name].shape}. With no output_shapes, a row takes the project's infershape."
                    )
                answers[name] = answer.ravel()
        return answers

    def _paired(self, given: Any) -> Iterator[tuple[str, Array | None]]:
        binding = self._binding
        if isinstance(given, Mapping):
            names = [parameter.name for parameter in binding.definition.outputs]
            wanted = [name for name, slots in zip(names, binding.outputs, strict=False) if slots]
            if not set(wanted) <= given.keys() <= set(names):
                raise DefinitionError(f"The golden must return {', '.join(wanted)}, not {', '.join(map(str, given))}.")
            given = [given.get(name) for name in names]
        arrays, present = flattened(given), list(binding.output_slots)
        with_absent = [name for slots in binding.outputs for name in slots or [""]]
        names = present if len(arrays) == len(present) else with_absent
        if any(name in self.slots for name in names[len(arrays) :]):
            raise DefinitionError(
                f"The golden of {self._case} returns {len(arrays)} tensors, and the case has {', '.join(present)}. "
                "Return None for one that is not to be judged."
            )
        return zip(names, arrays, strict=False)

    def _widened(self, inputs: Arrays) -> Arrays:
        """A project's golden expects the kernel's dtypes. Most also take float64, and nearly all float32."""
        floats = next((array.dtype.name for array in inputs.values() if is_float(array.dtype)), None)
        with suppress(DefinitionError):
            return self._run(inputs, floats)
        return self._run(golden.as_floats(inputs, np.float32), "float32")

    def _stored(self, answers: Arrays) -> Arrays:
        return {
            n: as_stored(n, answer, Spec(self.slots[n].shape, self.slots[n].dtype)) for n, answer in answers.items()
        }

    @cached_property
    def _references(self) -> dict[str, golden.Reference]:
        if self._by_name:
            return golden.references(self._run, self._inputs, self._stored(self.answers))
        with suppress(DefinitionError):
            precise = self._stored(self._widened(golden.as_floats(self._inputs, np.float64)))
            return golden.references(self._widened, self._inputs, precise)
        return {}

    @cached_property
    def _noise(self) -> Arrays:
        noise = {name: np.zeros(answer.size) for name, answer in self.answers.items()}
        for name in self._references.keys() & noise.keys():
            reference = self._references[name]
            if not is_float(numpy_dtype(self.slots[name].dtype)):
                noise[name] = reference.slack
                continue
            sizes = np.nan_to_num(np.abs(self.answers[name].astype(np.float64)), posinf=0)
            most = _GOLDENS_OWN_ERROR * np.maximum(sizes, (sizes / sizes.size).sum())
            own = np.abs(self.answers[name].astype(np.float64) - reference.value)
            noise[name] = np.where(own <= most, own + golden.LIMIT * reference.unit + reference.slack, 0)
        return noise

    def expect(self) -> Iterator[Expected]:
        from_floats = any(is_float(array.dtype) for array in self._inputs.values())
        for name, answer in self.answers.items():
            slot = self.slots[name]
            if self._by_name or self._tolerance != Tolerance():
                if name not in self._references:
                    raise DefinitionError(f"A tolerance in op.py needs the golden of {self._case} to run on float32.")
                for start in range(0, answer.size, _PIECE):
                    yield self._tolerance.expected(name, start, self._references[name], slice(start, start + _PIECE))
            else:
                rule = closeness.rule_for(slot, self._specs, from_floats)
                noise, before = partial(self._noise_of, name), self._inputs.get(name)
                yield from closeness.expectations(name, answer, slot.dtype, rule, noise, before)

    def _noise_of(self, name: str) -> Array:
        return self._noise[name]
