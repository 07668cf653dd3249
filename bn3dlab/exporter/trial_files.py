"""Trials for other tools: one CSV table of them all, and a T4 file for each study."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from bn3dlab.core.case import shape_text
from bn3dlab.tuning.sweep import Sweep, Trial

# T4 has no word for a race, whose results cannot be trusted either.
_INVALIDITY = {
    "ok": "correct",
    "pruned": "correct",
    "infeasible": "constraints",
    "build": "compile",
    "wrong": "correctness",
    "hazard": "correctness",
    "crash": "runtime",
    "timeout": "timeout",
}


def _as_text(cell: object) -> object:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def trials_csv(sweeps: Sequence[Sweep]) -> str:
    cases, outcomes, knobs = [], [], []
    for sweep in sweeps:
        # A joint sweep has a list of cases. Its column of shapes names them all, and its times are their mean.
        listed = [sweep.case] if "shape" in sweep.case else sweep.case["cases"]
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
                    "reason": trial.reason,
                }
            )
            knobs.append({f"knob_{name}": value for name, value in trial.config.items()})
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(dict.fromkeys(name for part in cases + outcomes + knobs for name in part)))
    writer.writeheader()
    for parts in zip(cases, outcomes, knobs, strict=True):
        writer.writerow({name: _as_text(cell) for part in parts for name, cell in part.items()})
    return stream.getvalue()


def _t4_result(trial: Trial, time_source: str) -> dict[str, Any]:
    # The schema takes only numbers as values, so a trial that failed has no measurement.
    times = [] if trial.time_us is None else [trial.time_us / 1000]
    return {
        "configuration": trial.config,
        "objectives": ["time"],
        "times": {"runtimes": times},
        "invalidity": _INVALIDITY[trial.status],
        "correctness": int(_INVALIDITY[trial.status] == "correct"),
        "measurements": [{"name": "time", "value": time, "unit": "ms"} for time in times],
        "time_source": time_source,
        "status": trial.status,
        "reason": trial.reason,
    }


def t4_name(sweep: Sweep) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', sweep.study)}_{sweep.time_source}_T4.json"


def t4(sweep: Sweep) -> str:
    about = {key: value for key, value in sweep.to_dict().items() if key != "trials"}
    metadata = {"timeunit": "milliseconds", "time_source": sweep.time_source, "bn3dlab": about}
    results = [_t4_result(trial, sweep.time_source) for trial in sweep.trials]
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results}, indent=1) + "\n"
