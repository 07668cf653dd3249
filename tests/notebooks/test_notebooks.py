import json
import re
import signal
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from support import BN, ROOT, cli, cli_json, edit

import bn3dlab
from bn3dlab import notebook_runner, plots

SHIPPED = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
SMALL = {
    "faults": {},
    "constants": {"shape": "256,512", "n_trials": "2", "budget": "4"},
    "review": {"budget": "8", "backend": "cpu", "dtype": "fp32", "layout": "NCDHW"},
    "why_slow": {"shape": "1,8,4,28,28", "try_knobs": "no"},
    "error_explorer": {"most_rows": "1000"},
    "special_values": {"shape": "2,64,2,4,4"},
    "samplers": {"n_trials": "12", "n_seeds": "2"},
    "pass1": {"cases": ROOT / "tests/cases/channels.csv"},
    "training": {"steps": "3", "size": "8"},
    "quickstart": {"shape": "2,8,4,8,8", "n_trials": "2", "n_modelled_trials": "1", "peers": "no"},
    "own_kernel": {"shape": "200,64", "n_trials": "2"},
    "ascend": {"shape": "1,8,4,28,28", "channels": "3,64", "dtype": "fp32"},
    "tiling_sweep": {"shape": "2,4,8,8,16", "n_trials": "6"},
    "throughput": {"shapes": "2,3,4,8,8 1,8,2,7,7", "dtypes": "fp32", "n_trials": "1", "rounds": "1", "peers": "no"},
}


def run(*names, status=0, **values):
    words = (word for pair in values.items() for word in ("-p", *pair))
    return cli_json("run", *names, *words, status=status)["reports"]


def data(report, kind):
    return [result["data"] for result in report["results"] if result["kind"] == kind]


def ran_to_its_end(report):
    cells = [cell for cell in nbformat.read(report["notebook"], 4).cells if cell.cell_type == "code"]
    return all(cell.metadata.papermill.status == "completed" for cell in cells)


def expect_quickstart(report):
    assert [(sweep["backend"], len(sweep["trials"])) for sweep in data(report, "tune")] == [("cpu", 2), ("sim", 1)]
    assert 0 < data(report, "check")[0]["outputs"]["y"]["max_units"] <= 16
    assert {(row["shape"], row["dtype"]) for row in data(report, "bench")[0]["rows"]} == {("2x8x4x8x8", "fp32")}


def expect_own_kernel(report):
    right, wrong = data(report, "check")
    assert right["passed"] and wrong["outputs"]["y"]["wrong_class"] == 64
    (sweep,), (exported,) = data(report, "tune"), data(report, "export")
    assert exported["kernels"][0]["winners"][0]["config"] == sweep["best"]["config"]


def expect_constants(report):
    (patch,) = data(report, "export")
    assert patch["cases"][0]["speedup"] > 1 and "\n+constexpr " in report["summary"]


def expect_ascend(report):
    times = {
        trace["config"]["buffers"]: trace["time_us"] for trace in data(report, "trace") if trace["config"]["cores"] == 8
    }
    assert times[2] < times[1] and f"{times[2]:.1f} µs (modelled)" in report["summary"]


def expect_special_values(report):
    wrong = {check["repair"]: check["outputs"]["y"]["wrong_class"] for check in reversed(data(report, "check"))}
    assert wrong["off"] >= wrong["inf"] > wrong["full"] == 0


def expect_why_slow(report):
    (trace,) = data(report, "explain")
    assert f"bound by {trace['bottleneck']}" in report["summary"] and data(report, "check")[0]["passed"]
    assert json.loads(Path(report["summary"].rpartition("Timeline: ")[2].strip()).read_text())["traceEvents"]


def expect_faults(report):
    kinds = {finding["kind"] for trace in data(report, "trace") for finding in trace["findings"]}
    assert kinds >= {"race", "out-of-bounds", "uninitialised", "api-limit"}


def expect_error_explorer(report):
    assert data(report, "check")[0]["passed"] and "passed" in report["summary"]


def expect_review(report):
    (search,) = data(report, "check")
    assert search["cases_run"] > 1 and f"passed. {search['cases_run']} cases run" in report["summary"]


def expect_samplers(report):
    (replayed,) = data(report, "replay")
    assert len(replayed["trials"]) == 12 and 0.9 < replayed["fraction_of_optimum"] <= 1


def expect_pass1(report):
    (fit,) = data(report, "tune_cases")
    # Pass1 on both cases, on either, or on neither.
    assert len({tuple(trial["case_us"]) for trial in fit["trials"]}) == len(fit["trials"]) == 4
    assert f"pass1_max_c = {fit['best']['config']['pass1_max_c']}" in report["summary"]
    assert re.findall(r"<= C <= (\d+)", report["summary"]) == [str(tie["pass1_max_c"]) for tie in fit["ties"]]


def expect_training(report):
    theirs, ours = re.findall(r"loss ([0-9.]+) at first, ([0-9.]+) at", report["summary"])
    assert theirs == ours and data(report, "check")[0]["shape"] == [16, 8, 4, 4, 4]


def expect_tiling_sweep(report):
    (sweep,) = data(report, "tune")
    header = nbformat.read(report["notebook"], 4).cells[0].source
    assert len(sweep["trials"]) == 6 and f"Winner:   {sweep['best']['time_us']:.1f} µs" in header


def expect_throughput(report):
    rows = data(report, "bench")[0]["rows"]
    assert len({(row["shape"], row["layout"]) for row in rows if row["contender"] == "roof"}) == 4


def write_notebook(*cells, defaults="n_trials = 1"):
    first = new_code_cell(defaults, metadata={"tags": ["parameters"]})
    rest = [new_code_cell(cell, metadata={"tags": ["summary"]}) for cell in cells]
    nbformat.write(new_notebook(cells=[first, *rest]), "mine.ipynb")
    return "mine.ipynb"


@pytest.mark.usefixtures("cpu_kernel")
@pytest.mark.parametrize("name", SHIPPED)
def test_each_notebook_runs_headless(name):
    assert not any(cell.get("outputs") for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells)
    (report,) = run(name, **SMALL[name])
    outputs = [out for cell in nbformat.read(report["notebook"], 4).cells for out in cell.get("outputs", [])]
    assert [out.text for out in outputs if out.get("name") == "stderr"] == []
    assert Path(report["html"]).is_relative_to(Path("tuning_results").resolve())
    page = Path(report["html"]).read_text()
    assert page.index(f"Passed: {name}") < page.index(report["date"]) < page.index("<h1") < page.rindex("image/png")
    globals()[f"expect_{name}"](report)


def test_a_race_fails_each_notebook_after_its_whole_report(kernels):
    norm = "norm_multiply_dropout_backward"
    edit(kernels / norm / "ascend/sums.h", "Await<HardEvent::V_MTE3>();  // the sums lie in a TBuf", "")
    given = {"operator": norm, "shape": "64,64", "backend": "sim", "chip": "ascend950", "dtype": "fp32"}
    names = ("ascend", "quickstart", "tiling_sweep", "error_explorer")
    for report in run(*names, **given, n_trials=1, n_modelled_trials=1, most_rows=100, status=1):
        assert ran_to_its_end(report) and "race" in report["error"] and "race" in report["summary"]
        assert f"FAILED: {report['name']}" in Path(report["html"]).read_text()
    (title,) = {axes.get_title("left") for axes in plots.timeline({"a": bn3dlab.trace(norm, shape=(64, 64))}).axes}
    assert "NOT VALID: race at sums.h:" in title


def test_a_wrong_variant_fails_ascend_and_a_wrong_kernel_is_reported_in_full():
    _, source = bn3dlab.new("mine")
    edit(source, "Muls(sum, sum, alpha,", "Muls(sum, sum, BUFFERS == 1 ? 2.f : alpha,")
    (report,) = run("ascend", operator="mine", shape="64,512", status=1)
    assert ran_to_its_end(report) and re.search(
        r"one buffer \(did not pass.*FAILED.*\nfew cores: .*passed", report["summary"]
    )
    assert "mine 64x512" in report["summary"]
    edit(source, "BUFFERS == 1 ? 2.f : alpha", "2.f")
    given = {"operator": "mine", "shape": "64,512", "shapes": "64,512", "backend": "sim", "n_trials": 1}
    report, sweep = run("throughput", "tiling_sweep", **given, status=1)
    assert ran_to_its_end(sweep) and "from offset 0" in Path(sweep["html"]).read_text()
    assert "raised NoWinner" in report["error"] and "1 wrong" in report["summary"]


def test_no_shape_means_one_case_and_no_verdict_is_not_green():
    definition, _ = bn3dlab.new("mine")
    edit(definition, "(1024, 512)", "(8, 256)")
    definition.write_text(f"{definition.read_text()}OPERATOR.unproven = 'It has no golden.'\n")
    (report,) = run(write_notebook("from bn3dlab import plots; print(plots.verdict_of('mine'))"), status=2)
    assert report["summary"].startswith("NOT JUDGED: mine 8x256 fp32")
    assert "NOT JUDGED: mine</h2>" in re.sub(r"<a .*?</a>", "", Path(report["html"]).read_text())


def test_a_review_with_a_fault_is_whole():
    definition, source = bn3dlab.new("mine")
    edit(definition, "alpha * x + z}", "alpha * x - z}")
    edit(definition, "(1024, 512)", "(8, 256)")
    (report,) = run("review", operator="mine", budget=4, dtype="fp32", status=1)
    page, (fault, *_) = Path(report["html"]).read_text(), data(report, "check")[0]["faults"]
    assert ran_to_its_end(report) and fault["command"] in report["summary"] and Path(fault["file"]).samefile(source)
    places = [page.index(part) for part in (fault["command"], ">FAILED<", 'src="data:image/png', "Fault 1,")]
    assert places == sorted(places)


def test_a_wrong_dump_fails_the_explorer():
    inputs = bn3dlab.make_inputs(BN, shape=(2, 3, 4, 5, 6))
    np.savez("dump.npz", **inputs, y=inputs["x"])
    (report,) = run("error_explorer", tensors="dump.npz", most_rows=100, status=1)
    assert ran_to_its_end(report) and "over the limit" in report["error"]
    assert (report["parameters"]["tensors"], report["parameters"]["operator"]) == ("dump.npz", BN)


def test_the_notebooks_take_an_own_kernel_as_it_is_and_keep_to_the_chip():
    definition, _ = bn3dlab.new("mine")
    edit(definition, "case.numpy_dtype", '"f4"')
    edit(definition, 'dtypes=["fp32", "fp16", "bf16"],', "")
    edit(definition, "shapes=[(1024, 512)]", "shapes=[(8, 256), (64, 256)]")
    for report in run(
        "quickstart", "tiling_sweep", operator="mine", chip="ascend910b", n_trials=2, n_modelled_trials=2
    ):
        assert "mine 64x256 fp32" in report["summary"] and "has no cpu kernel" in report["summary"]
        for result in report["results"]:
            assert "ascend910b" in json.dumps(result) and "ascend950" not in json.dumps(result)


def test_a_default_that_does_not_build_fails_the_sweep_and_a_crash_is_reported():
    _, source = bn3dlab.new("mine")
    edit(source, "TPipe pipe;", 'static_assert(BUFFERS == 1, "costs $a_b_c$"); TPipe pipe;')
    (report,) = run("tiling_sweep", operator="mine", shape="8,256", n_trials=4, status=1)
    assert ran_to_its_end(report) and "costs $a_b_c$" in report["error"]
    edit(source, 'static_assert(BUFFERS == 1, "costs $a_b_c$");', "__builtin_trap();")
    (report,) = run("why_slow", operator="mine", shape="8,256", status=1)
    assert ran_to_its_end(report) and "crash" in report["summary"] and "µs" not in report["summary"]


def test_a_compile_error_shows_as_the_compilers_lines():
    _, source = bn3dlab.new("mine")
    edit(source, "Muls(sum, sum, alpha, count);", "Muls(sum, sum, alhpa, count);")
    (report,) = run(write_notebook("import bn3dlab; bn3dlab.check('mine', backend='sim')"), status=1)
    (shown,) = nbformat.read(report["notebook"], 4).cells[-1].outputs[0].traceback
    assert shown.startswith("BuildError: mine.asc did not compile:")
    assert re.search(r"kernels/mine/mine.asc:\d+:\d+: error: .alhpa", shown)


def test_an_error_advises_keywords_and_an_interrupt_is_one_line(monkeypatch):
    with pytest.raises(bn3dlab.InputError, match="--tile") as error:
        bn3dlab.check(BN, cores=2)
    assert error.value._render_traceback_() == [
        "InputError: Give the elements in a tile (tile=) with the number of cores."
    ]
    quoted = "Run `check --shape 1`.\nwhile (--tile) {}"
    assert bn3dlab.BuildError(quoted).for_python() == quoted
    monkeypatch.setattr(bn3dlab.operators, "find", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt) as stop:
        bn3dlab.tune(BN)
    (line,) = stop.value._render_traceback_()
    assert line.startswith("Interrupted. Finished trials are stored")


def test_the_notebooks_take_the_norm():
    given = {"operator": "norm_multiply_dropout_backward", "options": "dropout_ratio=0.25", "shape": "64x64"}
    small = {"n_trials": 1, "n_modelled_trials": 1, "rounds": 1, "peers": "no"}
    reports = run("quickstart", "throughput", **given, **small, shapes="64,64", dtypes="fp32")
    reports += run("tiling_sweep", **given, dtype="fp32", n_trials=2)
    assert all("64x64" in report["summary"] for report in reports)
    assert {study["dropout_ratio"] for study in cli_json("studies")["studies"]} == {0.25}


def test_a_misspelt_parameter_is_refused_before_any_work():
    done = cli("run", "quickstart", "tiling_sweep", "-p", "n_trails", "5")
    assert done.exit_code == 2
    assert "Did you mean 'n_trials'?" in done.stderr
    assert not Path("tuning_results").exists()


def test_values_arrive_typed_and_a_failed_program_fails_the_run():
    text = "\"'); raise SystemExit #\\\n{x} <script>alert(1)</script> é"
    cell = "import json, os; print(json.dumps([shape, eps, label, os.environ['BN3DLAB_RESULTS']]))"
    Path("fails.asc").write_text("int main() { return 3; }")
    failing = "from bn3dlab import emulator; run = emulator.emulate('fails.asc')"
    name = write_notebook(failing, cell, defaults="shape = (1, 1)\neps: float = 0.1\nlabel = ''")
    given = ["-p", "shape", "(2,3,4,5,6)", "-p", "eps", "1e-5", "-p", "label", text]
    (report,) = cli_json("run", name, *given, "--results", "a {b} $HOME", status=1)["reports"]
    assert ran_to_its_end(report) and report["error"] == "emulate: The program exited with status 3."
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
    assert notebook_runner.convert("p", text, default) == value


@pytest.mark.parametrize(
    ("default", "text"), [(1, "1.5"), (0.1, "1,5"), (True, "2"), ([1], "2,a"), ([1], ""), ({}, "a")]
)
def test_a_value_of_the_wrong_type_is_refused(default, text):
    with pytest.raises(ValueError, match="parameter p must be"):
        notebook_runner.convert("p", text, default)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os.abort()", "died"),
        ("%no_such_magic 1", "`%no_such_magic` not found"),
    ],
)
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
