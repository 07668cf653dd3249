"""Writes the faults of a check as a SARIF 2.1.0 log, which code review tools show beside the source."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bn3dlab.checks.gate_report import GateReport, Row
from bn3dlab.core import VERSION
from bn3dlab.core.files import write_atomically

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def _message(text: str, root: str) -> dict[str, str]:
    """Escapes what SARIF reads as a link or a placeholder."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": text.replace(f"{root}/", "").translate(str.maketrans(escapes))}


def _result(root: str, row: Row, kind: str, place: tuple[str, int], said: str, command: str) -> dict[str, Any]:
    file, line = place if place[1] else row.entry
    location: dict[str, Any] = {"logicalLocations": [{"name": row.name, "kind": "module"}]}
    if line:
        artifact = {"uri": quote(os.fsencode(os.path.relpath(file, root))), "uriBaseId": "SRCROOT"}
        location["physicalLocation"] = {"artifactLocation": artifact, "region": {"startLine": line}}
    text = f"{row.name}: {said}" + (f"\nTo see it again: {command}" if command else "")
    return {"ruleId": kind, "level": "error", "message": _message(text, root), "locations": [location]}


def _results(root: str, row: Row) -> Iterator[dict[str, Any]]:
    for fault in row.faults:
        yield _result(root, row, fault["kind"], (fault["file"], fault["line"]), fault["reason"], fault["command"])
    for entry in row.accepted:
        seen = next(row.sightings[mark] for mark in sorted(entry.marks) if mark in row.sightings)
        found = seen.finding
        result = _result(root, row, found.kind, (found.file, found.line), found.message, seen.command)
        suppression = {"kind": "external", "status": "accepted", "justification": entry.reason or "In the baseline."}
        yield result | {"level": "note", "suppressions": [suppression]}


def write(path: Path, report: GateReport) -> None:
    results = [result for row in report.operators for result in _results(report.root, row)]
    rules = [{"id": kind} for kind in sorted({result["ruleId"] for result in results})]
    notifications = [
        {"level": "warning", "message": _message(f"{row.name} is {mark.kind}. {text}", report.root)}
        for row in report.operators
        for mark, text in row.causes.items()
    ]
    is_complete = not any(row.unlisted for row in report.operators)
    run = {
        "tool": {"driver": {"name": "bn3dlab", "version": VERSION, "rules": rules}},
        "originalUriBaseIds": {"SRCROOT": {"description": {"text": "The root of the repository."}}},
        "invocations": [{"executionSuccessful": is_complete, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    write_atomically(path, json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1).encode())
