"""Wrong results. They prove that the verdict rejects them, and tell a user which one a failed output resembles."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.core.case import DTYPES, Array, Arrays, Case
from bn3dlab.operators.base import Expected, Operator
from bn3dlab.operators.numerics import DUMP, Mistake
from bn3dlab.precision import casts, values
from bn3dlab.precision.comparison import classes, compare, piece_of
from bn3dlab.precision.measures import Measures

HALF, TIES_AWAY, TAIL, NO_REPAIR = "16-bit arithmetic", "ties away from zero", "lost tail", "no repair"
_TAIL = 7  # fewer than any vector holds
_SIZED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Wrong:
    name: str
    description: str
    distribution: str  # inputs that expose it
    values: Callable[[Arrays], Iterator[Expected]]  # what the wrong kernel works out, before its cast
    cast: Callable[[Array, Any], Array] = casts.nearest  # for 16-bit outputs

    def narrow(self, wide: Array, dtype: np.dtype[Any]) -> Array:
        return (self.cast if dtype.itemsize == 2 else casts.nearest)(wide, dtype)


def _stepwise(
    operator: Operator, case: Case, dtype: Any, replaced: Mapping[str, Any], inputs: Arrays
) -> Iterator[Expected]:
    results = operator.numerics.results(case, inputs, dtype, replaced)
    for expected, value in zip(operator.expect(case, inputs, DUMP), results, strict=True):
        yield replace(expected, value=value.astype(np.float64))


def _mistaken(operator: Operator, case: Case, mistake: Mistake, inputs: Arrays) -> Iterator[Expected]:
    case, inputs = mistake.case or case, inputs | mistake.alter(inputs)
    if mistake.steps:
        return _stepwise(operator, case, np.float64, mistake.steps, inputs)
    return operator.expect(case, inputs, DUMP)


def _without_tail(operator: Operator, case: Case, inputs: Arrays) -> Iterator[Expected]:
    for expected in operator.expect(case, inputs, DUMP):
        written = expected.start + np.arange(expected.value.size) < case.elements - _TAIL
        yield replace(expected, value=np.where(written, expected.value, 0))


def catalogue(operator: Operator, case: Case) -> list[Wrong]:
    """The operator's own mistakes, and those that any kernel can make."""
    found = [
        Wrong(mistake.name, mistake.description, mistake.distribution, partial(_mistaken, operator, case, mistake))
        for mistake in operator.numerics.mistakes(case)
    ]
    if not operator.numerics.steps(case):
        return found
    half, plain = "fp16" if case.dtype == "fp32" else case.dtype, partial(_stepwise, operator, case, np.float32, {})
    in_half = partial(_stepwise, operator, case, DTYPES[half], {})
    found.append(Wrong(HALF, f"the steps are done in {half}, not in fp32", "ordinary", in_half))
    if case.item_bytes == 2:
        found += [
            Wrong("truncation", "the cast drops the low bits; CAST_RINT rounds", "ordinary", plain, casts.truncated),
            Wrong(TIES_AWAY, "the cast is CAST_ROUND, where CAST_RINT goes to even", "ties", plain, casts.ties_away),
        ]
    tail = partial(_without_tail, operator, case)
    return [*found, Wrong(TAIL, f"the last {_TAIL} elements are never written", "ordinary", tail)]


def result(operator: Operator, case: Case, wrong: Wrong, inputs: Arrays) -> Arrays:
    outputs = operator.make_outputs(case)
    with np.errstate(all="ignore"):
        for expected in wrong.values(inputs):
            output = outputs[expected.output]
            piece_of(output, expected)[...] = wrong.narrow(expected.value, output.dtype)
    return outputs


def _matches(wrong: Wrong, inputs: Arrays, outputs: Arrays, misses: int) -> bool:
    """Whether the outputs are the wrong kernel's, within the limit: its roundings need not be ours."""
    for expected in wrong.values(inputs):
        if expected.output in outputs:
            stored, slack = piece_of(outputs[expected.output], expected), expected.limit * expected.unit
            low, high = (wrong.narrow(expected.value + s, stored.dtype).astype(np.float32) for s in (-slack, slack))
            actual = stored.astype(np.float32)
            if not (near := (low <= actual) & (actual <= high)).all():
                same_class = ~np.isfinite(expected.value) & (classes(actual) == classes(expected.value))
                if (misses := misses - int(np.count_nonzero(~near & ~same_class))) < 0:
                    return False
    return True


def _like_half(operator: Operator, case: Case, wrong: Wrong, inputs: Arrays, outputs: Arrays) -> bool:
    """16-bit steps in another order than ours give other bits, but noise of the same size.

    Noise has either sign, beside its value and beside its neighbour; a wrong term or factor has not.
    """
    sizes, signs, count = np.zeros(2), np.zeros(2), 0
    for expected, model in zip(operator.expect(case, inputs, DUMP), wrong.values(inputs), strict=True):
        if expected.output in outputs and count < _SIZED_ELEMENTS:
            piece = compare(outputs[expected.output], expected)
            modelled = compare(wrong.narrow(model.value, piece.stored.dtype), replace(expected, start=0))
            sizes += piece.units.sum(), modelled.units.sum()
            if piece.wrong_class.any() or piece.units.max() > 2**20:  # 16 units of bf16
                return False
            error = np.sign(piece.actual - expected.value)[over := piece.units > expected.limit]
            for n, side in enumerate([error, error * np.sign(expected.value[over])]):
                signs[n] += np.count_nonzero(side[1:] != side[:-1])
            count += error.size
        elif count:
            break
    return count >= 64 and 1 / 3 < sizes[0] / sizes[1] < 3 and bool(signs.min() > 0.2 * count)


def _lost_tail(name: str, output: Array, measures: Measures) -> str | None:
    """Faults that fill the end of the tensor, or of every run, and are nowhere else."""
    tail = output.reshape(-1)[measures.first_faulty :]
    tails = output.reshape(-1, measures.run)[:, measures.first_faulty_in_run :]
    for lost, which in [(tail, f"{tail.size:,}"), (tails, f"{tails.shape[1]} of every {measures.run}")]:
        # In a tail left at zero, the elements that dropout zeroes are right.
        if lost.size < output.size / 2 and (measures.faulty >= 0.9 * lost.size or not lost.any()):
            return f"only the last {which} elements of {name} are wrong, as when a tail is never written"
    return None


def _overflow(failed: Iterable[Measures]) -> str:
    steps = dict.fromkeys(step for measures in failed for step, count in measures.first_overflows.items() if count)
    first = f", first at {' or '.join(map(repr, steps))}" if steps else ""
    return (
        f"every wrong element is one where plain fp32 gives Inf or NaN, and is left so. These inputs overflow the "
        f"formula's own steps{first}, so a kernel that does them in fp32 fails here, unless it redoes such elements"
    )


def diagnose(
    operator: Operator,
    case: Case,
    inputs: Arrays,
    outputs: Arrays,
    measured: Mapping[str, Measures],
    relaunch: values.Relaunch | None,
) -> dict[str, str]:
    """The mistakes that would explain the faults, by name, with their descriptions. Fills in `wrong_values`."""
    known = {wrong.name: wrong for wrong in catalogue(operator, case)}
    found = {TIES_AWAY: known[TIES_AWAY].description} if any(m.ties.all_away for m in measured.values()) else {}
    failed = {name: measures for name, measures in measured.items() if measures.faulty and measures.faults()}
    if not failed:
        return found
    if all(measures.only_fp32_overflows for measures in failed.values()):
        return found | {NO_REPAIR: _overflow(failed.values())}
    # A few elements may miss, such as those that underflow, but nearly every fault must be explained.
    misses = sum(measures.faulty for measures in failed.values()) // 100
    for name, wrong in known.items():
        if name not in (TIES_AWAY, TAIL) and _matches(wrong, inputs, outputs, misses):
            found[name] = wrong.description
    if found:
        return found
    for name, measures in failed.items():
        suspect = values.Suspect(operator, case, inputs, name, outputs[name])
        measures.wrong_values = suspect.kinds(measures.places, relaunch)
        for kind, description in measures.wrong_values.items():
            found[kind] = f"{found[kind]}; {description}" if kind in found else description
    # Nobody knows what a dump's output held before its launch.
    like_unwritten = {values.UNWRITTEN} if relaunch else {values.ZEROS, values.NAN, values.ONE_VALUE}
    unwritten = found.keys() <= like_unwritten and all(measures.wrong_values for measures in failed.values())
    if unwritten and all(tails := [_lost_tail(name, outputs[name], measures) for name, measures in failed.items()]):
        return {TAIL: "; ".join([*filter(None, tails), *([] if relaunch else found.values())])}
    if found:
        return found
    if HALF in known and _like_half(operator, case, known[HALF], inputs, outputs):
        return {HALF: f"the errors are noise of the size seen when {known[HALF].description}"}
    return {}
