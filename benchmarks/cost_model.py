"""`python -m benchmarks.cost_model`."""

from collections.abc import Mapping, Sequence

import click
import numpy as np
from tabulate import tabulate

from benchmarks import cost_model_errors
from bn3dlab.calibration.published import Row, published
from bn3dlab.calibration.solver import Fit, modelled
from bn3dlab.emulator.chips import CHIPS, FITTED, INTERVAL

_LEAST_RANGE = 1.05  # the fit knows nothing of the model's own faults, so it is never trusted further


def _say(text: str) -> None:
    click.echo(text, err=True)


def _summary(title: str, rows: Sequence[Row], errors: Mapping[str, float]) -> str:
    sizes = np.abs([errors[row.name] for row in rows])
    worst = max(
        (row for row in rows if row.group not in cost_model_errors.ALONE), key=lambda row: abs(errors[row.name])
    )
    wrong, pairs = cost_model_errors.misordered(rows, errors)
    return (
        f"{title}: {len(rows)} rows, median error {np.median(sizes):.1%}, {(sizes <= 0.25).sum()} within 25%, "
        f"worst {errors[worst.name]:+.0%} ({worst.name}) apart from {', '.join(cost_model_errors.ALONE)}; "
        f"{pairs - len(wrong)} of {pairs} pairs in order" + "".join(f"\n  not {a} < {b}" for a, b in wrong)
    )


def _table(fits: Mapping[str, Fit], interval: tuple[float, float]) -> str:
    lines = [
        "# Written by `python -m benchmarks.cost_model --fit --leave-out --write`: [value, low, high].",
        "version = 1",
        f"interval = [{interval[0]:.2f}, {interval[1]:.2f}]",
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
    """Set the cost model against the published times, and fit it to them."""
    if write and not refit:
        raise click.UsageError("--write stores a new fit, so it needs --fit.")
    rows, fits = [], {}
    errors: dict[str, float] = {}
    left: dict[str, float] = {}
    for chip in CHIPS:
        rows += (own := published(chip))
        if refit:
            fits[chip] = cost_model_errors.fit_published(chip, own, rounds, _say)
        constants = fits[chip].constants if refit else {}
        times = modelled(chip, [row.figure for row in own], constants)
        errors |= {row.name: time / row.figure.time_us - 1 for row, time in zip(own, times, strict=True)}
        if leave_out:
            left |= cost_model_errors.left_out(chip, own, {**CHIPS[chip].constants, **constants}, progress=_say)
    cells = [
        (row.name, row.figure.time_us, "fit" if row.fitted else "check", errors[row.name], left.get(row.name))
        for row in rows
    ]
    click.echo(
        tabulate(cells, ["row", "published, us", "use", "error", "left out"], floatfmt=("", ".4g", "", "+.0%", "+.0%"))
    )
    click.echo(_summary("Fitted on", [row for row in rows if row.fitted], errors))
    click.echo(_summary("Never fitted on", [row for row in rows if not row.fitted], errors))
    if leave_out:
        click.echo(_summary("With its family left out", rows, left))
    if refit:
        table = _table(fits, cost_model_errors.interval(left.values()) if leave_out else INTERVAL)
        FITTED.write_text(table) if write else click.echo(table)


if __name__ == "__main__":
    main()
