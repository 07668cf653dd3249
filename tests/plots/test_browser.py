"""The error explorer in JupyterLab, in a real browser."""

import shutil
import socket
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from support import ROOT, need

MINUTE = 60_000


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The address of the explorer, on a server of this test's own."""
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


def test_a_widget_changes_the_plot(lab):
    need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 2000})
        page.goto(lab)
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached(timeout=MINUTE)
        page.locator(".jp-Cell", has_text="In JupyterLab, each change").first.click()
        for _ in range(2):  # to the cell after the explorer's
            page.keyboard.press("j")
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_role("menuitem", name="Run All Above Selected Cell").click()

        plot = page.locator("img.widget-image").first
        expect(plot).to_be_visible(timeout=2 * MINUTE)
        before = plot.screenshot()
        source = plot.get_attribute("src")
        page.get_by_label("dtype").select_option("bf16")
        expect(page.locator(".widget-html pre", has_text="bf16 NCDHW").first).to_be_visible(timeout=MINUTE)
        expect(plot).not_to_have_attribute("src", source, timeout=MINUTE)
        assert plot.screenshot() != before
        page.screenshot(path="explorer.png")
