"""Runs kernels in a process that can crash, hang or be killed without harm to its caller."""
