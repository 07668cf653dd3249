"""The error explorer's sections. The widgets and a headless run draw the same ones."""

import html
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

from bn3dlab import operators
from bn3dlab.checks import experiments
from bn3dlab.core.errors import Bn3dlabError
from bn3dlab.plots import accuracy, precision
from bn3dlab.plots.style import GREEN, GREY, RED
from bn3dlab.precision.report import Report

MOST_ROWS = 1_000_000


@dataclass(frozen=True)
class Section:
    title: str
    advice: str
    draw: Callable[[], Figure]

    @property
    def heading(self) -> str:
        return f"<h3>{html.escape(self.title)}</h3><p>{html.escape(self.advice)}</p>"


def of_the_result(report: Report) -> Iterator[Section]:
    plots: list[tuple[str, str, Callable[[Report], Figure]]] = [
        ("Where is it wrong?", "Blocks and stripes point to the tiling, and noise to arithmetic.", accuracy.error_map),
        ("How large?", "Rounding ends to the left of the limit.", accuracy.errors),
        ("Which channel?", "A few channels that stand out point to their parameters.", precision.error_by_channel),
        (
            "Bug or conditioning?",
            "The condition number is the sum of the terms' sizes over the size of the result. Where it is large, any "
            "fp32 kernel has a large relative error. Rounding lies under the dashed line; a bug lies above it.",
            precision.error_against_conditioning,
        ),
    ]
    for title, advice, plot in plots:
        yield Section(title, advice, partial(plot, report))
    if report.steps:
        advice = "The formula's steps in plain fp32, beside float64. A kernel's own intermediates cannot be seen."
        yield Section("Which step?", advice, partial(precision.step_shares, report))


def of_the_operator(report: Report, most_rows: int) -> Iterator[Section]:
    """Experiments, which run kernels of their own and so take longer."""
    operator, case = operators.find(report.operator or report.case.operator), report.case
    distribution = report.asked.get("distribution")
    if distribution and "arithmetic" in case.options and operator.options["arithmetic"].choices:
        yield Section(
            "Speed against error",
            "Each choice of arithmetic, on this case and these inputs.",
            lambda: precision.speed_against_error(experiments.speed_and_error(report, distribution=distribution)),
        )
    if operator.numerics.small_case:
        yield Section(
            "Can the check fail?",
            f"Each row is a wrong result in {case.dtype}, on inputs that expose it. Shaded cells are misjudgements.",
            lambda: precision.standards(experiments.standards_table(operator, dtype=case.dtype)),
        )
    summed = [name for name in operator.numerics.summed if name in report.outputs]
    if summed and "one_sign" in operator.numerics.distributions:
        rows = [10**n for n in range(2, 9) if 10**n <= max(most_rows, 100)]
        yield Section(
            "Long sums",
            "With terms of one sign, a running sum loses more with every row, while blocks keep the error flat.",
            lambda: precision.summation_growth(experiments.summation_growth(operator, output=summed[0], rows=rows)),
        )
        if "merge" in case.options:
            yield Section(
                "Merging the cores' sums",
                "An atomic merge adds them in the order in which they finish, so its last bits change from run to run.",
                lambda: precision.merge_spread(experiments.merge_spread(operator, shape=(1024, 64), output=summed[0])),
            )


def png(figure: Figure) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png", dpi=90)
    return data.getvalue()


def as_text(text: str) -> str:
    style = "white-space: pre-wrap; word-break: normal; line-height: 1.3"
    return f'<pre style="{style}">{html.escape(text)}</pre>'


def banner(word: str, text: str = "") -> str:
    colour = {"PASSED": GREEN, "FAILED": RED}.get(word, GREY)
    return (
        f'<div class="bn3dlab-verdict" style="border-left: 8px solid {colour}; background: {colour}22; padding: 8px">'
        f'<b style="color: {colour}; font-size: 1.4em">{html.escape(word)}</b>{as_text(text)}</div>'
    )


def verdict(report: Report) -> str:
    return banner("PASSED" if report.passed else "FAILED", str(report))


def show_report(report: Report, most_rows: int = MOST_ROWS) -> None:
    """All that the explorer shows of a report, as a notebook's static output."""
    from IPython.display import HTML, Image, display

    display(HTML(verdict(report)))
    for section in [*of_the_result(report), *of_the_operator(report, most_rows)]:
        display(HTML(section.heading))
        try:
            display(Image(png(section.draw())))
        except Bn3dlabError as error:
            if report.passed:
                raise
            # An experiment runs the same faulty kernel, and must not cut its report short.
            display(HTML(as_text(f"Not drawn: {error}")))
    display(HTML(f"<h3>The whole report</h3>{as_text(report.details())}"))
