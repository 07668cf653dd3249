"""The notebooks' plots. Each returns a matplotlib figure, and every time axis names its source."""

from bn3dlab.plots.accuracy import error_map, errors
from bn3dlab.plots.ascend import modelled_times, tiling, timeline, ub_budget
from bn3dlab.plots.joint import fast_path, joint_cases
from bn3dlab.plots.precision import (
    class_tables,
    error_against_conditioning,
    error_by_channel,
    merge_spread,
    speed_against_error,
    standards,
    step_shares,
    summation_growth,
)
from bn3dlab.plots.sections import show_report
from bn3dlab.plots.speed import modelled_against_measured, throughput
from bn3dlab.plots.sweeps import convergence, history, importance, knob_map, winner
from bn3dlab.plots.training import losses
from bn3dlab.plots.why import roofline, time_spent
from bn3dlab.plots.widgets import explorer

__all__ = [
    "class_tables",
    "convergence",
    "error_against_conditioning",
    "error_by_channel",
    "error_map",
    "errors",
    "explorer",
    "fast_path",
    "history",
    "importance",
    "joint_cases",
    "knob_map",
    "losses",
    "merge_spread",
    "modelled_against_measured",
    "modelled_times",
    "roofline",
    "show_report",
    "speed_against_error",
    "standards",
    "step_shares",
    "summation_growth",
    "throughput",
    "tiling",
    "time_spent",
    "timeline",
    "ub_budget",
    "winner",
]
