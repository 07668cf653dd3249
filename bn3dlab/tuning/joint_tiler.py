"""The configurations that a list of cases can share. None as a knob's value leaves it to each case's default rule."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import Infeasible, InputError, InputTypeError, unknown
from bn3dlab.operators.knobs import Knob
from bn3dlab.operators.tiler import Space, Tiler
from bn3dlab.worker.executor import Executor

_LISTED_CASES = 5  # listing may take as long as that of so many of the largest spaces of one case


class JointTiler:
    """What a search needs of a tiler. `knobs` names the only ones to search, each with its values or None."""

    def __init__(self, tilers: Sequence[Tiler], knobs: Any = None) -> None:
        self._tilers, first = tilers, tilers[0]
        self.default = {
            name: value if all(tiler.default[name] == value for tiler in tilers) else None
            for name, value in first.default.items()
        }
        self.searched = None if knobs is None else _searched(first.knobs, knobs)
        is_shared = knobs is None and all(tiler.baseline == first.baseline for tiler in tilers)
        self.baseline = first.baseline if is_shared else None
        self.baseline_label = first.baseline_label if is_shared else ""
        self.named = [self.default] if self.baseline is None else [self.default, self.baseline]
        listed = self.searched or {name: list(first.listed(name)) for name in first.knobs}
        self.values = {
            name: list(dict.fromkeys([*(config[name] for config in self.named), *listed.get(name, ())]))
            for name in first.knobs
        }

    def split(self, config: Config) -> list[Config]:
        """Each case's own."""
        return [_filled(tiler, config) for tiler in self._tilers]

    def complete(self, config: Mapping[str, Any]) -> Config:
        checked = self._tilers[0].complete(config)
        if isinstance(config, str):
            return self.default if config == "default" else checked
        return self.default | {name: checked[name] for name, value in config.items() if value is not None}

    def tiling(self, config: Config) -> Any:
        return [tiler.tiling(_filled(tiler, config)) for tiler in self._tilers]

    def signature(self, config: Config) -> object:
        return [tiler.signature(_filled(tiler, config)) for tiler in self._tilers]

    def allows(self, config: Config) -> bool:
        return all(tiler.allows(_filled(tiler, config)) for tiler in self._tilers)


def _filled(tiler: Tiler, config: Config) -> Config:
    return {name: tiler.default[name] if value is None else value for name, value in config.items()}


def _searched(knobs: Mapping[str, Knob], given: Any) -> dict[str, list[Any]]:
    if isinstance(given, str) or not np.iterable(given):
        raise InputTypeError(f"knobs must be a list of names, or a mapping of names to their values, not {given!r}.")
    searched = {}
    for name, values in given.items() if isinstance(given, Mapping) else [(name, None) for name in given]:
        if not isinstance(name, str) or name not in knobs:
            raise unknown("knob", name, knobs)
        knob = knobs[name]
        if values is not None and (isinstance(values, str) or not np.iterable(values)):
            raise InputTypeError(f"The values of the knob {name} must be a list, not {values!r}.")
        searched[name] = [knob.check(_from_text(knob, value)) for value in (knob.values if values is None else values)]
    if not (searched and all(searched.values())):
        raise InputError("knobs must name at least one knob, and give each at least one value.")
    return searched


def _from_text(knob: Knob, value: Any) -> Any:
    """A command line gives every value as text."""
    if not isinstance(value, str):
        return value
    spelled = {str(own): own for own in knob.values}
    is_number = value.removeprefix("-").isdecimal() and len(value) <= 20
    return spelled.get(value, int(value) if is_number else value)


def list_space(tilers: Sequence[Tiler], values: Mapping[str, list[Any]], named: Sequence[Config]) -> Space:
    """Those that give every case the same variant and tiling count once. One that any case refuses is refused."""
    count, most = math.prod(map(len, values.values())), tilers[0].most_listed
    if count > most or count * len(tilers) > _LISTED_CASES * most:
        return Space(count)
    points = (dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))
    numbers: dict[object, int] = {}  # a signature holds a whole tiling, and most recur
    legal: dict[tuple[int, ...], Config] = {}
    refused: dict[tuple[Any, ...], Config] = {}
    for config in itertools.chain(named, points):
        try:
            signatures = [tiler.signature(_filled(tiler, config)) for tiler in tilers]
        except Infeasible:
            refused[tuple(config.values())] = config
        else:
            legal.setdefault(tuple(numbers.setdefault(each, len(numbers)) for each in signatures), config)
    if not legal:
        try:
            JointTiler(tilers).tiling(named[0])
        except Infeasible as error:
            raise Infeasible(f"No configuration fits all the cases. With the default, {error}") from None
    return Space(len(legal) + len(refused), list(legal.values()), list(refused.values()))


def joint_space(
    executor: Executor, cases: Sequence[Case], values: dict[str, list[Any]], named: Sequence[Config]
) -> Space:
    kernel = executor.kernel
    return list_space([kernel.operator.tiler(case, kernel.backend) for case in cases], values, named)
