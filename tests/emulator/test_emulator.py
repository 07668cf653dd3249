"""A whole kernel through `library` and `run`, the cost model, and the `emulate` command."""

import ctypes
import functools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, ROOT, assert_same_bits, cli, cli_json, need, python, shifted

from bn3dlab import BuildError, emulator

PROGRAMS = ROOT / "tests/programs"


@functools.cache
def chain_library():
    return ctypes.CDLL(emulator.library(PROGRAMS / "chain.asc", {}))


def make(rows=50, channels=37, dtype="fp32"):
    random = np.random.default_rng(rows)
    g, x = random.standard_normal((2, rows, channels)).astype(DTYPES[dtype])
    mean, variance = random.random((2, channels), np.float32) + 1
    return {"y": np.zeros_like(g), "g": g, "x": x, "mean": mean, "variance": variance}


def expected(arrays):
    g, x, k = arrays["g"].astype(np.float32), arrays["x"].astype(np.float32), np.float32(0.3)
    return ((g - (x - arrays["mean"]) * k / np.sqrt(arrays["variance"])) * k).astype(arrays["g"].dtype)


def launcher(addresses, tiling, dtype="fp32", buffers=2, cores=3, library=None):
    entry = getattr(library or chain_library(), dtype)
    pointers = [*map(ctypes.c_void_p, addresses)]
    return lambda: entry(*pointers, (ctypes.c_int64 * 3)(*tiling), buffers, cores, ctypes.c_float(0.3))


def chain(arrays, dtype="fp32", tile_rows=7, buffers=2, cores=3, rows=None, library=None, **options):
    tiling = rows or len(arrays["g"]), len(arrays["mean"]), tile_rows
    call = launcher([array.ctypes.data for array in arrays.values()], tiling, dtype, buffers, cores, library)
    memory = [emulator.Region(name, array.ctypes.data, array.nbytes, name != "y") for name, array in arrays.items()]
    return emulator.run(call, memory, **options)


def time_us(rows, channels=64, tile_rows=64, buffers=2, cores=64):
    """On addresses that are not mapped."""
    sizes = [4 * rows * channels] * 3 + [4 * channels] * 2
    memory = [emulator.Region(str(i), (i + 1) << 40, size, True) for i, size in enumerate(sizes)]
    call = launcher([region.address for region in memory], (rows, channels, tile_rows), "fp32", buffers, cores)
    result = emulator.run(call, memory, values=False)
    assert result.findings == []
    return result.launches[0].time_us


@given(
    st.integers(1, 40), st.integers(1, 130), st.sampled_from([*DTYPES]), *[st.integers(1, 4)] * 2, st.integers(1, 70)
)
def test_any_tiling_gives_numpys_bits_and_no_finding(rows, channels, dtype, tile_rows, buffers, cores):
    arrays = make(rows, channels, dtype)
    result = chain(arrays, dtype, tile_rows, buffers, cores, seed=rows)
    assert result.findings == []
    assert_same_bits(arrays["y"], expected(arrays))
    assert chain(arrays, dtype, tile_rows, buffers, cores, values=False).launches == result.launches


def test_the_time_does_not_depend_on_the_hosts_addresses_and_an_output_may_be_an_input():
    arrays = make()
    wanted, aligned = expected(arrays), chain(arrays)
    arrays["y"] = arrays["g"] = shifted(arrays["g"], 4)[0]
    assert chain(arrays) == aligned
    assert_same_bits(arrays["y"], wanted)


def test_an_overrun_is_refused_though_the_next_region_is_adjacent():
    both = np.zeros((51, 37), np.float32)
    result = chain({**make(51), "y": both[:50], "mean": both[50]})
    assert [finding.kind for finding in result.findings] == ["out-of-bounds"]
    assert "of y, which has 7400" in result.findings[0].message
    assert not both[50:].any()


def test_a_launch_outside_run_computes_values():
    arrays = make()
    launcher([array.ctypes.data for array in arrays.values()], (50, 37, 7))()
    assert_same_bits(arrays["y"], expected(arrays))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_children_get_their_own_results():
    def attempt(rows):
        arrays = make(rows)
        result = chain(arrays, rows=rows + rows % 2)
        if rows % 2:
            return {finding.kind for finding in result.findings} == {"out-of-bounds"}
        return not result.findings and np.array_equal(arrays["y"], expected(arrays))

    chain_library()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(attempt, range(2000, 2012)))
    if not (child := os.fork()):
        os._exit(0 if attempt(10) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_callers_flush_to_zero_is_ignored_and_kept():
    torch = pytest.importorskip("torch")
    arrays = make()
    arrays["x"][:], arrays["g"][:] = arrays["mean"], 1e-39
    wanted = expected(arrays).tobytes()
    flushing = torch.set_flush_denormal(True)
    try:
        chain(arrays)
        still_flushing = expected(arrays).tobytes() != wanted
    finally:
        torch.set_flush_denormal(False)
    assert (arrays["y"].tobytes(), still_flushing) == (wanted, flushing)


def test_the_timeline_shows_overlap_only_with_a_second_buffer():
    def overlaps(buffers):
        arrays = make(512, 64)
        (launch,) = chain(arrays, tile_rows=64, buffers=buffers, cores=1, timeline=True).launches
        assert launch.pipes["MTE2"].bytes == 2 * arrays["g"].nbytes + 2 * 256
        assert (launch.pipes["MTE3"].bytes, launch.pipes["MTE3"].instructions) == (arrays["y"].nbytes, 8)
        loads, work = ([span for span in launch.spans if span.pipe == pipe] for pipe in ("MTE2", "V"))
        assert [span.name for span in work] == ["Chain"] * 8
        assert all(a.start_us < a.end_us <= b.start_us < launch.time_us for a, b in pairwise(loads))
        return any(a.start_us < b.end_us and b.start_us < a.end_us for a in loads for b in work), launch.time_us

    (one, slow), (two, fast) = overlaps(1), overlaps(2)
    assert (one, two) == (False, True)
    assert fast < slow


def test_tiling_choices_move_the_time_as_the_vendor_describes():
    assert time_us(8, tile_rows=8, cores=1) < time_us(8, tile_rows=8, cores=64)
    assert time_us(65536) < time_us(65536, cores=8) < time_us(65536, cores=1)
    assert time_us(65536) < time_us(65536, tile_rows=1)
    assert time_us(16384, channels=31, tile_rows=1) > time_us(16384, channels=32, tile_rows=1)
    chip = emulator.CHIPS["ascend950"]
    assert time_us(65536) > 2 * 65536 * 256 / chip.constants["gm_bytes_per_us"]


def test_the_910b_takes_its_barriers_from_auto_sync_and_its_vector_times_from_the_vendors_rates():
    result = emulator.emulate(PROGRAMS / "chips.asc", chip="ascend910b", arguments=["no_barrier"], timeline=True)
    assert result.passed
    (launch,) = result.launches
    assert ([span.name for span in launch.spans], launch.register_instructions) == (["Duplicate", "Div"], 0)
    assert (launch.spans[1].end_us - launch.spans[1].start_us) * 1800 == pytest.approx(6400 / 32 + 31, rel=0.02)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak memory")
def test_memory_does_not_follow_the_size_of_the_tensors():
    code = f"""
        import sys; sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tests/emulator")]!r}
        import mmap, numpy as np
        from test_emulator import chain, make, time_us
        def peak_kib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        time_us(64)
        before = peak_kib()
        time_us(1 << 20, tile_rows=16)  # three tensors of 256 MiB, in 65536 tiles
        huge = {{name: np.frombuffer(mmap.mmap(-1, 1 << 30), np.float32).reshape(-1, 64) for name in "ygx"}}
        assert not chain({{**make(1, 64), **huge}}, rows=100).findings and huge["y"][99].all()
        print(peak_kib() - before)
    """
    assert int(python(code)) < 4096


@pytest.mark.slow  # it builds the runtime in an empty cache
def test_the_speed_benchmark_reports_every_figure():
    arguments = ["--shape", "1,3,2,4,5", "--dtype", "half", "--trials", "1", "--json"]
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from benchmarks.emulator import main; main({arguments})"
    report = json.loads(python(code))
    assert [(case["dtype"], case["layout"]) for case in report["cases"]] == [("fp16", "NCDHW"), ("fp16", "NDHWC")]
    assert all(case["elements_per_s"] > 0 and case["memory_over_tensors"] > 1 for case in report["cases"])
    assert min(report["runtime_build_s"], report["cases"][0]["build_s"], report["sweep_s"]) > 0
    assert not any(Path().iterdir())


@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.slow)])
def test_everything_builds_without_a_warning_and_findings_keep_their_lines(compiler, monkeypatch):
    need(compiler)
    usual = emulator.emulate(PROGRAMS / "twins.asc", arguments=["reload", "faulty", "second_set", "faulty"])
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("BN3DLAB_CXXFLAGS", "-Wall -Wextra -Wshadow -Werror")
    assert emulator.emulate(PROGRAMS / "twins.asc", arguments=["reload", "faulty", "second_set", "faulty"]) == usual
    arrays = make(dtype="bf16")
    result = chain(arrays, "bf16", library=ctypes.CDLL(emulator.library(PROGRAMS / "chain.asc", {})))
    assert (result.findings, len(result.launches)) == ([], 1)
    assert_same_bits(arrays["y"], expected(arrays))


PROGRAM = """
#include "kernel_operator.h"
#include "launch.h"
namespace mine {
template <int n, class T>
__global__ __vector__ void kernel(T text) {
    AscendC::PRINTF("%s %d %.1f\\n", text, int(AscendC::GetBlockIdx()), half(n));
    BODY;
}
}
int main() {
    mine::kernel<(2 > 1)>
        <<<static_cast<int>(8 >> 2),
           nullptr, nullptr>>>("<<<1>>>(");
    LAUNCH(mine::kernel<3>);
    return STATUS;
}
"""


@pytest.fixture
def program():
    Path("launch.h").write_text('#define LAUNCH(kernel) kernel<<<1, 0, nullptr>>>("macro")\n')
    Path("my program.asc").write_text(PROGRAM)
    return "my program.asc"


def test_the_command_runs_a_program_and_labels_its_times(program):
    report = cli_json("emulate", program, "-D", "BODY=", "-DSTATUS=0")
    assert report["stdout"] == "<<<1>>>( 0 1.0\n<<<1>>>( 1 1.0\nmacro 0 3.0\n"
    assert (report["exit_code"], report["findings"], report["time_source"]) == (0, [], "modelled")
    assert [(launch["name"], launch["blocks"]) for launch in report["launches"]] == [
        ("mine::kernel", 2),
        ("mine::kernel", 1),
    ]
    assert all(1.2 <= launch["time_us"] < 1.8 for launch in report["launches"])
    assert "us modelled" in cli("emulate", program, "-D", "BODY=", "-DSTATUS=0").stdout


def test_a_finding_a_failure_and_a_crash_each_exit_with_1(program):
    hang = "BODY=AscendC::WaitFlag<AscendC::HardEvent::V_S>(0)"
    done = cli("emulate", program, "-D", hang, "-DSTATUS=0")
    assert (done.exit_code, f"{Path(program).resolve()}:8: flag: WaitFlag" in done.stdout) == (1, True)
    assert cli_json("emulate", program, "-DBODY=", "-DSTATUS=3", status=1)["exit_code"] == 3
    crashed = cli_json("emulate", program, "-D", hang, "-DSTATUS=(__builtin_abort(), 0)", status=1)
    assert (crashed["exit_code"], len(crashed["findings"]), len(crashed["launches"])) == (-6, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-DBODY=AscendC::SyncAll<false>()"], "SyncAll with cube cores is not emulated"),
        (["-DBODY=AscendC::Mmad(text)"], "Mmad"),
        (["-DBODY=AscendC::Reg::MaskReg mask", "--chip", "ascend910b"], "Reg"),
        (["-DBODY=AscendC::SetCtrlSpr<60, 60>(0)", "--chip", "ascend910b"], "only Ascend 950 has this control bit"),
        (["-DBODY=AscendC::LocalTensor<bfloat16_t> t; Add(t, t, t, 8)", "--chip", "ascend910b"], "this element type"),
        (["-DBODY=", "-Dmain=other"], "with a main()"),
        (["--chip", "ascend95"], "Did you mean 'ascend950'"),
        (["-D", "1=2"], "NAME=VALUE"),
    ],
)
def test_bad_input_is_named_and_exits_with_2(program, arguments, message):
    done = cli("emulate", program, "-DSTATUS=0", *arguments)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert "missing.asc is not a file" in cli("emulate", "missing.asc").stderr


def test_a_kernel_has_line_tables_that_name_its_own_file_and_is_shared_between_folders(monkeypatch):
    need("addr2line", "nm")
    source = Path("k.asc").absolute()
    source.write_text('\n\nextern "C" __attribute__((visibility("default"))) int f() { return 7; }\n')
    library = emulator.library(source, {})
    (address,) = re.findall(r"(\w+) T f$", subprocess.check_output(["nm", library], text=True), re.MULTILINE)
    assert subprocess.check_output(["addr2line", "-e", library, address], text=True).strip() == f"{source}:3"
    monkeypatch.chdir(ROOT)
    assert emulator.library(source, {}) == library


def test_a_build_follows_its_headers_and_names_the_real_line():
    Path("extra").mkdir()
    source, header = Path("k.asc"), Path("extra/value.h")
    source.write_text('#include "value.h"\nextern "C" __attribute__((visibility("default"))) int f() { return V; }\n')
    for value in (1, 2):
        header.write_text(f"#define V {value}\n")
        assert ctypes.CDLL(emulator.library(source, {}, folders=[header.parent])).f() == value
    header.write_text("\n")
    with pytest.raises(BuildError, match=r"k\.asc:2:"):
        emulator.library(source, {}, folders=[header.parent])
