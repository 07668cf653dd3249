"""Plots of a search over a list of cases."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bn3dlab.core.errors import InputError
from bn3dlab.plots.style import BLUE, GREY, ORANGE, figure
from bn3dlab.tuning.joint_sweep import JointSweep


def joint_cases(sweep: JointSweep) -> Figure:
    """What the one winner gains or loses on each case."""
    if not (isinstance(sweep, JointSweep) and sweep.speedup):
        raise InputError("This plot needs a joint sweep with a winner, and a default that ran.")
    cases = sweep.cases
    title = f"One configuration against the default rule: {sweep.speedup[0]:.3f}× in the geometric mean"
    made, ((panel,),) = figure(title, height=1.4 + 0.27 * len(cases))
    gain, low, high = np.array([case.speedup for case in cases]).T - 1
    rows, colours = np.arange(len(cases)), np.where(gain < 0, ORANGE, BLUE)
    panel.barh(rows, gain, xerr=[gain - low, high - gain], color=colours, ecolor=GREY, capsize=2)
    panel.axvline(0, color="black", linewidth=0.8)
    panel.set_yticks(rows, [case.label for case in cases])
    panel.set_ylim(len(cases) - 0.5, -0.5)
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.set_xlabel(f"gain in speed ({sweep.time_source}), with its range")
    return made
