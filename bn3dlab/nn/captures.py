"""Records what chosen BatchNorm3d layers see in a training step, for `check` and `tune`."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bn3dlab import workspace
from bn3dlab.api.functions import bn3d_training_reduce, bn3d_training_update_grad
from bn3dlab.core import tensors
from bn3dlab.core.errors import InputError, unknown
from bn3dlab.dumps.reader import VERSION, VERSION_KEY
from bn3dlab.nn.batchnorm_ops import in_layout, layout_of
from bn3dlab.nn.library import KERNEL_DTYPES


@dataclass
class Capture:
    """The files that `capture` wrote. A layer's second pass is NAME#2, and `cases` is set when the block ends."""

    folder: Path
    dumps: dict[str, Path] = field(default_factory=dict)
    cases: Path | None = None


def _new_file(folder: Path, stem: str, suffix: str) -> Path:
    """Creates a file under the first free name, so that an earlier capture is never overwritten."""
    number = 1
    while True:
        path = folder / (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        number += 1


def _choose(model: torch.nn.Module, layers: Any) -> dict[str, torch.nn.BatchNorm3d]:
    named = model.named_modules(remove_duplicate=layers is None)
    found = {name: layer for name, layer in named if isinstance(layer, torch.nn.BatchNorm3d)}
    if not found:
        raise InputError("The model has no BatchNorm3d layer.")
    if layers is None:
        return found
    names = {layer: name for name, layer in found.items()}
    several = [layers] if isinstance(layers, str) or layers in [*names] else layers
    chosen = [names.get(layer, layer) for layer in several]
    if missing := [name for name in chosen if name not in found]:
        raise unknown("BatchNorm3d layer", missing[0], found)
    return {name: found[name] for name in chosen}


def _operands(layer: torch.nn.BatchNorm3d, x: Tensor, scale: Tensor, grads: Tensor) -> dict[str, Any]:
    """Returns the arguments of bn3d_training_reduce_grad. The statistics and sums come from our cpu kernels."""
    layout = layout_of(x)
    g, xs = (tensors.to_numpy(in_layout(data.detach(), layout).contiguous().cpu()) for data in (grads, x))
    mean, variance = bn3d_training_reduce(xs, layout=layout, statistics="moments")
    sums = bn3d_training_update_grad(g, xs, mean, variance, epsilon=layer.eps, layout=layout)
    vectors = {**sums._asdict(), "scale": tensors.to_numpy(scale), "batch_mean": mean, "batch_variance": variance}
    options = {"layout": layout, "epsilon": layer.eps, "arithmetic": getattr(layer, "arithmetic", "folded")}
    return {"grads": g, "x": xs, **vectors, **options}


@contextmanager
def capture(
    model: torch.nn.Module, folder: workspace.PathLike, layers: Iterable[str | torch.nn.Module] | None = None
) -> Iterator[Capture]:
    """Records the training step in the block, as LAYER.npz for `check --tensors` and cases.csv for `tune --cases`.

    `layers` are names or modules, torch's or ours; None takes every BatchNorm3d. No existing file is overwritten.
    """
    chosen = _choose(model, layers)
    result = Capture(Path(folder).expanduser())
    result.folder.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []

    def write(name: str, x: Tensor, scale: Tensor, grads: Tensor) -> None:
        operands = _operands(chosen[name], x, scale, grads)
        path = _new_file(result.folder, re.sub(r"[^\w.-]", "_", name)[-200:].strip(".") or "layer", ".npz")
        np.savez(path, **{**operands, VERSION_KEY: VERSION})
        earlier = sum(row["layer"] == name for row in rows)
        result.dumps[f"{name}#{earlier + 1}" if earlier else name] = path
        row = {"shape": "x".join(map(str, operands["x"].shape)), "dtype": tensors.type_name(x)}
        rows.append({**row, **{key: operands[key] for key in ("layout", "epsilon", "arithmetic")}, "layer": name})

    def watch(name: str, layer: Any, args: tuple[Tensor, ...], keywords: dict[str, Tensor], output: Tensor) -> None:
        if not (output.requires_grad and (layer.training or layer.running_mean is None)):
            return
        x = (*args, *keywords.values())[0].detach()
        if x.dtype not in KERNEL_DTYPES:
            raise InputError(f"The layer {name!r} got {x.dtype}; only fp32, fp16 and bf16 can be captured.")
        scale = torch.ones(x.shape[1]) if layer.weight is None else layer.weight.detach().float().cpu().clone()
        hooks.enter_context(output.register_hook(partial(write, name, x, scale)))

    try:
        with ExitStack() as hooks:
            for name, layer in chosen.items():
                hooks.enter_context(layer.register_forward_hook(partial(watch, name), with_kwargs=True))
            yield result
    finally:
        if rows:
            result.cases = _new_file(result.folder, "cases", ".csv")
            with result.cases.open("w", newline="", encoding="utf-8") as stream:
                writer = csv.DictWriter(stream, rows[0])
                writer.writeheader()
                # A spreadsheet would run a name that starts like a formula.
                writer.writerows({**row, "layer": re.sub(r"^(?=[=+@-])", "'", row["layer"])} for row in rows)
    if missed := [name for name in chosen if name not in result.dumps]:
        warnings.warn(
            f"Nothing was captured for {missed}: the block needs a forward and a backward pass in training mode.",
            stacklevel=3,
        )
