"""Takes times on a noisy machine, and says how far they can be trusted."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

# Takes one sample, in microseconds a call.
Timer = Callable[[], float]

WALL_CLOCK = "wall clock, warm cache, 2 ms batches"
NOISY = 0.15  # between the quartiles, of the median. `compare` allows 10%.
BATCH_SECONDS = 2e-3
_LONG_SECONDS = 0.1  # a call this long gains nothing from a warm-up


def wall_clock(call: Callable[[], object]) -> Timer:
    def sample() -> float:
        # The first call wakes the threads, and undoes what another candidate did to the cache.
        start = time.perf_counter()
        call()
        if (elapsed := time.perf_counter() - start) > _LONG_SECONDS:
            return elapsed * 1e6
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < BATCH_SECONDS or not calls:
            call()
            calls += 1
        return elapsed / calls * 1e6

    return sample


def shuffled_rounds(count: int, rounds: int) -> list[int]:
    """Orders `count` candidates anew for each round, so that drift falls on all alike."""
    rng = np.random.default_rng(0)
    return [int(n) for _ in range(rounds) for n in rng.permutation(count)]


def interleave(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    samples: list[list[float]] = [[] for _ in timers]
    for n in shuffled_rounds(len(timers), rounds):
        samples[n].append(timers[n]())
    return samples


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Returns a 95% interval for the median, from order statistics: it assumes no distribution."""
    ordered, n = sorted(values), len(values)
    outside = 0
    while sum(math.comb(n, k) for k in range(outside + 2)) / 2**n <= 0.025:
        outside += 1
    return ordered[outside], ordered[n - 1 - outside]
