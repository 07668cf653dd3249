"""Runs the entries of programs built on tests/programs/probe.h."""

import ctypes
import functools

import numpy as np
from support import ROOT, random_bits

from bn3dlab import emulator

BYTES = 4096


@functools.cache
def entries(program, chip):
    return ctypes.CDLL(emulator.library(ROOT / f"tests/programs/{program}.asc", {}, chip=chip))


def images(dtype):
    return [random_bits(BYTES // np.dtype(dtype).itemsize, dtype, seed) for seed in range(3)]


def ordinary():
    return [*np.random.default_rng(0).standard_normal((3, BYTES // 4), np.float32)]


def execute(name, a, b, out, *numbers, saturate=False, program="instructions", chip="ascend950", kinds=()):
    arrays = {"a": a, "b": b, "out": out.copy()}
    entry = getattr(entries(program, chip), name)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays.values()]
    result = emulator.run(
        lambda: entry(*pointers, (ctypes.c_int64 * 12)(*numbers or [BYTES]), saturate),
        [emulator.Region(key, array.ctypes.data, array.nbytes, True) for key, array in arrays.items()],
        chip=chip,
    )
    assert [finding.kind for finding in result.findings] == [*kinds], result.findings
    assert all(finding.file.endswith(f"{program}.asc") for finding in result.findings), result.findings
    return arrays["out"]


def tree_sum(rows):
    while rows.shape[-1] > 1:
        rows = rows[..., ::2] + rows[..., 1::2]
    return rows[..., 0]
