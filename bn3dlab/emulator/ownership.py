"""Which core, and which of its copies, stored each part of a tensor."""

from dataclasses import dataclass

import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.emulator.results import Run


@dataclass(frozen=True)
class Ownership:
    """Runs of a tensor's flat elements, sorted by their start. A tile is one copy to GM, which may have many runs."""

    starts: Array
    ends: Array
    tiles: Array  # of each run
    cores: Array  # of each tile; tiles are numbered in the order of their first elements
    lines: Array  # of each tile, in the source

    def tile_at(self, elements: Array) -> Array:
        """-1 where no copy stored the element."""
        if not self.starts.size:
            return np.full(np.shape(elements), -1)
        run = np.searchsorted(self.starts, elements, "right") - 1
        return np.where((run >= 0) & (elements < self.ends[run]), self.tiles[run], -1)


def ownership(run: Run, tensor: Array) -> Ownership:
    """`run` must have a timeline, and `tensor` be the very array that it ran on."""
    base = tensor.ctypes.data
    own = [store for launch in run.launches for store in launch.stores if 0 <= store.address - base < tensor.nbytes]
    table = np.array(sorted(own, key=lambda store: store.address), np.int64).reshape(-1, 6)
    cores, addresses, sizes, counts, pitches, lines = table.T
    tiles = np.repeat(np.arange(len(table)), counts)
    within = np.arange(len(tiles)) - (np.cumsum(counts) - counts)[tiles]
    starts = addresses[tiles] - base + within * pitches[tiles]
    order = np.argsort(starts, kind="stable")
    ends = starts + sizes[tiles]
    return Ownership(starts[order] // tensor.itemsize, ends[order] // tensor.itemsize, tiles[order], cores, lines)
