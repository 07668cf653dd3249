"""Times an operator project from `adopt` to its first verdict: `python -m benchmarks.adoption PROJECT...`."""

from pathlib import Path

import click

from benchmarks.common import scratch, time_commands


@click.command()
@click.argument("projects", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, resolve_path=True))
def main(projects: tuple[str, ...]) -> None:
    """Time each project's default case on sim. The first also pays for the emulator's runtime and the host's driver."""
    with scratch() as folder:
        for number, project in enumerate(projects):
            name = f"project_{number}"
            commands = [["adopt", project, "--name", name], ["check", name, "--shape", "default"]]
            taken, passed = time_commands(commands, folder)
            click.echo(f"{Path(project).name}: {'passed' if passed else 'failed'} after {taken:.1f} s")


if __name__ == "__main__":
    main()
