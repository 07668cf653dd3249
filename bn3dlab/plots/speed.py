"""Plots a benchmark's times."""

import itertools

import numpy as np
from matplotlib.figure import Figure

from bn3dlab.benchmark import Benchmark
from bn3dlab.benchmark.contests import OURS, ROOF, UNTUNED
from bn3dlab.core.errors import InputError
from bn3dlab.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, figure, plain_log_ticks


def throughput(benchmark: Benchmark) -> Figure:
    """Plots GB/s for each shape and dtype, one panel a layout, under the memory roof."""
    table, about = benchmark.table().swaplevel(0, 2), benchmark.identity
    layouts = table.index.unique("layout")
    words = [value for value in about["options"].values() if isinstance(value, str)]
    choices = ", ".join(word for word in words if not word.startswith('{"'))  # a project's is its whole test row
    title = f"{about['operator']} {f'({choices}) ' if choices else ''}on {about['machine']}"
    title += " (NOISY)" * any(note.startswith("NOISY") for note in about["notes"])
    made, panels = figure(title, rows=len(layouts), height=1.2 + 2.4 * len(layouts), sharex=True, sharey=True)
    names = [name for name in table if name != ROOF]
    peer_colours = itertools.cycle([ORANGE, GREEN, PURPLE, RED])
    colours = {name: {OURS: BLUE, UNTUNED: SKY}.get(name) or next(peer_colours) for name in names}
    for layout, (panel,) in zip(layouts, panels, strict=True):
        rows = table.xs(layout)
        places, width = np.arange(len(rows)), 0.8 / len(names)
        for n, name in enumerate(names):
            label = name if layout == layouts[0] else None
            panel.bar(places - 0.4 + width * (n + 0.5), rows[name], width, color=colours[name], label=label)
        if ROOF in rows:
            label = "memory roof" if layout == layouts[0] else None
            panel.hlines(rows[ROOF], places - 0.43, places + 0.43, color="black", label=label)
        panel.set_title(layout, loc="left", fontsize="medium")
        panel.set_ylabel(f"GB/s ({about['time_source']})")
    panel.set_xlim(np.mean(places) + np.array([-0.5, 0.5]) * max(len(places) + 0.2, 2))
    panel.set_xticks(places, rows.index.get_level_values("dtype"))
    shapes = rows.index.get_level_values("shape")
    groups = panel.secondary_xaxis("bottom")
    middles = {f"\n{shape}": places[shapes == shape].mean() for shape in shapes.unique()}
    groups.set_xticks(list(middles.values()), list(middles))
    groups.tick_params(length=0, pad=12)
    made.legend(loc="outside lower center", ncols=6, frameon=False)
    return made


def modelled_against_measured(benchmark: Benchmark) -> Figure:
    """Plots the cost model's times against those that a card took."""
    frame = benchmark.frame()
    if "modelled_us" not in frame:
        raise InputError("This plot needs a benchmark that ran on the npu back end.")
    made, ((panel,),) = figure(f"The cost model against {benchmark.identity['machine']}", height=5)
    frame = frame.dropna(subset="modelled_us")
    for name, rows in frame.groupby("contender", sort=False):
        panel.loglog(rows["time_us"], rows["modelled_us"], "o", alpha=0.7, label=name)
    times = frame[["time_us", "modelled_us"]].to_numpy()
    ends = np.array([times.min() / 1.3, times.max() * 1.3])
    panel.plot(ends, ends, color=GREY, label="equal")
    panel.fill_between(ends, ends * 0.85, ends * 1.15, color=GREY, alpha=0.15, label="within 15%")
    panel.set(xlabel="time, µs (measured)", ylabel="time, µs (modelled)")
    plain_log_ticks(panel.xaxis)
    plain_log_ticks(panel.yaxis)
    made.legend(loc="outside right center", frameon=False)
    return made
