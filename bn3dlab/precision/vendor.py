"""The vendor's three precision standards, gathered piece by piece."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.operators.base import STANDARDS
from bn3dlab.precision import limits
from bn3dlab.precision.comparison import Compared, classes

TITLES = dict(zip(STANDARDS, ["MERE/MARE", "mixed tolerance", *limits.LEVELS], strict=True))


@dataclass
class _Totals:
    count: int = 0
    mare: float = 0.0
    relative_sum: float = 0.0
    square_sum: float = 0.0

    def add(self, error: Array, size: Array, where: Array) -> None:
        relative = error / (size + limits.RELATIVE_FLOOR)
        self.count += int(np.count_nonzero(where))
        self.mare = max(self.mare, float(relative.max(where=where, initial=0)))
        self.relative_sum += float(relative.sum(where=where))
        self.square_sum += float((error * error).sum(where=where))

    @property
    def measures(self) -> tuple[float, float, float]:
        """MARE, MERE and RMSE."""
        count = max(self.count, 1)
        return self.mare, self.relative_sum / count, math.sqrt(self.square_sum / count)


@dataclass
class Standards:
    """One output. These standards excuse no element."""

    marks: limits.Marks
    elements: int = 0
    matched: int = 0
    mismatches: int = 0
    max_absolute: float = 0.0
    alone: _Totals = field(default_factory=_Totals)
    has_peer: bool = False
    own: _Totals = field(default_factory=_Totals)
    peer: _Totals = field(default_factory=_Totals)
    own_small_errors: int = 0
    peer_small_errors: int = 0
    cross_mismatches: int = 0

    def add(self, piece: Compared, peer: Array | None) -> None:
        marks, size = self.marks, np.abs(piece.golden)
        self.elements += size.size
        self.mismatches += int(np.count_nonzero(piece.wrong_class))
        self.matched += int(np.count_nonzero(~piece.wrong_class & ~(piece.error > marks.atol + marks.rtol * size)))
        self.max_absolute = max(self.max_absolute, float(piece.error.max()))
        self.alone.add(piece.error, size, piece.finite)
        if peer is None:
            return
        self.has_peer, peer = True, peer.astype(piece.stored.dtype).astype(np.float64)
        finite, peer_error = piece.finite & np.isfinite(peer), np.abs(peer - piece.golden)
        large = finite & (size >= marks.small_value)
        self.own.add(piece.error, size, large)
        self.peer.add(peer_error, size, large)
        small = finite & ~large
        self.own_small_errors += int(np.count_nonzero(small & (piece.error > marks.small_error)))
        self.peer_small_errors += int(np.count_nonzero(small & (peer_error > marks.small_error)))
        if not finite.all():
            like_peer = (piece.actual == peer) | np.isnan(piece.actual) & np.isnan(peer)
            like_golden = ~piece.wrong_class & (classes(piece.golden) > 0)
            self.cross_mismatches += int(np.count_nonzero(~finite & ~like_peer & ~like_golden))

    def verdicts(self) -> dict[str, dict[str, Any]]:
        """By standard: `passed`, and the figures that decide it. With no peer there is no cross check."""
        marks, (mare, mere, _) = self.marks, self.alone.measures
        share, same = self.matched / self.elements, not self.mismatches
        found: dict[str, dict[str, Any]] = {
            "mere_mare": {
                "passed": same and mere < marks.threshold and mare < limits.MARE_FACTOR * marks.threshold,
                "mere": mere,
                "mare": mare,
                "class_mismatches": self.mismatches,
            },
            "mixed": {
                "passed": same and share >= limits.MATCHED_SHARE and self.max_absolute <= marks.cap,
                "matched_share": share,
                "max_absolute": self.max_absolute,
                "class_mismatches": self.mismatches,
            },
        }
        ratios = [
            1.0 if own == peer == 0 else own / max(peer, marks.small_value)
            for own, peer in zip(self.own.measures, self.peer.measures, strict=True)
        ]
        small_ratio = self.own_small_errors / max(self.peer_small_errors, 1)
        rest = not self.cross_mismatches and small_ratio <= limits.SMALL_ERRORS_RATIO
        for level, allowed in limits.LEVELS.items() if self.has_peer else ():
            found[level] = {
                "passed": rest and all(ratio <= most for ratio, most in zip(ratios, allowed, strict=True)),
                **dict(zip(["mare_ratio", "mere_ratio", "rmse_ratio"], ratios, strict=True)),
                "small_errors_ratio": small_ratio,
                "class_mismatches": self.cross_mismatches,
            }
        return found
