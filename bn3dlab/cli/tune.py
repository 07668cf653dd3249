"""The commands that search, and show what was stored."""

import sys
from typing import Any

import click

import bn3dlab
from bn3dlab import workspace
from bn3dlab.cli.options import (
    OperatorCommand,
    baseline_option,
    json_option,
    one_case,
    only_given,
    results_option,
    show,
    trials_option,
)
from bn3dlab.core.errors import CheckFailed, NotJudged, NoWinner

storage_option = click.option("--storage", metavar="URL", help="postgresql://USER@HOST/DATABASE, for hosts to share.")
sampler_option = click.option("--sampler", help="bayes, random, or Optuna's tpe, nsga2 or gp. [bayes]")


def _knobs(given: tuple[str, ...]) -> dict[str, list[str] | None] | None:
    knobs: dict[str, list[str] | None] = {}
    for name, equals, values in (text.replace(" ", "").partition("=") for text in given):
        if name in knobs:
            raise click.UsageError(f"--knob names {name} twice. List its values in one, as {name}=1,2.")
        knobs[name] = values.split(",") if equals else None
    return knobs or None


@click.command(cls=OperatorCommand)
@one_case
@click.option("--cases", metavar="FILE", help="A CSV of shape, dtype and layout, or `networks`, instead of --shape.")
@click.option("--joint", is_flag=True, help="Search one configuration for all of --cases.")
@click.option("--knob", multiple=True, metavar="NAME[=1,2]", help="Search only these knobs or constants of the source.")
@click.option("--find-knobs", is_flag=True, help="Find the source's constants that move the time, and search those.")
@trials_option
@results_option
@storage_option
@click.option("--devices", metavar="0,1,2,3", help="One worker for each of these cards. [the current card]")
@sampler_option
@click.option("--warm-start/--no-warm-start", default=True, help="First try what won on similar cases or on sim.")
@click.option("--timeout", type=float, metavar="SECONDS", help="The limit on one launch. [120]")
@click.option("--build-timeout", type=float, metavar="SECONDS", help="The limit on one build. [300]")
@click.option("--memory-limit", type=float, metavar="MIB", help="The limit on one worker. [3/4 of what is free]")
@click.option("--remeasure", is_flag=True, help="Time the stored trials and the winner again.")
@baseline_option
@json_option
def tune(as_json: bool, cases: str | None, joint: bool, knob: tuple[str, ...], **options: Any) -> None:
    """Search OPERATOR's knobs for one case or a list of them, and store each winner."""
    from bn3dlab.tuning.sweep import Sweep  # brings in numpy, which --help does not need

    if joint and cases is None:
        raise click.UsageError("--joint needs a list of cases, given with --cases.")
    given = only_given(options | {"knobs": _knobs(knob)})
    try:
        result = bn3dlab.tune(**given) if cases is None else bn3dlab.tune_cases(cases_file=cases, joint=joint, **given)
    except NoWinner as error:
        show(as_json, error.sweep.to_dict(), error.sweep)
        raise
    show(as_json, result.to_dict(), result)
    if isinstance(result, Sweep):
        if result.default_fault:
            raise CheckFailed("The winner is stored, but the default configuration fails. Correct the kernel.")
    elif any(outcome.failed for outcome in result.outcomes):
        sys.exit(1)
    if not result.passed:
        raise NotJudged("Any winners are stored, but not all of their values could be judged.")


@click.command()
@click.argument("t4_file")
@click.option("--trials", type=int, help="How many points to visit. [100]")
@click.option("--seed", type=int, help="Seeds the search. [0]")
@sampler_option
@json_option
def replay(as_json: bool, **options: Any) -> None:
    """Run the search against the recorded times in T4_FILE."""
    replayed = bn3dlab.replay(**only_given(options))
    show(as_json, replayed.to_dict(), replayed)


@click.command()
@results_option
@storage_option
@json_option
def studies(results: str | None, storage: str | None, as_json: bool) -> None:
    """Show the stored sweeps, those of earlier kernels too."""
    sweeps = bn3dlab.load_sweeps(results, storage=storage)
    text = "\n\n".join(f"{sweep}\nStudy:    {sweep.study}" for sweep in sweeps)
    empty = f"No studies in {'that storage' if storage else workspace.results_folder(results)}."
    show(as_json, {"studies": [sweep.to_dict() for sweep in sweeps]}, text or empty)
