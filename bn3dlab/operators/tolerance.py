"""Decides how far a result may be from a user's golden: by probed limits, given bounds, or a project's rules."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Array, Arrays, is_float, is_narrow, numpy_dtype, ulp_of
from bn3dlab.core.errors import InputError
from bn3dlab.operators.numerics import SMALLEST_NORMAL
from bn3dlab.operators.probing import LIMIT, MOST_JUMPS, ROUNDING, Limit, sizes_of
from bn3dlab.operators.specs import Expected
from bn3dlab.operators.testcases import Slot

_PIECE = 1 << 16
_LARGEST_ATOL = 2.0**-4  # of the output's mean size
_LARGEST_RTOL = 2.0**-3  # rows give 1 for an int8 output, and the floats beside it get that too
_SIXTEEN_BITS = 2.0**-14  # of an element's size: more than fp32 steps lose
_SURE_CHANGE = 32  # ULP. A right kernel does not land on the old value from that far off.
_GOLDENS_OWN_ERROR = 2.0**-6  # of the output's size. If float64 moves the golden further, it is another function then.
# ops-test-kit's defaults, by the output's dtype: docs/Precision_Comparison.md and comparison/resolve.py.
_CLOSE = {"fp16": 1e-3, "bf16": 1e-3, "fp32": 1e-4}
_THRESHOLD = {"fp16": 2**-10, "bf16": 2**-7, "fp32": 2**-13}
_MIXED = {"fp16": (2**-9, 2**-9), "bf16": (2**-6, 2**-6), "fp32": (2**-10, 2**-16)}
Bound = float | Mapping[str, float] | None  # for every float output, or by the output's name


@dataclass
class Reference:
    """A golden's answers on one set of inputs, with the tolerance that judges them."""

    answers: Arrays  # flat; an output that is empty or is not judged has none
    limits: Callable[[], dict[str, Limit]]  # takes a dozen runs of the golden the first time
    tolerance: "Tolerance | Closeness"

    def expect(self) -> Iterator[Expected]:
        for name in self.answers:
            yield from self.tolerance.expect(name, self)


def _runs(values: Array) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, values.size, _PIECE))


@dataclass(frozen=True)
class Tolerance:
    """The bounds that a definition gives. With none, the limit is found from the golden.

    Study keys hold this class's module, name and fields.
    """

    rtol: Bound = None
    atol: Bound = None
    standard: str | None = None

    def __post_init__(self) -> None:
        for name, bound in {"rtol": self.rtol, "atol": self.atol}.items():
            for number in bound.values() if isinstance(bound, Mapping) else [0 if bound is None else bound]:
                if not (isinstance(number, Real) and 0 <= float(number) < math.inf):
                    raise InputError(f"{name} must be a number from 0, or a dict of them by output, not {bound!r}.")

    @property
    def outputs(self) -> list[str]:
        return [name for bound in (self.rtol, self.atol) if isinstance(bound, Mapping) for name in bound]

    def bounds(self, name: str, floats: bool) -> tuple[float | None, float | None]:
        """Returns an output's rtol and atol. A plain number is for the floats: it must not let a wrong index by."""
        rtol, atol = (b.get(name) if isinstance(b, Mapping) else b if floats else None for b in (self.rtol, self.atol))
        return rtol, atol

    def tightest(self, name: str) -> tuple[float, float] | None:
        """Returns the rtol and atol of a float output, if they may reject what is only rounding."""
        rtol, atol = self.bounds(name, True)
        return None if rtol is None and atol is None else (rtol or 0, atol or 0)

    def expect(self, name: str, reference: Reference) -> Iterator[Expected]:
        limit = reference.limits()[name]
        floats = is_float(limit.value.dtype)
        rtol, atol = self.bounds(name, floats)
        for run in _runs(limit.value):
            rounding = limit.expected(name, run)
            if rtol is None and atol is None:
                yield replace(rounding, standard=self.standard if floats else None)
            else:
                allowed = (atol or 0) + (rtol or 0) * sizes_of(rounding.value)
                yield Expected(name, run.start, rounding.value, allowed, 1, rounding=rounding)


@dataclass(frozen=True)
class _Rule:
    rtol: float = 0
    atol: float = 0
    share: float = 0  # of the elements, that may be further off
    far: float = 1  # how many times rtol those may be off


def _rule(slot: Slot, specs: Mapping[str, Mapping[str, Any]], from_floats: bool) -> _Rule:
    """Returns the rule of the spec's standard for the dtype, else of the row's numbers, else the mixed tolerance."""
    spec = specs.get(numpy_dtype(slot.dtype).name, specs.get(slot.dtype, {}))
    standard = str(spec.get("standard", "")).lower()
    if is_narrow(numpy_dtype(slot.dtype)):  # one step is so coarse that a wrong rounding mode stays within it
        share = (
            MOST_JUMPS if "quant" in standard else sum(slot.tolerance[1:2]) * (from_floats and "bin" not in standard)
        )
        return _Rule(share=min(share, MOST_JUMPS))
    if not is_float(numpy_dtype(slot.dtype)):
        if "quant" in standard:
            return _Rule(atol=1)
        # Only a quantised value can be nearly right. An index cannot.
        quantised = from_floats and slot.dtype in ("int8", "uint8") and "bin" not in standard
        return _Rule(share=slot.tolerance[1] if quantised and len(slot.tolerance) > 1 else 0)
    dtype = slot.dtype if slot.dtype in DTYPES else "fp32"
    if standard.startswith("bin"):
        return _Rule()
    if standard == "stat_rel_err":  # the mean error is within the threshold, and the largest within ten
        return _Rule(spec.get("threshold", _THRESHOLD[dtype]), 0, 0.5, 10)
    if standard.startswith("mix") or not (standard or slot.tolerance or slot.atol is not None):
        rtol, atol = _MIXED[dtype]
        return _Rule(spec.get("rtol", rtol), spec.get("atol", atol), 1 - spec.get("required_matched_ratio", 0.99))
    # A cross check needs a second device, so it comes to this too.
    rtol, share = (*slot.tolerance, _CLOSE[dtype], _CLOSE[dtype])[:2]
    atol = 1e-8 if slot.atol is None else slot.atol
    return _Rule(spec.get("rtol", rtol), spec.get("atol", atol), spec.get("ptol", share))


@dataclass(frozen=True)
class Closeness:
    """An operator project's own tolerance, as a limit on every element.

    ops-test-kit lets a share of the elements be wrong by any amount, and takes an atol that is larger than all the
    values. A kernel that loses its tail, or writes zeros, would pass. Here those few must still be near.
    """

    slots: Mapping[str, Slot]  # of the outputs
    specs: Mapping[str, Mapping[str, Any]]  # by dtype
    inputs: Arrays

    def tightest(self, name: str) -> tuple[float, float] | None:
        """Returns bounds of 0 for a float output that must be exact. Any other rule here allows for rounding."""
        return (0, 0) if _rule(self.slots[name], self.specs, True) == _Rule() else None

    def expect(self, name: str, reference: Reference) -> Iterator[Expected]:
        stored = numpy_dtype(self.slots[name].dtype)
        floats = [array for array in self.inputs.values() if is_float(array.dtype)]
        rule = _rule(self.slots[name], self.specs, bool(floats))
        answer, limit = reference.answers[name], reference.limits().get(name)
        if is_float(stored):
            return _floats(name, answer, stored, rule, limit, self.inputs.get(name))
        # From finite inputs a NaN is 0/0, as when a row of zeros is divided by its scale.
        zero_for_nan = bool(is_narrow(stored) and floats) and all(np.isfinite(array).all() for array in floats)
        return _in_steps(name, answer.astype(stored), rule, limit, zero_for_nan)


def _own_rounding(name: str, run: slice, answer: Array) -> Expected:
    """Returns what rounding allows around an answer that no probe has moved."""
    own = answer.astype(np.float64)
    unit = np.maximum(sizes_of(own) * ROUNDING, SMALLEST_NORMAL)
    return Expected(name, run.start, own, unit, LIMIT, slack=ulp_of(own, answer.dtype) / 2)


def _rounding(name: str, run: slice, answer: Array, limit: Limit | None, typical: float) -> Expected:
    """Returns what rounding allows around the golden in float64, or around `answer` where that is another value."""
    if limit is None:
        return _own_rounding(name, run, answer)
    wide, values = limit.expected(name, run), answer.astype(np.float64)
    same = np.abs(values - wide.value) <= _GOLDENS_OWN_ERROR * np.maximum(sizes_of(values), typical)
    if same.all():
        return wide
    own = _own_rounding(name, run, answer)
    value, unit, slack = np.where(same, [wide.value, wide.unit, wide.slack], [own.value, own.unit, own.slack])
    return replace(wide, value=value, unit=unit, slack=slack)


def _rounding_on_the_way(values: Array, wide: Expected, typical: float, stored: np.dtype[Any]) -> Array:
    """Returns how far a right kernel may be from a golden that itself rounds to 16 bits before its last step.

    The kernel may round elsewhere, or to the other side of a tie. So each element may be as far from the float64 result
    as the golden's worst is, for its size.
    """
    size = np.maximum(sizes_of(values), typical)
    away = sizes_of(values - wide.value)
    ulp = ulp_of(size, stored)
    worst = sizes_of(np.maximum(away - ulp / 2 - LIMIT * wide.unit, 0) / size).max()
    return np.asarray((away + worst * size + ulp) * (worst > _SIXTEEN_BITS))


def _floats(
    name: str, answer: Array, stored: np.dtype[Any], rule: _Rule, probed: Limit | None, before: Array | None
) -> Iterator[Expected]:
    """Yields a float output's limits. One that is updated in place must not stay at `before`, even within rtol."""
    with np.errstate(over="ignore"):
        rounded = answer.astype(stored, copy=False)
    count = max(sum(np.count_nonzero(np.isfinite(rounded[run])) for run in _runs(rounded)), 1)
    typical = float(sum((sizes_of(rounded[run]) / count).sum() for run in _runs(rounded)))
    atol, rtol = min(rule.atol, _LARGEST_ATOL * typical), min(rule.rtol, _LARGEST_RTOL)
    for run in _runs(rounded):
        values = rounded[run].astype(np.float64)
        sizes = sizes_of(values)
        near = atol + rtol * sizes
        with np.errstate(all="ignore"):
            rounding = _rounding(name, run, rounded[run], probed, typical)
            noise = sizes_of(np.abs(values - rounding.value) + LIMIT * rounding.unit + rounding.slack)
            flips = _rounding_on_the_way(values, rounding, typical, stored) if rule.share else 0
        if not (rule.rtol or rule.atol or rule.share):
            yield Expected(name, run.start, values, near, 1, rounding=rounding)
            continue
        near = np.maximum(near, np.where(sizes < SMALLEST_NORMAL, sizes, 0))  # a card takes those for zero
        scale = np.maximum(sizes, typical)
        limit = np.maximum(np.maximum(near, rule.far * rtol * scale), flips) if rule.share else near
        # The golden is rounded too, so a right result can be its neighbour.
        limit = np.maximum(limit + ulp_of(sizes, stored) / 2, noise)
        stale = None
        if before is not None:  # an optimiser's step is often smaller than rtol
            old = before.reshape(-1)[run].astype(np.float64)
            surely = _SURE_CHANGE * ulp_of(scale, np.dtype(np.float32) if stored == np.float64 else stored)
            changes = np.abs(values - old) > np.maximum(surely + SMALLEST_NORMAL, noise)
            stale = np.where(np.isfinite(values) & changes, old, np.nan)
        expected = Expected(name, run.start, values, limit, 1, stale=stale, rounding=rounding)
        yield replace(expected, near=np.maximum(near, noise), share=rule.share)


def _in_steps(name: str, values: Array, rule: _Rule, probed: Limit | None, zero_for_nan: bool) -> Iterator[Expected]:
    for run in _runs(values):
        value = values[run]
        jumps = probed.slack[run] if probed else np.zeros(value.size)
        if probed and value.dtype == bool:  # a golden that compares in 16 bits decides a few otherwise than fp32 does
            differs = probed.value[run] != value
            jumps = np.maximum(jumps, differs * (differs.mean() <= MOST_JUMPS))
        exact = Expected(name, run.start, value, np.ones(value.size), 0, slack=jumps, zero_for_nan=zero_for_nan)
        if rule.atol or rule.share:
            yield replace(exact, limit=1, near=np.maximum(rule.atol, jumps), share=rule.share, rounding=exact)
        else:
            yield exact
