"""Where the loader found an operator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Home:
    roots: tuple[Path, ...]
    files: Mapping[Path, str]  # its Python files, with their digests
    load: Callable[[], Any]  # the operator, in another process
