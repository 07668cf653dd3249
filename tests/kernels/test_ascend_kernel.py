"""The AscendC kernel on the emulator: its tiling, and its synchronisation."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BN, DTYPES, LAYOUTS, assert_same_bits, cli_json, edit, need, shifted

import bn3dlab
from bn3dlab import bn3d_training_reduce_grad as reduce_grad

CHIPS = ["ascend950", "ascend910b"]
knobs = st.fixed_dictionaries(
    {
        "tile": st.sampled_from([64, 100, 1000, 2048, 3000]),
        "buffers": st.integers(1, 4),
        "cores": st.sampled_from([1, 3, 64]),
        "pass1_min_c": st.sampled_from([1, 12]),
        "pass1_max_c": st.sampled_from([0, 4096]),
        "pass1_align": st.sampled_from([1, 32]),
        "l2_bypass": st.integers(0, 1),
    }
)
axis = st.integers(1, 6)
channels = st.sampled_from([1, 2, 3, 5, 12, 16, 64, 67, 200, 257, 2051])


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", DTYPES)
@given(st.tuples(axis, axis, axis, axis), channels, st.sampled_from(LAYOUTS), knobs, st.integers(0, 7))
def test_any_shape_and_configuration_has_the_cpus_bits_and_no_finding(chip, dtype, axes, count, layout, config, offset):
    shape = np.insert(axes, layout.index("C"), count)
    inputs = bn3dlab.make_inputs(BN, shape=shape, dtype=dtype, layout=layout)
    expected = reduce_grad(**inputs, layout=layout, backend="cpu")
    out, _ = shifted(np.zeros_like(expected), offset * expected.itemsize)
    assert_same_bits(reduce_grad(**inputs, layout=layout, backend="sim", chip=chip, config=config, out=out), expected)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("dtype", "options"), [("fp32", {"repair": "inf"}), ("fp16", {"repair": "off"}), ("bf16", {"arithmetic": "folded"})]
)
def test_no_path_and_no_repair_needs_auto_sync(chip, dtype, options):
    # Long planes, short planes, short planes end to end, few channels, and channels past a window.
    for shape in (1, 2, 1, 50, 99), (2, 300, 1, 5, 9), (3, 7, 1, 3, 5), (900, 3, 1, 1, 1), (3, 2051, 1, 1, 1):
        inputs = bn3dlab.make_inputs(BN, shape=shape, dtype=dtype)
        inputs["grads"].flat[[5, -1]], inputs["batch_variance"][1] = np.inf, np.inf
        case = {"shape": shape, "dtype": dtype, "chip": chip, "config": {"cores": 2, "tile": 2048}, **options}
        run = bn3dlab.trace(BN, **case, inputs=inputs, auto_sync=False, timeline=False)
        assert run.findings == []
        actual, expected = (y.astype(np.float32) for y in (run.outputs["y"], reduce_grad(**inputs, **options)))
        np.testing.assert_allclose(actual, expected, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("count", [1, 64, 1000, 5000])
def test_the_910bs_default_fits_whatever_the_window(dtype, count):
    for plane in 1, 49, 10**6:
        case = bn3dlab.operators.find(BN).case((2000, count, 1, 1, plane), dtype)
        tiler = bn3dlab.backends.kernel_for(bn3dlab.operators.find(BN), case, "sim", "ascend910b").tiler
        assert tiler.tiling(tiler.default) and tiler.tiling(tiler.baseline)


def test_the_950s_own_knobs_make_no_other_variant_on_the_910b():
    case = {"shape": (2, 2, 2, 2, 16), "layout": "NDHWC", "chip": "ascend910b"}
    assert bn3dlab.trace(BN, **case).tiling == bn3dlab.trace(BN, **case, config={"pass1_max_c": 0}).tiling
    with pytest.raises(ValueError, match="unroll is for the 950"):
        bn3dlab.trace(BN, **case, config={"unroll": 4})


@pytest.mark.parametrize("chip", CHIPS)
def test_more_planes_than_the_coefficient_window_holds(chip):
    assert bn3dlab.check(BN, shape=(2, 4500, 1, 5, 7), backend="sim", chip=chip, config={"cores": 3}).passed


@pytest.mark.parametrize(
    ("shape", "key"), [((2, 3, 4, 5, 6), 1), ((2, 3, 1, 5, 6), 0), ((2, 1, 4, 5, 6), 0), ((1, 1, 1, 1, 1), 0)]
)
def test_the_tiling_key_follows_the_squeezed_rank(shape, key):
    assert bn3dlab.trace(BN, shape=shape).tiling["tiling_key"] == key


def test_tiles_are_dealt_evenly():
    tiling = bn3dlab.trace(BN, shape=(1, 23, 1, 32, 32), config={"tile": 1024, "cores": 5}).tiling
    assert (tiling["cores"], tiling["tiles_per_core"], tiling["big_cores"]) == (5, 4, 3)


@pytest.mark.parametrize(
    ("count", "dtype", "pass1"),
    [(8, "fp32", 0), (12, "fp32", 0), (16, "fp32", 1), (24, "fp16", 0), (1576, "fp32", 1), (1584, "fp32", 0)],
)
def test_the_baseline_is_upstreams_rule(count, dtype, pass1):
    run = bn3dlab.trace(BN, shape=(2, 2, 2, 2, count), dtype=dtype, layout="NDHWC", config="baseline")
    assert (run.config["tile"], run.config["buffers"], run.tiling["pass1"]) == (7904, 1, pass1)


def test_a_configuration_that_does_not_fit_is_refused_before_a_build(kernels):
    (kernels / BN / "ascend/kernel.asc").write_text("#error this must not be built")
    with pytest.raises(ValueError, match="253952 are available") as refusal:
        bn3dlab.check(BN, shape=(2, 3, 4, 5, 6), backend="sim", config={"tile": 48_000, "buffers": 2})
    needed = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    assert 3 * 384_000 <= needed < 3 * 384_000 + 81_920


def test_a_sweep_reports_the_baseline():
    sweep = cli_json("tune", BN, "--shape", "1,16,8,56,56", "--backend", "sim", "--chip", "ascend950", "--trials", 6)
    assert sweep["baseline"]["label"] == "upstream's tiling rule on our kernel"
    assert [trial["config"] for trial in sweep["trials"][:2]] == [
        sweep[key]["config"] for key in ("default", "baseline")
    ]
    # A faster trial stands as a tie if its gain does not hold over the model's plausible constants.
    fastest = min(sweep["trials"], key=lambda trial: trial["time_us"])
    assert fastest["time_us"] == sweep["best"]["time_us"] or fastest["config"] in sweep["ties"]
    assert sweep["best"]["time_us"] <= min(sweep[key]["time_us"] for key in ("default", "baseline"))
    assert sweep["speedup_interval"][0] > 1.01 if sweep["outcome"] == "faster" else sweep["best"] == sweep["default"]
    assert cli_json("tune", BN, "--shape", "2,3,4,5,6", "--backend", "sim", "--trials", 1)["baseline"]["time_us"] > 0


def test_a_second_buffer_hides_the_arithmetic_and_timing_needs_no_values():
    case = {"shape": (1, 4, 8, 64, 64), "dtype": "fp16"}
    one, two = (bn3dlab.trace(BN, **case, config={"buffers": n, "cores": 2}) for n in (1, 2))
    assert two.time_us < one.time_us
    assert bn3dlab.trace(BN, **case, config=two.config, values=True).time_us == pytest.approx(two.time_us, rel=1e-3)


def test_offsets_past_2_to_the_31_elements(kernels):
    """Only the last tile runs, on pages that are not mapped until they are touched."""
    edit(
        kernels / BN / "ascend/reduce_grad.h",
        "int64_t prepared = -1, loaded = first;",
        "int64_t prepared = -1, loaded = last - 1;",
    )
    edit(kernels / BN / "ascend/reduce_grad.h", "index = first;", "index = core < 63 ? last : last - 1;")
    x, y = (np.zeros((1, 3, 683, 1024, 1024), np.float16) for _ in range(2))
    x.reshape(-1)[-100:] = np.arange(100)
    parameters = np.array([[0, 0, 0], [0, 0, 0], [2, 3, 4], [0, 0, 0], [1, 1, 1]], np.float32)
    reduce_grad(x, x, *parameters, epsilon=1e-30, backend="sim", out=y)
    np.testing.assert_array_equal(y.reshape(-1)[-100:], np.arange(100) * 4)


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param(
            {"parameterQueue_.EnQue(parameters);": "", "parameters = parameterQueue_.DeQue<float>();": ""},
            id="parameters: MTE2 to V",
        ),
        pytest.param(
            {
                "inQueue_.EnQue(in);": "kept_ = in;",
                "LocalTensor<T> in = inQueue_.DeQue<T>();": "LocalTensor<T> in = kept_;",
            },
            id="inputs: MTE2 to V",
        ),
        pytest.param(
            {
                "outQueue_.EnQue(out);": "kept_ = out;",
                "LocalTensor<T> out = outQueue_.DeQue<T>();": "LocalTensor<T> out = kept_;",
            },
            id="result: V to MTE3",
        ),
        pytest.param({"Await<HardEvent::V_S>();": ""}, id="alarm: V_S"),
        *(
            pytest.param(
                {
                    f"= {queue}.AllocTensor<{kind}>();": f"= held_ ? {kept} : {kept} = {queue}.AllocTensor<{kind}>();",
                    f"{queue}.FreeTensor({name});": "held_ = true;",
                },
                id=f"{name}: reused too early",
            )
            for queue, kind, name, kept in [
                ("parameterQueue_", "float", "parameters", "keptParameters_"),
                ("inQueue_", "T", "in", "kept_"),
                ("outQueue_", "T", "out", "kept_"),
            ]
        ),
    ],
)
def test_each_synchronisation_is_needed_and_its_loss_is_caught(kernels, edits):
    """Each edit drops one ordering and leaves the values right, as they are in all but one run of a thousand."""
    source = kernels / BN / "ascend/reduce_grad.h"
    members = "LocalTensor<T> kept_; LocalTensor<float> keptParameters_; bool held_ = false;"
    edit(source, "const TilingData& t_;", f"const TilingData& t_; {members}")
    for old, new in edits.items():
        edit(source.parent / "arch35/arithmetic.h" if "Await" in old else source, old, new)
    inputs = bn3dlab.make_inputs(BN, shape=(1, 1, 1, 1, 30000), layout="NDHWC")
    # The repair's wait for its alarm also orders the later copies, so the queues are tested without it.
    repair = "full" if "Await" in str(edits) else "off"
    with pytest.raises(bn3dlab.HazardError) as caught:
        reduce_grad(**inputs, layout="NDHWC", repair=repair, backend="sim", config={"cores": 1, "buffers": 1})
    race = next(finding for finding in caught.value.findings if finding.kind == "race")
    assert race.file.startswith(str(kernels)) and race.line > 0


def test_the_flag_after_the_alarms_read_is_needed_only_without_auto_sync(kernels):
    edit(kernels / BN / "ascend/arch35/arithmetic.h", "Await<HardEvent::S_V>();", "")
    case = {"shape": (1, 1, 1, 1, 30000), "layout": "NDHWC", "config": {"cores": 1, "buffers": 1}}
    synced = bn3dlab.trace(BN, **case).run
    assert not synced.findings and {warning.kind for warning in synced.warnings} == {"scalar-order"}
    assert {finding.kind for finding in bn3dlab.trace(BN, **case, auto_sync=False).findings} == {"race"}


def test_a_variant_with_a_finding_is_never_crowned(kernels):
    source = kernels / BN / "ascend/reduce_grad.h"
    edit(
        source,
        "outQueue_.EnQue(out);",
        "outQueue_.EnQue(out); if (t_.l2Bypass) AscendC::DataCopyPad(yGm_[tile.offset], out, Runs(tile, false));",
    )
    sweep = bn3dlab.tune(BN, shape=(1, 4, 4, 32, 32), backend="sim", trials=5)
    assert all((trial.status == "hazard") == trial.config["l2_bypass"] for trial in sweep.trials)
    assert (sweep.best.config["l2_bypass"], sweep.default.time_us) == (0, None)
    assert ": race: " in sweep.trials[0].reason


@pytest.mark.parametrize("chip", CHIPS)
def test_without_the_control_bit_an_overflow_saturates(kernels, chip):
    grads = np.full((1, 1, 1, 1, 4), 60_000, np.float16)
    parameters = np.array([[0], [0], [2], [0], [1]], np.float32)
    assert np.isposinf(reduce_grad(grads, grads, *parameters, backend="sim", chip=chip)).all()
    edit(kernels / BN / "ascend/reduce_grad.h", "KeepSpecialValues(1)", "KeepSpecialValues(0)")
    assert (reduce_grad(grads, grads, *parameters, backend="sim", chip=chip) == 65504).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("compiler", "dtype", "arithmetic"),
    [("g++", "fp16", "chain"), pytest.param("clang++", "fp32", "folded", marks=pytest.mark.slow)],
)
def test_it_compiles_without_a_warning(monkeypatch, compiler, dtype, arithmetic, chip):
    need(compiler)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("BN3DLAB_CXXFLAGS", "-Wall -Wextra -Wshadow -Werror")
    assert bn3dlab.check(BN, shape=(2, 3, 4, 5, 6), dtype=dtype, arithmetic=arithmetic, backend="sim", chip=chip).passed


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("name", "case"),
    [
        (BN, {"shape": (2, 3, 4, 5, 6), "dtype": "bf16"}),
        (BN, {"shape": (2, 3, 4, 5, 6), "dtype": "fp32", "repair": "inf"}),
        ("norm_multiply_dropout_backward", {"shape": (4, 64), "dtype": "bf16", "dropout_ratio": 0.5}),
    ],
)
def test_our_kernels_have_nothing_that_the_vendors_compiler_would_refuse(name, case, chip):
    operator = bn3dlab.operators.find(name)
    kernel = bn3dlab.backends.kernel_for(operator, operator.case(**case), "sim", chip)
    assert kernel.warnings(kernel.tiler.default) == []
