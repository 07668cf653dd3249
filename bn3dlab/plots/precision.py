"""Plots errors: how large they are, where they lie, and where they come from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from bn3dlab.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, PURPLE, RED, figure, note
from bn3dlab.precision.comparison import CLASSES
from bn3dlab.precision.measures import BIN_EDGES, CONDITION_EDGES, RELATIVE_EDGES
from bn3dlab.precision.places import MARKS
from bn3dlab.precision.report import NO_STEP, Report

_MARK_COLOURS = [GREEN, RED, PURPLE, "#8000C0"]


def errors(*verdicts: Report) -> Figure:
    """Plots the share of elements whose error is at least each size: in units, which the gate uses, and in ULP."""
    if not (verdicts := tuple(verdict for verdict in verdicts if verdict.outputs)):
        return note("No value was judged, so there are no errors to plot.")
    fig, ((in_units, in_ulp),) = figure("Error against the reference", columns=2, height=4, sharey=True)
    words = [str(verdict.case).split() for verdict in verdicts]
    shared = [word for word in words[0] if all(word in each for each in words)]
    fig.suptitle(f"Error against the reference: {' '.join(shared)}")
    results = [
        (" ".join([*(word for word in own if word not in shared), name]), measured)
        for verdict, own in zip(verdicts, words, strict=True)
        for name, measured in verdict.outputs.items()
    ]
    for n, (label, measured) in enumerate(results):
        colour = COLOURS[n % len(COLOURS)]
        for panel, counts in [(in_units, measured.units_histogram), (in_ulp, measured.ulp_histogram)]:
            beyond = (np.cumsum(counts[::-1])[::-1] / measured.elements)[1:]
            name = f"{label}: at most {measured.max_units:.3g} units" if panel is in_units else None
            panel.plot(BIN_EDGES[1:-1], np.where(beyond > 0, beyond, np.nan), color=colour, label=name)
            if measured.wrong_class:
                name = f"{label}: {measured.wrong_class:,} wrong by NaN or Inf" if panel is in_units else None
                panel.axhline(measured.wrong_class / measured.elements, color=colour, linestyle=":", label=name)
    for limit in {measured.limit_units for _, measured in results} - {0}:
        in_units.axvline(limit, color=GREY, linestyle="--")
        top = in_units.get_xaxis_transform()
        in_units.text(limit, 0.98, f"limit {limit:g} ", rotation=90, ha="right", va="top", transform=top)
    if not any(measured.max_units or measured.wrong_class for _, measured in results):
        in_units.text(0.05, 0.5, "Every element is within half an ULP.", transform=in_units.transAxes)
    # The limits are set by hand, since a result that is exact or all NaN leaves a log axis nothing to go by.
    in_units.set_ylim(0.5 / max(measured.elements for _, measured in results), 2)
    for panel, largest in [
        (in_units, max(max(measured.max_units, measured.limit_units) for _, measured in results)),
        (in_ulp, max(measured.max_ulp for _, measured in results)),
    ]:
        panel.set_xlim(BIN_EDGES[1], 4 * np.clip(largest, 1, BIN_EDGES[-2] / 4))
    in_units.set(xscale="log", yscale="log", xlabel="error in units, beyond half an ULP")
    in_units.set_ylabel("share of elements at or above")
    in_ulp.set(xscale="log", xlabel="error in ULP of the output")
    fig.legend(loc="outside lower center", ncols=2, frameon=False)
    return fig


def error_map(report: Report) -> Figure:
    """Plots each output's errors in memory order, read like a page. A cell shows the worst of its elements."""
    heights = [2.6 if measures.map.rows > 1 else 0.7 for measures in report.outputs.values()]
    height = 0.8 + sum(heights) + 0.6 * len(heights)
    fig, axes = figure("Error over position", len(heights), height=height, height_ratios=heights)
    for (name, measures), panel in zip(report.outputs.items(), axes.flat, strict=True):
        grid = measures.map
        cells = {"extent": (0, grid.width, grid.rows, 0), "aspect": "auto", "interpolation": "nearest"}
        share = np.minimum(grid.units / (measures.limit_units or 1), 1)
        shades = panel.imshow(share, cmap="Blues", vmin=0, vmax=1, **cells)
        marks = np.ma.masked_equal(grid.marks, 0)
        panel.imshow(marks, cmap=ListedColormap(_MARK_COLOURS), vmin=0.5, vmax=len(MARKS) + 0.5, **cells)
        panel.spines[["left", "bottom"]].set_position(("outward", 4))  # a lost tail lies along the edge
        panel.set_title(f"{name}: {measures.wrong_elements:,} of {measures.elements:,} wrong", fontsize=10)
        panel.set(xlabel="offset in the row", ylabel=f"row ({grid.width:,} elements each)" if grid.rows > 1 else "")
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        panel.yaxis.set_major_locator(MaxNLocator("auto", integer=True) if grid.rows > 1 else NullLocator())
    fig.colorbar(shades, ax=fig.axes, label="error / limit", aspect=8 + 2 * sum(heights))
    patches = [Patch(color=colour, label=label) for colour, label in zip(_MARK_COLOURS, MARKS, strict=True)]
    fig.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    return fig


def _panels(title: str, names: Sequence[str], **options: Any) -> tuple[Figure, Iterator[tuple[str, Any]]]:
    fig, axes = figure(title, columns=len(names), **options)
    return fig, zip(names, axes.flat, strict=False)


def error_by_channel(report: Report) -> Figure:
    """Plots each channel's largest error. A few that stand out point to their parameters; a period, to the tiling."""
    names = [name for name, measures in report.outputs.items() if measures.axis is not None]
    if not names:
        return note("No output has an axis of channels.")
    fig, panels = _panels("Largest error in each channel", names, height=3, sharey=True)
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
    fig.axes[0].set(ylabel="units, beyond half an ULP")
    fig.axes[0].set_ylim(-0.1, 4 * max(fig.axes[0].get_ylim()[1], 1))
    return fig


def error_against_conditioning(report: Report) -> Figure:
    """Plots relative error against conditioning. Rounding lies under the dashed line, and a bug above it."""
    fig, panels = _panels("Relative error against conditioning", list(report.outputs), sharey=True)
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
        elif not measures.conditioning.any():
            name += "\nno element has a relative error"
        panel.set(title=name, xscale="log", yscale="log", ylim=RELATIVE_EDGES[[0, -1]], xlabel="condition number")
    fig.axes[0].set(ylabel="relative error")
    fig.axes[0].legend(frameon=False, loc="lower right")
    fig.colorbar(cells, ax=fig.axes, label="elements")
    return fig


def step_shares(report: Report) -> Figure:
    """Plots each step's share of the final error in plain fp32, and the elements in which it overflows first."""
    if not report.steps:
        return note(f"{report.case.operator} declares no steps.")
    heights = [max(len(origins), 3) for origins in report.steps.values()]
    title = "Where the error of the plain fp32 steps comes from"
    height = 0.5 + 0.8 * len(heights) + 0.3 * sum(heights)
    fig, axes = figure(title, len(heights), height=height, height_ratios=heights)
    for (name, origins), panel in zip(report.steps.items(), axes.flat, strict=False):
        if not report.outputs[name].only_fp32_overflows:
            panel.text(0.5, 0.5, f"{name}: {NO_STEP}", ha="center")
            panel.set_axis_off()
            continue
        overflows = report.outputs[name].first_overflows
        labels = [f"{origin.step}: {origin.meaning}" if origin.meaning else origin.step for origin in origins]
        bars = panel.barh(labels, [origin.share for origin in origins], color=BLUE)
        lost = [f", overflows first in {overflows[o.step]:,} elements" if overflows[o.step] else "" for o in origins]
        panel.bar_label(bars, [f"{o.share:.0%}{text}" for o, text in zip(origins, lost, strict=True)], padding=3)
        panel.set(title=name, xlabel="share of an element's error, on average", xlim=(0, 1.15))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.invert_yaxis()
    return fig


def speed_against_error(frame: pd.DataFrame) -> Figure:
    """Plots the table of `experiments.speed_and_error`."""
    fig, ((panel,),) = figure("Speed against error", height=3)
    for row in frame.itertuples():
        panel.plot(row.time_us, row.max_units, "o", markersize=9, alpha=0.7, label=row.choice)
    fig.legend(loc="outside right center", frameon=False)
    panel.set(xlabel=f"µs per call ({frame.time_source[0]})", ylabel="largest error in units")
    panel.set(xlim=(0, 1.15 * frame.time_us.max()), ylim=(0, 1.2 * max(frame.max_units.max(), 1)))
    return fig


def class_tables(reports: Mapping[str, Report], output: str | None = None) -> Figure:
    """Plots each result's classes against float64's. Mismatches are off the diagonal; titles omit the excused."""
    fig, panels = _panels("Classes against the reference", list(reports), height=3.6, sharey=True)
    for label, panel in panels:
        output = output or next(iter(reports[label].outputs))
        measures = reports[label].outputs[output]
        kinds = np.where(measures.confusion > 0, 2 - np.eye(4), 0)
        panel.imshow(kinds, cmap=ListedColormap(["white", BLUE, ORANGE]), vmin=0, vmax=2, alpha=0.35)
        for (row, column), count in np.ndenumerate(measures.confusion):
            panel.text(column, row, f"{count:,}", ha="center", va="center", fontsize=9)
        panel.set(xticks=range(4), xticklabels=CLASSES, yticks=range(4), yticklabels=CLASSES, xlabel=output)
        panel.set_title(f"{label}: {measures.wrong_class:,} wrong")
    fig.axes[0].set(ylabel="reference")
    return fig


def standards(frame: pd.DataFrame) -> Figure:
    """Plots the table of `experiments.standards_table`."""
    passed = frame.select_dtypes(bool)
    fig, ((panel,),) = figure("What each standard lets through", height=1 + 0.27 * len(frame))
    misjudged = passed.to_numpy() != (np.arange(len(frame)) == 0)[:, None]  # only the first row is right
    panel.imshow(misjudged, cmap=ListedColormap(["white", ORANGE]), vmin=0, vmax=1, alpha=0.5, aspect="auto")
    for (row, column), ok in np.ndenumerate(passed.to_numpy()):
        panel.text(column, row, "passes" if ok else "rejects", ha="center", va="center", fontsize=9)
    panel.set(xticks=range(passed.shape[1]), xticklabels=passed.columns, yticks=range(len(frame)))
    panel.set(yticklabels=frame.index)
    panel.xaxis.tick_top()
    return fig


def summation_growth(frame: pd.DataFrame) -> Figure:
    """Plots the table of `experiments.summation_growth`."""
    fig, ((panel,),) = figure(f"Error of {frame.attrs['output']} by the way of summing")
    for way in frame.columns:
        panel.plot(frame[way], "o-", label=way)
    panel.axhline(frame.attrs["limit"], color=GREY, linestyle="--", label="limit")
    panel.set_yscale("symlog", linthresh=1)
    largest = max(frame.max().max(), frame.attrs["limit"])
    panel.set(xscale="log", xlabel="rows", ylabel="largest error in units", ylim=(-0.1, 3 * largest))
    fig.legend(loc="outside right center", frameon=False)
    return fig


def merge_spread(frame: pd.DataFrame) -> Figure:
    """Plots the table of `experiments.merge_spread`. A bar spans one channel's results over the runs."""
    title = f"{frame.attrs['output']} in {frame.run.nunique()} emulated runs, each with the cores in another order"
    fig, panels = _panels(title, list(frame["merge"].unique()), height=3.2, sharey=True)
    for merge, panel in panels:
        runs = frame[frame["merge"] == merge].pivot(index="run", columns="channel", values="error_units")
        panel.vlines(runs.columns, runs.min(), runs.max(), color=ORANGE)
        panel.plot(runs.median(), ".", color=BLUE)
        panel.set(title=f"{merge}: {len(runs.drop_duplicates())} distinct", xlabel="channel")
    fig.axes[0].set(ylabel="error in units")
    return fig


def losses(curves: Mapping[str, Sequence[float]]) -> Figure:
    """Plots two loss curves, and the gap between them."""
    (first, a), (second, b) = curves.items()
    fig, ((together, apart),) = figure("The same training with either layer", columns=2)
    together.plot(a, color=ORANGE, linewidth=3, label=first)
    together.plot(b, color=BLUE, linewidth=1, label=second)
    together.set(xlabel="step", ylabel="loss")
    together.legend(frameon=False)
    apart.plot(abs(np.subtract(a, b)), ".", color=GREY)
    apart.set_yscale("symlog", linthresh=1e-8)
    apart.set(xlabel="step", ylabel="difference between the losses", ylim=(0, 1))
    return fig
