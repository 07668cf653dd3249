"""Shows a report's verdict and plots, as the error explorer's widgets or as a notebook's static output."""

import asyncio
import base64
import html
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import ipywidgets
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from bn3dlab import backends, operators
from bn3dlab.checks import experiments
from bn3dlab.checks.one_case import check
from bn3dlab.core.case import parse_dtype, parse_shape, shape_text
from bn3dlab.core.errors import Bn3dlabError, NotJudged
from bn3dlab.core.journal import outcome_of
from bn3dlab.core.progress import HEADLESS
from bn3dlab.emulator import CHIPS
from bn3dlab.emulator.chips import find_chip
from bn3dlab.operators import Operator, Option, loader
from bn3dlab.operators.distributions import DISTRIBUTIONS
from bn3dlab.plots import precision
from bn3dlab.plots.style import banner, text_html
from bn3dlab.precision.report import Report

MOST_ROWS = 1_000_000
_MOST_EMULATED_ROWS = 100_000
_A_DUMP = "a dump"
_UNSET = "dump's or default"
_WATCH_SECONDS = 1
_TILING = {"tile": Option(0), "cores": Option(0)}


@dataclass(frozen=True, repr=False)
class Unjudged:
    """Stands for the report of a kernel that ran, where nothing shows whether its values are right."""

    operator: Operator
    asked: Mapping[str, Any]
    reason: str
    passed, outputs = False, ()

    @property
    def headline(self) -> str:
        return f"NOT JUDGED: {self.reason}"

    def __repr__(self) -> str:
        return self.headline


def verdict_of(operator: Any, shape: Any = None, **keywords: Any) -> Report | Unjudged:
    """Checks one case, by default the operator's own. It returns also after a finding, or where nothing was judged."""
    try:
        return cast(Report, outcome_of(check, operator, shape="default" if shape is None else shape, **keywords))
    except NotJudged as error:
        return Unjudged(operators.find(operator), {"shape": shape, **keywords}, str(error))


@dataclass(frozen=True)
class _Section:
    title: str
    advice: str
    draw: Callable[[], Figure]

    @property
    def heading(self) -> str:
        return f"<h3>{html.escape(self.title)}</h3><p>{html.escape(self.advice)}</p>"


def _result_sections(report: Report) -> Iterator[_Section]:
    if not report.outputs:  # the kernel crashed or was stopped
        return
    advice = "Blocks and stripes point to the tiling, and noise to arithmetic."
    yield _Section("Where is it wrong?", advice, partial(precision.error_map, report))
    yield _Section("How large?", "Rounding ends to the left of the limit.", partial(precision.errors, report))
    advice = "A few channels that stand out point to their parameters."
    yield _Section("Which channel?", advice, partial(precision.error_by_channel, report))
    advice = (
        "The condition number is the sum of the terms' sizes over the size of the result. Where it is large, any "
        "fp32 kernel has a large relative error. Rounding lies under the dashed line; a bug lies above it."
    )
    yield _Section("Bug or conditioning?", advice, partial(precision.error_against_conditioning, report))
    if report.steps:
        advice = "The formula's steps in plain fp32, beside float64. A kernel's own intermediates cannot be seen."
        yield _Section("Which step?", advice, partial(precision.step_shares, report))


def _experiment_sections(report: Report, most_rows: int) -> Iterator[_Section]:
    """Yields the sections that run kernels of their own, and so take longer."""
    if not report.outputs:
        return
    operator, case = operators.find(report.operator or report.case.operator), report.case
    distribution, chip = report.asked.get("distribution"), report.chip or report.asked.get("chip")
    target = {"backend": report.asked.get("backend", "auto"), "chip": chip}
    if distribution and "arithmetic" in case.options and operator.options["arithmetic"].choices:
        yield _Section(
            "Speed against error",
            "Each choice of arithmetic, on this case and these inputs.",
            lambda: precision.speed_against_error(experiments.speed_and_error(report, distribution=distribution)),
        )
    if operator.numerics.small_case:
        yield _Section(
            "Can the check fail?",
            f"Each row is a wrong result in {case.dtype}, on inputs that expose it. Shaded cells are misjudgements.",
            lambda: precision.standards(experiments.standards_table(operator, dtype=case.dtype, **target)),
        )
    summed = [name for name in operator.numerics.summed if name in report.outputs]
    if summed and "one_sign" in operator.numerics.distributions:
        most_rows = min(most_rows, _MOST_EMULATED_ROWS) if target["backend"] == "sim" else most_rows
        rows = [10**n for n in range(2, 9) if 10**n <= max(most_rows, 100)]
        yield _Section(
            "Long sums",
            "With terms of one sign, a running sum loses more with every row, while blocks keep the error flat.",
            lambda: precision.summation_growth(
                experiments.summation_growth(operator, output=summed[0], rows=rows, **target)
            ),
        )
        if "merge" in case.options:
            yield _Section(
                "Merging the cores' sums",
                "An atomic merge adds them in the order in which they finish, so its last bits change from run to run.",
                lambda: precision.merge_spread(
                    experiments.merge_spread(operator, shape=(1024, 64), output=summed[0], chip=chip)
                ),
            )


def _png(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png", dpi=90)
    return data.getvalue()


def _verdict_banner(report: Report | Unjudged) -> str:
    if isinstance(report, Unjudged):
        return banner("NOT JUDGED", report.reason)
    return banner("PASSED" if report.passed else "FAILED", str(report))


def show_report(report: Report | Unjudged, most_rows: int = MOST_ROWS) -> None:
    """Displays all that the explorer shows of a report, as a notebook's static output."""
    display(HTML(_verdict_banner(report)))
    if isinstance(report, Unjudged):
        return
    for section in [*_result_sections(report), *_experiment_sections(report, most_rows)]:
        display(HTML(section.heading))
        try:
            display(Image(_png(section.draw())))
        except Bn3dlabError as error:
            if report.passed:
                raise
            # An experiment runs the same faulty kernel, and must not cut its report short.
            display(HTML(text_html(f"Not drawn: {error}")))
    display(HTML(f"<h3>The whole report</h3>{text_html(report.details())}"))


def _stamp(dump: str) -> object:
    """Returns a value that changes when a dump is written again."""
    try:
        path = Path(os.path.expanduser(dump))
        files = sorted([path, *path.glob("*"), *path.glob("*/*")])  # no deeper: a mistyped path may be a huge tree
        return [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
    except (OSError, ValueError):
        return None


def _error_text(error: Exception) -> str:
    return error.for_python() if isinstance(error, Bn3dlabError) else f"{type(error).__name__}: {error}"


def _sections_html(sections: Iterable[_Section]) -> str:
    parts = []
    for section in sections:
        try:
            data = base64.b64encode(_png(section.draw())).decode()
            picture = f'<img class="bn3dlab-plot" style="max-width: 100%" src="data:image/png;base64,{data}">'
        except Exception as error:  # the verdict and the other sections still stand
            picture = text_html(f"Not drawn: {_error_text(error)}")
        parts += [section.heading, picture]
    return "".join(parts)


class Explorer:
    """Runs a check whenever one of `controls` changes, and shows its `report`. An empty control is left unset."""

    def __init__(self, operator: Any, start: Mapping[str, Any], most_rows: int) -> None:
        self.report: Report | None = None
        self._first = operators.find(operator)
        self._most_rows = most_rows
        self._require_outputs = start.get("require_outputs")
        self._adjusting = False
        self._used: Mapping[str, Any] = {}
        self.controls: dict[str, Any] = {}
        self.message, self.plots, self.details, self.experiments = (ipywidgets.HTML() for _ in range(4))
        names = sorted({*operators.names(), *loader.defined, self._first.name})
        self._operator = ipywidgets.Dropdown(options=names, value=self._first.name, description="operator")
        kept = ("backend", "chip")
        self._operator.observe(lambda _: self._lay_out({name: self.controls[name].value for name in kept}), "value")
        self.again = ipywidgets.Button(description="Check again")
        self.again.on_click(lambda _: self._update())
        self._row = ipywidgets.Box(layout={"flex_flow": "row wrap"})
        self.more = ipywidgets.Accordion([self.details, self.experiments], titles=["The whole report", "Experiments"])
        self.more.observe(self._run_experiments, "selected_index")
        self.widget = ipywidgets.VBox([self._row, self.message, self.plots, self.more])
        self._lay_out(start)

    def _find(self) -> Operator:
        """Returns the chosen operator. One that has a folder is found anew, so that an edit to its op.py is seen."""
        name = self._operator.value
        return self._first if name == self._first.name and not self._first.home else operators.find(name)

    def _lay_out(self, start: Mapping[str, Any]) -> None:
        """Makes the controls for the operator's own layouts, options and distributions, and runs the first check."""
        self._clear("Checking…")
        try:
            operator = self._find()
        except Bn3dlabError as error:
            self._clear("Error", str(error))
            return
        given = {name: value for name, value in start.items() if value is not None}
        self._kept = {name: given[name] for name in ("config", "seed", "timeout", "memory_limit") if name in given}
        if shape := given.get("shape"):
            given["shape"] = shape_text(parse_shape(shape))
        choices = {
            "dtype": ["", *operator.dtypes],
            "layout": ["", *operator.layouts],
            "backend": ["auto", *backends.BACKENDS],
            "chip": ["", *CHIPS],
            **{name: ["", *option.choices] for name, option in operator.options.items() if option.choices},
            "distribution": ["ordinary", *{**operator.numerics.distributions, **DISTRIBUTIONS}, _A_DUMP],
        }
        controls = {}
        for name, values in choices.items():
            labelled = [(value or ("default" if name == "chip" else _UNSET), value) for value in values]
            value = operators.choose(name, given.get(name, values[0]), values)
            controls[name] = ipywidgets.Dropdown(options=labelled, value=value)
        hints = {name: _UNSET for name, option in operator.options.items() if not option.choices}
        hints |= {"shape": _UNSET, "tensors": "a dump's path", "tile": "elements in a tile", "cores": "for the tiles"}
        for name, hint in hints.items():
            own = given.get(name, "")
            text = json.dumps(own) if isinstance(own, dict) else str(own)  # a project's row, by its cells
            controls[name] = ipywidgets.Text(text, placeholder=hint, continuous_update=False)
        for name, control in controls.items():
            control.description, control.style.description_width = name, "95px"
            control.observe(self._update, "value")
        self._operator.style.description_width = "95px"
        self.controls = {"operator": self._operator, **controls}
        self._row.children = [*self.controls.values(), self.again]
        self._update()

    def _adjust_controls(self, change: Any) -> None:
        """Sets the controls that one change implies."""
        controls, shape = self.controls, self.controls["shape"]
        if change.owner is controls["tensors"]:
            controls["distribution"].value = _A_DUMP if change.new.strip() else "ordinary"
        if change.owner is controls.get("testcase") and change.new.strip():  # a row has its own
            shape.value = controls["dtype"].value = controls["layout"].value = ""
        if change.owner is controls["tensors"] or (change.owner is controls["distribution"] and change.new == _A_DUMP):
            # These described other data. Only raw files need them.
            dump = controls["tensors"].value.strip()
            if not (dump and any(Path(os.path.expanduser(dump)).glob("*.[bB][iI][nN]"))):
                shape.value = controls["dtype"].value = ""
        elif controls["distribution"].value != _A_DUMP and change.owner is controls["layout"]:
            with suppress(Bn3dlabError, KeyError):  # the check names a bad shape
                old, new = (layout or next(iter(self._find().layouts)) for layout in (change.old, change.new))
                if old != new:
                    axes = dict(zip(old, parse_shape(shape.value), strict=False))
                    shape.value = shape_text(tuple(axes[axis] for axis in new))

    def _check(self, dump: str | None) -> Report:
        operator = self._find()
        chosen = {name: control.value.strip() for name, control in self.controls.items() if control.value.strip()}
        for name, option in {**operator.options, **_TILING}.items():
            if name in chosen:
                chosen[name] = option.from_text(name, chosen[name])
        del chosen["operator"]
        chosen = {"shape": "default", **chosen, "tensors": dump}
        if dump is not None:
            chosen |= {"distribution": None, "require_outputs": self._require_outputs}
        return cast(Report, outcome_of(check, operator, **chosen, **self._kept, progress=False))

    def _watch(self, report: Report, dump: str, stamp: object) -> None:
        """Withdraws the report when its dump changes. It does not check again, since the dump may be half written."""
        if self.report is not report:
            return
        if _stamp(dump) != stamp:
            self._clear("The dump has changed", 'Press "Check again".')
            return
        with suppress(RuntimeError):  # outside Jupyter there is no event loop
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch, report, dump, stamp)

    def _clear(self, word: str, text: str = "") -> None:
        self.report = None
        self.message.value = banner(word, text)
        self.details.value = self.plots.value = self.experiments.value = ""
        self.more.layout.display = "none"  # its sections would be blank
        self._show_used(dict.fromkeys(self._used, _UNSET))

    def _show_used(self, used: Mapping[str, Any]) -> None:
        """Makes each empty text box show the value that the verdict used."""
        self._used = used
        for name, control in self.controls.items():
            if name in used and isinstance(control, ipywidgets.Text):
                control.placeholder = str(used[name])

    def _update(self, change: Any = None) -> None:
        if self._adjusting:
            return
        try:
            self._adjusting = True
            if change:
                self._adjust_controls(change)
            self._clear("Checking…")
            dump = self.controls["tensors"].value.strip() if self.controls["distribution"].value == _A_DUMP else None
            if dump == "":
                self._clear("No dump yet", 'Type its path into "tensors".')
                return
            stamp = dump and _stamp(dump)
            report = self.report = self._check(dump)
            self.plots.value = _sections_html(_result_sections(report))
            self.message.value, self.details.value = _verdict_banner(report), text_html(report.details())
            self.more.layout.display = None
            self._show_used({**report.options, "shape": shape_text(report.case.shape)})
            if dump:
                self._watch(report, dump, stamp)
        except KeyboardInterrupt:
            self._clear("Interrupted")
        except NotJudged as error:
            self._clear("NOT JUDGED", str(error))
        except Exception as error:  # a widget's callback has nowhere else to show it
            self._clear("Error", _error_text(error))
        finally:
            self._adjusting = False
        self._run_experiments()

    def _run_experiments(self, change: Any = None) -> None:
        """Runs the experiments, once for each report and only while their section is open."""
        if (report := self.report) and self.more.selected_index == 1 and not self.experiments.value:
            self.experiments.value = "Running…"
            shown = "Interrupted."
            with suppress(KeyboardInterrupt):
                shown = _sections_html(_experiment_sections(report, self._most_rows))
            if self.report is report:  # Jupyter may run a widget's callback beside the loop that watches the dump
                self.experiments.value = shown or "There are none to show."

    def _ipython_display_(self) -> None:
        display(self.widget)


def explorer(
    report: Report | Unjudged, distribution: str | None = None, tensors: str | None = None, most_rows: int = MOST_ROWS
) -> Explorer | None:
    """Returns the explorer, set to what a report's check was asked. A headless run has no user, and gets None."""
    if HEADLESS in os.environ:
        return None
    distribution = distribution or report.asked.get("distribution") or "ordinary"
    spelt = distribution.strip().replace(" ", "_").replace("-", "_")
    start = {**report.asked, "tensors": str(tensors or ""), "distribution": _A_DUMP if tensors else spelt}
    operator = operators.find(
        report.operator if isinstance(report, Unjudged) else report.operator or report.case.operator
    )
    if start.get("dtype") is not None:
        start["dtype"] = parse_dtype(start["dtype"], operator.dtypes)
    if start.get("chip") is not None:
        start["chip"] = find_chip(start["chip"]).name
    return Explorer(operator, start, most_rows)
