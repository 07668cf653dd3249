"""The AscendC kernel of norm_multiply_dropout_backward on the emulator."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from norm_support import BACKWARD, assert_within_limits, bits, formula, inputs_for, keep, plain_layer_norm
from support import DTYPES, cli, cli_json

import bn3dlab
from bn3dlab import norm_multiply_dropout_backward

CHIPS = ["ascend950", "ascend910b"]
# Packed and flat rows; bands down the rows, with and without a rest; rows walked one by one; the longest.
columns = st.sampled_from(
    [8, 24, 32, 56, 64, 72, 128, 200, 256, 504, 512, 520, 576, 1000, 1024, 2040, 2056, 2112, 4088, 4096]
)
knobs = st.fixed_dictionaries(
    {
        "block_rows": st.sampled_from([1, 2, 3, 9, 21, 300]),
        "buffers": st.integers(1, 4),
        "cores": st.sampled_from([1, 2, 7, 64]),
        "l2_bypass": st.integers(0, 1),
    }
)


def backward(**arguments):
    return norm_multiply_dropout_backward(**arguments, backend="sim")


@pytest.mark.parametrize(
    ("chip", "dtype", "ratios"),
    [
        ("ascend950", "fp32", [0.0]),
        ("ascend950", "bf16", [1e-9, 0.3, 1.0]),
        ("ascend910b", "fp32", [1e-9, 0.3, 1.0]),
        ("ascend910b", "fp16", [0.0]),
        ("ascend910b", "bf16", [0.3, 1.0]),
    ],
)
@settings(max_examples=40)
@given(st.sampled_from([1, 2, 7, 30, 65]), columns, knobs, st.sampled_from(["ordered", "atomic"]), st.data())
def test_any_shape_and_configuration_is_right_even_without_auto_sync(
    chip, dtype, ratios, rows, width, config, merge, data
):
    ratio = data.draw(st.sampled_from(ratios))
    inputs = inputs_for((rows, width), dtype, ratio)
    case = {"shape": (rows, width), "dtype": dtype, "dropout_ratio": ratio, "merge": merge, "chip": chip}
    runs = [bn3dlab.trace(BACKWARD, **case, inputs=inputs, auto_sync=False, timeline=False)]
    try:
        runs.append(bn3dlab.trace(BACKWARD, **case, inputs=inputs, auto_sync=False, timeline=False, config=config))
    except ValueError as refusal:
        assert "bytes of UB" in str(refusal)
    assert not any(run.findings for run in runs)
    assert_within_limits(runs[-1].outputs.values(), inputs, ratio)
    assert bits(runs[0].outputs.values())[:2] == bits(runs[-1].outputs.values())[:2]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_default_and_the_baseline_fit_at_every_c(chip, dtype):
    operator = bn3dlab.operators.find(BACKWARD)
    backend = bn3dlab.backends.select("sim", chip)
    for width in [*range(8, 4097, 136), 2048, 4088, 4096]:
        kernel = bn3dlab.backends.BoundKernel(
            operator, operator.case((10**6, width), dtype, dropout_ratio=0.1), backend
        )
        assert kernel.tiler.tiling(kernel.tiler.default) and kernel.tiler.tiling(kernel.tiler.baseline)


@pytest.mark.parametrize(
    ("chip", "width", "rows"),
    [
        ("ascend910b", 512, 6),
        ("ascend910b", 1024, 3),
        ("ascend950", 512, 8),
        ("ascend950", 1024, 4),
        (CHIPS[1], 4096, 1),
    ],
)
def test_the_baseline_is_upstreams_rule(chip, width, rows):
    run = bn3dlab.trace(
        BACKWARD, shape=(1000, width), dropout_ratio=0.0 if chip == CHIPS[0] else 0.1, chip=chip, config="baseline"
    )
    assert run.config == {"block_rows": rows, "buffers": 1, "cores": run.chip.cores, "l2_bypass": 0}
    assert (run.tiling["rows_per_core"], run.tiling["big_cores"]) == divmod(1000, run.chip.cores)


@pytest.mark.parametrize(("dtype", "ratio", "key"), [("fp32", 0, 0), ("bf16", 0.5, 283), ("bf16", 1, 283)])
def test_the_tiling_key_has_the_dtype_in_eight_bits_and_then_is_need_drop(dtype, ratio, key):
    assert bn3dlab.trace(BACKWARD, shape=(1, 8), dtype=dtype, dropout_ratio=ratio).tiling["tiling_key"] == key


@pytest.mark.parametrize("width", [4, 100, 4104, 2**40])
def test_another_c_is_refused_by_name(width):
    done = cli("tune", BACKWARD, "--shape", f"2,{width}", "--backend", "sim", "--memory-limit", "inf")
    assert done.exit_code == 2 and f"C is {width}, and the Ascend kernel takes multiples of 8 up to 4096" in done.stderr


@pytest.mark.parametrize(
    ("chip", "dtype", "ratio", "available"),
    [(CHIPS[0], "bf16", 0.1, 253952), (CHIPS[1], "fp32", 0.1, 188416), (CHIPS[1], "fp16", 0, 188416)],
)
def test_the_ub_budget_is_what_the_kernel_takes(kernels, chip, dtype, ratio, available):
    case = {"shape": (64, 72), "dtype": dtype, "dropout_ratio": ratio, "chip": chip}
    with pytest.raises(ValueError, match=rf"needs \d+ bytes of UB, and {available} are available"):
        bn3dlab.trace(BACKWARD, **case | {"shape": (64, 1024)}, config={"cores": 1, "block_rows": 64})
    source = kernels / BACKWARD / "ascend/norm_backward.h"
    source.write_text(
        source.read_text().replace(
            "arithmetic.Init(pipe);", "arithmetic.Init(pipe); Scratch more; pipe.InitBuffer(more, 1 << 20);"
        )
    )
    run = bn3dlab.trace(BACKWARD, **case, config={"cores": 1, "block_rows": 13})
    budget = sum(size for name, size in run.tiling.items() if name.startswith("ub_"))
    assert str(budget + 2**20) in re.findall(r"\d+", run.findings[0].message)


def test_only_an_atomic_merge_depends_on_the_order_of_the_cores():
    def sums(merge, order):
        run = bn3dlab.trace(BACKWARD, shape=(256, 64), merge=merge, values=True, core_order=order)
        assert run.findings == [] and len(run.run.launches) == 1
        assert_within_limits(run.outputs.values(), inputs_for((256, 64)))
        return run.outputs["d_weight"].tobytes()

    assert len({sums("ordered", order) for order in range(4)}) == 1
    assert len({sums("atomic", order) for order in [0, 1, 2, 3, 3]}) == 4


def test_trace_names_a_bad_input():
    for inputs, message in [
        ({"X": np.ones((2, 8), np.float32)}, "Did you mean 'x'"),
        ({"x": np.ones((2, 8))}, "x has dtype float64; expected fp32"),
        ({"var": np.ones(1, np.float32)}, r"var has shape \(1,\); expected \(2,\)"),
        ({"mask": None}, "mask must be a numpy array"),
        ([1], "inputs must be a mapping"),
    ]:
        with pytest.raises(ValueError, match=message):
            bn3dlab.trace(BACKWARD, shape=(2, 8), inputs=inputs)


@pytest.mark.parametrize("merge", ["ordered", "atomic"])
def test_every_result_may_lie_on_an_input(merge):
    inputs = inputs_for((100, 72))
    expected = backward(**inputs)
    out = tuple(inputs[name] for name in ("u", "d_out", "bias", "weight"))
    assert bits(backward(**inputs, merge=merge, out=out)) == bits(expected)


@pytest.mark.parametrize(
    ("rows", "config", "merge"),
    [
        (10**6, {"cores": 1}, "ordered"),
        (10**6, {}, "atomic"),
        # As many additions to the running sum as a million rows make with the default rule at any C.
        (31_250, {"cores": 1, "block_rows": 1}, "ordered"),
    ],
)
def test_many_rows_of_one_sign(rows, config, merge):
    """Equal terms round the same way every time, which is the worst case of a running sum."""
    one = plain_layer_norm([np.arange(8)], np.random.default_rng(0).uniform(1, 2, 8))
    inputs = one | {name: one[name].repeat(rows, 0) for name in ("d_out", "x", "u", "mean", "var")}
    exact = rows * np.array(formula(one, 0)[2:])
    sums, plain = backward(**inputs, config=config, merge=merge)[2:], np.cumsum(inputs["d_out"], 0)[-1]
    assert abs(sums / exact - 1).max() * 2**24 <= (32 if merge == "atomic" else 8)
    assert abs(plain / exact[1] - 1).max() * 2**24 > 64


def test_many_rows_of_one_sign_in_registers():
    """There a whole block is a running sum."""
    one = plain_layer_norm([np.arange(128)], np.random.default_rng(0).uniform(1, 2, 128))
    inputs = one | {name: one[name].repeat(20_000, 0) for name in ("d_out", "x", "u", "mean", "var")}
    sums = backward(**inputs, config={"cores": 1, "block_rows": 255, "buffers": 1})[2:]
    assert abs(sums / (20_000 * np.array(formula(one, 0)[2:])) - 1).max() * 2**24 <= 32


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("width", [2040, 4088, 4096])
def test_rows_of_equal_terms(width, chip):
    rng = np.random.default_rng(0)
    inputs = plain_layer_norm(np.ones((64, width)), rng.uniform(1, 2, (64, 1)))
    inputs |= {"mean": rng.uniform(-1, 0, 64).astype(np.float32), "var": np.ones(64, np.float32)}
    assert_within_limits(backward(**inputs, chip=chip), inputs)


@pytest.mark.parametrize("name", ["d_out", "x", "u", "weight", "bias", "mean", "var"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -5.0])
@pytest.mark.parametrize("width", [16, 72])
def test_special_values_have_the_class_of_float64(name, value, width):
    inputs = inputs_for((70, width))
    inputs[name].flat[1] = value
    with np.errstate(all="ignore"):
        exact = formula(inputs, 0)
    gradients = backward(**inputs, config={"cores": 2, "block_rows": 1})
    # formula() multiplies d_u out, which makes Inf − Inf where the operator has Inf times a sum.
    for actual, expected in list(zip(gradients, exact, strict=True))[name == "d_out" :]:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [24, 32])
def test_a_packed_row_is_not_spoilt_by_its_neighbours_or_by_an_earlier_block(width):
    """Row 20 lies in UB where the last block, of 19 rows, has none."""
    inputs, config = inputs_for((40, width)), {"cores": 1, "block_rows": 21, "buffers": 1}
    before = backward(**inputs, config=config)
    inputs["u"][20, 3] = np.inf
    after = backward(**inputs, config=config)
    assert bits([np.delete(after.d_x, 20, 0)]) == bits([np.delete(before.d_x, 20, 0)])
    assert bits([np.delete(after.d_weight, 3)]) == bits([np.delete(before.d_weight, 3)])
    assert np.isinf(after.d_bias[3])


def test_a_full_buffer_whose_rows_end_half_way_through_a_pair_of_registers():
    case = {"shape": (160, 192), "dtype": "bf16", "dropout_ratio": 0.1}
    assert bn3dlab.trace(BACKWARD, **case, config={"cores": 1, "block_rows": 40}).findings == []


@pytest.mark.parametrize("chip", CHIPS)
def test_a_dropped_inf_or_nan_counts_as_zero(chip):
    inputs = inputs_for((9, 72), "bf16", 0.5)
    spoilt = np.where(keep(inputs, 0.5), inputs["d_out"], np.array([np.inf, np.nan] * 36, DTYPES["bf16"]))
    assert bits(backward(**inputs | {"d_out": spoilt}, dropout_ratio=0.5, chip=chip)) == bits(
        backward(**inputs, dropout_ratio=0.5, chip=chip)
    )


def test_weight_and_bias_are_read_once_for_each_core():
    run = bn3dlab.trace(BACKWARD, shape=(100, 512), config={"cores": 3, "block_rows": 2})
    shares = 3 * 2 * 512  # which the merge reads back
    assert run.run.launches[0].pipes["MTE2"].bytes == 4 * (3 * 100 * 512 + 2 * 100 + 3 * 2 * 512 + shares)


@pytest.mark.parametrize("chip", CHIPS)
def test_tune_and_bench_report_the_baseline(chip):
    case = ["--shape", "600,512", "--dtype", "fp32", "--dropout-ratio", 0.1 * (chip == CHIPS[1])]
    options = [*case, "--backend", "sim", "--chip", chip, "--trials", 4]
    sweep = cli_json("tune", BACKWARD, *options)
    assert [trial["status"] for trial in sweep["trials"]] == ["ok"] * 4
    assert sweep["baseline"]["label"] == "upstream's tiling rule on our kernel"
    assert sweep["best"]["time_us"] <= sweep["baseline"]["time_us"]
    report = cli_json("bench", BACKWARD, *options)
    assert report["time_source"] == "modelled" and "baseline rule" in [row["contender"] for row in report["rows"]]
