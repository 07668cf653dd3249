"""References written apart from the package's, and ways to drive it from outside."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from bn3dlab.cli import main

ROOT = Path(__file__).resolve().parent.parent
BN = "bn3d_training_reduce_grad"
DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
LAYOUTS = ["NCDHW", "NDHWC"]
PARAMETERS = ["diff_scale", "diff_offset", "scale", "batch_mean", "batch_variance"]
is_slow = False  # whether the running test is marked slow; conftest.py sets it


def operands(inputs, layout, dtype):
    axes = (-1, 1, 1, 1) if layout == "NCDHW" else (-1,)
    parameters = [inputs[name].astype(dtype).reshape(axes) for name in PARAMETERS]
    return inputs["grads"].astype(dtype), inputs["x"].astype(dtype), *parameters


def chain(inputs, layout="NCDHW", epsilon=1e-4, dtype=None):
    grads, x, diff_scale, diff_offset, scale, mean, variance = operands(inputs, layout, np.float32)
    r = np.float32(scale.size / x.size)
    with np.errstate(all="ignore"):
        s = np.sqrt(variance + np.float32(epsilon))
        y = (((grads - (((x - mean) * diff_scale) * r) / s) - diff_offset * r) * scale) / s
        return y.astype(dtype or inputs["x"].dtype)


def assert_chain_bits(y, inputs, layout="NCDHW", epsilon=1e-4):
    """Wherever the fp32 steps end finite: the repair may change the rest."""
    plain = np.isfinite(chain(inputs, layout, epsilon, np.float32))
    assert_same_bits(y[plain], chain(inputs, layout, epsilon)[plain])


def units_off(y, inputs, layout="NCDHW", epsilon=1e-4):
    """The largest error against float64, in units, after half an ULP."""
    grads, x, diff_scale, diff_offset, scale, mean, variance = operands(inputs, layout, np.float64)
    num, s = x.size // scale.size, np.sqrt(variance + np.float64(np.float32(epsilon)))
    terms = np.broadcast_arrays(grads, -diff_scale * (x - mean) / (num * s), -diff_offset / num)
    exact, unit = sum(terms) * scale / s, sum(map(abs, terms)) * abs(scale / s) / 2**24
    half_ulp = np.spacing(abs(y)).astype(np.float64) / 2
    return ((abs(y.astype(np.float64) - exact) - half_ulp) / unit).max()


def assert_same_bits(actual, expected):
    """Any NaN matches any NaN."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), nan)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


def random_bits(shape, dtype, seed=0):
    """Every exponent alike: subnormals, overflow, Inf and NaN."""
    size = np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256**size, shape, f"u{size}").view(dtype)


def shifted(array, offset_bytes):
    """A copy that starts `offset_bytes` past a cache line, and the padded buffer that holds it."""
    buffer = np.full(array.nbytes + 512, 0xA5, np.uint8)
    start = 128 + -buffer.ctypes.data % 64 + offset_bytes
    copy = buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy, buffer


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{old!r} is in {path} {text.count(old)} times"
    path.write_text(text.replace(old, new))


def cli(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def cli_json(*arguments, status=0):
    done = cli(*arguments, "--json")
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def python(code, **environment):
    """Runs the code in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def is_installed(tool):
    """Whether a program is on the PATH, or whether there are the headers of "gtest" or "Python.h"."""
    if tool == "gtest":
        command = ["g++", "-E", "-xc++", "-include", "gtest/gtest.h", os.devnull]
        return subprocess.run(command, capture_output=True).returncode == 0
    if tool == "Python.h":  # for torch.compile
        return Path(sysconfig.get_path("include"), tool).is_file()
    return shutil.which(tool) is not None


def need(*tools):
    """Skips the test if a tool is missing, or fails it under CI.

    `make test` must pass with only what the README asks for, so only a slow test may need more than g++ and binutils.
    """
    for tool in tools:
        if tool not in ("g++", "addr2line", "nm") and not is_slow:
            pytest.fail(f"A test that needs {tool} must be marked slow.")
        if not is_installed(tool):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")
