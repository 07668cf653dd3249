"""Reads the mutants, and plants one in a copy of the right operators."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec

from bn3dlab.workspace import read_toml

_FOLDER = Path(__file__).parent


class Mutant(msgspec.Struct, forbid_unknown_fields=True):
    set: int
    operator: str
    file: str
    old: str
    new: str
    witness: str


class Catalogue(msgspec.Struct):
    ordinary: dict[str, str]  # arguments of check, by operator
    mutants: dict[str, Mutant]


def read() -> Catalogue:
    return msgspec.convert(read_toml(_FOLDER / "mutants.toml", 1), Catalogue)


@contextmanager
def workspace(mutant: Mutant | None = None) -> Iterator[Path]:
    """Yields a temporary workspace of the right operators, with the mutant planted if there is one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(_FOLDER / "bn3dlab.toml", folder)
        shutil.copytree(_FOLDER / "kernels", folder / "kernels")
        if mutant:
            file = folder / "kernels" / mutant.operator / mutant.file
            text = file.read_text(encoding="utf-8")
            if text.count(mutant.old) != 1:
                raise click.ClickException(f"{mutant.operator}/{mutant.file} must have exactly one {mutant.old!r}.")
            file.write_text(text.replace(mutant.old, mutant.new), encoding="utf-8")
        yield folder
