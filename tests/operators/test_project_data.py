"""What a project's kernel and golden are given, and which of its outputs are judged."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, edit

import bn3dlab
from bn3dlab.cases.case_file import read_cases
from bn3dlab.core.errors import Infeasible, NotJudged
from bn3dlab.projects import assets

ROW = {"input_shapes": ((2, 17), (17,)), "input_dtypes": "'float32'", "output_dtypes": "'float32'"}
ROW |= {"output_shapes": ((2, 17),)}
CHIPS = ["ascend950", "ascend910b"]
ONLY_910B = "#if __CCE_AICORE__ != 220\n#error not for this chip\n#endif"
FULL = (-3.4e38, 3.4e38)


@pytest.fixture
def gain(tmp_path_factory):
    """At test_adopt's path, with whose builds it shares the cache."""
    home = tmp_path_factory.getbasetemp() / "projects" / "the user's"
    shutil.rmtree(home, ignore_errors=True)
    bn3dlab.adopt(folder := shutil.copytree(ROOT / "tests/projects", home) / "repository/norm/row_gain")
    return folder


def test_a_row_is_meant_for_the_chips_of_its_series_or_its_folder(gain):
    operator = bn3dlab.operators.find("row_gain")
    row = 'r,"((2, 17), (17,))",float32,"((2, 17),)",float32'
    header = "testcase_name,input_shapes,input_dtypes,output_shapes,output_dtypes,soc_series"
    both = ["ascend950", "ascend910b"]
    for folder, unmarked in {
        Path(): both,
        gain / "tests/st/arch35": both[:1],
        gain / "tests/st/arch22": both[1:],
    }.items():
        folder.mkdir(exist_ok=True)
        (folder / "more.csv").write_text(f"{header}\nu{row},\n{row},Ascend910B\n{row},-Ascend910B\n")
        cases = read_cases(operator, folder / "more.csv", {})
        assert [operator.chips_of(case) for case in cases] == [unmarked, both[1:], both[:1]]
    assert operator.chips_of(operator.case(None, testcase="ur")) == both[1:]
    assert operator.chips_of(operator.case((2, 17))) == both


def define(keywords, name="row_gain"):
    edit(Path(f"kernels/{name}/op.py"), "knobs={},", f"knobs={{}}, {keywords},")


def drawn(span, dtype="float32", rows=100):
    cells = {"input_shapes": ((rows, 120), (120,)), "output_shapes": ((rows, 120),), "input_dtypes": repr(dtype)}
    return bn3dlab.make_inputs("row_gain", shape=None, testcase=ROW | cells | {"input_data_ranges": (span, (1, 1))})[
        "x"
    ]


def test_a_quarter_of_an_input_is_at_its_ends_and_a_full_range_covers_the_exponents(gain):
    x = drawn((0.5, 2))
    assert (x == 0.5).sum() == (x == 2).sum() == 1500 and abs(x.mean() - 1.25) < 0.02
    x = drawn((0.5, 2), rows=5000)
    assert abs((x == 0.5).sum() - 75000) < 3 and abs((x == 2).sum() - 75000) < 3
    assert abs(x.mean(0) - 1.25).max() < 0.04 and abs((x == 2).mean(0) - 1 / 8).max() < 0.03
    x = drawn((-1, 1, np.nan, -0.0, 0.0, np.inf))
    assert np.isnan(x).sum() == np.isinf(x).sum() == (np.signbit(x) & (x == 0)).sum() == 500
    assert (drawn((0, 10**6), "int32") == 10**6).sum() == 1500 and drawn((-2, -1), "bool").all()
    assert set(np.log10(abs(drawn(FULL))).astype(int).flat) >= set(range(-35, 39))
    assert 0.1 < (abs(drawn((-65504, 65504), "float16")) < 0.01).mean() < 0.4


def test_a_right_kernel_passes_on_a_full_range_where_fp32_overflows_on_the_way(gain):
    cells = {"input_shapes": ((70, 300), (300,)), "output_shapes": ((70, 300),), "input_data_ranges": (FULL, (1, 2))}
    row = ROW | cells | {"attributes": {"alpha": 0.25}}
    define('golden=lambda x, gain, alpha: {"y": x * gain * alpha}')
    with pytest.warns(UserWarning, match="overflows in fp32"):
        assert bn3dlab.check("row_gain", testcase=row, backend="sim").passed


class Made:
    def __init__(self, gain, alpha):
        self.own = gain, None, alpha

    def __call__(self, x):
        return x, *self.own


@pytest.mark.parametrize(
    "function",
    [
        lambda gain, x, bias=None, *, alpha, **others: (x, gain, bias, alpha),
        lambda bias, alpha, gain, x: (x, gain, bias, alpha),
        lambda x, gain, alpha=1: (x, gain, None, alpha),
        lambda gain, data, extra, alpha: (data, gain, extra, alpha),
        lambda a, b, c, alpha: (a, b, c, alpha),
        lambda x, *, gain, alpha: (x, gain, None, alpha),
        lambda *tensors, **named: (*tensors, None, named["alpha"]),
        Made,
    ],
)
def test_a_projects_function_gets_each_tensor_by_its_name_or_else_in_turn(function):
    assert assets.call(function, {"x": 1, "gain": 2, "bias": None}, {"alpha": 3, "other": 4}) == (1, 2, None, 3)


def test_a_dump_has_the_default_attributes_and_never_a_rows(gain):
    x, row = np.linspace(1, 2, 34, dtype="f4").reshape(2, 17), np.full(17, 2, "f4")
    dump = {"x": x, "gain": row, "y": x * row}
    for given in ({}, {"shape": (2, 17), "dtype": "fp32"}):  # the row of this shape has an alpha of -3
        report = bn3dlab.check("row_gain", tensors=dump, **given)
        assert report.passed and "alpha=1.0" in report.headline
        assert report.to_dict()["options"] == {"alpha": 1.0}
    assert not bn3dlab.check("row_gain", tensors=dump, testcase="inferred").passed
    assert bn3dlab.check("row_gain", tensors=dump | {"y": x * 4, "alpha": 2.0}).passed
    define('attributes={"alpha": 4}')
    assert bn3dlab.check("row_gain", tensors=dump | {"y": x * 8}).passed
    assert bn3dlab.operators.find("row_gain").options["alpha"].default == 4
    edit(
        gain / "op_host/row_gain_def.cpp", ".Float(1.0);", '.Float(1.0); Attr("axes").AttrType(OPTIONAL).ListInt({1});'
    )
    edit(Path("kernels/row_gain/op.py"), '"alpha": 4', '"alpha": 1.0')
    with pytest.raises(bn3dlab.InputError, match="differs from axes"):
        bn3dlab.check("row_gain", tensors=dump | {"axes": np.array([0])})


def test_a_spec_with_a_comparison_of_its_own_neither_passes_nor_fails(gain):
    for factor in (1, 2):
        spec = f"class RowGainTestSpec:\n    golden = pre_compare = lambda x, gain: x * gain * {factor}"
        (gain / "tests/assets/golden.py").write_text(spec)
        with pytest.raises(NotJudged, match="pre_compare function is not run"):
            bn3dlab.check("row_gain", testcase=ROW, backend="sim")
    with pytest.raises(NotJudged):  # the kernel leaves a third of this y unwritten
        bn3dlab.check("row_gain", testcase=ROW | {"output_shapes": ((3, 17),)}, backend="sim")


def test_with_no_golden_only_the_chip_that_is_asked_for_is_built(gain):
    (gain / "tests/assets/golden.py").unlink()
    edit(gain / "op_kernel/row_gain.cpp", "using namespace AscendC;", "using namespace AscendC;\n" + ONLY_910B)
    with pytest.raises(NotJudged):
        bn3dlab.check("row_gain", testcase=ROW, backend="sim", chip="ascend910b")


def test_a_golden_is_told_the_chip(gain):
    edit(gain / "tests/assets/golden.py", "* alpha", "* (1 if kwargs['short_soc_version'] == 'Ascend910B' else 2)")
    passed = [bn3dlab.check("row_gain", testcase=ROW, backend="sim", chip=chip).passed for chip in CHIPS]
    assert passed == [False, True]


def test_a_project_declares_the_output_that_its_caller_zeroes(gain):
    custom = gain.parents[2] / "custom"
    edit(custom / "op_host/operators.cpp", ".InitValue(0)", "")
    bn3dlab.adopt(custom, "list_total")
    define('golden=lambda xs: {"total": sum(xs)}, zeroed=["total"]', "list_total")
    assert bn3dlab.check("list_total", shape=(64,), backend="sim").passed
    x, out = np.arange(64, dtype="f4"), np.ones(64, "f4")
    np.testing.assert_array_equal(bn3dlab.list_total(xs_0=x, out=out, backend="sim"), x)
    edit(Path("kernels/list_total/op.py"), "zeroed", "unwritten")
    with pytest.raises(bn3dlab.DefinitionError, match="nothing would be checked"):
        bn3dlab.check("list_total", shape=(64,), backend="sim")


SOURCE = """
#include "kernel_operator.h"
using namespace AscendC;
extern "C" __global__ __aicore__ void add_to(GM_ADDR x, GM_ADDR y, GM_ADDR spare) {
    GlobalTensor<float> from, to;
    from.SetGlobalBuffer((__gm__ float*)x);
    to.SetGlobalBuffer((__gm__ float*)y);
    for (int i = 0; i < 8; ++i) to.SetValue(i, to.GetValue(i) + from.GetValue(i));
}
"""


def test_a_kernel_declares_both_kinds_of_output():
    def kernel(**declared):
        return bn3dlab.Kernel(
            "add_to",
            "add_to.asc",
            "add_to",
            inputs=lambda case, rng: {"x": rng.random(8, "f4")},
            golden=lambda x: {"y": x, "spare": x},
            launch=lambda case, config: {"blocks": 1, "arguments": ["x", "y", "spare"]},
            shapes=[(8,)],
            **declared,
        )

    Path("add_to.asc").write_text(SOURCE)
    failed = bn3dlab.check(kernel(zeroed=["y"]), backend="sim")
    assert not failed.passed and 'unwritten=["spare"]' in str(failed)
    declared = kernel(zeroed=["y"], unwritten=["spare"])
    report = bn3dlab.check(declared, shape="default")
    assert report.passed and "spare is not judged" in str(report)
    x = np.ones(8, "f4")
    assert bn3dlab.check(declared, tensors={"x": x, "y": x}).passed
    with pytest.raises(bn3dlab.InputError, match="lacks y"):
        bn3dlab.check(declared, tensors={"x": x, "spare": x})
    with pytest.raises(Infeasible, match="gives no bf16 tensor"):
        bn3dlab.check(declared, dtype="bf16", backend="sim")
    for wrong in ({"unwritten": ["y", "spare"]}, {"zeroed": ["z"]}, {"zeroed": "y"}):
        with pytest.raises(bn3dlab.DefinitionError):
            bn3dlab.check(kernel(**wrong), backend="sim")


def test_an_output_that_is_left_alone_is_a_fault_only_if_a_golden_and_the_call_ask_for_it(gain):
    spare = 'Output("spare").ParamType(REQUIRED); Attr("spare_is_require").AttrType(OPTIONAL).Bool(true);'
    edit(gain / "op_host/row_gain_def.cpp", 'AICore().AddConfig("ascend910b");', spare)
    edit(gain / "op_kernel/row_gain.cpp", "GM_ADDR y, GM_ADDR workspace", "GM_ADDR y, GM_ADDR spare, GM_ADDR workspace")
    edit(gain / "tests/assets/golden.py", "astype(x.dtype)", "astype(x.dtype), gain")
    row = ROW | {"output_shapes": ((2, 17), (17,))}
    assert not bn3dlab.check("row_gain", testcase=row).passed
    assert bn3dlab.check("row_gain", testcase=row, spare_is_require=False).passed
    (gain / "tests/assets/golden.py").unlink()
    with pytest.raises(NotJudged):
        bn3dlab.check("row_gain", testcase=row)
    assert not bn3dlab.check("row_gain", testcase=row | {"output_shapes": ((3, 17), (17,))}).passed


def test_inputs_that_follow_from_others_still_do_under_a_distribution(gain):
    function = '__input__ = {"kernel": {"row_gain": "own"}}\ndef own(x, gain, bias):\n    return x, x[0], bias\n'
    edit(gain / "tests/assets/golden.py", "def row_gain_golden", f"{function}def row_gain_golden")
    inputs = bn3dlab.make_inputs("row_gain", shape=(2, 17), distribution="large_mean")
    assert inputs["x"].min() > 900 and (inputs["gain"] == inputs["x"][0]).all()


def test_a_failed_assertion_is_a_refusal_unless_a_golden_takes_the_case(gain):
    check = "GET_TILING_DATA(data, tiling); ascendc_assert(data.columns > 15);"
    edit(gain / "op_kernel/row_gain.cpp", "GET_TILING_DATA(data, tiling);", check)
    define("supports=lambda case: case.elements > 0")
    asked = {"budget": 30, "chip": "ascend950", "dtype": "fp32", "distribution": "ordinary"}
    with pytest.raises(bn3dlab.HazardError, match="assertion"):
        bn3dlab.check("row_gain", **asked)
    (gain / "tests/assets/golden.py").unlink()
    with pytest.raises(NotJudged, match="has no golden"):
        bn3dlab.check("row_gain", **asked)


def replace_cases(gain, text):
    shutil.rmtree(gain / "tests/st")
    (gain / "tests/st").mkdir()
    (gain / "tests/st/cases.csv").write_text(text)


def test_with_no_golden_a_search_goes_on_though_the_largest_row_is_all_nan(gain):
    (gain / "tests/assets/golden.py").unlink()
    replace_cases(
        gain,
        "testcase_name,input_shapes,input_dtypes,input_data_ranges\n"
        'nan,"((9, 17), (17,))",float32,"((nan, nan), (1, 2))"\n'
        'plain,"((2, 17), (17,))",float32,"((1, 2), (1, 2))"\n',
    )
    define("supports=lambda case: case.elements > 0")
    with pytest.raises(NotJudged, match="ran 5 cases"):
        bn3dlab.check("row_gain", budget=5, chip="ascend950", dtype="fp32")


def test_a_mode_is_never_tried_without_the_optional_input_that_comes_with_it(gain):
    edit(
        gain / "op_host/row_gain_def.cpp", ".Float(1.0);", '.Float(1.0); Attr("biased").AttrType(OPTIONAL).Bool(false);'
    )
    replace_cases(
        gain,
        "testcase_name,input_shapes,input_dtypes,attributes\n"
        'plain,"((2, 17), (17,))",float32,{}\n'
        'biased,"((2, 17), (17,), (17,))",float32,"{\'biased\': True}"\n',
    )
    operator = bn3dlab.operators.find("row_gain")
    tried = [each for case in operator.examples({}) for each in operator.variations(case, {})]
    settings = {(operator.options_of(case)["biased"], "bias" in operator.input_specs(case)) for case in tried}
    assert settings == {(False, False), (False, True), (True, True)}
