"""An edited `default` in a knobs.toml is the default, and an unedited one leaves the choice to the rule."""

import re
import shutil

import pytest
from support import BN, ROOT, edit

from bn3dlab import backends, operators

FILES = sorted((ROOT / "kernels").glob("*/*/knobs.toml"))


def tiler(name, backend, large=True):
    operator = operators.find(name)
    shape = operator.bench_shapes[0] if large else operator.small_shape
    return operator.tiler(operator.case(shape, "bf16"), backends.select(backend))


@pytest.mark.parametrize("file", FILES, ids=lambda file: "/".join(file.parts[-3:-1]))
def test_every_shipped_knob_takes_an_edited_default(kernels, file):
    name, folder = file.parts[-3:-1]
    backend = "cpu" if folder == "cpu" else "sim"
    shipped = tiler(name, backend)
    assert not any(knob.fixed for knob in shipped.knobs.values())  # or an edit to the rule would be ignored
    wanted = {}
    for knob in shipped.knobs.values():
        wanted[knob.name] = next((value for value in knob.values if value != knob.default), 3)
    values = iter(wanted.values())
    text = re.sub(r"(?m)^default = .*", lambda _: f"default = {next(values)}", file.read_text())
    (kernels / name / folder / "knobs.toml").write_text(text)
    assert tiler(name, backend).default == tiler(name, backend, large=False).default == wanted


def test_a_copied_folder_keeps_its_rule_and_a_start_is_only_a_start(kernels):
    shutil.copytree(kernels / "bn3d_training_update", kernels / "copied")
    edit(kernels / "copied/op.py", 'name = "bn3d_training_update"', 'name = "copied"')
    assert tiler("copied", "cpu").default == tiler("bn3d_training_update", "cpu").default
    edit(kernels / "copied/cpu/knobs.toml", "default = 131072", "default = 524288")
    edit(kernels / "copied/cpu/knobs.toml", "4096]\ndefault = 0", "4096]\ndefault = 8")  # another operator's start
    assert {knob.name for knob in tiler("copied", "cpu").knobs.values() if knob.fixed} >= {"tile", "prefetch"}
    assert tiler("copied", "cpu", large=False).default["tile"] == 524288

    file = kernels / BN / "ascend/knobs.toml"
    edit(file, "default = 8192", "start = 1024")
    assert tiler(BN, "sim").default["tile"] == 8192
    edit(file, "start = 1024", "start = 1024\ndefault = 1024")
    with pytest.raises(ValueError, match="not both"):
        tiler(BN, "sim")
