"""Defines `Project`: an operator that is the user's own project, in the vendor's form."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bn3dlab import backends
from bn3dlab.backends.sim import EmulatedLaunch
from bn3dlab.core import tensors
from bn3dlab.core.case import TENSOR_DTYPES, Arrays, Case, Shape, numpy_dtype, parse_dtype, parse_shape
from bn3dlab.core.errors import Bn3dlabError, DefinitionError, InputError
from bn3dlab.core.frozen import once_if_frozen
from bn3dlab.core.tensors import Tensor
from bn3dlab.emulator import CHIPS
from bn3dlab.operators.loader import user_code
from bn3dlab.operators.specs import Option, Spec, choose, require_known
from bn3dlab.operators.testcases import Testcase
from bn3dlab.operators.tiler import Knob, Target
from bn3dlab.operators.tolerance import Bound, Reference, Tolerance
from bn3dlab.own_kernel.golden import TAKEN, Draw, GoldenOperator, drawn, identifier, locate, mapping
from bn3dlab.projects import assets, cases, guesses, kernel_build, support
from bn3dlab.projects.host import Host
from bn3dlab.projects.known_calls import KnownCalls
from bn3dlab.projects.opdef import DETERMINISTIC, SHAPES, Binding, bind
from bn3dlab.projects.task import Task
from bn3dlab.projects.tiler import AS_TILED, PLATFORM_KNOBS, ProjectTiler
from bn3dlab.toolchain.build import digest_of
from bn3dlab.workspace import PathLike

_KINDS = {"int": int, "float": float, "bool": bool, "str": str}
_MOST_TRIED, _LARGEST_TRIED = 4, 1 << 21  # calls and elements, on which a golden is tried first
_MOSTLY = 0.9
_NARROWER = (2.0**56, 2.0**36, 2.0**20)  # sizes whose squares, cubes and sixth powers fp32 can still add up


class Project(GoldenOperator):
    """An operator project, run where it lies. `bn3dlab adopt` writes an op.py that makes one.

    `op_type` picks one of several OpDefs in it. A case is a row of its case files, by `testcase=NAME`, or follows from
    the shape and dtype of the first input. The attributes that are one number or word are options.

    `knobs` lists values to search. `cores` and `ub_bytes` are what the tiling function is told, and are always knobs.
    A name in capitals is a macro of the kernel, and its first value is the default. Any other is a field of the tiling
    data, which by default stays as the tiling function set it; `tiling_struct` names its type, if that is not plain.

    `golden`, `rtol`, `atol` and `standard` are as for `Kernel`, and take the place of the project's own.
    `golden` may also be a `Task`.
    `supports` and `distributions` limit a search, as for `Kernel`.
    `inputs(case, rng)` returns the inputs that are not to be drawn from a range. `tensor_shapes(shape)` gives other
    tensors' shapes by name, from the first one's. `attributes` has values for those that a case leaves out.
    `unwritten` names outputs that the kernel leaves alone by design, and `zeroed` those that its caller zeroes.
    `opbase` is a checkout of the vendor's opbase, for a project on atvoss.
    """

    ranks = range(1, 26)  # CANN's most

    def __init__(
        self,
        name: str,
        folder: PathLike,
        op_type: str | None = None,
        *,
        knobs: Mapping[str, Iterable[Any]] | None = None,
        tiling_struct: str | None = None,
        opbase: PathLike | None = None,
        golden: Callable[..., Mapping[str, Any]] | None = None,
        inputs: Draw | None = None,
        tensor_shapes: Callable[[Shape], Mapping[str, Any]] | None = None,
        attributes: Mapping[str, Any] | None = None,
        rtol: Bound = None,
        atol: Bound = None,
        standard: str | None = None,
        unwritten: Sequence[str] = (),
        zeroed: Sequence[str] = (),
        supports: Callable[[Case], bool] | None = None,
        distributions: Sequence[str] | None = None,
    ) -> None:
        with self._defining(name):
            functions = {"golden": golden, "inputs": inputs, "tensor_shapes": tensor_shapes}
            given = {what: function for what, function in functions.items() if function is not None}
            super().__init__(name, knobs, given, rtol, atol, standard)
            self._declare(unwritten, zeroed)
            self._declare_domain(supports, distributions)
            self.folder = locate(folder, is_folder=True)
            self.opbase = None if opbase is None else locate(opbase, is_folder=True)
            self.task = golden if isinstance(golden, Task) else None
            self.golden = None if self.task else golden
            self.draw = inputs
            self.tensor_shapes = tensor_shapes
            self.knobs = {key: _project_knob(knob) for key, knob in self.knobs.items()}
            for part in tiling_struct.split("::") if tiling_struct else ():
                identifier("tiling_struct", part)
            self.tiling_struct = tiling_struct
            self.attributes = mapping("attributes", attributes)
            self._read(op_type)

    def _read(self, op_type: str | None) -> None:
        support.require_some_kernel(self.folder, self.opbase)
        self.hosts = {chip: Host(self.folder, chip, op_type, self.opbase) for chip in CHIPS}
        listed = next(iter(self.hosts.values())).definition()
        self.chips = [chip for chip in CHIPS if kernel_build.supports(listed, chip)]
        if not self.chips:
            raise InputError(f"Its OpDef lists {', '.join(listed.socs)}, and bn3dlab has {' and '.join(CHIPS)}.")
        self._chip = backends.emulated_chip(self)  # that of the kernel last bound, which the reference is for
        definition = self.definition = self.hosts[self.chips[0]].definition()
        if not definition.inputs:
            raise InputError(f"{definition.op_type} has no input, so nothing would give a case its shape.")
        self.input_names = tuple(each.name + "_0" * (each.kind == "dynamic") for each in definition.inputs)
        self.output_names = tuple(each.name for each in definition.outputs)
        names = [attribute.name for attribute in definition.attributes]
        require_known("attribute", [name for name in self.attributes if name not in self.input_names], names)
        require_known("output in the tolerance:", self.tolerance.outputs, self.output_names)
        require_known("output", [*self.unwritten, *self.zeroed], self.output_names)

        self.options = {cases.OPTION: Option("", "A row of the project's case files, by its name.")}
        for each in definition.attributes:
            if each.type in _KINDS and each.name not in (*TAKEN, cases.OPTION, "joint", "max_elements"):
                default = _KINDS[each.type]() if each.default is None else _KINDS[each.type](each.default)
                option = Option(default, "An attribute; a row's own goes first.")
                with suppress(KeyError, InputError):  # op.py may give 1 for True
                    option = replace(option, default=option.parse(each.name, self.attributes[each.name]))
                self.options[each.name] = option

        self.options.setdefault(DETERMINISTIC, Option(False, "Tells the tiling and the kernel to be deterministic."))

        rows = self._listed
        first = definition.inputs[0]
        leads = [cases.default(rows).lead, *(row.lead for row in rows)] if rows else []
        dtypes = dict.fromkeys([*(lead.dtype for lead in leads), *first.dtypes])
        self.dtypes = [dtype for dtype in dtypes if dtype in TENSOR_DTYPES] or ["fp32"]
        self.layouts = dict.fromkeys([*(lead.format for lead in leads), *(first.formats or ["ND"])], -1)
        self.layouts |= dict.fromkeys(cases.PLAIN_FORMATS if "ND" in self.layouts else (), -1)
        self.default_shape = leads[0].shape or (1,) if leads else None
        self.bench_shapes = (self.default_shape,) if self.default_shape else ()

    @property
    def _listed(self) -> list[Testcase]:
        return self.task.rows if self.task else cases.rows(self.folder)

    @property
    def bench_dtypes(self) -> list[str]:
        return list(self.dtypes[:1])

    @property
    def unproven(self) -> str:  # type: ignore[override]
        if self.golden or (self.own_assets.golden and (self.tolerance != Tolerance() or not self.own_assets.unused)):
            return ""
        if self.own_assets.golden:
            return (
                f"The project's {' and '.join(self.own_assets.unused)} function is not run, and decides what is right. "
                "So its values are only compared with those of its default tiling on the emulator. In its op.py, give "
                "`golden`, or a tolerance by which the project's golden is to judge every element."
            )
        if self.own_assets.problem:
            return (
                f"The project's golden cannot be used: {self.own_assets.problem} So the values are only compared with "
                "those of the default tiling."
            )
        return (
            f"{self.name} has no golden, so its values are only compared with those of its default tiling on the "
            f"emulator. Give `golden` in its op.py, or add {self.folder / assets.FOLDER / 'golden.py'}."
        )

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        unused = [] if self.golden or self.unproven else self.own_assets.unused
        source = "" if self.golden or self.unproven else self.own_assets.source
        said = filter(None, [self.unproven, source and f"The golden is {source}."])
        return [*said, *(f"The project's {name} function is not run." for name in unused)]

    @once_if_frozen
    def _asset_digests(self) -> dict[str, str]:
        return {str(file.relative_to(self.folder)): digest_of(file) for file in assets.all_files(self.folder)}

    def digests(self) -> dict[str, str]:
        knobs = [{name: knob.values for name, knob in self.knobs.items()}, self.tiling_struct]
        parts = {"the golden": self.task or self.golden, "the inputs function": self.draw, "the knobs": knobs}
        return self._digest(parts) | self._asset_digests()

    @property
    def own_assets(self) -> assets.Assets:
        return self._cache.get("assets", self._asset_digests(), self._load_assets)

    def _load_assets(self) -> assets.Assets:
        if self.task:
            return assets.Assets(self.task.results, self.task.valid_inputs, source=f"that of {self.task}")
        names = [kernel_build.snake_case(self.definition.op_type), self.folder.name, self.definition.op_interface]
        found = assets.load(self.folder, self.definition, *filter(None, names))
        errors = []
        with suppress(Bn3dlabError):  # a fault of the host code is no reason to doubt the golden
            for row in [] if self.golden or not found.golden else self._known.small[:_MOST_TRIED]:
                self._binding(cases.case_for(self.name, row)).require_runnable()
                try:
                    share = self._finite_share(found, row)
                except DefinitionError as error:
                    errors.append(str(error))
                    continue
                if share < _MOSTLY and not self._listed:
                    with suppress(DefinitionError):
                        found.needs_positives = self._finite_share(found, guesses.with_positives(row)) > share
                return found
        if not errors:
            return found
        try:
            self._finite_share(replace(found, golden=None), row)
        except DefinitionError:
            found = replace(found, inputs=None, lacks_inputs=True)
        # It may have refused values that we made up, such as an index.
        is_doubtful = not self._listed and "ModuleNotFoundError" not in errors[0]
        return replace(found, golden=None, problem=errors[0], lacks_inputs=found.lacks_inputs or is_doubtful)

    def _finite_share(self, found: assets.Assets, row: Testcase) -> float:
        """Tries the project's input function and golden. Returns the least share of finite values in an output."""
        case = cases.case_for(self.name, row)
        inputs = self._draw(case, 0, np.inf, found)
        answers = self._golden(case, found.golden).reference(inputs, Tolerance(), {}).answers if found.golden else {}
        return min((float(np.isfinite(each).mean()) for each in answers.values()), default=0)

    def _in_domain(self, rows: Sequence[Testcase]) -> list[Testcase]:
        """Keeps the inputs of calls that give no range where the golden is defined, as for a logarithm."""
        is_needed = not (self._listed or self.golden) and self.own_assets.needs_positives
        return [guesses.with_positives(row) if is_needed else row for row in rows]

    def _is_judgeable(self, row: Testcase) -> bool:
        if self.golden or self.unproven:
            return all(np.isfinite(slot.span[:2]).any() for slots in row.inputs for slot in slots)
        with suppress(Bn3dlabError):
            return row.elements > _LARGEST_TRIED or self._finite_share(self.own_assets, row) > 0
        return False

    @property
    def case_lists(self) -> dict[str, Path]:  # type: ignore[override]
        files = [self.task.folder / "cases.csv"] if self.task else cases.files(self.folder)
        return {**({"own": files[0]} if len(files) == 1 else {}), **{file.stem: file for file in files}}

    def _shapes(self, shape: Shape) -> Mapping[str, Any]:
        with user_code(f"tensor_shapes of {self.name} raised"):
            return dict(self.tensor_shapes(shape)) if self.tensor_shapes else {}

    def case(self, shape: Any, dtype: Any = None, layout: str | None = None, **options: Any) -> Case:
        given = options.pop(cases.OPTION, None)
        require_known(f"option of {self.name}:", options, self.options)
        attributes = {name: self.options[name].parse(name, value) for name, value in options.items()}
        known = [cases.named(given, self._listed)] if given else self._known.rows
        if given and not attributes:
            own = self.case_of_row(known[0])
            same_shape = shape is None or (isinstance(shape, list | tuple) and tuple(shape) == own.shape)
            if same_shape and dtype in (None, own.dtype) and layout in (None, own.layout):
                return own
        dtype = dtype and parse_dtype(dtype, self.dtypes)
        layout = layout and choose("layout", layout, list(self.layouts))
        is_guess = not known
        known = known or self._known.guessed(None if shape is None else parse_shape(shape, 0), dtype)
        known = known if given else self._in_domain(known)
        row = cases.like(self.hosts[self.chips[0]], known, (shape, dtype, layout), attributes, self._shapes)
        if layout and not cases.has_axes_for(row, layout, [] if is_guess else known):
            raise InputError(f"The layout {layout} needs a shape of {len(layout)} axes, not {row.lead.shape}.")
        return self.case_of_row(guesses.named(self.definition, row) if is_guess and not self.tensor_shapes else row)

    @property
    @once_if_frozen
    def _known(self) -> KnownCalls:
        hosts = {chip: self.hosts[chip] for chip in self.chips}
        files = [path for part in ("tests", "examples", "op_host") for path in (self.folder / part).rglob("*.*")]
        changed = [(path, path.lstat().st_mtime_ns) for path in files]
        return self._cache.get("known", changed, lambda: KnownCalls(hosts, self._listed, self.attributes, self._shapes))

    @property
    def guesses_cases(self) -> bool:  # type: ignore[override]
        known = self._known
        if self.own_assets.lacks_inputs and not self.draw:
            return True
        return known.are_guessed and not (self.tensor_shapes or (known.rows and (self.draw or self.own_assets.inputs)))

    def _pinned(self, rows: Iterable[Testcase], pins: Mapping[str, Any]) -> list[Case]:
        """Returns the cases of those rows that have what the user has asked for."""
        options = {name: self.options[name].parse(name, pins[name]) for name in pins.keys() & self.options.keys()}
        dtype = pins.get("dtype") and parse_dtype(pins["dtype"], self.dtypes)
        layout = pins.get("layout") and choose("layout", pins["layout"], list(self.layouts))
        return [
            self.case_of_row(row)
            for row in rows
            if dtype in (None, row.lead.dtype) and layout in (None, row.lead.format)
            if options.items() <= ({DETERMINISTIC: False} | self.definition.defaults | row.attributes).items()
        ]

    def examples(self, pins: Mapping[str, Any]) -> list[Case]:
        rows = self._in_domain(self._known.examples)
        first = next(filter(self._is_judgeable, rows), rows[0])  # a search stops if it cannot judge its first case
        rows = [first, *(row for row in rows if row is not first)]
        if own := self._pinned(rows, pins):
            return own
        layout = pins.get("layout") and choose("layout", pins["layout"], list(self.layouts))
        rows = [row for row in rows if cases.has_axes_for(row, layout, [])] or rows
        return [self.case(None, **pins, testcase=cases.case_for(self.name, row).options[cases.OPTION]) for row in rows]

    def variations(self, case: Case, pins: Mapping[str, Any]) -> list[Case]:
        return self._pinned(self._in_domain(self._known.variations(self._binding(case).testcase)), pins)

    def reshaped(self, case: Case, shape: Shape) -> Case:
        assert isinstance(case, cases.ProjectCase)
        return self.case_of_row(self._known.reshaped(case.testcase, shape))

    def case_of_row(self, row: Testcase, **defaults: Any) -> Case:
        attributes = {name: value for name, value in defaults.items() if name not in ("dtype", "layout", cases.OPTION)}
        row = replace(row, attributes={**self.attributes, **attributes, **row.attributes})
        if row.outputs is None:
            row = cases.with_outputs(self.hosts[self.chips[0]], row, required=True)
        bind(self.definition, row).warn_of_misspelt_attributes()
        return cases.case_for(self.name, row)

    def chips_of(self, case: Case) -> list[str]:
        """Names the chips that a case is meant for: those of its row's soc_series or folder, else the OpDef's."""
        assert isinstance(case, cases.ProjectCase)
        return [chip for chip in self.chips if chip in case.chips] or list(self.chips)

    def case_of(self, given: Mapping[Any, Tensor], shape: Any = None, dtype: Any = None, **options: Any) -> Case:
        """Returns the case of the first tensor, with the shapes and dtypes of the other given ones.

        The tensors were not made for a row, so they have its attributes only if `testcase` names it.
        """
        case = super().case_of(given, shape, dtype, **options)
        row = self._binding(case).testcase
        inputs = [list(slots) for slots in row.inputs] + [[]] * (len(self.definition.inputs) - len(row.inputs))
        attributes = dict(row.attributes)
        if not options.get(cases.OPTION):
            chosen = {name: value for name, value in attributes.items() if name in (*options, *self.input_names)}
            attributes = self.attributes | chosen
            known = self.definition.defaults | attributes
            if lacking := [
                each.name for each in self.definition.attributes if each.required and each.name not in known
            ]:
                raise InputError(
                    f"{lacking[0]} has no default. Give it, name a row (--testcase), or put it in op.py's `attributes`."
                )
        for number, parameter in enumerate(self.definition.inputs):
            if parameter.name in given and parameter.kind != "dynamic":
                tensor = given[parameter.name]
                model = (inputs[number] or [row.lead])[0]
                inputs[number] = [replace(model, shape=tuple(tensor.shape), dtype=tensors.type_name(tensor))]
                if parameter.by_value:  # the tiling reads it
                    attributes[parameter.name] = tensor.tolist()
            elif parameter.kind == "optional" and number not in given:
                inputs[number] = []
        if [*filter(None, inputs)] == [*filter(None, row.inputs)] and attributes == row.attributes:
            return case
        changed = replace(row, name="", inputs=inputs, attributes=attributes, chips=())
        return self.case_of_row(cases.with_outputs(self.hosts[self.chips[0]], changed, required=False))

    @property
    def leading_inputs(self) -> Sequence[str]:
        return self.input_names

    def _binding(self, case: Case) -> Binding:
        assert isinstance(case, cases.ProjectCase)
        return replace(bind(self.definition, case.testcase), chip=self._chip)

    def _tensors_of(self, case: Case, outputs: Collection[str]) -> list[str]:
        pairs = zip(self.definition.outputs, self._binding(case).outputs, strict=False)
        return [name for each, slots in pairs if each.name in outputs for name in slots]

    def size_of(self, case: Case) -> int:
        return self._binding(case).testcase.elements

    def input_specs(self, case: Case) -> dict[str, Spec]:
        (binding := self._binding(case)).require_runnable()
        return {name: Spec(slot.shape, slot.dtype) for name, slot in binding.input_slots.items()}

    def output_specs(self, case: Case) -> dict[str, Spec]:
        return {name: Spec(slot.shape, slot.dtype) for name, slot in self._binding(case).output_slots.items()}

    def keywords(self, case: Case) -> dict[str, Any]:
        return dict(case.options)

    def options_of(self, case: Case) -> dict[str, Any]:
        return self._binding(case).attributes()

    def make_inputs(self, case: Case, seed: int) -> Arrays:
        """Draws from the row's ranges, narrowed if need be: where fp32 overflows on the way, no one result is right."""
        inputs = self._draw(case, seed, np.inf, self.own_assets)
        spans = [slot.span for slot in self._binding(case).input_slots.values() if slot.dtype in ("fp32", "bf16")]
        with suppress(DefinitionError):  # a golden may insist on its own dtypes
            if any(abs(end) > _NARROWER[-1] for span in spans for end in span) and not self.unproven:
                golden = self._golden(case, self.golden or self.own_assets.golden)
                for largest in _NARROWER if golden.overflows(inputs) else ():
                    if not golden.overflows(narrowed := self._draw(case, seed, largest, self.own_assets)):
                        said = f"{case}: the golden overflows in fp32, so the inputs are drawn within ±{largest:.0e}."
                        warnings.warn(said, stacklevel=1)
                        return narrowed
        return inputs

    def _draw(self, case: Case, seed: int, largest: float, own: assets.Assets) -> Arrays:
        inputs = self._binding(case).draw(seed, list(self.input_specs(case)), largest)
        return self._customised(case, inputs, seed, own)

    def made_valid(self, case: Case, inputs: Arrays, seed: int) -> Arrays:
        own = self.own_assets
        return self._customised(case, inputs, seed, own) if own.inputs and not self.draw else inputs

    def _customised(self, case: Case, inputs: Arrays, seed: int, own: assets.Assets) -> Arrays:
        """Lets op.py's input function, or else the project's, replace inputs."""
        binding, specs = self._binding(case), self.input_specs(case)
        given = {}
        if self.draw:
            given = drawn(self.draw, case, seed)
        elif custom := own.inputs:
            with user_code(f"The input function of {case} raised"):
                arrays = assets.flattened(assets.call(custom, binding.arguments(inputs), binding.keywords(), seed))
            with_absent = [name for slots in binding.inputs for name in slots or [""]]
            pairs = zip(inputs if len(arrays) == len(inputs) else with_absent, arrays, strict=False)
            given = {name: array for name, array in pairs if name and array is not None}
        elif not self._listed:
            given = guesses.distinct_indices(binding, seed)
        for name, array in given.items():
            if name not in inputs or array.size != inputs[name].size:
                listed = ", ".join(f"{name} {spec.shape}" for name, spec in specs.items())
                raise DefinitionError(f"The input function gives {name} {array.shape}, and {case} has {listed}.")
            inputs[name] = np.array(array, numpy_dtype(specs[name].dtype), order="C").reshape(specs[name].shape)
        if seed and binding.by_value:  # the tiling was made for these
            inputs |= {name: array for name, array in self.make_inputs(case, 0).items() if name in binding.by_value}
        return inputs

    def tiler(self, case: Case, target: Target) -> ProjectTiler:
        assert isinstance(case, cases.ProjectCase)
        self._cache.forget("stand-in")  # for a golden: the values of a kernel that may have been edited since
        if (chip := self._chip_of(target)) != self._chip:
            self._chip = chip
            self._cache.forget("reference")
        tiler = ProjectTiler(self, case, target, self.hosts[chip], self.tiling_struct)
        tiler.initial = {**tiler.initial, **self.zeros(case)}
        return tiler

    def _reference(self, case: Case, inputs: Arrays) -> Reference:
        self._notice_changes()
        return super()._reference(case, inputs)

    def blank(self, case: Case, inputs: Arrays, outputs: Arrays) -> None:
        super().blank(case, inputs, outputs)
        if self.unproven and self.own_assets.golden:  # its own comparison may pass over elements that stay unwritten
            for name in outputs.keys() - inputs.keys():
                outputs[name].fill(0)

    def settle(self, case: Case, outputs: Arrays) -> None:
        for row, name in zip(outputs.get(SHAPES, ()), self._binding(case).shaped_by_kernel, strict=True):
            row[0] &= ~np.uint64(1 << 31)  # which says that the axes have 64 bits
            row[min(int(row[0]), len(row)) + 1 :] = 0
            outputs[name].reshape(-1)[math.prod(row[1 : int(row[0]) + 1].tolist()) :] = 0

    def excuse_clamped(self, case: Case, inputs: Arrays, outputs: Arrays) -> bool:
        """Replaces each NaN where the project's own golden clamps an input by its answer. Tells if there was one."""
        if self.golden or self.task or self.unproven:
            return False
        answers, found = self._reference(case, inputs).answers, False
        with np.errstate(all="ignore"), suppress(DefinitionError):
            for name, beyond in guesses.beyond_domain(lambda own: self._run_golden(case, own).answers, inputs).items():
                flat = outputs[name].reshape(-1)
                places = beyond & np.isnan(flat)
                flat[places] = answers[name][places]
                found |= bool(places.any())
        return found

    def _golden(self, case: Case, function: Any) -> assets.Golden:
        unasked = [] if self.golden else guesses.switched_off(self._binding(case))
        unwritten = self._tensors_of(case, [*self.unwritten, *unasked])
        return assets.Golden(case, self._binding(case), function, self.golden is not None, unwritten)

    def _run_golden(self, case: Case, inputs: Arrays) -> Reference:
        function = self._default_outputs(case, inputs) if self.unproven else self.golden or self.own_assets.golden
        return self._golden(case, function).reference(inputs, self.tolerance, self.own_assets.tolerance)

    def _default_outputs(self, case: Case, inputs: Arrays) -> Callable[..., Any]:
        """Returns a stand-in for a missing golden: the values that the default tiling gives on the emulator."""
        kernel = backends.kernel_for(self, case, "sim", self._chip)
        launch = EmulatedLaunch(kernel.tiler.variant(kernel.tiler.default), str(kernel.backend.chip))

        def run_on(filling: int) -> Arrays:
            outputs = {name: np.full_like(own, filling) for name, own in self.make_outputs(case).items()}
            outputs |= {name: inputs[name].copy() for name in outputs.keys() & inputs.keys()}
            for name, value in kernel.tiler.initial.items():
                outputs[name].fill(value)
            copies = [array.copy() for array in inputs.values()]
            launch.trace(tensors.addresses_of([*copies, *outputs.values()]))
            return outputs

        # An output that is left wholly alone, beside others that are not, may be meant to be. Only a golden knows.
        outputs = run_on(0)
        alone = [name for name, own in outputs.items() if name != SHAPES and not own.tobytes().strip(b"\0")]
        if 0 < len(alone) < len(outputs) and not self._binding(case).shaped_by_kernel:
            alone = [name for name, own in run_on(1).items() if name in alone and (own == 1).all()]
        else:
            alone = []
        self.settle(case, outputs)
        for row, name in zip(outputs.pop(SHAPES, ()), self._binding(case).shaped_by_kernel, strict=True):
            if math.prod(shape := row[1 : int(row[0]) + 1].tolist()) <= outputs[name].size:
                outputs[name] = outputs[name].reshape(-1)[: math.prod(shape)].reshape(shape)
        return lambda *arrays: [None if name in alone else own for name, own in outputs.items()]

    def __repr__(self) -> str:
        return f"Project {self.name}: {self.folder}; knobs: {', '.join(dict.fromkeys([*PLATFORM_KNOBS, *self.knobs]))}"


def _project_knob(knob: Knob) -> Knob:
    """Checks a platform knob's values, and makes what the tiling function set the default of a tiling field."""
    if knob.name in PLATFORM_KNOBS and not (knob.range and min(knob.values) > 0):
        raise InputError(f"The knob {knob.name} must list whole numbers from 1, not {list(knob.values)!r:.60}.")
    if knob.define or knob.name in PLATFORM_KNOBS:
        return knob
    return replace(knob, values=tuple(dict.fromkeys([AS_TILED, *knob.values])), default=AS_TILED, range=None)
