"""What the modules share: registration with torch.library, and the choice of who runs a tensor."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch.autograd import forward_ad

from bn3dlab.backends.cpu import on_team
from bn3dlab.backends.npu import Npu
from bn3dlab.core.errors import BackendError, InputError
from bn3dlab.operators import choose
from bn3dlab.toolchain import cann

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LIBRARY = torch.library.Library("bn3dlab", "DEF")


def _openmp_team() -> bytes | None:
    """Returns the addresses of torch's OpenMP functions. Without any, the kernels stay on our own threads."""
    try:
        loaded = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that this one needs
        functions = (loaded.GOMP_parallel, loaded.omp_get_thread_num, loaded.omp_get_max_threads)
    except (OSError, AttributeError):
        return None
    return struct.pack("3P", *(ctypes.cast(function, ctypes.c_void_p).value for function in functions))


TEAM = _openmp_team()
on_torch_threads = partial(on_team, TEAM)


def register(function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers torch.ops.bn3dlab.NAME. torch.library.custom_op would add as much time as a small kernel takes."""
    name = function.__name__
    _LIBRARY.define(
        name + torch.library.infer_schema(unwrap(function), mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,)
    )
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bn3dlab::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.bn3dlab, name).default


def save(count: int, ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    """Keeps an operator's first `count` inputs, its statistics and its three settings for the backward pass."""
    ctx.save_for_backward(*inputs[:count], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[-3:]


def is_bare(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is plain host memory, with no compiler, tracer or mode that must see the operator."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not torch.Tensor
        or not tensor.is_cpu
        or tensor.is_neg()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or not torch._C._has_storage(tensor)
        or not tensor.data_ptr()
    )


def backend_name(backend: str) -> str:
    return choose("backend", backend, ["auto", "cpu", "sim", "npu"])


def device_for(backend: str = "auto") -> torch.device:
    """Returns the device for a model's tensors: the card for "npu", and for "auto" if one works; else the host."""
    backend = backend_name(backend)
    if backend == "npu" or (backend == "auto" and cann.card_in_sight()):
        try:
            device: torch.device = Npu(None).card.device
            return device
        except BackendError:
            if backend == "npu":
                raise
    return torch.device("cpu")


def has_kernel(tensor: torch.Tensor, backend: str) -> bool:
    """Tells whether our kernels take the tensor. Only `auto` may leave it to torch's own operators."""
    takes = tensor.dtype in KERNEL_DTYPES and (tensor.is_cpu or tensor.device.type == "npu")
    # Neither torch.func nor forward mode can differentiate a registered operator.
    if takes and not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0:
        return True
    if backend != "auto":
        raise InputError(
            f"The {backend} back end takes fp32, fp16 or bf16 on the host or an NPU, outside torch.func and forward "
            f"mode; this is {tensor.dtype} on {tensor.device}. With backend='auto', torch's operators run it."
        )
    return False


def on_cpu_kernels(tensor: torch.Tensor, backend: str) -> bool:
    if backend == "cpu" and not tensor.is_cpu:
        raise InputError(f"The tensors are on {tensor.device}, and the cpu back end needs them on the host.")
    return tensor.is_cpu and backend in ("auto", "cpu")
