"""check, tune and bench take the norm operators, and check rejects broken kernels."""

import pytest
from norm_support import BACKWARD, FORWARD, inputs_for, units_off
from support import cli, cli_json, edit, need

import bn3dlab


@pytest.mark.parametrize(("shape", "dtype", "ratio"), [((700, 333), "fp32", 0.2), ((3, 2, 40_001), "bf16", 0.0)])
def test_the_measure_matches_an_independent_one(shape, dtype, ratio):
    inputs = inputs_for(shape, dtype, ratio)
    gradients = bn3dlab.norm_multiply_dropout_backward(**inputs, dropout_ratio=ratio)
    verdict = bn3dlab.check(BACKWARD, shape=shape, dtype=dtype, dropout_ratio=ratio)
    assert verdict.passed
    assert [errors.elements for errors in verdict.outputs.values()] == [gradient.size for gradient in gradients]
    assert [errors.limit_units for errors in verdict.outputs.values()] == [32, 32, 64, 64]
    measured = {name: errors.max_units for name, errors in verdict.outputs.items()}
    assert measured == pytest.approx(units_off(gradients, inputs, ratio), rel=1e-3)


@pytest.mark.parametrize("operator", [BACKWARD, FORWARD])
@pytest.mark.parametrize(("shape", "ratio"), [("1000000,3", 0.1), ("7", 0), ("4,5,6", 1)])
def test_check_passes_our_kernels(operator, shape, ratio):
    verdict = cli_json("check", operator, "--shape", shape, "--dropout-ratio", ratio, "--eps", 0.5)
    assert (verdict["passed"], verdict["dropout_ratio"], verdict["eps"]) == (True, ratio, 0.5)


def test_a_layout_is_refused():
    done = cli("check", BACKWARD, "--shape", "4,8", "--layout", "NDHWC")
    assert done.exit_code == 2 and "Unknown layout 'NDHWC'" in done.stderr


def test_every_term_of_the_test_inputs_matters():
    inputs = inputs_for((64, 4096))
    w = inputs["d_out"] * inputs["u"] * inputs["weight"]
    h = (inputs["x"] - inputs["mean"][:, None]) / inputs["var"][:, None] ** 0.5
    assert abs(h.mean(1)).max() < 1e-5 and abs(h.var(1) - 1).max() < 1e-5
    assert min(abs(w.mean(1)).min(), abs((w * h).mean(1)).min()) > 0.15 * abs(w).mean()
    assert abs(inputs["bias"]).min() >= 0.5


@pytest.mark.parametrize(
    ("operator", "file", "old", "new", "output"),
    [
        (BACKWARD, "rows.h", "total_w / t_.columns", "total_w / (t_.columns - 1)", "d_x"),
        (BACKWARD, "rows.h", "total_wh += sum_wh.total()", "total_wh = sum_wh.total()", "d_x"),
        (BACKWARD, "rows.h", " + t_.eps", "", "d_u"),
        (BACKWARD, "kernel.cpp", "tile = 0; tile < w.tiles.count", "tile = 1; tile < w.tiles.count", "d_bias"),
        (BACKWARD, "../../include/dropout.h", "gathered >> (i & 7)", "gathered", "d_u"),
        (FORWARD, "kernel.cpp", "(value - mean) * (value - mean)", "value * value", "var"),
    ],
)
def test_a_planted_fault_fails(kernels, operator, file, old, new, output):
    edit(kernels / operator / "cpu" / file, old, new)
    verdict = cli_json("check", operator, "--shape", "300,1001", "--dtype", "bf16", "--dropout-ratio", 0.1, status=1)
    assert verdict["outputs"][output]["over_limit"] > 0


def test_every_trial_of_an_atomic_merge_is_right_after_the_timing_runs_before_it():
    report = cli_json("tune", BACKWARD, "--shape", "100,64", "--merge", "atomic", "--trials", 6)
    assert [trial["status"] for trial in report["trials"]] == ["ok"] * 6
    assert report["merge"] == "atomic"


@pytest.mark.slow
@pytest.mark.parametrize(("operator", "peer"), [(BACKWARD, "torch autograd"), (FORWARD, "torch eager")])
def test_bench_times_the_peers_with_dropout_on(operator, peer):
    need("Python.h")
    report = cli_json("bench", operator, "--shape", "16,64", "--dtype", "bf16", "--trials", 1, "--rounds", 1)
    assert [row["contender"] for row in report["rows"]] == ["bn3dlab", "bn3dlab untuned", "torch.compile", peer, "roof"]
    assert report["options"]["dropout_ratio"] == 0.1
