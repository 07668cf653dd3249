"""Tells a search's faults apart, shrinks the case of each, and finds its line."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeGuard

from bn3dlab.checks.explorer import STOPS, Explorer, Result
from bn3dlab.checks.shapes import cost, smaller
from bn3dlab.checks.trial import WRONG_VALUES
from bn3dlab.emulator import Finding, coverage
from bn3dlab.precision.report import Report
from bn3dlab.toolchain.source_lines import Place

_MOST_RUNS = 60
_MOST_COST = 12_000_000  # elements, in all the runs for one fault


def signature(result: Result) -> Hashable:
    """Returns what two cases share that fail of one fault. A NaN takes other mistakes than any number does."""
    finding, distribution = result.outcome.findings[0], result.probe.trial.distribution
    values = "" if finding.line else distribution if distribution in ("ordinary", "nan") else "hard"
    # Which buffer is the one too many depends on the shape.
    return finding.kind, finding.file, 0 if finding.kind == "capacity" else finding.line, values


def distinct(results: Iterable[Result]) -> list[Result]:
    """Returns the smallest case of each fault. Findings of one kind that come together are taken for one."""
    smallest: dict[Hashable, Result] = {}
    seen: set[tuple[str, str, int]] = set()
    for result in sorted((r for r in results if r.outcome.findings), key=lambda r: cost(r.probe.shape)):
        places = [(finding.kind, finding.file, finding.line) for finding in result.outcome.findings if finding.line]
        if not places:
            smallest.setdefault((signature(result), result.probe.key, result.probe.trial.backend), result)
        elif places[0] not in seen:
            smallest.setdefault(signature(result), result)
            seen.update(place for place in places if place[0] == places[0][0])
    return list(smallest.values())


def further_findings(results: Iterable[Result], shown: set[Place]) -> list[str]:
    """Lists the lines of the other findings, by kind and file, since one fault can hide another on every case."""
    lines: dict[tuple[str, str], set[int]] = {}
    for finding in (finding for result in results for finding in result.outcome.findings):
        if finding.line and (finding.file, finding.line) not in shown:
            lines.setdefault((finding.kind, finding.file), set()).add(finding.line)
    return [
        f"Also found, perhaps as an effect: {kind} at {file}: {', '.join(map(str, sorted(own)))}"
        for (kind, file), own in sorted(lines.items())
    ]


def without_echoes(explorer: Explorer, shrunk: Sequence[Result]) -> list[Result]:
    """Keeps one of the two cases where the same wrong values show on ordinary inputs and on hard ones."""

    def passes(result: Result, **changes: Any) -> bool | None:
        other = explorer.attempt(replace(result.probe.trial, **changes))
        return None if other is None else not other.outcome.findings

    of_values = [result for result in shrunk if result.outcome.findings[0].kind == WRONG_VALUES]
    ordinary = [result for result in of_values if result.probe.trial.distribution == "ordinary"]
    hard = [result for result in of_values if result not in ordinary]
    echoes = [result for result in hard if ordinary and passes(result, distribution="ordinary") is False]
    if len(echoes) < len(hard):  # ordinary inputs can hold a hard value by chance, as when two are equal
        echoes += [r for r in ordinary if any(passes(r, seed=r.probe.trial.seed + step) for step in (1, 2, 3))]
    return [result for result in shrunk if result not in echoes]


def _is_same_fault(other: Result | None, result: Result) -> TypeGuard[Result]:
    return other is not None and bool(other.outcome.findings) and signature(other) == signature(result)


def shrink(explorer: Explorer, best: Result, chip: str | None) -> Result:
    """Makes one axis after another as short as still shows the fault.

    It also moves the fault to `chip` if it shows there too, so that it is not taken for one of its own chip.
    """
    if best.outcome.findings[0].kind in STOPS or not best.has_values:  # each run would take long
        return best
    if chip != best.probe.trial.chip:
        moved = explorer.attempt(replace(best.probe.trial, chip=chip))
        best = moved if _is_same_fault(moved, best) else best
    costs: list[int] = []

    def fails_at(axis: int, size: int) -> bool:
        nonlocal best
        if len(costs) >= _MOST_RUNS or sum(costs) >= _MOST_COST or not 0 < size < best.probe.shape[axis]:
            return False
        result = explorer.attempt(best.probe.trial, explorer.shapes.tied(smaller(best.probe.shape, axis, size), axis))
        if result:
            costs.append(cost(result.probe.shape))
        best = result if _is_same_fault(result, best) else best
        return best is result

    shape = best.probe.shape
    axes, grains = sorted(range(len(shape)), key=lambda axis: shape[axis]), explorer.prober.grains(len(shape))
    for axis in axes:  # a fault of the tail often stays when whole tiles are taken away
        tails = (shape[axis] % whole for whole in (16, 64, 256, 4096))
        any(fails_at(axis, size) for size in sorted({grains[axis], 2 * grains[axis], *tails}))
    for axis in reversed(axes):
        passing = 0
        while (size := best.probe.shape[axis]) - passing > grains[axis]:
            middle = (size + passing) // 2 // grains[axis] * grains[axis]
            if middle <= passing or not fails_at(axis, middle):
                passing = max(middle, passing + 1)
    return best


class Lines:
    """Knows which of the user's lines each case ran."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._results = results
        self._places = cache(coverage.places)

    def run_by(self, results: Iterable[Result]) -> set[Place]:
        blocks: dict[str, set[int]] = {}
        for covered in filter(None, (result.outcome.covered for result in results)):
            blocks.setdefault(covered.library, set()).update(covered.blocks.tolist())
        return {p for library, own in blocks.items() for block in own for p in self._places(library).get(block, ())}

    def all(self) -> dict[Place, bool]:
        libraries = {result.outcome.covered.library for result in self._results if result.outcome.covered}
        run = self.run_by(self._results)
        return {place: place in run for each in libraries for own in self._places(each).values() for place in own}

    def blame(self, result: Result, report: Report, fallback: Place) -> Finding:
        """Gives a fault that has no line the first that no passing case ran, or else that of the wrong store."""
        finding = result.outcome.findings[0]
        if finding.line:
            return finding
        own, passed = self.run_by([result]), self.run_by(r for r in self._results if not r.outcome.findings)
        stores = {line for measures in report.outputs.values() for line in measures.tiling.get("lines", ())}
        suspects = own - passed if own & passed else set()
        file, line = min(suspects or {place for place in own if place[1] in stores}, default=fallback)
        return replace(finding, file=file, line=line)
