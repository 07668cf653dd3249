"""The whole npu path, with stand-ins for the vendor's compiler and torch_npu. This proves nothing about a card."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BN, ROOT, cli, cli_json, edit, python

import bn3dlab

STANDINS = ROOT / "tests/standins"
TUNE = ["tune", BN, "--shape", "2,8,4,16,16", "--trials", "2", "--json"]


@pytest.fixture
def cann(monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(STANDINS / "cann"))
    monkeypatch.setenv("STANDIN_PYTHON", sys.executable)


@pytest.fixture
def card(cann, monkeypatch):
    """For new processes only: the stand-in torch_npu changes torch for good."""
    monkeypatch.setenv("PYTHONPATH", f"{STANDINS}:{ROOT}")


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "bn3dlab", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_suite_for_a_card_passes(card):
    arguments = [ROOT / "tests/backends/test_contract.py", "-m", "npu", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def test_times_are_the_kernels_own_rows_and_cores_come_from_the_device(card):
    done = command(*TUNE)
    sweep = json.loads(done.stdout)
    assert (sweep["backend"], sweep["default"]["config"]["cores"]) == ("npu", 56)
    # The stand-in's profile gives our kernel its modelled time, and each of torch's operators 1000 µs.
    modelled = bn3dlab.trace(BN, shape=(2, 8, 4, 16, 16), config=sweep["default"]["config"])
    assert sweep["default"]["time_us"] == pytest.approx(modelled.time_us, rel=0.05)


def test_the_current_stream_private_formats_and_the_flush(card):
    code = f"""
        import torch, torch_npu, bn3dlab
        from torch_npu import _device
        arrays = bn3dlab.make_inputs("{BN}", shape=(2, 3, 4, 5, 6))
        tensors = {{name: torch.from_numpy(array).to("npu") for name, array in arrays.items()}}
        plain = dict(tensors)
        tensors["x"] = torch_npu.npu_format_cast(tensors["x"], torch_npu.FRACTAL_NZ)
        bn3dlab.{BN}(**tensors)
        with torch_npu.npu.stream(side := torch_npu.npu.Stream()):
            y = bn3dlab.{BN}(**tensors)
        assert _device.streams_used == [torch_npu.npu.current_stream(), side]
        assert (y.cpu().numpy() == bn3dlab.{BN}(**arrays)).all()
        bn3dlab.backends.select("npu").card.sample([lambda: bn3dlab.{BN}(**plain, out=y)], 1)
        print(*(name for name, _ in _device.kernels[-4:]))
    """
    assert python(code) == "sum.default cos_.default kernel_0 cos_.default"


def test_a_joint_search(card):
    Path("cases.csv").write_text("shape\n2x8x4x8x8\n8x8x4x8x8\n")
    done = command("tune", BN, "--cases", "cases.csv", "--joint", "--knob", "cores=1", "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["backend"], [trial["status"] for trial in found["trials"]]) == ("npu", ["ok"] * 2)
    assert [len(case["best"]["samples_us"]) for case in found["cases"]] == [31, 31]


@pytest.mark.slow
def test_the_notebooks_tune_on_the_card(card):
    small = ["-p", "shape", "2,8,4,8,8", "-p", "shapes", "2,8,4,8,8", "-p", "dtypes", "fp32", "-p", "n_trials", "2"]
    done = command(
        "run", "quickstart", "throughput", *small, "-p", "n_modelled_trials", "2", "-p", "rounds", "1", "--json"
    )
    assert done.returncode == 0, done.stderr
    quickstart, throughput = json.loads(done.stdout)["reports"]
    assert "chain full on npu" in quickstart["summary"]
    ours = [row for row in throughput["results"][0]["data"]["rows"] if row["contender"] == "bn3dlab"]
    assert [row["time_us"] for row in ours] == pytest.approx([row["modelled_us"] for row in ours], rel=0.1)


@pytest.mark.parametrize("name", ["Ascend950PR_9579", "Ascend910_9382"])
def test_an_own_kernel(card, monkeypatch, name):
    monkeypatch.setenv("STANDIN_CARD", name)
    code = f"""
        import sys; sys.path.append({str(ROOT / "tests")!r})
        import bn3dlab, torch, torch_npu
        from own_kernels import SHAPE, kernel
        decay = kernel("decay", auto_sync=False, knobs={{"cores": [8, 4], "FAULT": ["kNone", "kHalfIntermediate"]}})
        sweep = bn3dlab.tune(decay, shape=SHAPE, progress=False, warm_start=False)
        print(sweep.backend, sweep.time_source, *sorted(trial.status for trial in sweep.trials))
        state, x = torch.full((3, 8), 8.0).to("npu"), torch.zeros(3, 8).to("npu")
        print(decay(state, x).change.cpu().unique().item(), state.cpu().unique().item())
    """
    assert python(code).splitlines()[-2:] == ["npu measured ok ok wrong wrong", "-2.0 6.0"]


def test_no_cann():
    assert "needs CANN" in cli(*TUNE, "--backend", "npu").stderr
    assert cli_json("doctor")["backends"]["npu"]["works"] is False


def test_no_compiler_in_cann(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert "bisheng, is neither under" in cli(*TUNE, "--backend", "npu").stderr


def test_no_torch_npu_and_auto_says_why_it_took_the_cpu(cann, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert "torch_npu, which is not installed" in cli(*TUNE, "--backend", "npu").stderr
    sweep = cli_json(*TUNE[:-1])
    assert sweep["backend"] == "cpu" and "torch_npu, which is not installed" in sweep["notes"][0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("broken", "does not load: libhccl.so"), ("none", "finds no card"), ("Ascend910B", "Ascend910B, which is not")],
)
def test_a_card_that_cannot_be_used(card, monkeypatch, name, message):
    monkeypatch.setenv("STANDIN_CARD", name)
    done = command(*TUNE, "--backend", "npu")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_compiler_error(card, kernels):
    edit(kernels / BN / "ascend/reduce_grad.h", "kernel.Process();", "kernel.Proces();")
    done = command("check", BN, "--shape", "2,3,4,5,6", "--backend", "npu")
    assert done.returncode == 2 and "kernel.asc did not compile" in done.stderr and "Proces" in done.stderr


def test_a_device_fault_is_recorded_and_the_sweep_goes_on(card, kernels):
    edit(kernels / BN / "ascend/reduce_grad.h", "yGm_[tile.offset]", "yGm_[tile.offset + 8]")
    done = command(*TUNE)
    assert done.returncode == 1 and "The card reported a fault" in done.stderr and "507035" in done.stderr
    assert [trial["status"] for trial in cli_json("studies")["studies"][0]["trials"]] == ["crash"] * 2


@pytest.mark.parametrize(
    ("name", "chip"),
    [("Ascend910B4-1", "ascend910b"), ("Ascend910_9391", "ascend910b"), ("Ascend950DT_95A1", "ascend950")],
)
def test_a_devices_name_names_its_chip(name, chip):
    assert bn3dlab.backends.select("sim", name).chip == chip


def toolkit(monkeypatch, tmp_path, release):
    """A copy of the stand-in CANN that can be damaged."""
    shutil.copytree(STANDINS, tmp_path / "standins")
    edit(tmp_path / "standins/cann/x86_64-linux/ascend_toolkit_install.info", "9.1.0", release)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "standins/cann"))
    return tmp_path / "standins"


def test_doctor_runs_every_step_on_a_910b_with_cann_9_0(card, monkeypatch, tmp_path):
    toolkit(monkeypatch, tmp_path, "9.0.0-beta.2")
    monkeypatch.setenv("STANDIN_CARD", "Ascend910B2")
    done = command("doctor", "--card", "--json")
    assert done.returncode == 0, done.stdout
    report = json.loads(Path(json.loads(done.stdout)["file"]).read_text())
    assert (report["version"], report["passed"], report["versions"]["cann"]) == (1, True, "9.0.0-beta.2")
    assert "-DBN3DLAB_CANN=900" in report["steps"][0]["compiler"]
    profiled = [step["kernel"] for step in report["steps"] if step["step"] == "profile" and step["time_us"] > 0]
    assert profiled == ["card_probe", BN, "norm_multiply_dropout_backward"]


def test_doctor_writes_its_file_without_a_card():
    report = cli_json("doctor", "--card", status=1)
    assert "needs CANN" in json.loads(Path(report["file"]).read_text())["steps"][0]["reason"]


def test_a_broken_toolkit_leaves_no_trial(card, monkeypatch, tmp_path):
    error = "kernel_operator.h:9:10: error: unknown type name"
    script = toolkit(monkeypatch, tmp_path, "9.1.7") / "bisheng.py"
    script.write_text(f"import sys; print('a version') if '--version' in sys.argv else sys.exit({error!r})")
    done = command(*TUNE)
    assert done.returncode == 2 and "toolchain of the npu back end is broken" in done.stderr and error in done.stderr
    assert not any(study["trials"] for study in cli_json("studies")["studies"])


def test_the_modules_on_a_910b(card, monkeypatch):
    monkeypatch.setenv("STANDIN_CARD", "Ascend910B2")
    done = subprocess.run([sys.executable, ROOT / "tests/nn/on_a_card.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_training_notebook_on_a_910b(card, monkeypatch):
    monkeypatch.setenv("STANDIN_CARD", "Ascend910B2")
    done = command("run", "training", "-p", "steps", "2", "-p", "size", "8", "-p", "batch", "4", "--json")
    assert done.returncode == 0, done.stderr
    (report,) = json.loads(done.stdout)["reports"]
    theirs, ours = (line.partition(":")[2] for line in report["summary"].splitlines()[:2])
    assert theirs == ours and "Trained on npu" in report["summary"]
    assert report["results"][0]["data"]["backend"] == "npu"  # which `auto` chose
