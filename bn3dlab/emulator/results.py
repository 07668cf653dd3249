"""What the emulator reports, under the keys that its runtime writes. Every time here is modelled."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from bn3dlab.core.case import Array
from bn3dlab.emulator.chips import doubt, interval_text
from bn3dlab.emulator.process import Ending
from bn3dlab.toolchain import build
from bn3dlab.toolchain.source_lines import Place, users_places

SCALAR_READS = ("GetValue", "Pointer read")
SIMT_COST = "The cost of SIMT threads is rough: few published times stand behind it, and none for atomics."
# The place of an access through a raw pointer: a library of the cache, and an offset in it.
_CODE = re.compile(r'@([0-9a-f]{16}/[0-9a-f]{16}\.so)(:|","line":)(\d+)')


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.kind}: {self.message}"


@dataclass(frozen=True)
class RunWarning(Finding):
    """What a kernel did that harms no result: "overread", "empty-copy" or "scalar-order". It fails nothing."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: warning: {self.message}"


@dataclass(frozen=True)
class CompilerWarning(RunWarning):
    """What only the vendor's compiler would refuse: a "collision", "narrowing" or "unavailable". It fails nothing."""


class Span(msgspec.Struct, frozen=True, gc=False):
    core: int
    pipe: str
    start_us: float
    end_us: float
    name: str
    line: int


class Store(msgspec.Struct, frozen=True, gc=False):
    """One copy to GM: `runs` runs of `nbytes`, which start `pitch` bytes apart."""

    core: int
    address: int
    nbytes: int
    runs: int
    pitch: int
    line: int


@dataclass(frozen=True)
class PipeUse:
    instructions: int  # over all cores; a vector function is one
    bytes: int  # to or from GM, over all cores
    busy_us: float  # the mean of the cores


@dataclass(frozen=True)
class Site:
    """A call in the kernel's source."""

    name: str
    file: str
    line: int


@dataclass(frozen=True)
class LineUse(PipeUse):
    pipe: str
    site: Site
    runs: int = 0  # of its copies
    moved: int = 0  # their bytes, with what rounding and straddling add


@dataclass(frozen=True)
class Wait:
    """Time that a pipe stood idle before its last step."""

    pipe: str
    at: Site  # the DeQue, AllocTensor or WaitFlag; or, where no call names the wait, the instruction held up
    on_pipe: str  # "S" while the next instruction is not issued yet; "cores" at a cross-core flag
    on: Site  # the instruction there whose end it waited for
    time_us: float  # the mean of the cores


@dataclass(frozen=True)
class Traffic:
    """What a launch asks of the memory and of the vector unit over all cores, and what the chip offers."""

    hbm_bytes: int = 0  # misses, bypasses, and writes that do not stay in L2; with the rounding of runs
    l2_bytes: int = 0  # read hits, and writes that stay
    hbm_bytes_per_us: int = 0
    l2_bytes_per_us: int = 0
    vector_slots: int = 0  # arithmetic instructions on 256 bytes, each weighted by its time in the unit
    vector_slots_per_us: int = 0  # the peak of all the chip's cores
    hbm_cost_bytes: int = 0  # HBM's busy time as bytes: with the overheads of runs, straddles and turning round


@dataclass(frozen=True)
class Launch:
    time_us: float
    name: str
    blocks: int
    pipes: dict[str, PipeUse]  # S, V, MTE2 and MTE3
    register_instructions: int
    spans: tuple[Span, ...]  # empty unless a timeline was asked for, as are the next two
    stores: tuple[Store, ...] = ()
    buffers: tuple[tuple[str, int, int], ...] = ()  # the first block's UB: each file and line, with its bytes
    lines: tuple[LineUse, ...] = ()  # a vector function counts at the line where it begins
    waits: tuple[Wait, ...] = ()
    finish_us: tuple[float, ...] = ()  # of each core, from the start of the launch
    fixed_us: float = 0  # the launch's own cost, which passes before any core starts
    fetch_us: float = 0  # for which S waits for code that it runs for the first time; the mean of the cores
    guessed_us: float = 0  # of NDDMA, SIMT, high-level calls and scalar code, whose cost is little known; likewise
    ub_bytes: int = 0  # up to the end of its last buffer
    single_bytes: int = 0  # of the queues that have one buffer
    what_if_us: dict[str, float] = field(default_factory=dict)  # by kind of advice, if a run was asked to try those
    traffic: Traffic = Traffic()
    simt: bool = False  # it ran SIMT threads

    @property
    def interval_us(self) -> tuple[float, float]:
        """Returns where a card's time is expected, nine times in ten."""
        starting, guessed = (part / (self.time_us or 1) for part in (self.fixed_us + self.fetch_us, self.guessed_us))
        return self.time_us / doubt(starting, guessed), self.time_us * doubt(starting, guessed)

    def to_dict(self) -> dict[str, Any]:
        fields = msgspec.to_builtins(replace(self, stores=()))
        del fields["stores"], fields["buffers"]
        added = {"interval_us": list(self.interval_us), "time_source": "modelled"}
        return {**fields, "spans": list(fields["spans"]), **added}

    def __str__(self) -> str:
        busy = ", ".join(f"{name} {use.busy_us / self.time_us:.0%}" for name, use in self.pipes.items())
        time = f"{self.time_us:.2f} us modelled ({interval_text(self.interval_us)})"
        return f"{self.name}<<<{self.blocks}>>>: {time}; busy: {busy}{f'. {SIMT_COST}' * self.simt}"


def interval(launches: Sequence[Launch]) -> tuple[float, float]:
    """Returns where a card's time for all the launches is expected, nine times in ten."""
    return sum(each.interval_us[0] for each in launches), sum(each.interval_us[1] for each in launches)


@dataclass(frozen=True)
class Survey:
    """How far the survey of one launch went."""

    blocks: int
    finished: int
    steered: bool  # the kernel read what may be an index or a count, and got 0
    reads_values: bool
    simt: bool = False  # it met a SIMT function, which it cannot follow


@dataclass(frozen=True)
class Gap:
    """The bytes of a region that a survey saw nothing store, or nothing load. The line is of one that did."""

    region: int  # its address, which a launch turns into the number of its buffer
    of_stores: bool
    first: int
    nbytes: int
    file: str
    line: int


@dataclass(frozen=True)
class Run:
    findings: list[Finding]
    launches: list[Launch]
    warnings: tuple[RunWarning, ...] = field(default=(), kw_only=True)
    surveys: list[Survey] = field(default_factory=list, kw_only=True)  # in the place of the launches
    gaps: list[Gap] = field(default_factory=list, kw_only=True)

    @property
    def reads_values(self) -> bool:
        """Whether scalar code or a SIMT thread has read data, which may then steer the kernel."""
        return any(each.simt or any(use.site.name in SCALAR_READS for use in each.lines) for each in self.launches)

    @property
    def copies_out(self) -> bool:
        return any(launch.pipes["MTE3"].bytes for launch in self.launches)


@dataclass(frozen=True)
class Emulation(Ending, Run):
    @property
    def reason(self) -> str:
        ending = self.limit or (f"The program exited with status {self.exit_code}." if self.exit_code else "")
        return "\n".join(filter(None, [*map(str, self.findings), ending]))

    @property
    def passed(self) -> bool:
        return not self.reason

    def to_dict(self) -> dict[str, Any]:
        launches = [launch.to_dict() for launch in self.launches]
        fields = msgspec.to_builtins(replace(self, launches=[]))
        del fields["surveys"], fields["gaps"]
        return {**fields, "launches": launches, "time_source": "modelled"}


class _Buffer(msgspec.Struct):
    file: str
    line: int
    nbytes: int


class _Record(msgspec.Struct):
    """One line of the runtime's report, which has one of these. A launch comes after its stores and buffers."""

    finding: Finding | None = None
    warning: RunWarning | None = None
    store: Store | None = None
    buffer: _Buffer | None = None
    launch: Launch | None = None
    survey: Survey | None = None
    gap: Gap | None = None


_DECODER = msgspec.json.Decoder(_Record)


@lru_cache(64)
def _places(library: Path, offsets: frozenset[int]) -> dict[int, Place]:
    found = users_places(library, [*map(hex, offsets)])
    return {offset: places[0] for offset, places in zip(offsets, found, strict=False) if places}


def _with_lines(report: str) -> str:
    """Returns the report with a file and a line for each place in a library's code."""
    found = _CODE.findall(report)
    places = {}
    for library in {library for library, _, _ in found}:
        offsets = frozenset(int(offset) for own, _, offset in found if own == library)
        places[library] = _places(build.cache_folder() / library, offsets)

    def place(code: re.Match[str]) -> str:
        file, line = places[code[1]].get(int(code[3]), ("the kernel", 0))
        return f"{json.dumps(file)[1:-1]}{code[2]}{line}"

    return _CODE.sub(place, report) if found else report


def parse(report: bytes) -> Run:
    """Reads the runtime's report, without a last line that a crash has cut short."""
    run = Run([], [])
    stores, buffers, warnings = [], [], []
    for record in _DECODER.decode_lines(_with_lines(report.rpartition(b"\n")[0].decode(errors="replace"))):
        if record.finding:
            run.findings.append(record.finding)
        elif record.warning:
            warnings.append(record.warning)
        elif record.store:
            stores.append(record.store)
        elif record.buffer:
            buffers.append(msgspec.structs.astuple(record.buffer))
        elif record.survey:
            run.surveys.append(record.survey)
        elif record.gap:
            run.gaps.append(record.gap)
        elif record.launch:
            run.launches.append(replace(record.launch, stores=tuple(stores), buffers=tuple(buffers)))
            stores, buffers = [], []
    return replace(run, warnings=tuple(warnings))


@dataclass(frozen=True)
class Ownership:
    """Runs of a tensor's flat elements, sorted by their start. A tile is one copy to GM, which may have many runs."""

    starts: Array
    ends: Array
    tiles: Array  # of each run
    cores: Array  # of each tile; tiles are numbered in the order of their first elements
    lines: Array  # of each tile, in the source

    def tile_at(self, elements: Array) -> Array:
        """Returns each element's tile, or -1 where no copy stored it."""
        if not self.starts.size:
            return np.full(np.shape(elements), -1)
        run = np.searchsorted(self.starts, elements, "right") - 1
        return np.where((run >= 0) & (elements < self.ends[run]), self.tiles[run], -1)


def ownership(run: Run, tensor: Array) -> Ownership:
    """Returns which core and copy stored each part of `tensor`, the very array of a `run` that has a timeline."""
    base = tensor.ctypes.data
    own = [store for launch in run.launches for store in launch.stores if 0 <= store.address - base < tensor.nbytes]
    own.sort(key=lambda store: store.address)
    table = np.array([*map(msgspec.structs.astuple, own)], np.int64).reshape(-1, 6)
    cores, addresses, sizes, counts, pitches, lines = table.T
    tiles = np.repeat(np.arange(len(table)), counts)
    within = np.arange(len(tiles)) - (np.cumsum(counts) - counts)[tiles]
    starts = addresses[tiles] - base + within * pitches[tiles]
    order = np.argsort(starts, kind="stable")
    ends = starts + sizes[tiles]
    return Ownership(starts[order] // tensor.itemsize, ends[order] // tensor.itemsize, tiles[order], cores, lines)
