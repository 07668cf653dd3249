"""The command line. Exit status: 0 fine, 1 a check failed, 2 bad usage or input."""

import sys
from contextlib import suppress
from typing import Any

import click

import bn3dlab
from bn3dlab.cli import check, emulate, export, general, trace, tune
from bn3dlab.core.errors import Bn3dlabError
from bn3dlab.core.journal import interrupted


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Bn3dlabError, OSError, MemoryError) as error:
            cause = f"Not enough memory. {error}" if isinstance(error, MemoryError) else error
            click.echo(f"Error: {cause}", err=True)
            sys.exit(getattr(error, "exit_status", 2))
        except KeyboardInterrupt:
            with suppress(BrokenPipeError):  # the same Ctrl-C may have ended the reader of a pipe
                click.echo(interrupted(ctx.invoked_subcommand), err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(bn3dlab.__version__, prog_name="bn3dlab")
def main() -> None:
    """Build, check and tune Ascend NPU kernels."""


for _module in (general, tune, check, trace, export, emulate):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            main.add_command(_command)
