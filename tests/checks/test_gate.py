"""`check` takes a repository, and under a baseline fails only on new faults."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, cli_json, edit, need

import bn3dlab

PROJECTS = Path(__file__).parents[1] / "projects"
OP = """
import numpy as np
import bn3dlab

OPERATOR = bn3dlab.Kernel(
    "magnitude",
    "magnitude.asc",
    "magnitude",
    inputs=lambda case, rng: {"x": rng.normal(size=case.shape).astype("f4")},
    golden=lambda x: {"y": np.abs(x)},
    launch=lambda case, config: {
        "blocks": 4, "tiling_key": 1, "arguments": ["x", "y", case.elements, config["tile"], FAULT]
    },
    knobs={"tile": [256, 512]},
    shapes=[(16, 256)],
    chips=["ascend950"],
    dtypes=["fp32"],
    distributions=["large"],
    auto_sync=False,
)
FAULT = 0
"""
SOURCE = Path("kernels/magnitude/magnitude.asc")
BARRIER = "        PipeBarrier<PIPE_ALL>();\n"
WRITE, READ = (
    ["check", "magnitude", "--budget", 20, flag, "known.json"] for flag in ("--write-baseline", "--baseline")
)


@pytest.fixture
def magnitude():
    SOURCE.parent.mkdir(parents=True)
    bn3dlab.workspace.mark(Path.cwd())
    shutil.copy(Path(__file__).with_name("magnitude.asc"), SOURCE)
    SOURCE.with_name("op.py").write_text(OP)


@pytest.fixture
def racy(magnitude):
    edit(SOURCE, f"// load\n{BARRIER}", "// load\n")


def entries():
    return json.loads(Path("known.json").read_text())["operators"]["magnitude"]["accepted"]


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments], check=True)


def test_a_known_finding_holds_when_lines_move_and_covers_for_nothing(racy):
    assert cli(*WRITE).exit_code == 0
    (entry,) = entries()
    assert "Abs(data,data,count);" in entry["place"][0]
    assert str(Path.cwd()) not in Path("known.json").read_text()
    edit(Path("known.json"), '"reason": ""', '"reason": "[see](elsewhere)"')

    edit(SOURCE, "        Abs(data, data, count);", "\n// moved\n  Abs(data,\n data, count);  // and spaced")
    (row,) = cli_json(*READ, "--sarif", "log.sarif")["operators"]
    assert (row["status"], row["cases_run"], row["stale"]) == ("faulty", 20, [])
    (result,) = json.loads(Path("log.sarif").read_text())["runs"][0]["results"]
    assert result["suppressions"][0]["justification"] == "[see](elsewhere)"
    assert cli(*WRITE).exit_code == 0
    assert entries()[0]["reason"] == "[see](elsewhere)"

    edit(SOURCE.with_name("op.py"), "FAULT = 0", "FAULT = 2")  # wrong on large values alone
    assert [fault["kind"] for fault in cli_json(*READ, status=1)["faults"]] == ["wrong-values"]
    edit(SOURCE.with_name("op.py"), "FAULT = 2", "FAULT = 0")

    edit(SOURCE, f"{BARRIER}        DataCopyPad(ys", "        DataCopyPad(ys")
    with pytest.raises(bn3dlab.HazardError) as caught:
        bn3dlab.check("magnitude", budget=20, baseline="known.json", sarif="log.sarif")
    line = SOURCE.read_text().partition("// store")[0].count("\n") + 1
    assert {finding.line for finding in caught.value.findings} == {line}
    result = json.loads(Path("log.sarif").read_text())["runs"][0]["results"][0]
    place = result["locations"][0]["physicalLocation"]
    assert (result["level"], place["artifactLocation"]["uri"], place["region"]) == (
        "error",
        str(SOURCE),
        {"startLine": line},
    )

    shutil.copy(Path(__file__).with_name("magnitude.asc"), SOURCE)
    done = cli(*READ)
    assert done.exit_code == 0
    assert f"no longer occurs: magnitude: {entry['kind']}" in done.output


def test_known_wrong_values_cover_for_no_others(magnitude):
    edit(SOURCE.with_name("op.py"), "FAULT = 0", "FAULT = 1")  # a lost tail
    assert cli(*WRITE).exit_code == 0
    assert [(entry["kind"], entry["values"]) for entry in entries()] == [("wrong-values", "ordinary")]
    assert cli(*READ, "--seed", 1).exit_code == 0
    edit(SOURCE, "fault > 50", "start >= 2048")
    done = cli_json(*READ, status=1)
    assert {(fault["kind"], fault["distribution"]) for fault in done["faults"]} >= {("wrong-values", "ordinary")}


def test_known_wrong_values_that_a_new_fault_hides_are_not_called_gone(magnitude):
    edit(SOURCE.with_name("op.py"), "FAULT = 0", "FAULT = 1")
    assert cli(*WRITE).exit_code == 0
    edit(SOURCE, f"// load\n{BARRIER}", "// load\n")
    (row,) = cli_json(*READ, status=1)["operators"]
    assert (row["accepted"], row["stale"]) == ([], [])


def test_an_error_that_grows_on_a_case_that_was_wrong_is_new(magnitude):
    edit(SOURCE, "fault > 50", "true")
    edit(SOURCE, "1.f, count);  // never", "0.001f, count);")
    assert cli(*WRITE).exit_code == 0
    assert cli(*READ).exit_code == 0
    edit(SOURCE, "0.001f", "1.f")
    assert cli(*READ).exit_code == 1


def test_tune_passes_over_accepted_findings_but_never_wrong_values(racy):
    tune = ["tune", "magnitude", "--trials", 2]
    assert cli(*tune).exit_code == 1
    assert cli(*WRITE).exit_code == 0
    assert [trial["status"] for trial in cli_json(*tune, "--baseline", "known.json")["trials"]] == ["ok", "ok"]
    assert cli(*tune).exit_code == 1
    edit(SOURCE.with_name("op.py"), "FAULT = 0", "FAULT = 51")
    assert cli(*WRITE).exit_code == 0
    assert {trial["status"] for trial in cli_json(*tune, "--baseline", "known.json", status=1)["trials"]} == {"wrong"}


@given(st.lists(st.sampled_from(["\n", "// a(b);\n", "/* x;\n */", "int other;\n", "  "]), max_size=5).map("".join))
def test_twin_lines_have_places_of_their_own_wherever_they_move(tmp_path_factory, filler):
    from bn3dlab.checks.marks import place_of

    def places(before):
        root = tmp_path_factory.mktemp("source")
        text = f"{before}__aicore__ void F() {{\n{before}Twin();\n{before}Twin(\n);\n}}\n"
        text += "__aicore__ void G() {\nTwin();\n}"
        (root / "k.h").write_text(text)
        lines = [n for n, line in enumerate(text.split("\n"), 1) if "Twin" in line]
        return [place_of(bn3dlab.emulator.Finding("race", str(root / "k.h"), n, ""), root) for n in lines]

    assert len(set(places(filler))) == 3
    assert places(filler) == places("")
    assert places(filler)[1] == ("k.h: F: Twin(); #2",)


def test_one_projects_crash_or_refusal_stops_no_other():
    shutil.copytree(PROJECTS / "repository", "ops")
    for name in ("cube", "dies", "wrong"):
        shutil.copytree("ops/norm/row_gain", f"ops/{name}/row_gain")
        shutil.copytree("ops/norm/row_common", f"ops/{name}/row_common")
    with open("ops/cube/row_gain/op_kernel/row_gain.cpp", "a") as file:
        file.write("void Multiply() { AscendC::Mmad(); }\n")
    Path("ops/dies/row_gain/tests/assets/golden.py").write_text("import os\nos._exit(0)\n")
    with open("ops/wrong/row_gain/tests/assets/golden.py", "a") as file:
        file.write('\n__golden__ = {"kernel": {"row_gain": "same"}}\n\n\ndef same(x, *_, **__):\n    return x\n')
    before = sorted(Path().rglob("*"))
    check = ["check", "ops", "--budget", 5, "--chip", "ascend950"]

    done = cli_json(*check, status=1)
    assert {row["operator"]: row["status"] for row in done["operators"]} == {
        "ops/cube/row_gain": "not supported",
        "ops/dies/row_gain": "not judged",
        "ops/norm/row_gain": "right",
        "ops/wrong/row_gain": "faulty",
    }
    assert sorted(Path().rglob("*")) == before
    assert cli(*shlex.split(done["faults"][0]["command"])[1:]).exit_code == 1

    shutil.rmtree("ops/wrong")
    shutil.rmtree("ops/norm")
    assert cli(*check).exit_code == 2
    assert cli(*check, "--write-baseline", "known.json").exit_code == 0
    shutil.rmtree("ops/dies")
    done = cli(*check, "--baseline", "known.json")
    assert done.exit_code == 0
    assert "no longer there: ops/dies/row_gain" in done.output
    assert "no longer there: ops/dies/row_gain" in cli(*check, "--write-baseline", "known.json").output


def test_a_projects_op_py_holds_from_any_folder_and_a_broken_one_stops_only_its_own():
    shutil.copytree(PROJECTS / "repository", "ops")
    Path("ops/norm/row_gain").rename("ops/norm/增益")
    bn3dlab.workspace.mark(Path("ops"))
    for name, folder in {"broken": "增益2", "other": "增益"}.items():
        Path("ops/kernels", name).mkdir(parents=True)
        project = f"bn3dlab.Project({name!r}, {'../../norm/' + folder!a}, golden=lambda x, **_: {{'y': x}})"
        Path("ops/kernels", name, "op.py").write_text(f"import bn3dlab\nOPERATOR = {project}\n")
    (fault,) = cli_json("check", "ops", "--budget", 1, "--chip", "ascend950", status=1)["faults"]
    assert fault["kind"] == "wrong-values"
    assert cli(*shlex.split(fault["command"])[1:]).exit_code == 1


def test_two_operators_of_one_project_are_not_taken_for_one():
    folder = PROJECTS / "repository/norm/row_gain"
    with pytest.raises(bn3dlab.InputError, match="one and two are both known as"):
        bn3dlab.check([bn3dlab.Project("one", folder), bn3dlab.Project("two", folder)], budget=1)


def test_a_named_case_that_did_not_run_is_no_pass(magnitude):
    assert cli("check", "magnitude", "--shape", "16,256", "--sarif", "log.sarif").exit_code == 0
    edit(SOURCE.with_name("op.py"), "    auto_sync", "    supports=lambda case: case.elements != 7,\n    auto_sync")
    Path("cases.csv").write_text("shape\n16x256\n7\n")
    done = cli("check", "magnitude", "--cases", "cases.csv", "--sarif", "log.sarif")
    assert (done.exit_code, "A named case did not run" in done.output) == (2, True)


def test_an_unforeseen_error_stays_in_its_operators_row(magnitude):
    edit(SOURCE.with_name("op.py"), "FAULT = 0", "FAULT = 0\nOPERATOR.examples = lambda pins: 1 / 0")
    (row,) = cli_json("check", "magnitude", "--sarif", "log.sarif", status=2)["operators"]
    assert row["status"] == "not judged"


@pytest.mark.slow  # `make test` does not need git
def test_only_the_operators_that_a_change_reaches_are_checked():
    need("git")
    shutil.copytree(PROJECTS / "repository", ".", dirs_exist_ok=True)
    shutil.copytree(PROJECTS / "custom", "custom")
    git("init", "-q")
    git("add", "-A")
    git("commit", "-qm", "First")

    def selected():
        done = cli("check", ".", "--budget", 1, "--changed-since", "HEAD", "--json")
        return [row["operator"] for row in json.loads(done.stdout)["operators"]]

    Path("README.md").write_text("Nothing includes this.")
    assert cli_json("check", ".", "--changed-since", "HEAD")["unchanged"] == 3
    header = Path("common/inc/op_kernel/blocks.h")
    header.write_text(header.read_text() + "\n")
    assert selected() == ["norm/row_gain"]
    header.unlink()
    assert selected() == ["norm/row_gain"]
    git("checkout", "-q", ".")
    edit(Path("norm/row_gain/tests/assets/golden.py"), "import numpy", "import shared_maths\nimport numpy")
    git("commit", "-qam", "Second")
    Path("unrelated.py").touch()
    assert selected() == []
    Path("shared_maths.py").touch()
    assert selected() == ["norm/row_gain"]
    Path("shared_maths.py").unlink()
    Path("custom/op_kernel/new.h").touch()
    assert [name.partition(":")[0] for name in selected()] == ["custom", "custom"]
    assert "no commit '--output=x'" in cli("check", ".", "--changed-since=--output=x").output


@pytest.mark.parametrize(
    ("arguments", "content", "said"),
    [
        (["."], "", "holds no operator project"),
        (["magnitude", "absent"], "", "Unknown operator 'absent'"),
        (["magnitude", "--baseline", "absent.json"], "", "--write-baseline"),
        (["magnitude", "--baseline", "known.json"], '{"version": 2}', "Upgrade"),
        (["magnitude", "--write-baseline", "known.json"], "<<<<<<< HEAD", "damaged"),
        (["magnitude", "--baseline", "known.json"], '{"version": 1, "operators": {"a": {"cases": "x"}}}', "damaged"),
        (["magnitude", "--baseline", "known.json", "--sarif", "known.json"], "{}", "would replace"),
        (["magnitude", "--sarif", "kernels"], "", "cannot be written"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(magnitude, arguments, content, said):
    Path("known.json").write_text(content)
    done = cli("check", *arguments)
    assert (done.exit_code, Path("known.json").read_text()) == (2, content)
    assert said in done.output


def test_a_new_project_needs_a_free_name_in_the_vendors_form():
    Path("taken").mkdir()
    for name, said in {"taken": "is taken", "MyOp": "lower case"}.items():
        with pytest.raises(bn3dlab.InputError, match=said):
            bn3dlab.new(name, project=True)
    assert [*Path().rglob("*")] == [Path("taken")]
