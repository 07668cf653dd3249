"""Plots of errors."""

import numpy as np
from matplotlib.figure import Figure

from bn3dlab.plots.style import COLOURS, GREY, figure
from bn3dlab.precision.measures import BIN_EDGES
from bn3dlab.precision.report import Report


def errors(*verdicts: Report) -> Figure:
    """The share of elements whose error is at least each size: in units, which the gate uses, and in ULP."""
    made, ((in_units, in_ulp),) = figure("Error against float64", columns=2, height=4, sharey=True)
    words = [str(verdict.case).split() for verdict in verdicts]
    shared = [word for word in words[0] if all(word in each for each in words)]
    made.suptitle(f"Error against float64: {' '.join(shared)}")
    results = [
        (" ".join([*(word for word in own if word not in shared), name]), measured)
        for verdict, own in zip(verdicts, words, strict=True)
        for name, measured in verdict.outputs.items()
    ]
    for n, (label, measured) in enumerate(results):
        colour = COLOURS[n % len(COLOURS)]
        for panel, counts in [(in_units, measured.units_histogram), (in_ulp, measured.ulp_histogram)]:
            beyond = (np.cumsum(counts[::-1])[::-1] / measured.elements)[1:]
            name = f"{label}: at most {measured.max_units:.2f} units" if panel is in_units else None
            panel.plot(BIN_EDGES[1:-1], np.where(beyond > 0, beyond, np.nan), color=colour, label=name)
    for limit in {measured.limit_units for _, measured in results}:
        in_units.axvline(limit, color=GREY, linestyle="--")
        in_units.text(
            limit,
            0.98,
            f"limit {limit:g} ",
            rotation=90,
            ha="right",
            va="top",
            transform=in_units.get_xaxis_transform(),
        )
    in_units.set(xscale="log", yscale="log", xlabel="error in units, beyond half an ULP")
    in_units.set_ylabel("share of elements at or above")
    in_ulp.set(xscale="log", xlabel="error in ULP of the output")
    made.legend(loc="outside lower center", ncols=min(len(results), 3), frameon=False)
    return made
