"""Measures an output's errors, judges them, and diagnoses a failure."""
