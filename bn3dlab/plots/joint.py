"""Plots of a search over a list of cases."""

from bn3dlab.plots.sweeps import fast_path, joint_cases

__all__ = ["fast_path", "joint_cases"]
