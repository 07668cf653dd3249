"""All that `check` measures of one output, with the elements that no limit covers counted apart."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, Shape, parse_dtype
from bn3dlab.operators.base import Operator
from bn3dlab.operators.numerics import Caveats
from bn3dlab.precision import casts, limits
from bn3dlab.precision.vendor import Standards
from bn3dlab.precision.verdict import CLASSES, Compared, Errors, classes, compare, counted, overflow_edge, wrong_bits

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


def _count(mask: Any) -> int:
    return int(np.count_nonzero(mask))


def _octaves(values: Array, edges: Array) -> Array:
    return np.asarray(np.frexp(np.clip(values, edges[0], edges[-2]) / edges[0])[1] - 1)


@dataclass(kw_only=True)
class Measures(Errors):
    channel_axis: int | None = field(repr=False)
    standards: Standards = field(repr=False)
    half_ulp: float = field(repr=False)  # relative, at most
    max_absolute: float = 0.0
    max_relative: float = 0.0
    repaired: int = 0  # plain fp32 is not finite, and the repair promises float64's class
    underflow: int = 0  # off by no more than an underflow explains
    overflow: int = 0  # plain fp32 is not finite where float64 is, and nothing repairs it
    ill_conditioned: int = 0  # any class is right
    unrepaired: int = 0  # of `wrong_class`: what the arithmetic gives, so no fault of the kernel
    like_plain: int = field(default=0, repr=False)  # of `wrong_class`: the class that plain fp32 has
    ties: casts.Ties = field(default_factory=casts.Ties, repr=False)
    first_overflows: Counter[str] = field(default_factory=Counter, repr=False)
    confusion: Array = field(default_factory=lambda: np.zeros((4, 4), np.int64), repr=False)  # [float64, actual]
    worst: list[Element] = field(default_factory=list, repr=False)
    worst_relative: Element | None = field(default=None, repr=False)
    faulty: int = field(default=0, repr=False)
    first_faulty: int = field(default=0, repr=False)  # in memory order
    first_faulty_in_run: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        axis = self.channel_axis
        self.channels = 1 if axis is None else self.shape[axis]
        self.plane = 1 if axis is None else math.prod(self.shape[axis + 1 :])
        self.run = self.plane if self.plane > 1 else self.channels  # what a kernel's innermost loop covers
        self.first_faulty, self.first_faulty_in_run = math.prod(self.shape), self.run
        self.channel_units, self.channel_ulp = np.zeros((2, self.channels))
        self.conditioning = np.zeros((len(CONDITION_EDGES) - 1, len(RELATIVE_EDGES) - 1), np.int64)

    def measure(self, piece: Compared, caveats: Caveats | None) -> None:
        self.standards.add(piece, caveats.peer if caveats else None)
        if piece.finite.all():
            self.confusion[0, 0] += piece.finite.size
        else:
            self.confusion += np.bincount(classes(piece.golden) * 4 + classes(piece.actual), minlength=16).reshape(4, 4)
        limit, bits = piece.expected.limit, wrong_bits(piece)
        over = ~(piece.units <= limit)
        if caveats:
            self.ties.add(caveats.plain, piece.stored)
            piece = self._excuse(piece, caveats)
            over = ~(piece.units <= np.where(caveats.repaired, max(limit, limits.REPAIRED), limit))
            bits &= np.logical_not(caveats.any_bits)
        self.add(piece, over, bits)
        if (faulty := piece.expected.start + np.flatnonzero(over | piece.wrong_class)).size:
            self.faulty += faulty.size
            self.first_faulty = min(self.first_faulty, int(faulty[0]))
            self.first_faulty_in_run = min(self.first_faulty_in_run, int((faulty % self.run).min()))
        self._spread(piece, over)

    def _excuse(self, piece: Compared, caveats: Caveats) -> Compared:
        value, unit = piece.expected.value, piece.expected.unit
        from_edge = np.abs(np.abs(value) - overflow_edge(piece.stored.dtype))
        ill = (from_edge <= limits.REPAIRED * unit) & np.isfinite(unit) | caveats.any_class
        unrepaired = caveats.overflow & np.logical_not(caveats.repaired)
        # A tiny term among ordinary ones excuses nothing. The comparisons are false for a slack of NaN.
        beyond, slack = (piece.units - piece.expected.limit) * unit, np.where(unrepaired, np.inf, caveats.slack)
        explained = np.where(piece.wrong_class, ~(from_edge > slack), (beyond > 0) & ~(beyond > slack))
        underflow = caveats.underflow & explained
        wrong_class = piece.wrong_class & ~ill & ~underflow
        self.repaired += _count(caveats.repaired)
        self.underflow += _count(underflow)
        self.overflow += _count(unrepaired & np.isfinite(piece.golden))
        self.ill_conditioned += _count(ill)
        self.first_overflows += caveats.first_overflows
        if wrong_class.any():
            self.unrepaired += _count(wrong_class & unrepaired)
            self.like_plain += _count(
                wrong_class & caveats.overflow & (classes(piece.actual) == classes(caveats.plain))
            )
        if (excused := underflow | unrepaired).any():
            kept: dict[str, Any] = {
                name: np.where(excused, 0, getattr(piece, name)) for name in ("error", "ulps", "units")
            }
            piece = replace(piece, finite=piece.finite & ~excused, **kept)
        return replace(piece, wrong_class=wrong_class)

    def _spread(self, piece: Compared, over: Array) -> None:
        """Where the errors lie: by channel, by conditioning, and the worst of them."""
        start, size = piece.expected.start, np.abs(piece.expected.value)
        relative = np.where(piece.error > 0, piece.error / size, 0)
        condition = np.where(piece.expected.unit > 0, piece.expected.unit * 2.0**24 / size, 1)
        channel = np.arange(start, start + size.size) // self.plane % self.channels
        np.maximum.at(self.channel_units, channel, piece.units)
        np.maximum.at(self.channel_ulp, channel, piece.ulps)
        cell = _octaves(condition, CONDITION_EDGES) * self.conditioning.shape[1] + _octaves(relative, RELATIVE_EDGES)
        self.conditioning.reshape(-1)[:] += np.bincount(cell[piece.error > 0], minlength=self.conditioning.size)
        self.max_absolute = max(self.max_absolute, float(piece.error.max()))

        def element(n: int) -> Element:
            status = "class mismatch" if piece.wrong_class[n] else "over the limit" if over[n] else "within the limit"
            errors = [
                math.inf if piece.wrong_class[n] else e[n] for e in (piece.units, piece.ulps, piece.error, relative)
            ]
            figures = map(float, [piece.actual[n], piece.expected.value[n], *errors, condition[n]])
            place = self.index(start + n), None if self.channel_axis is None else int(channel[n])
            return Element(*place, *figures, status)  # type: ignore[call-arg, arg-type]

        if relative.max() > self.max_relative:
            self.max_relative, self.worst_relative = float(relative.max()), element(int(relative.argmax()))
        # Among right 16-bit results nearly all have 0 units, and ULP then decides.
        badness = np.where(piece.wrong_class, np.inf, piece.units + 1e-9 * np.minimum(piece.ulps, 1))
        least = self._badness(self.worst[-1]) if len(self.worst) == WORST else 0
        found = np.flatnonzero(badness > least)
        found = found[np.argsort(-badness[found], kind="stable")[:WORST]]
        self.worst = sorted([*self.worst, *(element(int(n)) for n in found)], key=self._badness, reverse=True)[:WORST]

    @staticmethod
    def _badness(element: Element) -> float:
        return element.units + 1e-9 * min(element.ulp, 1)

    def faults(self) -> list[str]:
        faults = super().faults()
        if self.unrepaired:
            faults[0] += f" (in {self.unrepaired:,} the fp32 steps themselves lose the class, and no repair applies)"
        if self.ties.all_away:
            faults.append(
                f"the cast takes every tie away from zero, though {counted(self.ties.inward)} should go to it"
            )
        return faults

    def to_dict(self) -> dict[str, Any]:
        table = zip(CLASSES, self.confusion.tolist(), strict=True)
        return {
            **super().to_dict(),
            "first_overflows": dict(self.first_overflows),
            "classes": {expected: dict(zip(CLASSES, row, strict=True)) for expected, row in table},
            "worst": [asdict(element) for element in self.worst],
            "worst_relative": self.worst_relative and asdict(self.worst_relative),
            "vendor": self.standards.verdicts(),
        }


def measure(
    operator: Operator, case: Case, backend: str, inputs: Arrays, outputs: Arrays, advance: Callable[[int], object]
) -> dict[str, Measures]:
    """One pass over the tensors. `outputs` may lack some of the operator's."""
    numerics, found = operator.numerics, dict[str, Measures]()
    caveats: Iterator[Caveats] = numerics.caveats(case, inputs, backend)
    for expected in operator.expect(case, inputs, backend):
        name, notes = expected.output, next(caveats, None)
        if name not in outputs:
            continue
        output = outputs[name]
        if name not in found:
            axis = 0 if name in numerics.summed else case.channel_axis if output.shape == case.shape else None
            standards = Standards(limits.VENDOR[parse_dtype(output.dtype)])
            half_ulp = float(ml_dtypes.finfo(output.dtype).eps) / 2
            found[name] = Measures(
                output.shape, expected.limit, channel_axis=axis, standards=standards, half_ulp=half_ulp
            )
        found[name].measure(compare(output, expected), notes)
        advance(expected.value.size)
    return found
