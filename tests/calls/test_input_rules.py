import tracemalloc

import numpy as np
import pytest
import torch
from support import BN, DTYPES, assert_same_bits, chain, python, shifted

import bn3dlab
from bn3dlab import bn3d_training_reduce_grad as reduce_grad

SHAPE = (2, 3, 4, 5, 6)
TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture
def inputs():
    made = bn3dlab.make_inputs(BN, shape=SHAPE)
    # A first, good call: no refusal below may be skipped because a like call was accepted.
    reduce_grad(**made, out=np.empty(SHAPE, np.float32))
    reduce_grad(**made, config={"threads": 1})
    return made


def data(shape=SHAPE, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grads": data((2, 3, 4, 5))}, "grads has 4 axes.*expected 5"),
        ({"x": data((2, 3, 4, 6, 5))}, r"x has shape.*expected \(2, 3, 4, 5, 6\)"),
        ({"x": data(dtype=np.float16)}, "x has dtype fp16; expected fp32"),
        ({"grads": data((2, 3, 0, 5, 6))}, "grads has an empty axis"),
        ({"grads": data(dtype=np.float64)}, "grads has dtype float64"),
        ({"grads": data(dtype=np.int32)}, "grads has dtype int32"),
        ({"x": data(dtype=">f4")}, "x has dtype >f4"),
        ({"x": np.ma.array(data())}, "x is a masked array"),
        ({"x": torch.ones(SHAPE, device="meta")}, "x is on the device meta"),
        ({"x": torch.ones(SHAPE).to_sparse()}, "x must be a dense tensor"),
        ({"scale": data(4)}, r"scale has shape \(4,\); expected \(3,\)"),
        ({"scale": [1.0, 1.0, 1.0]}, "scale must be a numpy array or a torch tensor"),
        ({"batch_mean": None}, "batch_mean must be"),
        ({"batch_variance": data(3, np.float64)}, "batch_variance has dtype float64; expected fp32"),
        *(
            ({"epsilon": value}, "epsilon must be")
            for value in (0, -1e-4, 1e-31, 1e31, np.nan, "1e-4", None, [1], 10**400)
        ),
        ({"layout": "NCHW"}, "layout 'NCHW'.*NCDHW, NDHWC"),
        ({"layout": None}, "layout None"),
        ({"layout": "NDHWC"}, r"diff_scale has shape \(3,\); expected \(6,\).*NDHWC"),
        ({"arithmetic": "fold"}, "Did you mean 'folded'"),
        ({"backend": "gpu"}, "backend 'gpu'"),
        ({"config": {"tiles": 64}}, "Did you mean 'tile'"),
        ({"config": {"threads": 0}}, "threads must be at least 1"),
        ({"config": {"threads": 1.0}}, "threads must be a whole number"),
        ({"config": {"unroll": "2; #error"}}, "unroll must be a whole number"),
        ({"config": {"stream": 2}}, r"stream must be one of \[0, 1\]"),
        ({"config": [("tile", 64)]}, "config must be a mapping"),
        ({"out": data((2, 3, 4, 5, 7))}, "out has shape"),
        ({"out": data(dtype=np.float16)}, "out has dtype fp16"),
        ({"out": (data(),)}, "out must be a numpy array"),
        ({"out": np.broadcast_to(data(), SHAPE)}, "out is read-only"),
        ({"out": torch.ones(1).expand(SHAPE)}, "out is a broadcast"),
        ({"out": torch.ones(SHAPE, requires_grad=True)}, "out requires grad"),
    ],
)
def test_refusals_name_the_argument(inputs, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reduce_grad(**{**inputs, **change})


@pytest.mark.parametrize("name", ["grads", "x", "scale"])
@pytest.mark.parametrize("shift", [1, -1])
def test_an_out_that_partly_overlaps_is_refused_and_nothing_is_written(inputs, name, shift):
    buffer = np.arange(2000, dtype=np.float32)
    inputs[name] = buffer[800 : 800 + inputs[name].size].reshape(inputs[name].shape)
    with pytest.raises(ValueError, match=f"out partly overlaps {name}"):
        reduce_grad(**inputs, out=buffer[800 + shift : 1520 + shift].reshape(SHAPE))
    np.testing.assert_array_equal(buffer, np.arange(2000))


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return shifted(array, 1)[0]


def backwards(array):
    return np.flip(np.flip(array).copy())


def broadcast(array):
    return np.broadcast_to(array[:1], array.shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", [strided, read_only, unaligned, backwards, broadcast, np.asfortranarray])
def test_views_give_what_their_copies_give_and_stay_unchanged(dtype, view):
    views = {name: view(array) for name, array in bn3dlab.make_inputs(BN, shape=SHAPE, dtype=dtype).items()}
    copies = {name: array.copy() for name, array in views.items()}
    assert_same_bits(reduce_grad(**views), chain(copies))
    assert all(views[name].tobytes() == copies[name].tobytes() for name in views)


@pytest.mark.parametrize("view", [np.array, strided, unaligned, backwards])
@pytest.mark.parametrize("target", [None, "grads", "x"])
def test_out_is_filled_and_returned_also_in_place(inputs, view, target):
    expected, out = chain(inputs), view(inputs[target] if target else data())
    assert reduce_grad(**{**inputs, **({target: out} if target else {})}, out=out) is out
    assert_same_bits(out.copy(), expected)


def test_an_out_interleaved_with_an_input_does_not_overlap_it(inputs):
    pair = np.stack([inputs["x"], data()], axis=-1)
    reduce_grad(**{**inputs, "x": pair[..., 0]}, out=pair[..., 1])
    assert_same_bits(pair[..., 1].copy(), chain(inputs))


def as_torch(array, dtype="fp32"):
    return torch.from_numpy(array.astype(np.float32)).to(TORCH_DTYPES[dtype if array.ndim == 5 else "fp32"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_in_torch_out(dtype):
    arrays = bn3dlab.make_inputs(BN, shape=SHAPE, dtype=dtype)
    tensors, expected = {name: as_torch(a, dtype) for name, a in arrays.items()}, as_torch(chain(arrays), dtype)
    y = reduce_grad(**tensors)
    assert y.dtype == expected.dtype and torch.equal(y, expected)
    tensors["x"] = tensors["x"].contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    tensors["scale"] = torch.nn.Parameter(tensors["scale"])
    tensors["grads"] = torch._neg_view(-tensors["grads"])
    out = torch.empty_like(tensors["x"])
    assert reduce_grad(**tensors, out=out) is out
    assert torch.equal(out, expected)


def test_autograd_notices_a_saved_tensor_being_overwritten(inputs):
    tensors = {name: as_torch(array) for name, array in inputs.items()}
    loss = (torch.ones(SHAPE, requires_grad=True) * tensors["x"]).sum()
    reduce_grad(**tensors, out=tensors["x"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_with_out_copies_no_data():
    inputs = bn3dlab.make_inputs(BN, shape=(4, 8, 16, 16, 16))
    out = reduce_grad(**inputs, out=np.empty_like(inputs["x"]))
    tracemalloc.start()
    reduce_grad(**inputs, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_a_call_on_numpy_arrays_loads_neither_torch_nor_optuna():
    code = f"""
        import sys, bn3dlab
        bn3dlab.{BN}(**bn3dlab.make_inputs("{BN}", shape={SHAPE}))
        print([name for name in ("torch", "optuna", "pandas") if name in sys.modules])
    """
    assert python(code) == "[]"
