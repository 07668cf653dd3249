"""bn3d_training_reduce, bn3d_training_update and bn3d_training_update_grad, against plain float64 numpy."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, LAYOUTS, assert_same_bits, cli_json, edit, shifted

import bn3dlab
from bn3dlab import bn3d_training_reduce as reduce
from bn3dlab import bn3d_training_update as update
from bn3dlab import bn3d_training_update_grad as update_grad

UNIT = 2.0**-24
SIBLINGS = ["bn3d_training_reduce", "bn3d_training_update", "bn3d_training_update_grad"]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
# Outer, channels and plane: on either side of a vector, a block of rows or columns, and a segment.
problems = st.tuples(
    st.sampled_from([1, 2, 7, 9, 33, 70]),
    st.sampled_from([1, 2, 3, 5, 16, 17, 64, 67, 530]),
    st.sampled_from([1, 3, 15, 16, 17, 32, 33, 49, 1023, 1100, 70_001]),
    st.sampled_from(LAYOUTS),
).filter(lambda p: p[0] * p[1] * p[2] < 500_000)
configs = st.fixed_dictionaries(
    {"tile": st.sampled_from([1, 1000, 10**9]), "threads": st.integers(1, 3), "prefetch": st.sampled_from([0, 8])}
)


def draw(problem, dtype, seed=0, mean=1.0):
    outer, channels, plane, layout = problem
    shape = (outer, channels, 1, 1, plane) if layout == "NCDHW" else (outer, 1, 1, plane, channels)
    return (np.random.default_rng(seed).standard_normal(shape) + mean).astype(DTYPES[dtype])


def by_channel(data, layout):
    axis = 1 if layout == "NCDHW" else 4
    return np.moveaxis(data, axis, 0).reshape(data.shape[axis], -1).astype(np.float64)


def assert_sums(actual, terms):
    assert actual.dtype == np.float32
    assert (abs(actual - terms.sum(1)) <= 64 * UNIT * abs(terms).sum(1)).all()


@each_dtype
@given(problem=problems, config=configs, offset=st.integers(0, 15))
def test_sums_are_right_and_keep_their_bits(dtype, problem, config, offset):
    layout, x, grads = problem[3], draw(problem, dtype), draw(problem, dtype, 1)
    xs, gs = by_channel(x, layout), by_channel(grads, layout)
    sums = reduce(x, layout=layout)
    assert_sums(sums.sum, xs)
    assert_sums(sums.square_sum, xs * xs)

    mean, variance = moments = reduce(x, layout=layout, statistics="moments")
    assert (abs(mean - xs.mean(1)) <= 64 * UNIT * (abs(xs.mean(1)) + xs.std(1))).all()
    assert (abs(variance - xs.var(1)) <= 64 * UNIT * xs.var(1)).all()

    diffs = update_grad(grads, x, mean, variance, layout=layout)
    assert_sums(diffs.diff_scale, gs * (xs - mean[:, None]) / np.sqrt(variance[:, None].astype(float) + 1e-4))
    assert_sums(diffs.diff_offset, gs)

    moved, options = shifted(x, offset * x.itemsize)[0], {"layout": layout, "config": config}
    again = [reduce(moved, **options), reduce(moved, statistics="moments", **options)]
    again.append(update_grad(grads, moved, mean, variance, **options))
    assert_same_bits(np.array(again), np.array([sums, moments, diffs]))


@each_dtype
@given(problem=problems, config=configs, offset=st.integers(0, 15))
def test_update(dtype, problem, config, offset):
    layout, x = problem[3], draw(problem, dtype)
    scale, shift, old_mean, old_variance = np.random.default_rng(2).uniform(0.5, 2, (4, problem[1])).astype(np.float32)
    inputs, xs = (x, *reduce(x, layout=layout), scale, shift, old_mean, old_variance), by_channel(x, layout)
    result = update(*inputs, factor=0.3, epsilon=2**-10, layout=layout)

    num = xs.shape[1]
    mean = inputs[1].astype(float) / num
    variance = np.maximum(inputs[2].astype(float) / num - mean**2, 0)
    mean, variance = np.where(mean**2 > 256 * variance, [xs.mean(1), xs.var(1)], [mean, variance])
    scaled = (xs - mean[:, None]) * (scale / np.sqrt(variance + 2**-10))[:, None]
    y, half_ulp = scaled + shift[:, None], float(ml_dtypes.finfo(x.dtype).eps) / 2
    allowed = 8 * UNIT * (abs(scaled) + shift[:, None]) + half_ulp * abs(y) + 2**-25
    assert (abs(by_channel(result.y, layout) - y) <= allowed).all()
    unbiased = variance * num / (num - 1) if num > 1 else 0
    vectors = [0.3 * mean + 0.7 * old_mean.astype(float), 0.3 * unbiased + 0.7 * old_variance, mean, variance]
    np.testing.assert_allclose(result[1:], vectors, rtol=4 * UNIT, atol=1e-12)

    # In place, in another configuration, with nothing written around it.
    y, buffer = shifted(x, offset * x.itemsize)
    around = np.count_nonzero(buffer == 0xA5) - np.count_nonzero(y.view(np.uint8) == 0xA5)
    out = (y, old_mean, old_variance, *inputs[1:3])
    update(y, *inputs[1:], factor=0.3, epsilon=2**-10, layout=layout, config=config, out=out)
    for written, right in zip(out, result, strict=True):
        assert_same_bits(written, right)
    assert np.count_nonzero(buffer == 0xA5) - np.count_nonzero(y.view(np.uint8) == 0xA5) == around


@pytest.mark.parametrize(("shape", "layout"), [((1, 1, 1, 1, 10**8), "NCDHW"), ((10**8 // 2, 1, 1, 1, 2), "NDHWC")])
def test_a_hundred_million_equal_terms(shape, layout):
    x = np.full(shape, 0.1, np.float16)
    value, num = float(x.flat[0]), 10**8 // (1 + (layout == "NDHWC"))
    total, squares = reduce(x, layout=layout)
    mean, variance = reduce(x, layout=layout, statistics="moments")
    diffs = update_grad(x, x, mean - 1, variance + 1, epsilon=1e-30, layout=layout)
    right = [value * num, value**2 * num, value * num * (value - float(mean[0] - 1)), value * num]
    np.testing.assert_allclose(np.array([total, squares, *diffs])[:, -1], right, rtol=64 * UNIT)
    assert (mean == value).all() and (variance == 0).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moments_survive_a_large_mean_and_a_bad_first_guess(layout):
    x = draw((8, 3, 1000, layout), "fp32", mean=1e4)
    np.testing.assert_allclose(reduce(x, layout=layout, statistics="moments")[1], by_channel(x, layout).var(1), 1e-6)
    x = draw((8, 3, 1000, layout), "fp32") * np.float32(1e19)
    np.testing.assert_allclose(reduce(x, layout=layout, statistics="moments")[1], by_channel(x, layout).var(1), 1e-6)
    # One outlier in each channel, each at another place, so that some are among the sampled elements.
    x = np.eye(2000, dtype=np.float32) * 1e6 + np.float32(0.1)
    x = x.reshape((1, 2000, 1, 1, 2000) if layout == "NCDHW" else (1, 1, 1, 2000, 2000))
    variance = reduce(x, layout=layout, statistics="moments")[1]
    np.testing.assert_allclose(variance, by_channel(x, layout).var(1), 64 * UNIT)


@pytest.mark.parametrize("problem", [(8, 37, 50, "NCDHW"), (8, 37, 50, "NDHWC"), (40, 3, 5, "NCDHW")])
def test_update_takes_from_x_what_the_sums_have_lost(problem):
    layout, one = problem[3], np.ones(problem[1], np.float32)
    x = draw(problem, "fp32", mean=1e4)
    channels = np.moveaxis(x, 1 if layout == "NCDHW" else 4, 0)
    channels[1] -= 9900
    channels[2] = (channels[2] - 1e4) * 1e19  # its squares overflow in their sum
    xs, sums = by_channel(x, layout), reduce(x, layout=layout)
    result = update(x, *sums, one, 0 * one, one, one, layout=layout)
    np.testing.assert_allclose(result[3:], [xs.mean(1), xs.var(1)], 1e-6)
    np.testing.assert_allclose(by_channel(result.y, layout).std(1), 1, 1e-3)

    inputs = {"x": x, **sums._asdict(), "scale": one, "offset": 0 * one, "mean": one, "variance": one}
    case = bn3dlab.operators.find(SIBLINGS[1]).case(x.shape, "fp32", layout)
    for backend in "cpu", "dump":
        *_, expected = bn3dlab.operators.find(SIBLINGS[1]).expect(case, inputs, backend)
        assert np.allclose(expected.value, xs.var(1), 1e-6) == (backend == "cpu")
    assert bn3dlab.check(SIBLINGS[1], tensors=inputs, layout=layout, require_outputs=False).passed

    of_other_data = update(x + 10, *sums, one, 0 * one, one, one, layout=layout)
    assert of_other_data.batch_mean[0] == np.float32(float(sums.sum[0]) / xs.shape[1])


@pytest.mark.parametrize("statistics", ["sums", "moments"])
@pytest.mark.parametrize("problem", [(3, 4, 21, "NCDHW"), (3, 4, 21, "NDHWC"), (3, 4, 5, "NCDHW")])
def test_inf_and_nan_stay_in_their_channel(problem, statistics):
    x = draw(problem, "fp32")
    clean = reduce(x, layout=problem[3], statistics=statistics)[0]
    channels = np.moveaxis(x, 1 if problem[3] == "NCDHW" else 4, 0)
    channels[0, ..., 0], channels[2, 0, ..., -1] = np.inf, np.nan
    first = reduce(x, layout=problem[3], statistics=statistics)[0]
    np.testing.assert_array_equal(first, [np.inf, clean[1], np.nan, clean[3]])


def test_an_fp16_sum_past_fp16s_range():
    x = np.ones((2, 1, 32, 32, 32), np.float16)
    grads, x[0] = x.copy(), -1
    one = np.ones(1, np.float32)
    statistics = update(x, *reduce(x), one, one, one, one)[3:]
    diffs = update_grad(grads, x, *statistics)
    assert (diffs.diff_scale[0], diffs.diff_offset[0]) == (0, 65536)
    assert not bn3dlab.bn3d_training_reduce_grad(grads, x, *diffs, one, *statistics).any()


@pytest.mark.parametrize("name", SIBLINGS)
def test_input_rules(name):
    function, inputs = getattr(bn3dlab, name), bn3dlab.make_inputs(name, shape=(2, 3, 4, 5, 6))
    right = function(**inputs)
    strided = function(**{key: torch.from_numpy(np.asfortranarray(a)) for key, a in inputs.items()})
    assert all(torch.equal(a, torch.from_numpy(b)) for a, b in zip(strided, right, strict=True))
    with pytest.raises(TypeError, match="x has dtype float64"):
        function(**{**inputs, "x": inputs["x"].astype(float)})
    with pytest.raises(ValueError, match="out's"):
        function(**inputs, out=(*right[:-1], np.empty(4, np.float32)))
    with pytest.raises(bn3dlab.BackendError, match="no kernel for the sim back end"):
        function(**inputs, backend="sim")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (SIBLINGS[0], "narrowed(sums.products(c));", "narrowed(sums.products(c) * 1.00001);"),
        (SIBLINGS[1], "variance * unbias", "variance + 0 * unbias"),
        (SIBLINGS[2], "variance[c] + epsilon", "variance[c] + 0 * epsilon"),
    ],
)
def test_tune_and_check(kernels, name, old, new):
    case = [name, "--shape", "2,4,5,6,3", "--layout", "NDHWC", "--dtype", "bf16"]
    assert {trial["status"] for trial in cli_json("tune", *case, "--trials", 2)["trials"]} == {"ok"}
    assert cli_json("check", *case)["passed"]
    edit(kernels / name / "cpu/kernel.cpp", old, new)
    assert "over the limit" in cli_json("check", *case, status=1)["reason"]
