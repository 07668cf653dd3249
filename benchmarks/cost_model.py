"""Compares the cost model with the published times, and fits it to them: `python -m benchmarks.cost_model`."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import click
import numpy as np
from tabulate import tabulate

from benchmarks.recordings import recorded
from bn3dlab.calibration.card_fit import Fit, Floats, Measurement, Problem, modelled
from bn3dlab.calibration.programs import Probe, timings
from bn3dlab.emulator.chips import CHIPS, FITTED, SPREAD, doubt, find_chip

_NOISE = {"card": 0.06, "simulator": 0.09}
# A pipe's time helps to tell the constants apart, but the profiler does not say just what it counts.
_PIPE_NOISE = {"V": 0.12, "MTE2": 0.15, "MTE3": 0.15, "S": 0.3}
_ROWS_OF_AN_OPERATOR = 8  # its rows err alike, so together they weigh no more than these
_SET_UP_US = 1.0  # of the launch, which the profiler counts to S
# The families that alone show a mechanism, so that no fit without them can know its constant.
ALONE = {
    "same_address950": "cores that read one address",
    "same_address910": "cores that read one address, and short runs past L2",
    "floor_mod": "integer Div",
    "empty950": "more blocks than cores",
}
_LINEAR = 0.02  # an error that moves by less is taken from its slopes, and its program is not run again
_DIFFERENT = 1.1  # two times are in an order if they differ by more
_LEAST_RANGE = 1.05  # the fit knows nothing of the model's own faults, so it is never trusted further


@dataclass(frozen=True)
class PublishedTime:
    name: str
    family: str  # rows are left out by what comes before a slash, and put in order by the whole
    fitted: bool  # False for the rows that are kept to check the fit
    figure: Measurement
    pipes: tuple[Measurement, ...]

    @property
    def group(self) -> str:
        return self.family.partition("/")[0]


def _row(cells: dict[str, str], program: Probe) -> PublishedTime:
    time = float(cells["published"])
    scale = float(cells["scale"] or 1)
    metric = cells["metric"]
    time_us = time / find_chip(cells["chip"]).constants["clock_mhz"] if metric == "vector_cycles" else time
    figure = Measurement(program, time_us, None if metric == "task_us" else "V", scale, _NOISE[cells["timed_on"]])
    pipes = tuple(
        Measurement(program, float(busy) - _SET_UP_US * (pipe == "S"), pipe, scale, _PIPE_NOISE[pipe])
        for pipe, busy in (word.split("=") for word in cells["pipes_us"].split())
    )
    return PublishedTime(cells["name"], cells["family"], cells["use"] == "fit", figure, pipes)


def published(chip: str) -> list[PublishedTime]:
    """Returns the times of the small programs."""
    return [_row(cells, program) for cells, program in timings(chip)]


def operators(chip: str, longest_us: float = np.inf) -> list[PublishedTime]:
    """Returns the times of whole operators. Each operator is a family."""
    found = recorded(chip, longest_us)
    counts = Counter(cells["operator"] for cells, _ in found)
    rows = []
    for cells, recording in found:
        noise = _NOISE["card"] * max(1, counts[cells["operator"]] / _ROWS_OF_AN_OPERATOR) ** 0.5
        figure = Measurement(recording, float(cells["published_us"]), noise=noise)  # type: ignore[arg-type]
        rows.append(PublishedTime(cells["name"], cells["operator"], True, figure, ()))
    return rows


def _problem(chip: str, rows: Sequence[PublishedTime]) -> tuple[Problem, list[str]]:
    """Returns the fit and each measurement's group. The prior is the middle of the bounds, which no fit has moved."""
    fitted = {name: entry for name, entry in find_chip(chip).uncertain.items() if entry.origin == "fitted"}
    centre = {name: float(np.sqrt(np.prod(entry.bounds))) for name, entry in fitted.items()}
    taken = [(each, row.group) for row in rows if row.fitted for each in (row.figure, *row.pipes)]
    return Problem(chip, [each for each, _ in taken], centre), [group for _, group in taken]


def _point(problem: Problem, constants: Mapping[str, float]) -> Floats:
    return np.clip(np.log([constants[name] for name in problem.names]), problem.low, problem.high)


def fit_published(chip: str, rows: Sequence[PublishedTime], rounds: int, progress: Callable[[str], None]) -> Fit:
    problem, _ = _problem(chip, rows)
    return problem.descend(_point(problem, find_chip(chip).constants), rounds, progress)


def left_out(
    chip: str,
    rows: Sequence[PublishedTime],
    constants: Mapping[str, float],
    groups: Collection[str] | None = None,
    progress: Callable[[str], None] = lambda text: None,
    slopes: Floats | None = None,
) -> dict[str, float]:
    """Returns each row's error, modelled / published - 1, under constants that are fitted without its family.

    Each such fit takes two steps from `constants`, and all share one matrix of derivatives, which a fit may give.
    """
    problem, group_of = _problem(chip, rows)
    start = _point(problem, constants)
    errors = problem.errors(start)
    slopes = problem.derivatives(start, errors) if slopes is None else slopes
    found: dict[str, float] = {}
    for group in groups or dict.fromkeys(row.group for row in rows):
        progress(f"without {group}")
        used = np.array(group_of) != group
        point, _ = problem.solve(start, errors, slopes, used)
        moved = errors + slopes @ (point - start)
        far = np.flatnonzero(used & (np.abs(moved - errors) > _LINEAR)).tolist()
        moved[far] = problem.errors(point, far)
        point, _ = problem.solve(point, moved, slopes, used)
        left = [row for row in rows if row.group == group]
        times = modelled(chip, [row.figure for row in left], problem.constants(point))
        found |= {row.name: time / row.figure.time_us - 1 for row, time in zip(left, times, strict=True)}
    return found


def misordered(rows: Sequence[PublishedTime], errors: Mapping[str, float]) -> tuple[list[tuple[str, str]], int]:
    """Returns the pairs within a family that the model has the wrong way round or level, and the number of pairs."""
    ranked = sorted(rows, key=lambda row: row.figure.time_us)
    times = {row.name: row.figure.time_us * (1 + errors[row.name]) for row in rows}
    pairs = [
        (fast.name, slow.name)
        for fast, slow in combinations(ranked, 2)
        if fast.family == slow.family and slow.figure.time_us > _DIFFERENT * fast.figure.time_us
    ]
    return [(fast, slow) for fast, slow in pairs if times[fast] >= times[slow]], len(pairs)


def _shares(chip: str, row: PublishedTime, constants: Mapping[str, float]) -> tuple[float, float]:
    """Returns the shares that starting and little-known work have in a row's time."""
    launch, scale = row.figure.program.model(chip, constants), row.figure.scale
    if row.figure.pipe:
        return 0, 0
    time_us = row.figure.read(launch)
    return (launch.fixed_us + launch.fetch_us) / time_us, launch.guessed_us * scale / time_us


def spread(
    rows: Sequence[PublishedTime], errors: Mapping[str, float], shares: Mapping[str, tuple[float, float]]
) -> float:
    """Returns the spread that takes in nine in ten of the rows, without the widening for little-known work."""
    needed = [
        abs(np.log1p(errors[row.name])) / np.log(doubt(shares[row.name][0], 0, spread=1))
        for row in rows
        if row.group not in ALONE
    ]
    return float(np.quantile(needed, 0.9, method="higher"))


def _say(text: str) -> None:
    click.echo(text, err=True)


def _summary(title: str, rows: Sequence[PublishedTime], errors: Mapping[str, float]) -> str:
    sizes = np.abs([errors[row.name] for row in rows])
    worst = max((row for row in rows if row.group not in ALONE), key=lambda row: abs(errors[row.name]))
    wrong, pairs = misordered(rows, errors)
    return (
        f"{title}: {len(rows)} rows, median error {np.median(sizes):.1%}, {(sizes <= 0.25).sum()} within 25%, "
        f"worst {errors[worst.name]:+.0%} ({worst.name}) apart from {', '.join(ALONE)}; "
        f"{pairs - len(wrong)} of {pairs} pairs in order" + "".join(f"\n  not {a} < {b}" for a, b in wrong)
    )


def _table(fits: Mapping[str, Fit], spread: float) -> str:
    lines = [
        "# Written by `python -m benchmarks.cost_model --fit --leave-out --write`: [value, low, high].",
        "version = 2",
        f"spread = {spread:.3f}",
    ]
    for chip, fit in fits.items():
        lines += ["", f"[{chip}]"]
        for name, value in fit.constants.items():
            (low, high), bounds = fit.ranges[name], CHIPS[chip].uncertain[name].bounds
            low, high = np.clip([min(low, value / _LEAST_RANGE), max(high, value * _LEAST_RANGE)], *bounds)
            lines.append(f"{name} = {[float(f'{number:.3g}') for number in (value, low, high)]}")
    return "\n".join(lines) + "\n"


@click.command()
@click.option("--fit", "refit", is_flag=True, help="Fit the constants anew, starting from the stored ones.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Of derivatives, in the fit.")
@click.option("--leave-out", is_flag=True, help="Also give each family's errors under a fit without it.")
@click.option("--write", is_flag=True, help="Store the fit in native/emulator/fitted.toml.")
def main(refit: bool, rounds: int, leave_out: bool, write: bool) -> None:
    """Compare the cost model with the published times, and fit it to them."""
    if write and not refit:
        raise click.UsageError("--write stores a new fit, so it needs --fit.")
    small: list[PublishedTime] = []
    whole, fits = {}, {}
    shares: dict[str, tuple[float, float]] = {}
    errors: dict[str, float] = {}
    left: dict[str, float] = {}
    for chip in CHIPS:
        small += published(chip)
        whole[f"Operators on {chip}"] = operators(chip)
        own = [*published(chip), *whole[f"Operators on {chip}"]]
        if refit:
            fits[chip] = fit_published(chip, own, rounds, _say)
        constants = fits[chip].constants if refit else {}
        times = modelled(chip, [row.figure for row in own], constants)
        errors |= {row.name: time / row.figure.time_us - 1 for row, time in zip(own, times, strict=True)}
        if leave_out:
            slopes = fits[chip].slopes if refit else None
            left |= left_out(chip, own, {**CHIPS[chip].constants, **constants}, progress=_say, slopes=slopes)
            shares |= {row.name: _shares(chip, row, constants) for row in own}
    sets = {"Small programs": small, **whole}
    rows = [row for own in sets.values() for row in own]
    cells = [
        (row.name, row.figure.time_us, "fit" if row.fitted else "check", errors[row.name], left.get(row.name))
        for row in rows
    ]
    click.echo(
        tabulate(cells, ["row", "published, us", "use", "error", "left out"], floatfmt=("", ".4g", "", "+.0%", "+.0%"))
    )
    for title, own in sets.items():
        click.echo(_summary(f"{title}, fitted on", [row for row in own if row.fitted], errors))
    click.echo(_summary("Never fitted on", [row for row in rows if not row.fitted], errors))
    widest = max(spread(own, left, shares) for own in sets.values()) if leave_out and refit else SPREAD
    for title, own in sets.items() if leave_out else ():
        click.echo(_summary(f"{title}, with each family left out", own, left))
        inside = sum(abs(np.log1p(left[row.name])) <= np.log(doubt(*shares[row.name], spread=widest)) for row in own)
        click.echo(f"  {inside} of {len(own)} inside their interval")
    if refit:
        table = _table(fits, widest)
        if write:
            FITTED.write_text(table)
        else:
            click.echo(table)


if __name__ == "__main__":
    main()
