"""An operator's options: what its user chooses, and the tuner never does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.core.errors import InputError, InputTypeError, unknown, whole_number


@dataclass(frozen=True)
class Option:
    """One of `choices`, or else a value of the default's type; a number must be within `bounds`."""

    default: Any
    help: str = ""
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def kind(self) -> type:
        return type(self.default)

    def parse(self, name: str, value: Any) -> Any:
        if self.choices:
            return choose(name, value, self.choices)
        if self.kind in (bool, str):
            if not isinstance(value, (bool, np.bool_) if self.kind is bool else str):
                raise InputTypeError(f"{name} must be a value like {self.default!r}, not {value!r}.")
            return self.kind(value)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputTypeError(f"{name} must be a number, not {value!r}.")
        low, high = self.bounds
        if not low <= (value if isinstance(value, int) else float(value)) <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}.")
        return whole_number(name, value, -(2**63)) if self.kind is int else float(value)

    def from_text(self, name: str, text: str) -> Any:
        """As a spreadsheet writes it."""
        if self.kind is str:
            return text
        try:
            if self.kind is bool:
                return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}[text.lower()]
            return self.kind(text.replace(",", "."))
        except (ValueError, KeyError):
            expected = {bool: "true or false", int: "a whole number"}.get(self.kind, "a number")
            raise InputError(f"{name} must be {expected}, not {text!r}.") from None


def choose(name: str, value: Any, choices: Sequence[str]) -> str:
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise unknown(name, value, choices)
