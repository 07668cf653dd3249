import pytest
from support import BN, cli_json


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
