"""Where a result is wrong, and what its wrong values are."""

import numpy as np
import own_kernels
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from norm_support import BACKWARD
from support import BN, DTYPES, ROOT, chain, cli, cli_json, edit

import bn3dlab

SHAPE = (2, 5, 4, 15, 17)
TILE, ELEMENTS = 256, 4000  # 16 tiles on 4 cores, the last one short


def planted(**changes):
    definition = {
        "inputs": lambda case, rng: {name: rng.normal(size=case.shape).astype("f4") for name in "abk"},
        "golden": lambda a, b, k: {"y": (a - b) * k},
        "launch": lambda case, config: {
            "blocks": 4,
            "arguments": ["a", "b", "k", "y", case.elements, TILE, case.options["fault"]],
        },
        "options": {"fault": 0},
    }
    return bn3dlab.Kernel("planted", ROOT / "tests/precision/planted.asc", "planted", **definition | changes)


def on_sim(operator, **keywords):
    try:
        return bn3dlab.check(operator, backend="sim", **keywords)
    except bn3dlab.HazardError as error:
        return error.report


MOVED = "another place's values"
# The fault's number in planted.asc, the diagnosis, the cores that are named, and words of the report.
PLANTED = {
    "stale tile": (1, [MOVED], [1], ["1,024 elements (4,096 bytes) earlier", "tile 9 of 16"]),
    "a core writes zeros": (2, ["zeros"], [2], ["period of 1,024 elements (4,096 bytes)", "all the tiles of core 2"]),
    "skipped tail": (3, ["lost tail"], [], ["the tensor's tail", "No copy stored 160", "after tile 14 (core 2)"]),
    "swapped arguments": (4, ["swapped arguments"], [0, 1, 2, 3], ["b and k"]),
    "read offset": (5, [MOVED], [2], ["8 elements (32 bytes) later", "tile 6 of 16"]),
    "factor": (6, ["a constant factor"], [0, 1, 2, 3], ["times 0.5"]),
    "copied input": (7, ["an input"], [3], ["the input a", "tile 3 of 16"]),
    "idle core": (8, ["never written"], [], ["and before tile 1 (core 2)", "was stored by core 1."]),
    "short copy": (9, ["never written"], [], ["8 elements (32 bytes) long", "period of 256 elements"]),
    "term": (10, ["a constant term"], [1], ["plus 3"]),
    "computed NaN": (11, ["NaN"], [3], ["tile 7 of 16", "multiple of 512 bytes"]),
    "first tile again": (12, [MOVED], [0, 1, 2, 3], ["all but the first tile of every core"]),
    "store offset": (13, ["never written"], [], ["No copy stored 256"]),
    "last tiles": (14, ["a constant factor"], [0, 1, 2, 3], ["times -1", "the last tile of every core"]),
    "one operand's offset": (15, [], [2], ["No known mistake", "tile 6 of 16"]),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_placed_and_named(name):
    fault, diagnosis, cores, words = PLANTED[name]
    report = on_sim(planted(), shape=(ELEMENTS,), fault=fault)
    assert not report.passed and list(report.diagnosis)[:1] == diagnosis, report
    assert report.outputs["y"].tiling["cores"] == cores
    assert [word for word in words if word not in str(report)] == [], report


def test_a_right_result_has_no_wrong_runs():
    report = on_sim(planted(), shape=(ELEMENTS,))
    y = report.to_dict()["outputs"]["y"]
    assert report.passed and (y["wrong_runs"], y["wrong_runs_total"], y["pattern"], y["tiling"]) == ([], 0, [], {})


def test_an_idle_last_core_is_named():
    def launch(case, config):
        return {"blocks": 2, "arguments": ["a", "b", "k", "y", case.elements, TILE, PLANTED["idle core"][0]]}

    assert "was stored by core 1." in str(on_sim(planted(launch=launch), shape=(ELEMENTS,)))


def test_a_transposed_golden():
    report = on_sim(planted(golden=lambda a, b, k: {"y": ((a - b) * k).T}), shape=(40, 100))
    assert list(report.diagnosis) == ["transposed"]


@pytest.mark.parametrize(
    ("name", "output", "kind"), [("quantise", "q", "never written"), ("decay", "state", "never updated")]
)
def test_a_skipped_row_of_integers_and_of_an_output_in_place(name, output, kind):
    report = on_sim(own_kernels.kernel(name, "kSkippedRow"), shape=own_kernels.SHAPE)
    assert report.outputs[output].wrong_runs == [[1000, 200]]
    assert list(report.diagnosis) == [kind] and "only at row 5," in str(report)


def test_no_values_are_named_when_the_kernel_changed_its_input():
    report = on_sim(own_kernels.kernel("decay", "kOwn"), shape=own_kernels.SHAPE)
    assert "wrote to its input x" in report.reason
    assert not report.diagnosis and "The values" not in report.details()


def test_an_output_with_no_axes():
    total = planted(golden=lambda a, b, k: {"y": (a * b * k).sum()})
    inputs = bn3dlab.make_inputs(total, shape=(8,))
    report = bn3dlab.check(total, tensors={**inputs, "y": np.float32(77)}, tile=4, cores=2)
    assert report.outputs["y"].wrong_runs == [[0, 1]] and not report.diagnosis


def test_faults_in_our_own_ascend_kernel(kernels):
    source = kernels / BN / "ascend/reduce_grad.h"
    # The seven channels of one case select one fault, and the five of another the other: one build has both.
    edit(source, "            CopyOut(tile);", "            CopyOut(channels_ == 7 && index == 3 ? Locate(2) : tile);")
    swap = "if (tiling.shape[tiling.channelAxis] == 5) parameters[0] = diffOffset, parameters[1] = diffScale;"
    edit(source, "    ReduceGrad<T, Rank> kernel", f"    {swap}\n    ReduceGrad<T, Rank> kernel")
    assert "diff_scale and diff_offset" in on_sim(BN, shape=SHAPE).diagnosis["swapped arguments"]
    report = on_sim(BN, shape=(1, 7, 4, 16, 16), config={"tile": 1024, "cores": 1})
    assert list(report.diagnosis) == ["never written", MOVED]
    assert "only at C = 2 to 3" in str(report) and "More than one copy stored 1,024" in str(report)


@pytest.fixture(scope="module")
def large():
    """Of several pieces."""
    inputs = bn3dlab.make_inputs(BN, shape=(2, 2, 1, 160, 160))
    return inputs, chain(inputs)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 102_399), st.integers(1, 60_000), st.sampled_from([1, 1, 2, 7])), max_size=4))
def test_wrong_runs_are_numpys(large, slices):
    inputs, right = large
    wrong = np.zeros(right.size, bool)
    for start, length, step in slices:
        wrong[start : start + length : step] = True
    y = np.where(wrong.reshape(right.shape), np.float32("nan"), right)
    measured = bn3dlab.check(BN, tensors={**inputs, "y": y}).to_dict()["outputs"]["y"]
    starts, ends = np.flatnonzero(np.diff(wrong, prepend=False, append=False)).reshape(-1, 2).T
    assert measured["wrong_runs"] == np.column_stack([starts, ends - starts])[:1000].tolist()
    assert (measured["wrong_runs_total"], measured["wrong_elements"]) == (len(starts), wrong.sum())


@pytest.mark.parametrize(
    ("tiles", "dealing", "cores"),
    [([1, 5, 9], ["round-robin"], [1]), ([3, 4, 5], ["in contiguous runs"], [1]), ([6], [], [2]), ([5], [], [])],
)
def test_a_dumps_tiles_and_cores(tiles, dealing, cores):
    inputs = bn3dlab.make_inputs(BN, shape=SHAPE)
    y = chain(inputs)
    y.reshape(12, 850)[tiles] = 0
    np.savez("dump.npz", **inputs, y=y)
    count = 3 if tiles == [5] else 4
    data = cli_json("check", BN, "--tensors", "dump.npz", "--tile", 850, "--cores", count, status=1)
    tiling = data["outputs"]["y"]["tiling"]
    assert (tiling["tiles"], tiling["dealing"], tiling["cores"]) == (tiles, dealing, cores)
    assert ("does not show" in tiling["description"]) == (not cores)


@pytest.mark.parametrize("given", [["--cores", 4], ["--tile", 0], ["--tile", 8, "--cores", -1]])
def test_a_tiling_that_makes_no_sense_is_refused(given):
    done = cli("check", BN, "--shape", "1,2,1,2,2", *given)
    assert done.exit_code == 2 and ("tile" in done.stderr or "cores" in done.stderr)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dumps_values_are_named_in_each_dtype_and_noise_is_not(dtype):
    inputs = bn3dlab.make_inputs(BN, shape=SHAPE, dtype=dtype)
    right, rng = chain(inputs), np.random.default_rng(1)

    def named(run, values):
        y = right.copy()
        y.reshape(-1)[run] = values
        report = bn3dlab.check(BN, tensors={**inputs, "y": y})
        assert not report.passed and "No step is to blame" in report.details() and "final error" not in report.details()
        return list(report.diagnosis)

    flat, run = right.reshape(-1), slice(2048, 2560)
    assert named(run, flat[1536:2048]) == [MOVED]
    assert named(run, flat[run] * 3) == ["a constant factor"]
    assert named(run, inputs["grads"].reshape(-1)[run]) == ["an input"]
    assert named(run, 7) == ["one value"]
    swapped = chain({**inputs, "diff_scale": inputs["diff_offset"], "diff_offset": inputs["diff_scale"]})
    assert named(slice(None), swapped.ravel()) == ["swapped arguments"]
    for noisy in (run, slice(77, 78), slice(300, 303), slice(0, None, 2)):
        assert named(noisy, rng.normal(size=flat[noisy].size)) == []
    assert named(run, rng.permutation(flat[run])) == []
    assert named(slice(-512, None), rng.normal(size=512)) == []
    assert named(slice(-512, None), 0) == ["lost tail"]
    for kind, value in {"zeros": 0, "NaN": np.nan, "Inf": np.inf}.items():
        assert named(slice(2048, 4096), np.append(flat[:128], np.full(1920, value, flat.dtype))) == [kind, MOVED]


def test_a_lost_tail_says_what_it_holds():
    inputs = bn3dlab.make_inputs(BN, shape=SHAPE)
    y = chain(inputs)
    y.flat[-512:] = 0
    assert "512 of 512 wrong values of y are zeros" in bn3dlab.check(BN, tensors={**inputs, "y": y}).conclusion


def test_the_nearest_source_is_named_where_the_data_repeats():
    inputs = {name: np.tile(array, 4) for name, array in bn3dlab.make_inputs(planted(), shape=(256,)).items()}
    y = (inputs["a"] - inputs["b"]) * inputs["k"]
    y[900:964] = y[836:900]
    assert "from 64 elements (256 bytes) earlier," in str(bn3dlab.check(planted(), tensors={**inputs, "y": y}))


def test_the_golden_never_gets_indices_in_each_others_place():
    highest = []

    def inputs(case, rng):
        return {"a": rng.normal(size=16).astype("f4"), "b": rng.integers(0, 16, 256), "k": rng.integers(0, 999, 256)}

    def golden(a, b, k):
        highest.append(b.max())
        return {"y": a[b] * k}

    kernel = planted(inputs=inputs, golden=golden)
    wrong = np.random.default_rng(0).normal(size=256).astype("f4")
    report = bn3dlab.check(kernel, shape=(256,), tensors={**bn3dlab.make_inputs(kernel, shape=(256,)), "y": wrong})
    assert not report.passed and max(highest) == 15


def test_exchanged_outputs():
    inputs = bn3dlab.make_inputs(BACKWARD, shape=(16, 64))
    d_u, d_x, *_ = getattr(bn3dlab, BACKWARD)(**inputs)
    report = bn3dlab.check(BACKWARD, tensors={**inputs, "d_u": d_x, "d_x": d_u}, require_outputs=False)
    assert "d_u holds the right values of d_x," in report.diagnosis[MOVED]


def test_the_command_prints_a_pass_in_two_lines_and_the_rest_on_request():
    brief, whole = (cli("check", BN, "--shape", "1,2,1,4,4", *flag).stdout for flag in ([], ["--details"]))
    assert len(brief.splitlines()) == 2 and "Only this case" in brief and "MERE/MARE" not in brief
    assert whole.splitlines()[0] == brief.splitlines()[0] and "MERE/MARE" in whole


def test_the_first_line_says_whose_output_was_judged():
    def first_line(*words):
        return cli("check", BN, *words).stdout.splitlines()[0]

    inputs = bn3dlab.make_inputs(BN, shape=SHAPE)
    np.savez("inputs.npz", **inputs)
    np.savez("whole.npz", **inputs, y=inputs["x"])
    seeded, own, dump = (
        first_line("--shape", "1,2,1,4,4"),
        first_line("--tensors", "inputs.npz", "--no-require-outputs"),
        first_line("--tensors", "whole.npz"),
    )
    assert seeded.startswith("The operator's own kernel, on seeded inputs") and "on cpu: passed" in seeded
    assert own.startswith("The operator's own kernel, on the dump's inputs, from inputs.npz") and "on cpu: pass" in own
    assert dump.startswith("The dump's own outputs, from whole.npz") and "on dump: FAILED" in dump


def test_a_finding_keeps_the_whole_report():
    with pytest.raises(bn3dlab.HazardError) as caught:
        bn3dlab.check(planted(), shape=(ELEMENTS,), backend="sim", fault=16)
    assert str(caught.value.report).startswith("The operator's own kernel") and caught.value.report.findings
