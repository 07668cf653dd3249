"""Follows docs/extending.md and the README in a new workspace."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import ROOT, edit, python

import bn3dlab


def test_the_page_works_as_written(kernels):
    knob, line, tune, copy, kernel, module, use = re.findall(
        r"(?s)```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text()
    )

    def shell(commands):
        script = f'bn3dlab() {{ "{sys.executable}" -m bn3dlab "$@"; }}\n{commands}'
        return subprocess.run(["sh", "-ec", script], stdout=subprocess.PIPE, text=True, check=True).stdout

    folder = Path("kernels/bn3d_training_reduce_grad/cpu")
    with (folder / "knobs.toml").open("a") as file:
        file.write(knob)
    edit(folder / "kernel.cpp", "if (prefetch_bytes) {\n", f"if (prefetch_bytes) {{\n{line}")
    assert "hint=" in shell(tune)

    shell(copy)
    Path("kernels/channel_scale/cpu/kernel.cpp").write_text(kernel)
    Path("kernels/channel_scale/op.py").write_text(module)
    printed = shell(use)
    assert "on cpu: passed" in printed and "Winner:" in printed
    x, scale = np.ones((1, 1, 1, 2, 3), "f4"), np.float32([1, 2, 3])
    np.testing.assert_array_equal(bn3dlab.channel_scale(x, scale, layout="NDHWC"), x * scale)


def test_the_readmes_definition_tunes():
    shutil.copytree(ROOT / "tests/operators/kernels", ".", dirs_exist_ok=True)
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    assert "3 of 3 configurations (3 ok)" in python(code.replace("4096", "64"))
