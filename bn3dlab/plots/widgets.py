"""The error explorer: widgets that run a check and draw it."""

import html
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import ipywidgets
from matplotlib.figure import Figure

from bn3dlab import backends, operators
from bn3dlab.api import experiments
from bn3dlab.api.checking import check
from bn3dlab.core.case import DTYPES, parse_shape, shape_text
from bn3dlab.core.errors import Bn3dlabError
from bn3dlab.core.progress import HEADLESS
from bn3dlab.operators import choose
from bn3dlab.operators.numerics import DUMP
from bn3dlab.plots import accuracy, precision
from bn3dlab.precision.report import Report

_A_DUMP = "a dump"


def _figures(report: Report, distribution: str) -> Iterator[Figure]:
    yield accuracy.errors(report)
    yield precision.error_by_channel(report)
    yield precision.error_against_conditioning(report)
    if report.steps:
        yield precision.step_shares(report)
    if "arithmetic" in report.case.options and report.backend != DUMP and distribution != _A_DUMP:
        yield precision.speed_against_error(experiments.speed_and_error(report, distribution=distribution))


def _image(figure: Figure) -> ipywidgets.Image:
    figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    return ipywidgets.Image(value=png.getvalue(), format="png", layout={"width": "900px", "max_width": "100%"})


def _text(text: str) -> str:
    return f'<pre style="white-space: pre-wrap; line-height: 1.3">{html.escape(text)}</pre>'


class Explorer:
    """`controls` holds the widgets by name, and `report` the check that is shown."""

    def __init__(self, operator: str, start: Mapping[str, Any]) -> None:
        self.report: Report | None = None
        self.message, self.details, self.plots = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.VBox()
        self._operator = ipywidgets.Dropdown(options=operators.names(), value=operator, description="operator")
        self._operator.observe(lambda _: self._lay_out({}), "value")
        self._row = ipywidgets.Box(layout={"flex_flow": "row wrap"})
        more = ipywidgets.Accordion([self.details], titles=["The whole report"])
        self.widget = ipywidgets.VBox([self._row, self.message, self.plots, more])
        self._lay_out(start)

    def _lay_out(self, start: Mapping[str, Any]) -> None:
        """Each operator has layouts, options and distributions of its own."""
        operator = operators.find(self._operator.value)
        shape = start.get("shape") or operator.numerics.small_case.get("shape") or min(operator.bench_shapes)
        choices = {
            "dtype": list(DTYPES),
            "layout": list(operator.layouts),
            "backend": ["auto", *backends.BACKENDS],
            **{name: option.choices for name, option in operator.options.items() if option.choices},
            "distribution": ["ordinary", *operator.numerics.distributions, _A_DUMP],
        }
        controls = {
            name: ipywidgets.Dropdown(options=values, value=choose(name, start.get(name) or values[0], values))
            for name, values in choices.items()
        }
        for name, option in operator.options.items():
            if not option.choices:
                controls[name] = ipywidgets.FloatText(start.get(name, option.default))
        controls["shape"] = ipywidgets.Text(shape_text(shape), continuous_update=False)
        controls["tensors"] = ipywidgets.Text(
            start.get("tensors", ""), placeholder="a dump's path", continuous_update=False
        )
        for name, control in controls.items():
            control.description, control.style.description_width = name, "95px"
            control.observe(self._update, "value")
        self._operator.style.description_width = "95px"
        self.controls = {"operator": self._operator, **controls}
        self._row.children = list(self.controls.values())
        self._update()

    def _update(self, change: Any = None) -> None:
        controls = self.controls
        if change and change.owner is controls["tensors"] and controls["distribution"].value != _A_DUMP:
            controls["distribution"].value = _A_DUMP  # which comes back here
            return
        if change and change.owner is controls["layout"]:
            with suppress(Bn3dlabError, KeyError):  # the check names a bad shape
                axes = dict(zip(change.old, parse_shape(controls["shape"].value), strict=False))
                if (moved := shape_text(tuple(axes[axis] for axis in change.new))) != controls["shape"].value:
                    controls["shape"].value = moved  # as does this
                    return
        chosen = {name: control.value for name, control in controls.items()}
        distribution, self.message.value = chosen["distribution"], _text("Checking…")
        if distribution == _A_DUMP:
            path = chosen["tensors"] = chosen["tensors"].strip()
            raw = os.path.isdir(path) and any(name.lower().endswith(".bin") for name in os.listdir(path))
            chosen |= {"distribution": None} | ({} if raw else {"shape": None, "dtype": None})
        else:
            chosen["tensors"] = None
        shown = self.plots.children
        try:
            self.report = check(**chosen, progress=False)
            self.plots.children = [*map(_image, _figures(self.report, distribution))]
            self.message.value, self.details.value = _text(str(self.report)), _text(self.report.details())
        except (Bn3dlabError, OSError, MemoryError) as error:
            self.report, self.plots.children, self.details.value = None, [], ""
            self.message.value = _text(f"Error: {error}")
        for image in shown:
            image.close()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self.widget)


def explorer(report: Report, distribution: str = "ordinary", tensors: str = "") -> Explorer | None:
    """The explorer, set to a report's case. A headless run has nobody to use it, and gets None."""
    if HEADLESS in os.environ:
        return None
    start = {**report.case.to_dict(), "backend": None if report.backend == DUMP else report.backend}
    spelt = distribution.strip().replace(" ", "_").replace("-", "_")
    start |= {"tensors": str(tensors), "distribution": _A_DUMP if tensors else spelt}
    return Explorer(report.case.operator, start)
