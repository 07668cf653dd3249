"""Gives all the plots and pages their colours and their frame, and draws their text as it is."""

import html
import re
import textwrap
from functools import cache
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
GREY = "#888888"
COLOURS = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY)
_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "WenQuanYi Zen Hei", "SimHei")
_UNLABELLED = re.compile(r"_(child|container)\d+|_nolegend_")  # matplotlib's own names
_TITLE_COLUMNS = 100


@cache
def _fallback_fonts() -> list[str]:
    return [name for name in _CHINESE_FONTS if name in fontManager.get_font_names()]


def _drawable(text: str) -> str:
    """Spells out each character that no font here has, which would be drawn as a box."""
    fonts = [get_font(findfont(name)) for name in ["DejaVu Sans", *_fallback_fonts()]]
    known = {letter for letter in text if letter == "\n" or any(font.get_char_index(ord(letter)) for font in fonts)}
    return "".join(letter if letter in known else ascii(letter)[1:-1] for letter in text)


class _PlainFigure(Figure):
    """Shows users' names as they are. matplotlib takes $...$ for a formula, and hides a label that starts with _."""

    def draw(self, renderer: Any) -> None:
        scaled = [axis for panel in self.axes for axis in (panel.xaxis, panel.yaxis) if axis.get_scale() != "linear"]
        powers = {text for axis in scaled for text in axis.findobj(Text) if text is not axis.label}
        for text in set(self.findobj(Text)) - powers:
            text.set_parse_math(False)
            text.set_usetex(False)
            if not text.get_text().isascii():
                text.set_fontfamily([*dict.fromkeys([*text.get_fontfamily(), *_fallback_fonts()])])
                text.set_text(_drawable(text.get_text()))
        super().draw(renderer)

    def legend(self, *entries: Any, **options: Any) -> Any:
        for panel in self.axes:
            artists: list[Any] = [*panel.lines, *panel.collections, *panel.patches, *panel.containers]
            for artist in artists:
                if (label := str(artist.get_label())).startswith("_") and not _UNLABELLED.fullmatch(label):
                    artist.set_label(f" {label}")
        return super().legend(*entries, **options)


def figure(title: str, rows: int = 1, columns: int = 1, height: float = 3.6, **options: Any) -> tuple[Figure, Any]:
    options |= {"FigureClass": _PlainFigure, "figsize": (10, height), "layout": "constrained"}
    fig, axes = plt.subplots(rows, columns, squeeze=False, **options)
    plt.close(fig)  # else a notebook shows it twice: once for pyplot, once as the cell's value
    fig.suptitle(textwrap.fill(_drawable(title), _TITLE_COLUMNS))
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=COLOURS)
    return fig, axes


def note(text: str) -> Figure:
    """Returns a figure that only says why there is no plot."""
    made, ((panel,),) = figure("", height=0.6)
    panel.text(0.5, 0.5, text, ha="center", va="center")
    panel.set_axis_off()
    return made


def plain_log_ticks(axis: Any) -> None:
    axis.set_major_formatter(LogFormatter())
    axis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(2, 0.6)))


def text_html(text: str, indent: int = 0) -> str:
    """Returns text as HTML that shows it as it is. A line that wraps goes on at column `indent`."""
    style = "white-space: pre-wrap; word-break: normal; overflow-wrap: anywhere; line-height: 1.3; margin: 0"
    style += f"; font-family: monospace; background: none; padding: 0 0 0 {indent}ch; text-indent: -{indent}ch"
    return f'<pre style="{style}">{html.escape(text)}</pre>'


def banner(word: str, text: str = "") -> str:
    colour = {"PASSED": GREEN, "FAILED": RED}.get(word, GREY)
    return (
        f'<div class="bn3dlab-verdict" style="border-left: 8px solid {colour}; background: {colour}22; padding: 8px">'
        f'<b style="color: {colour}; font-size: 1.4em">{html.escape(word)}</b>{text_html(text)}</div>'
    )
