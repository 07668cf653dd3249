"""A project's own tolerance, as a limit on every element.

ops-test-kit lets a share of the elements be wrong by any amount, and takes an atol that is larger than all the
values. A kernel that loses its tail, or writes zeros, would pass. Here those few must still be near.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Array, is_float, numpy_dtype, ulp_of
from bn3dlab.operators.base import Expected
from bn3dlab.operators.numerics import SMALLEST_NORMAL
from bn3dlab.operators.testcases import Slot

_PIECE = 1 << 16
_LARGEST_ATOL = 2.0**-4  # of the output's mean size
_LARGEST_RTOL = 2.0**-3  # rows give 1 for an int8 output, and the floats beside it get that too
_SURE_CHANGE = 32  # ULP. A right kernel does not land on the old value from that far off.
# ops-test-kit's defaults, by the output's dtype: docs/Precision_Comparison.md and comparison/resolve.py.
_CLOSE = {"fp16": 1e-3, "bf16": 1e-3, "fp32": 1e-4}
_THRESHOLD = {"fp16": 2**-10, "bf16": 2**-7, "fp32": 2**-13}
_MIXED = {"fp16": (2**-9, 2**-9), "bf16": (2**-6, 2**-6), "fp32": (2**-10, 2**-16)}


@dataclass(frozen=True)
class Rule:
    rtol: float = 0
    atol: float = 0
    share: float = 0  # of the elements, that may be further off
    far: float = 1  # how many times rtol those may be off


def _standard(spec: Mapping[str, Any]) -> str:
    return str(spec.get("standard", "")).lower()


def _integer_rule(slot: Slot, spec: Mapping[str, Any], from_floats: bool) -> Rule:
    if "quant" in _standard(spec):
        return Rule(atol=1)
    # Only a quantised value can be nearly right. An index cannot.
    quantised = from_floats and slot.dtype in ("int8", "uint8") and "bin" not in _standard(spec)
    return Rule(share=slot.tolerance[1] if quantised and len(slot.tolerance) > 1 else 0)


def rule_for(slot: Slot, specs: Mapping[str, Mapping[str, Any]], from_floats: bool) -> Rule:
    """The spec's standard for the dtype, else the row's numbers, else the mixed tolerance."""
    spec = specs.get(numpy_dtype(slot.dtype).name, specs.get(slot.dtype, {}))
    if not is_float(numpy_dtype(slot.dtype)):
        return _integer_rule(slot, spec, from_floats)
    standard, dtype = _standard(spec), slot.dtype if slot.dtype in DTYPES else "fp32"
    if standard.startswith("bin"):
        return Rule()
    if standard == "stat_rel_err":  # the mean error is within the threshold, and the largest within ten
        return Rule(spec.get("threshold", _THRESHOLD[dtype]), 0, 0.5, 10)
    if standard.startswith("mix") or not (standard or slot.tolerance or slot.atol is not None):
        rtol, atol = _MIXED[dtype]
        return Rule(spec.get("rtol", rtol), spec.get("atol", atol), 1 - spec.get("required_matched_ratio", 0.99))
    # A cross check needs a second device, so it comes to this too.
    rtol, share = (*slot.tolerance, _CLOSE[dtype], _CLOSE[dtype])[:2]
    atol = 1e-8 if slot.atol is None else slot.atol
    return Rule(spec.get("rtol", rtol), spec.get("atol", atol), spec.get("ptol", share))


def far_from(integers: Array) -> Array:
    """Flips the top bit. Flipping all would turn 0 into -1, which a quantisation's tolerance lets through."""
    if integers.dtype.kind == "b":
        return ~integers
    info = np.iinfo(integers.dtype)
    return np.asarray(integers ^ integers.dtype.type(info.min or info.max // 2 + 1))


def expectations(
    name: str, answer: Array, dtype: str, rule: Rule, noise: Callable[[], Array], before: Array | None
) -> Iterator[Expected]:
    """`answer` is the golden's, flat. `noise` is how far rounding alone moves each element, and is slow to find.

    `before` is what an output that is updated in place held. An optimiser's step is often smaller than rtol.
    """
    stored = numpy_dtype(dtype)
    if not is_float(stored):
        yield from _integers(name, answer.astype(stored), rule, noise)
        return
    with np.errstate(over="ignore"):
        values = answer.astype(stored).astype(np.float64)
    finite = np.isfinite(values)
    sizes = np.where(finite, np.abs(values), 0)
    typical = float((sizes / max(np.count_nonzero(finite), 1)).sum())
    atol, rtol = min(rule.atol, _LARGEST_ATOL * typical), min(rule.rtol, _LARGEST_RTOL)
    for start in range(0, values.size, _PIECE):
        run = slice(start, start + _PIECE)
        near = atol + rtol * sizes[run]
        if not (rule.rtol or rule.atol or rule.share):
            yield Expected(name, start, values[run], near, 1)
            continue
        near = np.maximum(near, np.where(sizes[run] < SMALLEST_NORMAL, sizes[run], 0))  # a card takes those for zero
        # The golden is rounded too, so a right result can be its neighbour.
        rounding = ulp_of(sizes[run], stored) / 2
        scale, stale = np.maximum(sizes[run], typical), None
        limit = np.maximum(near, rule.far * rtol * scale) if rule.share else near
        if before is not None:
            old = before.reshape(-1)[run].astype(np.float64)
            surely = _SURE_CHANGE * ulp_of(scale, np.dtype(np.float32) if stored == np.float64 else stored)
            stale = np.where(finite[run] & (np.abs(values[run] - old) > surely + SMALLEST_NORMAL), old, np.nan)
        expected = Expected(name, start, values[run], limit + rounding, 1, near=near, share=rule.share, stale=stale)
        yield replace(expected, wider=partial(_with_noise, expected, noise, run))


def _with_noise(expected: Expected, noise: Callable[[], Array], run: slice) -> Expected:
    assert expected.near is not None
    moved, stale = noise()[run], expected.stale
    if stale is not None:
        stale = np.where(np.abs(expected.value - stale) > moved, stale, np.nan)
    return replace(expected, unit=np.maximum(expected.unit, moved), near=np.maximum(expected.near, moved), stale=stale)


def _integers(name: str, values: Array, rule: Rule, noise: Callable[[], Array]) -> Iterator[Expected]:
    for start in range(0, values.size, _PIECE):
        value, run = values[start : start + _PIECE], slice(start, start + _PIECE)
        limit = 1 if rule.atol or rule.share else 0
        near = np.full(value.size, rule.atol)
        expected = Expected(name, start, value, np.ones(value.size), limit, near=near, share=rule.share)
        yield replace(expected, wider=partial(_with_jumps, expected, noise, run))


def _with_jumps(expected: Expected, noise: Callable[[], Array], run: slice) -> Expected:
    return replace(expected, slack=noise()[run], near=np.maximum(np.asarray(expected.near), noise()[run]))
