"""No lost work: variants that misbehave, and sweeps that are interrupted, killed or out of disk."""

import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import BN, edit
from tuning_support import hung_worker, processes_here, states, statuses, tried, until

import bn3dlab

IN_ORDER = [{"n": n} for n in range(5)]


@pytest.fixture
def toy(toy):
    yield toy
    left = processes_here()
    for process in left:
        process.kill()
    assert not left


def test_a_hang_and_a_crash_are_recorded_and_the_sweep_goes_on(toy):
    kernel = toy(5, faults=".h.a.")
    sweep = kernel.tune(timeout=2)
    assert statuses(sweep) == {0: "ok", 1: "timeout", 2: "ok", 3: "crash", 4: "ok"}
    reasons = {trial.status: trial.reason for trial in sweep.trials}
    assert "limit of 2 s" in reasons["timeout"]
    assert "Aborted" in reasons["crash"] and "last words" in reasons["crash"]
    assert not processes_here()
    Path("go").touch()
    assert kernel.tune(timeout=2) == sweep
    assert statuses(kernel.tune(timeout=60)) == {0: "ok", 1: "ok", 2: "ok", 3: "crash", 4: "ok"}


def test_a_trial_over_the_memory_limit_is_a_crash_until_the_limit_is_raised(toy):
    kernel = toy(2, faults=".m")
    sweep = kernel.tune(memory_limit=300)
    assert statuses(sweep) == {0: "ok", 1: "crash"} and "limit of 300 MiB" in sweep.trials[1].reason
    assert statuses(kernel.tune(memory_limit=2000)) == {0: "ok", 1: "ok"}


def test_a_tile_that_overflows_the_buffer_is_refused_with_both_figures():
    case = {"shape": (64, 8, 8, 128, 128), "backend": "sim", "warm_start": [{"tile": 48000, "buffers": 2}]}
    with pytest.raises(ValueError, match=r"needs \d{6,} bytes.* \d{6}"):
        bn3dlab.tune(BN, **case)


def test_wrong_numbers_of_each_kind_spoil_no_other_trial(toy, capfd):
    sweep = toy(8, faults="w+ri.xp.").tune(warm_start=[{"n": n} for n in range(8)])
    assert list(statuses(sweep).values()) == ["wrong"] * 4 + ["ok", "crash", "ok", "ok"]
    assert sweep.trials[2].reason.startswith("After repeated launches")
    assert "wrote to its input grads" in sweep.trials[3].reason
    assert (sweep.best.config, sweep.default.time_us) == ({"n": 4}, None)
    assert "chatter" not in "".join(capfd.readouterr())


def test_a_finalist_that_crashes_late_is_recorded_and_does_not_win(toy):
    kernel = toy(3, "[100, 80, 90][n]", ".l.")
    sweep = kernel.tune()
    assert (statuses(sweep), sweep.best.config) == ({0: "ok", 1: "crash", 2: "ok"}, {"n": 2})
    assert kernel.tune().to_dict()["trials"] == sweep.to_dict()["trials"]


def test_a_tiling_function_that_crashes_is_named(toy):
    kernel = toy(3)
    edit(
        kernel.folder / "tiling.h",
        "    return {knobs.n,",
        "    if (knobs.n == 2) __builtin_trap();\n    return {knobs.n,",
    )
    with pytest.raises(bn3dlab.BackendError, match="tiling function"):
        kernel.tune()


def compiler_that(action, monkeypatch):
    """Does the action in place of building the variant with n = 1, until the file `go` exists."""
    script = Path("cxx").resolve()
    real = shutil.which("g++") or shutil.which("c++")
    script.write_text(f'#!/bin/sh\ncase "$*" in *-DN=1*) [ -e go ] || {{ {action}; }};; esac\nexec {real} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    edit(Path("kernels", BN, "cpu/knobs.toml"), "values", 'define = "N"\nvalues')


def test_a_build_that_hangs_is_killed_with_its_compiler(toy, monkeypatch):
    kernel = toy(2)
    compiler_that("sleep 600", monkeypatch)
    kernel.tune(trials=1)
    sweep = kernel.tune(build_timeout=2)
    assert statuses(sweep) == {0: "ok", 1: "timeout"} and "The build" in sweep.trials[1].reason
    until(lambda: not processes_here())


@pytest.mark.parametrize("trouble", ["echo 'fatal error: No space left on device' >&2; exit 1", "kill -9 $$"])
def test_a_build_that_the_machine_let_down_is_tried_again_in_the_next_sweep(toy, no_worker, monkeypatch, trouble):
    kernel = toy(2, "100 - 50 * n")
    compiler_that(trouble, monkeypatch)
    assert statuses(kernel.tune()) == {0: "ok", 1: "build"}
    Path("go").touch()
    sweep = kernel.tune()
    assert (statuses(sweep), sweep.best.config) == ({0: "ok", 1: "ok"}, {"n": 1})


@pytest.mark.parametrize(("message", "most_rows"), [("error: typo", 2), ("error: in scratch file $$", 6)])
def test_a_build_that_keeps_failing_does_not_make_the_study_grow(toy, no_worker, monkeypatch, message, most_rows):
    kernel = toy(2)
    compiler_that(f"echo {message} >&2; exit 1", monkeypatch)
    for _ in range(most_rows):
        assert statuses(kernel.tune()) == {0: "ok", 1: "build"}
    assert len(states()) == most_rows


def test_a_toolchain_that_breaks_during_a_sweep_ends_it_and_is_not_held_against_the_variant(toy, monkeypatch):
    kernel = toy(2)
    compiler_that("touch broken; echo 'stdint.h:1:1: error: stray byte' >&2; exit 1", monkeypatch)
    edit(Path("cxx"), "case", "[ -e broken ] && [ ! -e go ] && exit 1\ncase")
    with pytest.raises(bn3dlab.BuildError, match="toolchain of the cpu back end is broken"):
        kernel.tune()
    assert states() == ["COMPLETE", "FAIL"] and tried(bn3dlab.load_sweeps()[0]) == [0]
    Path("go").touch()
    assert statuses(kernel.tune()) == {0: "ok", 1: "ok"}


def test_a_database_that_cannot_grow_loses_nothing(toy):
    kernel = toy(30)
    before = kernel.tune(trials=2)
    limit = Path("tuning_results/studies.db").stat().st_size + 2**13
    process = kernel.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    _, errors = process.communicate()
    assert process.returncode == 2 and "studies.db cannot be read or written" in errors and "Traceback" not in errors
    (stored,) = bn3dlab.load_sweeps()
    assert stored.trials[:2] == before.trials and len(stored.trials) > 2
    resumed = kernel.tune(trials=len(stored.trials) + 2)
    assert resumed.trials[:-2] == stored.trials and "RUNNING" not in states()


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_after_a_signal_the_same_command_carries_on(toy, sign):
    kernel = toy(5, faults=".hhhh")
    process = kernel.start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    hung_worker()
    process.send_signal(sign)
    _, errors = process.communicate()
    if sign == signal.SIGINT:
        assert (process.returncode, states()) == (130, ["COMPLETE", "FAIL"]) and "Traceback" not in errors
    until(lambda: not processes_here())
    (stored,) = bn3dlab.load_sweeps()
    assert (tried(stored), stored.best) == ([0], None)
    Path("go").touch()
    resumed = kernel.tune()
    assert resumed.trials[0] == stored.trials[0]
    assert statuses(resumed) == dict.fromkeys(range(5), "ok")
    assert states() == ["COMPLETE", "FAIL"] + ["COMPLETE"] * 4


def while_hung(action):
    def act():
        action(hung_worker())
        Path("go").touch()

    threading.Thread(target=act, daemon=True).start()


def test_a_worker_that_is_killed_from_outside_costs_no_point(toy):
    kernel = toy(3, faults=".h.")
    while_hung(lambda worker: worker.kill())
    assert statuses(kernel.tune()) == dict.fromkeys(range(3), "ok")


def test_an_edit_during_the_sweep_never_enters_the_old_study(toy):
    kernel = toy(5, faults=".h")
    while_hung(lambda _: edit(kernel.folder / "kernel.cpp", "<math.h>", "<math.h>  // edited"))
    with pytest.raises(bn3dlab.BackendError, match="changed during the sweep"):
        kernel.tune(warm_start=IN_ORDER)
    assert tried(bn3dlab.load_sweeps()[0]) == [0, 1]


def test_a_script_needs_no_main_guard(toy):
    toy(3, faults=".a.")
    code = f"import bn3dlab\nprint(bn3dlab.tune({BN!r}, shape='2,3,4,5,6').to_dict()['best']['config']['n'])"
    Path("script.py").write_text(code)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr
