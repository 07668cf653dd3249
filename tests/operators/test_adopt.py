"""Operator projects in both of the vendor's forms, from `adopt` to a verdict."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BN, ROOT, cli, cli_json, edit

import bn3dlab

HEADER = "testcase_name,input_shapes,input_dtypes,output_shapes,output_dtypes,input_data_ranges,precision_tolerances"
SIM = ["--backend", "sim"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.getbasetemp() / "projects" / "the user's"


@pytest.fixture
def projects(home):
    """Always at one path, so that the builds of what a test leaves unedited are shared."""
    shutil.rmtree(home, ignore_errors=True)
    return Path(shutil.copytree(ROOT / "tests/projects", home))


@pytest.fixture
def gain(projects):
    bn3dlab.adopt(folder := projects / "repository/norm/row_gain")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def one_row(ranges="", tolerance="", atol=""):
    row = f'r,"((70, 300), (300,))","(\'float32\',)","((70, 300),)","(\'float32\',)","{ranges}","{tolerance}",{atol}'
    Path("one.csv").write_text(f"{HEADER},absolute_precision\n{row}\n")
    return bn3dlab.check_cases("row_gain", "one.csv", backend="sim")


def test_a_project_is_right_on_its_own_cases_and_stays_as_it_was(projects):
    before = contents(projects)
    adoption = cli_json("adopt", projects / "repository/norm/row_gain")
    assert {chip: kernel["auto_sync"] for chip, kernel in adoption["kernels"].items()} == {
        "ascend950": True,
        "ascend910b": False,
    }
    checked = cli_json("check", "row_gain", "--cases", adoption["cases"]["own"], *SIM)
    assert [case["testcase"]["testcase_name"] for case in checked["cases"]] == ["plain", "biased", "inferred", "empty"]
    assert checked["passed"] and checked["cases"][2]["outputs"]["y"]["elements"] == 34
    assert contents(projects) == before and [path.name for path in Path("kernels/row_gain").iterdir()] == ["op.py"]
    small = cli_json("check", "row_gain", "--cases", "own", "--max-elements", 1000, *SIM)
    assert (len(small["cases"]), len(small["skipped"])) == (3, 1)
    assert "--name" in cli("adopt", projects / "repository/norm/row_gain").output


def test_a_shape_takes_its_other_tensors_from_the_cases(gain):
    traced = bn3dlab.trace("row_gain", shape=(5, 40), dtype="fp32", alpha=2.0, values=True)
    inputs = bn3dlab.make_inputs("row_gain", shape=(5, 40), dtype="fp32", alpha=2.0)
    np.testing.assert_array_equal(traced.outputs["y"], inputs["x"] * inputs["gain"] * 2)
    assert traced.tiling["cores"] == 5 and not traced.findings
    assert bn3dlab.check("row_gain", tensors={**inputs, **traced.outputs}, alpha=2.0).passed
    assert not bn3dlab.check("row_gain", tensors={**inputs, **traced.outputs}, alpha=2.1).passed
    refused = cli("check", "row_gain", "--shape", "40", *SIM)
    assert refused.exit_code == 2 and "refuses this case" in refused.output


def test_trace_explains_a_project_and_tries_its_knobs(gain):
    why = cli_json("trace", "row_gain", "--shape", "4096,512", "--dtype", "fp32", "--config", '{"cores": 2}')
    first = why["advice"][0]
    assert (first["kind"], first["retimed"]["knob"], first["retimed"]["checked"]) == ("more_cores", "cores", True)
    assert first["retimed"]["gain"] > 4 and why["lines"][0]["site"]["file"].startswith(str(gain.parent))


def test_one_configuration_is_tuned_for_several_shapes(gain):
    Path("shapes.csv").write_text("shape,dtype\n5x40,fp32\n70x300,fp32\n")
    sweep = bn3dlab.tune_cases("row_gain", "shapes.csv", joint=True, backend="sim", trials=3)
    assert [trial.status for trial in sweep.trials] == ["ok"] * 3
    assert bn3dlab.trace("row_gain", shape=(70, 300), dtype="fp32").config == sweep.cases[1].best.config


def test_tuning_retiles_by_cores_and_ub_and_the_winner_is_used(gain):
    sweep = bn3dlab.tune("row_gain", testcase="plain", backend="sim", trials=6)
    assert {trial.status for trial in sweep.trials} <= {"ok", "pruned"}
    assert len({trial.time_us for trial in sweep.trials}) > 2
    assert bn3dlab.trace("row_gain", shape=(70, 300), dtype="fp32").config == sweep.best.config
    few = bn3dlab.trace("row_gain", testcase="plain", config={"cores": 3, "ub_bytes": 2048})
    assert few.tiling["cores"] == 3 and few.time_us > sweep.default.time_us
    assert cli("compare", "tuning_results", "tuning_results").exit_code == 0
    assert "is a project already" in cli("export", "row_gain").output


def test_a_kernel_is_checked_with_the_auto_sync_of_its_build(gain):
    edit(gain / "op_kernel/row_gain.cpp", "PipeBarrier<PIPE_V>();  // after Mul", "")
    arguments = ["check", "row_gain", "--testcase", "plain", *SIM, "--chip", "ascend910b"]
    done = cli(*arguments)
    assert done.exit_code == 1 and "row_gain.cpp:" in done.output
    edit(
        gain.parents[1] / "scripts/kernel/binary_config/ascendc_config.json",
        '"ascend910b": false',
        '"ascend910b": true',
    )
    assert cli(*arguments).exit_code == 0


def test_the_share_that_a_tolerance_lets_off_must_still_be_near(gain):
    golden = gain / "tests/assets/golden.py"
    edit(golden, "    return (y", "    y.flat[-3:] *= OFF\n    return (y")
    edit(golden, "__golden__", "OFF = 1.5\n__golden__")
    report = one_row(tolerance="((0.001, 0.01),)").cases[0][1]
    assert report.outputs["y"].wrong_runs == [[70 * 300 - 3, 3]]


@pytest.mark.parametrize(
    ("factor", "tolerance", "passed"),
    [
        (1.003, "((0.004, 0),)", True),
        (1.003, "((0.002, 0),)", False),
        (1.003, "", False),
        (2, "((1, 1),)", False),
        (1.00005, "((0.0001, 0.0001),)", True),
    ],
)
def test_a_rows_tolerance_decides(gain, factor, tolerance, passed):
    edit(gain / "tests/assets/golden.py", "* alpha", f"* alpha * {factor}")
    assert one_row(tolerance=tolerance).passed == passed


def test_an_atol_above_all_the_values_lets_no_wrong_result_through(gain):
    assert one_row("((0.001, 0.002),)", "((0.001, 0.001),)", 0.01).passed
    edit(gain / "tests/assets/golden.py", "* alpha", "* alpha * 3")
    assert not one_row("((0.001, 0.002),)", "((0.001, 0.001),)", 0.01).passed


def unjudged():
    reports = one_row()
    assert not reports.passed and not reports.failures
    return reports.details()


def test_a_spec_gives_the_golden_the_inputs_and_the_tolerance(gain):
    spec = """
import numpy as np
__spec__ = {"row_gain": "Spec"}
class Spec:
    def golden(x, gain, bias=None, *, alpha):
        return [np.abs(x) * gain * alpha * 1.01]
    def customize_inputs(x, gain, bias=None, **kwargs):
        return np.random.uniform(1, 2, x.shape), gain
    tolerance = {"float32": {"standard": "close", "rtol": 0.02}}
"""
    (golden := gain / "tests/assets/golden.py").write_text(spec)
    assert one_row(tolerance="((0.0001, 0.0001),)").passed
    golden.write_text(spec.replace('"close", "rtol": 0.02', '"stat_rel_err"'))
    assert not one_row().passed
    golden.write_text(spec.replace("return [np.abs(x) * gain * alpha * 1.01]", "return [None]"))
    assert "nothing would be checked" in unjudged()
    for old, new in {
        "0.02": '"2%"',
        "tolerance = {": "tolerance = 1, {",
        "__spec__": "__input__ = 1\n__spec__",
    }.items():
        golden.write_text(spec.replace(old, new))
        assert "must be" in unjudged()
    golden.write_text("import no_such_package\n" + spec)
    assert "golden.py cannot be loaded: ModuleNotFoundError: No module named 'no_such_package'" in unjudged()


def test_the_older_form_has_times_at_once_and_values_with_a_golden(projects):
    assert "--op-type" in cli("adopt", projects / "custom").output
    assert cli("adopt", projects / "custom", "--op-type", "ShiftCustom").exit_code == 0
    traced = bn3dlab.trace("shift_custom", shape=(8, 512))
    assert traced.chip.name == "ascend910b" and traced.time_us > 0 and not traced.findings
    unjudged = cli("check", "shift_custom", "--shape", "8,512", *SIM)
    assert unjudged.exit_code == 2 and "has no golden" in unjudged.output

    definition = Path("kernels/shift_custom/op.py")
    edit(definition, "knobs={},", 'knobs={"tileLength": [512, 1536], "cores": [8]},')
    sweep = bn3dlab.tune("shift_custom", shape=(8, 512), backend="sim", trials=10)
    by_tile = {trial.config["tileLength"]: trial.status for trial in sweep.trials}
    # 1536 loses a tail of this shape, and 512 that of others.
    assert {by_tile[512], by_tile[1536]} == {"wrong"} and sweep.best.config["tileLength"] == "auto"
    assert any("has no golden" in note for note in sweep.notes)

    edit(definition, "knobs={", 'golden=lambda x, y: {"z": x + y + 3}, knobs={"BUFFER_NUM": [1, 2], ')
    assert bn3dlab.check("shift_custom", shape=(8, 512), backend="sim", config={"BUFFER_NUM": 2}).passed
    edit(definition, "x + y + 3", "x + y + 3.001")
    assert not bn3dlab.check("shift_custom", shape=(8, 512), backend="sim", config={"BUFFER_NUM": 2}).passed
    edit(definition, '"tileLength": [512', '"tileLenght": [512')
    assert "tileLenght" in cli("check", "shift_custom", "--shape", "8,512", *SIM).output


def test_without_a_golden_an_edited_kernel_is_not_held_to_its_old_values(projects):
    bn3dlab.adopt(projects / "custom", op_type="ShiftCustom")
    for _ in range(2):
        assert "has no golden" in cli("check", "shift_custom", "--shape", "8,512", *SIM).output
        options = projects / "custom/op_kernel/CMakeLists.txt"
        options.write_text(options.read_text().replace("SHIFT=3", "SHIFT=4"))


def test_check_judges_the_projects_own_tiling_even_after_another_has_won(projects):
    bn3dlab.adopt(projects / "custom", op_type="ShiftCustom")
    definition = 'golden=lambda x, y: {"z": x + y + 3}, knobs={"total": [4096], "cores": [8]},'
    edit(Path("kernels/shift_custom/op.py"), "knobs={},", definition)
    edit(projects / "custom/op_host/operators.cpp", "GetShapeSize();", "GetShapeSize() - 64;")
    edit(
        projects / "custom/op_host/operators.cpp",
        "tiling->total % 64 ?",
        "tiling->total != 4032 ?",  # so that the winner meets no other size
    )
    assert bn3dlab.tune("shift_custom", shape=(8, 512), backend="sim", trials=4).best.config["total"] == 4096
    assert not bn3dlab.check("shift_custom", shape=(8, 512), backend="sim").passed


def test_an_output_starts_at_its_init_value_only_while_the_opdef_says_so(projects):
    bn3dlab.adopt(projects / "custom", "list_total")
    edit(Path("kernels/list_total/op.py"), "knobs={},", 'golden=lambda xs: {"total": sum(xs)},')
    assert cli("check", "list_total", "--shape", 64, *SIM).exit_code == 0
    edit(projects / "custom/op_host/operators.cpp", ".InitValue(0)", "")
    assert cli("check", "list_total", "--shape", 64, *SIM).exit_code == 1


def test_a_list_an_output_that_starts_at_zero_and_the_workspace_on_sim_and_the_stand_in_card(projects, monkeypatch):
    bn3dlab.adopt(projects / "custom", "list_total")
    edit(Path("kernels/list_total/op.py"), "knobs={},", 'golden=lambda xs: {"total": sum(xs)},')
    Path("lists.csv").write_text(
        f'{HEADER}\nthree,"(((64,), (64,), (64,)),)","(\'float32\',)","((64,),)","(\'float32\',)"\n'
    )
    assert bn3dlab.check_cases("list_total", "lists.csv", backend="sim").passed
    x, out = np.arange(64, dtype="f4"), np.ones(64, "f4")
    np.testing.assert_array_equal(bn3dlab.list_total(xs_0=x, out=out, backend="sim"), x)
    standins = ROOT / "tests/standins"
    monkeypatch.setenv("ASCEND_HOME_PATH", str(standins / "cann"))
    monkeypatch.setenv("STANDIN_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", f"{standins}:{ROOT}")
    command = [sys.executable, "-m", "bn3dlab", "check", "list_total", "--cases", "lists.csv", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["cases"][0]["backend"] == "npu", done.stderr


def test_what_a_kernel_prints_stays_out_of_the_json(gain):
    edit(
        gain / "op_kernel/row_gain.cpp",
        "    GET_TILING_DATA(",
        '    printf("core %ld\\n", GetBlockIdx());\n    GET_TILING_DATA(',
    )
    command = [sys.executable, "-m", "bn3dlab", "check", "row_gain", "--testcase", "inferred", *SIM, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(done.stdout)["passed"] and "core 1" in done.stderr


def test_a_project_that_cannot_be_adopted_gets_the_reason_and_the_file(projects):
    folder = projects / "repository/norm/row_gain"
    assert "OpDef" in cli("adopt", folder / "op_kernel").output
    edit(folder / "op_host/row_gain_def.cpp", "OP_ADD(RowGain);", "OP_ADD(RowGain); int broken = no_such_name;")
    done = cli("adopt", folder)
    assert done.exit_code == 2 and "row_gain_def.cpp" in done.output and "no_such_name" in done.output
    assert not Path("kernels").exists()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("\"__import__('os').mkdir('ran')\",\"('float32',)\"", "must be a Python literal"),
        ('"((2, -1), (3,))","(\'float32\',)"', "whole numbers from 0"),
        ('"((2, 3), None)","(\'float32\',)"', "no shape for gain"),
        ("((2, 3), (3,)),('float32',),1,2,3,4", "more cells"),
    ],
)
def test_a_bad_row_is_named_and_never_run(gain, cells, message):
    Path("bad.csv").write_text(f"{HEADER}\nr,{cells}\n")
    done = cli("check", "row_gain", "--cases", "bad.csv", *SIM)
    assert done.exit_code == 2 and "bad.csv, line 2" in done.output and message in done.output
    assert not Path("ran").exists()


def test_any_operator_takes_a_file_of_ops_test_kits():
    shapes = f'"{((2, 3, 4, 5, 6),) * 2 + ((6,),) * 5}"'
    header = "testcase_name,input_shapes,input_dtypes,input_formats,attributes"
    Path("bn.csv").write_text(f"{header}\nr,{shapes},\"('float32',)\",\"('NDHWC',)\",{{'epsilon': 0.5}}\n")
    (case,) = cli_json("check", BN, "--cases", "bn.csv")["cases"]
    assert (case["layout"], case["epsilon"], case["passed"]) == ("NDHWC", 0.5, True)
    edit(Path("bn.csv"), "NDHWC", "NCDHW")
    assert "diff_scale is fp32 (6,)" in cli("check", BN, "--cases", "bn.csv").output


UNIT_TESTS = """
static void Run(gert::StorageShape x, gert::StorageShape gain, ge::DataType dtype, ge::graphStatus status) {
    auto holder = gert::TilingContextFaker().IrInstanceNum({1, 1, 0}).InputShapes({&x, &gain}).OutputShapes({&x})
        .NodeInputTd(0, dtype, ge::FORMAT_ND, ge::FORMAT_ND).NodeInputTd(1, dtype, ge::FORMAT_ND, ge::FORMAT_ND)
        .NodeAttrs({{"alpha", Ops::NN::AnyValue::CreateFrom<float>(3.0f)}}).Build();
}
TEST_F(Tiling, one) {
    Run({{6, 24}, {6, 24}}, {{6}, {6}}, ge::DT_FLOAT, ge::GRAPH_FAILED);
}
TEST_F(Tiling, two) {
    Run({{6, 24}, {6, 24}}, {{24}, {24}}, ge::DT_FLOAT, ge::GRAPH_SUCCESS);
}
"""
TENSORS = [
    {"name": name, "type": "tensor", "dtype": "fp32", "shape": shape, "range_values": [-1, 1]}
    for name, shape in zip("xg", [[6, 24], [24]], strict=True)
]
CALLS = {
    "tests/ut/op_host/test_tiling.cpp": UNIT_TESTS,
    "tests/ut/test_tiling.cpp": """TEST(Tiling, one) {
        gert::TilingContextPara given("RowGain", {{{{6, 24}, {6, 24}}, ge::DT_FLOAT, ge::FORMAT_ND},
            {{{24}, {24}}, ge::DT_FLOAT, ge::FORMAT_ND}}, {{{{6, 24}, {6, 24}}, ge::DT_FLOAT, ge::FORMAT_ND}}, &info);
    }""",
    "tests/st/aclnnRowGain/atk_aclnnRowGain.json": json.dumps([{"inputs": TENSORS}]),
    "examples/test_geir_row_gain.cpp": """std::vector<int64_t> wide = {2 * 3, 24};
        ADD_INPUT(1, x, inDtype, wide);
        ADD_INPUT(2, gain, inDtype, std::vector<int64_t>{24});""",
    "examples/test_aclnn_row_gain.cpp": """std::vector<int64_t> wide = {6, 24}; std::vector<int64_t> row = {24};
        CreateAclTensor(data, row, &address, aclDataType::ACL_FLOAT, &gain);
        CreateAclTensor(data, wide, &address, aclDataType::ACL_FLOAT, &x);
        aclnnRowGainGetWorkspaceSize(x, gain, y, &size, &executor);""",
}


@pytest.mark.parametrize("file", CALLS)
def test_with_no_case_file_a_shape_follows_the_projects_tests(gain, file):
    shutil.rmtree(gain / "tests/st")
    (gain / file).parent.mkdir(parents=True, exist_ok=True)
    (gain / file).write_text(CALLS[file])
    inputs = bn3dlab.make_inputs("row_gain", shape=(5, 40))
    assert {name: array.shape for name, array in inputs.items()} == {"x": (5, 40), "gain": (40,)}


def test_a_search_finds_a_tiling_that_crashes_and_a_fault_of_deterministic_mode(gain):
    tiling = gain / "op_host/row_gain_tiling.cpp"
    edit(tiling, "set_rows(rows)", "set_rows(rows - (rows && context->GetDeterministic()))")
    given = ["--dtype", "fp32", "--chip", "ascend950", "--distribution", "ordinary", "--budget", 40, "--json"]
    faults = {fault["kind"]: fault for fault in json.loads(cli("check", "row_gain", *given).stdout)["faults"]}
    assert faults.keys() == {"tiling", "wrong-values"}
    assert "/ columns" in tiling.read_text().splitlines()[faults["tiling"]["line"] - 1]
    assert "deterministic" in faults["wrong-values"]["command"]
    assert cli(*shlex.split(faults["wrong-values"]["command"])[1:]).exit_code == 1
