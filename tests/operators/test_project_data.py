"""What a project's kernel and golden are given, and which of its outputs are judged."""

import shutil
from pathlib import Path

import pytest
from support import ROOT

import bn3dlab
from bn3dlab.cases.case_file import read_cases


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
