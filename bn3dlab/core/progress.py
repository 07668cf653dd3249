"""Says how far work has come: by bars for the user, of which a report has none, and by launches for a worker."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

HEADLESS = "BN3DLAB_HEADLESS"
T = TypeVar("T")
launch_listeners: list[Callable[[str], None]] = []  # each is told a launch's back end, and "" when it ends


def _bar(unit: str, wanted: bool, **options: Any) -> Any:
    from tqdm.auto import tqdm  # slow to import

    hidden = not wanted or HEADLESS in os.environ  # if not, None still hides it in a pipe
    return tqdm(unit=unit, disable=hidden or None, leave=False, **options)


def progress_bar(items: Collection[T], unit: str, wanted: bool = True, **options: Any) -> Iterable[T]:
    return cast(Iterable[T], _bar(unit, wanted and bool(items), iterable=items, **options))


def counter(total: int, done: int, unit: str, wanted: bool) -> Any:
    """Returns a bar that its caller moves on, and closes."""
    return _bar(unit, wanted and done < total, total=total, initial=done)


@contextmanager
def launching(backend: str) -> Iterator[None]:
    """Marks a kernel's launch, so that a worker's caller can limit its time and blame a crash on it."""
    for listener in launch_listeners:
        listener(backend)
    try:
        yield
    finally:
        for listener in launch_listeners:
            listener("")
