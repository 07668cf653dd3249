"""Measures what `check` reports of an output beyond its verdict: how its errors are spread, and the worst of them."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, Shape, is_float
from bn3dlab.operators.numerics import Caveats
from bn3dlab.precision.comparison import CLASSES, Compared, classes
from bn3dlab.precision.places import ErrorMap, Places
from bn3dlab.precision.verdict import Errors

# Histogram edges, four to an octave. The first and last bins also take all that lies beyond them.
BIN_EDGES = 2.0 ** (np.arange(-32, 161) / 4)
WORST = 5
# Octaves of the condition number and of the relative error. The outer ones take all that lies beyond them.
CONDITION_EDGES, RELATIVE_EDGES = 2.0 ** np.arange(0, 33), 2.0 ** np.arange(-36, 9)


@dataclass
class Element:
    index: Shape
    channel: int | None
    actual: float
    expected: float
    units: float
    ulp: float
    absolute: float
    relative: float
    condition: float  # the formula's terms over its result: cancellation magnifies each rounding by this much
    status: str  # "within the limit", "over the limit" or "class mismatch"
    # Filled in by `origins.explain`, but not for a sum over all rows.
    inputs: dict[str, float] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    first_overflow: str | None = None


def _histogram(errors: Array) -> Array:
    bins = np.log2(np.clip(errors, BIN_EDGES[0], BIN_EDGES[-2]) / BIN_EDGES[0]) * 4
    return np.bincount(bins.astype(np.intp), minlength=len(BIN_EDGES) - 1)


def _badness(units: Any, ulps: Any) -> Any:
    """Ranks errors. Among right 16-bit results nearly all have 0 units, and ULP then decides."""
    return units + 1e-9 * np.minimum(ulps, 1)


def _octaves(values: Array, edges: Array) -> Array:
    return np.asarray(np.frexp(np.clip(values, edges[0], edges[-2]) / edges[0])[1] - 1)


@dataclass(kw_only=True)
class Measures(Errors):
    reports_standards: ClassVar[bool] = True
    max_absolute: float = 0.0
    max_relative: float = 0.0
    first_overflows: Counter[str] = field(default_factory=Counter, repr=False)
    worst: list[Element] = field(default_factory=list, repr=False)
    worst_relative: Element | None = field(default=None, repr=False)
    nonzero: bool = field(default=False, repr=False)  # the reference has a finite value other than zero
    faulty: int = field(default=0, repr=False)
    places: Places = field(default_factory=Places, repr=False)
    # These are filled in only for an output that failed.
    wrong_elements: int = 0
    wrong_runs: list[list[int]] = field(default_factory=list)  # the first ones, as [start, length] in flat offsets
    wrong_runs_total: int = 0
    pattern: list[str] = field(default_factory=list)
    wrong_values: dict[str, str] = field(default_factory=dict)  # by kind, with descriptions
    tiling: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.half_ulp = float(ml_dtypes.finfo(self.dtype).eps) / 2 if is_float(self.dtype) else 0.0  # relative
        axis = self.axis
        self.channels = 1 if axis is None else self.shape[axis]
        self.plane = 1 if axis is None else math.prod(self.shape[axis + 1 :])
        self.run = self.plane if self.plane > 1 else self.channels  # what a kernel's innermost loop covers
        self.first_faulty = math.prod(self.shape)  # in memory order
        self.first_faulty_in_run = self.run
        self.units_histogram, self.ulp_histogram = np.zeros((2, len(BIN_EDGES) - 1), np.int64)
        self.confusion = np.zeros((4, 4), np.int64)  # [float64, actual]
        self.channel_units, self.channel_ulp = np.zeros((2, self.channels))
        self.channel_wrong_class = np.zeros(self.channels, bool)
        self.map = ErrorMap(math.prod(self.shape), self.run if self.run > 1 else math.prod(self.shape[-1:]))
        self.conditioning = np.zeros((len(CONDITION_EDGES) - 1, len(RELATIVE_EDGES) - 1), np.int64)

    @property
    def only_fp32_overflows(self) -> bool:
        """Returns whether each faulty element, if there is any, is one that the plain fp32 steps lose too."""
        return self.faulty == max(self.like_plain, self.unrepaired)

    def add(self, piece: Compared, caveats: Caveats | None) -> tuple[Compared, Array, Array]:
        if piece.finite.all():
            self.confusion[0, 0] += piece.finite.size
        else:
            self.confusion += np.bincount(classes(piece.golden) * 4 + classes(piece.actual), minlength=16).reshape(4, 4)
        self.nonzero = self.nonzero or bool(piece.golden[np.isfinite(piece.golden)].any())
        if caveats:
            self.first_overflows += caveats.first_overflows
        piece, over, bits = super().add(piece, caveats)
        self.units_histogram += _histogram(piece.units)
        self.ulp_histogram += _histogram(piece.ulps)
        if (faulty := piece.expected.start + np.flatnonzero(over | piece.wrong_class)).size:
            self.faulty += faulty.size
            self.first_faulty = min(self.first_faulty, int(faulty[0]))
            self.first_faulty_in_run = min(self.first_faulty_in_run, int((faulty % self.run).min()))
        wrong = over | piece.wrong_class | bits
        self.places.add(piece.expected.start, wrong)
        self.map.add(piece, wrong)
        self._add_distribution(piece, over)
        return piece, over, bits

    def _add_distribution(self, piece: Compared, over: Array) -> None:
        """Adds the piece's errors by channel and by conditioning, and keeps the worst elements."""
        start, size = piece.expected.start, np.abs(piece.expected.value)
        relative = np.fmax(piece.error / size, 0)  # 0 for 0/0
        condition = np.where(piece.expected.unit > 0, piece.expected.unit * 2.0**24 / size, 1)
        channel = np.arange(start, start + size.size) // self.plane % self.channels
        np.maximum.at(self.channel_units, channel, piece.units)
        np.maximum.at(self.channel_ulp, channel, piece.ulps)
        self.channel_wrong_class[channel[piece.wrong_class]] = True
        cell = _octaves(condition, CONDITION_EDGES) * self.conditioning.shape[1] + _octaves(relative, RELATIVE_EDGES)
        self.conditioning.reshape(-1)[:] += np.bincount(cell[piece.error > 0], minlength=self.conditioning.size)
        self.max_absolute = max(self.max_absolute, float(piece.error.max()))
        if piece.expected.condition is not None:
            condition = piece.expected.condition
        measures = piece.units, piece.ulps, piece.error, relative

        def element(n: int) -> Element:
            status = "class mismatch" if piece.wrong_class[n] else "over the limit" if over[n] else "within the limit"
            errors = [math.inf] * 4 if piece.wrong_class[n] else [each[n] for each in measures]
            figures = map(float, [piece.actual[n], piece.expected.value[n], *errors, condition[n]])
            place = self.index(start + n), None if self.axis is None else int(channel[n])
            return Element(*place, *figures, status)  # type: ignore[call-arg, arg-type]

        if relative.max() > self.max_relative:
            self.max_relative, self.worst_relative = float(relative.max()), element(int(relative.argmax()))
        badness = np.where(piece.wrong_class, np.inf, _badness(piece.units, piece.ulps))
        least = _badness(self.worst[-1].units, self.worst[-1].ulp) if len(self.worst) == WORST else 0
        found = np.flatnonzero(badness > least)
        self.worst += [element(int(n)) for n in found[np.argsort(-badness[found], kind="stable")[:WORST]]]
        self.worst = sorted(self.worst, key=lambda each: -_badness(each.units, each.ulp))[:WORST]

    def to_dict(self) -> dict[str, Any]:
        table = zip(CLASSES, self.confusion.tolist(), strict=True)
        return {
            **{item.name: getattr(self, item.name) for item in fields(self) if item.repr},
            "biased_rounding": self.bias.mode,
            "steps_explain": self.only_fp32_overflows,
            "first_overflows": dict(self.first_overflows),
            "classes": {expected: dict(zip(CLASSES, row, strict=True)) for expected, row in table},
            "worst": [asdict(element) for element in self.worst],
            "worst_relative": self.worst_relative and asdict(self.worst_relative),
            "vendor": self.standards.verdicts() if self.standards else {},
        }
