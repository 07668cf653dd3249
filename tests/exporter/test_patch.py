"""A patch holds only changes that gain and harm nothing, and git takes it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from planted_constants import SIM, SIZES, planted
from support import cli, cli_json, edit, need

import bn3dlab
from bn3dlab.exporter.patch import git_diff


def git(folder, *arguments):
    need("git")
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


@pytest.mark.slow  # `make test` does not need git
def test_changes_that_lose_nearby_or_break_the_other_chip_are_dropped_and_the_best_other_is_taken():
    # A larger SPLIT suits long inputs alone. With fewer than 16 PASSES, the 910B never stores one shape.
    kernel = planted("total >= 4096 ? 128 / SPLIT : 16 * SPLIT")
    trap = "if (__NPU_ARCH__ == 2201 && PASSES < 16 && total < 768) return;"
    edit(Path("twice.asc"), "TPipe pipe;", f"{trap} TPipe pipe;")
    assert bn3dlab.tune(kernel, **SIM, knobs={"SPLIT": [8]}).best.config == {"SPLIT": 8}
    patch = bn3dlab.export(kernel, format="patch", out="out", budget=12)
    assert not patch.passed and not list(Path("out").glob("*.patch")) and "% slower" in patch.dropped["SPLIT=8"]
    sizes = {name: {int(case.split()[1]) for case in cases} for name, cases in patch.wishes.items()}
    assert min(sizes["SPLIT=8"]) == 4096 > max(sizes["the source as it is"])
    assert "Which shapes want which value" in patch.report.read_text()

    points = [{"PASSES": 8}, {"PASSES": 16, "ROOM": 4096}]
    bn3dlab.tune(kernel, **SIM, knobs={"PASSES": [8, 16], "ROOM": [4096]}, warm_start=points, trials=3)
    patch = bn3dlab.export(kernel, format="patch", out="out", budget=12)
    assert re.match("a new fault on ascend910b with twice (256|512) ", patch.dropped["PASSES=8"])
    assert patch.passed and Path("sizes.h").read_text() == SIZES
    assert "Large shapes with no fault: none." in repr(patch)  # launch takes none
    git(".", "apply", patch.file)  # outside any repository
    assert Path("sizes.h").read_text() == SIZES.replace("PASSES 32", "PASSES 16")
    assert bn3dlab.trace(kernel, shape=(4096,)).time_us == patch.cases[0].after.time_us
    with pytest.raises(bn3dlab.InputError, match="today's sources"):
        bn3dlab.export(kernel, format="patch", out="out")


def test_a_check_against_zeros_is_named_by_the_sweep_and_the_patch():
    def inputs(case, rng):
        return {"x": rng.normal(size=case.shape).astype("f4") * (case.elements != 4096)}

    kernel = planted(inputs=inputs, chips=["ascend950"])
    sweep = bn3dlab.tune(kernel, **SIM, knobs={"PASSES": [16]})
    assert "WEAK CHECK: y is all zeros" in repr(sweep) and bn3dlab.load_sweeps()[0].warnings == sweep.warnings
    assert not bn3dlab.tune(kernel, **SIM | {"shape": (768,)}, knobs={"PASSES": [16]}, results="other").warnings
    patch = bn3dlab.export(kernel, format="patch", out="out", budget=6)
    assert [row.planned.case.shape for row in patch.cases if row.zeros] == [(4096,)] and len(patch.cases) > 1
    for text in (repr(patch), patch.report.read_text()):
        assert "among them a tuned one" in text and "tuned, zeros" in text


LONG = """#include "kernel_operator.h"
using namespace AscendC;
constexpr uint32_t LEVELS = 32;
extern "C" __global__ __vector__ void twice(GM_ADDR x, GM_ADDR y, uint64_t total) {
    GlobalTensor<float> xs, ys;
    xs.SetGlobalBuffer((__gm__ float*)x);
    ys.SetGlobalBuffer((__gm__ float*)y);
    TPipe pipe;
    TBuf<TPosition::VECCALC> room, levels;
    pipe.InitBuffer(room, 4 * 32768);
    pipe.InitBuffer(levels, 32 * LEVELS);
    uint32_t depth = 0;
    while (total >> (16 + depth)) ++depth;
    for (uint32_t n = 0; n < 8 * LEVELS; ++n) {
        Duplicate(levels.Get<float>()[8 * (LEVELS > 4 ? depth : 0)], 0.f, 8);
        PipeBarrier<PIPE_ALL>();
    }
    LocalTensor<float> tile = room.Get<float>();
    for (uint64_t start = 0; start < total; start += 32768) {
        const uint32_t count = total - start < 32768 ? total - start : 32768;
        DataCopy(tile, xs[start], count);
        PipeBarrier<PIPE_ALL>();
        Muls(tile, tile, LEVELS == 4 && start >> 22 ? 1.f : 2.f, count);
        PipeBarrier<PIPE_ALL>();
        DataCopy(ys[start], tile, count);
        PipeBarrier<PIPE_ALL>();
    }
}
"""


def test_values_that_fail_only_beyond_the_searchs_sizes_are_dropped():
    def launch(case, config):
        if case.elements % 256 or not case.elements or 8192 < case.elements < 1 << 23:
            raise ValueError("it takes multiples of 256")
        return {"blocks": 1, "arguments": ["x", "y", case.elements]}

    Path("long.asc").write_text(LONG)
    inputs, golden = lambda case, rng: {"x": rng.random(case.shape, "f4")}, lambda x: {"y": 2 * x}
    known = {"shapes": [(4096,)], "chips": ["ascend950"], "distributions": ["large"]}
    kernel = bn3dlab.Kernel("twice", "long.asc", "twice", inputs=inputs, golden=golden, launch=launch, **known)
    bn3dlab.tune(kernel, **SIM, knobs={"LEVELS": [4, 12]})
    patch = bn3dlab.export(kernel, format="patch", out="out", budget=16)
    assert "twice 8392704 " in patch.dropped["LEVELS=4"] and "bn3dlab.check(" in patch.dropped["LEVELS=4"]
    assert "out-of-bounds: Duplicate" in patch.dropped["LEVELS=12"] and "bn3dlab.trace(" in patch.dropped["LEVELS=12"]
    assert not patch.passed and not patch.file
    place = ["long.asc: twice: " + LONG.splitlines()[line - 1].replace(" ", "") for line in (15, 11)]
    accepted = [{"kind": "out-of-bounds", "reason": "", "place": place}]
    Path("known.json").write_text(json.dumps({"version": 1, "operators": {"twice": {"accepted": accepted}}}))
    patch = bn3dlab.export(kernel, format="patch", out="out", budget=16, baseline="known.json")
    assert "LEVELS=4" in patch.dropped and patch.changes[0]["after"] == "12"


@pytest.mark.slow  # `make test` does not need git
def test_a_projects_patch_minds_the_operator_that_shares_its_header():
    repository = Path("my repo").resolve()
    header = repository / "ops/common sizes.h"
    for name, limit in (("first", "LARGEST_TILE"), ("second", "LARGEST_TILE > 512 ? 0 : LARGEST_TILE")):
        bn3dlab.new(name, project=True)
        folder = repository / "ops" / name
        shutil.move(name, folder)
        shutil.rmtree(f"kernels/{name}")
        host = folder / f"op_host/{name}_tiling.cpp"
        edit(host, "constexpr uint64_t LARGEST_TILE = 4096;", '#include "../../common sizes.h"\n')
        edit(host, "const uint64_t total =", f'if (!({limit})) return Refuse(context, "no"); const uint64_t total =')
        edit(
            host,
            "const uint64_t share =",
            'if (total > 1 << 18) return Refuse(context, "long"); const uint64_t share =',
        )
        edit(host, "platform.GetCoreNumAiv()", "2")
        edit(host, "std::min(cores, CeilDiv", "std::min<uint64_t>(ubBytes < 65536 ? 8 : 1, CeilDiv")
        definition = folder / f"op_host/{name}_def.cpp"
        definition.write_text(re.sub(r'.*AddConfig\("ascend910.*\n', "", definition.read_text()))
    text = "// 每块的元素数\r\nconstexpr uint64_t LARGEST_TILE = 256;".encode("gbk")
    header.write_bytes(text)
    git(repository, "init")
    bn3dlab.adopt(repository / "ops/first")
    tune = "tune", "first", "--shape", "16384", "--backend", "sim"

    cli_json(*tune, "--knob", "ub_bytes=8192")
    done = cli("export", "first", "--format", "patch")
    assert done.exit_code == 2 and "ub_bytes=8192 cannot be a patch: it only tells the tiling" in done.stderr

    sweep = cli_json(*tune, "--knob", "LARGEST_TILE=512,1024")
    assert {name for name, value in sweep["best"]["config"].items() if value != sweep["default"]["config"][name]} == {
        "LARGEST_TILE"
    }
    patch = cli_json("export", "first", "--format", "patch", "--out", "out", "--budget", "6")
    assert re.match("a new fault on ascend950 with second .* does not fit", patch["dropped"]["LARGEST_TILE=1024"])
    assert {each["case"]["operator"] for each in patch["cases"]} == {"first", "second"}
    tuned, report = patch["cases"][0], Path(patch["report"]).read_text()
    assert "{:.2f} ({:.2f} to {:.2f})".format(tuned["after"]["time_us"], *tuned["after"]["interval_us"]) in report
    assert "| modelled |" in report and "found no new fault" in report and str(repository) not in report
    git(repository / "ops", "apply", patch["file"])
    assert header.read_bytes() == text.replace(b"256", b"512")


@pytest.mark.slow  # `make test` does not need git
@pytest.mark.parametrize("autocrlf", ["false", "true"])
@pytest.mark.parametrize("name", ["a b/算子 c.h", 'q"\\\t.h'])
def test_git_takes_any_line_ends_encoding_and_name(name, autocrlf):
    texts = [b"N = 1;", b"\xef\xbb\xbfN = 1;\r\n\r\nx", b"-- \xb0\\\r\n\x0c\r\nN = 1;\r\n", b"a\rb\nN = 1;\n\n\n\n\nx"]
    before = {Path(str(n), name).resolve(): text for n, text in enumerate(texts)}
    after = {file: text.replace(b"1", b"22") for file, text in before.items()}
    for file, text in before.items():
        file.parent.mkdir(parents=True)
        file.write_bytes(text)
    Path("p.patch").write_bytes(git_diff(before, after, Path.cwd()))
    git(".", "init")
    git(".", "-c", f"core.autocrlf={autocrlf}", "apply", "p.patch")
    ends = (lambda text: text.replace(b"\r\n", b"\n")) if autocrlf == "true" else bytes  # git then chooses them
    assert [ends(file.read_bytes()) for file in after] == [*map(ends, after.values())]
