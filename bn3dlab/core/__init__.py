"""What every part shares: cases, tensors, times, errors and the workspace."""

VERSION = "0.1.0"
