"""Accesses through raw pointers, and huge cases on addresses alone."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import bn3dlab
from bn3dlab.checks import addresses
from bn3dlab.core.errors import NotJudged

SOURCE = Path(__file__).with_name("addresses.asc")
FAULTS = re.findall(r"(?m)^    (k\w+),?$", SOURCE.read_text())
HUGE = (1100000, 4096)


def launch(case, config):
    fault = FAULTS.index(case.options["fault"])
    if case.dtype == "fp32":
        return {"entry": "by_pointer", "blocks": case.shape[0], "arguments": ["x", "y", np.array([fault], "u4")]}
    total = case.elements % 2**32 if case.options["narrow"] else case.elements
    share = -(-total // 32)
    return {"entry": "by_copy", "blocks": -(-total // share), "arguments": ["x", "y", total, share, fault]}


def kernel(inputs=lambda case, rng: {"x": rng.normal(size=case.shape).astype(case.numpy_dtype)}):
    return bn3dlab.Kernel(
        "addresses",
        SOURCE,
        inputs=inputs,
        golden=lambda x: {"y": np.abs(x)},
        launch=launch,
        options={"fault": FAULTS, "narrow": False},
        dtypes=["fp32", "fp16"],
        chips=["ascend910b"],
    )


def places(findings):
    lines = SOURCE.read_text().splitlines()
    assert {finding.file for finding in findings} <= {str(SOURCE)}
    return {(finding.kind, lines[finding.line - 1].partition("// ")[2]) for finding in findings}


def test_a_right_kernel_that_uses_pointers_passes_and_is_traced_with_its_values():
    assert bn3dlab.check(kernel(), shape=(4, 64)).passed
    ones = np.ones((4, 64), "f4")
    once, twice = (bn3dlab.trace(kernel(), shape=(4, 64), inputs={"x": x}) for x in (ones, -ones))
    assert once.run.reads_values and not once.findings and twice.time_us > once.time_us
    assert bn3dlab.trace(kernel(), shape=(4, 64)).outputs


@pytest.mark.parametrize(
    ("fault", "kind", "mark"),
    [
        ("kPastOutput", "out-of-bounds", "past output"),
        ("kPastBuffer", "out-of-bounds", "past buffer"),
        ("kSharedElement", "race", "shared element"),
        ("kUnwrittenOutput", "uninitialised", "unwritten output"),
        ("kUnwrittenBuffer", "uninitialised", "unwritten buffer"),
        ("kNoFlag", "race", "no flag"),
    ],
)
def test_a_wrong_access_through_a_pointer_is_a_finding_on_its_line(fault, kind, mark):
    with pytest.raises(bn3dlab.HazardError) as raised:
        bn3dlab.check(kernel(), shape=(4, 64), fault=fault)
    found = places(raised.value.findings)
    assert (kind, mark) in found and {own for own, _ in found} == {kind}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fault": "kUnsignedStart"}, {("overflow", "load"), ("overflow", "store"), ("race", "store")}),
        (
            {"fault": "kSignedStart"},
            {("overflow", "signed start"), ("out-of-bounds", "load")},
        ),
        ({"fault": "kLoadsWrap"}, {("overflow", "load")}),
        ({"fault": "kShortCount"}, {("unstored", "store")}),
        ({"fault": "kEndlessCount"}, {("overflow", "store")}),
        ({"fault": "kNoLoads"}, {("unread", "load")}),
        ({"narrow": True}, {("unstored", "store")}),
    ],
)
def test_a_huge_case_shows_what_wraps(options, expected):
    report = bn3dlab.check(kernel(), shape=HUGE, dtype="fp16", memory_limit=1000, **options)
    assert not report.passed and expected <= places(report.findings)
    assert ("overflow", "") not in places(report.findings)  # the hash


@pytest.mark.parametrize(
    ("fault", "said"), [("kNone", "It ran every block"), ("kByElement", "0 of 32 blocks"), ("kSteered", "may steer")]
)
def test_a_huge_case_with_no_wrong_address_is_not_judged(fault, said):
    with pytest.raises(NotJudged, match=said):
        bn3dlab.check(kernel(), shape=HUGE, dtype="fp16", fault=fault, memory_limit=1000)


def test_a_huge_case_is_traced_with_no_memory():
    run = bn3dlab.trace(kernel(), shape=(2**18, 4096), dtype="fp16", memory_limit=1000)
    assert not run.findings and run.run.launches[0].pipes["MTE3"].bytes == 2**31


def test_the_tensors_of_a_huge_case_are_learnt_from_small_ones():
    def inputs(case, rng):
        rows, columns = case.shape
        shapes = {"x": case.shape, "bits": (rows, -(-columns // 8)), "pairs": (2 * rows * columns + 1,), "k": (3,)}
        return {name: np.zeros(shape, "f2") for name, shape in shapes.items()}

    operator = kernel(inputs)
    case = operator.case((70001, 50003), "fp16")
    shapes = [spec.shape for spec in operator.inputs(case)]
    assert shapes == [(70001, 50003), (70001, 6251), (2 * 70001 * 50003 + 1,), (3,)]
    assert operator.size_of(case) == 2 * 70001 * 50003 + 1
    roots = kernel(lambda case, rng: {"x": np.zeros(math.isqrt(case.elements), "f2")})
    with pytest.raises(NotJudged, match="do not show the shapes"):
        roots.inputs(roots.case((70001, 50003), "fp16"))


def test_the_huge_shapes_pass_each_wrap_and_fit_the_card():
    operator = kernel()
    grown = addresses.shapes(operator, operator.case((48, 1000), "fp16"), "ascend910b")
    assert [int(math.log2(math.prod(shape))) for shape in grown] == [32, 32, 31, 30, 32, 32]
    assert [shape[1] for shape in grown[:4]] == [1000] * 4 and grown[4][0] == 48
    assert grown[5][0] > 48 and grown[5][1] > 1000
