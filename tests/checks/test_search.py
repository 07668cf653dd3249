"""With no case named, `check` finds a small one that fails, or says what a pass has covered."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, cli_json

import bn3dlab

SOURCE = Path(__file__).with_name("magnitude.asc")
LOST_TAIL, CLAMP, SMALL_BUFFER, EMPTY, WRAP, SLOW = 1, 2, 3, 4, 5, 6
OP = """
import numpy as np
import bn3dlab


def launch(case, config):
    rows, columns = case.shape
    if rows == 7:
        raise ValueError("seven rows")
    tile = 2048 if columns > 3000 else 256
    if case.options["fault"] == 4:
        tile += 0 // rows  # empty
    arguments = ["x", "y", case.elements, tile, case.options["fault"]]
    return {"blocks": 4, "tiling_key": 1, "arguments": arguments}


OPERATOR = bn3dlab.Kernel(
    "magnitude",
    "magnitude.asc",
    "magnitude",
    inputs=lambda case, rng: {"x": rng.normal(size=case.shape).astype("f4")},
    golden=lambda x: {"y": np.abs(x)},
    launch=launch,
    options={"fault": 0},
    shapes=[(16, 256)],
)
""".replace('"magnitude.asc"', repr(str(SOURCE)))


def line_of(mark, text=None):
    return next(n for n, line in enumerate((text or SOURCE.read_text()).split("\n"), 1) if line.endswith(mark))


@pytest.fixture(autouse=True)
def op(tmp_path):
    (folder := tmp_path / "kernels/magnitude").mkdir(parents=True)
    Path("bn3dlab.toml").write_text("version = 1\n")
    (folder / "op.py").write_text(OP)
    return folder / "op.py"


def declare(op, keywords):
    op.write_text(OP.replace("    shapes=", f"    {keywords},\n    shapes="))


def search(fault=0, status=1, budget=60):
    return cli_json("check", "magnitude", "--fault", str(fault), "--budget", str(budget), status=status)


def test_a_pass_says_what_ran_and_what_never_did_and_repeats():
    first, second, other = (bn3dlab.check("magnitude", budget=40, seed=seed) for seed in (0, 0, 1))
    assert first.passed and first.cases_run == 40 and first.outputs["y"].elements == 16 * 256
    assert first.tried == second.tried != other.tried
    coverage = first.to_dict()["coverage"]
    assert (coverage["tiling_keys"], coverage["tiling_keys_not_run"]) == ([1], [99])
    (never,) = coverage["lines_not_run"].values()
    assert line_of("// never") in never and line_of("// store") not in never
    assert coverage["lines_run"] == coverage["lines"] - len(never)
    assert "}" not in {SOURCE.read_text().splitlines()[line - 1].strip() for _, line in first.coverage.lines}
    _, tried, lines, keys, *_ = str(first).splitlines()
    assert all(word in tried for word in ("ascend950", "fp32", "Sizes: ", "Values: ", "Lines run: "))
    assert lines.startswith("Never ran: ") and keys.endswith("Never ran: 99.") and "large_mean" in first.details()
    assert not Path("tuning_results/failing").exists()


@pytest.mark.parametrize(
    ("fault", "kind", "most_elements"),
    [
        (LOST_TAIL, "wrong-values", 300),
        (CLAMP, "wrong-values", 64),
        (SMALL_BUFFER, "out-of-bounds", 3001),
        (EMPTY, "tiling", 0),
    ],
)
def test_a_hidden_fault_is_found_once_on_a_small_case_that_its_command_shows(fault, kind, most_elements):
    named = cli("check", "magnitude", "--shape", "16,256", "--fault", str(fault))
    assert named.exit_code == 0 and "Only this case was tried" in named.stdout
    report = search(fault)
    (found,) = report["faults"]
    assert not report["passed"] and found["kind"] == kind and np.prod(found["case"]["shape"]) <= most_elements
    lines = {CLAMP: line_of("// store"), SMALL_BUFFER: line_of("// load"), EMPTY: line_of("# empty", OP)}
    assert found["line"] == lines.get(fault, found["line"]) and Path(found["file"]).is_file()
    assert found["chip"] == "ascend950"  # the first, since it fails on both
    again = cli_json(*shlex.split(found["command"])[1:], status=1)
    assert again["reason"] == found["reason"]


def test_a_failure_gives_a_wrong_value_beside_the_right_one():
    case = {"shape": (1, 4), "distribution": "negative"}
    (x,) = bn3dlab.make_inputs("magnitude", **case)["x"]
    report = bn3dlab.check("magnitude", **case, fault=CLAMP)
    at, expected = re.search(r"y\[0, (\d)\] is 100, where the reference is (.+)\.", str(report)).groups()
    assert np.float32(expected) == -x[int(at)]


def test_a_failing_case_is_kept_and_tried_first_within_what_is_pinned():
    (found,) = search(LOST_TAIL)["faults"]
    assert [each["case"] for each in search(LOST_TAIL, budget=1)["faults"]] == [found["case"]]
    assert bn3dlab.check("magnitude", budget=1).passed
    kept = Path("tuning_results/failing/magnitude.json")
    kept.write_text(json.dumps(json.loads(kept.read_text()) | {"version": 2}))
    with pytest.raises(bn3dlab.StoreError, match="format version 2"):
        bn3dlab.check("magnitude", budget=1)


def test_a_definition_says_which_shapes_and_values_it_supports(op):
    declare(op, "supports=lambda case: case.elements % 2048 == 0, distributions=['small']")
    for fault in (LOST_TAIL, CLAMP):
        report = search(fault, status=0, budget=30)
        assert report["cases_run"] > 10 and report["cases_refused"] > 10
    assert re.search("commonest refusal: .*does not support", bn3dlab.check("magnitude", budget=5).details())
    with pytest.raises(bn3dlab.InputError, match="does not support"):
        bn3dlab.check("magnitude", shape=(1, 3))


def test_a_tolerance_that_is_tighter_than_rounding_holds_on_large_cases_too(op):
    off_when_large = "np.abs(x) * (1 + 4e-7 * (x.size > 2**14))}, rtol=0, atol=0"
    op.write_text(OP.replace("np.abs(x)}", off_when_large))
    found, *_ = bn3dlab.check("magnitude", budget=20, chip="ascend950", distribution="ordinary").faults
    assert found.kind == "wrong-values" and found.trial.case.elements > 2**14


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('("f4")}', '("f4"), "weight": np.ones((case.shape[1],) * 2)}'),
        ("abs(x)", "abs(x) * np.ones((x.size,) * 2).max(initial=1)"),
    ],
    ids=["input", "golden"],
)
def test_an_input_or_a_golden_that_grows_with_a_square_does_not_end_the_search(op, old, new):
    op.write_text(OP.replace(old, new).replace("(16, 256)", "(2, 64)"))
    report = bn3dlab.check("magnitude", budget=10, chip="ascend950", memory_limit=500)
    assert report.passed and report.cases_run == 10 and (report.skipped > 0) == ("weight" not in new)


def test_a_kernel_that_lists_no_shape_is_searched_in_one_rank(op):
    two_axes = OP.replace("= case.shape\n", "= case.shape[0], case.shape[-1]\n").replace(
        "case.elements", "rows * columns"
    )
    op.write_text(two_axes.replace("shapes=[(16, 256)],", ""))
    report = bn3dlab.check("magnitude", budget=40, chip="ascend950")
    assert report.passed and {len(each.trial.case.shape) for each in report.tried} == {2}


def test_a_kernel_that_lists_no_chip_is_searched_on_each_for_which_it_builds(op):
    op.write_text(OP.replace("case.elements, tile,", "case.elements, 56 * 1024,"))  # 224 KiB
    (found,) = search(budget=20)["faults"]
    assert (found["kind"], found["chip"]) == ("capacity", "ascend910b")
    source = op.with_name("registers.asc")
    source.write_text(f"{SOURCE.read_text()}\nstatic_assert(__NPU_ARCH__ == 3510);\n")
    op.write_text(OP.replace(repr(str(SOURCE)), repr(source.name)))
    assert any("Not run on ascend910b" in note for note in search(status=0, budget=20)["notes"])


def test_named_cases_are_where_a_search_with_a_budget_starts():
    Path("cases.csv").write_text("shape,fault\n2x128,1\n")
    assert cli("check", "magnitude", "--cases", "cases.csv").exit_code == 0
    assert cli_json("check", "magnitude", "--cases", "cases.csv", "--budget", "20", status=1)["faults"]
    Path("cases.csv").write_text("shape,fault\n" + "".join(f"{n}x256,0\n" for n in range(1, 7)) + "3x100,1\n")
    assert cli_json("check", "magnitude", "--cases", "cases.csv", "--budget", "7", status=1)["faults"]
    assert bn3dlab.check("magnitude", shape=(2, 128), budget=1).case.shape == (2, 128)


def test_cases_that_are_skipped_hide_no_fault_of_the_tiling(op):
    text = OP.replace('astype("f4")}', 'astype("f4") + 0 // (case.shape[1] // 64)}')
    op.write_text(text.replace("tile = 2048 if", "0 // (64 <= columns != 65537)\n    tile = 2048 if"))
    (found,) = search(budget=30)["faults"]
    assert (found["kind"], found["case"]["shape"][1]) == ("tiling", 65537)


def test_axes_that_are_kept_equal_still_grow_huge(op):
    op.write_text(OP.replace("[(16, 256)]", "[(16, 16), (64, 64)]"))
    (found,) = search(WRAP)["faults"]
    rows, columns = found["case"]["shape"]
    assert rows == columns and rows * columns > 2**29


def test_an_axis_that_is_read_in_whole_groups_is_not_kept_equal_to_another(op):
    text = OP.replace("[(16, 256)]", "[(16, 16)]").replace(
        "np.abs(x)", "np.abs(x.reshape(len(x), -1, 8)).reshape(x.shape)"
    )
    op.write_text(text.replace("case.elements", "rows * min(columns // 8, rows) * 8"))
    (found,) = search(budget=30)["faults"]
    rows, columns = found["case"]["shape"]
    assert columns > 8 * rows


def test_a_tiling_that_never_ends_is_a_fault(op):
    op.write_text(OP.replace("tile += 0 // rows", "while not rows: pass"))
    (fault,) = bn3dlab.check("magnitude", fault=EMPTY, budget=60, timeout=2).faults
    assert fault.kind == "timeout" and fault.trial.case.shape[0] == 0


def test_a_large_case_that_runs_out_of_time_is_not_judged_and_stops_no_other(op):
    op.write_text(OP.replace("(16, 256)", "(2048, 1024)"))
    with pytest.raises(bn3dlab.NotJudged, match=r"hangs, or is only slow.*2048x1024") as caught:
        bn3dlab.check("magnitude", fault=SLOW, budget=40, timeout=3)
    report = caught.value.report
    assert not (report.passed or report.faults)
    assert report.cases_run > 20 and max(each.trial.case.elements for each in report.tried) < 300_000


def test_a_finding_that_follows_another_is_listed():
    (also,) = [note for note in search(SMALL_BUFFER)["notes"] if note.startswith("Also") and "out-of-bounds" in note]
    assert str(line_of("// store")) in also.split(": ")[-1].split(", ")


def test_a_shipped_operator_is_searched_on_its_cpu_kernel():
    report = bn3dlab.check("bn3d_training_reduce_grad", backend="cpu", dtype="fp32", budget=9)
    assert report.passed and len({tried.trial.case.shape for tried in report.tried}) > 4


@given(
    st.sampled_from(["small", "tiny", "large", "negative", "large_mean", "zero_row", "ties", "extremes", "masked"]),
    st.integers(0, 99),
)
def test_harder_values_keep_indices_and_positive_data(distribution, seed):
    def inputs(case, rng):
        return {"x": rng.uniform(0.5, 2, case.shape).astype("f2"), "index": rng.integers(9, size=case.shape)}

    kernel = bn3dlab.Kernel("positive", SOURCE, inputs=inputs, golden=lambda x: {"y": x}, launch=dict, dtypes=["fp16"])
    ordinary, hard = (
        bn3dlab.make_inputs(kernel, shape=(5, 9), seed=seed, distribution=name) for name in ("ordinary", distribution)
    )
    assert (hard["index"] == ordinary["index"]).all() and (hard["x"] > 0).all() and np.isfinite(hard["x"]).all()


def test_an_offset_that_wraps_is_found_on_addresses_alone():
    (found,) = search(WRAP, budget=80)["faults"]
    assert np.prod(found["case"]["shape"]) > 2**31
    assert [each["case"] for each in search(WRAP, budget=1)["faults"]] == [found["case"]]  # it was kept
    assert cli_json(*shlex.split(found["command"])[1:], status=1)["reason"] == found["reason"]
