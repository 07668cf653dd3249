"""What leaves the lab: an exported kernel, its trials, and the comparison of two runs."""
