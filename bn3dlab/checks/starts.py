"""Finds where a search starts: its back ends and chips, the known calls and their variations, and the source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from bn3dlab import backends
from bn3dlab.checks.shapes import constants
from bn3dlab.checks.trial import Trial
from bn3dlab.core.case import Case, Shape
from bn3dlab.core.errors import Bn3dlabError, DefinitionError, InputError
from bn3dlab.emulator import CHIPS
from bn3dlab.operators import Operator
from bn3dlab.toolchain.source_lines import Place, is_users

Target = tuple[str, str | None]  # a back end and a chip
_MOST_VARIATIONS = 120
_VARIED_TWICE = 32


def targets_of(operator: Operator, backend: str, chip: str | None) -> list[Target]:
    """Returns the back ends and chips to search on. Under `auto`, an operator with both kernels gets both."""
    chips = backends.chips_for(operator, backend, chip)
    if backend in ("sim", "auto") and not (chip or operator.chips):  # it takes every chip
        chips = [*dict.fromkeys([backends.emulated_chip(operator), *CHIPS])]
    if backend != "auto":
        return [(backend, each) for each in ([None] if backend == "cpu" else chips)]
    cpu: list[Target] = [("cpu", None)] if operator.has_cpu_kernel else []
    if card := backends.card_for(operator, chip):
        return [("npu", card.chip), *cpu]
    return [*cpu, *(("sim", each) for each in (operator.chips if chips == [None] else chips))]


def known_cases(operator: Operator, named: Sequence[Case], pins: Mapping[str, Any]) -> tuple[list[Case], list[Case]]:
    """Returns the named cases or else the operator's own, and those that differ from one in a thing or two."""
    examples = list(named) or operator.examples(pins)
    once = [other for case in examples for other in operator.variations(case, pins)]
    twice = [other for case in once[:_VARIED_TWICE] for other in operator.variations(case, pins)]
    others = {repr(case): case for case in [*once, *twice] if case not in examples}
    return examples, list(others.values())[:_MOST_VARIATIONS]


def on_targets(operator: Operator, trial: Trial, cases: Sequence[Case], targets: Sequence[Target]) -> list[Trial]:
    """Returns the trial for each case, on each target that the case is meant for."""
    return [
        replace(trial, case=case, backend=backend, chip=chip)
        for case in cases
        for backend, chip in targets
        if len(targets) == 1 or chip is None or chip in (operator.chips_of(case) or [chip])
    ]


def setting_of(operator: Operator, case: Case) -> dict[str, Any]:
    """Returns a case's dtype, layout and options."""
    options = {name: value for name, value in operator.options_of(case).items() if name in operator.options}
    return {"dtype": case.dtype, "layout": case.layout, **options}


def squared_axes(operator: Operator, case: Case) -> list[int]:
    """Returns the axes with whose square the tensors grow, as with a weight of columns × columns."""
    squared = []
    for axis in range(len(case.shape)):
        shapes = [tuple(size if n == axis else 2 for n in range(len(case.shape))) for size in (64, 128)]
        with suppress(InputError):
            short, long = (operator.bytes_moved(operator.reshaped(case, shape)) for shape in shapes)
            squared += [axis] if long > 3 * short else []
    return squared


def grown_in_pairs(operator: Operator, trial: Trial) -> list[Shape]:
    """Returns the case's shape with two equal axes grown, for each pair that must stay equal, as a square's must.

    The tiling of such a pair reads only one. A golden that takes them unequal shows that to be a fault instead.
    """
    shape = trial.case.shape
    pairs: list[tuple[int, int]] = []

    def grown(*axes: int) -> list[Case]:
        """Adds one to these axes, and doubles them: a tiling that counts whole groups reads an axis too."""
        shapes = ([size + more * (axis in axes) for axis, size in enumerate(shape)] for more in (1, shape[axes[0]]))
        return [operator.reshaped(trial.case, tuple(each)) for each in shapes]

    def tiling(case: Case) -> object:
        kernel, config = replace(trial, case=case).bind(operator)
        return kernel.tiler.figures(config)

    def is_judged(case: Case) -> bool:
        with suppress(DefinitionError):
            operator.unjudged(case, operator.make_inputs(case, 0))  # runs the golden
            return True
        return False

    for pair in reversed([*combinations(range(len(shape)), 2)]):
        if not shape[pair[0]] == shape[pair[1]] > 1 or any(axis in each for each in pairs for axis in pair):
            continue
        with suppress(Bn3dlabError):
            usual = tiling(operator.reshaped(trial.case, shape))
            unread = [axis for axis in pair if all(tiling(case) == usual for case in grown(axis))]
            if len(unread) == 1 and (operator.unproven or not any(map(is_judged, grown(*unread)))):
                pairs.append(pair)
    return [tuple(size + (axis in pair) for axis, size in enumerate(shape)) for pair in pairs]


@dataclass(frozen=True)
class Source:
    """What a kernel's files and its default configuration tell."""

    constants: set[int]
    keys: set[int]
    entry: Place
    other_tilings: list[dict[str, int]]  # by which a project with no golden is judged


def read_source(operator: Operator, trial: Trial) -> Source:
    kernel, config = trial.bind(operator)
    files = [path for path in kernel.paths if is_users(str(path)) and path.is_file()]
    others = []
    if operator.unproven and trial.config is None:
        cores, ub_bytes = config["cores"], config["ub_bytes"]
        others = [{"cores": 3}, {"ub_bytes": ub_bytes // 2}, {"cores": cores // 2, "ub_bytes": ub_bytes * 3 // 4}]
    sizes = constants(files) | {value for value in config.values() if type(value) is int} | {kernel.backend.cores}
    return Source(sizes, kernel.tiler.declared_keys(), kernel.entry(), others)
