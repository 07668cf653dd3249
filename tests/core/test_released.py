"""What the released commits wrote still opens whole, and is still used."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import BN, ROOT, cli, cli_json, edit

import bn3dlab
from bn3dlab import emulator
from bn3dlab.emulator import calibrated

NORM = "norm_multiply_dropout_backward"
SIM = ["--backend", "sim"]
# A Kernel's functions count by their bytecode, which differs between Python's releases.
same_bytecode = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the key was made by Python 3.11")


def unpack(commit):
    shutil.unpack_archive(ROOT / f"tests/released/{commit}.tar.xz")


@pytest.fixture
def lab(released, monkeypatch):
    monkeypatch.chdir("lab")


@pytest.fixture
def checks_as_then(monkeypatch):
    """The emulator's rules and its cost model have changed since, which must be all that makes a study start afresh."""
    then = {"cost model": "2", "checks": "3", "chips.toml": "912a17d5b8e821a9", "constants": "e472ecb6bcb314f0"}
    monkeypatch.setattr(
        emulator,
        "identity",
        lambda chip: {key: then[key.removeprefix("emulator/")] for key in calibrated.identity(chip)},
    )


def read_json(file):
    return json.loads(Path(file).read_text())


def winners(results):
    return [entry["config"] for entry in read_json(Path(results, "tuned.json"))["entries"].values()]


def set_cores(results, cores):
    """A winner that is the default rule's choice would also show if the table were passed over."""
    table = read_json(Path(results, "tuned.json"))
    for entry in table["entries"].values():
        entry["config"]["cores"] = cores
    Path(results, "tuned.json").write_text(json.dumps(table))


def with_keys_of(then, now):
    """Returns `now` without the keys that were added since, at any depth."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: with_keys_of(then[key], now[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [*map(with_keys_of, then, now)]
    return now


@pytest.mark.filterwarnings("ignore:Python 3.14 will, by default, filter")
class TestCommitB5c936e:
    """lab/ is a workspace with edited kernels and an added knob; packaged/ has results of the packaged kernels."""

    @pytest.fixture
    def released(self):
        unpack("b5c936e")

    def test_studies_open_whole(self, lab):
        on_cpu, on_sim = cli_json("studies")["studies"]
        for study in (on_cpu, on_sim):
            (file,) = Path("exported/t4").glob(f"*{study['study'].split()[-1]}*")
            then = read_json(file)
            assert {key: study[key] for key in then["metadata"]["bn3dlab"]} == then["metadata"]["bn3dlab"]
            assert [trial["config"] for trial in study["trials"]] == [each["configuration"] for each in then["results"]]
        assert (on_cpu["cache"], on_sim["cache"]) == ("warm", "cold")

    def test_winners_of_the_packaged_kernels_stay_in_use_unless_the_kernel_is_another(self, released, monkeypatch):
        monkeypatch.setenv("BN3DLAB_RESULTS", "packaged")
        cases = {
            BN: {"shape": (2, 64, 4, 14, 14), "dtype": "bf16"},
            NORM: {"shape": (512, 64), "dropout_ratio": 0.25, "chip": "ascend910b"},
        }
        # The norm's kernel has been rewritten since, so its winner is set aside, with a note.
        exported = bn3dlab.export(budget=1)
        assert [kernel["winners"][0]["config"] for kernel in exported.kernels] == winners("packaged")[:1]
        assert NORM in exported.notes[0] and "changed" in exported.notes[0]
        set_cores("packaged", 7)
        assert bn3dlab.trace(BN, **cases[BN]).config == winners("packaged")[0]
        assert bn3dlab.trace(NORM, **cases[NORM]).config["cores"] == 48

    def test_the_workspace_runs_on_its_own_kernels(self, lab):
        case = {"shape": (2, 64, 4, 14, 14)}
        assert bn3dlab.trace(BN, **case, config={}).config["cores"] == 3
        assert bn3dlab.trace(BN, **case).config == winners("tuning_results")[1]
        assert "hint" in bn3dlab.tune(BN, shape=(2, 8, 4, 8, 8), trials=1).best.config
        edit(Path(f"kernels/{BN}/cpu/arithmetic.h"), "t1 - k[kOffset]", "t1")
        assert not bn3dlab.check(BN, **case).passed
        cli_json("init")
        assert not bn3dlab.check(BN, **case).passed
        assert bn3dlab.trace(BN, **case, config={}).config["cores"] == 3

    def test_its_dump_and_its_export(self, lab):
        assert cli_json("check", BN, "--tensors", "captured/0.npz")["epsilon"] == 1e-5
        (kernel,) = cli_json("export", "--out", "exported", "--budget", 1)["kernels"]
        assert not list(Path("exported").rglob("check.h"))
        run = cli_json("emulate", Path("exported", kernel["folder"], "main.asc"), status=1)
        # That release's alarm also reads the lanes past a short last row.
        assert "PASSED" in run["stdout"] and [each["kind"] for each in run["findings"]] == ["uninitialised"]


PLAIN = [BN, "--shape", "1,16,4,28,28"]
JOINT = [BN, "--cases", "cases.csv", "--joint", "--knob", "tile=1024,4096,8192"]
MINE = ["mine", "--shape", "64,512"]
PROJECT = ["row_gain", "--shape", "64,8", "--dtype", "fp32"]
NOTEBOOKS = {
    "ascend": {"shape": "1,8,4,28,28", "channels": "3,64", "dtype": "fp32"},
    "error_explorer": {"most_rows": "1000"},
    "faults": {},
    "own_kernel": {"shape": "200,64", "n_trials": "4"},
    "pass1": {"cases": "channels.csv"},
    "quickstart": {"shape": "2,8,4,8,8", "n_trials": "2", "n_modelled_trials": "2", "peers": "no"},
    "samplers": {"n_trials": "12", "n_seeds": "2"},
    "special_values": {"shape": "2,64,2,4,4"},
    "throughput": {"shapes": "2,3,4,8,8", "dtypes": "fp32", "n_trials": "1", "rounds": "1", "peers": "no"},
    "tiling_sweep": {"shape": "2,4,8,8,16", "n_trials": "6"},
    "training": {"steps": "3", "size": "8"},
    "why_slow": {"operator": "mine", "shape": "64,512", "try_knobs": "no"},
}


@pytest.mark.filterwarnings("ignore:Python 3.14 will, by default, filter")
class TestCommit35957c9:
    """lab/ is a workspace from `init`, `new mine` and `adopt`, with five studies, a captured layer and an export.

    studies.json is what `studies --json` printed there. card/ is a results folder with the calibration and the report
    of a stand-in card, and one calibrated study that was tuned with --storage.
    """

    @pytest.fixture
    def released(self):
        unpack("35957c9")
        return read_json("studies.json")["studies"]

    def test_studies_open_whole(self, released, lab):
        assert with_keys_of(released, cli_json("studies")["studies"]) == released
        assert cli_json("compare", "tuning_results", "tuning_results")["passed"]

    @pytest.mark.parametrize(
        ("index", "arguments"),
        [(1, PLAIN), (2, JOINT), pytest.param(3, MINE, marks=same_bytecode), (4, PROJECT)],
        ids=["plain", "joint", "kernel", "project"],
    )
    def test_a_study_resumes(self, released, lab, checks_as_then, index, arguments):
        then = released[index]
        now = cli_json("tune", *arguments, *SIM, "--trials", len(then["trials"]) + 1)
        assert (now["study"], now["identity"]) == (then["study"], then["identity"])
        assert with_keys_of(then["trials"], now["trials"][:-1]) == then["trials"]
        assert now["trials"][-1]["status"] == "ok"

    def test_trials_that_earlier_checks_judged_are_kept_apart(self, released, lab):
        now = cli_json("tune", *PLAIN, *SIM, "--trials", 1)
        assert len(now["trials"]) == 1 and released[1]["study"] in now["notes"][0]

    def test_the_cpu_studys_key_differs_only_by_the_host(self, released, lab):
        then, now = released[0], cli_json("tune", BN, "--shape", "2,8,4,8,8", "--trials", 1)
        host = {key: then["identity"][key] for key in ("compiler", "machine")}
        assert now["identity"] | host == then["identity"]
        assert (now["study"] == then["study"]) == (now["identity"] == then["identity"])

    def test_winners_stay_in_use(self, released, lab):
        plain, joint = (study["best"]["config"] for study in released[1:3])
        assert bn3dlab.trace(BN, shape=(1, 16, 4, 28, 28)).config == plain != released[1]["default"]["config"]
        for shape in (2, 8, 4, 28, 28), (4, 8, 4, 28, 28):
            assert bn3dlab.trace(BN, shape=shape).config == joint != released[2]["default"]["config"]
        set_cores("tuning_results", 2)
        assert bn3dlab.trace("row_gain", shape=(64, 8), dtype="fp32").config["cores"] == 2

    @same_bytecode
    def test_a_kernels_winner_stays_in_use(self, released, lab):
        best, default = (released[3][key]["config"] for key in ("best", "default"))
        assert bn3dlab.trace("mine", shape=(64, 512)).config == best != default

    def test_the_packaged_kernels_take_those_winners_too(self, released, monkeypatch):
        monkeypatch.setenv("BN3DLAB_RESULTS", "lab/tuning_results")
        assert bn3dlab.trace(BN, shape=(1, 16, 4, 28, 28)).config == released[1]["best"]["config"]

    def test_the_workspace_runs_its_own_definitions_and_kernels(self, lab):
        for folder in Path("kernels").glob("*/cpu"):
            name = folder.parent.name
            assert bn3dlab.check(name, shape=(9, 64) if "norm" in name else (2, 3, 4, 5, 6)).passed
        for arguments in PLAIN, MINE, ["row_gain", "--cases", "own"], [NORM, "--shape", "9,64"]:
            assert cli_json("check", *arguments, *SIM)["passed"]
        edit(Path(f"kernels/{BN}/cpu/arithmetic.h"), "t1 - k[kOffset]", "t1")
        assert not bn3dlab.check(BN, shape=(2, 3, 4, 5, 6)).passed
        with Path(f"kernels/{NORM}/op.py").open("a") as definition:
            definition.write("raise ValueError('the copy ran')\n")
        assert "the copy ran" in cli("check", NORM, "--shape", "9,64").stderr

    @pytest.mark.parametrize(
        "name", [name if name == "why_slow" else pytest.param(name, marks=pytest.mark.slow) for name in NOTEBOOKS]
    )
    def test_its_notebook_runs(self, lab, name):
        Path("channels.csv").write_text("shape,layout\n2x2x8x8x3,NDHWC\n2x2x8x8x64,NDHWC\n")
        if name == "ascend":  # it has a short last row, so it needs the changelog's step
            Path(f"kernels/{BN}/ascend/arch35/arithmetic.h").unlink()
            cli_json("init")
        words = [word for pair in NOTEBOOKS[name].items() for word in ("-p", *pair)]
        (report,) = cli_json("run", f"notebooks/{name}.ipynb", *words)["reports"]
        assert report["passed"] and report["results"]

    def test_its_captured_layer(self, lab):
        checked = cli_json("check", BN, "--tensors", "captured/1.npz")
        assert (checked["passed"], checked["shape"], checked["epsilon"]) == (True, [2, 3, 2, 3, 4], 1e-5)
        assert [case["shape"] for case in cli_json("check", BN, "--cases", "captured/cases.csv")["cases"]] == [
            checked["shape"]
        ]

    def test_its_export_runs_and_is_replaced(self, lab):
        assert "PASSED" in cli_json("emulate", "exported/ascend950/mine/main.asc")["stdout"]
        # That release's alarm reads the lanes past a short last row. Today's header mends it, and keeps the winners.
        refused, header = cli("export", BN, "--out", "exported"), f"kernels/{BN}/ascend/arch35/arithmetic.h"
        assert refused.exit_code == 1 and f"uninitialised at {header}" in refused.stderr
        Path(header).write_bytes((ROOT / header).read_bytes())
        (kernel,) = cli_json("export", BN, "--out", "exported")["kernels"]
        assert len(kernel["winners"]) == 3 and Path("exported/ascend950/mine/main.asc").exists()

    def test_its_calibration_and_its_shared_study(self, lab, checks_as_then, monkeypatch):
        monkeypatch.setenv("BN3DLAB_RESULTS", "../card")
        storage, report = ["--storage", "sqlite:///../card/server.db"], Path("../card/card-report.json").read_bytes()
        (stored,) = read_json("../card/tuned.json")["entries"].values()
        traced = bn3dlab.trace(BN, shape=(1, 16, 4, 28, 28), chip="ascend910b")
        assert traced.time_us == pytest.approx(stored["time_us"]) and "calibrated to Ascend910B2" in repr(traced)
        assert "left out cold code" in repr(traced)
        assert (
            cli_json("tune", *PLAIN, *SIM, "--chip", "ascend910b", "--trials", 2, *storage)["study"] == stored["study"]
        )
        assert Path("../card/card-report.json").read_bytes() == report

    def test_its_list_of_shared_studies(self, released):
        Path("card/tuned.json").unlink()  # which also names the study
        compared = cli_json("compare", "card", "card", "--storage", "sqlite:///card/server.db")
        assert [row["status"] for row in compared["cases"]] == ["same"]
