import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import BN, ROOT, cli, cli_json, edit, python

import bn3dlab


def test_init_keeps_edits_and_restores_what_is_missing():
    cli_json("init", "lab")
    kernel, notebook = Path(f"lab/kernels/{BN}/cpu/kernel.cpp"), Path("lab/notebooks/quickstart.ipynb")
    kernel.write_text("mine")
    notebook.unlink()
    assert cli_json("init", "lab")["written"] == [str(notebook.resolve())]
    assert kernel.read_text() == "mine"
    assert not Path("lab/native").exists()  # only the package's copy is ever read


def test_a_workspace_is_found_from_below_or_by_name(kernels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "notebooks")
    report = cli_json("doctor")
    assert (report["kernels"], report["results"]) == (str(kernels), str(tmp_path / "tuning_results"))
    assert report["backends"]["cpu"]["works"]
    assert all(state["works"] != bool(state["reason"]) for state in report["backends"].values())
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("BN3DLAB_WORKSPACE", str(tmp_path))
    assert cli_json("doctor")["kernels"] == str(kernels)
    monkeypatch.setenv("BN3DLAB_WORKSPACE", str(kernels))
    assert "has no bn3dlab.toml" in cli("studies").stderr


def test_a_workspace_from_a_newer_release_is_refused(kernels):
    edit(Path("bn3dlab.toml"), "version = 1", "version = 2")
    with pytest.raises(bn3dlab.StoreError, match="Upgrade"):
        bn3dlab.check(BN, shape=(2, 3, 4, 5, 6))


@pytest.mark.slow
def test_the_installed_wheel_runs_in_an_empty_folder_without_torch(tmp_path, monkeypatch):
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (site / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert python("from bn3dlab import workspace; print(workspace.SHIPPED)").startswith(str(site))

    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "bn3dlab", *arguments], capture_output=True, text=True)

    done = command("run", "-p", "shape", "2,3,4,5,6", "-p", "n_trials", "1", "-p", "n_modelled_trials", "1")
    assert done.returncode == 0, done.stderr
    assert "Winner:" in done.stdout
    assert os.path.isfile(done.stdout.split("Report: ")[1].strip())
    assert command("init").returncode == 0
    edit(Path(f"kernels/{BN}/cpu/arithmetic.h"), "t1 - k[kOffset]", "t1")
    assert command("check", BN, "--shape", "2,3,4,5,6").returncode == 1


def test_a_folder_that_is_made_by_hand_is_told_how_to_become_a_workspace(tmp_path, monkeypatch):
    monkeypatch.delenv("BN3DLAB_WORKSPACE", raising=False)
    monkeypatch.chdir(tmp_path)
    bn3dlab.new("by_hand")
    (tmp_path / "bn3dlab.toml").unlink()
    assert "Run `bn3dlab init` here" in cli("check", "by_hand").stderr
    (tmp_path / "bn3dlab.toml").touch()
    assert "version = 1" in cli("check", "by_hand").stderr
