"""Holds the place of a layer in pyproject.toml. The parameters are read in notebook_runner.py."""
