"""Finds a cast to 16 bits that does not round to the nearest even value."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.precision import limits
from bn3dlab.precision.comparison import Compared, cast_truncated, find_ties

TIES_AWAY, TRUNCATION = "ties away from zero", "truncation"
_SAMPLE = 512  # of one piece's ties, and of its other elements
_ENOUGH = 2048
_HITS_FOR_A_MISS = 32  # a kernel's own fp32 value may be on the other side of a tie


class Mode(NamedTuple):
    does: str
    only_ties: bool
    outward: Callable[[Array], Any]  # from the bits of the neighbour towards zero: whether it takes the other one


MODES = {
    TRUNCATION: Mode("drops the low bits, as CAST_TRUNC does", False, lambda bits: False),
    "rounding down": Mode("rounds down, as CAST_FLOOR does", False, lambda bits: bits >= 0x8000),
    "rounding up": Mode("rounds up, as CAST_CEIL does", False, lambda bits: bits < 0x8000),
    "rounding to odd": Mode("rounds to the odd neighbour, as CAST_ODD does", False, lambda bits: bits % 2 == 0),
    TIES_AWAY: Mode("takes every tie away from zero, as CAST_ROUND does", True, lambda bits: True),
    "ties towards zero": Mode("takes every tie towards zero", True, lambda bits: False),
    "ties up": Mode("takes every tie upwards", True, lambda bits: bits < 0x8000),
    "ties down": Mode("takes every tie downwards", True, lambda bits: bits >= 0x8000),
}


def describe(mode: str) -> str:
    return f"the cast {MODES[mode].does}, where CAST_RINT goes to the nearest even value"


class Bias:
    """Gathers the evidence for each mode. A tie's neighbours are both half an ULP off, so no limit can show that.

    Equal values round alike, so each counts once.
    """

    def __init__(self) -> None:
        self._hits: dict[str, set[float]] = defaultdict(set)  # rounded the mode's way, and not the golden's
        self._misses: dict[str, set[float]] = defaultdict(set)
        self._harmful: set[str] = set()  # has stored a value that is no nearer to the golden than its neighbour

    def add(self, plain: Array, piece: Compared) -> None:
        """Takes a piece of a 16-bit output, and the fp32 values that its cast should have started from."""
        if not (wanting := [name for name in MODES if len(self._hits[name]) + len(self._misses[name]) < _ENOUGH]):
            return
        dtype, info, size = piece.stored.dtype, ml_dtypes.finfo(piece.stored.dtype), np.abs(plain)
        # A card may flush a subnormal and saturate an overflow.
        usable = (size >= float(info.tiny)) & (size < float(info.max)) & (plain != plain.astype(dtype)) & piece.finite
        short = np.flatnonzero(usable & (plain.view(np.uint32) & 0xFFF == 0))  # a tie has no bit set that low
        for only_ties, at in {False: np.flatnonzero(usable), True: short[find_ties(plain[short], dtype)[0]]}.items():
            at = at[:: at.size // _SAMPLE + 1]
            values, stored = plain[at], piece.stored[at].view(np.uint16)
            inner = cast_truncated(values, dtype).view(np.uint16)
            telling = (stored != values.astype(dtype).view(np.uint16)) & (piece.error[at] > 0)
            for name, mode in MODES.items():
                if mode.only_ties == only_ties and name in wanting:
                    fits = stored == inner + mode.outward(inner)
                    self._hits[name].update(values[fits & telling].tolist())
                    self._misses[name].update(values[~fits].tolist())
                    if (piece.ulps[at][fits & telling] >= 0.5).any():
                        self._harmful.add(name)

    @property
    def mode(self) -> str | None:
        """Names the wrong mode that the output follows, if there is one."""
        for name in MODES:
            hits, misses = len(self._hits[name]), len(self._misses[name])
            if name in self._harmful and hits >= limits.TIES + _HITS_FOR_A_MISS * misses:
                return name
        return None
