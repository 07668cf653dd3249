"""The base class of all operators: what each declares, and the input rules that follow from it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab import workspace
from bn3dlab.core import tensors
from bn3dlab.core.case import (
    DTYPES,
    NIBBLES,
    Array,
    Arrays,
    Case,
    Shape,
    is_float,
    is_narrow,
    numpy_dtype,
    parse_dtype,
    parse_shape,
    type_name,
)
from bn3dlab.core.errors import InputError, InputTypeError, whole_number
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators.distributions import DISTRIBUTIONS, MILD
from bn3dlab.operators.header_tiler import HeaderTiler
from bn3dlab.operators.numerics import Numerics
from bn3dlab.operators.specs import Expected, Option, Spec, choose, require_known
from bn3dlab.operators.testcases import Testcase
from bn3dlab.operators.tiler import Buffer, Target, Tiler

__all__ = ["PLAIN_LAYOUT", "STANDARDS", "Expected", "Operator", "Peers", "Spec"]

PLAIN_LAYOUT = "ND"  # Ascend's name for a tensor whose axes have no declared meaning
STANDARDS = ("mere_mare", "mixed", "L0", "L1", "L2")  # the vendor's
_GUESSES = ((64, 256), (4096,), (4, 16, 256), (2, 16, 16, 32), (2, 16, 4, 8, 16))
Peers = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Home:
    """Where the loader found an operator."""

    roots: tuple[Path, ...]
    files: Mapping[Path, str]  # its Python files, with their digests
    load: Callable[[], "Operator"]  # loads it in another process


def far_from(integers: Array) -> Array:
    """Flips the top bit. Flipping all would turn 0 into -1, which a quantisation's tolerance lets through."""
    if integers.dtype.kind == "b":
        return ~integers
    if is_narrow(integers.dtype):  # its top bit is a sign, which does not change a zero
        return np.asarray(integers.view(np.uint8) ^ (4 if type_name(integers.dtype) in NIBBLES else 64)).view(
            integers.dtype
        )
    info = np.iinfo(integers.dtype)
    return np.asarray(integers ^ integers.dtype.type(info.min or info.max // 2 + 1))


class Operator(ABC):
    """An operator, which an op.py subclasses for full control. `bn3dlab.Kernel` is the short way."""

    name: str
    input_names: tuple[str, ...]  # the first gives the case its shape and dtype
    output_names: tuple[str, ...]  # one that is also an input's is updated in place
    # The axis that each layout's parameters follow; the first is the default. With only one, a call takes no `layout`.
    layouts: Mapping[str, int] = {PLAIN_LAYOUT: -1}
    ranks = range(1, 9)
    least_axis = 1  # 0 if a tensor may be empty
    dtypes: Sequence[str] = tuple(DTYPES)  # the first is the default
    options: Mapping[str, Option] = {}
    default_shape: Shape | None = None
    revision = 0  # rises when the definition is seen to have changed
    bench_shapes: tuple[Shape, ...] = ()  # in the default layout; the last stands in for a default_shape
    awkward_shapes: tuple[Shape, ...] = ()  # small ones, which an export's self-check runs in each dtype and layout
    bench_options: Mapping[str, Any] = {}  # where the standard cases differ from the options' defaults
    numerics_type: type[Numerics] = Numerics
    home: Home | None = None
    path: str | None = None  # what names it in a command, if it is a project that no op.py defines
    chips: Sequence[str] = ()  # if it is limited to some; sim takes the first, unless its own default is listed
    unproven = ""  # why a result that meets `expect` is still not known to be right, if it is not
    guesses_cases = False  # no valid case is known, so `examples` are guesses
    notes: Sequence[str] = ()  # shown beside every verdict
    case_lists: dict[str, Path] = {}  # case files by name, beside those in its folder  # noqa: RUF012

    @abstractmethod
    def inputs(self, case: Case) -> list[Spec]: ...

    @abstractmethod
    def outputs(self, case: Case) -> list[Spec]: ...

    @abstractmethod
    def make_inputs(self, case: Case, seed: int) -> Arrays: ...

    @abstractmethod
    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        """Yields the reference, in pieces small enough for the cache. Each has arrays of its own."""

    def peers(self, case: Case, inputs: Arrays, outputs: Arrays, threads: int) -> Peers:
        """Returns functions that do the same job on the host, in the other libraries that are installed.

        Each writes into `outputs`. One that can only allocate its results returns those to compare in a dict, by name.
        """
        return {}

    def card_peers(self, case: Case, inputs: Sequence[Tensor]) -> Peers:
        """Returns functions that do the same job in torch_npu's own operators, on tensors on the card."""
        return {}

    def defines(self, options: Mapping[str, Any]) -> dict[str, str]:
        """Returns the macros that select a variant: NAME_CHOICE for each option with choices."""
        return {f"{name}_{value}".upper(): "1" for name, value in options.items() if self.options[name].choices}

    def tiler(self, case: Case, target: Target) -> Tiler:
        return HeaderTiler(case, target, self.buffers(case))

    @property
    def has_cpu_kernel(self) -> bool:
        return type(self).tiler is Operator.tiler and workspace.kernel_file(f"{self.name}/cpu").is_dir()

    def options_of(self, case: Case) -> dict[str, Any]:
        """Returns every option that the case runs with, defaults included."""
        return dict(case.options)

    def chips_of(self, case: Case) -> list[str]:
        """Returns the chips that a case is meant for. None are listed if the operator is not limited to some."""
        return list(self.chips)

    def digests(self) -> dict[str, str]:
        """Returns a digest of each part of the definition that a study depends on, by a name for messages."""
        files = self.home.files if self.home else {}
        return {f"{path.parent.name}/{path.name}": digest for path, digest in files.items()}

    @property
    def numerics(self) -> Numerics:
        return self.numerics_type(self)

    def output_specs_from(self, case: Case, inputs: Arrays) -> dict[str, Spec]:
        """Returns `output_specs`, where inputs at hand may save work."""
        return self.output_specs(case)

    def unjudged(self, case: Case, inputs: Arrays) -> list[str]:
        """Names the outputs of which the reference says nothing."""
        return []

    def size_of(self, case: Case) -> int:
        return case.elements

    def is_huge(self, case: Case) -> bool:
        """Tells whether 32-bit offsets may wrap in the case, which the emulator then runs on addresses alone."""
        return self.size_of(case) * case.item_bytes >= 2**31

    def unwritten_tensors(self, case: Case) -> list[str]:
        """Names the outputs that the kernel leaves alone by design."""
        return []

    def case_of_row(self, row: Testcase, **defaults: Any) -> Case:
        """Returns the case of an ops-test-kit row, whose data ranges and tolerances give way to the operator's own."""
        given = {**defaults, **row.attributes}
        if len(self.layouts) > 1 and row.lead.format != PLAIN_LAYOUT:
            given["layout"] = row.lead.format
        case = self.case(**{**given, "shape": row.lead.shape, "dtype": row.lead.dtype})
        for (name, spec), slots in zip(self.input_specs(case).items(), row.inputs, strict=False):
            if slots and (slots[0].elements, slots[0].dtype) != (math.prod(spec.shape), spec.dtype):
                found = f"{slots[0].dtype} {slots[0].shape}"
                raise InputError(f"{name} is {found}; expected {spec.dtype} {spec.shape}, {self.shape_hint(case)}.")
        return case

    def supports(self, case: Case) -> bool:
        """Tells whether the kernel is meant to take the case. Any other is refused."""
        return True

    @property
    def distributions(self) -> Sequence[str]:
        """Names the hard inputs on which the kernel is meant to be right, and on which a search therefore tries it."""
        return [*dict.fromkeys([*self.numerics.distributions, *MILD])]

    def examples(self, pins: Mapping[str, Any]) -> list[Case]:
        """Returns the cases that a search starts from, the default first. `pins` has a dtype, a layout or options."""
        known = dict.fromkeys([self.default_shape or self.small_shape, *self.awkward_shapes, *self.bench_shapes])
        shapes = [*filter(None, known)] or [shape for shape in _GUESSES if len(shape) in self.ranks]
        return [self.case(shape, **pins) for shape in shapes]

    def variations(self, case: Case, pins: Mapping[str, Any]) -> list[Case]:
        """Returns valid calls that differ from the case in one thing which `pins` does not hold."""
        others = {name: option.others for name, option in self.options.items()}
        choices = {"dtype": self.bench_dtypes, "layout": list(self.layouts), **others}
        own = {"dtype": case.dtype, "layout": case.layout, **case.options}
        changes = [{name: value} for name in choices if name not in pins for value in choices[name]]
        cases = []
        for change in changes:
            with suppress(InputError):  # some options exclude each other
                cases.append(self.case(case.shape, **own | change))
        return [other for other in cases if other != case]

    def reshaped(self, case: Case, shape: Shape) -> Case:
        """Returns the same call at another shape. Raises InputError if there is none."""
        return self.case(shape, case.dtype, case.layout, **case.options)

    def settle(self, case: Case, outputs: Arrays) -> None:
        """Zeroes the parts of the outputs that mean nothing after a launch, before they are judged."""
        return

    def excuse(self, case: Case, inputs: Arrays, outputs: Arrays) -> int:
        """Puts the reference's value where hard inputs leave no one right answer, and counts those that differed."""
        return 0

    def is_plainly_right(self, case: Case, inputs: Arrays, outputs: Arrays) -> bool:
        """Tells, if that is quicker than a verdict, that the outputs differ from the reference by rounding alone."""
        return False

    @property
    def small_shape(self) -> Shape | None:
        return self.numerics.small_case.get("shape") or min(self.bench_shapes, default=None)

    @property
    def bench_dtypes(self) -> Sequence[str]:
        return self.dtypes

    @property
    def leading_inputs(self) -> Sequence[str]:
        """Names the inputs that may show a case's shape and dtype."""
        return self.input_names[:1]

    def input_specs(self, case: Case) -> dict[str, Spec]:
        return dict(zip(self.input_names, self.inputs(case), strict=True))

    def output_specs(self, case: Case) -> dict[str, Spec]:
        return dict(zip(self.output_names, self.outputs(case), strict=True))

    def buffers(self, case: Case) -> list[Buffer]:
        outputs = self.output_specs(case)  # first, since a Kernel learns both from one draw
        inputs = self.input_specs(case)
        return [
            *(Buffer(name, spec.nbytes, spec.dtype, nibbles=spec.nibbles) for name, spec in inputs.items()),
            *(
                Buffer(name, spec.nbytes, spec.dtype, True, name in inputs, spec.nibbles)
                for name, spec in outputs.items()
            ),
        ]

    def case(self, shape: Any, dtype: Any = None, layout: str | None = None, **options: Any) -> Case:
        if shape is None and self.default_shape is None:
            if not self.bench_shapes:
                raise InputError(f"Give a shape (--shape): {self.name} has no default one.")
            shape = self.in_layout(self.bench_shapes[-1], layout)
        axes = parse_shape(self.default_shape if shape is None else shape, self.least_axis)
        self._require_rank("shape", axes)
        dtype, layout, values = self.settings(dtype, layout, **options)
        scalars = tuple(float(value) for value in values.values() if not isinstance(value, str))
        axis = self.layouts[layout] % len(axes)
        return Case(self.name, axes, dtype, layout, values, axis, self.defines(values), scalars)

    def settings(self, dtype: Any = None, layout: str | None = None, **options: Any) -> tuple[str, str, dict[str, Any]]:
        """Returns the dtype, the layout and the options, checked, and with the defaults filled in."""
        require_known(f"option of {self.name}:", options, self.options)
        values = {name: option.parse(name, options.get(name, option.default)) for name, option in self.options.items()}
        layout = choose("layout", next(iter(self.layouts)) if layout is None else layout, list(self.layouts))
        return parse_dtype(self.dtypes[0] if dtype is None else dtype, self.dtypes), layout, values

    def case_of(self, given: Mapping[Any, Tensor], shape: Any = None, dtype: Any = None, **options: Any) -> Case:
        """Returns the case that these inputs belong to. They are keyed by name, or by position."""
        name = self.input_names[0]
        first = given.get(name, given.get(0))
        tensors.require_tensor(name, first)
        if shape is None:
            self._require_rank(name, shape := tuple(first.shape))
        if 0 in first.shape:
            raise InputError(f"{name} has an empty axis in its shape {shape}; expected every axis to be at least 1.")
        if dtype is None and (dtype := tensors.type_name(first)) not in self.dtypes:
            raise InputTypeError(f"{name} has dtype {dtype}; expected one of {', '.join(self.dtypes)}.")
        return self.case(shape, dtype, **options)

    def require_fit(self, case: Case, name: str, tensor: Tensor, spec: Spec) -> None:
        tensors.require_tensor(name, tensor)
        if tuple(tensor.shape) not in (spec.shape, *spec.other_shapes):
            raise InputError(f"{name} has shape {tuple(tensor.shape)}; expected {spec.shape}, {self.shape_hint(case)}.")
        if tensors.type_name(tensor) != spec.dtype:
            raise InputTypeError(f"{name} has dtype {tensors.type_name(tensor)}; expected {spec.dtype}.")

    def shape_hint(self, case: Case) -> str:
        layout = f" in layout {case.layout} (see --layout, or layout= in Python)" if len(self.layouts) > 1 else ""
        return f"since the data are {case.dtype} {case.shape}{layout}"

    def keywords(self, case: Case) -> dict[str, Any]:
        """Returns the keyword arguments that make a call solve this case."""
        return {"layout": case.layout, **case.options} if len(self.layouts) > 1 else dict(case.options)

    def in_layout(self, shape: Shape, layout: str | None) -> Shape:
        """Reorders the axes of a shape from the default layout to another."""
        _, chosen, _ = self.settings(layout=layout)
        axes = list(shape)
        self._require_rank("shape", shape)
        source, target = (self.layouts[each] % len(axes) for each in (next(iter(self.layouts)), chosen))
        axes.insert(target, axes.pop(source))
        return tuple(axes)

    def parameter_axis(self, case: Case, output: str) -> int | None:
        """Returns the output's axis that the operator's parameters follow, along which a report sums up errors."""
        if output in self.numerics.summed:
            return 0
        return case.channel_axis if self.output_specs(case)[output].shape == case.shape else None

    def draw_inputs(self, case: Case, seed: int, distribution: str = "ordinary") -> Arrays:
        others = {**DISTRIBUTIONS, **self.numerics.distributions}
        spelt = re.sub(r"[ -]", "_", distribution.strip()) if isinstance(distribution, str) else distribution
        chosen = choose("distribution", spelt, ["ordinary", *others])
        inputs = self.make_inputs(case, whole_number("seed", seed, 0))
        if chosen in others:
            with np.errstate(all="ignore"):
                others[chosen](case, inputs, np.random.default_rng([seed, 2]))
            return self.made_valid(case, inputs, seed)
        return inputs

    def made_valid(self, case: Case, inputs: Arrays, seed: int) -> Arrays:
        """Returns changed inputs with those that follow from others, such as a mean, brought in line."""
        return inputs

    def make_outputs(self, case: Case) -> Arrays:
        return {name: np.empty(spec.shape, numpy_dtype(spec.dtype)) for name, spec in self.output_specs(case).items()}

    def blank(self, case: Case, inputs: Arrays, outputs: Arrays) -> None:
        """Fills the outputs before a launch, so that an element that is never written cannot come out right."""
        for name, output in outputs.items():
            if name in inputs:
                output[...] = inputs[name]
            elif is_float(output.dtype):
                output.fill(np.nan)
            else:
                for expected in self.expect(case, inputs, "cpu"):
                    if expected.output == name:
                        run = slice(expected.start, expected.start + expected.value.size)
                        output.reshape(-1)[run] = far_from(expected.value.astype(output.dtype))

    def bytes_moved(self, case: Case) -> int:
        return sum(buffer.nbytes for buffer in self.buffers(case))

    def least_memory(self, case: Case, values: bool) -> int:
        """Returns the bytes that a run of the case is sure to need, without taking them."""
        return self.bytes_moved(case) if values else 0

    def _require_rank(self, name: str, shape: Shape) -> None:
        if len(shape) not in self.ranks:
            expected = " to ".join(map(str, sorted({self.ranks[0], self.ranks[-1]})))
            raise InputError(f"{name} has {len(shape)} axes, {shape}; expected {expected}.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self.home.load, ()) if self.home else super().__reduce_ex__(protocol)
