"""The baseline's file: the faults that a repository accepts, each with room for a reason."""

import base64
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from bn3dlab import workspace
from bn3dlab.checks.known import Known, Run
from bn3dlab.checks.marks import Mark
from bn3dlab.checks.repository import Member, root_of
from bn3dlab.core.errors import InputError, StoreError
from bn3dlab.core.files import parse_stored, write_atomically
from bn3dlab.operators import Operator

NOT_JUDGED, NOT_SUPPORTED = "not judged", "not supported"
_VERSION = 1
_MOST_BYTES = 256 << 20


class Entry(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One fault of one operator, or one cause for which it is not judged or not supported."""

    kind: str
    reason: str  # the user's
    place: tuple[str, ...] = ()
    values: str = ""
    on: tuple[str, ...] = ()
    message: str = ""
    command: str = ""

    @property
    def name(self) -> Mark:
        return Mark(self.kind, self.place, self.values)

    @property
    def marks(self) -> set[Mark]:
        return {replace(self.name, on=on) for on in self.on or [""]}

    def __str__(self) -> str:
        return f"{self.kind}, {self.place[0] if self.place else f'on {self.values} inputs'}"


@dataclass
class Record:
    """What the baseline holds of one operator."""

    accepted: list[Entry] = field(default_factory=list)
    cases: str = ""  # the runs of its search, packed, since a reviewer need not read hundreds of them

    @classmethod
    def of(cls, entries: Iterable[Entry], runs: Collection[Run]) -> "Record":
        """Makes one entry of those that differ only in their setting."""
        merged: dict[Mark, Entry] = {}
        for entry in entries:
            first = merged.setdefault(entry.name, entry)
            on = tuple(sorted({*first.on, *entry.on}))
            merged[entry.name] = msgspec.structs.replace(first, on=on, reason=first.reason or entry.reason)
        content = msgspec.json.encode(runs, enc_hook=lambda number: number.item())
        packed = base64.b64encode(zlib.compress(content, 9)).decode() if runs else ""
        return cls([merged[name] for name in sorted(merged)], packed)

    @property
    def marks(self) -> frozenset[Mark]:
        return frozenset(mark for entry in self.accepted for mark in entry.marks)

    def runs(self) -> list[Run]:
        content = zlib.decompressobj().decompress(base64.b64decode(self.cases), _MOST_BYTES)
        return msgspec.json.decode(content, type=list[Run]) if self.cases else []

    def known(self, root: Path) -> Known:
        return Known(root, self.marks, self.runs())


@dataclass
class _File:
    version: int
    operators: dict[str, Record]


def read(given: workspace.PathLike) -> dict[str, Record]:
    path = Path(given).expanduser()
    if not path.is_file():
        raise InputError(f"The baseline {path} is no file. Write one with `check --write-baseline`.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"The baseline {path} is larger than the limit of {_MOST_BYTES >> 20} MiB.")
    records = parse_stored(path.read_bytes(), path, _File, _VERSION).operators
    for name, record in records.items():
        try:
            record.runs()
        except (ValueError, zlib.error) as error:
            raise StoreError(f"{path} is damaged in the cases of {name}: {error}. Restore it.") from None
    return records


def findings_in(given: workspace.PathLike, operator: Operator) -> Known | None:
    """Returns the faults of one operator that the baseline accepts at a line, which wrong values never have."""
    member = Member.of(operator)
    root = root_of([member.home])
    record = read(given).get(member.name(root), Record())
    marks = frozenset(mark for mark in record.marks if mark.place and mark.kind not in (NOT_JUDGED, NOT_SUPPORTED))
    return Known(root, marks) if marks else None


def write(path: Path, records: dict[str, Record]) -> None:
    content = _File(_VERSION, {name: records[name] for name in sorted(records) if records[name].accepted})
    write_atomically(path, msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n", durable=True)
