"""Wide registers, indexed moves, the rarer calls and the older names, against numpy."""

import functools
from pathlib import Path

import numpy as np
import pytest
from probing import execute, images, ordinary, tree_sum
from support import need

from bn3dlab import emulator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
call = functools.partial(execute, program="further_calls")
assert_close = functools.partial(np.testing.assert_allclose, rtol=3e-7, atol=1e-12)
assert_equal = np.testing.assert_array_equal


def test_a_pair_of_registers_holds_64_long_integers():
    a, b, out = images(np.int64)
    u, v, d, on = a[:64], b[:64], out[:64], np.arange(64) < 50
    for name, expected in {
        "pair_add": (u + v) * on,
        "pair_merging_max": np.where(on, np.maximum(u, v), d),
        "pair_muls": u * 7 * on,
        "pair_abs": abs(u) * on,
        "pair_choose": np.where(on & (u < v), u, v),
        "pair_flag": np.where(on & (u > 0), -(1 << 40), 0),
        "pair_count_down": (1 << 33) + np.arange(64)[::-1],
        "pair_woven": np.stack([u, v], 1).ravel()[:64],
        "pair_parted": [*u[1::2], *v[1::2]],
        "pair_sum": [u[:50].sum()] + [0] * 63,
        "pair_through_32_bits": u.clip(-(1 << 31), (1 << 31) - 1) * on,
        "pair_gather": a[v.view(np.uint64) >> np.uint64(55)] * on,
    }.items():
        assert_equal(call(name, a, b, out), [*expected, *out[64:]], err_msg=name)
    assert_equal(call("pair_loose", a, b, out), [out[0], *a[3:126], *out[124:]])
    index, expected = np.random.default_rng(0).permutation(1024).astype(np.uint32) % 512, out.copy()
    index[:64] = np.unique(index[:200])[:64][::-1]
    expected[index[:64]] = u
    assert_equal(call("pair_scatter", a, index, out), expected)


def test_casts_of_long_registers_and_a_maximum_of_short_ones():
    a, b, out = images(np.int64)
    assert_equal(call("long_from_high_word", a, b, out), a >> 32)
    assert_equal(call("long_to_float", a, b, out).view(np.float32)[1::2], a.astype(np.float32))
    floats = ordinary()[0] * np.float32(1e6)
    assert_equal(call("long_from_float", floats, b, out), np.floor(floats[::2]))
    a, b, out = images(np.int16)
    assert_equal(call("short_maximum", a, b, out)[::128], a.reshape(16, 128).max(1))


def test_a_pair_of_nibbles_is_one_byte_of_a_32_bit_lane():
    a, b, out = (np.float16(np.tile(image, 2) * 5) for image in ordinary())
    nibbles = np.rint(a).clip(-8, 7).astype(np.int32) & 15
    assert_equal(call("to_nibbles", a, b, out).view(np.int32), nibbles[::2] << 8 | nibbles[1::2] << 12)
    words = a.view(np.int32)
    assert_equal(call("from_nibbles", a, b, out), np.stack([words << 20 >> 28, words << 16 >> 28], 1).ravel())


def test_in_inf_nan_mode_a_kernel_starts_without_saturation():
    Path("k.asc").write_text(
        """#include "kernel_operator.h"
        __global__ __vector__ void k() {
            AscendC::TPipe pipe;
            AscendC::LocalTensor<half> x(AscendC::TPosition::VECCALC, 0, 16);
            AscendC::Duplicate(x, half(60000), 16);
            AscendC::Add(x, x, x, 16);
            printf("%.0f", float(x.GetValue(0)));
        }
        int main() { k<<<1>>>(); }"""
    )
    runs = [emulator.emulate("k.asc", defines) for defines in ({"BN3DLAB_INF_NAN": "0"}, {})]
    assert [(run.stdout, run.findings) for run in runs] == [("65504", []), ("inf", [])]


def test_any_flag_from_s_completes_its_loads_but_not_its_stores():
    Path("k.asc").write_text(
        """#include "acl/acl.h"
        #include "kernel_operator.h"
        using namespace AscendC;
        __global__ __vector__ void k(float* data, char how) {
            GlobalTensor<float> gm;
            gm.SetGlobalBuffer(data);
            LocalTensor<float> x(TPosition::VECCALC, 0, 8);
            how == 's' ? x.SetValue(0, 1.0f) : void(x.GetValue(0));
            if (how != 'n') SetFlag<HardEvent::S_V>(0), WaitFlag<HardEvent::S_V>(0);
            DataCopy(x, gm, 8);
        }
        int main(int, char** words) {
            float* data;
            aclrtMalloc((void**)&data, 32, ACL_MEM_MALLOC_HUGE_FIRST);
            k<<<1>>>(data, *words[1]);
            aclrtSynchronizeDevice();
        }"""
    )
    runs = [emulator.emulate("k.asc", auto_sync=False, arguments=[how]) for how in ("load", "store", "no flag")]
    assert [[found.kind for found in run.findings] for run in runs] == [[], ["race"], ["race"]]


def test_bytes_are_gathered_and_scattered_through_16_bit_lanes():
    a, _, out = images(np.uint8)
    index, expected = np.random.default_rng(0).permutation(4096)[:2048].astype(np.uint16), out.copy()
    assert_equal(call("gather_bytes", a, index, out).view(np.uint16)[:128], a[index[:128]])
    expected[index[:128]] = a[:256:2]
    assert_equal(call("scatter_bytes", a, index, out), expected)


@pytest.mark.parametrize("name", ["gather_from", "scatter_to", "tensor_gather_from"])
def test_the_base_of_a_gather_or_a_scatter_lies_on_a_block(name):
    call(name, *ordinary(), 8)
    call(name, *ordinary(), 1, kinds=["misaligned"])


def test_the_operator_librarys_loads_and_stores():
    a, b, out = (np.float16(np.tile(image, 2) * 20) for image in ordinary())
    found = call("helpers", a, b, out)
    assert_equal([*found[:64], *found[129:179]], [*a[:64], *a[3:53]])
    assert_equal(found.view(np.int8)[128:192], np.trunc(b[64:128]))


def test_the_compilers_own_barrier_and_bit_counts():
    a, b, out = ordinary()
    assert_equal(call("own_barrier", a, b.copy(), out, 1)[:32], a[8:40])
    call("own_barrier", a, b, out, 0, kinds=["race"])
    assert_equal(call("bit_counts", *images(np.int64), 0b101100)[:7], [58, 3, 61, 2, 0, 40, 5])


def test_older_names():
    a, b, out = ordinary()
    assert_equal(call("older_call", a, b, out), [3] * 64 + [*out[64:]])
    assert_equal(call("cast_to_itself", a, b, out, kinds=["api-limit"]), out)
    assert_close(call("older_exp_sub", a, b, out), np.exp(np.float64(a - b)))
    assert_close(call("older_mul_dst_add", a, b, out), np.float64(out) * a + b)
    assert_equal(call("older_block_sums", a, b, out).reshape(16, 64)[:, :8], tree_sum(a.reshape(16, 8, 8)))
    assert_equal(call("older_block_minima", a, b, out).reshape(16, 64)[:, :8], a.reshape(16, 8, 8).min(2))
    assert_equal(call("moved_relu", a, b, out), np.where(a > 0, 2 * a, a / 2))
    found, x = call("older_tensors", a, b, out), a[:64]
    assert_equal(found[:320], [*np.repeat(a[:16], 8), *range(1, 129, 2), *1 / x, *np.maximum(x, 0)])
    assert_equal([*found.view(np.int32)[320:384], found[391]], [*x.view(np.int32) >> 3, -np.inf])
    a, b, out = images(np.uint8)
    p, q = (np.unpackbits(image[:32], bitorder="little") for image in (a, b))
    expected = [p & q, p | q, p ^ q, 1 - p, q | 1 - p, np.stack([p[:128], p[:128] * 0], 1).ravel(), [*p[::2], *q[::2]]]
    assert_equal(np.unpackbits(call("older_masks", a, b, out)[:224], bitorder="little"), np.concatenate(expected))


def test_an_operator_on_tensors_fills_all_of_the_one_that_is_assigned():
    a, b, out = ordinary()
    found, (x, y) = call("operators", a, b, out), (image.view(np.uint32) for image in (a, b))
    assert_equal(found[8:], [*out[8:24], *(((a + b) * a - b) / b)[:1000]])
    assert_equal(found.view(np.uint32)[:8], x[:8] & y[:8] | y[8:16])


def test_tensors_are_scattered_and_interleaved():
    a, b, out = ordinary()
    index, expected = np.random.default_rng(0).permutation(1024).astype(np.uint32) % 1022, out.copy()
    expected[index[:1000] + 2] = a[:1000]
    assert_equal(call("scatter", a, 4 * index, out), expected)
    call("scatter", a, 4 * index + 4096, out, kinds=["out-of-bounds"])
    assert_equal(call("interleave", a, b, out, 104, 104)[:208], np.stack([a[:104], b[:104]], 1).ravel())
    call("interleave", a, b, out, 103, 104, kinds=["api-limit"])
    found, both = call("deinterleave", a, b, out), np.concatenate([a[:100], b[:100]])
    assert_equal([found[:100], found[104:204]], [both[::2], both[1::2]])
    assert_equal([found[208:258], found[264:314]], [a[:100:2], a[1:100:2]])


def test_calls_that_keep_the_shape_of_a_matrix():
    a, b, out = ordinary()
    x, y = (np.float64(image[:320]).reshape(10, 32) for image in (a, b))
    found = call("cumulate", a, b, out, 32)
    assert_close(found[:352], [*x.cumsum(1).ravel(), *x.cumsum(1)[-1]])
    assert_close(found[512:864], [*x.cumsum(0).ravel(), *out[832:864]])
    call("cumulate", a, b, out, 30, kinds=["api-limit"])
    found, sums = call("softmax_grad", a, b, out), (x * y)[:, :30].sum(1, keepdims=True)
    assert_close(found[:320].reshape(10, 32)[:, :30], ((x - sums) * y)[:, :30])
    assert_close(found[512:592], np.repeat(sums, 8))
    mask = images(np.uint8)[0] % 3
    found, chosen = call("select_by_bytes", a, mask, out), mask[:320].reshape(10, 32)[:, :24].ravel() != 0
    assert_equal([found[:240], found[256:496]], [np.where(chosen, 9, a[:240]), np.where(chosen, a[:240], 9)])


def test_a_radix_sort_is_stable_in_either_direction():
    a, b, out = images(np.int32)
    keys = a[:100] % 20 - 10
    found = call("radix_sort", a % 20 - 10, b, out)[:520].reshape(5, 104)[:, :100]
    up, down = np.argsort(keys, kind="stable"), np.argsort(-keys, kind="stable")
    assert_equal(found, [keys[up], up, keys[up], keys[down], b[down]])


def test_scalar_atomics_return_the_old_value():
    a, b, out = images(np.int32)
    a[0] = 10
    assert_equal(call("atomics", a, b, out)[:4], [10, 15, 100, 7])


@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.slow)])
def test_forms_that_only_the_vendors_compiler_takes_as_they_are(compiler, monkeypatch):
    """A call found by its arguments, a template's own CastTrait, and arrays in UB, of which one is overrun."""
    need(compiler)
    monkeypatch.setenv("CXX", compiler)
    Path("k.asc").write_text(
        """#include "kernel_operator.h"
        namespace R = AscendC::Reg;
        template <int count> __global__ __vector__ void k() {
            static constexpr R::CastTrait up = {{}, {}, R::MaskMergeMode::ZEROING, AscendC::RoundMode::CAST_CEIL};
            __ubuf__ int32_t first[count];
            __ubuf__ int32_t second[64];
            __VEC_SCOPE__ {
                R::RegTensor<float> x;
                R::RegTensor<int32_t> y;
                R::MaskReg all = R::CreateMask<float>();
                R::Duplicate(x, 2.5f);
                R::Cast<int32_t, float, up>(y, x, all);
                StoreAlign<int32_t, R::StoreDist::DIST_NORM>((__ubuf__ int32_t*)second, y, all);
                StoreAlign(first, y, all);
            }
            printf("%d", second[63]);
        }
        int main() { k<64><<<1>>>(); k<56><<<1>>>(); }"""
    )
    result = emulator.emulate("k.asc")
    assert (result.stdout, [(found.kind, found.line) for found in result.findings]) == ("33", [("out-of-bounds", 14)])
