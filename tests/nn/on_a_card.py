"""Holds both modules on the stand-in card to torch's own on the host. A script, since the stand-in changes torch."""

import pytest
import torch
from torch_npu import _device

from bn3dlab import nn

torch.manual_seed(0)
device = nn.device_for("auto")
assert device.type == "npu"


def derivatives(layer, inputs, grads, second):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = layer(*leaves)
    found = torch.autograd.grad(y, [*leaves, layer.weight, layer.bias], grads, create_graph=second)
    if second:
        found = torch.autograd.grad(found[0].pow(3).sum(), [leaves[0], layer.weight])
    return [tensor.detach().cpu().float() for tensor in (y, *found)]


def compare(ours, theirs, inputs, grads):
    for second in (False, True):
        launches = len(_device.streams_used)
        found = derivatives(ours, [x.to(device) for x in inputs], grads.to(device), second)
        assert second or len(_device.streams_used) == launches + 1, "our kernel did not run"
        expected = derivatives(theirs, [x.double() for x in inputs], grads.double(), second)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


x, grads = 3 * torch.randn(2, 8, 3, 4, 5), torch.randn(2, 8, 3, 4, 5)
with pytest.raises(RuntimeError, match="contiguous memory format"):
    x.to(device).contiguous(memory_format=torch.channels_last_3d)
last = x.contiguous(memory_format=torch.channels_last_3d)
for data in (x, last):
    compare(nn.BatchNorm3d(8).to(device), torch.nn.BatchNorm3d(8).double(), [data], grads)
with_gaps = nn.BatchNorm3d(8).to(device)(last.to(device)[..., ::2])
torch.testing.assert_close(with_gaps.cpu(), torch.nn.BatchNorm3d(8)(x[..., ::2]))


class Gated(torch.nn.LayerNorm):
    def forward(self, x, u):
        return super().forward(x) * u


compare(nn.NormMultiplyDropout(16).to(device), Gated(16).double(), torch.randn(2, 6, 16), torch.randn(6, 16))
x, u = (torch.randn(6, 16).to(device).requires_grad_() for _ in range(2))
y = nn.NormMultiplyDropout(16, dropout_ratio=0.5).to(device)(x, u)
y.sum().backward()
assert torch.equal(u.grad.cpu() == 0, y.cpu() == 0) and 20 < (y.cpu() == 0).sum() < 76
