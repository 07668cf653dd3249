"""A project is built as the vendor builds it: its CMake files, its repository's table, its macros, and on a card."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, edit, python

import bn3dlab
from bn3dlab.core.errors import Infeasible
from bn3dlab.projects import cmake_files, kernel_build
from bn3dlab.projects.opdef import OpDef

OFF = "npu_op_kernel_options(kernels ALL OPTIONS --cce-auto-sync=off)"
ON = OFF.replace("=off", "=on")
FROM = "npu_op_kernel_options(kernels ALL OPTIONS ${FLAGS})"
TABLE = "scripts/kernel/binary_config/ascendc_config.json"
ROW = {"input_shapes": ((2, 17), (17,)), "input_dtypes": "'float16'", "output_dtypes": "'float16'"}
ROW |= {"output_shapes": ((2, 17),)}


@pytest.fixture
def gain(tmp_path_factory):
    """At test_adopt's path, with whose builds it shares the cache."""
    home = tmp_path_factory.getbasetemp() / "projects" / "the user's"
    shutil.rmtree(home, ignore_errors=True)
    return shutil.copytree(ROOT / "tests/projects", home) / "repository/norm/row_gain"


def found(folder, cmake=None, chip="ascend950"):
    if cmake is not None:
        (folder / "op_kernel/CMakeLists.txt").write_text(cmake)
    return kernel_build.find(folder, OpDef("RowGain", (), (), (), ()), chip)


@pytest.mark.parametrize(
    ("cmake", "auto_sync"),
    [
        (f"if(NOT DEBUG_SYNC)\n{OFF}\nelse()\n{ON}\nendif()", False),
        (f"if(DEBUG_SYNC)\n{OFF}\nendif()", True),
        (f'if("ascend910b" IN_LIST ASCEND_COMPUTE_UNIT)\n{OFF}\nendif()', True),
        (f"include(../flags.cmake)\n{FROM}", False),
        (f"function(mine)\n{OFF}\nendfunction()\nmine()", False),
        (f"function(never_called)\n{OFF}\nendfunction()\n#[[\n{OFF}\n]]", True),
        (f"set(FLAGS ${{FLAGS}} -g)\n{FROM}", True),
        (f"{OFF}\nnpu_op_kernel_options(kernels RowGain OPTIONS -g)", False),
        (f"{OFF}\nnpu_op_kernel_options(kernels ALL OPTIONS -g)", True),
        ("npu_op_kernel_options(kernels ALL OPTIONS -I${TOOLKIT}/include)", True),
        ("add_ops_compile_options(OP_NAME RowGain OPTIONS --cce-auto-sync=off)", False),
        ("add_kernel_sources(AUTO_SYNC OFF)", True),
        ("cmake_minimum_required(VERSION 2.8)\nproject(p CXX)\nfind_package(ASC REQUIRED)\nadd_all_ut_sources()", True),
    ],
)
def test_cmake_settles_auto_sync(gain, cmake, auto_sync):
    (gain / "flags.cmake").write_text("set(FLAGS --cce-auto-sync=off)")
    built = found(gain, cmake)
    assert (built.auto_sync, built.notes) == (auto_sync, [])


@pytest.mark.parametrize(
    ("cmake", "reason"),
    [
        (FROM, "FLAGS"),
        (f"if(DEFINED ENV{{FAST}})\n{OFF}\nendif()", "FAST"),
        (f"if(OF_THE_REPOSITORY)\n{OFF}\nendif()", "OF_THE_REPOSITORY"),
        (f"execute_process(COMMAND cat flags OUTPUT_VARIABLE FLAGS)\n{FROM}", "a program's output"),
        ("include(missing.cmake)", "missing.cmake"),
        ("our_own_options()", "our_own_options"),
        ("if(", "CMakeLists.txt:1"),
        (f"while(TRUE)\nset(A {'a' * 4000})\nendwhile()", "did not come to an end"),
    ],
    ids=lambda value: value[:20],
)
def test_auto_sync_that_cannot_be_settled_is_off_with_a_note(gain, cmake, reason):
    (gain.parents[1] / "CMakeLists.txt").write_text("set(OF_THE_REPOSITORY ON)")
    built = found(gain, cmake)
    assert not built.auto_sync and "taken as off" in built.notes[0] and reason in built.notes[0]


def test_cmake_that_waits_is_stopped(gain, monkeypatch):
    monkeypatch.setattr(cmake_files, "SECONDS", 0.3)
    os.mkfifo(gain / "op_kernel/pipe")
    assert "did not come to an end" in found(gain, "file(READ pipe TEXT)").notes[0]


def test_the_top_file_and_the_presets_count(gain):
    (gain / "CMakeLists.txt").write_text(
        "project(p)\ninclude(${CMAKE_SOURCE_DIR}/a.cmake)\nadd_subdirectory(op_kernel)"
    )
    (gain / "a.cmake").write_text("if(FAST)\nset(FLAGS --cce-auto-sync=off -DTILE=${TILE} -DA -UA)\nendif()")
    assert found(gain, FROM).auto_sync
    variables = {"FAST": {"type": "BOOL", "value": "True"}, "TILE": "8"}
    presets = {"configurePresets": [{"name": "default", "cacheVariables": variables}]}
    (gain / "CMakePresets.json").write_text(json.dumps(presets))
    built = found(gain)
    assert (built.auto_sync, built.defines, built.notes) == (False, {"TILE": "8"}, [])


def test_cmake_writes_nothing_and_runs_again_only_after_an_edit(gain, monkeypatch):
    (gain.parent / "flags.txt").write_text("-DTILE=1")
    cmake = f"""
        set(HERE ${{CMAKE_CURRENT_SOURCE_DIR}})
        file(STRINGS ../../flags.txt FLAGS)
        file(WRITE ${{HERE}}/made "")
        file(REMOVE row_gain.cpp)
        configure_file(row_gain.cpp ${{HERE}}/copy COPYONLY)
        execute_process(COMMAND ${{CMAKE_COMMAND}} -E touch ${{HERE}}/touched)
        add_subdirectory(../op_host ${{HERE}}/build)
        {FROM}"""
    (gain / "op_host/CMakeLists.txt").write_text("")
    (gain / "op_kernel/CMakeLists.txt").write_text(cmake)
    before = sorted(gain.rglob("*"))
    assert found(gain).defines == {"TILE": "1"} and sorted(gain.rglob("*")) == before
    (gain.parent / "flags.txt").write_text("-DTILE=2")
    assert found(gain).defines == {"TILE": "2"}
    monkeypatch.delattr(cmake_files, "_run")
    assert found(gain).defines == {"TILE": "2"}


def test_only_the_operators_own_row_for_the_chip_counts(gain):
    (gain.parents[1] / TABLE).write_text("""[
        {"name": "Another", "compute_units": ["ascend910b",], "auto_sync": false,},
        {"name": "Unclosed", "compute_units": ["ascend910b"], "auto_sync": false,
        {"name": "RowGain", "compute_units": ["ascend950"], "auto_sync": false,
         "compile_options": {"ascend950": ["-DA=1", "-mllvm -cce-aicore-dcci-before-kernel-end=false"]}},
    ]""")
    listed = found(gain)
    assert (listed.auto_sync, listed.defines, listed.options[0]) == (False, {"A": "1"}, "--cce-no-dcache-flush")
    assert found(gain, chip="ascend910b").auto_sync
    assert found(shutil.copytree(gain, gain.parents[1] / "experimental/norm/row_gain")).auto_sync
    assert found(gain, "add_kernel_sources(OPTIONS -DB=2)").defines == {"B": "2"}
    edit(gain.parents[1] / TABLE, '"ascend950"], "auto_sync": false', '"ascend950"], "auto_sync": no')
    with pytest.raises(bn3dlab.DefinitionError, match="The entry of RowGain"):
        found(gain)


def test_an_absent_input_has_no_macros_and_the_build_has_the_vendors_own(gain):
    bn3dlab.adopt(gain)
    guard = "#if defined(ORIG_DTYPE_BIAS) || !HIGH_PERFORMANCE || !defined(DETERMINISTIC_MODE)\n#error\n#endif\n"
    edit(gain / "op_kernel/row_gain.cpp", "using namespace", f"{guard}using namespace")
    assert bn3dlab.check("row_gain", testcase=ROW, backend="sim", chip="ascend950").passed


@pytest.mark.parametrize("cells", [{"input_dtypes": ("float16", "float32")}, {"input_formats": ("FRACTAL_NZ", "ND")}])
def test_a_case_that_the_chips_opdef_does_not_list_is_refused(gain, cells):
    bn3dlab.adopt(gain)
    with pytest.raises(Infeasible, match="for ascend910b does not list x as fp16"):
        bn3dlab.trace("row_gain", testcase=ROW | cells, chip="ascend910b")


def test_a_card_gets_the_vendors_macros_options_and_launch(gain, monkeypatch):
    """On stand-ins, which prove nothing about a card."""
    branch = (
        "#if ORIG_DTYPE_X == DT_BF16 || FORMAT_X == FORMAT_NCHW\n#error\n#endif\n#define ASCENDC_TPL_ARGS_DECL(...)\n"
    )
    edit(gain / "op_kernel/row_gain.cpp", "using namespace", f"{branch}using namespace")
    edit(gain / "op_kernel/row_gain.cpp", "    if (TILING_KEY_IS(10))", "    SyncAll();\n    if (TILING_KEY_IS(10))")
    launch = "context->SetScheduleMode(1);\ncontext->SetLocalMemorySize(4096);\n"
    edit(gain / "op_host/row_gain_tiling.cpp", "context->SetTilingKey", f"{launch}context->SetTilingKey")
    options = "--cce-no-dcache-flush --cce-simd-vf-fusion=true --save-temp-files -Werror"
    (gain / "op_kernel/CMakeLists.txt").write_text(f"add_kernel_sources(OPTIONS {options})")
    bn3dlab.adopt(gain)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(ROOT / "tests/standins/cann"))
    monkeypatch.setenv("STANDIN_PYTHON", sys.executable)
    monkeypatch.setenv("STANDIN_LOG", str(Path("log.json").resolve()))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests/standins'}:{ROOT}")
    # The folder's name makes this a build that no cache has.
    edit(gain / "op_kernel/row_gain.cpp", "using namespace", f"// {os.getpid()} {Path.cwd()}\nusing namespace")
    assert python(f"import bn3dlab; print(bn3dlab.check('row_gain', testcase={ROW}, backend='npu').passed)") == "True"
    log = json.loads(Path("log.json").read_text())
    assert {*options.split()[:2], "-DASCENDC_TPL_KERNEL", "-DBN3DLAB_DYNAMIC_UB=4096"} <= {*log["arguments"]}
    assert "__schedmode__(1) __global__ __mix__(0, 1) void bn3dlab_entry" in log["code"]
    assert "BN3DLAB_DYNAMIC_UB, bn3dlab_stream>>>" in log["code"]
