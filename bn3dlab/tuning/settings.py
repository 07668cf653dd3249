"""Checks a sweep's settings, and lists the versions that it runs with."""

import platform
import re
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Config
from bn3dlab.core.errors import InputError, InputTypeError, whole_number
from bn3dlab.operators.tiler import Tiler
from bn3dlab.tuning.joint_tiler import JointTiler

TIMEOUT, BUILD_TIMEOUT = 120.0, 300.0
MAX_DEVICES = 64
_MAX_SECONDS = 1e9


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not float(value) > 0:
        raise InputError(f"{name} must be more than 0 seconds, not {value}.")
    return min(float(value), _MAX_SECONDS)  # JSON has no infinity


def devices(given: Any) -> list[int | None]:
    """From numbers, or from text such as `0,1,2,3`, `0-3` or `npu:0 npu:1`. None stands for the current device."""
    if given is None:
        return [None]
    if isinstance(given, str):
        parts = re.split(r"[\s,;]+", given.lower().replace("npu:", "").strip("()[],; "))
        spans = [match for part in parts if (match := re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part))]
        if len(spans) < len(parts) or any(int(span[1]) > int(span[2] or span[1]) for span in spans):
            raise InputError(f"devices must be numbers of cards, such as 0,1,2,3 or 0-3, not {given!r}.")
        given = [n for span in spans for n in range(int(span[1]), int(span[2] or span[1]) + 1)]
    numbers = [whole_number("Each device", n, 0, MAX_DEVICES - 1) for n in (given if np.iterable(given) else [given])]
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"devices must name at least one card, and none twice, not {numbers}.")
    return [*numbers]


def starts(tiler: Tiler | JointTiler, given: Any) -> list[Config] | None:
    """None if they are to be found."""
    if isinstance(given, bool):
        return None if given else []
    if isinstance(given, str | Mapping) or not np.iterable(given):
        raise InputTypeError(f"warm_start must be True, False or a list of configurations, not {given!r}.")
    configs = [tiler.complete(config) for config in given]
    for config in configs:
        tiler.tiling(config)  # raises, with the reason
    return configs


def versions(kernel: BoundKernel | None = None) -> dict[str, str]:
    names = ["bn3dlab", "optuna", "numpy", "ml_dtypes"]
    names += kernel.backend.packages if kernel else ()
    found = {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in names}
    found |= {"python": platform.python_version(), "system": f"{platform.system()} {platform.release()}"}
    return found | ({"host_compiler": kernel.backend.host_compiler.version} if kernel else {})
