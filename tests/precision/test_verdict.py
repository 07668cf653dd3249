"""The check rejects broken kernels, and measures what an independent reference measures."""

import pytest
from support import BN, DTYPES, cli_json, edit, units_off

import bn3dlab


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "layout"), [((2, 3, 2, 200, 200), "NCDHW"), ((3, 9, 9, 9, 100), "NDHWC")])
def test_the_measure_matches_an_independent_one(dtype, shape, layout):
    case = {"shape": shape, "dtype": dtype, "layout": layout}
    inputs, verdict = bn3dlab.make_inputs(BN, **case), bn3dlab.check(BN, **case)
    errors = verdict.outputs["y"]
    assert verdict.passed
    assert errors.elements == errors.units_histogram.sum() == inputs["x"].size
    y = bn3dlab.bn3d_training_reduce_grad(**inputs, layout=layout)
    assert errors.max_units == pytest.approx(max(units_off(y, inputs, layout), 0), rel=1e-3)


@pytest.mark.parametrize(
    ("file", "old", "new", "options", "reason"),
    [
        ("arithmetic.h", "t1 - k[kOffset]", "t1", ["--dtype", "bf16"], "over the limit of 16"),
        (
            "arithmetic.h",
            "((x - k[kMean]) * k[kDiffScale]) * r",
            "(x - k[kMean]) * (k[kDiffScale] * r)",
            [],
            "differ from the bits",
        ),
        ("arithmetic.h", "r(1.0 / p.num)", "r(1.0 / (p.num - 1))", ["--arithmetic", "folded"], "over the limit of 4"),
        ("kernel.cpp", "count), count);", "count), 0);", [], "NaN"),
    ],
)
def test_a_planted_fault_fails(cpu_kernel, file, old, new, options, reason):
    edit(cpu_kernel / file, old, new)
    verdict = cli_json("check", BN, "--shape", "1,3,31,31,31", *options, status=1)
    assert verdict["passed"] is False
    assert reason in verdict["reason"]


def test_the_tuners_gate_rejects_a_cast_that_check_rejects(kernels):
    """Either neighbour of a tie is half an ULP off, so no limit on the error sees this."""
    norm, case = "norm_multiply_dropout_backward", {"shape": (512, 1024), "dtype": "fp16", "backend": "sim"}
    edit(kernels / "include/ascend_registers.h", "RoundMode::CAST_RINT", "RoundMode::CAST_ROUND")
    report = bn3dlab.check(norm, **case)
    assert "takes every tie away from zero" in report.reason
    with pytest.raises(bn3dlab.NoWinner) as caught:
        bn3dlab.tune(norm, **case, trials=1)
    assert caught.value.sweep.trials[0].reason == report.reason
