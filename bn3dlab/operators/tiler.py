"""Defines `Tiler`, which turns a case and a configuration of knobs into the variant that runs it."""

import ctypes
import itertools
import math
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bn3dlab.core.case import Case, Config
from bn3dlab.core.errors import BuildError, Infeasible, InputError, InputTypeError, unknown, whole_number
from bn3dlab.operators.constants import Definition
from bn3dlab.toolchain.build import Sources

ANY_WHOLE_NUMBER = (-(2**63), 2**63 - 1)
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
SOURCES_CHANGED = (
    "The kernel's sources changed during the sweep, so it stopped. "
    "The finished trials are kept with the old sources; the same command starts on the new ones."
)


def pack(numbers: Iterable[int]) -> bytes:
    values = list(numbers)
    return struct.pack(f"{len(values)}q", *values)


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Any, ...]  # those that a search tries
    default: Any
    define: str | None = None  # the macro of a compile-time knob
    range: tuple[int, int] | None = None  # those that a caller may pass, if more than `values`
    modelled: bool = True  # False if the cost model cannot see its effect
    definitions: Sequence[Definition] = field(default=(), kw_only=True)  # which it moves, if it is a constant

    def check(self, value: Any) -> Any:
        if all(type(each) is int for each in self.values) or (self.definitions and value != self.default):
            value = whole_number(f"The knob {self.name}", value, *(self.range or ANY_WHOLE_NUMBER))
        if self.range:
            return value
        if value not in self.values:
            raise InputError(f"The knob {self.name} must be one of {list(self.values)}, not {value!r}.")
        return self.values[self.values.index(value)]


@dataclass(frozen=True)
class Buffer:
    name: str
    nbytes: int
    dtype: str
    is_output: bool = False
    in_place: bool = False  # an output that starts with the content of the input of its name, or an initial value
    nibbles: int = 0  # its elements, if they have 4 bits. The caller holds one in each byte, and the kernel gets two.


@dataclass(frozen=True)
class Variant:
    """A source file and its defines, with all that a launch needs but the tensors."""

    case: Case
    source: Path
    defines: Mapping[str, str]
    tiling: bytes
    buffers: Sequence[Buffer]
    workspace_bytes: int = 0  # of GM, which an Ascend back end allocates and passes after the outputs
    constants: bytes = b""  # which it copies to GM and passes after the workspace
    folders: Sequence[Path] = ()  # of headers
    auto_sync: bool = True
    options: Sequence[str] = ()  # further ones, for the vendor's compiler alone
    # Only the compiler knows the types of a plain kernel's parameters, so its arguments are packed after the build.
    finish: Callable[["Variant", ctypes.CDLL], "Variant"] = lambda variant, library: variant
    pointers: Sequence[tuple[int, int]] = ()  # where the constants hold a buffer's address, and which buffer's

    def constants_for(self, addresses: Sequence[int]) -> bytearray:
        content = bytearray(self.constants)
        for offset, buffer in self.pointers:
            struct.pack_into("Q", content, offset, addresses[buffer])
        return content

    @property
    def scalars(self) -> bytes:
        return struct.pack(f"{len(self.case.scalars)}d", *self.case.scalars)

    def entry(self, library: object, name: str) -> Any:
        if not hasattr(library, name):
            raise BuildError(f"{self.source} must export {name}; see runtime/abi.h.")
        return getattr(library, name)


@dataclass(frozen=True)
class Space:
    """The configurations of a search. Both lists are empty if there are too many to list."""

    size: int
    legal: list[Config] = field(default_factory=list)
    refused: list[Config] = field(default_factory=list)  # tried last, so that a sweep records their reasons


class Target:
    """What a tiling may know of the machine that it is for."""

    name: str  # of the back end
    time_source: str  # "measured" or "modelled"
    folder: str  # under kernels/<operator>/
    source: str  # the kernel's file in that folder
    cores: int
    cache_bytes: int
    chip: str | None = None
    ub_bytes = 0
    arch = 0  # the chip's __NPU_ARCH__


class Tiler(ABC):
    knobs: Mapping[str, Knob]
    default: Config
    baseline: Config | None = None  # a named configuration that every sweep reports beside its winner
    baseline_label = ""
    most_listed: int
    # Is the tiling a C++ function, so that an export serves the shapes that are not tuned by its default rule?
    exports_its_rule: bool
    ships_its_default = False  # no winner reaches the user's own build, so the default is what `check` must judge
    initial: Mapping[str, float] = {}  # what the runtime fills an output with before the launch
    notes: Sequence[str] = ()  # what a verdict must say of how the kernel was built

    def __init__(self, case: Case, target: Target) -> None:
        self.case, self.target = case, target

    def __repr__(self) -> str:
        return f"Tiler of {self.case.operator} for {self.target.name} {self.target.chip}"

    @abstractmethod
    def read_sources(self) -> Sources: ...

    @abstractmethod
    def tiling(self, config: Config) -> Any:
        """Returns the tiling of a configuration, or raises Infeasible with the reason."""

    @abstractmethod
    def variant(self, config: Config) -> Variant: ...

    @abstractmethod
    def describe(self, config: Config) -> dict[str, int]:
        """Returns the figures of a tiling, by name."""

    def figures(self, config: Config) -> tuple[tuple[Any, ...], list[int]]:
        """Returns what selects the build, with the tiling key first, and the tiling's whole numbers."""
        described = self.describe(config)
        macros = (config[name] for name, knob in self.knobs.items() if knob.define)
        return (described.get("tiling_key"), *macros), list(described.values())

    def knob(self, name: Any) -> Knob:
        """Returns the knob of that name, which need not be among `knobs` if it is a constant of the source."""
        if not isinstance(name, str) or name not in self.knobs:
            raise unknown("knob", name, self.knobs)
        return self.knobs[name]

    def changes(self, config: Config) -> dict[Definition, int]:
        """Returns the constants of the source to which a configuration gives other values."""
        return {}

    def declared_keys(self) -> set[int]:
        """Returns the tiling keys for which the kernel has a branch."""
        return set()

    @abstractmethod
    def distance(self, other: Case) -> float:
        """Returns how far another case is from this one: 0 for the same shape, and at least 1 for another."""

    def _list(self, configs: Iterator[Config]) -> Space:
        """Lists one configuration for each variant and tiling, which pins a knob with no effect to its default."""
        distinct: dict[object, Config] = {}
        for config in itertools.chain(self.named, configs):
            try:
                distinct.setdefault(self.signature(config), config)
            except Infeasible:
                continue
        if not distinct:
            self.tiling(self.default)  # raises, with the reason
        return Space(len(distinct), list(distinct.values()))

    @property
    def named(self) -> list[Config]:
        return [self.default] if self.baseline is None else [self.default, self.baseline]

    @property
    def values(self) -> dict[str, list[Any]]:
        """Lists what a search tries, the default first. The two rules may choose values that no knob lists."""
        return {name: list(dict.fromkeys([*(c[name] for c in self.named), *self.listed(name)])) for name in self.knobs}

    def listed(self, name: str) -> Sequence[Any]:
        knob = self.knobs[name]
        return knob.values if knob.modelled or self.target.time_source == "measured" else ()

    def space(self) -> Space:
        values = self.values
        count = math.prod(map(len, values.values()))
        if count > self.most_listed:
            return Space(count)
        return self._list(dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))

    def require_a_fit(self) -> None:
        """Raises Infeasible if the kernel is known not to take the case."""
        self.tiling(self.default)

    def signature(self, config: Config) -> object:
        """Returns a value that is equal for two configurations with the same variant and the same tiling."""
        return self.tiling(config), *(config[name] for name, knob in self.knobs.items() if knob.define)

    def allows(self, config: Config) -> bool:
        try:
            self.tiling(config)
        except Infeasible:
            return False
        return True

    def complete(self, config: Mapping[str, Any] | str | None) -> Config:
        """Checks the given knobs, and takes the others, and those that are None, from the default rule."""
        if isinstance(config, str):
            named = dict(zip(("default", "baseline"), self.named, strict=False))
            if config not in named:
                raise unknown(f"name of a config on {self.target.name}:", config, named)
            return dict(named[config])
        if config is not None and not isinstance(config, Mapping):
            raise InputTypeError(f"config must be a mapping of knobs to their values, not {config!r}.")
        complete = dict(self.default)
        for name, value in (config or {}).items():
            knob = self.knob(name)
            if value is not None:
                complete[name] = knob.check(value)
        return complete
