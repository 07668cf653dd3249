"""The commands `export` and `compare`."""

import sys
from typing import Any

import click

import bn3dlab
from bn3dlab.cli.options import baseline_option, json_option, results_option, show


@click.command()
@click.argument("operator", required=False)
@click.option("-o", "--out", metavar="DIR", help="The folder to write. [export or patch, in the results folder]")
@results_option
@click.option("--storage", metavar="URL", help="The server that holds the trials, if `tune` was given one.")
@click.option("--full", is_flag=True, help="Write the self-check's data in full, and not as inputs that repeat.")
@click.option("--format", default="cmake", help="cmake, ops-nn for a project, or patch for constants. [cmake]")
@click.option("--budget", type=int, help="How many cases to search, for each chip and build. [50; 100 for a patch]")
@baseline_option
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Write the tuned AscendC kernels as stand-alone CMake projects with their trials, or as a patch."""
    from bn3dlab.exporter import Patch  # brings in numpy, which --help does not need

    exported = bn3dlab.export(**options)
    show(as_json, exported.to_dict(), exported)
    if isinstance(exported, Patch) and exported.problem:
        sys.exit(2 if exported.file else 1)


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--tolerance", type=float, help="The slowdown allowed beyond the noise. [0.1 measured, 0.01 modelled]")
@click.option(
    "--storage", metavar="URL", multiple=True, help="The server that `tune` was given. Twice: OLD's, then NEW's."
)
@json_option
def compare(as_json: bool, **options: Any) -> None:
    """Compare two results folders. Exits with 1 if NEW is slower or less correct than OLD."""
    comparison = bn3dlab.compare(**options)
    show(as_json, comparison.to_dict(), comparison)
    sys.exit(0 if comparison.passed else 1)
