"""The short search of shapes by which `tune` and `export` guard a configuration that will serve untuned ones."""

from collections.abc import Sequence
from typing import Any

from bn3dlab.checks.search import report_of_search
from bn3dlab.checks.search_report import SearchReport
from bn3dlab.core.case import Case
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator

BUDGET = 50  # which allows six builds: two tiling keys in each of three dtypes


def search_shapes(operator: Operator, starts: Sequence[Case], budget: int = BUDGET, **keywords: Any) -> SearchReport:
    """Searches on ordinary values, and returns the report whatever it holds. `keywords` are those of `search`."""
    fixed: dict[str, Any] = {"budget": budget, "distribution": "ordinary", "guarding": True}
    return report_of_search(operator, starts, **fixed | keywords)


def extent(report: SearchReport) -> str:
    """Says what was searched, and what was left out, as the end of a sentence."""
    cases = [each.trial.case for each in report.tried]
    dtypes = ", ".join(dict.fromkeys(case.dtype for case in cases))
    sizes = f"{min(case.elements for case in cases):,} to {max(case.elements for case in cases):,} elements"
    return " ".join([f"{counted(len(cases), 'case')} in {dtypes}, of {sizes}, with ordinary values.", *report.remarks])
