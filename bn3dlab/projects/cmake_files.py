"""Has CMake evaluate a project's CMake files, with stand-ins for the vendor's functions, and reports their calls."""

import contextlib
import glob
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from bn3dlab import workspace
from bn3dlab.toolchain import build

UNKNOWN = "BN3DLAB_UNKNOWN_VALUE"
SECONDS = 20
_STAND_INS = workspace.NATIVE / "cmake/CMakeLists.txt"
_KERNEL_CALLS = ("add_kernel_sources", "npu_op_kernel_sources", "npu_op_kernel_options", "add_ops_compile_options")
_FOR_THE_HOST = re.compile(r"add_\w+_(sources|modules)")  # each of the vendor's repositories has its own
# The trace of an endless loop soon fills 32 MiB, which ends it.
_LIMITED = ("/bin/sh", "-c", 'ulimit -c 0; ulimit -f 65536; ulimit -v 2097152; exec "$@"', "cmake")
_ASSIGNED = re.compile(r"(?i)\b(?:set|option|list)\s*\(\s*(?:APPEND\s+)?(\w+)")
# What the vendor's builds set for a release.
_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_WITH_INSTALLED_DEPENDENCY_CANN_PKG": "ON",
    "BUILD_OPEN_PROJECT": "ON",
}
_SETTINGS |= {"ENABLE_TEST": "OFF", "BENCHMARK": "OFF", "BN3DLAB_OUTPUT": "0"}

Calls = list[tuple[str, list[str]]]


class Evaluation(msgspec.Struct):
    calls: Calls
    otherwise: Calls  # the calls if each of `unknowns` has the value UNKNOWN
    unknowns: list[str]  # values that come from outside the project's files
    problem: str  # why the calls may not be all
    read: dict[str, str]  # the state of each path that the calls depend on


def _state(path: str) -> str:
    if "*" in path:
        folder, pattern = path.split("*", 1)
        return build.digest(sorted(glob.glob(f"{glob.escape(folder)}*{pattern}")))
    return (
        build.digest_of(Path(path)) if os.path.isfile(path) and os.access(path, os.R_OK) else str(os.path.exists(path))
    )


def _text(files: Iterable[Path]) -> str:
    return "\n".join(re.sub(r"#.*", "", file.read_text(encoding="latin-1")) for file in files if file.is_file())


def _presets(folder: Path, chip: str) -> dict[str, str]:
    """Returns the variables of the default preset, with which a custom operator's build.sh configures."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        presets = json.loads((folder / "CMakePresets.json").read_bytes())["configurePresets"]
        listed = min(presets, key=lambda preset: preset["name"] != "default")["cacheVariables"]
        values = {name: str(given["value"] if isinstance(given, dict) else given) for name, given in listed.items()}
        if chip not in values.get("ASCEND_COMPUTE_UNIT", ""):
            values.pop("ASCEND_COMPUTE_UNIT", None)
        return {name: value.replace("${sourceDir}", str(folder)) for name, value in values.items() if value != "None"}
    return {}


def _run(variables: Mapping[str, object], environment: Mapping[str, str]) -> tuple[list[dict[str, Any]], str, str]:
    """Returns the project's commands as CMake ran them, what it printed, and its first error."""
    import cmake

    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    with tempfile.TemporaryDirectory() as scratch:
        (trace := Path(scratch, "trace")).touch()
        command: list[str | Path] = [*_LIMITED, program, "-S", _STAND_INS.parent, "-B", scratch]
        command.append(f"-DCMAKE_MAKE_PROGRAM={program}")
        command += ["--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}"]
        command += [f"-D{name}={value}" for name, value in variables.items()]
        try:
            done = subprocess.run(
                command, input=b"", capture_output=True, cwd=scratch, env=environment, timeout=SECONDS
            )
        except subprocess.TimeoutExpired:
            return [], "", "CMake did not come to an end"
        if done.returncode < 0:
            return [], "", "CMake did not come to an end"
        steps = [json.loads(line) for line in trace.read_text(errors="replace").split("\n")[1:-1]]
    printed = done.stderr.decode(errors="replace")
    error = " ".join(printed[max(printed.find("CMake Error"), 0) :].split("Call Stack")[0].split())[:300]
    theirs = [step for step in steps if not step["file"].startswith((scratch, cmake.CMAKE_DATA, str(_STAND_INS)))]
    return theirs, printed, error if done.returncode else ""


def _calls(steps: list[dict[str, Any]]) -> Calls:
    found = [(step["cmd"].lower(), ";".join(step["args"]).split(";")) for step in steps]
    return [(name, [*filter(None, words)]) for name, words in found if name in _KERNEL_CALLS]


def _evaluate(variables: dict[str, str], above: list[Path]) -> Evaluation:
    strangers: list[str] = []
    while True:
        steps, printed, problem = _run(variables | {"BN3DLAB_UNKNOWN": ";".join(strangers)}, {})
        stranger = re.search(r'Unknown CMake command "(\w+)"', printed)
        if not stranger or stranger[1] in strangers:
            break
        strangers.append(stranger[1])
    files = {Path(step["file"]) for step in steps}
    own, outer = _text(files), _text(above)
    if doubtful := [name for name in strangers if not _FOR_THE_HOST.fullmatch(name)]:
        problem = problem or f"the project's CMake files call {doubtful[0]}, and do not define it"
    if re.search("(?i)auto.sync", outer):
        problem = problem or "a CMakeLists.txt above the project names it"

    environment = dict.fromkeys(re.findall(r"ENV\{(\w+)\}", own), UNKNOWN)
    unset = set(re.findall(r"\$\{(?!CMAKE_|PROJECT_|ARG[CNV]|OP_DIR|OP_NAME)(\w+)\}", own)) - {*_ASSIGNED.findall(own)}
    unset = (unset | {*_ASSIGNED.findall(outer)} & {*re.findall(r"\w+", own)}) - variables.keys()
    unknowns = [*sorted(unset), *environment, *(["a program's output"] if "execute_process" in own.lower() else [])]
    others = steps
    if unknowns and not problem:
        changed = dict.fromkeys([*unset, "BN3DLAB_OUTPUT"], UNKNOWN) | {"BN3DLAB_UNKNOWN": ";".join(strangers)}
        others = _run(variables | changed, environment)[0]

    looking = [step for step in steps if step["cmd"].lower() in ("file", "if", "elseif", "include", "add_subdirectory")]
    words = {word for step in looking for word in step["args"] if re.search(r"[./*]", word)}
    paths = {*files, *(file.parent / word for file in files for word in words)}
    return Evaluation(
        _calls(steps), _calls(others), unknowns, problem, {str(path): _state(str(path)) for path in paths}
    )


def evaluate(folder: Path, root: Path, chip: str) -> Evaluation:
    """Evaluates the project's folder for a chip, or recalls the result. `root` is the top of its repository."""
    above = [parent / "CMakeLists.txt" for parent in folder.parents if parent.is_relative_to(root)]
    root = folder if root == folder.parent and not above[0].is_file() else root
    variables = _SETTINGS | {"ASCEND_COMPUTE_UNIT": chip} | _presets(folder, chip)
    variables |= {"BN3DLAB_PROJECT": str(folder), "BN3DLAB_ROOT": str(root)}
    files = [_STAND_INS, Path(__file__), *above, *folder.rglob("CMakeLists.txt"), *folder.rglob("*.cmake")]
    stored = (
        build.cache_folder() / "cmake" / build.digest([variables, {str(file): _state(str(file)) for file in files}])
    )
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        known = msgspec.json.decode(stored.read_bytes(), type=Evaluation)
        if all(_state(path) == state for path, state in known.read.items()):
            return known
    found = _evaluate(variables, above)
    if not found.problem:
        build.write(stored, json.dumps(msgspec.to_builtins(found)).encode())
    return found
