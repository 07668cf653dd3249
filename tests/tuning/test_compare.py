import ctypes
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from own_kernels import SHAPE, kernel
from support import BN, cli, cli_json, edit

import bn3dlab
from bn3dlab.tuning.sweep import Retimed, Sweep, Trial


def sweep(time_us=100, noise=0.02, statuses=("ok", "ok"), shape=(2, 3), machine="a card", seed=0):
    samples = time_us * np.random.default_rng(seed).lognormal(0, noise, 31 if noise else 1)
    best = Retimed({"tile": 0}, list(samples)) if statuses[0] == "ok" else None
    trials = [Trial({"tile": n}, status, time_us + n) for n, status in enumerate(statuses)]
    identity = {"backend": "npu", "machine": machine, "timer": "t"}
    source = "measured" if noise else "modelled"
    return Sweep("study", str(shape), {"shape": shape}, identity, source, 9, trials, best, best)


def edited(old, *trials):
    return replace(old, identity=old.identity | {"sources": "edited"}, trials=list(trials))


def with_error(units):
    return edited(sweep(), Trial({"tile": 0}, "ok", 100, "", {"y": units}, {"y": 16}))


def longer(old, time_us):
    """With one more trial, which wins."""
    trials = [*old.trials, Trial({"tile": 7}, "ok", time_us)]
    return replace(old, trials=trials, best=Retimed({"tile": 7}, [time_us]))


def searched(sources, times):
    """Modelled. `times` is by tile, and the first is the default."""
    timed = [Retimed({"tile": tile}, [time]) for tile, time in times.items()]
    trials = [Trial(each.config, "ok", each.time_us) for each in timed]
    identity = sweep().identity | {"sources": sources}
    best = min(timed, key=lambda each: each.time_us)
    return replace(sweep(noise=0), identity=identity, trials=trials, best=best, default=timed[0])


@pytest.fixture
def compare(monkeypatch):
    def run(old, new, *arguments):
        for name in ("old", "new"):
            Path(name).mkdir(exist_ok=True)
        monkeypatch.setattr(
            "bn3dlab.tuning.compare.load_sweeps", lambda folder, storage: {"old": old, "new": new}[folder.name]
        )
        return cli("compare", "old", "new", *arguments)

    return run


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        (sweep(), sweep(108, seed=1), "same"),
        (sweep(), sweep(118, seed=1), "SLOWER"),
        (sweep(noise=0.4), sweep(118, noise=0.4, seed=1), "same"),
        (sweep(), sweep(80), "faster"),
        (sweep(noise=0), sweep(100.5, noise=0), "same"),
        (sweep(noise=0), sweep(102, noise=0), "SLOWER"),
        (sweep(), sweep(50, statuses=["ok", "hazard"]), "WORSE"),
        (sweep(), sweep(statuses=["ok", "timeout"]), "WORSE"),
        (sweep(), sweep(statuses=["ok", "ok", "wrong"]), "same"),
        (sweep(), edited(sweep(), Trial({"tile": 0}, "ok", 1), Trial({"tile": 9}, "wrong")), "WORSE"),
        (sweep(statuses=["wrong"]), sweep(statuses=["wrong"]), "WORSE"),
        (sweep(), replace(sweep(), default=sweep(230).best), "SLOWER"),
        (sweep(), replace(sweep(), default=Retimed({"tile": 0}, [])), "WORSE"),
        (with_error(2), with_error(3.4), "same"),
        (with_error(2), with_error(3.6), "WORSE"),
        (longer(sweep(noise=0), 50), sweep(noise=0), "same"),
        (sweep(noise=0), longer(sweep(noise=0), 50), "same"),
        (longer(sweep(noise=0), 50), sweep(120, noise=0), "SLOWER"),
        (sweep(), sweep(statuses=["ok", "pruned", "infeasible"]), "same"),
        (sweep(statuses=["ok", "wrong"]), sweep(statuses=["ok", "wrong", "wrong"]), "same"),
        (sweep(), replace(sweep(), best=None), "WORSE"),
        (sweep(statuses=["wrong"]), sweep(), "new"),
        (searched("a", {0: 100, 1: 90}), searched("b", {0: 100, 2: 200, 3: 80}), "SLOWER"),
        (searched("a", {0: 100, 1: 90, 2: 99}), searched("b", {0: 100, 3: 80, 1: 200}), "SLOWER"),
        (searched("a", {0: 100, 1: 90, 2: 99}), searched("b", {0: 100, 1: 95, 2: 70}), "faster"),
        (searched("a", {0: 100, 1: 90}), searched("a", {0: 100, 2: 95}), "same"),
        (searched("a", {0: 100, 2: 95}), searched("a", {0: 100, 1: 90}), "same"),
        (searched("a", {0: 100, 1: 90}), searched("b", {0: 100, 2: 95}), "SLOWER"),
    ],
)
def test_the_result_and_the_exit_status(compare, old, new, result):
    done = compare([old], [new])
    assert (done.stdout.splitlines()[1].split()[-1], done.exit_code) == (result, int(result.isupper()))


def test_cases_on_one_side_only(compare):
    both = [sweep(), sweep(shape=(4, 5))]
    assert compare(both[:1], both).exit_code == 0
    assert compare(both[:1], [sweep(), sweep(shape=(4, 5), statuses=["wrong"])]).exit_code == 1
    done = compare(both, both[:1])
    assert done.exit_code == 1 and "MISSING" in done.stdout


def test_rows_of_one_title_say_what_sets_them_apart(compare):
    both = [sweep(), replace(sweep(machine="another"), case={"shape": (2, 3), "alpha": 2})]
    rows = compare(both, both).stdout.splitlines()
    assert "(machine=a card)" in rows[1] and "(alpha=2, machine=another)" in rows[2]


def test_what_cannot_be_compared_does_not_pass(compare):
    mistakes = {
        "on another card": compare([sweep()], [sweep(machine="another card")]),
        "no studies": compare([sweep()], []),
        "tolerance must be": compare([sweep()], [sweep()], "--tolerance", "nan"),
        "does not exist": cli("compare", "old", "nwe"),
        "blank": cli("compare", "old", ""),
    }
    for message, done in mistakes.items():
        assert done.exit_code == 2 and message in done.stderr


@pytest.mark.usefixtures("no_worker")
def test_a_slower_tiling_fails_until_the_edit_is_undone(kernels):
    def tune(results):
        return bn3dlab.tune(BN, shape=(2, 16, 8, 16, 16), dtype="fp16", backend="sim", trials=1, results=results)

    old = tune("old")
    tiling, line = kernels / BN / "ascend/tiling.h", "min(min(knobs.cores, chip.cores), tiles)"
    edit(tiling, line, "min(1, tiles)")
    new = tune("new")
    (row,) = cli_json("compare", "old", "new", status=1)["cases"]
    assert (row["status"], row["old_us"], row["new_us"]) == ("slower", old.best.time_us, new.best.time_us)
    assert bn3dlab.compare("old", "new", tolerance=50).passed
    edit(tiling, "min(1, tiles)", line)
    edit(source := kernels / BN / "ascend/kernel.asc", '#include "reduce_grad.h"', "#error typo")
    with pytest.raises(bn3dlab.NoWinner):
        tune("new")
    assert [row.status for row in bn3dlab.compare("old", "new").rows] == ["worse"]
    edit(source, "#error typo", '#include "reduce_grad.h"')
    tune("new")
    assert [row["ratio"] for row in cli_json("compare", "old", "new")["cases"]] == [1]


def test_two_folders_on_one_storage():
    def tune(results, fault=None, **changes):
        operator = kernel("row_scale", fault, **changes)
        bn3dlab.outcome_of(
            bn3dlab.tune, operator, shape=SHAPE, backend="sim", results=results, storage=url, progress=False
        )

    def status():
        return [row.status for row in bn3dlab.compare("old", "new", storage=url).rows]

    url = "sqlite:///shared.db"
    tune("old", knobs={"cores": [24, 8]})
    tune("new", knobs={"cores": [1, 24]})
    (row,) = cli_json("compare", "old", "new", "--storage", url, status=1)["cases"]
    assert row["old_us"] == row["new_us"] and row["reason"].startswith("The default rule")
    assert "pass --storage" in cli("compare", "old", "new").stderr
    tune("new", knobs={"cores": [24, 8]})
    assert status() == ["same"]
    tune("new", "kOwn")
    assert status() == ["worse"]


@pytest.mark.usefixtures("no_worker")
def test_a_read_only_results_folder():
    bn3dlab.new("mine")
    bn3dlab.tune("mine", shape=SHAPE, backend="sim", trials=1, results="sealed", progress=False)
    with closing(sqlite3.connect("sealed/studies.db")) as connection:
        connection.execute("PRAGMA journal_mode=WAL")  # as earlier releases wrote it, which even a reader writes beside
    subprocess.run(["chmod", "-R", "a-w", "sealed"], check=True)

    def without_roots_rights():
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP of CAP_DAC_OVERRIDE; others have none to drop

    def command(*arguments):
        line = [sys.executable, "-m", "bn3dlab", *arguments]
        return subprocess.run(line, capture_output=True, text=True, preexec_fn=without_roots_rights)

    assert "Winner:" in command("studies", "--results", "sealed").stdout
    assert "PASSED" in command("compare", "sealed", "sealed").stdout
    assert "Trials:   1 in" in command("export", "--results", "sealed", "--out", "out").stdout
    assert "Name another with --out" in command("export", "--results", "sealed").stderr
    subprocess.run(["chmod", "-R", "u+w", "sealed"], check=True)
