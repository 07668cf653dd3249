"""A call that finds its plan skips Python's checks, so each case here follows a good call that differs in one thing."""

import gc
import sys

import numpy as np
import pytest
import torch
from support import BN, assert_same_bits, chain, python

import bn3dlab
from bn3dlab import bn3d_training_reduce_grad as reduce_grad
from bn3dlab import norm_multiply_dropout_backward as norm_backward
from bn3dlab.calls import plans
from bn3dlab.core.tensors import to_torch

SHAPE = (2, 3, 4, 4, 4)


@pytest.fixture(autouse=True)
def plans_stay(empty_folder, monkeypatch):
    monkeypatch.setattr(plans, "RECHECK_SECONDS", 1e6)


@pytest.fixture
def arrays():
    return bn3dlab.make_inputs(BN, shape=SHAPE)


@pytest.fixture
def tensors(arrays):
    made = {name: torch.tensor(array) for name, array in arrays.items()} | {"out": torch.empty(SHAPE)}
    reduce_grad(**made)
    return made


def python_calls(function):
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return seen[1:]


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda a: torch.tensor(a) if a.ndim == 1 else a])
def test_the_second_call_is_native(arrays, convert):
    given = {name: convert(array) for name, array in arrays.items()} | {"out": convert(arrays["x"].copy())}
    reduce_grad(**given)
    assert python_calls(lambda: reduce_grad(**given)) == [BN, "call"]
    assert_same_bits(np.asarray(given["out"]), chain(arrays))


class Meaningful(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "same_values",
    [
        lambda t: torch._neg_view(-t),
        lambda t: t.transpose(2, 4).contiguous().transpose(2, 4),
        lambda t: t.contiguous(memory_format=torch.channels_last_3d),
        lambda t: torch.cat([t, t])[2:],
        lambda t: torch.frombuffer(bytearray(1) + t.numpy().tobytes(), dtype=t.dtype, offset=1).view(t.shape),
        lambda t: t.as_subclass(Meaningful),
        torch.nn.Parameter,
    ],
)
def test_a_tensor_of_the_same_shape_in_another_form(arrays, tensors, same_values):
    tensors["out"].zero_()
    reduce_grad(**{**tensors, "x": same_values(tensors["x"])})
    assert all(tensors[name].untyped_storage().resizable() for name in ("grads", "out"))
    assert_same_bits(tensors["out"].numpy(), chain(arrays))


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda t: t.view(torch.int32), "x has dtype int32"),
        ("x", lambda t: t.view(2, 3, 4, 2, 8), "x has shape"),
        ("x", lambda t: t.to("meta"), "x is on the device meta"),
        ("x", lambda t: t.to_sparse(), "x must be a dense tensor"),
        ("x", freed, "x has no memory"),
        ("x", lambda t: freed(t.repeat(500, 1, 1, 1, 1)[-2:]), "x has no memory"),
        ("out", lambda t: freed(torch.cat([t, t])[2:]), "out has no memory"),
        ("x", torch._to_functional_tensor, "x has no memory"),
        ("out", freed, "out has no memory"),
        ("out", lambda t: t.requires_grad_(), "out requires grad"),
        ("out", torch._neg_view, "negated view"),
        ("out", lambda t: t[:1].expand(SHAPE), "out is a broadcast"),
    ],
)
def test_refusals(tensors, name, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reduce_grad(**{**tensors, name: change(tensors[name])})


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_inside_the_native_function_gets_out(tensors, error):
    pending = [error]

    class Interrupted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if pending:
                raise pending.pop()
            return function(*args, **(kwargs or {}))

    with pytest.raises(error), Interrupted():
        reduce_grad(**tensors)


def test_an_edited_operator_with_one_more_tensor(kernels, arrays):
    with (kernels / "bn3d_training_reduce" / "op.py").open("a") as file:
        file.write(
            "\nkind, outputs = type(OPERATOR), type(OPERATOR).outputs"
            "\nkind.output_names = (*kind.output_names, 'more')"
            "\nkind.outputs = lambda self, case: [*outputs(self, case), outputs(self, case)[0]]\n"
        )
    with pytest.raises(ValueError, match=r"has 2 outputs, but .* declares sum, square_sum, more"):
        bn3dlab.bn3d_training_reduce(arrays["x"], out=(arrays["scale"], arrays["batch_mean"]))
    with pytest.raises(ValueError, match="has 3 tensors"):
        bn3dlab.nn.BatchNorm3d(3)(torch.tensor(arrays["x"]))


def test_two_bytes_of_another_dtype_are_not_bf16():
    given = bn3dlab.make_inputs(BN, shape=SHAPE, dtype="bf16")
    reduce_grad(**given)
    for dtype in ("V2", "u2", "f2"):
        with pytest.raises(TypeError, match="x has dtype"):
            reduce_grad(**{**given, "x": given["x"].view(dtype)})


def test_an_option_that_only_equals_a_good_one():
    given = bn3dlab.make_inputs("norm_multiply_dropout_backward", shape=(2, 8))
    norm_backward(**given, eps=1.0, dropout_ratio=0.0)
    for options in ({"eps": True, "dropout_ratio": 0.0}, {"eps": 1.0, "dropout_ratio": False}):
        with pytest.raises(TypeError, match="must be a number"):
            norm_backward(**given, **options)


def test_a_mask_is_not_taken_for_another_call():
    given = bn3dlab.make_inputs("norm_multiply_dropout_backward", shape=(2, 8), dropout_ratio=0.5)
    right = norm_backward(**given, dropout_ratio=0.5)
    spare = to_torch(np.pad(given["mask"], (0, 3)))
    for _ in range(2):
        assert_same_bits(norm_backward(**{**given, "mask": spare}, dropout_ratio=0.5).d_x, right.d_x)
    with pytest.raises(ValueError, match="mask is missing"):
        norm_backward(**{**given, "mask": None}, dropout_ratio=0.5)


@pytest.mark.parametrize("dtype", [torch.uint1, torch.uint4, torch.uint7, torch.int8, torch.bool])
def test_a_byte_of_another_dtype_is_no_mask(dtype):
    arrays = bn3dlab.make_inputs("norm_multiply_dropout_backward", shape=(2, 8), dropout_ratio=0.5)
    given = {name: to_torch(array) for name, array in arrays.items()}
    norm_backward(**given, dropout_ratio=0.5)
    assert "fit_mask" not in python_calls(lambda: norm_backward(**given, dropout_ratio=0.5))
    with pytest.raises(TypeError, match="mask has dtype"):
        norm_backward(**{**given, "mask": given["mask"].view(dtype)}, dropout_ratio=0.5)


def test_no_reference_is_kept_or_lost(arrays, tensors):
    def calls():
        for _ in range(200):
            reduce_grad(**arrays), reduce_grad(**tensors), reduce_grad(**{**tensors, "out": None})
        gc.collect()
        watched = [*arrays.values(), *tensors.values(), arrays["x"].dtype, torch.Tensor, np.ndarray]
        return [*map(sys.getrefcount, watched)], sys.getallocatedblocks()

    (counts, blocks), (later_counts, later_blocks) = calls(), calls()
    assert later_counts == counts and later_blocks - blocks < 100


def test_a_torch_without_the_exchange_api():
    code = f"""
        import sys, torch, bn3dlab
        del torch.Tensor.__dlpack_c_exchange_api__
        arrays = bn3dlab.make_inputs("{BN}", shape={SHAPE})
        right = torch.tensor(bn3dlab.{BN}(**arrays))
        given = {{name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}}
        turned = given["x"].transpose(2, 4).contiguous().transpose(2, 4)
        results = [bn3dlab.{BN}(**given), bn3dlab.{BN}(**{{**given, "x": turned}})]
        del sys.modules["bn3dlab.calls.dispatch"]._launch_from_python
        print([torch.equal(y, right) for y in [*results, bn3dlab.{BN}(**given)]])
    """
    assert python(code) == "[True, True, True]"


@pytest.mark.parametrize("momentum", [0.1, 0.75, None])
def test_the_layers_native_step_has_the_bits_of_its_operators(momentum):
    torch.manual_seed(0)
    layers = [bn3dlab.nn.BatchNorm3d(37, momentum=momentum) for _ in range(2)]
    formats = [torch.contiguous_format, torch.channels_last_3d]
    for step in range(6):
        x = (torch.randn(2, 37, 2, 3, 3) + step).contiguous(memory_format=formats[step % 2])
        grads = torch.randn(x.shape).contiguous(memory_format=formats[step // 3])
        results = []
        for layer, kind in zip(layers, (torch.Tensor, Meaningful), strict=True):
            leaf = x.detach().as_subclass(kind).requires_grad_()
            y = layer(leaf)
            results.append([y, *torch.autograd.grad(y, [leaf, *layer.parameters()], grads), *layer.buffers()])
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", ["weight", "running_mean", "running_var"])
def test_a_layer_whose_vectors_become_strided(name):
    ours, right = bn3dlab.nn.BatchNorm3d(4), torch.nn.BatchNorm3d(4).double()
    for _ in range(2):
        x = torch.randn(2, 4, 3, 3, 3) * 2 + 1
        torch.testing.assert_close(ours(x), right(x.double()), check_dtype=False, rtol=1e-4, atol=1e-5)
        getattr(ours, name).data = getattr(ours, name).data.repeat_interleave(2)[::2]
    torch.testing.assert_close(ours.state_dict(), right.state_dict(), check_dtype=False, rtol=2e-3, atol=1e-4)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


@pytest.mark.parametrize("kind", [torch.Tensor, Meaningful])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("running_mean", lambda v: v.requires_grad_()),
        ("running_var", lambda v: v.requires_grad_()),
        ("running_var", lambda v: None),
        ("running_mean", lambda v: v.double()),
        ("running_var", lambda v: v.half()),
        ("running_var", lambda v: v.repeat(2)),
        ("weight", lambda v: torch.nn.Parameter(v.double())),
        ("bias", lambda v: torch.nn.Parameter(v[:1])),
        ("num_batches_tracked", in_inference_mode),
    ],
)
def test_the_layer_refuses_what_torchs_does(name, change, kind):
    x, errors = torch.randn(2, 4, 3, 3, 3).as_subclass(kind), []
    for layer in bn3dlab.nn.BatchNorm3d(4), torch.nn.BatchNorm3d(4):
        layer(x)
        setattr(layer, name, change(getattr(layer, name)))
        with pytest.raises((RuntimeError, ValueError)) as caught:
            layer(x)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_a_layer_with_a_negated_or_freed_weight():
    layer, x = bn3dlab.nn.BatchNorm3d(4), torch.randn(2, 4, 3, 3, 3)
    right = layer(x)
    layer.weight = torch.nn.Parameter(torch._neg_view(-torch.ones(4)))
    assert torch.equal(layer(x), right)
    layer.weight = torch.nn.Parameter(freed(torch.ones(4)))
    with pytest.raises(ValueError, match="has no memory"):
        layer(x)
    assert layer.num_batches_tracked == 2


def test_a_momentum_of_nan_is_not_a_plain_average():
    layer = bn3dlab.nn.BatchNorm3d(4, momentum=float("nan"))
    layer(torch.randn(2, 4, 3, 3, 3))
    assert layer.running_mean.isnan().all()
