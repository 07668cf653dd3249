"""Plots of errors."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from bn3dlab.plots.style import COLOURS, GREEN, GREY, PURPLE, RED, figure
from bn3dlab.precision.measures import BIN_EDGES
from bn3dlab.precision.places import MARKS
from bn3dlab.precision.report import Report

_MARK_COLOURS = [GREEN, RED, PURPLE, "black"]


def errors(*verdicts: Report) -> Figure:
    """The share of elements whose error is at least each size: in units, which the gate uses, and in ULP."""
    made, ((in_units, in_ulp),) = figure("Error against float64", columns=2, height=4, sharey=True)
    words = [str(verdict.case).split() for verdict in verdicts]
    shared = [word for word in words[0] if all(word in each for each in words)]
    made.suptitle(f"Error against float64: {' '.join(shared)}")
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
        in_units.text(
            limit,
            0.98,
            f"limit {limit:g} ",
            rotation=90,
            ha="right",
            va="top",
            transform=in_units.get_xaxis_transform(),
        )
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
    made.legend(loc="outside lower center", ncols=2, frameon=False)
    return made


def error_map(report: Report) -> Figure:
    """Each output in memory order, read like a page. A cell shows the worst of its elements."""
    heights = [2.6 if measures.map.rows > 1 else 0.7 for measures in report.outputs.values()]
    height = 0.8 + sum(heights) + 0.6 * len(heights)
    made, axes = figure("Error over position", len(heights), height=height, height_ratios=heights)
    for (name, measures), panel in zip(report.outputs.items(), axes.flat, strict=True):
        grid = measures.map
        cells = {"extent": (0, grid.width, grid.rows, 0), "aspect": "auto", "interpolation": "nearest"}
        share = np.minimum(grid.units / (measures.limit_units or 1), 1)
        shades = panel.imshow(share, cmap="Blues", vmin=0, vmax=1, **cells)
        marks = np.ma.masked_equal(grid.marks, 0)
        panel.imshow(marks, cmap=ListedColormap(_MARK_COLOURS), vmin=0.5, vmax=len(MARKS) + 0.5, **cells)
        panel.set_title(f"{name}: {measures.wrong_elements:,} of {measures.elements:,} wrong", fontsize=10)
        panel.set(xlabel="offset in the row", ylabel=f"row ({grid.width:,} elements each)" if grid.rows > 1 else "")
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        panel.yaxis.set_major_locator(MaxNLocator("auto", integer=True) if grid.rows > 1 else NullLocator())
    made.colorbar(shades, ax=made.axes, label="error / limit", aspect=8 + 2 * sum(heights))
    patches = [Patch(color=colour, label=label) for colour, label in zip(_MARK_COLOURS, MARKS, strict=True)]
    made.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    return made
