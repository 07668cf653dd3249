"""A verdict says what it rests on, and rounding is judged alike under every kind of tolerance."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from own_kernels import kernel

import bn3dlab
from bn3dlab.core.errors import NotJudged
from bn3dlab.operators.testcases import Slot
from bn3dlab.operators.tolerance import Closeness
from bn3dlab.precision.comparison import cast_ties_away, cast_truncated

BF16 = ml_dtypes.bfloat16


def normal(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def judged(golden, inputs, outputs, project=False, **keywords):
    """Checks a dump. With `project`, it is held to a project's default tolerance."""
    first = next(iter(inputs.values()))
    dtype = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}[first.dtype.name]
    operator = kernel("row_sum", inputs=lambda case, rng: inputs, golden=golden, dtypes=[dtype], **keywords)
    if project:
        run, slots = operator._run_golden, {name: Slot(array.shape, dtype) for name, array in outputs.items()}
        operator._run_golden = lambda *given: replace(run(*given), tolerance=Closeness(slots, {}, inputs))
    return bn3dlab.check(operator, tensors=inputs | outputs, shape=first.shape, dtype=dtype)


def directed(values, dtype, outward):
    inner = cast_truncated(values, dtype)
    return (inner.view("u2") + (outward & (inner != values))).view(dtype)


CASTS = {
    "ties away from zero": cast_ties_away,
    "truncation": cast_truncated,
    "rounding down": lambda values, dtype: directed(values, dtype, values < 0),
    "rounding up": lambda values, dtype: directed(values, dtype, values > 0),
}


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("tolerance", [{}, {"rtol": 0.05, "atol": 0.05}, {"standard": "mixed"}, {"project": True}])
def test_a_biased_cast_fails_by_name_under_any_tolerance(dtype, tolerance):
    inputs = {"x": normal(16, 128, dtype=dtype), "z": normal(16, 128, dtype=dtype, seed=1)}
    wide = 1.5 * inputs["x"].astype("f4") + inputs["z"].astype("f4")

    def check(y):
        return judged(lambda x, z: {"y": 1.5 * x + z}, inputs, {"y": y}, **tolerance)

    assert check(wide.astype(dtype)).conclusion.startswith("No sign of a bug")
    for name, cast in CASTS.items():
        report = check(cast(wide, dtype))
        assert not report.passed and list(report.diagnosis) == [name] and "the cast" in report.reason


def test_right_casts_raise_no_alarm():
    x, z = normal(32, 256, dtype=BF16), normal(32, 256, dtype=BF16, seed=1)
    inputs, wide = {"x": x, "z": z}, 1.5 * x.astype("f4") + z.astype("f4")
    for cast in (cast_ties_away, cast_truncated):  # the golden's own way
        assert judged(lambda x, z, cast=cast: {"y": cast(1.5 * x + z, BF16)}, inputs, {"y": cast(wide, BF16)}).passed
    in_16_bits = (x * BF16(1.5)).astype(BF16) + z
    report = judged(lambda x, z: {"y": 1.5 * x + z}, inputs, {"y": in_16_bits}, rtol=0.02, atol=0.02)
    assert report.passed and "rounding cannot explain" in report.conclusion
    ones = np.ones((8, 64), BF16)  # one tie, many times
    assert judged(lambda x: {"y": x + 2**-8}, {"x": ones}, {"y": ones + BF16(2**-7)}).passed


def test_a_golden_that_rounds_its_own_result():
    x = normal(64, 1024, dtype="f2")
    wide = x.astype("f4")
    y = np.nextafter(np.exp(wide), np.float32(0)).astype("f2")
    assert judged(lambda x: {"y": np.exp(x).astype("f2")}, {"x": x}, {"y": y}).passed
    report = judged(lambda x: {"y": (1.5 * x).astype("f2")}, {"x": x}, {"y": cast_ties_away(1.5 * wide, "f2")})
    assert list(report.diagnosis) == ["ties away from zero"]


@pytest.mark.parametrize("tolerance", [{"rtol": 0.01}, {"project": True}])
def test_units_do_not_depend_on_the_tolerance(tolerance):
    x = normal(8, 1024)
    y = 1 / np.sqrt((x * x).sum(1) / 1023)
    plain, lax = (
        judged(lambda x: {"y": 1 / np.sqrt((x * x).mean(1))}, {"x": x}, {"y": y}, **each) for each in ({}, tolerance)
    )
    assert lax.passed and not plain.passed
    assert lax.outputs["y"].worst[0].units == plain.outputs["y"].worst[0].units
    assert lax.outputs["y"].worst[0].condition < 8
    assert "rounding cannot explain" in lax.headline and "No sign of a bug" not in lax.details()


def test_a_pass_is_two_lines_and_a_doubt_has_its_own():
    x = normal(4, 64)
    plain = judged(lambda x: {"y": 2 * x}, {"x": x}, {"y": 2 * x})
    zeros = judged(lambda x: {"y": 0 * x}, {"x": x}, {"y": 0 * x})
    first, second = str(plain).splitlines()
    assert "4x64 fp32" in first and second.startswith("No sign of a bug")
    assert "The vendor's standards: " in plain.details()
    assert str(zeros).splitlines()[2].startswith("The reference of y is all zeros")


def test_a_projects_golden_that_works_in_16_bits_explains_a_kernel_that_does_so_too():
    inputs = {"x": normal(8, 256, dtype=BF16), "z": normal(8, 256, dtype=BF16, seed=1)}
    x, z = inputs.values()

    def conclusion(own, y):
        operator = kernel("row_sum", inputs=lambda *_: inputs, golden=lambda x, z: {"y": x * z * z}, dtypes=["bf16"])
        run, tolerance = operator._run_golden, Closeness({"y": Slot(x.shape, "bf16")}, {}, inputs)
        operator._run_golden = lambda *given: replace(run(*given), answers={"y": own.ravel()}, tolerance=tolerance)
        return bn3dlab.check(operator, tensors=inputs | {"y": y}, shape=x.shape, dtype="bf16").conclusion

    assert "golden rounds to 16 bits" in conclusion(x * z * z, x * z * z)
    assert "rounding cannot explain" in conclusion(x * z * z, z * z * x)
    assert "rounding cannot explain" in conclusion((x.astype("f4") * z * z).astype(BF16), x * z * z)


def test_a_few_elements_may_round_otherwise_than_a_golden_that_works_in_16_bits():
    inputs = {"x": normal(64, 256, dtype=np.float16), "z": normal(64, 256, dtype=np.float16, seed=1)}
    x, z = inputs.values()
    own = (x * z * z).astype("f4")

    def passes(y):
        operator = kernel("row_sum", inputs=lambda *_: inputs, golden=lambda x, z: {"y": x * z * z}, dtypes=["fp32"])
        run, tolerance = (
            operator._run_golden,
            Closeness({"y": Slot(x.shape, "fp32", tolerance=(1e-4, 0.01))}, {}, inputs),
        )
        operator._run_golden = lambda *given: replace(run(*given), answers={"y": own.ravel()}, tolerance=tolerance)
        return bn3dlab.check(operator, tensors=inputs | {"y": y.astype("f4")}, shape=x.shape, dtype="fp32").passed

    first_row = np.arange(64)[:, None] == 0
    assert passes(np.where(first_row, z * z * x, own))
    assert not passes(z * z * x)  # more than the project's share
    assert not passes(np.where(first_row & (np.arange(256) < 8), own * 1.01, own))


def test_a_result_that_is_rounded_once_meets_a_golden_that_rounds_twice():
    inputs = {"x": normal(8, 256, dtype=BF16), "z": normal(8, 256, dtype=BF16, seed=1)}
    x, z = inputs.values()
    operator = kernel("row_sum", inputs=lambda *_: inputs, golden=lambda x, z: {"y": x * z * z}, dtypes=["bf16"])
    run, tolerance = operator._run_golden, Closeness({"y": Slot(x.shape, "bf16", tolerance=(5e-4, 5e-4))}, {}, inputs)
    operator._run_golden = lambda *given: replace(run(*given), answers={"y": (x * z * z).ravel()}, tolerance=tolerance)

    def passes(y):
        return bn3dlab.check(operator, tensors=inputs | {"y": y}, shape=x.shape, dtype="bf16").passed

    assert passes((x.astype("f4") * z * z).astype(BF16))
    assert not passes(z * z * x)


def test_a_tolerance_that_rejects_rounding_says_so():
    x, z = normal(64, 512), normal(64, 512, seed=1)
    report = judged(lambda x, z: {"y": 1.7 * x + z}, {"x": x, "z": z}, {"y": 1.7 * x + z}, rtol=1e-6)
    assert not report.passed and report.conclusion.startswith("The errors are rounding")


def test_mere_mare_has_a_rule_for_small_values():
    x = np.float16([[1e-3, 0.5, 1.0, 2.0]] * 4)
    y = (x.astype("f8") ** 2 / 7).astype("f2")
    report = judged(lambda x: {"y": x * x / 7}, {"x": x}, {"y": y}, standard="mere_mare")
    assert report.passed and "is rounding" in report.conclusion
    y[:, 0] = 0
    assert not judged(lambda x: {"y": x * x / 7}, {"x": x}, {"y": y}, standard="mere_mare").passed


def test_nothing_finite_is_no_pass():
    x = normal(4, 64)
    nan = np.full(4, np.nan, "f4")
    with pytest.raises(NotJudged, match="nothing finite was compared in y"):
        judged(lambda x: {"y": np.log(x).mean(1)}, {"x": x}, {"y": nan})
    assert not judged(lambda x: {"y": np.log(x).mean(1)}, {"x": x}, {"y": np.zeros(4, "f4")}).passed
    with pytest.raises(NotJudged, match="in y"):
        judged(lambda x: {"y": np.log(x).mean(1), "twice": 2 * x}, {"x": x}, {"y": nan, "twice": 2 * x})
    x[:, 0] = np.nan
    report = judged(lambda x: {"y": x.mean(1), "twice": 2 * x}, {"x": x}, {"y": nan, "twice": 2 * x})
    assert report.passed and "Nothing finite was compared in y" in str(report)
    assert "is all zeros" in str(judged(lambda x: {"y": 0 * x}, {"x": x}, {"y": 0 * x}))


@pytest.mark.parametrize("terms", [3000, 16384])
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
def test_a_long_sum_may_be_added_in_turn_but_may_lose_nothing(terms, draw):
    drawn = getattr(np.random.default_rng(0), draw)
    w, x = drawn((terms, 16), "f4"), drawn(terms, "f4")

    def product(terms):
        return judged(lambda x, w: {"y": x @ w}, {"w": w, "x": x}, {"y": terms.cumsum(0)[-1]}).passed

    def mean_square(squares, count):
        return judged(lambda x: {"y": (x * x).mean(1)}, {"x": x[None]}, {"y": squares.cumsum()[-1:] / count}).passed

    assert product(x[:, None] * w) and not product((x[:, None] * w)[:-1])
    assert mean_square(x * x, terms) and not mean_square(x * x, terms - 1)


def test_a_verdict_names_its_chip_and_options_and_claims_nothing_without_a_golden():
    x = normal(4, 64)
    report = judged(lambda x, alpha: {"y": alpha * x}, {"x": x}, {"y": 2 * x}, options={"alpha": 2.0})
    assert "alpha=2.0 on dump" in report.headline and "2.0 for ascend950" in replace(report, chip="ascend950").headline
    assert (report.to_dict()["chip"], report.to_dict()["options"]) == (None, {"alpha": 2.0})
    report.operator.unproven = "It has no golden."
    assert not report.vendor and not report.to_dict()["outputs"]["y"]["vendor"]
    assert "passed" not in report.details() and "No sign" not in report.details()


def test_an_output_that_stays_blank_is_told_how_to_declare_that():
    x = normal(4, 64)
    assert 'unwritten=["y"]' in str(judged(lambda x: {"y": 2 * x}, {"x": x}, {"y": x * np.nan}))


def test_a_comparison_in_fp32_meets_a_golden_that_compares_in_16_bits():
    inputs = {"x": normal(64, 256, dtype=BF16), "z": normal(64, 256, dtype=BF16, seed=1)}
    x, z = inputs.values()
    operator = kernel("row_sum", inputs=lambda *_: inputs, golden=lambda x, z: {"y": x * z >= 0.3125}, dtypes=["bf16"])
    own, exact = x * z >= 0.3125, x.astype("f4") * z >= 0.3125
    run, tolerance = operator._run_golden, Closeness({"y": Slot(x.shape, "bool")}, {}, inputs)
    operator._run_golden = lambda *given: replace(run(*given), answers={"y": own.ravel()}, tolerance=tolerance)

    def passes(y):
        return bn3dlab.check(operator, tensors=inputs | {"y": y}, shape=x.shape, dtype="bf16").passed

    assert (own != exact).any() and passes(exact) and passes(own)
    assert not passes(x.astype("f4") * z >= 0.315)
