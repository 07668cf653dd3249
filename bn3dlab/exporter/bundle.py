"""The bundle that an export's templates render: a kernel's winners, variants, tensors, test cases and sources.

tiled.py builds it for a kernel with a tiling.h, and plain.py for a `Kernel`. cmake.py and ops_nn.py render it.
"""

import json
import math
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bn3dlab import emulator
from bn3dlab.backends.bound import BoundKernel
from bn3dlab.checks.one_case import check
from bn3dlab.core.case import TENSOR_DTYPES, Case, Config, config_text, shape_text
from bn3dlab.core.journal import outcome_of
from bn3dlab.operators import Operator, Spec
from bn3dlab.worker.limits import Limits

Files = dict[str, str | bytes]
_INCLUDE = re.compile(r'(?m)^([ \t]*#[ \t]*include[ \t]*)(["<]([^">\n]+)[">])')


@dataclass(frozen=True)
class Winner:
    kernel: BoundKernel  # on sim, whichever back end it was tuned on: exporting needs no card
    config: Config
    time_us: float
    time_source: Literal["measured", "modelled"]
    study: str

    @property
    def case(self) -> Case:
        return self.kernel.case

    @property
    def chip(self) -> str:
        return str(self.kernel.backend.chip)

    @property
    def label(self) -> str:
        return Run(self.case).label

    @property
    def knobs(self) -> str:
        return config_text(self.config)

    @property
    def auto_sync(self) -> bool:
        return self.kernel.tiler.variant(self.config).auto_sync


def check_on_sim(operator: Operator, case: Case, chip: str | None, config: Config | str, **keywords: Any) -> Any:
    """Returns the report of `check`, whether or not it passes."""
    keywords |= {**case.to_dict(), "operator": operator, "backend": "sim", "chip": chip, "config": config}
    return outcome_of(check, **keywords, progress=False)


def emulate_flags(winners: Sequence[Winner]) -> str:
    """Returns the flags with which `emulate` runs the self-check of a project."""
    seconds = round(Limits.of(sum(winner.case.elements for winner in winners)).seconds)
    flags = f"--chip {winners[0].chip}" + ("" if winners[0].auto_sync else " --no-auto-sync")
    return flags + (f" --time-limit {seconds}" if seconds > emulator.Limits.time_s else "")


@dataclass(frozen=True)
class Run:
    """A case that the export's own tests run: with its winners, or else by the default rule."""

    case: Case
    winners: Sequence[Winner] = ()  # at most one for each chip
    chips: Sequence[str] = ()  # that a case file enables it on

    def name(self, number: int) -> str:
        kind = "tuned" if self.winners else "rule"
        return f"{kind}_{number}_{shape_text(self.case.shape)}_{self.case.dtype}_{self.case.layout}"

    @property
    def label(self) -> str:
        return f"{shape_text(self.case.shape)} {self.case.dtype} {self.case.layout}"


@dataclass(frozen=True)
class Bundle:
    kind: Literal["tiled", "plain"]  # the folder of the templates that differ by the kind of kernel
    runs: list[Run]
    files: Files  # ready as they are, by their paths in the export
    variants: Sequence[Any] = ()  # the builds of the kernel
    fields: dict[str, Any] = field(default_factory=dict)  # all else that the templates of this kind read


def tensor_format(case: Case, spec: Spec) -> str:
    """Returns the vendor's format of a tensor: the case's layout for one of its shape, else ND."""
    return case.layout if spec.shape == case.shape else "ND"


def describe_tensors(operator: Operator, cases: Sequence[Case]) -> dict[str, Any]:
    """Returns the OpDef's lists, with a column for each set of dtypes and layout. An empty input is optional."""
    sides = [(operator.input_specs(case), operator.output_specs(case)) for case in cases]
    columns: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for case, (inputs, outputs) in zip(cases, sides, strict=True):
        specs = [*inputs.values(), *outputs.values()]
        column = [(TENSOR_DTYPES[spec.dtype].ge_name, tensor_format(case, spec)) for spec in specs]
        columns.setdefault((case.layout, *(dtype for dtype, _ in column)), column)
    names = [*sides[0][0], *sides[0][1]]
    count = len(sides[0][0])
    tensors = []
    for n, name in enumerate(names):
        dtypes, formats = zip(*(column[n] for column in columns.values()), strict=True)
        optional = n < count and any(not inputs[name].nbytes for inputs, _ in sides)
        tensors.append({"name": name, "dtypes": dtypes, "formats": formats, "optional": optional})
    by_dtypes = {key[1:]: number for number, key in reversed([*enumerate(columns)])}
    return {
        "inputs": tensors[:count],
        "outputs": tensors[count:],
        "dtype_columns": sorted(by_dtypes.values()),
        "parameters": [f"{name}_out" if name in names[:n] else name for n, name in enumerate(names)],
    }


def c_literal(value: Any) -> str:
    """Returns a number, a bool or a string as C++ source."""
    if isinstance(value, float) and not math.isfinite(value):
        return '__builtin_nanf("")' if math.isnan(value) else "-" * (value < 0) + "__builtin_inff()"
    return json.dumps(value, ensure_ascii=False) + "f" * isinstance(value, float)


def read_text(path: Path) -> str:
    """Reads a source file so that a comment in another encoding keeps its bytes."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def relocated(path: Path, names: Mapping[Path, str], folders: Sequence[Path]) -> tuple[str, list[str]]:
    """Returns a source's text, with each include of a file in `names` made relative, and its other includes."""
    others = []

    def relative(include: re.Match[str]) -> str:
        for base in (path.parent, *folders):
            if target := names.get(Path(os.path.normpath(base / include[3]))):
                return f'{include[1]}"{posixpath.relpath(target, posixpath.dirname(names[path]) or ".")}"'
        others.append(include[2])
        return include[0]

    return _INCLUDE.sub(relative, read_text(path)), others
