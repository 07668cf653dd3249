"""A results folder's list of the studies that it keeps on a server, where those of other folders lie too."""

from pathlib import Path

import msgspec

from bn3dlab.calls import tuned_table
from bn3dlab.core.errors import StoreError
from bn3dlab.core.files import check_version

FORMAT_VERSION = 1
_FILE = "shared_studies.jsonl"


class _Line(msgspec.Struct):
    version: int
    study: str


def add(results: Path, study: str) -> None:
    with (results / _FILE).open("ab") as file:
        file.write(msgspec.json.encode(_Line(FORMAT_VERSION, study)) + b"\n")


def read(results: Path) -> list[str]:
    """In the order of their use. A folder from before there was a list has its winners' alone."""
    names, file = [str(entry.get("study")) for entry in tuned_table.read(results).values()], results / _FILE
    try:
        lines = msgspec.json.Decoder(_Line).decode_lines(file.read_bytes()) if file.exists() else []
    except msgspec.DecodeError as error:
        raise StoreError(f"{file} is damaged ({error}). Restore it, or move it away.") from None
    for line in lines:
        check_version(file, line.version, FORMAT_VERSION)
    return names + [line.study for line in lines]
