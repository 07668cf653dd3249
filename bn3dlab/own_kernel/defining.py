"""Checks what a user passes to `Kernel` or `Project`."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core.errors import InputError
from bn3dlab.operators.knobs import ANY_WHOLE_NUMBER, IDENTIFIER, Knob

# The keywords and JSON keys that stand beside an operator's options.
TAKEN = frozenset(
    """operator case cases shape shapes dtype dtypes layout layouts backend chip config out seed trials results progress
    remeasure storage devices sampler warm_start timeout build_timeout tensors distribution rounds peers values
    inputs core_order auto_sync timeline json help study best default baseline speedup outcome ties cache identity
    runs notes passed reason outputs vendor host machine versions status error trial winner tile cores
    judged""".split()  # noqa: SIM905
)


def identifier(what: str, name: Any) -> str:
    if not (isinstance(name, str) and IDENTIFIER.fullmatch(name)):
        raise InputError(f"{what} must be letters, digits and underscores, and start with no digit, not {name!r}.")
    return name


def mapping(what: str, given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"{what} must be a dict, not {given!r:.60}.")
    return dict(given or {})


def listed(what: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not np.iterable(given):
        raise InputError(f"{what} must be a list, such as [{given!r}].")
    return [item.item() if isinstance(item, np.generic) else item for item in given]


def op_folder() -> Path | None:
    """Of the op.py that is running, if one is."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((file.resolve().parent for file in files if file.name == "op.py"), None)


def locate(given: Any, is_folder: bool = False) -> Path:
    if not isinstance(given, str | Path) or any(mark in str(given) for mark in '"\n\0'):
        raise InputError(f"Expected a path with no quotes or line breaks, not {given!r:.60}.")
    places = [start / Path(given).expanduser() for start in filter(None, [op_folder(), Path.cwd()])]
    for place in places:
        if place.is_dir() if is_folder else place.is_file():
            if any(mark in str(place.resolve()) for mark in '"\n'):
                raise InputError(f"#include cannot name {place}, which has a quote or a line break in it.")
            return place.resolve()
    raise InputError(f"{given} was not found. Sought: {' and '.join(dict.fromkeys(map(str, places)))}.")


def knob(name: Any, given: Any) -> Knob:
    identifier("A knob's name", name)
    values = listed(f"The knob {name}", given)
    if not values or not all(isinstance(value, int | float | str) and "\n" not in str(value) for value in values):
        raise InputError(f"The knob {name} must list at least one number or word, not {given!r:.60}.")
    span = ANY_WHOLE_NUMBER if all(type(value) is int for value in values) else None
    return Knob(name, tuple(dict.fromkeys(values)), values[0], name if name.isupper() else None, span)
