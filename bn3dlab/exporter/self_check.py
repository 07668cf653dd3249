"""The data of an exported self-check, made by the operator's own inputs and reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, dtype_name, is_float, shape_text
from bn3dlab.operators import Expected, Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision import limits
from bn3dlab.precision.comparison import piece_of


@dataclass(frozen=True)
class Check:
    case: Case
    small: Case  # the one that runs
    tuned: bool
    file: str
    tensors: str  # as main.asc lists them
    data: bytes

    @property
    def shrunk(self) -> bool:
        return self.small != self.case

    @property
    def label(self) -> str:
        label = f"{shape_text(self.case.shape)} {self.case.dtype} {self.case.layout}"
        return f"{label}, run as {shape_text(self.small.shape)}" if self.shrunk else label


def _range(expected: Expected, dtype: np.dtype[Any]) -> list[Array]:
    value, allowed = expected.value, expected.limit * expected.unit + expected.slack
    if not is_float(dtype):
        info = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        moved = (np.clip(value + sign * np.floor(allowed), info.min, info.max) for sign in (-1, 1))
        return [np.where(allowed < 1, value, end.astype(value.dtype)) for end in moved]
    if expected.standard:  # it judges the whole output, so an element gets the loosest that any standard allows
        marks = limits.VENDOR[dtype_name(dtype) or "fp32"]
        allowed = np.maximum(marks.cap, limits.MARE_FACTOR * marks.threshold * np.abs(value))
    return [np.where(np.isfinite(value), value + sign * allowed, value) for sign in (-1, 1)]


def make_check(operator: Operator, case: Case, small: Case, tuned: bool, number: int) -> Check:
    inputs: Arrays = operator.make_inputs(small, 0)
    ends = operator.make_outputs(small), operator.make_outputs(small)
    with np.errstate(all="ignore"):
        for expected in operator.expect(small, inputs, DUMP):
            for end, values in zip(ends, _range(expected, ends[0][expected.output].dtype), strict=True):
                piece_of(end[expected.output], expected)[...] = values
    tensors = [f'{{"{name}", {array.nbytes}}}' for name, array in inputs.items()]
    for name, output in ends[0].items():
        kind = "f" if is_float(output.dtype) else "i" if output.dtype.kind == "i" else "u"
        infinity = int(np.array(np.inf, output.dtype).view(f"u{output.itemsize}")) if kind == "f" else 0
        in_place = list(inputs).index(name) if name in inputs else -1
        tensors.append(f"""{{"{name}", {output.nbytes}, '{kind}', {output.itemsize}, {infinity:#x}, {in_place}}}""")
    arrays = [*inputs.values(), *(end[name] for name in ends[0] for end in ends)]
    data = b"".join(array.tobytes() for array in arrays)
    return Check(case, small, tuned, f"{number}.bin", f"{{{', '.join(tensors)}}}", data)
