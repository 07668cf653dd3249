"""The user's own operator project, in the vendor's form."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bn3dlab import backends
from bn3dlab.backends.sim import EmulatedLaunch
from bn3dlab.core.case import DTYPES, OTHER_DTYPES, Arrays, Case, Shape
from bn3dlab.core.errors import DefinitionError, InputError, unknown
from bn3dlab.core.tensors import addresses_of
from bn3dlab.emulator import CHIPS
from bn3dlab.operators import Option, choose, loader
from bn3dlab.operators.base import STANDARDS
from bn3dlab.operators.knobs import Knob
from bn3dlab.own_kernel import defining
from bn3dlab.own_kernel.tolerance import Bound, Tolerance
from bn3dlab.projects import cases, kernel_build, plugins
from bn3dlab.projects.adopted import Adopted
from bn3dlab.projects.host import Host
from bn3dlab.projects.tiler import AS_TILED, PLATFORM_KNOBS
from bn3dlab.workspace import PathLike

_KINDS = {"int": int, "float": float, "bool": bool, "str": str}


class Project(Adopted):
    """An operator project, run where it lies. `bn3dlab adopt` writes an op.py that makes one.

    `op_type` picks one of several OpDefs in it. A case is a row of its case files, by `testcase=NAME`, or follows from
    the shape and dtype of the first input. The attributes that are one number or word are options.

    `knobs` lists values to search. `cores` and `ub_bytes` are what the tiling function is told, and are always knobs.
    A name in capitals is a macro of the kernel, and its first value is the default. Any other is a field of the tiling
    data, which by default stays as the tiling function set it; `tiling_struct` names its type, if that is not plain.

    `golden`, `rtol`, `atol` and `standard` are as for `Kernel`, and take the place of the project's own.
    `inputs(case, rng)` returns the inputs that are not to be drawn evenly. `tensor_shapes(shape)` gives other tensors'
    shapes by name, from the first one's. `attributes` has values for those that a case leaves out.
    """

    def __init__(
        self,
        name: str,
        folder: PathLike,
        op_type: str | None = None,
        *,
        knobs: Mapping[str, Iterable[Any]] | None = None,
        tiling_struct: str | None = None,
        golden: Callable[..., Mapping[str, Any]] | None = None,
        inputs: Callable[[Case, np.random.Generator], Mapping[str, Any]] | None = None,
        tensor_shapes: Callable[[Shape], Mapping[str, Any]] | None = None,
        attributes: Mapping[str, Any] | None = None,
        rtol: Bound = None,
        atol: Bound = None,
        standard: str | None = None,
    ) -> None:
        try:
            self.name, self.folder = defining.identifier("The name", name), defining.locate(folder, is_folder=True)
            for what, function in {"golden": golden, "inputs": inputs, "tensor_shapes": tensor_shapes}.items():
                if not (function is None or callable(function)):
                    raise InputError(f"{what} must be a function, not {function!r:.60}.")
            self.golden, self.draw, self.tensor_shapes = golden, inputs, tensor_shapes
            self.knobs = {knob: _knob(knob, values) for knob, values in defining.mapping("knobs", knobs).items()}
            for part in tiling_struct.split("::") if tiling_struct else ():
                defining.identifier("tiling_struct", part)
            self.tiling_struct, self.attributes = tiling_struct, defining.mapping("attributes", attributes)
            self.tolerance = Tolerance(rtol, atol, standard and choose("standard", standard, STANDARDS))
            self._read(op_type)
        except InputError as error:
            raise DefinitionError(f"In the definition of {name}: {error}") from None
        if defining.op_folder() is None:
            loader.defined[name] = self

    def _read(self, op_type: str | None) -> None:
        self.hosts = {chip: Host(self.folder, chip, op_type) for chip in CHIPS}
        listed = next(iter(self.hosts.values())).definition()
        self.chips = [chip for chip in CHIPS if kernel_build.supports(listed, chip)]
        if not self.chips:
            raise InputError(f"Its OpDef lists {', '.join(listed.socs)}, and bn3dlab has {' and '.join(CHIPS)}.")
        definition = self.definition = self.hosts[self.chips[0]].definition()
        if not definition.inputs:
            raise InputError(f"{definition.op_type} has no input, so nothing would give a case its shape.")
        self.input_names = tuple(each.name + "_0" * (each.kind == "dynamic") for each in definition.inputs)
        self.output_names = tuple(each.name for each in definition.outputs)
        names = [attribute.name for attribute in definition.attributes]
        for name in self.attributes.keys() - {*names, *self.input_names}:
            raise unknown("attribute", name, names)
        for name in set(self.tolerance.outputs) - set(self.output_names):
            raise unknown("output in the tolerance:", name, self.output_names)

        self.options = {cases.OPTION: Option("", "A row of the project's case files, by its name.")}
        for each in definition.attributes:
            if each.type in _KINDS and each.name not in (*defining.TAKEN, cases.OPTION, "joint", "max_elements"):
                default = _KINDS[each.type]() if each.default is None else _KINDS[each.type](each.default)
                self.options[each.name] = Option(default, "An attribute; a case's own goes first.")

        rows, first = cases.rows(self.folder), definition.inputs[0]
        leads = [cases.default(rows).lead, *(row.lead for row in rows)] if rows else []
        dtypes = dict.fromkeys([*(lead.dtype for lead in leads), *first.dtypes])
        self.dtypes = [dtype for dtype in dtypes if dtype in (*DTYPES, *OTHER_DTYPES, "float64")] or ["fp32"]
        self.layouts = dict.fromkeys([*(lead.format for lead in leads), *(first.formats or ["ND"])], -1)
        self.default_shape = leads[0].shape or (1,) if leads else None
        self.bench_shapes = (self.default_shape,) if self.default_shape else ()

    @property
    def bench_dtypes(self) -> list[str]:
        return list(self.dtypes[:1])

    @property
    def unproven(self) -> str:
        if self.golden or self.plugins.golden:
            return ""
        return (
            f"{self.name} has no golden, so its values are only compared with those of its default tiling on the "
            f"emulator. Give `golden` in its op.py, or add {self.folder / plugins.FOLDER / 'golden.py'}."
        )

    @property
    def notes(self) -> list[str]:
        unused = [] if self.golden else self.plugins.unused
        return [*filter(None, [self.unproven]), *(f"The project's {name} function is not run." for name in unused)]

    def _default_outputs(self, case: Case, inputs: Arrays) -> Callable[..., Any]:
        kernel = backends.kernel_for(self, case, "sim")
        outputs = {name: inputs.get(name, np.zeros_like(own)).copy() for name, own in self.make_outputs(case).items()}
        for name, value in kernel.tiler.initial.items():
            outputs[name].fill(value)
        launch = EmulatedLaunch(kernel.tiler.variant(kernel.tiler.default), str(kernel.backend.chip))
        copies = [array.copy() for array in inputs.values()]
        launch.trace(addresses_of([*copies, *outputs.values()]))
        return lambda *tensors: list(outputs.values())

    def __repr__(self) -> str:
        return f"Project {self.name}: {self.folder}; knobs: {', '.join(dict.fromkeys([*PLATFORM_KNOBS, *self.knobs]))}"


def _knob(name: Any, given: Any) -> Knob:
    knob = defining.knob(name, given)
    if name in PLATFORM_KNOBS and not (knob.range and min(knob.values) > 0):
        raise InputError(f"The knob {name} must list whole numbers from 1, not {given!r:.60}.")
    if knob.define or name in PLATFORM_KNOBS:
        return knob
    return replace(knob, values=tuple(dict.fromkeys([AS_TILED, *knob.values])), default=AS_TILED, range=None)
