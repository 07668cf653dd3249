"""The tolerance that a definition may give, in the place of the limit that is found from its golden."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from bn3dlab.core.case import is_float
from bn3dlab.core.errors import InputError
from bn3dlab.operators.base import Expected
from bn3dlab.own_kernel import golden

Bound = float | Mapping[str, float] | None  # for every float output, or by the output's name


@dataclass(frozen=True)
class Tolerance:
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

    def expected(self, name: str, start: int, reference: golden.Reference, run: slice) -> Expected:
        value, slack = reference.value[run], reference.slack[run]
        floats = is_float(value.dtype)
        peer = reference.peer[run] if floats and reference.peer is not None else None
        # A bound that is meant for the floats must not let a wrong index through.
        rtol, atol = (b.get(name) if isinstance(b, Mapping) else b if floats else None for b in (self.rtol, self.atol))
        if rtol is not None or atol is not None:
            allowed = (atol or 0) + (rtol or 0) * np.nan_to_num(np.abs(value.astype(np.float64)), posinf=0)
            return Expected(name, start, value, allowed, 1, peer=peer)
        if not floats:
            return Expected(name, start, value, np.ones(value.size), 0, slack=slack)
        return Expected(name, start, value, reference.unit[run], golden.LIMIT, None, slack, peer, self.standard)
