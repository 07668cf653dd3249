"""Defines `Task`: a task of cann-bench, whose golden and cases a `Kernel` or a `Project` can be held to."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bn3dlab.cases.case_file import read_testcases
from bn3dlab.core import tensors
from bn3dlab.core.case import Arrays, Case, numpy_dtype
from bn3dlab.core.errors import DefinitionError, Infeasible, InputError
from bn3dlab.operators.fingerprint import Cache
from bn3dlab.operators.testcases import Testcase
from bn3dlab.own_kernel.golden import locate
from bn3dlab.projects import assets
from bn3dlab.projects.opdef import Binding, OpDef, Parameter, bind
from bn3dlab.projects.relations import Relations
from bn3dlab.toolchain.build import digest_of
from bn3dlab.workspace import PathLike

_FILES = ("proto.yaml", "golden.py", "cases.csv")


class Task:
    """A folder of cann-bench with proto.yaml, golden.py and cases.csv. Give it as an operator's `golden`.

    A `Kernel` also takes its `inputs`, `options` and `dtypes`, and has the task's names for the tensors. A `Project`
    gets the tensors by position and the attributes by name, and has the task's cases in the place of its own.
    """

    def __init__(self, folder: PathLike) -> None:
        import yaml  # slow to import

        self.folder = locate(folder, is_folder=True)
        if lacking := [name for name in _FILES if not (self.folder / name).is_file()]:
            raise DefinitionError(f"{self.folder} is no task of cann-bench: it has no {lacking[0]}.")
        self._digests = [digest_of(self.folder / name) for name in _FILES]  # for the key of a study
        self._cache = Cache()
        try:
            proto = yaml.safe_load((self.folder / "proto.yaml").read_bytes())["operator"]
            self._function = proto["schema"].partition("(")[0].strip()
            inputs = tuple(Parameter(each["name"], "optional", (), ()) for each in proto["inputs"])
            self._definition = OpDef(proto["name"], inputs, (), (), ())
            self._outputs = [each["name"] for each in proto["outputs"]]
            self._attributes = [each["name"] for each in proto.get("attrs") or []]
        except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
            raise DefinitionError(f"{self.folder / 'proto.yaml'} does not describe a task: {error!r}") from None
        if not self.rows:
            raise DefinitionError(f"{self.folder / 'cases.csv'} has no case that can be read.")

    def __repr__(self) -> str:
        return f"Task {self._definition.op_type}: {self.folder}"

    @property
    def rows(self) -> list[Testcase]:
        return self._cache.get("rows", None, lambda: read_testcases(self.folder / "cases.csv"))

    @property
    def _module(self) -> dict[str, Any]:
        return self._cache.get("module", None, lambda: assets.run_file(self.folder / "golden.py"))

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(row.lead.dtype for row in self.rows))

    @property
    def options(self) -> dict[str, Any]:
        """The attributes that are one number or word, each with the golden's default or else its first value."""
        parameters = inspect.signature(self._module[self._function]).parameters
        options = {}
        for name in self._attributes:
            values = [getattr(parameters.get(name), "default", None), *(row.attributes.get(name) for row in self.rows)]
            if plain := [value for value in values if isinstance(value, int | float | str)]:
                options[name] = float(plain[0]) if any(isinstance(each, float) for each in plain) else plain[0]
        return options

    def _run(self, function: Callable[..., Any], arrays: list[Any], given: Mapping[str, Any], seed: int = 0) -> Any:
        import torch

        names = [each.name for each in self._definition.inputs]
        if any(array is not None for array in arrays[len(names) :]):
            raise TypeError(f"the task takes only {', '.join(names)}")
        named = {name: tensors.as_torch(array) for name, array in zip(names, arrays, strict=False)}
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return assets.call(function, named, {name: given[name] for name in self._attributes if name in given}, seed)

    def results(self, /, *arrays: Any, **attributes: Any) -> Any:
        """Runs the golden on the inputs in the task's order."""
        if self._function not in self._module:
            raise DefinitionError(f"{self.folder / 'golden.py'} has no function {self._function}.")
        return self._run(self._module[self._function], list(arrays), attributes)

    def valid_inputs(self, /, *arrays: Any, **attributes: Any) -> Any:
        """Passes drawn inputs through the task's `get_input`, if it has one."""
        return self._run(self._module["get_input"], list(arrays), attributes) if "get_input" in self._module else arrays

    def __call__(self, /, **given: Any) -> Arrays:
        results = self.results(*(given.get(each.name) for each in self._definition.inputs), **given)
        pairs = zip(self._outputs, assets.flattened(results), strict=False)
        return {name: array for name, array in pairs if array is not None}

    def _binding(self, case: Case) -> Binding:
        """Returns the task's row for a case, or the nearest one carried over to its shape."""

        def likeness(row: Testcase) -> tuple[bool, ...]:
            options = row.attributes.items() <= case.options.items()
            return len(row.lead.shape) == len(case.shape), row.lead.shape == case.shape, options, is_plain(row)

        def is_plain(row: Testcase) -> bool:
            return all(1e4 > abs(slot.span[0] - slot.span[1]) > 0 for slots in row.inputs for slot in slots)

        row = max((row for row in self.rows if row.lead.dtype == case.dtype), key=likeness, default=None)
        if row is None:
            raise Infeasible(f"The task {self._definition.op_type} has no {case.dtype} case.")
        if any(len(slots) > 1 for slots in row.inputs):
            raise DefinitionError(f"The task {self._definition.op_type} has lists of tensors, which need a project.")
        if row.lead.shape != case.shape:
            try:
                row = Relations(self._definition, row, self.rows, ()).at(case.shape, {}, infers=True)
            except InputError as error:
                raise Infeasible(str(error)) from None
        return bind(self._definition, replace(row, attributes={}))

    def inputs(self, case: Case, rng: np.random.Generator) -> Arrays:
        """Draws a `Kernel`'s inputs in the shapes and ranges of the task's cases."""
        binding = self._binding(case)
        drawn = binding.draw(int(rng.integers(1 << 31)), list(binding.input_slots))
        arguments = binding.arguments(drawn)
        valid = zip(arguments, assets.flattened(self.valid_inputs(*arguments.values(), **case.options)), strict=False)
        slots = binding.input_slots
        return drawn | {name: each.astype(numpy_dtype(slots[name].dtype)) for name, each in valid if each is not None}
