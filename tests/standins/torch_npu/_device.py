"""The card: its host-side queue, its streams and its record of kernels."""

import ctypes
import json
import os

from bn3dlab import emulator

queue = []  # operators that torch has accepted and the card has not yet seen
kernels = []  # name and duration of each, in the order in which they ran
streams_used = []
faults = []
allocations = {}  # address: a weak reference to the storage

_TIMED_ONLY_BYTES = 64 << 20  # with a tensor of this size on the card, the values would take too long
_POINTER = ctypes.c_void_p
_ENTRY = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, _POINTER)
_STREAM = ctypes.CFUNCTYPE(None, _ENTRY, _POINTER, _POINTER, _POINTER)


def empty_queue():
    while queue:
        queue.pop(0)()


def make_stream(owner, chip):
    """A direct launch runs at once, ahead of whatever is still in the queue."""
    # A card is as it is, whatever calibration the model has. STANDIN_CONSTANTS gives factors on the published ones.
    factors = json.loads(os.environ.get("STANDIN_CONSTANTS", "{}"))
    own = {name: entry.value * factors.get(name, 1) for name, entry in emulator.CHIPS[chip].uncertain.items()}

    def launch(entry, tiling, tensors, scalars):
        alive = [storage for reference in allocations.values() if (storage := reference()) is not None]
        memory = [emulator.Region("a tensor", s.data_ptr(), s.nbytes(), True) for s in alive if s.nbytes()]
        small = all(region.nbytes < _TIMED_ONLY_BYTES for region in memory)
        run = emulator.run(
            lambda: entry(tiling, tensors, scalars, None), memory, chip=chip, values=small, constants=own
        )
        kernels.extend(("kernel_0", each.time_us) for each in run.launches)
        streams_used.append(owner)
        faults.extend(finding for finding in run.findings if finding.kind == "out-of-bounds")

    return _STREAM(launch)
