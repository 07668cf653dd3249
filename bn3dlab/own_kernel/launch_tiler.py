"""The tiler of a plain AscendC file, whose tiling is the definition's `launch` function."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import DefinitionError, Infeasible
from bn3dlab.operators.fingerprint import fingerprint
from bn3dlab.operators.knobs import Knob
from bn3dlab.operators.loader import describe
from bn3dlab.operators.tiler import Buffer, Space, Target, Tiler, Variant
from bn3dlab.own_kernel import arguments, declarations, launches
from bn3dlab.toolchain import build
from bn3dlab.toolchain.templates import render

_C_TYPES = {"fp32": "float", "fp16": "half", "bf16": "bfloat16_t", "float64": "double", "bool": "bool"}


def c_type(dtype: str) -> str:
    return _C_TYPES.get(dtype, f"{dtype}_t")


@dataclass(frozen=True)
class Program:
    source: Path
    entry: str | None
    launch: Callable[[Case, Config], Any]
    knobs: Mapping[str, Knob]
    folders: Sequence[Path]
    auto_sync: bool


class _WatchedConfig(dict[str, Any]):
    """Notes the knobs that `launch` looks at."""

    def __init__(self, config: Config, seen: set[str]) -> None:
        super().__init__(config)
        self._seen = seen

    def __getitem__(self, name: str) -> Any:
        self._seen.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # with this overridden, ** and dict() go through __getitem__
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()


class LaunchTiler(Tiler):
    most_listed = 5000
    exports_its_rule = False

    def __init__(self, case: Case, target: Target, program: Program, buffers: Callable[[], list[Buffer]]) -> None:
        super().__init__(case, target)
        self.program, self.knobs, self._make_buffers = program, program.knobs, buffers
        self.default = {name: knob.default for name, knob in self.knobs.items()}
        # Only names and punctuation matter, so a comment may be in any encoding.
        texts = (path.read_text(encoding="latin-1") for path in self.read_sources().paths)
        self.declarations = declarations.scan("\n".join(texts))
        self._require_knobs_read()

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Late, since it takes a run of the golden."""
        return self._make_buffers()

    def read_sources(self) -> build.Sources:
        """Named from the source's folder, so that a study survives a move of the whole."""
        source = self.program.source
        sources = build.read_sources([source], *self.program.folders)
        digests = {
            os.path.relpath(name, source.parent) if os.path.isabs(name) else name: digest
            for name, digest in sources.digests.items()
        }
        return build.Sources(sources.paths, digests)

    def tiling(self, config: Config) -> Any:
        try:
            return self.program.launch(self.case, config.copy() if type(config) is dict else config)
        except ValueError as error:
            raise Infeasible(f"{self.case} does not fit {config}: {error}") from None
        except Exception as error:
            raise DefinitionError(f"launch of {self.case} with {config} raised {describe(error)}") from None

    def signature(self, config: Config) -> object:
        return fingerprint(super().signature(config))

    def require_a_fit(self) -> None:
        """The first values of the knobs are no rule: others may fit where they do not."""

    def plan(self, config: Config) -> launches.Plan:
        macros = {"DTYPE": c_type(self.case.dtype)}
        macros |= {f"DTYPE_{buffer.name.upper()}": c_type(buffer.dtype) for buffer in self.buffers}
        macros |= {name: launches.macro_text(config[name]) for name, knob in self.knobs.items() if knob.define}
        return launches.read(self.tiling(config), self.program.entry, self.declarations, macros)

    def variant(self, config: Config) -> Variant:
        plan, program = self.plan(config), self.program
        launcher = render("launcher.asc", source=program.source, calls=plan.calls)
        return Variant(
            self.case,
            build.store(f"{program.source.stem}.asc", os.fsencode(launcher)),
            plan.defines,
            b"",
            self.buffers,
            plan.workspace_bytes,
            folders=program.folders,
            auto_sync=program.auto_sync,
            finish=partial(arguments.packed, plan.calls),
        )

    def describe(self, config: Config) -> dict[str, int]:
        plan = self.plan(config)
        figures = {"cores": plan.calls[0].blocks, "launches": len(plan.calls), "workspace_bytes": plan.workspace_bytes}
        if "TILING_KEY_VAR" in plan.defines:
            figures["tiling_key"] = int(plan.defines["TILING_KEY_VAR"])
        return figures

    def distance(self, other: Case) -> float:
        sizes = (other.elements, self.case.elements)
        return 0 if other.shape == self.case.shape else (max(sizes) / min(sizes)) ** 2

    def _list(self, configs: Iterator[Config]) -> Space:
        legal, refused = list[Config](), list[Config]()
        for config in configs:
            (legal if self.allows(config) else refused).append(config)
        return Space(len(legal) + len(refused), legal, refused)

    def _require_knobs_read(self) -> None:
        """A knob that nothing reads would get the credit for noise, or hide a misspelling."""
        source, seen, given = self.declarations, set[str](), []
        others = [{name: value} for name, knob in self.knobs.items() for value in knob.values[1:4]]
        for change in [{}, *others]:
            try:
                given.append(self.tiling(_WatchedConfig(self.default | change, seen)))
            except Infeasible:
                continue
        # A branch that this case does not take may read it too.
        named = fingerprint(self.program.launch)
        for name, knob in self.knobs.items():
            if knob.define and source.sets(name):
                raise DefinitionError(
                    f"{self.program.source.name} sets {name} itself, so the knob {name} would change nothing. "
                    f"Take that line out, or put it under #ifndef {name}."
                )
            if name not in seen and launches.sets(given, name):
                raise DefinitionError(f"launch sets {name} in its defines, so the knob {name} would change nothing.")
            in_source = source.may_read(name) or re.search(rf"<.*\b{name}\b", f"{self.program.entry}\n{given}")
            if given and not (name in seen or repr(name) in named or (knob.define and in_source)):
                reader = f"{self.program.source.name} never uses it, and launch" if knob.define else "launch"
                hint = "" if knob.define else " Only a knob in capitals reaches the source, as a macro."
                raise DefinitionError(f"Nothing reads the knob {name}: {reader} never looks at config[{name!r}].{hint}")
