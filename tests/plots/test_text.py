"""Users' names are drawn as they are written."""

import io
from html.parser import HTMLParser
from pathlib import Path

import pytest
from matplotlib.text import Text
from support import BN

from bn3dlab import notebook_runner, operators, plots
from bn3dlab.checks.search_report import Coverage, Fault, SearchReport
from bn3dlab.checks.trial import Trial, failed_with
from bn3dlab.emulator import Finding
from bn3dlab.plots.style import figure

NAME = r"_<b>$a_b_c$ \$ `x`"


def test_a_name_is_no_formula_and_stays_in_the_legend():
    fig, ((panel,),) = figure(NAME)
    panel.loglog([1, 1000], [1, 1000], label=NAME)
    panel.plot([1], [1])
    panel.set_xlabel(NAME)
    legend = fig.legend()
    other = plots.losses({NAME: [1], "b": [1]})
    other.axes[0].barh([NAME], [1])
    for each in fig, other:
        each.savefig(io.BytesIO(), format="png", dpi=20)
        assert not any(text.get_parse_math() for text in each.findobj(Text) if NAME in text.get_text())
    assert [text.get_text().strip() for text in legend.texts] == [NAME]
    assert all(label.get_parse_math() for label in panel.get_xticklabels())


@pytest.mark.filterwarnings("error")
def test_no_letter_is_drawn_as_a_box():
    fig, _ = figure("用例 µs")
    fig.savefig(io.BytesIO(), format="png", dpi=20)
    assert fig.get_suptitle() in ("用例 µs", r"\u7528\u4f8b µs")


def test_a_reports_heading_has_no_markup_but_its_own():
    report = notebook_runner.Report(NAME, None, None, "", f"{NAME}\r\r# {NAME}", "", {"p": NAME}, {}, [])
    source = notebook_runner._heading(report).source
    assert not set(source) & set("$\\`\r\n") and "<b>" not in source and source.count("a_b_c") == 4


class Page(HTMLParser):
    """Collects a page's tags, and its text within and outside closed folds."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.folds, self.shown, self.folded = set(), [], "", ""
        self.feed(html.data)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.folds += ["open" not in dict(attributes)] if tag == "details" else []

    def handle_endtag(self, tag):
        if tag == "details":
            self.folds.pop()

    def handle_data(self, data):
        if any(self.folds):
            self.folded += data
        else:
            self.shown += data


def test_a_review_keeps_source_and_messages_as_text_and_folds_the_rest():
    text = "</pre><i>&amp; $x$ 用例"
    file = Path("<u>.asc").resolve()
    file.write_bytes("".join(f"line{n}; // {text}\f\r\n" for n in range(1, 301)).encode("gbk"))
    case, finding = operators.find(BN).case((1, 1, 1, 1, 1)), Finding("race", str(file), 100, text)
    failed = failed_with(finding, case, "sim", None)
    fault = Fault("race", str(file), 100, Trial(case, "sim", None, None, "ordinary", 0), failed, text, "")
    coverage = Coverage({(str(file), 50): True, (str(file), 200): False})
    report = SearchReport(**vars(failed), faults=[fault], coverage=coverage, remarks=[text])
    pages = [Page(show(report)) for show in (plots.search_verdict, plots.fault_list, plots.marked_source)]
    assert all(text in page.shown and "<u>.asc" in page.shown and not page.tags & {"i", "u"} for page in pages)
    unjudged = SearchReport(**vars(failed), unjudged=[text])
    assert Page(plots.search_verdict(unjudged)).shown.startswith("NOT JUDGED")
    source = pages[-1]
    assert f"100   line100; // {text}\fFault 1, race: {text}" in source.shown and "200 ! line200;" in source.shown
    assert "line50;" in source.folded and "line50;" not in source.shown
