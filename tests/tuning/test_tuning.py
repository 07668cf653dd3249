import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from support import BN, cli, cli_json, edit

import bn3dlab

SHAPE = (2, 8, 8, 16, 16)
TABLE = Path("tuning_results/tuned.json")
pytestmark = pytest.mark.usefixtures("cpu_kernel")


def tune(**options):
    return bn3dlab.tune(BN, **{"shape": SHAPE, "trials": 3, **options})


def points(sweep):
    return [tuple(trial.config.values()) for trial in sweep.trials]


def test_the_command_reports_its_sweep():
    sweep = cli_json("tune", BN, "--shape", "2x8x8x16x16", "--dtype", "Float32", "--layout", "ncdhw", "--trials", 4)
    assert (sweep["backend"], sweep["time_source"]) == ("cpu", "measured")
    assert [trial["status"] for trial in sweep["trials"]] == ["ok"] * 4
    assert sweep["trials"][0]["config"] == sweep["default"]["config"]
    assert sweep["best"]["config"] in [trial["config"] for trial in sweep["trials"]]
    for low, high in (sweep["best"]["spread_us"], sweep["best"]["interval_us"]):
        assert 0 < low <= sweep["best"]["time_us"] <= high
    assert (sweep["cache"], sweep["seed"], sweep["versions"]["optuna"]) == ("warm", 0, optuna.__version__)
    study = optuna.load_study(study_name=sweep["study"], storage="sqlite:///tuning_results/studies.db")
    assert [(t.params, t.value) for t in study.trials] == [(t["config"], t["time_us"]) for t in sweep["trials"]]


@pytest.mark.usefixtures("no_worker")
def test_the_search_stops_when_the_space_is_exhausted_and_pins_idle_knobs():
    sweep = tune(shape=(2, 3, 4, 5, 6), trials=50)
    assert sorted(trial.config["prefetch"] for trial in sweep.trials) == [0, 8, 16, 32, 64]
    assert sweep.space_size == 5


@pytest.mark.usefixtures("no_worker")
def test_an_edited_kernel_starts_afresh_and_says_why(cpu_kernel):
    old = tune()
    edit(cpu_kernel / "arithmetic.h", "#pragma once", "#pragma once  // edited")
    new = tune(trials=2)
    assert len(new.trials) == 2
    assert f"since {BN}/cpu/arithmetic.h changed." in new.notes[0]
    assert bn3dlab.load_sweeps()[0] == old
    assert [len(sweep["trials"]) for sweep in cli_json("studies")["studies"]] == [3, 2]
    edit(cpu_kernel / "arithmetic.h", "#pragma once  // edited", "#pragma once")
    assert tune() == old


@pytest.mark.usefixtures("no_worker")
def test_all_that_shapes_the_times_is_in_the_key(monkeypatch):
    tune(trials=2)
    for change, setting, why in [
        ({"shape": (2, 8, 8, 16, 8)}, {}, ""),
        ({"dtype": "fp16"}, {}, ""),
        ({"layout": "NDHWC"}, {}, ""),
        ({"arithmetic": "folded"}, {}, ""),
        ({"epsilon": 0.5}, {}, "the epsilon was 0.0001 and is 0.5"),
        ({}, {"BN3DLAB_THREADS": "1"}, "the machine was"),
        ({}, {"BN3DLAB_CXXFLAGS": "-O1"}, "the compiler was"),
    ]:
        with monkeypatch.context() as patch:
            for name, value in setting.items():
                patch.setenv(name, value)
            sweep = tune(trials=1, **change)
        assert len(sweep.trials) == 1 and why in "".join(sweep.notes), (change, setting)
    assert len(bn3dlab.load_sweeps()) == 8


@pytest.mark.usefixtures("no_worker")
def test_a_wrong_kernel_has_no_winner(cpu_kernel):
    edit(cpu_kernel / "arithmetic.h", "t1 - k[kOffset]", "t1")
    sweep = cli_json("tune", BN, "--shape", "2,3,4,5,6", "--trials", 2, status=1)
    assert sweep["best"] is None
    assert [(trial["status"], trial["time_us"]) for trial in sweep["trials"]] == [("wrong", None)] * 2
    assert not TABLE.exists()


def test_two_processes_share_a_results_folder():
    command = [sys.executable, "-m", "bn3dlab", "tune", BN, "--trials", "4", "--shape"]
    processes = [subprocess.Popen([*command, shape]) for shape in ("2,8,8,16,16", "2,8,8,16,16", "2,8,8,16,8")]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [len(set(points(sweep))) for sweep in bn3dlab.load_sweeps()] == [4, 4]
    assert len(json.loads(TABLE.read_text())["entries"]) == 2


@pytest.mark.parametrize("content", ['{"version": 1, "entr', "[]", '{"version": 99, "entries": {}}', '{"version": 1}'])
def test_a_table_that_cannot_be_read_is_named_and_kept(content):
    TABLE.parent.mkdir()
    TABLE.write_text(content)
    with pytest.raises(bn3dlab.StoreError, match=r"tuned\.json"):
        tune()
    with pytest.warns(UserWarning, match=r"tuned\.json"):
        assert bn3dlab.check(BN, shape=SHAPE).passed
    assert TABLE.read_text() == content


def test_a_damaged_database_is_named_and_kept():
    file = Path("tuning_results/studies.db")
    file.parent.mkdir()
    file.write_text("not a database" * 100)
    done = cli("tune", BN, "--shape", "2,3,4,5,6")
    assert done.exit_code == 2 and "studies.db" in done.stderr
    assert file.read_text() == "not a database" * 100


@pytest.mark.parametrize(
    ("change", "message"),
    [("json_set(value_json, '$.version', 2)", "format version 2"), ("'{\"version\": 1}'", "is damaged")],
)
@pytest.mark.usefixtures("no_worker")
def test_a_newer_or_damaged_study_is_named_and_kept(change, message):
    tune(trials=1)
    file = Path("tuning_results/studies.db")
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(f"UPDATE study_user_attributes SET value_json = {change} WHERE key = 'bn3dlab'")
    before = file.read_bytes()
    for action in (tune, bn3dlab.load_sweeps):
        with pytest.raises(bn3dlab.StoreError, match=rf"studies\.db.*{message}"):
            action()
    assert file.read_bytes() == before


@pytest.mark.usefixtures("no_worker")
def test_a_seeded_sim_sweep_repeats_exactly_also_when_it_is_continued():
    case = {"shape": (1, 8, 4, 16, 16), "backend": "sim", "seed": 5, "trials": 12}
    first = tune(**case, results="a")
    tune(**{**case, "trials": 9}, results="b", warm_start=False)
    again = tune(**case, results="b", warm_start=False)
    assert {**again.to_dict(), "notes": []} == {**first.to_dict(), "notes": []}
    assert first.cache == "cold"
    assert points(tune(**{**case, "seed": 6, "trials": 5}, results="c")) != points(first)[:5]
    one, two = (tune(**case, results=folder, devices=[0, 1]) for folder in "de")
    assert one.trials == two.trials


@pytest.mark.usefixtures("no_worker")
def test_a_database_with_a_write_ahead_log_is_continued():
    def journal_mode(setting=""):
        with closing(sqlite3.connect("tuning_results/studies.db")) as connection:
            return connection.execute(f"PRAGMA journal_mode{setting}").fetchone()[0]

    first = tune(trials=1)
    assert (journal_mode(), journal_mode("=WAL")) == ("delete", "wal")
    assert tune(trials=2).trials[:1] == first.trials


@pytest.mark.usefixtures("no_worker")
def test_a_results_folder_with_an_awkward_name():
    folder = Path("my results? 100%41 #é")
    sweep = tune(results=folder, trials=1)
    assert (folder / "studies.db").exists()
    assert bn3dlab.load_sweeps(folder)[0].trials == sweep.trials


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bn3d_training_reducegrad", "--shape", "2,3,4,5,6"], f"Did you mean '{BN}'"),
        ([BN, "--shape", "2,3,4"], "3 axes"),
        ([BN, "--shape", "2,3,4,0,6"], "at least 1"),
        ([BN, "--shape", "2,3,4,five,6"], "whole numbers"),
        ([BN, "--shape", "99999,99999,99999,99999,9"], "limit"),
        ([BN, "--shape", "2,3,4,5,6", "--dtype", "fp64"], "dtype 'fp64'"),
        ([BN, "--shape", "2,3,4,5,6", "--trials", "0"], "trials must be at least 1"),
        ([BN, "--shape", "2,3,4,5,6", "--seed", "-1"], "seed must be at least 0"),
        ([BN, "--shape", "2,3,4,5,6", "--epsilon", "0"], "epsilon must be"),
        ([BN, "--shape", "2,3,4,5,6", "--backend", "npu"], "needs CANN"),
        ([BN, "--shape", "2,3,4,5,6", "--sampler", "tpee"], "Did you mean 'tpe'"),
        ([BN, "--shape", "2,3,4,5,6", "--devices", "0,1,1"], "none twice"),
        ([BN, "--shape", "2,3,4,5,6", "--devices", "0-999"], "at most 63"),
        ([BN, "--shape", "2,3,4,5,6", "--devices", "all"], "such as 0,1,2,3"),
        ([BN, "--shape", "2,3,4,5,6", "--timeout", "nan"], "timeout must be more than 0"),
        ([BN, "--shape", "2,3,4,5,6", "--build-timeout", "0"], "build_timeout must be more than 0"),
        ([BN, "--shape", "2,3,4,5,6", "--memory-limit", "0"], "memory_limit must be a number above 0"),
        ([BN, "--shape", "64,64,64,64,64", "--memory-limit", "100"], "needs at least 12.0 GiB"),
        ([BN, "--shape", "2,3,4,5,6", "--knob", "tiles"], "Did you mean"),
        ([BN, "--shape", "2,3,4,5,6", "--storage", "studies.db"], "not a URL"),
    ],
)
def test_a_mistake_gets_a_sentence_and_status_2(arguments, message):
    done = cli("tune", *arguments, "--json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not Path("tuning_results").exists()
