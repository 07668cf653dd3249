from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probing import execute, images, ordinary, tree_sum
from support import assert_same_bits, random_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HALVES = [np.float16, ml_dtypes.bfloat16]
RINT, FLOOR, CEIL, ROUND, TRUNC = range(1, 6)


def flushed(values):
    return np.where(abs(values) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), values), values)


@pytest.mark.parametrize("dtype", [np.float32, *HALVES, np.int32, np.uint32, np.int64, np.uint64, np.int8])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "max", "min"])
def test_arithmetic_matches_numpy_and_zeroes_masked_lanes(name, dtype):
    a, b, out = images(dtype)
    reference = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[name]
    expected = reference(a, b)
    expected[-70:] = 0
    assert_same_bits(execute(f"{name}_{np.dtype(dtype).name}", a, b, out, len(a) - 70), expected)


def test_merging_keeps_masked_lanes():
    a, b, out = ordinary()
    assert_same_bits(execute("add_merging", a, b, out, 100), np.where(np.arange(1024) < 100, a + b, out))


def test_div_and_sqrt_take_subnormals_as_zero_except_in_their_exact_modes():
    a, b, out = images(np.float32)
    a[:3], b[:3] = [1, 1e-39, 1e-30], [1e-39, 3e-39, 1e10]
    assert_same_bits(execute("div_plain", a, b, out)[:3], np.float32([np.inf, np.nan, 0]))
    assert_same_bits(execute("div_plain", a, b, out), flushed(flushed(a) / flushed(b)))
    assert_same_bits(execute("sqrt_plain", a, b, out), np.sqrt(flushed(a)))
    assert_same_bits(execute("div_exact", a, b, out), a / b)
    assert_same_bits(execute("sqrt_exact", a, b, out), np.sqrt(a))


def test_integer_division_is_exact_and_survives_a_zero():
    a, b, out = images(np.uint32)
    b >>= np.arange(1024, dtype=np.uint32) % 32
    b[0] = 0
    np.testing.assert_array_equal(execute("div_uint32", a, b, out)[b > 0], (a // b)[b > 0])


def test_multiply_adds_round_once():
    a, b, _ = ordinary()
    c = -a * b
    residue = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)]
    expected = np.float32([*map(float, residue)])
    assert expected.any()
    assert_same_bits(execute("mul_add_dst", a, b, c), expected)
    assert_same_bits(execute("mul_dst_add", b, c, a), expected)


def test_comparisons_and_selection():
    a, b, out = images(np.float32)
    assert_same_bits(execute("choose", a, b, out), np.where((a < b) | ~(a > 0), a, b))
    assert_same_bits(execute("tensor_choose", a, b, out), np.where(a > 0, a, np.float32(7)))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_every_comparison_and_the_scalar_bounds(dtype):
    a, b, out = images(dtype)
    a[:6] = b[:6] = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-40]).view(dtype)
    expected = np.zeros(1024, np.uint32)
    for relation in (np.less, np.greater, np.equal, np.less_equal, np.greater_equal, np.not_equal):
        expected = 4 * expected + 2 * relation(a, b) + relation(a, 0)
    np.testing.assert_array_equal(execute(f"relations_{a.dtype}", a, b, out).view(np.uint32), expected)
    assert_same_bits(execute(f"clamp_{a.dtype}", a, b, out), np.minimum(np.maximum(a, 1), 2**30))


def test_signs_bits_and_masks():
    a, b, out = images(np.uint32)
    a[0] = 2**31
    np.testing.assert_array_equal(execute("bitwise", a, b, out), (out & a | b) ^ ~a)
    for words in (a, a.view(np.int32)):
        np.testing.assert_array_equal(execute(f"shift_{words.dtype}", words, b, out).view(words.dtype), words >> 7)
    for signed in (a.view(np.float32), a.view(np.int32)):
        assert_same_bits(execute(f"minus_abs_{signed.dtype}", signed, b, out).view(signed.dtype), -abs(signed))
    a, b, out = ordinary()
    chosen = np.where(out > 0, (a > 0) & (b > 0), (a > 0) ^ (b > 0))
    assert_same_bits(execute("mask_logic", a, b, out), np.where(chosen, a, b))


def test_a_first_element_store_ignores_its_mask():
    a, b, out = ordinary()
    assert_same_bits(execute("first_element", a, b, out), np.where(np.arange(1024) == 3, a[0], out))


@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_comes_with_its_index_and_the_first_nan_wins(name):
    a, b, out = ordinary()
    a[[70, 90]] = np.nan
    rows, found = a.reshape(16, 64), execute(f"reduce_{name}", a, b, out)
    assert_same_bits(found[::64], getattr(rows, name)(1))
    np.testing.assert_array_equal(found.view(np.int32)[1::64], getattr(rows, f"arg{name}")(1))


@pytest.mark.parametrize("dtype", HALVES)
def test_narrowing_rounds_to_even_and_saturates_until_bit_48_is_set(dtype):
    a, b, out = images(np.float32)
    grid = random_bits(500, dtype)
    a[:500] = (grid.astype(np.float64) + (grid.view(np.uint16) + 1).view(dtype).astype(np.float64)) / 2
    a[500:504] = [np.inf, -np.inf, np.nan, 3.4e38]
    name, largest = f"narrow_{np.dtype(dtype).name}", float(ml_dtypes.finfo(dtype).max)
    assert_same_bits(execute(name, a, b, out).view(dtype)[::2], a.astype(dtype))
    saturated = np.where(np.isnan(a), 0, a.clip(-largest, largest)).astype(dtype)
    assert_same_bits(execute(name, a, b, out, saturate=True).view(dtype)[::2], saturated)


def test_widening_is_exact_for_every_half():
    a, b, out = images(np.float16)
    for part in np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 1024):
        a[1::2] = part
        assert_same_bits(execute("widen_odd_float16", a, b, out).view(np.float32), part.astype(np.float32))


def test_the_other_rounding_modes():
    a, b, out = ordinary()
    a[:4] = [0.5, 2.5, -2.5, 1 + 2**-11]
    away = np.trunc(a.astype(np.float64) + np.copysign(0.5, a))
    for mode, expected in {
        RINT: np.rint(a),
        FLOOR: np.floor(a),
        CEIL: np.ceil(a),
        ROUND: away,
        TRUNC: np.trunc(a),
    }.items():
        np.testing.assert_array_equal(execute("tensor_to_whole", a, b, out, mode).view(np.int32), expected)
    near = a.astype(np.float16)
    low = np.where(near > a, np.nextafter(near, np.float16(-np.inf)), near)
    high = np.where(near < a, np.nextafter(near, np.float16(np.inf)), near)
    ties_away = np.where(a - low == high - a, np.where(a > 0, high, low), near)
    for mode, expected in {
        RINT: near,
        FLOOR: low,
        CEIL: high,
        ROUND: ties_away,
        TRUNC: np.where(a > 0, low, high),
    }.items():
        assert_same_bits(execute("tensor_narrow", a, b, out, mode).view(np.float16)[:1024], expected)


def test_reductions_are_pairwise_trees():
    a, b, out = ordinary()
    rows = a.reshape(16, 64)
    assert_same_bits(execute("reduce_sum", a, b, out)[::64], tree_sum(rows))
    assert_same_bits(execute("tensor_row_sums", a, b, out, 50)[:16], tree_sum(rows * (np.arange(64) < 50)))
    assert execute("tensor_sum", a, b, out, 1000)[0] == tree_sum(a * (np.arange(1024) < 1000))


def test_tensor_calls_touch_only_their_elements():
    a, b, out = ordinary()
    assert_same_bits(execute("tensor_sub", a, b, out, 77), np.where(np.arange(1024) < 77, a - b, out))
    expected = out.copy()
    for repeat, lane in np.ndindex(4, 43):
        expected[128 * repeat + lane // 8 * 16 + lane % 8] = a[64 * repeat + lane] * b[8 * repeat + lane % 8]
    assert_same_bits(execute("tensor_strided", a, b, out, 43), expected)


def test_a_plain_copy_rounds_its_size_down_and_is_reported():
    a, b, out = images(np.int32)
    np.testing.assert_array_equal(execute("copy_count", a, b, out, 23, kinds=["api-limit"]), [*a[:16], *out[16:]])


@given(st.integers(1, 8), st.integers(1, 40), st.integers(0, 20), st.integers(0, 3), *[st.integers(0, 2)] * 2)
def test_padded_copies(runs, length, gap, blocks_between, left, right):
    a, b, out = images(np.int32)
    expected, width = out.copy(), -(-(left + length + right) // 8) * 8
    for run in range(runs):
        source, target = a[run * (length + gap) :][:length], expected[run * (width + 8 * blocks_between) :][:width]
        target[:] = -7 if left or right else source[0]
        target[left : left + length] = source
    actual = execute("copy_padded", a, b, out, runs, length, gap, blocks_between, left, right)
    np.testing.assert_array_equal(actual, expected)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 30), *[st.integers(0, 1)] * 2), min_size=3, max_size=3))
def test_nddma_is_a_strided_view_with_padding(loops):
    a, b, out = images(np.int32)
    sizes, strides, left, right = zip(*reversed(loops), strict=True)
    view = np.lib.stride_tricks.as_strided(a, sizes, [4 * stride for stride in strides])
    expected = np.pad(view, [*zip(left, right, strict=True)], constant_values=-7).ravel()
    actual = execute("copy_loops", a, b, out, *(number for loop in loops for number in loop))
    np.testing.assert_array_equal(actual, [*expected, *out[expected.size :]])
