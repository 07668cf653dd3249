"""A verdict covers every chip and every row, and a time comes from the kernel's real path."""

import math
from pathlib import Path

import numpy as np
import pytest
from support import cli, cli_json

import bn3dlab

BOTH = ["ascend950", "ascend910b"]


def launch(case, config):
    if case.shape[1] % 8:
        raise ValueError("rows must be whole blocks")
    return {"blocks": 2, "arguments": ["x", "k", "y", *case.shape, case.options["fault"]]}


def count_up(**changes):
    definition = {
        "inputs": lambda case, rng: {
            "x": rng.normal(size=case.shape).astype("f4"),
            "k": np.full(case.shape[0], 3, "i4"),
        },
        "golden": lambda x, k: {"y": x + k[:, None]},
        "launch": launch,
        "options": {"fault": 0},
        "atol": 1e-5,
    }
    definition |= {"source": Path(__file__).with_name("count_up.asc"), "entry": "count_up"}
    return bn3dlab.Kernel("count_up", **definition | changes)


def test_auto_takes_the_emulator_where_nothing_else_can_run_and_says_so():
    kernel = count_up()
    for result in (bn3dlab.check(kernel, shape=(4, 64)), bn3dlab.tune(kernel, shape=(4, 64), trials=1)):
        assert result.backend == "sim" and "Ran on the emulator" in str(result)
    with pytest.raises(bn3dlab.BackendError, match='backend="sim"'):
        kernel(np.ones((4, 64), "f4"), np.ones(4, "i4"))


def test_an_operator_for_two_chips_is_checked_on_both():
    kernel = count_up(chips=BOTH)
    assert all(chip in str(bn3dlab.check(kernel, shape=(4, 64))) for chip in BOTH)
    assert bn3dlab.check(kernel, shape=(4, 64), fault=2, chip="ascend950").passed
    with pytest.raises(bn3dlab.HazardError) as caught:
        bn3dlab.check(kernel, shape=(4, 64), fault=2)
    assert caught.value.report.chip == "ascend910b"
    Path("cases.csv").write_text("shape,fault\n4x64,0\n4x64,2\n")
    rows = cli_json("check", "count_up", "--cases", "cases.csv", status=1)["cases"]
    assert [(row["chip"], row["passed"]) for row in rows] == [*zip(BOTH * 2, [True, True, True, False], strict=True)]


def test_a_row_that_cannot_be_judged_is_not_green_and_stops_no_other():
    def golden(x, k):
        return {"y": x + k[:, None] + np.zeros(3 if len(x) < 4 else 1)}

    kernel = count_up(golden=golden)
    Path("cases.csv").write_text("shape\n1x64\n2x64\n3x64\n4x64\n")
    done = cli("check", kernel.name, "--cases", "cases.csv")
    assert done.exit_code == 2 and done.stdout.count("NOT JUDGED.") == 3 and ": passed" in done.stdout
    Path("cases.csv").write_text("shape,fault\n1x64,0\n4x64,1\n4x63,0\n")
    done = cli("check", kernel.name, "--cases", "cases.csv")
    assert done.exit_code == 1 and "FAILED: 2 of 3 cases. NOT JUDGED: 1 of 3" in done.stdout


@pytest.mark.parametrize("function", [bn3dlab.trace, bn3dlab.explain])
def test_a_kernel_that_data_steer_is_never_timed_or_cleared_on_zeros(function):
    kernel, case = count_up(), {"shape": (8, 4096), "values": False}
    assert [finding.kind for finding in function(kernel, **case, fault=1).findings] == ["race"]
    on_zeros = bn3dlab.trace(kernel, **case, inputs={"k": np.zeros(8, "i4")}).time_us
    assert function(kernel, **case).time_us == bn3dlab.trace(kernel, shape=(8, 4096), values=True).time_us > on_zeros


def test_a_run_that_stores_nothing_has_no_time():
    kernel = count_up()
    assert math.isnan(bn3dlab.trace(kernel, shape=(4, 64), fault=3).time_us)
    run = bn3dlab.explain(kernel, shape=(4, 64), fault=3)
    assert [finding.kind for finding in run.findings] == ["no-store"] and "µs" not in run.details()


def test_a_runs_warnings_are_shown_and_fail_nothing():
    kernel, case = count_up(), {"shape": (4, 64), "fault": 4}
    report, run = bn3dlab.check(kernel, **case), bn3dlab.trace(kernel, **case)
    assert report.passed and not run.findings
    for result in (report, run):
        warnings = result.to_dict()["warnings"]
        assert sorted(each["kind"] for each in warnings) == ["empty-copy", "overread", "scalar-order"]
        assert all(f"count_up.asc:{each['line']}: warning: " in result.details() for each in warnings)
    assert str(report).splitlines()[2:] == [*map(str, report.warnings)]
    assert not bn3dlab.check(kernel, shape=(4, 64)).warnings


def test_never_written_padding_may_pass_through_the_workspace_but_not_into_a_result():
    kernel = bn3dlab.Kernel(
        "relay",
        Path(__file__).with_name("relay.asc"),
        "relay",
        inputs=lambda case, rng: {"x": rng.normal(size=8).astype("f4")},
        golden=lambda x, sent: {"y": x[:sent]},
        launch=lambda case, config: {
            "blocks": 1,
            "workspace": 32,
            "arguments": ["x", "y", "workspace", case.options["sent"]],
        },
        options={"sent": 5},
    )
    assert bn3dlab.check(kernel, shape=(8,), chip="ascend950").passed
    with pytest.raises(bn3dlab.HazardError, match=r"relay.asc:23: uninitialised.* unwritten bytes of the workspace"):
        bn3dlab.check(kernel, shape=(8,), chip="ascend950", sent=6)


def test_an_entry_may_have_the_name_of_a_function_of_the_hosts():
    text = Path(__file__).with_name("count_up.asc").read_text()
    Path("pow.asc").write_text(text.replace("void count_up(", "__attribute__((noinline)) void pow("))
    kernel = count_up(source="pow.asc", entry="pow")
    assert bn3dlab.check(kernel, shape=(4, 64), chip="ascend950").passed
