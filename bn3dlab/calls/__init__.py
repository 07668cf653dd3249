"""Runs an operator on the caller's tensors, in the caller's process, with its tuned configuration."""
