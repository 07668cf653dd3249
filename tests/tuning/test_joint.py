"""One configuration for a list of cases."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

import pytest
from own_kernels import kernel as own_kernel
from support import BN, cli, cli_json, edit
from tuning_support import samples, statuses, tried

import bn3dlab
from bn3dlab import plots
from bn3dlab.tuning import cases
from bn3dlab.worker import executor
from bn3dlab.worker.pickling import pickled

FILE = Path("cases.csv")
SMALL, LARGE = "1x3x4x5x6", "2x3x4x5x6"
# By the knob n. The first gains 2× on the small case and loses 25% on the large; the second gains 1.25× on both.
CLOCK = "[100, 50, 80, 150][n] if elements == 360 else [1000, 1250, 800, 900][n]"


def listing(*rows, header="shape"):
    FILE.write_text("\n".join([header, *rows]))
    return FILE


def tune(operator=BN, **options):
    return bn3dlab.tune_cases(operator, FILE, joint=True, progress=False, **options)


@pytest.mark.usefixtures("no_worker")
def test_the_geometric_mean_decides_and_the_worst_loss_is_reported(toy):
    toy(4, CLOCK)
    listing(SMALL, LARGE)
    found = cli_json("tune", BN, "--cases", FILE, "--joint")
    assert (found["best"]["config"], found["speedup"]) == ({"n": 1}, pytest.approx((2 * 0.8) ** 0.5))
    times = [(case["default"]["time_us"], case["best"]["time_us"], case["speedup"]) for case in found["cases"]]
    assert times == [(100, 50, 2), (1000, 1250, 0.8)]
    assert (found["worst_loss"], found["worst_case"]["shape"], found["passed"]) == (0.25, [2, 3, 4, 5, 6], True)
    work = samples()
    again = tune()
    assert f"Worst loss against the default: 25.0%, on {LARGE}" in str(again) and samples() == work
    assert bn3dlab.load_sweeps()[0].cases == again.cases
    assert [bar.get_width() for bar in plots.joint_cases(again).axes[0].patches] == pytest.approx([1, -0.2])


@pytest.mark.parametrize("rows", [[f"{SMALL};", f"{LARGE};3"], [f"{SMALL};0,5", f"{LARGE};1", f"{LARGE};50%"]])
@pytest.mark.usefixtures("no_worker")
def test_weights_move_the_winner(toy, rows):
    toy(4, CLOCK)
    listing(*rows, header="Shape;Weights")
    sweep = tune()
    assert (sweep.best.config, sweep.speedup[0], sweep.worst_loss) == ({"n": 2}, pytest.approx(1.25), 0)
    assert sweep.cases[1].weight == 3 * sweep.cases[0].weight


@pytest.mark.usefixtures("no_worker")
def test_a_case_keeps_its_own_winner_if_that_is_faster(toy):
    toy(3, CLOCK).tune(shape=LARGE)
    listing(SMALL, LARGE)
    assert "stays in use: 800.0 µs with n=2" in str(tune())
    entries = json.loads(Path("tuning_results/tuned.json").read_text())["entries"].values()
    assert {entry["case"]["shape"][0]: entry["config"]["n"] for entry in entries} == {1: 1, 2: 2}


@pytest.mark.usefixtures("no_worker")
def test_a_configuration_that_is_wrong_on_one_case_cannot_win(toy):
    kernel = toy(4, CLOCK)
    edit(kernel.folder / "kernel.cpp", "fault == 'w' ?", "t.elements == 720 && fault == 'w' ?")
    listing(SMALL, LARGE)
    kernel.script(CLOCK, ".w")
    sweep = tune()
    assert (sweep.best.config, statuses(sweep)[1]) == ({"n": 2}, "wrong") and LARGE in sweep.faults
    kernel.script(CLOCK, "w")
    found = cli_json("tune", BN, "--cases", FILE, "--joint", "--trials", 2, "--results", "default", status=1)
    assert "THE DEFAULT FAILS" in found["warnings"][0] and (found["passed"], found["worst_loss"]) == (False, None)
    kernel.script(CLOCK, "wwww")
    found = cli_json("tune", BN, "--cases", FILE, "--joint", "--trials", 1, "--results", "none", status=1)
    assert found["best"] is None and not any(case["passed"] for case in found["cases"])
    assert not Path("none/tuned.json").exists()


def test_two_processes_share_a_study_and_a_third_continues_it(toy):
    toy(9)
    command = [sys.executable, "-m", "bn3dlab", "tune", BN, "--cases", listing(SMALL, LARGE), "--joint", "--json"]
    both = [subprocess.Popen([*command, "--trials", "6"], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in both)
    assert first["trials"] == second["trials"] and len(first["trials"]) == 6
    more = tune(trials=8)
    assert tried(more)[:6] == [trial["config"]["n"] for trial in first["trials"]] and len(set(tried(more))) == 8


def test_a_kernel_is_tuned_exported_and_compared():
    def launch(case, config):
        if config["cores"] > case.shape[0]:
            raise ValueError("more cores than rows")
        return {"blocks": config["cores"], "arguments": ["x", "y", {"shape": case.shape}]}

    operator, shapes = own_kernel("row_sum", launch=launch, knobs={"cores": [1, 4, 8, 32]}), [(8, 64), (256, 64)]
    listing("8x64", "256x64")
    sweep = tune(operator, backend="sim")
    assert [trial.status for trial in sweep.trials] == ["ok"] * 3 + ["infeasible"]
    time = {
        cores: geometric_mean(bn3dlab.trace(operator, shape=s, config={"cores": cores}).time_us for s in shapes)
        for cores in (1, 4, 8)
    }
    assert sweep.best.config == {"cores": min(time, key=time.get)}
    assert sweep.speedup[0] == pytest.approx(time[1] / min(time.values()))
    (exported,) = bn3dlab.export(operator, out="out").kernels
    assert [winner["config"] for winner in exported["winners"]] == [sweep.best.config] * 2
    assert {row["shape"] for row in csv.DictReader(Path("out/trials.csv").read_text().splitlines())} == {"8x64 256x64"}
    assert [row.status for row in bn3dlab.compare("tuning_results", "tuning_results").rows] == ["same"]


@pytest.mark.usefixtures("no_worker")
def test_a_knob_that_is_not_searched_stays_with_the_rule():
    operator, shapes = "norm_multiply_dropout_backward", [(64, 64), (512, 64)]
    listing("64x64", "512x64")
    found = cli_json("tune", operator, "--cases", FILE, "--joint", "--backend", "sim", "--knob", "cores=3,5")
    assert found["best"]["config"]["block_rows"] is None and len(found["trials"]) == 3
    for shape, case in zip(shapes, found["cases"], strict=True):
        traced = bn3dlab.trace(operator, shape=shape, config=found["best"]["config"])
        assert (traced.config, traced.time_us) == (case["best"]["config"], pytest.approx(case["best"]["time_us"]))
    assert [case["default"]["config"]["block_rows"] for case in found["cases"]] == [1, 8]


def test_a_worker_keeps_only_so_many_tensors(monkeypatch):
    monkeypatch.setattr(executor, "_KEPT_BYTES", 10_000)
    monkeypatch.setattr(executor, "_executors", {})
    operator, kept = bn3dlab.operators.find(BN), []
    for batch in (1, 2, 3, 1, 2):
        executor.open_case(pickled(operator), operator.case((batch, 3, 4, 5, 6)), "cpu", None)
        kept.append(executor.run_step(lambda opened: opened.nbytes is not None))
        executor.run_step(executor.Executor.prepare, 0)
    assert kept == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("weight", "words", "cause"),
    [
        *((weight, [], "must be a number above 0") for weight in ("0", "-1", "nan", "inf", "heavy")),
        ('"1,000"', [], "may be 1000 or 1.000"),
        ("1", ["--knob", "tiles"], "Did you mean"),
        ("1", ["--knob", "tile=big"], "The knob tile"),
        ("1", ["--knob", "tile=0"], "The knob tile"),
        ("1", ["--knob", "tile", "--knob", "tile=8"], "twice"),
        ("1", ["--shape", SMALL], "not both"),
        (f"1\n{LARGE},1\n3x3x4x5x6,1", [], "the limit for a joint search is 2"),
    ],
)
def test_bad_input_is_named_before_any_work(monkeypatch, weight, words, cause):
    monkeypatch.setattr(cases, "MAX_JOINT_CASES", 2)
    done = cli("tune", BN, "--cases", listing(f"{SMALL},{weight}", header="shape,weight"), "--joint", *words)
    assert done.exit_code == 2 and cause in done.stderr and not Path("tuning_results").exists()


def test_joint_needs_a_list_and_a_case_that_nothing_fits_is_named():
    assert "--cases" in cli("tune", BN, "--shape", SMALL, "--joint").stderr
    with pytest.raises(TypeError, match="trails is neither a keyword"):
        bn3dlab.tune_cases(BN, listing(SMALL), joint=True, trails=3)
    done = cli(
        "tune", "norm_multiply_dropout_backward", "--cases", listing("8x64", "8x65"), "--joint", "--backend", "sim"
    )
    assert done.exit_code == 2 and "No configuration fits all the cases" in done.stderr and "8x65" in done.stderr
