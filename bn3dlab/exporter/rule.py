"""Searches the default rule of a kernel with a tiling.h, which its export runs on every shape that was not tuned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bn3dlab.checks import guard
from bn3dlab.core.case import Case, config_text
from bn3dlab.core.errors import CheckFailed
from bn3dlab.exporter.bundle import Winner
from bn3dlab.operators import Operator


@dataclass
class RuleGuard:
    budget: int
    searched: list[str] = field(default_factory=list)  # a line for each search

    def search(
        self, operator: Operator, chip: str, options: Mapping[str, Any], winners: Sequence[Winner]
    ) -> list[Case]:
        """Searches one build on one chip, and returns the cases that it ran. Raises CheckFailed unless all pass."""
        tuned = [operator.case(each.case.shape, each.case.dtype, each.case.layout, **options) for each in winners]
        run = {"backend": "sim", "chip": chip, "config": "default", "progress": False, **options}
        report = guard.search_shapes(operator, [*operator.examples(options), *tuned], self.budget, **run)
        rule = f"the default rule of {operator.name} on an emulated {chip}"
        if not report.passed:
            faults = "\n".join([*map(str, report.faults), *report.unjudged])
            raise CheckFailed(f"Nothing was exported, since {rule} fails, and untuned shapes would run it.\n{faults}")
        built_for = f" ({config_text(dict(options))})" if options else ""
        self.searched.append(f"Searched {rule}{built_for} and found no fault: {guard.extent(report)}")
        return [each.trial.case for each in report.tried]
