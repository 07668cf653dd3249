"""Tells a golden that returns the wrong shape from a kernel that is wrong, once a result has failed."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bn3dlab.backends.bound import BoundKernel
from bn3dlab.core.case import Arrays, Config, numpy_dtype
from bn3dlab.core.errors import DefinitionError, HazardError, InputError
from bn3dlab.own_kernel import Kernel

_UNWRITTEN = 0xA5


def require_goldens_shapes(kernel: BoundKernel, config: Config, inputs: Arrays) -> None:
    """Raises DefinitionError if the kernel, given more room, fills another of the case's sizes than the golden's."""
    operator, case = kernel.operator, kernel.case
    if not (isinstance(operator, Kernel) and case.elements and (problem := _misfit(kernel, config, inputs))):
        return
    # In a small case an overrun can reach such a size by chance, so the definition's own shape must show it too.
    with suppress(InputError):
        usual = operator.reshaped(case, operator.default_shape or (*case.shape[:-1], case.shape[-1] + 256))
        if usual != case:
            other = BoundKernel(operator, usual, kernel.backend)
            if not _misfit(other, config, operator.make_inputs(usual, 0)):
                return
    raise DefinitionError(problem)


def _misfit(kernel: BoundKernel, config: Config, inputs: Arrays) -> str:
    operator, case = kernel.operator, kernel.case
    natural = {case.elements, *case.shape, *(array.size for array in inputs.values())}
    specs, variant = operator.output_specs(case), kernel.tiler.variant(config)
    if any(spec.nibbles for spec in specs.values()):
        return ""
    room = {name: inputs[name].copy() for name in specs if name in inputs}
    fresh = {name: spec for name, spec in specs.items() if name not in inputs}
    for name, spec in fresh.items():  # a row of bytes for each element
        rows = max(*natural, math.prod(spec.shape)) + 1
        room[name] = np.full((rows, numpy_dtype(spec.dtype).itemsize), _UNWRITTEN, np.uint8)
    buffers = [replace(each, nbytes=room[each.name].nbytes) if each.is_output else each for each in variant.buffers]
    with suppress(HazardError):
        launch = kernel.backend.launcher(replace(variant, buffers=buffers))
        kernel.backend.run(launch, [*(array.copy() for array in inputs.values()), *(room[name] for name in specs)])
    for name, spec in fresh.items():
        written = np.trim_zeros((room[name] != _UNWRITTEN).any(axis=1), "b")
        extent, size = written.size, math.prod(spec.shape)
        # A kernel that stops short of a size that suits the case has rather lost some of its work.
        if extent in natural and (extent > size or size not in natural) and written.mean() > 0.9:
            return (
                f"The golden gives {name} the shape {spec.shape}, which has {size:,} elements, and the kernel of "
                f"{case} writes {extent:,}. Return the shape that the kernel is meant to write."
            )
    return ""
