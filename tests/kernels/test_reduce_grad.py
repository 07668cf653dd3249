"""The operator's values."""

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BN,
    DTYPES,
    LAYOUTS,
    PARAMETERS,
    assert_chain_bits,
    assert_same_bits,
    chain,
    random_bits,
    shifted,
    units_off,
)

from bn3dlab import bn3d_training_reduce_grad as reduce_grad
from bn3dlab import make_inputs
from kernels.bn3d_training_reduce_grad import reference

ARITHMETICS = ["chain", "folded"]
SHAPES = [(1, 1, 1, 1, 1), (2, 3, 4, 5, 6), (3, 5, 1, 7, 7), (2, 12, 3, 9, 11), (2, 64, 2, 7, 7), (37, 1031, 1, 1, 3)]


def in_layout(shape, layout):
    return shape if layout == "NCDHW" else (shape[0], *shape[2:], shape[1])


def derived(grads, x, layout="NCDHW"):
    """Inputs with scale 1 and the statistics of the data."""
    channels = x.shape[layout.index("C")]
    mean, variance = reference.batch_statistics(*reference.bn3d_training_reduce(x, layout=layout), x.size // channels)
    diffs = reference.bn3d_training_update_grad(grads, x, mean, variance, layout=layout)
    parameters = (p.astype(np.float32) for p in (*diffs, np.ones(channels), mean, variance))
    return {"grads": grads, "x": x, **dict(zip(PARAMETERS, parameters, strict=True))}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_accuracy(shape, layout, dtype):
    inputs = make_inputs(BN, shape=in_layout(shape, layout), dtype=dtype, layout=layout, epsilon=1e-2)
    y = reduce_grad(**inputs, layout=layout, epsilon=1e-2)
    assert_same_bits(y, chain(inputs, layout, 1e-2))
    assert units_off(y, inputs, layout, 1e-2) <= 16
    assert units_off(reduce_grad(**inputs, layout=layout, epsilon=1e-2, arithmetic="folded"), inputs, layout, 1e-2) <= 4


launch_knobs = st.fixed_dictionaries(
    {
        "tile": st.sampled_from([1, 48, 100, 1000, 4096, 2**20]),
        "threads": st.integers(1, 5),
        "pass1_min_c": st.sampled_from([1, 12]),
        "pass1_max_c": st.sampled_from([0, 64, 4096]),
        "prefetch": st.sampled_from([0, 16]),
    }
)
axis = st.integers(1, 7)
shapes = st.tuples(axis, st.sampled_from([1, 2, 3, 5, 7, 12, 16, 24, 64, 67, 96, 256, 257]), axis, axis, axis)


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "unroll", "stream"),
    [
        ("fp32", "chain", 1, 1),
        ("fp32", "folded", 4, 0),
        ("fp16", "chain", 8, 1),
        ("fp16", "folded", 1, 0),
        ("bf16", "chain", 3, 0),
        ("bf16", "folded", 2, 1),
    ],
)
@given(shapes, st.sampled_from(LAYOUTS), launch_knobs, st.integers(0, 15), st.booleans())
def test_no_configuration_changes_a_bit(dtype, arithmetic, unroll, stream, shape, layout, knobs, offset, wild):
    inputs = make_inputs(BN, shape=in_layout(shape, layout), dtype=dtype, layout=layout)
    if wild:
        inputs = {name: random_bits(array.shape, array.dtype, n) for n, (name, array) in enumerate(inputs.items())}
    options = {"layout": layout, "arithmetic": arithmetic}
    default = reduce_grad(**inputs, **options)
    out, buffer = shifted(np.zeros_like(default), offset * default.itemsize)
    config = {**knobs, "unroll": unroll, "stream": stream, "reciprocal": stream * (arithmetic == "chain")}
    reduce_grad(**inputs, **options, config=config, out=out)
    assert out.tobytes() == default.tobytes()
    if arithmetic == "chain":
        assert_chain_bits(out, inputs, layout)
    out.view(np.uint8)[...] = 0xA5
    assert (buffer == 0xA5).all(), "wrote outside out"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("scale", [1, 1.5, 1 + 2**-8, 1 + 2**-11, 1 + 2**-23, 1 - 2**-24, 2**-9, 257])
def test_every_16_bit_value_widens_and_narrows_to_nearest_even(dtype, scale):
    grads = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype]).reshape(1, 1, 1, 1, -1)
    parameters = np.array([[0], [0], [scale], [0], [1]], np.float32)
    with np.errstate(all="ignore"):
        expected = (grads.astype(np.float32) * np.float32(scale)).astype(grads.dtype)
    assert_same_bits(reduce_grad(grads, np.zeros_like(grads), *parameters, epsilon=1e-30), expected)


def near_ties(divisors):
    """For odd and even 24-bit divisors Y, dividends X with X·2^k − M·Y = d for a midpoint M and |d| <= 8."""
    zeros = np.log2(divisors & -divisors).astype(np.int64)
    inverse = odd = divisors >> zeros
    for _ in range(4):
        inverse = inverse * (2 - odd * inverse) % 2**25
    for k in (24, 25):
        for d in (*range(-8, 0), *range(1, 9)):
            step = 2**k >> zeros
            first = 2**24 + (-(d >> zeros) * inverse - 2**24) % step
            # A divisor with j trailing zeros has up to 2^j such midpoints, and needs 2^j to divide d.
            for n in range(d & -d):
                yield ((first + n * step) * divisors + d) >> k


def test_the_division_is_correctly_rounded_where_that_is_hardest():
    divisors = np.concatenate([np.arange(2**23, 2**24, 127), np.arange(2**24 - 4096, 2**24)])
    grads = np.stack([*near_ties(divisors)]).astype(np.float32)[None, None, None]
    s = divisors.astype(np.float32)
    zero = np.zeros_like(s)
    for shrink_s, shrink_grads in [(0, 0), (53, 122), (60, 140), (0, 140), (-38, -100)]:
        variance, dividend = np.ldexp(s, -shrink_s) ** 2, np.ldexp(grads, -shrink_grads)
        y = reduce_grad(
            dividend,
            dividend,
            zero,
            zero,
            zero + 1,
            zero,
            variance,
            epsilon=1e-30,
            layout="NDHWC",
            config={"reciprocal": 1},
        )
        assert_same_bits(y, dividend / np.sqrt(variance + np.float32(1e-30)))


@pytest.mark.parametrize(("arithmetic", "limit"), [("chain", 16), ("folded", 4)])
def test_a_large_mean_costs_no_accuracy(arithmetic, limit):
    z, noise = np.random.default_rng(0).standard_normal((2, 4, 3, 8, 8, 8), np.float32)
    inputs = derived(noise + z + 1, z + 10_000)
    assert units_off(reduce_grad(**inputs, arithmetic=arithmetic), inputs) <= limit


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
class TestFaultsThatOthersMet:
    def test_a_sum_past_the_range_of_fp16(self, arithmetic):
        x = np.ones((2, 1, 32, 32, 32), np.float16)
        x[0] = -1
        inputs = derived(np.ones_like(x), x)
        assert (inputs["diff_offset"], inputs["diff_scale"]) == (65536, 0)
        assert not reduce_grad(**inputs, arithmetic=arithmetic).any()

    @pytest.mark.parametrize(
        ("layout", "start"),
        [("NCDHW", [0.09831458, -0.02060645, -0.01935922]), ("NDHWC", [0.08374151, 0, -0.02233105])],
    )
    def test_the_layout_is_declared_and_not_guessed(self, arithmetic, layout, start):
        x = np.arange(32, dtype=np.float32).reshape(2, 2, 2, 2, 2)
        y = reduce_grad(**derived((x == 0).astype(np.float32), x, layout), layout=layout, arithmetic=arithmetic)
        np.testing.assert_allclose(y.ravel()[:3], start, rtol=1e-6)

    @pytest.mark.parametrize("dtype", DTYPES.values())
    def test_zero_variance(self, arithmetic, dtype):
        grads = np.array([1, 0, 0, 0], dtype).reshape(4, 1, 1, 1, 1)
        y = reduce_grad(**derived(grads, np.full_like(grads, 5)), arithmetic=arithmetic)
        np.testing.assert_allclose(y.ravel().astype(np.float64), [75, -25, -25, -25], rtol=1e-6)

    def test_a_variance_below_minus_epsilon_gives_nan_in_its_channel(self, arithmetic):
        inputs = make_inputs(BN, shape=(2, 3, 4, 5, 6))
        inputs["batch_variance"][1] = -1
        nan = np.isnan(reduce_grad(**inputs, arithmetic=arithmetic))
        assert nan[:, 1].all() and not nan[:, ::2].any()


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 7 * 2**30, reason="needs 7 GB of free memory")
@pytest.mark.parametrize(("layout", "pass1_max_c"), [("NCDHW", 0), ("NDHWC", 0), ("NDHWC", 64)])
def test_past_2_to_the_31_elements(layout, pass1_max_c):
    shape = in_layout((1, 3, 683, 1024, 1024), layout)
    x = np.zeros(shape, np.float16)  # pages that are only read take no memory
    assert x.size > 2**31
    x.reshape(-1)[-100:] = np.arange(100)
    parameters = np.array([[0, 0, 0], [0, 0, 0], [2, 3, 4], [0, 0, 0], [1, 1, 1]], np.float32)
    y = reduce_grad(x, x, *parameters, epsilon=1e-30, layout=layout, config={"pass1_max_c": pass1_max_c, "stream": 0})
    scale = 4 if layout == "NCDHW" else np.resize([4, 2, 3], 100)
    np.testing.assert_array_equal(y.reshape(-1)[-100:], np.arange(100) * scale)
    assert not y.reshape(-1)[: 2**22].any()
