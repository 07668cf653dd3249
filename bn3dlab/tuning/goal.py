"""What a search is for: a list of weighted cases, and the configurations that they can share."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bn3dlab import backends
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.checks.baseline import findings_in
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import BuildError, HostFault, Infeasible, InputError, InputTypeError
from bn3dlab.core.text import counted
from bn3dlab.operators import Operator
from bn3dlab.operators.constants import Definition
from bn3dlab.operators.tiler import Knob, Space, Tiler
from bn3dlab.toolchain.build import digest
from bn3dlab.worker.executor import Executor
from bn3dlab.worker.isolation import isolated
from bn3dlab.worker.limits import Limits
from bn3dlab.workspace import PathLike

_LISTED_CASES = 5  # listing may take as long as that of so many of the largest spaces of one case


class Found(dict[str, Any]):
    """Knobs with their values that a screening has found, of which there may be none."""


class Goal:
    """One operator's cases on one back end. None as a knob's value leaves it to each case's default rule.

    `weights` makes it a joint search; without them there is one case. `knobs` names the only knobs to search.
    The emulator's findings that the file `baseline` lists fail no trial.
    """

    def __init__(
        self,
        kernels: Sequence[BoundKernel],
        weights: Sequence[float] = (),
        knobs: Any = None,
        baseline: PathLike | None = None,
    ) -> None:
        self.kernels = kernels
        self.weights = list(weights) or [1.0]
        self.backend = kernels[0].backend
        self.is_joint = bool(weights)
        first, tilers = kernels[0].tiler, [kernel.tiler for kernel in kernels]
        self.searched = None if knobs is None else _searched(first, knobs)
        self.default = {
            name: value if all(tiler.default[name] == value for tiler in tilers) else None
            for name, value in first.default.items()
        } | {name: first.knob(name).default for name in self.searched or () if name not in first.knobs}
        is_shared = knobs is None and all(tiler.baseline == first.baseline for tiler in tilers)
        self.baseline = first.baseline if is_shared else None
        self.baseline_label = first.baseline_label if is_shared else ""
        self.named = [self.default] if self.baseline is None else [self.default, self.baseline]
        listed = {name: list(first.listed(name)) for name in first.knobs} if self.searched is None else self.searched
        self.values = {
            name: list(dict.fromkeys([*(config[name] for config in self.named), *listed.get(name, ())]))
            for name in self.default
        }
        # Asking the tiling about a constant's value may take a build, which must wait for its trial.
        self.has_constants = any(first.knob(name).definitions for name, own in self.values.items() if len(own) > 1)
        self.is_plain = not (self.is_joint or self.has_constants) and knobs is None  # its space is the kernel's own
        self.title, self.fields = self._describe()
        self.known = None if baseline is None else findings_in(baseline, kernels[0].operator)
        self.accepts = self.known.accepts if self.known else None
        key = [self.fields, kernels[0].identity(), *(sorted(map(repr, self.known.marks or ())) if self.known else ())]
        self.study = f"{self.title} {self.backend.name} {digest(key)}"

    def _describe(self) -> tuple[str, dict[str, Any]]:
        """Returns the title and the fields that a study stores. Both are part of its key."""
        case = self.kernels[0].case
        if not self.is_joint:
            return str(case), case.to_dict() | ({} if self.searched is None else {"knobs": self.searched})
        cases = [kernel.case.to_dict() for kernel in self.kernels]
        fields = {"operator": case.operator, "cases": cases, "weights": self.weights, "knobs": self.searched}
        return f"{case.operator}, {counted(len(cases), 'case')} jointly ({digest(fields)[:6]})", fields

    def split(self, config: Config) -> list[tuple[BoundKernel, Config]]:
        """Returns each case's kernel and its own configuration, with every knob filled in."""
        return [
            (kernel, {name: kernel.tiler.default[name] if value is None else value for name, value in config.items()})
            for kernel in self.kernels
        ]

    def complete(self, config: Mapping[str, Any] | str | None) -> Config:
        """Checks the given knobs, and takes the others from the default."""
        checked = self.kernels[0].tiler.complete(config)
        if isinstance(config, str):
            return self.default if config == "default" else checked
        if unsearched := [name for name in checked if name not in self.default]:
            raise InputError(f"{unsearched[0]} is not among the knobs of this search.")
        return self.default | {name: checked[name] for name, value in (config or {}).items() if value is not None}

    def changes(self, config: Config) -> dict[Definition, int]:
        """Returns the constants of the source to which a configuration gives other values."""
        kernel, own = self.split(config)[0]
        return kernel.tiler.changes(own)

    def signatures(self, config: Config) -> list[object]:
        """Returns what identifies each case's variant and tiling. Raises Infeasible if a case refuses."""
        return [kernel.tiler.signature(own) for kernel, own in self.split(config)]

    def allows(self, config: Config) -> bool:
        with suppress(*(BuildError, HostFault) if self.has_constants else ()):
            return all(kernel.tiler.allows(own) for kernel, own in self.split(config))
        return False

    def space(self) -> Space:
        """Lists the configurations. Those that give every case the same variant and tiling count once."""
        if self.is_plain:
            return self.kernels[0].tiler.space()
        count, most = math.prod(map(len, self.values.values())), self.kernels[0].tiler.most_listed
        if count > most or count * len(self.kernels) > _LISTED_CASES * most:
            return Space(count)
        points = (dict(zip(self.values, point, strict=True)) for point in itertools.product(*self.values.values()))
        if self.has_constants:
            return Space(count, list(points))
        numbers: dict[object, int] = {}  # a signature holds a whole tiling, and most recur
        legal: dict[tuple[int, ...], Config] = {}
        refused: dict[tuple[Any, ...], Config] = {}
        first_refusal = ""
        for config in itertools.chain(self.named, points):
            try:
                signatures = self.signatures(config)
            except Infeasible as error:
                refused[tuple(config.values())] = config
                first_refusal = first_refusal or str(error)
            else:
                legal.setdefault(tuple(numbers.setdefault(each, len(numbers)) for each in signatures), config)
        if not legal:
            raise Infeasible(f"No configuration fits all the cases. With the default, {first_refusal}")
        return Space(len(legal) + len(refused), list(legal.values()), list(refused.values()))


def on_one_backend(operator: Operator, cases: Sequence[Case], backend: str, chip: str | None) -> list[BoundKernel]:
    """Binds cases whose times will be compared. If `auto` finds one that a card cannot run, all go to cpu."""
    if type(operator).tiler is Operator.tiler:  # a tiling.h runs in this process, so it is first tried in a worker
        isolated(Limits.of(0), _run_default_rules, operator, cases, backend, chip)
    lead = max((backends.kernel_for(operator, case, backend, chip) for case in cases), key=lambda k: len(k.notes))
    return [BoundKernel(operator, case, lead.backend, lead.notes) for case in cases]


def _run_default_rules(operator: Operator, cases: Sequence[Case], backend: str, chip: str | None) -> None:
    for case in cases:
        tiler = backends.kernel_for(operator, case, backend, chip).tiler
        for config in tiler.named:
            tiler.allows(config)


def list_space(executor: Executor, cases: Sequence[Case], weights: Sequence[float], knobs: Any) -> Space:
    """Lists a goal's space in the worker, where a tiling function may crash without harm."""
    operator, backend = executor.kernel.operator, executor.kernel.backend
    others = [BoundKernel(operator, case, backend) for case in cases[1:]]
    return Goal([executor.kernel, *others], weights, None if knobs is None else Found(knobs)).space()


def _searched(tiler: Tiler, given: Any) -> dict[str, list[Any]]:
    """Returns the checked values of each knob, from a list of names or a mapping of names to values or None."""
    if isinstance(given, str) or not np.iterable(given):
        raise InputTypeError(f"knobs must be a list of names, or a mapping of names to their values, not {given!r}.")
    searched = {}
    for name, values in given.items() if isinstance(given, Mapping) else [(name, None) for name in given]:
        knob = tiler.knob(name)
        if values is not None and (isinstance(values, str) or not np.iterable(values)):
            raise InputTypeError(f"The values of the knob {name} must be a list, not {values!r}.")
        searched[name] = [knob.check(_from_text(knob, value)) for value in (knob.values if values is None else values)]
    if not ((searched or isinstance(given, Found)) and all(searched.values())):
        raise InputError("knobs must name at least one knob, and give each at least one value.")
    return searched


def _from_text(knob: Knob, value: Any) -> Any:
    """Converts a value from the command line to the knob's own type."""
    if not isinstance(value, str):
        return value
    spelled = {str(own): own for own in knob.values}
    is_number = value.removeprefix("-").isdecimal() and len(value) <= 20
    return spelled.get(value, int(value) if is_number else value)
