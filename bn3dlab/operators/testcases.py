"""A row of an ops-test-kit case file: every tensor of one call, its attributes, data ranges and tolerances."""

import ast
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bn3dlab.core.case import HELD_AS, MAX_ELEMENTS, Shape, type_name
from bn3dlab.core.errors import InputError

NAME = "testcase_name"
_SIDE_COLUMNS = ("shapes", "dtypes", "formats", "ori_shapes", "ori_formats")
# Those that shape a case. The others, such as remark and priority, only describe it.
COLUMNS = (
    NAME,
    *(f"{side}_{column}" for side in ("input", "output") for column in _SIDE_COLUMNS),
    *("attributes", "input_data_ranges", "precision_tolerances", "absolute_precision", "output_inplace_indexes"),
)
_WORDS = {"inf": math.inf, "nan": math.nan, "true": True, "false": False, "none": None, "null": None}
_DEFAULT_RANGE = (-2, 2)  # ops-test-kit's


@dataclass(frozen=True)
class Slot:
    """One tensor of a call."""

    shape: Shape
    dtype: str
    format: str = "ND"
    origin_shape: Shape | None = None
    origin_format: str | None = None
    span: tuple[float, ...] = _DEFAULT_RANGE  # of an input: its lowest and highest value, then any that must occur
    tolerance: tuple[float, ...] = ()  # of an output: rtol, and the share of the elements that may exceed it
    atol: float | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> "Slot":
        """Returns the tensor as an array holds it: complex numbers as pairs along one more axis, and bits as bytes."""
        if self.dtype not in HELD_AS:
            return self
        if self.dtype != "uint1":
            return replace(self, shape=(*self.shape, 2), dtype=HELD_AS[self.dtype])
        *outer, last = self.shape or (1,)
        shape = (-(-self.elements // 8),) if last % 8 else (*outer, last // 8)
        return replace(self, shape=shape, dtype="uint8", span=(0, 255), tolerance=())


Side = list[list[Slot]]  # for each parameter: no tensor if it is absent, and several if it is a list


@dataclass(frozen=True)
class Testcase:
    name: str
    inputs: Side
    outputs: Side | None  # None if the row leaves their shapes to the operator
    attributes: dict[str, Any]
    in_place: tuple[int | None, ...]  # for each output tensor, the input tensor that it overwrites
    chips: tuple[str, ...] = field(default=(), compare=False)  # that it is meant for, if its file says; in no cell

    @property
    def lead(self) -> Slot:
        """Returns the first input, which gives the case its shape, dtype and layout."""
        return next(slot for slots in self.inputs for slot in slots)

    @property
    def parameters(self) -> Side:
        """Lists the inputs, and then the outputs."""
        return [*self.inputs, *(self.outputs or [])]

    @property
    def slots(self) -> list[Slot]:
        return [slot for slots in self.parameters for slot in slots]

    @property
    def elements(self) -> int:
        """Returns the size of the largest parameter."""
        return max(sum(slot.elements for slot in slots) for slots in self.parameters)


class _Words(ast.NodeTransformer):
    """Turns inf, float('inf') and torch.int8, which case files also have, into literals."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Constant(_WORDS.get(node.attr, node.attr))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name("float"), args=[ast.Constant(str(text))]):
                return ast.Constant(float(text))
        return node


def literal(column: str, text: str) -> Any:
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text.strip() or "None", mode="eval")))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise InputError(f"{column} must be a Python literal, not {text!r:.80}.") from None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_flat(value: Any) -> bool:
    return _is_list(value) and not any(map(_is_list, value))


def _entry(cell: Any, place: tuple[int, int], is_tuple: bool) -> Any:
    """Returns a cell's entry for a parameter and a tensor of it, which `is_tuple` or not. A lone one stands for all."""
    for index in place:
        if not _is_list(cell) or (is_tuple and _is_flat(cell)):
            break
        cell = cell[0] if len(cell) == 1 else cell[index] if index < len(cell) else None
    return None if is_tuple and _is_list(cell) and all(each is None for each in cell) else cell


def _shape(column: str, given: Any) -> Shape:
    if not (_is_list(given) and all(type(axis) is int and axis >= 0 for axis in given)):
        raise InputError(f"{column} must hold shapes of whole numbers from 0, not {given!r:.60}.")
    if math.prod(given) > MAX_ELEMENTS:
        raise InputError(f"{column} has a shape of more than the limit of 2^48 elements.")
    return tuple(given)


def _origin_shape(column: str, given: Any, shape: Shape) -> Shape | None:
    """Returns the shape before a change of format. A dynamic axis, -1, or rank, -2, is that of the tensor's `shape`."""
    if given is None or isinstance(given, str):
        return None
    if _is_list(given) and -1 in given and len(given) == len(shape):
        is_dynamic = all(own in (-1, axis) for own, axis in zip(given, shape, strict=True))
    else:
        is_dynamic = given in ((-2,), [-2])
    return shape if is_dynamic else _shape(column, given)


def _numbers(column: str, given: Any) -> tuple[float, ...]:
    if not (_is_list(given) and all(isinstance(number, int | float) for number in given)):
        raise InputError(f"{column} must hold numbers, as in ((0.5, 2),), not {given!r:.60}.")
    if any(math.inf > abs(number) > sys.float_info.max for number in given):
        raise InputError(f"{column} has a number that is too large for any dtype.")
    return tuple(given)


def _span(given: Any) -> tuple[float, ...]:
    if _is_list(given) and len(given) >= 2:
        ends = [usual if own is None else own for own, usual in zip(given, _DEFAULT_RANGE, strict=False)]
        given = [*ends, *given[2:]]
    span = _DEFAULT_RANGE if given is None else _numbers("input_data_ranges", given)
    return span * 2 if len(span) == 1 else span


def _bounds(column: str, given: Any) -> tuple[float, ...]:
    bounds = _numbers(column, given)
    if not all(0 <= bound < math.inf for bound in bounds):
        raise InputError(f"{column} must hold finite numbers from 0, not {given!r:.60}.")
    return bounds


def _slot(values: Mapping[str, Any], side: str, shape: Any, place: tuple[int, int]) -> Slot:
    def entry(column: str, is_tuple: bool = False) -> Any:
        return _entry(values.get(column), place, is_tuple)

    axes = _shape(f"{side}_shapes", shape)
    dtype = entry(f"{side}_dtypes")
    if not isinstance(dtype, str):
        raise InputError(f"{side}_dtypes gives no dtype for {side} {place[0] + 1}.")
    origin_format = entry(f"{side}_ori_formats")
    fields: dict[str, Any] = {
        "format": str(entry(f"{side}_formats") or (side == "output" and origin_format) or "ND").upper(),
        "origin_shape": _origin_shape(f"{side}_ori_shapes", entry(f"{side}_ori_shapes", True), axes),
        "origin_format": origin_format and str(origin_format).upper(),
    }
    if side == "input":
        fields["span"] = _span(entry("input_data_ranges", True))
    else:
        fields["tolerance"] = _bounds("precision_tolerances", entry("precision_tolerances", True) or ())
        if (atol := entry("absolute_precision")) is not None:
            (fields["atol"],) = _bounds("absolute_precision", [atol])
    name = {"fp64": "float64", "double": "float64"}.get(dtype, type_name(dtype))
    return Slot(axes, name, **fields)


def _side(values: Mapping[str, Any], side: str) -> Side:
    shapes = values.get(f"{side}_shapes")
    if not isinstance(shapes, list | tuple):
        raise InputError(f"{side}_shapes must be a tuple of shapes, as in ((8, 64), (64,)), not {shapes!r:.60}.")
    if shapes and all(type(axis) is int for axis in shapes):  # ((8, 64)), without the comma
        shapes = [shapes]
    parameters = []
    for number, given in enumerate(shapes):
        listed = [] if given is None else given if _is_list(given) and not _is_flat(given) else [given]
        parameters.append([_slot(values, side, shape, (number, index)) for index, shape in enumerate(listed)])
    return parameters


def parse(cells: Mapping[str, str]) -> Testcase:
    """Returns the row with these cells, which are read as literals and never run."""
    values = {column: literal(column, cells[column]) for column in COLUMNS[1:] if column in cells}
    inputs = _side(values, "input")
    attributes = values.get("attributes") or {}
    if not any(inputs):
        raise InputError("input_shapes has no tensor.")
    if not (isinstance(attributes, dict) and all(isinstance(name, str) for name in attributes)):
        raise InputError(f"attributes must be a dict, as in {{'epsilon': 1e-5}}, not {attributes!r:.60}.")
    in_place = values.get("output_inplace_indexes")
    in_place = () if in_place is None else in_place if _is_list(in_place) else (in_place,)
    places = range(sum(map(len, inputs)) + len(inputs))
    if not all(index is None or (type(index) is int and index in places) for index in in_place):
        raise InputError(f"output_inplace_indexes must count the inputs from 0, not {in_place!r:.60}.")
    # A word such as ELEWISE names a rule for the shapes.
    outputs = None if isinstance(values.get("output_shapes", ""), str | None) else _side(values, "output")
    return Testcase(cells.get(NAME, ""), inputs, outputs, attributes, tuple(in_place))


def _column(side: Side, fact: str) -> tuple[Any, ...]:
    entries = [[getattr(slot, fact) for slot in slots] for slots in side]
    return tuple(None if not each else each[0] if len(each) == 1 else tuple(each) for each in entries)


def cells_of(testcase: Testcase) -> dict[str, str]:
    """Returns the cells from which `parse` gives the same back. Two rows that mean the same get the same cells."""
    fields = dict(zip(_SIDE_COLUMNS, ("shape", "dtype", "format", "origin_shape", "origin_format"), strict=True))
    columns: dict[str, Any] = {f"input_{name}": _column(testcase.inputs, fact) for name, fact in fields.items()}
    columns["input_data_ranges"] = _column(testcase.inputs, "span")
    if testcase.outputs is not None:
        columns |= {f"output_{name}": _column(testcase.outputs, fact) for name, fact in fields.items()}
        columns["precision_tolerances"] = _column(testcase.outputs, "tolerance")
        columns["absolute_precision"] = _column(testcase.outputs, "atol")
    columns |= {"attributes": dict(sorted(testcase.attributes.items())), "output_inplace_indexes": testcase.in_place}
    filled = [name for name in columns if name == "output_shapes" or any(each is not None for each in columns[name])]
    return {NAME: testcase.name} | {name: repr(columns[name]) for name in filled}
