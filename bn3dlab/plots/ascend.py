"""Plots of the AscendC kernel's runs on the emulator. Where several are compared, they come by label."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from bn3dlab.api.tracing import Trace
from bn3dlab.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, figure

_MAX_TILES = 2000
_MAX_LABELS = 130
_PIPES = {"MTE3": GREEN, "V": ORANGE, "MTE2": BLUE}


def tiling(trace: Trace) -> Figure:
    """The tensor as rows of memory, cut into tiles, each with the number of its core."""
    t = trace.tiling
    rows, columns, height, width = t["rows"], t["columns"], t["tile_rows"], t["tile_columns"]
    down, across = -(-rows // height), -(-columns // width)
    count = t["slabs"] * down * across
    shown = min(count, _MAX_TILES)
    title = f"{count} tiles of {height} × {width} on {t['cores']} cores, tiling key {t['tiling_key']}"
    made, ((panel,),) = figure(title + (f" (the first {shown})" if shown < count else ""), height=4.5)
    owners = np.repeat(range(t["cores"]), [t["tiles_per_core"] + (core < t["big_cores"]) for core in range(t["cores"])])
    for index, core in enumerate(owners[:shown]):
        slab, within = divmod(index, down * across)
        row, column = divmod(within, down)[::-1] if t["by_column"] else divmod(within, across)
        x, y = column * width, row * height
        box = Rectangle((x, slab * rows + y), min(width, columns - x), min(height, rows - y))
        box.set(facecolor=COLOURS[core % len(COLOURS)], edgecolor="white", linewidth=0.5, alpha=0.75)
        panel.add_patch(box)
        if count <= _MAX_LABELS and t["slabs"] * down <= 32:
            panel.text(*box.get_center(), str(core), ha="center", va="center", fontsize="small")
    panel.autoscale(tight=True)
    panel.invert_yaxis()
    panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    by_column = {"xlabel": "element of a row that runs through the channels", "ylabel": "row"}
    panel.set(**(by_column if t["by_column"] else {"xlabel": "element of a plane", "ylabel": "plane (n·C + c)"}))
    return made


def ub_budget(traces: Mapping[str, Trace]) -> Figure:
    """What each configuration keeps in a core's local buffer: the tiling's figures named ub_<part>_bytes."""
    made, ((panel,),) = figure("A vector core's local buffer (UB)", height=1.5 + 0.45 * len(traces))
    first = next(iter(traces.values()))
    used = np.zeros(len(traces))
    for colour, part in zip(COLOURS, [key for key in first.tiling if key.startswith("ub_")], strict=False):
        sizes = np.array([trace.tiling[part] / 1024 for trace in traces.values()])
        bars = panel.barh(list(traces), sizes, left=used, color=colour, label=f"{part.split('_')[1]}s")
        used += sizes
    panel.bar_label(bars, [f"{kib:.0f} KiB" for kib in used], padding=3)
    panel.axvline(first.chip.ub_bytes / 1024, color=GREY, linestyle="--", label="available")
    panel.invert_yaxis()
    panel.set_xlabel("KiB")
    made.legend(loc="outside right center", frameon=False)
    return made


def timeline(traces: Mapping[str, Trace], core: int = 0) -> Figure:
    """When each pipe of one core is at work."""
    made, panels = figure(f"The pipes of core {core}", rows=len(traces), height=0.9 + 1.5 * len(traces), sharex=True)
    for (label, trace), (panel,) in zip(traces.items(), panels, strict=True):
        begin = 0.0
        for launch in trace.run.launches:
            for row, (pipe, colour) in enumerate(_PIPES.items()):
                own = [span for span in launch.spans if (span.core, span.pipe) == (core, pipe)]
                bars = [(begin + span.start_us, span.end_us - span.start_us) for span in own]
                panel.broken_barh(bars, (row - 0.35, 0.7), facecolor=colour, edgecolor="white", linewidth=0.4)
            begin += launch.time_us
        panel.set_yticks(range(3), ["MTE3 (store)", "V (compute)", "MTE2 (load)"])
        panel.set_title(f"{label}: {trace.time_us:.1f} µs", loc="left", fontsize="medium")
    panel.set(xlabel="time, µs (modelled)", xlim=(0, None))
    return made


def modelled_times(series: Mapping[str, Mapping[int, Trace]], xlabel: str) -> Figure:
    """One line for each label, in modelled picoseconds an element, as something such as C grows."""
    made, ((panel,),) = figure(f"Modelled time against {xlabel}")
    for colour, (label, traces) in zip(COLOURS, series.items(), strict=False):
        times = [trace.time_us / trace.case.elements * 1e6 for trace in traces.values()]
        panel.plot([*map(str, traces)], times, "o-", color=colour, label=label)
    panel.set(xlabel=xlabel, ylabel="ps an element (modelled)", ylim=(0, None))
    made.legend(loc="outside right center", frameon=False)
    return made
