import numpy as np
import pytest
import torch
from support import BN, DTYPES, LAYOUTS, units_off

import bn3dlab
from kernels.bn3d_training_reduce_grad import reference


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_reference_chain_agrees_with_torch_autograd(layout):
    torch.manual_seed(0)
    epsilon = float(np.float32(1e-3))
    layer = torch.nn.BatchNorm3d(5, eps=epsilon, momentum=0.3, dtype=torch.float64)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data.uniform_(0.5, 2)
    scale, offset, mean, variance = (
        t.detach().numpy().copy() for t in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    )
    x = (torch.randn(3, 5, 2, 4, 6, dtype=torch.float64) * 2 + 1).requires_grad_()
    grads = torch.randn_like(x) + x.detach() + 1
    y = layer(x)
    y.backward(grads)

    def ours(tensor):
        return np.moveaxis(tensor.detach().numpy(), 1, layout.index("C")) if tensor.ndim == 5 else tensor.detach()

    options = {"epsilon": epsilon, "layout": layout}
    sums = reference.bn3d_training_reduce(ours(x), layout=layout)
    *forward, batch_mean, batch_variance = reference.bn3d_training_update(
        ours(x), *sums, scale, offset, mean, variance, factor=0.3, **options
    )
    diffs = reference.bn3d_training_update_grad(ours(grads), ours(x), batch_mean, batch_variance, **options)
    dx, _ = reference.bn3d_training_reduce_grad(
        ours(grads), ours(x), *diffs, scale, batch_mean, batch_variance, **options
    )
    theirs = (y, layer.running_mean, layer.running_var, layer.weight.grad, layer.bias.grad, x.grad)
    for actual, expected in zip((*forward, *diffs, dx), theirs, strict=True):
        np.testing.assert_allclose(actual, ours(expected), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("term", ["diff_scale", "diff_offset"])
def test_each_correction_term_matters_in_every_channel(dtype, term):
    inputs = bn3dlab.make_inputs(BN, shape=(2, 3, 32, 32, 32), dtype=dtype)
    whole = bn3dlab.bn3d_training_reduce_grad(**inputs).astype(np.float64)
    without = bn3dlab.bn3d_training_reduce_grad(**{**inputs, term: np.zeros(3, np.float32)})
    change, size = (abs(values).mean(axis=(0, 2, 3, 4)) for values in (whole - without.astype(np.float64), whole))
    assert (change > 0.3 * size).all()
    assert units_off(without, inputs) > 1e5


def test_inputs_follow_their_seed():
    a, b, c = (bn3dlab.make_inputs(BN, shape=(2, 3, 4, 5, 6), seed=seed)["x"] for seed in (1, 1, 2))
    assert np.array_equal(a, b) and not np.array_equal(a, c)
