"""The error explorer: widgets that run a check and draw it."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets

from bn3dlab import backends, operators
from bn3dlab.checks.one_case import check
from bn3dlab.core.case import parse_shape, shape_text
from bn3dlab.core.errors import Bn3dlabError
from bn3dlab.core.journal import outcome_of
from bn3dlab.core.progress import HEADLESS
from bn3dlab.emulator import CHIPS
from bn3dlab.operators import Operator, Option, loader
from bn3dlab.plots import sections
from bn3dlab.precision.report import Report

_A_DUMP = "a dump"
_UNSET = "dump's or default"
_WATCH_SECONDS = 1
_TILING = {"tile": Option(0), "cores": Option(0)}


def _stamp(dump: str) -> object:
    """Changes when a dump is written again."""
    try:
        path = Path(os.path.expanduser(dump))
        files = sorted([path, *path.glob("*"), *path.glob("*/*")])  # no deeper: a mistyped path may be a huge tree
        return [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
    except (OSError, ValueError):
        return None


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, Bn3dlabError) else f"{type(error).__name__}: {error}"


def _drawn(section: sections.Section) -> list[Any]:
    try:
        layout = {"width": "900px", "max_width": "100%"}
        picture = ipywidgets.Image(value=sections.png(section.draw()), format="png", layout=layout)
    except Exception as error:  # the verdict and the other sections still stand
        picture = ipywidgets.HTML(sections.as_text(f"Not drawn: {_described(error)}"))
    return [ipywidgets.HTML(section.heading), picture]


def _replace(box: Any, children: list[Any]) -> None:
    shown, box.children = box.children, children
    for widget in shown:
        widget.close()


class Explorer:
    """`controls` holds the widgets by name, and `report` the check that is shown. An empty control is left unset."""

    def __init__(self, operator: Any, start: Mapping[str, Any], most_rows: int = sections.MOST_ROWS) -> None:
        self.report: Report | None = None
        self._first, self._most_rows = operators.find(operator), most_rows
        self._lock, self._superseded, self._adjusting = threading.Lock(), threading.Event(), False
        self.message, self.details = ipywidgets.HTML(), ipywidgets.HTML()
        self.plots, self.experiments = ipywidgets.VBox(), ipywidgets.VBox()
        names = sorted({*operators.names(), *loader.defined, self._first.name})
        self._operator = ipywidgets.Dropdown(options=names, value=self._first.name, description="operator")
        self._operator.observe(lambda _: self._lay_out({"backend": self.controls["backend"].value}), "value")
        self.again = ipywidgets.Button(description="Check again")
        self.again.on_click(lambda _: self._update())
        self._row = ipywidgets.Box(layout={"flex_flow": "row wrap"})
        self.more = ipywidgets.Accordion([self.details, self.experiments], titles=["The whole report", "Experiments"])
        self.more.observe(self._experiment, "selected_index")
        self.widget = ipywidgets.VBox([self._row, self.message, self.plots, self.more])
        self._lay_out(start)

    def _find(self) -> Operator:
        """An operator that has a folder goes by its name, so that an edit to its op.py is seen."""
        name = self._operator.value
        return self._first if name == self._first.name and not self._first.home else operators.find(name)

    def _lay_out(self, start: Mapping[str, Any]) -> None:
        """Each operator has layouts, options and distributions of its own."""
        self._clear("Checking…")
        try:
            operator = self._find()
        except Bn3dlabError as error:
            self._clear("Error", str(error))
            return
        given = {name: value for name, value in start.items() if value is not None}
        self._kept = {name: given[name] for name in ("config", "seed") if name in given}
        if shape := given.get("shape", None if given.get("tensors") else operator.small_shape):
            given["shape"] = shape_text(parse_shape(shape))
        choices = {
            "dtype": ["", *operator.dtypes],
            "layout": ["", *operator.layouts],
            "backend": ["auto", *backends.BACKENDS],
            "chip": ["", *CHIPS],
            **{name: ["", *option.choices] for name, option in operator.options.items() if option.choices},
            "distribution": ["ordinary", *operator.numerics.distributions, _A_DUMP],
        }
        controls = {}
        for name, values in choices.items():
            labelled = [(value or ("default" if name == "chip" else _UNSET), value) for value in values]
            value = operators.choose(name, given.get(name, values[0]), values)
            controls[name] = ipywidgets.Dropdown(options=labelled, value=value)
        hints = {name: f"dump's, or {o.default}" for name, o in operator.options.items() if not o.choices}
        hints |= {"shape": "dump's", "tensors": "a dump's path", "tile": "elements in a tile", "cores": "for the tiles"}
        for name, hint in hints.items():
            controls[name] = ipywidgets.Text(str(given.get(name, "")), placeholder=hint, continuous_update=False)
        for name, control in controls.items():
            control.description, control.style.description_width = name, "95px"
            control.observe(self._update, "value")
        self._operator.style.description_width = "95px"
        self.controls = {"operator": self._operator, **controls}
        self._row.children = [*self.controls.values(), self.again]
        self._update()

    def _follow(self, change: Any) -> None:
        """Sets the controls that one change implies."""
        controls, shape = self.controls, self.controls["shape"]
        if change.owner is controls["tensors"] and change.new.strip():
            controls["distribution"].value = _A_DUMP
        if change.owner is controls["tensors"] or (change.owner is controls["distribution"] and change.new == _A_DUMP):
            # These described other data. Only raw files need them.
            if not any(Path(os.path.expanduser(controls["tensors"].value.strip())).glob("*.[bB][iI][nN]")):
                shape.value = controls["dtype"].value = ""
        elif controls["distribution"].value != _A_DUMP:
            operator = self._find()
            if change.owner is controls["distribution"] and not shape.value and (small := operator.small_shape):
                shape.value = shape_text(operator.in_layout(small, controls["layout"].value or None))
            if change.owner is controls["layout"]:
                with suppress(Bn3dlabError, KeyError):  # the check names a bad shape
                    old, new = (layout or next(iter(operator.layouts)) for layout in (change.old, change.new))
                    if old != new:
                        axes = dict(zip(old, parse_shape(shape.value), strict=False))
                        shape.value = shape_text(tuple(axes[axis] for axis in new))

    def _check(self) -> Report:
        operator = self._find()
        chosen = {name: control.value.strip() for name, control in self.controls.items() if control.value.strip()}
        for name, option in {**operator.options, **_TILING}.items():
            if name in chosen:
                chosen[name] = option.from_text(name, chosen[name])
        if chosen["distribution"] == _A_DUMP:
            chosen |= {"distribution": None, "tensors": chosen.get("tensors", "")}
            watched = chosen["tensors"], _stamp(chosen["tensors"]) if chosen["tensors"] else None, self._superseded
        else:
            chosen["tensors"], watched = None, None
        del chosen["operator"]
        report = outcome_of(check, operator, **chosen, **self._kept, progress=False)
        if watched:
            threading.Thread(target=self._watch, args=watched, daemon=True).start()
        return report

    def _watch(self, dump: str, stamp: object, superseded: threading.Event) -> None:
        """Withdraws the result and does not check again, since the dump may be half written."""
        while not superseded.wait(_WATCH_SECONDS):
            if _stamp(dump) != stamp:
                with self._lock:
                    if not superseded.is_set():
                        self._clear("The dump has changed", 'Press "Check again".')

    def _clear(self, word: str, text: str = "") -> None:
        self._superseded.set()
        self.report, self.message.value, self.details.value = None, sections.banner(word, text), ""
        _replace(self.plots, [])
        _replace(self.experiments, [])

    def _update(self, change: Any = None) -> None:
        if self._adjusting:
            return
        with self._lock:
            try:
                self._adjusting = True
                if change:
                    self._follow(change)
                self._clear("Checking…")
                self._superseded = threading.Event()
                report = self.report = self._check()
                self.plots.children = [part for each in sections.of_the_result(report) for part in _drawn(each)]
                self.message.value, self.details.value = sections.verdict(report), sections.as_text(report.details())
            except KeyboardInterrupt:
                self._clear("Interrupted")
            except Exception as error:  # a widget's callback has nowhere else to show it
                self._clear("Error", _described(error))
            finally:
                self._adjusting = False
        self._experiment()

    def _experiment(self, change: Any = None) -> None:
        """Only while their section is open."""
        with self._lock:
            if self.report and self.more.selected_index == 1 and not self.experiments.children:
                self.experiments.children = [ipywidgets.HTML("Running…")]
                parts: list[Any] = []
                try:
                    for section in sections.of_the_operator(self.report, self._most_rows):
                        parts += _drawn(section)
                finally:
                    _replace(self.experiments, parts or [ipywidgets.HTML("There are none to show.")])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self.widget)


def explorer(
    report: Report, distribution: str = "ordinary", tensors: str = "", most_rows: int = sections.MOST_ROWS
) -> Explorer | None:
    """The explorer, set to what a report's check was asked. A headless run has nobody to use it, and gets None."""
    if HEADLESS in os.environ:
        return None
    spelt = distribution.strip().replace(" ", "_").replace("-", "_")
    start = {**report.asked, "tensors": str(tensors), "distribution": _A_DUMP if tensors else spelt}
    if start.get("dtype") is not None:
        start["dtype"] = report.case.dtype
    if not tensors:
        start["shape"] = report.case.shape
    return Explorer(report.operator or report.case.operator, start, most_rows)
