"""`check`: its measures, its verdict beside the vendor's, and what it says of a wrong result."""

import numpy as np
import pytest
from norm_support import BACKWARD
from support import BN, DTYPES, chain, cli, cli_json, operands, python, units_off

import bn3dlab
from bn3dlab.checks import experiments

SHAPE = (2, 5, 4, 15, 17)


def ordinary(dtype="fp32", **options):
    return bn3dlab.make_inputs(BN, shape=SHAPE, dtype=dtype, **options)


def golden(inputs):
    grads, x, diff_scale, diff_offset, scale, mean, variance = operands(inputs, "NCDHW", np.float64)
    num, s = x.size / scale.size, np.sqrt(variance + float(np.float32(1e-4)))
    return (grads - diff_scale * (x - mean) / (num * s) - diff_offset / num) * scale / s


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_measures_are_those_of_a_direct_calculation(dtype):
    inputs = ordinary(dtype)
    y, right = chain(inputs), golden(inputs)
    y[1, 3, 2, 7, 9] *= 1.25
    report = bn3dlab.check(BN, tensors={**inputs, "y": y})
    measured, error = report.to_dict()["outputs"]["y"], abs(y.astype(float) - right)
    assert not report.passed and measured["over_limit"] == 1
    assert measured["max_units"] == pytest.approx(units_off(y, inputs))
    assert measured["max_absolute"] == pytest.approx(error.max())
    relative, vendor = error / (abs(right) + 1e-7), report.outputs["y"].standards.verdicts()["mere_mare"]
    assert (vendor["mere"], vendor["mare"]) == pytest.approx((relative.mean(), relative.max()))
    worst = report.outputs["y"].worst[0]
    assert (worst.index, worst.channel, worst.inputs["x"]) == ((1, 3, 2, 7, 9), 3, float(inputs["x"][1, 3, 2, 7, 9]))
    assert sum(step.share for step in report.steps["y"]) == pytest.approx(1)


def test_the_class_table():
    inputs = ordinary()
    inputs["grads"].flat[:2] = np.inf
    y = chain(inputs)
    y.flat[1:4] = np.nan
    confusion = bn3dlab.check(BN, tensors={**inputs, "y": y}).outputs["y"].confusion
    infinite = 1 if y.flat[0] > 0 else 2
    assert {at: n for at, n in np.ndenumerate(confusion) if n} == {
        (0, 0): y.size - 4,
        (0, 3): 2,
        (infinite, infinite): 1,
        (infinite, 3): 1,
    }


@pytest.mark.parametrize("backend", ["cpu", "sim"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_our_kernels_pass_l1(dtype, backend):
    for operator, case in [
        (BN, {"shape": (4, 16, 4, 28, 28)}),
        (BN, {"shape": (4, 16, 4, 28, 28), "arithmetic": "folded"}),
        (BACKWARD, {"shape": (256, 1024), "dropout_ratio": 0.1}),
    ]:
        report = bn3dlab.check(operator, dtype=dtype, backend=backend, **case)
        assert report.passed and report.vendor["L1"] and not report.diagnosis


@pytest.mark.parametrize("operator", [BN, BACKWARD])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_wrong_result_is_rejected_and_named(operator, dtype):
    table = experiments.standards_table(operator, dtype=dtype)
    right, wrong = table.iloc[0], table.iloc[1:]
    assert right.bn3dlab and not right.diagnosis
    assert len(wrong) >= 10 and not wrong.bn3dlab.any()
    assert [name for name, row in wrong.iterrows() if name not in row.diagnosis] == []
    if dtype != "fp32":
        assert wrong["L1"].any()


def unbiased(inputs):
    num = inputs["x"].size / inputs["scale"].size
    return chain({**inputs, "batch_variance": inputs["batch_variance"] * np.float32(num / (num - 1))})


def truncated(inputs):
    return (chain(inputs, dtype=np.float32).view(np.uint32) >> 16).astype(np.uint16)


def without_tail(inputs):
    y = chain(inputs)
    y.reshape(-1)[-24:] = 0
    return y


@pytest.mark.parametrize(
    ("dtype", "kernel", "word"),
    [
        ("fp32", unbiased, "unbiased"),
        ("fp32", lambda inputs: chain(inputs, epsilon=1e-5), "epsilon 1e-05"),
        ("fp16", lambda inputs: chain({**inputs, "diff_offset": inputs["diff_offset"] * 0}), "diff_offset"),
        ("bf16", truncated, "trunc"),
        ("fp32", without_tail, "tail"),
    ],
)
def test_a_users_own_mistake_is_named(dtype, kernel, word):
    inputs = ordinary(dtype)
    np.savez("dump.npz", **inputs, y=kernel(inputs))
    (named,) = cli_json("check", BN, "--tensors", "dump.npz", status=1)["diagnosis"]
    assert word in named["mistake"]


def test_cancellation_is_called_rounding_though_the_vendors_relative_error_fails():
    report = bn3dlab.check(BN, shape=SHAPE, distribution="cancellation")
    assert report.passed and not report.vendor["mere_mare"]
    assert "rounding" in report.conclusion and report.outputs["y"].worst_relative.condition > 1e4


def test_finite_inputs_that_overflow_on_the_way():
    data = {"grads": np.zeros((2, 1, 1, 1, 1), np.float32), "x": np.full((2, 1, 1, 1, 1), 3e38, np.float32)}
    given = {"diff_scale": 1, "diff_offset": 0, "scale": 1, "batch_mean": -3e38, "batch_variance": 3e38}
    np.savez("dump.npz", **data, **{name: np.float32([value]) for name, value in given.items()})
    assert cli_json("check", BN, "--tensors", "dump.npz", "--no-require-outputs")["passed"]
    done = cli("check", BN, "--tensors", "dump.npz", "--no-require-outputs", "--repair", "off")
    assert done.exit_code == 1 and "class mismatch" in done.stdout and "overflow: A1 in 2" in done.stdout


def test_sums_over_the_rows():
    growth = experiments.summation_growth(BACKWARD, rows=[100, 300_000]).iloc[-1]
    assert growth["one running sum"] > 64 > max(growth["pairwise"], growth["our kernel"])
    spread = experiments.merge_spread(BACKWARD, shape=(256, 64), runs=3).groupby(["merge", "channel"]).error_units
    assert spread.nunique().groupby("merge").max().to_dict() == {"ordered": 1, "atomic": 3}


def test_a_check_allocates_less_than_one_of_its_tensors():
    code = f"""
        import tracemalloc, numpy as np, bn3dlab
        inputs = bn3dlab.make_inputs("{BN}", shape=(20, 8, 8, 128, 128))
        np.savez("dump.npz", **inputs, y=bn3dlab.{BN}(**inputs))
        tracemalloc.start()
        assert bn3dlab.check("{BN}", tensors="dump.npz").passed
        print(tracemalloc.get_traced_memory()[1] / inputs["x"].nbytes)
    """
    assert float(python(code)) < 1


@pytest.mark.parametrize("wrong", [np.nan, 0])
def test_a_tiny_term_among_ordinary_ones_excuses_nothing(wrong):
    inputs = ordinary()
    inputs["diff_offset"][:] = 1e-37
    assert bn3dlab.check(BN, tensors={**inputs, "y": chain(inputs)}).passed
    assert not bn3dlab.check(BN, tensors={**inputs, "y": np.full(SHAPE, wrong, np.float32)}).passed

    inputs = bn3dlab.make_inputs(BACKWARD, shape=(64, 16))
    inputs["d_out"][7] = 1e-38
    assert bn3dlab.check(BACKWARD, tensors=inputs, require_outputs=False).passed
    assert not bn3dlab.check(
        BACKWARD, tensors={**inputs, "d_weight": np.full(16, wrong, np.float32)}, require_outputs=False
    ).passed


def test_a_flushed_step_is_excused_as_far_as_it_reaches():
    inputs = ordinary()
    for name, value in {"grads": 0, "diff_scale": 0, "diff_offset": 1e-37, "scale": 1e30}.items():
        inputs[name][:] = value
    flushed = bn3dlab.check(BN, tensors={**inputs, "y": np.zeros(SHAPE, np.float32)})
    assert flushed.passed and "10,200 of 10,200 elements" in str(flushed)
    assert not bn3dlab.check(BN, tensors={**inputs, "y": np.full(SHAPE, 1e-6, np.float32)}).passed


@pytest.mark.parametrize("arithmetic", ["chain", "folded"])
def test_the_ascend_kernels_own_underflows_are_within_their_reach(arithmetic):
    report = bn3dlab.check(BN, shape=(1, 2048, 1, 4, 4), distribution="extremes", arithmetic=arithmetic, backend="sim")
    assert report.passed and report.outputs["y"].underflow
