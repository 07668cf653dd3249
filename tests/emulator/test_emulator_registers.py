"""The register instructions that move data between lanes, against numpy."""

import functools

import numpy as np
import pytest
from probing import execute, images, ordinary, tree_sum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
call = functools.partial(execute, program="register_calls")
assert_equal = np.testing.assert_array_equal


def leading(rows):
    """Registers of 64 lanes that start with these rows."""
    return np.concatenate([np.pad(row, (0, 64 - len(row))) for row in rows])


def test_arithmetic():
    a, b, out = ordinary()
    for name, expected in {
        "exp_sub": np.exp(np.float64(a - b)),
        "abs_sub": abs(a - b),
        "prelu": np.where(a > 0, a, a * b),
        "mula": np.float64(a) * b + out,
        "log_2": np.log2(np.float64(a)),
        "log_10": np.log10(np.float64(a)),
        "ceiling": np.ceil(a),
    }.items():
        np.testing.assert_allclose(call(name, a, b, out), expected, rtol=1e-7, err_msg=name)
    halves = np.float16(np.concatenate([a, b]) * 80)
    assert_equal(call("to_bytes", halves, b, out).view(np.int8)[::2], np.rint(halves).clip(-128, 127))


def test_reductions_and_squeezing():
    a, b, out = ordinary()
    assert_equal(call("block_sums", a, b, out), leading(tree_sum(a.reshape(16, 8, 8))))
    assert_equal(call("block_maxima", a, b, out), leading(a.reshape(16, 8, 8).max(2)))
    assert_equal(call("pair_sums", a, b, out), leading(a.reshape(16, 32, 2).sum(2)))
    assert_equal(call("squeeze", a, b, out), leading(row[row > 0] for row in a.reshape(16, 64)))
    kept = a[:512][a[:512] > 0]
    assert_equal(call("compress", a, b, out), [*kept, *out[len(kept) : -1], kept.nbytes])


def test_integers():
    a, b, out = images(np.uint32)
    assert_equal(call("high_product", a, b, out), np.uint64(a) * b >> np.uint64(32))
    assert_equal(call("shift_by_lane", a, b, out), a << (b >> 27))
    assert_equal(call("permute", a, b, out), a[np.arange(1024) // 64 * 64 + b % 64])
    packed = call("pack_high", a, b, out).view(np.uint16).reshape(16, 2, 64)
    assert_equal([packed[:, 0].ravel(), packed[:, 1].ravel()], [a * 0, a & 0xFFFF])
    assert_equal(call("unpack_signed", a, b, out).view(np.int32), a.view(np.int16).reshape(16, 2, 64)[:, 1].ravel())
    a, b, out = images(np.uint64)
    assert_equal(call("long_quotient", a, b, out), a // (b >> np.uint64(40)))


def test_unaligned_scattered_and_strided_moves():
    a, b, out = images(np.uint32)
    assert_equal(call("unaligned", a, b, out), [out[0], *a[3:188], *out[186:]])
    assert_equal(call("blocks", a, b, out)[:128], a[:128].reshape(8, 2, 8).transpose(1, 0, 2).ravel())
    index, expected = np.random.default_rng(0).permutation(1024).astype(np.uint32), out.copy()
    expected[index[:64]] = a[:64]
    assert_equal(call("scatter", a, index, out), expected)


def test_masks_are_interleaved_and_packed():
    a, b, out = images(np.uint8)
    bits = functools.partial(np.unpackbits, bitorder="little")
    p, q, zeros = bits(a[:32]), bits(b[:64])[::2], np.zeros(128, np.uint8)
    expected = [
        np.stack([p.reshape(-1, 2), q.reshape(-1, 2)], 1),
        np.concatenate([p, q]).reshape(-1, 2, 4).transpose(1, 0, 2),
        np.concatenate([zeros, p[::2]]),
        np.stack([p[:128], zeros], 1),
        p[::2],
    ]
    assert_equal(bits(call("masks", a, b, out)[:208]), np.concatenate([part.ravel() for part in expected]))


def test_the_compilers_own_masks():
    a, b, out = ordinary()
    assert_equal(call("intrinsics", a, b, out)[:192], [*a[:64], *a[:6], *out[70:128], *a[:64]])


def test_a_number_is_an_address_in_ub():
    a, b, out = ordinary()
    assert_equal(call("numbered_address", a, b, out)[:64], b[8:72])
