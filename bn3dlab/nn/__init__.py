"""PyTorch modules on our kernels. This is the one part of bn3dlab that needs torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("bn3dlab.nn needs torch: pip install torch", name=error.name) from error

from bn3dlab.nn.batchnorm import BatchNorm3d, convert_batchnorm, revert_batchnorm
from bn3dlab.nn.captures import Capture, capture
from bn3dlab.nn.library import device_for
from bn3dlab.nn.norm import NormMultiplyDropout

__all__ = [
    "BatchNorm3d",
    "Capture",
    "NormMultiplyDropout",
    "capture",
    "convert_batchnorm",
    "device_for",
    "revert_batchnorm",
]
