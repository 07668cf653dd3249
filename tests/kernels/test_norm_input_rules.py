"""What the norm operators take, and what they refuse."""

import itertools

import numpy as np
import pytest
import torch
from norm_support import BACKWARD, FORWARD, bits, inputs_for
from support import DTYPES, shifted

import bn3dlab
from bn3dlab import norm_multiply_dropout_backward as backward

SHAPE = (3, 5, 12)  # 180 elements: 23 bytes of mask
both = pytest.mark.parametrize("operator", [BACKWARD, FORWARD])


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def as_torch(array):
    if array.dtype == DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": zeros(15, 12)}, r"u has shape \(15, 12\); expected \(3, 5, 12\)"),
        ({"u": zeros(*SHAPE, dtype=np.float16)}, "u has dtype fp16; expected fp32"),
        ({"u": [1.0]}, "u must be a numpy array"),
        ({"x": None}, "x must be a numpy array"),
        ({"x": zeros(*SHAPE, dtype=np.float64)}, "x has dtype float64"),
        ({"x": zeros(*SHAPE, dtype=np.int32)}, "x has dtype int32"),
        ({"weight": zeros(11)}, r"weight has shape \(11,\); expected \(12,\)"),
        ({"bias": zeros(12, dtype=np.float16)}, "bias has dtype fp16; expected fp32"),
        ({"mask": None}, "mask is missing; expected at least 23 bytes"),
        ({"mask": zeros(22, dtype=np.uint8)}, "mask has 22 bytes; expected at least 23"),
        ({"mask": zeros(*SHAPE, dtype=bool)}, "mask has dtype bool; expected uint8"),
        ({"mask": zeros(*SHAPE, dtype=np.uint8)}, "mask has a byte for each element"),
        ({"mask": zeros(23), "dropout_ratio": 0}, "mask has dtype fp32; expected uint8"),
        ({"mask": b"\xff" * 23}, "mask must be a numpy array"),
        *(({"dropout_ratio": ratio}, "dropout_ratio must be from 0 to 1") for ratio in (1.5, -0.1, np.nan)),
        *(({"dropout_ratio": ratio}, "dropout_ratio must be a number") for ratio in ("0.1", None, True)),
        *(({"eps": eps}, "eps must be from 1e-30 to 1e") for eps in (0, -1e-5, 1e31, np.nan)),
        ({"config": {"tiles": 4}}, "Did you mean 'tile'"),
        ({"config": {"tile": 0}}, "tile must be at least 1"),
        ({"out": zeros(*SHAPE)}, "out must be a tuple .*, not ndarray"),
        ({"out": (zeros(*SHAPE),) * 2}, "out must be a tuple .*, not 2 items"),
    ],
)
def test_refusals_name_the_argument(operator, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(bn3dlab, operator)(**{**inputs_for(SHAPE, "fp32", 0.5, operator), "dropout_ratio": 0.5, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d_out": zeros()}, "d_out has 0 axes"),
        ({"d_out": zeros(*[1] * 9)}, "d_out has 9 axes"),
        ({"d_out": zeros(0, 12)}, "d_out has an empty axis"),
        ({"mean": zeros(5, 3)}, r"mean has shape \(5, 3\); expected \(3, 5\)"),
        ({"var": zeros(3, 5, dtype=np.float16)}, "var has dtype fp16; expected fp32"),
        ({"merge": "atomc"}, "Did you mean 'atomic'"),
        ({"out": (zeros(*SHAPE), zeros(*SHAPE), zeros(12), zeros(13))}, "out's d_bias has shape"),
        ({"out": (zeros(*SHAPE), None, zeros(12), zeros(12))}, "out's d_x must be a numpy array"),
        ({"out": (*[zeros(*SHAPE)] * 2, zeros(12), zeros(12))}, "out's d_x partly overlaps out's d_u"),
    ],
)
def test_refusals_of_the_backward_pass(change, message):
    with pytest.raises(ValueError, match=message):
        backward(**{**inputs_for(SHAPE), **change})


def test_an_output_that_partly_overlaps_an_input_is_refused_before_any_write():
    inputs, room = inputs_for((4, 8)), np.ones((5, 8), np.float32)
    out = (zeros(4, 8), room[1:], zeros(8), zeros(8))
    with pytest.raises(ValueError, match="d_x partly overlaps u"):
        backward(**{**inputs, "u": room[:4]}, out=out)
    assert (room == 1).all() and not out[0].any()


def test_statistics_may_be_flat_or_keep_their_axis():
    inputs = inputs_for(SHAPE)
    others = {"mean": inputs["mean"].ravel(), "var": inputs["var"][..., None]}
    assert bits(backward(**{**inputs, **others})) == bits(backward(**inputs))


@both
def test_a_mask_may_have_spare_bytes_and_any_shape_and_is_not_read_at_ratio_zero(operator):
    function, inputs = getattr(bn3dlab, operator), inputs_for(SHAPE, "fp32", 0.5, operator)
    spare = np.concatenate([inputs["mask"], np.full(105, 0x5A, np.uint8)])
    spare[22] |= 0xF0
    for mask in (spare, spare.reshape(8, 16), torch.from_numpy(spare)):
        assert bits(function(**{**inputs, "mask": mask}, dropout_ratio=0.5)) == bits(
            function(**inputs, dropout_ratio=0.5)
        )
    assert bits(function(**inputs)) == bits(function(**{**inputs, "mask": None}))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@both
@pytest.mark.parametrize(
    "view", [np.asfortranarray, read_only, lambda a: np.repeat(a, 2, -1)[..., ::2], lambda a: shifted(a, 1)[0]]
)
def test_views_give_the_result_of_their_copies(operator, view):
    function, inputs = getattr(bn3dlab, operator), inputs_for(SHAPE, "bf16", 0.5, operator)
    inputs["u"] = np.broadcast_to(inputs["u"][0], SHAPE)
    right = function(*map(np.ascontiguousarray, inputs.values()), dropout_ratio=0.5)
    assert bits(function(**inputs, dropout_ratio=0.5)) == bits(right)
    out = tuple(np.repeat(np.zeros_like(result), 2, -1)[..., ::2] for result in right)
    function(*map(view, inputs.values()), dropout_ratio=0.5, out=out)
    assert bits(out) == bits(right)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ratio", [0.0, 0.5])
def test_torch_tensors_come_back_as_tensors(operator, dtype, ratio):
    function, inputs = getattr(bn3dlab, operator), inputs_for(SHAPE, dtype, ratio, operator)
    results = function(*map(as_torch, inputs.values()), dropout_ratio=ratio)
    for result, right in zip(results, function(**inputs, dropout_ratio=ratio), strict=True):
        assert result.dtype == as_torch(right).dtype and torch.equal(result, as_torch(right))


@both
@pytest.mark.parametrize("view", [np.array, np.asfortranarray, lambda a: np.repeat(a, 2, -1)[..., ::2]])
def test_torch_tensors_take_a_numpy_mask(operator, view):
    function, inputs = getattr(bn3dlab, operator), inputs_for(SHAPE, "fp32", 0.5, operator)
    right = function(**inputs, dropout_ratio=0.5)
    mixed = {name: view(array) if name == "mask" else as_torch(view(array)) for name, array in inputs.items()}
    for _ in range(2):  # the second call finds the first one's launch
        out = tuple(as_torch(view(np.zeros_like(result))) for result in right)
        function(**mixed, dropout_ratio=0.5, out=out)
        assert bits([result.numpy() for result in out]) == bits(right)


@both
@pytest.mark.parametrize("shape", [(1, 1), (1, 64), (70, 1), (3, 31), (32, 32), (45, 45), (130, 64)])
def test_outputs_may_lie_exactly_on_any_inputs_of_their_size(operator, shape):
    function, inputs = getattr(bn3dlab, operator), inputs_for(shape, "fp32", 0.5, operator)
    options = {"dropout_ratio": 0.5, "config": {"tile": 16, "threads": 2}}
    right = function(**inputs, **options)
    hosts = [[None, *(name for name in inputs if inputs[name].nbytes == result.nbytes)] for result in right]
    for pair in itertools.combinations(range(len(right)), 2):
        for names in itertools.product(*(hosts[n] for n in pair)):
            if names[0] == names[1]:
                continue
            copies, out = {name: array.copy() for name, array in inputs.items()}, [*map(np.empty_like, right)]
            for n, name in zip(pair, names, strict=True):
                out[n] = copies[name].view(np.float32).reshape(right[n].shape) if name else out[n]
            assert bits(function(**copies, **options, out=tuple(out))) == bits(right), (pair, names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"shape": (0, 3)}, "axis of shape"), ({"dropout_ratio": 2}, "from 0 to 1"), ({"seed": -1}, "seed must be")],
)
def test_refusals_of_the_mask_helper(arguments, message):
    with pytest.raises(ValueError, match=message):
        bn3dlab.dropout_mask(**{"shape": (2, 3), "dropout_ratio": 0.5, **arguments})
