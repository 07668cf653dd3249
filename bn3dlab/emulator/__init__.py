"""Runs AscendC on the host: values, findings and a modelled time. docs/emulator.md is the manual."""

from bn3dlab.emulator.building import identity, library, runtimes, sources
from bn3dlab.emulator.chips import CHIPS, Chip
from bn3dlab.emulator.process import Limits
from bn3dlab.emulator.results import Emulation, Finding, Launch, PipeUse, Run, Span
from bn3dlab.emulator.running import Region, emulate, run

__all__ = [
    "CHIPS",
    "Chip",
    "Emulation",
    "Finding",
    "Launch",
    "Limits",
    "PipeUse",
    "Region",
    "Run",
    "Span",
    "emulate",
    "identity",
    "library",
    "run",
    "runtimes",
    "sources",
]
