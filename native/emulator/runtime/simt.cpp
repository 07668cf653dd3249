// Runs the threads of a SIMT function.
