"""Reads numpy arrays and torch tensors alike: shape, dtype and address. Uses torch only if the caller loaded it."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from bn3dlab.core import case
from bn3dlab.core.case import Array, Shape, numpy_dtype
from bn3dlab.core.errors import InputError, InputTypeError

Tensor = Any
_AS_BITS = ("bf16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0")  # torch has these, but cannot hand them to numpy


def address_of(tensor: Tensor) -> int:
    return int(tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr())


def addresses_of(given: Sequence[Tensor]) -> list[int]:
    return [*map(address_of, given)]


def is_plain(tensor: Tensor) -> bool:
    """Returns whether a kernel can use the tensor's memory as it is."""
    if isinstance(tensor, np.ndarray):
        return tensor.flags.c_contiguous and tensor.flags.aligned
    return bool(tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % tensor.itemsize == 0)


def is_torch(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def load_torch() -> Any:
    """Returns torch, or None if it is not installed or does not load, as happens with torch_npu but no CANN."""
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


def require_memory(name: str, tensor: Tensor) -> None:
    """Refuses a tensor with no storage, for which torch gives its offset as its address and garbage as its values."""
    if is_torch(tensor) and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise InputError(f"{name} has no memory of its own, as a freed, fake or functionalized tensor has none.")


def type_name(tensor: Tensor) -> str:
    return case.type_name(tensor.dtype)


def to_numpy(tensor: Tensor) -> Array:
    """Returns an array over the same memory. From then on torch refuses to resize that."""
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor = tensor.detach().resolve_neg()
    if (name := type_name(tensor)) in _AS_BITS:
        return np.asarray(tensor.view(_torch_dtype(f"int{8 * tensor.itemsize}")).numpy().view(numpy_dtype(name)))
    return np.asarray(tensor.numpy())


def to_torch(array: Array) -> Tensor:
    """Returns a tensor over the same memory. A narrow dtype that torch lacks becomes bytes."""
    import torch

    if (name := type_name(array)) in _AS_BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(name))
    return torch.from_numpy(array.view(np.uint8) if case.is_narrow(array.dtype) else array)


def as_torch(given: Any) -> Any:
    """Returns a copy of an array, or of each in a list, as a tensor. Any other value stays as it is."""
    if isinstance(given, list):
        return [as_torch(each) for each in given]
    return to_torch(given.copy()) if isinstance(given, np.ndarray) else given


def empty_like_kind(model: Tensor, shape: Shape, dtype: str) -> Tensor:
    if not is_torch(model):
        return np.empty(shape, numpy_dtype(dtype))
    return model.new_empty(shape, dtype=_torch_dtype(dtype))


@cache  # numpy takes microseconds over a dtype's name
def _torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], numpy_dtype(dtype).name)
