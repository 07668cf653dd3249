import json
from pathlib import Path

import pytest
from support import BN, python


def test_the_benchmark_of_a_new_kernel_reports_each_sweep():
    report = json.loads(python("from bn3dlab.benchmark.own_kernel import main; main(['--trials=1', '--rounds=1'])"))
    seconds = report["sweep_s"]
    assert len(seconds) == 3 and report["new_over_ours"][BN] == pytest.approx(seconds["mine"] / seconds[BN])
    assert not any(Path().iterdir())
