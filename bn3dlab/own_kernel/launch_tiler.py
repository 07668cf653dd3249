"""Launches plain AscendC by a plan, and makes that plan from what a `Kernel`'s `launch` function returns."""

import os
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bn3dlab.core.case import TENSOR_DTYPES, Case, Config
from bn3dlab.core.errors import DefinitionError, Infeasible, InputError, unknown, whole_number
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.operators.constants import AS_WRITTEN, Constants, Definition
from bn3dlab.operators.fingerprint import fingerprint
from bn3dlab.operators.loader import describe, place_of
from bn3dlab.operators.specs import require_known
from bn3dlab.operators.tiler import IDENTIFIER, Buffer, Knob, Space, Target, Tiler, Variant
from bn3dlab.own_kernel.arguments import WORKSPACE, Call, Struct, packed
from bn3dlab.own_kernel.declarations import Declarations, Entry, declared_name, scan
from bn3dlab.own_kernel.golden import GoldenOperator, identifier, mapping
from bn3dlab.toolchain import build
from bn3dlab.toolchain.overlay import Edits, overlaid
from bn3dlab.toolchain.source_lines import is_users
from bn3dlab.toolchain.templates import render

if TYPE_CHECKING:
    from bn3dlab.own_kernel import Kernel

_KEYS = ("blocks", "arguments", "entry", "workspace", "tiling_key", "defines", "struct")
_ENTRY = re.compile(r"((?:\w+::)*(\w+))\s*(?:<([\w\s:,<>.+*-]*)>)?")
_RAW_ADDRESS = re.compile(r"\b(GM_ADDR|uint8_t|char|void)\b")
_MOST_FIGURES = 32
_SHOWN_NAMES = 40
MOST_BLOCKS = 65535
SYSTEM_WORKSPACE_BYTES = 16 << 20  # which GetUserWorkspace skips


def c_type(dtype: str) -> str:
    return TENSOR_DTYPES[dtype].c_type if dtype in TENSOR_DTYPES else f"{dtype}_t"  # an absent tensor may be any


def _macro_text(value: Any) -> str:
    return str(int(value) if isinstance(value, bool) else value)


@dataclass(frozen=True)
class KernelFile:
    source: Path
    folders: Sequence[Path]  # of headers
    auto_sync: bool


@dataclass(frozen=True)
class Plan:
    """What to build and launch for one configuration."""

    source: Path  # defines the calls' entries
    calls: list[Call]
    defines: dict[str, str]
    workspace_bytes: int


class PlanTiler(Tiler):
    """Builds a user's AscendC with a launcher that is written for the calls of its `plan`."""

    exports_its_rule = False
    passes_all_outputs = True  # else an output that the kernel is never given is no mistake

    def __init__(self, operator: GoldenOperator, case: Case, target: Target, file: KernelFile) -> None:
        super().__init__(case, target)
        self._operator = operator
        self.file = file
        self.declarations = self._scan()
        self.knobs = {name: self._as_declared(knob) for name, knob in operator.knobs.items()}
        self.default = {name: knob.default for name, knob in self.knobs.items()}
        self._macro_knobs = [name for name, knob in self.knobs.items() if knob.define]
        if overridden := next(filter(self.declarations.sets, self._macro_knobs), None):
            raise DefinitionError(
                f"{file.source.name} sets {overridden} itself, so the knob {overridden} would change nothing. "
                f"Take that line out, or put it under #ifndef {overridden}."
            )

    @abstractmethod
    def plan(self, config: Config) -> Plan: ...

    @abstractmethod
    def _is_own_knob(self, name: str) -> bool:
        """Tells whether the tiling has a use for a knob in lower case, which then leaves a constant of its name."""

    @property
    def folder(self) -> Path:
        """The folder of the operator's own sources."""
        return self.file.source.parent

    @once_if_frozen
    def _constants(self) -> Constants:
        return Constants(filter(lambda path: is_users(str(path)), self.read_sources().paths), self.folder)

    @cached_property
    def constants(self) -> Constants:
        return self._constants()

    @cached_property
    def kernel_files(self) -> set[Path]:
        return {path.resolve() for path in self._kernel_sources().paths}

    def _as_declared(self, knob: Knob) -> Knob:
        """Makes a knob of op.py a constant if the source defines it, and a macro would not reach the kernel."""
        name = knob.name
        if "@" not in name:
            if self.declarations.asks_for(name) if knob.define else self._is_own_knob(name):
                return knob
            found = self.constants.by_name.get(name, [])
            if not found or (
                knob.define and self.declarations.mentions(name) and not self.kernel_files & {d.file for d in found}
            ):
                return knob
        constant = self.constant_knob(name)
        values = (constant.check(value) for value in knob.values if value != AS_WRITTEN)
        return replace(constant, values=tuple(dict.fromkeys([constant.default, *values])))

    def constant_knob(self, name: str) -> Knob:
        """Returns a knob whose own values are half and twice the source's."""
        if not (found := self.constants.find(name)):
            raise self._unknown(name)
        low, high = max(each.range[0] for each in found), min(each.range[1] for each in found)
        if (value := found[0].value) is None:
            return Knob(name, (AS_WRITTEN,), AS_WRITTEN, range=(low, high), definitions=found)
        others = (other for other in (value // 2, value * 2) if other and low <= other <= high)
        values = tuple(dict.fromkeys([value, *others]))
        return Knob(name, values, value, range=(min(low, value), max(high, value)), definitions=found)

    def _unknown(self, name: str) -> InputError:
        own = [other for other, found in self.constants.by_name.items() if any(map(self.constants.is_own, found))]
        own.sort(key=lambda other: -SequenceMatcher(None, name.lower(), other.lower()).ratio())
        return unknown("knob", name, [*getattr(self, "knobs", ()), *own[:_SHOWN_NAMES]])

    def knob(self, name: Any) -> Knob:
        return self.knobs[name] if isinstance(name, str) and name in self.knobs else self.constant_knob(str(name))

    def changes(self, config: Config) -> dict[Definition, int]:
        changes: dict[Definition, int] = {}
        for name, value in config.items():
            knob = self.knob(name)
            for definition in knob.definitions if value != knob.default else ():
                if changes.setdefault(definition, value) != value:
                    raise Infeasible(f"Two knobs give {definition.name} at {definition.place} different values.")
        return changes

    def _edits(self, config: Config, files: Collection[Path]) -> Edits:
        """Returns the edits that a configuration makes to these files, which are given by their real paths."""
        edited = self.constants.edited(self.changes(config))
        return {file: build.store(file.name, content) for file, content in edited.items() if file in files}

    def signature(self, config: Config) -> object:
        changes = self.changes(config).items()
        return super().signature(config), *sorted(
            (d.place, d.span, v) for d, v in changes if d.file in self.kernel_files
        )

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Lists the tensors on first use, since that may take a run of the golden."""
        return self._operator.buffers(self.case)

    @once_if_frozen
    def _scan(self) -> Declarations:
        # Only names and punctuation matter, so a comment may be in any encoding.
        return scan("\n".join(path.read_text(encoding="latin-1") for path in self._kernel_sources().paths))

    def declared_keys(self) -> set[int]:
        return self.declarations.tiling_keys()

    @once_if_frozen
    def _kernel_sources(self) -> build.Sources:
        return build.read_sources([self.file.source], *self.file.folders)

    def _knob_macros(self, config: Config) -> dict[str, str]:
        return {name: _macro_text(config[name]) for name in self._macro_knobs}

    def variant(self, config: Config) -> Variant:
        plan = self.plan(config)
        launcher = render("launcher.asc", source=plan.source, calls=plan.calls)
        source = build.store(f"{self.file.source.stem}.asc", os.fsencode(launcher))
        edits = self._edits(config, self.kernel_files) if self.changes(config) else {}
        return Variant(
            self.case,
            overlaid(source, self.file.folders, edits),
            plan.defines,
            b"",
            self.buffers,
            plan.workspace_bytes,
            folders=self.file.folders,
            auto_sync=self.file.auto_sync,
            finish=partial(packed, plan.calls, all_outputs=self.passes_all_outputs),
        )

    def distance(self, other: Case) -> float:
        sizes = (max(other.elements, 1), max(self.case.elements, 1))
        return 0 if other.shape == self.case.shape else (max(sizes) / min(sizes)) ** 2


class LaunchTiler(PlanTiler):
    """The tiler of a `Kernel`, whose tiling is what its `launch` function returns."""

    most_listed = 5000

    def __init__(self, operator: "Kernel", case: Case, target: Target) -> None:
        self._entry = operator.entry
        self._launch = operator.launch
        super().__init__(operator, case, target, operator.file)
        self._require_knobs_read()

    @once_if_frozen
    def _is_own_knob(self, name: str) -> bool:
        return not self.declarations.mentions(name) or repr(name) in fingerprint(self._launch)

    @once_if_frozen
    def read_sources(self) -> build.Sources:
        """Names the sources from the kernel's folder, so that a study survives a move of the whole."""
        sources = self._kernel_sources()
        digests = {
            os.path.relpath(name, self.file.source.parent) if os.path.isabs(name) else name: digest
            for name, digest in sources.digests.items()
        }
        return build.Sources(sources.paths, digests)

    def tiling(self, config: Config) -> Any:
        try:
            return self._launch(self.case, {name: value for name, value in config.items() if name in self.knobs})
        except ValueError as error:
            raise Infeasible(f"{self.case} does not fit {config}: {error}") from None
        except Exception as error:
            problem = f"launch of {self.case} with {config} raised {describe(error)}"
            raise DefinitionError(problem, *place_of(error)) from None

    def signature(self, config: Config) -> object:
        return fingerprint(super().signature(config))

    def require_a_fit(self) -> None:
        """Accepts every case: the knobs' first values are no rule, and others may fit where they do not."""

    def plan(self, config: Config) -> Plan:
        source = self.declarations
        macros = {"DTYPE": c_type(self.case.dtype)}
        macros |= {f"DTYPE_{buffer.name.upper()}": c_type(buffer.dtype) for buffer in self.buffers}
        macros |= self._knob_macros(config)
        given = self.tiling(config)
        launches = list(given) if isinstance(given, list | tuple) else [given]
        if not launches or not all(isinstance(launch, Mapping) for launch in launches):
            raise DefinitionError(f"launch must return a dict of blocks and arguments, or a list: {given!r:.80}.")
        try:
            defines = _defines(launches)
            calls = [_call(launch, self._entry, source, {**macros, **defines}) for launch in launches]
            workspace = max(whole_number(WORKSPACE, launch.get(WORKSPACE, 0), 0, 2**40) for launch in launches)
        except (DefinitionError, Infeasible):
            raise
        except InputError as error:
            raise DefinitionError(f"In what launch returns: {error}") from None
        if source.mentions("TILING_KEY_IS") and "TILING_KEY_VAR" not in defines:
            raise DefinitionError("The source asks TILING_KEY_IS, so launch must give a tiling_key.")
        if source.mentions("GetUserWorkspace"):
            workspace += SYSTEM_WORKSPACE_BYTES
        # A macro would break the declaration of a template parameter of its name, so that is passed as an argument.
        parameters = {declared_name(text) for each in source.entries.values() for text in each.template}
        used = {name: value for name, value in macros.items() if name not in parameters and not source.sets(name)}
        used = {name: value for name, value in used.items() if source.may_read(name)}
        return Plan(self.file.source, calls, used | defines, workspace)

    def describe(self, config: Config) -> dict[str, int]:
        plan = self.plan(config)
        figures = {"cores": plan.calls[0].blocks, "launches": len(plan.calls), "workspace_bytes": plan.workspace_bytes}
        if "TILING_KEY_VAR" in plan.defines:
            figures["tiling_key"] = int(plan.defines["TILING_KEY_VAR"])
        return figures

    def figures(self, config: Config) -> tuple[tuple[Any, ...], list[int]]:
        given = self.tiling(config)
        launches = [
            each for each in (given if isinstance(given, list | tuple) else [given]) if isinstance(each, Mapping)
        ]
        if any(isinstance(blocks := launch.get("blocks"), Integral) and int(blocks) < 1 for launch in launches):
            raise Infeasible(f"launch gives {self.case} no blocks.")
        key = launches[0].get("tiling_key") if launches else None
        built = [(launch.get("entry"), launch.get("defines")) for launch in launches]
        return (int(key) if isinstance(key, Integral) else None, repr(built)), list(_whole_numbers(launches))

    def _list(self, configs: Iterator[Config]) -> Space:
        legal, refused = list[Config](), list[Config]()
        for config in configs:
            (legal if self.allows(config) else refused).append(config)
        return Space(len(legal) + len(refused), legal, refused)

    @once_if_frozen
    def _require_knobs_read(self) -> None:
        """Refuses a knob that nothing reads, which would get the credit for noise, or hide a misspelling."""
        others = [self.default | {name: value} for name, knob in self.knobs.items() for value in knob.values[1:4]]
        configs, given = [], []
        for config in (self.default, *others):
            with suppress(Infeasible, DefinitionError):  # it is raised again if this configuration is used
                given.append(self.tiling(config))
                configs.append(config)
        named = fingerprint(self._launch)  # a branch that this case does not take may read a knob too
        for name, knob in self.knobs.items():
            in_source = self.declarations.may_read(name) or re.search(rf"<.*\b{name}\b", f"{self._entry}\n{given}")
            if _sets(given, name):
                problem = f"launch sets {name} in its defines, so the knob {name} would change nothing."
            elif knob.definitions or not configs or repr(name) in named or (knob.define and in_source):
                continue
            elif knob.define:
                problem = f"Nothing reads the knob {name}: neither {self.file.source.name} nor launch uses it."
            else:
                problem = f"Nothing reads the knob {name}: launch does not, and only a knob in capitals is a macro."
            if not any(self._reads(name, config) for config in configs):
                raise DefinitionError(problem)

    def _reads(self, knob: str, config: Config) -> bool:
        """Tells whether `launch` fails, or returns something else, when the knob is left out."""
        try:
            without = self.tiling({name: value for name, value in config.items() if name != knob})
        except InputError:
            return True
        return fingerprint(without) != fingerprint(self.tiling(config))


def _whole_numbers(given: Any) -> Iterator[int]:
    if isinstance(given, Mapping):
        given = list(given.values())
    elif isinstance(given, np.ndarray):
        given = given.ravel()[:_MOST_FIGURES].tolist()
    if isinstance(given, Integral):
        yield int(given)
    elif isinstance(given, list | tuple):
        yield from (number for each in given for number in _whole_numbers(each))


def _sets(given: Any, name: str) -> bool:
    """Tells whether the macro is among the `defines` of what `launch` returned."""
    if isinstance(given, list | tuple):
        return any(_sets(launch, name) for launch in given)
    return isinstance(given, Mapping) and isinstance(given.get("defines"), Mapping) and name in given["defines"]


def _defines(launches: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    defines: dict[str, str] = {}
    for launch in launches:
        require_known("key", launch, _KEYS)
        own = mapping("defines", launch.get("defines"))
        if "tiling_key" in launch:
            own["TILING_KEY_VAR"] = whole_number("tiling_key", launch["tiling_key"], 0, 2**64 - 1)
        for name, value in own.items():
            if not IDENTIFIER.fullmatch(str(name)) or "\n" in _macro_text(value):
                raise InputError(f"defines must map C identifiers to values of one line, not {name!r} to {value!r}.")
            if defines.setdefault(name, _macro_text(value)) != _macro_text(value):
                raise InputError(f"The launches are built together, so they must agree on {name}.")
    return defines


def _call(launch: Mapping[str, Any], entry: str | None, source: Declarations, macros: Mapping[str, str]) -> Call:
    entry = launch.get("entry", entry)
    arguments = launch.get("arguments")
    if not isinstance(arguments, list | tuple):
        raise InputError(f"arguments must be a list, in the order of the kernel's parameters, not {arguments!r:.60}.")
    blocks = whole_number("blocks", launch.get("blocks"), -(2**63))
    if not 1 <= blocks <= MOST_BLOCKS:
        raise Infeasible(f"blocks must be from 1 to {MOST_BLOCKS:,}, not {blocks}.")
    if not (isinstance(entry, str) and (parts := _ENTRY.fullmatch(entry.strip()))):
        raise DefinitionError(f"The entry must be a function's name, such as add or add<float>, not {entry!r}.")
    declared = source.entries.get(parts[2])
    # A macro may write the function, or paste its name together.
    if declared is None and not (
        re.search(r"#\s*define\b(.*\\\n)*.*__global__", source.code) and source.may_read(parts[2])
    ):
        raise DefinitionError(str(unknown("__global__ function in the source:", parts[2], source.entries)))
    name = declared.name if declared and parts[1] == parts[2] else parts[1]
    if parts[3] is not None:
        name += "<" + re.sub(r"\w+", lambda word: macros.get(word[0], word[0]), parts[3]) + ">"
    elif declared and declared.template:
        name += f"<{', '.join(_template_arguments(declared, arguments, macros))}>"
    parameters = declared.parameters if declared else []
    texts = parameters if len(parameters) == len(arguments) else [""] * len(arguments)
    structs = {
        index: _struct(value, texts[index], launch.get("struct"), source)
        for index, value in enumerate(arguments)
        if isinstance(value, Mapping)
    }
    return Call(name, blocks, arguments, structs, parameters)


def _template_arguments(entry: Entry, arguments: Sequence[Any], macros: Mapping[str, str]) -> list[str]:
    """Chooses a type from the first tensor declared with it, else the case's, and a value from its knob."""
    chosen = []
    for text in entry.template:
        name = declared_name(text)
        if name not in macros and text.startswith(("typename", "class")):
            pairs = zip(entry.parameters, arguments, strict=False)
            tensors = [given for own, given in pairs if isinstance(given, str) and re.search(rf"\b{name}\s*\*", own)]
            if tensors or "=" not in text:
                chosen.append(macros.get(f"DTYPE_{tensors[0].upper()}" if tensors else "", macros["DTYPE"]))
                continue
        if name not in macros and "=" not in text:
            raise DefinitionError(
                f"{entry.name} is a template, and nothing gives its parameter {name}. "
                f"Make that a knob in capitals, or write the entry as {entry.name}<...>."
            )
        chosen.append(macros.get(name, text.partition("=")[2].strip()))
    return chosen


def _paths(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        identifier("A struct's field", name)
        flat |= _paths(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _struct(fields: Mapping[str, Any], parameter: str, named: Any, source: Declarations) -> Struct:
    paths = _paths(fields)
    if not _RAW_ADDRESS.search(parameter):
        words = re.findall(r"\w+", parameter)
        own = [name for name in source.structs if name.rpartition("::")[2] in words]
        if len(own) == 1:
            _require_whole(own[0], fields, source)
        return Struct(None, paths)
    if named is None:  # GM_ADDR does not say which struct it is
        shared = {name: len(fields.keys() & members) for name, members in source.structs.items()}
        fitting = [name for name, count in shared.items() if count == max(shared.values()) > 0]
        # A kernel's class often has members with the names of its tiling's fields.
        cast = [name for name in fitting if source.reads_from_memory(name.rpartition("::")[2])]
        if len(cast or fitting) != 1:
            problem = f"{' and '.join(fitting)} fit alike" if fitting else "no struct of the source fits"
            raise DefinitionError(
                f"launch gives {declared_name(parameter)} the fields {', '.join(fields)}, and {problem}. "
                'Name the type, as "struct": "TilingData", or pass a numpy array.'
            )
        (named,) = cast or fitting
    if not (isinstance(named, str) and _ENTRY.fullmatch(named)):
        raise InputError(f"struct must be the name of a type, not {named!r}.")
    _require_whole(named, fields, source)
    return Struct(named, paths)


def _require_whole(struct: str, fields: Mapping[str, Any], source: Declarations) -> None:
    """Refuses to leave out a field, which would be 0. One that the source never reads may be padding."""
    members = source.structs.get(struct, {})
    if not fields.keys() <= members.keys():
        return  # the compiler knows better which of them exist
    for name, has_default in members.items():
        if not (name in fields or has_default) and re.search(rf"(\.|->)\s*{name}\b", source.code):
            raise DefinitionError(f"The kernel reads the field {name} of {struct}, which launch does not give.")
