"""BN3DTrainingReduceGrad for the precision lab: its steps, what each repair promises, its mistakes and hard inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.core.case import Array, Arrays, Case
from bn3dlab.operators import numerics
from bn3dlab.operators.numerics import Caveats, Distribution, Mistake, Numerics, Step, underflows
from bn3dlab.precision import limits

from . import reference

CHAIN = [
    Step("S", "s", lambda batch_variance, epsilon: np.sqrt(batch_variance + epsilon)),
    Step("A1", "centred", lambda x, batch_mean: x - batch_mean),
    Step("A1", "product", lambda centred, diff_scale: centred * diff_scale),
    Step("A1", "t_a", lambda product, r: product * r),
    Step("A2", "quotient", lambda t_a, s: t_a / s),
    Step("A2", "t1", lambda grads, quotient: grads - quotient),
    Step("B", "shift", lambda diff_offset, r: diff_offset * r),
    Step("B", "t2", lambda t1, shift: t1 - shift),
    Step("C", "scaled", lambda t2, scale: t2 * scale),
    Step("C", "y", lambda scaled, s: scaled / s),
]
FOLDED = [
    Step("A, B, K", "A", lambda scale, batch_variance, epsilon: scale / np.sqrt(batch_variance + epsilon), True),
    Step(
        "A, B, K",
        "B",
        lambda scale, diff_scale, r, batch_variance, epsilon: (
            -scale * diff_scale * r / np.sqrt(batch_variance + epsilon) ** 2
        ),
        True,
    ),
    Step(
        "A, B, K",
        "K",
        lambda scale, diff_offset, r, batch_variance, epsilon: (
            -scale * diff_offset * r / np.sqrt(batch_variance + epsilon)
        ),
        True,
    ),
    Step("x − mean", "centred", lambda x, batch_mean: x - batch_mean),
    Step("B·(x − mean) + K", "correction", lambda B, centred, K: B * centred + K, True),
    Step("+ A·grads", "y", lambda A, grads, correction: A * grads + correction, True),
]


def _terms(v: Arrays, num: Any) -> tuple[Array, Array, Array]:
    """The formula as it is written, in the values' dtype: the bracket's two corrections, and scale/s."""
    s = np.sqrt(v["batch_variance"] + v["epsilon"])
    return v["diff_scale"] * v["centred"] / (num * s), v["diff_offset"] / num, v["scale"] / s


def _upstream_rules(v: Arrays) -> tuple[Array, Array]:
    """Where condA, condB or condC holds, and what it gives there, from the chain's fp32 steps."""
    grads, offset, s = v["grads"], v["diff_offset"], v["s"]
    t_finite = np.isfinite(v["x"] / 2 - v["batch_mean"] / 2) & np.isfinite(v["diff_scale"])
    a = np.isposinf(s) & t_finite & np.isfinite(grads) & np.isfinite(offset) & np.isfinite(v["scale"])
    b = np.isfinite(s) & t_finite & np.isinf(grads) & (grads * v["t_a"] > 0) & (offset != grads)
    c = np.isfinite(s) & t_finite & np.isfinite(grads) & np.isinf(offset) & (v["t1"] * offset > 0)
    return a | b | c, np.where(a, 0, np.where(b, grads, -offset) * np.where(v["scale"] > 0, 1, -1))


def _data(case: Case, inputs: Arrays, *parameters: Array) -> Iterator[list[Array]]:
    for _, (grads, x, *rest) in reference.pieces(case, inputs["grads"], inputs["x"], *parameters):
        yield [grads, x, *(vector.reshape(-1, 1, 1, 1) for vector in rest)]


def derive_parameters(case: Case, inputs: Arrays) -> None:
    """Sets the statistics and the two sums from `grads` and `x`, as the three operators before this one do."""
    mean, variance = reference.statistics(case, inputs["x"], "moments")
    sums_of = partial(reference.bn3d_training_update_grad, epsilon=case.options["epsilon"])
    diffs = reference.totals(case, sums_of, inputs["grads"], inputs["x"], mean, variance)
    derived = {"diff_scale": diffs[0], "diff_offset": diffs[1], "batch_mean": mean, "batch_variance": variance}
    inputs |= {name: vector.astype(np.float32) for name, vector in derived.items()}


def _large_mean(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    for _, x, mean in _data(case, inputs, inputs["batch_mean"]):
        x[...] = x + np.copysign(numerics.large_mean(x.dtype), mean)
    derive_parameters(case, inputs)


def _tiny_variance(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    for _, x in _data(case, inputs):
        x[...] = x.astype(np.float32) * 2**-9
    derive_parameters(case, inputs)


def _cancellation(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    # The operator takes out of grads all that is linear in x, which here leaves a thousandth.
    for grads, x in _data(case, inputs):
        grads[...] = 0.7 * x.astype(np.float32) + 1 + 1e-3 * rng.standard_normal(x.shape, np.float32)
    derive_parameters(case, inputs)


def _extremes(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    for grads, x in _data(case, inputs):
        grads[...], x[...] = numerics.extremes((2, *x.shape), x.dtype, rng)
    for name in ("diff_scale", "diff_offset", "scale", "batch_mean", "batch_variance"):
        inputs[name] = numerics.extremes(case.channels, np.float32, rng)
    inputs["batch_variance"] = abs(inputs["batch_variance"])


def _ties(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    # y = 1.5·grads with no rounding before the cast: beside this variance, epsilon vanishes.
    for name, value in {"diff_scale": 0, "diff_offset": 0, "batch_variance": 2.0**40, "scale": 1.5 * 2**20}.items():
        inputs[name].fill(value)


class ReduceGradNumerics(Numerics):
    distributions: Mapping[str, Distribution] = {
        "large_mean": _large_mean,
        "tiny_variance": _tiny_variance,
        "cancellation": _cancellation,
        "extremes": _extremes,
        "ties": _ties,
    }
    small_case: Mapping[str, Any] = {"shape": (2, 5, 4, 15, 17)}
    legend: Mapping[str, str] = {
        "S": "s = √(variance + epsilon)",
        "A1": "t_a = (x − mean)·diff_scale/num",
        "A2": "t1 = grads − t_a/s",
        "B": "t2 = t1 − diff_offset/num",
        "C": "y = t2·scale/s",
        "A, B, K": "each channel's coefficients",
    }

    def steps(self, case: Case) -> list[Step]:
        return CHAIN if case.options["arithmetic"] == "chain" else FOLDED

    def pieces(self, case: Case, inputs: Arrays) -> Iterator[Arrays]:
        epsilon, r = np.array(case.options["epsilon"], np.float32), np.array(case.channels / case.elements)
        names = self.operator.input_names
        for piece in _data(case, inputs, *(inputs[name] for name in names[2:])):
            yield {**dict(zip(names, piece, strict=True)), "epsilon": epsilon, "r": r}

    def refine(self, case: Case, backend: str, narrow: Arrays, wide: Arrays, caveats: Caveats) -> Caveats:
        def flat(mask: Any) -> Array:
            return np.broadcast_to(mask, narrow["y"].shape).ravel()

        num, overflow = case.elements // case.channels, caveats.overflow
        slope, shift, gain = _terms(narrow, np.float32(num))
        peer = flat((narrow["grads"] - slope - shift) * gain)

        # Underflows that only Ascend has. After one, its result may be finite where these steps' is not.
        lost: Any = np.False_
        slack = caveats.slack
        if backend != "cpu" and case.options["arithmetic"] == "chain":  # Div takes and gives zero for a subnormal
            lost = flat(np.logical_or.reduce([underflows(narrow[name]) for name in ("t_a", "quotient", "scaled", "y")]))
        elif backend != "cpu":  # the coefficients are built up in fp32
            s, slope_r = np.sqrt(wide["batch_variance"] + wide["epsilon"]), wide["diff_scale"] * wide["r"]
            lost = flat(underflows(slope_r) | underflows(slope_r / s) | underflows(wide["diff_offset"] * wide["r"]))
            reach = abs(wide["A"]) * (abs(wide["centred"]) * (1 + 1 / s) + 1)
            terms = abs(wide["centred"] * slope_r / s) + abs(wide["diff_offset"] * wide["r"])
            reach = reach + np.where(underflows(wide["A"]), terms, 0)  # B and K are multiples of A there
            slack = slack + flat(numerics.SMALLEST_NORMAL * reach)
        repaired: Any = np.False_
        any_class: Any = np.False_
        any_bits = lost
        if case.options["repair"] == "full":
            repaired = overflow & ~lost
        elif case.options["repair"] == "inf":
            applies, result = _upstream_rules(narrow)
            # The rules overlook a scale of 0 or NaN, so they promise float64's class only where they happen to give it.
            repaired, any_bits = overflow & flat(applies & (result == wide["y"])), lost | flat(applies)
        if overflow.any():
            slope, shift, gain = _terms(wide, num)
            size = abs(wide["grads"]) + abs(slope) + abs(shift)
            cancels = abs(wide["grads"] - slope - shift) <= limits.REPAIRED * 2.0**-24 * size
            any_class = flat(np.isinf(gain) & cancels & (size > 0) & np.isfinite(size))
        underflow = (caveats.underflow | lost) & ~repaired
        caveats = replace(caveats, peer=peer, underflow=underflow, slack=slack)
        return replace(caveats, repaired=repaired, any_class=any_class, any_bits=any_bits)

    def mistakes(self, case: Case) -> list[Mistake]:
        num, batch = case.elements // case.channels, case.shape[0]

        def times(factor: float, *names: str) -> Any:
            return lambda inputs: {name: inputs[name].astype(np.float64) * factor for name in names}

        both = ("diff_scale", "diff_offset")
        counts = {"num − 1": num - 1, "N·C·D·H·W": case.elements, "D·H·W": num // batch, "N": batch}
        (other,) = self.operator.layouts.keys() - {case.layout}
        axes = [case.shape[case.layout.index(axis)] for axis in other]
        return [
            Mistake("no diff_scale term", "the term with diff_scale is left out", times(0, "diff_scale")),
            Mistake("no diff_offset term", "the term with diff_offset is left out", times(0, "diff_offset")),
            Mistake("no corrections", "both terms are left out, as in inference", times(0, *both)),
            Mistake("no scale", "scale is left out", lambda inputs: {"scale": np.ones_like(inputs["scale"])}),
            numerics.unbiased("batch_variance", num),
            *(
                Mistake(f"num is {name}", f"the sums are divided by {count}, not by {num}", times(num / count, *both))
                for name, count in counts.items()
                if count not in (0, num)
            ),
            *numerics.epsilon_mistakes(case.options["epsilon"], "batch_variance"),
            Mistake(
                "wrong layout",
                f"the memory is read as {other}, not as {case.layout}",
                case=self.operator.case(axes, case.dtype, other, **case.options),
            ),
        ]
