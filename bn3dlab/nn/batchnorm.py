"""A drop-in for torch.nn.BatchNorm3d."""

import warnings
from typing import Any

import torch
from torch import Tensor

from bn3dlab.api.functions import EPSILON
from bn3dlab.nn import batchnorm_ops
from bn3dlab.nn.library import backend_name, has_kernel, is_bare
from bn3dlab.operators import choose

_NORMALISE_5D = (torch.nn.BatchNorm3d, torch.nn.LazyBatchNorm3d, torch.nn.SyncBatchNorm)


class BatchNorm3d(torch.nn.BatchNorm3d):
    """torch's layer, with our kernels wherever it normalises by the batch's own statistics.

    `backend` "auto" follows the input's device, and leaves float64 and other devices to torch. "sim" runs the AscendC
    kernel on the emulator. `arithmetic` is that of `bn3d_training_reduce_grad`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        backend: str = "auto",
        arithmetic: str = "folded",
    ) -> None:
        newer = {} if bias else {"bias": False}  # older releases of torch lack the argument
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **newer)
        self.backend, self.arithmetic = _settings(backend, arithmetic)

    def forward(self, input: Tensor) -> Tensor:
        # Running statistics make the layer a plain product and sum. Bad input gets torch's own errors.
        if not (
            (self.training or (self.running_mean is None and self.running_var is None))
            and input.dim() == 5
            and input.numel() > input.shape[1] == self.num_features
            and EPSILON.bounds[0] <= self.eps <= EPSILON.bounds[1]
            and has_kernel(input, self.backend)
        ):
            return super().forward(input)
        if is_bare(input):
            direct = batchnorm_ops.apply_directly(input, self.weight, self.bias, self)
            return super().forward(input) if direct is None else direct
        if not self._is_ordinary(input):
            return super().forward(input)
        settings = (self.eps, self.backend, self.arithmetic)
        results: tuple[Tensor, Tensor, Tensor] = batchnorm_ops.FORWARD(input, self.weight, self.bias, *settings)
        y, mean, variance = results
        if self.training and self.track_running_stats:
            self._track(mean, variance, input)
            if y.requires_grad and not torch.compiler.is_compiling():
                # A checkpoint's second pass stops at the last tensor that is saved for the backward pass. torch's
                # layer has updated its statistics by then, so save one more, of no size, after our update.
                torch.empty(0, device="cpu", requires_grad=True).exp()
        return y

    def _is_ordinary(self, input: Tensor) -> bool:
        """Tells whether torch is sure to take the layer's vectors. Any others are left to it, to use or to refuse."""
        running = [each for each in (self.running_mean, self.running_var) if each is not None]
        vectors = [each for each in (self.weight, self.bias, *running) if each is not None]
        return (
            len(running) != 1
            and not any(each.requires_grad for each in running)
            and all(each.shape == (self.num_features,) and each.device == input.device for each in vectors)
            and any(all(each.dtype == dtype for each in vectors) for dtype in (torch.float32, input.dtype))
        )

    def _track(self, mean: Tensor, variance: Tensor, input: Tensor) -> None:
        num = input.numel() // self.num_features
        factor: Any = self.momentum or 0.0
        if (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            if self.momentum is None:
                factor = 1 / batches  # a tensor, since reading its value would break a compiled graph
        for running, new in (self.running_mean, mean), (self.running_var, variance * (num / (num - 1))):
            if running is not None and running.dtype == new.dtype:
                running.lerp_(new, factor)
            elif running is not None:
                running.copy_(running.float().lerp(new, factor))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend={self.backend!r}, arithmetic={self.arithmetic!r}"


def _settings(backend: str, arithmetic: str) -> tuple[str, str]:
    return backend_name(backend), choose("arithmetic", arithmetic, ["chain", "folded"])


def convert_batchnorm(model: torch.nn.Module, *, backend: str = "auto", arithmetic: str = "folded") -> torch.nn.Module:
    """Turns each torch.nn.BatchNorm3d in `model` into ours, in place, and returns `model`.

    The layers stay the same objects, so parameters, hooks and an existing optimiser carry on. Subclasses of torch's
    layer, which may have a forward of their own, and lazy and synchronised layers are left alone, with a warning.
    """
    settings = _settings(backend, arithmetic)
    left = []
    for name, layer in model.named_modules():
        if type(layer) is torch.nn.BatchNorm3d:
            layer.__class__ = BatchNorm3d
        if isinstance(layer, BatchNorm3d):
            layer.backend, layer.arithmetic = settings
        elif isinstance(layer, _NORMALISE_5D):
            left.append(f"{name or 'the model itself'} ({type(layer).__name__})")
    if left:
        warnings.warn(
            f"These layers were left alone, and run on torch's kernels: {', '.join(left)}. Only torch.nn.BatchNorm3d "
            "itself is converted; a lazy layer becomes one in its first forward pass.",
            stacklevel=2,
        )
    return model


def revert_batchnorm(model: torch.nn.Module) -> torch.nn.Module:
    """Undoes `convert_batchnorm`, in place, for tools that know only torch's class: scripting, fx and layer fusion."""
    for layer in model.modules():
        if type(layer) is BatchNorm3d:
            del layer.backend, layer.arithmetic
            layer.__class__ = torch.nn.BatchNorm3d  # type: ignore[assignment]
    return model
