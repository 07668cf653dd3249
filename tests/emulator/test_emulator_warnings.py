"""Warnings of what only the vendor's compiler would refuse. The lines that deserve one name it in a comment."""

import re
from pathlib import Path

import pytest
from support import BN, cli, cli_json, edit, need

import bn3dlab
from bn3dlab import emulator
from bn3dlab.calls import tuned_table

SOURCE = """#include "kernel_operator.h"
namespace mine {
template <int> void Order() {}
struct Part {};
inline void Nop() {}
inline void inside() { Order<1>(); Part part; (void)part; Nop(); }
}
struct Mode {};  // collision on 950
template <class T> __global__ __vector__ void k(int64_t n, uint16_t small) {
    using namespace mine;
    Order<1>();  // collision on 950
    mine::Order<2>();
    AscendC::DataCopyExtParams wide{1, n, 0, 0, 0};  // narrowing
    AscendC::DataCopyExtParams fine{small, static_cast<uint32_t>(n), 0, 0, 0}, round(1, n, 0, 0, 0);
    AscendC::UnaryRepeatParams strides = {small, 1, small, 8};  // narrowing
    T own[] = {n};  // narrowing
    AscendC::ResetCtrlSpr<48, 48>();  // unavailable on 910b
    AscendC::Nop();  // unavailable on 910b
#if ASC_DEVKIT_MINOR >= 1 || BN3DLAB_CANN >= 901
    AscendC::SetCtrlSpr<48, 48>(0);
    auto event = AscendC::HardEvent::MTE3_MTE3;  // unavailable
#endif
    printf("SetCtrlSpr");
}
int main() { k<int32_t><<<1>>>(8, 8); }
"""


def marked(chip):
    marks = (re.search(r"// (\w+)(?: on (\w+))?", line) for line in SOURCE.splitlines())
    return [(mark[1], line) for line, mark in enumerate(marks, 1) if mark and chip.endswith(mark[2] or "")]


@pytest.mark.parametrize("chip", ["ascend950", "ascend910b"])
@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.slow)])
def test_each_kind_is_found_at_its_line_and_nowhere_else(compiler, chip, monkeypatch):
    need(compiler)
    monkeypatch.setenv("CXX", compiler)
    Path("a b.asc").write_bytes(SOURCE.replace("\n", "\r\n").encode())
    found = emulator.warnings("a b.asc", chip=chip)
    assert [(warning.kind, warning.line) for warning in found] == marked(chip)
    assert {warning.file for warning in found} == {str(Path("a b.asc").absolute())}


def test_emulate_shows_them_and_passes():
    Path("k.asc").write_text(SOURCE)
    report = cli_json("emulate", "k.asc")
    assert [(warning["kind"], warning["line"]) for warning in report["warnings"]] == marked("ascend950")
    assert "k.asc:11: warning: Order collides" in cli("emulate", "k.asc").stdout


def test_a_source_that_refuses_a_release_says_so():
    Path("k.asc").write_text("\n#if defined(BN3DLAB_CANN) && BN3DLAB_CANN < 901\n#error too old\n#endif\n")
    (warning,) = emulator.warnings("k.asc")
    assert (warning.line, "CANN 9.0" in warning.message, "too old" in warning.message) == (3, True, True)


def test_check_and_export_show_them_and_pass(kernels):
    source = kernels / BN / "ascend/kernel.asc"
    edit(source, source.read_text().splitlines()[0], "struct Pos {};")
    operator = bn3dlab.operators.find(BN)
    kernel = bn3dlab.backends.kernel_for(operator, operator.case((2, 3, 4, 5, 6), "fp32"), "sim")
    Path("results").mkdir(exist_ok=True)
    winner = {"config": kernel.tiler.complete({}), "time_us": 5.0, "time_source": "modelled", "study": "s"}
    tuned_table.record(Path("results"), kernel, winner)
    for command in (
        ["check", BN, "--shape", "2,3,4,5,6", "--backend", "sim"],
        ["export", "--results", "results", "--budget", 1],
    ):
        assert [(Path(w["file"]), w["line"]) for w in cli_json(*command)["warnings"]] == [(source, 1)]
        assert "kernel.asc:1: warning: Pos collides" in cli(*command).stdout
