"""Checks several operators side by side, each in a process of its own, and holds them to a baseline."""

import os
import pickle
import re
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bn3dlab import backends, operators, workspace
from bn3dlab.cases import case_file
from bn3dlab.checks import baseline as baselines
from bn3dlab.checks import repository, sarif
from bn3dlab.checks.baseline import NOT_JUDGED, NOT_SUPPORTED, Entry, Record
from bn3dlab.checks.gate_report import GateReport, Row
from bn3dlab.checks.known import Known, Sighting
from bn3dlab.checks.marks import Mark, place_of
from bn3dlab.checks.repository import Member
from bn3dlab.checks.search import BUDGET, compilers_words, report_of_search
from bn3dlab.checks.search_report import SearchReport
from bn3dlab.core import errors
from bn3dlab.core.errors import Bn3dlabError, InputError, whole_number
from bn3dlab.core.progress import counter
from bn3dlab.emulator import Finding
from bn3dlab.operators import Operator
from bn3dlab.projects import discovery
from bn3dlab.toolchain import host
from bn3dlab.worker.limits import Limits, memory_bytes
from bn3dlab.worker.pickling import pickled
from bn3dlab.worker.process import Worker

_BYTES_A_JOB = 2 << 30  # for a compiler, or for torch and a large case
_SECONDS_A_CASE = 15  # of an operator's whole check, which is a hundred times the usual
_STEERING = ("budget", "seed", "timeout", "memory_limit")  # every other keyword narrows the search


@dataclass(frozen=True)
class Flags:
    baseline: workspace.PathLike | None = None
    write_baseline: workspace.PathLike | None = None
    sarif: workspace.PathLike | None = None
    changed_since: str | None = None


def is_asked(given: Any, named: bool, flags: Flags) -> bool:
    """Tells whether a check is the gate's. A `named` case of one project is checked as an adopted one's is."""
    if isinstance(given, list | tuple) or flags != Flags():
        return True
    split = discovery.split_path(given)
    return split is not None and not (named and discovery.is_project(split[0]))


def _search(operator: Operator, known: Known, keywords: dict[str, Any]) -> SearchReport:
    shape, file, budget = keywords.pop("shape", None), keywords.pop("cases", None), keywords.pop("budget", None)
    setting = {name: keywords[name] for name in ("dtype", "layout", *operator.options) if name in keywords}
    starts = []
    if file:
        defaults = {"dtype": None, "layout": None, **setting}
        chip = backends.chips_for(operator, "auto", keywords["chip"])[0] if "chip" in keywords else None
        starts = case_file.read_cases(operator, case_file.locate(operator, file), defaults, chip)
    elif shape is not None or "testcase" in setting:
        starts = [operator.case(None if isinstance(shape, str) and shape == "default" else shape, **setting)]
        keywords.pop("testcase", None)
    required = starts if budget is None else []
    if required:
        budget = sum(1 if keywords.get("chip") else len(operator.chips_of(case)) or 1 for case in starts)
    report = report_of_search(operator, starts, budget=budget, progress=False, known=known, **keywords)
    # A search passes over a case that is huge or refused, and runs another in its place.
    judged = [each.trial.case for each in report.tried if each.has_values]
    if left := [case for case in required if case not in judged and not report.faults]:
        said = f"A named case did not run: {left[0]}. Check it alone, with no baseline or SARIF log."
        return replace(report, unjudged=[*report.unjudged, said])
    return report


def _cause(state: str, text: str, operator: Operator | None = None) -> Mark:
    """Names why there is no verdict by the first clause and a compiler's words, so that one cause hides no other."""
    clause = re.split(r"[.,:](?:\s|$)", text, maxsplit=1)[0]
    clause = clause.replace(f"{operator.name} has", "It has") if operator else clause
    return Mark(state, (clause, *compilers_words(text)))


def _failed(name: str, error: Exception, known: Known) -> Row:
    """Returns the row of an operator whose search did not come to an end."""
    text = str(error)
    if isinstance(error, errors.HostFault):
        finding = Finding("tiling", error.file, error.line, text)
        mark = Mark(finding.kind, place_of(finding, known.root) or ("its host code",))
        fault = {"kind": finding.kind, "file": finding.file, "line": finding.line, "reason": text, "command": ""}
        faults = [] if known.marks is None or mark in known.marks else [fault]
        stopped = "Its host code fails before any case has run"
        return Row(name, faults, [], {Mark(NOT_JUDGED, (stopped,)): stopped}, {mark: Sighting(finding, "")}, text=text)
    if isinstance(error, errors.BuildError | errors.DefinitionError | errors.NoKernel):
        return Row(name, causes={Mark(NOT_SUPPORTED, (type(error).__name__,)): text}, text=text)
    return Row(name, causes={Mark(NOT_JUDGED, (type(error).__name__,)): text}, text=text)


def _check_one(name: str, given: Any, chosen: Path | None, known: Known, keywords: dict[str, Any]) -> Row:
    """Runs in a process of its own, where a project's golden or host code can harm no other."""
    workspace.chosen.set(chosen)
    with warnings.catch_warnings(record=True) as warned:
        try:
            operator = pickle.loads(given) if isinstance(given, bytes) else discovery.find(given)
            report = _search(operator, known, keywords)
        except (Bn3dlabError, OSError) as error:
            return _failed(name, error, known)
    row = Row(name, [fault.to_dict() for fault in report.faults], search=report.to_dict())
    row.hazards = list(report.findings) if report.faults and report.outputs else []
    row.causes = {_cause(NOT_JUDGED, text, operator): text for text in report.unjudged}
    row.text = "\n".join([report.details(), *dict.fromkeys(f"Warning: {each.message}" for each in warned)])
    if report.sightings:
        row.sightings, row.runs, row.entry = report.sightings.faults, report.sightings.runs, report.sightings.entry
    return row


def _check_all(
    members: Mapping[str, Member], known: Mapping[str, Known], keywords: dict[str, Any], progress: bool
) -> list[Row]:
    cores = host.cores()
    Limits.of(0, keywords.get("timeout"), keywords.get("memory_limit"))  # refuses a wrong limit once
    jobs = max(1, min(cores, len(members), int(memory_bytes(None) // _BYTES_A_JOB)))
    seconds = _SECONDS_A_CASE * max(BUDGET, keywords.get("budget", 0)) + 10 * keywords.get("timeout", 0)
    environment = {"OMP_NUM_THREADS": str(cores // jobs)}
    chosen, stopping = workspace.chosen.get(), threading.Event()

    def check_stop() -> None:
        if stopping.is_set():
            raise KeyboardInterrupt

    def row_of(name: str, given: Any) -> Row:
        started = time.monotonic()
        worker = Worker(environment, check_stop)
        try:
            row = worker.call(f"The check of {name}", seconds, _check_one, name, given, chosen, known[name], keywords)
        except Exception as error:  # whatever one project brings about, the others still get their verdict
            row = _failed(name, error, known[name])
        finally:
            worker.kill()
        return replace(row, seconds=time.monotonic() - started)

    sent = {name: pickled(m.given) if isinstance(m.given, Operator) else m.given for name, m in members.items()}
    with ThreadPoolExecutor(jobs) as pool, closing(counter(len(members), 0, "operator", progress)) as bar:
        try:
            rows = [pool.submit(row_of, *each) for each in sent.items()]
            for _ in as_completed(rows):
                bar.update()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
    return [row.result() for row in rows]


def _members(given: Sequence[Any]) -> tuple[Path, dict[str, Member], list[Path]]:
    """Returns the repository, the operators by their names in it, and the folders that were searched."""
    members: list[Member] = []
    folders = []
    for each in given:
        split = discovery.split_path(each)
        if split and not split[1]:
            folders.append(split[0].resolve())
            if not (projects := discovery.projects_in(split[0])):
                raise InputError(f"{each} holds no operator project, which is a folder with an OpDef in its op_host.")
            members += map(Member.of, projects)
        else:
            members.append(Member.of(each))
    if not members:
        raise InputError("Name an operator, or a folder of projects.")
    root = repository.root_of([*folders, *(member.home for member in members)])
    by_name: dict[str, Member] = {}
    for member in sorted(members, key=lambda member: not isinstance(member.given, Operator)):
        first = by_name.setdefault(name := member.name(root), member)
        if isinstance(member.given, Operator) and member.given is not first.given:
            raise InputError(f"{first.given.name} and {member.given.name} are both known as {name}. Check them apart.")
    return root, {member.name(root): by_name[member.name(root)] for member in members}, folders


def _record(row: Row, old: Record, root: Path) -> Record:
    """Returns what a new baseline holds of an operator. The old one's reasons stay, and what could not be seen."""

    def portable(text: str) -> str:
        return text.replace(f"{root}/", "").partition("\n")[0]

    entries = [Entry(mark.kind, "", mark.place, message=portable(text)) for mark, text in row.causes.items()]
    for mark, seen in row.sightings.items():
        on = (mark.on,) if mark.on else ()
        said = portable(seen.finding.message), portable(seen.command)
        entries.append(Entry(mark.kind, "", mark.place, mark.values, on, *said))
    stale = replace(row, record=old).stale
    entries += [entry for entry in old.accepted if entry not in stale]
    again = [run.case for run in row.runs]
    runs = [] if row.search and row.is_whole else [run for run in old.runs() if run.case not in again]
    return Record.of(entries, [*runs, *row.runs] if row.sightings else runs)


def _writable(given: workspace.PathLike | None) -> Path | None:
    """Refuses a file that cannot be written before the hours of work, and not after."""
    if given is None:
        return None
    path = Path(given).expanduser().resolve()
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path} cannot be written as a file.")
    return path


def check(given: Any, keywords: Mapping[str, Any], flags: Flags, progress: bool) -> GateReport:
    """Searches each operator with the `keywords`. A folder stands for all the projects in it."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    whole_number("budget", keywords.get("budget", 1), 1, 1_000_000)
    whole_number("seed", keywords.get("seed", 0), 0)
    baseline, written, log = flags.baseline, _writable(flags.write_baseline), _writable(flags.sarif)
    if log and log in (written, baseline and Path(baseline).expanduser().resolve()):
        raise InputError(f"The SARIF log would replace the baseline {log}. Give it another name.")
    records = baselines.read(baseline) if baseline is not None else {}
    records |= baselines.read(written) if written and written.exists() else {}
    root, found, folders = _members(given if isinstance(given, list | tuple) else [given])
    members = found
    if flags.changed_since is not None:
        changed = repository.changed_since(root, flags.changed_since)
        members = {name: member for name, member in found.items() if changed and member.is_touched(changed)}

    known = {name: records.get(name, Record()).known(root) for name in members}
    if written:
        known = {name: replace(own, marks=None) for name, own in known.items()}
    rows = _check_all(members, known, keywords, progress)
    is_whole = all(name in _STEERING or (name, value) == ("backend", "auto") for name, value in keywords.items())
    inside = [name for name in records if any((root / name).is_relative_to(folder) for folder in folders)]
    gone = [name for name in inside if name not in found and name not in operators.names()]
    notes = []
    for row in rows:
        row.is_whole, row.record = is_whole, records.get(row.name, Record())
        if written:
            row.record = records[row.name] = _record(row, row.record, root)
    if written:
        records = {name: record for name, record in records.items() if name not in gone}
        baselines.write(written, records)
        count = sum(len(record.accepted) for record in records.values())
        notes = [f"Dropped from the baseline with its reasons, since it is no longer there: {name}" for name in gone]
        notes, gone = [*notes, f"Wrote {written}. Entries: {count:,}. Each has room for a reason."], []
    report = GateReport(str(root), rows, len(found) - len(members), gone, notes)
    if log:
        sarif.write(log, report)
    report.require_no_hazard()
    return report
