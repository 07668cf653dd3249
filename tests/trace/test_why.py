"""`trace` and `explain`, on one kernel that is made slow in each way in turn. No knob's name tells what it does."""

import itertools
import json
from pathlib import Path

import pytest
from support import BN, ROOT, cli, cli_json

import bn3dlab

SOURCE = ROOT / "tests/trace/window.asc"
CHIPS = ["ascend950", "ascend910b"]
SOUND = {"rows": 8, "buffers": 2, "passes": 0, "call": 1 << 20, "scalar": 0, "greedy": 0, "fault": 0, "cores": 48}
LARGE = (6144, 1024)


def window(first=0, width=None, other=None, source=SOURCE, launches=1, **ways):
    """`other` lists further values for some of the ways, which become the knobs k0, k1, ..."""
    ways = SOUND | ways
    knobs = {f"k{n}": [ways[name], *values] for n, (name, values) in enumerate((other or {}).items())}

    def launch(case, config):
        now = ways | {name: config[f"k{n}"] for n, name in enumerate(other or {})}
        sizes = {"height": case.shape[0], "columns": case.shape[1], "first": first, "width": width or case.shape[1]}
        return [{"blocks": now.pop("cores"), "arguments": ["x", "y", sizes | now]}] * launches

    return bn3dlab.Kernel(
        "window",
        source,
        "window",
        inputs=lambda case, rng: {"x": rng.random(case.shape, "f4")},
        golden=lambda x: {"y": x[:, first : first + (width or x.shape[1])] + 1},
        launch=launch,
        knobs=knobs,
    )


def line_of(remark):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if line.endswith(f"// {remark}"))


def traced(shape, chip="ascend950", **ways):
    ways = {"cores": bn3dlab.emulator.CHIPS[chip].cores} | ways
    run = bn3dlab.trace(window(**ways), shape=shape, chip=chip, timeline=False)
    assert not run.findings
    return run


def kinds(run):
    return [advice.kind for advice in run.explanation.advice]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("bottleneck", "shape", "ways", "first_advice"),
    [
        ("memory", LARGE, {}, None),
        ("memory", (512, 1024), {"cores": 1}, "more_cores"),
        ("vector", LARGE, {"passes": 100}, "less_arithmetic"),
        ("scalar", (192, 512), {"scalar": 1, "rows": 1}, "less_scalar_work"),
        ("latency", (6144, 8), {"rows": 1, "buffers": 1}, "larger_copies"),
        ("launch", (48, 8), {"rows": 1}, "fewer_launches"),
    ],
)
def test_the_bottleneck(chip, bottleneck, shape, ways, first_advice):
    run = traced(shape, chip, **ways)
    assert run.to_dict()["bottleneck"] == bottleneck, run.details()
    assert next(iter(kinds(run)), None) == first_advice, run.details()
    assert 0 < run.explanation.roof_share <= 1


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("kind", "shape", "slow", "mended"),
    [
        ("second_buffer", LARGE, {"buffers": 1, "passes": 32}, {"buffers": 2}),
        ("larger_copies", (24576, 64), {"rows": 1}, {"rows": 64}),
        ("alignment", (49152, 256), {"rows": 64, "width": 128, "first": 8}, {"first": 0}),
        ("fewer_calls", LARGE, {"call": 16}, {"call": 8192}),
        ("balance", LARGE, {"greedy": 25}, {"greedy": 0}),
        ("more_cores", (1536, 1024), {"cores": 2}, {"cores": 48}),
        ("less_scalar_work", (192, 512), {"scalar": 1, "rows": 1}, {"scalar": 0}),
    ],
)
def test_following_the_advice_pays_and_ends_it(chip, kind, shape, slow, mended):
    before, after = traced(shape, chip, **slow), traced(shape, chip, **slow | mended)
    assert kinds(before)[:1] == [kind], before.details()
    assert kind not in kinds(after), after.details()
    promised = before.time_us - before.explanation.advice[0].time_us
    assert before.time_us - after.time_us > max(0.05 * before.time_us, 0.7 * promised), before.details()


@pytest.mark.parametrize("chip", CHIPS)
def test_a_quarter_less_arithmetic_gains_what_is_promised(chip):
    (advice,) = traced(LARGE, chip, passes=99).explanation.advice
    assert advice.time_us == pytest.approx(traced(LARGE, chip, passes=74).time_us, rel=0.03)


def test_one_launch_for_two_gains_what_is_promised():
    (advice,) = bn3dlab.trace(window(rows=1, launches=2), shape=(48, 8)).explanation.advice
    assert advice.kind == "fewer_launches" and traced((96, 8), rows=2, cores=48).time_us <= advice.time_us


def test_fewer_blocks_are_advised_only_where_they_gain():
    kernel = window(rows=1, cores=1024, other={"cores": [64]})
    assert "fewer blocks" not in bn3dlab.trace(kernel, shape=(64, 8)).details()
    assert bn3dlab.explain(kernel, shape=(64, 8)).explanation.advice[0].retimed.gain > 2
    assert "fewer blocks" not in bn3dlab.explain(window(rows=1, other={"cores": [4]}), shape=(96, 512)).details()


def test_a_second_buffer_that_does_not_fit_is_withheld_or_comes_with_a_smaller_tile():
    """The number of buffers is a constant of the source, and no knob."""
    source = SOURCE.read_text().replace("ways.buffers", "BUFFER_NUM")
    Path("fixed.asc").write_text(f"constexpr int BUFFER_NUM = 1;\n{source}")
    kernel = window(source=Path("fixed.asc").absolute(), rows=24, passes=6, cores=4, other={"rows": [12]})
    run = bn3dlab.trace(kernel, shape=(768, 1024))
    assert "second_buffer" not in kinds(run) and "they need 196,608 B, and UB has 57,344 left" in run.details()
    run = bn3dlab.explain(kernel, shape=(768, 1024))
    advice = run.explanation.advice[0]
    assert advice.kind == "second_buffer" and "BUFFER_NUM=2 with k0=12" in run.details(), run.details()
    assert bn3dlab.trace(kernel, shape=(768, 1024), config=advice.retimed.config).time_us < 0.9 * run.time_us


def test_the_roof_is_the_bytes_at_the_chips_bandwidth():
    run, rate = traced(LARGE), bn3dlab.emulator.in_force()["gm_bytes_per_us"]
    assert run.to_dict()["roof_share"] == pytest.approx(LARGE[0] * LARGE[1] * 4 / rate / run.time_us)


def test_the_lines_and_waits_name_the_source():
    why = traced(LARGE, passes=100).to_dict()
    first = why["lines"][0]
    assert (first["site"]["file"], first["site"]["line"]) == (str(SOURCE), line_of("the idle arithmetic"))
    assert first["instructions"] == 100 * LARGE[0] // 8
    run = traced(LARGE)
    wait = run.to_dict()["pipes"]["V"]["waits"][0]
    assert (wait["at"]["line"], wait["on"]["line"]) == (line_of("the wait for it"), line_of("the load"))
    assert f"window.asc:{line_of('the load')}" in run.details() and "DataCopyPad(data, xGm[" in run.details()


@pytest.mark.parametrize(
    ("kind", "shape", "ways", "name", "values", "best"),
    [
        ("second_buffer", (1536, 1024), {"buffers": 1, "passes": 10, "cores": 8}, "buffers", [2, 64], 2),
        ("larger_copies", (12288, 64), {"rows": 1}, "rows", [2, 4, 8, 16], 16),
        ("balance", (1536, 1024), {"greedy": 25}, "greedy", [0], 0),
    ],
)
def test_a_gain_is_that_of_the_changed_knob(kind, shape, ways, name, values, best):
    kernel = window(other={name: values}, **ways)
    run = bn3dlab.explain(kernel, shape=shape)
    advice = run.explanation.advice[0]
    assert (advice.kind, advice.retimed.config, advice.retimed.checked) == (kind, {"k0": best}, True), run.details()
    again = bn3dlab.trace(kernel, shape=shape, config={"k0": best})
    assert (advice.retimed.time_us, advice.retimed.gain) == (again.time_us, run.time_us / again.time_us)


def test_a_knob_that_is_fast_by_being_wrong_is_never_advised():
    run = bn3dlab.explain(window(passes=50, other={"fault": [1, 2, 3]}), shape=(768, 1024))
    assert not any(advice.retimed for advice in run.explanation.advice)
    assert "k0=1 would be faster, but fails `check`" in run.details()


def test_a_race_is_marked_and_gets_no_gain():
    run = bn3dlab.explain(window(fault=2, rows=1, other={"rows": [8]}), shape=(768, 64))
    assert "NOT VALID" in run.details() and not any(advice.retimed for advice in run.explanation.advice)


def test_a_kernel_that_its_data_steer():
    kernel, case = window(fault=4, passes=50, cores=1, other={"cores": [4]}), {"shape": (32, 1024)}
    run, faster = bn3dlab.explain(kernel, **case), bn3dlab.trace(kernel, **case, config={"k0": 4}, values=True)
    assert run.bottleneck == "vector" and run.explanation.advice[0].retimed.time_us == faster.time_us
    assert bn3dlab.explain(kernel, **case, values=False, try_knobs=False).time_us == run.time_us
    Path("times.csv").write_text("Op Name,Task Duration(us)\nwindow,9\n")
    assert bn3dlab.compare_profile("times.csv", kernel, **case).rows[0]["modelled_us"] == run.time_us


def test_a_gain_in_work_that_the_data_ask_for_wins_a_sweep():
    kernel = window(fault=4, passes=50, cores=1, other={"passes": [10]})
    sweep = bn3dlab.tune(kernel, shape=(32, 1024), backend="sim", progress=False)
    assert sweep.best.config == {"k0": 10} and sweep.speedup[1] > 1.5


def test_a_large_case_that_does_nothing_on_zeros_gets_its_values():
    run = bn3dlab.explain(window(fault=5), shape=(1536, 1024), try_knobs=False, timeline=False)
    assert run.explanation.account.copied_bytes >= 2 * 1536 * 4096 and not run.notes


def test_calls_that_the_copies_hide_are_not_blamed():
    run = traced(LARGE, "ascend910b", rows=1)
    assert run.bottleneck == "memory" and "fewer_calls" not in kinds(run)


def test_the_command_and_its_timeline():
    why = cli_json("trace", BN, "--shape", "2,8,4,28,28", "--no-knobs", "--perfetto", "my trace.json")
    assert why["time_us"] == bn3dlab.trace(BN, shape=(2, 8, 4, 28, 28)).time_us and why["time_source"] == "modelled"
    assert "not compared with the golden" in why["notes"][0]
    events = json.loads(Path("my trace.json").read_text())["traceEvents"]
    pipes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    launch, *slices = (event for event in events if event["ph"] == "X")
    assert launch["dur"] == pytest.approx(why["time_us"], abs=1e-3)
    loading = sum(event["dur"] for event in slices if pipes[event["tid"]] == "MTE2")
    assert loading / why["balance"]["cores"] == pytest.approx(why["pipes"]["MTE2"]["busy_us"], rel=0.01)
    for a, b in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"], event["dur"]))):
        assert a["tid"] != b["tid"] or round(1000 * (a["ts"] + a["dur"])) <= round(1000 * b["ts"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "cpu"], "can only be sim"),
        (["--perfetto", "kernel.asc"], "would replace kernel.asc"),
        (["--perfetto", "tuned.json"], "would replace tuned.json"),
        (["--perfetto", "no/such.json"], "a folder that exists"),
        (["--config", '{"tiel": 1}'], "Unknown knob"),
    ],
)
def test_bad_usage(options, message):
    Path("kernel.asc").write_text("mine")
    Path("tuned.json").write_text("{}")
    done = cli("trace", BN, "--shape", "2,8,4,28,28", *options)
    assert done.exit_code == 2 and message in done.stderr and Path("kernel.asc").read_text() == "mine"


def test_emulate_explains_each_kernel():
    Path("main.asc").write_text(f"""#include "acl/acl.h"
        #include "{SOURCE}"
        int main() {{
            void *x, *y;
            aclrtMalloc(&x, 1 << 22, ACL_MEM_MALLOC_HUGE_FIRST);
            aclrtMalloc(&y, 1 << 22, ACL_MEM_MALLOC_HUGE_FIRST);
            aclrtMemset(x, 1 << 22, 0, 1 << 22);
            for (uint32_t turn = 0; turn < 3; ++turn)
                window<<<8, nullptr, nullptr>>>((float*)x, (float*)y,
                                                Ways{{1024, 1024, 0, 1024, 8, 2, turn % 2 * 100, 8192}});
            return aclrtSynchronizeStream(nullptr);
        }}""")
    report = cli_json("emulate", "main.asc", "--timing-only", "--perfetto", "all.json")
    assert report["bottleneck"] == "vector" and report["explanations"][0]["time_us"] == report["launches"][1]["time_us"]
    assert not report["launches"][0]["spans"] and Path("all.json").read_text().count('"name": "window"') == 3
    text = cli("emulate", "main.asc", "--timing-only").stdout
    assert text.count("Bottleneck: vector") == 1 and text.endswith("Findings: 0.\n")
