"""norm_multiply_dropout and its backward pass for the precision lab: their steps, mistakes and hard inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bn3dlab.api import dropout
from bn3dlab.core.case import Array, Arrays, Case
from bn3dlab.operators import numerics
from bn3dlab.operators.numerics import Distribution, Mistake, Numerics, Step

from . import reference
from .reference import row_runs


def _row_mean(terms: Array, fewer: int = 0) -> Array:
    return np.asarray(terms.sum(axis=1, keepdims=True) / (terms.shape[1] - fewer))


# Both passes. Each takes the steps that lead from its own inputs to its own outputs.
STEPS = [
    Step("mean", "mean", lambda x: _row_mean(x)),
    Step("x − mean", "centred", lambda x, mean: x - mean),
    Step("var", "var", lambda centred: _row_mean(centred * centred)),
    Step("q", "q", lambda var, eps: 1 / np.sqrt(var + eps)),
    Step("h", "h", lambda centred, q: centred * q),
    Step("h·weight + bias", "hw", lambda h, weight: h * weight),
    Step("h·weight + bias", "normalised", lambda hw, bias: hw + bias),
    Step("output", "gated", lambda u, normalised: u * normalised),
    Step("output", "output", lambda gated, kept, keep_scale: np.where(kept, gated * keep_scale, 0)),
    Step("g", "g", lambda d_out, kept, keep_scale: np.where(kept, d_out * keep_scale, 0)),
    Step("d_u", "d_u", lambda g, normalised: g * normalised),
    Step("w", "e", lambda g, u: g * u),
    Step("w", "w", lambda e, weight: e * weight),
    Step("row means", "wh", lambda w, h: w * h),
    Step("row means", "mean_w", lambda w: _row_mean(w)),
    Step("row means", "mean_wh", lambda wh: _row_mean(wh)),
    Step("bracket", "slope", lambda h, mean_wh: h * mean_wh),
    Step("bracket", "bracket", lambda w, mean_w, slope: w - mean_w - slope),
    Step("d_x", "d_x", lambda bracket, q: bracket * q),
    Step("d_weight", "d_weight", lambda e, h: e * h),
    Step("d_bias", "d_bias", lambda e: e),
]
_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


def _rows(case: Case, inputs: Arrays) -> Iterator[Arrays]:
    """Writable runs of rows of the data. Once the caller has changed a run, its statistics are set again."""
    data = {name: inputs[name].reshape(-1, case.channels) for name in ("d_out", "x", "u") if name in inputs}
    for rows in row_runs(case):
        yield {name: array[rows] for name, array in data.items()}
        if "mean" in inputs:
            statistics = reference.statistics(data["x"][rows])
            inputs["mean"].reshape(-1, 1)[rows], inputs["var"].reshape(-1, 1)[rows] = statistics


def _large_mean(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    for run in _rows(case, inputs):
        run["x"][...] = run["x"].astype(np.float32) + numerics.large_mean(run["x"].dtype)


def _tiny_variance(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    for run in _rows(case, inputs):
        run["x"][...] = run["x"].astype(np.float32) * 2**-10


def _cancellation(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    # d_x takes out of w = d_out·u·weight all that is linear in x, and h·weight + bias cancels where h is 1.
    inputs["bias"][...] = -inputs["weight"]
    for run in _rows(case, inputs):
        if "d_out" in run:
            x, u = run["x"].astype(np.float32), run["u"].astype(np.float32)
            w = 0.7 * x + 1 + 1e-3 * rng.standard_normal(x.shape, np.float32)
            run["d_out"][...] = w / (u * inputs["weight"].astype(np.float32))


def _extremes(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    # One Inf or NaN spoils its whole row and column, so only about one element of each tensor's row is extreme.
    for run in _rows(case, inputs):
        for data in run.values():
            chosen = rng.random(data.shape) * case.channels < 1
            data[chosen] = numerics.extremes(np.count_nonzero(chosen), data.dtype, rng)


def _ties(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    # d_u = 1.5·g and output = 1.5·u/(1 − p), with no rounding before the cast if 1 − p is a power of two.
    inputs["weight"].fill(0)
    inputs["bias"].fill(1.5)


def _one_sign(case: Case, inputs: Arrays, rng: np.random.Generator) -> None:
    # Every term of d_weight is positive, so a running sum outgrows its terms as fast as it can.
    for run in _rows(case, inputs):
        if "d_out" in run:
            h = run["x"] - reference.statistics(run["x"])[0]
            run["d_out"][...] = np.copysign(run["d_out"].astype(np.float32), h * run["u"])


class NormNumerics(Numerics):
    distributions: Mapping[str, Distribution] = {
        "large_mean": _large_mean,
        "tiny_variance": _tiny_variance,
        "cancellation": _cancellation,
        "extremes": _extremes,
        "ties": _ties,
        "one_sign": _one_sign,
    }
    summed = ("d_weight", "d_bias")
    small_case: Mapping[str, Any] = {"shape": (37, 520), "dropout_ratio": 0.5}
    legend: Mapping[str, str] = {
        "mean": "the row's mean of x",
        "var": "the row's mean of (x − mean)²",
        "q": "1/√(var + eps)",
        "h": "(x − mean)·q",
        "output": "dropout of u·(h·weight + bias)",
        "g": "dropout of d_out",
        "d_u": "g·(h·weight + bias)",
        "w": "g·u·weight",
        "row means": "of w and of w·h",
        "bracket": "w − mean(w) − h·mean(w·h)",
        "d_x": "bracket·q",
    }

    def steps(self, case: Case) -> list[Step]:
        return numerics.leading_to(self.operator.output_names, STEPS, self.operator.input_names)

    def pieces(self, case: Case, inputs: Arrays) -> Iterator[Arrays]:
        eps, keep_scale = np.array(case.options["eps"], np.float32), dropout.scale(case.options["dropout_ratio"])
        for _, piece in reference.pieces(case, inputs):
            per_row: Arrays = {name: piece[name][:, None] for name in ("mean", "var") if name in piece}
            yield {**piece, **per_row, "eps": eps, "keep_scale": np.array(keep_scale)}

    def mistakes(self, case: Case) -> list[Mistake]:
        found = [Mistake("no bias", "bias is left out", lambda inputs: {"bias": np.zeros_like(inputs["bias"])})]
        if "d_x" in self.operator.output_names:
            found += [
                Mistake("no mean(w) term", "d_x lacks mean_row(w)", steps={"bracket": lambda w, slope: w - slope}),
                Mistake("no mean(w·h) term", "d_x lacks h·mean_row(w·h)", steps={"slope": lambda h: h * 0}),
                Mistake(
                    "num is C − 1",
                    "the two row sums in d_x are divided by C − 1",
                    steps={"mean_w": lambda w: _row_mean(w, 1), "mean_wh": lambda wh: _row_mean(wh, 1)},
                ),
                numerics.unbiased("var", case.channels),
                *numerics.epsilon_mistakes(case.options["eps"], "var"),
            ]
        else:
            unbiased = {"var": lambda centred: _row_mean(centred * centred, 1)}
            found.append(Mistake("unbiased variance", "the squares are divided by C − 1", steps=unbiased))
        if 0 < case.options["dropout_ratio"] < 1:
            found += [
                Mistake(
                    "mask bits reversed",
                    "each byte of the mask is read from its most significant bit",
                    lambda inputs: {"mask": _REVERSED[inputs["mask"]]},
                ),
                Mistake("mask inverted", "a set bit drops its element", lambda inputs: {"mask": ~inputs["mask"]}),
                Mistake(
                    "no dropout scale",
                    "kept elements are not divided by 1 − dropout_ratio",
                    steps={
                        "g": lambda d_out, kept: np.where(kept, d_out, 0),
                        "output": lambda gated, kept: np.where(kept, gated, 0),
                    },
                ),
            ]
        return found
