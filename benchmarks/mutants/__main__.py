"""Scores the default search on faults that an ordinary case hides: `python -m benchmarks.mutants [NAME...]`."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks.mutants import catalogue
from benchmarks.mutants.catalogue import Mutant
from bn3dlab.core.case import shape_text


def _described(fault: Mapping[str, Any]) -> str:
    case = fault["case"]
    return f"{fault['kind']} on {shape_text(case['shape'])} {case['dtype']} {fault['distribution']} {fault['chip']}"


@dataclass(frozen=True)
class Checked:
    status: int
    report: dict[str, Any]  # empty if the command printed none
    error: str
    cpu_seconds: float

    @property
    def failed(self) -> bool:
        """Tells a failed check from a traceback, whose status is also 1."""
        return self.status == 1 and bool(self.report)

    @property
    def clean(self) -> bool:
        """With no golden the status is 2 even so, and a search then still reports its cases."""
        return self.status == 0 or (self.status == 2 and bool(self.report.get("cases_run")))

    def __str__(self) -> str:
        faults = "; ".join(_described(fault) for fault in self.report.get("faults", []))
        return f"{self.cpu_seconds:5.1f} s  {self.report.get('cases_run', 0):4} cases  {faults or self.error}"


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _check(folder: Path, operator: str, arguments: str = "") -> Checked:
    command = [sys.executable, "-m", "bn3dlab", "check", operator, "--backend", "sim", "--json"]
    environment = {**os.environ, "BN3DLAB_WORKSPACE": str(folder), "BN3DLAB_RESULTS": str(folder / "results")}
    before = _children_seconds()
    done = subprocess.run([*command, *shlex.split(arguments)], env=environment, capture_output=True, text=True)
    report = json.loads(done.stdout or "{}")
    error = done.stderr.strip().rpartition("\n")[2] if done.returncode and not report.get("cases_run") else ""
    return Checked(done.returncode, report, error, _children_seconds() - before)


def _search_right(operators: Sequence[str]) -> None:
    alarms = 0
    for operator in operators:
        with catalogue.workspace() as folder:
            checked = _check(folder, operator)
        alarms += not checked.clean
        click.echo(f"{'clean' if checked.clean else 'ALARM':6} {operator:40} {checked}")
    click.echo(f"False alarms on {alarms} of {len(operators)} right operators.")


def _search_mutants(mutants: Mapping[str, Mutant]) -> None:
    found: dict[int, list[bool]] = {}
    for name, mutant in mutants.items():
        with catalogue.workspace(mutant) as folder:
            checked = _check(folder, mutant.operator)
        found.setdefault(mutant.set, []).append(checked.failed)
        click.echo(f"{'found' if checked.failed else 'MISSED':6} {name:40} {checked}")
    for number, each in sorted(found.items()):
        click.echo(f"Set {number}: found {sum(each)} of {len(each)}.")


def _try_witnesses(mutants: Mapping[str, Mutant], ordinary: Mapping[str, str]) -> bool:
    """Returns whether each mutant fails its witness, but not the ordinary case, and the right operator does not."""
    sound = True
    with catalogue.workspace() as right:
        for name, mutant in mutants.items():
            with catalogue.workspace(mutant) as folder:
                usual = _check(folder, mutant.operator, ordinary[mutant.operator])
                witnessed = _check(folder, mutant.operator, mutant.witness)
            problems = {
                "fails the ordinary case": usual.status == 1,
                f"does not fail its witness. {witnessed.error}": not witnessed.failed,
                "the right operator fails the witness": _check(right, mutant.operator, mutant.witness).status == 1,
            }
            sound &= not any(problems.values())
            click.echo(f"{name:40} {'; '.join(text for text, holds in problems.items() if holds) or 'sound'}")
    return sound


@click.command()
@click.argument("names", nargs=-1)
@click.option("--set", "number", type=int, help="Only the mutants of this set.")
@click.option("--right/--no-right", default=True, help="Search the right operators, for false alarms. [yes]")
@click.option("--mutants/--no-mutants", default=True, help="Search the mutants. [yes]")
@click.option("--witnesses", is_flag=True, help="Search nothing, but check that each mutant is one.")
def main(names: tuple[str, ...], number: int | None, right: bool, mutants: bool, witnesses: bool) -> None:
    """Print what the default search finds, and its CPU seconds with the builds. NAMES are mutants or operators."""
    known = catalogue.read()
    if unknown := set(names) - {*known.ordinary, *known.mutants}:
        raise click.UsageError(f"No mutant or operator is called {min(unknown)}.")
    chosen = {
        name: mutant
        for name, mutant in known.mutants.items()
        if (not names or name in names or mutant.operator in names) and number in (None, mutant.set)
    }
    if witnesses:
        sys.exit(0 if _try_witnesses(chosen, known.ordinary) else 1)
    if right and (operators := [name for name in known.ordinary if not names or name in names]):
        _search_right(operators)
    if mutants:
        _search_mutants(chosen)


if __name__ == "__main__":
    main()
