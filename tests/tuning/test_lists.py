"""Sweeps that must not pass, and lists whose rows fail on their own."""

from pathlib import Path

from support import cli, edit

import bn3dlab
from bn3dlab.worker.executor import Executor


def test_a_row_that_cannot_run_costs_no_other_row_its_result():
    definition, _ = bn3dlab.new("mine")
    edit(definition, "def inputs(case, rng):\n", "def inputs(case, rng):\n    assert case.shape[0] != 3\n")
    Path("cases.csv").write_text("shape\n3x64\n1000000x1000000\n8x64\n")
    summary = bn3dlab.tune_cases("mine", "cases.csv", backend="sim", trials=1)
    assert [outcome.passed for outcome in summary.outcomes] == [False, False, True]
    assert "AssertionError" in summary.outcomes[0].error and "needs at least" in summary.outcomes[1].error
    assert "sim (ascend950)" in repr(summary) and "sim (ascend950)" in repr(summary.outcomes[2].sweep)


def test_a_sweep_with_no_golden_is_not_passed(monkeypatch):
    bn3dlab.new("mine")
    monkeypatch.setattr(bn3dlab.Kernel, "unproven", "It has no golden.")
    Path("cases.csv").write_text("shape\n8x64\n")
    for case in (["--shape", "8,64"], ["--cases", "cases.csv"], ["--cases", "cases.csv", "--joint"]):
        done = cli("tune", "mine", *case, "--backend", "sim", "--trials", 1)
        assert done.exit_code == 2 and "NOT JUDGED" in done.stdout and "correct" not in done.stdout
    assert [sweep.passed for sweep in bn3dlab.load_sweeps()] == [False, False]


def test_a_kernel_that_reads_its_data_is_not_ranked_on_zeros(no_worker, monkeypatch):
    _, source = bn3dlab.new("mine")
    edit(source, "TPipe pipe;", "if (float(xGm.GetValue(0)) > 1e9f) return; TPipe pipe;")  # the same time on zeros
    runs, emulate = [], Executor.emulate
    monkeypatch.setattr(Executor, "emulate", lambda *given: runs.append(given[2:]) or emulate(*given))
    sweep = bn3dlab.tune("mine", shape=(512, 512), backend="sim", knobs={"tile": [4096]}, trials=2)
    assert sweep.best.plausible_us and {values for constants, values in runs if constants} == {True}
