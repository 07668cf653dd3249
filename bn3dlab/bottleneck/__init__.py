"""Why a kernel is slow: the account of a modelled run, the advice that follows from it, and its timeline."""
