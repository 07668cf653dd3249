"""The README's first steps. CI also runs these, with test_released.py, on the oldest Python and without torch."""

import importlib.util
import pkgutil
from pathlib import Path

from support import cli_json, edit

import bn3dlab

SIM = ["--backend", "sim"]


def test_every_module_imports():
    has_torch = importlib.util.find_spec("torch")
    for module in pkgutil.walk_packages(bn3dlab.__path__, "bn3dlab."):
        if has_torch or not module.name.startswith("bn3dlab.nn"):
            importlib.import_module(module.name)


def test_a_new_kernel_is_checked_tuned_and_exported():
    cli_json("new", "mine")
    case = ["mine", "--shape", "64,512", *SIM]
    assert cli_json("check", *case)["passed"]
    first, resumed = (cli_json("tune", *case, "--trials", trials) for trials in (2, 3))
    assert (resumed["study"], resumed["trials"][:-1]) == (first["study"], first["trials"])

    Path("cases.csv").write_text("shape\n8x512\n16x512\n")
    joint = cli_json("tune", "mine", "--cases", "cases.csv", "--joint", "--knob", "tile", *SIM, "--trials", 2)
    assert joint["passed"] and [len(trial["case_us"]) for trial in joint["trials"]] == [2, 2]
    assert [study["trials"] for study in cli_json("studies")["studies"]] == [resumed["trials"], joint["trials"]]

    (kernel,) = cli_json("export", "mine", "--out", "shipped")["kernels"]
    assert len(kernel["winners"]) == 3
    assert "PASSED" in cli_json("emulate", Path("shipped", kernel["folder"], "main.asc"))["stdout"]

    edit(Path("kernels/mine/op.py"), "x + z}", "x - z}")
    assert not cli_json("check", *case, status=1)["passed"]
