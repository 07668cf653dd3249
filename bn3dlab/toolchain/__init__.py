"""Compilers, CANN and the build cache."""
