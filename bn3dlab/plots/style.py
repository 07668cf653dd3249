"""Gives all the plots their colours and their frame."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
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


def figure(title: str, rows: int = 1, columns: int = 1, height: float = 3.6, **options: Any) -> tuple[Figure, Any]:
    fig, axes = plt.subplots(rows, columns, figsize=(10, height), layout="constrained", squeeze=False, **options)
    plt.close(fig)  # else a notebook shows it twice: once for pyplot, once as the cell's value
    fig.suptitle(title)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=COLOURS)
    return fig, axes


def plain_log_ticks(axis: Any) -> None:
    axis.set_major_formatter(LogFormatter())
    axis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(2, 0.6)))
