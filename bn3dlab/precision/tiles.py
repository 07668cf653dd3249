"""Names the tiles and the cores that the wrong elements belong to."""

from typing import Any

import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.core.text import counted
from bn3dlab.emulator.ownership import Ownership
from bn3dlab.precision.places import LISTED_RUNS, Places, spans


def _named(noun: str, numbers: Array) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans(numbers)}"


def _shape_of_work(wrong: Array, cores: Array) -> str:
    """Whether the wrong tiles are all that some cores did, or the same turn of every core. Both arrays go by tile."""
    owners, firsts = np.unique(cores, return_index=True)
    lasts = len(cores) - 1 - np.unique(cores[::-1], return_index=True)[1]
    faulty = np.unique(cores[wrong])
    if wrong.all() or wrong.sum() < 2:
        return ""
    if np.array_equal(wrong, np.isin(cores, faulty)):
        return f"all the tiles of {_named('core', faulty)}"
    for which, tiles in {"the first tile": firsts, "the last tile": lasts}.items():
        if len(owners) > 1 and np.array_equal(np.flatnonzero(wrong), np.sort(tiles)):
            return f"{which} of every core"
    return "all but the first tile of every core" if np.array_equal(np.flatnonzero(~wrong), np.sort(firsts)) else ""


def stored(places: Places, owners: Ownership, blocks: int) -> dict[str, Any]:
    """From the copies that the emulator saw."""
    wrong, ends = np.zeros(len(owners.cores), bool), np.sort(owners.ends)
    unstored, shared, gap = 0, 0, 0
    for offsets in places.offsets():
        copies = np.searchsorted(owners.starts, offsets, "right") - np.searchsorted(ends, offsets, "right")
        tiles = owners.tile_at(offsets[copies == 1])
        wrong[tiles[tiles >= 0]] = True
        if not unstored and not copies.all():
            gap = int(offsets[copies == 0][0])
        unstored, shared = unstored + int(np.count_nonzero(copies == 0)), shared + int(np.count_nonzero(copies > 1))
    tiles, cores, lines = np.flatnonzero(wrong), np.unique(owners.cores[wrong]), np.unique(owners.lines[wrong])
    said = []
    if tiles.size:
        work = _shape_of_work(wrong, owners.cores)
        said.append(
            f"Stored as {_named('tile', tiles)} of {wrong.size:,}, by {_named('core', cores)}, at source "
            f"{_named('line', lines)}{': ' + work if work else ''}."
        )
    if shared:
        said.append(f"More than one copy stored {shared:,} of them.")
    if unstored and wrong.size:
        after = int(np.searchsorted(owners.starts, gap))
        sides = {"after": owners.tiles[:after][-1:], "before": owners.tiles[after:][:1]}
        beside = [f"{side} tile {tile} (core {owners.cores[tile]})" for side, near in sides.items() for tile in near]
        said.append(f"No copy stored {unstored:,} of them; the first lies {' and '.join(beside)}.")
        if (idle := np.setdiff1d(np.arange(blocks), owners.cores)).size:
            said.append(f"No part of this output was stored by {_named('core', idle)}.")
    found = {"tiles": tiles[:LISTED_RUNS].tolist(), "cores": cores.tolist(), "lines": lines.tolist()}
    return {**found, "unstored": unstored, "description": " ".join(said)}


def dealt(places: Places, elements: int, tile: int, cores: int | None) -> dict[str, Any]:
    """From a user's word that tiles are consecutive runs of `tile` elements. How they are dealt has to be inferred."""
    wrong = np.zeros(-(-elements // tile), bool)
    for offsets in places.offsets():
        wrong[offsets // tile] = True
    tiles = np.flatnonzero(wrong)
    said = f"With tiles of {counted(tile, 'element')}, they are in {_named('tile', tiles)} of {wrong.size:,}."
    found = {"tiles": tiles[:LISTED_RUNS].tolist(), "cores": [], "dealing": [], "description": said}
    if cores is None or wrong.all():
        return found
    numbers, (each, spare) = np.arange(wrong.size), divmod(wrong.size, cores)
    ways = {
        "round-robin": numbers % cores,
        "in contiguous runs": np.repeat(np.arange(cores), each + (np.arange(cores) < spare)),
    }
    if spare and each:
        ways["in contiguous runs of the rounded-up length"] = numbers // (each + 1)
    fits = {way: work for way, owners in ways.items() if (work := _shape_of_work(wrong, owners))}
    suspects = {way: np.unique(ways[way][wrong]) for way in fits or ways}
    first, *others = suspects.values()
    agreed = first.tolist() if all(np.array_equal(first, other) for other in others) else []
    if fits:
        said += "".join(f" Dealt {way}, those are {work}." for way, work in fits.items())
    elif agreed:
        said += f" They belong to {_named('core', first)}, whether dealt round-robin or in contiguous runs."
    else:
        either = "; ".join(f"{_named('core', each)} if {way}" for way, each in suspects.items())
        said += f" That does not show how tiles are dealt: {either}."
    return found | {"cores": agreed, "dealing": list(fits), "description": said}
