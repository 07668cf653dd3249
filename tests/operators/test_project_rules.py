"""How a project's build files, rows and tolerances are read."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, cli, edit

import bn3dlab
from bn3dlab.operators import testcases
from bn3dlab.operators.base import far_from

ROW = {"input_shapes": ((2, 17), (17,)), "input_dtypes": "'float32'", "output_dtypes": "'float32'"}
ROW |= {"output_shapes": ((2, 17),)}


@pytest.fixture
def gain(tmp_path_factory):
    """At test_adopt's path, with whose builds it shares the cache."""
    home = tmp_path_factory.getbasetemp() / "projects" / "the user's"
    shutil.rmtree(home, ignore_errors=True)
    return shutil.copytree(ROOT / "tests/projects", home) / "repository/norm/row_gain"


def check(**cells):
    return bn3dlab.check("row_gain", testcase=ROW | cells, backend="sim")


@pytest.mark.parametrize(
    ("cmake", "auto_sync"),
    [
        ("add_kernel_sources(AUTO_SYNC false)", False),
        ("add_kernel_sources(COMPUTE_UNITS ascend910b AUTO_SYNC false)", True),
        ("add_kernel_sources(AUTO_SYNC false)\nadd_kernel_sources(COMPUTE_UNITS ascend950)", False),
        ("add_kernel_sources(AUTO_SYNC false)\nadd_kernel_sources(COMPUTE_UNITS ascend950 OPTIONS -g)", True),
        ("set(SYNC false)\nadd_kernel_sources(AUTO_SYNC ${SYNC})", False),
        ('set(SYNC true CACHE STRING "")\nadd_kernel_sources(AUTO_SYNC ${SYNC})', True),
        ("add_kernel_sources(AUTO_SYNC ${SET_ELSEWHERE})", False),
        ('add_kernel_sources(AUTO_SYNC false OPTIONS "-DTILE=(64)")', False),
        ("list(APPEND OWN --cce-auto-sync=off)\nnpu_op_kernel_options(kernels ALL OPTIONS ${OWN})", False),
        ('add_ops_compile_options(RowGain OPTIONS "-g;--cce-auto-sync=off")', False),
        ("add_ops_compile_options(Another OPTIONS --cce-auto-sync=off)", True),
    ],
)
def test_auto_sync_is_found_however_cmake_sets_it(gain, cmake, auto_sync):
    (gain / "op_kernel/CMakeLists.txt").write_text(cmake)
    assert bn3dlab.adopt(gain).kernels["ascend950"]["auto_sync"] == auto_sync


def test_an_update_in_place_that_is_smaller_than_rtol_must_still_be_made(gain):
    bn3dlab.adopt(gain)
    in_place = {"output_inplace_indexes": (0,), "input_data_ranges": ((1, 2), (1, 1))}
    assert check(**in_place, attributes={"alpha": 1.0002}).passed
    edit(gain / "tests/assets/golden.py", "* alpha", "* 1.0002")  # which a kernel with an alpha of 1 leaves out
    assert not check(**in_place).passed


def test_an_entry_with_no_branch_for_its_key_fails_and_its_trace_says_why(gain):
    bn3dlab.adopt(gain)
    assert not bn3dlab.trace("row_gain", testcase=ROW).notes
    edit(gain / "op_kernel/row_gain.cpp", "KEY_IS(10)", "KEY_IS(12)")
    assert "tiling key 10" in bn3dlab.trace("row_gain", testcase=ROW).notes[0] and not check().passed


def test_a_small_output_is_held_to_the_threshold_of_stat_rel_err(gain):
    bn3dlab.adopt(gain)
    spec = """
class RowGainTestSpec:
    golden = lambda x, gain: x * gain * {}
    tolerance = {{"float32": {{"standard": "stat_rel_err", "threshold": 0.01}}}}
"""
    for factor, passed in {1.005: True, 1.05: False}.items():
        (gain / "tests/assets/golden.py").write_text(spec.format(factor))
        assert check(input_shapes=((1, 1), (1,)), output_shapes=((1, 1),)).passed == passed


def test_a_row_that_would_check_less_than_it_seems_to_says_so(gain):
    bn3dlab.adopt(gain)
    with pytest.warns(UserWarning, match="Did you mean 'alpha'"):
        check(attributes={"alpah": 3})
    with pytest.raises(bn3dlab.DefinitionError, match="nothing would be checked"):
        check(output_shapes=(None,))
    with pytest.raises(bn3dlab.InputError, match="must count the inputs"):
        check(output_inplace_indexes=(0.0,))
    with pytest.raises(bn3dlab.InputError, match="too large"):
        check(input_data_ranges=((0, 10**400),))
    assert bn3dlab.check("row_gain", testcase="empty", backend="sim", tile=8).passed
    spec = "class RowGainTestSpec:\n    golden = compare = lambda x, gain: x * gain"
    (gain / "tests/assets/golden.py").write_text(spec)
    Path("one.csv").write_text('input_shapes,input_dtypes\n"((2, 17), (17,))",float32\n')
    assert "compare function is not run" in cli("check", "row_gain", "--cases", "one.csv", "--backend", "sim").output


def test_the_opdef_names_a_chips_own_file_and_the_inputs_whose_values_tiling_reads(gain):
    edit(gain / "op_host/row_gain_def.cpp", 'Input("gain")', 'Input("gain").ValueDepend(REQUIRED)')
    own = 'AddConfig("ascend950", OpAICoreConfig().ExtendCfgInfo("opFile.value", "newer"))'
    edit(gain / "op_host/row_gain_def.cpp", 'AddConfig("ascend950")', own)
    shutil.copy(gain / "op_kernel/row_gain.cpp", gain / "op_kernel/newer.cpp")
    sources = {chip: Path(kernel["source"]).stem for chip, kernel in bn3dlab.adopt(gain).kernels.items()}
    assert sources == {"ascend950": "newer", "ascend910b": "row_gain"}
    operator = bn3dlab.operators.find("row_gain")
    case = operator.case_of({"x": np.ones((2, 3), "f4"), "gain": np.array([4, 5, 6], "f4")})
    assert operator.make_inputs(case, 0)["gain"].tolist() == [4, 5, 6]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_unwritten_integer_is_far_from_the_right_one(dtype):
    right = np.arange(256).astype(dtype)
    assert np.abs(far_from(right).astype(int) - right).min() == 128


def sides(**fields):
    shapes = st.lists(st.integers(0, 9), max_size=3).map(tuple)
    formats, dtypes = st.sampled_from(["ND", "NCHW"]), st.sampled_from(["fp32", "bf16", "int8", "bool", "float64"])
    slots = st.builds(testcases.Slot, shapes, dtypes, formats, st.none() | shapes.filter(len), **fields)
    return st.lists(st.lists(slots, max_size=3), max_size=3)


NUMBERS = st.sampled_from([0, -3, 2**63, 0.5, 1e-30, math.inf, -math.inf])
BOUNDS = st.sampled_from([0, 0.001, 1])


@settings(max_examples=25)
@given(
    st.builds(
        testcases.Testcase,
        st.text(max_size=4),
        sides(span=st.lists(NUMBERS, min_size=2, max_size=4).map(tuple)).filter(any),
        st.none() | sides(tolerance=st.lists(BOUNDS, max_size=2).map(tuple), atol=st.none() | BOUNDS),
        st.dictionaries(st.text(max_size=3), NUMBERS | st.text(max_size=3) | st.lists(NUMBERS, max_size=2), max_size=2),
        st.sampled_from([(), (0,), (None, 1)]),
    )
)
def test_a_row_comes_back_from_its_cells(testcase):
    assert testcases.parse(testcases.cells_of(testcase)) == testcase
