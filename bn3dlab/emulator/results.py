"""What the emulator reports. Every time here is modelled."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from bn3dlab.emulator.uncertainty import interval, interval_text

_PICOSECONDS = 1e6  # in a microsecond


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.kind}: {self.message}"


@dataclass(frozen=True)
class CompilerWarning:
    """What only the vendor's compiler would refuse. It fails nothing here."""

    kind: str  # "collision", "narrowing" or "unavailable"
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: warning: {self.message}"


class Span(NamedTuple):
    core: int
    pipe: str
    start_us: float
    end_us: float
    name: str
    line: int


class Store(NamedTuple):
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
    hbm_bytes_per_us: float = 0
    l2_bytes_per_us: float = 0
    vector_slots: int = 0  # arithmetic instructions on 256 bytes, each weighted by its time in the unit
    vector_slots_per_us: float = 0  # the peak of all the chip's cores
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
    buffers: tuple[tuple[int, int], ...] = ()  # the first block's UB: each source line, with the bytes that it takes
    lines: tuple[LineUse, ...] = ()  # a vector function counts at the line where it begins
    waits: tuple[Wait, ...] = ()
    finish_us: tuple[float, ...] = ()  # of each core, from the start of the launch
    fixed_us: float = 0  # the launch's own cost, which passes before any core starts
    traffic: Traffic = Traffic()

    @property
    def interval_us(self) -> tuple[float, float]:
        """Where a card's time is expected, nine times in ten."""
        return interval(self.time_us)

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(replace(self, spans=(), stores=()))
        del fields["stores"], fields["buffers"]
        spans = [span._asdict() for span in self.spans]
        return {**fields, "spans": spans, "interval_us": list(self.interval_us), "time_source": "modelled"}

    def __str__(self) -> str:
        busy = ", ".join(f"{name} {use.busy_us / self.time_us:.0%}" for name, use in self.pipes.items())
        time = f"{self.time_us:.2f} us modelled ({interval_text(self.time_us)})"
        return f"{self.name}<<<{self.blocks}>>>: {time}; busy: {busy}"


@dataclass(frozen=True)
class Run:
    findings: list[Finding]
    launches: list[Launch]


@dataclass(frozen=True)
class Emulation(Run):
    exit_code: int  # negative for a signal
    stdout: str
    stderr: str
    limit: str | None = None  # a sentence that names the limit at which the program was stopped
    warnings: tuple[CompilerWarning, ...] = ()

    @property
    def reason(self) -> str:
        ending = self.limit or (f"The program exited with status {self.exit_code}." if self.exit_code else "")
        return "\n".join(filter(None, [*map(str, self.findings), ending]))

    @property
    def passed(self) -> bool:
        return not self.reason

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "launches": [launch.to_dict() for launch in self.launches], "time_source": "modelled"}


def _launch(record: dict[str, Any]) -> Launch:
    pipes = {name: PipeUse(count, size, busy / _PICOSECONDS) for name, (count, size, busy) in record["pipes"].items()}
    spans = tuple(
        Span(core, pipe, start / _PICOSECONDS, end / _PICOSECONDS, name, line)
        for core, pipe, start, end, name, line in record["spans"]
    )
    lines = tuple(
        LineUse(count, size, busy / _PICOSECONDS, pipe, Site(*site), *copied)
        for count, size, busy, pipe, site, *copied in record["lines"]
    )
    waits = tuple(
        Wait(pipe, Site(*at), on_pipe, Site(*on), time / _PICOSECONDS)
        for pipe, at, on_pipe, on, time in record["waits"]
    )
    finish_us = tuple(end / _PICOSECONDS for end in record["finish"])
    return Launch(
        max(finish_us),
        record["name"],
        record["blocks"],
        pipes,
        record["register_instructions"],
        spans,
        lines=lines,
        waits=waits,
        finish_us=finish_us,
        fixed_us=record["fixed"] / _PICOSECONDS,
        traffic=Traffic(*record["traffic"]),
    )


def parse(report: bytes) -> Run:
    """A last line with no end was cut short by a crash."""
    records = [json.loads(line.decode(errors="replace")) for line in report.split(b"\n")[:-1]]
    launches, stores, buffers = [], [], []
    for record in records:  # a launch's own record comes last
        if "store" in record:
            stores.append(Store(*record["store"]))
        elif "buffer" in record:
            buffers.append((record["buffer"][0], record["buffer"][1]))
        elif "launch" in record:
            launches.append(replace(_launch(record["launch"]), stores=tuple(stores), buffers=tuple(buffers)))
            stores, buffers = [], []
    return Run([Finding(**record["finding"]) for record in records if "finding" in record], launches)
