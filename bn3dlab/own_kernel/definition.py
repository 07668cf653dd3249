"""An operator that is defined by a plain AscendC file and three functions. Users meet it as bn3dlab.Kernel."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import DTYPES, Array, Arrays, Case, is_float, type_name
from bn3dlab.core.errors import BackendError, DefinitionError, InputError, NoKernel
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators.base import Expected, Operator, Peers, Spec
from bn3dlab.operators.fingerprint import fingerprint
from bn3dlab.operators.loader import describe
from bn3dlab.operators.tiler import Target
from bn3dlab.own_kernel.golden import Reference, as_floats, references
from bn3dlab.own_kernel.launch_tiler import LaunchTiler, Program
from bn3dlab.own_kernel.tolerance import Tolerance
from bn3dlab.own_kernel.user_functions import as_arrays, as_stored, call_by_name
from bn3dlab.toolchain.build import digest

_PIECE = 1 << 16


def _key(case: Case) -> str:
    return json.dumps(case.to_dict())


class Definition(Operator):
    """Its tensors' names, shapes and dtypes are known only from running `inputs` and `golden` on a case."""

    ranks = range(1, 33)
    program: Program
    draw: Callable[[Case, np.random.Generator], Any]
    golden: Callable[..., Any]
    tolerance: Tolerance
    output_dtypes: Mapping[str, str]
    peer_functions: Mapping[str, Callable[..., Any]]

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._digests: dict[str, str] = {}
        self._input_specs: dict[str, dict[str, Spec]] = {}
        self._output_specs: dict[str, dict[str, Spec]] = {}
        self._references: tuple[object, dict[str, Reference]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_references": None}

    def digests(self) -> dict[str, str]:
        program = self.program
        parts = {
            "the inputs function": self.draw,
            "the golden": self.golden,
            "the launch function": program.launch,
            "the knobs": {name: knob.values for name, knob in program.knobs.items()},
            "the entry": [program.entry, program.auto_sync, sorted(self.output_dtypes.items())],
            "the tolerance": self.tolerance,
        }
        digests = {name: digest(fingerprint(part)) for name, part in parts.items()}
        return digests | {name: own for name, own in super().digests().items() if name != f"{self.name}/op.py"}

    def _notice_changes(self) -> None:
        """A notebook may have changed a global that the golden reads."""
        if (digests := self.digests()) != self._digests:
            self._forget()
            self._digests = digests
            self.revision += 1

    def case(self, shape: Any, dtype: Any = None, layout: str | None = None, **options: Any) -> Case:
        self._notice_changes()
        return super().case(shape, dtype, layout, **options)

    def defines(self, options: Mapping[str, Any]) -> dict[str, str]:
        return {}

    def tiler(self, case: Case, target: Target) -> LaunchTiler:
        if target.chip is None:
            raise NoKernel(f"{self.name} has no kernel for the {target.name} back end.")
        if self.chips and target.chip not in self.chips:
            raise BackendError(f"The kernel of {self.name} does not support {target.chip}, only {list(self.chips)}.")
        return LaunchTiler(case, target, self.program, partial(self.buffers, case))

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        try:
            drawn = self.draw(case, np.random.default_rng(seed))
        except MemoryError:
            raise
        except Exception as error:
            hint = " numpy's dtype for the case is case.numpy_dtype." if repr(case.dtype) in str(error) else ""
            raise DefinitionError(f"inputs of {case} raised {describe(error)}{hint}") from None
        # Copies, so that a kernel cannot harm an array that the function keeps, or see two inputs as one.
        inputs = {name: np.array(array, order="C") for name, array in as_arrays("inputs", drawn).items()}
        for name in inputs.keys() & self.options.keys():
            raise DefinitionError(f"{name} is both an input and an option of {self.name}.")
        specs = {name: Spec(array.shape, type_name(array.dtype)) for name, array in inputs.items()}
        known = self._input_specs.setdefault(_key(case), specs)
        if list(known.items()) != list(specs.items()):
            raise DefinitionError(f"inputs must give {case} the same names, shapes and dtypes for every seed.")
        return inputs

    def _answers(self, case: Case, inputs: Arrays) -> Arrays:
        try:
            with np.errstate(all="ignore"):
                given = call_by_name(self.golden, case, inputs)
        except MemoryError:
            raise
        except Exception as error:
            raise DefinitionError(f"The golden of {case} raised {describe(error)}") from None
        return as_arrays("The golden", given)

    def input_specs(self, case: Case) -> dict[str, Spec]:
        if _key(case) not in self._input_specs:
            self.make_inputs(case, 0)
        return self._input_specs[_key(case)]

    def output_specs(self, case: Case) -> dict[str, Spec]:
        if _key(case) not in self._output_specs:
            answers = self._answers(case, as_floats(self.make_inputs(case, 0), np.float64))
            if not any(answer.size for answer in answers.values()):
                raise DefinitionError(f"The golden of {case} returns no element, so nothing would be checked.")
            for name in {*self.output_dtypes, *self.tolerance.outputs} - answers.keys():
                raise DefinitionError(
                    f"The definition speaks of an output {name}; the golden has {', '.join(answers)}."
                )
            self._output_specs[_key(case)] = {name: self._spec(case, name, answer) for name, answer in answers.items()}
        return self._output_specs[_key(case)]

    def _spec(self, case: Case, name: str, answer: Array) -> Spec:
        if in_place := self.input_specs(case).get(name):
            if in_place.shape != answer.shape:
                raise DefinitionError(
                    f"The golden returns {name} with shape {answer.shape}. It is updated in place, so it must keep "
                    f"the input's, {in_place.shape}."
                )
            return in_place
        floats = case.dtype if case.dtype in DTYPES else "fp32"
        own = floats if is_float(answer.dtype) else type_name(answer.dtype)
        return Spec(answer.shape, self.output_dtypes.get(name, own))

    def inputs(self, case: Case) -> list[Spec]:
        return list(self.input_specs(case).values())

    def outputs(self, case: Case) -> list[Spec]:
        return list(self.output_specs(case).values())

    def case_of(self, given: Mapping[Any, Tensor], shape: Any = None, dtype: Any = None, **options: Any) -> Case:
        """Tries the shape and the dtype of each given tensor, until `inputs` makes tensors like them all."""
        for name, tensor in given.items():
            tensors.require_tensor(name if isinstance(name, str) else f"Argument {name + 1}", tensor)
        facts = {name: (tuple(tensor.shape), tensors.type_name(tensor)) for name, tensor in given.items()}
        shapes = [own for own, _ in facts.values() if own and 0 not in own] if shape is None else [shape]
        own_dtypes = sorted((own for _, own in facts.values() if own in self.dtypes), key=lambda own: own not in DTYPES)
        dtypes = [*own_dtypes, self.dtypes[0]] if dtype is None else [dtype]
        self._notice_changes()  # once, since it walks all of the definition's code
        make_case = super().case
        cases = [make_case(each, kind, **options) for each in shapes or [None] for kind in dict.fromkeys(dtypes)]
        for case in cases:
            with suppress(DefinitionError):
                specs = self.input_specs(case)
                wanted = [(name, n, (spec.shape, spec.dtype)) for n, (name, spec) in enumerate(specs.items())]
                if all(facts.get(name, facts.get(n, fact)) == fact for name, n, fact in wanted):
                    return case
        try:
            self.input_specs(cases[0])
        except DefinitionError as error:
            raise InputError(f"These tensors do not show the case's shape. Give it, as `shape`. {error}") from None
        return cases[0]  # the caller names the tensor that does not fit

    @property
    def leading_inputs(self) -> Sequence[str]:
        named = [
            each.name for each in inspect.signature(self.golden).parameters.values() if each.kind != each.VAR_KEYWORD
        ]
        return [name for name in named if name not in ("case", *self.options)]

    def shape_hint(self, case: Case) -> str:
        return f"which is what `inputs` makes for shape {case.shape} and dtype {case.dtype}"

    def parameter_axis(self, case: Case, output: str) -> int | None:
        rank = len(self.output_specs(case)[output].shape)
        return rank - 1 if rank else None

    def _reference(self, case: Case, inputs: Arrays) -> dict[str, Reference]:
        """Kept, since a sweep judges every trial on the same inputs."""
        key = _key(case), [digest(np.ascontiguousarray(array).tobytes()) for array in inputs.values()]
        if self._references is None or self._references[0] != key:
            answers, values = self._answers(case, as_floats(inputs, np.float64)), {}
            for name, spec in self.output_specs(case).items():
                if name not in answers or answers[name].shape != spec.shape:
                    raise DefinitionError(
                        f"The golden must give {name} the shape {spec.shape} for all inputs of {case}."
                    )
                if answers[name].size:
                    values[name] = as_stored(name, answers[name].ravel(), spec)
            self._references = key, references(partial(self._answers, case), inputs, values)
        return self._references[1]

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        for name, reference in self._reference(case, inputs).items():
            for start in range(0, reference.value.size, _PIECE):
                yield self.tolerance.expected(name, start, reference, slice(start, start + _PIECE))

    def blank(self, case: Case, inputs: Arrays, outputs: Arrays) -> None:
        super().blank(case, inputs, outputs)
        for name, reference in self._reference(case, inputs).items():
            if name not in inputs and is_float(reference.value.dtype):
                outputs[name].reshape(-1)[np.isnan(reference.value)] = 0

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> Peers:
        return self.card_peers(case, list(inputs.values()))

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> Peers:
        def call(name: str) -> Any:
            try:
                return call_by_name(self.peer_functions[name], case, named)
            except Exception as error:
                raise DefinitionError(f"The peer {name} raised {describe(error)}") from None

        named = dict(zip(self.input_specs(case), inputs, strict=True))
        return {name: partial(call, name) for name in self.peer_functions}
