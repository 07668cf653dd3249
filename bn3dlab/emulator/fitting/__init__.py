"""Fits the cost model's constants to the times of small programs. docs/cost-model.md has the method."""

from bn3dlab.emulator.fitting.programs import SOURCE, Program
from bn3dlab.emulator.fitting.published import probes, published
from bn3dlab.emulator.fitting.solving import Fit, Measurement, fit, modelled

__all__ = ["SOURCE", "Fit", "Measurement", "Program", "fit", "modelled", "probes", "published"]
