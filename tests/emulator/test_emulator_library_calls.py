"""Mutexes and the other calls that the vendor's operator library and atvoss make, against numpy."""

import functools

import numpy as np
import pytest
from probing import execute, images, ordinary

call = functools.partial(execute, program="library_calls")
assert_equal = np.testing.assert_array_equal


def test_mutexes_alone_order_a_loop_with_two_buffers():
    a, b, out = ordinary()
    assert_equal(call("mutexes", a, b, out, 0), a + 1)


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [*enumerate([*[["race"] * 3] * 3, *[["flag"]] * 4, ["api-limit"], ["race"], ["capacity"]], 1)],
)
def test_a_missing_or_unbalanced_lock_is_a_finding(fault, kinds):
    call("mutexes", *ordinary(), fault, kinds=kinds)


def test_a_tuple_unpacks_into_a_call():
    a, b, out = ordinary()
    assert_equal(call("unpacked", a, b, out), a + b)


def test_broadcast_repeats_any_axes():
    a, b, out = images(np.int64)
    shape = (2, 3, 5, 7)
    for kept in np.ndindex(2, 2, 2, 2):
        source = np.where(kept, shape, 1)
        expected = np.broadcast_to(a[: source.prod()].reshape(source), shape)
        assert_equal(call("spread", a, b, out, *shape, *source), [*expected.flat, *out[210:]])
    call("spread", a, b, out, *shape, 2, 2, 5, 7, kinds=["api-limit"])
    call("spread", a, b, out, *shape, *shape, 1, kinds=["api-limit"])


def test_reductions_of_long_integers_are_exact():
    a, b, out = images(np.int64)
    found, matrix = call("long_reductions", a, b, out), a[:120].reshape(6, 20)
    assert_equal([*found[:6], *found[8:28], *found[32:38]], [*matrix.sum(1), *matrix.max(0), *matrix.min(1)])


def test_a_placed_tensor_may_claim_bytes_past_ub_but_not_touch_them():
    call("past_ub", *ordinary(), 64)
    call("past_ub", *ordinary(), 65, kinds=["out-of-bounds"])
    call("allocated_past_ub", *ordinary(), kinds=["capacity"])


def test_a_scalar_may_come_first_or_from_a_tensor():
    a, b, out = ordinary()
    bits = np.unpackbits(b.view(np.uint8), bitorder="little")[:64]
    expected = [*np.where(bits, 9, a[:64]), *a[:64] / b[3], *np.fmod(a, b)[:64], *out[192:256] + 1.5, 3, 1.5]
    assert_equal(call("scalar_forms", a, b, out)[:258], expected)


def test_powers_of_integers_wrap():
    a, b, out = images(np.int16)
    a[:6], b[:6] = [1, -1, -1, 0, 2, 0], [-3, -3, -4, -1, -1, 0]
    b[6:] &= 0x7FFF
    wrapped = np.uint16([pow(int(x), int(y), 1 << 16) for x, y in zip(a[6:], b[6:], strict=True)])
    assert_equal(call("powers", a, b, out), [1, -1, 1, 0, 0, 1, *wrapped.view(np.int16)])


def test_an_exchange_and_a_copy_by_pointers():
    a, b, out = images(np.uint32)
    assert_equal(call("words_in", a, b, out), [*a[1:17], *out[16:]])
    first = a[0]
    assert [*call("exchange", a, b, out)[:2], a[0]] == [first, 5, 6]


def test_philox_gives_the_known_answers_of_random123():
    ones = [0xFFFFFFFF] * 4
    digits_of_pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    found = call("philox", *images(np.uint32), *digits_of_pi)
    assert_equal(found[:4], [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1])
    assert_equal(found[8:16].view(np.float32), found[:8] % (1 << 23) / (1 << 23))
    # The counter carries through all its words, to 0.
    assert_equal(call("philox", *images(np.uint32), *ones)[4:8], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])


def test_histograms_and_a_wide_sum_take_the_lanes_of_their_mask():
    a, b, out = images(np.uint16)
    counts = np.bincount(a.view(np.uint8)[:100], minlength=256)
    assert_equal(call("counts", a, b, out)[:256], [*counts[:128] + 1, *counts.cumsum()[128:]])
    assert_equal(call("wide_sum", a, b, out).view(np.int32)[:64], [a.view(np.int16)[:100].sum()] + [0] * 63)
