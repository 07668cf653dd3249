"""The casts of 8-bit and 4-bit types, against ml_dtypes and en_dtypes, and complex numbers against numpy."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu, int4
from probing import BYTES, execute, ordinary

en_dtypes = pytest.importorskip("en_dtypes")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
call = functools.partial(execute, program="narrow_casts")
assert_equal = np.testing.assert_array_equal
NONE, RINT, FLOOR, CEIL, ROUND, TRUNC, _, HYBRID = range(8)
BLANK = np.zeros(BYTES, np.uint8)
EVERY_16 = np.arange(1 << 16, dtype=np.uint16)
# Every bfloat16, which has all the ties, and the floats next to each.
FLOATS = (EVERY_16.astype(np.uint32)[:, None] << 16).view(np.int32) + np.int32([-1, 0, 1])
FLOATS = FLOATS.ravel().view(np.float32)
BYTE_FLOATS = {"float8_e4m3fn": float8_e4m3fn, "float8_e5m2": float8_e5m2, "hifloat8": en_dtypes.hifloat8}
NIBBLES = {
    "float4_e2m1": (float4_e2m1fn, bfloat16),
    "float4_e1m2": (en_dtypes.float4_e1m2, bfloat16),
    "int4": (int4, np.float16),
}


def halves(pairs):
    return np.stack([pairs & 15, pairs >> 4], 1).ravel()


def narrow(name, values, mode, saturate=False):
    """Returns one code for each value."""
    count = BYTES // values.itemsize
    pieces = [
        call(f"to_{name}", each, BLANK, BLANK, count, mode, saturate=saturate) for each in values.reshape(-1, count)
    ]
    return np.concatenate([(halves(piece) if name in NIBBLES else piece)[:count] for piece in pieces])


def wide(codes, dtype):
    return codes.view(dtype).astype(np.float64)


@pytest.mark.parametrize("name", BYTE_FLOATS)
def test_floats_round_to_8_bits_and_overflow_by_the_mode(name):
    dtype, mode = BYTE_FLOATS[name], ROUND if name == "hifloat8" else RINT
    expected = FLOATS.astype(dtype).astype(np.float64)
    assert_equal(wide(narrow(name, FLOATS, mode), dtype), expected)
    largest = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "hifloat8": 32768}[name]
    saturated = np.where(np.isfinite(expected), expected, np.nan_to_num(np.sign(FLOATS)) * largest)
    assert_equal(wide(narrow(name, FLOATS, mode, saturate=True), dtype), saturated)
    codes = np.arange(BYTES).astype(np.uint8)
    assert_equal(call(f"from_{name}", codes, BLANK, BLANK, 256).view(np.float32)[:256], wide(codes[:256], dtype))
    call(f"to_{name}", BLANK, BLANK, BLANK, 64, FLOOR, kinds=["api-limit"])


def test_halves_round_to_hifloat8_and_the_hybrid_mode_takes_a_neighbour():
    dtype, values = en_dtypes.hifloat8, EVERY_16.view(np.float16)
    assert_equal(
        wide(narrow("hifloat8_half", values, ROUND), dtype), values.astype(np.float32).astype(dtype).astype(float)
    )
    codes = np.arange(BYTES).astype(np.uint8)
    assert_equal(call("from_hifloat8_half", codes, BLANK, BLANK, 256).view(np.float16)[:256], wide(codes[:256], dtype))
    near, far = np.random.default_rng(0).uniform([[1], [273]], [[8], [305]], (2, 4096)).astype(np.float32)
    assert_equal(narrow("hifloat8", near, HYBRID), narrow("hifloat8", near, ROUND))
    found = wide(narrow("hifloat8", far, HYBRID), dtype)
    assert set(found) == {256, 384} and abs(found.mean() - far.mean()) < 4  # the nearest is always 256


@pytest.mark.parametrize("name", NIBBLES)
def test_16_bits_round_to_4_in_every_mode(name):
    dtype, source = NIBBLES[name]
    values, levels = EVERY_16.view(source), np.unique(wide(np.arange(16, dtype=np.uint8), dtype))
    exact = np.nan_to_num(values.astype(np.float64)).clip(levels[0], levels[-1])
    low, high = levels[np.searchsorted(levels, exact, "right") - 1], levels[np.searchsorted(levels, exact)]
    inner, outer = np.where(exact < 0, [high, low], [low, high])
    even = np.rint(exact) if name == "int4" else exact.astype(dtype).astype(np.float64)
    away = np.where(abs(exact - inner) < abs(exact - outer), inner, outer)
    for mode, expected in {RINT: even, FLOOR: low, CEIL: high, ROUND: away, TRUNC: inner}.items():
        assert_equal(wide(narrow(name, values, mode), dtype), expected, err_msg=str(mode))
    pairs = np.arange(BYTES).astype(np.uint8)
    found = call(f"from_{name}", pairs, BLANK, BLANK, 512).view(source)[:512]
    assert_equal(found.astype(np.float64), wide(halves(pairs[:256]), dtype))
    call(f"to_{name}", BLANK, BLANK, BLANK, 63, RINT, kinds=["api-limit"])


def test_e8m0_is_the_exponent_of_a_bfloat16():
    assert_equal(narrow("float8_e8m0", EVERY_16.view(bfloat16), NONE), EVERY_16 >> 7 & 255)
    codes = np.arange(BYTES).astype(np.uint8)
    found = call("from_float8_e8m0", codes, BLANK, BLANK, 256).view(bfloat16)[:256]
    assert_equal(found.astype(np.float64), [0, *wide(codes[1:256], float8_e8m0fnu)])


def test_a_mask_and_an_offset_count_4_bit_elements():
    values, expected = ordinary()[0].repeat(2).astype(bfloat16), np.zeros(2 * BYTES, np.uint8)
    codes = values.astype(float4_e2m1fn).view(np.uint8)
    expected[64:84], expected[256:276] = codes[:20], codes[128:148]
    assert_equal(halves(call("strided", values, BLANK, BLANK, 20)), expected)
    call("strided", values, BLANK, BLANK, 21, kinds=["api-limit"])


def test_a_trait_chooses_the_byte_of_each_lane_and_the_saturation():
    def lanes(name, a, keep_nan=0):
        return call(name, a, BLANK, BLANK, 0, keep_nan)[:256].reshape(64, 4)

    a = ordinary()[0]
    a[:3] = 1e6, -np.inf, np.nan
    found = lanes("saturating_into_byte_two", a)
    assert_equal(wide(found[:, 2], float8_e4m3fn), [448, -448, 0, *a[3:64].astype(float8_e4m3fn).astype(float)])
    assert not found[:, [0, 1, 3]].any() and lanes("saturating_into_byte_two", a, 1)[2, 2] == 0x7F
    assert_equal(
        wide(lanes("overflowing_into_byte_one", a)[:, 1], float8_e5m2), a[:64].astype(float8_e5m2).astype(float)
    )
    codes = a.view(np.uint8)[:256].reshape(64, 4)
    assert_equal(lanes("from_byte_three", a).view(np.float32)[:, 0], wide(codes[:, 3], float8_e5m2))
    assert_equal(wide(lanes("pairs_from_byte_two", a), bfloat16).ravel(), wide(halves(codes[:, 2]), float4_e2m1fn))
    b = np.tile(ordinary()[1], 2).astype(bfloat16)
    assert_equal(halves(lanes("pairs_into_byte_one", b)[:, 1]), b[:128].astype(float4_e2m1fn).view(np.uint8))


def test_calls_that_quantising_kernels_use():
    a, b, out = ordinary()
    assert_equal(call("every_other", a, b, BLANK)[:256], a.view(np.uint8)[:512:2])
    assert_equal(call("scaled_by_a_tensor", a, b, out), a / b[3])
    assert call("largest_exponent", a, b, out).view(np.uint16)[0] == a.view(np.uint16)[:2000].max()
    call("unlisted", a, b, out, 0, 0, kinds=["api-limit"])


def test_casts_of_doubles():
    wholes = np.random.default_rng(0).integers(-(2**63), 2**63, 512) >> np.arange(512) % 16
    assert_equal(call("from_long", wholes, BLANK, BLANK, 512, RINT).view(float), wholes.astype(float))
    floors = call("from_long", wholes, BLANK, BLANK, 512, FLOOR).view(float)
    exact = wholes.astype(object)  # Python compares an int with a float exactly
    assert ((floors.astype(object) <= exact) & (exact < np.nextafter(floors, np.inf).astype(object))).all()
    reals = wholes / 2.0**40
    assert_equal(call("to_long", reals, BLANK, BLANK, 512, TRUNC).view(np.int64), reals.astype(np.int64))
    assert_equal(call("double_to_float", reals, BLANK, BLANK, 512, RINT).view("f4")[:512], reals.astype("f4"))


def test_complex_numbers():
    a, b, out = (each.view(np.complex64) for each in ordinary())
    np.testing.assert_allclose(call("complex_product", a, b, out), a * b, rtol=1e-6)
    huge = np.float32(1e30)  # whose square overflows
    np.testing.assert_allclose(call("complex_quotient", a * huge, b * huge, out)[:64], (a / b + 1 - 2j)[:64], rtol=1e-5)
    assert_equal(
        call("to_complex32", a, b, out, 512, RINT).view(np.float16)[:1024], a.view(np.float32).astype(np.float16)
    )
