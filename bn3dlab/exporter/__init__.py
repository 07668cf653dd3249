"""Exports tuned kernels and their trials."""
