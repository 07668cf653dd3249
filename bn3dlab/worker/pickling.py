"""Packs an operator for a worker process, which never imports the user's script or notebook."""

import sys
from types import ModuleType

import cloudpickle

from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.base import Operator
from bn3dlab.operators.fingerprint import fingerprint


def pickled(operator: Operator) -> bytes:
    """Pickles the operator, with the user's modules by value: their files may be newer than what is imported."""
    modules: set[ModuleType] = set()
    if operator.home is None:
        fingerprint(operator, modules)
    by_value = cloudpickle.list_registry_pickle_by_value()
    modules = {
        module for module in modules if module.__name__ not in by_value and sys.modules.get(module.__name__) is module
    }
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps(operator))
    except Exception as error:
        raise DefinitionError(
            f"The functions of {operator.name} cannot be sent to the worker that runs the trials: {error}. "
            "Open files and locks inside them, not outside."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
