"""Users' names are drawn as they are written."""

import io

import pytest
from matplotlib.text import Text

from bn3dlab import notebook_runner, plots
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
