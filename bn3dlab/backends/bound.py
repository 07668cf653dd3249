"""One operator's kernel, bound to one case and one back end."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from bn3dlab.backends.base import Backend, Launch
from bn3dlab.core.case import Arrays, Case, Config
from bn3dlab.core.errors import Infeasible
from bn3dlab.emulator import CompilerWarning, Finding
from bn3dlab.operators import Operator
from bn3dlab.toolchain.build import cache_folder
from bn3dlab.toolchain.source_lines import Place, is_users


class BoundKernel:
    def __init__(self, operator: Operator, case: Case, backend: Backend, notes: Sequence[str] = ()) -> None:
        if not operator.supports(case):
            raise Infeasible(f"The definition of {operator.name} does not support {case}.")
        self.operator, self.case, self.backend = operator, case, backend
        self.tiler = operator.tiler(case, backend)
        # For the user, such as why this back end was chosen.
        self.notes = [*dict.fromkeys([*notes, *backend.notes(), *self.tiler.notes])]
        self.sources = self.tiler.read_sources()

    @property
    def paths(self) -> list[Path]:
        """The files whose edit may change a launch."""
        return [*self.sources.paths, *(self.operator.home.files if self.operator.home else ())]

    @cached_property
    def digests(self) -> dict[str, str]:
        return dict(sorted((self.sources.digests | self.backend.runtime_digests() | self.operator.digests()).items()))

    def entry(self) -> Place:
        files = [path for path in self.paths if is_users(str(path)) and path.is_file()]
        texts = {str(path): path.read_text(encoding="latin-1") for path in files if path.suffix != ".py"}
        entries = {file: re.search(r"__global__|bn3dlab_(launch|run)\b", text) for file, text in texts.items()}
        places = [(file, texts[file].count("\n", 0, found.start()) + 1) for file, found in entries.items() if found]
        return min(places, key=lambda place: (place[0].endswith(".h"), place), default=("", 0))

    def at_entry(self, finding: Finding) -> Finding:
        """Moves a finding of the whole launch, such as a division by zero, from our launcher to the kernel's entry."""
        if not (finding.file.startswith(f"{cache_folder()}/") and (entry := self.entry())[1]):
            return finding
        message = finding.message.replace(f"{finding.file}:{finding.line}", f"{entry[0]}:{entry[1]}")
        return Finding(finding.kind, *entry, message)

    def identity(self) -> dict[str, Any]:
        """Returns all that shapes this kernel's times and verdicts, beside the case and the configuration."""
        return {"backend": self.backend.name, **self.backend.identity(), "sources": self.digests}

    def launcher(self, config: Config) -> Launch:
        return self.backend.launcher(self.tiler.variant(config))

    def warnings(self, config: Config) -> list[CompilerWarning]:
        return self.backend.warnings(self.tiler.variant(config))

    def blank(self, inputs: Arrays, outputs: Arrays) -> None:
        self.operator.blank(self.case, inputs, outputs)
        for name, value in self.tiler.initial.items():
            outputs[name].fill(value)

    def run(self, launch: Launch, inputs: Arrays, outputs: Arrays) -> None:
        """Launches once for a verdict, so that no output keeps a right value from an earlier launch."""
        self.blank(inputs, outputs)
        self.backend.run(launch, [*inputs.values(), *outputs.values()])
