"""The repair of special values, against float64 and upstream's rules written out in numpy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BN, DTYPES, LAYOUTS, PARAMETERS, assert_same_bits, chain, operands

from bn3dlab import bn3d_training_reduce_grad as reduce_grad
from bn3dlab import make_inputs

TINY = 2.0**-126
PLACES = [("cpu", None), ("sim", "ascend950"), ("sim", "ascend910b")]
everywhere = pytest.mark.parametrize(("backend", "chip"), PLACES, ids=["cpu", "950", "910b"])
# A million elements: the general path with planes, and Pass1.
LARGE = {"NCDHW": (1, 8200, 1, 1, 64), "NDHWC": (1, 1, 1, 128, 4096)}


def mix(rng, shape, dtype):
    info = ml_dtypes.finfo(dtype)
    top, bottom = np.log2(float(info.max)), np.log2(float(info.smallest_subnormal))
    kinds = [
        float(info.max) * rng.uniform(0.8, 1, shape),
        2 ** rng.uniform(bottom, bottom + 40 * top / 128, shape),
        2 ** rng.uniform(bottom, top - 1, shape),
        np.zeros(shape),
        rng.uniform(0.1, 3, shape),
        np.full(shape, np.inf),
        np.full(shape, np.nan),
    ]
    chosen = np.choose(rng.choice(7, shape, p=[0.25, 0.14, 0.15, 0.1, 0.3, 0.05, 0.01]), kinds)
    return (chosen * rng.choice([-1, 1], shape)).astype(dtype)


def mixed_inputs(shape, dtype, layout, seed=0):
    rng, channels = np.random.default_rng(seed), shape[layout.index("C")]
    inputs = {name: mix(rng, shape, DTYPES[dtype]) for name in ("grads", "x")}
    inputs |= {name: mix(rng, channels, np.float32) for name in PARAMETERS}
    variance = np.where(rng.random(channels) < 0.95, abs(inputs["batch_variance"]), inputs["batch_variance"])
    inputs["batch_variance"] = np.where(rng.random(channels) < 0.02, np.float32(-1e-4), variance)  # s = 0
    return inputs


def class_of(values, dtype):
    info = ml_dtypes.finfo(dtype)
    overflows = abs(values) >= float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant)
    return np.where(np.isnan(values), 3, overflows * np.where(values > 0, 1, 2))


@np.errstate(all="ignore")
def judge_for(inputs, layout, arithmetic):
    """Returns a function of y: which elements have the wrong class, and how many units off each repaired one is."""
    dtype = inputs["x"].dtype
    g, x, ds, do, scale, mean, variance = operands(inputs, layout, np.float64)
    num, s = x.size // scale.size, np.sqrt(variance + np.float64(np.float32(1e-4)))
    terms = np.broadcast_arrays(g, -ds * (x - mean) / (num * s), -do / num)
    bracket, size = sum(terms), sum(map(abs, terms))
    exact, unit = bracket * scale / s, size * abs(scale / s) / 2**24
    right = class_of(exact, dtype)
    ill = np.isfinite(unit) & (
        (class_of(exact + 16 * unit, dtype) != right) | (class_of(exact - 16 * unit, dtype) != right)
    )
    ill |= np.isinf(scale / s) & np.isfinite(size) & (size > 0) & (abs(bracket) <= 16 * size / 2**24)
    if arithmetic == "chain":
        steps = [ds * (x - mean), ds * (x - mean) / num, terms[1], do / num, bracket, bracket * scale]
    else:
        steps = [scale / s, ds / num, ds / num / s, ds * scale / num / s**2, do / num, do * scale / num / s]
    underflows = np.logical_or.reduce([(v != 0) & (abs(v) < TINY) for v in np.broadcast_arrays(*steps, exact)])
    # The kernel's own plain result on fp32 data says which lanes it repairs.
    wide = {name: array.astype(np.float32) for name, array in inputs.items()}
    repaired = ~np.isfinite(reduce_grad(**wide, layout=layout, arithmetic=arithmetic, repair="off"))
    judged = ~ill & (repaired | ~underflows)
    info = ml_dtypes.finfo(dtype)
    half_ulp = 2.0 ** (np.frexp(np.maximum(abs(exact), float(info.tiny)))[1] - 2.0 - info.nmant)

    @np.errstate(all="ignore")
    def judge(y):
        assert y.dtype == dtype
        actual = y.astype(np.float64)
        wrong, beyond = (class_of(actual, dtype) != right) & judged, abs(actual - exact) - half_ulp
        return wrong, np.where(beyond > 0, beyond / unit, 0)[repaired & np.isfinite(actual) & (right == 0)]

    return judge


@pytest.mark.parametrize("dtype", DTYPES)
def test_full_gives_float64s_class_on_a_million_mixed_inputs(dtype):
    for layout, shape in LARGE.items():
        inputs = mixed_inputs(shape, dtype, layout)
        for arithmetic in "chain", "folded":
            judge = judge_for(inputs, layout, arithmetic)
            for backend, chip in PLACES:
                options = {"layout": layout, "arithmetic": arithmetic, "backend": backend, "chip": chip}
                wrong, units = judge(reduce_grad(**inputs, **options))
                assert not wrong.any(), options
                assert units.size > 100 and units.max() <= 16, options


@pytest.mark.parametrize("repair", ["off", "inf"])
def test_the_other_repairs_leave_wrong_classes(repair):
    inputs = mixed_inputs((1, 2000, 1, 1, 64), "fp32", "NCDHW")
    assert judge_for(inputs, "NCDHW", "chain")(reduce_grad(**inputs, repair=repair))[0].mean() > 0.05


@np.errstate(all="ignore")
def upstream_rules(inputs, layout):
    g, x, ds, do, scale, mean, variance = np.broadcast_arrays(*operands(inputs, layout, np.float32))
    r, s = np.float32(inputs["scale"].size / x.size), np.sqrt(variance + np.float32(1e-4))
    t_a = ((x - mean) * ds) * r
    finite, sign = np.isfinite, lambda v: np.where(v > 0, 1, -1)
    t = finite(x / 2 - mean / 2) & finite(ds)
    cond_a = np.isposinf(s) & t & finite(g) & finite(do) & finite(scale)
    cond_b = finite(s) & t & np.isinf(g) & (g * t_a > 0) & ~(np.isinf(do) & (sign(do) == sign(g)))
    cond_c = finite(s) & t & finite(g) & np.isinf(do) & ((g - t_a / s) * do > 0)
    results = [0, np.inf * sign(g) * sign(scale), -np.inf * sign(do) * sign(scale)]
    y = np.select([cond_a, cond_b, cond_c], results, chain(inputs, layout).astype(np.float64))
    return y.astype(inputs["x"].dtype), (cond_a, cond_b, cond_c)


@everywhere
@pytest.mark.parametrize(("dtype", "layout"), [("fp32", "NCDHW"), ("bf16", "NDHWC")])
def test_inf_is_upstreams_three_rules_and_off_is_the_plain_chain(backend, chip, dtype, layout):
    inputs = mixed_inputs(np.insert([1, 1, 1, 70], layout.index("C"), 2000), dtype, layout)
    if backend == "sim":  # a card's Div takes a subnormal for zero
        inputs = {name: np.where(abs(a) < 1e-6, np.zeros_like(a), a) for name, a in inputs.items()}
    expected, conditions = upstream_rules(inputs, layout)
    assert all(condition.sum() > 100 for condition in conditions)
    for repair, right in {"inf": expected, "off": chain(inputs, layout)}.items():
        y = reduce_grad(**inputs, layout=layout, repair=repair, backend=backend, chip=chip)
        compared = ~(abs(right.astype(np.float64)) < TINY) | (backend == "cpu") | conditions[0]
        assert_same_bits(y[compared], right[compared])


@everywhere
@pytest.mark.parametrize(
    ("dtype", "arithmetic", "repair"), [("fp32", "chain", "inf"), ("fp16", "chain", "full"), ("bf16", "folded", "full")]
)
@settings(max_examples=25)
@given(st.sampled_from([1, 3, 16, 67]), st.sampled_from(LAYOUTS), st.sampled_from([64, 500]), st.integers(0, 99))
def test_an_element_depends_neither_on_its_neighbours_nor_on_the_configuration(
    backend, chip, dtype, arithmetic, repair, channels, layout, tile, seed
):
    shape = tuple(np.insert([2, 1, 5, 9], layout.index("C"), channels))
    wild, options = mixed_inputs(shape, dtype, layout, seed), {"arithmetic": arithmetic, "repair": repair}
    options |= {"layout": layout, "backend": backend, "chip": chip}
    if seed % 2:  # so that whole tiles are free of special values
        ordinary = make_inputs(BN, shape=shape, dtype=dtype, layout=layout)
        wild |= {name: ordinary[name] for name in PARAMETERS}
    kept = np.random.default_rng(seed).random(shape) < 0.05
    calm = {**wild, **{name: np.where(kept, wild[name], np.ones_like(wild[name])) for name in ("grads", "x")}}
    config = {"tile": tile, "pass1_max_c": 256 * (seed % 3 == 0), **({"cores": 2} if backend == "sim" else {})}
    in_place = reduce_grad(**calm, **options, config=config, out=calm["grads"])
    assert_same_bits(in_place[kept], reduce_grad(**wild, **options)[kept])


@everywhere
@pytest.mark.parametrize("arithmetic", ["chain", "folded"])
def test_finite_inputs_that_overflow_an_intermediate(backend, chip, arithmetic):
    x = np.full((2, 1, 1, 1, 1), 3e38, np.float32)
    inputs = [np.zeros_like(x), x, *np.array([[1], [0], [1], [-3e38], [3e38]], np.float32)]
    np.testing.assert_allclose(
        reduce_grad(*inputs, arithmetic=arithmetic, backend=backend, chip=chip), -1, rtol=16 * 2**-24
    )
    assert np.isneginf(reduce_grad(*inputs, repair="off", backend=backend, chip=chip)).all()


def test_upstreams_rules_are_for_the_chain_only():
    with pytest.raises(ValueError, match="'folded'"):
        reduce_grad(**make_inputs(BN, shape=(1, 1, 1, 1, 2)), arithmetic="folded", repair="inf")
