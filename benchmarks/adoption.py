"""Times whole commands, from `adopt` to the first verdict on an operator project."""

import os
import subprocess
import sys
import tempfile
import time

import click


@click.command()
@click.argument("projects", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, resolve_path=True))
def main(projects: tuple[str, ...]) -> None:
    """Each project's default case on sim. The first also pays for the emulator's runtime and the host's driver."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "BN3DLAB_CACHE": f"{scratch}/cache", "BN3DLAB_WORKSPACE": ""}
        for number, project in enumerate(projects):
            name, start = f"project_{number}", time.perf_counter()
            for command in (["adopt", project, "--name", name], ["check", name, "--backend", "sim"]):
                done = subprocess.run(
                    [sys.executable, "-m", "bn3dlab", *command],
                    cwd=scratch,
                    env=environment,
                    capture_output=True,
                    text=True,
                )
                if done.returncode > 1:
                    raise click.UsageError(done.stderr.strip())
            verdict = "failed" if done.returncode else "passed"
            click.echo(f"{os.path.basename(project)}: {verdict} after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
