"""The values of norm_multiply_dropout and its backward pass."""

import ctypes
import mmap
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from norm_support import (
    assert_within_limits,
    autograd,
    bits,
    formula,
    forward_part,
    inputs_for,
    keep,
    plain_layer_norm,
)
from support import DTYPES, assert_same_bits, python, random_bits, shifted

from bn3dlab import dropout_mask
from bn3dlab import norm_multiply_dropout as forward
from bn3dlab import norm_multiply_dropout_backward as backward
from bn3dlab.toolchain import host

TOLERANCES = {"fp32": 2e-6, "fp16": 2**-11 + 2e-6, "bf16": 2**-8 + 2e-6}
columns = st.sampled_from([1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 96, 255, 256, 257, 288, 512, 1000])
shapes = st.tuples(st.sampled_from([1, 2, 3, 7, 64, 65, 130, 300]), columns)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ratio", [0.0, 0.3])
@pytest.mark.parametrize("shape", [(37,), (5, 8), (3, 7, 45), (200, 512), (9, 4099)])
def test_both_passes_agree_with_float64_autograd(shape, ratio, dtype):
    inputs, options = inputs_for(shape, dtype, ratio), {"dropout_ratio": ratio, "eps": 1e-2}
    output, mean, var = forward(**forward_part(inputs), **options)
    gradients = backward(**{**inputs, "mean": mean, "var": var}, **options)
    assert gradients._fields == ("d_u", "d_x", "d_weight", "d_bias")
    assert [r.dtype for r in (output, *gradients, mean, var)] == [DTYPES[dtype]] * 3 + [np.float32] * 4
    wide = inputs["x"].astype(np.float64)
    np.testing.assert_allclose([mean, var], [wide.mean(-1), wide.var(-1)], rtol=1e-7)
    true_output, true_gradients = autograd(inputs, ratio, 1e-2)
    for actual, exact in zip([output, *gradients], [true_output, *true_gradients], strict=True):
        assert actual.shape == exact.shape
        np.testing.assert_allclose(actual.astype(np.float64), exact, TOLERANCES[dtype], 1e-6 * abs(exact).max())


@pytest.mark.parametrize("dtype", DTYPES)
@given(shapes, st.sampled_from([0.0, 1e-9, 0.1, 0.5, 0.999]), st.sampled_from([1e-12, 1e-5, 3.0]))
def test_accuracy(dtype, shape, ratio, eps):
    inputs = inputs_for(shape, dtype, ratio)
    inputs["var"] += np.float32(0.01)  # or a row of one element would overflow fp16
    assert_within_limits(backward(**inputs, dropout_ratio=ratio, eps=eps), inputs, ratio, eps)


@pytest.mark.parametrize("width", [256, 4096, 100_003, 2**20])
def test_rows_of_equal_terms(width):
    rows = max(2**18 // width, 2)
    rng = np.random.default_rng(0)
    inputs = plain_layer_norm(np.ones((rows, width)), rng.uniform(1, 2, (rows, 1)))
    inputs |= {"mean": rng.uniform(-1, 0, rows).astype(np.float32), "var": np.ones(rows, np.float32)}
    assert_within_limits(backward(**inputs), inputs)


@pytest.mark.parametrize("equal", [True, False])
def test_a_million_rows_of_one_sign(equal):
    rng = np.random.default_rng(0)
    inputs = plain_layer_norm(np.tile(np.arange(4), (10**6, 1)), rng.uniform(1, 2, (1 if equal else 10**6, 4)))
    for config in ({"tile": 10**6}, {"tile": 1, "threads": 2}):
        assert_within_limits(backward(**inputs, config=config), inputs)


@pytest.mark.parametrize("rows", [64, 200])
def test_columns_of_equal_terms(rows):
    rng = np.random.default_rng(0)
    inputs = plain_layer_norm(np.tile(rng.normal(size=4096), (rows, 1)), rng.uniform(1, 2, 4096))
    assert_within_limits(backward(**inputs, config={"tile": rows}), inputs)


@pytest.mark.parametrize(("dtype", "ratio"), [("fp32", 0.4), ("fp16", 0.0), ("bf16", 0.4)])
@given(shapes, st.sampled_from([1, 3, 64, 1000]), st.integers(1, 5), st.integers(0, 1), st.data())
def test_only_the_tile_changes_a_bit_and_only_of_the_column_sums(dtype, ratio, shape, tile, threads, stream, data):
    inputs = inputs_for(shape, dtype, ratio)
    if data.draw(st.booleans()):
        inputs["d_out"] = random_bits(shape, DTYPES[dtype])
    config = {"tile": tile, "threads": threads, "stream": stream, "prefetch": data.draw(st.sampled_from([0, 16]))}
    for function, given_inputs, knobs in [
        (backward, inputs, config),
        (forward, forward_part(inputs), {"tile": tile, "threads": threads}),
    ]:
        alone = function(**given_inputs, dropout_ratio=ratio, config={"tile": tile, "threads": 1})
        placed = [shifted(np.full_like(r, 7), r.itemsize * data.draw(st.integers(0, 31))) for r in alone]
        out = tuple(target for target, _ in placed)
        assert bits(function(**given_inputs, dropout_ratio=ratio, config=knobs, out=out)) == bits(alone)
        assert bits(function(**given_inputs, dropout_ratio=ratio)[:2]) == bits(alone[:2])
        for target, buffer in placed:
            target.view(np.uint8)[...] = 0xA5
            assert (buffer == 0xA5).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_forward_output_that_streams_past_the_cache(dtype):
    inputs = forward_part(inputs_for((64, 96), dtype, 0.3))
    inputs["u"].view(f"i{inputs['u'].itemsize}")[7] = -1  # a row of NaNs
    small = forward(**inputs, dropout_ratio=0.3).output
    copies = host.last_cache_bytes() // (3 * small.nbytes) + 1
    inputs |= {name: np.concatenate([inputs[name]] * copies) for name in ("x", "u", "mask")}
    statistics = np.empty((2, 64 * copies), np.float32)
    for offset in (0, 16, 4):
        output, _ = shifted(np.zeros_like(inputs["x"]), offset)
        forward(**inputs, dropout_ratio=0.3, out=(output, *statistics))
        assert output.tobytes() == small.tobytes() * copies


def test_stolen_tiles_do_not_change_the_sums():
    inputs = inputs_for((4096, 64))
    runs = [backward(**inputs, config={"tile": 16, "threads": 1 + n % 8}) for n in range(64)]
    runs.append(backward(**inputs, config={"tile": 16}, merge="atomic"))
    assert all(bits(run) == bits(runs[0]) for run in runs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [5, 64])
def test_subnormals_and_ties_are_rounded_once(dtype, width):
    inputs = plain_layer_norm(np.zeros((500, width)), 0, DTYPES[dtype])
    inputs |= {"d_out": random_bits((500, width), DTYPES[dtype]), "bias": np.full(width, 1.5, DTYPES[dtype])}
    with np.errstate(all="ignore"):
        assert_same_bits(backward(**inputs).d_u, (inputs["d_out"].astype(np.float32) * 1.5).astype(DTYPES[dtype]))


@pytest.mark.parametrize("name", ["d_out", "x", "u", "weight", "bias", "mean", "var"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -5.0])
@pytest.mark.parametrize("shape", [(70, 3), (70, 32)])
def test_special_values_have_the_class_of_float64(name, value, shape):
    inputs = inputs_for(shape, ratio=0.1)
    inputs[name].flat[1] = value
    with np.errstate(all="ignore"):
        exact = formula(inputs, 0.1)
    # formula() multiplies d_u out, which makes Inf − Inf where the operator has Inf times a sum.
    skipped = name == "d_out"
    for actual, expected in list(zip(backward(**inputs, dropout_ratio=0.1), exact, strict=True))[skipped:]:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["d_out", "x", "u", "weight", "bias", "mean", "var", "no input"])
@pytest.mark.parametrize("width", [64, 45])
def test_every_nan_is_stored_as_the_same_one(dtype, name, width):
    inputs = inputs_for((5, width), dtype, 0.3)
    if name in inputs:
        inputs["mask"][:] = 255
        inputs[name].view(f"i{inputs[name].itemsize}").flat[3] = -1  # a NaN with a sign and a full payload
    else:
        # A dropped row in which h·weight overflows: 0·Inf in d_u, while all the sums stay finite.
        inputs["mask"][:], inputs["weight"][:], inputs["mean"][2], inputs["var"][2] = 0, 4, 3e38, 1
    gradients = backward(**inputs, dropout_ratio=0.3, config={"tile": 2, "threads": 2})
    output = forward(**forward_part(inputs), dropout_ratio=0.3).output
    found = np.concatenate([result[np.isnan(result)] for result in (*gradients[:2], output)])
    assert found.size and bits([found]) == bits([np.full_like(found, np.nan)])


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_dropped_inf_or_nan_counts_as_zero(value):
    inputs = inputs_for((9, 77), ratio=0.5)
    for function, given_inputs, name in [(backward, inputs, "d_out"), (forward, forward_part(inputs), "u")]:
        spoilt = {**given_inputs, name: np.where(keep(inputs, 0.5), inputs[name], np.float32(value))}
        assert bits(function(**spoilt, dropout_ratio=0.5)) == bits(function(**given_inputs, dropout_ratio=0.5))


def test_a_tiny_eps_survives_fp16():
    inputs = plain_layer_norm([[0, 0, 0, 0]], [[2**-10, 0, 0, 0]], np.float16)
    gradients = backward(**inputs, eps=1e-12)
    assert gradients.d_x.tolist() == [[732.5, -244.125, -244.125, -244.125]]
    assert not gradients.d_u.any() and not forward(**forward_part(inputs), eps=1e-12).output.any()


def test_a_large_mean_does_not_cancel_the_variance():
    inputs = plain_layer_norm([[40000, 40001, 40002, 40003]], [[1, 0, 0, 0]])
    _, mean, var = forward(**forward_part(inputs))
    assert (mean.tolist(), var.tolist()) == ([40001.5], [1.25])
    gradients = backward(**{**inputs, "mean": mean, "var": var})
    np.testing.assert_allclose(gradients.d_x, [[0.2683303, -0.3577684, -0.0894434, 0.1788815]], atol=3e-7)
    assert gradients.d_u[0, 0] == pytest.approx(-1.3416354, abs=3e-7)


def test_the_forward_output_survives_a_mean_that_fp32_cannot_hold():
    inputs = plain_layer_norm(1e7 + np.random.default_rng(0).integers(0, 3, (4, 1001)), 1)
    np.testing.assert_allclose(forward(**forward_part(inputs)).output, autograd(inputs, 0)[0], atol=1e-6)


@pytest.mark.parametrize("mask", [None, np.array([255], np.uint8)])
def test_ratio_one_gives_zeros(mask):
    inputs = {**plain_layer_norm([[1, 2, 3, 4]], [[1, 1, np.inf, np.nan]]), "mask": mask}
    assert not any(gradient.any() for gradient in backward(**inputs, dropout_ratio=1))
    assert not forward(**forward_part(inputs), dropout_ratio=1).output.any()


def test_the_mask_is_read_from_its_lowest_bit():
    inputs = {**plain_layer_norm([[1, 2, 3, 4]], 1), "mask": np.array([0b0101], np.uint8)}
    assert backward(**inputs, dropout_ratio=0.5).d_bias.tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("merge", ["ordered", "atomic"])
def test_sums_do_not_pile_up_over_repeated_calls(merge):
    inputs, out = plain_layer_norm(np.arange(800).reshape(100, 8), 1), None
    before = bits(list(inputs.values())[:-1])
    for _ in range(10):
        out = backward(**inputs, merge=merge, out=out, config={"tile": 7, "threads": 2})
    assert out.d_bias.tolist() == [100] * 8
    assert bits(list(inputs.values())[:-1]) == before


def test_the_mask_helper():
    mask = dropout_mask((1001, 999), 0.1, seed=3)
    assert (mask.dtype, mask.shape) == (np.uint8, (125_000,))
    kept = np.unpackbits(mask, bitorder="little")
    np.testing.assert_array_equal(kept, [*(np.random.default_rng(3).random(999_999) >= 0.1), 0])
    assert dropout_mask((2, 5), 0).tolist() == [255, 3] and dropout_mask(10, 1).tolist() == [0, 0]


def test_nothing_past_an_input_is_read():
    """Each input ends where its page does, and the next page cannot be read."""
    code = """
        import ctypes, mmap, numpy as np, bn3dlab
        def at_the_edge(array):
            pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
            copy = pages[mmap.PAGESIZE - array.nbytes : mmap.PAGESIZE].view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy
        same = []
        for function in (bn3dlab.norm_multiply_dropout, bn3dlab.norm_multiply_dropout_backward):
            for width in range(1, 71):
                inputs = bn3dlab.make_inputs(function, shape=(9, width), dtype="bf16", dropout_ratio=0.5)
                results = [function(*map(put, inputs.values()), dropout_ratio=0.5)[1] for put in (np.copy, at_the_edge)]
                same.append(results[0].tobytes() == results[1].tobytes())
        print(sum(same))
    """
    assert python(code) == "140"


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux to reset the peak memory")
def test_extra_memory_does_not_grow_with_the_rows():
    code = """
        import re, numpy as np, bn3dlab
        from pathlib import Path
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
        for rows in (1000, 4_000_000):
            x, d_u, d_x = np.ones((3, rows, 4), np.float32)
            vectors, mean, mask = np.ones((4, 4), np.float32), np.ones(rows, np.float32), np.ones(rows, np.uint8)
            Path("/proc/self/clear_refs").write_text("5")
            before = peak()
            bn3dlab.norm_multiply_dropout_backward(x, x, x, *vectors[:2], mean, mean, mask, dropout_ratio=0.5,
                config={"tile": 1, "stream": 0}, out=(d_u, d_x, *vectors[2:]))
        print(peak() - before)
    """
    assert int(python(code)) < 1500  # KiB; the mask alone has 1,950


def little_memory_like(array, window=2**22):
    """An array whose leading windows are all the same memory. What follows the last whole window has its own."""
    memory = np.frombuffer(mmap.mmap(-1, array.nbytes), np.uint8)
    libc, shared_and_fixed = ctypes.CDLL(None), mmap.MAP_SHARED | 0x10
    libc.mmap.restype = ctypes.c_void_p
    with tempfile.TemporaryFile() as file:
        file.truncate(window)
        for start in range(memory.ctypes.data, memory.ctypes.data + array.nbytes - window + 1, window):
            where = ctypes.c_void_p(start), ctypes.c_size_t(window)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            assert libc.mmap(*where, access, shared_and_fixed, file.fileno(), ctypes.c_long(0)) == start
    return memory.view(array.dtype).reshape(array.shape)


def test_the_row_at_element_two_to_the_31():
    rows, last = 4_194_305, inputs_for((1, 512), "bf16", 0.5)
    # Untouched zero pages take no memory. u doubles as d_out.
    x, u = (np.zeros((rows, 512), DTYPES["bf16"]) for _ in range(2))
    mean, var, mask = np.zeros(rows, np.float32), np.ones(rows, np.float32), np.zeros(rows * 64, np.uint8)
    x[-1], u[-1], mean[-1:], var[-1:], mask[-64:] = last["x"], last["u"], last["mean"], last["var"], last["mask"]
    d_u, d_x = little_memory_like(x), little_memory_like(x)
    out = (d_u, d_x, *np.empty((2, 512), np.float32))
    config = {"threads": 1, "stream": 0}
    backward(u, x, u, last["weight"], last["bias"], mean, var, mask, dropout_ratio=0.5, out=out, config=config)
    assert bits([d_u[-1], d_x[-1], *out[2:]]) == bits(backward(**{**last, "d_out": last["u"]}, dropout_ratio=0.5))
    out = (d_u, mean, var)
    forward(x, u, last["weight"], last["bias"], mask, dropout_ratio=0.5, out=out, config={"threads": 1})
    assert bits([d_u[-1], mean[-1], var[-1]]) == bits(forward(**forward_part(last), dropout_ratio=0.5))
