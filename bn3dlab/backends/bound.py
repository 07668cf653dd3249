"""One operator's kernel, bound to one case and one back end."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from bn3dlab.backends.base import Backend, Launch
from bn3dlab.core.case import Arrays, Case, Config
from bn3dlab.core.errors import Infeasible
from bn3dlab.emulator import CompilerWarning
from bn3dlab.operators import Operator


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
