"""What an operator declares, and the input rules that follow from it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import DTYPES, Array, Arrays, Case, Shape, parse_dtype, parse_shape
from bn3dlab.core.errors import InputError, InputTypeError, unknown, whole_number
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators.numerics import Numerics

PLAIN_LAYOUT = "ND"  # Ascend's name for a tensor whose axes have no declared meaning


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: str  # one of DTYPES, or numpy's name for another
    other_shapes: tuple[Shape, ...] = ()  # also accepted: the same elements in the same order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES.get(self.dtype, self.dtype)).itemsize


@dataclass(frozen=True)
class Option:
    """One of `choices`, which selects a variant, or a number within `bounds`, which is passed at launch."""

    default: Any
    help: str
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def parse(self, name: str, value: Any) -> Any:
        if self.choices:
            return choose(name, value, self.choices)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputTypeError(f"{name} must be a number, not {value!r}.")
        low, high = self.bounds
        if not low <= (value if isinstance(value, int) else float(value)) <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}.")
        return float(value)


@dataclass(frozen=True)
class Expected:
    """The float64 reference for a run of one output's elements, in memory order."""

    output: str
    start: int
    value: Array
    unit: Array  # 2^-24 times the formula with every term replaced by its absolute value
    limit: float  # in units
    exact: Array | None = None  # where the back end promises particular bits


def choose(name: str, value: Any, choices: Sequence[str]) -> str:
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise unknown(name, value, choices)


class Operator(ABC):
    name: str
    function: Callable[..., Any]
    input_names: tuple[str, ...]  # the first gives the case its shape and dtype
    output_names: tuple[str, ...]
    # Each layout's channel axis; the first is the default. With only one, the function takes no `layout`.
    layouts: Mapping[str, int] = {PLAIN_LAYOUT: -1}
    ranks: range
    options: Mapping[str, Option]
    bench_shapes: tuple[Shape, ...]  # in the default layout
    bench_options: Mapping[str, Any] = {}  # where the standard cases differ from the options' defaults
    numerics_type: type[Numerics] = Numerics

    @property
    def numerics(self) -> Numerics:
        return self.numerics_type(self)

    @abstractmethod
    def inputs(self, case: Case) -> list[Spec]: ...

    @abstractmethod
    def outputs(self, case: Case) -> list[Spec]: ...

    @abstractmethod
    def make_inputs(self, case: Case, seed: int) -> Arrays: ...

    @abstractmethod
    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        """The reference, in pieces small enough for the cache."""

    @abstractmethod
    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> dict[str, Callable[[], object]]:
        """The same job done by the other libraries that are installed.

        Each writes into `outputs`. One that can only allocate its results returns those to compare in a dict, by name.
        """

    def defines(self, options: Mapping[str, Any]) -> dict[str, str]:
        """The macros that select a variant: NAME_CHOICE for each option with choices."""
        return {f"{name}_{value}".upper(): "1" for name, value in options.items() if isinstance(value, str)}

    def out_tuple(self, out: Any) -> tuple[Tensor, ...] | None:
        """The `out` argument of an operator with several outputs."""
        if out is None:
            return None
        if isinstance(out, tuple | list) and len(out) == len(self.output_names):
            return tuple(out)
        given = f"{len(out)} items" if isinstance(out, tuple | list) else type(out).__name__
        raise InputTypeError(f"out must be a tuple ({', '.join(self.output_names)}), not {given}.")

    @property
    def out_names(self) -> list[str]:
        """How messages name the `out` argument's tensors."""
        return ["out"] if len(self.output_names) == 1 else [f"out's {name}" for name in self.output_names]

    def case(self, shape: Any, dtype: Any, layout: str | None = None, **options: Any) -> Case:
        axes = parse_shape(shape)
        self._require_rank("shape", axes)
        for name in options.keys() - self.options.keys():
            raise unknown(f"option of {self.name}:", name, self.options)
        values = {name: option.parse(name, options.get(name, option.default)) for name, option in self.options.items()}
        layout = choose("layout", next(iter(self.layouts)) if layout is None else layout, list(self.layouts))
        scalars = tuple(value for value in values.values() if isinstance(value, float))
        channel_axis = self.layouts[layout] % len(axes)
        return Case(self.name, axes, parse_dtype(dtype), layout, values, channel_axis, self.defines(values), scalars)

    def case_of(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None, options: Sequence[Any]) -> Case:
        """The case of a call, once all its tensors are found to agree with it."""
        named = dict(zip([*self.input_names, *self.out_names], [*inputs, *(outputs or ())], strict=False))
        for name, tensor in named.items():
            tensors.require_tensor(name, tensor)
        first, shape, dtype = self.input_names[0], tuple(inputs[0].shape), tensors.type_name(inputs[0])
        self._require_rank(first, shape)
        if 0 in shape:
            raise InputError(f"{first} has an empty axis in its shape {shape}; expected every axis to be at least 1.")
        if dtype not in DTYPES:
            raise InputTypeError(f"{first} has dtype {dtype}; expected one of {', '.join(DTYPES)}.")
        layout = choose("layout", options[0], list(self.layouts))
        case = self.case(shape, dtype, layout, **dict(zip(self.options, options[1:], strict=True)))
        context = f"since {first} is {dtype} {shape}" + f" in layout {case.layout}" * (len(self.layouts) > 1)
        for (name, tensor), spec in zip(named.items(), self.inputs(case) + self.outputs(case), strict=False):
            if tuple(tensor.shape) not in (spec.shape, *spec.other_shapes):
                raise InputError(f"{name} has shape {tuple(tensor.shape)}; expected {spec.shape}, {context}.")
            if tensors.type_name(tensor) != spec.dtype:
                raise InputTypeError(f"{name} has dtype {tensors.type_name(tensor)}; expected {spec.dtype}.")
        return case

    def keywords(self, case: Case) -> dict[str, Any]:
        """The keyword arguments that make the public function solve this case."""
        return {"layout": case.layout, **case.options} if len(self.layouts) > 1 else dict(case.options)

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> dict[str, Callable[[], object]]:
        """The same job in torch_npu's own operators, on tensors that are on the card."""
        return {}

    def draw_inputs(self, case: Case, seed: int, distribution: str = "ordinary") -> Arrays:
        others = self.numerics.distributions
        spelt = re.sub(r"[ -]", "_", distribution.strip()) if isinstance(distribution, str) else distribution
        chosen = choose("distribution", spelt, ["ordinary", *others])
        inputs = self.make_inputs(case, whole_number("seed", seed, 0))
        if chosen in others:
            with np.errstate(all="ignore"):
                others[chosen](case, inputs, np.random.default_rng([seed, 2]))
        return inputs

    def make_outputs(self, case: Case) -> Arrays:
        specs = zip(self.output_names, self.outputs(case), strict=True)
        return {name: np.empty(spec.shape, DTYPES[spec.dtype]) for name, spec in specs}

    def bytes_moved(self, case: Case) -> int:
        return sum(spec.nbytes for spec in self.inputs(case) + self.outputs(case))

    def _require_rank(self, name: str, shape: Shape) -> None:
        if len(shape) not in self.ranks:
            expected = " to ".join(map(str, sorted({self.ranks[0], self.ranks[-1]})))
            raise InputError(f"{name} has {len(shape)} axes, {shape}; expected {expected}.")
