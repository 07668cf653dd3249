"""The contests of a benchmark. A contest is {name: call}, for one case, and its calls are timed in turn."""

import itertools
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np

from bn3dlab import operators, workspace
from bn3dlab.api.functions import function_of
from bn3dlab.backends.cpu import Cpu
from bn3dlab.backends.npu import Npu
from bn3dlab.core import tensors, timing
from bn3dlab.core.case import Arrays, Case, Config
from bn3dlab.core.errors import CheckFailed
from bn3dlab.core.tensors import Tensor
from bn3dlab.emulator import CHIPS, in_force
from bn3dlab.operators.tiler import Buffer, Variant, pack
from bn3dlab.own_kernel import Kernel
from bn3dlab.precision.checker import Checker

OURS, UNTUNED, BASELINE, ROOF, TORCH = "bn3dlab", "bn3dlab untuned", "baseline rule", "roof", "torch"
ON_HOST = " (measured on the host)"  # ends the name of a peer that stands among modelled times
LAYER_EPSILON = 1e-5
PYTHON_HEADER = Path(sysconfig.get_path("include"), "Python.h")  # torch.compile builds against it
Name = TypeVar("Name")
Contest = dict[Name, Callable[[], Any]]
Samples = dict[Name, list[float]]  # microseconds
# OpenMP's workers spin for some milliseconds after torch's last call, on the cores that the next contender needs.
_SETTLE_SECONDS = 0.02


def _time_on_host(contest: Contest[Name], rounds: int) -> Samples[Name]:
    """Takes one sample of each call in each round."""
    timers = [partial(_settled, timing.wall_clock(call)) for call in contest.values()]
    return dict(zip(contest, timing.interleave(timers, rounds), strict=True))


def _settled(timer: timing.Timer) -> float:
    """Takes a sample once the last contender's threads have gone to sleep."""
    time.sleep(_SETTLE_SECONDS)
    # The pause also lets the cores and the caches go cold, so the earlier half of the samples is dropped.
    until = time.perf_counter() + 2 * _SETTLE_SECONDS
    times = [timer()]
    while time.perf_counter() < until:
        times.append(timer())
    return median(times[len(times) // 2 :])


def _wide(results: Mapping[str, Tensor]) -> Arrays:
    return {name: tensors.to_numpy(result).astype(np.float32) for name, result in results.items()}


def _require_same(name: str, results: Mapping[str, Tensor], ours: Arrays, share: float) -> None:
    """Raises unless a contender's results differ from ours by at most `share` of our largest."""
    for key, result in _wide(results).items():
        if not np.abs(result - ours[key]).max() <= share * np.abs(ours[key]).max() + 1e-3:
            raise CheckFailed(f"{name} does not give the same {key} as {OURS}, so their times cannot be compared.")


@contextmanager
def _torch_on(torch: Any, threads: int) -> Iterator[None]:
    """Gives torch, if there is one, our number of threads."""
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


def _our_calls(checker: Checker, configs: Mapping[str, Config], given: Sequence[Tensor]) -> Contest[str]:
    """Returns a call of the public function for each configuration, on the inputs and outputs in `given`."""
    operator, case = checker.operator, checker.kernel.case
    inputs = dict(zip(checker.inputs, given, strict=False))
    outputs = tuple(inputs.get(name, own) for name, own in zip(checker.outputs, given[len(inputs) :], strict=True))
    function = function_of(operator)
    keywords = {**operator.keywords(case), "backend": checker.kernel.backend.name}
    keywords["out"] = outputs[0] if len(outputs) == 1 else outputs
    if isinstance(function, partial):
        keywords |= {"shape": case.shape, "dtype": case.dtype}
    return {name: partial(function, *inputs.values(), **keywords, config=c) for name, c in configs.items()}


def on_sim(checker: Checker, configs: Mapping[str, Config], with_peers: bool, rounds: int) -> Samples[str]:
    """Models our configurations and the roof. No peer runs on the emulator, so a `Kernel`'s are timed on the host."""
    operator, case, backend = checker.operator, checker.kernel.case, checker.kernel.backend
    launches = [checker.kernel.launcher(config) for config in configs.values()]
    samples = dict(zip(configs, backend.sample(launches, checker.arrays, rounds), strict=True))
    # Reads come from GM. Writes stay in L2 as far as it holds them.
    read = sum(array.nbytes for array in checker.inputs.values())
    written = operator.bytes_moved(case) - read
    cached = min(written, CHIPS[str(backend.chip)].l2_bytes)
    rates = in_force(str(backend.chip))
    samples[ROOF] = [(read + written - cached) / rates["gm_bytes_per_us"] + cached / rates["l2_bytes_per_us"]]
    if with_peers and isinstance(operator, Kernel):
        peers = operator.peers(case, checker.inputs, checker.outputs, 1)
        samples |= _time_on_host({name + ON_HOST: call for name, call in peers.items()}, rounds)
    return samples


def on_npu(checker: Checker, configs: Mapping[str, Config], with_peers: bool, rounds: int) -> Samples[str]:
    """Times our configurations, the peers and the roof with the card's profiler."""
    backend, case = checker.kernel.backend, checker.kernel.case
    assert isinstance(backend, Npu)
    given = backend.upload(checker.arrays)
    contest = _our_calls(checker, configs, given)
    if with_peers:
        contest |= checker.operator.card_peers(case, given[: len(checker.inputs)])
    # A copy with the operator's traffic. It is a product with 1 because copy_ may go to the DMA engine, which has
    # no row among the profiler's kernels.
    torch = backend.card.torch
    source, target = (torch.zeros(checker.operator.bytes_moved(case) // 8, device=backend.card.device) for _ in "ab")
    contest[ROOF] = lambda: torch.mul(source, 1.0, out=target)
    return dict(zip(contest, backend.card.sample(list(contest.values()), rounds), strict=True))


def on_cpu(checker: Checker, configs: Mapping[str, Config], with_peers: bool, rounds: int) -> Samples[str]:
    """Times our configurations, the peers and the roof on the same memory and the same number of threads."""
    kernel = checker.kernel
    contest = _our_calls(checker, configs, checker.arrays)
    checker.run(kernel.launcher(configs[OURS]))
    ours = _wide(checker.outputs)
    with _torch_on(tensors.load_torch() if with_peers else None, kernel.backend.cores):
        if with_peers:
            contest |= checker.operator.peers(kernel.case, checker.inputs, checker.outputs, kernel.backend.cores)
            if not PYTHON_HEADER.exists():
                contest.pop("torch.compile", None)
        for name, call in contest.items():
            checker.operator.blank(kernel.case, checker.inputs, checker.outputs)
            returned = call()
            # Loose on purpose: peers round differently, and the tuner has judged our own result.
            _require_same(name, returned if isinstance(returned, dict) else checker.outputs, ours, 0.02)
        del ours, returned
        roofs = _roofs(checker)
        samples = _time_on_host(contest | roofs, rounds)
    return {**{name: samples[name] for name in contest}, ROOF: min((samples[name] for name in roofs), key=median)}


BY_BACKEND = {"cpu": on_cpu, "sim": on_sim, "npu": on_npu}


def _roofs(checker: Checker) -> Contest[str]:
    """Returns loops that only move the data tensors: plain and streaming stores, each with and without prefetch."""
    case, backend = checker.kernel.case, checker.kernel.backend
    assert isinstance(backend, Cpu)
    reads = [array for array in checker.inputs.values() if array.shape == case.shape]
    writes = [array for array in checker.outputs.values() if array.shape == case.shape]
    buffers = [Buffer("data", reads[0].nbytes, case.dtype, n >= len(reads)) for n in range(len(reads + writes))]
    contest: Contest[str] = {}
    for stream, prefetch_bytes in itertools.product("01", [0, 2048]):
        defines = {"READS": str(len(reads)), "WRITES": str(len(writes)), "STREAM": stream}
        tiling = pack([reads[0].nbytes, backend.cores, prefetch_bytes])
        launch = backend.launcher(Variant(case, workspace.kernel_file("roof/cpu.cpp"), defines, tiling, buffers))
        contest[f"{ROOF} {stream} {prefetch_bytes}"] = partial(launch, [array.ctypes.data for array in reads + writes])
    return contest


def of_layer(case: Case, threads: int, seed: int, rounds: int) -> Samples[tuple[str, str]]:
    """Times our BatchNorm3d and torch's, by step and contender. Both allocate their results through torch."""
    import torch

    from bn3dlab.nn import BatchNorm3d, batchnorm_ops

    arrays = operators.find(case.operator).make_inputs(case, seed)
    grads, x = (tensors.to_torch(arrays[name]).movedim(case.channel_axis, 1).clone() for name in ("grads", "x"))
    mean, variance = map(torch.tensor, [*arrays.values()][-2:])
    del arrays
    layer = BatchNorm3d(case.channels, arithmetic=case.options["arithmetic"])
    leaf = x.detach().requires_grad_()
    given = (grads, x, layer.weight.detach())
    torchs = (None, None, mean, (variance + LAYER_EPSILON).rsqrt(), True, LAYER_EPSILON, [True] * 3)

    def step(layer: Any) -> Any:
        return torch.autograd.grad(layer(leaf), [leaf, layer.weight, layer.bias], grads)

    contest: Contest[tuple[str, str]] = {
        ("forward + backward", OURS): partial(step, layer),
        ("forward + backward", TORCH): partial(step, torch.nn.BatchNorm3d(case.channels)),
        ("backward", OURS): partial(
            batchnorm_ops.BACKWARD, *given, mean, variance, LAYER_EPSILON, "cpu", layer.arithmetic, True
        ),
        ("backward", TORCH): partial(torch.ops.aten.native_batch_norm_backward.default, *given, *torchs),
    }
    names = [f"gradient of the {name} in {case}" for name in ("input", "weight", "bias")]
    with _torch_on(torch, threads):
        ours = _wide(dict(zip(names, step(layer), strict=True)))
        for (part, name), call in contest.items():
            # Loose on purpose: torch sums narrow channels-last data in plain fp32.
            _require_same(f"{name}'s {part}", dict(zip(names, call(), strict=True)), ours, 0.05)
        del ours
        return _time_on_host(contest, rounds)
