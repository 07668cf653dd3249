"""Plots runs on the emulator: their tiling, and where their modelled time goes. Several traces come by label."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bn3dlab.bottleneck.account import PIPES, Account
from bn3dlab.bottleneck.explanation import place
from bn3dlab.bottleneck.tracer import Trace
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.core.text import counted
from bn3dlab.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, PURPLE, RED, figure

_PIXELS = 1000
_MAX_LABELS = 130
_PIPE_COLOURS = {"MTE2": BLUE, "V": ORANGE, "MTE3": GREEN, "S": PURPLE}
_SHOWN_LINES = 8


def _require_timeline(trace: Trace) -> None:
    trace.require_finished()
    if not trace.owners:
        raise InputError("This plot needs a trace with a timeline.")


def tiling(trace: Trace, output: str | None = None) -> Figure:
    """Plots an output as rows of memory, cut into the tiles that were stored, each with the number of its core."""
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
    colours = "a colour for each core" + ("; white: no copy stores it" if (tiles < 0).any() else "")
    fig, ((panel,),) = figure(f"{title} ({colours})", height=4.5)
    cores = np.append(owner.cores, 0)[tiles]
    count = cores.max() + 1
    picture = colormaps["tab10"](cores) if count <= 10 else colormaps["turbo"](cores / count)  # no two share a colour
    picture[..., 3] = np.where(tiles < 0, 0, np.where(tiles % 2, 0.85, 0.6))  # neighbours of one core differ in shade
    panel.imshow(picture, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest")
    for tile in np.unique(tiles[tiles >= 0]) if len(owner.cores) <= _MAX_LABELS else ():
        ys, xs = np.nonzero(tiles == tile)
        if np.ptp(ys) + 1 >= len(down) / 32 and np.ptp(xs) + 1 >= len(across) / 40:
            centre = (xs.mean() + 0.5) * columns / len(across), (ys.mean() + 0.5) * rows / len(down)
            panel.text(*centre, str(owner.cores[tile]), ha="center", va="center", fontsize="small")
    panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set(xlabel="element of a row", ylabel=f"row of {columns:,} elements")
    return fig


def _ub_parts(trace: Trace) -> dict[str, int]:
    """Returns the tiling's figures named ub_<part>_bytes, else what each line of the fullest launch allocates."""
    trace.require_finished()
    if described := {f"{key.split('_')[1]}s": size for key, size in trace.tiling.items() if key.startswith("ub_")}:
        return described
    _require_timeline(trace)
    parts: Counter[str] = Counter()
    buffers = (launch.buffers for launch in trace.run.launches)
    for file, line, size in max(buffers, key=lambda own: sum(size for *_, size in own), default=()):
        parts[f"{Path(file).name}:{line}"] += size
    return parts or {"nothing": 0}


def ub_budget(traces: Mapping[str, Trace]) -> Figure:
    """Plots what each configuration keeps in a core's local buffer."""
    fig, ((panel,),) = figure("A vector core's local buffer (UB)", height=1.8 + 0.45 * len(traces))
    first, parts = next(iter(traces.values())), [*map(_ub_parts, traces.values())]
    used = np.zeros(len(traces))
    for part in dict.fromkeys(name for own in parts for name in own):
        sizes = np.array([own.get(part, 0) / 1024 for own in parts])
        bars = panel.barh(list(traces), sizes, left=used, label=part)
        used += sizes
    panel.bar_label(bars, [f"{kib:.0f} KiB" for kib in used], padding=3)
    panel.axvline(first.chip.ub_bytes / 1024, color=GREY, linestyle="--", label="available")
    panel.invert_yaxis()
    panel.set_xlabel("KiB")
    fig.legend(loc="outside right center", frameon=False)
    return fig


def _findings_warning(traces: Iterable[Trace]) -> str:
    """Returns a title's warning of any findings. A race is fast, since it skips a wait, so every time needs this."""
    places = {f"{f.kind} at {Path(f.file).name}:{f.line}": None for trace in traces for f in trace.findings}
    more = ", ..." if len(places) > 2 else ""
    return f"  NOT VALID: {', '.join(list(places)[:2])}{more}" if places else ""


def timeline(traces: Mapping[str, Trace], core: int = 0) -> Figure:
    """Plots when each pipe of one core is at work."""
    fig, panels = figure(f"The pipes of core {core}", rows=len(traces), height=0.9 + 1.5 * len(traces), sharex=True)
    for (label, trace), (panel,) in zip(traces.items(), panels, strict=True):
        trace.require_finished()
        begin = 0.0
        for launch in trace.run.launches:
            for row, pipe in enumerate(["MTE3", "V", "MTE2"]):
                own = [span for span in launch.spans if (span.core, span.pipe) == (core, pipe)]
                bars = [(begin + span.start_us, span.end_us - span.start_us) for span in own]
                edge = 0.4 if len(bars) <= _MAX_LABELS else 0  # many edges would leave nothing of the colour
                panel.broken_barh(bars, (row - 0.35, 0.7), fc=_PIPE_COLOURS[pipe], ec="white", linewidth=edge)
            begin += launch.time_us
        panel.set_yticks(range(3), ["MTE3 (store)", "V (compute)", "MTE2 (load)"])
        title = f"{label}: {trace.time_us:.1f} µs{_findings_warning([trace])}"
        panel.set_title(title, loc="left", fontsize="medium", color=RED if trace.findings else "black")
    panel.set(xlabel="time, µs (modelled)", xlim=(0, None))
    return fig


def modelled_times(series: Mapping[str, Mapping[int, Trace]], xlabel: str) -> Figure:
    """Plots a line for each label, in modelled picoseconds an element, as something such as C grows."""
    fig, ((panel,),) = figure(f"Modelled time against {xlabel}")
    for label, traces in series.items():
        times = [trace.time_us / trace.case.elements * 1e6 for trace in traces.values()]
        panel.plot([*map(str, traces)], times, "o-", label=label)
    every = (trace for traces in series.values() for trace in traces.values())
    panel.set_title(_findings_warning(every).strip(), loc="left", fontsize="medium", color=RED)
    panel.set(xlabel=xlabel, ylabel="ps per element (modelled)", ymargin=0.2)
    fig.legend(loc="outside right center", frameon=False)
    return fig


def _account(trace: Trace) -> Account:
    trace.require_finished()
    if trace.explanation is None:
        raise InputError(f"No core ran in {trace.case}, so there is nothing to plot.")
    return trace.explanation.account


def time_spent(trace: Trace) -> Figure:
    """Plots the pipes' times, the costliest lines, and when each core ends."""
    account = _account(trace)
    title = f"{trace.time_us:.1f} µs (modelled), bound by {account.bottleneck}{_findings_warning([trace])}"
    fig, ((pipes, lines, cores),) = figure(title, columns=3, height=3.8)
    busy, waiting = ([*map(of, PIPES)] for of in (account.busy_us, account.waiting_us))
    pipes.barh(PIPES, account.fixed_us, color=GREY, label="launch")
    pipes.barh(PIPES, busy, left=account.fixed_us, color=[_PIPE_COLOURS[pipe] for pipe in PIPES])
    pipes.barh(PIPES, waiting, left=np.add(busy, account.fixed_us), fill=False, hatch="//", ec=GREY, label="waiting")
    pipes.set(title="Pipes: busy and waiting", xlabel="µs (modelled), mean of the cores", xlim=(0, trace.time_us))
    shown = account.lines[:_SHOWN_LINES]
    lines.barh(range(len(shown)), [use.busy_us for use in shown], color=[_PIPE_COLOURS[use.pipe] for use in shown])
    labels = [f"{use.site.name[:18]}\n{place(use.site)}" for use in shown]
    lines.set_yticks(range(len(shown)), labels, fontsize="x-small")
    lines.set(title="Costliest lines", xlabel="busy µs (modelled)")
    cores.bar(range(account.cores), account.longest.finish_us, color=GREY)
    cores.set(title="End of each core", xlabel="core", ylabel="µs (modelled)")
    cores.set_xlim(-0.5, account.cores + account.idle_cores - 0.5)
    cores.xaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in (pipes, lines):
        panel.invert_yaxis()
    fig.legend(loc="outside lower left", ncols=2, frameon=False)
    return fig


def roofline(traces: Mapping[str, Trace]) -> Figure:
    """Plots vector work against bytes copied. Each run has its own slope, since L2 serves another share of each."""
    fig, ((panel,),) = figure("Roofline", height=4.2)
    for number, (label, trace) in enumerate(traces.items()):
        account, colour = _account(trace), COLOURS[number % len(COLOURS)]
        if not (account.vector_slots and account.copied_bytes):
            panel.plot([], [], " ", label=f"{label}: not drawn, since it does not both copy and compute")
            continue
        intensity, peak = account.vector_slots / account.copied_bytes * 256, account.longest.traffic.vector_slots_per_us
        slope = account.copied_bytes / 256 / account.memory_roof_us
        across = np.array([min(intensity, peak / slope) / 8, peak / slope, max(intensity, peak / slope) * 8])
        panel.plot(across, np.minimum(across * slope, peak) / 1000, color=colour, linewidth=1, alpha=0.6)
        legend = f"{label}: {account.roof_share:.0%} of its roof, {account.bottleneck}"
        panel.plot(intensity, account.vector_slots / account.time_us / 1000, "o", color=colour, label=legend)
    panel.set_title(_findings_warning(traces.values()).strip(), loc="left", fontsize="medium", color=RED)
    panel.set(xscale="log", yscale="log", xlabel="vector issue slots per 256 B copied")
    panel.set_ylabel("vector issue slots per ns (modelled)")
    fig.legend(loc="outside lower center", ncols=2, frameon=False)
    return fig
