"""Build, check and tune Ascend NPU kernels. Each name is loaded on first use, as __init__.pyi lists them."""

from importlib import import_module
from pathlib import Path
from typing import Any

import lazy_loader

from bn3dlab.core import VERSION

__version__ = VERSION
_lazy, _, _names = lazy_loader.attach_stub(__name__, __file__)
# `from bn3dlab import *` must not need torch.
__all__ = [name for name in _names if not Path(__file__).with_name(name).is_dir()]


def __getattr__(name: str) -> Any:
    if name in _names:
        return _lazy(name)
    if not name.startswith("_") and name in _lazy("operators").names():
        return import_module("bn3dlab.api.functions").function_of(_lazy("operators").find(name))
    raise AttributeError(f"module 'bn3dlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
