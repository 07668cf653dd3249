"""Asks the tiling about many shapes, which is cheap, to learn which of them are worth a run."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bn3dlab.checks.runner import Runner
from bn3dlab.checks.shapes import MOST_COST, Shapes, cost, smaller
from bn3dlab.checks.trial import Trial
from bn3dlab.core.case import Shape
from bn3dlab.core.errors import BackendError, BuildError, DefinitionError, HostFault, HostHang, InputError
from bn3dlab.core.progress import launching
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator
from bn3dlab.worker.isolation import KernelDied

_SIZES = (1 << 9, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 21)  # in elements
_LONG_ROWS = (70_000, 100_001)
_MOST_THRESHOLDS = 24
_LONGEST_SQUARED = 1100
_MOST_PRODUCTS = 1 << 24
_MOST_DEATHS = 12  # each costs a worker. After a hang, which costs the whole limit, the tiling is asked no more.


@dataclass(frozen=True)
class Probe:
    """A case that the tiling accepts, or on which it raises or crashes."""

    trial: Trial
    variant: tuple[Any, ...] = (None,)  # what selects the build, with the tiling key first
    numbers: Sequence[int] = ()  # of the tiling
    raises: bool = False
    threshold: Hashable = None  # names the one that it lies beside

    @property
    def shape(self) -> Shape:
        return self.trial.case.shape

    @property
    def key(self) -> int | None:
        key: int | None = self.variant[0]
        return key

    @property
    def path(self) -> Hashable:
        return self.trial.target, self.key

    @property
    def build(self) -> Hashable:
        return self.path, self.variant, self.trial.case.dtype, *self.trial.case.defines


def _probe(operator: Operator, trial: Trial, shape: Shape | None, mark: str) -> Probe | str:
    """Returns the probe, or the reason for a refusal."""
    try:
        if shape is not None:
            trial = replace(trial, case=operator.reshaped(trial.case, shape))
    except (InputError, HostFault) as error:
        return str(error)
    try:
        with launching(mark):  # so that the caller knows on which case the worker dies
            pass
        kernel, config = trial.bind(operator)
        with launching(mark):
            return Probe(trial, *kernel.tiler.figures(config))
    except HostHang as error:
        raise KernelDied(Finding("timeout", error.file, error.line, str(error)), mark) from None
    except (DefinitionError, HostFault, BuildError):
        return Probe(trial, raises=True)
    except (InputError, BackendError) as error:
        return str(error)


def _probe_all(operator: Operator, asked: Sequence[tuple[Trial, Shape | None]]) -> list[Probe | str]:
    return [_probe(operator, trial, shape, str(n)) for n, (trial, shape) in enumerate(asked)]


class Prober:
    """Holds what the tiling has accepted, in `probes`."""

    def __init__(self, runner: Runner, shapes: Shapes) -> None:
        self._runner = runner
        self._shapes = shapes
        self._answers: dict[str, Probe | None] = {}
        self._deaths = 0
        self.refusals: list[str] = []
        self.probes: list[Probe] = []
        self.squared_axes: dict[int, list[int]] = {}  # by rank

    def _is_too_large(self, shape: Shape | None) -> bool:
        if shape is None or not (squared := [shape[axis] for axis in self.squared_axes.get(len(shape), [])]):
            return False
        return max(squared) > _LONGEST_SQUARED or cost(shape) * max(squared) > _MOST_PRODUCTS

    def _ask(self, asked: Sequence[tuple[Trial, Shape | None]]) -> list[Probe | str]:
        if self._deaths >= _MOST_DEATHS:
            return ["The tiling was asked no more, after it had crashed or hung."] * len(asked)
        try:
            return self._runner.call(_probe_all, asked)
        except KernelDied as death:
            if not death.backend:
                raise
            trial, shape = asked[place := int(death.backend)]
            case = trial.case if shape is None else self._runner.operator.reshaped(trial.case, shape)
            before = self._ask(asked[:place])
            self._deaths += 1 if death.finding.kind == "crash" else _MOST_DEATHS
            return [*before, Probe(replace(trial, case=case), raises=True), *self._ask(asked[place + 1 :])]

    def ask(self, asked: Sequence[tuple[Trial, Shape | None]]) -> list[Probe | None]:
        """Returns what the tiling makes of each trial at that shape, or at its own. A refusal gives None."""
        names = [repr(each) for each in asked]
        new = {name: each for name, each in zip(names, asked, strict=True) if name not in self._answers}
        new = {name: (trial, shape) for name, (trial, shape) in new.items() if not self._is_too_large(shape)}
        answers = self._ask(list(new.values())) if new else []
        accepted = [answer if isinstance(answer, Probe) else None for answer in answers]
        self._answers |= dict(zip(new, accepted, strict=True))
        self.probes += filter(None, accepted)
        self.refusals += [answer for answer in answers if isinstance(answer, str)]
        return [self._answers.get(name) for name in names]

    def ask_about(self, asked: Sequence[tuple[Trial, Shape]]) -> list[Probe]:
        """Returns the probes of those shapes that are quick to run. A refused one is tried again with aligned rows."""

        def ask_tied(pairs: Sequence[tuple[Trial, Shape]]) -> list[tuple[tuple[Trial, Shape], Probe | None]]:
            tied = [(trial, self._shapes.tied(shape, len(shape) - 1)) for trial, shape in pairs]
            tied = [(trial, shape) for trial, shape in tied if cost(shape) <= MOST_COST]
            return list(zip(tied, self.ask(tied), strict=True))

        first = ask_tied(asked)
        second = ask_tied([(trial, self._shapes.aligned(shape)) for (trial, shape), probe in first if not probe])
        return [probe for _, probe in [*first, *second] if probe]

    def draw(self, starts: Sequence[Trial], count: int) -> None:
        """Tries the edges, and then shapes drawn at large. The first starts get the most."""
        shapes, rng = self._shapes, self._shapes.rng
        ranks = {len(start.case.shape): start for start in reversed(starts)}
        edges = [(start, shape) for start in ranks.values() for shape in shapes.edges(start.case.shape)]
        self.ask_about([edges[n] for n in rng.permutation(len(edges))[:count]])
        # A long row has code of its own in each mode, and chance gives few to the later starts.
        ones = [(start, (1,) * (len(start.case.shape) - 1)) for start in starts[: count // 4]]
        self.ask_about([(start, (*rows, length)) for start, rows in ones for length in _LONG_ROWS])
        for _ in range(2):
            drawn = []
            for n in rng.random(count // 2) ** 2 * len(starts):
                start, most = starts[int(n)], shapes.pick(_SIZES)
                known = start.case.shape
                drawn.append(
                    (start, shapes.near(known, most) if rng.random() < 0.3 else shapes.fresh(len(known), most))
                )
            shapes.learn(number for probe in self.ask_about(drawn) for number in probe.numbers)

    def grains(self, rank: int) -> list[int]:
        """Returns the step in which the tiling accepts each axis."""
        shapes = [probe.shape for probe in self.probes if len(probe.shape) == rank]
        return [math.gcd(*(shape[axis] for shape in shapes)) or 1 for axis in range(rank)]

    def find_thresholds(self, among: Sequence[Probe], count: int) -> None:
        """Changes one axis of some shapes. Where the variant changes too, or is refused, it finds the very size."""
        among = [probe for probe in among if probe.trial.case.elements and not probe.raises]
        if not among:
            return
        shapes = self._shapes
        chosen = [among[n] for n in shapes.rng.integers(len(among), size=count)]
        moved = [(probe, shapes.tied(shapes.near(probe.shape, shapes.pick(_SIZES)))) for probe in chosen]
        moved = [(probe, shape) for probe, shape in moved if cost(shape) <= MOST_COST and shape != probe.shape]
        spans: dict[Hashable, tuple[Probe, int, int]] = {}
        for (probe, shape), other in zip(moved, self.ask([(p.trial, shape) for p, shape in moved]), strict=True):
            axis = next(n for n, size in enumerate(shape) if size != probe.shape[n])
            if (other and other.variant) != probe.variant and shape[axis] % self.grains(len(shape))[axis] == 0:
                name: Hashable = probe.build, other and other.variant, axis, shape[axis] > probe.shape[axis]
                spans.setdefault(name, (probe, axis, shape[axis]))
        for name, span in list(spans.items())[: min(_MOST_THRESHOLDS, count // 8)]:
            self.probes += [replace(probe, threshold=(name, side)) for side, probe in self._bisect(*span)]

    def find_whole_tiles(self, among: Sequence[Probe], count: int) -> None:
        """Takes a number at which the tiling stops growing for a tile, and makes an axis two tiles, and one more."""
        holders: dict[tuple[Hashable, int], dict[int, list[Probe]]] = {}
        for probe in among:
            for n, number in enumerate(probe.numbers if probe.trial.case.elements else ()):
                holders.setdefault((probe.build, n), {}).setdefault(number, []).append(probe)
        tiles: dict[Hashable, tuple[Probe, int]] = {}
        for (build, _), by_number in holders.items():
            tile = max(by_number)
            longer = [probe for probe in by_number[tile] if max(probe.shape) > tile > 1]
            if len(longer) > 1:
                tiles.setdefault((build, tile), (min(longer, key=lambda probe: cost(probe.shape)), tile))
        # Chance seldom draws a multiple of a long tile.
        longest = sorted(tiles.items(), key=lambda item: -item[1][1])
        for name, (probe, tile) in longest[: min(_MOST_THRESHOLDS, count // 16)]:
            axis = probe.shape.index(max(probe.shape))
            asked = [(probe.trial, smaller(probe.shape, axis, 2 * tile + more)) for more in (0, 1)]
            self.probes += [replace(each, threshold=(name, side)) for side, each in enumerate(self.ask_about(asked))]

    def _bisect(self, inside: Probe, axis: int, beyond: int) -> list[tuple[int, Probe]]:
        grain, outside = self.grains(len(inside.shape))[axis], None
        while abs(beyond - inside.shape[axis]) > grain:
            middle = (beyond + inside.shape[axis]) // 2 // grain * grain
            (probe,) = self.ask([(inside.trial, self._shapes.tied(smaller(inside.shape, axis, middle), axis))])
            if probe and probe.variant == inside.variant and probe.shape[axis] == middle:
                inside = probe
            else:
                beyond, outside = middle, probe
        return [(side, probe) for side, probe in enumerate([inside, outside]) if probe]
