"""Whatever a kernel does, its caller lives on and gets a verdict."""

import math
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import BN, cli, cli_json, edit

import bn3dlab
from bn3dlab import plots

SOURCE = Path(__file__).with_name("wild.asc")
FAULTS = {"pointer": 1, "loop": 2, "calls": 3, "abort": 4, "recursion": 5}


def wild(golden=lambda x: {"y": x}):
    return bn3dlab.Kernel(
        "wild",
        SOURCE,
        "wild",
        inputs=lambda case, rng: {"x": rng.normal(size=case.shape).astype("f4")},
        golden=golden,
        launch=lambda case, config: {"blocks": 1, "arguments": ["x", "y", case.elements, case.options["fault"]]},
        options={"fault": 0},
        shapes=[(256,)],
    )


def check(golden=lambda x: {"y": x}, **keywords):
    return bn3dlab.check(wild(golden), backend="sim", **{"shape": (256,), **keywords})


def line_of(mark, source=SOURCE):
    (line,) = [n for n, text in enumerate(source.read_text().splitlines(), 1) if text.endswith(f"// {mark}")]
    return line


def worker_of_a_check():
    def golden(x):
        Path("worker").write_text(str(os.getpid()))
        return {"y": x}

    Path("worker").unlink(missing_ok=True)
    assert check(golden, seed=int.from_bytes(os.urandom(4), "little")).passed
    return int(Path("worker").read_text())


@pytest.mark.parametrize(
    ("mark", "limits", "kind", "cause"),
    [
        ("pointer", {}, "crash", "Segmentation fault"),
        ("abort", {}, "crash", "Aborted"),
        ("recursion", {}, "crash", "Segmentation fault"),
        ("loop", {"timeout": 0.5}, "timeout", "limit of 0.5 s"),
        ("calls", {"memory_limit": 150}, "memory", "limit of 150 MiB"),
    ],
)
def test_a_crash_or_a_hang_is_a_failed_verdict_with_its_cause_and_line(mark, limits, kind, cause):
    report = check(fault=FAULTS[mark], **limits)
    assert not report.passed and cause in report.reason and f"wild.asc:{line_of(mark)}" in str(report)
    assert [(f.kind, f.file, f.line) for f in report.findings] == [(kind, str(SOURCE), line_of(mark))]
    assert report.backend == "sim" and "No sign of a bug" not in report.details()
    assert check().passed


def test_a_kernel_that_ends_the_process_with_status_0_does_not_pass():
    report = check(fault=8)
    assert not report.passed and "exited with status 0" in report.reason


@pytest.mark.parametrize(("fault", "said"), [(6, r"bytes 10\d\d to \d+ of y"), (7, r"bytes -\d+ to \S+ of x")])
def test_a_raw_store_beside_a_tensor_is_a_finding_and_is_not_carried_out(fault, said):
    with pytest.raises(bn3dlab.HazardError, match=said) as raised:
        check(fault=fault)
    assert not raised.value.report.stray_writes


def test_a_trace_of_a_crash_has_the_finding_and_no_time():
    for function in (bn3dlab.trace, bn3dlab.explain):
        run = function(wild(), fault=1)
        assert [(f.kind, f.line) for f in run.findings] == [("crash", line_of("pointer"))]
        assert math.isnan(run.time_us) and "FAILED" in run.details() and "µs" not in run.details()
    for plot in (plots.time_spent, plots.tiling, lambda run: plots.timeline({"": run})):
        with pytest.raises(bn3dlab.CheckFailed, match="Segmentation"):
            plot(run)


def test_the_explorer_shows_a_crash_and_goes_on():
    explorer = plots.explorer(check(fault=1))
    assert ">FAILED<" in explorer.message.value and "wild.asc" in explorer.message.value and not explorer.plots.value
    explorer.controls["fault"].value = "0"
    assert ">PASSED<" in explorer.message.value and explorer.plots.value


def test_the_commands_fail_with_the_line():
    _, source = bn3dlab.new("mine")
    start = "GlobalTensor<T> xGm, zGm, yGm;"
    edit(source, start, f"{start}\nfor (volatile bool on = true; on;) on = true;  // loop")
    for command in (["check", "mine", "--backend", "sim"], ["trace", "mine", "--perfetto", "t.json"]):
        done = cli_json(*command, "--shape", "8,64", "--timeout", "0.5", status=1)
        assert [(f["kind"], f["line"]) for f in done["findings"]] == [("timeout", line_of("loop", source))]
        assert done.get("time_us") is None and not done.get("passed")


def test_the_other_rows_of_a_list_keep_their_results():
    Path("cases.csv").write_text("shape,fault\n256,0\n256,1\n256,2\n1000000x1000000,0\n512,0\n")
    done = bn3dlab.check_cases(wild(), "cases.csv", backend="sim", timeout=2).to_dict()
    assert [case["passed"] for case in done["cases"]] == [True, False, False, False, True]
    assert [case["reason"] for case in done["cases"] if "GiB" in case["reason"]] == [done["cases"][3]["reason"]]


@pytest.mark.parametrize(("file", "before"), [("kernel.cpp", "bn3dlab_entry("), ("tiling.h", "make_tiling(")])
def test_a_crash_in_a_cpu_kernel_or_its_tiling(kernels, file, before):
    source = kernels / BN / "cpu" / file
    head, name, tail = source.read_text().partition(before)
    source.write_text(head + name + tail.replace("{\n", "{\n*(volatile int*)8 = 0;  // wild\n", 1))
    report = bn3dlab.check(BN, shape=(2, 3, 4, 5, 6))
    assert [(f.kind, Path(f.file), f.line) for f in report.findings] == [("crash", source, line_of("wild", source))]
    if file == "tiling.h":
        with pytest.raises(bn3dlab.CheckFailed, match=f"tiling.h:{line_of('wild', source)}"):
            bn3dlab.tune(BN, shape=(2, 3, 4, 5, 6), trials=1)


def test_a_raw_store_beside_a_dumps_tensor_fails():
    with pytest.raises(bn3dlab.HazardError, match=r"out-of-bounds: Pointer write.* of y"):
        check(tensors={"x": np.ones(256, "f4")}, require_outputs=False, fault=6)


def test_an_interrupt_ends_an_endless_kernel():
    worker = psutil.Process(worker_of_a_check())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt = threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            check(fault=2)
    finally:
        interrupt.cancel()
        signal.signal(signal.SIGINT, before)
    assert not worker.is_running() and check().passed


@pytest.mark.parametrize("operator", ["mine", BN])
@pytest.mark.parametrize("command", [["check"], ["trace", "--values"], ["tune"]])
def test_a_case_that_cannot_fit_is_refused_with_its_size(operator, command):
    bn3dlab.new("mine")
    shape = "65536,4096" if operator == "mine" else "64,64,64,32,32"
    done = cli(*command, operator, "--backend", "sim", "--shape", shape, "--memory-limit", "2000")
    assert done.exit_code == 2 and "needs at least" in done.stderr and "limit is 2.0 GiB" in done.stderr
    assert operator == "mine" or "3.0 GiB" in done.stderr


def test_a_right_kernel_that_runs_out_of_memory_is_not_blamed():
    with pytest.raises(bn3dlab.InputError, match=r"too large.*--memory-limit"):
        bn3dlab.check(BN, shape=(8, 64, 16, 32, 32), backend="sim", memory_limit=120)


def test_a_golden_that_crashes_is_not_held_against_the_kernel():
    with pytest.raises(bn3dlab.BackendError, match="Aborted"):
        check(lambda x: os.abort())


@pytest.mark.parametrize("limits", [{"timeout": 0}, {"timeout": "1"}, {"memory_limit": math.nan}])
def test_a_bad_limit_is_named(limits):
    with pytest.raises(bn3dlab.InputError, match=f"{next(iter(limits))} must be a number above 0"):
        check(**limits)


def test_the_worker_stays_warm_and_is_replaced_if_it_is_killed():
    first = worker_of_a_check()
    assert worker_of_a_check() == first != os.getpid()
    os.kill(first, signal.SIGKILL)
    assert worker_of_a_check() != first


def test_a_warm_worker_sees_an_edit_to_a_module_that_the_golden_imports(monkeypatch):
    def golden(x):
        import factor_of_the_golden

        return {"y": x * factor_of_the_golden.FACTOR}

    monkeypatch.syspath_prepend(Path.cwd())
    for factor, passes in [("1", True), ("2.0", False)]:
        Path("factor_of_the_golden.py").write_text(f"FACTOR = {factor}\n")
        assert check(golden).passed == passes
    del sys.modules["factor_of_the_golden"]


def test_prints_and_warnings_reach_the_caller(capsys):
    def golden(x):
        warnings.warn("from the golden", RuntimeWarning, stacklevel=1)
        return {"y": x}

    with pytest.warns(RuntimeWarning, match="from the golden"):
        assert check(golden, fault=9).passed
    assert capsys.readouterr().out == "seen by the caller\n"
    assert not check(fault=10, timeout=3).passed
    printed = capsys.readouterr().out
    assert len(printed) < 3 << 20 and printed.endswith("left out.)\n")


def test_threads_check_at_the_same_time():
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(lambda fault: check(fault=fault).passed, [0, 1, 0, 1])] == [True, False, True, False]
