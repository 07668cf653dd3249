"""Plants a known fault in a copy of a shipped AscendC kernel, and shows what the workspace makes of it."""

import difflib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bn3dlab import operators
from bn3dlab.api.tracing import Trace, trace
from bn3dlab.core import workspace
from bn3dlab.core.errors import BuildError, Infeasible, InputError, unknown
from bn3dlab.toolchain.build import cache_folder, digest

_OPERATOR = "norm_multiply_dropout_backward"


@dataclass(frozen=True)
class Planted:
    diff: str
    caught_by: list[str]  # the findings' kinds, or "build" or "refusal"
    messages: list[str]  # the first of each kind
    trace: Trace | None  # None if it did not get as far as a run

    def __repr__(self) -> str:
        return "\n".join([*[self.diff] * bool(self.diff), *(self.messages or ["No finding."])])


def catalogue(operator: Any = _OPERATOR) -> dict[str, dict[str, Any]]:
    file = _folder(operator) / "faults.toml"
    if not file.is_file():
        raise InputError(f"{operators.find(operator).name} has no faults to plant.")
    return dict(workspace.read_toml(file, 1)["faults"])


def _folder(operator: Any) -> Path:
    return workspace.SHIPPED / "kernels" / operators.find(operator).name / "ascend"


def _edited(files: dict[str, str], edits: list[list[str]]) -> dict[str, str]:
    files = dict(files)
    for name, old, new in edits:
        if files[name].count(old) != 1:
            raise InputError(f"{name} no longer has exactly one {old.strip()!r}. Bring faults.toml up to date.")
        files[name] = files[name].replace(old, new)
    return files


def _copy(name: str, operator: Any, sound: bool) -> tuple[Path, str]:
    """A workspace with the faulty kernel or its sound twin, and the difference between the two."""
    faults, source = catalogue(operator), _folder(operator)
    if name not in faults:
        raise unknown("fault", name, faults)
    shipped = {path.name: path.read_text(encoding="utf-8") for path in source.iterdir() if path.is_file()}
    twin = _edited(shipped, faults[name].get("harness", []))
    files = twin if sound else _edited(twin, faults[name]["edits"])
    # Named after its content, so that its builds stay cached.
    root, inner = cache_folder() / "planted" / digest(files), source.relative_to(workspace.SHIPPED)
    (root / inner).mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=root, delete=False) as stream:
            stream.write(text)
        Path(stream.name).replace(root / inner / file)
    changes = (difflib.unified_diff(twin[f].splitlines(), files[f].splitlines(), f, f, n=0, lineterm="") for f in files)
    return root, "\n".join(line for lines in changes for line in lines if not line.startswith("+++"))


def plant(name: str, operator: Any = _OPERATOR, *, sound: bool = False, **changes: Any) -> Planted:
    """Emulates the fault's case, or with `sound` its twin. `changes` replace its arguments of `trace`."""
    root, diff = _copy(name, operator, sound)
    folder = root / _folder(operator).relative_to(workspace.SHIPPED)
    with workspace.using(root):
        try:
            run = trace(operator, **{"values": True, "config": {}, **catalogue(operator)[name]["trace"], **changes})
        except (BuildError, Infeasible) as error:
            message = str(error).splitlines()[0].replace(f"{folder}/", "")
            return Planted(diff, ["build" if isinstance(error, BuildError) else "refusal"], [message], None)
    first: dict[str, str] = {}
    for finding in run.findings:
        first.setdefault(finding.kind, str(finding).replace(f"{folder}/", ""))
    return Planted(diff, list(first), list(first.values()), run)
