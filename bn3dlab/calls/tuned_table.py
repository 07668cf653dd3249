"""The tuned table: the winner of each sweep, for later calls on the same case.

A winner serves no other shape. Its tile and cores divide its own shape evenly, and a batch of another size may lose
more by them than the tuned one gains.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab import workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import InputError, StoreError
from bn3dlab.core.files import check_version, write_atomically
from bn3dlab.toolchain.build import digest

FORMAT_VERSION = 1
_OURS = ("emulator/", "runtime/")  # a winner stays right for its kernel when only these change


def path(results: Path) -> Path:
    return results / "tuned.json"


class _Entry(msgspec.Struct):
    case: dict[str, Any]
    identity: dict[str, Any]
    config: dict[str, Any]


class _Table(msgspec.Struct):
    entries: dict[str, _Entry]


def key(kernel: BoundKernel) -> str:
    return digest([kernel.case.to_dict(), kernel.identity()])


def read(results: Path) -> dict[str, Any]:
    """Returns the entries by key, in the order in which they were last tuned."""
    file = path(results)
    try:
        content = json.loads(file.read_bytes())  # an option may be Infinity, which msgspec does not read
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
    return not changed(then.pop("sources", {"": ""}), now.pop("sources")) and then == now


def _stored(entries: Mapping[str, Any], kernel: BoundKernel) -> Iterator[tuple[Case, Any]]:
    """Yields the entries of this operator and back end, the latest first."""
    for entry in reversed(list(entries.values())):
        fields = dict(entry["case"])
        operator, backend = fields.pop("operator", None), entry["identity"].get("backend")
        if (operator, backend) == (kernel.case.operator, kernel.backend.name):
            with suppress(InputError, TypeError):  # options that the operator no longer has
                yield kernel.operator.case(**fields), entry


def _own(entries: Mapping[str, Any], kernel: BoundKernel) -> Config | None:
    here = kernel.case
    for case, entry in _stored(entries, kernel):
        # A tiling header never sees the options that are passed at launch, such as epsilon.
        same_tiling = kernel.tiler.exports_its_rule and case.defines == here.defines
        same_tensors = (case.shape, case.dtype, case.layout) == (here.shape, here.dtype, here.layout)
        if (case == here or (same_tiling and same_tensors)) and _is_current(entry, kernel):
            return legal(kernel, entry["config"])
    return None


def legal(kernel: BoundKernel, stored: Config) -> Config:
    """Returns a stored configuration with every knob filled in. Raises InputError if the kernel refuses it."""
    config = kernel.tiler.complete(stored)
    kernel.tiler.tiling(config)
    return config


def nearest(results: Path, kernel: BoundKernel) -> list[Config]:
    """Returns the distinct winners on this back end that are legal for the case, nearest first, as warm starts.

    Those of another dtype, layout, option, machine or source count as farther. A knob may have a value that is not
    in `kernel.tiler.values`, since another case's default rule chose it.
    """
    here = kernel.case
    ranked = []
    for case, entry in _stored(read(results), kernel):
        stale = not _is_current(entry, kernel)
        unlike = [stale, case.layout != here.layout, case.dtype != here.dtype, case.defines != here.defines]
        distance = kernel.tiler.distance(case)
        rank = max(distance, 1) * 4 ** sum(unlike), distance, case.shape
        with suppress(InputError):
            ranked.append((rank, legal(kernel, entry["config"])))
    return list({tuple(config.values()): config for _, config in sorted(ranked, key=lambda row: row[0])}.values())


def choose(results: Path, kernel: BoundKernel, config: Mapping[str, Any] | str | None) -> Config:
    """Returns the caller's configuration, else the case's winner, else the default. A bad table only warns."""
    if config is not None:
        return kernel.tiler.complete(config)
    try:
        return _own(read(results), kernel) or kernel.tiler.default
    except (StoreError, InputError) as error:
        warnings.warn(f"Using the default configuration instead of {path(results)}. {error}", stacklevel=2)
        return kernel.tiler.default


def record(results: Path, kernel: BoundKernel, winner: dict[str, Any]) -> None:
    """Enters a case's winner in place of any earlier one."""
    from filelock import FileLock  # slow to import, and an operator call only reads

    entry = {"case": kernel.case.to_dict(), "chip": kernel.backend.chip, "identity": kernel.identity(), **winner}
    file = path(results).resolve()
    try:
        with FileLock(f"{file}.lock"):
            entries = read(results)
            if list(entries.items())[-1:] == [(key(kernel), entry)]:
                return
            entries.pop(key(kernel), None)  # the entries stand in the order in which they were last tuned
            content = {"version": FORMAT_VERSION, "entries": {**entries, key(kernel): entry}}
            write_atomically(file, json.dumps(content, indent=1).encode(), durable=True)
    except OSError as error:
        raise StoreError(
            f"{file} cannot be written: {error.strerror or error}. It is as it was, and the trials are in the study; "
            "the same command enters the winner."
        ) from None


@cache
def _relaid() -> dict[str, str]:
    return dict(workspace.read_toml(workspace.NATIVE / "runtime/relaid.toml", 1)["digests"])


def of_the_kernel(sources: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests of the kernel's own sources, without those of the emulator and the runtime."""
    return {name: _relaid().get(digest, digest) for name, digest in sources.items() if not name.startswith(_OURS)}


def changed(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names of the sources that have changed, and not only moved.

    A file that is only now among them came with an edit to another, or is one that earlier releases left out.
    """
    before, after = of_the_kernel(then), of_the_kernel(now)
    return [name for name in sorted(before) if before[name] not in ([after[name]] if name in after else after.values())]
