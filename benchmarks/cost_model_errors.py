"""The fit to the published times, and its errors on the families that it leaves out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations

import numpy as np

from bn3dlab.calibration.published import Row
from bn3dlab.calibration.solver import Fit, Floats, Problem, modelled
from bn3dlab.emulator.chips import find_chip

# The families that alone show a mechanism, so that no fit without them can know its constant.
ALONE = {
    "same_address950": "cores that read one address",
    "same_address910": "cores that read one address, and short runs past L2",
    "floor_mod": "integer Div",
}
_DIFFERENT = 1.1  # two times are in an order if they differ by more


def _problem(chip: str, rows: Sequence[Row]) -> tuple[Problem, list[str]]:
    """With each measurement's group. The prior is the middle of the bounds, which no fit has moved."""
    fitted = {name: entry for name, entry in find_chip(chip).uncertain.items() if entry.origin == "fitted"}
    centre = {name: float(np.sqrt(np.prod(entry.bounds))) for name, entry in fitted.items()}
    taken = [(each, row.group) for row in rows if row.fitted for each in (row.figure, *row.pipes)]
    return Problem(chip, [each for each, _ in taken], centre), [group for _, group in taken]


def _point(problem: Problem, constants: Mapping[str, float]) -> Floats:
    return np.clip(np.log([constants[name] for name in problem.names]), problem.low, problem.high)


def fit_published(chip: str, rows: Sequence[Row], rounds: int, progress: Callable[[str], None]) -> Fit:
    problem, _ = _problem(chip, rows)
    return problem.descend(_point(problem, find_chip(chip).constants), rounds, progress)


def left_out(
    chip: str,
    rows: Sequence[Row],
    constants: Mapping[str, float],
    groups: Collection[str] | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> dict[str, float]:
    """Each row's error, modelled / published - 1, under constants that are fitted without its family.

    Each such fit takes two steps from `constants`, and all share one matrix of derivatives.
    """
    problem, group_of = _problem(chip, rows)
    start = _point(problem, constants)
    errors = problem.errors(start)
    slopes = problem.derivatives(start, errors)
    found: dict[str, float] = {}
    for group in groups or dict.fromkeys(row.group for row in rows):
        progress(f"without {group}")
        used = np.array(group_of) != group
        point, _ = problem.solve(start, errors, slopes, used)
        point, _ = problem.solve(point, problem.errors(point), slopes, used)
        left = [row for row in rows if row.group == group]
        times = modelled(chip, [row.figure for row in left], problem.constants(point))
        found |= {row.name: time / row.figure.time_us - 1 for row, time in zip(left, times, strict=True)}
    return found


def misordered(rows: Sequence[Row], errors: Mapping[str, float]) -> tuple[list[tuple[str, str]], int]:
    """The pairs within a family that the model has the wrong way round or level, and how many pairs there are."""
    ranked = sorted(rows, key=lambda row: row.figure.time_us)
    times = {row.name: row.figure.time_us * (1 + errors[row.name]) for row in rows}
    pairs = [
        (fast.name, slow.name)
        for fast, slow in combinations(ranked, 2)
        if fast.family == slow.family and slow.figure.time_us > _DIFFERENT * fast.figure.time_us
    ]
    return [(fast, slow) for fast, slow in pairs if times[fast] >= times[slow]], len(pairs)


def interval(errors: Collection[float]) -> tuple[float, float]:
    """The factors on a modelled time that take in nine in ten of the published ones."""
    factor = float(np.exp(np.quantile(np.abs(np.log1p(list(errors))), 0.9, method="higher")))
    return 1 / factor, factor
