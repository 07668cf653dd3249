"""`calibrate`, on a stand-in card whose constants were changed, and on profiles in the vendor's columns."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import BN, ROOT, cli, cli_json

import bn3dlab
from bn3dlab import emulator
from bn3dlab.emulator import calibrated

CHANGED = {"launch_us": 1.5, "gm_bytes_per_us": 0.7, "latency_cycles": 1.4, "vector_start_cycles": 1.5}
SHAPE = (2, 8, 4, 28, 28)
HEADER = (
    "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,Task Start Time(us),Task Duration(us),"
    "Task Wait Time(us),Block Dim,HF32 Eligible,Input Shapes,Input Data Types,Input Formats,aiv_vec_time(us)\n"
)


def modelled(chip="ascend950", **case):
    return bn3dlab.trace(BN, **{"shape": SHAPE} | case, chip=chip, timeline=False)


def test_changed_constants_are_recovered_and_then_apply_to_their_chip(monkeypatch):
    tune = ["tune", BN, "--shape", "2,8,4,28,28", "--backend", "sim", "--chip", "ascend910b", "--trials", "1"]
    published, other_chip, study = modelled("ascend910b"), emulator.identity("ascend950"), cli_json(*tune)["study"]
    with monkeypatch.context() as card:
        card.setenv("ASCEND_HOME_PATH", str(ROOT / "tests/standins/cann"))
        card.setenv("STANDIN_PYTHON", sys.executable)
        card.setenv("PYTHONPATH", f"{ROOT / 'tests/standins'}:{ROOT}")
        card.setenv("STANDIN_CARD", "Ascend910B2")
        card.setenv("STANDIN_CONSTANTS", json.dumps(CHANGED))
        free = [f"--constant={name}" for name in (*CHANGED, "pipe_bytes_per_cycle")]
        command = [sys.executable, "-m", "bn3dlab", "calibrate", "--rounds", "1", "--json", *free]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    factors = {name: own["after"] / own["before"] for name, own in report["constants"].items()}
    assert factors == pytest.approx(CHANGED | {"pipe_bytes_per_cycle": 1}, rel=0.05)
    for errors in report["errors"].values():
        assert errors["after"]["worst"] < 0.03 < 0.2 < errors["before"]["worst"]

    assert json.loads(Path(report["file"]).read_text())["version"] == 1
    truth = {name: emulator.CHIPS["ascend910b"].constants[name] * factor for name, factor in CHANGED.items()}
    with emulator.constants(truth, "ascend910b"):
        on_the_card = modelled("ascend910b").time_us
    now, sweep = modelled("ascend910b"), cli_json(*tune)
    assert now.time_us == pytest.approx(on_the_card, rel=0.02) and now.time_us > 1.1 * published.time_us
    assert sweep["study"] != study and sweep["default"]["time_us"] == pytest.approx(now.time_us)
    assert "calibrated to Ascend910B2" in repr(now) and "calibrated to Ascend910B2" in str(sweep["notes"])
    assert emulator.identity("ascend950") == other_chip and not modelled().notes
    assert cli_json("calibrate", "--reset")["removed"] == ["ascend910b"]
    assert cli_json(*tune)["study"] == study


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"version": 2}', "Upgrade bn3dlab"), ('{"version": 1, "chips": {"a": 1}}', "is damaged")],
)
def test_a_calibration_that_cannot_be_read_is_left_as_it_is(content, message):
    calibrated.path().parent.mkdir()
    calibrated.path().write_text(content)
    for command in (["trace", BN, "--shape", "2,8,4,28,28"], ["calibrate", "--reset"]):
        done = cli(*command)
        assert done.exit_code == 2 and message in done.stderr and calibrated.path().read_text() == content


def test_a_constant_that_cannot_be_is_traced_to_its_file():
    stored = calibrated.Stored("a card", "2026", calibrated.model_of("ascend950"), {"launch_us": 1e9})
    calibrated.store(calibrated.path(), "ascend950", stored)
    done = cli("trace", BN, "--shape", "2,8,4,28,28")
    assert done.exit_code == 2 and "calibration.json cannot be used. The constant launch_us" in done.stderr


def test_a_calibration_of_another_model_is_not_used():
    before = modelled().time_us
    calibrated.store(calibrated.path(), "ascend950", calibrated.Stored("a card", "2026", "older", {"launch_us": 9}))
    with pytest.warns(UserWarning, match="another release's cost model"):
        assert modelled().time_us == before


def row(name, kind, time_us, shape="N/A", dtype="N/A", layout="N/A", blocks=0):
    shapes = shape if shape == "N/A" else f'"""{shape};{shape};8"""'
    task = f"0,4294967295,1,2,{name},{kind},dynamic,AI_VECTOR_CORE,17.5\t,{time_us},0"
    return f"{task},{blocks},NO,{shapes},{dtype},{layout},1.5\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("gbk", "\r\n")])
def test_a_profile_is_set_against_the_model(encoding, newline):
    ours = {"kind": "BN3DTrainingReduceGrad", "shape": "2,8,4,28,28", "dtype": "FLOAT;FLOAT", "layout": "NCDHW;NCDHW"}
    rows = [row(f"第{n}层/bn_grad", time_us=time, **ours) for n, time in enumerate((90, 10, 8))]
    rows += [row("last", **ours | {"shape": "2,4,28,28,8", "dtype": "DT_BF16", "layout": "NDHWC"}, time_us=5, blocks=3)]
    rows += [row("aclnnMul", "Mul", 7, "2,8", "FLOAT", "ND"), row("odd", **ours | {"shape": "2,8"}, time_us=1)]
    file = Path("my run/PROF_1/mindstudio_profiler_output/op_summary_20260101.csv")
    file.parent.mkdir(parents=True)
    file.write_text(HEADER + "".join(rows), encoding, newline=newline)
    report = cli_json("calibrate", "--msprof", "my run")
    first, last = report["rows"]
    assert (first["runs"], first["measured_us"], first["error"]) == (3, 10, modelled().time_us / 10 - 1)
    assert first["pipes"]["V"] == {"measured_us": 1.5, "modelled_us": modelled().run.launches[0].pipes["V"].busy_us}
    assert last["modelled_us"] == modelled(shape=(2, 4, 28, 28, 8), dtype="bf16", layout="NDHWC").time_us
    assert "ran on [3] blocks" in report["notes"][0] and "Left out" in report["notes"][1]
    assert not Path("tuning_results").exists()


def test_a_pipe_time_of_zero_is_not_recorded():
    line = row("a", "BN3DTrainingReduceGrad", 9, "2,8,4,28,28", "FLOAT", "NCDHW")
    zeros = line.replace(",1.5\n", ",0.0\n")
    Path("op_summary.csv").write_text(HEADER + zeros)
    compared = bn3dlab.compare_profile("op_summary.csv")
    assert compared.rows[0]["pipes"]["V"]["measured_us"] is None and "not recorded" in repr(compared)
    Path("op_summary.csv").write_text(HEADER + zeros * 2 + line)
    assert bn3dlab.compare_profile("op_summary.csv").rows[0]["pipes"]["V"]["measured_us"] == 1.5


def test_a_profile_with_no_shapes():
    Path("OpBasicInfo.csv").write_text("Op Name,Op Type,Task Duration(us),Block Dim,\nmine_0,vector,6.5,NA,\n")
    assert "give --shape" in cli("calibrate", BN, "--msprof", "OpBasicInfo.csv").stderr
    (compared,) = bn3dlab.compare_profile("OpBasicInfo.csv", BN, shape=SHAPE).rows
    assert (compared["measured_us"], compared["modelled_us"]) == (6.5, modelled().time_us)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "has no header"),
        (HEADER, [], "no kernel's time"),
        (HEADER + row("a", "b", "nan"), [], "line 2: The duration is 'nan'"),
        (HEADER + row("a", "b", "1,5"), [], "line 2: It has 18 cells"),
        (HEADER + row("a", "Mul", 1), [], "The profile has 'Mul'"),
        (HEADER + row("k1", "N/A", 1) + row("k2", "N/A", 1), [BN, "--kernel=k", "--shape=2,8,4,28,28"], "--kernel"),
        (HEADER, ["--rounds", "2"], "--rounds has no meaning with --msprof"),
        (HEADER, ["--msprof", "absent"], "absent is neither a file nor"),
    ],
)
def test_a_profile_that_cannot_be_used(content, options, message):
    Path("times.csv").write_text(content)
    done = cli("calibrate", "--msprof", "times.csv", *options)
    assert done.exit_code == 2 and message in done.stderr


def test_without_a_card():
    done = cli("calibrate")
    assert done.exit_code == 2 and "calibrate needs a card" in done.stderr
