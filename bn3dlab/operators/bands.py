"""Probes a large case in bands of rows, which stay in the cache, if its golden treats the rows apart."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from bn3dlab.core.case import Array, Arrays, is_float
from bn3dlab.operators.probing import Golden, Limit, answers_like, as_floats, find_limits
from bn3dlab.toolchain import host

_BAND = 1 << 16  # elements
_LEAST_BANDS = 4
_FEWEST_ANSWERS = 512  # of each output in a band, since neighbours and the share of jumps count
_MOST_THREADS = 4  # they share Python's lock


def _bands(inputs: Arrays, values: Arrays) -> Iterator[tuple[Arrays, dict[str, slice]]]:
    """Cuts a large case along its first long axis. Yields each band's inputs, and its run of each output."""
    largest = max(inputs.values(), key=np.size)
    axis = next((axis for axis, length in enumerate(largest.shape) if length > 1), 0)
    rows = math.prod(leading := largest.shape[: axis + 1])
    if not values or not largest.size or any(value.size % rows for value in values.values()):
        return
    fewest = min(value.size for value in values.values())
    step = max(_BAND * rows // largest.size, _FEWEST_ANSWERS * rows // fewest, 2)  # one row has no column order
    if rows < _LEAST_BANDS * step:
        return
    starts = range(0, rows - step + 1, step)
    for start, end in zip(starts, [*starts[1:], rows], strict=True):
        band = (*[slice(None)] * axis, slice(start, end))
        own = {name: array[band] if array.shape[: axis + 1] == leading else array for name, array in inputs.items()}
        yield own, {name: slice(start * (v.size // rows), end * (v.size // rows)) for name, v in values.items()}


def _room_for(band: Limit, value: Array) -> Limit:
    peer = None if band.peer is None else np.empty(value.size, band.peer.dtype)
    return Limit(value, np.empty(value.size), np.zeros(value.size), np.empty(value.size, np.float32), peer)


def _fill(whole: Limit, band: Limit, run: slice) -> bool:
    """Fills a run from a band's limit, if that is of the same kind."""
    if str(getattr(whole.peer, "dtype", None)) != str(getattr(band.peer, "dtype", None)):
        return False
    whole.unit[run], whole.condition[run] = band.unit, band.condition
    if band.slack.any():  # pages of zeros take no memory until they are written
        whole.slack[run] = band.slack
    if whole.peer is not None:
        whole.peer[run] = band.peer
    return True


def limits_in_bands(
    golden: Golden, inputs: Arrays, answers: Arrays, again: Golden | None = None, widely: Golden | None = None
) -> dict[str, Limit] | None:
    """Returns what `find_limits` finds in each band, or None unless each band alone gives its part of the answers.

    If the `answers` are not the golden's in float64, `again` gives a band's in their way, and `widely` in float64.
    """
    found: dict[str, Limit] = {}
    lock = threading.Lock()

    def one_at_a_time(function: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
        with lock:  # a user's function need not be safe for threads
            return function(inputs)

    def probe(band: Arrays, runs: dict[str, slice]) -> bool:
        own = {name: answers[name][run] for name, run in runs.items()}
        with np.errstate(all="ignore"):
            first = partial(one_at_a_time, again or golden)
            alone = answers_like(first, band if again else as_floats(band, np.float64), own)
            if alone is None or any(alone[name].astype(v.dtype).tobytes() != v.tobytes() for name, v in own.items()):
                return False
            values = answers_like(partial(one_at_a_time, widely), band, own) if widely else own
        if values is None:
            return False
        # numpy widens 16-bit floats slowly, and each probe would do it.
        band = {name: a.astype(np.float32) if is_float(a.dtype) and a.itemsize == 2 else a for name, a in band.items()}
        for name, part in find_limits(partial(one_at_a_time, golden), band, values).items():
            if name not in found:
                whole = np.empty(answers[name].size, part.value.dtype) if widely else answers[name]
                found[name] = _room_for(part, whole)
            if widely:
                found[name].value[runs[name]] = part.value
            if not _fill(found[name], part, runs[name]):
                return False
        return True

    bands = list(_bands(inputs, answers)) if inputs else []
    if not (bands and probe(*bands[0])):
        return None
    with ThreadPoolExecutor(min(host.cores(), _MOST_THREADS)) as pool:
        try:
            return found if all(pool.map(probe, *zip(*bands[1:], strict=True))) else None
        finally:
            pool.shutdown(cancel_futures=True)
