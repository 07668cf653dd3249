"""Plots what a search tried: its shapes by tiling key and outcome, and its errors by distribution."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bn3dlab.checks.search_report import SearchReport, Tried
from bn3dlab.core.case import Case
from bn3dlab.core.text import counted
from bn3dlab.plots.style import BLUE, GREY, ORANGE, PURPLE, RED, SKY, figure

_KEY_COLOURS = (BLUE, ORANGE, PURPLE, "black", SKY)  # no green or red, which would read as a verdict
_MOST_ROWS = 30
_ROW_INCHES = 0.27
_LARGEST_UNITS = 1e12


def _key(each: Tried) -> str:
    if each.tiling_key is None:
        return "cpu" if each.trial.backend == "cpu" else "no key"
    return f"key {each.tiling_key}"


def _place(case: Case) -> tuple[float, float]:
    return case.channels, np.delete(case.shape, case.channel_axis).prod(dtype=float)


def _mark(panel: Any, x: float, y: float, each: Tried, colour: str) -> None:
    shape, fill = ("o", colour) if each.has_values else ("D", "none")
    panel.plot(x, y, shape, color=colour, markerfacecolor=fill, markersize=5, alpha=0.7)
    if not each.passed:
        panel.plot(x, y, "x", color=RED, markersize=9, markeredgewidth=2, zorder=3)


def _from_zero(panel: Any, axis: str, values: Sequence[float], least: float = 1) -> None:
    """Makes an axis logarithmic, with a place for 0."""
    getattr(panel, f"set_{axis}scale")("symlog", linthresh=least, linscale=0.5)
    panel.set(**{f"{axis}lim": (-0.4 * least, 2 * max([5, *values]))})


def _rows(panel: Any, rows: Mapping[str, Sequence[Tried]], value: Callable[[Tried], Any], colours: Any) -> None:
    """Draws a row of marks for each group, and counts its cases beside it. A value of None gets no mark."""
    rng = np.random.default_rng(0)
    for y, own in enumerate(rows.values()):
        for each in own:
            if value(each) is not None:
                _mark(panel, value(each), y + rng.uniform(-0.2, 0.2), each, colours.get(_key(each), GREY))
        failed = sum(not each.passed for each in own)
        count = f"{failed:,} of {len(own):,} failed" if failed else counted(len(own), "case") if own else "never ran"
        panel.text(1.01, y, count, color=RED if failed else "black", va="center", transform=panel.get_yaxis_transform())
    panel.set_yticks(range(len(rows)), list(rows))
    panel.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    panel.grid(axis="y", alpha=0.3)


def shapes_tried(report: SearchReport) -> Figure:
    """Maps the cases by their last axis, or channels, and the rest; and by size for each tiling key and dtype."""
    cases, keys = [each.trial.case for each in report.tried], Counter(map(_key, report.tried))
    colours = dict(zip((key for key, _ in keys.most_common()), _KEY_COLOURS, strict=False))
    has_keys = set(keys) != {"no key"}
    groups: dict[str, list[Tried]] = {}
    for each in sorted(
        report.tried, key=lambda each: (each.tiling_key is None, each.tiling_key, each.trial.case.dtype)
    ):
        groups.setdefault(f"{_key(each)}, " * has_keys + each.trial.case.dtype, []).append(each)
    groups |= {f"key {key}": [] for key in report.coverage.tiling_keys_not_run}
    shown = sorted(groups, key=lambda name: all(each.passed for each in groups[name]))[:_MOST_ROWS]
    rows = {name: own for name, own in groups.items() if name in shown}

    has_map = any(len(case.shape) > 1 for case in cases)
    heights = [*[3.8] * has_map, _ROW_INCHES * (len(rows) + 1)]
    title = f"The shapes tried: {report.case.operator}"
    fig, axes = figure(title, len(heights), height=sum(heights) + 1.6, height_ratios=heights)
    plane, sizes = axes[0, 0], axes[-1, 0]
    if has_map:
        for each in report.tried:
            _mark(plane, *_place(each.trial.case), each, colours.get(_key(each), GREY))
        shrunk = [_place(fault.trial.case) for fault in report.faults]
        for place in set(shrunk):
            numbers = ", ".join(str(number) for number, own in enumerate(shrunk, 1) if own == place)
            plane.plot(*place, "*", color=RED, markersize=13)
            plane.annotate(f"fault {numbers}", place, (4, 8), textcoords="offset points", color=RED)
        for axis, values in zip("xy", zip(*shrunk, *map(_place, cases), strict=True), strict=True):
            _from_zero(plane, axis, values)
        is_last = all(case.channel_axis == len(case.shape) - 1 for case in cases)
        plane.set(xlabel="last axis" if is_last else "channels", ylabel="product of the other axes")
    _rows(sizes, rows, lambda each: each.trial.case.elements, colours)
    _from_zero(sizes, "x", [case.elements for case in cases])
    left_out = f" ({counted(len(groups) - len(rows), 'more row')} with no fault not shown)" * (len(groups) > len(rows))
    sizes.set_xlabel(f"elements{left_out}")

    named = colours | ({"other keys": GREY} if len(keys) > len(colours) else {}) if has_keys else {"a case": BLUE}
    marks: dict[str, dict[str, Any]] = {name: {"marker": "o", "color": colour} for name, colour in named.items()}
    if not all(each.has_values for each in report.tried):
        marks["on addresses alone"] = {"marker": "D", "color": GREY, "markerfacecolor": "none"}
    marks["failed"] = {"marker": "x", "color": RED, "markeredgewidth": 2}
    handles = [Line2D([], [], linestyle="", label=name, **style) for name, style in marks.items()]
    fig.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return fig


def errors_by_distribution(report: SearchReport) -> Figure:
    """Plots each case's largest error, by the values of its inputs."""
    rows: dict[str, list[Tried]] = {}
    for each in report.tried:
        if each.has_values:
            rows.setdefault(each.trial.distribution, []).append(each)

    def units(each: Tried) -> float | None:
        # A wrong NaN or Inf has no size, and a cross at 0 would say that it is small.
        if each.units is None or not (each.passed or each.units):
            return None
        return float(np.fmin(each.units, _LARGEST_UNITS))

    reference = "its own default tiling, for want of a golden" if report.unproven else "the golden"
    fig, ((panel,),) = figure(f"Errors against {reference}", height=1.6 + _ROW_INCHES * len(rows))
    _rows(panel, rows, units, dict.fromkeys(map(_key, report.tried), BLUE))
    values = [units(each) for own in rows.values() for each in own]
    _from_zero(panel, "x", [*filter(None, values)], least=0.1)
    unmarked = f"\nNo mark for {counted(values.count(None), 'case')}: only screened, or a fault that has no size"
    cut = f", cut off at {_LARGEST_UNITS:g}" * (_LARGEST_UNITS in values)
    panel.set_xlabel(f"a case's largest error in units, beyond half an ULP{cut}" + unmarked * (None in values))
    return fig
