"""bn3dlab.Kernel: the verdict on right and wrong twins, and the whole loop."""

import json
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from own_kernels import DEFINITIONS, SHAPE, kernel
from support import cli, cli_json, edit

import bn3dlab
from bn3dlab import plots

SIM = {"shape": SHAPE, "backend": "sim", "progress": False}
each_kernel = pytest.mark.parametrize("name", DEFINITIONS)


@each_kernel
@pytest.mark.parametrize("chip", ["ascend950", "ascend910b"])
def test_a_right_kernel_passes(name, chip):
    for seed, shape in enumerate([SHAPE, (300, 1024), (1, 8)]):
        report = bn3dlab.check(kernel(name), shape=shape, backend="sim", chip=chip, seed=seed)
        assert report.passed, report


@each_kernel
@pytest.mark.parametrize("fault", ["kSkippedRow", "kHalfIntermediate", "kOwn"])
def test_a_wrong_twin_fails(name, fault):
    assert not bn3dlab.check(kernel(name, fault), **SIM).passed


@each_kernel
def test_a_missing_flag_fails_although_the_values_are_right(name):
    with pytest.raises(bn3dlab.HazardError, match=r"common\.h:\d+: race") as caught:
        bn3dlab.check(kernel(name, "kMissingFlag"), **SIM)
    report = caught.value.report
    assert not report.passed and not any(errors.faults() for errors in report.outputs.values())


def test_other_right_arithmetic_passes():
    def one_sign(case, rng):
        return {"x": rng.uniform(0, 1, case.shape).astype("f4")}

    for changes in ({}, {"inputs": one_sign}):
        assert bn3dlab.check(kernel("row_sum", "kOtherOrder", **changes), shape=(64, 4096), backend="sim").passed
    assert bn3dlab.check(kernel("softmax"), **SIM, config={"RECIPROCAL": True}, temperature=0.05).passed


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_template_follows_the_dtype(dtype):
    assert bn3dlab.check(kernel("softmax"), **SIM, dtype=dtype).passed
    assert not bn3dlab.check(kernel("softmax", "kHalfIntermediate"), **SIM, dtype=dtype).passed


@pytest.mark.parametrize(
    ("tolerance", "passes"),
    [
        ({"rtol": 1e-3, "atol": 1e-4}, True),
        ({"rtol": 1e-5}, False),
        ({"atol": {"y": 1e-5}}, False),
        ({"standard": "mixed"}, False),
    ],
)
def test_a_given_tolerance_takes_the_limits_place(tolerance, passes):
    assert bn3dlab.check(kernel("row_scale", "kHalfIntermediate", **tolerance), **SIM).passed == passes
    assert not bn3dlab.check(kernel("row_scale", "kOwn", **tolerance), **SIM).passed


def test_a_vendors_standard_decides_and_leaves_integers_exact():
    assert bn3dlab.check(kernel("softmax", "kHalfIntermediate", standard="mixed"), **SIM).passed
    assert bn3dlab.check(kernel("softmax", standard="L1"), **SIM).passed
    assert not bn3dlab.check(kernel("quantise", "kOwn", atol=2), **SIM).passed
    assert bn3dlab.check(kernel("quantise", "kOwn", atol={"q": 1}), **SIM).passed


def test_an_unwritten_integer_is_outside_a_small_atol():
    def inputs(case, rng):
        return {"x": np.zeros(case.shape, "f4"), "offset": np.zeros(case.shape[1], np.int32)}

    assert not bn3dlab.check(kernel("quantise", "kSkippedRow", inputs=inputs, atol={"q": 1}), **SIM).passed


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on it")
def test_an_integer_division_by_zero_is_a_finding():
    _, source = bn3dlab.new("mine")
    edit(source, "Muls(sum, sum, alpha, count);", "Muls(sum, sum, alpha, count / GetBlockIdx());")
    for _ in range(2):
        with pytest.raises(bn3dlab.HazardError, match="divides an integer by zero") as raised:
            bn3dlab.check("mine", **SIM)
        (finding,) = raised.value.report.findings
        assert source.samefile(finding.file) and f"{finding.file}:{finding.line}: " in str(raised.value)
        assert "__global__" in source.read_text().split("\n")[finding.line - 1]


def test_a_direct_call():
    x, k = np.arange(24, dtype="f4").reshape(3, 8), np.float32([1, 2, 3])
    row_scale = kernel("row_scale")
    np.testing.assert_array_equal(row_scale(k=k, x=x, backend="sim"), x * k[:, None])
    y = row_scale(torch.tensor(x), torch.tensor(k), backend="sim", chip="ascend910b", config={"cores": 2})
    assert torch.equal(y, torch.tensor(x * k[:, None]))
    for arguments, message in [((x, k[:2]), r"k has shape \(2,\); expected \(3,\)"), ((x,), "takes x, k")]:
        with pytest.raises(ValueError, match=message):
            row_scale(*arguments, backend="sim")
    with pytest.raises(bn3dlab.BackendError, match='backend="sim"'):
        row_scale(x, k)

    state = np.full((8, 3), 8, "f4").T
    results = kernel("decay")(state, x, keep=0.5, backend="sim")
    assert results.state is state
    np.testing.assert_array_equal([state, results.change], [x / 2 + 4, x / 2 - 4])


def test_the_gate_stores_each_twin_with_its_reason():
    faults = ["kNone", "kSkippedRow", "kMissingFlag", "kHalfIntermediate", "kOwn"]
    sweep = bn3dlab.tune(kernel("decay", knobs={"cores": [4, 8], "FAULT": faults}), **SIM, trials=99)
    expected = dict(zip(faults, ["ok", "wrong", "hazard", "wrong", "wrong"], strict=True))
    assert [trial.status for trial in sweep.trials] == [expected[trial.config["FAULT"]] for trial in sweep.trials]
    assert (len(sweep.trials), sweep.best.config) == (10, {"cores": 8, "FAULT": "kNone"})
    assert any("wrote to its input x" in trial.reason for trial in sweep.trials)


def test_the_whole_loop():
    column_sum = kernel("column_sum", peers={"numpy": lambda x: x.sum(0)})
    sweep = bn3dlab.tune(column_sum, **SIM, trials=3, results="before")
    assert [(trial.config["cores"], trial.status) for trial in sweep.trials] == [
        (8, "ok"),
        (24, "ok"),
        (1, "infeasible"),
    ]
    assert "one part needs no merge" in sweep.trials[-1].reason

    Path("cases.csv").write_text("shape\n37x200\n600x64\n")
    assert bn3dlab.tune_cases(column_sum, "cases.csv", backend="sim", progress=False).passed
    assert bn3dlab.check_cases(column_sum, "cases.csv", backend="sim").passed
    assert not bn3dlab.check_cases(kernel("column_sum", "kOwn"), "cases.csv", backend="sim").passed
    assert [row.status for row in bn3dlab.compare("before", "tuning_results").rows] == ["same", "new"]

    trace = bn3dlab.trace(column_sum, shape=SHAPE)
    assert (trace.config, trace.time_us) == (sweep.best.config, sweep.best.time_us)
    benchmark = bn3dlab.bench(column_sum, shapes=[SHAPE], backend="sim", rounds=1, progress=False)
    rows = {row["contender"]: row for row in benchmark.rows}
    read_rate = bn3dlab.emulator.in_force("ascend950")["gm_bytes_per_us"]  # fitted, so it moves with the model
    assert rows["roof"]["time_us"] == pytest.approx(37 * 200 * 4 / read_rate + 200 * 4 / 5.2e6)
    assert rows["numpy (measured on the host)"]["time_source"] == "measured"
    assert list(benchmark.speedups()) == ["bn3dlab untuned", "roof"]

    report = bn3dlab.check(column_sum, **SIM)
    figures = [plot(sweep) for plot in (plots.history, plots.importance, plots.knob_map, plots.winner)]
    figures += [plot(report) for plot in (plots.errors, plots.error_by_channel, plots.error_against_conditioning)]
    figures += [plots.step_shares(report), plots.class_tables({"a": report}), plots.throughput(benchmark)]
    figures += [plots.tiling(trace), plots.ub_budget({"a": trace}), plots.timeline({"a": trace})]
    for figure in figures:
        figure.savefig("figure.png", dpi=20)
        assert figure.axes[0].has_data() or figure.axes[0].texts


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("column_sum", "t->parts - (FAULT == kOwn)", "t->parts - 1"),
        ("quantise", "1 / step", "1.001f / step"),
        ("decay", "!Skips(row)", "row"),
    ],
)
def test_an_export_checks_itself(name, old, new):
    operator = kernel(name)
    for shape in (SHAPE, (9, 64)):
        bn3dlab.tune(operator, shape=shape, backend="sim", chip="ascend910b", trials=2, progress=False)
    (exported,) = bn3dlab.export(operator, out="out").kernels
    folder = Path("out", exported["folder"]).rename("elsewhere")
    emulate = ["emulate", folder / "main.asc", "--chip", "ascend910b"]
    assert cli_json(*emulate)["stdout"].endswith("PASSED: 2 of 2 cases are correct\n")
    edit(folder / f"kernel/{name}.asc", old, new)
    assert cli_json(*emulate, status=1)["stdout"].endswith("FAILED: 0 of 2 cases are correct\n")


def test_a_dump_of_an_own_kernel():
    operator = kernel("decay")
    inputs = bn3dlab.make_inputs(operator, shape=(4, 16))
    state, change = operator(inputs["state"].copy(), inputs["x"], keep=0.5, backend="sim")
    np.savez("dump.npz", **inputs, output_state=state, change=change, keep=0.5)
    assert bn3dlab.check(operator, tensors="dump.npz").passed
    assert not bn3dlab.check(operator, tensors="dump.npz", keep=0.75).passed


def test_a_million_points_are_not_listed():
    def launch(case, config):
        with open("launches.log", "a") as log:
            log.write(".")
        if config["a"] % 2:
            raise ValueError("odd")
        return {"blocks": 1 + (config["a"] + config["b"] + config["c"]) % 40, "arguments": ["x", "k", "y", *case.shape]}

    wide = kernel("row_scale", launch=launch, knobs={"a": range(100), "b": range(10), "c": range(1000)})
    first = bn3dlab.tune(wide, **SIM, trials=10)
    sweep = bn3dlab.tune(wide, **SIM, trials=14)
    assert (sweep.space_size, sweep.trials[:10]) == (10**6, first.trials)
    assert len({json.dumps(trial.config) for trial in sweep.trials if trial.status == "ok"}) == 14
    assert sweep.best.time_us < sweep.default.time_us / 2
    assert Path("launches.log").stat().st_size < 10_000


@pytest.mark.parametrize("chip", ["ascend950", "ascend910b"])
def test_new_writes_a_kernel_that_passes_and_tunes(chip):
    assert [Path(file).name for file in cli_json("new", "mine")["written"]] == ["op.py", "mine.asc"]
    sim = ["--backend", "sim", "--chip", chip]
    for dtype in ("fp32", "fp16", "bf16"):
        assert cli_json("check", "mine", "--shape", "3,5,701", "--dtype", dtype, "--alpha", -2, *sim)["alpha"] == -2
    sweep = cli_json("tune", "mine", "--shape", "64,512", "--trials", 5, *sim)
    assert [trial["status"] for trial in sweep["trials"]] == ["ok"] * 5
    ones = np.ones(9, "f4")
    np.testing.assert_array_equal(bn3dlab.mine(ones, z=ones, backend="sim", chip=chip), 2.5 * ones)
    for arguments, message in [
        (["new", "mine"], "taken"),
        (["new", "../x"], "letters"),
        (["check", "mine", "--shape", "9", "--backend", "cpu"], "the sim back end"),
    ]:
        done = cli(*arguments)
        assert done.exit_code == 2 and message in done.stderr


def test_a_kernel_with_no_knobs_has_its_one_configuration_as_the_winner():
    fixed = kernel(
        "row_scale", knobs={}, launch=lambda case, config: {"blocks": 8, "arguments": ["x", "k", "y", *case.shape]}
    )
    sweep = bn3dlab.tune(fixed, shape=SHAPE, backend="sim", trials=3)
    assert sweep.best.config == {} and sweep.best.time_us == sweep.default.time_us > 0
