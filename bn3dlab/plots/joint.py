"""Plots of a search over a list of cases."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bn3dlab.core.case import Config
from bn3dlab.core.errors import InputError
from bn3dlab.plots.style import BLUE, GREY, ORANGE, figure
from bn3dlab.tuning.joint_sweep import JointSweep, JointTrial


def _speedup(sweep: JointSweep) -> float:
    if not (isinstance(sweep, JointSweep) and sweep.speedup):
        raise InputError("This plot needs a joint sweep with a winner, and a default that ran.")
    return sweep.speedup[0]


def joint_cases(sweep: JointSweep) -> Figure:
    """What the one winner gains or loses on each case."""
    mean, cases = _speedup(sweep), sweep.cases
    title = f"One configuration against the default rule: {mean:.3f}× in the geometric mean"
    made, ((panel,),) = figure(title, height=1.4 + 0.27 * len(cases))
    gain, low, high = np.array([case.speedup for case in cases]).T - 1
    rows, colours = np.arange(len(cases)), np.where(gain < 0, ORANGE, BLUE)
    panel.barh(rows, gain, xerr=[gain - low, high - gain], color=colours, ecolor=GREY, capsize=2)
    _by_case(panel, sweep, f"gain in speed ({sweep.time_source}), with its range")
    return made


def fast_path(
    sweep: JointSweep, takes: Callable[[Config, dict[str, Any]], bool], name: str = "the fast path"
) -> Figure:
    """For each case, the best trial that takes a path against the best that does not.

    `takes(config, case)` says whether a case runs that path under a configuration.
    """
    _speedup(sweep)
    timed = [trial for trial in sweep.trials if isinstance(trial, JointTrial) and trial.case_us]
    gains, chosen = [], []
    for n, case in enumerate(sweep.cases):
        assert case.best and case.default
        best = {True: np.nan, False: np.nan}
        for trial in timed:
            config = case.default.config | {knob: value for knob, value in trial.config.items() if value is not None}
            side = bool(takes(config, case.case))
            best[side] = np.fmin(best[side], trial.case_us[n])
        gains.append(best[False] / best[True] - 1)
        chosen.append(bool(takes(case.best.config, case.case)))
    noisy = " (NOISY: time it again on a quiet machine)" if sweep.is_noisy else ""
    made, ((panel,),) = figure(f"Where {name} pays{noisy}", height=1.8 + 0.27 * len(gains))
    for side, colour, label in [(True, BLUE, "the winner takes it"), (False, ORANGE, "the winner does not")]:
        if rows := [n for n, taken in enumerate(chosen) if taken == side]:
            bars = panel.barh(rows, np.nan_to_num([gains[n] for n in rows]), color=colour, label=label)
            panel.bar_label(
                bars, ["one side untried" if np.isnan(gains[n]) else f"{gains[n]:+.1%}" for n in rows], padding=3
            )
    _by_case(panel, sweep, f"gain in speed from {name} ({sweep.time_source})")
    made.legend(loc="outside lower center", ncols=2, frameon=False)
    return made


def _by_case(panel: Any, sweep: JointSweep, label: str) -> None:
    cases = sweep.cases
    panel.axvline(0, color="black", linewidth=0.8)
    panel.set_yticks(range(len(cases)), [case.label for case in cases])
    low, high = panel.get_xlim()
    margin = 0.1 * (high - low)
    panel.set(xlabel=label, xlim=(low - margin, max(high + margin, 0.01)), ylim=(len(cases) - 0.5, -0.5))
    panel.xaxis.set_major_formatter(PercentFormatter(1))
