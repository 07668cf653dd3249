"""Makes an operator of a plain AscendC file and three Python functions."""
