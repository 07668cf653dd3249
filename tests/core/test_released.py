"""What commit b5c936e wrote: a workspace with edited kernels and an added knob, and results of the packaged kernels."""

import json
import tarfile
from pathlib import Path

import pytest
from support import BN, ROOT, cli_json, edit

import bn3dlab

NORM = "norm_multiply_dropout_backward"


@pytest.fixture(autouse=True)
def released():
    with tarfile.open(ROOT / "tests/released/b5c936e.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.chdir("lab")


def winners(results):
    return [entry["config"] for entry in json.loads(Path(results, "tuned.json").read_text())["entries"].values()]


def test_studies_open_whole(lab):
    on_cpu, on_sim = cli_json("studies")["studies"]
    for study in (on_cpu, on_sim):
        (file,) = Path("exported/t4").glob(f"*{study['study'].split()[-1]}*")
        then = json.loads(file.read_text())
        assert {key: study[key] for key in then["metadata"]["bn3dlab"]} == then["metadata"]["bn3dlab"]
        assert [trial["config"] for trial in study["trials"]] == [result["configuration"] for result in then["results"]]
    assert (on_cpu["cache"], on_sim["cache"]) == ("warm", "cold")


def test_winners_of_the_packaged_kernels_stay_in_use_unless_the_kernel_is_another(monkeypatch):
    monkeypatch.setenv("BN3DLAB_RESULTS", "packaged")
    cases = {
        BN: {"shape": (2, 64, 4, 14, 14), "dtype": "bf16"},
        NORM: {"shape": (512, 64), "dropout_ratio": 0.25, "chip": "ascend910b"},
    }
    # The norm's kernel has been rewritten since, so its winner is set aside, with a note.
    exported = bn3dlab.export()
    assert [kernel["winners"][0]["config"] for kernel in exported.kernels] == winners("packaged")[:1]
    assert NORM in exported.notes[0] and "changed" in exported.notes[0]
    # Both winners are the default rule's choice, which would also show if the table were passed over.
    table = json.loads(Path("packaged/tuned.json").read_text())
    for entry in table["entries"].values():
        entry["config"]["cores"] = 7
    Path("packaged/tuned.json").write_text(json.dumps(table))
    assert bn3dlab.trace(BN, **cases[BN]).config == winners("packaged")[0]
    assert bn3dlab.trace(NORM, **cases[NORM]).config["cores"] == 48


def test_the_workspace_runs_on_its_own_kernels(lab):
    case = {"shape": (2, 64, 4, 14, 14)}
    assert bn3dlab.trace(BN, **case, config={}).config["cores"] == 3
    assert bn3dlab.trace(BN, **case).config == winners("tuning_results")[1]
    assert "hint" in bn3dlab.tune(BN, shape=(2, 8, 4, 8, 8), trials=1).best.config
    edit(Path(f"kernels/{BN}/cpu/arithmetic.h"), "t1 - k[kOffset]", "t1")
    assert not bn3dlab.check(BN, **case).passed
    cli_json("init")
    assert not bn3dlab.check(BN, **case).passed
    assert bn3dlab.trace(BN, **case, config={}).config["cores"] == 3


def test_its_dump_and_its_export(lab):
    assert cli_json("check", BN, "--tensors", "captured/0.npz")["epsilon"] == 1e-5
    (kernel,) = cli_json("export", "--out", "exported")["kernels"]
    assert not list(Path("exported").rglob("check.h"))
    assert "PASSED" in cli_json("emulate", Path("exported", kernel["folder"], "main.asc"))["stdout"]
