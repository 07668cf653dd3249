"""Makes the data of an export's self-check: a case's inputs, and the range that each result must lie in.

A large case runs at its real size on inputs that repeat, so that its file holds only one period of each tensor. The
periods are primes, so an offset that wraps at a power of two, or is out by a tile, lands on other values.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, dtype_name, is_float
from bn3dlab.core.errors import InputError
from bn3dlab.exporter.bundle import Run, c_literal, check_on_sim
from bn3dlab.operators import Expected, Operator
from bn3dlab.operators.numerics import DUMP
from bn3dlab.precision import limits
from bn3dlab.precision.comparison import piece_of

_STORED_ELEMENTS = 1 << 16
_PRIMES = (11, 31, 61, 251, 1021, 4093, 16381, 65521)
Fold = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor seen as three axes: their lengths, and their periods


def _is_mask(case: Case, array: Array) -> bool:
    return array.dtype == np.uint8 and array.shape == (-(-case.elements // 8),)


def _fold_of(case: Case, has_mask: bool) -> Fold:
    """Sees a case as the axes before its channels, the channels, and the axes after them. The channels repeat last."""
    lengths = math.prod(case.shape[: case.channel_axis]), case.channels, math.prod(case.shape[case.channel_axis + 1 :])
    periods = list(lengths)
    for axis in (0, 2, 1):
        room = _STORED_ELEMENTS // (1 if axis == 1 else max(math.prod(periods) // max(periods[axis], 1), 1))
        if lengths[axis] > room:
            periods[axis] = min(lengths[axis], max(prime for prime in _PRIMES if prime <= max(room, _PRIMES[0])))
    if has_mask:  # its bits repeat only in whole bytes
        periods[0] = min(lengths[0], periods[0] * 8 // math.gcd(8, lengths[1] * lengths[2]))
    return lengths, tuple(periods)


def _fold(case: Case, fold: Fold | None, array: Array) -> Fold:
    """Returns how a tensor repeats if it follows the case's elements, channels or rows."""
    if fold:
        (rows, channels, inner), periods = fold
        if array.size == case.elements:
            return fold
        if _is_mask(case, array):
            return (1, 1, array.size), (1, 1, min(array.size, -(-periods[0] * channels * inner // 8)))
        if array.shape[:1] == case.shape[:1] and array.size and array.size % rows == 0 and rows > 1:
            return (rows, 1, array.size // rows), (periods[0], 1, array.size // rows)
        if array.size == channels:
            return (1, channels, 1), (1, periods[1], 1)
    return (1, 1, array.size), (1, 1, array.size)


def _period(array: Array, fold: Fold) -> Array:
    return array.reshape(fold[0])[tuple(map(slice, fold[1]))]


def _repeated(array: Array, fold: Fold) -> Array:
    """Returns the tensor that has this one's first period throughout."""
    part = _period(array, fold)
    for axis, length in enumerate(fold[0]):
        part = part.take(np.arange(length), axis, mode="wrap") if part.shape[axis] < length else part
    return part.reshape(array.shape)


def _inputs(operator: Operator, run: Run, full: bool) -> tuple[Arrays, Fold | None]:
    """Returns inputs that repeat, if the case is large and its winner is found right on them. Else the drawn ones."""
    case = run.case
    drawn = operator.make_inputs(case, 0)
    if full or not run.winners or case.elements <= _STORED_ELEMENTS:
        return drawn, None
    fold = _fold_of(case, any(_is_mask(case, array) for array in drawn.values()))
    # Small integers may be indices or offsets, which must stay distinct or in order.
    stay = [name for name, a in drawn.items() if not is_float(a.dtype) and a.size * 8 < case.elements]
    inputs = {name: a if name in stay else _repeated(a, _fold(case, fold, a)) for name, a in drawn.items()}
    (winner,) = run.winners
    with suppress(InputError):  # the golden may refuse them
        if check_on_sim(operator, case, winner.chip, winner.config, tensors=inputs, require_outputs=False).passed:
            return inputs, fold
    return drawn, None


def _allowed_range(expected: Expected, dtype: np.dtype[Any]) -> list[Array]:
    """Returns the lowest and the highest right value of each element."""
    value = expected.value
    allowed = expected.limit * expected.unit + expected.slack
    if not is_float(dtype):
        info = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        moved = (np.clip(value + sign * np.floor(allowed), info.min, info.max) for sign in (-1, 1))
        return [np.where(allowed < 1, value, end.astype(value.dtype)) for end in moved]
    if expected.standard:  # it judges the whole output, so an element gets the loosest that any standard allows
        marks = limits.VENDOR[dtype_name(dtype) or "fp32"]
        allowed = np.maximum(marks.cap, limits.MARE_FACTOR * marks.threshold * np.abs(value))
    return [np.where(np.isfinite(value), value + sign * allowed, value) for sign in (-1, 1)]


def _packed(case: Case, fold: Fold | None, values: Array, parts: list[Array]) -> bytes:
    """Returns a tensor's fold in bytes, and a period of each of `parts`: the whole, unless the `values` repeat."""
    own = _fold(case, fold, values)
    if _repeated(values, own).tobytes() != values.tobytes():
        own = _fold(case, None, values)
    sizes = (np.array(own) * [1, 1, values.itemsize]).astype("<u8")
    return b"".join([sizes.tobytes(), *(_period(part, own).tobytes() for part in parts)])


def listing_and_data(operator: Operator, run: Run, zeroed: Collection[str], full: bool) -> tuple[str, bytes]:
    """Returns a case's tensors as main.asc lists them, and its data file: the inputs, then each output's range."""
    case = run.case
    inputs, fold = _inputs(operator, run, full)
    values, low, high = ({n: np.zeros_like(a) for n, a in operator.make_outputs(case).items()} for _ in range(3))
    unjudged = operator.unjudged(case, inputs)
    with np.errstate(all="ignore"):
        for expected in operator.expect(case, inputs, DUMP):
            name = expected.output
            pieces = expected.value, *_allowed_range(expected, low[name].dtype)
            for outputs, piece in zip((values, low, high), pieces, strict=True):
                piece_of(outputs[name], expected)[...] = piece
    tensors = [f'{{"{name}", {array.nbytes}}}' for name, array in inputs.items()]
    data = [_packed(case, fold, array, [array]) for array in inputs.values()]
    for name, output in values.items():
        kind = "f" if is_float(output.dtype) else "i" if output.dtype.kind == "i" else "u"
        infinity = int(np.array(np.inf, output.dtype).view(f"u{output.itemsize}")) if kind == "f" else 0
        in_place = list(inputs).index(name) if name in inputs else -1
        flags = map(c_literal, (name in zeroed, name not in unjudged))
        fields = [c_literal(name), output.nbytes, f"'{kind}'", output.itemsize, hex(infinity), in_place, *flags]
        tensors.append(f"{{{', '.join(map(str, fields))}}}")
        data.append(_packed(case, fold, output, [low[name], high[name]]))
    return f"{{{', '.join(tensors)}}}", b"".join(data)
