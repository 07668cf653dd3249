"""Defines `Kernel`: an operator that is made of a plain AscendC file, its inputs, its golden and its launch."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from bn3dlab.calls.dispatch import call_untyped
from bn3dlab.core import tensors
from bn3dlab.core.case import (
    DTYPES,
    NARROW_DTYPES,
    OTHER_DTYPES,
    Array,
    Arrays,
    Case,
    Config,
    is_float,
    numpy_dtype,
    parse_dtype,
    parse_shape,
    type_name,
)
from bn3dlab.core.errors import DefinitionError, Infeasible, InputError, NotJudged
from bn3dlab.core.tensors import Tensor
from bn3dlab.emulator import CHIPS
from bn3dlab.operators import Option, Spec, choose
from bn3dlab.operators.bands import limits_in_bands
from bn3dlab.operators.base import Peers
from bn3dlab.operators.loader import user_code
from bn3dlab.operators.probing import Limit, as_floats, find_limits
from bn3dlab.operators.tiler import Target
from bn3dlab.operators.tolerance import Bound, Reference
from bn3dlab.own_kernel.golden import (
    TAKEN,
    Draw,
    GoldenOperator,
    as_arrays,
    as_stored,
    call_by_name,
    case_key,
    drawn,
    identifier,
    listed,
    locate,
    mapping,
    widened,
)
from bn3dlab.own_kernel.growth import grown, small_shapes
from bn3dlab.own_kernel.launch_tiler import KernelFile, LaunchTiler
from bn3dlab.workspace import PathLike

_SMALL_ELEMENTS = 1 << 22


class Kernel(GoldenOperator):
    """An operator of your own. It goes wherever an operator's name does, and can be called on arrays.

    `source` is plain AscendC, and `entry` its __global__ function. A relative path starts at op.py's folder, else at
    the current one.

    `inputs(case, rng)` returns the arrays by name. `golden` gets those and the options by name, floats as float64, and
    returns the outputs by name; one with an input's name is updated in place. `launch(case, config)` returns "blocks"
    and "arguments", in which a string names a tensor and a dict fills a struct. It may add "workspace" (bytes),
    "tiling_key", "defines" and "struct", or return a list of launches, each with an "entry". A ValueError from it makes
    a configuration infeasible.

    `knobs` lists the values to search, the default first; a knob in capitals is also a macro. `options` gives each
    option's default, or a list of words. `outputs` gives the dtypes of those that do not have the case's. With no
    `rtol`, `atol` or `standard`, the limit is found from the golden. `shapes` and `dtypes` are the cases of `bench`,
    and the last shape and the first dtype are the defaults. `peers` are functions like the golden, for `bench` to time.

    `unwritten` names outputs that the kernel leaves alone by design: the golden gives their shapes, and they are not
    judged. `zeroed` names those that the caller fills with zeros before a launch.

    `supports(case)` tells whether the kernel is meant to take a case, and `distributions` names the hard inputs on
    which it is meant to be right. By default a search holds it to every case that `launch` accepts, and to all of them.
    """

    ranks = range(1, 33)

    def __init__(
        self,
        name: str,
        source: PathLike,
        entry: str | None = None,
        *,
        inputs: Draw,
        golden: Callable[..., Mapping[str, Any]],
        launch: Callable[[Case, Config], Any],
        knobs: Mapping[str, Iterable[Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        rtol: Bound = None,
        atol: Bound = None,
        standard: str | None = None,
        shapes: Sequence[Any] = (),
        dtypes: Sequence[Any] = (),
        chips: Sequence[str] = (),
        include: Sequence[PathLike] = (),
        auto_sync: bool = True,
        peers: Mapping[str, Callable[..., Any]] | None = None,
        unwritten: Sequence[str] = (),
        zeroed: Sequence[str] = (),
        supports: Callable[[Case], bool] | None = None,
        distributions: Sequence[str] | None = None,
    ) -> None:
        with self._defining(name):
            self._peers = mapping("peers", peers)
            functions = {"inputs": inputs, "golden": golden, "launch": launch, **self._peers}
            super().__init__(name, knobs, functions, rtol, atol, standard)
            self._declare(unwritten, zeroed)
            self._declare_domain(supports, distributions)
            self.draw = inputs
            self.golden = golden
            self.launch = launch
            self.entry = entry
            folders = [locate(folder, is_folder=True) for folder in listed("include", include)]
            self.file = KernelFile(locate(source), folders, bool(auto_sync))
            self.options = {option: _option(option, given) for option, given in mapping("options", options).items()}
            known = (*DTYPES, *OTHER_DTYPES, *NARROW_DTYPES)
            self._output_dtypes = {key: parse_dtype(dtype, known) for key, dtype in mapping("outputs", outputs).items()}
            self.bench_shapes = tuple(parse_shape(shape) for shape in listed("shapes", shapes))
            self.default_shape = self.bench_shapes[-1] if self.bench_shapes else None
            self.guesses_cases = not self.bench_shapes
            self._listed_dtypes = [parse_dtype(dtype, known) for dtype in listed("dtypes", dtypes)]
            self.dtypes = self._listed_dtypes or (*DTYPES, *OTHER_DTYPES)
            self.chips = [choose("chip", chip, list(CHIPS)) for chip in listed("chips", chips)]

    @property
    def bench_dtypes(self) -> Sequence[str]:
        return self._listed_dtypes or self.dtypes[:1]

    def __call__(self, *tensors: Any, **keywords: Any) -> Any:
        """Runs the kernel on arrays or tensors, by position or name. Returns its output, or a named tuple of them.

        Takes the options, `backend`, `chip`, `config` and `out`; and `shape`, if no input has the case's.
        """
        return call_untyped(self, *tensors, **keywords)

    def __repr__(self) -> str:
        return f"Kernel {self.name}: {self.file.source.name}; knobs: {', '.join(self.knobs) or 'none'}"

    def digests(self) -> dict[str, str]:
        parts = {
            "the inputs function": self.draw,
            "the golden": self.golden,
            "the launch function": self.launch,
            "the knobs": {name: knob.values for name, knob in self.knobs.items()},
            "the entry": [self.entry, self.file.auto_sync, sorted(self._output_dtypes.items())],
        }
        files = {name: own for name, own in super().digests().items() if name != f"{self.name}/op.py"}
        return self._digest(parts) | files

    def case(self, shape: Any, dtype: Any = None, layout: str | None = None, **options: Any) -> Case:
        self._notice_changes()
        return super().case(shape, dtype, layout, **options)

    def defines(self, options: Mapping[str, Any]) -> dict[str, str]:
        return {}

    def tiler(self, case: Case, target: Target) -> LaunchTiler:
        self._chip_of(target)
        tiler = LaunchTiler(self, case, target)
        tiler.initial = self.zeros(case)
        return tiler

    def _specs(self, case: Case) -> dict[str, dict[str, Spec]]:
        """Returns what is known of the case's "inputs" and "outputs". Only running the functions shows them."""
        known: dict[str, dict[str, dict[str, Spec]]] = self._cached("specs", None, dict)
        return known.setdefault(case_key(case), {})

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        # Copies, so that a kernel cannot harm an array that the function keeps, or see two inputs as one.
        inputs = {name: np.array(array, order="C") for name, array in drawn(self.draw, case, seed).items()}
        if both := inputs.keys() & self.options.keys():
            raise DefinitionError(f"{min(both)} is both an input and an option of {self.name}.")
        specs = {name: Spec(array.shape, type_name(array.dtype)) for name, array in inputs.items()}
        if not self._listed_dtypes and case.dtype not in (self.dtypes[0], *(spec.dtype for spec in specs.values())):
            raise Infeasible(
                f"`inputs` gives no {case.dtype} tensor, so {case} is no case. If that is an output's dtype, list it "
                "in `dtypes`."
            )
        known = self._specs(case).setdefault("inputs", specs)
        if list(known.items()) != list(specs.items()):
            raise DefinitionError(f"inputs must give {case} the same names, shapes and dtypes for every seed.")
        return inputs

    def _answers(self, case: Case, inputs: Arrays) -> Arrays:
        with user_code(f"The golden of {case} raised"), np.errstate(all="ignore"):
            given = call_by_name(self.golden, case, widened(inputs))
        return as_arrays("The golden", given)

    def input_specs(self, case: Case) -> dict[str, Spec]:
        if "inputs" not in (known := self._specs(case)):
            if self.is_huge(case):
                return self._learnt_specs(case)["inputs"]
            self.make_inputs(case, 0)
        return known["inputs"]

    def output_specs(self, case: Case) -> dict[str, Spec]:
        if "outputs" not in (known := self._specs(case)):
            if self.is_huge(case):
                return self._learnt_specs(case)["outputs"]
            self._learn_outputs(case, self._answers(case, as_floats(self.make_inputs(case, 0), np.float64)))
        return known["outputs"]

    def output_specs_from(self, case: Case, inputs: Arrays) -> dict[str, Spec]:
        if "outputs" not in self._specs(case) and case.elements > _SMALL_ELEMENTS:
            self._reference(case, inputs)  # which the verdict needs anyway
        return self.output_specs(case)

    def _learn_outputs(self, case: Case, answers: Arrays) -> None:
        if case.elements and not any(each.size for name, each in answers.items() if name not in self.unwritten):
            raise DefinitionError(f"The golden of {case} returns no element to judge, so nothing would be checked.")
        if absent := {*self._output_dtypes, *self.tolerance.outputs, *self.unwritten, *self.zeroed} - answers.keys():
            given = ", ".join(answers)
            raise DefinitionError(f"The definition speaks of an output {min(absent)}; the golden has {given}.")
        self._specs(case)["outputs"] = {name: self._spec(case, name, answer) for name, answer in answers.items()}

    def _learnt_specs(self, case: Case) -> dict[str, dict[str, Spec]]:
        """Returns the "inputs" and "outputs" of a large case from small ones. Raises NotJudged if they do not show."""
        if "learnt inputs" not in (known := self._specs(case)):
            shapes = small_shapes(case.shape)
            smalls = [replace(case, shape=shape) for shape in shapes]
            try:
                known["learnt outputs"] = grown(shapes, [*map(self.output_specs, smalls)], case.shape)
                known["learnt inputs"] = grown(shapes, [*map(self.input_specs, smalls)], case.shape)
            except ValueError as error:  # InputError too: the functions may take only some shapes
                raise NotJudged(f"Small cases do not show the shapes of the tensors of {case}: {error}") from None
        return {side: known[f"learnt {side}"] for side in ("inputs", "outputs")}

    def _large_specs(self, case: Case) -> list[Spec]:
        with suppress(NotJudged):
            if case.elements > _SMALL_ELEMENTS:
                return [spec for side in self._learnt_specs(case).values() for spec in side.values()]
        return []

    def size_of(self, case: Case) -> int:
        return max((math.prod(spec.shape) for spec in self._large_specs(case)), default=case.elements)

    def least_memory(self, case: Case, values: bool) -> int:
        """Counts the golden's float64 copies too, which even the shapes need unless the case is huge."""
        specs = self._large_specs(case) if values or not self.is_huge(case) else []
        return sum(spec.nbytes + 8 * is_float(numpy_dtype(spec.dtype)) * math.prod(spec.shape) for spec in specs)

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
        return Spec(answer.shape, self._output_dtypes.get(name, own))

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
            with suppress(DefinitionError, Infeasible):
                specs = self.input_specs(case)
                wanted = [(name, n, (spec.shape, spec.dtype)) for n, (name, spec) in enumerate(specs.items())]
                if all(facts.get(name, facts.get(n, fact)) == fact for name, n, fact in wanted):
                    return case
        try:
            self.input_specs(cases[0])
        except Infeasible:
            return cases[-1]  # in the default dtype, unless one was asked for
        except DefinitionError as error:
            raise InputError(f"These tensors do not show the case's shape. Give it, as `shape`. {error}") from None
        return cases[0]  # the caller names the tensor that does not fit

    @property
    def leading_inputs(self) -> Sequence[str]:
        parameters = inspect.signature(self.golden).parameters.values()
        return [p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name not in ("case", *self.options)]

    def shape_hint(self, case: Case) -> str:
        return f"which is what `inputs` makes for shape {case.shape} and dtype {case.dtype}"

    def parameter_axis(self, case: Case, output: str) -> int | None:
        rank = len(self.output_specs(case)[output].shape)
        return rank - 1 if rank else None

    def _run_golden(self, case: Case, inputs: Arrays) -> Reference:
        answers = self._answers(case, as_floats(inputs, np.float64))
        if "outputs" not in self._specs(case):
            self._learn_outputs(case, answers)
        values = {}
        for name, spec in self.output_specs(case).items():
            if name not in answers or answers[name].shape != spec.shape:
                raise DefinitionError(f"The golden must give {name} the shape {spec.shape} for all inputs of {case}.")
            if answers[name].size and name not in self.unwritten:
                values[name] = as_stored(name, answers[name].ravel(), spec.dtype)
        kept = {name: array.copy() for name, array in inputs.items()}  # a kernel may write to its inputs
        golden = partial(self._answers, case)

        def limits() -> dict[str, Limit]:
            takes_bands = "case" not in inspect.signature(self.golden).parameters  # whose shape a band does not have
            return (takes_bands and limits_in_bands(golden, kept, values)) or find_limits(golden, kept, values)

        return Reference(values, cache(limits), self.tolerance)

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> Peers:
        return self.card_peers(case, list(inputs.values()))

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> Peers:
        def run(name: str) -> Any:
            with user_code(f"The peer {name} raised"):
                return call_by_name(self._peers[name], case, named)

        named = dict(zip(self.input_specs(case), inputs, strict=True))
        return {name: partial(run, name) for name in self._peers}


def _option(name: Any, given: Any) -> Option:
    if identifier("An option's name", name) in TAKEN:
        raise InputError(f"An option cannot be called {name}, which bn3dlab's own commands use.")
    if isinstance(given, Option):
        return given
    if isinstance(given, list | tuple) and given and all(isinstance(word, str) for word in given):
        return Option(given[0], choices=tuple(given))
    if not isinstance(given, int | float | str | np.number):
        raise InputError(f"The option {name} needs a number, a bool, a word or a list of words, not {given!r:.60}.")
    return Option(given.item() if isinstance(given, np.number) else given)
