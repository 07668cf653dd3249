"""SIMT threads: their values, their faults and their cost."""

import ctypes
import math
import re

import numpy as np
import pytest
from probing import entries
from support import ROOT

from bn3dlab import emulator
from bn3dlab.bottleneck.explanation import Explanation

PROGRAM = ROOT / "tests/programs/simt.asc"
X = np.random.default_rng(0).permutation(4096).astype(np.int32)


def _twins():
    """Yields each faulty entry, with the line and the kind of its finding. A mark may come just before its entry."""
    name = mark = None
    for number, line in enumerate(PROGRAM.read_text().splitlines(), 1):
        if found := re.search(r"  // <- ([\w-]+)$", line):
            mark = number, found[1]
        if found := re.match(r"(?:THREADS|ENTRY)\((\w+)", line):
            name = found[1]
        if name and mark:
            yield name, *mark
            name = mark = None


def launch(name, fixed=True, x=X, **options):
    x, y = x.copy(), np.zeros(4096, np.int32)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, y)]
    memory = [emulator.Region("x", x.ctypes.data, x.nbytes, True), emulator.Region("y", y.ctypes.data, y.nbytes, False)]
    entry = getattr(entries("simt", "ascend950"), name)
    return emulator.run(lambda: entry(*pointers, fixed), memory, chip="ascend950", **options), x, y


def right(name):
    run, x, y = launch(name)
    assert (run.findings, run.warnings) == ([], ())
    return x, y


@pytest.mark.parametrize(("name", "line", "kind"), [*_twins()])
def test_a_fault_is_found_at_its_line_and_its_twin_is_clean(name, line, kind):
    findings = launch(name, fixed=False)[0].findings
    assert {finding.kind for finding in findings} == {kind}, findings
    assert all(f"{PROGRAM}:{line}" in finding.message for finding in findings), findings
    right(name)


@pytest.mark.parametrize("other", [1, 128], ids=["one core", "two cores"])
def test_a_repeated_index_in_a_scatter_is_only_a_warning(other):
    assert (right("scatter")[1][X[:256]] == np.arange(256)).all()
    repeated = X.copy()
    repeated[other] = repeated[0]
    run = launch("scatter", x=repeated)[0]
    assert (run.findings, [warning.kind for warning in run.warnings]) == ([], ["duplicate-index"])


def test_every_thread_of_a_full_grid_runs():
    assert (right("grid_stride")[1] == X[::-1]).all()


def test_a_sum_passes_through_shuffles_and_a_barrier():
    assert (right("block_sums")[1][:2] == X.reshape(2, -1).sum(1)).all()


def test_warp_operations_see_only_the_active_lanes():
    up, crossed, ballot, diverged, joined = right("warp")[1][:200].view(np.uint32).reshape(5, 40)
    threads = np.arange(40)
    assert (up == X[np.where(threads % 8 < 3, threads, threads - 3)]).all()
    assert (crossed == X[threads ^ 5]).all()
    for warp in (threads[:32], threads[32:]):
        everyone = 2 ** len(warp) - 1
        assert set(ballot[warp]) == {sum(int(X[thread] % 2) << lane for lane, thread in enumerate(warp))}
        assert set(diverged[warp[1::2]]) == {X[warp[1::2]].max()}
        assert (set(diverged[warp[::2]]), set(joined[warp])) == ({everyone & 0x55555555}, {everyone})


def test_atomics_of_several_cores_neither_race_nor_lose_an_update():
    own = X[8 : 8 + 384]
    expected = [X[0] + own.sum(), max(X[1], *own), min(X[2], *own), X[3] ^ np.bitwise_xor.reduce(own), X[4] + own.sum()]
    assert right("atomics")[0][:5].tolist() == expected


def test_arithmetic_and_conversions():
    rows = right("arithmetic")[1][:896].reshape(7, 128)
    inverse, down, up, saturated, away, cosine = rows[1:].view(np.float32)
    x = (X[:128] - 2048).astype(np.float32) / np.float32(2049)
    assert (rows[0] == (2**31 - 1 - X[:128]) // np.arange(1, 129)).all()
    np.testing.assert_allclose([*map(math.erf, inverse)], x, rtol=2e-7)
    halves = np.unique(np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32))
    assert (down == halves[np.searchsorted(halves, x, "right") - 1]).all()
    assert (up == halves[np.searchsorted(halves, x)]).all()
    assert (saturated == np.clip(x * np.float32(1e5), -65504, 65504).astype(np.float16)).all()
    assert (away == -((X[:128] + 1) // 2)).all()
    np.testing.assert_allclose(cosine, np.cos(np.pi * x.astype(float)), atol=1e-7)


def test_the_cost_counts_the_threads_bytes_and_says_that_it_is_a_guess():
    run = launch("grid_stride")[0]
    assert run.launches[0].pipes["V"].bytes == 2 * X.nbytes
    assert run.reads_values
    for text in (run.launches[0], Explanation.of(run.launches, "ascend950")):
        assert "few published times" in str(text)


def test_a_run_on_addresses_alone_stops_at_the_threads_and_finds_nothing():
    run = launch("tail", fixed=False, values=False, survey=True)[0]
    assert (run.findings, [(survey.simt, survey.finished) for survey in run.surveys]) == ([], [(True, 0)])
