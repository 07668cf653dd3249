"""Judges a kernel or a dump: on one case, on a list, or in an experiment."""
