"""Describes an operator to the precision lab: its fp32 steps, its known mistakes and its hard inputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, Arrays, Case

DUMP = "dump"  # in the place of a back end's name: someone else's kernel, which promises no particular bits
SMALLEST_NORMAL = 2.0**-126
Formula = Callable[..., Any]
Distribution = Callable[[Case, Arrays, np.random.Generator], None]  # turns ordinary inputs into others, in place


@dataclass(frozen=True)
class Step:
    """One rounded operation. Its formula's arguments are named after operands and earlier steps."""

    chain: str  # the group of steps that reports show as one
    name: str
    formula: Formula
    fused: bool = False  # worked out in float64 and rounded once

    @property
    def arguments(self) -> tuple[str, ...]:
        code = self.formula.__code__
        return code.co_varnames[: code.co_argcount]


@dataclass(frozen=True)
class Caveats:
    """What plain fp32 does to the elements of one `Expected`. Each mask may also be one bool for them all."""

    plain: Array  # the steps' result, before the cast to the output's dtype
    peer: Array  # the same from an implementation that shares no code with a kernel, for the vendor's cross check
    underflow: Any  # a step, a coefficient or the result is non-zero and below 2^-126, and no repair follows
    overflow: Any  # plain fp32 is not finite
    first_overflows: Mapping[str, int]  # by chain: the elements that are first lost there
    repaired: Any = False  # the kernel promises the class of float64 although plain fp32 is not finite
    any_class: Any = False  # ill-conditioned in a way that the unit does not show
    any_bits: Any = False
    slack: Any = 0.0  # how far the underflows can move the result; not finite where that has no bound


@dataclass(frozen=True)
class Mistake:
    """A wrong kernel: the right one on altered arguments, or with some steps replaced."""

    name: str
    description: str
    alter: Callable[[Arrays], Arrays] = lambda inputs: {}  # returns the inputs that change
    steps: Mapping[str, Formula] = field(default_factory=dict)
    case: Case | None = None  # the case that it solves instead
    distribution: str = "ordinary"  # inputs that expose it


def run(steps: Sequence[Step], operands: Arrays, dtype: Any, done: Arrays | None = None) -> Arrays:
    """Returns the operands and every step's result in `dtype`. Steps in `done` are taken from there."""
    given = {**operands, **(done or {})}
    values = {name: value if value.dtype == bool else value.astype(dtype, copy=False) for name, value in given.items()}
    for step in steps:
        if step.name not in values:
            arguments = [values[name] for name in step.arguments]
            if step.fused:
                arguments = [np.asarray(given.get(name, values[name]), np.float64) for name in step.arguments]
            values[step.name] = np.asarray(step.formula(*arguments)).astype(dtype, copy=False)
    return values


def leading_to(results: Sequence[str], steps: Sequence[Step], given: Sequence[str] = ()) -> list[Step]:
    wanted = set(results)
    kept = []
    for step in reversed(steps):
        if step.name in wanted and step.name not in given:
            wanted.update(step.arguments)
            kept.append(step)
    return kept[::-1]


def underflows(values: Array) -> Array:
    return np.asarray((abs(values) < SMALLEST_NORMAL) & (values != 0))


def _spread(mask: Array, result: Array) -> Array:
    """Marks the elements of a step's result that depend on the marked elements of an argument."""
    return np.asarray(mask.any(axis=-1, keepdims=True)) if mask.size > result.size else mask


def extremes(shape: Any, dtype: Any, rng: np.random.Generator, special: float = 0.02) -> Array:
    """Draws huge, tiny, zero and ordinary values of either sign, and a share `special` each of Inf and of NaN."""
    info = ml_dtypes.finfo(dtype)
    top, bottom = float(info.max), float(info.tiny)
    sizes = np.array([top, top**0.5, bottom**0.5, bottom * 4, 0, 2, np.inf, np.nan], np.float32)
    odds = [*((1 - 2 * special) * np.array([0.25, 0.1, 0.05, 0.1, 0.1, 0.4])), special, special]
    draw = rng.random(shape, np.float32) * 2 - 1
    return np.asarray(rng.choice(sizes, shape, p=odds) * np.copysign(0.1 + 0.9 * abs(draw), draw)).astype(dtype)


def large_mean(dtype: Any) -> float:
    """Returns the largest mean that leaves a few bits to data with a deviation of 1."""
    return float(min(1e4, 2.0 ** (ml_dtypes.finfo(dtype).nmant - 2)))


def epsilon_mistakes(epsilon: float, variance: str) -> list[Mistake]:
    """Returns the common mistakes with epsilon, each as the right formula on another variance."""

    def mistake(name: str, description: str, squared_deviation: Callable[[Array], Array]) -> Mistake:
        def alter(inputs: Arrays) -> Arrays:
            return {variance: squared_deviation(inputs[variance].astype(np.float64)) - float(np.float32(epsilon))}

        return Mistake(name, description, alter, distribution="tiny_variance")

    def instead(other: float, whose: str) -> Mistake:
        return mistake(f"epsilon {other:.0e}", f"epsilon is {other:g}, {whose}, not {epsilon:g}", lambda v: v + other)

    defaults = {1e-5: "torch's default", 1e-4: "the vendor's default for BatchNorm"}
    return [
        *(instead(other, whose) for other, whose in defaults.items() if np.float32(other) != np.float32(epsilon)),
        mistake("no epsilon", "epsilon is not added to the variance", lambda v: v),
        mistake("epsilon outside the root", "epsilon is added after the root", lambda v: (np.sqrt(v) + epsilon) ** 2),
    ]


def unbiased(variance: str, count: int) -> Mistake:
    return Mistake(
        "unbiased variance",
        f"the variance is multiplied by {count}/{count - 1}",
        lambda inputs: {variance: inputs[variance].astype(np.float64) * count / max(count - 1, 1)},
    )


class Numerics:
    """An operator's arithmetic. With this base alone, it is judged against its reference and nothing is excused."""

    distributions: Mapping[str, Distribution] = {}  # beside "ordinary"
    summed: tuple[str, ...] = ()  # outputs that are sums over the first axis of all pieces; their step gives the terms
    legend: Mapping[str, str] = {}  # what each step works out, for its label
    small_case: Mapping[str, Any] = {}  # a shape and options on which every mistake shows

    def __init__(self, operator: Any) -> None:
        self.operator = operator

    def steps(self, case: Case) -> list[Step]:
        """Returns the formula as rounded steps. Each output is the step of its name."""
        return []

    def pieces(self, case: Case, inputs: Arrays) -> Iterator[Arrays]:
        """Yields the steps' operands, which broadcast together, cut as `Operator.expect` cuts its results."""
        return iter(())

    def mistakes(self, case: Case) -> list[Mistake]:
        return []

    def refine(self, case: Case, backend: str, narrow: Arrays, wide: Arrays, caveats: Caveats) -> Caveats:
        """Adds what only this operator knows, from one piece's steps in fp32 and float64."""
        return caveats

    def results(self, case: Case, inputs: Arrays, dtype: Any, replaced: Mapping[str, Formula]) -> Iterator[Array]:
        """Yields the steps' results in `dtype`, one for each `Expected`."""
        steps = [Step(s.chain, s.name, replaced.get(s.name, s.formula), s.fused) for s in self.steps(case)]
        sums: Arrays = {}
        for operands in self.pieces(case, inputs):
            values = run(steps, operands, dtype)
            for name in self.operator.output_names:
                if name in self.summed:
                    sums[name] = sums.get(name, 0) + values[name].sum(axis=0)
                else:
                    yield values[name].ravel()
        yield from sums.values()

    def caveats(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Caveats]:
        """Yields what plain fp32 does to each `Expected`."""
        steps = self.steps(case)
        sums: dict[str, tuple[Any, Any, Any]] = {}
        for operands in self.pieces(case, inputs):
            narrow, wide = run(steps, operands, np.float32), run(steps, operands, np.float64)
            tiny = {step.name: underflows(wide[step.name]) | underflows(narrow[step.name]) for step in steps}
            slack = _slack(self.operator.output_names, steps, operands, wide, tiny)
            for step in steps:
                for name in tiny.keys() & step.arguments:
                    tiny[step.name] |= _spread(tiny[name], wide[step.name])
            for name in self.operator.output_names:
                if name in self.summed:
                    total, marked, moved = sums.get(name, (0, False, 0.0))
                    marked, moved = marked | tiny[name].any(axis=0), moved + slack[name].sum(axis=0)
                    sums[name] = total + narrow[name].sum(axis=0), marked, moved
                    continue
                plain = narrow[name].ravel()
                overflow = ~np.isfinite(plain)
                lost = first_overflows(name, steps, narrow, wide) if overflow.any() else {}
                counts = Counter({chain: int(mask.sum()) for chain, mask in lost.items()})
                found = Caveats(plain, plain, tiny[name].ravel(), overflow, counts, slack=slack[name].ravel())
                yield self.refine(case, backend, narrow, wide, found)
        for total, marked, moved in sums.values():
            yield Caveats(total, total, marked, ~np.isfinite(total), {}, slack=moved)


def _slack(outputs: Sequence[str], steps: Sequence[Step], operands: Arrays, wide: Arrays, tiny: Arrays) -> Arrays:
    """Returns how far underflows can move each output. Each is off by under 2^-126, even if flushed to zero."""
    slack = {name: np.zeros(wide[name].shape) for name in outputs}
    for n, step in enumerate(steps):
        if tiny[step.name].any():
            done = {earlier.name: wide[earlier.name] for earlier in steps[:n]}
            done[step.name] = wide[step.name] + tiny[step.name] * SMALLEST_NORMAL
            moved = run(steps, operands, np.float64, done)
            for name in outputs:
                slack[name] += abs(moved[name] - wide[name])
    return slack


def first_overflows(output: str, steps: Sequence[Step], narrow: Arrays, wide: Arrays) -> Arrays:
    """Marks, for each chain, the elements where it is the first to be infinite in fp32 and finite in float64."""
    left = ~np.isfinite(narrow[output])
    found: Arrays = {}
    for step in leading_to([output], steps):
        here = left & _spread(~np.isfinite(narrow[step.name]) & np.isfinite(wide[step.name]), left)
        found[step.chain] = found.get(step.chain, False) | here
        left = left & ~here
    return found
