"""What can go wrong before a command has begun its work, and Ctrl-C where Python cannot raise it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import BN, cli, edit
from tuning_support import until

import bn3dlab


def command(*arguments, **environment):
    line = [sys.executable, "-m", "bn3dlab", *arguments]
    return subprocess.run(line, capture_output=True, text=True, env={**os.environ, **environment})


def test_ctrl_c_during_the_imports():
    Path("click.py").write_text("import os, signal, time; os.kill(os.getpid(), signal.SIGINT); time.sleep(60)")
    done = command("doctor")
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize(("line", "is_read"), [("check mine --backend sim", True), ("trace mine", False)])
def test_ctrl_c_ends_a_kernel_that_never_returns(line, is_read):
    _, source = bn3dlab.new("mine")
    start = "GlobalTensor<T> xGm, zGm, yGm;"
    edit(source, start, start + 'fclose(fopen("spinning", "w")); for (volatile bool on = true; on;) {}')
    process = subprocess.Popen(
        [sys.executable, "-m", "bn3dlab", *line.split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        until(Path("spinning").exists)
        if not is_read:
            process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
        assert not is_read or process.stderr.read() == "Interrupted.\n"
    finally:
        process.kill()


@pytest.mark.parametrize("arguments", [["tune", BN, "--shape", "2,3,4,5,6"], ["run"], ["studies"], ["export"]])
def test_a_results_path_that_is_not_utf8(arguments):
    done = command(*arguments, "--results", os.fsdecode(b"caf\xe9"))
    assert done.returncode == 2 and r"caf\xe9" in done.stderr and "not valid UTF-8" in done.stderr


def test_a_utf16_source_is_named():
    _, source = bn3dlab.new("mine")
    source.write_text(source.read_text(), encoding="utf-16")
    for arguments in (["check", "mine"], ["emulate", source]):
        done = cli(*arguments)
        assert done.exit_code == 2 and "mine.asc is UTF-16" in done.stderr


@pytest.mark.parametrize("name", ["run", "replay", "emulate"])
def test_a_missing_file_says_where_it_was_sought(name):
    assert str(Path.cwd() / "some/file") in cli(name, "some/file").stderr
