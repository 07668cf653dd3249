"""Plots of training runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from bn3dlab.plots.style import BLUE, GREY, ORANGE, figure


def losses(curves: Mapping[str, Sequence[float]]) -> Figure:
    """Two loss curves, and the gap between them."""
    (first, a), (second, b) = curves.items()
    made, ((together, apart),) = figure("The same training with either layer", columns=2)
    together.plot(a, color=ORANGE, linewidth=3, label=first)
    together.plot(b, color=BLUE, linewidth=1, label=second)
    together.set(xlabel="step", ylabel="loss")
    together.legend(frameon=False)
    apart.plot(abs(np.subtract(a, b)), ".", color=GREY)
    apart.set_yscale("symlog", linthresh=1e-8)
    apart.set(xlabel="step", ylabel="difference between the losses", ylim=(0, 1))
    return made
