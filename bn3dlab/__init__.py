"""Build, check and tune Ascend NPU kernels. Importing this loads neither torch nor Optuna."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bn3dlab import aliases
from bn3dlab.core.errors import (
    BackendError,
    Bn3dlabError,
    BuildError,
    DeviceFault,
    HazardError,
    InputError,
    NoWinner,
    StoreError,
)
from bn3dlab.operators import OPERATORS, make_inputs

# isort: split
from bn3dlab.api.dropout import dropout_mask

if TYPE_CHECKING:
    from bn3dlab import nn as nn
    from bn3dlab.api.benchmark import bench as bench
    from bn3dlab.api.handover.comparing import compare as compare
    from bn3dlab.api.handover.exporting import export as export
    from bn3dlab.api.tracing import trace as trace
    from bn3dlab.operators.bn3d_training_reduce import bn3d_training_reduce as bn3d_training_reduce
    from bn3dlab.operators.bn3d_training_reduce_grad import bn3d_training_reduce_grad as bn3d_training_reduce_grad
    from bn3dlab.operators.bn3d_training_update import bn3d_training_update as bn3d_training_update
    from bn3dlab.operators.bn3d_training_update_grad import bn3d_training_update_grad as bn3d_training_update_grad
    from bn3dlab.operators.norm_multiply_dropout import norm_multiply_dropout as norm_multiply_dropout
    from bn3dlab.operators.norm_multiply_dropout_backward import (
        norm_multiply_dropout_backward as norm_multiply_dropout_backward,
    )
    from bn3dlab.precision.checking import check as check
    from bn3dlab.tuning.cases import tune_cases as tune_cases
    from bn3dlab.tuning.replaying import replay as replay
    from bn3dlab.tuning.search import tune as tune
    from bn3dlab.tuning.studies import load_sweeps as load_sweeps

__version__ = "0.1.0"
aliases.install()

# These bring in Optuna or pandas, which a program that only calls an operator should not wait for.
_LAZY = {
    "bench": "api.benchmark",
    "check": "precision.checking",
    "compare": "api.handover.comparing",
    "export": "api.handover.exporting",
    "load_sweeps": "tuning.studies",
    "replay": "tuning.replaying",
    "trace": "api.tracing",
    "tune": "tuning.search",
    "tune_cases": "tuning.cases",
}

globals().update({name: operator.function for name, operator in OPERATORS.items()})
__all__ = [
    "BackendError",
    "Bn3dlabError",
    "BuildError",
    "DeviceFault",
    "HazardError",
    "InputError",
    "NoWinner",
    "StoreError",
    "dropout_mask",
    "make_inputs",
]
__all__ += [*OPERATORS, *_LAZY]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module(".nn", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module 'bn3dlab' has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
