"""An operator that is a vendor-form project. Users meet it as bn3dlab.Project."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import Arrays, Case, Shape, numpy_dtype, parse_dtype
from bn3dlab.core.errors import BackendError, DefinitionError, NoKernel, unknown
from bn3dlab.core.tensors import Tensor
from bn3dlab.operators.base import Expected, Operator, Spec
from bn3dlab.operators.fingerprint import fingerprint
from bn3dlab.operators.knobs import Knob
from bn3dlab.operators.loader import describe
from bn3dlab.operators.options import choose
from bn3dlab.operators.testcases import Testcase
from bn3dlab.operators.tiler import Target
from bn3dlab.own_kernel.tolerance import Tolerance
from bn3dlab.own_kernel.user_functions import as_arrays
from bn3dlab.projects import cases, closeness, kernel_build, plugins
from bn3dlab.projects.binding import Binding, bind
from bn3dlab.projects.host import Host
from bn3dlab.projects.host.records import OpDef
from bn3dlab.projects.judging import Judge, flattened
from bn3dlab.projects.tiler import Parts, ProjectTiler
from bn3dlab.toolchain.build import digest, digest_of


class Adopted(Operator):
    ranks = range(1, 26)  # CANN's most
    folder: Path
    hosts: Mapping[str, Host]  # by chip
    definition: OpDef  # on the first chip
    knobs: Mapping[str, Knob]
    tiling_struct: str | None
    golden: Callable[..., Any] | None
    draw: Callable[[Case, np.random.Generator], Any] | None
    tensor_shapes: Callable[[Shape], Any] | None
    attributes: Mapping[str, Any]
    tolerance: Tolerance
    _plugins: tuple[object, plugins.Plugins] | None = None
    _judge: tuple[object, Judge] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plugins": None, "_judge": None}

    def _plugin_digests(self) -> dict[str, str]:
        return {f"{plugins.FOLDER}/{file.name}": digest_of(file) for file in plugins.files(self.folder)}

    def digests(self) -> dict[str, str]:
        knobs = {name: knob.values for name, knob in self.knobs.items()}
        parts = {"the golden": self.golden, "the inputs function": self.draw, "the tolerance": self.tolerance}
        parts |= {"the knobs": [knobs, self.tiling_struct]}  # type: ignore[dict-item]
        return {name: digest(fingerprint(part)) for name, part in parts.items()} | self._plugin_digests()

    @property
    def plugins(self) -> plugins.Plugins:
        key = self._plugin_digests()
        if self._plugins is None or self._plugins[0] != key:
            names = [kernel_build.snake_case(self.definition.op_type), self.folder.name, self.definition.op_interface]
            try:
                self._plugins = key, plugins.load(self.folder, *filter(None, names))
            except DefinitionError:
                if self.golden is None:
                    raise
                self._plugins = key, plugins.Plugins()  # op.py's golden stands in for one that cannot run here
        return self._plugins[1]

    @property
    def case_lists(self) -> dict[str, Path]:
        files = cases.files(self.folder)
        return {**({"own": files[0]} if len(files) == 1 else {}), **{file.stem: file for file in files}}

    def _shapes(self, shape: Shape) -> Mapping[str, Any]:
        try:
            return dict(self.tensor_shapes(shape)) if self.tensor_shapes else {}
        except Exception as error:
            raise DefinitionError(f"tensor_shapes of {self.name} raised {describe(error)}") from None

    def case(self, shape: Any, dtype: Any = None, layout: str | None = None, **options: Any) -> Case:
        given = options.pop(cases.OPTION, None)
        for name in options.keys() - self.options.keys():
            raise unknown(f"option of {self.name}:", name, self.options)
        attributes = {name: self.options[name].parse(name, value) for name, value in options.items()}
        known = [cases.named(given, lambda: cases.rows(self.folder))] if given else cases.rows(self.folder)
        if given and not attributes:
            own = self.case_of_row(known[0])
            same_shape = shape is None or (isinstance(shape, list | tuple) and tuple(shape) == own.shape)
            if same_shape and dtype in (None, own.dtype) and layout in (None, own.layout):
                return own
        dtype = dtype and parse_dtype(dtype, self.dtypes)
        layout = layout and choose("layout", layout, list(self.layouts))
        defaults = {} if known else self.attributes
        host = self.hosts[self.chips[0]]
        return self.case_of_row(
            cases.like(host, known, (shape, dtype, layout), {**defaults, **attributes}, self._shapes)
        )

    def case_of_row(self, row: Testcase, **defaults: Any) -> Case:
        attributes = {name: value for name, value in defaults.items() if name not in ("dtype", "layout", cases.OPTION)}
        row = replace(row, attributes={**self.attributes, **attributes, **row.attributes})
        if row.outputs is None:
            row = cases.with_outputs(self.hosts[self.chips[0]], row, required=True)
        bind(self.definition, row).warn_of_misspelt_attributes()
        return cases.case_for(self.name, row)

    def case_of(self, given: Mapping[Any, Tensor], shape: Any = None, dtype: Any = None, **options: Any) -> Case:
        """The case of the first tensor, with the shapes and dtypes of the other given ones."""
        case = super().case_of(given, shape, dtype, **options)
        row = self._binding(case).testcase
        inputs = [list(slots) for slots in row.inputs] + [[]] * (len(self.definition.inputs) - len(row.inputs))
        attributes = dict(row.attributes)
        for number, parameter in enumerate(self.definition.inputs):
            if parameter.name in given and parameter.kind != "dynamic":
                tensor, model = given[parameter.name], (inputs[number] or [row.lead])[0]
                inputs[number] = [replace(model, shape=tuple(tensor.shape), dtype=tensors.type_name(tensor))]
                if parameter.by_value:  # the tiling reads it
                    attributes[parameter.name] = tensor.tolist()
            elif parameter.kind == "optional" and number not in given:
                inputs[number] = []
        if [*filter(None, inputs)] == [*filter(None, row.inputs)] and attributes == row.attributes:
            return case
        changed = replace(row, name="", inputs=inputs, attributes=attributes)
        return self.case_of_row(cases.with_outputs(self.hosts[self.chips[0]], changed, required=False))

    @property
    def leading_inputs(self) -> Sequence[str]:
        return self.input_names

    def _binding(self, case: Case) -> Binding:
        assert isinstance(case, cases.ProjectCase)
        return bind(self.definition, case.testcase)

    def size_of(self, case: Case) -> int:
        return self._binding(case).testcase.elements

    def input_specs(self, case: Case) -> dict[str, Spec]:
        (binding := self._binding(case)).require_runnable()
        return {name: Spec(slot.shape, slot.dtype) for name, slot in binding.input_slots.items()}

    def output_specs(self, case: Case) -> dict[str, Spec]:
        return {name: Spec(slot.shape, slot.dtype) for name, slot in self._binding(case).output_slots.items()}

    def inputs(self, case: Case) -> list[Spec]:
        return list(self.input_specs(case).values())

    def outputs(self, case: Case) -> list[Spec]:
        return list(self.output_specs(case).values())

    def keywords(self, case: Case) -> dict[str, Any]:
        return dict(case.options)

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        binding, specs = self._binding(case), self.input_specs(case)
        inputs = binding.draw(seed, list(specs))
        try:
            if self.draw:
                given = as_arrays("inputs", self.draw(case, np.random.default_rng(seed)))
            elif custom := self.plugins.inputs:
                returned = plugins.call(custom, binding.arguments(inputs), binding.keywords(), seed)
                given = dict(zip(inputs, (a for a in flattened(returned) if a is not None), strict=False))
            else:
                given = {}
        except (DefinitionError, MemoryError):
            raise
        except Exception as error:
            raise DefinitionError(f"The input function of {case} raised {describe(error)}") from None
        for name, array in given.items():
            if name not in inputs or array.size != inputs[name].size:
                listed = ", ".join(f"{name} {spec.shape}" for name, spec in specs.items())
                raise DefinitionError(f"The input function gives {name} {array.shape}, and {case} has {listed}.")
            inputs[name] = np.array(array, numpy_dtype(specs[name].dtype), order="C").reshape(specs[name].shape)
        if seed and binding.by_value:  # the tiling was made for these
            inputs |= {name: array for name, array in self.make_inputs(case, 0).items() if name in binding.by_value}
        return inputs

    def tiler(self, case: Case, target: Target) -> ProjectTiler:
        if target.chip is None:
            raise NoKernel(f"{self.name} has no kernel for the {target.name} back end.")
        if target.chip not in self.chips:
            raise BackendError(f"The OpDef of {self.name} does not list {target.chip}, only {list(self.chips)}.")
        assert isinstance(case, cases.ProjectCase)
        if not (self.golden or (self._plugins and self._plugins[1].golden)):
            self._judge = None  # it holds the values of the kernel as it was, which may have been edited since
        host, buffers = self.hosts[target.chip], self.buffers(case)
        binding = bind(definition := host.definition(), case.testcase)
        values = self.make_inputs(case, 0) if binding.by_value else {}
        call = binding.call({name: values[name] for name in binding.by_value})
        kernel = kernel_build.find(self.folder, definition, target.chip)
        parts = Parts(self.folder, host, kernel, self.knobs, self.tiling_struct)
        return ProjectTiler(case, target, parts, binding, call, buffers)

    def _judged(self, case: Case, inputs: Arrays) -> Judge:
        """Kept, since a sweep judges every trial on the same inputs."""
        key = case, [digest(np.ascontiguousarray(array).tobytes()) for array in inputs.values()], self.digests()
        if self._judge is None or self._judge[0] != key:
            own = self.golden or self.plugins.golden or self._default_outputs(case, inputs)
            binding, specs = self._binding(case), self.plugins.tolerance
            self._judge = key, Judge(case, binding, inputs, own, self.golden is not None, self.tolerance, specs)
        return self._judge[1]

    def _default_outputs(self, case: Case, inputs: Arrays) -> Callable[..., Any]:
        """In the place of a golden that the project lacks."""
        raise NotImplementedError

    def expect(self, case: Case, inputs: Arrays, backend: str) -> Iterator[Expected]:
        return self._judged(case, inputs).expect()

    def unjudged(self, case: Case, inputs: Arrays) -> list[str]:
        judge = self._judged(case, inputs)
        return [name for name in judge.slots if name not in judge.answers]

    def blank(self, case: Case, inputs: Arrays, outputs: Arrays) -> None:
        answers = self._judged(case, inputs).answers
        for name, output in outputs.items():
            flat = output.reshape(-1)
            if name in inputs:
                output[...] = inputs[name]
            elif name not in answers:
                flat[:] = 0
            elif flat.dtype.kind in "iub":
                flat[:] = closeness.far_from(answers[name].astype(flat.dtype))
            else:
                flat[:] = np.where(np.isnan(answers[name].astype(np.float32)), 0, np.nan)
