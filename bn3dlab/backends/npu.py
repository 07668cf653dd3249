"""The npu back end: the AscendC source, built by bisheng and launched on torch_npu's current stream."""

import copy
import ctypes
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bn3dlab.backends.base import Backend, Launch, WorkerResources, as_packed, pointers
from bn3dlab.backends.card import WARM_UPS, Card
from bn3dlab.backends.sim import Sim
from bn3dlab.core.case import Array
from bn3dlab.core.errors import BackendError
from bn3dlab.core.tensors import Tensor, to_torch
from bn3dlab.operators.tiler import Variant
from bn3dlab.toolchain import build, cann

# The emulator has these macros for every kernel, and a direct launch has not.
_OF_A_PROJECT = re.compile(rb"\bGET_TILING_DATA|#\s*(el)?if.*\b(DT|FORMAT)_[A-Z]")


class CardLaunch:
    def __init__(self, variant: Variant, library: ctypes.CDLL, card: Card) -> None:
        self.card, self._entry = card, variant.entry(library, "bn3dlab_launch")
        self._variant = variant.finish(variant, library)
        self._constants: dict[Any, tuple[bytearray, Tensor]] = {}  # by device

    def with_tiling(self, tiling: bytes) -> "CardLaunch":
        other = copy.copy(self)
        other._variant = replace(self._variant, tiling=tiling)
        return other

    def enqueue(self, tensors: Sequence[Tensor]) -> None:
        """Queues a launch on plain tensors of one card. Like torch's own operators, it does not wait."""
        # torch's allocator lends freed memory only to later work on the same stream, so this may go at once.
        size = self._variant.workspace_bytes
        workspace = tensors[0].new_empty(size, dtype=self.card.torch.uint8) if size else None
        device, content = tensors[0].device, self._variant.constants_for([tensor.data_ptr() for tensor in tensors])
        if content and self._constants.get(device, (None,))[0] != content:
            self._constants[device] = content, to_torch(np.frombuffer(content, np.uint8)).to(device)
        extra = (workspace, self._constants[device][1] if content else None)
        addresses = pointers([0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *extra)])
        self.card.launch(partial(self._entry, self._variant.tiling, addresses, self._variant.scalars), device)

    def __call__(self, addresses: Sequence[int]) -> None:
        torch, buffers = self.card.torch, self._variant.buffers
        with as_packed(buffers, addresses) as packed, self.card.faults():
            on_host = [
                torch.frombuffer((ctypes.c_char * buffer.nbytes).from_address(address), dtype=torch.uint8)
                if buffer.nbytes
                else torch.empty(0, dtype=torch.uint8)
                for buffer, address in zip(buffers, packed, strict=True)
            ]
            # The outputs go over too, so that an element that the kernel fails to write shows as it does on cpu.
            on_card = [tensor.to(self.card.device) for tensor in on_host]
            self.enqueue(on_card)
            self.card.synchronize()
            for buffer, target, source in zip(buffers, on_host, on_card, strict=True):
                if buffer.is_output:
                    target.copy_(source)


class Npu(Backend):
    name = "npu"
    time_source = "measured"
    folder = "ascend"
    source = "kernel.asc"
    sampling_seconds = 120  # for the profile to be written and parsed
    packages = ("torch", "torch_npu")

    def __init__(self, chip: str | None) -> None:
        super().__init__(chip)
        bisheng = cann.find_bisheng()
        self.card = Card()
        found = cann.chip_of(self.card.name)
        if found is None:
            raise BackendError(
                f"The card is an {self.card.name}, which is not supported. Supported: Ascend950, Ascend910B1 to B4 "
                "(Atlas A2) and Ascend910_93 (Atlas A3). The bare name Ascend910B is a first-generation 910."
            )
        if self.chip not in (None, found):
            raise BackendError(f"chip is {self.chip}, but the card is an {self.card.name}. Use backend sim for others.")
        self.cores, self.cache_bytes = self.card.cores, self.card.l2_bytes
        self._compiler = partial(cann.compiler, bisheng, self._take_chip(found).arch)
        self._compiler()  # fails if it does not start

    def identity(self) -> dict[str, str]:
        machine = f"{self.card.name}, {self.cores} vector cores, {self.cache_bytes / 2**20:g} MiB L2"
        timer = f"profiler's kernel duration, L2 flushed, {WARM_UPS} warm-ups"
        return {"compiler": str(self._compiler()), "machine": machine, "timer": timer}

    def launcher(self, variant: Variant) -> CardLaunch:
        defines, lines = dict(variant.defines), []
        if key := defines.pop("TILING_KEY_VAR", None):  # the build of a direct launch may define it too
            lines += ["#undef TILING_KEY_VAR", f"#define TILING_KEY_VAR {key}"]
        paths = build.read_sources([variant.source], *variant.folders).paths
        if any(_OF_A_PROJECT.search(path.read_bytes()) for path in paths):
            lines.append('#include "runtime/project.h"')
        text = "\n".join([*lines, f'#include "{variant.source}"\n'])
        source = build.store(variant.source.name, os.fsencode(text)) if lines else variant.source
        compiler = self._compiler(variant.auto_sync).with_flags(*variant.options)
        return CardLaunch(variant, build.load(compiler, source, defines, *variant.folders), self.card)

    def resources(self, device: int | None) -> WorkerResources:
        card = cann.physical_card(self.card.device.index if device is None else device)
        return WorkerResources(times_on=[f"card-{card}"], environment={cann.VISIBLE_CARDS: str(card)})

    def model(self) -> Sim:
        model = Sim(self.chip)
        model.cores = self.cores  # so that the tiling is the one that the card gets
        return model

    def upload(self, arrays: Sequence[Array]) -> list[Tensor]:
        with self.card.faults():
            return [to_torch(array).to(self.card.device) for array in arrays]

    def sample(self, launches: Sequence[Launch], arrays: Sequence[Array], rounds: int) -> list[list[float]]:
        tensors, calls = self.upload(arrays), []
        for launch in launches:
            assert isinstance(launch, CardLaunch)
            calls.append(partial(launch.enqueue, tensors))
        return self.card.sample(calls, rounds)
