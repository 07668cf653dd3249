"""Reads users' tensors from files."""
