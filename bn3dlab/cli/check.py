"""The command that judges results."""

import json
import sys
from typing import Any

import click

import bn3dlab
from bn3dlab.cli.options import OperatorCommand, json_option, limit_options, one_case, only_given, show
from bn3dlab.core.errors import HazardError, NotJudged


def _config(ctx: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text is None or text in ("default", "baseline"):
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise click.BadParameter(f"""expected JSON such as '{{"cores": 8}}', or default; not {text!r}.""") from None


config_option = click.option(
    "--config", metavar="JSON", callback=_config, help="The knobs. [the tuned ones, else or for a project the default]"
)


@click.command(cls=OperatorCommand)
@one_case
@click.option("--tensors", metavar="PATH", help="A dump: .npz, .safetensors, .pt, or a folder of .npy or .bin files.")
@click.option("--require-outputs/--no-require-outputs", default=None, help="Refuse a dump that lacks an output. [yes]")
@click.option("--cases", metavar="FILE", help="A CSV of cases, ours or ops-test-kit's, instead of --shape.")
@click.option("--max-elements", type=int, help="Leave out the cases of the list that have a larger tensor.")
@click.option("--budget", type=int, help="The cases to run in a search. Named ones are then its start. [240]")
@config_option
@click.option("--distribution", help="Of the seeded inputs, such as large_mean or extremes. [ordinary]")
@click.option("--tile", type=int, help="Elements in each of your kernel's tiles, to name the wrong ones.")
@click.option("--cores", type=int, help="The cores that share those tiles, to name the wrong ones.")
@limit_options
@json_option
def check(as_json: bool, cases: str | None, **options: Any) -> None:
    """Find a case on which OPERATOR fails against float64, and say where it is wrong and why.

    With no case named, it searches shapes, dtypes, options and values. A dump holds the inputs, named as the
    operator's arguments, and your kernel's outputs, which are then judged.
    """
    if cases is None and options.pop("max_elements") is not None:
        raise click.UsageError("--max-elements chooses among --cases.")
    try:
        given = only_given(options)
        report = bn3dlab.check(**given) if cases is None else bn3dlab.check_cases(cases_file=cases, **given)
    except (HazardError, NotJudged) as error:
        if error.report is not None:
            show(as_json, error.report.to_dict(), error.report.details())
        if isinstance(error, HazardError) and hasattr(error.report, "faults"):  # which has said it all
            sys.exit(1)
        raise
    show(as_json, report.to_dict(), report.details())
    sys.exit(0 if report.passed else 1 if getattr(report, "failures", True) else 2)
