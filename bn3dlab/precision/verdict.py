"""Judges a result against the float64 reference, piece by piece."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import ml_dtypes
import numpy as np

from bn3dlab.core.case import Array, Arrays, Case, Shape
from bn3dlab.operators.base import Expected

# Histogram edges, four to an octave. The first and last bins also take all that lies beyond them.
BIN_EDGES = 2.0 ** (np.arange(-32, 49) / 4)
CLASSES = ("finite", "+Inf", "-Inf", "NaN")


def _histogram(errors: Array) -> Array:
    bins = np.log2(np.clip(errors, BIN_EDGES[0], BIN_EDGES[-2]) / BIN_EDGES[0]) * 4
    return np.bincount(bins.astype(np.intp), minlength=len(BIN_EDGES) - 1)


def _no_counts() -> Array:
    return np.zeros(len(BIN_EDGES) - 1, np.int64)


def classes(values: Array) -> Array:
    """Positions in CLASSES."""
    return np.asarray(np.isposinf(values) + 2 * np.isneginf(values) + 3 * np.isnan(values))


@dataclass(frozen=True)
class Compared:
    """One piece of an output beside its reference. Errors are 0 where either is not finite."""

    expected: Expected
    stored: Array  # in the output's dtype
    actual: Array
    golden: Array  # the float64 result, infinite where it would be so in the output's dtype
    finite: Array
    wrong_class: Array
    error: Array
    ulps: Array
    units: Array  # what is left after half an ULP


def overflow_edge(dtype: Any) -> float:
    """The least size that rounds to Inf."""
    info = ml_dtypes.finfo(dtype)
    return float(float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant))


def ulp_of(values: Array, dtype: Any) -> Array:
    info = ml_dtypes.finfo(dtype)
    return np.asarray(np.ldexp(1.0, np.frexp(np.maximum(np.abs(values), float(info.tiny)))[1] - 1 - info.nmant))


def piece_of(output: Array, expected: Expected) -> Array:
    return output.reshape(-1)[expected.start : expected.start + expected.value.size]


def compare(output: Array, expected: Expected) -> Compared:
    stored, value = piece_of(output, expected), expected.value
    actual, golden, fits = stored.astype(np.float64), value, np.abs(value) < overflow_edge(output.dtype)
    finite, error = np.isfinite(actual) & fits, np.abs(actual - value)
    wrong_class = ~finite
    if wrong_class.any():
        golden = np.where(fits, value, value * np.inf)
        wrong_class = classes(actual) != classes(golden)
        error[~finite], value = 0, np.where(finite, value, 0)
    ulp = ulp_of(value, output.dtype)
    beyond = error - ulp / 2
    units = np.where(beyond > 0, beyond / expected.unit, 0)
    return Compared(expected, stored, actual, golden, finite, wrong_class, error, error / ulp, units)


def wrong_bits(piece: Compared) -> Array:
    exact, bits = piece.expected.exact, f"u{piece.stored.itemsize}"
    if exact is None:
        return np.zeros(piece.stored.size, bool)
    return np.asarray((piece.stored.view(bits) != exact.view(bits)) & np.isfinite(exact))


@dataclass
class Errors:
    """One output's errors, as far as the gate needs them. Those in units are what is left after half an ULP."""

    shape: Shape = field(repr=False)
    limit_units: float
    elements: int = 0
    max_units: float = 0.0
    max_ulp: float = 0.0
    worst_index: Shape = ()
    over_limit: int = 0
    wrong_class: int = 0
    wrong_bits: int = 0
    units_histogram: Array = field(default_factory=_no_counts, repr=False)
    ulp_histogram: Array = field(default_factory=_no_counts, repr=False)

    def index(self, flat: int) -> Shape:
        return tuple(map(int, np.unravel_index(flat, self.shape)))

    def add(self, piece: Compared, over_limit: Array, wrong_bits: Array) -> None:
        worst = int(piece.units.argmax())
        if piece.units[worst] > self.max_units or not self.elements:
            self.max_units, self.worst_index = float(piece.units[worst]), self.index(piece.expected.start + worst)
        self.max_ulp = max(self.max_ulp, float(piece.ulps.max()))
        self.units_histogram += _histogram(piece.units)
        self.ulp_histogram += _histogram(piece.ulps)
        self.elements += piece.units.size
        self.over_limit += int(np.count_nonzero(over_limit))
        self.wrong_class += int(np.count_nonzero(piece.wrong_class))
        self.wrong_bits += int(np.count_nonzero(wrong_bits))

    def faults(self) -> list[str]:
        faults = []
        if self.wrong_class:
            faults.append(f"class mismatch in {counted(self.wrong_class)}: NaN, Inf or finite where float64 is not")
        if self.over_limit:
            worst = f"up to {self.max_units:.3g} units at {self.worst_index}"
            faults.append(f"{counted(self.over_limit)} over the limit of {self.limit_units:g}, {worst}")
        if self.wrong_bits:
            faults.append(f"{self.wrong_bits:,} elements differ from the bits of the fp32 steps")
        return faults

    def to_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}


def counted(elements: int) -> str:
    return f"{elements:,} element{'s' * (elements != 1)}"


@dataclass(frozen=True)
class Verdict:
    case: Case
    backend: str
    outputs: Mapping[str, Errors]

    @property
    def reason(self) -> str:
        return "; ".join(f"{name}: {fault}" for name, errors in self.outputs.items() for fault in errors.faults())

    @property
    def passed(self) -> bool:
        return not self.reason

    def to_dict(self) -> dict[str, Any]:
        outputs = {name: errors.to_dict() for name, errors in self.outputs.items()}
        verdict = {"passed": self.passed, "reason": self.reason}
        return {**self.case.to_dict(), "backend": self.backend, **verdict, "outputs": outputs}

    def __str__(self) -> str:
        worst = ", ".join(
            f"{name} {e.max_units:.2f} units (limit {e.limit_units:g})" for name, e in self.outputs.items()
        )
        outcome = f"passed, largest error: {worst}" if self.passed else f"FAILED. {self.reason}"
        return f"{self.case} on {self.backend}: {outcome}"


def judge(case: Case, backend: str, reference: Iterable[Expected], outputs: Arrays) -> Verdict:
    """The gate alone, for ordinary inputs: it excuses no element."""
    errors: dict[str, Errors] = {}
    with np.errstate(all="ignore"):
        for expected in reference:
            name, piece = expected.output, compare(outputs[expected.output], expected)
            if name not in errors:
                errors[name] = Errors(outputs[name].shape, expected.limit)
            errors[name].add(piece, ~(piece.units <= expected.limit), wrong_bits(piece))
    return Verdict(case, backend, errors)
