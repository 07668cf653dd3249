import json
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from support import ROOT, cli, cli_json

from bn3dlab.api import parameters

SHIPPED = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
# For each notebook: small sizes, and the number of plots that it must show.
SMALL = {
    "faults": ({}, 1),
    "error_explorer": ({"most_rows": "1000"}, 8),
    "special_values": ({"shape": "2,64,2,4,4"}, 2),
    "samplers": ({"n_trials": "12", "n_seeds": "2"}, 1),
    "training": ({"steps": "3", "size": "8"}, 3),
    "quickstart": ({"shape": "2,8,4,8,8", "n_trials": "3", "n_modelled_trials": "3", "peers": "no"}, 5),
    "ascend": ({"shape": "1,8,4,28,28", "channels": "3,64", "dtype": "fp32"}, 4),
    "tiling_sweep": ({"shape": "2,4,8,8,16", "n_trials": "6"}, 4),
    "throughput": (
        {"shapes": "2,3,4,8,8 1,8,2,7,7", "dtypes": "fp32", "n_trials": "1", "rounds": "1", "peers": "no"},
        1,
    ),
}


def write_notebook(*cells, defaults="n_trials = 1"):
    first = new_code_cell(defaults, metadata={"tags": ["parameters"]})
    rest = [new_code_cell(cell, metadata={"tags": ["summary"]}) for cell in cells]
    nbformat.write(new_notebook(cells=[first, *rest]), "mine.ipynb")
    return "mine.ipynb"


@pytest.mark.usefixtures("cpu_kernel")
@pytest.mark.parametrize("name", SHIPPED)
def test_each_notebook_runs_headless(name):
    assert not any(cell.get("outputs") for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells)
    values, plots = SMALL[name]
    (report,) = cli_json("run", name, *(word for pair in values.items() for word in ("-p", *pair)))["reports"]
    outputs = [out for cell in nbformat.read(report["notebook"], 4).cells for out in cell.get("outputs", [])]
    assert [out.text for out in outputs if out.get("name") == "stderr"] == []
    assert Path(report["html"]).is_relative_to(Path("tuning_results").resolve())
    assert Path(report["html"]).read_text().count('src="data:image/png') == plots
    assert report["summary"]


def test_the_notebooks_take_the_second_operator():
    given = {"operator": "norm_multiply_dropout_backward", "options": "dropout_ratio=0.25", "shape": "64x64"}
    given |= {"shapes": "64,64", "n_trials": 2, "n_modelled_trials": 2, "rounds": 1, "peers": "no", "dtypes": "fp32"}
    words = (word for pair in given.items() for word in ("-p", *pair))
    reports = cli_json("run", "quickstart", "tiling_sweep", "throughput", *words)["reports"]
    assert all("64x64" in report["summary"] for report in reports)
    assert {study["dropout_ratio"] for study in cli_json("studies")["studies"]} == {0.25}


def test_a_misspelt_parameter_is_refused_before_any_work():
    done = cli("run", "quickstart", "tiling_sweep", "-p", "n_trails", "5")
    assert done.exit_code == 2
    assert "Did you mean 'n_trials'?" in done.stderr
    assert not Path("tuning_results").exists()


def test_values_arrive_typed_and_text_stays_text():
    text = "\"'); raise SystemExit #\\\n{x} <script>alert(1)</script> é"
    cell = "import json, os; print(json.dumps([shape, eps, label, os.environ['BN3DLAB_RESULTS']]))"
    name = write_notebook(cell, defaults="shape = (1, 1)\neps: float = 0.1\nlabel = ''")
    given = ["-p", "shape", "(2,3,4,5,6)", "-p", "eps", "1e-5", "-p", "label", text]
    (report,) = cli_json("run", name, *given, "--results", "a {b} $HOME")["reports"]
    assert json.loads(report["summary"]) == [[2, 3, 4, 5, 6], 1e-5, text, str(Path("a {b} $HOME").resolve())]
    assert "<script>alert" not in Path(report["html"]).read_text()


@pytest.mark.parametrize(
    ("default", "text", "value"),
    [
        *(([1], text, [2, 3, 4]) for text in ("2,3,4", "[2, 3, 4]", "2x3x4", " 2 3 4 ", "(2,3,4,)")),
        *(([[1]], text, [[2, 3], [4, 5]]) for text in ("[[2,3],(4,5)]", "2,3 4,5", "2x3; 4x5", "(2, 3) (4, 5)")),
        ([[1]], "2, 3", [[2, 3]]),
        ([1], "7", [7]),
        (["a"], "fp16, bf16", ["fp16", "bf16"]),
        (["a"], "['fp16']", ["fp16"]),
        ("a", "123", "123"),
        (True, "False", False),
        ({}, "{'epsilon': 1e-5}", {"epsilon": 1e-5}),
        ({}, "epsilon = 1e-5, arithmetic=folded", {"epsilon": 1e-5, "arithmetic": "folded"}),
        (None, "(1, 2)", [1, 2]),
    ],
)
def test_spellings_of_values(default, text, value):
    assert parameters.assign([{"p": default}], [("p", text)]) == [{"p": value}]


@pytest.mark.parametrize(
    ("default", "text"), [(1, "1.5"), (0.1, "1,5"), (True, "2"), ([1], "2,a"), ([1], ""), ({}, "a")]
)
def test_a_value_of_the_wrong_type_is_refused(default, text):
    with pytest.raises(ValueError, match="parameter p must be"):
        parameters.assign([{"p": default}], [("p", text)])


@pytest.mark.parametrize(("cell", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os.abort()", "died")])
def test_a_failing_cell_gives_status_1_and_keeps_the_report(cell, cause):
    done = cli("run", write_notebook("print(6 * 7)", cell))
    assert done.exit_code == 1 and cause in done.stderr
    assert "42" in done.stdout
    assert sorted(path.name for path in Path("tuning_results/reports").glob("*/*")) == ["mine.html", "mine.ipynb"]


@pytest.mark.parametrize("content", [b"", b"[]", b'{"cells": 1, "nbformat": 4}', b"\xff\xfe{\x00"])
def test_a_file_that_is_no_notebook_is_named(content):
    Path("broken.ipynb").write_bytes(content)
    done = cli("run", "broken.ipynb")
    assert done.exit_code == 2 and "broken.ipynb is not a notebook" in done.stderr
