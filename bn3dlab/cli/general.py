"""The commands for notebooks, benchmarks and set-up."""

import sys
from typing import Any

import click

import bn3dlab
from bn3dlab import workspace
from bn3dlab.cli.options import (
    OperatorCommand,
    json_option,
    kernel_options,
    only_given,
    results_option,
    show,
    trials_option,
)


@click.command()
@click.argument("notebooks", nargs=-1)
@click.option("-p", "--parameter", "given", type=(str, str), multiple=True, metavar="NAME VALUE", help="Repeatable.")
@results_option
@json_option
def run(notebooks: tuple[str, ...], given: tuple[tuple[str, str], ...], results: str | None, as_json: bool) -> None:
    """Run notebooks headless, by name or path (default: quickstart)."""
    from bn3dlab import notebook_runner

    reports = []
    for report in notebook_runner.run(notebooks or ["quickstart"], given, results):
        reports.append(report.to_dict())
        if not as_json:
            click.echo(f"{report.summary}\nReport: {report.html}".lstrip())
        if report.error:
            click.echo(
                f"Error: {report.name} {'failed' if report.failed else 'was NOT JUDGED'}: {report.error}", err=True
            )
    passed = not any(report["error"] for report in reports)
    if as_json:
        show(True, {"passed": passed, "reports": reports}, "")
    sys.exit(0 if passed else 1 if any(report["failed"] for report in reports) else 2)


@click.command(cls=OperatorCommand)
@click.argument("operator", required=False)
@click.option("--shape", "shapes", multiple=True, help="In the operator's default layout. Repeatable. [its own]")
@click.option("--dtype", "dtypes", multiple=True, help="Repeatable. [all]")
@click.option("--layout", "layouts", multiple=True, help="Repeatable. [all]")
@kernel_options
@trials_option
@click.option("--rounds", type=int, help="Interleaved rounds for each case. [15]")
@click.option("--peers/--no-peers", default=True, help="Also time numpy and, if it is installed, torch.")
@results_option
@json_option
def bench(as_json: bool, **options: Any) -> None:
    """Tune each case, then time it beside its peers and the memory roof. OPERATOR may also be BatchNorm3d."""
    benchmark = bn3dlab.bench(**only_given(options))
    show(as_json, benchmark.to_dict(), benchmark)
    sys.exit(1 if benchmark.identity.get("faults") else 0)


@click.command()
@click.option("--card", is_flag=True, help="Build, launch, check and profile on a card, and write a file to send us.")
@results_option
@json_option
def doctor(card: bool, results: str | None, as_json: bool) -> None:
    """Say which back ends work here, and why the others do not."""
    from bn3dlab.doctor import describe, describe_card, examine, examine_card

    if card:
        report = examine_card(results)
        show(as_json, report, describe_card(report))
        sys.exit(0 if report["passed"] else 1)
    report = examine()
    show(as_json, report, describe(report))
    sys.exit(0 if any(state["works"] for state in report["backends"].values()) else 1)


@click.command()
@click.argument("name")
@click.option("--project", is_flag=True, help="Write an operator project in ops-nn's form into ./NAME, and adopt it.")
@json_option
def new(name: str, project: bool, as_json: bool) -> None:
    """Write a small working kernel with its op.py into kernels/NAME, to start from."""
    written = bn3dlab.new(name, project)
    steps = [f"  bn3dlab {command} {name}" for command in ("check", "tune")]
    show(
        as_json, {"written": [*map(str, written)]}, "\n".join([*(f"Wrote {file}" for file in written), "Next:", *steps])
    )


@click.command()
@click.argument("path")
@click.option("--name", help="The operator's name in this workspace. [the project's]")
@click.option("--op-type", help="Which OpDef, if the project has several.")
@json_option
def adopt(path: str, name: str | None, op_type: str | None, as_json: bool) -> None:
    """Make the operator project in PATH an operator of this workspace. This builds and runs the project's code."""
    adoption = bn3dlab.adopt(path, name, op_type)
    show(as_json, adoption.to_dict(), adoption)


@click.command()
@click.argument("folder", default=".")
@json_option
def init(folder: str, as_json: bool) -> None:
    """Copy the kernels and notebooks into FOLDER for editing. Existing files are kept."""
    written, kept = workspace.init(folder)
    text = f"Copied {len(written)} files and kept {len(kept)}. Commands that you run in that folder use these copies."
    show(as_json, {"written": [*map(str, written)], "kept": [*map(str, kept)]}, text)
