"""Records a headless notebook's results. `bn3dlab run` reads them back, and fails on a fault that was not planned."""

import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from bn3dlab.core.context import setting
from bn3dlab.core.errors import HazardError, NotJudged, NoWinner

JOURNAL = "BN3DLAB_JOURNAL"  # names the file
P = ParamSpec("P")
R = TypeVar("R")
_planned = ContextVar("planned", default=False)
_inside = ContextVar("inside", default=False)


def expecting_faults() -> Any:
    """Marks a block in which a failed verdict or a finding is the point, and so does not fail a headless notebook."""
    return setting(_planned, True)


def _result_in(error: HazardError | NotJudged | NoWinner) -> Any:
    return error.sweep if isinstance(error, NoWinner) else error.report


def outcome_of(function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
    """Calls `check` or `tune`. Where that raises with a report or a sweep that did not pass, returns it instead."""
    try:
        return function(*arguments, **keywords)
    except (HazardError, NotJudged, NoWinner) as error:
        if (result := _result_in(error)) is None:
            raise
        return cast(R, result)


def _write(kind: str, result: Any, fault: str, judged: bool = True) -> None:
    if JOURNAL not in os.environ or _inside.get():
        return
    data, text = ({}, "") if result is None else (result.to_dict(), str(result))
    record = {"kind": kind, "passed": not fault, "fault": fault, "planned": _planned.get(), "data": data}
    with open(os.environ[JOURNAL], "a", encoding="utf-8") as file:
        print(json.dumps(record | {"judged": judged, "text": text}), file=file)


def interrupted(command: str | None) -> str:
    """Returns what to say when the user stops the command or the function of this name."""
    tunes = command in ("tune", "tune_cases", "bench", "run")
    return "Interrupted." + " Finished trials are stored; the same command carries on." * tunes


def recorded(fault_of: Callable[[Any], str]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Records a public function's results by their `to_dict`. `fault_of` says what is wrong with one, if anything."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def recording(*arguments: P.args, **keywords: P.kwargs) -> R:
            try:
                with setting(_inside, True):
                    result = function(*arguments, **keywords)
            except (HazardError, NotJudged, NoWinner) as error:
                if (unjudged := isinstance(error, NotJudged)) or _result_in(error) is not None:
                    _write(function.__name__, _result_in(error), str(error), not unjudged)
                raise
            except KeyboardInterrupt as stop:  # a notebook shows this in the place of our frames
                stop.args = (interrupted(function.__name__),)
                vars(stop)["_render_traceback_"] = partial(list, stop.args)
                raise
            _write(function.__name__, result, fault_of(result))
            return result

        return recording

    return decorate
