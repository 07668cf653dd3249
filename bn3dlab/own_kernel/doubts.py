"""Finds the elements on which a golden cannot be held against a kernel, once the inputs are not its ordinary ones."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, Arrays, is_float, is_narrow, ulp_of
from bn3dlab.core.narrow import steps_between
from bn3dlab.operators.probing import LIMIT, Limit
from bn3dlab.operators.tolerance import Reference, Tolerance

_SQUARE_OVERFLOWS = 1e18  # in fp32
_NEAR_UNDERFLOW = 1e-30  # a factor of a result this small may have been flushed to zero
_AGREEMENT = 2.0**-10  # between the golden in float32 and in float64
Answers = Callable[[Arrays], Arrays]


def _depending(answers_of: Answers, inputs: Arrays, answers: Arrays, is_wild: Callable[[Array], Array]) -> Arrays:
    """Marks the elements that change when the wild values of the inputs are made ordinary."""
    marked = {name: np.zeros(answer.size, bool) for name, answer in answers.items()}
    wild = {name: is_wild(array.astype(np.float64)) for name, array in inputs.items() if is_float(array.dtype)}
    for tame in (-3, 0.25, 3) if any(where.any() for where in wild.values()) else ():
        tamed = {name: np.where(where, tame, inputs[name]).astype(inputs[name].dtype) for name, where in wild.items()}
        for name, other in answers_of(inputs | tamed).items():
            marked[name] |= other != answers[name]
    return marked


def _runs_of_infinity(array: Array) -> int:
    """Counts the infinities, taking equal neighbours, as in a mask, for one."""
    flat = array.reshape(-1)
    return int(np.isinf(flat[:1]).sum() + (np.isinf(flat[1:]) & (flat[1:] != flat[:-1])).sum())


def _within_scaled_bounds(tolerance: Tolerance, name: str, limit: Limit, output: Array) -> Array:
    """Marks what passes once rtol and atol, which were chosen for ordinary data, grow with the values and the unit."""
    rtol, atol = (bound or 0 for bound in tolerance.bounds(name, True))
    units = max(LIMIT, rtol * 2**24) if output.itemsize == 2 else LIMIT  # such a kernel may work in 16 bits
    size = np.abs(limit.value)
    allowed = atol * np.maximum(size, 1) + rtol * size + units * limit.unit + ulp_of(size, output.dtype) / 2
    return np.asarray(np.abs(output.astype(np.float64) - limit.value) <= allowed)


def doubtful(reference: Reference, answers_of: Answers, inputs: Arrays, outputs: Arrays) -> Arrays:
    """Marks, in each flat output, the elements that a right kernel may have otherwise than the golden."""
    answers, limits = reference.answers, reference.limits()
    after_nan = _depending(answers_of, inputs, answers, np.isnan)
    after_huge = _depending(answers_of, inputs, answers, lambda x: np.isfinite(x) & (abs(x) > _SQUARE_OVERFLOWS))
    infinities = sum(_runs_of_infinity(array) for array in inputs.values() if is_float(array.dtype))
    marked = {}
    for name, answer in answers.items():
        output, limit = outputs[name].reshape(-1), limits.get(name)
        if is_narrow(output.dtype):  # what a cast makes of NaN and of an overflow is the kernel's choice of mode
            marked[name] = after_nan[name] | after_huge[name] | ~np.isfinite(answer.astype(np.float64))
            continue
        if not is_float(output.dtype):
            # No rule says what a cast makes of a NaN: the host gives 0 or its sign bit. An index or a bool is no cast.
            may_be_cast = (output.dtype != bool) & ((answer <= 0) | (answer >= 2.0**31))
            marked[name] = (after_nan[name] & may_be_cast) | after_huge[name]
            continue
        actual, value = output.astype(np.float64), answer.astype(np.float64)
        # 0/0 and Inf - Inf depend on how a formula is arranged. And a NaN may reach whatever its place affects.
        doubt = np.where(after_nan[name], np.isnan(actual), np.isnan(value))
        if np.count_nonzero(~np.isfinite(value)) > infinities > 0:  # one has spread through a sum, and may meet itself
            doubt |= np.isinf(value) & np.isnan(actual)
        doubt |= (abs(value) < _NEAR_UNDERFLOW) & (abs(actual) < _NEAR_UNDERFLOW)
        if limit is None or limit.peer is None or limit.peer.dtype != np.float32:
            doubt |= after_huge[name]  # this golden does not show what overflows in fp32
        if limit is not None and limit.peer is not None:
            allowed = _AGREEMENT * abs(limit.value) + LIMIT * limit.unit
            # An overflow that barely moves the golden must still leave the kernel room for its own roundings.
            allowed = np.where(after_huge[name], LIMIT / 4 * limit.unit, allowed)
            same = (limit.peer == limit.value) | (np.isnan(limit.peer) & np.isnan(limit.value))
            doubt |= ~same & ~(abs(limit.peer - limit.value) <= allowed)
            # Equal terms, as in a constant row, all round one way. So a sum's error depends far more on its order.
            is_like_peer = abs(actual - limit.value) <= LIMIT * abs(limit.peer - limit.value)
            doubt |= is_like_peer & (limit.condition > LIMIT) & (limit.peer.dtype == np.float32)
        if limit and isinstance(reference.tolerance, Tolerance) and any(reference.tolerance.bounds(name, True)):
            doubt |= _within_scaled_bounds(reference.tolerance, name, limit, output)
        marked[name] = doubt
    return marked


def is_within_rounding(reference: Reference, name: str, output: Array) -> bool:
    """Tells whether every element is within an ULP of the golden's, and a few roundings of it or of a typical one.

    A definition's own bounds may be tighter than that, and must hold too.
    """
    answer = reference.answers[name]
    if not is_float(output.dtype):
        return not (steps_between(output, answer) if is_narrow(output.dtype) else output != answer).any()
    if bounds := reference.tolerance.tightest(name):
        rtol, atol = bounds
        exact = answer.astype(np.float64)
        error = np.abs(output.astype(np.float64) - exact)
        if not (error <= atol + rtol * np.abs(exact) + ulp_of(exact, output.dtype) / 2).all():
            return False
    size = np.abs(answer.astype(np.float32))
    typical = np.median(size[:: size.size // 1001 + 1])
    allowed = size * float(ml_dtypes.finfo(output.dtype).eps) + np.maximum(size, typical) * (LIMIT * 2.0**-24)
    allowed += float(ml_dtypes.finfo(output.dtype).smallest_subnormal)
    return bool(np.isfinite(size).all() and (np.abs(output.astype(np.float32) - answer) <= allowed).all())
