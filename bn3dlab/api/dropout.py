"""Makes and reads packed dropout masks. Flat element i is bit i mod 8 of byte i div 8, lowest first, and 1 keeps."""

import math
import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import Array, Case, Shape, parse_shape
from bn3dlab.core.errors import InputError, InputTypeError, whole_number
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators import Option, Spec

RATIO = Option(0.0, "The share of elements that dropout zeroes.", bounds=(0, 1))
_DRAW = 1 << 18
NO_MASK = np.empty(0, np.uint8)


def dropout_mask(shape: Any, dropout_ratio: float, *, seed: int = 0) -> Array:
    """Returns a packed mask for a tensor of this shape, which drops each element with probability `dropout_ratio`."""
    elements = math.prod(parse_shape((shape,) if isinstance(shape, Integral) else shape))
    ratio = RATIO.parse("dropout_ratio", dropout_ratio)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    mask = np.empty((elements + 7) // 8, np.uint8)
    for start in range(0, elements, _DRAW):  # drawn at once, the numbers would take 64 times the mask's memory
        kept = rng.random(min(_DRAW, elements - start)) >= ratio
        mask[start // 8 : (start + _DRAW) // 8] = np.packbits(kept, bitorder="little")
    return mask


def defines(options: Mapping[str, Any]) -> dict[str, str]:
    ratio = options["dropout_ratio"]
    return {"IS_NEED_DROP": str(int(ratio > 0)), "DROP_ALL": str(int(ratio == 1))}


def mask_spec(case: Case) -> Spec:
    """Describes a case's mask. It is empty at ratios 0 and 1, where a kernel reads none."""
    size = (case.elements + 7) // 8 if 0 < case.options["dropout_ratio"] < 1 else 0

    def without_spare_bytes(where: str, mask: Array) -> Array:
        if mask.dtype != np.uint8 or mask.size < size:
            return mask
        refuse_unpacked(where, mask.shape, case.shape)
        return mask.reshape(-1)[:size]

    return Spec((size,), "uint8", trim=without_spare_bytes, remark=", eight elements a byte")


def make_mask(case: Case, seed: int) -> Array:
    return dropout_mask(case.shape, case.options["dropout_ratio"], seed=seed) if mask_spec(case).nbytes else NO_MASK


def fit_mask(name: str, inputs: tuple[Tensor, ...], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Returns a call's inputs with the mask as `mask_spec` describes it: flat, and without spare bytes.

    The first input is the data, called `name`, and the last the mask. The ratio follows the layout and eps.
    """
    mask = None if inputs[-1] is NO_MASK else inputs[-1]
    return *inputs[:-1], _fitted(mask, name, inputs[0], RATIO.parse("dropout_ratio", options[2]))


def _fitted(mask: Tensor | None, name: str, data: Tensor, ratio: float) -> Tensor:
    if mask is not None:
        tensors.require_tensor("mask", mask)
        if tensors.type_name(mask) != "uint8":
            raise InputTypeError(
                f"mask has dtype {tensors.type_name(mask)}; expected uint8 with eight elements a byte, "
                "as from dropout_mask or numpy.packbits(kept, bitorder='little')."
            )
    if not 0 < ratio < 1:
        if mask is not None and mask.shape == (0,) and str(mask.device) == str(getattr(data, "device", None)):
            return mask
        # All of a call's tensors must be on one device.
        return data.new_empty(0, dtype=sys.modules["torch"].uint8) if tensors.on_card(data) else NO_MASK
    tensors.require_tensor(name, data)
    needed = (math.prod(data.shape) + 7) // 8
    if mask is not None and mask.shape == (needed,):
        return mask
    if mask is None or math.prod(mask.shape) < needed:
        found = "is missing" if mask is None else f"has {math.prod(mask.shape)} bytes"
        raise InputError(
            f"mask {found}; expected at least {needed} bytes of uint8, a bit for each element of {name}, "
            f"since dropout_ratio is {ratio}."
        )
    refuse_unpacked("mask", mask.shape, data.shape)
    return mask.reshape(-1)[:needed]


def refuse_unpacked(name: str, shape: Shape, data_shape: Shape) -> None:
    """Refuses a byte for each element, which would pass as spare bytes. A small flat mask may really have those."""
    elements = math.prod(data_shape)
    if math.prod(shape) == elements > 1 and (elements > 512 or tuple(shape) == tuple(data_shape)):
        raise InputError(
            f"{name} has a byte for each element; expected eight elements a byte, "
            "as from numpy.packbits(kept, bitorder='little')."
        )


def kept(mask: Array, ratio: float, start: int, count: int) -> Array:
    """Returns whether each of `count` elements from `start` on is kept."""
    if not 0 < ratio < 1:
        return np.full(count, ratio == 0)
    bits = np.unpackbits(mask[start // 8 : (start + count + 7) // 8], bitorder="little")
    return bits[start % 8 :][:count].view(bool)


def scale(ratio: float) -> float:
    """Returns what a kept element is multiplied by."""
    return 1 / (1 - ratio) if ratio < 1 else 0.0
