"""What the commands share: options, and output as text or JSON."""

import ctypes
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from bn3dlab import operators

Command = Callable[..., None]


def _strict_json(value: Any) -> Any:
    """Replaces Inf and NaN, which JSON lacks, by null."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(as_json: bool, data: dict[str, Any], text: object) -> None:
    if as_json:
        stream = click.get_current_context().meta.get("json")
        click.echo(json.dumps(_strict_json(data), indent=1, default=str), stream)
    else:
        click.echo(str(text))


def only_given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _keep_stdout_for_json(ctx: click.Context, parameter: click.Parameter, as_json: bool) -> bool:
    """Sends all else to standard error while the command runs, since a user's kernel or golden may print."""
    if as_json and sys.stdout is sys.__stdout__:
        stream = ctx.meta["json"] = ctx.with_resource(os.fdopen(os.dup(1), "w"))
        os.dup2(2, 1)

        @ctx.call_on_close
        def restore() -> None:
            sys.stdout.flush()
            ctypes.CDLL(None).fflush(None)
            os.dup2(stream.fileno(), 1)

    return as_json


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_keep_stdout_for_json, help="Print one JSON object and nothing else."
)
results_option = click.option("--results", metavar="DIR", help="Where studies, tables and reports go. [tuning_results]")
baseline_option = click.option("--baseline", metavar="FILE", help="Accept the faults that it lists.")
trials_option = click.option("--trials", type=int, help="The study's total; a larger number continues it. [40]")


class OperatorCommand(click.Command):
    """Also takes the options of the operator that it is given. Loading no other keeps a broken op.py to itself."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {word.partition("=")[0] for word in args if word.startswith("--") or word == "-h"}
        if flags <= {flag for parameter in self.params for flag in (*parameter.opts, *parameter.secondary_opts)}:
            return super().parse_args(ctx, args)
        named = [operators.find(name) for name in operators.names() if name in args] or _projects(args)
        declared = {name: o for each in named or operators.loadable().values() for name, o in each.options.items()}
        own = {parameter.name for parameter in self.params}
        ctx.meta["options"] = [_flag(name, option) for name, option in declared.items() if name not in own]
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get("options", [])]


def _projects(args: list[str]) -> list[operators.Operator]:
    from bn3dlab.projects import discovery

    return [discovery.find(w) for w in args if (split := discovery.split_path(w)) and discovery.is_project(split[0])]


def _flag(name: str, option: operators.Option) -> click.Option:
    kind = click.Choice(option.choices, case_sensitive=False) if option.choices else option.kind
    return click.Option([f"--{name.replace('_', '-')}", name], type=kind, help=f"{option.help} [{option.default}]")


def kernel_options(command: Command) -> Command:
    """Adds the back end, the chip and the seed."""
    command = click.option("--seed", type=int, help="Seeds the inputs and the search. [0]")(command)
    command = click.option("--chip", help="The chip that sim emulates. [ascend950, or those that OPERATOR lists]")(
        command
    )
    return click.option("--backend", help="auto, cpu, sim or npu. [auto]")(command)


def limit_options(command: Command) -> Command:
    """Adds the limits on a kernel in the worker."""
    memory = "Stop a kernel that takes more, and refuse a larger case. [3/4 of the free memory]"
    command = click.option("--memory-limit", type=float, metavar="MIB", help=memory)(command)
    time = "Stop a launch that takes longer. [60; more above 15 million elements]"
    return click.option("--timeout", "--time-limit", type=float, metavar="SECONDS", help=time)(command)


def case_options(command: Command) -> Command:
    command = click.option("--layout", help="One of the operator's layouts, if it has several. [its first]")(
        kernel_options(command)
    )
    command = click.option("--dtype", help="fp32, fp16, bf16, or another that the operator takes. [its first]")(command)
    return click.option("--shape", help="The axes in the layout's order: 8,64,16,56,56.")(command)


def one_case(command: Command) -> Command:
    return click.argument("operator")(case_options(command))
