"""Reads a recorded search space in the T4 format, with the quirks of the public files."""

import gzip
import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from bn3dlab import workspace
from bn3dlab.core.errors import InputError
from bn3dlab.core.text import decode
from bn3dlab.tuning.sweep import Trial

MAX_BYTES = 2**29  # unpacked
SHIPPED = workspace.SHIPPED / "tuning_results/spaces"
_STATUSES = {
    "correct": "ok",
    "constraints": "infeasible",
    "compile": "build",
    "correctness": "wrong",
    "runtime": "crash",
    "timeout": "timeout",
}
# Kernel Tuner writes these where a time would be.
_WORDS = {"InvalidConfig": "infeasible", "CompilationFailedConfig": "build", "RuntimeFailedConfig": "crash"}
_MICROSECONDS = {
    "s|sec|seconds?": 1e6,
    "ms|mill?isec(ond)?s?": 1e3,
    "[uµμ]s|microsec(ond)?s?": 1,
    "ns|nanosec(ond)?s?": 1e-3,
}


@dataclass(frozen=True)
class Space:
    file: Path
    trials: list[Trial]  # the legal points, each once
    first: list[dict[str, Any]]  # the default and the baseline, in a file of ours
    recorded_as: str | None  # "measured" or "modelled", if the file says


def _load(file: Path) -> Any:
    too_large = InputError(f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB, unpacked, for a T4 file.")
    try:
        with file.open("rb") as stream:
            if file.stat().st_size > MAX_BYTES:
                raise too_large
            data = (gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    text = decode(data, file)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None


def _scale(unit: Any) -> float:
    for pattern, microseconds in _MICROSECONDS.items():
        if re.fullmatch(pattern, str(unit).strip().lower()):
            return microseconds
    raise InputError(f"its time has the unknown unit {unit!r}")


def _trial(result: dict[str, Any], file_unit: Any) -> Trial:
    # Optuna's categories must be plain values, so a list becomes its JSON text.
    config: dict[str, Any] = {
        name: json.dumps(value) if isinstance(value, list | dict) else value
        for name, value in result["configuration"].items()
    }
    invalidity = str(result.get("invalidity") or "correct").strip().lower()
    if invalidity not in _STATUSES:
        raise InputError(f"its invalidity is {invalidity!r}; T4 has {', '.join(_STATUSES)}")
    if invalidity != "correct":
        return Trial(config, _STATUSES[invalidity], reason=f"recorded as {invalidity}")
    measured = {str(each["name"]).lower(): each for each in result.get("measurements") or []}
    if "time" in measured:
        value, unit = measured["time"]["value"], measured["time"].get("unit")
    elif "time" not in (objectives := result.get("objectives") or ["time"]):
        raise InputError(f"its objective is {', '.join(map(str, objectives))}, and only times can be replayed")
    else:
        value, unit = (result.get("times") or {}).get("runtimes"), None
    if isinstance(value, list) and value:
        value = fmean(value)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    # Kernel Tuner also marks a failure with 1e20 or the largest float.
    if type(value) not in (int, float) or not 0 < value < 1e20:
        return Trial(config, _WORDS.get(str(value), "crash"), reason=f"recorded with the time {value!r}")
    if result.get("correctness") == 0:
        return Trial(config, "wrong", reason="recorded with correctness 0")
    return Trial(config, "ok", value * _scale(unit or file_unit))


def read(name: workspace.PathLike) -> Space:
    """A file, plain or gzipped, or the name of one of the spaces that come with bn3dlab."""
    file, shipped = (
        Path(name).expanduser(),
        {path.name.removesuffix("_T4.json.gz"): path for path in SHIPPED.glob("*.gz")},
    )
    if not file.exists():
        if str(name) not in shipped:
            raise InputError(
                f"{file.absolute()} does not exist. The spaces that come with bn3dlab: {', '.join(sorted(shipped))}."
            )
        file = shipped[str(name)]
    document = _load(file)
    if not isinstance(document, dict) or not isinstance(document.get("results"), list):
        raise InputError(f"{file} is not a T4 file: it has no list of `results`.")
    metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    points: dict[frozenset[Any], Trial] = {}
    knobs = None
    for number, result in enumerate(document["results"], 1):
        try:
            trial = _trial(result, metadata.get("timeunit") or "ms")
            if (knobs := knobs or trial.config.keys()) != trial.config.keys() or not knobs:
                raise InputError(f"its knobs are {[*trial.config]}, and the first result's are {[*knobs]}")
        except InputError as error:
            raise InputError(f"{file}, result {number}: {error}.") from None
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise InputError(f"{file}, result {number}: {cause}.") from None
        key = frozenset(trial.config.items())
        if trial.status != "infeasible" and (key not in points or points[key].status != "ok"):
            points[key] = trial
    if not any(trial.status == "ok" for trial in points.values()):
        raise InputError(f"{file} has no correct result with a time.")
    trials, first = list(points.values()), []
    with suppress(KeyError, TypeError):
        for role in ("default", "baseline"):
            first += [trial.config for trial in trials if trial.config == metadata["bn3dlab"][role]["config"]]
    source = metadata.get("time_source")
    return Space(file, trials, first, source if source in ("measured", "modelled") else None)
