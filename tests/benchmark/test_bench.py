from pathlib import Path

import pytest
from click.testing import CliRunner
from support import BN, cli_json, need

import bn3dlab
from benchmarks import call
from bn3dlab.benchmark import Benchmark
from bn3dlab.core import timing

ONE_CASE = {"shapes": [(2, 3, 2, 2, 2)], "dtypes": ["bf16"], "layouts": ["NCDHW"], "trials": 1}


@pytest.fixture
def clock(monkeypatch):
    """Each timer of a contest is run once, and is then said to have taken the next of the given samples."""

    def give(*samples):
        def interleave(timers, rounds):
            return [given for timer, given in zip(timers, samples, strict=True) if timer()]

        monkeypatch.setattr(timing, "interleave", interleave)

    return give


@pytest.mark.usefixtures("cpu_kernel")
def test_without_pythons_headers_torch_compile_is_left_out_with_a_note(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("bn3dlab.benchmark.contests.PYTHON_HEADER", Path("absent.h"))
    report = cli_json(
        "bench", "--shape", "2,3,4,8,8", "--dtype", "bf16", "--layout", "NDHWC", "--trials=1", "--rounds=1"
    )
    assert [row["contender"] for row in report["rows"]] == [
        "bn3dlab",
        "bn3dlab untuned",
        "torch eager",
        "numpy",
        "roof",
    ]
    assert any("python3-dev" in note for note in report["notes"])


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_kernel")
def test_each_contender_gets_its_own_times_and_the_roof_is_the_fastest_loop(clock):
    need("Python.h")
    clock([9, 2, 1], [3], [4], [8], [16], [5], [1], [6], [7])
    report = cli_json("bench", "--shape", "2,3,4,8,8", "--dtype", "bf16", "--layout", "NDHWC", "--trials", 2)
    rows = {row["contender"]: row for row in report["rows"]}
    assert list(rows) == ["bn3dlab", "bn3dlab untuned", "torch.compile", "torch eager", "numpy", "roof"]
    assert [row["time_us"] for row in rows.values()] == [2, 3, 4, 8, 16, 1]
    assert {row["time_source"] for row in rows.values()} == {"measured"}
    # Three bf16 tensors of 1,536 elements and five fp32 vectors of 3 are 9,276 bytes.
    assert (rows["bn3dlab"]["gb_per_s"], rows["numpy"]["gb_per_s"]) == pytest.approx((4.638, 0.57975))
    assert [each["geomean"] for each in report["speedups"].values()] == pytest.approx([1.5, 2, 4, 8, 0.5])
    tuned = cli_json("tune", BN, "--shape", "2,4,8,8,3", "--dtype", "bf16", "--layout", "NDHWC", "--trials", 1)
    assert (len(tuned["trials"]), tuned["best"]["config"]) == (2, rows["bn3dlab"]["config"])


def test_each_mean_is_also_given_without_three_channels_last():
    theirs = {("2x3x2x2x2", "NCDHW"): 1, ("2x3x2x2x2", "NDHWC"): 64, ("3x4x3x3x3", "NCDHW"): 4}
    theirs["3x4x3x3x3", "NDHWC"] = 16
    rows = [
        {"shape": shape, "dtype": "bf16", "layout": layout, "contender": name, "time_us": 3 * time, "gb_per_s": 1}
        for (shape, layout), slower in theirs.items()
        for name, time in [("bn3dlab", 1), ("numpy", slower)]
    ]
    benchmark = Benchmark(rows, {"time_source": "measured", "machine": "a host", "notes": []})
    expected = {"geomean": 8, "min": 1, "max": 64, "geomean_without_c3_ndhwc": 4}
    assert benchmark.to_dict()["speedups"] == {"numpy": pytest.approx(expected)}
    assert "without C = 3 in NDHWC   4.00×" in repr(benchmark)


@pytest.mark.usefixtures("cpu_kernel")
@pytest.mark.parametrize(("samples", "noisy"), [([10, 10, 11, 11], False), ([10, 10, 14, 14], True)])
def test_scattered_samples_are_called_noisy(samples, noisy, clock):
    clock(*[samples] * 6)
    assert ("NOISY: for 3 of 3 times" in repr(bn3dlab.bench(BN, **ONE_CASE, peers=False))) == noisy


@pytest.mark.usefixtures("cpu_kernel")
def test_a_peer_that_does_not_do_the_job_is_not_timed(kernels):
    with (kernels / BN / "op.py").open("a") as stream:
        stream.write(f"\n{type(bn3dlab.operators.find(BN)).__name__}.peers = lambda *_: {{'idle': lambda: None}}\n")
    with pytest.raises(bn3dlab.CheckFailed, match="idle does not give the same y"):
        bn3dlab.bench(BN, **ONE_CASE)


def test_the_benchmark_of_a_small_call_gives_the_time_of_one_call(clock):
    clock([200], [300], [400], [500], [600])
    lines = CliRunner().invoke(call.main, catch_exceptions=False).stdout.splitlines()
    rows = [line.rsplit(maxsplit=2) for line in lines[2:]]
    assert rows[:2] == [["torch.addcmul", "2.00", "1.00"], [f"{BN}, torch", "3.00", "1.50"]]
    assert rows[4:] == [["norm_multiply_dropout_backward, numpy", "6.00", "3.00"]]
