"""`doctor`: says what works on this machine by trying it, and writes a card's report for its owner to send."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bn3dlab import backends, operators, workspace
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.checks.one_case import check
from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import Bn3dlabError, DefinitionError, NoKernel
from bn3dlab.operators import Operator, loader
from bn3dlab.own_kernel import Kernel
from bn3dlab.toolchain import cann
from bn3dlab.toolchain.build import cache_folder
from bn3dlab.worker.executor import Executor
from bn3dlab.worker.kernel_process import KernelProcess
from bn3dlab.worker.process import WorkerDied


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
    """Returns the operators that take any small shape, and the reason of each that does not load."""
    shipped, broken = [], {}
    for name in operators.names():
        try:
            operator = operators.find(name)
        except DefinitionError as error:
            broken[name] = str(error)
            continue
        if operator.bench_shapes and not isinstance(operator, Kernel):  # a Kernel may take only some shapes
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


FORMAT_VERSION = 1
_STEP_SECONDS = 300
_VARIABLES = ("ASCEND_HOME_PATH", cann.VISIBLE_CARDS, "TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "CXX")
_PROBE_BLOCKS, _PROBE_ELEMENTS = 2, 256  # for each block, as in probe.asc


def _probe_inputs(case: Case, rng: np.random.Generator) -> dict[str, Any]:
    return {"x": rng.normal(size=case.shape).astype("f4")}


def _probe_golden(x: Any) -> dict[str, Any]:
    return {"y": x + 1}


def _probe_launch(case: Case, config: Config) -> dict[str, Any]:
    return {"blocks": _PROBE_BLOCKS, "arguments": ["x", "y", 1.0]}


def _cases() -> Iterator[tuple[Operator, Case]]:
    """Yields the cases to try. The smallest `Kernel` goes first: if it fails, the fault is not in our kernels."""
    source = workspace.NATIVE / "runtime/probe.asc"
    probe = Kernel("card_probe", source, "probe", inputs=_probe_inputs, golden=_probe_golden, launch=_probe_launch)
    del loader.defined[probe.name]
    yield probe, probe.case((_PROBE_BLOCKS, _PROBE_ELEMENTS), "fp32")
    for operator in shipped_operators()[0]:
        if workspace.kernel_file(f"{operator.name}/ascend").is_dir():
            yield operator, operator.case(small_shape(operator))


def _try(kernel: BoundKernel) -> Iterator[dict[str, Any]]:
    """Takes the default configuration through each step, in a worker: a crash or a hang is one line of the report."""
    process = KernelProcess()
    config = kernel.tiler.default

    def call(step: Callable[..., Any], *arguments: Any) -> Any:
        return process.call(kernel, f"The step {step.__name__}", _STEP_SECONDS, step, *arguments)

    steps: dict[str, Callable[[], Any]] = {
        "open": lambda: call(Executor.prepare, 0),
        "build": lambda: call(Executor.build, config),
        "launch": lambda: call(Executor.launch, config),
        "check": lambda: {"max_units": call(Executor.judge, "")[0]},
        "profile": lambda: {"time_us": median(call(Executor.sample, [config], 3)[0]), "time_source": "measured"},
        "model": lambda: {"time_us": call(Executor.model, config), "time_source": "modelled"},
    }
    try:
        for name, step in steps.items():
            began = time.monotonic()
            try:
                outcome = {"passed": True, **(step() or {})}
            except (Bn3dlabError, WorkerDied, OSError, MemoryError) as error:
                outcome = {"passed": False, "reason": str(error)}
            seconds = round(time.monotonic() - began, 2)
            yield {"kernel": kernel.operator.name, "step": name, "seconds": seconds, **outcome}
            if not outcome["passed"]:
                return
    finally:
        process.close()


def _steps() -> Iterator[dict[str, Any]]:
    try:
        card = backends.select("npu")
    except Bn3dlabError as error:
        yield {"kernel": "", "step": "card", "passed": False, "reason": str(error)}
        return
    yield {"kernel": "", "step": "card", "passed": True, **card.identity()}
    for operator, case in _cases():
        try:
            kernel = BoundKernel(operator, case, card)
        except Bn3dlabError as error:
            yield {"kernel": operator.name, "step": "tiling", "passed": False, "reason": str(error)}
        else:
            yield from _try(kernel)


def _driver() -> str | None:
    try:
        return Path("/usr/local/Ascend/driver/version.info").read_text(errors="replace").split()[0]
    except (OSError, IndexError):
        return None


def examine_card(results: workspace.PathLike | None = None) -> dict[str, Any]:
    """Tries the card, and writes the report after each step, so that it survives the death of this process."""
    file = workspace.results_folder(results) / "card-report.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "host": f"{platform.system()} {platform.release()} {platform.machine()}",
        "versions": {**versions(), "cann": cann.release(), "driver": _driver()},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "passed": False,
        "steps": [],
    }

    def save() -> None:
        text, home = json.dumps(report, indent=1), json.dumps(str(Path.home()))[1:-1]
        file.write_text(text.replace(f"{home}/", "~/") + "\n")  # the file is for sending, and needs no user's name

    save()
    for step in _steps():
        report["steps"].append(step)
        save()
    report["passed"] = all(step["passed"] for step in report["steps"])
    save()
    return {**report, "file": str(file)}


def describe_card(report: dict[str, Any]) -> str:
    lines = []
    for step in report["steps"]:
        timed = f"{step['time_us']:.2f} µs ({step['time_source']})" if "time_us" in step else step.get("machine", "")
        outcome = f"ok {timed}" if step["passed"] else f"FAILED. {step['reason']}"
        lines.append(f"{step['kernel']} {step['step']}: {outcome}".strip())
    return "\n".join([*lines, f"Wrote {report['file']}. Please send it to us, whether it passed or not."])
