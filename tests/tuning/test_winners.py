"""What a sweep tries, and what it calls the winner, under a scripted clock."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pytest
from own_kernels import kernel as own_kernel
from support import BN, cli_json, edit
from tuning_support import SHAPE, samples, states, statuses, tried

import bn3dlab
from bn3dlab import emulator, plots
from bn3dlab.backends.cpu import Cpu
from bn3dlab.calls import tuned_table
from bn3dlab.tuning.sweep import Trial
from bn3dlab.tuning.trials import TrialRunner

pytestmark = pytest.mark.usefixtures("no_worker")


def test_a_reopened_study_repeats_no_point_and_no_work(toy):
    kernel = toy(1000)
    first = kernel.tune(trials=5, seed=137)
    work = samples()
    assert kernel.tune(trials=5, seed=137) == kernel.tune(trials=2, seed=137) == first
    other = kernel.tune(trials=2)
    assert "from another seed or sampler" in other.notes[0]
    assert replace(other, notes=other.notes[1:]) == first
    assert samples() == work
    more = kernel.tune(trials=10, seed=137)
    assert more.trials[:5] == first.trials
    assert len(set(tried(more))) == 10


def test_the_search_stops_when_the_space_is_exhausted(toy):
    assert sorted(tried(toy(12).tune(trials=50))) == list(range(12))


@pytest.mark.parametrize("a", [0, 1])
def test_a_slow_start_does_not_lose(toy, a):
    sweep = toy(2, f"(130 if k < 3 else 100) if n == {a} else 110").tune()
    assert (sweep.best.config, sweep.best.time_us, sweep.ties) == ({"n": a}, 100, [])
    assert sweep.outcome == ("faster" if a else "default")


def test_a_lucky_start_does_not_win(toy):
    sweep = toy(3, "[110, 60 if k < 7 else 120, 100][n]").tune()
    assert (sweep.best.config, sweep.speedup) == ({"n": 2}, pytest.approx((1.1, 1.1, 1.1)))


def test_noise_is_a_tie_and_the_default_stays(toy):
    sweep = toy(2, "rng.gauss(100, 3)").tune()
    assert (sweep.best, sweep.outcome, sweep.to_dict()["ties"]) == (sweep.default, "tie", [{"n": 1}])
    assert "The default stays: it is in a tie" in str(sweep)
    low, high = sweep.best.interval_us
    assert 96 < low < high < 104
    final_rounds = np.reshape([n for _, n, *_ in samples()[-62:]], (31, 2))
    assert {tuple(each) for each in final_rounds} == {(0, 1), (1, 0)}


def test_a_winner_can_be_in_a_tie_with_another_finalist(toy):
    sweep = toy(3, "rng.gauss(100 if n else 130, 3)").tune()
    assert sweep.outcome == "faster"
    assert {timed.config["n"] for timed in [sweep.best, *sweep.ties]} == {1, 2}


def test_a_clearly_slow_candidate_is_dropped_after_three_samples(toy):
    sweep = toy(3, "[5000, 7000, 9000][n]").tune()
    assert statuses(sweep) == {0: "ok", 1: "ok", 2: "pruned"}
    assert [n for _, n, *_ in samples()].count(2) == 3
    assert sorted(states()) == ["COMPLETE", "COMPLETE", "PRUNED"]


def test_the_winner_is_used_by_later_calls_until_the_kernel_changes(toy, monkeypatch):
    kernel = toy(3, "50 if n == 2 else 100")
    kernel.tune()
    tilings, real = [], Cpu.launcher
    monkeypatch.setattr(Cpu, "launcher", lambda self, variant: tilings.append(variant.tiling) or real(self, variant))

    def used(**options):
        bn3dlab.bn3d_training_reduce_grad(**bn3dlab.make_inputs(BN, shape=SHAPE), **options)
        return tilings[-1][0]

    assert used() == used(epsilon=1e-5) == 2
    assert used(config={}) == used(arithmetic="folded") == 0
    edit(kernel.folder / "kernel.cpp", "<stdlib.h>", "<stdlib.h>  // edited")
    assert used() == 0


def test_a_similar_case_gives_a_warm_start(toy):
    kernel = toy(1000, "50 if n == 617 else 100")
    assert tried(kernel.tune(trials=2, warm_start=[{"n": 617}])) == [0, 617]
    warm = kernel.tune(trials=2, shape=(4, 3, 4, 5, 6))
    assert (tried(warm), warm.runs[0]["warm_start"]) == ([0, 617], [{"n": 617}])
    assert 617 not in tried(kernel.tune(trials=2, shape=(3, 3, 4, 5, 6), warm_start=False))


def test_one_case_can_be_searched_over_some_values_alone(toy):
    kernel = toy(9, "100 - n")
    whole = kernel.tune()
    found = cli_json("tune", BN, "--shape", "2,3,4,5,6", "--knob", "n=2,5")
    assert sorted(trial["config"]["n"] for trial in found["trials"]) == [0, 2, 5]
    assert (found["best"]["config"], found["knobs"]) == ({"n": 5}, {"n": [2, 5]})
    assert "stays in use: 92.0 µs with n=8" in found["notes"][-1]
    assert [entry["study"] for entry in tuned_table.read(Path("tuning_results")).values()] == [whole.study]
    assert kernel.tune() == whole


def test_a_continued_sweep_records_each_run(toy):
    kernel = toy(20)
    kernel.tune(trials=2, seed=3)
    sweep = kernel.tune(trials=4, seed=4, sampler=optuna.samplers.TPESampler(seed=0))
    runs = [(run["seed"], run["sampler"], run["trials"]) for run in sweep.runs]
    assert runs == [(3, "bayes", [0, 1]), (4, "TPESampler", [2, 3])]


def test_another_timer_starts_afresh(toy, monkeypatch):
    kernel = toy(5)
    kernel.tune(trials=2)
    monkeypatch.setattr(bn3dlab.core.timing, "WALL_CLOCK", "sundial")
    sweep = kernel.tune(trials=1)
    assert len(sweep.trials) == 1 and "and is sundial" in sweep.notes[0]


def test_atomic_sums_do_not_pile_up():
    name, case = "norm_multiply_dropout_backward", {"shape": (100, 64), "merge": "atomic"}
    sweep = bn3dlab.tune(name, **case, trials=2)
    assert [trial.status for trial in sweep.trials] == ["ok"] * 2
    inputs = bn3dlab.make_inputs(name, **case)
    inputs["d_out"][...] = inputs["u"][...] = 1
    before = {key: array.copy() for key, array in inputs.items()}
    out = None
    for _ in range(10):
        out = bn3dlab.norm_multiply_dropout_backward(**inputs, merge="atomic", out=out)
    assert (out.d_bias == 100).all()
    np.testing.assert_equal(inputs, before)


def test_a_noisy_measurement_says_so_and_can_be_taken_again(toy):
    kernel = toy(8, "rng.uniform(50, 150)")
    assert "NOISY" in str(kernel.tune()) and kernel.tune().to_dict()["warnings"]
    kernel.script("[100, 100, 100, 100, 100, 100, 70, 100][n]")
    sweep = kernel.tune(remeasure=True)
    assert (sweep.best.config, sweep.best.time_us, sweep.warnings, len(sweep.trials)) == ({"n": 6}, 70, [], 8)
    assert kernel.tune().best == sweep.best


def test_a_knob_with_no_effect_gets_no_credit():
    def launch(case, config):
        tiling = {"shape": case.shape, "gain": 1 + config["spare"] * 1e-12}
        return {"blocks": config["cores"], "arguments": ["x", "y", tiling]}

    operator = own_kernel("row_sum", launch=launch, knobs={"cores": [1, 2, 4, 8], "spare": range(20)})
    sweep = bn3dlab.tune(operator, shape=(64, 64), backend="sim", trials=10, progress=False)
    assert (sweep.best.config, sweep.importance()) == ({"cores": 8, "spare": 0}, {"cores": 1, "spare": 0})
    assert sweep.winning_trial in [trial.config for trial in sweep.trials]


def test_the_baseline_lends_no_credit_to_knobs_that_do_nothing_here(kernels):
    edit(
        kernels / BN / "ascend/tiling.h", "knobs.cores = chip.cores;\n    // Copies", "knobs.cores = 3;\n    // Copies"
    )
    sweep = bn3dlab.tune(BN, shape=(2, 64, 4, 14, 14), backend="sim", trials=2, progress=False)
    assert sweep.winning_trial == sweep.baseline.config and sweep.baseline.config["pass1_min_c"] == 12
    assert all(value == sweep.default.config[name] for name, value in sweep.best.config.items() if "pass1" in name)
    longer = bn3dlab.tune(BN, shape=(2, 64, 4, 14, 14), backend="sim", trials=8, progress=False)
    assert longer.importance()["cores"] > 0 and not any("pass1" in name for name in longer.importance())


def test_the_history_shows_ties_and_counts_from_0(toy):
    sweep = toy(3, "100").tune()
    (panel,) = plots.history(sweep).axes
    assert list(panel.lines[0].get_xdata()) == list(sweep.frame().index) == [0, 1, 2]
    assert panel.get_ylim() == pytest.approx((90, 110))


@pytest.mark.parametrize(
    ("plausible", "winner", "outcome"),
    [
        ({1: [90, 95], 2: [96, 96]}, 1, "faster"),
        ({1: [60, 101], 2: [96, 96]}, 2, "faster"),
        ({1: [60, 101], 2: [99.5, 90]}, 0, "tie"),
    ],
)
def test_a_modelled_winner_must_hold_under_all_plausible_constants(monkeypatch, plausible, winner, outcome):
    def time_under_uncertainty(runner, timed):
        return replace(timed, plausible_us=plausible.get(timed.config["cores"] - 1, [100, 100]))

    monkeypatch.setattr(TrialRunner, "run", lambda _, c, *a: Trial(c, "ok", [100, 80, 95][c["cores"] - 1]))
    monkeypatch.setattr(TrialRunner, "time_under_uncertainty", time_under_uncertainty)
    monkeypatch.setattr(TrialRunner, "prebuild", lambda *_: None)
    operator = own_kernel("row_sum", knobs={"cores": [1, 2, 3]})
    sweep = bn3dlab.tune(operator, shape=(64, 64), backend="sim", progress=False)
    assert (sweep.best.config, sweep.outcome) == ({"cores": winner + 1}, outcome)
    assert "over the model's plausible constants" in str(sweep) and bn3dlab.load_sweeps()[0].outcome == outcome


def test_a_modelled_gain_has_the_range_that_the_constants_give_it():
    operator, case = own_kernel("row_sum", knobs={"cores": [1, 8]}), {"shape": (256, 64)}
    sweep, ratios = bn3dlab.tune(operator, **case, backend="sim", progress=False), []
    for constants in [{}, *emulator.plausible()]:
        with emulator.constants(constants):
            slow, fast = (bn3dlab.trace(operator, **case, config={"cores": n}).time_us for n in (1, 8))
        ratios.append(slow / fast)
    assert sweep.speedup == pytest.approx((ratios[0], min(ratios), max(ratios))) and min(ratios) < max(ratios)
    traced = bn3dlab.trace(operator, **case, config=sweep.best.config)
    assert sweep.best.time_us == traced.time_us
    assert sweep.to_dict()["best"]["interval_us"] == list(traced.interval_us)


def test_a_case_without_a_winner_costs_bench_only_its_own_rows(toy):
    edit(toy(2, faults="ww").folder / "kernel.cpp", "fault == 'w' ?", "t.elements == 360 && fault == 'w' ?")
    shapes = ["--shape", "1,3,4,5,6", "--shape", "2,3,4,5,6"]
    found = cli_json("bench", *shapes, "--dtype", "fp32", "--layout", "NCDHW", "--no-peers", status=1)
    assert {row["shape"] for row in found["rows"]} == {"2x3x4x5x6"}
    assert "1x3x4x5x6" in found["faults"][0] and "has no winner" in found["faults"][0]
