"""The tuned table: the winner of each sweep, for later calls on the same shape or a similar one."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bn3dlab.backends.kernel import Kernel
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import InputError, StoreError, check_version
from bn3dlab.toolchain.build import digest

FORMAT_VERSION = 1
# A winner's tile and cores suit its own size. Past this factor in elements, the default rule is the better guess.
MAX_SIZE_RATIO = 4


def path(results: Path) -> Path:
    return results / "tuned.json"


def _key(kernel: Kernel) -> str:
    # Options that are passed at launch, such as epsilon, do not change which configuration is fastest.
    case = kernel.case
    return digest([case.operator, case.shape, case.dtype, case.layout, dict(case.defines), kernel.identity()])


def read(results: Path) -> dict[str, Any]:
    """The entries by key."""
    file = path(results)
    try:
        content = json.loads(file.read_bytes())
        check_version(file, content.get("version"), FORMAT_VERSION)
        return {
            key: {**entry, **{part: {**entry[part]} for part in ("case", "identity", "config")}}
            for key, entry in content["entries"].items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StoreError(
            f"{file} cannot be read as a tuned table ({type(error).__name__}: {error}). Restore it or move it away; "
            "repeating a `tune` command writes its entry again from the study."
        ) from None


def _ratio(a: int, b: int) -> float:
    return max(a, b) / min(a, b)


def distance(a: Case, b: Case) -> float:
    """1 for cases that a kernel walks alike. Size counts twice: it sets the tile and the cores."""
    planes = (math.prod(case.shape[case.channel_axis + 1 :]) for case in (a, b))
    size = _ratio(a.elements, b.elements)
    return size * size * _ratio(a.channels, b.channels) * _ratio(*planes)


def _neighbours(entries: Mapping[str, Any], kernel: Kernel, strict: bool) -> Iterator[Config]:
    """The legal winners, nearest first. `strict` admits only those of the same variant, machine and rough size."""
    here, identity, ranked = kernel.case, kernel.identity(), []
    for entry in entries.values():
        fields, stale = dict(entry["case"]), entry["identity"] != identity
        if fields.pop("operator", None) != here.operator or entry["identity"].get("backend") != identity["backend"]:
            continue
        with suppress(InputError, TypeError):  # options that the operator no longer has
            case = kernel.operator.case(**fields)
            unlike = [stale, case.layout != here.layout, case.dtype != here.dtype, case.defines != here.defines]
            if not (strict and (any(unlike) or _ratio(case.elements, here.elements) > MAX_SIZE_RATIO)):
                ranked.append((distance(case, here) * 4 ** sum(unlike), case.shape, entry["config"]))
    for *_, winner in sorted(ranked, key=lambda row: row[:2]):
        try:
            config = kernel.complete(winner)
            kernel.tiling(config)
        except InputError:
            continue
        yield config


def nearest(results: Path, kernel: Kernel) -> list[Config]:
    """Where a search may start: the distinct winners on this back end that are legal for the case, nearest first.

    Those of another dtype, layout, option, machine or source count as farther. A knob may have a value that is not
    in `kernel.values`, since another case's default rule chose it.
    """
    return list({tuple(c.values()): c for c in _neighbours(read(results), kernel, strict=False)}.values())


def choose(results: Path, kernel: Kernel, config: Mapping[str, int] | str | None) -> Config:
    """The caller's configuration, else the case's winner, else the nearest legal one, else the default.

    A bad table costs speed, not the result.
    """
    if config is not None:
        return kernel.complete(config)
    try:
        entries = read(results)
        if entry := entries.get(_key(kernel)):
            config = kernel.complete(entry["config"])
            kernel.tiling(config)
            return config
        return next(_neighbours(entries, kernel, strict=True), kernel.default)
    except (StoreError, InputError) as error:
        warnings.warn(f"Using the default configuration instead of {path(results)}. {error}", stacklevel=2)
        return kernel.default


def record(results: Path, kernel: Kernel, winner: dict[str, Any]) -> None:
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
    except OSError as error:
        raise StoreError(
            f"{file} cannot be written: {error.strerror or error}. It is as it was, and the trials are in the study; "
            "the same command enters the winner."
        ) from None
