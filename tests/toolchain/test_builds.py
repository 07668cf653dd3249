import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BN, assert_same_bits, chain, cli, cli_json, edit, python

import bn3dlab
from bn3dlab.toolchain.build import read_sources

INPUTS = bn3dlab.make_inputs(BN, shape=(2, 3, 4, 5, 6))
CALL = f"import bn3dlab; print(bn3dlab.check('{BN}', shape=(2, 3, 4, 5, 6)).passed)"


def call():
    return bn3dlab.bn3d_training_reduce_grad(**INPUTS)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a compiler that logs its builds. Returns how often the kernel has been built."""
    log, compiler = tmp_path / "log", tmp_path / "logging-c++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec {shutil.which("g++")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("BN3DLAB_CACHE", str(tmp_path / "cache"))
    return lambda: log.read_text().count("kernel.cpp")


def test_a_variant_is_built_once_for_each_thing_that_shapes_it(builds, kernels, monkeypatch):
    call()
    bn3dlab.bn3d_training_reduce_grad(**INPUTS, epsilon=0.1, config={"tile": 64, "threads": 2, "prefetch": 8})
    assert python(CALL) == "True"
    assert builds() == 1
    bn3dlab.bn3d_training_reduce_grad(**INPUTS, config={"unroll": 1})
    assert builds() == 2
    edit(kernels / "include/lanes.h", "#pragma once", "#pragma once\n// included at second hand")
    call()
    assert builds() == 3
    monkeypatch.setenv("BN3DLAB_CXXFLAGS", "-O1")
    call()
    assert builds() == 4


def test_an_edit_takes_effect_in_a_running_process(cpu_kernel):
    before = call()
    edit(cpu_kernel / "arithmetic.h", "k[kScale] = p.scale[c];", "k[kScale] = 2 * p.scale[c];")
    assert_same_bits(call(), 2 * before)


def test_processes_build_at_once_and_a_damaged_library_is_rebuilt(builds, tmp_path):
    processes = [subprocess.Popen([sys.executable, "-c", CALL], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["True\n"] * 3
    assert not [path for path in (tmp_path / "cache").glob("*/*") if path.suffix != ".so"]
    for library in (tmp_path / "cache").glob("*/*.so"):
        os.truncate(library, 5000)
    assert python(CALL) == "True"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"PATH": "/nowhere", "CXX": ""}, "apt install g"),
        ({"CXX": "no-such-compiler"}, "'no-such-compiler', which was not found"),
        ({"CXX": "false"}, "does not work as a C..17 compiler"),
        ({"BN3DLAB_CACHE": os.path.join(os.devnull, "cache")}, "Set BN3DLAB_CACHE"),
    ],
)
def test_a_broken_toolchain_says_what_to_do(monkeypatch, setting, message):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(bn3dlab.BackendError, match=message):
        call()
    assert not cli_json("doctor", status=1)["backends"]["cpu"]["works"]
    assert cli("tune", BN, "--shape", "2,3,4,5,6").exit_code == 2
    assert not Path("tuning_results/tuned.json").exists()


def test_a_failed_build_gives_the_line_and_the_next_call_recovers(cpu_kernel):
    edit(cpu_kernel / "kernel.cpp", "arithmetic(p);", "arithmetic(pp);")
    with pytest.raises(bn3dlab.BuildError, match=r"(?s)kernel.cpp:\d+.*pp.*Mend the source"):
        call()
    edit(cpu_kernel / "kernel.cpp", "arithmetic(pp);", "arithmetic(p);")
    assert_same_bits(call(), chain(INPUTS))


def test_an_old_gcc_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("CXX", "g++ -w -D__GNUC__=7")
    with pytest.raises(bn3dlab.BackendError, match=r"emulator needs GCC 8 or newer.* is GCC 7"):
        bn3dlab.emulator.runtimes()
    monkeypatch.setenv("CXX", "g++ -w -D__GNUC__=6")
    with pytest.raises(bn3dlab.BackendError, match=r"bn3dlab needs GCC 7 or newer.* is GCC 6"):
        call()


@pytest.mark.parametrize(("include", "folder"), [('"tile.h"', "own"), ("<tile.h>", "shared")])
def test_a_header_is_taken_from_where_the_compiler_takes_it(tmp_path, include, folder):
    for each in ("own", "shared"):
        (tmp_path / each).mkdir()
        (tmp_path / each / "tile.h").touch()
    (source := tmp_path / "own/kernel.asc").write_text(f"#include {include}\n")
    assert set(read_sources([source], tmp_path / "shared").paths) == {source, tmp_path / folder / "tile.h"}
