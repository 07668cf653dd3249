"""Writes files atomically, and reads stored files that carry a format version."""

import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from bn3dlab.core.errors import StoreError
from bn3dlab.core.text import decode

T = TypeVar("T")


def write_atomically(path: Path, content: bytes, durable: bool = False) -> Path:
    """Replaces the file in one step, so that no reader sees a part of it. A `durable` one also survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def check_version(where: object, found: object, newest: int) -> None:
    """Raises StoreError unless `found` is a format version that this release reads."""
    if type(found) is not int or found < 1:
        raise StoreError(f"{where} has no valid format version (found {found!r}). Restore it, or move it away.")
    if found > newest:
        raise StoreError(f"{where} has format version {found}; this bn3dlab reads up to {newest}. Upgrade bn3dlab.")


def parse_stored(data: bytes, where: object, schema: type[T], newest: int) -> T:
    """Returns a stored JSON object as `schema`. The version is checked first, since a newer one has another schema."""
    try:
        content = msgspec.json.decode(decode(data, where), type=dict[str, Any])
        check_version(where, content.get("version"), newest)
        return msgspec.convert(content, schema)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{where} is damaged: {error}. Restore it, or move it away.") from None
