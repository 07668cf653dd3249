"""Mistakes in a definition, what a study's key covers, and operators that are folders."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from own_kernels import FOLDER, SHAPE, kernel
from support import BN, cli, cli_json, edit

import bn3dlab

SIM = {"shape": SHAPE, "backend": "sim", "progress": False}


def launching(*arguments, **more):
    return {"launch": lambda case, config: {"blocks": config["cores"], "arguments": list(arguments), **more}}


RIGHT = ("x", "k", "y", *SHAPE)
TILING = {"rows": 37, "columns": 200, "keep": 0.75}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("row_scale", {"entry": "row_scal"}, "'row_scal'. Did you mean 'row_scale'"),
        ("row_scale", {"entry": "row_scale(); exit"}, "must be a function's name"),
        ("row_scale", {"source": "nowhere.asc"}, "nowhere.asc was not found. Sought: /"),
        (
            "row_scale",
            launching("x", "k", "y", 37),
            r"takes 5 arguments \(x, k, y, rows, columns\), and launch gives 4",
        ),
        ("row_scale", launching("x", "k", "z", 37, 200), "Argument 3 .*Unknown tensor 'z'"),
        ("row_scale", launching("x", "k", 37, "y", 200), r"Argument 3 \(y\) of row_scale is an address, .* 37"),
        ("row_scale", launching("x", "k", "y", "x", 200), r"\(rows\) of row_scale is uint32, .* the tensor x"),
        ("row_scale", launching("x", "k", "y", 37.5, 200), "uint32, which cannot hold the 37.5"),
        ("row_scale", launching("x", "k", "y", -1, 200), "uint32, which cannot hold the -1"),
        ("row_scale", launching(*RIGHT, workspce=8), "Did you mean 'workspace'"),
        ("row_scale", {"launch": lambda case, config: config["core"]}, "KeyError: 'core' .test_definitions.py, line"),
        ("row_scale", {"launch": lambda case, config: [config["cores"]]}, "must return a dict"),
        (
            "row_scale",
            {"inputs": lambda case, rng: {"x": np.ones(SHAPE, "f4"), "k": np.ones(37)}},
            "pointer to fp32, .* k is float64",
        ),
        ("row_scale", {"inputs": lambda case, rng: {"x": np.ones(SHAPE).astype(case.dtype)}}, "case.numpy_dtype"),
        ("row_scale", {"golden": lambda x, k: {"y": x * k}}, "golden .* raised ValueError: operands"),
        ("row_scale", {"golden": lambda x, k: x}, "must return a dict"),
        ("row_scale", {"golden": lambda x, scale: {"y": x}}, "takes scale, which is none of the inputs"),
        ("row_scale", {"golden": lambda x, k: {"y": x[:0]}}, "nothing would be checked"),
        ("row_scale", {"golden": lambda x, k: {"y": x.sum(1)}}, r"golden gives y the shape \(37,\)"),
        ("row_scale", {"golden": lambda x, k: {"y": x * k[:, None], "z": x}}, "never gives .* the output z"),
        ("row_scale", {"knobs": {"cores": [8], "TILE": [1, 2]}}, "Nothing reads the knob TILE"),
        ("row_scale", {"knobs": {"cores": [8], "tile": [1, 2]}}, "Nothing reads the knob tile"),
        (
            "row_scale",
            {"knobs": {"TILE": [1, 2]}, "launch": lambda case, config: {"blocks": 1, "defines": {"TILE": 2}}},
            "sets TILE in its defines",
        ),
        ("row_scale", {"knobs": {"cores": 8}}, "cores must be a list"),
        ("row_scale", {"options": {"seed": 1}}, "cannot be called seed"),
        ("row_scale", {"outputs": {"z": "fp16"}}, "speaks of an output z"),
        ("softmax", {"knobs": {"cores": [8]}}, "nothing gives its parameter RECIPROCAL"),
        ("row_sum", launching("x", "y", {"shape": SHAPE, "gian": 1}), "has no field 'gian'"),
        ("row_sum", launching("x", "y", {"shape": (1, 2, 3)}), "shape is an array of 2"),
        ("decay", launching("state", "x", "change", {"rows": 1, "columns": 8}, tiling_key=7), "reads the field keep"),
        ("decay", launching("state", "x", "change", TILING), "must give a tiling_key"),
    ],
)
def test_a_mistake_is_named(name, changes, message):
    with pytest.raises(bn3dlab.DefinitionError, match=message):
        bn3dlab.check(kernel(name, **changes), **SIM)


@pytest.mark.parametrize(
    "blocks",
    [
        lambda config: config[f"part{len(config)}"],
        lambda config: config.get(f"part{len(config) or 1}", 8),
        lambda config: sum(config.values()),
    ],
)
def test_a_knob_may_be_read_without_its_name(blocks):
    def launch(case, config):
        return {"blocks": blocks(config), "arguments": RIGHT}

    assert bn3dlab.check(kernel("row_scale", knobs={"part1": [8, 4]}, launch=launch), **SIM).passed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"knobs": {"cores": [8], "tile": [1, 2]}}, "Nothing reads the knob tile"),
        ({"entry": "row_scal"}, "Did you mean 'row_scale'"),
        ({"golden": lambda x, k: {"y": x * k}}, "golden .* raised ValueError: operands"),
        (launching("x", "k", "y", -1, 200), "uint32, which cannot hold the -1"),
        ({"golden": lambda x, k: {"y": x.sum(1)}}, r"golden gives y the shape \(37,\)"),
    ],
    ids=["tiler", "plan", "golden", "build", "run"],
)
def test_a_mistake_of_any_stage_stops_a_sweep_before_its_first_trial(changes, message):
    with pytest.raises(bn3dlab.DefinitionError, match=message):
        bn3dlab.tune(kernel("row_scale", **changes), **SIM)
    assert [trial for sweep in bn3dlab.load_sweeps() for trial in sweep.trials] == []


def test_the_digests_that_hold_no_bytecode_are_those_of_stored_studies():
    digests = kernel("row_scale").digests()
    assert [digests[part] for part in ("the knobs", "the entry", "the tolerance")] == [
        "53a1f40f937e075a",
        "1584cdc5d57107b0",
        "995641166b105c1f",
    ]


def test_a_second_check_runs_the_golden_again_only_if_the_definition_is_another():
    gain = [1]

    def golden(x, k):
        with open("runs.log", "a") as log:
            log.write(".")
        return {"y": x * k[:, None] * gain[0] * float(Path("gain.txt").read_text())}

    Path("gain.txt").write_text("1")
    operator = kernel("row_scale", golden=golden)
    assert bn3dlab.check(operator, **SIM).passed
    runs = Path("runs.log").read_text()
    assert bn3dlab.check(operator, **SIM).passed and Path("runs.log").read_text() == runs
    Path("gain.txt").write_text("2")
    operator = kernel("row_scale", golden=golden)
    assert not bn3dlab.check(operator, **SIM).passed
    gain[0] = 0.5
    assert bn3dlab.check(operator, **SIM).passed


def test_a_knob_that_the_source_overrides_is_named():
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    edit(Path("common.h"), "#ifndef FAULT\n#define FAULT kNone\n#endif", "#define FAULT kNone")
    with pytest.raises(bn3dlab.DefinitionError, match="sets FAULT itself"):
        bn3dlab.check(kernel("row_scale", "kOwn", source="row_scale.asc"), **SIM)


def test_each_edit_starts_a_fresh_study_and_says_why():
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    repl = {"GAIN": np.ones(1)}
    exec("def helper(k): return k[:, None] * GAIN\ndef golden(x, k): return {'y': x * helper(k)}", repl)

    def tune():
        return bn3dlab.tune(kernel("row_scale", source="row_scale.asc", golden=repl["golden"]), **SIM, trials=1)

    first = tune()
    exec("\n\ndef golden(x, k):\n    # laid out anew\n    return {'y': x * helper(k)}", repl)
    assert tune() == first
    for file in ("row_scale.asc", "common.h"):
        Path(file).write_text(Path(file).read_text() + "// edited")
        assert tune().notes[0].startswith(f"Started afresh, since {file} changed.")
    repl["GAIN"][0] = 2
    with pytest.raises(bn3dlab.NoWinner) as caught:
        tune()
    assert caught.value.sweep.notes[0].startswith("Started afresh, since the golden changed.")


@pytest.mark.parametrize(
    "code",
    [
        "class Golden:\n _GAIN = 1\n def __call__(self, x, k): return {'y': x * k[:, None] * self._GAIN}\n"
        "golden = Golden()\ndef change(): Golden._GAIN = 2",
        "class Box: __slots__ = ('gain',)\nbox = Box()\nbox.gain = 1\ndef change(): box.gain = 2\n"
        "def golden(x, k): return {'y': x * k[:, None] * box.gain}",
        "def golden(x, k):\n from my_refs import gains\n return {'y': x * k[:, None] * gains.GAIN}\n"
        "def change(): open('my_refs/gains.py', 'w').write('GAIN = 2.0')",
    ],
)
def test_a_change_is_seen_wherever_the_golden_keeps_it(code, monkeypatch):
    Path("my_refs").mkdir()
    Path("my_refs/__init__.py").touch()
    Path("my_refs/gains.py").write_text("GAIN = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    repl = {"__name__": "__main__"}
    exec(code, repl)
    row_scale = kernel("row_scale", golden=repl["golden"])
    bn3dlab.tune(row_scale, **SIM, trials=1)
    repl["change"]()
    with pytest.raises(bn3dlab.NoWinner) as caught:
        bn3dlab.tune(row_scale, **SIM, trials=1)
    assert caught.value.sweep.notes[0].startswith("Started afresh, since the golden changed.")


def test_a_call_follows_a_global_that_launch_reads():
    rows = [3]

    def launch(case, config):
        return {"blocks": 1, "arguments": ["x", "k", "y", rows[0], 8]}

    row_scale, x, k = kernel("row_scale", launch=launch, knobs={}), np.ones((3, 8), "f4"), np.float32([1, 2, 3])
    assert row_scale(x, k, out=np.zeros_like(x), backend="sim")[:, 0].tolist() == [1, 2, 3]
    rows[0] = 2
    assert row_scale(x, k, out=np.zeros_like(x), backend="sim")[:, 0].tolist() == [1, 2, 0]


def test_a_script_with_no_main_guard_and_a_module_beside_it():
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    Path("reference.py").write_text("def scaled(x, k):\n    return x * k[:, None]\n")
    Path("script.py").write_text(
        textwrap.dedent("""
            import bn3dlab, reference
            print("ran")
            kernel = bn3dlab.Kernel(
                "row_scale", "row_scale.asc", "row_scale",
                inputs=lambda case, rng: {"x": rng.normal(size=case.shape).astype("f4"), "k": rng.random(4, "f4")},
                golden=lambda x, k: {"y": reference.scaled(x, k)},
                launch=lambda case, config: {"blocks": 2, "arguments": ["x", "k", "y", *case.shape]},
            )
            print(bn3dlab.tune(kernel, shape=(4, 8), backend="sim").study)
        """)
    )

    def run():
        return subprocess.run([sys.executable, "-B", "script.py"], capture_output=True, text=True)

    first = run()
    assert first.stdout.count("ran") == 1 and first.stdout == run().stdout, first.stderr
    edit(Path("reference.py"), "x * k", "x + k")
    assert "No trial of row_scale 4x8 fp32 ND was correct" in run().stderr


def test_a_quick_edit_to_an_op_py_or_its_neighbour_is_seen(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    op_py, _ = bn3dlab.new("mine")
    op_py.with_name("signs.py").write_text("SIGN = +1")
    edit(op_py, "import bn3dlab\n", "import bn3dlab\nfrom signs import SIGN\n")
    edit(op_py, "x + z}", "x + SIGN * z}")
    for file, old, new in [(op_py, "x + SIGN", "x - SIGN"), (op_py.with_name("signs.py"), "+", "-")]:
        assert bn3dlab.check("mine", **SIM).passed
        edit(file, old, new)
        assert not bn3dlab.check("mine", **SIM).passed
        edit(file, new, old)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(:", "SyntaxError"),
        ("\nimport no_such_module", "No module named 'no_such_module' (op.py, line 2)"),
        ("raise SystemExit(0)", "SystemExit"),
        ("KERNEL = 1", "must set OPERATOR"),
    ],
)
def test_a_broken_op_py_stops_only_its_own_operator(text, message):
    op_py, _ = bn3dlab.new("mine")
    op_py.write_text(text)
    done = cli("check", "mine", "--backend", "sim")
    assert done.exit_code == 2 and message in done.stderr and str(op_py) in done.stderr
    assert cli_json("check", BN, "--shape", "2,3,4,5,6", "--epsilon", 1e-3)["passed"]
    assert "--epsilon" in cli("tune", "--help").stdout


def test_a_workspaces_own_reference_is_the_one_in_use(kernels):
    edit(kernels / BN / "reference.py", "(grads - slope - shift) * gain", "(grads - slope) * gain")
    assert not bn3dlab.check(BN, shape=(2, 3, 4, 5, 6)).passed


def test_a_kernel_may_have_a_folder_for_each_chip(kernels):
    norm, case = "norm_multiply_dropout_backward", {"shape": (8, 64), "config": {}}
    (kernels / norm / "ascend").rename(kernels / norm / "moved")
    (kernels / norm / "ascend").mkdir()
    (kernels / norm / "moved").rename(kernels / norm / "ascend/arch22")
    assert bn3dlab.check(norm, **case, backend="sim", chip="ascend910b").passed
    with pytest.raises(bn3dlab.BackendError, match=r"does not support ascend950.*arch35"):
        bn3dlab.check(norm, **case, backend="sim")
