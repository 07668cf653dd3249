"""Chooses the changes to an operator's constants that gain most and harm nothing, and writes them as a patch."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from bn3dlab import backends, operators
from bn3dlab.backends.sim import Sim
from bn3dlab.checks.repository import Member, root_of
from bn3dlab.core.errors import Bn3dlabError, InputError
from bn3dlab.core.text import counted
from bn3dlab.emulator import CHIPS
from bn3dlab.exporter.candidates import Candidate, Tuned, changes_of, text_of
from bn3dlab.exporter.folder import read_manifest, write
from bn3dlab.exporter.patch_report import Patch, wishes
from bn3dlab.exporter.regressions import Bench, Changes, Comparison, Dropped, Planned
from bn3dlab.exporter.sharers import sharers
from bn3dlab.operators import Operator
from bn3dlab.operators.constants import Constants
from bn3dlab.projects import ARCH_FOLDERS, discovery
from bn3dlab.projects.project import Project
from bn3dlab.tuning.sweep import Sweep
from bn3dlab.workspace import PathLike

_QUOTED = re.compile(rb'["\\\x00-\x1f]')
_MOST_SHARERS = 8  # each takes minutes to build
_LEAST_SHARE = 1.005  # of the speed, which each change must add
_WISHED = 3  # candidates that are timed on every case, if none remains


class _Chooser:
    def __init__(self, tuned: Tuned, budget: int, baseline: PathLike | None, stack: ExitStack) -> None:
        self._tuned, self._operator = tuned, tuned.operator
        self._budget, self._baseline, self._stack = budget, baseline, stack
        self._bench, self._others, self._load = cache(self._open), cache(self._sharers), cache(discovery.find)
        self._objectors: list[tuple[Bench, Planned]] = []  # they are asked first, which spares the others
        self.root = root_of([tuned.folder])
        if not (self.root / ".git").exists():
            files = {each.file for candidate in tuned.candidates for each in changes_of(candidate)}
            self.root = root_of([tuned.folder, *(file.parent for file in files)])

    def _open(self, operator: Operator, chip: str) -> Bench | str:
        """Returns why not, if the operator cannot run on the chip."""
        card = self._tuned.card
        backend = card if card and card.chip == chip else Sim(chip)
        cases = [case for case, _ in self._tuned.cases.values() if operator is self._operator]
        try:
            return self._stack.enter_context(closing(Bench(operator, backend, cases, self._budget, self._baseline)))
        except Bn3dlabError as error:
            return str(error)

    def _sharers(self, files: frozenset[Path]) -> list[Member]:
        return sharers(self._operator, self.root, files)

    def _on_tuned(self, candidate: Candidate, role: str = "tuned") -> Iterator[Comparison]:
        for (chip, _), (case, _) in self._tuned.cases.items():
            bench = self._bench(self._operator, chip)
            if isinstance(bench, str) or not (row := bench.compare(changes_of(candidate), Planned(case, role))):
                why = bench if isinstance(bench, str) else "Correct it, or accept its findings with --baseline."
                raise InputError(f"Nothing was exported, since {case} does not pass on {chip} as it stands. {why}")
            yield row

    def _gain(self, candidate: Candidate) -> float:
        """Returns the tuned cases' mean speedup, which is 0 if one of them fails."""
        ratios = np.array([row.ratio for row in self._on_tuned(candidate, "listed")])  # which needs no range
        weights = np.array([weight for _, weight in self._tuned.cases.values()])
        return float(np.prod(ratios ** (weights / weights.sum())))

    def _sharing(self, operator: Operator, changes: Changes, unchecked: list[str]) -> Iterator[Bench]:
        """Yields the operator's chips that read a changed constant, and notes each that may and cannot run."""
        for chip in dict.fromkeys([backends.emulated_chip(operator), *(operator.chips or CHIPS)]):
            foreign = {name for other in ARCH_FOLDERS.keys() - {chip} for name in ARCH_FOLDERS[other]}
            if isinstance(bench := self._bench(operator, chip), Bench):
                yield from [bench] if bench.config(changes) else []
            elif any(each.file.parent.name not in foreign for each in changes):
                unchecked.append(f"{operator.name} may share the source on {chip}, and cannot run there. {bench}")

    def _time(self, bench: Bench, changes: Changes, patch: Patch) -> None:
        planned, said = bench.plan(changes)
        for each in planned:
            if row := bench.compare(changes, each):
                if row.objection:
                    self._objectors.append((bench, each))
                    raise Dropped(row.objection)
                patch.cases.append(row)
        if failing := [str(each.case) for each in planned if str(each.case) in bench.untimed]:
            why = bench.untimed[failing[0]].partition("\n")[0].replace(failing[0], "it")
            said.append(f"Not timed, with or without the patch: {counted(len(failing), 'case')}. {failing[0]}: {why}")
        patch.searched[bench.name] = said

    def _check(self, candidate: Candidate, patch: Patch) -> None:
        """Fills in the patch, or raises Dropped. The cheap reasons come first."""
        changes, tuned = changes_of(candidate), list(self._on_tuned(candidate))
        files = frozenset(each.file for each in changes)
        if outside := [file for file in files if not file.is_relative_to(self.root)]:
            raise Dropped(f"{outside[0]} lies outside the repository {self.root}.")
        earlier = (bench.compare(changes, each) for bench, each in self._objectors)
        if objection := next((row.objection for row in chain(tuned, earlier) if row and row.objection), ""):
            raise Dropped(objection)
        if self._gain(candidate) <= 1 or not any(row.gains for row in tuned):
            raise Dropped("no gain of 1% that holds over its whole interval.")
        own = list(self._sharing(self._operator, changes, patch.unchecked))
        for bench in own:
            self._time(bench, changes, patch)
        if len(members := self._others(files)) > _MOST_SHARERS:
            raise Dropped(f"{len(members)} other operators are built from its files, which is too many to check.")
        for member in members:
            try:
                unchecked: list[str] = []
                for bench in self._sharing(self._load(member.given), changes, unchecked):
                    self._time(bench, changes, patch)
                    patch.searched[bench.name][:0] = bench.search(changes)
            except Bn3dlabError as error:
                unchecked.append(str(error))
            if unchecked:
                raise Dropped(f"{member.name(self.root)} shares the source, and cannot be checked. {unchecked[0]}")
        for bench in own:
            try:
                patch.searched[bench.name][:0] = bench.search(changes)
            except Bn3dlabError as error:
                # A Kernel that lists no chips need not build for them all.
                is_needed = self._operator.chips or bench.backend.chip in dict(self._tuned.cases.keys())
                said = patch.unchecked if is_needed else patch.searched[bench.name]
                said.insert(0, f"{bench.name} could not be searched. {error}")

    def choose(self, blank: Patch) -> tuple[Changes, Patch]:
        """Takes the candidates by their gain. One that is dropped leaves its parts in the running."""
        waiting, seen = list(self._tuned.candidates), list(self._tuned.candidates)
        while waiting:
            waiting.remove(candidate := max(waiting, key=lambda each: (self._gain(each), -len(each))))
            parts = [candidate - {change} for change in sorted(candidate, key=str) if len(candidate) > 1]
            waiting += [part for part in parts if part not in seen]
            seen += [part for part in parts if part not in seen]
            if any(self._gain(part) * _LEAST_SHARE > self._gain(candidate) > 0 for part in parts):
                continue  # one of its changes gains nothing
            patch = replace(blank, cases=[], searched={}, unchecked=[*blank.unchecked])
            try:
                self._check(candidate, patch)
                return changes_of(candidate), patch
            except Dropped as objection:
                blank.dropped[text_of(candidate)] = str(objection)
        dropped = [each for each in seen if text_of(each) in blank.dropped]
        wanted = [each for each in dropped if any(row.gains for row in self._on_tuned(each))]
        timed: dict[str, list[Comparison | None]] = {}
        for candidate in sorted(wanted, key=self._gain, reverse=True)[:_WISHED]:
            changes, rows = changes_of(candidate), timed.setdefault(text_of(candidate), [])
            for bench in dict.fromkeys([*self._sharing(self._operator, changes, []), *dict(self._objectors)]):
                rows += [bench.compare(changes, each) for each in bench.plan(changes)[0]]
        return {}, replace(blank, wishes=wishes(timed))


def _named(side: bytes, path: Path) -> bytes:
    name = side + bytes(path)
    return b'"%b"' % _QUOTED.sub(lambda byte: b"\\%03o" % byte[0][0], name) if _QUOTED.search(name) else name


def git_diff(before: Mapping[Path, bytes], after: Mapping[Path, bytes], root: Path) -> bytes:
    """Returns a patch for `git apply`. It works on bytes, so any encoding and line end stays."""
    parts = []
    for file, content in after.items():
        old, new = (_named(side, file.relative_to(root)) for side in (b"a/", b"b/"))
        end = b"\t" * (b" " in old)  # which tells where such a name ends
        parts.append(b"diff --git %b %b\n" % (old, new))
        lines = (re.findall(rb"[^\n]*\n|[^\n]+", each) for each in (before[file], content))
        for line in difflib.diff_bytes(difflib.unified_diff, next(lines), next(lines), old + end, new + end):
            parts.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(parts)


def export_patch(
    operator: Operator | None, sweeps: Sequence[Sweep], folder: Path, budget: int, baseline: PathLike | None
) -> Patch:
    if operator is None:
        if len(names := sorted({sweep.case["operator"] for sweep in sweeps if sweep.backend != "cpu"})) != 1:
            raise InputError(f"Name the operator to export. Those that were tuned: {', '.join(names) or 'none'}.")
        operator = operators.find(names[0])
    earlier, tuned = read_manifest(folder, "patch"), Tuned(operator, sweeps)
    file, report = f"{operator.name}.patch", f"{operator.name}.md"
    if isinstance(operator, Project) and (others := [soc for soc in operator.definition.socs if soc not in CHIPS]):
        tuned.notes.append(f"The OpDef also lists {', '.join(others)}, on which nothing was run.")
    if isinstance(operator, Project) and not operator.unproven:
        tuned.notes += (
            ["The golden is the one in bn3dlab's op.py, not the project's."] if operator.golden else operator.notes
        )
    with ExitStack() as stack:
        chooser = _Chooser(tuned, budget, baseline, stack)
        root, doubts = chooser.root, [*filter(None, [operator.unproven])]
        changes, patch = chooser.choose(Patch(operator.name, folder / report, root, tuned.dropped, tuned.notes, doubts))
    for each in sorted(changes, key=lambda each: (each.file, each.line)):
        values = {"before": " ".join(each.text.split()), "after": each.spelt(changes[each]).strip()}
        patch.changes.append({"name": each.name, "file": str(each.file.relative_to(root)), "line": each.line} | values)
    contents: dict[str, str | bytes] = {}
    if changes:
        constants, patch = Constants({each.file for each in changes}, root), replace(patch, file=folder / file)
        if any(each not in constants.by_name.get(each.name, ()) for each in changes):
            raise InputError("Nothing was exported, since the source was edited meanwhile. Tune it again.")
        contents[file] = git_diff(constants.contents, constants.edited(changes), root)
    write(folder, earlier, {**contents, report: patch.markdown()}, [], [], file)
    return patch
