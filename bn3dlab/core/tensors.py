"""numpy arrays and torch tensors, seen as shape, dtype and address. torch is used only if the caller loaded it."""

import ctypes
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import numpy as np

from bn3dlab.core import case
from bn3dlab.core.case import DTYPES, Array, Shape, dtype_name, numpy_dtype
from bn3dlab.core.errors import InputError, InputTypeError

Tensor = Any
AddressReader = Callable[[Sequence[Tensor]], list[int] | None]

# `array.ctypes.data` builds an object and takes microseconds, eight times a call. In numpy's C ABI the
# data pointer directly follows the object header.
_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__
_probe = np.empty(1)
_CAN_PEEK = sys.implementation.name == "cpython" and _pointer_at(id(_probe) + _HEADER).value == _probe.ctypes.data
# Mapping a getter over all the tensors takes half the time of a Python loop.
_ARRAY_FACTS = attrgetter("__class__", "shape", "dtype", "flags.num")
_TENSOR_FACTS = attrgetter("shape", "dtype", "is_cpu")


def addresses_of(arrays: Sequence[Array]) -> list[int]:
    if _CAN_PEEK:
        return [_pointer_at(id(array) + _HEADER).value for array in arrays]
    return [array.ctypes.data for array in arrays]


def facts(given: Sequence[Tensor]) -> tuple[object, ...]:
    """All that a call's plan depends on. Raises AttributeError if one is not a tensor."""
    try:
        return tuple(map(_ARRAY_FACTS if isinstance(given[0], np.ndarray) else _TENSOR_FACTS, given))
    except AttributeError:  # arrays and tensors together
        return tuple((type(tensor), tensor.shape, tensor.dtype, tensor.device) for tensor in given)


def is_plain(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


def address_reader(given: Sequence[Tensor], first_output: int) -> AddressReader:
    """For tensors with the same facts as these: their addresses, or None unless a kernel can use them as they are."""
    if all(isinstance(t, np.ndarray) and is_plain(t) for t in given):
        return addresses_of if all(output.flags.writeable for output in given[first_output:]) else lambda _: None
    if any(map(on_card, given)):
        return lambda _: None
    if not all(map(is_torch, given)):  # such as torch's tensors with a mask from numpy
        return partial(_read_mixed, first_output)
    kind, alignment = sys.modules["torch"].Tensor, max(t.itemsize for t in given)

    def read(tensors: Sequence[Tensor]) -> list[int] | None:
        if not all(map(kind.is_contiguous, tensors)) or any(map(kind.is_neg, tensors)):
            return None
        addresses = [*map(kind.data_ptr, tensors)]
        return None if 0 in addresses or math.gcd(*addresses) % alignment else addresses

    return read


def _read_mixed(first_output: int, tensors: Sequence[Tensor]) -> list[int] | None:
    addresses = []
    for n, tensor in enumerate(tensors):
        if isinstance(tensor, np.ndarray):
            usable = is_plain(tensor) and (n < first_output or tensor.flags.writeable)
            address = addresses_of([tensor])[0] if usable else 0
        else:
            address = tensor.data_ptr() if tensor.is_contiguous() and not tensor.is_neg() else 0
        if not address or address % tensor.itemsize:
            return None
        addresses.append(address)
    return addresses


def is_torch(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def load_torch() -> Any:
    """torch, or None if it is not installed or does not load, as happens with torch_npu but no CANN."""
    if find_spec("torch") is None:
        return None
    try:
        return import_module("torch")
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"torch is left out, since it does not load: {error}", stacklevel=2)
        return None


def on_card(tensor: Tensor) -> bool:
    return is_torch(tensor) and not tensor.is_cpu


def require_tensor(name: str, tensor: object) -> None:
    if isinstance(tensor, np.ma.MaskedArray):
        raise InputTypeError(f"{name} is a masked array, whose mask would be ignored. Pass a plain array.")
    if isinstance(tensor, np.ndarray):
        return
    if not is_torch(tensor):
        raise InputTypeError(f"{name} must be a numpy array or a torch tensor, not {type(tensor).__name__}.")
    dense: Tensor = tensor
    if dense.layout != sys.modules["torch"].strided or dense.is_nested:
        raise InputTypeError(f"{name} must be a dense tensor.")
    if dense.device.type not in ("cpu", "npu"):
        raise InputError(f"{name} is on the device {dense.device}; expected the host or an NPU.")


def type_name(tensor: Tensor) -> str:
    return case.type_name(tensor.dtype)


def to_numpy(tensor: Tensor) -> Array:
    """A view of the same memory."""
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor = tensor.detach().resolve_neg()
    bf16 = dtype_name(tensor.dtype) == "bf16"
    array: Array = tensor.view(sys.modules["torch"].int16).numpy().view(DTYPES["bf16"]) if bf16 else tensor.numpy()
    return array


def to_torch(array: Array) -> Tensor:
    """A view of the same memory."""
    import torch

    if array.dtype == DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def empty_like_kind(model: Tensor, shape: Shape, dtype: str) -> Tensor:
    if not is_torch(model):
        return np.empty(shape, numpy_dtype(dtype))
    return model.new_empty(shape, dtype=getattr(sys.modules["torch"], numpy_dtype(dtype).name))
