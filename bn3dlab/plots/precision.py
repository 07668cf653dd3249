"""Plots of where errors lie and where they come from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bn3dlab.plots.style import BLUE, COLOURS, GREY, ORANGE, RED, figure
from bn3dlab.precision.comparison import CLASSES
from bn3dlab.precision.measures import CONDITION_EDGES, RELATIVE_EDGES
from bn3dlab.precision.report import NO_STEP, Report


def _panels(title: str, names: Sequence[str], **options: Any) -> tuple[Figure, Iterator[tuple[str, Any]]]:
    made, axes = figure(title, columns=max(len(names), 1), **options)
    return made, zip(names, axes.flat, strict=False)


def error_by_channel(report: Report) -> Figure:
    """A few channels that stand out point to their parameters; a period points to the tiling."""
    names = [name for name, measures in report.outputs.items() if measures.channel_axis is not None]
    made, panels = _panels("Largest error in each channel", names, height=3, sharey=True)
    for name, panel in panels:
        measures = report.outputs[name]
        panel.plot(np.minimum(measures.channel_units, 1e12), ".", color=BLUE)
        if (lost := np.flatnonzero(measures.channel_wrong_class)).size:
            top = panel.get_xaxis_transform()
            panel.plot(lost, np.full(lost.size, 0.96), "x", color=RED, transform=top, label="wrong by NaN or Inf")
            panel.legend(loc="center right")
        panel.axhline(measures.limit_units, color=GREY, linestyle="--")
        panel.set(title=f"{name} (limit {measures.limit_units:g})", xlabel="channel")
        panel.set_yscale("symlog", linthresh=1)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    made.axes[0].set(ylabel="units, beyond half an ULP")
    made.axes[0].set_ylim(-0.1, 4 * max(made.axes[0].get_ylim()[1], 1))
    return made


def error_against_conditioning(report: Report) -> Figure:
    """Rounding lies under the dashed line, however large the relative error. A bug lies above it."""
    made, panels = _panels("Relative error against conditioning", list(report.outputs), sharey=True)
    scale = LogNorm(1, max(10, *(measures.conditioning.max() for measures in report.outputs.values())))
    for name, panel in panels:
        measures = report.outputs[name]
        counts = np.ma.masked_equal(measures.conditioning.T, 0)
        cells = panel.pcolormesh(CONDITION_EDGES, RELATIVE_EDGES, counts, norm=scale, cmap="viridis")
        limit = CONDITION_EDGES * measures.limit_units * 2.0**-24 + measures.half_ulp
        panel.plot(CONDITION_EDGES, limit, color=RED, linestyle="--", label="limit")
        if measures.wrong_class:
            panel.axhspan(*RELATIVE_EDGES[[-3, -1]], color=RED, alpha=0.3)
            name += f"\n{measures.wrong_class:,} wrong by NaN or Inf"
        panel.set(title=name, xscale="log", yscale="log", ylim=RELATIVE_EDGES[[0, -1]], xlabel="condition number")
    made.axes[0].set(ylabel="relative error")
    made.axes[0].legend(frameon=False, loc="lower right")
    made.colorbar(cells, ax=made.axes, label="elements")
    return made


def step_shares(report: Report) -> Figure:
    """Each step's share of the final error in plain fp32, and the elements in which it is the first to overflow."""
    heights = [max(len(origins), 3) for origins in report.steps.values()] or [3]
    title = "Where the error of the plain fp32 steps comes from"
    made, axes = figure(
        title, len(heights), height=0.5 + 0.8 * len(heights) + 0.3 * sum(heights), height_ratios=heights
    )
    if not report.steps:
        made.axes[0].text(0.5, 0.5, f"{report.case.operator} declares no steps.", ha="center")
        made.axes[0].set_axis_off()
    for (name, origins), panel in zip(report.steps.items(), axes.flat, strict=False):
        if not report.outputs[name].only_fp32_overflows:
            panel.text(0.5, 0.5, f"{name}: {NO_STEP}", ha="center")
            panel.set_axis_off()
            continue
        overflows = report.outputs[name].first_overflows
        labels = [f"{origin.step}: {origin.meaning}" if origin.meaning else origin.step for origin in origins]
        bars = panel.barh(labels, [origin.share for origin in origins], color=BLUE)
        lost = [f", first overflow in {overflows[o.step]:,}" if overflows[o.step] else "" for o in origins]
        panel.bar_label(bars, [f"{o.share:.0%}{text}" for o, text in zip(origins, lost, strict=True)], padding=3)
        panel.set(title=name, xlabel="share of an element's error, on average", xlim=(0, 1.15))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.invert_yaxis()
    return made


def speed_against_error(frame: pd.DataFrame) -> Figure:
    """Of `experiments.speed_and_error`."""
    made, ((panel,),) = figure("Speed against error", height=3)
    for colour, row in zip(COLOURS, frame.itertuples(), strict=False):
        panel.plot(row.time_us, row.max_units, "o", color=colour, markersize=9)
        panel.annotate(row.choice, (row.time_us, row.max_units), (0, 8), textcoords="offset points", ha="center")
    panel.set(xlabel=f"µs a call ({frame.time_source[0]})", ylabel="largest error in units")
    panel.set(xlim=(0, 1.15 * frame.time_us.max()), ylim=(0, 1.2 * max(frame.max_units.max(), 1)))
    return made


def class_tables(reports: Mapping[str, Report], output: str | None = None) -> Figure:
    """Each result's classes against float64's. Mismatches are off the diagonal; the titles leave out the excused."""
    made, panels = _panels("Classes against float64", list(reports), height=3.6, sharey=True)
    for label, panel in panels:
        output = output or next(iter(reports[label].outputs))
        measures = reports[label].outputs[output]
        kinds = np.where(measures.confusion > 0, 2 - np.eye(4), 0)
        panel.imshow(kinds, cmap=ListedColormap(["white", BLUE, ORANGE]), vmin=0, vmax=2, alpha=0.35)
        for (row, column), count in np.ndenumerate(measures.confusion):
            panel.text(column, row, f"{count:,}", ha="center", va="center", fontsize=9)
        panel.set(xticks=range(4), xticklabels=CLASSES, yticks=range(4), yticklabels=CLASSES, xlabel=output)
        panel.set_title(f"{label}: {measures.wrong_class:,} wrong")
    made.axes[0].set(ylabel="float64")
    return made


def standards(frame: pd.DataFrame) -> Figure:
    """Of `experiments.standards_table`."""
    passed = frame.select_dtypes(bool)
    made, ((panel,),) = figure("What each standard lets through", height=1 + 0.27 * len(frame))
    misjudged = passed.to_numpy() != (np.arange(len(frame)) == 0)[:, None]  # only the first row is right
    panel.imshow(misjudged, cmap=ListedColormap(["white", ORANGE]), vmin=0, vmax=1, alpha=0.5, aspect="auto")
    for (row, column), ok in np.ndenumerate(passed.to_numpy()):
        panel.text(column, row, "passes" if ok else "rejects", ha="center", va="center", fontsize=9)
    panel.set(xticks=range(passed.shape[1]), xticklabels=passed.columns, yticks=range(len(frame)))
    panel.set(yticklabels=frame.index)
    panel.xaxis.tick_top()
    return made


def summation_growth(frame: pd.DataFrame) -> Figure:
    """Of `experiments.summation_growth`."""
    made, ((panel,),) = figure(f"Error of {frame.attrs['output']} by the way of summing")
    for colour, way in zip(COLOURS, frame.columns, strict=True):
        panel.plot(frame[way], "o-", color=colour, label=way)
    panel.axhline(frame.attrs["limit"], color=GREY, linestyle="--", label="limit")
    panel.set_yscale("symlog", linthresh=1)
    panel.set(
        xscale="log",
        xlabel="rows",
        ylabel="largest error in units",
        ylim=(-0.1, 3 * max(frame.max().max(), frame.attrs["limit"])),
    )
    made.legend(loc="outside right center", frameon=False)
    return made


def merge_spread(frame: pd.DataFrame) -> Figure:
    """Of `experiments.merge_spread`. A bar spans one channel's results over the runs."""
    title = f"{frame.attrs['output']} in {frame.run.nunique()} emulated runs, each with the cores in another order"
    made, panels = _panels(title, list(frame["merge"].unique()), height=3.2, sharey=True)
    for merge, panel in panels:
        runs = frame[frame["merge"] == merge].pivot(index="run", columns="channel", values="error_units")
        panel.vlines(runs.columns, runs.min(), runs.max(), color=ORANGE)
        panel.plot(runs.median(), ".", color=BLUE)
        panel.set(title=f"{merge}: {len(runs.drop_duplicates())} distinct", xlabel="channel")
    made.axes[0].set(ylabel="error in units")
    return made
