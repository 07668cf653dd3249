"""Plots a search: its trials, its knobs and its winner."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bn3dlab.core.case import Config
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.plots.style import BLUE, COLOURS, GREEN, GREY, ORANGE, RED, SKY, figure, note, plain_log_ticks
from bn3dlab.tuning.sweep import Sweep


def _time_label(sweep: Sweep) -> str:
    return f"time, µs ({sweep.time_source})"


def _figure(sweep: Sweep, title: str, **options: Any) -> tuple[Figure, Any]:
    """Returns a figure and its one panel, whose title warns of times that cannot be trusted."""
    made, ((panel,),) = figure(title, **options)
    warnings = ["NOISY: time it again on a quiet machine."] * sweep.is_noisy + [sweep.not_judged]
    panel.set_title(" ".join(warnings).strip(), loc="left", fontsize="medium", color=RED)
    return made, panel


def history(sweep: Sweep) -> Figure:
    """Plots each trial's time, and the best so far."""
    if not any(trial.time_us for trial in sweep.trials):
        return note("No trial was timed, so there is no history to plot.")
    made, panel = _figure(sweep, f"Search history: {sweep.title} on {sweep.where}")
    times = np.array([trial.time_us for trial in sweep.trials], float)
    numbers, failed = np.arange(len(times)), np.isnan(times)
    panel.plot(numbers, times, "o", color=SKY, markersize=5, label="trial")
    panel.step(numbers, np.fmin.accumulate(times), where="post", color=BLUE, label="best so far")
    panel.plot(numbers[:1], times[:1], "D", color=ORANGE, label="default")
    final_us = sweep.default.time_us if sweep.default and sweep.time_source == "measured" else None
    if final_us:  # one trial's time may be off, if the machine was busy then
        panel.axhline(final_us, color=ORANGE, linestyle=":", label="default, timed again")
    if sweep.baseline and sweep.baseline.time_us:
        panel.axhline(sweep.baseline.time_us, color=GREEN, linestyle="--", label="baseline rule")
    if failed.any():
        top = np.full(failed.sum(), 0.97)
        panel.plot(numbers[failed], top, "x", color=RED, transform=panel.get_xaxis_transform(), label="not timed")
    panel.set(xlabel="trial", ylabel=_time_label(sweep))
    drawn = [*times[~failed], *filter(None, [final_us]), *(sweep.baseline.samples_us if sweep.baseline else ())]
    low, high = min(drawn), max(drawn)
    if high > 3 * low:
        panel.set_yscale("log")
        plain_log_ticks(panel.yaxis)
    else:  # a log axis over equal times has no ticks, and the points lie on its frame
        panel.set_ylim(0.9 * low, 1.1 * high)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    made.legend(loc="outside right center", frameon=False)
    return made


def importance(sweep: Sweep) -> Figure:
    """Plots each knob's share in what sets the fast trials apart."""
    if not (shares := dict(reversed(sweep.importance().items()))):
        return note("The knobs' importance needs at least four timed trials that differ.")
    made, panel = _figure(sweep, f"Knob importance, from {sweep.time_source} times", height=2.8)
    panel.bar_label(panel.barh(list(shares), list(shares.values()), color=BLUE), fmt="{:.0%}", padding=3)
    panel.set_xlim(0, 1.05)
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.set_xlabel("share in what sets the fastest third of the trials apart from the whole space (PED-ANOVA)")
    return made


def knob_map(sweep: Sweep, across: str | None = None, down: str | None = None) -> Figure:
    """Plots the best time for each pair of values of two knobs; by default the first, and the threads or cores."""
    knobs = list(sweep.trials[0].config)
    if strangers := {across, down} - {None, *knobs}:
        raise unknown("knob", strangers.pop(), knobs)
    if not knobs or not any(trial.time_us for trial in sweep.trials):
        return note("This plot needs a knob, and a trial that was timed.")
    across = across or next((name for name in knobs if name != down), knobs[0])
    others = sorted((name for name in knobs if name != across), key=lambda name: name not in ("threads", "cores"))
    down = down or next(iter(others), "")
    configs = [{name: "rule" if value is None else value for name, value in t.config.items()} for t in sweep.trials]
    frame = pd.DataFrame([{"": "", **c, "time_us": t.time_us} for c, t in zip(configs, sweep.trials, strict=True)])
    best = frame.astype({"time_us": float}).pivot_table("time_us", down, across, aggfunc="min")
    pair = f"{across} × {down}" if down else across
    made, panel = _figure(sweep, f"Best time for each {pair} (grey: not timed)", height=1.8 + 0.45 * len(best))
    panel.set_facecolor("#dddddd")
    low, high = np.nanmin(best), np.nanmax(best)
    image = panel.imshow(best, cmap="viridis_r", norm=LogNorm(low, high * 1.001), aspect="auto", origin="lower")
    for (row, column), time_us in np.ndenumerate(best.to_numpy()):
        if not np.isnan(time_us):
            colour = "white" if time_us > (low * high) ** 0.5 else "black"
            panel.text(column, row, f"{time_us:.{1 if high - low > 2 else 2}f}", ha="center", va="center", color=colour)
    panel.set_xticks(range(best.shape[1]), best.columns)
    panel.set_yticks(range(best.shape[0]), best.index)
    panel.set(xlabel=across, ylabel=down)
    plain_log_ticks(made.colorbar(image, label=_time_label(sweep)).ax.yaxis)
    return made


def winner(sweep: Sweep) -> Figure:
    """Plots every sample of the final rounds. A modelled time is one sample, drawn with its likely range."""
    if not sweep.best:
        return note("There is no winner: no trial was correct, or the sweep has not finished.")
    shown = "each time, and its likely range" if sweep.time_source == "modelled" else "each round, and the median"
    made, panel = _figure(sweep, f"Winner against default: {shown}", height=2.6)
    rows = {"default": sweep.default, "winner": sweep.best}
    if sweep.outcome != "faster":
        named = [each.config for each in (sweep.best, sweep.baseline) if each]
        others = [each for each in sweep.finalists if each.config not in named]
        rows = {"default (not beaten)": sweep.best}
        rows |= {"fastest other": min(others, key=lambda each: each.time_us or 0)} if others else {}
    if sweep.baseline:
        rows = {"baseline rule": sweep.baseline, **rows}
    for row, (name, timed) in enumerate(rows.items()):
        colour = {"winner": BLUE, "fastest other": SKY, "baseline rule": GREEN}.get(name, ORANGE)
        if timed and timed.samples_us:
            jitter = np.linspace(-0.15, 0.15, len(timed.samples_us) + 2)[1:-1]
            panel.plot(timed.samples_us, row + jitter, "o", color=colour, alpha=0.6, markersize=4)
            if timed.likely_us:
                panel.hlines(row, *timed.likely_us, color=colour, alpha=0.6, linewidth=4)
            panel.vlines(timed.time_us, row - 0.25, row + 0.25, color="black")
            panel.text(timed.time_us, row + 0.3, f"{timed.time_us:.1f}", ha="center")
    if panel.dataLim.x1 > 3 * panel.dataLim.x0:  # one slow round would squeeze all the others together
        panel.set_xscale("log")
        plain_log_ticks(panel.xaxis)
    panel.set_yticks(range(len(rows)), list(rows))
    panel.set(xlabel=_time_label(sweep), ylim=(-0.5, len(rows) - 0.3))
    return made


def convergence(frame: pd.DataFrame) -> Figure:
    """Plots `replaying.convergence`: the mean over the seeds, and the band that holds the middle half of them."""
    made, ((panel,),) = figure(f"How fast each sampler closes in, over {frame.seed.nunique()} seeds")
    for colour, (sampler, rows) in zip(itertools.cycle(COLOURS), frame.groupby("sampler", sort=False)):
        reached = rows.groupby("trial").fraction_of_optimum
        style: dict[str, Any] = {"color": GREY, "linestyle": "--"} if sampler == "random" else {"color": colour}
        panel.plot(reached.mean(), label=sampler, **style)
        band = reached.quantile(0.25), reached.quantile(0.75)
        panel.fill_between(band[0].index, *band, color=style["color"], alpha=0.12, linewidth=0)
    panel.set(xlabel="trials", ylabel="share of the optimum's speed (replayed)")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    made.legend(loc="outside right center", frameon=False)
    return made


def _speedup(sweep: Sweep) -> float:
    if not (isinstance(sweep, Sweep) and sweep.is_joint and sweep.speedup):
        raise InputError("This plot needs a joint sweep with a winner, and a default that ran.")
    return sweep.speedup[0]


def joint_cases(sweep: Sweep) -> Figure:
    """Plots what a joint sweep's winner gains or loses on each case."""
    title = f"One configuration against the default rule: {_speedup(sweep):.3f}× in the geometric mean"
    if sweep.outcome != "faster":
        return note("The default rule stays, so no case gains or loses.")
    cases = sweep.cases
    made, panel = _figure(sweep, title, height=1.6 + 0.27 * len(cases))
    gain, low, high = np.array([case.speedup for case in cases]).T - 1
    rows, colours = np.arange(len(cases)), np.where(gain < 0, ORANGE, BLUE)
    panel.barh(rows, gain, xerr=[gain - low, high - gain], color=colours, ecolor=GREY, capsize=2)
    _by_case(panel, sweep, f"gain in speed ({sweep.time_source}), with its range")
    return made


def fast_path(sweep: Sweep, takes: Callable[[Config, dict[str, Any]], bool], name: str = "the fast path") -> Figure:
    """Plot, for each case, the best trial that takes a path against the best that does not.

    `takes(config, case)` says whether a case runs that path under a configuration.
    """
    _speedup(sweep)
    timed = [(trial.config, trial.case_us) for trial in sweep.trials if trial.case_us]
    made, panel = _figure(sweep, f"Where {name} pays", height=2 + 0.27 * len(sweep.cases))
    for n, case in enumerate(sweep.cases):
        assert case.best and case.default and case.default.time_us
        best: dict[bool, float] = {}
        for tried, case_us in timed:
            config = case.default.config | {knob: value for knob, value in tried.items() if value is not None}
            side = bool(takes(config, case.case))
            best[side] = min(best.get(side, np.inf), case_us[n])
        if len(best) == 1:
            panel.text(0, n, f" {'every' if True in best else 'no'} trial takes it", va="center")
            continue
        gain, colour = best[False] / best[True] - 1, BLUE if takes(case.best.config, case.case) else ORANGE
        # The model's doubt about one time is mostly common to both, so it says little about their ratio.
        doubt = np.ptp(case.default.spread_us or 0) / 2 / case.default.time_us
        panel.barh(n, gain, xerr=doubt or None, color=colour, ecolor=GREY, capsize=2)
        panel.text(max(gain + doubt, 0), n, f" {gain:+.1%}", va="center")
    whisker = "; a whisker is as wide as one time's quartiles" * (sweep.time_source != "modelled")
    _by_case(panel, sweep, f"gain in speed from {name} ({sweep.time_source}){whisker}")
    sides = [Patch(color=BLUE, label="the winner takes it"), Patch(color=ORANGE, label="the winner does not")]
    made.legend(handles=sides, loc="outside lower center", ncols=2, frameon=False)
    return made


def _by_case(panel: Any, sweep: Sweep, label: str) -> None:
    cases = sweep.cases
    panel.axvline(0, color="black", linewidth=0.8)
    panel.set_yticks(range(len(cases)), [case.label for case in cases])
    low, high = panel.get_xlim()
    margin = 0.1 * (high - low)
    panel.set(xlabel=label, xlim=(low - margin, max(high + margin, 0.01)), ylim=(len(cases) - 0.5, -0.5))
    panel.xaxis.set_major_formatter(PercentFormatter(1))
