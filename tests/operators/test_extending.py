"""Follows docs/extending.md on a scratch copy."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT, edit


def test_the_page_works_as_written(monkeypatch):
    for folder in ("bn3dlab", "kernels"):
        shutil.copytree(ROOT / folder, folder)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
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
    Path("bn3dlab/operators/channel_scale.py").write_text(module)
    edit(Path("bn3dlab/operators/__init__.py"), "_MODULES = (\n", '_MODULES = (\n"channel_scale",\n')
    printed = shell(use)
    assert "on cpu: passed" in printed and "Winner:" in printed
