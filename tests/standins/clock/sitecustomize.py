"""A scripted clock for the toy kernel. Python loads this module at start-up, so it reaches the workers too.

$TOY_CLOCK is an expression for a sample's microseconds, in the knob `n`, the case's `elements`, the number of samples
that this process took of `n` before, `k`, and a seeded generator `rng`.
Each sample is logged as: process, n, start, end.
"""

import collections
import os
import random
import struct
import time

from bn3dlab.backends.cpu import Cpu

_launcher, _samples, _rng = Cpu.launcher, collections.Counter(), random.Random(0)


def launcher(self, variant):
    launch = _launcher(self, variant)
    launch.n, launch.elements = struct.unpack_from("2q", variant.tiling)
    return launch


def timer(self, launch, arrays):
    def sample():
        start = time.monotonic()
        self.run(launch, arrays)
        time.sleep(0.001)
        with open("samples.log", "a") as log:
            print(os.getpid(), launch.n, start, time.monotonic(), file=log)
        _samples[launch.n] += 1
        names = {"n": launch.n, "elements": launch.elements, "k": _samples[launch.n] - 1, "rng": _rng}
        return eval(os.environ["TOY_CLOCK"], names)

    return sample


Cpu.launcher, Cpu.timer = launcher, timer
