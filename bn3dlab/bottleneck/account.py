"""Accounts for the modelled time of one or more launches, and finds what limits it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from bn3dlab.emulator import Launch
from bn3dlab.emulator.results import SCALAR_READS, LineUse, Site, Wait

PIPES = ("MTE2", "V", "MTE3", "S")
COPY_PIPES = ("MTE2", "MTE3")
# A resource is the limit if it is in use for this share of the time after the launch. Below it, the pipes take turns.
_KEPT_BUSY = 0.6
_NEVER_IDLE = 0.9  # such a copy pipe is the limit too, if it spends more of its time on bytes than on latency
# The fixed costs are the limit if they take this share of the whole, and more than any resource does.
_LAUNCH_SHARE = 1 / 3


def _running_us(launch: Launch) -> float:
    return launch.time_us - launch.fixed_us


def _unevenness(launch: Launch) -> float:
    """Returns the slowest core's time over the mean. The pipes' figures are means, and that core decides the time."""
    mean = fmean(launch.finish_us or [0]) - launch.fixed_us
    return max(1, _running_us(launch) / mean) if mean > 0 else 1


def _bandwidth_us(launch: Launch) -> float:
    traffic = launch.traffic
    return max(traffic.hbm_cost_bytes / traffic.hbm_bytes_per_us, traffic.l2_bytes / traffic.l2_bytes_per_us)


@dataclass(frozen=True)
class Account:
    """Sums the launches' times, in modelled microseconds."""

    launches: Sequence[Launch]
    constants: Mapping[str, float]  # the chip's, as they were in the run

    def _sum(self, of: Callable[[Launch], float]) -> float:
        return sum(map(of, self.launches))

    @property
    def time_us(self) -> float:
        return self._sum(lambda launch: launch.time_us)

    @property
    def fixed_us(self) -> float:
        return self._sum(lambda launch: launch.fixed_us)

    @property
    def starting_us(self) -> float:
        """Returns the fixed costs, and the time for which the cores wait for their code."""
        return self._sum(lambda launch: launch.fixed_us + launch.fetch_us)

    def what_if_us(self, kind: str) -> float:
        """Returns the time with that kind of advice followed in each launch that gains by it."""
        return self._sum(lambda launch: min(launch.time_us, launch.what_if_us.get(kind, launch.time_us)))

    @property
    def running_us(self) -> float:
        return self._sum(_running_us)

    @property
    def longest(self) -> Launch:
        return max(self.launches, key=lambda launch: launch.time_us)

    @property
    def cores(self) -> int:
        """Returns how many cores the longest launch uses."""
        return len(self.longest.finish_us)

    @property
    def idle_cores(self) -> int:
        return int(self.constants["cores"]) - self.cores

    @property
    def uneven_us(self) -> float:
        """Returns how long after the mean the slowest core ends."""
        return self._sum(lambda launch: _running_us(launch) * (1 - 1 / _unevenness(launch)))

    @property
    def copied_bytes(self) -> int:
        return sum(launch.pipes[pipe].bytes for launch in self.launches for pipe in COPY_PIPES)

    @property
    def reads_values(self) -> bool:
        return any(launch.simt for launch in self.launches) or any(use.site.name in SCALAR_READS for use in self.lines)

    @property
    def vector_slots(self) -> int:
        return int(self._sum(lambda launch: launch.traffic.vector_slots))

    @property
    def bandwidth_us(self) -> float:
        """Returns the time that the chip's memory needs for the traffic, with its rounding and overheads."""
        return self._sum(_bandwidth_us)

    @property
    def memory_roof_us(self) -> float:
        """Returns the time for only the bytes asked for: wasted traffic must not bring a kernel nearer its roof."""

        def useful(launch: Launch) -> float:
            traffic = launch.traffic
            loads, stores = (launch.pipes[pipe].bytes for pipe in COPY_PIPES)
            loads += launch.pipes["V"].bytes  # what SIMT threads load and store
            hbm = min(traffic.hbm_bytes, loads + max(0, stores - traffic.l2_bytes))
            l2 = min(traffic.l2_bytes, loads + stores - hbm)
            return max(hbm / traffic.hbm_bytes_per_us, l2 / traffic.l2_bytes_per_us)

        return self._sum(useful)

    @property
    def vector_roof_us(self) -> float:
        return self._sum(lambda launch: launch.traffic.vector_slots / launch.traffic.vector_slots_per_us)

    @property
    def roof_share(self) -> float:
        return max(self.memory_roof_us, self.vector_roof_us) / self.time_us

    @property
    def core_bytes_per_us(self) -> float:
        """Returns the bandwidth of one copy pipe."""
        return self.constants["pipe_bytes_per_cycle"] * self.constants["clock_mhz"]

    @property
    def memory_us(self) -> float:
        """Returns the copies' time at the chip's bandwidth or the slowest core's. Busy time would count latency."""

        def floor(launch: Launch) -> float:
            most = max(launch.pipes[pipe].bytes for pipe in COPY_PIPES) / len(launch.finish_us) * _unevenness(launch)
            return min(_running_us(launch), max(_bandwidth_us(launch), most / self.core_bytes_per_us))

        return self._sum(floor)

    def busy_us(self, pipe: str) -> float:
        """Returns a pipe's busy time, as the mean of the cores."""
        return self._sum(lambda launch: launch.pipes[pipe].busy_us)

    def slowest_busy_us(self, pipe: str) -> float:
        return self._sum(lambda launch: min(_running_us(launch), launch.pipes[pipe].busy_us * _unevenness(launch)))

    def waiting_us(self, pipe: str) -> float:
        return sum(wait.time_us for wait in self.waits if wait.pipe == pipe)

    @property
    def demands_us(self) -> dict[str, float]:
        return {"memory": self.memory_us, "vector": self.slowest_busy_us("V"), "scalar": self.slowest_busy_us("S")}

    @property
    def bottleneck(self) -> str:
        name, most = max(self.demands_us.items(), key=lambda demand: demand[1])
        if self.starting_us >= max(most, _LAUNCH_SHARE * self.time_us):
            return "launch"
        if most >= _KEPT_BUSY * self.running_us:
            return name
        always_copying = max(map(self.slowest_busy_us, COPY_PIPES)) >= _NEVER_IDLE * self.running_us
        return "memory" if always_copying and self.memory_us >= self.running_us / 2 else "latency"

    @cached_property
    def lines(self) -> list[LineUse]:
        """Returns each source line's use of each pipe, the costliest first."""
        uses = (replace(use, site=_resolved(use.site)) for launch in self.launches for use in launch.lines)
        merged = _merged(uses, ("pipe", "site"), ("instructions", "bytes", "busy_us", "runs", "moved"))
        return sorted(merged, key=lambda use: -use.busy_us)

    @cached_property
    def waits(self) -> list[Wait]:
        """Returns the pipes' waits, the longest first."""
        every = (wait for launch in self.launches for wait in launch.waits)
        waits = (replace(wait, at=_resolved(wait.at), on=_resolved(wait.on)) for wait in every)
        return sorted(_merged(waits, ("pipe", "at", "on_pipe", "on"), ("time_us",)), key=lambda wait: -wait.time_us)


def _resolved(site: Site) -> Site:
    """Resolves a site's file, since a project's headers are compiled through links in the cache."""
    return replace(site, file=site.file and os.path.realpath(site.file))


def _merged(rows: Any, alike: Sequence[str], summed: Sequence[str]) -> list[Any]:
    found: dict[tuple[Any, ...], Any] = {}
    for row in rows:
        key = tuple(getattr(row, name) for name in alike)
        earlier = found.get(key)
        sums = {name: getattr(earlier, name) + getattr(row, name) for name in summed} if earlier else {}
        found[key] = replace(row, **sums)
    return list(found.values())
