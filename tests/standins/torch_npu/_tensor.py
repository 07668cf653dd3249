"""Tensors on a device named npu, kept in host memory. Writes into a tensor wait in the queue."""

import weakref

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import _device, npu

_setup_privateuseone_for_python_backend("npu")
OPERATOR_US = 1000.0
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
aten = torch.ops.aten


def _saving_the_variance(x, weight, bias, running_mean, running_var, training, momentum, eps):
    y, mean, inverse = aten.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return y, mean, inverse**-2 - eps


def _taking_the_variance(grads, x, weight, running_mean, running_var, mean, variance, training, eps, wanted):
    rest = mean, (variance + eps).rsqrt(), training, eps, wanted
    return aten.native_batch_norm_backward(grads, x, weight, running_mean, running_var, *rest)


# On a 910B, save_invstd holds the variance.
_ON_THIS_CARD = (
    {
        aten.native_batch_norm.default: _saving_the_variance,
        aten.native_batch_norm_backward.default: _taking_the_variance,
    }
    if npu.CHIP == "ascend910b"
    else {}
)


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory, format=2):
        self = cls._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype, device="npu:0"
        )
        self.memory, self.format = memory, format
        _device.allocations[memory.untyped_storage().data_ptr()] = weakref.ref(memory.untyped_storage())
        return self

    def data_ptr(self):
        return self.memory.data_ptr()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":  # a library's own operator gets the card's tensors, as on a real device
            return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        plain_args, plain_kwargs = tree_map(lambda v: v.memory if isinstance(v, cls) else v, (args, kwargs or {}))
        to_host = plain_kwargs.get("device") is not None and plain_kwargs["device"].type == "cpu"
        if "device" in plain_kwargs:
            plain_kwargs["device"] = torch.device("cpu")
        if plain_kwargs.get("memory_format") in _CHANNELS_LAST and not to_host:
            raise RuntimeError("NPU contiguous operator only supportted contiguous memory format.")
        if operator.is_view:
            return cls(operator(*plain_args, **plain_kwargs), args[0].format)

        def run():
            _device.kernels.append((operator.__name__, OPERATOR_US))
            return _ON_THIS_CARD.get(operator, operator)(*plain_args, **plain_kwargs)

        target = (kwargs or {}).get("out", args[0]) if operator._schema.is_mutable else None
        if isinstance(target, cls):
            if operator is torch.ops.aten.copy_.default and not isinstance(args[1], cls):
                plain_args = (plain_args[0], plain_args[1].clone())
            _device.queue.append(run)
            return target
        _device.empty_queue()
        result = run()
        if to_host or target is not None:
            return result
        return tree_map(lambda v: cls(v) if isinstance(v, torch.Tensor) else v, result)


def _allocate(size, stride, dtype):
    memory = torch.empty_strided(size, stride, dtype=dtype)
    memory.untyped_storage().fill_(0xFF)
    return NpuTensor(memory)


def _empty(size, dtype=None, memory_format=None, **_):
    if memory_format in _CHANNELS_LAST:
        raise RuntimeError("Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor")
    return _allocate(size, torch.empty(size, device="meta").stride(), dtype)


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty_strided", lambda size, stride, dtype=None, **_: _allocate(size, stride, dtype), "PrivateUse1")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
