"""Gives projects/ the reader of ops-test-kit's case files."""

from collections.abc import Callable
from pathlib import Path

from bn3dlab.cases.case_file import SOCS, read_testcases
from bn3dlab.operators.testcases import Testcase

__all__ = ["SOCS", "lines_of", "read"]


def lines_of(file: Path) -> Path:
    return file


def read(file: Path, _lines: object, make: Callable[[Testcase], Testcase]) -> tuple[list[Testcase], list[str]]:
    return [*map(make, read_testcases(file))], []
