"""The error explorer in JupyterLab, in a real browser."""

import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import BN, ROOT, chain, need

import bn3dlab

MINUTE = 60_000
pytestmark = pytest.mark.slow


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The address of the explorer, on a server of this test's own."""
    need("chromium")
    shutil.copy(ROOT / "notebooks/error_explorer.ipynb", tmp_path)
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / ".jupyter"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--IdentityProvider.token=test"]
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options, *offline, "--LabApp.extension_manager=readonly"]
    )
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/error_explorer.ipynb?token=test"
    finally:
        server.terminate()
        server.wait()


def test_the_widgets_drive_the_verdict(lab):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 3400})
        page.goto(lab)
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached(timeout=MINUTE)
        page.locator(".jp-Cell", has_text="In JupyterLab, each change").first.click()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator('.lm-Menu-item[data-command="runmenu:run-all"]').click()
        verdict, plots = page.locator(".bn3dlab-verdict"), page.locator("img.bn3dlab-plot")

        def shows(word, text):
            expect(verdict).to_contain_text(re.compile(f"^{word}.*{text}", re.DOTALL), timeout=2 * MINUTE)
            return verdict.evaluate("box => getComputedStyle(box).borderLeftColor")

        def enter(name, text):
            page.get_by_label(name, exact=True).fill(text)
            page.get_by_label(name, exact=True).press("Enter")

        green = shows("PASSED", "seeded inputs.*fp32 NCDHW chain full epsilon=0.0001 on cpu")
        source = plots.first.get_attribute("src")
        page.get_by_label("dtype").select_option("bf16")
        shows("PASSED", "bf16 NCDHW")
        expect(plots.first).not_to_have_attribute("src", source)

        inputs = bn3dlab.make_inputs(BN, shape=(2, 3, 2, 4, 5), layout="NDHWC", epsilon=0.01)
        y = chain(inputs, "NDHWC", 0.01)
        np.savez("dump.npz", **inputs, y=y, layout="NDHWC", epsilon=0.01)
        enter("tensors", "dump.npz")
        shows("PASSED", "from dump.npz.*fp32 NDHWC.*epsilon is 0.01, from the dump")

        np.savez("dump.npz", **inputs, y=y * np.nan, layout="NDHWC", epsilon=0.01)
        shows("The dump has changed", "")
        expect(plots).to_have_count(0)
        page.get_by_role("button", name="Check again").click()
        assert shows("FAILED", "240 of 240 elements wrong.*are NaN") != green
        expect(plots).to_have_count(5)
        page.screenshot(path="explorer.png")

        page.get_by_text("Experiments", exact=True).click()
        expect(page.get_by_text("Each row is a wrong result in fp32")).to_be_visible(timeout=MINUTE)
        enter("tensors", "missing.npz")
        shows("Error", "missing.npz")
        expect(plots).to_have_count(0)

        Path("mine.asc").write_text("template <int N> void kernel() {}")
        page.goto(lab.replace("error_explorer.ipynb", "mine.asc"))
        editor = page.locator(".jp-FileEditor .cm-content")
        expect(editor).to_have_attribute("data-language", "cpp", timeout=MINUTE)
