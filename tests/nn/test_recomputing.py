"""Where the modules could differ from torch's in silence: repeated forward passes, strides, and layers left alone."""

import copy

import pytest
import torch
import torch._functorch.config as partitioner
from torch import nn
from torch.utils.checkpoint import checkpoint

from bn3dlab.nn import BatchNorm3d, NormMultiplyDropout, convert_batchnorm, norm


@pytest.mark.parametrize(
    ("budget", "checkpointed", "new_torch"),
    [(1.0, False, True), (0.5, False, True), (0.0, False, True), (1.0, True, True), (0.0, False, False)],
)
def test_a_compiled_backward_pass_uses_the_forward_mask(budget, checkpointed, new_torch, monkeypatch):
    monkeypatch.setattr(norm, "_CHECKPOINTS_A_LONE_DRAW", new_torch and norm._CHECKPOINTS_A_LONE_DRAW)
    layer = NormMultiplyDropout(64, dropout_ratio=0.5)

    def twice(x, u, v):
        return checkpoint(layer, x, u, use_reentrant=False) if checkpointed else layer(x, u), layer(x, v)

    torch.manual_seed(0)
    torch.compiler.reset()
    x, u, v = (torch.randn(32, 64, requires_grad=True) for _ in range(3))
    with partitioner.patch(activation_memory_budget=budget):
        first, second = torch.compile(twice, backend="aot_eager", fullgraph=True)(x, u, v)
        (first + second).sum().backward()
    assert torch.equal(first == 0, u.grad == 0) and torch.equal(second == 0, v.grad == 0)
    assert not torch.equal(first == 0, second == 0)


VIEWS = {
    "plain": lambda: torch.randn(4, 6, 8),
    "transposed": lambda: torch.randn(6, 4, 8).transpose(0, 1),
    "reversed": lambda: torch.randn(8, 6, 4).permute(2, 1, 0),
    "with gaps": lambda: torch.randn(6, 4, 16).transpose(0, 1)[..., ::2],
    "broadcast": lambda: torch.randn(8, 1, 4).permute(2, 1, 0).expand(4, 6, 8),
}


@pytest.mark.parametrize("u_view", VIEWS)
@pytest.mark.parametrize("x_view", ["plain", "transposed"])
def test_the_mask_is_torchs_for_any_strides(x_view, u_view):
    x, u = VIEWS[x_view](), VIEWS[u_view]()
    torch.manual_seed(3)
    right = nn.Dropout(0.5)(u * nn.LayerNorm(8)(x))
    torch.manual_seed(3)
    torch.testing.assert_close(NormMultiplyDropout(8, dropout_ratio=0.5)(x, u), right)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("last", [nn.Identity, nn.ReLU])
def test_running_statistics_under_a_checkpoint_are_torchs(last, momentum, reentrant):
    torch.manual_seed(0)
    right = nn.Sequential(nn.BatchNorm3d(3, momentum=momentum), last())
    ours = convert_batchnorm(copy.deepcopy(right))
    for step in range(2):
        x = torch.randn(2, 3, 4, 4, 4, requires_grad=True)
        for model in (ours, right):
            checkpoint(model, x + step, use_reentrant=reentrant).pow(3).mean().backward()
    torch.testing.assert_close(ours.state_dict(), right.state_dict())
    torch.testing.assert_close(ours[0].weight.grad, right[0].weight.grad)


class NormThenRelu(nn.BatchNorm3d):
    def forward(self, x):
        return super().forward(x).relu()


def test_layers_that_are_left_alone_are_named_and_keep_working(recwarn):
    def network():
        return nn.Sequential(nn.BatchNorm3d(4), NormThenRelu(4), nn.LazyBatchNorm3d(), nn.SyncBatchNorm(4))

    model, x = convert_batchnorm(network()), torch.randn(2, 4, 3, 5, 5)
    assert ": 1 (NormThenRelu), 2 (LazyBatchNorm3d), 3 (SyncBatchNorm)." in str(recwarn.pop(UserWarning).message)
    torch.testing.assert_close(model(x), network()(x))
    recwarn.clear()
    assert [type(layer) for layer in convert_batchnorm(model[::2])] == [BatchNorm3d] * 2
    assert not recwarn
