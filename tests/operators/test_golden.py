"""The limit that is found from a golden, held against numpy kernels that are right or subtly wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from own_kernels import kernel

import bn3dlab


def half(values):
    return values.astype("f2").astype("f4")


def one_ulp_off(values):
    return np.nextafter(
        values, np.where(np.arange(values.size).reshape(values.shape) % 2, np.inf, -np.inf).astype("f4")
    )


def layer_norm(x, last=lambda values: values):
    centred = x - np.cumsum(x, 1)[:, -1:] / x.shape[1]
    return one_ulp_off(last(centred) / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5))


def gelu(x, last=lambda values: values):
    grown = np.exp(2 * 0.7978845608028654 * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + last((grown - 1) / (grown + 1)))


KINDS = {
    "layer norm": (lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5), layer_norm),
    "gelu": (lambda x: 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3))), gelu),
    "running sum": (lambda x: x.cumsum(1), lambda x, last=lambda values: values: last(x).cumsum(1)),
    "reciprocal": (lambda x: 1 / x, lambda x, last=lambda values: values: one_ulp_off(1 / last(x))),
    "floor": (lambda x: np.floor(x / 0.01), lambda x, last=lambda values: values: np.floor(last(x) * np.float32(100))),
    "total": (lambda x: x.sum(), lambda x, last=lambda values: values: last(x).sum(0).cumsum()[-1]),
}


def passes(golden, x, y, dtype="fp32"):
    operator = kernel("row_sum", inputs=lambda case, rng: {"x": x}, golden=lambda x: {"y": golden(x)})
    return bn3dlab.check(operator, tensors={"x": x, "y": np.asarray(y)}, shape=x.shape, dtype=dtype).passed


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(seed=st.integers(0, 999), rows=st.integers(8, 64), columns=st.sampled_from([40, 256, 1000]))
def test_right_kernels_pass_and_an_fp16_intermediate_fails(kind, seed, rows, columns):
    golden, implementation = KINDS[kind]
    x = np.random.default_rng(seed).normal(size=(rows, columns)).astype("f4")
    assert passes(golden, x, implementation(x))
    assert not passes(golden, x, implementation(x, half))


@pytest.mark.parametrize(("kind", "shape"), [*((kind, (4099, 80)) for kind in KINDS), ("gelu", (1, 300_001))])
def test_a_large_case_is_held_as_tightly_in_each_of_its_rows(kind, shape):
    golden, implementation = KINDS[kind]
    x = np.random.default_rng(1).normal(size=shape).astype("f4")
    assert passes(golden, x, implementation(x))
    for start in (0, x.size // 2, x.size - 200) if kind in ("layer norm", "gelu", "reciprocal") else ():
        wrong = implementation(x)
        wrong.flat[start : start + 200] = implementation(x, half).flat[start : start + 200]
        assert not passes(golden, x, wrong)


def test_rows_that_depend_on_each_other_keep_their_conditioning():
    x = np.random.default_rng(1).normal(size=(4099, 80)).astype("f4")
    assert passes(lambda x: x.cumsum(0), x, x.cumsum(0))
    assert not passes(lambda x: x.cumsum(0), x, half(x).cumsum(0))


@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38])
def test_large_values_do_not_excuse_the_small_ones_beside_them(fill):
    rng = np.random.default_rng(0)
    masked = rng.random((64, 128)) < 0.5
    x = np.where(masked, fill, rng.normal(size=masked.shape)).astype("f4")
    assert passes(lambda x: x / 3, x, one_ulp_off(x / 3))
    assert not passes(lambda x: x / 3, x, np.where(masked, x, half(x * ~masked)) / 3)

    x = rng.uniform(-20, 10, masked.shape).astype("f4")
    assert passes(np.exp, x, one_ulp_off(np.exp(x)))
    assert not passes(np.exp, x, np.where(x < -18, 0, np.exp(x)))


def test_a_tie_in_the_data_has_one_right_answer():
    x = np.random.default_rng(0).normal(size=(500, 64)).astype("f4")
    x[3, [5, 9]], x[7, 0] = np.pi * 2, 0.5
    assert passes(lambda x: x.argmax(1), x, x.argmax(1))
    assert not passes(lambda x: x.argmax(1), x, 63 - x[:, ::-1].argmax(1))
    assert passes(lambda x: np.where(x > 0.5, x, 0), x, np.where(x > 0.5, x, 0))
    assert not passes(lambda x: np.where(x > 0.5, x, 0), x, np.where(x >= 0.5, x, 0))


def test_a_golden_that_reads_bits_stays_exact():
    x = np.random.default_rng(0).normal(size=(50, 64)).astype("f4")
    assert passes(lambda x: x.astype("f4").view("i4"), x, x.view("i4"))
    assert not passes(lambda x: x.astype("f4").view("i4"), x, x.view("i4") + 1)


def test_large_integers_and_special_values():
    x = np.full((2, 8), 2**60 + 1)
    assert passes(lambda x: x + 1, x, x + 1) and not passes(lambda x: x + 1, x, x)
    x = np.float32([[-1, 0, 1, np.inf]])
    assert passes(np.log, x, np.float32([[np.nan, -np.inf, 0, np.inf]]))
    assert not passes(np.log, x, np.float32([[0, -np.inf, 0, np.inf]]))
