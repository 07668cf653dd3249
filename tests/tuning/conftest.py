from functools import partial

import pytest
from tuning_support import STANDINS, Toy

from bn3dlab.backends.cpu import Cpu
from bn3dlab.tuning import trials
from bn3dlab.worker.executor import Executor


class NoProcess:
    """Runs a worker's steps in the caller."""

    def __init__(self, *arguments, **keywords):
        self._executors = {}

    def start(self, module):
        pass

    def close(self):
        self._executors.clear()

    def call(self, kernel, doing, seconds, step, *arguments):
        return step(self._executors.setdefault(kernel, Executor(kernel)), *arguments)


@pytest.fixture
def no_worker(monkeypatch):
    """For tests of the search and not of its worker, whose start would take most of their time."""
    monkeypatch.setattr(trials, "KernelProcess", NoProcess)


@pytest.fixture
def toy(kernels, monkeypatch):
    """Makes a Toy, whose scripted clock reaches this process as well as the workers."""
    for name in ("launcher", "timer"):
        monkeypatch.setattr(Cpu, name, getattr(Cpu, name))  # to be put back afterwards
    exec((STANDINS / "clock/sitecustomize.py").read_text(), {})
    return partial(Toy, kernels, monkeypatch)
