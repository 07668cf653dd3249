"""Where a project's golden and calls may come from, beside tests/assets and its case files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, cli, cli_json, edit

import bn3dlab
from bn3dlab.core.errors import NotJudged

EXECUTOR = """
import tensorflow as tf
import torch
from atk.tasks.api_execute import register
from atk.tasks.api_execute.base_api import BaseApi

@register("reference")
class Reference(BaseApi):
    def __call__(self, input_data, with_output=False):
        given = input_data.kwargs
        return torch.mul(given["x"], given["gain"]) * given["alpha"]
"""
ARGUMENTS = [
    {"name": "x", "type": "tensor", "dtype": "fp32", "shape": [6, 24], "range_values": [-1, 1]},
    {"name": "gain", "type": "tensor", "dtype": "fp32", "shape": [24], "range_values": [3, 4]},
    {"name": "alpha", "type": "attr", "dtype": "float", "range_values": [2.0]},
]
PROTO = """
operator:
  name: Gain
  attrs: [{name: alpha}]
  inputs: [{name: x}, {name: weight}]
  outputs: [{name: y}]
  schema: gain(Tensor x, Tensor weight, float alpha=1.0) -> Tensor y
"""
CASES = """operator,case_id,input_shape,dtype,attrs,value_range,note
Gain,1,"[[6, 24], [24]]","[""float32"", ""float32""]","{""alpha"": 2.0}","[[5, 6], [-1, 1]]",small
Gain,2,"[[3, 40], [40]]","[""float32""]","{""alpha"": 0.5}","[""-inf"", ""inf"", 1, 2, 0]",special
"""
CASE = {"shape": (5, 40), "backend": "sim", "chip": "ascend950"}


@pytest.fixture
def gain(tmp_path_factory):
    """At test_adopt's path, with whose builds it shares the cache."""
    home = tmp_path_factory.getbasetemp() / "projects" / "the user's"
    shutil.rmtree(home, ignore_errors=True)
    return shutil.copytree(ROOT / "tests/projects", home) / "repository/norm/row_gain"


@pytest.fixture
def task(tmp_path):
    (folder := tmp_path / "task").mkdir()
    (folder / "proto.yaml").write_text(PROTO)
    (folder / "cases.csv").write_text(CASES)
    (folder / "golden.py").write_text("def gain(x, weight, alpha=1.0):\n    return x.mul(weight) * alpha\n")
    return folder


def test_an_atk_executor_judges_only_where_its_arguments_are_the_kernels(gain):
    pytest.importorskip("torch")
    shutil.rmtree(gain / "tests")
    (folder := gain / "tests/st/aclnnRowGain").mkdir(parents=True)
    (executor := folder / "executor_aclnnRowGain.py").write_text(EXECUTOR)
    (calls := folder / "atk_aclnnRowGain.json").write_text(json.dumps([{"api_type": "reference", "inputs": ARGUMENTS}]))
    operator = bn3dlab.Project("by_atk", gain)
    assert bn3dlab.make_inputs(operator, shape=(5, 40))["gain"].min() == 3
    report = bn3dlab.check(operator, **CASE)
    assert report.passed and "ATK executor" in report.details()
    edit(executor, ' * given["alpha"]', "")
    assert not bn3dlab.check(operator, **CASE).passed
    remakes = "    def init_by_input_data(self, input_data):\n        input_data.kwargs['x'].abs_()\n    def __call__"
    edit(executor, "    def __call__", remakes)
    assert "makes its own inputs" in operator.unproven
    own = calls.read_text()
    for function, passes in {"torch.mul": True, "torch.add": False}.items():
        named = {"api_type": "function", "name": function, "inputs": [each | {"name": ""} for each in ARGUMENTS[:2]]}
        calls.write_text(json.dumps([named]))
        assert bn3dlab.check(bn3dlab.Project("by_atk", gain), **CASE, alpha=1).passed == passes
    calls.write_text(own)
    (gain / "op_api").mkdir()
    (function := gain / "op_api/aclnn_row_gain.cpp").write_text("auto y = l0op::Mul(x, l0op::RowGain(x, gain));")
    assert "also calls Mul" in bn3dlab.Project("by_atk", gain).unproven
    function.unlink()
    edit(calls, '"x"', '"gain"')
    assert "not plainly the kernel" in bn3dlab.Project("by_atk", gain).unproven


@pytest.mark.parametrize("before", ["import numpy", "    y = x"])
def test_a_golden_that_lacks_a_library_leaves_the_kernel_running_and_not_judged(gain, before):
    edit(gain / "tests/assets/golden.py", before, f"{before[:4] * before.startswith(' ')}import not_here\n{before}")
    assert "not_here" in repr(bn3dlab.adopt(gain))
    with pytest.raises(NotJudged, match="not_here"):
        bn3dlab.check("row_gain", **CASE)
    edit(gain / "op_kernel/row_gain.cpp", "results.EnQue(out);\n            out = results.DeQue<T>();", "")
    with pytest.raises(bn3dlab.HazardError):
        bn3dlab.check("row_gain", **CASE | {"chip": "ascend910b"})


def test_a_golden_in_op_py_may_be_written_in_torch(gain):
    pytest.importorskip("torch")
    for factor in (1, 2):

        def golden(x, gain, alpha, factor=factor):
            import torch

            x *= alpha * factor  # which must not count twice
            return {"y": torch.mul(x, gain)}

        assert bn3dlab.check(bn3dlab.Project("in_torch", gain, golden=golden), alpha=3, **CASE).passed == (factor == 1)


def test_a_project_is_held_to_a_task(gain, task):
    pytest.importorskip("torch")
    bn3dlab.adopt(gain)
    with pytest.warns(UserWarning, match="judged by its own golden"):
        assert len(bn3dlab.check_cases("row_gain", task, chip="ascend950").rows) == 2
    edit(Path("kernels/row_gain/op.py"), "knobs={},", f"golden=bn3dlab.Task({str(task)!r}),")
    assert bn3dlab.check_cases("row_gain", task, chip="ascend950").passed
    edit(task / "golden.py", "* alpha", "+ alpha")
    edit(Path("kernels/row_gain/op.py"), "golden=", "golden= ")
    assert bn3dlab.check_cases("row_gain", "own", chip="ascend950").failures


def test_a_kernel_takes_its_inputs_and_options_from_a_task(task):
    pytest.importorskip("torch")
    bn3dlab.new("mine")
    edit(task / "proto.yaml", "weight}", "z}")
    (task / "cases.csv").write_text(CASES.replace("[24]", "[6, 24]").replace("[40]", "[3, 40]"))
    own = bn3dlab.operators.find("mine")
    for formula, is_right in {"z.add(x, alpha=alpha)": True, "x.add(z, alpha=alpha)": False}.items():
        (task / "golden.py").write_text(f"def gain(x, z, alpha=1.0):\n    return {formula}\n")
        given = bn3dlab.Task(task)
        taken = {"golden": given, "inputs": given.inputs, "options": given.options, "dtypes": given.dtypes}
        knobs = {name: knob.values for name, knob in own.knobs.items()}
        kernel = bn3dlab.Kernel("held", own.file.source, own.entry, launch=own.launch, knobs=knobs, **taken)
        assert bn3dlab.check_cases(kernel, task, backend="sim").passed == is_right
    assert bn3dlab.make_inputs(kernel, shape=(7, 33))["z"].shape == (7, 33)


def test_with_no_known_call_what_adopt_suggests_runs_on_shapes_that_it_prints(gain):
    shutil.rmtree(gain / "tests/st")
    for file in gain.glob("op_*/*.cpp"):  # a name that says what the tensor is
        file.write_text(file.read_text().replace('Input("gain")', 'Input("gamma")'))
    checked = "    if (context->GetInputShape(1)->GetStorageShape().GetDimNum() != 1) return ge::GRAPH_FAILED;\n"
    edit(gain / "op_host/row_gain_tiling.cpp", "    RowGainTilingData", f"{checked}    RowGainTilingData")
    assert "bn3dlab trace row_gain\n" in repr(bn3dlab.adopt(gain))
    assert "(guessed: gamma 256, y 48x256)" in cli("trace", "row_gain", "--no-knobs").stdout
    report = bn3dlab.check("row_gain", **CASE | {"shape": (2, 3, 4, 40), "layout": "NHWC"})
    assert report.passed and "NHWC (guessed: gamma 40" in report.headline


def test_inputs_that_we_make_up_stay_where_the_golden_is_defined(gain):
    shutil.rmtree(gain / "tests/st")
    assert bn3dlab.make_inputs(bn3dlab.Project("signed", gain), shape=(5, 40))["x"].min() == -2
    edit(gain / "tests/assets/golden.py", "x.astype(np.float32)", "np.exp(np.log(x.astype(np.float32)))")
    operator = bn3dlab.Project("positive", gain, tensor_shapes=lambda shape: {"gain": shape[-1:]})
    assert bn3dlab.check(operator, **CASE).passed
    assert bn3dlab.make_inputs(operator, shape=(5, 40))["x"].min() > 0


def test_a_layout_needs_an_axis_for_each_letter(gain):
    operator = bn3dlab.Project("laid_out", gain)
    for asked in ({"shape": (5, 40)}, {"testcase": "plain"}, {}):
        with pytest.raises(bn3dlab.InputError, match="NCHW needs a shape of 4 axes"):
            bn3dlab.check(operator, layout="NCHW", **asked)
    assert operator.case(None, layout="NCL").shape == (3, 5, 33)
    assert {len(case.shape) for case in operator.examples({"layout": "NCL"})} == {3}


def test_nan_where_the_projects_golden_clamps_is_neither_a_fault_nor_a_pass(gain):
    (cases,) = gain.glob("tests/st/*/*.csv")
    cases.write_text('input_shapes,input_dtypes,input_data_ranges\n"((5, 40), (40,))",float32,"((1, 2),)"\n')
    root = "Adds(in, in, T(-1), count); PipeBarrier<PIPE_V>(); Sqrt(in, in, count); PipeBarrier<PIPE_V>();"
    edit(gain / "op_kernel/row_gain.cpp", "Mul(out, in,", f"{root} Mul(out, in,")
    golden = gain / "tests/assets/golden.py"
    edit(golden, "x.astype(np.float32)", "np.sqrt(np.maximum(x.astype(np.float32), 1) - 1)")
    run = {"dtype": "fp32", "chip": "ascend950"}

    with pytest.raises(NotJudged, match="golden clamps an input"):
        bn3dlab.check(bn3dlab.Project("root", gain, distributions=["small"]), budget=12, **run)
    assert bn3dlab.check(bn3dlab.Project("root", gain, distributions=["large"]), budget=12, **run).passed

    run |= {"shape": (5, 40), "distribution": "small"}
    own = bn3dlab.Project("root", gain, golden=lambda x, gain: {"y": (x.clip(1) - 1) ** 0.5 * gain})
    assert not bn3dlab.check(own, **run).passed
    edit(golden, "np.sqrt(", "np.abs(")  # flat below 1, as a ReLU is, and defined there
    assert not bn3dlab.check(bn3dlab.Project("root", gain), **run).passed


def test_axes_of_which_the_tiling_reads_one_stay_equal_unless_a_golden_takes_others(gain):
    (cases,) = gain.glob("tests/st/*/*.csv")
    cases.write_text('input_shapes,input_dtypes\n"((16, 16), (16,))",float32\n')
    edit(gain / "op_host/row_gain_tiling.cpp", "shape.GetShapeSize() / columns", "columns")
    run = {"dtype": "fp32", "chip": "ascend950", "distribution": "ordinary", "budget": 9}
    (gain / "tests/assets").rename(gain / "tests/away")
    with pytest.raises(NotJudged, match="has no golden") as caught:
        bn3dlab.check(bn3dlab.Project("square", gain), **run)
    shapes = {each.trial.case.shape for each in caught.value.report.tried}
    assert len(shapes) > 4 and all(rows == columns for rows, columns in shapes)
    assert "kept equal: 0 and 1" in caught.value.report.details()

    (gain / "tests/away").rename(gain / "tests/assets")
    assert cli_json("check", gain, "--dtype", "fp32", "--chip", "ascend950", "--budget", 9, status=1)["faults"]


def test_trace_takes_a_list_of_cases(gain):
    bn3dlab.adopt(gain)
    Path("list.csv").write_text("shape\n5x40\n9x40\n900x40\n")
    traced = cli_json("trace", "row_gain", "--cases", "list.csv", "--max-elements", 400, "--no-knobs")
    assert len(traced["cases"]) == 2 and traced["cases"][0] != traced["cases"][1]


def test_an_output_that_the_infershape_leaves_out_keeps_its_relation_to_the_input(gain):
    edit(gain / "op_host/row_gain_infershape.cpp", "*context->GetOutputShape(0) = *context->GetInputShape(0);", "")
    assert bn3dlab.check(bn3dlab.Project("left_out", gain), **CASE).outputs["y"].compared == 200


def test_an_output_whose_shape_the_kernel_decides_is_judged_with_that_shape(gain):
    edit(gain / "op_host/row_gain_def.cpp", 'Output("y")', 'Output("y").OutputShapeDependOnCompute()')
    kernel = gain / "op_kernel/row_gain.cpp"
    edit(kernel, "GM_ADDR y, GM_ADDR workspace", "GM_ADDR y, GM_ADDR shapes, GM_ADDR workspace")
    writes = """GlobalTensor<uint64_t> shape;
    shape.SetGlobalBuffer((__gm__ uint64_t*)shapes);
    if (GetBlockIdx() == 0) {
        shape.SetValue(0, 2 | 1u << 31);
        shape.SetValue(1, 2);
        shape.SetValue(2, data.columns);
    }
    if (TILING_KEY_IS(10))"""
    edit(kernel, "if (TILING_KEY_IS(10))", writes)
    for taken, wrong in {(2, 1): [], (2, 2): ["y"], (3, 1): ["y", "output_shapes"]}.items():

        def golden(x, gain, alpha, taken=taken):
            return {"y": (x * gain * alpha)[: taken[0]] * taken[1]}

        report = bn3dlab.check(bn3dlab.Project("some_rows", gain, golden=golden), **CASE)
        assert [name for name, measures in report.outputs.items() if measures.faults()] == wrong
        assert report.passed == (not wrong)


@pytest.mark.parametrize("couples_rows", [False, True])
def test_a_large_dump_is_told_from_rounding_in_its_last_rows_too(gain, couples_rows):
    if couples_rows:
        edit(gain / "tests/assets/golden.py", "x.astype(np.float32)", "(x - x.mean(0)).astype(np.float32)")
    operator = bn3dlab.Project("large", gain)
    rng = np.random.default_rng(0)
    x, weights = rng.normal(3, 1, (4099, 260)).astype("f4"), rng.normal(size=260).astype("f4")
    y = (x - x.mean(0) * couples_rows) * weights

    def check(y):
        return bn3dlab.check(operator, tensors={"x": x, "gain": weights, "y": y}, alpha=1.0)

    right = check(y)
    assert right.passed and right.outputs["y"].elements == y.size and right.outputs["y"].max_units <= 32
    y[-1] *= np.float32(1.01)
    wrong = check(y)
    assert not wrong.passed and wrong.outputs["y"].worst_index[0] == 4098 and wrong.outputs["y"].max_units > 1000


@pytest.mark.parametrize("constant", ["0, 0", "nan, nan"])
def test_a_row_of_constant_data_is_no_model_for_other_cases(gain, constant):
    edit(gain / "tests/st/arch35/ttk_kernel_row_gain.csv", "(0.5, 4, inf), (0, 1)", f"({constant}), (0, 0)")
    (file := gain / "tests/assets/golden.py").write_text(file.read_text().replace("* alpha", "* alpha * 2"))
    operator = bn3dlab.Project("constant", gain)
    own = bn3dlab.make_inputs(operator, shape=None, testcase="biased")["gain"]
    assert not np.nan_to_num(own).any()
    assert not bn3dlab.check(operator, shape=(3, 5, 33), dtype="fp16", chip="ascend950").passed
    assert not bn3dlab.check(operator, dtype="fp16", chip="ascend950", budget=5).passed
