"""The command that judges results."""

import json
import sys
from typing import Any

import click

import bn3dlab
from bn3dlab.cli.options import (
    OperatorCommand,
    baseline_option,
    case_options,
    json_option,
    limit_options,
    only_given,
    show,
)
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
@click.argument("operators", metavar="NAME_OR_FOLDER...", nargs=-1, required=True)
@case_options
@click.option("--tensors", metavar="PATH", help="A dump: .npz, .safetensors, .pt, or a folder of .npy or .bin files.")
@click.option("--require-outputs/--no-require-outputs", default=None, help="Refuse a dump that lacks an output. [yes]")
@click.option("--cases", metavar="FILE", help="A CSV of cases, ours or ops-test-kit's, instead of --shape.")
@click.option("--max-elements", type=int, help="Leave out the cases of the list that have a larger tensor.")
@click.option("--budget", type=int, help="The cases to run in a search. Named ones are then its start. [240]")
@config_option
@click.option("--distribution", help="Of the seeded inputs, such as large_mean or extremes. [ordinary]")
@click.option("--tile", type=int, help="Elements in each of your kernel's tiles, to name the wrong ones.")
@click.option("--cores", type=int, help="The cores that share those tiles, to name the wrong ones.")
@baseline_option
@click.option("--write-baseline", metavar="FILE", help="Accept every fault that is found, and list it there.")
@click.option("--changed-since", metavar="REF", help="Only the operators whose files differ from that git commit's.")
@click.option("--sarif", metavar="FILE", help="Also write the faults as SARIF 2.1.0.")
@click.option("--details", is_flag=True, help="Print the whole report of a pass too.")
@limit_options
@json_option
def check(operators: tuple[str, ...], as_json: bool, details: bool, cases: str | None, **options: Any) -> None:
    """Find a case on which an operator fails against float64, and say where it is wrong and why.

    With no case named, it searches shapes, dtypes, options and values. A dump holds the inputs, named as the
    operator's arguments, and your kernel's outputs, which are then judged.

    A folder is an operator project, or holds them at any depth. Several operators are checked side by side.
    """
    if cases is None and options.pop("max_elements") is not None:
        raise click.UsageError("--max-elements chooses among --cases.")
    try:
        given = only_given(options | {"operator": operators if operators[1:] else operators[0]})
        report = bn3dlab.check(**given) if cases is None else bn3dlab.check_cases(cases_file=cases, **given)
    except (HazardError, NotJudged) as error:
        if error.report is not None:
            show(as_json, error.report.to_dict(), error.report.details())
        if hasattr(error.report, "faults" if isinstance(error, HazardError) else "operators"):  # it has said it all
            sys.exit(error.exit_status)
        raise
    show(as_json, report.to_dict(), report.details() if details or not report.passed else report)
    sys.exit(0 if report.passed else 1 if getattr(report, "failures", True) else 2)
