"""Plots of the AscendC kernel's runs on the emulator. Where several are compared, they come by label."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bn3dlab.bottleneck.tracer import Trace
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.core.text import counted
from bn3dlab.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, RED, figure

_PIXELS = 1000
_MAX_LABELS = 130
_PIPES = {"MTE3": GREEN, "V": ORANGE, "MTE2": BLUE}


def _require_timeline(trace: Trace) -> None:
    if not trace.owners:
        raise InputError("This plot needs a trace with a timeline.")


def tiling(trace: Trace, output: str | None = None) -> Figure:
    """An output as rows of memory, cut into the tiles that the cores stored, each with the number of its core."""
    _require_timeline(trace)
    if output is not None and output not in trace.owners:
        raise unknown("output", output, trace.owners)
    output = output or max(trace.owners, key=lambda name: math.prod(trace.owners[name][0]))
    shape, owner = trace.owners[output]
    size = math.prod(shape)
    columns = trace.tiling.get("columns", 0) if shape == trace.case.shape else 0
    columns = columns or (shape[-1] if shape else 1)
    rows = -(-size // columns)
    down, across = (np.linspace(0, n, min(n, _PIXELS), endpoint=False).astype(np.int64) for n in (rows, columns))
    tiles = owner.tile_at(down[:, None] * columns + across)
    key = f", tiling key {trace.tiling['tiling_key']}" if "tiling_key" in trace.tiling else ""
    title = f"{output}: {counted(len(owner.cores), 'tile')} on {counted(len(set(owner.cores)), 'core')}{key}"
    made, ((panel,),) = figure(title + (" (white: no copy stores it)" if (tiles < 0).any() else ""), height=4.5)
    cores = np.append(owner.cores, 0)[tiles]
    picture = to_rgba_array(COLOURS)[cores % len(COLOURS)]
    picture[..., 3] = np.where(tiles < 0, 0, np.where(tiles % 2, 0.85, 0.6))  # neighbours of one core differ in shade
    panel.imshow(picture, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest")
    for tile in np.unique(tiles[tiles >= 0]) if len(owner.cores) <= _MAX_LABELS else ():
        ys, xs = np.nonzero(tiles == tile)
        if np.ptp(ys) + 1 >= len(down) / 32 and np.ptp(xs) + 1 >= len(across) / 40:
            centre = (xs.mean() + 0.5) * columns / len(across), (ys.mean() + 0.5) * rows / len(down)
            panel.text(*centre, str(owner.cores[tile]), ha="center", va="center", fontsize="small")
    panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set(xlabel="element of a row", ylabel=f"row of {columns:,} elements")
    return made


def _ub_parts(trace: Trace) -> dict[str, int]:
    """The tiling's figures named ub_<part>_bytes. Without any, what each line of the fullest launch allocates."""
    if described := {f"{key.split('_')[1]}s": size for key, size in trace.tiling.items() if key.startswith("ub_")}:
        return described
    _require_timeline(trace)
    parts: Counter[str] = Counter()
    for line, size in max(
        (launch.buffers for launch in trace.run.launches), key=lambda own: sum(size for _, size in own), default=()
    ):
        parts[f"line {line}"] += size
    return parts or {"nothing": 0}


def ub_budget(traces: Mapping[str, Trace]) -> Figure:
    """What each configuration keeps in a core's local buffer."""
    made, ((panel,),) = figure("A vector core's local buffer (UB)", height=1.8 + 0.45 * len(traces))
    first, parts = next(iter(traces.values())), [*map(_ub_parts, traces.values())]
    used = np.zeros(len(traces))
    for colour, part in zip(itertools.cycle(COLOURS), dict.fromkeys(name for own in parts for name in own)):
        sizes = np.array([own.get(part, 0) / 1024 for own in parts])
        bars = panel.barh(list(traces), sizes, left=used, color=colour, label=part)
        used += sizes
    panel.bar_label(bars, [f"{kib:.0f} KiB" for kib in used], padding=3)
    panel.axvline(first.chip.ub_bytes / 1024, color=GREY, linestyle="--", label="available")
    panel.invert_yaxis()
    panel.set_xlabel("KiB")
    made.legend(loc="outside right center", frameon=False)
    return made


def not_valid(traces: Iterable[Trace]) -> str:
    """A race is fast, since it skips a wait. So no time is shown without them."""
    places = {f"{f.kind} at {Path(f.file).name}:{f.line}": None for trace in traces for f in trace.findings}
    more = ", ..." if len(places) > 2 else ""
    return f"  NOT VALID: {', '.join(list(places)[:2])}{more}" if places else ""


def timeline(traces: Mapping[str, Trace], core: int = 0) -> Figure:
    """When each pipe of one core is at work."""
    made, panels = figure(f"The pipes of core {core}", rows=len(traces), height=0.9 + 1.5 * len(traces), sharex=True)
    for (label, trace), (panel,) in zip(traces.items(), panels, strict=True):
        begin = 0.0
        for launch in trace.run.launches:
            for row, (pipe, colour) in enumerate(_PIPES.items()):
                own = [span for span in launch.spans if (span.core, span.pipe) == (core, pipe)]
                bars = [(begin + span.start_us, span.end_us - span.start_us) for span in own]
                edge = 0.4 if len(bars) <= _MAX_LABELS else 0  # many edges would leave nothing of the colour
                panel.broken_barh(bars, (row - 0.35, 0.7), facecolor=colour, edgecolor="white", linewidth=edge)
            begin += launch.time_us
        panel.set_yticks(range(3), ["MTE3 (store)", "V (compute)", "MTE2 (load)"])
        title = f"{label}: {trace.time_us:.1f} µs{not_valid([trace])}"
        panel.set_title(title, loc="left", fontsize="medium", color=RED if trace.findings else "black")
    panel.set(xlabel="time, µs (modelled)", xlim=(0, None))
    return made


def modelled_times(series: Mapping[str, Mapping[int, Trace]], xlabel: str) -> Figure:
    """One line for each label, in modelled picoseconds an element, as something such as C grows."""
    made, ((panel,),) = figure(f"Modelled time against {xlabel}")
    for colour, (label, traces) in zip(COLOURS, series.items(), strict=False):
        times = [trace.time_us / trace.case.elements * 1e6 for trace in traces.values()]
        panel.plot([*map(str, traces)], times, "o-", color=colour, label=label)
    every = (trace for traces in series.values() for trace in traces.values())
    panel.set_title(not_valid(every).strip(), loc="left", fontsize="medium", color=RED)
    panel.set(xlabel=xlabel, ylabel="ps an element (modelled)", ylim=(0, None))
    made.legend(loc="outside right center", frameon=False)
    return made
