"""Writes a run's timeline in Chrome's trace format, which Perfetto and chrome://tracing open."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bn3dlab.bottleneck.account import PIPES
from bn3dlab.core.errors import InputError
from bn3dlab.emulator import Launch
from bn3dlab.workspace import PathLike

FORMAT_VERSION = 1
_HEAD_BYTES = 1024
_LAUNCHES = 1  # the process that holds them; each core is one of the next, with a thread for each pipe


def _slice(name: str, process: int, thread: int, start_us: float, end_us: float, **more: Any) -> dict[str, Any]:
    # Perfetto counts in nanoseconds, and drops a slice that its own rounding makes overlap the one before.
    start, end = round(start_us * 1000), round(end_us * 1000)
    times = {"ts": start / 1000, "dur": (end - start) / 1000}
    return {"name": name, "ph": "X", "pid": process, "tid": thread, **times, "args": more}


def _thread(core: int, pipe: str) -> int:
    return (core + 1) * len(PIPES) + PIPES.index(pipe)


def _events(launches: Sequence[Launch]) -> Iterator[dict[str, Any]]:
    yield {"name": "process_name", "ph": "M", "pid": _LAUNCHES, "args": {"name": "launches (modelled)"}}
    for core in sorted({span.core for launch in launches for span in launch.spans}):
        process = {"ph": "M", "pid": _LAUNCHES + 1 + core}
        yield {"name": "process_name", **process, "args": {"name": f"core {core} (modelled)"}}
        for pipe in PIPES:
            yield {"name": "thread_name", **process, "tid": _thread(core, pipe), "args": {"name": pipe}}
    begin = 0.0
    for launch in launches:
        yield _slice(launch.name, _LAUNCHES, _LAUNCHES, begin, begin + launch.time_us, blocks=launch.blocks)
        files = {(use.site.name, use.site.line): os.path.realpath(use.site.file) for use in launch.lines}
        for span in launch.spans:
            track = _LAUNCHES + 1 + span.core, _thread(span.core, span.pipe)
            source: dict[str, Any] = {"file": files.get((span.name, span.line), ""), "line": span.line}
            yield _slice(span.name, *track, begin + span.start_us, begin + span.end_us, **source)
        begin += launch.time_us


def target(file: PathLike) -> Path:
    """Returns the path to write. Refuses to replace anything but a timeline, such as a kernel named by a slip."""
    path = Path(file).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"The timeline cannot be written to {path}: name a file in a folder that exists.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as stream:
            if b'"traceEvents"' not in stream.read(_HEAD_BYTES):
                raise InputError(f"The timeline would replace {path}, which is not one. Give it another name.")
    return path


def write(launches: Sequence[Launch], file: PathLike) -> Path:
    about = {"time_source": "modelled", "version": FORMAT_VERSION}
    with (path := target(file)).open("w", encoding="utf-8") as stream:  # event by event: there may be millions
        stream.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)}, "traceEvents": [')
        for number, event in enumerate(_events(launches)):
            stream.write(f"{',' if number else ''}\n{json.dumps(event)}")
        stream.write("\n]}\n")
    return path
