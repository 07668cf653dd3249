"""The commands that say where the time goes, and that hold the cost model to a card."""

import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import click

import bn3dlab
from bn3dlab.cli.check import config_option
from bn3dlab.cli.options import OperatorCommand, json_option, limit_options, one_case, only_given, results_option, show
from bn3dlab.core.errors import Bn3dlabError, CheckFailed, InputError

_FOR_A_CARD = {"constants", "rounds", "dry_run", "results"}
_NOT_COMPARED = "The results were not compared with the golden: `bn3dlab check` does that."
_FLAGS = {"constants": "constant", "files": "msprof", "kernels": "kernel"}


@click.command(cls=OperatorCommand)
@one_case
@click.option("--cases", metavar="FILE", help="Trace each case of a CSV, as `check --cases` takes it.")
@click.option("--max-elements", type=int, help="Leave out the cases of the list that have a larger tensor.")
@config_option
@click.option("--values/--timing-only", default=None, help="Compute the values too. [up to 8 MiB, or if they steer]")
@click.option("--knobs/--no-knobs", "try_knobs", default=True, help="Model each knob's other values, for the gains.")
@click.option("--perfetto", "--timeline", "timeline_file", metavar="FILE", help="Write a timeline for Perfetto.")
@limit_options
@json_option
def trace(as_json: bool, backend: str | None, timeline_file: str | None, cases: str | None, **options: Any) -> None:
    """Say why OPERATOR's AscendC kernel takes the time that it does on the emulator, and what would help most."""
    from bn3dlab.bottleneck import perfetto

    if backend not in (None, "auto", "sim"):
        raise InputError(f"trace runs on the emulator, so --backend can only be sim, not {backend!r}.")
    most = options.pop("max_elements")
    if cases is not None:
        if timeline_file or options["shape"]:
            raise InputError("--shape and --perfetto are for one case, so they do not go with --cases.")
        _trace_list(as_json, cases, most, only_given(options))
    if most is not None:
        raise click.UsageError("--max-elements chooses among --cases.")
    file = timeline_file and perfetto.target(timeline_file)
    run = bn3dlab.explain(timeline=bool(file), **only_given(options))
    run = replace(run, notes=[*run.notes, _NOT_COMPARED])
    if file and run.finished:
        click.echo(f"Wrote {run.write_timeline(file)}, which ui.perfetto.dev opens.", err=True)
    show(as_json, run.to_dict(), run.details())
    sys.exit(1 if run.findings else 0)


def _trace_list(as_json: bool, name: str, most: int | None, options: dict[str, Any]) -> NoReturn:
    """Traces each case. One that cannot run does not stop the others, and makes the exit status 2."""
    from bn3dlab.cases import case_file

    operator = bn3dlab.operators.find(options.pop("operator"))
    defaults = {key: options.pop(key) for key in ("dtype", "layout", *operator.options) if key in options}
    file = case_file.locate(operator, name)
    listed = case_file.read_cases(operator, file, defaults, options.get("chip"))
    chosen = [case for case in listed if most is None or operator.size_of(case) <= most]
    if not chosen:
        raise InputError(f"The smallest case of {file} has {min(map(operator.size_of, listed)):,} elements.")
    records, texts, statuses = [], [], set()
    for case in chosen:
        chip: dict[str, Any] = {"chip": chips[0]} if (chips := operator.chips_of(case)) else {}
        try:
            run = bn3dlab.explain(operator, timeline=False, **(chip | options | case.keywords()))
        except Bn3dlabError as error:
            records.append({**case.to_dict(), "error": str(error)})
            texts.append(f"{case}: NOT RUN. {error}")
            statuses.add(1 if isinstance(error, CheckFailed) else 2)
        else:
            records.append(run.to_dict())
            texts.append(run.details())
            statuses |= {1} if run.findings else set()
    texts += [f"Not run, for their size: {len(listed) - len(chosen)} more."] if len(chosen) < len(listed) else []
    show(as_json, {"file": str(file), "cases": records, "notes": [_NOT_COMPARED]}, "\n\n".join([*texts, _NOT_COMPARED]))
    sys.exit(min(statuses, default=0))


def _reset(chip: str | None, results: str | None) -> dict[str, Any]:
    from bn3dlab.emulator import calibrated, chips

    file, only = calibrated.path(results), chip and chips.find_chip(chip).name
    removed = [name for name in calibrated.read(file) if not only or name == only]
    for name in removed:
        calibrated.store(file, name, None)
    return {"removed": removed, "file": str(file)}


def _only(mode: str, given: dict[str, Any], allowed: Collection[str]) -> dict[str, Any]:
    for name in (name for name in given if name not in allowed):
        flag = "OPERATOR" if name == "operator" else f"--{_FLAGS.get(name, name.replace('_', '-'))}"
        raise InputError(f"{flag} has no meaning {mode}.")
    return given


@click.command(cls=OperatorCommand)
@click.argument("operator", required=False)
@click.option("--chip", help="[the card's; with --msprof, ascend950]")
@click.option("--constant", "constants", multiple=True, metavar="NAME", help="Fit only this one. Repeatable. [all]")
@click.option("--rounds", type=int, help="How often each program is timed. [5]")
@click.option("--dry-run", is_flag=True, help="Show the fit, and store nothing.")
@click.option("--reset", is_flag=True, help="Go back to the published constants, for --chip or for all.")
@click.option("--msprof", "files", multiple=True, metavar="PATH", help="A profile's CSV file or folder. Repeatable.")
@click.option("--kernel", "kernels", multiple=True, metavar="TEXT", help="Part of the name of OPERATOR's rows in it.")
@click.option("--shape", help="Of those rows, if the profile does not record it; likewise the next two.")
@click.option("--dtype")
@click.option("--layout")
@config_option
@results_option
@json_option
def calibrate(as_json: bool, reset: bool, **options: Any) -> None:
    """Fit the cost model to your card, which takes a few minutes.

    With --msprof it needs no card and stores nothing: it sets the profile's times against the model's, for OPERATOR
    or for every operator that it finds there.
    """
    given = {name: value for name, value in only_given(options).items() if value is not False and value != ()}
    if reset:
        done = _reset(_only("with --reset", given, ("chip", "results")).get("chip"), given.get("results"))
        removed = ", ".join(done["removed"])
        show(as_json, done, f"Removed from {done['file']}: {removed}." if removed else "No calibration to remove.")
    elif "files" in given:
        comparison = bn3dlab.compare_profile(**_only("with --msprof", given, given.keys() - _FOR_A_CARD))
        show(as_json, comparison.to_dict(), comparison)
    else:
        _only("without --msprof", given, ("chip", *_FOR_A_CARD))
        fitted = bn3dlab.calibrate(store=not given.pop("dry_run", False), **given)
        show(as_json, fitted.to_dict(), fitted)
