import pytest
from support import BN, cli_json

import bn3dlab
from benchmarks import call
from bn3dlab.core import timing


@pytest.mark.usefixtures("cpu_kernel")
def test_bench_times_every_contender_on_the_same_case():
    options = ["--shape", "2,3,4,8,8", "--dtype", "bf16", "--layout", "NDHWC", "--trials", 2, "--rounds", 1]
    report = cli_json("bench", *options)
    rows = {row["contender"]: row for row in report["rows"]}
    assert list(rows) == ["bn3dlab", "bn3dlab untuned", "torch.compile", "torch eager", "numpy", "roof"]
    for row in rows.values():
        assert row["time_source"] == "measured"
        assert row["gb_per_s"] * row["time_us"] * 1e3 == pytest.approx(3 * 2 * 1536 + 5 * 4 * 3)
    assert report["speedups"]["numpy"]["geomean"] == pytest.approx(
        rows["numpy"]["time_us"] / rows["bn3dlab"]["time_us"]
    )
    tuned = cli_json("tune", BN, "--shape", "2,4,8,8,3", "--dtype", "bf16", "--layout", "NDHWC", "--trials", 1)
    assert (len(tuned["trials"]), tuned["best"]["config"]) == (2, rows["bn3dlab"]["config"])


@pytest.mark.usefixtures("cpu_kernel")
def test_each_mean_is_also_given_without_three_channels_last():
    cases = {"shapes": [(2, 3, 2, 2, 2), (3, 4, 3, 3, 3)], "dtypes": ["bf16"]}
    benchmark = bn3dlab.bench(BN, **cases, trials=1, rounds=1, peers=False)
    times = {(row["shape"], row["layout"], row["contender"]): row["time_us"] for row in benchmark.rows}
    product = 1
    for case in [("2x3x2x2x2", "NCDHW"), ("3x4x3x3x3", "NCDHW"), ("3x4x3x3x3", "NDHWC")]:
        product *= times[(*case, "roof")] / times[(*case, "bn3dlab")]
    assert benchmark.to_dict()["speedups"]["roof"]["geomean_without_c3_ndhwc"] == pytest.approx(product ** (1 / 3))
    assert f"without C = 3 in NDHWC {product ** (1 / 3):6.2f}×" in repr(benchmark)


def test_the_benchmark_of_a_small_call(capsys):
    call.main(rounds=1)
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows][:3] == ["torch.addcmul", f"{BN}, torch", f"{BN}, numpy"] and len(rows) == 5
    assert float(rows[3][2]) == pytest.approx(float(rows[3][1]) / float(rows[0][1]), rel=0.02)


@pytest.mark.usefixtures("cpu_kernel")
@pytest.mark.parametrize(("samples", "noisy"), [([10, 10, 11, 11], False), ([10, 10, 14, 14], True)])
def test_scattered_samples_are_called_noisy(samples, noisy, monkeypatch):
    monkeypatch.setattr(timing, "interleave", lambda timers, rounds: [samples] * len(timers))
    benchmark = bn3dlab.bench(BN, shapes=[(2, 3, 2, 2, 2)], dtypes=["bf16"], layouts=["NCDHW"], trials=1, peers=False)
    assert ("NOISY: for 3 of 3 times" in repr(benchmark)) == noisy
