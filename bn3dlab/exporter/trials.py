"""Writes trials for other tools: one CSV table of them all, and a T4 file for each study."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bn3dlab.core.case import shape_text
from bn3dlab.tuning.sweep import T4_WORDS, Sweep, Trial


def _as_text(cell: object) -> object:
    """Quotes a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], line_end: str) -> str:
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, lineterminator=line_end)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def trials_csv(sweeps: Sequence[Sweep], earlier: str) -> str:
    """Returns a row for each trial: its case, its outcome and its knobs. Other studies keep their `earlier` rows."""
    cases, outcomes, knobs = [], [], []
    for sweep in sweeps:
        # A joint sweep has a list of cases. Its column of shapes names them all, and its times are their mean.
        listed = [each.case for each in sweep.cases]
        case = {name: value for name, value in listed[0].items() if all(each[name] == value for each in listed)}
        case["shape"] = " ".join(shape_text(each["shape"]) for each in listed)
        for number, trial in enumerate(sweep.trials):
            cases.append(case)
            outcomes.append(
                {
                    "backend": sweep.backend,
                    "machine": sweep.identity["machine"],
                    "study": sweep.study,
                    "trial": number,
                    "status": trial.status,
                    "time_us": trial.time_us,
                    "time_source": sweep.time_source,
                    "winner": int(trial.config == sweep.winning_trial),
                    "reason": trial.reason or sweep.not_judged,
                }
            )
            knobs.append({f"knob_{name}": value for name, value in trial.config.items()})
    studies = {_as_text(sweep.study) for sweep in sweeps}
    csv.field_size_limit(max(csv.field_size_limit(), len(earlier)))  # a reason may be a compiler's whole output
    kept = [row for row in csv.DictReader(io.StringIO(earlier, newline="")) if row.get("study") not in studies]
    columns = dict.fromkeys(name for part in cases + outcomes + knobs + kept for name in part)
    rows = [case | outcome | own for case, outcome, own in zip(cases, outcomes, knobs, strict=True)]
    quoted = [{name: _as_text(cell) for name, cell in row.items()} for row in rows]
    return csv_text([*kept, *quoted], list(columns), "\r\n")


def _t4_result(trial: Trial, sweep: Sweep) -> dict[str, Any]:
    # The schema takes only numbers as values, so a trial that failed has no measurement.
    times = [] if trial.time_us is None else [trial.time_us / 1000]
    return {
        "configuration": trial.config,
        "objectives": ["time"],
        "times": {"runtimes": times},
        "invalidity": T4_WORDS[trial.status],
        "correctness": int(T4_WORDS[trial.status] == "correct"),
        "measurements": [{"name": "time", "value": time, "unit": "ms"} for time in times],
        "time_source": sweep.time_source,
        "status": trial.status,
        "reason": trial.reason or sweep.not_judged,
    }


def t4_file(sweep: Sweep) -> tuple[str, str]:
    """Returns the path and the text of a study's T4 file."""
    path = f"t4/{re.sub(r'[^A-Za-z0-9]+', '_', sweep.study)}_{sweep.time_source}_T4.json"
    about = {key: value for key, value in sweep.to_dict().items() if key != "trials"}
    metadata = {"timeunit": "milliseconds", "time_source": sweep.time_source, "bn3dlab": about}
    results = [_t4_result(trial, sweep) for trial in sweep.trials]
    return path, json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results}, indent=1) + "\n"
