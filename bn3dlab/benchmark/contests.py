"""One case's contenders on each back end, timed in turn. Each contest returns microseconds by contender."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from bn3dlab import workspace
from bn3dlab.api.functions import function_of
from bn3dlab.backends.cpu import Cpu
from bn3dlab.backends.npu import Npu
from bn3dlab.core import tensors, timing
from bn3dlab.core.case import Arrays, Config
from bn3dlab.core.errors import CheckFailed
from bn3dlab.core.tensors import Tensor
from bn3dlab.emulator import CHIPS, in_force
from bn3dlab.operators.tiler import Buffer, Variant, pack
from bn3dlab.own_kernel.definition import Definition
from bn3dlab.precision.checker import Checker

OURS, UNTUNED, BASELINE, ROOF = "bn3dlab", "bn3dlab untuned", "baseline rule", "roof"
ON_HOST = " (measured on the host)"  # ends the name of a peer that stands among modelled times
Samples = dict[str, list[float]]
# OpenMP's workers spin for some milliseconds after torch's last call, on the cores that the next contender needs.
_SETTLE_SECONDS = 0.02


def _our_calls(
    checker: Checker, configs: Mapping[str, Config], given: Sequence[Tensor]
) -> dict[str, Callable[[], object]]:
    """Through the public function, on the inputs and outputs in `given`."""
    operator, case, count = checker.operator, checker.kernel.case, len(checker.inputs)
    inputs = dict(zip(checker.inputs, given, strict=False))
    outputs = tuple(inputs.get(name, own) for name, own in zip(checker.outputs, given[count:], strict=True))
    function = function_of(operator)
    keywords = {**operator.keywords(case), "backend": checker.kernel.backend.name}
    keywords["out"] = outputs[0] if len(outputs) == 1 else outputs
    if isinstance(function, partial):
        keywords |= {"shape": case.shape, "dtype": case.dtype}
    return {name: partial(function, *given[:count], **keywords, config=c) for name, c in configs.items()}


def on_sim(checker: Checker, configs: Mapping[str, Config], with_peers: bool, rounds: int) -> Samples:
    """No peer runs on the emulator. Those of an operator with no cpu kernel are timed on the host, and say so."""
    operator, case, backend = checker.operator, checker.kernel.case, checker.kernel.backend
    launches = [checker.kernel.launcher(config) for config in configs.values()]
    samples = dict(zip(configs, backend.sample(launches, checker.arrays, rounds), strict=True))
    # Reads come from GM. Writes stay in L2 as far as it holds them.
    chip, read = CHIPS[str(backend.chip)], sum(array.nbytes for array in checker.inputs.values())
    written = operator.bytes_moved(case) - read
    cached = min(written, chip.l2_bytes)
    rates = in_force(chip.name)
    samples[ROOF] = [(read + written - cached) / rates["gm_bytes_per_us"] + cached / rates["l2_bytes_per_us"]]
    if with_peers and isinstance(operator, Definition):
        calls = operator.peers(case, checker.inputs, checker.outputs, 1)
        timed = timing.interleave([*map(timing.wall_clock, calls.values())], rounds)
        samples |= {name + ON_HOST: times for name, times in zip(calls, timed, strict=True)}
    return samples


def on_npu(checker: Checker, configs: Mapping[str, Config], with_peers: bool, rounds: int) -> Samples:
    backend, case = checker.kernel.backend, checker.kernel.case
    assert isinstance(backend, Npu)
    given = backend.upload(checker.arrays)
    calls = _our_calls(checker, configs, given)
    if with_peers:
        calls |= checker.operator.card_peers(case, given[: len(checker.inputs)])
    # A copy with the operator's traffic. It is a product with 1 because copy_ may go to the DMA engine, which has
    # no row among the profiler's kernels.
    torch = backend.card.torch
    source, target = (torch.zeros(checker.operator.bytes_moved(case) // 8, device=backend.card.device) for _ in "ab")
    calls[ROOF] = lambda: torch.mul(source, 1.0, out=target)
    return dict(zip(calls, backend.card.sample(list(calls.values()), rounds), strict=True))


def settled(timer: timing.Timer) -> float:
    time.sleep(_SETTLE_SECONDS)
    # The pause also lets the cores and the caches go cold, so the earlier half of the samples is dropped.
    until, times = time.perf_counter() + 2 * _SETTLE_SECONDS, [timer()]
    while time.perf_counter() < until:
        times.append(timer())
    return median(times[len(times) // 2 :])


def on_cpu(checker: Checker, configs: Mapping[str, Config], with_peers: bool, rounds: int) -> Samples:
    """All contenders read and write the same memory, on the same number of threads."""
    kernel, calls = checker.kernel, _our_calls(checker, configs, checker.arrays)
    checker.run(kernel.launcher(configs[OURS]))
    right = {name: output.astype(np.float32) for name, output in checker.outputs.items()}

    with torch_on(tensors.load_torch() if with_peers else None, kernel.backend.cores):
        if with_peers:
            calls |= checker.operator.peers(kernel.case, checker.inputs, checker.outputs, kernel.backend.cores)
        for name, call in calls.items():
            checker.operator.blank(kernel.case, checker.inputs, checker.outputs)
            _require_same_job(name, call, checker.outputs, right)
        del right
        timers = [*map(timing.wall_clock, calls.values()), *_roofs(checker)]
        samples = timing.interleave([partial(settled, timer) for timer in timers], rounds)
    return {**dict(zip(calls, samples, strict=False)), ROOF: min(samples[len(calls) :], key=median)}


CONTESTS = {"cpu": on_cpu, "sim": on_sim, "npu": on_npu}


@contextmanager
def torch_on(torch: Any, threads: int) -> Iterator[None]:
    if torch is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # Past its limit of recompilations, torch.compile would stop compiling new cases.
        with torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
            yield
    finally:
        torch.set_num_threads(before)


def _require_same_job(name: str, call: Callable[[], object], outputs: Arrays, right: Arrays) -> None:
    if isinstance(returned := call(), dict):
        outputs = {key: tensors.to_numpy(tensor) for key, tensor in returned.items()}
    for key, output in outputs.items():
        # Loose on purpose: peers round differently, and the tuner has judged our own result.
        if not np.abs(output.astype(np.float32) - right[key]).max() <= 0.02 * np.abs(right[key]).max() + 1e-3:
            raise CheckFailed(f"{name} does not give the same {key} as {OURS}, so their times cannot be compared.")


def _roofs(checker: Checker) -> list[timing.Timer]:
    """Loops that only move the data tensors: plain and streaming stores, each with and without prefetch."""
    case, backend = checker.kernel.case, checker.kernel.backend
    assert isinstance(backend, Cpu)
    reads, writes = (
        [a for a in arrays.values() if a.shape == case.shape] for arrays in (checker.inputs, checker.outputs)
    )
    buffers = [Buffer("data", reads[0].nbytes, case.dtype, n >= len(reads)) for n in range(len(reads + writes))]
    timers = []
    for stream, prefetch_bytes in itertools.product("01", [0, 2048]):
        defines = {"READS": str(len(reads)), "WRITES": str(len(writes)), "STREAM": stream}
        tiling = pack([reads[0].nbytes, backend.cores, prefetch_bytes])
        launch = backend.launcher(Variant(case, workspace.kernel_file("roof/cpu.cpp"), defines, tiling, buffers))
        timers.append(backend.timer(launch, reads + writes))
    return timers
