"""A sweep's plots say when its times cannot be trusted, and invent no axes where it has none."""

from dataclasses import replace

import pytest
from support import BN

import bn3dlab
from bn3dlab import plots
from bn3dlab.tuning.sweep import Retimed, Sweep, Trial

PLOTS = plots.history, plots.importance, plots.knob_map, plots.winner


def sweep_with(samples_us):
    trials = [Trial({"tile": tile}, "ok", float(tile)) for tile in (1, 2, 3, 4)]
    best = Retimed({"tile": 1}, samples_us)
    return Sweep("study", "title", {"shape": [1]}, {"backend": "cpu"}, "measured", 4, trials, best, best)


@pytest.mark.parametrize("plot", PLOTS)
def test_noise_is_marked_and_no_time_means_no_axes(plot):
    quiet, noisy = sweep_with([1.0, 1.0, 1.0]), sweep_with([1.0, 2.0, 9.0])
    assert ["NOISY" in plot(sweep).axes[0].get_title("left") for sweep in (quiet, noisy)] == [False, True]
    (panel,) = plot(replace(quiet, trials=[Trial({"tile": 1}, "wrong")], best=None, default=None)).axes
    assert not panel.axison and panel.texts


@pytest.mark.usefixtures("cpu_kernel")
def test_bench_times_a_sweeps_own_case():
    sweep = bn3dlab.tune(BN, shape=(2, 4, 8, 8, 3), layout="NDHWC", epsilon=0.01, trials=1)
    benchmark = bn3dlab.bench(sweep, rounds=1, peers=False)
    assert {(row["shape"], row["layout"]) for row in benchmark.rows} == {("2x3x4x8x8", "NDHWC")}
    assert [study.study for study in bn3dlab.load_sweeps()] == [sweep.study]
    with pytest.raises(bn3dlab.InputError, match="no other case"):
        bn3dlab.bench(sweep, dtypes=["fp16"])
