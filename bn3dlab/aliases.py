"""Keeps the module paths of earlier releases working, for the programs and notebooks that import them."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "bn3dlab.case": "bn3dlab.core.case",
    "bn3dlab.errors": "bn3dlab.core.errors",
    "bn3dlab.faults": "bn3dlab.api.faults",
    "bn3dlab.inspection": "bn3dlab.api.tracing",
    "bn3dlab.precision.experiments": "bn3dlab.api.experiments",
    "bn3dlab.workspace": "bn3dlab.core.workspace",
}


class _AliasImporter(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_AliasImporter())
