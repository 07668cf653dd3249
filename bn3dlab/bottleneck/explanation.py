"""Explains why a kernel is slow, as text and as JSON."""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from bn3dlab import emulator
from bn3dlab.bottleneck.account import PIPES, Account
from bn3dlab.bottleneck.advice import Advice, advise
from bn3dlab.core.errors import InputError
from bn3dlab.core.text import decode, table
from bn3dlab.emulator.results import SIMT_COST, Site, Wait
from bn3dlab.toolchain.source_lines import is_users

_SHOWN_LINES, _SHOWN_WAITS, _SOURCE_WIDTH, _TEXT_WIDTH = 6, 2, 60, 110
_JOBS = {"MTE2": "load", "V": "compute", "MTE3": "store", "S": "scalar"}


def place(site: Site) -> str:
    return f"{Path(site.file).name}:{site.line}" if is_users(site.file) else "the launch"


def _source(site: Site) -> str:
    """Returns the start of a site's line, or the name of its call if the line says nothing."""
    try:
        text = decode(Path(site.file).read_bytes(), site.file).split("\n")[site.line - 1].strip() if site.line else ""
    except (OSError, InputError, IndexError):
        text = ""
    if not text or (text.endswith("{") and site.name not in text):  # the end of a long signature
        text = site.name
    return "".join(filter(str.isprintable, text))[:_SOURCE_WIDTH]


def _describe_wait(wait: Wait) -> str:
    others = {"cores": "other cores", "S": "S to issue it"}
    on = others.get(wait.on_pipe, f"{wait.on_pipe}'s {wait.on.name} ({place(wait.on)})")
    return f"at {wait.at.name} ({place(wait.at)}) for {on}"


@dataclass(frozen=True)
class Explanation:
    """Holds a run's account and its advice. Every time in it is modelled."""

    account: Account
    advice: Sequence[Advice]
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, launches: Sequence[emulator.Launch], chip: str) -> "Explanation | None":
        """Returns the explanation of these launches, or None if no core ran."""
        if not (ran := [launch for launch in launches if launch.finish_us]):
            return None
        account = Account(ran, emulator.in_force(chip))
        if any(launch.simt for launch in ran):  # the rules of advice are for copies and vector calls
            return cls(account, [], [SIMT_COST])
        return cls(account, *advise(account))

    def with_gains(self, retimed: Sequence[Advice], refuted: Collection[str], notes: Sequence[str]) -> "Explanation":
        """Returns a copy that begins with the advice which a knob follows, and lacks the kinds that one refutes."""
        tested = sorted(retimed, key=lambda advice: advice.retimed.time_us if advice.retimed else 0)
        others = [advice for advice in self.advice if advice.kind not in {*refuted, *(each.kind for each in tested)}]
        return Explanation(self.account, [*tested, *others], [*self.notes, *notes])

    @property
    def time_us(self) -> float:
        return self.account.time_us

    @property
    def bottleneck(self) -> str:
        """Returns memory, vector, scalar, latency or launch."""
        return self.account.bottleneck

    @property
    def roof_share(self) -> float:
        return self.account.roof_share

    def to_dict(self) -> dict[str, Any]:
        account, ends = self.account, self.account.longest.finish_us
        pipes = {
            pipe: {
                "busy_us": account.busy_us(pipe),
                "waiting_us": account.waiting_us(pipe),
                "waits": [asdict(wait) for wait in account.waits if wait.pipe == pipe],
            }
            for pipe in PIPES
        }
        return {
            "bottleneck": self.bottleneck,
            "fixed_us": account.fixed_us,
            "starting_us": account.starting_us,
            "roof_share": self.roof_share,
            "roof_us": {"memory": account.memory_roof_us, "vector": account.vector_roof_us},
            "pipes": pipes,
            "lines": [asdict(use) for use in account.lines],
            "balance": {"cores": account.cores, "idle_cores": account.idle_cores, "finish_us": list(ends)},
            "advice": [asdict(advice) for advice in self.advice],
            "notes": list(self.notes),
        }

    def _reason(self) -> str:
        account = self.account
        shares = {name: f"{time / (account.running_us or 1):.0%}" for name, time in account.demands_us.items()}
        whose = "chip's" if account.bandwidth_us >= account.memory_us * 0.999 else "busiest core's"
        return {
            "memory": f"the {whose} bandwidth is in use for {shares['memory']} of the time after the launch",
            "vector": f"the vector unit is busy for {shares['vector']} of the time after the launch",
            "scalar": f"the scalar unit is busy for {shares['scalar']} of the time after the launch",
            "latency": f"the pipes wait for each other or for copies in flight. The bandwidth is in use for "
            f"{shares['memory']} of the time after the launch, V for {shares['vector']} and S for {shares['scalar']}",
            "launch": f"fixed costs take {account.starting_us / self.time_us:.0%} of the time",
        }[self.bottleneck]

    def _pipes(self) -> list[str]:
        account, rows = self.account, [["Pipe", "busy", "waiting", "longest waits (µs, the mean of the cores)"]]
        for pipe in PIPES:
            waits = defaultdict[str, float](float)
            for wait in (wait for wait in account.waits if wait.pipe == pipe):
                waits[_describe_wait(wait)] += wait.time_us
            longest = sorted(waits, key=waits.__getitem__, reverse=True)[:_SHOWN_WAITS]
            shown = [f"{waits[each]:.1f} {each}" for each in longest if waits[each] >= 0.01 * self.time_us]
            first, *rest = shown or [""]
            times = (f"{time:.1f}" for time in (account.busy_us(pipe), account.waiting_us(pipe)))
            rows += [[f"{pipe} ({_JOBS[pipe]})", *times, first], *(["", "", "", wait] for wait in rest)]
        return table(rows, range(1, 3))

    def _lines(self) -> list[str]:
        rows = [["Costliest lines", "pipe", "busy", "calls a core", "B a call", ""]]
        for use in self.account.lines[:_SHOWN_LINES]:
            size = f"{use.bytes // use.instructions:,}" if use.bytes else ""
            calls = f"{use.instructions / self.account.cores:,.1f}".removesuffix(".0") if use.instructions else ""
            rows.append([place(use.site), use.pipe, f"{use.busy_us:.1f}", calls, size, _source(use.site)])
        return table(rows, range(2, 5)) if self.account.lines else []

    def _advice(self) -> Iterator[str]:
        if self.advice:
            yield "What would help most:"
        elif SIMT_COST in self.notes:
            yield "There is no advice on SIMT."
        elif self.bottleneck == "memory":
            starting = self.account.starting_us / self.time_us
            launch = f"the launch and cold code take {starting:.0%} of the time, and beyond that " * (starting >= 0.1)
            yield f"Nothing stands out: {launch}only moving fewer bytes would help."
        else:
            yield "Nothing stands out."
        for number, advice in enumerate(self.advice, 1):
            where = f" See {', '.join(dict.fromkeys(map(place, advice.lines)))}." if advice.lines else ""
            yield from textwrap.wrap(f"{number}. {advice.text}{where}", _TEXT_WIDTH, subsequent_indent="   ")
            if tried := advice.retimed:
                values = "its values pass" if tried.checked else "values NOT checked at this size: run `check`"
                yield f"   {tried.change}: {tried.time_us:.1f} µs, {tried.gain:.2f}× (modelled; {values})"
            elif time := advice.time_us:
                yield f"   {time:.1f} µs, {self.time_us / time:.2f}× (modelled from this run's steps; no edit was run)"

    def __repr__(self) -> str:
        account, ends = self.account, self.account.longest.finish_us
        of_launch = f" in {account.longest.name}" if len(account.launches) > 1 else ""
        head = [
            f"Bottleneck: {self.bottleneck}; {self._reason()}.",
            f"Roof: {self.roof_share:.0%} reached. Its bytes need {account.memory_roof_us:.1f} µs, and its arithmetic "
            f"{account.vector_roof_us:.1f}. Launching takes {account.starting_us:.1f}.",
            f"Cores{of_launch}: {account.cores} of {account.cores + account.idle_cores}, which end between "
            f"{min(ends):.1f} and {max(ends):.1f} µs, on average at {fmean(ends):.1f}.",
        ]
        parts = [head, self._pipes(), self._lines(), [*self._advice(), *self.notes]]
        return "\n\n".join("\n".join(line.rstrip() for line in part) for part in parts if part)
