"""`bn3dlab emulate`."""

import json
import re
import signal
import sys
from pathlib import Path

import click

from bn3dlab.core.errors import InputError
from bn3dlab.emulator import running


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
    )
    if as_json:
        click.echo(json.dumps(result.to_dict(), indent=1))
    else:
        click.echo(result.stdout, nl=bool(result.stdout) and not result.stdout.endswith("\n"))
        click.echo(result.stderr, nl=False, err=True)
        for line in (*result.launches, *result.findings):
            click.echo(str(line))
        code = result.exit_code
        ending = f"exited with status {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"
        click.echo(f"The program {ending}. Findings: {len(result.findings)}.")
    sys.exit(0 if result.passed else 1)
