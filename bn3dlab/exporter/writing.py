"""Writes an export over an earlier one, without touching a file that the user has added or edited."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab.core.errors import InputError, StoreError
from bn3dlab.core.files import check_version
from bn3dlab.toolchain.build import digest

MANIFEST = "export.json"
FORMAT_VERSION = 1


def _untouched(folder: Path) -> set[str]:
    """The files of the earlier export that are as it wrote them."""
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
        check_version(file, manifest.get("version"), FORMAT_VERSION)
        listed = msgspec.convert(manifest["files"], dict[str, str])
    except FileNotFoundError:
        return set()
    except (ValueError, KeyError, AttributeError, RecursionError, msgspec.ValidationError):
        raise StoreError(f"{file} is not the record of an export. Move it away, or export to another folder.") from None
    present = (
        name for name in listed if (folder / name).resolve().is_relative_to(folder) and (folder / name).is_file()
    )
    return {name for name in present if digest((folder / name).read_bytes()) == listed[name]}


def write_folder(folder: Path, contents: Mapping[str, str | bytes], about: Mapping[str, Any]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    files = {
        name: content.encode(errors="surrogateescape") if isinstance(content, str) else content
        for name, content in contents.items()
    }
    untouched = _untouched(folder)
    for name, content in files.items():
        path = folder / name
        if name not in untouched and path.exists() and (path.is_dir() or path.read_bytes() != content):
            raise InputError(
                f"{path} is not as an export left it, and would be lost. Move it away, or export to another folder."
            )
    manifest = {"version": FORMAT_VERSION, **about, "files": {name: digest(data) for name, data in files.items()}}
    files[MANIFEST] = json.dumps(manifest, indent=1).encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # All is written before anything is replaced, so that a full disk leaves the earlier export whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".draft") as draft:
            for number, content in enumerate(files.values()):
                Path(draft, str(number)).write_bytes(content)
            for number, name in enumerate(files):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(draft, str(number)).replace(folder / name)
    except OSError as error:
        raise StoreError(f"{folder} cannot be written: {error.strerror or error}. Name another with --out.") from None
    for name in untouched - files.keys():
        (folder / name).unlink()
        with suppress(OSError):  # until a folder is not empty
            for parent in (folder / name).parents:
                parent.rmdir()
