"""Decides whether outputs pass, by our limits and by the vendor's standards. Every verdict comes from `judge`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, Shape, dtype_name, is_float
from bn3dlab.core.errors import DefinitionError, NotJudged
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator
from bn3dlab.operators.base import STANDARDS
from bn3dlab.operators.numerics import Caveats
from bn3dlab.precision import limits
from bn3dlab.precision.bias import Bias, describe
from bn3dlab.precision.comparison import Compared, classes, compare, compare_piece, overflow_edge, wrong_bits

TITLES = dict(zip(STANDARDS, ["MERE/MARE", "mixed tolerance", *limits.LEVELS], strict=True))
_ON_TWO_THREADS = 1 << 20  # elements
_LIKE_GOLDEN = 0.99  # of the elements. In the others, a 16-bit intermediate may have fallen on the other side of a tie.


def _count(mask: Any) -> int:
    return int(np.count_nonzero(mask))


@dataclass
class _Totals:
    count: int = 0
    mare: float = 0.0
    relative_sum: float = 0.0
    square_sum: float = 0.0

    def add(self, error: Array, size: Array, where: Array) -> None:
        if not where.all():
            error, size = error[where], size[where]
        relative = error / (size + limits.RELATIVE_FLOOR)
        self.count += error.size
        self.mare = max(self.mare, float(relative.max(initial=0)))
        self.relative_sum += float(relative.sum())
        self.square_sum += float((error * error).sum())

    @property
    def measures(self) -> tuple[float, float, float]:
        """Returns MARE, MERE and RMSE."""
        count = max(self.count, 1)
        return self.mare, self.relative_sum / count, math.sqrt(self.square_sum / count)


@dataclass
class Standards:
    """Gathers the figures of the vendor's standards for one output. They count no element apart."""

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
        self.mismatches += _count(piece.wrong_class)
        self.matched += _count(~piece.wrong_class & ~(piece.error > marks.atol + marks.rtol * size))
        self.max_absolute = max(self.max_absolute, float(piece.error.max()))
        error = piece.error
        if piece.expected.standard:  # hicann/cann-bench judges a small value by its absolute error
            tiny = (size < marks.small_value) & (piece.error <= marks.small_error)
            error = np.where(tiny & (piece.units <= piece.expected.limit), 0, error)
        self.alone.add(error, size, piece.finite)
        if peer is None:
            return
        self.has_peer = True
        peer = peer.astype(piece.stored.dtype).astype(np.float64)
        finite, peer_error = piece.finite & np.isfinite(peer), np.abs(peer - piece.golden)
        large = finite & (size >= marks.small_value)
        self.own.add(piece.error, size, large)
        self.peer.add(peer_error, size, large)
        small = finite & ~large
        self.own_small_errors += _count(small & (piece.error > marks.small_error))
        self.peer_small_errors += _count(small & (peer_error > marks.small_error))
        if not finite.all():
            like_peer = (piece.actual == peer) | np.isnan(piece.actual) & np.isnan(peer)
            like_golden = ~piece.wrong_class & (classes(piece.golden) > 0)
            self.cross_mismatches += _count(~finite & ~like_peer & ~like_golden)

    def verdicts(self) -> dict[str, dict[str, Any]]:
        """Returns `passed` and the figures that decide it, by standard. With no peer there is no cross check."""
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
        if not self.has_peer:
            return found
        ratios = [
            1.0 if own == peer == 0 else own / max(peer, marks.small_value)
            for own, peer in zip(self.own.measures, self.peer.measures, strict=True)
        ]
        small_ratio = self.own_small_errors / max(self.peer_small_errors, 1)
        rest = not self.cross_mismatches and small_ratio <= limits.SMALL_ERRORS_RATIO
        for level, allowed in limits.LEVELS.items():
            found[level] = {
                "passed": rest and all(ratio <= most for ratio, most in zip(ratios, allowed, strict=True)),
                **dict(zip(["mare_ratio", "mere_ratio", "rmse_ratio"], ratios, strict=True)),
                "small_errors_ratio": small_ratio,
                "class_mismatches": self.cross_mismatches,
            }
        return found


@dataclass
class Errors:
    """Gathers all that decides one output's verdict. Errors in units are what is left after half an ULP."""

    reports_standards: ClassVar[bool] = False  # also where none of them decides
    shape: Shape = field(repr=False)
    dtype: np.dtype[Any] = field(repr=False)
    limit_units: float  # the most that rounding explains
    axis: int | None = field(repr=False)  # that the operator's parameters follow
    standard: str | None = field(default=None, repr=False)  # of the vendor's, if one decides in the limit's place
    has_tolerance: bool = False  # which decides in the limit's place
    elements: int = 0
    compared: int = 0  # finite in both the output and the reference
    max_units: float = 0.0
    max_ulp: float = 0.0
    worst_index: Shape = ()
    over_limit: int = 0  # or outside the tolerance
    unexplained: int = 0  # further off than rounding explains
    like_golden: int = 0  # of those: what a project's golden gives too, since it works in 16 bits
    wrong_class: int = 0
    wrong_bits: int = 0
    repaired: int = 0  # plain fp32 is not finite, and the repair promises float64's class
    underflow: int = 0  # off by no more than an underflow explains
    overflow: int = 0  # plain fp32 is not finite where float64 is, and nothing repairs it
    ill_conditioned: int = 0  # any class is right
    unrepaired: int = 0  # of `wrong_class`: what the arithmetic gives, so no fault of the kernel
    like_plain: int = field(default=0, repr=False)  # of `wrong_class`: the class that plain fp32 has
    not_near: int = field(default=0, repr=False)  # within the limit, but not within a project's own tolerance
    share: float = field(default=0, repr=False)  # of the elements, that may be so
    furthest: tuple[float, Shape] = field(default=(0.0, ()), repr=False)  # by the limit or the tolerance, and where
    bias: Bias = field(default_factory=Bias, repr=False)

    def __post_init__(self) -> None:
        marks = limits.VENDOR[dtype_name(self.dtype) or "fp32"]
        self.standards = Standards(marks) if is_float(self.dtype) else None

    @property
    def held_to(self) -> str | None:
        """Names what decides in the limit's place."""
        return "its tolerance" if self.has_tolerance else self.standard

    @property
    def is_explained(self) -> bool:
        """Tells whether the errors are roundings: those of fp32, or those that the golden makes too."""
        return self.like_golden >= _LIKE_GOLDEN * self.unexplained

    def index(self, flat: int) -> Shape:
        return tuple(map(int, np.unravel_index(flat, self.shape)))

    def add(self, piece: Compared, caveats: Caveats | None) -> tuple[Compared, Array, Array]:
        """Returns the piece in units, less what is excused, and which elements fail by their error or their bits."""
        asked, expected, bits = piece, piece.expected, wrong_bits(piece)
        if expected.rounding:
            piece = replace(compare_piece(piece.stored, expected.rounding), wrong_class=piece.wrong_class)
        limit, peer = piece.expected.limit, piece.expected.peer
        if self.standards and (self.standard is not None or self.reports_standards):
            self.standards.add(piece, caveats.peer if caveats else peer)
        if self.standards and self.dtype.itemsize == 2:
            plain = caveats.plain if caveats else piece.expected.value if peer is None else peer
            self.bias.add(plain.astype(np.float32, copy=False), asked)
        self.compared += _count(piece.finite)
        if caveats:
            asked = piece = self._excuse(piece, caveats)
            limit = np.where(caveats.repaired, max(limit, limits.REPAIRED), limit)  # type: ignore[assignment]
            bits &= np.logical_not(caveats.any_bits)
        unexplained, worst = ~(piece.units <= limit), int(piece.units.argmax())
        over = ~(asked.units <= expected.limit) if expected.rounding else unexplained
        if piece.units[worst] > self.max_units or not self.elements:
            self.max_units, self.worst_index = float(piece.units[worst]), self.index(expected.start + worst)
        if (furthest := float(asked.units.max())) > self.furthest[0]:
            self.furthest = furthest, self.index(expected.start + int(asked.units.argmax()))
        self.max_ulp = max(self.max_ulp, float(piece.ulps.max()))
        self.elements += piece.units.size
        self.over_limit += _count(over)
        self.unexplained += _count(unexplained)
        if expected.rounding:
            self.like_golden += _count(unexplained & ~over & (asked.error <= limit * piece.expected.unit))
        self.wrong_class += _count(piece.wrong_class)
        self.wrong_bits += _count(bits)
        if expected.near is not None:
            is_far = (asked.error if self.standards else asked.ulps) > expected.near
            self.not_near += _count(is_far & unexplained & ~over)
        self.share = expected.share
        return piece, over, bits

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
        if wrong_class.any():
            self.unrepaired += _count(wrong_class & unrepaired)
            like_plain = classes(piece.actual) == classes(caveats.plain)
            self.like_plain += _count(wrong_class & caveats.overflow & like_plain)
        if (excused := underflow | unrepaired).any():
            error, ulps, units = (np.where(excused, 0, each) for each in (piece.error, piece.ulps, piece.units))
            piece = replace(piece, finite=piece.finite & ~excused, error=error, ulps=ulps, units=units)
        return replace(piece, wrong_class=wrong_class)

    def faults(self) -> list[str]:
        faults = []
        if self.wrong_class:
            elements = counted(self.wrong_class, "element")
            mismatch = f"class mismatch in {elements}: NaN, Inf or finite where the reference is not"
            if self.unrepaired:
                mismatch += f" (in {self.unrepaired:,} the fp32 steps themselves lose the class, and no repair applies)"
            faults.append(mismatch)
        over = counted(self.over_limit, "element")
        if self.standard and self.standards:
            verdict = self.standards.verdicts().get(self.standard)
            if verdict is None:
                faults.append(f"{self.standard} needs the golden to run on float32 inputs too, and it does not")
            elif not verdict["passed"]:
                faults.append(f"it fails the vendor's standard, {TITLES[self.standard]}")
        elif self.over_limit and not self.standards:
            faults.append(f"{over} with another value than the golden's, as at {self.furthest[1]}")
        elif self.over_limit and self.has_tolerance:
            faults.append(f"{over} outside the tolerance, up to {self.furthest[0]:.3g} times it at {self.furthest[1]}")
        elif self.over_limit:
            worst = f"up to {self.max_units:.3g} units at {self.worst_index}"
            faults.append(f"{over} over the limit of {self.limit_units:g}, {worst}")
        elif self.share and self.not_near > self.share * self.elements + (limits.STRAYS if self.share < 0.5 else 0):
            faults.append(
                f"{self.not_near:,} of {self.elements:,} elements miss the project's tolerance, "
                f"which allows that of {self.share:.2%}"
            )
        if self.wrong_bits:
            faults.append(f"{self.wrong_bits:,} elements differ from the bits of the fp32 steps")
        if mode := self.bias.mode:
            faults.append(describe(mode))
        return faults


@dataclass(frozen=True)
class Verdict:
    case: Case
    backend: str
    outputs: Mapping[str, Errors]
    side_effects: Sequence[str] = ()  # what the kernel did wrong, whatever its outputs hold
    chip: str | None = None  # None on cpu, and for a dump

    @property
    def reason(self) -> str:
        faults = (f"{name}: {fault}" for name, errors in self.outputs.items() for fault in errors.faults())
        return "; ".join([*self.side_effects, *faults]).replace(".; ", ". ")

    @property
    def passed(self) -> bool:
        return not self.reason

    def require_judged(self, inputs: Arrays) -> None:
        """Raises NotJudged for a pass that rests on NaN and Inf alone, which a wrong kernel gives too.

        One of several outputs may be so where the inputs hold such values, since a single NaN fills a whole sum.
        """
        blind = [name for name, errors in self.outputs.items() if not errors.compared]
        if not (blind and self.passed):
            return
        floats = (array for array in inputs.values() if is_float(array.dtype))
        if len(blind) == len(self.outputs) or all(np.isfinite(array).all() for array in floats):
            raise NotJudged(
                f"{self.case} cannot be judged: nothing finite was compared in {', '.join(blind)}, where the reference "
                "is NaN or Inf everywhere. Give inputs on which the result is finite."
            )


E = TypeVar("E", bound=Errors)
T = TypeVar("T")


def _compared(
    operator: Operator, case: Case, backend: str, inputs: Arrays, outputs: Arrays
) -> Iterator[tuple[Compared, Caveats | None]]:
    caveats = operator.numerics.caveats(case, inputs, backend)
    for expected in operator.expect(case, inputs, backend):
        notes = next(caveats, None)
        if expected.output in outputs:
            yield compare(outputs[expected.output], expected), notes


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yields the items while another thread makes the next. The first runs a golden, so is made here."""
    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            following = pool.submit(copy_context().run, lambda: next(items, None))
            yield item
            item = following.result()


def judge(
    operator: Operator,
    case: Case,
    backend: str,
    inputs: Arrays,
    outputs: Arrays,
    kind: type[E],
    advance: Callable[[int], object] = lambda elements: None,
) -> dict[str, E]:
    """Returns each output's errors, in one pass. `outputs` may lack some. A `kind` other than Errors measures more."""
    judged: dict[str, E] = {}
    with np.errstate(all="ignore"):
        pieces = _compared(operator, case, backend, inputs, outputs)
        is_large = any(output.size >= _ON_TWO_THREADS for output in outputs.values())
        for piece, notes in _one_ahead(pieces) if is_large else pieces:
            expected, name = piece.expected, piece.expected.output
            output = outputs[name]
            if name not in judged:
                axis = operator.parameter_axis(case, name)
                limit, has_tolerance = (expected.rounding or expected).limit, expected.rounding is not None
                judged[name] = kind(output.shape, output.dtype, limit, axis, expected.standard, has_tolerance)
            judged[name].add(piece, notes)
            advance(expected.value.size)
    unjudged = operator.unjudged(case, inputs)
    for name, output in outputs.items():
        if (covered := judged[name].elements if name in judged else 0) != output.size and name not in unjudged:
            raise DefinitionError(f"The reference of {case} covers {covered:,} of {name}'s {output.size:,} elements.")
    return judged
