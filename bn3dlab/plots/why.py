"""Plots of where a modelled time goes."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bn3dlab.bottleneck.account import PIPES, Account
from bn3dlab.bottleneck.explanation import place
from bn3dlab.bottleneck.tracer import Trace
from bn3dlab.core.errors import InputError
from bn3dlab.plots.ascend import not_valid
from bn3dlab.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, PURPLE, RED, figure

_PIPE_COLOURS = {"MTE2": BLUE, "V": ORANGE, "MTE3": GREEN, "S": PURPLE}
_SHOWN_LINES = 8


def _account(trace: Trace) -> Account:
    if trace.explanation is None:
        raise InputError(f"No core ran in {trace.case}, so there is nothing to plot.")
    return trace.explanation.account


def time_spent(trace: Trace) -> Figure:
    """The pipes, the costliest lines, and when each core ends."""
    account = _account(trace)
    title = f"{trace.time_us:.1f} µs (modelled), bound by {account.bottleneck}{not_valid([trace])}"
    made, ((pipes, lines, cores),) = figure(title, columns=3, height=3.8)
    busy, waiting = ([*map(of, PIPES)] for of in (account.busy_us, account.waiting_us))
    pipes.barh(PIPES, account.fixed_us, color=GREY, label="launch")
    pipes.barh(PIPES, busy, left=account.fixed_us, color=[_PIPE_COLOURS[pipe] for pipe in PIPES])
    pipes.barh(PIPES, waiting, left=np.add(busy, account.fixed_us), fill=False, hatch="//", ec=GREY, label="waiting")
    pipes.set(title="Pipes: busy and waiting", xlabel="µs (modelled), mean of the cores", xlim=(0, trace.time_us))
    shown = account.lines[:_SHOWN_LINES]
    lines.barh(range(len(shown)), [use.busy_us for use in shown], color=[_PIPE_COLOURS[use.pipe] for use in shown])
    lines.set_yticks(
        range(len(shown)), [f"{use.site.name[:18]}\n{place(use.site)}" for use in shown], fontsize="x-small"
    )
    lines.set(title="Costliest lines", xlabel="busy µs (modelled)")
    cores.bar(range(account.cores), account.longest.finish_us, color=GREY)
    cores.set(title="End of each core", xlabel="core", ylabel="µs (modelled)")
    cores.set_xlim(-0.5, account.cores + account.idle_cores - 0.5)
    cores.xaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in (pipes, lines):
        panel.invert_yaxis()
    made.legend(loc="outside lower left", ncols=2, frameon=False)
    return made


def roofline(traces: Mapping[str, Trace]) -> Figure:
    """Vector work against the bytes copied. Each run has its own slope, since L2 serves another share of each."""
    made, ((panel,),) = figure("Roofline", height=4.2)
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
    panel.set_title(not_valid(traces.values()).strip(), loc="left", fontsize="medium", color=RED)
    panel.set(xscale="log", yscale="log", xlabel="vector issue slots for each 256 B copied")
    panel.set_ylabel("slots a nanosecond (modelled)")
    panel.legend(loc="lower right", frameon=False)
    return made
