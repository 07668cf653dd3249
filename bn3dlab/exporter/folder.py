"""Writes an export into a folder that may hold earlier exports, and the user's own files."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab.core import VERSION
from bn3dlab.core.errors import InputError, StoreError
from bn3dlab.core.files import parse_stored
from bn3dlab.exporter.bundle import Files
from bn3dlab.toolchain.build import digest

MANIFEST = "export.json"
FORMAT_VERSION = 1


class Manifest(msgspec.Struct):
    files: dict[str, str]  # the digest of each
    kernels: list[dict[str, Any]] = []
    format: str = "cmake"
    replacing: dict[str, str] = {}  # the earlier digests, while an export is under way


def read_manifest(folder: Path, format: str) -> Manifest:
    """Returns what earlier exports left in the folder."""
    file = folder / MANIFEST
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    if not file.exists():
        return Manifest({}, format=format)
    manifest = parse_stored(file.read_bytes(), file, Manifest, FORMAT_VERSION)
    if manifest.format != format:
        raise InputError(f"{folder} holds an export in the format {manifest.format}. Name another with --out.")
    return manifest


def _operator_of(kernel: dict[str, Any]) -> str:
    return str((kernel.get("winners") or [{}])[0].get("operator"))


def _untouched(folder: Path, earlier: Manifest) -> dict[str, str]:
    """Returns the digests of the files that are still as an export wrote them."""
    inside = (name for name in earlier.files | earlier.replacing if (folder / name).resolve().is_relative_to(folder))
    now = {name: digest((folder / name).read_bytes()) for name in inside if (folder / name).is_file()}
    return {name: own for name, own in now.items() if own in (earlier.files.get(name), earlier.replacing.get(name))}


def untouched_text(folder: Path, earlier: Manifest, name: str) -> str:
    """Returns a file of the earlier export, or nothing if it is gone or edited."""
    return (folder / name).read_bytes().decode(errors="surrogateescape") if name in _untouched(folder, earlier) else ""


def write(
    folder: Path, earlier: Manifest, contents: Files, kernels: list[dict[str, Any]], notes: list[str], *own: str
) -> None:
    """Replaces the projects of `kernels`, and the `own` files. All else stays, as does a file that the user edited."""
    owners = {kernel["folder"]: _operator_of(kernel) for kernel in kernels}
    kept = [old for old in earlier.kernels if old.get("folder") not in owners]
    for old in earlier.kernels:
        if old not in kept and owners[old["folder"]] != _operator_of(old):
            raise InputError(f"{folder / old['folder']} is the export of {_operator_of(old)}. Name another with --out.")
    notes += [f"{old.get('folder')} is from an earlier export, and stays as it was." for old in kept]
    files = {
        name: content.encode(errors="surrogateescape") if isinstance(content, str) else content
        for name, content in contents.items()
    }
    untouched = _untouched(folder, earlier)
    for name, content in files.items():
        path = folder / name
        if name not in untouched and path.exists() and (path.is_dir() or path.read_bytes() != content):
            raise InputError(
                f"{path} is not as an export left it, and would be lost. Move it away, or export to another folder."
            )
    own = *own, *owners
    replaced = {name for name in earlier.files | untouched if earlier.format == "ops-nn" or _is_in(name, own)}
    obsolete = (replaced & untouched.keys()) - files.keys()
    digests = {name: old for name, old in (earlier.files | untouched).items() if name not in replaced}
    digests |= {name: digest(data) for name, data in files.items()}
    about = {"version": FORMAT_VERSION, "bn3dlab": VERSION, "format": earlier.format, "kernels": kept + kernels}
    about |= {"notes": notes, "files": digests}
    # The first manifest owns both the old files and the new, so that the next export can finish a killed one.
    first, last = (json.dumps(each, indent=1).encode() + b"\n" for each in ({**about, "replacing": untouched}, about))
    try:
        _apply(folder, [(MANIFEST, first), *files.items(), *dict.fromkeys(obsolete).items(), (MANIFEST, last)])
    except OSError as error:
        raise StoreError(f"{folder} cannot be written: {error.strerror or error}. Name another with --out.") from None


def _is_in(name: str, projects: Sequence[str]) -> bool:
    return any(Path(name).is_relative_to(project) for project in projects)


def _apply(folder: Path, changes: Sequence[tuple[str, bytes | None]]) -> None:
    """Writes each file, or removes one whose content is None. An error or an interrupt undoes them all."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft") as draft:
        steps = [(folder / name, Path(draft, f"{n}"), Path(draft, f"{n}.old")) for n, (name, _) in enumerate(changes)]
        for (_, new, _), (_, content) in zip(steps, changes, strict=True):
            if content is not None:
                new.write_bytes(content)
        begun = []
        try:
            for path, new, old in steps:
                path.parent.mkdir(parents=True, exist_ok=True)
                begun.append((path, old, path.exists()))
                if path.exists():
                    path.replace(old)
                if new.exists():
                    new.replace(path)
        except BaseException:
            for path, old, existed in reversed(begun):
                if old.exists():
                    old.replace(path)
                elif not existed:
                    path.unlink(missing_ok=True)
            raise
        finally:
            for path, _, _ in steps:
                with suppress(OSError):  # until a folder is not empty
                    for parent in path.parents:
                        parent.rmdir()
