"""Measurements of bn3dlab itself. Run one from the repository's root, as in `python -m benchmarks.call`."""
