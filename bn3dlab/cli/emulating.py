"""`bn3dlab emulate`."""

import json
import re
import signal
import sys
from pathlib import Path

import click

from bn3dlab.core.errors import InputError
from bn3dlab.emulator import Limits, running


def _define(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise InputError(f"-D takes NAME=VALUE, not {text!r}.")
    return name, value if equals else "1"


@click.command()
@click.argument("file")
@click.argument("arguments", nargs=-1)
@click.option("-D", "defines", multiple=True, metavar="NAME=VALUE", help="A macro for the compiler. Repeatable.")
@click.option("-I", "folders", multiple=True, metavar="DIR", help="A folder of headers. Repeatable.")
@click.option("--source", "sources", multiple=True, metavar="FILE", help="A further file of the program. Repeatable.")
@click.option("--include", "includes", multiple=True, metavar="FILE", help="A header to read first. Repeatable.")
@click.option("--output", metavar="FILE", help="Where to put the executable, if it looks for files beside itself.")
@click.option("--time-limit", type=float, default=Limits.time_s, show_default=True, metavar="SECONDS")
@click.option("--memory-limit", type=float, default=Limits.memory_mib, show_default=True, metavar="MIB")
@click.option("--output-limit", type=float, default=Limits.output_mib, show_default=True, metavar="MIB")
@click.option("--chip", default="ascend950", help="The chip to emulate. [ascend950]")
@click.option("--auto-sync/--no-auto-sync", default=True, help="The compiler's ordering around GetValue and SetValue.")
@click.option("--timing-only", is_flag=True, help="Skip the values, for large shapes.")
@click.option("--timeline", is_flag=True, help="With --json, list every instruction's span on its pipe.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def emulate(
    file: str,
    arguments: tuple[str, ...],
    defines: tuple[str, ...],
    folders: tuple[str, ...],
    sources: tuple[str, ...],
    includes: tuple[str, ...],
    output: str | None,
    time_limit: float,
    memory_limit: float,
    output_limit: float,
    chip: str,
    auto_sync: bool,
    timing_only: bool,
    timeline: bool,
    as_json: bool,
) -> None:
    """Run a stand-alone AscendC program without a card: check it, and model its time."""
    result = running.emulate(
        file,
        dict(map(_define, defines)),
        chip=chip,
        auto_sync=auto_sync,
        folders=[Path(folder).resolve() for folder in folders],
        arguments=arguments,
        values=not timing_only,
        timeline=timeline,
        sources=sources,
        includes=includes,
        output=output,
        limits=Limits(time_limit, memory_limit, output_limit),
        echo=None if as_json else lambda text, is_error: click.echo(text, nl=False, err=is_error),
    )
    if as_json:
        click.echo(json.dumps(result.to_dict(), indent=1))
        if result.limit:
            click.echo(result.limit, err=True)
    else:
        if result.stdout and not result.stdout.endswith("\n"):
            click.echo()
        for line in (*result.launches, *result.warnings, *result.findings):
            click.echo(str(line))
        code = result.exit_code
        ending = f"exited with status {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"
        click.echo(f"{result.limit or f'The program {ending}.'} Findings: {len(result.findings)}.")
    sys.exit(0 if result.passed else 1)
