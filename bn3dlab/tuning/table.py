"""The tuned table: the winner of each sweep, for later calls on the same shape or a similar one."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import InputError, StoreError, check_version
from bn3dlab.toolchain.build import digest
from bn3dlab.tuning import sources

FORMAT_VERSION = 1
# A winner's tile and cores suit its own size. Past this factor in elements, the default rule is the better guess.
MAX_SIZE_RATIO = 4
watchers: list[Callable[[], None]] = []  # each is called when this process has entered a winner


def path(results: Path) -> Path:
    return results / "tuned.json"


class _Entry(msgspec.Struct):
    case: dict[str, Any]
    identity: dict[str, Any]
    config: dict[str, Any]


class _Table(msgspec.Struct):
    entries: dict[str, _Entry]


def _key(kernel: BoundKernel) -> str:
    return digest([kernel.case.to_dict(), kernel.identity()])


def read(results: Path) -> dict[str, Any]:
    """The entries by key, in the order in which they were last tuned."""
    file = path(results)
    try:
        content = json.loads(file.read_bytes())
        check_version(file, content.get("version"), FORMAT_VERSION)
        msgspec.convert(content, _Table)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise StoreError(
            f"{file} cannot be read as a tuned table ({type(error).__name__}: {error}). Restore it or move it away; "
            "repeating a `tune` command writes its entry again from the study."
        ) from None
    return dict(content["entries"])


def _is_current(entry: Mapping[str, Any], kernel: BoundKernel) -> bool:
    then, now = dict(entry["identity"]), kernel.identity()
    return not sources.changed(then.pop("sources", {"": ""}), now.pop("sources")) and then == now


def _may_serve(case: Case, kernel: BoundKernel) -> bool:
    here = kernel.case
    if not kernel.tiler.serves_neighbours:
        return case == here
    # Options that are passed at launch, such as epsilon, do not change which configuration is fastest.
    smaller, larger = sorted([case.elements, here.elements])
    return larger <= MAX_SIZE_RATIO * smaller


def _neighbours(entries: Mapping[str, Any], kernel: BoundKernel, strict: bool) -> Iterator[Config]:
    """The legal winners, nearest first. `strict` admits only those of the same variant, machine and rough size."""
    here, tiler, ranked = kernel.case, kernel.tiler, []
    for entry in reversed(list(entries.values())):
        fields = dict(entry["case"])
        if fields.pop("operator", None) != here.operator or entry["identity"].get("backend") != kernel.backend.name:
            continue
        with suppress(InputError, TypeError):  # options that the operator no longer has
            case = kernel.operator.case(**fields)
            stale = not _is_current(entry, kernel)
            unlike = [stale, case.layout != here.layout, case.dtype != here.dtype, case.defines != here.defines]
            if not strict or (not any(unlike) and _may_serve(case, kernel)):
                distance = tiler.distance(case)
                rank = max(distance, 1) * 4 ** sum(unlike), distance, case.shape
                ranked.append((rank, entry["config"]))
    for (_, distance, _), winner in sorted(ranked, key=lambda row: row[0]):
        try:
            config = tiler.complete(winner)
            tiler.tiling(config)
        except InputError:
            if strict and not distance:
                raise  # the case's own entry is damaged
            continue
        yield config


def nearest(results: Path, kernel: BoundKernel) -> list[Config]:
    """Where a search may start: the distinct winners on this back end that are legal for the case, nearest first.

    Those of another dtype, layout, option, machine or source count as farther. A knob may have a value that is not
    in `kernel.tiler.values`, since another case's default rule chose it.
    """
    return list({tuple(c.values()): c for c in _neighbours(read(results), kernel, strict=False)}.values())


def choose(results: Path, kernel: BoundKernel, config: Mapping[str, Any] | str | None) -> Config:
    """The caller's configuration, else the case's winner, else the nearest legal one, else the default.

    A bad table costs speed, not the result.
    """
    if config is not None:
        return kernel.tiler.complete(config)
    try:
        return next(_neighbours(read(results), kernel, strict=True), kernel.tiler.default)
    except (StoreError, InputError) as error:
        warnings.warn(f"Using the default configuration instead of {path(results)}. {error}", stacklevel=2)
        return kernel.tiler.default


def record(results: Path, kernel: BoundKernel, winner: dict[str, Any]) -> None:
    from filelock import FileLock  # slow to import, and an operator call only reads

    entry = {"case": kernel.case.to_dict(), "chip": kernel.backend.chip, "identity": kernel.identity(), **winner}
    file = path(results).resolve()
    draft = file.with_name(f"{file.name}.tmp")
    try:
        with FileLock(f"{file}.lock"):
            entries = read(results)
            if list(entries.items())[-1:] == [(_key(kernel), entry)]:
                return
            entries.pop(_key(kernel), None)  # the entries stand in the order in which they were last tuned
            content = {"version": FORMAT_VERSION, "entries": {**entries, _key(kernel): entry}}
            try:
                with draft.open("w", encoding="utf-8") as stream:
                    json.dump(content, stream, indent=1)
                    stream.flush()
                    os.fsync(stream.fileno())
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        for watcher in watchers:
            watcher()
    except OSError as error:
        raise StoreError(
            f"{file} cannot be written: {error.strerror or error}. It is as it was, and the trials are in the study; "
            "the same command enters the winner."
        ) from None
