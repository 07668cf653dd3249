"""`bn3dlab emulate`."""

import json
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from bn3dlab import emulator
from bn3dlab.bottleneck import perfetto
from bn3dlab.bottleneck.explanation import Explanation
from bn3dlab.core.errors import InputError
from bn3dlab.emulator import Launch, Limits, calibrated

_EXPLAINED_KERNELS = 3


def _define(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise InputError(f"-D takes NAME=VALUE, not {text!r}.")
    return name, value if equals else "1"


def _explanations(launches: Sequence[Launch], chip: str) -> dict[str, Explanation]:
    """Explains each kernel's slowest launch, the slowest first. A program may repeat its launches, to time them."""
    found: dict[str, Explanation] = {}
    for launch in sorted(launches, key=lambda launch: -launch.time_us):
        if launch.name not in found and (explanation := Explanation.of([launch], chip)):
            found[launch.name] = explanation
    return found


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
@click.option("--perfetto", "timeline_file", metavar="FILE", help="Write a timeline for Perfetto.")
@click.option("--explain/--no-explain", default=True, help="Say where each kernel's time goes.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def emulate(
    defines: tuple[str, ...],
    folders: tuple[str, ...],
    time_limit: float,
    memory_limit: float,
    output_limit: float,
    chip: str,
    timing_only: bool,
    timeline: bool,
    timeline_file: str | None,
    explain: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a stand-alone AscendC program without a card: check it, and model its time."""
    target = timeline_file and perfetto.target(timeline_file)
    result = emulator.emulate(
        defines=dict(map(_define, defines)),
        chip=chip,
        folders=[Path(folder).resolve() for folder in folders],
        values=not timing_only,
        advises=explain,
        timeline=timeline or bool(target),
        limits=Limits(time_limit, memory_limit, output_limit),
        echo=None if as_json else lambda text, is_error: click.echo(text, nl=False, err=is_error),
        **options,
    )
    if target:
        click.echo(f"Wrote {perfetto.write(result.launches, target)}, which ui.perfetto.dev opens.", err=True)
        if not timeline:
            result = replace(result, launches=[replace(launch, spans=()) for launch in result.launches])
    explanations = _explanations(result.launches, chip) if explain else {}
    if as_json:
        why = [{"name": name, "time_us": each.time_us, **each.to_dict()} for name, each in explanations.items()]
        more = {"bottleneck": why[0]["bottleneck"] if why else None, "explanations": why}
        click.echo(json.dumps({**result.to_dict(), **more, "notes": calibrated.notes(chip)}, indent=1))
        if result.limit:
            click.echo(result.limit, err=True)
    else:
        if result.stdout and not result.stdout.endswith("\n"):
            click.echo()
        for launch in result.launches:
            click.echo(str(launch))
        for name, explanation in list(explanations.items())[:_EXPLAINED_KERNELS]:
            invalid = " NOT VALID until the findings are mended." if result.findings else ""
            click.echo(f"\n{name}, {explanation.time_us:.2f} µs (modelled).{invalid}\n{explanation}\n")
        for line in (*calibrated.notes(chip), *result.warnings, *result.findings):
            click.echo(str(line))
        code = result.exit_code
        ending = f"exited with status {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"
        click.echo(f"{result.limit or f'The program {ending}.'} Findings: {len(result.findings)}.")
    sys.exit(0 if result.passed else 1)
