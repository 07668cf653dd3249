"""A project's winner that sets a tiling field or a macro must be right on the shapes that were not tuned."""

import re
import shlex
import shutil
from pathlib import Path

from support import ROOT, cli, edit

import bn3dlab

NAME = "shift_custom"


def test_a_winner_that_loses_another_shapes_tail_gives_way_to_the_next_best():
    # The kernel drops what follows its last whole tile. The tiling takes multiples of 256, and is wrong on the least.
    shutil.copytree(ROOT / "tests/projects/custom", "custom")
    host = Path("custom/op_host/operators.cpp")
    edit(host, "tiling->total % 64 ?", "tiling->total % 256 || tiling->total > 16384 ?")
    edit(host, "tiling->tileLength = 64;", "tiling->tileLength = 64; if (tiling->total == 256) tiling->total = 0;")
    edit(Path("custom/op_kernel/shift_kernel.cpp"), "data.tileLength;", "data.tileLength * (BUFFER_NUM == 2 ? 8 : 1);")
    bn3dlab.adopt("custom", op_type="ShiftCustom")
    definition = 'golden=lambda x, y: {"z": x + y + 3}, knobs={"tileLength": [256, 1024], "BUFFER_NUM": [1, 2]},'
    edit(Path(f"kernels/{NAME}/op.py"), "knobs={},", definition)

    sweep = bn3dlab.tune(NAME, shape=(16384,), backend="sim", knobs=["tileLength"])
    statuses = {trial.config["tileLength"]: trial.status for trial in sweep.trials}
    assert statuses == {"auto": "ok", 256: "ok", 1024: "wrong"}
    assert sweep.passed and bn3dlab.trace(NAME, shape=(16384,)).config["tileLength"] == 256
    assert bn3dlab.load_sweeps()[0].best.config == sweep.best.config
    assert not Path("tuning_results/failing").exists()

    (rejected,) = [note for note in sweep.notes if note.startswith("Not stored")]
    command = shlex.split(re.search("To see it again: bn3dlab (.*)", rejected)[1])
    assert cli(*command).exit_code == 1 and cli(*command[: command.index("--config")]).exit_code == 0
    assert any(note.startswith(f"WARNING: the default fails on {NAME} 256 ") for note in sweep.notes)

    Path("shapes.csv").write_text("shape\n8192\n16384\n")
    joint = bn3dlab.tune_cases(NAME, "shapes.csv", joint=True, backend="sim", knobs=["BUFFER_NUM"])
    assert [trial.status for trial in joint.trials] == ["ok", "wrong"] and "Right where it was tuned" in joint.faults
    assert bn3dlab.trace(NAME, shape=(8192,)).config["BUFFER_NUM"] == 1
