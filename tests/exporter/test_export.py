import csv
import itertools
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import BN, ROOT, cli, cli_json, edit, python

import bn3dlab
from bn3dlab import backends
from bn3dlab.calls import tuned_table
from bn3dlab.tuning.sweep import Trial
from bn3dlab.tuning.trials import TrialRunner

NORM = "norm_multiply_dropout_backward"
RESULTS = Path("tuning_results")
OUT = Path("out")
PROJECT = OUT / "ascend950" / BN


def kernel(shape, dtype="fp32", layout=None, **options):
    operator = bn3dlab.operators.find(BN)
    return backends.kernel_for(operator, operator.case(shape, dtype, layout, **options), "sim")


def enter(tuned, **knobs):
    RESULTS.mkdir(exist_ok=True)
    winner = {
        "config": tuned.tiler.complete(knobs),
        "time_us": 5.0,
        "time_source": tuned.backend.time_source,
        "study": "s",
    }
    tuned_table.record(RESULTS, tuned, winner)


def host_program(folder, body):
    """Built by the host's compiler alone, with no include path."""
    (folder / "probe.cpp").write_text(
        f'#include "tuned_tiling.h"\nusing namespace {folder.name};\nint main() {{{body}}}'
    )
    subprocess.run(["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "probe.cpp"], cwd=folder, check=True)
    return subprocess.run(folder.resolve() / "a.out", capture_output=True, text=True, check=True).stdout.splitlines()


def test_the_self_check_runs_every_build_and_fails_on_a_wrong_one():
    options = {"arithmetic": "folded", "repair": "off"}
    enter(kernel((2, 3, 4, 5, 6), "bf16", **options), unroll=4, tile=1000)
    enter(kernel((64, 16, 8, 8, 8), "bf16", **options), tile=3000)
    (exported,) = cli_json("export", "--out", OUT, "--budget", 1)["kernels"]
    assert exported["folder"] == f"ascend950/{BN}_arithmetic_folded_repair_off"
    folder = shutil.move(OUT / exported["folder"], "elsewhere")
    # Wrong only in the build that the first winner alone needs.
    fault = "static_cast<float>(scalars[0]) + (UNROLL == 4)"
    edit(Path(folder, "kernel/kernel.asc"), "static_cast<float>(scalars[0])", fault)
    run = cli_json("emulate", Path(folder, "main.asc"), status=1)
    first, second, *others, total = run["stdout"].splitlines()
    assert first.startswith("2x3x4x5x6 bf16") and first.endswith("FAILED")
    assert second.startswith("64x16x8x8x8 bf16") and "run as" not in second and second.endswith(": ok")
    assert Path(folder, "data/1.bin").stat().st_size < 2**20  # the whole is 4 MiB
    assert [line.endswith(": ok") for line in others] == [True] * 18
    assert (total, run["findings"]) == ("FAILED: 19 of 20 cases are correct", [])


@pytest.mark.parametrize(
    ("operator", "case"),
    [
        (BN, {"shape": (2, 4, 6, 6, 32), "dtype": "fp16", "layout": "NDHWC"}),
        (BN, {"shape": (2, 4, 6, 6, 32), "dtype": "fp16", "chip": "ascend910b"}),
        (NORM, {"shape": (100, 64), "dtype": "bf16", "dropout_ratio": 0.25, "chip": "ascend910b"}),
    ],
)
def test_a_sweep_is_exported_and_passes_on_the_emulator(operator, case):
    sweep = bn3dlab.tune(operator, backend="sim", trials=2, **case)
    (exported,) = bn3dlab.export(out=OUT, budget=1 if "chip" in case else None).kernels
    assert [(w["config"], w["time_source"]) for w in exported["winners"]] == [(sweep.best.config, "modelled")]
    folder = OUT / exported["folder"]
    run = cli_json("emulate", folder / "main.asc", "--chip", exported["chip"])
    assert "its winner" in run["stdout"] and "PASSED" in run["stdout"]
    assert (folder / "kernel/tiling.h").read_text() == (ROOT / "kernels" / operator / "ascend/tiling.h").read_text()
    # The emulator has bn3dlab's kernels on its include path, which would hide a file that was left out.
    listing = ["g++", "-x", "c++", "-MM", "-MG", "main.asc"]
    needed = subprocess.run(listing, cwd=folder, capture_output=True, text=True, check=True).stdout.split()[1:]
    missing = {name for name in needed if name != "\\" and not (folder / name).exists()}
    assert missing - {"kernel_operator.h"} == {"acl/acl.h", "tiling/platform/platform_ascendc.h"}


def test_the_exported_function_chooses_as_a_call_does():
    enter(kernel((2, 64, 4, 14, 14)), tile=1000, unroll=1)
    enter(kernel((2, 64, 14, 14, 4)), tile=1500)
    enter(kernel((8, 16, 4, 14, 28)), tile=3000, cores=7)
    enter(kernel((32, 1, 7, 7, 64), layout="NDHWC"), tile=8192)
    enter(kernel((64, 1, 7, 7, 32), layout="NDHWC"), tile=2000)
    enter(kernel((2, 64, 4, 14, 14), "fp16"), tile=5000)
    bn3dlab.export(out=OUT, budget=1)
    shapes = [(2, 64, 4, 14, 14), (2, 64, 14, 14, 4), (3, 64, 4, 14, 14), (8, 20, 4, 14, 28), (1, 1, 7, 7, 2048)]
    shapes += [(31, 1, 7, 7, 64), (1, 1, 1, 1, 1), (4096, 64, 32, 56, 56)]
    cases = list(itertools.product(shapes, ["fp32", "fp16", "bf16"], ["NCDHW", "NDHWC"]))
    calls = [f"show(k{d.capitalize()}, {{{str(s)[1:-1]}}}, {layout.index('C')});" for s, d, layout in cases]
    show = """
        struct Shape { int64_t axes[5]; };
        auto show = [](Dtype dtype, Shape shape, int axis) {
            const Plan plan = tuned_tiling(make_case(dtype, shape.axes, 5, axis));
            if (!plan) return void(puts(plan.refusal.reason));
            printf("%d %d ", int(kVariants[plan.variant].knobs.unroll), int(plan.origin));
            for (size_t n = 0; n < sizeof plan.tiling; ++n) printf("%02x", ((const uint8_t*)&plan.tiling)[n]);
            puts("");
        };"""
    bad = "show(kFp32, {2, 0, 4, 5, 6}, 1); show(kFp32, {2, 3, 4, 5, 6}, 2); show(Dtype(3), {2, 3, 4, 5, 6}, 1);"
    *lines, empty, axis, dtype = host_program(PROJECT, "\n".join([show, *calls, bad]))
    for case, line in zip(cases, lines, strict=True):
        here = kernel(*case)
        config = tuned_table.choose(RESULTS, here, None)
        assert line.split()[::2] == [str(config["unroll"]), here.tiler.tiling(config).hex()], case
    assert {line.split()[1] for line in lines} == {"0", "2"}
    assert "at least 1" in empty and "channel axis" in axis and "dtype" in dtype


def test_an_untuned_shape_gets_the_build_that_the_rule_asks_for(kernels):
    (header,) = [file for file in (kernels / BN / "ascend").rglob("tiling.h") if "default_knobs" in file.read_text()]
    start = "inline void default_knobs(const Case& c, const Machine& chip, Knobs& knobs) {"
    edit(header, start, start + "if (c.shape[0] > 2) knobs.unroll = 4;")
    enter(kernel((2, 3, 4, 5, 6)), unroll=1)
    bn3dlab.export(out=OUT, budget=1)
    body = """for (int64_t n = 1; n < 5; ++n) {
        const int64_t shape[] = {n, 3, 4, 5, 6};
        printf("%d\\n", int(kVariants[tuned_tiling(make_case(kFp32, shape, 5)).variant].knobs.unroll));
    }"""
    assert host_program(PROJECT, body) == ["2", "1", "4", "4"]

    # A build that the export did not foresee is refused, and the winner's does not stand in.
    edit(header, "c.shape[0] > 2", "c.shape[0] == 777")
    enter(kernel((2, 3, 4, 5, 6)), unroll=1)
    bn3dlab.export(out=OUT, budget=1)
    body = "const int64_t shape[] = {777, 3, 4, 5, 6}; puts(tuned_tiling(make_case(kFp32, shape, 5)).refusal.reason);"
    assert host_program(PROJECT, body) == ["no variant has these compile-time knobs"]


def test_a_card_goes_before_the_model_and_an_edited_kernel_is_left_out(kernels):
    card = kernel((2, 3, 4, 5, 6))
    card.backend.name, card.backend.time_source = "npu", "measured"
    enter(card, tile=1000)
    enter(kernel((2, 3, 4, 5, 6)), tile=2000)
    enter(kernel((9, 3, 4, 5, 6)), tile=3000)

    def winners(exported):
        return [(w["config"]["tile"], w["time_source"]) for k in exported.kernels for w in k["winners"]]

    assert sorted(winners(bn3dlab.export(out=OUT, budget=1))) == [(1000, "measured"), (3000, "modelled")]
    edit(kernels / BN / "ascend/arch35/vector.h", "#pragma once", "#pragma once  // edited")
    enter(kernel((2, 3, 4, 5, 6)), tile=4000)
    exported = bn3dlab.export(out=OUT, budget=1)
    assert winners(exported) == [(4000, "modelled")]
    assert "9x3x4x5x6" in exported.notes[0] and "vector.h changed" in exported.notes[0]
    assert "// edited" in (PROJECT / "kernel/arch35/vector.h").read_text()


def test_a_cpu_folder_exports_its_trials(cpu_kernel):
    edit(cpu_kernel / "tiling.h", "return t;", "t.elements = product(c, knobs.prefetch == 8);\nreturn t;")
    sweep = bn3dlab.tune(BN, shape=(2, 3, 4, 5, 6), trials=5)
    exported = cli_json("export")
    assert exported["kernels"] == [] and "--backend sim" in exported["notes"][0]
    with (RESULTS / "export/trials.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    t4 = json.loads((RESULTS / "export" / exported["t4_files"][0]).read_text())
    assert (t4["schema_version"], t4["metadata"]["time_source"]) == ("1.0.0", "measured")
    assert {trial.status for trial in sweep.trials} >= {"ok", "wrong"}
    for trial, row, result in zip(sweep.trials, rows, t4["results"], strict=True):
        assert {name: int(row[f"knob_{name}"]) for name in trial.config} == result["configuration"] == trial.config
        assert (row["shape"], row["status"], row["time_source"]) == ("2x3x4x5x6", trial.status, "measured")
        assert row["winner"] == str(int(trial.config == sweep.best.config))
        if trial.status == "wrong":
            assert (row["time_us"], result["measurements"]) == ("", [])
            assert (result["invalidity"], result["correctness"]) == ("correctness", 0)
        else:
            assert float(row["time_us"]) == trial.time_us
            assert result["measurements"] == [{"name": "time", "value": trial.time_us / 1000, "unit": "ms"}]
            assert (result["invalidity"], result["correctness"]) == ("correct", 1)


def contents():
    return {path: path.read_bytes() for path in OUT.rglob("*") if path.is_file()}


def test_an_export_replaces_its_own_files_only():
    enter(kernel((2, 3, 4, 5, 6), "bf16", arithmetic="folded", repair="off"))
    bn3dlab.export(out=OUT, budget=1)
    (OUT / "notes.txt").write_text("mine")
    tuned_table.path(RESULTS).unlink()
    enter(kernel((2, 3, 4, 5, 6)))
    bn3dlab.export(out=OUT, budget=1)
    assert len([*(OUT / "ascend950").glob("*/main.asc")]) == 2 and (OUT / "notes.txt").exists()

    enter(kernel((3, 3, 4, 5, 6)))
    before = contents()
    code = """
        import resource, bn3dlab
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        try:
            bn3dlab.export(out="out", budget=1)
        except bn3dlab.StoreError as error:
            print(error)
    """
    assert "cannot be written" in python(code)
    assert contents() == before

    manifests = [(OUT / "export.json", text) for text in ('{"version": 2}', '{"version": 1}', "[]")]
    for file, text in [(PROJECT / "main.asc", "// mine"), *manifests]:
        file.write_text(text)
        before = contents()
        done = cli("export", "--out", OUT, "--budget", 1)
        assert (done.exit_code, file.name in done.stderr, contents()) == (2, True, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--results", "none"], "no results"), ([NORM], f"no results of {NORM}"), (["-o", "file"], "is a file")],
)
def test_a_mistake_gets_a_sentence(arguments, message):
    enter(kernel((2, 3, 4, 5, 6)))
    Path("file").touch()
    done = cli("export", *arguments)
    assert done.exit_code == 2 and message in done.stderr
    assert not Path("none").exists()


def test_a_wrong_default_fails_tune_and_export_warns():
    _, source = bn3dlab.new("mine")
    edit(source, "Muls(sum, sum, alpha,", "Muls(sum, sum, tile == 1024 ? 2.f : alpha,")
    Path("cases.csv").write_text("shape\n64x512\n")
    for case in (["--shape", "64,512"], ["--cases", "cases.csv"]):
        done = cli("tune", "mine", *case, "--backend", "sim", "--trials", 3)
        assert done.exit_code == 1 and "THE DEFAULT FAILS (wrong)" in done.stdout
    assert not bn3dlab.tune_cases("mine", "cases.csv", backend="sim", trials=3).passed
    done = cli("bench", "mine", "--shape", "64,512", "--dtype", "fp32", "--backend", "sim", "--trials", 3)
    assert done.exit_code == 1 and "over the limit" in done.stdout
    assert "untuned" not in done.stdout.replace(
        "untuned shapes", ""
    )  # what failed its trial is not run in this process
    exported = bn3dlab.export(out=OUT)
    assert exported.kernels and "THE DEFAULT FAILS" in str(exported)
    project = bn3dlab.export(out=OUT, format="ops-nn")
    readmes = [(OUT / folder / "README.md").read_text() for folder in ("ascend950/mine", "mine")]
    for text in (*readmes, str(exported), str(project)):
        assert "tile=1024 cores=48 BUFFERS=2: wrong" in text


def test_a_default_that_does_not_build_fails_all_that_use_the_sweep():
    _, source = bn3dlab.new("mine")
    Path("cases.csv").write_text("shape\n8x64\n")
    sweep = ["--backend", "sim", "--trials", 2, "--knob", "BUFFERS"]
    assert cli("tune", "mine", "--shape", "8,64", *sweep, "--results", "before").exit_code == 0
    edit(source, "TPipe pipe;", 'static_assert(BUFFERS == 1, "one is enough"); TPipe pipe;')
    commands = [
        ["tune", "mine", "--shape", "8,64", *sweep],
        ["tune", "mine", "--cases", "cases.csv", *sweep],
        ["tune", "mine", "--cases", "cases.csv", "--joint", *sweep],
        ["compare", "before", RESULTS],
        ["export", "--out", OUT],
        ["export", "--out", OUT, "--format", "ops-nn"],
    ]
    for command in commands:
        done = cli(*command)
        assert done.exit_code == 1 and "one is enough" in done.output, command
    assert not OUT.exists()
    assert all(sweep.best and "one is enough" in sweep.faults for sweep in bn3dlab.load_sweeps())


def test_a_failure_that_was_the_machines_is_not_repeated(monkeypatch):
    bn3dlab.new("mine")
    with monkeypatch.context() as patch:
        patch.setattr(TrialRunner, "run", lambda self, config, *_: Trial(config, "build", reason="cc1plus was killed"))
        bn3dlab.outcome_of(bn3dlab.tune, "mine", shape=(4, 64), backend="sim", trials=1)
    bn3dlab.tune("mine", shape=(8, 64), backend="sim", trials=1)
    exported = bn3dlab.export(out=OUT)
    assert (len(exported.kernels), exported.notes, exported.failures) == (1, [], ())


def test_a_large_case_checks_itself_at_its_real_size_from_a_small_file():
    bn3dlab.new("mine")
    bn3dlab.tune("mine", shape=(1000, 515), backend="sim", trials=1)
    bn3dlab.export(out=OUT)
    folder = OUT / "ascend950/mine"
    assert (folder / "data/0.bin").stat().st_size < 2**20  # the whole is 8 MiB
    assert "PASSED" in cli_json("emulate", folder / "main.asc")["stdout"]
    edit(folder / "kernel/mine.asc", "xGm[start]", "xGm[uint16_t(start)]")
    assert "FAILED" in cli_json("emulate", folder / "main.asc", status=1)["stdout"]


def test_outputs_that_are_zeroed_or_unwritten_are_exported_as_such():
    definition, source = bn3dlab.new("mine")
    edit(
        source,
        "DataCopyPad(yGm[start], yTile, run);",
        "SetAtomicAdd<T>(); DataCopyPad(yGm[start], yTile, run); SetAtomicNone();",
    )
    edit(source, "__gm__ T* y,", "__gm__ T* y, __gm__ T*,")
    edit(definition, '"y", case.elements', '"y", "spare", case.elements')
    edit(definition, "alpha * x + z}", 'alpha * x + z, "spare": x}')
    edit(definition, "    launch=launch,", '    launch=launch, zeroed=["y"], unwritten=["spare"],')
    bn3dlab.tune("mine", shape=(8, 64), backend="sim", trials=1)
    bn3dlab.export(out=OUT)
    assert "PASSED" in cli_json("emulate", OUT / "ascend950/mine/main.asc")["stdout"]
    assert "Fill y with zeros" in (OUT / "ascend950/mine/README.md").read_text()
    folder = bn3dlab.export(out=OUT, format="ops-nn").folder
    assert (folder / "op_host/mine_def.cpp").read_text().count(".InitValue(0)") == 1
    assert "None if name in ['spare']" in (folder / "tests/assets/golden.py").read_text()


def test_no_export_loses_an_earlier_one(monkeypatch):
    sources = [bn3dlab.new(name)[1] for name in ("mine", "yours")]
    for name in ("mine", "yours"):
        bn3dlab.tune(name, shape=(8, 64), backend="sim", trials=1)
    bn3dlab.export("mine", out=OUT)
    edit(OUT / "ascend950/mine/main.asc", "PASSED", "FINE")
    first = {path: data for path, data in contents().items() if "mine" in str(path.relative_to(OUT))}
    assert "ascend950/mine is from an earlier export" in str(bn3dlab.export("yours", out=OUT))
    assert first.items() <= contents().items()
    with (OUT / "trials.csv").open(newline="") as stream:
        assert [row["operator"] for row in csv.DictReader(stream)] == ["mine", "yours"]
    assert "would be lost" in cli("export", "mine", "--out", OUT).stderr

    bn3dlab.tune("yours", shape=(4, 64), backend="sim", trials=1)
    before, replace, calls = contents(), Path.replace, itertools.count()

    def interrupted(path, target):
        if ".draft" in str(path) and next(calls) == 8:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        bn3dlab.export("yours", out=OUT)
    assert contents() == before

    edit(sources[1], "// y =", "//  y =")
    for form in ("cmake", "ops-nn"):
        done = cli("export", "yours", "--out", OUT, "--format", form)
        assert (done.exit_code, "changed after it was tuned" in done.stderr, contents()) == (2, True, before)


def test_an_export_that_would_run_a_wrong_default_is_refused(kernels):
    source, scalar = kernels / BN / "ascend/kernel.asc", "static_cast<float>(scalars[0])"
    edit(source, scalar, f"{scalar} + (UNROLL == 2)")
    bn3dlab.outcome_of(bn3dlab.tune, BN, shape=(2, 3, 4, 5, 6), backend="sim", trials=1)
    enter(kernel((64, 16, 8, 8, 8), "fp32"), unroll=4)
    done = cli("export", "--out", OUT, "--budget", 1)
    assert done.exit_code == 1 and "THE DEFAULT FAILS" in done.stderr and not OUT.exists()
    edit(source, " + (UNROLL == 2)", "")
    enter(kernel((64, 16, 8, 8, 8), "fp32"), unroll=4)
    assert bn3dlab.export(out=OUT, budget=1).notes == []


def test_a_rule_that_fails_on_an_untuned_shape_is_not_exported(kernels):
    enter(kernel((2, 4, 4, 4, 64)))
    searched = bn3dlab.export(out=OUT, budget=5)
    (line,) = searched.searched
    assert "5 cases" in line and line in str(searched) and line in (PROJECT / "README.md").read_text()

    before = contents()
    rows = "t.rows = ceil_div(elements, t.columns);"
    edit(kernels / BN / "ascend/tiling.h", rows, "t.rows = max(elements / t.columns, 1);")
    enter(kernel((2, 4, 4, 4, 64)))
    assert bn3dlab.check(BN, shape=(2, 4, 4, 4, 64), backend="sim").passed
    for form in ("cmake", "ops-nn"):
        done = cli("export", "--out", OUT, "--format", form, "--budget", 19)
        assert (done.exit_code, "Nothing was exported" in done.stderr, contents()) == (1, True, before)
    assert not (RESULTS / "failing").exists()
    command = shlex.split(re.search("To see it again: bn3dlab (.*)", done.stderr)[1])
    assert cli(*command).exit_code == 1
