"""What a user calls: Kernel, the operators, check, trace, bench, export and compare."""
