"""The error explorer's widgets without a browser, and its plots."""

import asyncio
from pathlib import Path

import numpy as np
import own_kernels
import pytest
from norm_support import BACKWARD
from support import BN, ROOT, chain, cli

import bn3dlab
from bn3dlab import plots
from bn3dlab.plots import widgets

SHAPE = (2, 3, 2, 4, 5)


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes far longer than checking."""
    monkeypatch.setattr(widgets, "_result_sections", lambda report: ())


def save_dump(**changes):
    inputs = bn3dlab.make_inputs(BN, shape=SHAPE, layout="NDHWC", epsilon=0.01)
    np.savez("dump.npz", **{**inputs, "y": chain(inputs, "NDHWC", 0.01), **changes}, layout="NDHWC", epsilon=0.01)


@pytest.mark.usefixtures("no_pictures")
def test_only_what_the_user_sets_overrides_a_dump():
    save_dump()
    explorer = plots.explorer(bn3dlab.check(BN, shape=(1, 2, 1, 4, 4), dtype="bf16"))
    explorer.controls["tensors"].value = "dump.npz"
    assert explorer.report.passed and explorer.report.case.options["epsilon"] == 0.01
    assert explorer.controls["epsilon"].placeholder == "0.01"
    explorer.controls["epsilon"].value = "1e-4"
    assert "FAILED" in explorer.message.value
    explorer.controls["epsilon"].value = "<b>"
    assert explorer.report is None and "must be a number, not &#x27;&lt;b&gt;" in explorer.message.value
    explorer.controls["epsilon"].value = ""
    assert "PASSED" in explorer.message.value
    explorer.controls["tensors"].value = ""
    assert explorer.report.backend == "cpu" and not explorer.controls["layout"].value
    explorer.controls["shape"].value = "2,5,4,15,17"
    explorer.controls["layout"].value = "NDHWC"
    assert explorer.report.case.shape == (2, 4, 15, 17, 5)
    explorer.controls["shape"].value = ""
    assert (explorer.report.case.shape, explorer.report.case.channels) == ((16, 2, 7, 7, 512), 512)
    explorer.controls["distribution"].value = "a dump"
    assert explorer.report is None and "No dump yet" in explorer.message.value


@pytest.mark.usefixtures("no_pictures")
def test_a_changed_dump_withdraws_its_own_result_and_no_other(monkeypatch):
    monkeypatch.setattr(widgets, "_WATCH_SECONDS", 0.001)

    async def session():
        save_dump()
        explorer = plots.explorer(bn3dlab.check(BN, tensors="dump.npz"), tensors="dump.npz")
        await asyncio.sleep(0.02)
        assert explorer.report.passed
        save_dump(y=np.zeros(SHAPE, np.float32))
        await asyncio.sleep(0.02)
        assert explorer.report is None and "The dump has changed" in explorer.message.value
        explorer.again.click()
        assert ">FAILED<" in explorer.message.value
        explorer.controls["distribution"].value = "ordinary"
        save_dump()
        await asyncio.sleep(0.02)
        assert explorer.report.passed

    asyncio.run(session())


@pytest.mark.usefixtures("no_pictures")
def test_another_operator_starts_from_its_defaults():
    explorer = plots.explorer(bn3dlab.check(BACKWARD, shape=(8, 16), distribution="extremes"))
    assert explorer.report.asked["distribution"] == "extremes"
    explorer.controls["operator"].value = BN
    assert explorer.report.case.options["repair"] == "full"


@pytest.mark.usefixtures("no_pictures")
def test_a_kernel_object_with_a_finding_and_an_exception(monkeypatch):
    kernel = own_kernels.kernel("row_scale", "kMissingFlag")
    with pytest.raises(bn3dlab.HazardError) as caught:
        bn3dlab.check(kernel, shape=own_kernels.SHAPE, backend="sim")
    explorer = plots.explorer(caught.value.report)
    assert {"row_scale", BN} <= set(explorer.controls["operator"].options)
    assert explorer.report.findings and ">FAILED<" in explorer.message.value and "race" in explorer.message.value
    monkeypatch.setattr(kernel, "case", lambda *_, **__: 1 / 0)
    explorer.again.click()
    assert explorer.report is None and "ZeroDivisionError" in explorer.message.value


@pytest.mark.usefixtures("no_pictures")
def test_an_unjudged_kernel_is_neither_passed_nor_failed():
    kernel = own_kernels.kernel("row_scale")
    kernel.unproven = "It has no <golden>."
    verdict = plots.verdict_of(kernel, shape=own_kernels.SHAPE)
    assert not verdict.passed and verdict.headline.startswith("NOT JUDGED")
    explorer = plots.explorer(verdict)
    assert ">NOT JUDGED<" in explorer.message.value and "&lt;golden&gt;" in explorer.message.value


@pytest.mark.usefixtures("no_pictures")
def test_a_typed_testcase_replaces_the_shape():
    row_gain = bn3dlab.Project("row_gain", ROOT / "tests/projects/repository/norm/row_gain")
    explorer = plots.explorer(bn3dlab.check(row_gain, shape=(64, 8)))
    explorer.controls["testcase"].value = "plain"
    assert explorer.report.case == row_gain.case(None, testcase="plain") != row_gain.case((64, 8))


def test_the_map_draws_nan_and_inf_where_they_are():
    inputs = bn3dlab.make_inputs(BN, shape=SHAPE)
    y = chain(inputs)
    y.reshape(6, 40)[[1, 2, 4], [7, 0, 39]] = np.nan, np.inf, 99
    report = bn3dlab.check(BN, tensors={**inputs, "y": y})
    marks = plots.error_map(report).axes[0].images[1].get_array()
    assert {at: mark for at, mark in np.ndenumerate(marks.filled(0)) if mark} == {(1, 7): 4, (2, 0): 3, (4, 39): 2}
    in_units = plots.errors(report).axes[0]
    assert in_units.get_xlim()[1] > report.outputs["y"].max_units > 1e6
    (steps,) = plots.step_shares(report).axes
    assert not steps.patches and "No step is to blame" in steps.texts[0].get_text()


def test_steps_and_their_overflows_are_explained():
    report = bn3dlab.check(BACKWARD, shape=(37, 520), distribution="extremes")
    assert not report.passed and "overflow the formula's own steps, first at" in report.conclusion
    assert "w: g·u·weight" in [label.get_text() for label in plots.step_shares(report).axes[1].get_yticklabels()]


def test_no_series_is_left_out_for_want_of_a_colour():
    trace = bn3dlab.trace(BN, shape=SHAPE)
    (panel,) = plots.modelled_times({label: {3: trace} for label in "abcdefg"}, "C").axes
    assert len(panel.lines) == 7
    picture = plots.tiling(bn3dlab.trace(BN, shape=(1, 8, 1, 64, 64), config={"cores": 8})).axes[0].images[0]
    assert len(np.unique(picture.get_array()[..., :3].reshape(-1, 3), axis=0)) == 8


def test_a_headless_run_draws_all_of_a_failed_dump():
    save_dump(y=np.full(SHAPE, np.nan, np.float32))
    cli("run", "error_explorer", "-p", "tensors", Path("dump.npz").resolve())
    (page,) = (file.read_text() for file in Path("tuning_results/reports").glob("*/error_explorer.html"))
    assert ">FAILED<" in page and "<h3>The whole report" in page and "Not drawn" not in page
    assert page.count('src="data:image/png') == 6
