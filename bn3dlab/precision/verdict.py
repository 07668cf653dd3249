"""The one verdict. `check`, the tuner's gate and the notebooks all get it from `judge`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, Shape, dtype_name, is_float
from bn3dlab.core.errors import DefinitionError
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator
from bn3dlab.operators.numerics import Caveats
from bn3dlab.precision import casts, limits
from bn3dlab.precision.comparison import Compared, classes, compare, overflow_edge, wrong_bits
from bn3dlab.precision.vendor import TITLES, Standards


def _count(mask: Any) -> int:
    return int(np.count_nonzero(mask))


def _not_near(piece: Compared) -> Any:
    return piece.expected.near is not None and piece.error > piece.expected.near


@dataclass
class Errors:
    """All that decides one output's verdict. Errors in units are what is left after half an ULP."""

    shape: Shape = field(repr=False)
    dtype: np.dtype[Any] = field(repr=False)
    limit_units: float
    axis: int | None = field(repr=False)  # that the operator's parameters follow
    standard: str | None = field(default=None, repr=False)  # of the vendor's, if one decides in the limit's place
    elements: int = 0
    max_units: float = 0.0
    max_ulp: float = 0.0
    worst_index: Shape = ()
    over_limit: int = 0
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
    ties: casts.Ties = field(default_factory=casts.Ties, repr=False)

    def __post_init__(self) -> None:
        marks = limits.VENDOR[dtype_name(self.dtype) or "fp32"]
        self.standards = Standards(marks) if is_float(self.dtype) else None

    def index(self, flat: int) -> Shape:
        return tuple(map(int, np.unravel_index(flat, self.shape)))

    def add(self, piece: Compared, caveats: Caveats | None) -> tuple[Compared, Array, Array]:
        """Returns the piece without what is excused, and which elements are over the limit or have the wrong bits."""
        if self.standards and self._wants_standards():
            self.standards.add(piece, caveats.peer if caveats else piece.expected.peer)
        limit, bits = piece.expected.limit, wrong_bits(piece)
        if caveats:
            self.ties.add(caveats.plain, piece.stored)
            piece = self._excuse(piece, caveats)
            limit = np.where(caveats.repaired, max(limit, limits.REPAIRED), limit)  # type: ignore[assignment]
            bits &= np.logical_not(caveats.any_bits)
        over, worst = ~(piece.units <= limit), int(piece.units.argmax())
        if piece.units[worst] > self.max_units or not self.elements:
            self.max_units, self.worst_index = float(piece.units[worst]), self.index(piece.expected.start + worst)
        self.max_ulp = max(self.max_ulp, float(piece.ulps.max()))
        self.elements += piece.units.size
        self.over_limit += _count(over)
        self.wrong_class += _count(piece.wrong_class)
        self.wrong_bits += _count(bits)
        self.not_near, self.share = self.not_near + _count(_not_near(piece) & ~over), piece.expected.share
        return piece, over, bits

    def _wants_standards(self) -> bool:
        return self.standard is not None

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
            self.like_plain += _count(
                wrong_class & caveats.overflow & (classes(piece.actual) == classes(caveats.plain))
            )
        if (excused := underflow | unrepaired).any():
            kept: dict[str, Any] = {
                name: np.where(excused, 0, getattr(piece, name)) for name in ("error", "ulps", "units")
            }
            piece = replace(piece, finite=piece.finite & ~excused, **kept)
        return replace(piece, wrong_class=wrong_class)

    def faults(self) -> list[str]:
        faults = []
        if self.wrong_class:
            mismatch = (
                f"class mismatch in {counted(self.wrong_class, 'element')}: NaN, Inf or finite where float64 is not"
            )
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
            faults.append(f"{over} with another value than the golden's, as at {self.worst_index}")
        elif self.over_limit:
            worst = f"up to {self.max_units:.3g} units at {self.worst_index}"
            faults.append(f"{over} over the limit of {self.limit_units:g}, {worst}")
        elif self.share and self.not_near > self.share * self.elements + limits.strays(self.share):
            faults.append(
                f"{self.not_near:,} of {self.elements:,} elements miss the project's tolerance, "
                f"which allows that of {self.share:.2%}"
            )
        if self.wrong_bits:
            faults.append(f"{self.wrong_bits:,} elements differ from the bits of the fp32 steps")
        if self.ties.all_away:
            inward = counted(self.ties.inward, "element")
            faults.append(f"the cast takes every tie away from zero, though {inward} should go to it")
        return faults

    def to_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}


@dataclass(frozen=True)
class Verdict:
    case: Case
    backend: str
    outputs: Mapping[str, Errors]
    side_effects: Sequence[str] = ()  # what the kernel did wrong, whatever its outputs hold

    @property
    def reason(self) -> str:
        faults = (f"{name}: {fault}" for name, errors in self.outputs.items() for fault in errors.faults())
        return "; ".join([*self.side_effects, *faults])

    @property
    def passed(self) -> bool:
        return not self.reason

    def to_dict(self) -> dict[str, Any]:
        outputs = {name: errors.to_dict() for name, errors in self.outputs.items()}
        verdict = {"passed": self.passed, "reason": self.reason}
        return {**self.case.to_dict(), "backend": self.backend, **verdict, "outputs": outputs}

    def __str__(self) -> str:
        return self.headline

    @property
    def headline(self) -> str:
        worst = ", ".join(
            f"{name} {e.max_units:.2f} units ({f'by {e.standard}' if e.standard else f'limit {e.limit_units:g}'})"
            for name, e in self.outputs.items()
        )
        outcome = (
            f"passed, largest error: {worst or 'none, as no output has an element'}"
            if self.passed
            else f"FAILED. {self.reason}"
        )
        return f"{self.case} on {self.backend}: {outcome}"


E = TypeVar("E", bound=Errors)


def judge(
    operator: Operator,
    case: Case,
    backend: str,
    inputs: Arrays,
    outputs: Arrays,
    kind: type[E],
    advance: Callable[[int], object] = lambda elements: None,
) -> dict[str, E]:
    """One pass over the tensors. `outputs` may lack some. A `kind` other than Errors only describes more."""
    judged: dict[str, E] = {}
    with np.errstate(all="ignore"):
        caveats = operator.numerics.caveats(case, inputs, backend)
        for expected in operator.expect(case, inputs, backend):
            name, notes = expected.output, next(caveats, None)
            if name not in outputs:
                continue
            output = outputs[name]
            if name not in judged:
                axis = operator.parameter_axis(case, name)
                judged[name] = kind(output.shape, output.dtype, expected.limit, axis, expected.standard)
            piece = compare(output, expected)
            strays = _count(_not_near(piece)) > expected.share * piece.error.size
            if expected.wider and (strays or (piece.units > expected.limit).any()):
                piece = compare(output, expected.wider())
            judged[name].add(piece, notes)
            advance(expected.value.size)
    unjudged = operator.unjudged(case, inputs)
    for name, output in outputs.items():
        if (covered := judged[name].elements if name in judged else 0) != output.size and name not in unjudged:
            raise DefinitionError(f"The reference of {case} covers {covered:,} of {name}'s {output.size:,} elements.")
    return judged
