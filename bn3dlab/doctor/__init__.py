"""Says what works on this machine, by trying it."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from bn3dlab import backends, operators, workspace
from bn3dlab.checks.one_case import check
from bn3dlab.core.errors import Bn3dlabError, DefinitionError, NoKernel
from bn3dlab.operators import Operator
from bn3dlab.own_kernel.definition import Definition
from bn3dlab.toolchain import cann
from bn3dlab.toolchain.build import cache_folder


def small_shape(operator: Operator) -> list[int]:
    return [2, 3, 4, 5, 16][-operator.ranks[0] :]


def _try_backend(name: str, shipped: list[Operator]) -> dict[str, Any]:
    try:
        identity = backends.select(name).identity()
        for operator in shipped:
            with suppress(NoKernel):
                verdict = check(operator, shape=small_shape(operator), backend=name, config={})
                if not verdict.passed:
                    return {"works": False, "reason": str(verdict)}
    except Bn3dlabError as error:
        return {"works": False, "reason": str(error)}
    return {"works": True, "reason": "", **identity}


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    packages = {name: _installed(name) for name in ("bn3dlab", "numpy", "optuna", "papermill", "torch", "torch_npu")}
    return {"python": platform.python_version(), **packages}


def shipped_operators() -> tuple[list[Operator], dict[str, str]]:
    """Those that take any small shape, and the reason of each that does not load."""
    shipped, broken = [], {}
    for name in operators.names():
        try:
            operator = operators.find(name)
        except DefinitionError as error:
            broken[name] = str(error)
            continue
        if operator.bench_shapes and not isinstance(operator, Definition):  # a Kernel may take only some shapes
            shipped.append(operator)
    return shipped, broken


def examine() -> dict[str, Any]:
    shipped, broken = shipped_operators()
    return {
        "backends": {name: _try_backend(name, shipped) for name in backends.BACKENDS},
        "operators": {
            name: {"loads": name not in broken, "reason": broken.get(name, "")} for name in operators.names()
        },
        "kernels": str(workspace.roots("kernels")[0]),
        "results": str(workspace.results_folder()),
        "cache": str(cache_folder()),
        "versions": {**versions(), "cann": cann.release()},
    }


def describe(report: dict[str, Any]) -> str:
    lines = []
    for name, state in report["backends"].items():
        outcome = (
            f"works: {state['machine']}; {state['compiler']}" if state["works"] else f"does not work. {state['reason']}"
        )
        lines.append(f"{name:<9}{outcome}")
    lines += [f"broken   {state['reason']}" for state in report["operators"].values() if not state["loads"]]
    lines += [f"{name:<9}{report[name]}" for name in ("kernels", "results", "cache")]
    installed = ", ".join(f"{name} {number or 'not installed'}" for name, number in report["versions"].items())
    return "\n".join([*lines, f"versions {installed}"])
