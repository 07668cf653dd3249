"""Keeps the cases that a search has seen fail, so that the next one tries them first."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import workspace
from bn3dlab.checks.trial import Trial
from bn3dlab.core.errors import InputError
from bn3dlab.core.files import parse_stored, write_atomically
from bn3dlab.operators import Operator

_VERSION = 1
_MOST = 20


@dataclass
class Entry:
    """A trial as it is stored."""

    case: dict[str, Any]  # the keywords of Operator.case
    backend: str
    chip: str | None
    config: dict[str, Any] | str | None
    distribution: str
    seed: int

    @classmethod
    def of(cls, trial: Trial) -> "Entry":
        config = dict(trial.config) if isinstance(trial.config, Mapping) else trial.config
        return cls(trial.case.keywords(), trial.backend, trial.chip, config, trial.distribution, trial.seed)

    def trial(self, operator: Operator) -> Trial | None:
        """Returns None if the definition no longer knows the case."""
        with suppress(InputError):
            case = operator.case(**{"shape": None, **self.case})
            return Trial(case, self.backend, self.chip, self.config, self.distribution, self.seed)
        return None


@dataclass
class _File:
    version: int
    cases: list[Entry]


def _path(operator: Operator) -> Path:
    return workspace.results_folder() / "failing" / f"{operator.name}.json"


def _entries(operator: Operator) -> list[Entry]:
    path = _path(operator)
    return parse_stored(path.read_bytes(), path, _File, _VERSION).cases if path.is_file() else []


def read(operator: Operator) -> list[Trial]:
    """Returns the kept trials, the newest first, without those that the definition no longer knows."""
    return [*filter(None, (entry.trial(operator) for entry in _entries(operator)))]


def add(operator: Operator, trials: Sequence[Trial]) -> None:
    entries = [vars(Entry.of(trial)) for trial in trials]
    entries += [vars(entry) for entry in _entries(operator) if vars(entry) not in entries]
    try:
        content = json.dumps({"version": _VERSION, "cases": entries[:_MOST]}, indent=1, default=lambda x: x.item())
        write_atomically(_path(operator), content.encode())
    except OSError as error:
        warnings.warn(f"The failing cases could not be kept: {error}", stacklevel=1)
