"""Runs AscendC on the host: values, findings and a modelled time. docs/emulator.md is the manual."""

from bn3dlab.emulator.builds import identity, library, runtimes, sources
from bn3dlab.emulator.chips import CHIPS, Chip, Uncertain
from bn3dlab.emulator.portability import warnings
from bn3dlab.emulator.process import Limits
from bn3dlab.emulator.results import (
    CompilerWarning,
    Emulation,
    Finding,
    Launch,
    LineUse,
    PipeUse,
    Run,
    Site,
    Span,
    Traffic,
    Wait,
)
from bn3dlab.emulator.runs import Region, emulate, run
from bn3dlab.emulator.uncertainty import constants, in_force, interval, interval_text, plausible

__all__ = [
    "CHIPS",
    "Chip",
    "CompilerWarning",
    "Emulation",
    "Finding",
    "Launch",
    "Limits",
    "LineUse",
    "PipeUse",
    "Region",
    "Run",
    "Site",
    "Span",
    "Traffic",
    "Uncertain",
    "Wait",
    "constants",
    "emulate",
    "identity",
    "in_force",
    "interval",
    "interval_text",
    "library",
    "plausible",
    "run",
    "runtimes",
    "sources",
    "warnings",
]
