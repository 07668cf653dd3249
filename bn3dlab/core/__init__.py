"""What every part shares: cases, tensors, times, errors and the workspace."""
