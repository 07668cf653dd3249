"""Lets a search take the user's files as unchanging, so that its cases do not each read and digest them again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from bn3dlab.core.context import setting

COUNTING = "counting"  # in what is known: whether builds count their basic blocks
P = ParamSpec("P")
R = TypeVar("R")
_known: ContextVar[dict[Any, Any] | None] = ContextVar("known", default=None)


def frozen(known: dict[Any, Any]) -> AbstractContextManager[None]:
    """Makes each function that is marked `once_if_frozen` keep its results in `known`."""
    return setting(_known, known)


def is_counting() -> bool:
    return bool((_known.get() or {}).get(COUNTING))


def once_if_frozen(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function whose result follows from the files and from its arguments' `repr`."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if (known := _known.get()) is None:
            return function(*arguments, **keywords)
        if (key := (function, repr(arguments), repr(keywords))) not in known:
            known[key] = function(*arguments, **keywords)
        result: R = known[key]
        return result

    return call
