"""Lists the limits that hold for every operator, with their sources. The repositories named are on GitHub."""

from typing import NamedTuple

# In units, for an element that a repair has redone. It is also how near to overflow any class is right.
REPAIRED = 16
# A cast fails if it follows a biased mode, and this many distinct values then differ from the golden's.
# A kernel that only rounds its steps differently lands on either side, and does that once in 2^16 checks at most.
TIES = 16
# This many elements may miss a project's tolerance beyond a share of under a half, which can be under one element.
STRAYS = 2


class Marks(NamedTuple):
    threshold: float  # hicann/opbase, docs/en/ops_precision_standard/experimental_standard.md
    rtol: float  # this and the rest: hicann/ops-test-kit, ttk/core_modules/comparison/resolve.py
    atol: float
    cap: float
    small_value: float
    small_error: float


VENDOR = {
    "fp16": Marks(2**-10, 2**-9, 2**-9, 0.1, 2**-11, 2**-16),
    "bf16": Marks(2**-7, 2**-6, 2**-6, 1.0, 2**-8, 2**-16),
    "fp32": Marks(2**-13, 2**-10, 2**-16, 0.01, 2**-14, 2**-30),
}
# The same folder of hicann/ops-test-kit.
LEVELS = {"L0": (10, 2, 2), "L1": (5, 1.5, 1.5), "L2": (2, 1.2, 1.2)}  # resolve.py: MARE, MERE and RMSE ratios
RELATIVE_FLOOR = 1e-7  # stat_rel_err.py: added to |golden| in a relative error
MARE_FACTOR = 10  # stat_rel_err.py: MARE may be this many thresholds
MATCHED_SHARE = 0.99  # resolve.py: of the elements, within the mixed tolerance
SMALL_ERRORS_RATIO = 2  # cross_check.py
