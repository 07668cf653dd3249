"""The calls on LocalTensors, basic and high-level, against numpy on both chips."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
from probing import execute, images, ordinary, tree_sum
from support import assert_same_bits

from bn3dlab import emulator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_950 = functools.partial(execute, program="tensor_calls")
assert_close = functools.partial(np.testing.assert_allclose, rtol=3e-7, atol=1e-12)
assert_equal = np.testing.assert_array_equal

FUNCTIONS = {
    "Sigmoid": lambda a, b, out: 1 / (1 + np.exp(-a)),
    "Erf": lambda a, b, out: np.vectorize(math.erf)(a),
    "Erfc": lambda a, b, out: np.vectorize(math.erfc)(a),
    "Frac": lambda a, b, out: np.modf(a)[0],
    "Silu": lambda a, b, out: a / (1 + np.exp(-a)),
    "Gelu": lambda a, b, out: a / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (a + 0.044715 * a**3))),
    "Swish": lambda a, b, out: a / (1 + np.exp(-1.5 * a)),
    "Power": lambda a, b, out: a**b,
    "PowerTo": lambda a, b, out: a**3,
    "PowerFrom": lambda a, b, out: 3**a,
    "Fmod": lambda a, b, out: np.fmod(a, b),
    "FusedMulAdd": lambda a, b, out: out * a + b,
    "Axpy": lambda a, b, out: 3 * a + out,
    "CreateVecIndex": lambda a, b, out: 5 + np.arange(1024),
    "Arange": lambda a, b, out: 5 + np.arange(1024) / 2,
}
IN_NUMPY = "Tanh Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Log Log2 Log10 Sign Floor Ceil Round Trunc"
for name in IN_NUMPY.split():
    FUNCTIONS[name] = lambda a, b, out, name=name: getattr(np, name.replace("A", "arc").lower())(a)
ONLY_950 = {
    "Subs": lambda a, b, out: 3 - a,
    "Fma": lambda a, b, out: a * b + a,
    "Divs": lambda a, b, out: a / 3,
    "Duplicate": lambda a, b, out: np.full(1024, a[8]),
    "Neg": lambda a, b, out: -a,
    "Truncate": lambda a, b, out: np.floor(a),
}

# In the order of the emulator's types.
TYPES = ["u1", "i1", "u2", "i2", "f2", ml_dtypes.bfloat16, "u4", "i4", "f4", "u8", "i8"]
U8, I8, U16, I16, F16, BF16, U32, I32, F32, _, I64 = range(11)
CASTS = {
    U8: [F16],
    I8: [F16],
    I16: [F16, F32],
    F16: [U8, I8, I16, I32, F32],
    BF16: [I32, F32],
    I32: [I16, F16, F32, I64],
    F32: [I16, F16, BF16, I32, F32, I64],
    I64: [I32, F32],
}
CASTS_950 = {
    U8: [U16, U32],
    I8: [I16, I32],
    U16: [U8, U32],
    I16: [U8, I32, U32],
    F16: [BF16],
    BF16: [F16],
    U32: [U8, U16, I16],
    I32: [U8, U16],
}


@pytest.fixture(params=emulator.CHIPS)
def call(request):
    return functools.partial(on_950, chip=request.param)


def check_function(call, name, reference):
    a, b, out = ordinary()
    a[:3] = 0.5, 2.5, 0
    found = call(f"{name}_of", a, b, out)
    assert_close(found[:1000], reference(*np.float64([a, b, out]))[:1000], err_msg=name)
    assert_same_bits(found[1000:], out[1000:])


def test_functions_of_each_element(call):
    for name, reference in FUNCTIONS.items():
        check_function(call, name, reference)


def test_the_functions_that_only_the_950_has():
    for name, reference in ONLY_950.items():
        check_function(on_950, name, reference)
    a, b, out = images(np.int64)
    assert_equal(on_950("long_words", a, b, out)[:500], ((a * b + 2**40) & ~6 | 1)[:500])


def test_a_half_result_saturates_and_with_no_count_the_whole_source_is_taken(call):
    a = np.linspace(-20, 20, 2048).astype(np.float16)
    expected = np.sinh(a.astype(np.float64)).clip(-65504, 65504).astype(np.float16)
    assert_same_bits(call("half_sinh", a, a, a, saturate=True), expected)


def test_an_api_function_can_be_passed_by_its_address(call):
    a, b, out = ordinary()
    np.testing.assert_allclose(call("pointers", a, b, out)[:50], (np.tanh(np.exp(a)) - b)[:50], atol=5e-7)
    call("misaligned_by_address", a, b, out, kinds=["misaligned"])


def converted(values, dtype):
    if dtype.kind not in "iu":
        return np.rint(values) if values.dtype == dtype else values.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    exact = values.tolist() if values.dtype.kind in "iu" else np.rint(np.nan_to_num(values.astype(np.float64))).tolist()
    return np.array([int(min(max(value, low), high)) for value in exact], dtype)


def test_every_cast_rounds_to_even_and_integers_saturate(call):
    tables = [CASTS, CASTS_950] if call.keywords["chip"] == "ascend950" else [CASTS]
    pairs = [(source, target) for table in tables for source in table for target in table[source]]
    for source, target in pairs:
        a, b, out = images(TYPES[source])
        a[:200] = np.arange(-100, 100).astype(a.dtype) if a.dtype.kind in "iu" else np.arange(-100, 100) / 4
        dtype = np.dtype(TYPES[target])
        found = call("any_cast", a, b, out, target, source, 1).view(dtype)[:500]
        assert_equal(found.astype(np.float64), converted(a[:500], dtype).astype(np.float64), f"{a.dtype} to {dtype}")


def test_casts_with_strides_a_scale_or_in_place(call):
    a, b, out = ordinary()
    halves = np.float16(np.concatenate([a, b]))
    expected = out.copy()
    expected.reshape(8, 128)[:, :40] = halves[:512].reshape(8, 64)[:, :40]
    assert_same_bits(call("strided_cast", halves, b, out), expected)
    assert_same_bits(call("widen_in_place", a, b, halves).view(np.float32), np.float32(halves[1024:]))
    wholes = np.int32(a * 50000)
    assert_same_bits(call("scaled_cast", wholes, b, out).view(np.float16)[:1024], np.float16(wholes / 4))


def test_four_bit_integers_saturate_and_go_two_to_a_byte(call):
    a = np.tile(np.linspace(-10, 10, 512).astype(np.float16), 4)
    wholes, found = np.rint(a[:512]).clip(-8, 7).astype(np.int8), call("nibbles", a, a, a)
    assert_equal(found.view(np.int8)[32:288], wholes[::2] & 15 | wholes[1::2] << 4)
    assert_equal(found[1024:1536], wholes)


def test_masks_set_outside_the_call_and_strides(call):
    a, b, out = ordinary()
    index, expected = np.arange(1024), out.copy()
    expected[index[:150] // 64 * 128 + index[:150] % 64] = (a + b)[:150]
    assert_same_bits(call("counter_mode", a, b, out), expected)
    assert_same_bits(call("outer_mask", a, b, out), np.where(index % 2, out, a + 1))
    assert_same_bits(call("copy_rows", a, b, out), np.concatenate([np.tile(a[:24], 10), out[240:]]))
    assert_same_bits(call("copy_counted", a, b, out), np.concatenate([np.tile(a[:200], 3), out[600:]]))
    assert_same_bits(call("accumulate", a, b, out)[:64], functools.reduce(np.add, a.reshape(16, 64), out[:64]))
    assert_same_bits(call("choose", a, b, out), np.where(np.tile((a < b)[:64], 16), a, out))


def test_reductions_of_repeats_blocks_and_pairs(call):
    a, b, out = ordinary()
    rows = a.reshape(16, 64)[:, :50]
    found = call("whole_max", a, b, out)
    assert_equal([found[:32:2], found.view(np.int32)[1:32:2]], [rows.max(1), rows.argmax(1)])
    found = call("whole_index_first", a, b, out)
    assert_equal([found[1:32:2], found.view(np.int32)[:32:2]], [rows.max(1), rows.argmax(1)])
    assert_equal(call("whole_min_index", a, b, out).view(np.int32)[:16], rows.argmin(1))
    blocks = a.reshape(128, 8)
    masked_off = 0 if call.keywords["chip"] == "ascend950" else out[:128]
    assert_equal(call("block_sum", a, b, out)[:128], np.where(np.arange(128) % 8 < 5, tree_sum(blocks), masked_off))
    assert_equal(call("block_max", a, b, out)[:128], blocks.max(1))
    assert_equal(call("block_min", a, b, out)[:128], blocks.min(1))
    assert_equal(call("pair_sum", a, b, out)[:512], a[::2] + a[1::2])
    found = call("arg_max", a, b, out)
    assert (found[0], found.view(np.int32)[1], found[8]) == (a[:1000].max(), a[:1000].argmax(), rows.min())


def test_the_910b_adds_its_repeats_in_turn_and_keeps_the_sum_in_a_register():
    a, b, out = ordinary()
    expected = functools.reduce(np.add, tree_sum((a * (np.arange(1024) < 1000)).reshape(16, 64)))
    for name in ("total", "accumulator"):
        assert on_950(name, a, b, out, chip="ascend910b")[0] == expected


def matrix(values):
    return values[:320].reshape(10, 32)[:, :30].astype(np.float64)


def test_calls_along_an_axis(call):
    a, b, out = ordinary()
    x, found = matrix(a), call("axes", a, b, out)
    for part, expected in enumerate([x.sum(1), x.max(0), x.min(1), x.sum(1), x.mean(1), x.mean(0)]):
        assert_close(found[32 * part :][: len(expected)], expected)
    found = call("spread", a, b, out)
    assert_equal([*found[:300], *found[512:832]], [*np.repeat(a[:10], 30), *np.tile(a[:32], 10)])
    weights, found = np.exp(x - x.max(1, keepdims=True)), call("softmax", a, b, out)
    assert_close(matrix(found), weights / weights.sum(1, keepdims=True))
    assert_close([found[512:592], found[768:848]], np.repeat([weights.sum(1), x.max(1)], 8, axis=1))


def test_only_the_950_stores_the_sums_of_rows_unaligned():
    a, b, out = ordinary()
    assert_close(on_950("loose_sums", a, b, out)[1:11], matrix(a).sum(1))
    on_950("loose_sums", a, b, out, chip="ascend910b", kinds=["misaligned"])


def test_layer_normalisation(call):
    a, b, out = ordinary()
    x, b[96:106] = matrix(a), abs(b[96:106])
    for name, mean, variance in (("normalize", b[64:74], np.float64(b[96:106])), ("layer_norm", x.mean(1), x.var(1))):
        rstd, found = 1 / np.sqrt(variance + 0.5), call(name, a, b, out)
        assert_close(matrix(found), (x - mean[:, None]) * rstd[:, None] * b[:30] + b[32:62])
        assert_close(found[768:778], rstd)
    assert_close(found[512:522], x.mean(1))
    np.testing.assert_allclose(call("welford", a, b, out)[:32:8], [a[:200].mean(), a[:200].var()] * 2, rtol=1e-5)


def test_gathers_and_transposes(call):
    a, b, out = ordinary()
    index = np.random.default_rng(1).integers(0, 1022, 1024, np.uint32)
    assert_equal(call("gather", a, 4 * index, out)[:1000], a[index + 2][:1000])
    patterns = [a[0:512:2], a[1:512:2], *(a[first:512:4] for first in range(4)), a[:512]]
    for pattern, expected in enumerate(patterns, 1):
        found = call("gather_fixed", a, b, out, pattern)
        assert_equal(found[: int(found[-1])], expected)
    found = call("gather_bits", a, b, out)
    assert_equal(found[: int(found[-1])], a[:700][np.unpackbits(b.view(np.uint8), bitorder="little")[:700] == 1])
    assert_equal(call("transpose_rows", a, b, out), a.reshape(16, 64).T.ravel())
    a, b, out = images(np.uint16)
    assert_equal(call("transpose", a, b, out)[:256], a[:256].reshape(16, 16).T.ravel())


def test_sorting_is_descending_and_stable_and_a_merge_can_stop_at_the_first_empty_list(call):
    a, b, out = ordinary()
    a = np.round(a, 1) + 0
    order, found = np.argsort(-a[:256], kind="stable"), call("sort", a, b, out)
    assert_equal([found[:256], found.view(np.int32)[256:512]], [a[order], order])
    order, found = np.argsort(-a[:96], kind="stable"), call("merge", a, b, out)
    taken = order[: 1 + min(np.flatnonzero(order // 32 == part)[-1] for part in range(3))]
    assert_equal(found.view(np.int32)[1::2][: len(taken)], taken)
    assert_equal(found[512:515], np.bincount(taken // 32))


def test_filling_gm_scalars_and_lists_of_tensors(call):
    a, b, out = images(np.int32)
    expected = [7] * 100 + [-3] * 11 + [*a[111:]]
    assert_equal(call("fill", a, b, out), expected)
    a, b, out = images(np.int64)
    assert_equal(call("scalars", a, b, out, 0b101100)[:11], [3, 61, 58, 2, 3, 516, -65504, -32768, 7, 44, 64])
    a[:9] = 56, 2, 5, 6, 2 + (1 << 32), 7, 8, 1000, 2000
    assert_equal(call("list", a, b, out)[:5], [2, 2, 1, 8, 2000])


def test_a_copy_in_loop_mode():
    a, b, out = images(np.int32)
    expected = out.copy()
    for outer, inner in np.ndindex(2, 3):
        expected[32 * outer + 8 * inner :][:8] = a[100 * outer + 10 * inner :][:8]
    assert_equal(on_950("copy_loops", a, b, out), expected)
