"""Progress bars: text in a terminal, a widget in JupyterLab, none in a report."""

import os
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

HEADLESS = "BN3DLAB_HEADLESS"
T = TypeVar("T")


def progress_bar(items: Collection[T], unit: str, wanted: bool = True, **options: Any) -> Iterable[T]:
    hidden = not wanted or not items or HEADLESS in os.environ
    bar: Iterable[T] = tqdm(items, unit=unit, disable=hidden, **options)
    return bar


def counter(total: int, done: int, unit: str, wanted: bool) -> Any:
    """A bar that its caller moves on, and closes."""
    return tqdm(total=total, initial=done, unit=unit, disable=not wanted or done >= total or HEADLESS in os.environ)
