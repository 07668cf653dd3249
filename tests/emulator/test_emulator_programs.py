"""`emulate` on programs of several files, on those that lack names, and on those that do not end."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, cli, cli_json, need

from bn3dlab import BuildError, emulator
from bn3dlab.emulator import builds

PROGRAMS = ROOT / "tests/programs"
ENDLESS = str(PROGRAMS / "endless.asc")
linux = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads Linux's /proc")


@pytest.mark.slow
def test_a_unit_test_runs_with_its_kernel_on_the_vendors_harness():
    need("gtest")
    folder = PROGRAMS / "unit_test"
    options = ["--source", folder / "scale.cpp", "--include", folder / "scale_tiling_def.h", "--output", "built"]
    report = cli_json("emulate", *map(str, [folder / "test_scale.cpp", *options]), "-DDTYPE_X=float")
    assert "[  PASSED  ] 1 test" in report["stdout"]
    assert (report["findings"], [launch["name"] for launch in report["launches"]]) == ([], ["scale"] * 2)
    assert Path("built").is_file()


def test_a_unit_test_without_gtest_is_told_what_to_install():
    Path("t.cpp").write_text('#include "gtest/on_no_machine.h"\nTEST(a, b) {}\n')
    done = cli("emulate", "t.cpp")
    assert (done.exit_code, "apt install libgtest-dev" in done.stderr) == (2, True)


def test_the_host_and_the_device_may_each_define_a_function():
    Path("k.asc").write_text(
        """__aicore__ inline int Side(int n) { return n + 1; }
        int Side(int n) { return n + 2; }
        __global__ __aicore__ void k() { if (true) { printf("}"); } printf("%d", Side(0)); }
        int main() { k<<<1>>>(); printf("%d", Side(0)); }"""
    )
    assert emulator.emulate("k.asc").stdout == "}12"


def test_a_build_with_no_tiling_key_is_a_finding_and_not_an_empty_kernel():
    Path("k.asc").write_text(
        '#include "kernel_operator.h"\nvoid k() { if (TILING_KEY_IS(3)) puts("3"); }\nint main() { k<<<1>>>(); }'
    )
    (finding,) = emulator.emulate("k.asc").findings
    assert "has no tiling key" in finding.message
    assert emulator.emulate("k.asc", {"TILING_KEY_VAR": "3"}).stdout == "3\n"


@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.slow)])
def test_one_message_names_all_that_is_missing(compiler, monkeypatch):
    need(compiler)
    Path("k.asc").write_text(
        """#include "c_api/asc_simd.h"
        #include "kernel_operator.h"
        #include "atvoss/util/dag.h"
        void k(AscendC::LocalTensor<float> t, AscendC::LocalTensor<fp8_e5m2_t> small) {
            AscendC::Mmad(t);
            Frobnicate(t);
            t.GetShapeOfThings();
            AscendC::Tanh(t);
            AscendC::Add(small, small, small, 32);
        }"""
    )
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BuildError) as raised:
        builds.program([Path("k.asc")], Path("k"), builds.Options({}, "ascend950", True, ()))
    summary = "\n".join(str(raised.value).splitlines()[:5])
    for name in ("asc_simd.h", "dag.h", "Mmad", "Frobnicate", "GetShapeOfThings", "Tanh", "this element type"):
        assert name in summary


@pytest.mark.parametrize(
    ("how", "flag", "value"),
    [
        ("loop", "--time-limit", "0.3"),
        ("print", "--output-limit", "0.5"),
        pytest.param("instructions", "--memory-limit", "48", marks=linux),
    ],
)
def test_a_limit_stops_the_program_and_names_its_flag(how, flag, value):
    report = cli_json("emulate", ENDLESS, how, flag, value, status=1)
    assert f"limit of {value} " in report["limit"]
    assert flag in report["limit"]
    assert len(report["stdout"]) < 1 << 20


def test_bad_limits_and_files_are_refused():
    for arguments, words in (
        (["--time-limit", "0"], "must be above 0"),
        (["--source", "absent.cpp"], "absent.cpp is not a file"),
        (["--output", ENDLESS], "would replace"),
    ):
        done = cli("emulate", ENDLESS, *arguments)
        assert (done.exit_code, words in done.stderr) == (2, True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@linux
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_output_comes_while_the_program_runs_and_no_process_outlives_the_command(number):
    command = [sys.executable, "-c", "from bn3dlab.cli import main; main()", "emulate", ENDLESS, "child"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        pids = process.stdout.readline().split()
        assert [is_running(pid) for pid in pids] == [True, True]
        process.send_signal(number)
    for _ in range(3000):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.01)
    pytest.fail(f"{pids} still run")
