"""Tells a golden that returns the wrong shape from a kernel that is wrong, once a result has failed."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Arrays, Config, numpy_dtype
from bn3dlab.core.errors import DefinitionError, HazardError
from bn3dlab.own_kernel import Kernel

_UNWRITTEN = 0xA5


def require_goldens_shapes(kernel: BoundKernel, config: Config, inputs: Arrays) -> None:
    """Raises DefinitionError if the kernel, given more room, fills another of the case's sizes than the golden's."""
    operator, case = kernel.operator, kernel.case
    if not isinstance(operator, Kernel):
        return
    natural = {case.elements, *case.shape, *(array.size for array in inputs.values())}
    specs, variant = operator.output_specs(case), kernel.tiler.variant(config)
    room = {}
    for name, spec in specs.items():
        item_bytes = numpy_dtype(spec.dtype).itemsize
        size = (max(*natural, math.prod(spec.shape)) + 1) * item_bytes
        room[name] = (
            inputs[name].copy() if name in inputs else np.full(size, _UNWRITTEN, np.uint8).view(f"u{item_bytes}")
        )
    buffers = [replace(each, nbytes=room[each.name].nbytes) if each.is_output else each for each in variant.buffers]
    with suppress(HazardError):
        launch = kernel.backend.launcher(replace(variant, buffers=buffers))
        kernel.backend.run(launch, [*(array.copy() for array in inputs.values()), *room.values()])
    for name in specs.keys() - inputs.keys():
        written, shape = (
            room[name] != int.from_bytes(bytes([_UNWRITTEN]) * room[name].itemsize, "little"),
            specs[name].shape,
        )
        extent, size = len(np.trim_zeros(written, "b")), math.prod(shape)
        if (
            extent in natural
            and extent != size
            and (extent > size or size not in natural)
            and written[:extent].mean() > 0.9
        ):
            raise DefinitionError(
                f"The golden gives {name} the shape {shape}, which has {size:,} elements, and the kernel of {case} "
                f"writes {extent:,}. Return the shape that the kernel is meant to write."
            )
