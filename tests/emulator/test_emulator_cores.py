"""Several cores, the scalar cache, lasting state, narrowed arguments and the host's streams."""

import ctypes
import re

import numpy as np
import pytest
from support import ROOT

from bn3dlab import emulator

TWINS = ROOT / "tests/programs/cores.asc"


def test_each_fault_gives_one_finding_at_its_line():
    lines = enumerate(TWINS.read_text().splitlines(), 1)
    marked = [(number, found[1]) for number, line in lines if (found := re.search(r"  // <- ([\w-]+)$", line))]
    result = emulator.emulate(TWINS, arguments=["faulty"])
    assert sorted((finding.line, finding.kind) for finding in result.findings) == marked, result.findings
    assert {finding.file for finding in result.findings} == {str(TWINS)}
    assert (result.exit_code, result.stdout) == (0, "-1\n")
    messages = "\n".join(finding.message for finding in result.findings)
    for words in ("whole 64-byte cache line", "the first being core 2", "blockCount 65538", "aclrtSynchronizeStream"):
        assert words in messages


def test_the_corrected_twins_give_none():
    result = emulator.emulate(TWINS, arguments=["fixed"])
    assert (result.exit_code, result.findings, result.stdout) == (0, [], "1\n")


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_a_barrier_gives_one_result_in_any_order_and_waits_for_the_slowest_core(chip):
    launch = ctypes.CDLL(emulator.library(ROOT / "tests/programs/meeting.asc", {}, chip=chip)).launch
    rows = np.random.default_rng(0).integers(-9, 9, (6, 4096)).astype(np.float32)
    times = set()
    for seed in range(4):
        sums = np.zeros(7, np.float32)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (rows, sums)]
        memory = [emulator.Region("rows", rows.ctypes.data, rows.nbytes, True)]
        memory.append(emulator.Region("sums", sums.ctypes.data, sums.nbytes, False))
        result = emulator.run(lambda p=pointers: launch(*p, 6), memory, chip=chip, seed=seed, timeline=True)
        assert result.findings == []
        assert sums[6] == sum(row[: 4096 // (core + 1)].sum() for core, row in enumerate(rows))
        times.add(result.launches[0].time_us)
    spans = result.launches[0].spans
    _, after_barrier = (span for span in spans if (span.core, span.pipe) == (5, "MTE2"))
    assert after_barrier.start_us > max(span.end_us for span in spans if span.core == 0)
    assert len(times) == 1
