"""Plants a known fault in a copy of an AscendC kernel, and shows what the workspace makes of it."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import operators, workspace
from bn3dlab.bottleneck.tracer import Trace, trace
from bn3dlab.core.errors import BuildError, Infeasible, InputError, unknown
from bn3dlab.core.files import write_atomically
from bn3dlab.core.journal import expecting_faults
from bn3dlab.toolchain.build import cache_folder, digest


@dataclass(frozen=True)
class Planted:
    diff: str
    caught_by: list[str]  # the findings' kinds, or "build" or "refusal"
    messages: list[str]  # the first of each kind
    trace: Trace | None  # None if it did not get as far as a run

    def __repr__(self) -> str:
        return "\n".join([self.diff, *(self.messages or ["No finding."])]).lstrip("\n")


def _locate(operator: Any) -> tuple[str, Path, Path]:
    """Returns the operator's name, the kernels/ folder with its faults.toml, and that file. None means ours."""
    roots = [workspace.SHIPPED / "kernels"] if operator is None else workspace.roots("kernels")
    pattern = "*" if operator is None else operators.find(operator).name
    for root in roots:
        for file in sorted(root.glob(f"{pattern}/**/faults.toml")):
            return file.relative_to(root).parts[0], root, file
    raise InputError(f"{pattern} has no faults to plant.")


def catalogue(operator: Any = None) -> dict[str, dict[str, Any]]:
    """Returns the faults that can be planted, by name."""
    return dict(workspace.read_toml(_locate(operator)[2], 1)["faults"])


def _edited(files: dict[str, str], edits: list[list[str]]) -> dict[str, str]:
    files = dict(files)
    for name, old, new in edits:
        if files[name].count(old) != 1:
            raise InputError(f"{name} no longer has exactly one {old.strip()!r}. Bring faults.toml up to date.")
        files[name] = files[name].replace(old, new)
    return files


def _copy(name: str, operator: Any, sound: bool) -> tuple[Path, Path, str]:
    """Writes the faulty kernel or its sound twin. Returns its workspace, its folder there, and how the two differ."""
    faults = catalogue(operator)
    _, kernels, listing = _locate(operator)
    if name not in faults:
        raise unknown("fault", name, faults)
    source = listing.parent
    paths = [path for path in source.rglob("*") if path.is_file()]
    original = {path.relative_to(source).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    twin = _edited(original, faults[name].get("harness", []))
    files = twin if sound else _edited(twin, faults[name]["edits"])
    # Named after its content, so that its builds stay cached.
    root = cache_folder() / "planted" / digest(files)
    folder = root / "kernels" / source.relative_to(kernels)
    for file, text in files.items():
        write_atomically(folder / file, text.encode())
    changes = (difflib.unified_diff(twin[f].splitlines(), files[f].splitlines(), f, f, n=0, lineterm="") for f in files)
    return root, folder, "\n".join(line for lines in changes for line in lines if not line.startswith("+++"))


def _short_paths(message: str, folder: Path) -> str:
    message = message.replace(f"{folder}/", "")
    message = message.replace(f"{workspace.SHIPPED}/kernels/", "").replace(f"{workspace.NATIVE}/", "")
    return re.sub(r"\w+/\.\./", "", message)


def plant(name: str, operator: Any = None, *, sound: bool = False, **changes: Any) -> Planted:
    """Emulates the fault's case, or with `sound` its twin. `changes` replace its arguments of `trace`."""
    root, folder, diff = _copy(name, operator, sound)
    arguments = {"values": True, "config": {}, **catalogue(operator)[name]["trace"], **changes}
    operator = _locate(operator)[0]
    with workspace.using(root), expecting_faults():
        try:
            run = trace(operator, **arguments)
        except (BuildError, Infeasible) as error:
            message = _short_paths(str(error).splitlines()[0], folder)
            return Planted(diff, ["build" if isinstance(error, BuildError) else "refusal"], [message], None)
    first: dict[str, str] = {}
    for finding in run.findings:
        first.setdefault(finding.kind, _short_paths(str(finding), folder))
    return Planted(diff, list(first), list(first.values()), run)
