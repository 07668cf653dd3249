"""Takes an ATK test as a golden and as cases, where the aclnn function's arguments plainly are the kernel's."""

import json
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bn3dlab.core import tensors
from bn3dlab.core.case import type_name
from bn3dlab.core.errors import DefinitionError
from bn3dlab.operators.testcases import Slot, Testcase
from bn3dlab.projects.host.sources import code
from bn3dlab.projects.kernel_build import plain
from bn3dlab.projects.opdef import OpDef

_MOST_CALLS = 200
_ARITHMETIC = re.compile(r"l0op::(Mul|Muls|Add|Sub|Div|RealDiv|Axpy|ReduceSumOp)\(")
Argument = Sequence[Mapping[str, Any]]  # ATK's entry for an argument, or one for each item of a list


def is_own(function: str, op_type: str, any_version: bool = False) -> bool:
    """Tells whether an aclnn function has the operator's name. With `any_version`, aclnnRelu is also ReluV2's."""
    own = {plain(op_type), re.sub(r"v\d$", "", plain(op_type))} if any_version else {plain(op_type)}
    return plain(function).replace("backward", "grad").removeprefix("aclnn") in own


def _stem(name: str) -> str:
    return re.sub("(optional|ref)+$", "", plain(name)).replace("epsilon", "eps")


def _arguments(call: Mapping[str, Any]) -> list[Argument]:
    return [each if isinstance(each, list) else [each] for each in call["inputs"]]


def _meanings(arguments: Sequence[Argument], definition: OpDef) -> list[str | None]:
    """Names the input or the attribute that each argument is. Raises DefinitionError if that is in doubt."""
    inputs = {_stem(each.name): each.name for each in definition.inputs}
    attributes = {_stem(each.name): each for each in definition.attributes}
    meanings: list[str | None] = []
    operands = {}
    for number, (first, *_) in enumerate(arguments):
        stem, is_tensor = _stem(first["name"] or ""), first["type"].startswith("tensor")
        alike = [each for own, each in attributes.items() if len(stem) > 3 and stem in own]
        attribute = None if is_tensor else attributes.get(stem, alike[0] if len(alike) == 1 else None)
        if attribute and (attribute.type == "str") != first["dtype"].startswith("str"):  # a number may stand for a word
            raise DefinitionError(f"its {first['name']} has another type than the attribute {attribute.name}")
        meanings.append(attribute.name if attribute else None)
        if not attribute and not first["type"].startswith("attr"):
            operands[number] = stem
    if all(stem in inputs for stem in operands.values()):
        names = [inputs[stem] for stem in operands.values()]
    else:  # by position, unless a name or a gradient stands elsewhere
        pairs = list(zip(operands.values(), inputs, strict=False))
        gradients = [[bool(re.search("grad|^dy$", name)) for name in side] for side in zip(*pairs, strict=True)]
        moved = any(theirs != ours and theirs in inputs for theirs, ours in pairs)
        left = definition.inputs[len(operands) :]
        fit = len(operands) <= len(inputs) and all(each.kind == "optional" for each in left)
        if not fit or moved or (all(map(any, gradients)) and gradients[0] != gradients[1]):
            raise DefinitionError(f"it takes {', '.join(operands.values())}, and the kernel {', '.join(inputs)}")
        names = list(inputs.values())[: len(operands)]
    for number, name in zip(operands, names, strict=True):
        meanings[number] = name
    needed = [each.name for each in definition.inputs if each.kind != "optional"]
    if lacking := [name for name in needed if name not in meanings]:
        raise DefinitionError(f"it has no argument for {lacking[0]}")
    return meanings


class _BaseApi:
    """Stands in for the class that ATK's executors derive from."""

    device, device_id, output = "cpu", 0, None

    def __init__(self, task_result: Any) -> None:
        self.task_result = task_result

    def init_by_input_data(self, input_data: Any) -> None:
        pass


class _NamedFunction(_BaseApi):
    """ATK's own executor, which calls the function of torch that a case names."""

    def __call__(self, input_data: Any, with_output: bool) -> Any:
        return pkgutil.resolve_name(self.task_result.case_config.name)(*input_data.args, **input_data.kwargs)


@contextmanager
def _stand_ins(text: str, registered: dict[str, type]) -> Iterator[None]:
    """Lets an executor import ATK, and the libraries that it names in an import alone."""
    from unittest.mock import MagicMock  # slow to import

    def register(name: str) -> Callable[[type], type]:
        return lambda api: registered.setdefault(name, api)

    names = re.findall(r"^\s*(?:from|import) +((?:atk|torch_npu)\b[\w.]*)", text, re.M)
    names += [name for name, alias in re.findall(r"^import (\w+) as (\w+)", text, re.M) if f"{alias}." not in text]
    packages = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
    stand_in = MagicMock(register=register, BaseApi=_BaseApi, AclnnBaseApi=object)
    added = dict.fromkeys((name for name in packages if name not in sys.modules), stand_in)
    sys.modules.update(added)
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]


@dataclass(frozen=True)
class AtkTest:
    """A folder with ATK's calls of the operator's aclnn function, and a reference in torch."""

    folder: Path
    definition: OpDef
    calls: list[dict[str, Any]]

    @classmethod
    def find(cls, project: Path, definition: OpDef) -> "AtkTest | None":
        for any_version in (False, True):
            for file in sorted(project.glob("tests/st/aclnn*/*.json")):
                with suppress(ValueError, LookupError, TypeError):
                    if is_own(file.parent.name, definition.op_type, any_version):
                        calls = json.loads(file.read_bytes())[:_MOST_CALLS]
                        valid = [call for call in calls if _arguments(call) and not call.get("expected_error_msg")]
                        return cls(file.parent, definition, [valid[0], *valid[1:]])
        return None

    def spans(self) -> dict[str, tuple[float, ...]]:
        """Returns each input's commonest range, which shows the domain that its author meant."""
        seen: dict[str | None, Counter[tuple[float, ...]]] = {}
        for arguments in map(_arguments, self.calls):
            with suppress(ValueError, LookupError, TypeError):
                for name, (first, *_) in zip(_meanings(arguments, self.definition), arguments, strict=True):
                    given = first["range_values"]
                    span = tuple(given) if isinstance(given, list) else (given, given)
                    if len(span) == 2 and all(isinstance(end, int | float) and abs(end) < 1e9 for end in span):
                        seen.setdefault(name, Counter())[span] += 1
        return {name: counts.most_common(1)[0][0] for name, counts in seen.items() if name}

    def rows(self) -> Iterator[Testcase]:
        for arguments in map(_arguments, self.calls):
            with suppress(ValueError, LookupError, TypeError):
                given = dict(zip(_meanings(arguments, self.definition), arguments, strict=True))
                inputs = [_slots(given.get(each.name, [])) for each in self.definition.inputs]
                attributes = {
                    each.name: values if each.type.startswith("list") else values[0]
                    for each in self.definition.attributes
                    if (values := [_one(item["range_values"]) for item in given.get(each.name, [])])
                    if each.type == "str" or all(isinstance(value, int | float) for value in values)
                }
                yield Testcase("", inputs, None, attributes, ())

    def _require_one_kernel(self) -> None:
        """Refuses an aclnn function that computes on, as when the kernel gives only a factor of its result."""
        for file in sorted(self.folder.parents[2].glob("op_*/**/aclnn_*.cpp")):
            is_its_source = plain(file.stem) == plain(self.folder.name)
            if is_its_source and (others := set(_ARITHMETIC.findall(code(file))) - {self.definition.op_type}):
                raise DefinitionError(f"it also calls {min(others)}")

    def golden(self, load: Callable[[Path], Any]) -> Callable[..., Any]:
        """Returns the executor as a function of the kernel's inputs and attributes, which it takes by name."""
        arguments = _arguments(self.calls[0])
        try:
            meanings = _meanings(arguments, self.definition)
            self._require_one_kernel()
        except (ValueError, LookupError, TypeError) as error:
            raise DefinitionError(f"{self.folder.name} is not plainly the kernel: {error}.") from None
        registered: dict[str, type] = {}
        if str(self.calls[0].get("name")).startswith("torch."):
            registered["function"] = _NamedFunction
        for file in sorted(self.folder.glob("executor_*.py")):
            with _stand_ins(file.read_text(encoding="utf-8", errors="replace"), registered):
                load(file)
        if (api := registered.get(self.calls[0].get("api_type", ""))) is None:
            raise DefinitionError(f"{self.folder} has no executor for its cases.")
        pairs = [(name, first) for name, (first, *_) in zip(meanings, arguments, strict=True) if name]
        return Executor(api, self.definition, pairs, self.calls[0])


def _one(given: Any) -> Any:
    """Returns an attribute's value, of which ATK may give a range."""
    return given[-1] if isinstance(given, list) else given


def _slots(argument: Argument) -> list[Slot]:
    if argument and argument[0]["type"].startswith("scalar"):
        return [Slot((len(argument),), type_name(argument[0]["dtype"]))]
    return [Slot(tuple(each["shape"]), type_name(each["dtype"])) for each in argument if each["shape"] is not None]


@dataclass(frozen=True)
class Executor:
    """An ATK executor, called as a golden."""

    api: type
    definition: OpDef
    arguments: list[tuple[str, Mapping[str, Any]]]  # our name for each, and ATK's entry
    call: Mapping[str, Any]

    def __call__(self, /, **given: Any) -> Any:
        taken = dict(self.arguments)
        for name in [each.name for each in self.definition.inputs if given.get(each.name) is not None]:
            if name not in taken:
                raise ValueError(f"the aclnn function is not given {name}")
        for each in [each for each in self.definition.attributes if each.name not in taken]:
            if each.required or not np.array_equal(given.get(each.name, each.default), each.default):
                raise ValueError(f"the aclnn function is not given {each.name}")
        data = SimpleNamespace(args=[], kwargs={})
        for name, entry in self.arguments:
            value = tensors.as_torch(given.get(name))
            if tensors.is_torch(value) and entry["type"].startswith("scalar"):
                value = value.item() if entry["type"] == "scalar" else value.flatten().tolist()
            if entry["name"]:
                data.kwargs[entry["name"]] = value
            else:
                data.args.append(value)
        from unittest.mock import MagicMock

        task = MagicMock()
        task.case_config.configure_mock(id=0, name=self.call.get("name"))
        api, before = self.api(task), [*data.args, *data.kwargs.values()]
        versions = [getattr(value, "_version", 0) for value in before]  # torch counts the writes to a tensor
        api.init_by_input_data(data)
        after = [*data.args, *data.kwargs.values()]
        if [*map(id, after)] != [*map(id, before)] or versions != [getattr(value, "_version", 0) for value in after]:
            raise ValueError("the executor makes its own inputs")
        results = api(data, True)
        if len(self.definition.outputs) > 1 and len(results) != len(self.definition.outputs):
            raise ValueError(f"the aclnn function has {len(results)} outputs")
        return results
