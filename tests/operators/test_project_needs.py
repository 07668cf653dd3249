"""What a project needs beyond its folder: its repository's files, the user's opbase, and what bn3dlab leaves out."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, cli, edit

import bn3dlab
from bn3dlab.core.errors import InputError, Unsupported
from bn3dlab.projects.discovery import project_files

# A stand-in of our own, with opbase's layout and none of its code.
OPBASE = {
    "pkg_inc/op_common/atvoss/util/scale.h": (
        "template <class T>\n"
        "__aicore__ inline void Scale(const AscendC::LocalTensor<T>& values, T factor, uint32_t count) {\n"
        "    AscendC::Muls(values, values, factor, count);\n"
        "}\n"
    ),
    "pkg_inc/op_common/atvoss/elewise/piece.h": "namespace Ops::Base { OPBASE_API int64_t Piece(int64_t columns); }\n",
    "src/op_common/atvoss/elewise/piece.cpp": (
        '#include "op_common/atvoss/elewise/piece.h"\n'
        "namespace Ops::Base { int64_t Piece(int64_t columns) { return columns < 64 ? columns : 64; } }\n"
    ),
}
CASE = {"testcase": "plain", "backend": "sim"}
CUBE = "template <class T> __aicore__ void Product(T c, T a, T b) { Mmad(c, a, b, {}); }\n"
OPENING = "using namespace AscendC;"


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def gain(tmp_path_factory, monkeypatch):
    """At test_adopt's path, with whose builds it shares the cache."""
    for name in ("BN3DLAB_OPBASE", "ASCEND_HOME_PATH"):
        monkeypatch.delenv(name, raising=False)
    home = tmp_path_factory.getbasetemp() / "projects" / "the user's"
    shutil.rmtree(home, ignore_errors=True)
    return shutil.copytree(ROOT / "tests/projects", home) / "repository/norm/row_gain"


@pytest.fixture
def on_atvoss(gain):
    kernel, tiling = gain / "op_kernel/row_gain.cpp", gain / "op_host/row_gain_tiling.cpp"
    edit(kernel, OPENING, f'#include "atvoss/util/scale.h"\n{OPENING}')
    edit(kernel, "Muls(out, out, ", "Scale(out, ")
    edit(tiling, "namespace optiling {", '#include "atvoss/elewise/piece.h"\nnamespace optiling {')
    edit(tiling, "std::min<int64_t>(columns, ub / 4 / sizeof(float) / 64 * 64)", "Ops::Base::Piece(columns)")
    return gain


def test_atvoss_is_built_from_the_opbase_beside_the_repository(on_atvoss):
    with pytest.raises(Unsupported, match=r"uses atvoss.*git clone.*BN3DLAB_OPBASE"):
        bn3dlab.adopt(on_atvoss)
    base = write(on_atvoss.parents[2] / "opbase", OPBASE)
    bn3dlab.adopt(on_atvoss)
    assert bn3dlab.check("row_gain", **CASE).passed
    assert {base / name for name in OPBASE} <= project_files(on_atvoss)

    header = base / "pkg_inc/op_common/atvoss/util/scale.h"
    edit(header, "factor, count);", "factor, count + 4096);")
    failed = cli("check", "row_gain", "--testcase", "plain", "--backend", "sim")
    assert failed.exit_code == 1 and f"{header}:3" in failed.output


def test_op_py_names_an_opbase_before_the_setting(on_atvoss, tmp_path, monkeypatch):
    monkeypatch.setenv("BN3DLAB_OPBASE", str(tmp_path))
    with pytest.raises(InputError, match=r"BN3DLAB_OPBASE names .* which has no pkg_inc"):
        bn3dlab.adopt(on_atvoss)
    base = write(tmp_path / "mine", OPBASE)
    text = f"import bn3dlab\nOPERATOR = bn3dlab.Project('named', {str(on_atvoss)!r}, opbase={str(base)!r})\n"
    write(tmp_path, {"work/kernels/named/op.py": text, "work/bn3dlab.toml": "version = 1\n"})
    monkeypatch.chdir(tmp_path / "work")
    assert bn3dlab.check("named", **CASE).passed


def test_cann_has_the_headers_of_atvoss_and_not_its_tiling(on_atvoss, tmp_path, monkeypatch):
    write(tmp_path / "cann/x86_64-linux", {name: text for name, text in OPBASE.items() if name.startswith("pkg_inc")})
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    bn3dlab.adopt(on_atvoss)
    with pytest.raises(Unsupported, match=r"not the sources of its tiling.*git clone"):
        bn3dlab.check("row_gain", **CASE)
    edit(on_atvoss / "op_host/row_gain_tiling.cpp", "Ops::Base::Piece(columns)", "std::min<int64_t>(columns, 64)")
    assert bn3dlab.check("row_gain", **CASE).passed


def test_a_cube_kernel_is_refused_before_its_host_code_is_built(gain):
    write(gain, {"op_kernel/product.h": f"// A product.\n{CUBE}", "op_host/more.cpp": "#error never read\n"})
    edit(gain / "op_kernel/row_gain.cpp", OPENING, f'#include "product.h"\n{OPENING}')
    edit(gain / "op_host/row_gain_def.cpp", "OP_ADD(RowGain);", "OP_ADD(RowGain); matmul_tiling::Unknown tiling;")
    with pytest.raises(Unsupported, match=r"cube cores.*Mmad at op_kernel/product.h:2"):
        bn3dlab.adopt(gain)
    assert not Path("kernels").exists()


def test_cube_code_for_one_chip_leaves_the_other(gain):
    edit(gain / "op_kernel/row_gain.cpp", OPENING, f"#if __CCE_AICORE__ == 220\n{CUBE}#endif\n{OPENING}")
    adoption = bn3dlab.adopt(gain)
    assert list(adoption.kernels) == ["ascend950"] and "Not on ascend910b" in adoption.notes[0]
    with pytest.raises(Unsupported, match="cube cores on ascend910b"):
        bn3dlab.check("row_gain", shape=(2, 17), backend="sim", chip="ascend910b")


def test_a_vector_kernel_may_mention_the_cube_cores(gain):
    unused = '#include "lib/matmul_intf.h"\n// Mmad(c, a, b)\n#define NEVER Mmad(c, a, b)\n#if 0\nMmad(c);\n#endif\n'
    edit(gain / "op_kernel/row_gain.cpp", OPENING, unused + OPENING)
    with (gain.parent / "row_common/op_kernel/row_copies.h").open("a") as shared:
        shared.write(CUBE)
    assert list(bn3dlab.adopt(gain).kernels) == ["ascend950", "ascend910b"]


def test_the_entry_may_lie_in_a_header_and_be_marked_by_a_macro(gain):
    source = gain / "op_kernel/row_gain.cpp"
    edit(source, 'extern "C" __global__ __aicore__', '#define KERNEL_API extern "C" __global__ __aicore__\nKERNEL_API')
    source.rename(source.with_name("body.h"))
    source.write_text('#include "body.h"\n')
    assert bn3dlab.adopt(gain).kernels["ascend950"]["source"] == "op_kernel/row_gain.cpp"
    assert bn3dlab.check("row_gain", **CASE).passed


def test_the_files_of_a_project_are_those_that_its_builds_may_read(gain):
    repository = gain.parents[1]
    read = {"common/inc/op_host/limits.h": "", "common/src/limits.cpp": "", "common/inc/op_kernel/lanes.h": ""}
    others = {"common/inc/op_kernel/unused.h": "", "norm/other/op_kernel/other.h": "", "norm/other/op_host/o.cpp": ""}
    write(repository, read | others)
    edit(
        gain / "op_host/row_gain_tiling.cpp",
        "namespace optiling {",
        '#include "op_host/limits.h"\nnamespace optiling {',
    )
    edit(gain / "op_kernel/row_gain.cpp", OPENING, f'#include "../inc/lanes.h"\n{CUBE}{OPENING}')
    files = {path.relative_to(repository).as_posix() for path in project_files(gain) if path.is_relative_to(repository)}
    shared = {"norm/row_common/op_kernel/row_copies.h", "scripts/kernel/binary_config/ascendc_config.json"}
    assert {*read, *shared, "norm/row_gain/tests/assets/golden.py"} <= files and not files & others.keys()
    (gain / "op_host/row_gain_def.cpp").unlink()
    assert repository / "common/inc/op_kernel/lanes.h" in project_files(gain)
