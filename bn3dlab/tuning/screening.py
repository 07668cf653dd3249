"""Finds the constants of a source that are worth tuning: it halves and doubles each that one case may depend on."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

from bn3dlab.checks.runner import Runner
from bn3dlab.checks.trial import Trial as Run
from bn3dlab.core.case import Config
from bn3dlab.core.errors import Bn3dlabError, InputError
from bn3dlab.core.text import counted, table
from bn3dlab.emulator import coverage
from bn3dlab.operators.tiler import Knob
from bn3dlab.own_kernel.launch_tiler import PlanTiler
from bn3dlab.projects.tiler import ProjectTiler
from bn3dlab.toolchain import host
from bn3dlab.tuning.goal import Found, Goal
from bn3dlab.tuning.studies import SCREENING
from bn3dlab.tuning.sweep import Trial
from bn3dlab.workspace import PathLike

_MOST_TRIED, _MOST_KEPT = 20, 5
_MOVED = {"modelled": 0.005, "measured": 0.03}  # the share of the time that counts as a change
_LEGEND = {
    "-": "is a value out of range",
    "infeasible": "is refused by the tiling",
    "build": "does not compile",
    "wrong": "gives wrong values",
    "hazard": "has a finding on the emulator, such as a race or an overrun",
}
_WORD = re.compile(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*|\d+")
_NUMBERS = "ZERO ONE TWO THREE FOUR FIVE SIX SEVEN EIGHT NINE TEN".split()  # noqa: SIM905
# Words in the name of a choice, and in that of a position, a code or a size that the hardware or a dtype fixes.
_CHOICE = re.compile(
    r"BUF(FER)?S?|DB|DEPTH|QUE(UE)?S?|STAGES?|TIL(E|ES)|CHUNKS?|THRESHOLD|UNROLL|THREADS?|CORES?|ROWS?"
)
_FACT = re.compile(
    r"IND(EX|ICES)|IDX|POS|ID|ATTRS?|DIMS?\d*|RANK|AXIS|KEY|TPL|MODE|D?TYPE|FORMAT|FLAG|EVENT|MASK|BITS?|SHIFT|WORKSPACE"
    r"|SCH(ID)?|IS|HAS"
)
_SMALL_FACT = re.compile(
    r"BYTES?|SIZEOF|BLOCK|BLK|REP(EAT)?S?|STRIDE|V?REG|VL|FLOAT\d*|HALF|(B|FP|BF|U?INT)(8|16|32|64)|INPUTS?|OUTPUTS?"
)


def _words(name: str) -> list[str]:
    return [word.upper() for word in _WORD.findall(name)]


def _is_choice(name: str) -> bool:
    return any(map(_CHOICE.fullmatch, _words(name)))


def _is_fact(name: str, value: int) -> bool:
    words = _words(name)
    if value < 1 or str(value) in words or set(_NUMBERS[value : value + 1]) & set(words):
        return True
    is_named_so = any(_FACT.fullmatch(word) or (value <= 256 and _SMALL_FACT.fullmatch(word)) for word in words)
    return any(word.endswith("KEY") for word in words) or (is_named_so and not _is_choice(name))


class Screening:
    """The trials that change one constant each. They are a study of their own, so they resume and are shared."""

    def __init__(self, goal: Goal, seed: int, memory_limit: float | None, baseline: PathLike | None) -> None:
        self._kernel = kernel = goal.kernels[goal.weights.index(max(goal.weights))]
        if not isinstance(kernel.tiler, PlanTiler):
            raise InputError(f"{kernel.operator.name} lists its own knobs. Only a project or a Kernel has them found.")
        self._tiler, self._seed = kernel.tiler, seed
        self._runner = Runner(kernel.operator, None, memory_limit, counting=False)
        self._ruled_out: dict[str, list[str]] = {}
        counting = Runner(kernel.operator, None, memory_limit, accepts=goal.accepts)
        named = {each for name in goal.searched or () for each in kernel.tiler.knob(name).definitions}
        self._knobs = self._candidates(self._files_run(counting), named)
        self.goal = Goal([kernel], knobs=Found({knob.name: knob.values for knob in self._knobs}), baseline=baseline)
        self.goal.title, self.goal.study = f"{SCREENING}{self.goal.title}", f"{SCREENING}{self.goal.study}"
        changes = [{knob.name: value} for knob in self._knobs for value in knob.values[1:]]
        self.points = [self.goal.default | change for change in [{}, *changes]]

    def _files_run(self, runner: Runner) -> set[Path]:
        """Returns the kernel's files that have a line which the case runs, or all of them if that does not show."""
        kernel = self._kernel
        with suppress(Bn3dlabError):  # a card's kernel may use what the emulator lacks
            run = Run(kernel.case, "sim", kernel.backend.chip, "default", "ordinary", self._seed)
            if (covered := runner.outcome(run).covered) and (places := coverage.places(covered.library)):
                ran = {file for block in covered.blocks.tolist() for file, _ in places.get(block, ())}
                return {Path(file).resolve() for file in ran} | {self._tiler.file.source.resolve()}
        return self._tiler.kernel_files

    def _candidates(self, files_run: set[Path], named: set[Any]) -> list[Knob]:
        tiler, constants = self._tiler, self._tiler.constants
        host_files = tiler.host_files if isinstance(tiler, ProjectTiler) else set()
        in_kernel, in_host = constants.used_in(files_run), constants.used_in(host_files)
        knobs = []
        for name, found in ((key, own) for each in constants.by_name for key, own in constants.groups(each).items()):
            first, files = found[0], {each.file for each in found}
            if named & set(found):
                continue
            if not constants.is_own(first):
                why = "outside the operator's folder"
            elif first.value is None:
                why = "derived from others"
            elif _is_fact(first.name, first.value):
                why = "named as facts"
            elif not (
                (first.name in in_kernel and files & tiler.kernel_files)
                or (first.name in in_host and files & host_files)
            ):
                why = "unused in this case's code"
            elif (name in tiler.knobs and not tiler.knobs[name].definitions) or name in self._defined_by_the_build():
                why = "set from outside the source"
            else:
                knobs.append(tiler.constant_knob(name))
                continue
            self._ruled_out.setdefault(why, []).append(name)
        of_host = [knob for knob in knobs if knob.definitions[0].name not in in_kernel or not self._in_kernel(knob)]
        idle = self._idle_in_the_host(of_host)
        knobs = sorted((knob for knob in knobs if knob not in idle), key=lambda knob: not _is_choice(knob.name))
        self._ruled_out["with no effect on this case's tiling"] = [knob.name for knob in idle]
        self._untried = [knob.name for knob in knobs[_MOST_TRIED:]]
        return knobs[:_MOST_TRIED]

    def _in_kernel(self, knob: Knob) -> bool:
        return any(each.file in self._tiler.kernel_files for each in knob.definitions)

    def _defined_by_the_build(self) -> Iterable[str]:
        return self._tiler.file.defines if isinstance(self._tiler, ProjectTiler) else ()

    def _idle_in_the_host(self, knobs: Sequence[Knob]) -> list[Knob]:
        """Halves and doubles all of a file's constants at once, since most files tile other cases."""
        by_file: dict[Path, list[Knob]] = {}
        for knob in knobs:
            by_file.setdefault(knob.definitions[0].file, []).append(knob)
        tiler, groups = self._tiler, [group for group in by_file.values() if len(group) > 2]
        default = tiler.tiling(tiler.default)

        def is_idle(group: list[Knob]) -> bool:
            with suppress(Bn3dlabError):
                configs = (tiler.default | {knob.name: end(knob.values) for knob in group} for end in (max, min))
                return all(tiler.tiling(config) == default for config in configs)
            return False

        with ThreadPoolExecutor(len(host.core_numbers())) as pool:
            return [knob for group in compress(groups, pool.map(is_idle, groups)) for knob in group]

    def prebuild(self, points: Sequence[Config]) -> None:
        """Builds side by side what the trials would build in turn."""
        with ThreadPoolExecutor(len(host.core_numbers())) as pool:
            allowed = [point for point, fits in zip(points, pool.map(self.goal.allows, points), strict=True) if fits]
        builds = {repr(((each := self._tiler.variant(point)).source, each.defines)): point for point in allowed}
        case, backend = self._kernel.case, self._kernel.backend
        self._runner.build([Run(case, backend.name, backend.chip, point, "ordinary", 0) for point in builds.values()])

    def result(self, trials: Sequence[Trial]) -> tuple[dict[str, list[int]], list[Config], str]:
        """Returns the values to search of each constant that matters, the changes to start from, and what each did."""
        default = self.goal.default
        of = {tuple((n, v) for n, v in trial.config.items() if v != default[n]): trial for trial in trials}
        before, source = of[()].time_us, self.goal.backend.time_source
        if not before:
            return {}, [], "No constant can be tried while the default configuration fails."
        effects: dict[str, dict[int, float]] = {}  # the ratio of each time that moved
        rows = [["constant", "defined at", "value", "halved", "doubled", ""]]
        for knob in self._knobs:
            own = {value: of[((knob.name, value),)] for value in knob.values[1:]}
            ratios = {value: trial.time_us / before for value, trial in own.items() if trial.time_us}
            if moved := {value: ratio for value, ratio in ratios.items() if abs(ratio - 1) > _MOVED[source]}:
                effects[knob.name] = moved
            cells = {v: f"{moved[v] - 1:+.1%}" if v in moved else "same" if v in ratios else own[v].status for v in own}
            place = self._tiler.constants.place(knob.definitions[0])
            place += f" and {len(knob.definitions) - 1} more" * (len(knob.definitions) > 1)
            halved, doubled = (cells.get(value, "-") for value in (knob.default // 2, knob.default * 2))
            rows.append([knob.name, place, str(knob.default), halved, doubled])
        kept = sorted(effects, key=lambda name: min(effects[name].values()))[:_MOST_KEPT]
        knobs = {name: self._values(name, effects[name]) for name in kept}
        gains = {name: min(effects[name], key=effects[name].__getitem__) for name in kept}
        gains = {name: value for name, value in gains.items() if effects[name][value] < 1}
        starts = [gains, *({name: value} for name, value in gains.items())]
        starts += [{name: v} for name in gains for v in knobs[name] if v not in effects[name]]

        lines = [f"Each constant alone, with the change in the {source} time of {self._kernel.case}:"]
        lines += table([rows[0], *([*row, "tuned" * (row[0] in kept)] for row in rows[1:])], numeric=range(2, 5))
        if used := [f"`{word}` {meaning}" for word, meaning in _LEGEND.items() if any(word in row[3:] for row in rows)]:
            lines.append(f"In the table, {'; '.join(used)}.")
        lines = lines if self._knobs else []
        if ruled_out := [f"{len(names)} {why}" for why, names in self._ruled_out.items() if names]:
            lines.append(f"Constants left out: {'; '.join(ruled_out)}. --knob takes any of them.")
        if untried := self._untried:
            lines.append(f"Not tried, to save time: {counted(len(untried), 'constant')}: {', '.join(untried)}.")
        return knobs, starts, "\n".join([*lines, *["No constant moves the time with the verdict intact."] * (not kept)])

    def _values(self, name: str, ratios: dict[int, float]) -> list[int]:
        """Returns the values that moved the time, and two more steps in a direction that gained."""
        knob = self._tiler.constant_knob(name)
        low, high = knob.range or (1, 1)
        gaining = [value for value, ratio in ratios.items() if ratio < 1]
        further = [value * step if value > knob.default else value // step for value in gaining for step in (2, 4)]
        return list(dict.fromkeys(value for value in (*ratios, *further) if max(low, 1) <= value <= high))
